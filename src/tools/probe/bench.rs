//! Builds the tests' requests so that the server's defaults and caches do not decide the result,
//! and keeps count of what they cost.

use std::collections::HashMap;

use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};

use super::reply::{Failure, Reply};
use super::report::{Judged, Usage};
use super::variety::Controls;

/// Sends one chat request. An error means that no HTTP reply came.
pub type Ask<'a> = &'a mut dyn FnMut(&Value) -> Result<(StatusCode, Bytes), String>;

pub const LIMITS: [&str; 2] = ["max_tokens", "max_completion_tokens"];

/// Fields that set the scene for a test of another one. Any of them may be refused or dropped.
const SUPPORTS: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "stop"];
const GREETING: &str = "Say hi.";

/// How a request samples, unless the field under test says otherwise.
#[derive(Clone, Copy)]
pub enum Sampling {
    /// As random as every engine allows.
    Hot,
    /// Greedy three times over, so that it stays so when a proxy drops one or two of the fields.
    Greedy,
}

pub struct Bench<'a> {
    ask: Ask<'a>,
    model: &'a str,
    rng: fastrand::Rng,
    /// The field that keeps replies short.
    pub limit: &'static str,
    /// The supports that the server accepts, once known.
    supports: Option<Vec<&'static str>>,
    /// The text that came with each reply id; `None` once ids are known not to be unique. It holds
    /// one entry per request at most.
    seen: Option<HashMap<String, String>>,
    last_refused: Value,
    pub controls: Controls,
    pub usage: Usage,
}

impl<'a> Bench<'a> {
    /// Fails unless the server answers a request that has nothing but a token limit.
    pub fn open(ask: Ask<'a>, model: &'a str, rng: fastrand::Rng) -> Result<Self, Failure> {
        let mut bench = Self {
            ask,
            model,
            rng,
            limit: LIMITS[0],
            supports: None,
            seen: Some(HashMap::new()),
            last_refused: Value::Null,
            controls: Controls::default(),
            usage: Usage::default(),
        };
        // OpenAI's reasoning models take only the newer name.
        if let Some(why) = bench.refusal(json!({LIMITS[0]: 1}))? {
            bench.limit = LIMITS[1];
            if bench.refusal(json!({LIMITS[1]: 1}))?.is_some() {
                return Err(Failure::Refused(why));
            }
        }
        Ok(bench)
    }

    /// Asks with the supports for `sampling`, and `fields` on top of them.
    pub fn ask(
        &mut self,
        prompt: &str,
        tokens: u64,
        sampling: Sampling,
        fields: &Value,
    ) -> Result<Reply, Failure> {
        let supports = self.supports()?;
        let mut body = self.scene(&supports, sampling);
        body[self.limit] = json!(tokens);
        self.ask_plainly(prompt, merged(body, fields))
    }

    /// Asks with `fields` alone.
    pub fn ask_plainly(&mut self, prompt: &str, fields: Value) -> Result<Reply, Failure> {
        let reply = self.send(prompt, fields)?;
        if let (Some(seen), Some(id)) = (&mut self.seen, &reply.id) {
            match seen.insert(id.clone(), reply.text.clone()) {
                Some(earlier) if earlier == reply.text => return Err(Failure::Replayed),
                Some(_) => self.seen = None,
                None => {}
            }
        }
        Ok(reply)
    }

