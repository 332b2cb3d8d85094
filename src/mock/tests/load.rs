//! Ranks, and prefill that takes time.

use super::Engine::{Sglang, Vllm};
use super::*;

fn cached(reply: &str) -> Value {
    serde_json::from_str::<Value>(reply).unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
}

#[test]
fn each_rank_has_its_own_cache_and_takes_its_turn_unless_one_is_named() {
    let hits = [
        (Vllm, r#"vllm:prefix_cache_hits_total{engine="1",model_name="mock"} 96.0"#),
        (Sglang, r#"{dp_rank="1",engine_type="unified",model_name="mock",mode="device_hit"} 96.0"#),
    ];
    for (engine, line) in hits {
        let mock = Running::with(Options { engine, ranks: 2, ..Options::default() });
        let body = json!({"prompt": Vec::from_iter(100..133)}).to_string();
        let found = [Some("1"), Some("1"), Some("1"), None, None, None]
            .map(|rank| cached(&mock.on_rank(rank, COMPLETIONS, Some(&body)).1));
        assert_eq!(found, [0, 32, 32, 0, 32, 32]);
        assert!(mock.exchange("/metrics", None).1.contains(line));
    }
}

#[test]
fn a_rank_that_does_not_exist_is_refused() {
    for (engine, rank, status, words) in [
        (Vllm, "2", 400, "data_parallel_rank 2 is out of range [0, 2)."),
        (Vllm, "x", 200, "choices"),
        (Sglang, "-1", 400, "routed_dp_rank=-1 out of range [0, 2)"),
        (Sglang, "x", 400, "must be an integer, got 'x'"),
    ] {
        let mock = Running::with(Options { engine, ranks: 2, ..Options::default() });
        let reply = mock.on_rank(Some(rank), CHAT, Some(&request(json!({}))));
        assert!(reply.0 == status && reply.1.contains(words), "{reply:?}");
    }
}

#[test]
fn requests_wait_behind_a_slow_prefill_until_its_client_hangs_up() {
    let mock = Running::with(Options { prefill_rate: Some(1), ..Options::default() });
    let long = json!({"prompt": "long".repeat(3600)});
    let first = mock.open(COMPLETIONS, long.clone());
    mock.reaches("vllm:num_requests_running", 1.0);
    let (second, _short) = (mock.open(COMPLETIONS, long), {
        mock.reaches("vllm:num_requests_waiting", 1.0);
        mock.open(COMPLETIONS, json!({"stream": true}))
    });
    mock.reaches("vllm:num_requests_waiting", 2.0);
    drop(second);
    mock.reaches("vllm:num_requests_waiting", 1.0);
    assert_eq!(mock.metric("vllm:generation_tokens_total"), 0.0);
    drop(first);
    mock.reaches("vllm:request_success_total", 1.0);
}
