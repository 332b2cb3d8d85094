//! The whole probe against the fake engine, over many seeds. Whatever the fault, no verdict may be false.

use std::collections::HashMap;

use http::StatusCode;
use serde_json::json;

use super::fake_engine::{EngineFaults, FakeEngine, ResponseCache};
use super::*;

const SEEDS: u64 = 12;
const FILTERS: [&str; 3] = ["top_k", "top_p", "min_p"];
const PENALTIES: [&str; 3] = ["presence_penalty", "frequency_penalty", "repetition_penalty"];

/// In how many runs each parameter got a verdict other than `inconclusive`.
struct DecidedCounts(HashMap<&'static str, u64>);

impl DecidedCounts {
    #[track_caller]
    fn assert_mostly_decided<'a>(&self, fields: impl IntoIterator<Item = &'a str>) {
        for field in fields {
            assert!(
                self.0[field] * 4 >= SEEDS * 3,
                "{field} was decided in {} of {SEEDS} runs",
                self.0[field]
            );
        }
    }

    #[track_caller]
    fn assert_never_decided<'a>(&self, fields: impl IntoIterator<Item = &'a str>) {
        for field in fields {
            assert_eq!(self.0[field], 0, "{field}");
        }
    }
}

fn probe(engine: &mut FakeEngine, only: &[&str], seed: u64) -> Result<ProbeReport, ProbeError> {
    run(&mut |body| Ok(engine.send(body)), &plan(only), fastrand::Rng::with_seed(seed), |_| {})
}

fn plan(only: &[&str]) -> ProbePlan<'static> {
    let parameters = parameters().filter(|field| only.is_empty() || only.contains(field)).collect();
    ProbePlan { model: "toy", parameters, sampler: None }
}

/// Probes an engine with these faults once for each seed, and panics on a false verdict.
#[track_caller]
fn decide(faults: EngineFaults, only: &[&str]) -> DecidedCounts {
    let mut decided = HashMap::new();
    for seed in 0..SEEDS {
        let report = probe(&mut FakeEngine::new(faults.clone(), seed), only, seed).unwrap();
        for ProbeFinding { parameter, result } in report.findings {
            let truth = if faults.refuses.contains(&parameter) {
                ProbeVerdict::Refused
            } else if faults.drops.contains(&parameter) || faults.forces.get(parameter).is_some() {
                ProbeVerdict::Ignored
            } else {
                ProbeVerdict::Honoured
            };
            assert!(
                [truth, ProbeVerdict::Inconclusive].contains(&result.verdict),
                "seed {seed}: {parameter}: {result:?}"
            );
            *decided.entry(parameter).or_default() += u64::from(result.verdict == truth);
        }
    }
    DecidedCounts(decided)
}

