//! Measures simulated engines, whose samplers are honest or faulty in known ways.

mod engine;
mod false_alarms;

use std::ops::RangeInclusive;

use engine::Engine;
use serde_json::{Map, Value as Json, json};

use super::*;
use crate::core::engine::{Dialect, Endpoint, EngineFamily, Param};

const FAMILIES: [EngineFamily; 3] = [EngineFamily::Vllm, EngineFamily::Sglang, EngineFamily::LlamaCpp];

/// Reads a claim as it displays. What it leaves out is known to be neutral.
fn claim(text: &str) -> Claim {
    let value = |param: Param| {
        let number = text.split(", ").find_map(|pair| pair.strip_prefix(param.name()));
        Some(number.map_or(claim::neutral(param), |number| number.trim().parse().unwrap()))
    };
    Claim::of(value)
}

fn dialect(family: EngineFamily) -> Dialect {
    Dialect::of(crate::core::engine::Engine::new(family))
}

fn measure_within(engine: &Engine, claim: Claim, tokens: RangeInclusive<u64>, nonce: u64) -> SamplerResult {
    run(engine, SamplerMeasurement::new(claim, &dialect(engine.family).engine, tokens, nonce), nonce)
}

fn run(engine: &Engine, mut measurement: SamplerMeasurement, seed: u64) -> SamplerResult {
    let claim = measurement.claim;
    let dialect = dialect(engine.family);
    let route = dialect.route(Endpoint::generating().next().unwrap()).unwrap();
    let used = Claim::PARAMS.into_iter().filter(|&param| claim.uses(param) || param == Param::Temperature);
    let planned: Map<_, _> = used
        .filter_map(|param| Some((route.fields[param].written_as().into(), claim.value(param)?.into())))
        .collect();
    let mut random = fastrand::Rng::with_seed(seed);
    while let Some(request) = measurement.next_request() {
        match engine.answer(request.body(&planned, route), &mut random) {
            Some(reply) => measurement.add_reply(reply),
            None => measurement.add_refusal(),
        }
    }
    measurement.result()
}

fn measure(engine: &Engine, claimed: &str) -> SamplerResult {
    let result = measure_within(engine, claim(claimed), USUAL_TOKENS, 1);
    assert!(result.tokens <= *USUAL_TOKENS.end(), "{result:?}");
    result
}

fn behind(family: EngineFamily, hop: fn(&mut Json)) -> Engine {
    Engine { hop, ..Engine::new(family) }
}

fn drop_fields(body: &mut Json, names: &[&str]) {
    body.as_object_mut().unwrap().retain(|name, _| !names.contains(&name.as_str()));
}

fn multiply(body: &mut Json, name: &str, factor: f64) {
    body[name] = json!(body[name].as_f64().map(|value| value * factor));
}

#[track_caller]
fn assert_differs(result: &SamplerResult, param: &str, within: u64) {
    assert_eq!(result.verdict, SamplerVerdict::Differs, "{result:?}");
    assert!(result.differing.iter().any(|it| it == param), "{result:?}");
    assert!(result.found_after.unwrap() <= within && !result.message.is_empty(), "{result:?}");
}

#[test]
fn an_honest_sampler_is_consistent_and_says_what_held() {
    for family in FAMILIES {
        let result = measure(&Engine::new(family), "temperature 0.7, top_p 0.8, presence_penalty 1.5");
        assert_eq!(result.verdict, SamplerVerdict::Consistent, "{result:?}");
        assert_eq!(result.held, ["temperature", "top_p", "presence_penalty"], "{result:?}");
        assert_eq!(result.logprobs, Some(Engine::new(family).kind));
        assert!(
            result.temperature.unwrap().holds(0.7) && result.message.contains("would have been detected")
        );
    }
}

#[test]
fn a_multiplied_temperature_is_found_within_500_tokens_and_measured() {
    for family in FAMILIES {
        for (claimed, ran) in [("temperature 0.7", 0.98), ("temperature 0.6, top_p 0.9, top_k 20", 0.84)] {
            let result = measure(&behind(family, |body| multiply(body, "temperature", 1.4)), claimed);
            assert_differs(&result, "temperature", 500);
            assert!(result.temperature.unwrap().holds(ran), "{result:?}");
        }
    }
}

