//! A fake engine behind a fake proxy, with every fault that could mislead the probe. It really
//! samples: scores come from a hash of the context and go through the usual chain.

use std::collections::HashMap;

use bytes::Bytes;
use fastrand::Rng;
use http::StatusCode;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::length::BRIEF_PROMPT;

const WORDS: [&str; 24] = [
    "ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay", "kiwi", "lark", "mole", "newt",
    "owl", "pig", "quail", "rat", "seal", "toad", "urchin", "vole", "wasp", "yak",
];
const VOCABULARY: usize = WORDS.len();

/// How the engine and its proxy misbehave. The default is an honest server.
#[derive(Clone, Default)]
pub struct EngineFaults {
    pub drops: Vec<&'static str>,
    pub refuses: Vec<&'static str>,
    pub refuses_together: Option<[&'static str; 2]>,
    pub defaults: Value,
    pub forces: Value,
    pub cache: Option<ResponseCache>,
    /// If this is above 0, the model reasons, and starts with this many tokens that are always the same.
    pub fixed_reasoning_tokens: usize,
    /// How much is added to the score of the model's favourite token.
    pub confidence: f64,
    /// Scores are rounded to this, as in bfloat16, which makes exact ties.
    pub resolution: f64,
    /// Scores move by up to this from one request to the next, as under concurrency.
    pub jitter: f64,
    /// How many replicas are behind a round robin. Each has a fixed jitter of its own.
    pub replicas: u64,
    /// Whether the temperature is applied after the filters, as in llama.cpp.
    pub temperature_last: bool,
    pub no_usage: bool,
    /// The share of requests that get a 503.
    pub overload: f64,
}

#[derive(Clone, Copy)]
pub struct ResponseCache {
    /// The fields in the cache's key. If there are none, the whole body is the key.
    pub key: &'static [&'static str],
    pub only_greedy: bool,
    pub fresh_ids: bool,
}

pub struct FakeEngine {
    faults: EngineFaults,
    /// The seed of the model's weights.
    seed: u64,
    rng: Rng,
    requests: u64,
    cached: HashMap<String, Value>,
    pub output_tokens: u64,
}

impl FakeEngine {
    pub fn new(faults: EngineFaults, seed: u64) -> Self {
        Self {
            faults,
            seed,
            rng: Rng::with_seed(!seed),
            requests: 0,
            cached: HashMap::new(),
            output_tokens: 0,
        }
    }

