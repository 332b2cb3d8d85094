//! Builds the tests' requests so that the server's defaults and caches do not decide the result,
//! and keeps count of what they cost.

use std::collections::HashMap;

use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};

use super::determinism::ControlCache;
use super::reply::{ProbeReply, RequestFailure};
use super::report::{ProbeUsage, TestResult};
use crate::core::measure::logprobs::Completion;

/// A function that sends one chat request. An error means that no HTTP reply came.
pub type ChatTransport<'a> = &'a mut dyn FnMut(&Value) -> Result<(StatusCode, Bytes), RequestFailure>;

pub const LIMIT_FIELDS: [&str; 2] = ["max_tokens", "max_completion_tokens"];

/// The fields that fix the sampling mode while another field is tested. Any of them may be refused or
/// dropped.
const BASELINE_FIELDS: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "stop"];
const GREETING: &str = "Say hi.";

/// How a request samples, unless the field under test says otherwise.
#[derive(Clone, Copy)]
pub enum SamplingMode {
    /// Sampling is as random as every engine allows.
    Hot,
    /// Three fields each make sampling greedy, so it stays greedy when a proxy drops one or two of them.
    Greedy,
}

/// One run of the probe against one model: it sends every request, and remembers what the tests share.
///
/// Requests go out one at a time. Each is counted in `usage`, whether or not it succeeds. The session learns
/// once which of the baseline fields the server accepts, and leaves the others out from then on. After a
/// [`RequestFailure::Refused`], [`Self::blame`] finds out whether the field under test caused it.
pub struct ProbeSession<'a> {
    transport: ChatTransport<'a>,
    model: &'a str,
    rng: fastrand::Rng,
    /// The field that keeps replies short.
    pub limit_field: &'static str,
    /// The baseline fields that the server accepts, once they are known.
    baseline_fields: Option<Vec<&'static str>>,
    /// The text that came with each reply id, which exposes a response cache. It is `None` once ids are known
    /// not to be unique.
    text_by_id: Option<HashMap<String, String>>,
    /// The fields of the last request that the server refused.
    last_refused: Value,
    pub controls: ControlCache,
    pub usage: ProbeUsage,
}

impl<'a> ProbeSession<'a> {
    /// Starts a session. Fails unless the server answers a request that has nothing but a token limit.
    pub fn open(
        transport: ChatTransport<'a>,
        model: &'a str,
        rng: fastrand::Rng,
    ) -> Result<Self, RequestFailure> {
        let mut session = Self {
            transport,
            model,
            rng,
            limit_field: LIMIT_FIELDS[0],
            baseline_fields: None,
            text_by_id: Some(HashMap::new()),
            last_refused: Value::Null,
            controls: ControlCache::default(),
            usage: ProbeUsage::default(),
        };
        // OpenAI's reasoning models take only the newer name.
        if let Some(why) = session.refusal(json!({LIMIT_FIELDS[0]: 1}))? {
            session.limit_field = LIMIT_FIELDS[1];
            if session.refusal(json!({LIMIT_FIELDS[1]: 1}))?.is_some() {
                return Err(RequestFailure::Refused(why));
            }
        }
        Ok(session)
    }

    /// Sends a request with a token limit, the baseline fields for `sampling`, and `fields` on top of them.
    pub fn send(
        &mut self,
        prompt: &str,
        tokens: u64,
        sampling: SamplingMode,
        fields: &Value,
    ) -> Result<ProbeReply, RequestFailure> {
        let baseline_fields = self.baseline_fields()?;
        let mut body = self.baseline_values(&baseline_fields, sampling);
        body[self.limit_field] = json!(tokens);
        self.send_plain(prompt, merged(body, fields))
    }

    /// Sends a request with `fields` alone. Fails if the reply is an earlier one from a cache.
    pub fn send_plain(&mut self, prompt: &str, fields: Value) -> Result<ProbeReply, RequestFailure> {
        let reply = self.exchange(prompt, fields)?;
        if let (Some(text_by_id), Some(id)) = (&mut self.text_by_id, &reply.id) {
            match text_by_id.insert(id.clone(), reply.text.clone()) {
                Some(earlier) if earlier == reply.text => return Err(RequestFailure::Replayed),
                Some(_) => self.text_by_id = None,
                None => {}
            }
        }
        Ok(reply)
    }

    /// Sends a request of the sampler's measurement, with its limit in the field that is known to work.
    pub fn send_measuring(&mut self, mut body: Value) -> Result<Completion, RequestFailure> {
        for field in LIMIT_FIELDS {
            if let Some(limit) = body.as_object_mut().and_then(|fields| fields.remove(field)) {
                body[self.limit_field] = limit;
            }
        }
        if self.defeats_caches()? {
            body["stop"] = self.unique_stop();
        }
        // The body's own messages take the place of this prompt.
        Ok(self.send_plain("", body)?.logprobs)
    }