#[test]
fn a_dropped_temperature_is_measured_as_the_engines_default() {
    for family in FAMILIES {
        let engine = behind(family, |body| drop_fields(body, &["temperature"]));
        let result = measure(&Engine { defaults: claim("temperature 0.6"), ..engine }, "temperature 1");
        assert_differs(&result, "temperature", 500);
        assert!(result.temperature.unwrap().holds(0.6), "{result:?}");
    }
}

#[test]
fn a_dropped_filter_is_named_and_the_temperature_is_not_blamed() {
    for family in FAMILIES {
        let engine = behind(family, |body| drop_fields(body, &["top_p", "top_k", "min_p"]));
        for (claimed, filter, within) in [
            ("temperature 0.7, top_p 0.8", "top_p", 100),
            ("temperature 0.7, min_p 0.1", "min_p", 100),
            ("temperature 0.7, top_k 5", "top_k", 100),
            ("temperature 1, top_k 20", "top_k", 500),
        ] {
            let result = measure(&engine, claimed);
            assert_differs(&result, filter, within);
            assert_eq!(result.differing, [filter], "{result:?}");
        }
    }
}

#[test]
fn a_filter_that_nobody_asked_for_is_found() {
    for family in FAMILIES {
        let result = measure(&behind(family, |body| body["top_p"] = json!(0.8)), "temperature 1");
        assert_differs(&result, "top_p", 500);
        let result = measure(&behind(family, |body| body["top_k"] = json!(20)), "temperature 1");
        assert_differs(&result, "top_k", 500);
    }
}

#[test]
fn greedy_decoding_is_told_from_sampling_in_both_directions() {
    for family in FAMILIES {
        let result = measure(&Engine::new(family), "temperature 0");
        assert_eq!(result.verdict, SamplerVerdict::Consistent, "{result:?}");
        let result = measure(&behind(family, |body| body["temperature"] = json!(0.7)), "temperature 0");
        assert_differs(&result, "temperature", 50);
        assert!(result.temperature.unwrap().holds(0.7), "{result:?}");
        let result = measure(&behind(family, |body| body["temperature"] = json!(0)), "temperature 0.7");
        assert_differs(&result, "temperature", 100);
        assert!(result.temperature.unwrap().measured < 0.1, "{result:?}");
    }
}

#[test]
fn a_dropped_or_weakened_penalty_is_found() {
    for family in FAMILIES {
        let dropping = behind(family, |body| {
            drop_fields(body, &["frequency_penalty", "repetition_penalty", "repeat_penalty"]);
        });
        for param in ["frequency_penalty", "repetition_penalty"] {
            let claimed = format!("temperature 0.7, {param} 1.1");
            assert_differs(&measure(&dropping, &claimed), param, 1500);
            assert!(measure(&Engine::new(family), &claimed).held.contains(&param.into()), "{family} {param}");
        }
        let weakening = behind(family, |body| multiply(body, "presence_penalty", 0.2));
        assert_differs(
            &measure(&weakening, "temperature 0.7, presence_penalty 1.5"),
            "presence_penalty",
            1500,
        );
    }
}

#[test]
fn a_penalty_that_nobody_asked_for_is_found_in_raw_logprobs() {
    let engine = behind(EngineFamily::Vllm, |body| body["presence_penalty"] = json!(1.5));
    assert_differs(&measure(&engine, "temperature 0.7"), "presence_penalty", 500);
}

#[test]
fn the_meaning_of_logprobs_is_found_by_behaviour() {
    use LogprobsKind::{AfterFilters, AfterPenalties, AfterTemperature};
    let claimed = "temperature 0.7, top_p 0.8";
    let hops: [fn(&mut Json); 2] = [|_| {}, |body| drop_fields(body, &["logit_bias"])];
    for (family, kind) in [
        (EngineFamily::Vllm, AfterFilters),
        (EngineFamily::Sglang, AfterPenalties),
        (EngineFamily::Openai, AfterTemperature),
    ] {
        for hop in hops {
            let result = measure(&Engine { kind, ..behind(family, hop) }, claimed);
            assert_eq!(
                (result.verdict, result.logprobs),
                (SamplerVerdict::Consistent, Some(kind)),
                "{result:?}"
            );
        }
        let engine = Engine { kind, ..behind(family, |body| drop_fields(body, &["top_p"])) };
        assert_differs(&measure(&engine, claimed), "top_p", 100);
    }
}