    pub fn send(&mut self, body: &Value) -> (StatusCode, Bytes) {
        self.requests += 1;
        let has = |field: &&str| body.get(field).is_some();
        if self.faults.refuses.iter().any(has)
            || self.faults.refuses_together.is_some_and(|f| f.iter().all(has))
        {
            return (StatusCode::BAD_REQUEST, r#"{"error":{"message":"unsupported"}}"#.into());
        }
        if self.requests > 1 && self.rng.f64() < self.faults.overload {
            return (StatusCode::SERVICE_UNAVAILABLE, "busy".into());
        }
        let mut reply = self.complete(body);
        if let Some(cache) = self.faults.cache.filter(|cache| !cache.only_greedy || body["temperature"] == 0)
        {
            let key = match cache.key {
                [] => body.to_string(),
                fields => fields.iter().map(|field| body[field].to_string()).collect(),
            };
            reply = self.cached.entry(key).or_insert(reply).clone();
            if cache.fresh_ids {
                reply["id"] = json!(self.requests.to_string());
            }
        }
        (StatusCode::OK, reply.to_string().into())
    }

    fn complete(&mut self, body: &Value) -> Value {
        let mut params = json!({});
        for (layer, is_from_client) in
            [(&self.faults.defaults, false), (body, true), (&self.faults.forces, false)]
        {
            for (field, value) in layer.as_object().into_iter().flatten() {
                if !(is_from_client && self.faults.drops.contains(&field.as_str())) {
                    params[field] = value.clone();
                }
            }
        }
        let (choices, lengths): (Vec<_>, Vec<_>) =
            (0..params["n"].as_u64().unwrap_or(1)).map(|_| self.choice(&params)).unzip();
        let tokens: u64 = lengths.iter().sum();
        self.output_tokens += tokens;
        let usage = (!self.faults.no_usage).then(|| json!({"prompt_tokens": 9, "completion_tokens": tokens}));
        json!({"id": self.requests.to_string(), "choices": choices, "usage": usage})
    }

    fn choice(&mut self, params: &Value) -> (Value, u64) {
        let prompt = params["messages"][0]["content"].as_str().unwrap();
        let limit = params["max_completion_tokens"].as_u64().or(params["max_tokens"].as_u64());
        let natural_length =
            if prompt == BRIEF_PROMPT { 2 } else { 50 } + 2 * self.faults.fixed_reasoning_tokens as u64;
        let natural_length = natural_length.max(params["min_tokens"].as_u64().unwrap_or(0));
        let mut finish = if limit.is_some_and(|limit| limit <= natural_length) { "length" } else { "stop" };
        let is_reasoning = self.faults.fixed_reasoning_tokens > 0;

        let mut draws = Rng::with_seed(params["seed"].as_u64().unwrap_or_else(|| self.rng.u64(..)));
        let mut context = xxh3_64(prompt.as_bytes()) ^ self.seed;
        let mut counts = [0.0; VOCABULARY];
        let mut words = Vec::new();
        for position in 0..limit.unwrap_or(natural_length).min(natural_length) as usize {
            let token = if position < self.faults.fixed_reasoning_tokens && params["logit_bias"].is_null() {
                position
            } else {
                self.sample_token(self.scores(context, &counts, params), params, &mut draws)
            };
            if !is_reasoning && is_listed(&params["stop"], token) {
                finish = "stop";
                break;
            }
            counts[token] += 1.0;
            context = xxh3_64(&(context ^ token as u64).to_le_bytes());
            words.push(WORDS[token]);
        }
        let constrained = !params["response_format"].is_null() || !params["structured_outputs"].is_null();
        let message = match (is_reasoning, constrained) {
            (true, _) => json!({"reasoning": words.join(" "), "content": null}),
            (false, true) => json!({"content": r#"{"zq": 7}"#}),
            (false, false) => json!({"content": words.join(" ")}),
        };
        (json!({"message": message, "finish_reason": finish}), words.len() as u64)
    }

    fn scores(&self, context: u64, counts: &[f64], params: &Value) -> Vec<(usize, f64)> {
        let EngineFaults { confidence, resolution, jitter, replicas, .. } = self.faults;
        let mut weights = Rng::with_seed(context);
        let noise_seed = self.requests.checked_rem(replicas).unwrap_or(self.requests);
        let mut noise = Rng::with_seed(xxh3_64(&(context ^ noise_seed).to_be_bytes()));
        // Like a real model, this one prefers a few words.
        let favourite = weights.usize(..6);
        let mut scores = Vec::new();
        for (token, &count) in counts.iter().enumerate() {
            let mut score = 10.0 - weights.f64().ln() + if token < 6 { 1.0 } else { 0.0 };
            score += if token == favourite { confidence } else { 0.0 } + jitter * noise.f64();
            if resolution > 0.0 {
                score = (score / resolution).round() * resolution;
            }
            if count > 0.0 {
                score /= number(params, "repetition_penalty", 1.0);
                score -= number(params, "presence_penalty", 0.0)
                    + count * number(params, "frequency_penalty", 0.0);
            }
            scores.push((token, score));
        }
        for (id, bias) in params["logit_bias"].as_object().into_iter().flatten() {
            scores[id.parse::<usize>().unwrap() % VOCABULARY].1 += bias.as_f64().unwrap();
        }
        if params["bad_words"].is_array() {
            scores.retain(|&(token, _)| !is_listed(&params["bad_words"], token));
        }
        scores
    }

    fn sample_token(&self, mut scores: Vec<(usize, f64)>, params: &Value, draws: &mut Rng) -> usize {
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        let temperature = number(params, "temperature", 1.0);
        let (first, best) = scores[0];
        if temperature == 0.0 {
            return first;
        }
        // As in vLLM, whatever ties with the last token kept is kept too.
        if let Some(&(_, last)) = params["top_k"].as_u64().and_then(|k| scores.get(k as usize - 1)) {
            scores.retain(|&(_, score)| score >= last);
        }
        let filtered_at = if self.faults.temperature_last { 1.0 } else { temperature };
        let odds = |score: f64, temperature: f64| ((score - best) / temperature).exp();
        let total: f64 = scores.iter().map(|&(_, score)| odds(score, filtered_at)).sum();
        let top_p = number(params, "top_p", 1.0);
        let min_p = number(params, "min_p", 0.0);
        let mut mass = 0.0;
        scores.retain(|&(_, score)| {
            let keep = mass < top_p * total && odds(score, filtered_at) >= min_p;
            mass += odds(score, filtered_at);
            keep
        });
        // This samples by an exponential race. Each word has a draw, not each rank, so a seed survives a
        // little jitter.
        let exponentials: Vec<_> = (0..VOCABULARY).map(|_| -draws.f64().ln()).collect();
        let arrival = |&(token, score): &(usize, f64)| exponentials[token] / odds(score, temperature);
        scores.iter().min_by(|a, b| arrival(a).total_cmp(&arrival(b))).unwrap().0
    }
}

fn number(params: &Value, field: &str, default: f64) -> f64 {
    params[field].as_f64().unwrap_or(default)
}

fn is_listed(words: &Value, token: usize) -> bool {
    words.as_array().is_some_and(|words| words.iter().any(|word| word == WORDS[token]))
}