fn dropping(fields: &[&'static str]) -> EngineFaults {
    EngineFaults { drops: fields.to_vec(), ..EngineFaults::default() }
}

#[test]
fn an_honest_server_honours_everything() {
    for temperature_last in [false, true] {
        let defaults = json!({"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.05});
        decide(EngineFaults { defaults, temperature_last, ..EngineFaults::default() }, &[])
            .assert_mostly_decided(parameters());
    }
}

#[test]
fn a_dropped_parameter_is_ignored_and_no_other_is_blamed() {
    for field in parameters() {
        decide(dropping(&[field]), &[]).assert_mostly_decided(parameters());
    }
}

#[test]
fn a_refused_parameter_is_refused_and_no_other_is_blamed() {
    for field in parameters() {
        decide(EngineFaults { refuses: vec![field], ..EngineFaults::default() }, &[])
            .assert_mostly_decided(parameters());
    }
}

#[test]
fn a_server_that_refuses_every_extension_is_still_judged() {
    let refuses = vec!["max_tokens", "top_k", "min_p", "repetition_penalty", "min_tokens", "bad_words"];
    decide(EngineFaults { refuses, ..EngineFaults::default() }, &[]).assert_mostly_decided(parameters());
}

#[test]
fn a_field_refused_only_beside_another_is_not_called_refused() {
    let decided = decide(
        EngineFaults { refuses_together: Some(["temperature", "top_p"]), ..EngineFaults::default() },
        &[],
    );
    decided.assert_never_decided(["top_p"]);
    decided.assert_mostly_decided(["temperature", "top_k"]);
}

#[test]
fn greedy_defaults_and_a_default_seed_hide_nothing() {
    for defaults in [json!({"temperature": 0}), json!({"top_k": 1}), json!({"seed": 42})] {
        decide(EngineFaults { defaults, ..EngineFaults::default() }, &[]).assert_mostly_decided(parameters());
    }
}

#[test]
fn a_server_that_cannot_be_made_to_vary_gets_no_credit_for_repeating() {
    for forces in [json!({"temperature": 0}), json!({"top_k": 1}), json!({"seed": 42})] {
        let decided = decide(EngineFaults { forces, ..dropping(&["min_p"]) }, &[]);
        decided.assert_never_decided(FILTERS.into_iter().chain(["temperature", "seed"]));
        decided.assert_mostly_decided(PENALTIES);
    }
}

#[test]
fn a_forced_temperature_misleads_no_other_test() {
    for temperature in [0.2, 0.7, 2.0] {
        let forces = json!({"temperature": temperature});
        let decided = decide(EngineFaults { forces, ..dropping(&["top_p", "presence_penalty"]) }, &[]);
        decided.assert_mostly_decided(["frequency_penalty", "stop"]);
    }
}

#[test]
fn sampling_that_cannot_be_made_greedy_is_not_taken_for_a_penalty() {
    let drops = [&FILTERS[..], &PENALTIES, &["temperature", "bad_words", "min_tokens"]].concat();
    decide(EngineFaults { defaults: json!({"temperature": 0.5}), ..dropping(&drops) }, &[])
        .assert_never_decided(PENALTIES);
}

#[test]
fn a_cache_is_not_taken_for_greedy_sampling() {
    let keys: [&[&str]; 3] = [&[], &["messages"], &["messages", "max_tokens", "max_completion_tokens"]];
    for (key, only_greedy, fresh_ids) in [
        (keys[0], false, true),
        (keys[0], true, true),
        (keys[1], false, true),
        (keys[2], false, false),
        (keys[2], true, false),
    ] {
        let cache = Some(ResponseCache { key, only_greedy, fresh_ids });
        let only = ["temperature", "top_k", "top_p", "seed", "presence_penalty"];
        let decided = decide(EngineFaults { cache, ..dropping(&["temperature", "top_k", "seed"]) }, &only);
        match key {
            [] => decided.assert_mostly_decided(only),
            _ => decided.assert_never_decided(["temperature", "presence_penalty"]),
        }
    }
}

#[test]
fn a_set_phrase_of_reasoning_is_not_taken_for_a_repeat() {
    let drops = ["top_k", "seed", "presence_penalty"];
    let decided = decide(EngineFaults { fixed_reasoning_tokens: 10, ..dropping(&drops) }, &[]);
    decided.assert_mostly_decided(["temperature", "top_k", "top_p", "seed", "frequency_penalty"]);
    decided.assert_never_decided(["stop", "response_format"]);
}

#[test]
fn a_model_too_sure_for_a_penalty_to_matter_does_not_ignore_it() {
    decide(EngineFaults { confidence: 12.0, ..EngineFaults::default() }, &[])
        .assert_never_decided(["presence_penalty"]);
}

#[test]
fn ties_jitter_and_unlike_replicas_give_no_false_verdict() {
    for (resolution, jitter, replicas) in [(0.25, 0.0, 0), (0.125, 0.1, 0), (0.0, 0.2, 2), (0.0, 0.2, 3)] {
        for drops in [&[][..], &["presence_penalty", "repetition_penalty", "bad_words", "min_p"]] {
            let decided = decide(EngineFaults { resolution, jitter, replicas, ..dropping(drops) }, &[]);
            decided.assert_mostly_decided(["temperature", "top_k", "top_p", "seed"]);
        }
    }
}

#[test]
fn an_overloaded_server_has_refused_nothing() {
    decide(EngineFaults { overload: 0.02, ..EngineFaults::default() }, &[])
        .assert_mostly_decided(["n", "logit_bias"]);
}

#[test]
fn replies_without_usage_are_judged_by_their_words() {
    let decided = decide(EngineFaults { no_usage: true, ..dropping(&["max_tokens"]) }, &[]);
    decided.assert_mostly_decided(parameters().filter(|field| *field != "min_tokens"));
}

#[test]
fn without_a_working_limit_the_probe_stops_spending() {
    let report = probe(&mut FakeEngine::new(dropping(&LIMIT_FIELDS), 0), &[], 0).unwrap();
    assert_eq!(report.usage.requests, 3);
    assert!(report.findings[2..].iter().all(|finding| finding.result.verdict == ProbeVerdict::Inconclusive));
}

#[test]
fn the_tokens_reported_are_the_tokens_generated_and_few() {
    let mut engine = FakeEngine::new(EngineFaults::default(), 0);
    let report = probe(&mut engine, &[], 0).unwrap();
    assert_eq!(report.usage.output_tokens, engine.output_tokens);
    assert!(engine.output_tokens < 800 && !report.has_faults(), "{report}");
}

#[test]
fn only_the_named_parameters_are_reported() {
    let report = probe(&mut FakeEngine::new(dropping(&["n"]), 0), &["n"], 0).unwrap();
    assert_eq!(report.findings.iter().map(|finding| finding.parameter).collect::<Vec<_>>(), ["n"]);
    assert!(report.has_faults());
}

#[test]
fn a_server_that_stops_answering_ends_the_run() {
    let gone =
        probe(&mut FakeEngine::new(EngineFaults { overload: 1.0, ..EngineFaults::default() }, 0), &[], 0);
    let error = gone.unwrap_err().to_string();
    assert!(error.contains("503"), "{error}");

    let mut locked = |_: &_| Ok((StatusCode::UNAUTHORIZED, "no".into()));
    let error = run(&mut locked, &plan(&[]), fastrand::Rng::with_seed(0), |_| {}).unwrap_err();
    assert!(error.to_string().contains("--api-key-env"), "{error}");
}

#[test]
fn a_reply_that_ends_before_the_limit_is_asked_for_again() {
    let early = json!({"choices": [{"message": {"content": "1"}, "finish_reason": "stop"}]}).to_string();
    let mut early = Some(early);
    let mut engine = FakeEngine::new(EngineFaults::default(), 0);
    let mut send = |body: &serde_json::Value| match early.take_if(|_| body["max_tokens"] == 6) {
        Some(early) => Ok((StatusCode::OK, early.into())),
        None => Ok(engine.send(body)),
    };
    let report = run(&mut send, &plan(&["max_tokens"]), fastrand::Rng::with_seed(0), |_| {}).unwrap();
    assert_eq!((report.findings[0].result.verdict, report.usage.requests), (ProbeVerdict::Honoured, 4));
}
