//! Logprobs mean what the imitated engine's mean, and faults show in nothing but the output.

use super::MockKind::{Sglang, Vllm};
use super::*;
use crate::tools::mock::faults::IgnoredParam;

fn positions(mock: &RunningMock, fields: Value) -> Vec<Value> {
    let asked = json!({"logprobs": true, "top_logprobs": 20, "temperature": 1, "top_p": 1, "top_k": -1});
    let mut reply = mock.ask(CHAT, merged(asked, fields));
    serde_json::from_value(reply["choices"][0]["logprobs"]["content"].take()).unwrap()
}

/// Returns a position's top logprobs in falling order.
fn top(position: &Value) -> Vec<f64> {
    let listed = position["top_logprobs"].as_array().unwrap();
    let mut top = Vec::from_iter(listed.iter().map(|token| token["logprob"].as_f64().unwrap()));
    top.sort_by(|a, b| b.total_cmp(a));
    top
}

/// Returns how far the first position's best token is ahead of the next.
fn lead(mock: &RunningMock, fields: Value) -> f64 {
    let top = top(&positions(mock, merged(json!({"max_tokens": 1}), fields))[0]);
    top[0] - top[1]
}

fn with_faults(faults: MockFaults) -> RunningMock {
    RunningMock::with_options(MockOptions { faults, ..MockOptions::default() })
}

#[test]
fn vllm_gives_raw_logprobs_and_sglang_those_after_bias_and_temperature() {
    let [vllm, sglang] = [Vllm, Sglang].map(RunningMock::for_engine);
    let raw = lead(&vllm, json!({}));
    let cold = json!({"temperature": 0.5, "top_k": 2});
    assert_eq!(lead(&vllm, merged(cold.clone(), json!({"logit_bias": {"100": 40}}))), raw);
    assert!((lead(&sglang, cold.clone()) - 2.0 * raw).abs() < 1e-4);
    let biased = |bias| lead(&sglang, merged(cold.clone(), json!({"logit_bias": {"100": bias}})));
    assert!((biased(50) - biased(40) - 20.0).abs() < 1e-4);
}

#[test]
fn vllm_lists_the_sampled_token_first_and_at_most_20() {
    let mock = RunningMock::for_engine(Vllm);
    let biased = json!({"max_tokens": 1, "logit_bias": {"100": 100}});
    let position = &positions(&mock, biased.clone())[0];
    assert_eq!([&position["token"], &position["top_logprobs"][0]["token"]], [" t100"; 2]);
    assert_eq!(top(position).len(), 20);
    let completion = mock.ask(COMPLETIONS, merged(biased, json!({"logprobs": 20})));
    assert_eq!(completion["choices"][0]["logprobs"]["top_logprobs"][0].as_object().unwrap().len(), 21);
    for refused in [
        json!({"logprobs": true, "top_logprobs": 21}),
        json!({"top_logprobs": 1}),
        json!({"logit_bias": {"-1": 1}}),
        json!({"logit_bias": {"a": 1}}),
    ] {
        assert_eq!(mock.post(CHAT, refused).0, 400);
    }
}

#[test]
fn the_best_token_is_drawn_as_often_as_its_logprob_says() {
    for mock in [Vllm, Sglang].map(RunningMock::for_engine) {
        let all = positions(&mock, json!({"max_tokens": 1000, "ignore_eos": true, "seed": 1}));
        let expected: f64 = all.iter().map(|position| top(position)[0].exp()).sum();
        let drawn = all.iter().filter(|position| position["logprob"] == top(position)[0]).count();
        assert!((drawn as f64 - expected).abs() < 50.0, "{drawn} against {expected}");
        let entropy = -all.iter().map(|position| position["logprob"].as_f64().unwrap()).sum::<f64>() / 1000.0;
        assert!((1.0..2.2).contains(&entropy), "{entropy}");
    }
}

#[test]
fn a_stream_has_the_same_logprobs() {
    for mock in [Vllm, Sglang].map(RunningMock::for_engine) {
        let fields = json!({"logprobs": true, "top_logprobs": 3, "seed": 1, "max_tokens": 5});
        let stream = mock.exchange(CHAT, Some(&request(merged(fields.clone(), json!({"stream": true}))))).1;
        let chunks =
            stream.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
        let position = |chunk: Value| chunk["choices"][0]["logprobs"]["content"].get(0).cloned();
        let whole = mock.ask(CHAT, fields);
        assert_eq!(Value::from_iter(chunks.filter_map(position)), whole["choices"][0]["logprobs"]["content"]);
    }
}

#[test]
fn other_weights_give_other_logprobs() {
    let usual = lead(&RunningMock::for_engine(Vllm), json!({}));
    let other = lead(&with_faults(MockFaults { weights: 1, ..MockFaults::default() }), json!({}));
    let rounded =
        lead(&with_faults(MockFaults { weights_error: Some(0.01), ..MockFaults::default() }), json!({}));
    assert!((other - usual).abs() > 0.02);
    assert!(rounded != usual && (rounded - usual).abs() <= 0.02);
}

#[test]
fn a_faulty_sampler_reports_what_it_was_sent() {
    let ignored = vec![IgnoredParam::TopP];
    let mock = with_faults(MockFaults { scale_temperature: Some(2.0), ignored, ..MockFaults::default() });
    let sent = json!({"temperature": 0.5, "top_p": 0.25, "top_k": -1, "seed": 3});
    let rendered = &mock.ask("/v1/chat/completions/render", sent.clone())["sampling_params"];
    assert_eq!([&rendered["temperature"], &rendered["top_p"]], [0.5, 0.25]);
    let really = json!({"temperature": 1, "top_p": 1, "top_k": -1, "seed": 3});
    assert_eq!(mock.ask(CHAT, sent)["choices"], RunningMock::for_engine(Vllm).ask(CHAT, really)["choices"]);
    assert_eq!(mock.last_logged()["params"]["temperature"], 1.0);
}
