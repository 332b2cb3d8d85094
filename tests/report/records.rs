//! Lines as the gateway writes them, for the tests and the benchmark.

use serde_json::{Value, json};

pub const TIME: &str = "2026-12-25T08:00:00.000Z";

/// The experiment `cooler`, in phase `51ac`.
pub fn design(weights: [u32; 2]) -> Value {
    json!({"v": 1, "type": "experiment", "time": TIME, "name": "cooler", "phase": "51ac", "algorithm": 1,
        "aa": false, "enroll": 1.0, "isolate_cache": false, "arms": {
            "warm": {"weight": weights[0], "force": {"temperature": 0.7}},
            "cool": {"weight": weights[1], "force": {"temperature": 0.2}}}})
}

pub fn id(number: u64) -> String {
    format!("01MAP5DDTK{number:016}")
}

pub fn request(number: u64, arm: &str, unit: u64) -> Value {
    let temperature = if arm == "cool" { 0.2 } else { 0.7 };
    let preset = |value: Value| {
        json!({"sent": value, "effective": value, "source": "preset", "action": "defaulted",
            "evidence": "sent"})
    };
    let engine =
        |value: Value, evidence| json!({"effective": value, "source": "engine", "evidence": evidence});
    json!({"v": 1, "instance": "gw-0", "seq": number, "type": "request", "time": TIME, "id": id(number),
        "config": "42283ea8a1f8edf2", "surface": "chat", "path": "/v1/chat/completions", "model": "qwen3",
        "served_model": "Qwen/Qwen3-32B", "mode": "non_thinking", "stream": true,
        "experiments": {"cooler":
            {"arm": arm, "phase": "51ac", "unit": format!("{unit:032x}"), "reason": "hashed", "algorithm": 1}},
        "sampling": "random",
        "params": {
            "temperature": {"requested": 1.0, "sent": temperature, "effective": temperature, "source": "arm",
                "action": "forced", "evidence": "sent"},
            "top_p": preset(json!(0.8)), "top_k": preset(json!(20)), "min_p": preset(json!(0.0)),
            "presence_penalty": engine(json!(0.0), "probed"), "frequency_penalty": engine(json!(0.0), "probed"),
            "repetition_penalty": engine(json!(1.0), "probed"), "seed": engine(json!(null), "declared"),
            "n": engine(json!(1), "declared"), "max_tokens": preset(json!(256))},
        "edits": ["model"], "warnings": [], "pool": "a", "backend": "http://gpu-1:8000", "engine": "vllm@0.35.0",
        "route": {"reason": "prefix", "predicted_cached_tokens": 80, "queue_ms": 0.0, "attempts": 1},
        "status": 200, "outcome": "ok", "finish_reason": "stop",
        "usage": {"prompt_tokens": 100, "cached_tokens": 80, "completion_tokens": 30},
        "prompt_digest": format!("{number:032x}"), "answer_digest": format!("{number:032x}"),
        "ttft_ms": 40.0, "duration_ms": 200.0})
}

pub fn feedback(request: u64, metric: &str, value: f64) -> Value {
    json!({"v": 1, "type": "feedback", "time": TIME, "id": id(request), "metric": metric, "value": value})
}
