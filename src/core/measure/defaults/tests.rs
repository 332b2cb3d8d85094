//! The sampler here does SGLang 1.0.1's arithmetic, in 32 bits. `tests/engines/test_hidden_defaults.py` runs the real one.

use fastrand::Rng;

use super::*;
use crate::core::measure::logprobs::Candidate;

const VOCABULARY: usize = 1100;

struct Engine {
    logits: Vec<f32>,
    temperature: f32,
    repetition_penalty: f32,
    reports_raw_logprobs: bool,
    /// The share of logits that a batch moves by one step of bf16.
    noise: f64,
    hop: fn(&mut Map<String, Value>),
    rng: Rng,
}

impl Engine {
    fn new(seed: u64, temperature: f32, repetition_penalty: f32) -> Self {
        let mut rng = Rng::with_seed(seed);
        let offset = rng.f32() * 30.0 - 20.0;
        let bf16 = |logit: f32| f32::from_bits(logit.to_bits() & 0xffff_0000);
        let logits = (0..VOCABULARY).map(|_| bf16(offset - 1.5 * (1.0 - rng.f32()).ln())).collect();
        Self {
            logits,
            temperature,
            repetition_penalty,
            reports_raw_logprobs: false,
            noise: 0.0,
            hop: |_| {},
            rng,
        }
    }

    fn recover(&mut self, param: Param) -> Recovered {
        let mut recovery = DefaultRecovery::new(param, 0);
        let mut results = (0..DefaultRecovery::MAX_REQUESTS).map(|_| {
            let reply = self.answer(recovery.next_request());
            recovery.add_reply(reply)
        });
        results.find_map(|result| result).unwrap()
    }

    fn answer(&mut self, mut body: Map<String, Value>) -> Completion {
        (self.hop)(&mut body);
        let given = |name: &str| body.get(name).and_then(Value::as_f64).map(|value| value as f32);
        let temperature = given("temperature").unwrap_or(self.temperature);
        let penalty = given("repetition_penalty").unwrap_or(self.repetition_penalty);
        let mut output = Vec::new();
        let mut steps = Vec::new();
        for _ in 0..body["max_tokens"].as_u64().unwrap() {
            let mut logits = self.logits.clone();
            for (token, logit) in logits.iter_mut().enumerate() {
                if self.rng.f64() < self.noise {
                    *logit = f32::from_bits(logit.to_bits() + 0x1_0000);
                }
                if output.contains(&token) {
                    *logit -= given("presence_penalty").unwrap_or(0.0);
                    *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
                }
            }
            for (token, bias) in body.get("logit_bias").and_then(Value::as_object).into_iter().flatten() {
                logits[token.parse::<usize>().unwrap()] += bias.as_f64().unwrap() as f32;
            }
            let is_raw = temperature == 0.0 || self.reports_raw_logprobs;
            let logprobs = log_of_softmax(&logits, if is_raw { 1.0 } else { temperature });
            let mut ranked = Vec::from_iter(0..VOCABULARY);
            ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let mut left = if temperature == 0.0 { 0.0 } else { self.rng.f32() };
            let is_drawn = |token: &usize| {
                left -= logprobs[*token].exp();
                left <= 0.0
            };
            let sampled = ranked.iter().copied().find(is_drawn).unwrap_or(ranked[0]);
            let candidate =
                |token: usize| Candidate { token: token.to_string(), logprob: logprobs[token].into() };
            steps.push(Step::new(candidate(sampled), ranked[..20].iter().copied().map(candidate).collect()));
            output.push(sampled);
        }
        Completion { steps, ..Completion::default() }
    }
}

fn log_of_softmax(logits: &[f32], temperature: f32) -> Vec<f32> {
    let largest = logits.iter().fold(f32::MIN, |largest, logit| largest.max(logit / temperature));
    let weights = Vec::from_iter(logits.iter().map(|logit| (logit / temperature - largest).exp()));
    let sum: f32 = weights.iter().sum();
    weights.iter().map(|weight| (weight / sum).ln()).collect()
}

fn scale(body: &mut Map<String, Value>, name: &str) {
    if let Some(value) = body.get_mut(name) {
        *value = (value.as_f64().unwrap() * 1.4).into();
    }
}

/// Returns how many of 20 models gave the `expected` result. Any other must be unknown.
fn exact_results(param: Param, expected: Option<Recovered>, engine: impl Fn(u64) -> Engine) -> usize {
    let results = (0..20).map(|seed| engine(seed).recover(param));
    let known = results.filter(|result| matches!(result, Recovered::Value(_) | Recovered::Neutral));
    known.inspect(|result| assert_eq!(Some(*result), expected, "{param}")).count()
}

#[test]
fn a_default_is_recovered_exactly() {
    for value in [0.15, 0.6, 0.7, 0.8, 0.999, 1.05, 1.3, 2.0] {
        let expected = Some(Recovered::Value(value));
        let engine = |seed| Engine::new(seed, value as f32, value as f32);
        assert!(exact_results(Param::Temperature, expected, engine) >= 19, "{value}");
        assert!(exact_results(Param::RepetitionPenalty, expected, engine) >= 16, "{value}");
    }
    for param in DefaultRecovery::PARAMS {
        assert!(exact_results(param, Some(Recovered::Neutral), |seed| Engine::new(seed, 1.0, 1.0)) >= 16);
    }
}

#[test]
fn a_greedy_default_is_not_taken_for_1_nor_a_long_number_for_a_short_one() {
    for temperature in [0.0, 0.001, 2.0 / 3.0] {
        assert_eq!(exact_results(Param::Temperature, None, |seed| Engine::new(seed, temperature, 1.0)), 0);
    }
    assert_eq!(exact_results(Param::RepetitionPenalty, None, |seed| Engine::new(seed, 1.0, 1.0505)), 0);
}

#[test]
fn raw_logprobs_hide_the_temperature_and_still_show_the_penalty() {
    let mut engine = Engine { reports_raw_logprobs: true, ..Engine::new(1, 0.6, 1.05) };
    assert_eq!(engine.recover(Param::Temperature), Recovered::NotObservable);
    assert_eq!(engine.recover(Param::RepetitionPenalty), Recovered::Value(1.05));
}

#[test]
fn a_hop_that_rewrites_values_leads_to_no_value() {
    let hops: [fn(&mut Map<String, Value>); 3] = [
        |body| DefaultRecovery::PARAMS.iter().for_each(|param| scale(body, param.name())),
        |body| body.retain(|name, _| name != "temperature" && name != "repetition_penalty"),
        |body| body.extend(DefaultRecovery::PARAMS.map(|param| (param.name().to_owned(), 0.9.into()))),
    ];
    for hop in hops {
        for param in DefaultRecovery::PARAMS {
            assert_eq!(exact_results(param, None, |seed| Engine { hop, ..Engine::new(seed, 0.7, 1.05) }), 0);
        }
    }
}

#[test]
fn the_noise_of_a_batch_never_gives_another_value() {
    for (param, value) in DefaultRecovery::PARAMS.into_iter().zip([0.6, 1.05]) {
        let noisy = |noise| move |seed| Engine { noise, ..Engine::new(seed, 0.6, 1.05) };
        assert_eq!(exact_results(param, None, noisy(0.3)), 0);
        assert!((1..20).contains(&exact_results(param, Some(Recovered::Value(value)), noisy(0.01))));
    }
}

#[test]
fn a_reply_without_logprobs_ends_the_try() {
    let mut recovery = DefaultRecovery::new(Param::Temperature, 0);
    assert_eq!(recovery.add_reply(Completion::default()), Some(Recovered::NotObservable));
}