    /// Whether a greedy request with each of `fields` in turn gives the text beside it again.
    pub fn reproduces(
        &mut self,
        prompt: &str,
        tokens: u64,
        runs: &[(&Value, &str)],
    ) -> Result<bool, Failure> {
        for (fields, text) in runs {
            if self.ask(prompt, tokens, Sampling::Greedy, fields)?.text != *text {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Decides whether the last refusal, `why`, was the fault of `field` and nothing else.
    pub fn blame(&mut self, field: &str, why: &str) -> Result<Judged, Failure> {
        let refused = self.last_refused.take();
        let Some(value) = refused.get(field) else {
            return Ok(Judged::inconclusive(format!("the control was refused: {why}")));
        };
        let control = json!({self.limit: refused.get(self.limit).unwrap_or(&json!(1))});
        let alone = match LIMITS.contains(&field) {
            true => json!({field: value}),
            false => merged(control.clone(), &json!({field: value})),
        };
        let Some(why_alone) = self.refusal(alone)? else {
            return Ok(Judged::inconclusive(format!(
                "accepted alone, but not with the test's other fields: {why}"
            )));
        };
        Ok(match self.refusal(control)? {
            None => Judged::refused(format!("{why_alone}; the same request without it is accepted")),
            Some(why) => Judged::inconclusive(format!("a request without it is refused too: {why}")),
        })
    }

    /// Tells a request that failed from a server that is gone, which fails two plain ones as well.
    pub fn check_alive(&mut self) -> Result<(), Failure> {
        let plain = json!({self.limit: 1});
        self.send(GREETING, plain.clone()).or_else(|_| self.send(GREETING, plain)).map(drop)
    }

    /// Whether no two requests are alike, which keeps a response cache from answering.
    pub fn defeats_caches(&mut self) -> Result<bool, Failure> {
        Ok(self.supports()?.contains(&"stop"))
    }

    pub fn fresh_seed(&mut self) -> u32 {
        self.rng.u32(1..1 << 31)
    }

    fn supports(&mut self) -> Result<Vec<&'static str>, Failure> {
        if let Some(known) = &self.supports {
            return Ok(known.clone());
        }
        let mut accepted = SUPPORTS.to_vec();
        if !self.accepts(&accepted)? {
            // One more at a time, because some servers refuse only a pair.
            accepted.clear();
            for support in SUPPORTS {
                accepted.push(support);
                if !self.accepts(&accepted)? {
                    accepted.pop();
                }
            }
        }
        Ok(self.supports.insert(accepted).clone())
    }

    fn accepts(&mut self, supports: &[&str]) -> Result<bool, Failure> {
        for sampling in [Sampling::Hot, Sampling::Greedy] {
            let mut fields = self.scene(supports, sampling);
            fields[self.limit] = json!(1);
            if self.refusal(fields)?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn scene(&mut self, supports: &[&str], sampling: Sampling) -> Value {
        let mut all = match sampling {
            // -1 is the one way to switch top_k off that vLLM, SGLang and llama.cpp share.
            Sampling::Hot => json!({"temperature": 2, "top_k": -1, "top_p": 1, "min_p": 0}),
            Sampling::Greedy => json!({"temperature": 0, "top_k": 1, "top_p": 0.0001, "min_p": 0}),
        };
        // A stop string that never comes up changes nothing, and yet a cache must key on it.
        all["stop"] = json!([format!("~{:08x}", self.rng.u32(..))]);
        Value::Object(supports.iter().map(|&field| (field.to_owned(), all[field].take())).collect())
    }

    fn refusal(&mut self, fields: Value) -> Result<Option<String>, Failure> {
        match self.send(GREETING, fields) {
            Ok(_) => Ok(None),
            Err(Failure::Refused(why)) => Ok(Some(why)),
            Err(failure) => Err(failure),
        }
    }

    fn send(&mut self, prompt: &str, fields: Value) -> Result<Reply, Failure> {
        let body =
            merged(json!({"model": self.model, "messages": [{"role": "user", "content": prompt}]}), &fields);
        let answered = (self.ask)(&body).map_err(Failure::Failed);
        let reply = answered.and_then(|(status, body)| Reply::parse(status, &body));
        self.usage.add(reply.as_ref().ok());
        if matches!(reply, Err(Failure::Refused(_))) {
            self.last_refused = fields;
        }
        reply
    }
}

fn merged(mut base: Value, fields: &Value) -> Value {
    for (field, value) in fields.as_object().into_iter().flatten() {
        base[field] = value.clone();
    }
    base
}