    /// Sends a greedy request with the fields of each run, and returns whether each gives that run's text
    /// again.
    pub fn reproduces(
        &mut self,
        prompt: &str,
        tokens: u64,
        runs: &[(&Value, &str)],
    ) -> Result<bool, RequestFailure> {
        for (fields, text) in runs {
            if self.send(prompt, tokens, SamplingMode::Greedy, fields)?.text != *text {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Decides whether the last refusal, `why`, was the fault of `field` and nothing else.
    pub fn attribute_refusal(&mut self, field: &str, why: &str) -> Result<TestResult, RequestFailure> {
        let refused = self.last_refused.take();
        let Some(value) = refused.get(field) else {
            return Ok(TestResult::inconclusive(format!("the control was refused: {why}")));
        };
        let control = json!({self.limit_field: refused.get(self.limit_field).unwrap_or(&json!(1))});
        let alone = if LIMIT_FIELDS.contains(&field) {
            json!({field: value})
        } else {
            merged(control.clone(), &json!({field: value}))
        };
        let Some(why_alone) = self.refusal(alone)? else {
            return Ok(TestResult::inconclusive(format!(
                "accepted alone, but not with the test's other fields: {why}"
            )));
        };
        Ok(match self.refusal(control)? {
            None => TestResult::refused(format!("{why_alone}; the same request without it is accepted")),
            Some(why) => TestResult::inconclusive(format!("a request without it is refused too: {why}")),
        })
    }

    /// Fails if two plain requests in a row fail, which means that the server is gone.
    pub fn check_alive(&mut self) -> Result<(), RequestFailure> {
        let plain = json!({self.limit_field: 1});
        self.exchange(GREETING, plain.clone()).or_else(|_| self.exchange(GREETING, plain)).map(drop)
    }

    /// Returns whether no two requests are alike, which keeps a response cache from answering.
    pub fn defeats_caches(&mut self) -> Result<bool, RequestFailure> {
        Ok(self.baseline_fields()?.contains(&"stop"))
    }

    pub fn fresh_seed(&mut self) -> u32 {
        self.rng.u32(1..1 << 31)
    }

    /// Returns the baseline fields that the server accepts. The first call sends requests to find out.
    fn baseline_fields(&mut self) -> Result<Vec<&'static str>, RequestFailure> {
        if let Some(known) = &self.baseline_fields {
            return Ok(known.clone());
        }
        let mut accepted = BASELINE_FIELDS.to_vec();
        if !self.accepts(&accepted)? {
            // The fields are added one at a time, because some servers refuse only a pair.
            accepted.clear();
            for field in BASELINE_FIELDS {
                accepted.push(field);
                if !self.accepts(&accepted)? {
                    accepted.pop();
                }
            }
        }
        Ok(self.baseline_fields.insert(accepted).clone())
    }

    fn accepts(&mut self, baseline_fields: &[&str]) -> Result<bool, RequestFailure> {
        for sampling in [SamplingMode::Hot, SamplingMode::Greedy] {
            let mut fields = self.baseline_values(baseline_fields, sampling);
            fields[self.limit_field] = json!(1);
            if self.refusal(fields)?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns the values that the fields in `baseline_fields` take for `sampling`.
    fn baseline_values(&mut self, baseline_fields: &[&str], sampling: SamplingMode) -> Value {
        let mut all = match sampling {
            // -1 is the one way to switch top_k off that vLLM, SGLang and llama.cpp share.
            SamplingMode::Hot => json!({"temperature": 2, "top_k": -1, "top_p": 1, "min_p": 0}),
            SamplingMode::Greedy => json!({"temperature": 0, "top_k": 1, "top_p": 0.0001, "min_p": 0}),
        };
        all["stop"] = self.unique_stop();
        Value::Object(baseline_fields.iter().map(|&field| (field.to_owned(), all[field].take())).collect())
    }

    /// A stop string that never comes up changes nothing, and yet a cache must key on it.
    fn unique_stop(&mut self) -> Value {
        json!([format!("~{:08x}", self.rng.u32(..))])
    }

    /// Sends a short request with `fields`, and returns the server's message if it is refused.
    pub fn refusal(&mut self, fields: Value) -> Result<Option<String>, RequestFailure> {
        match self.exchange(GREETING, fields) {
            Ok(_) => Ok(None),
            Err(RequestFailure::Refused(why)) => Ok(Some(why)),
            Err(failure) => Err(failure),
        }
    }

    fn exchange(&mut self, prompt: &str, fields: Value) -> Result<ProbeReply, RequestFailure> {
        let body =
            merged(json!({"model": self.model, "messages": [{"role": "user", "content": prompt}]}), &fields);
        let response = (self.transport)(&body);
        let reply = response.and_then(|(status, body)| ProbeReply::parse(status, &body));
        self.usage.add(reply.as_ref().ok());
        if matches!(reply, Err(RequestFailure::Refused(_))) {
            self.last_refused = fields;
        }
        reply
    }
}

pub fn merged(mut base: Value, fields: &Value) -> Value {
    for (field, value) in fields.as_object().into_iter().flatten() {
        base[field] = value.clone();
    }
    base
}