#[test]
fn penalties_hold_on_sglang_where_its_logprobs_show_no_temperature() {
    let original = Engine { kind: LogprobsKind::AfterPenalties, ..Engine::new(EngineFamily::Sglang) };
    let unbiased = behind(EngineFamily::Sglang, |body| drop_fields(body, &["logit_bias"]));
    for (engine, temperature) in [(original, 0.7), (unbiased, 0.0)] {
        let result = measure(&engine, &format!("temperature {temperature}, presence_penalty 1.5"));
        assert_eq!(result.held, ["temperature", "presence_penalty"], "{result:?}");
    }
}

#[test]
fn an_ignored_temperature_is_found_although_the_default_is_unknown() {
    let engine = behind(EngineFamily::Sglang, |body| body["temperature"] = json!(1));
    let result = measure_within(&engine, Claim::default(), USUAL_TOKENS, 1);
    assert_differs(&result, "temperature", 1500);
    assert!(result.message.contains("sent only for the measurement"), "{result:?}");
}

#[test]
fn a_repeat_needs_higher_odds() {
    let engine = behind(EngineFamily::Vllm, |body| multiply(body, "temperature", 1.4));
    let new =
        || SamplerMeasurement::new(claim("temperature 0.7"), &dialect(engine.family).engine, 700..=700, 1);
    let [first, repeat] = [new(), new().repeated()].map(|it| run(&engine, it, 1).found_after.unwrap());
    assert!(first < repeat && repeat <= 500, "{first} {repeat}");
}

#[test]
fn an_engine_without_logprobs_is_not_observable() {
    let silent = behind(EngineFamily::Vllm, |body| drop_fields(body, &["top_logprobs"]));
    let refusing = Engine { max_top_logprobs: 0, ..Engine::new(EngineFamily::Vllm) };
    for engine in [silent, refusing] {
        assert_eq!(measure(&engine, "temperature 0.7").verdict, SamplerVerdict::NotObservable);
    }
    let sparing = Engine { max_top_logprobs: 5, ..Engine::new(EngineFamily::Vllm) };
    assert_eq!(measure(&sparing, "temperature 0.7").verdict, SamplerVerdict::Consistent);
}

#[test]
fn a_model_that_is_sure_of_its_text_gives_too_little_evidence() {
    let sure = (0..40).map(|rank| if rank == 0 { 0.0 } else { -18.0 - f64::from(rank) / 10.0 }).collect();
    let engine =
        Engine { positions: vec![sure], ..behind(EngineFamily::Vllm, |it| multiply(it, "temperature", 1.4)) };
    assert_eq!(measure(&engine, "temperature 0.7").verdict, SamplerVerdict::TooLittleEvidence);
}

#[test]
fn the_estimate_from_3000_tokens_is_within_a_twentieth() {
    for family in FAMILIES {
        let engine = behind(family, |body| multiply(body, "temperature", 1.4));
        let result = measure_within(&engine, claim("temperature 0.7"), 3000..=3000, 2);
        assert!((result.temperature.unwrap().measured - 0.98).abs() < 0.05, "{result:?}");
    }
}

#[test]
fn an_unknown_default_is_switched_off_and_not_guessed() {
    let engine =
        Engine { defaults: claim("temperature 0.6, top_p 0.5"), ..Engine::new(EngineFamily::Sglang) };
    let claim = Claim { temperature: Some(0.7), ..Claim::default() };
    assert_eq!(measure_within(&engine, claim, USUAL_TOKENS, 1).verdict, SamplerVerdict::Consistent);
}

#[test]
fn a_request_has_a_fresh_seed_where_one_is_fixed_and_no_field_that_a_hosted_endpoint_would_refuse() {
    let bodies = |family, planned: Json| {
        let dialect = dialect(family);
        let route = dialect.route(Endpoint::generating().next().unwrap()).unwrap();
        let mut measurement = SamplerMeasurement::new(Claim::default(), &dialect.engine, USUAL_TOKENS, 1);
        [(); 2].map(|()| {
            let body = measurement.next_request().unwrap().body(planned.as_object().unwrap(), route);
            measurement.add_refusal();
            body
        })
    };
    for (family, planned) in [(EngineFamily::Vllm, json!({"seed": 7})), (EngineFamily::LlamaCpp, json!({}))] {
        let [first, second] = bodies(family, planned);
        assert!(first["seed"].is_u64() && first["seed"] != second["seed"]);
    }
    let [hosted, _] = bodies(EngineFamily::Openai, json!({"max_completion_tokens": 9}));
    for name in ["top_k", "min_p", "repetition_penalty", "max_completion_tokens"] {
        assert!(hosted.get(name).is_none(), "{hosted}");
    }
}
