//! Ranks, prefill that takes time, and the engine model.

use super::MockKind::{Sglang, Vllm};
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
        let mock = RunningMock::with_options(MockOptions { engine, ranks: 2, ..MockOptions::default() });
        let body = json!({"prompt": Vec::from_iter(100..133)}).to_string();
        let found = [Some("1"), Some("1"), Some("1"), None, None, None]
            .map(|rank| cached(&mock.exchange_on_rank(rank, COMPLETIONS, Some(&body)).1));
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
        let mock = RunningMock::with_options(MockOptions { engine, ranks: 2, ..MockOptions::default() });
        let reply = mock.exchange_on_rank(Some(rank), CHAT, Some(&request(json!({}))));
        assert!(reply.0 == status && reply.1.contains(words), "{reply:?}");
    }
}

#[test]
fn requests_wait_behind_a_slow_prefill_until_its_client_hangs_up() {
    let mock = RunningMock::with_options(MockOptions { prefill_rate: Some(1), ..MockOptions::default() });
    let long = json!({"prompt": "long".repeat(3600)});
    let first = mock.open(COMPLETIONS, long.clone());
    mock.wait_for_metric("vllm:num_requests_running", 1.0);
    let second = mock.open(COMPLETIONS, long);
    mock.wait_for_metric("vllm:num_requests_waiting", 1.0);
    let _short = mock.open(COMPLETIONS, json!({"stream": true}));
    mock.wait_for_metric("vllm:num_requests_waiting", 2.0);
    drop(second);
    mock.wait_for_metric("vllm:num_requests_waiting", 1.0);
    assert_eq!(mock.metric("vllm:generation_tokens_total"), 0.0);
    drop(first);
    mock.wait_for_metric("vllm:request_success_total", 1.0);
}

fn at_speed(engine: MockKind, speed: f64) -> RunningMock {
    let block_size = 16.try_into().ok();
    RunningMock::with_options(MockOptions {
        engine,
        speed: Some(speed),
        cache_tokens: 16_000,
        block_size,
        ..MockOptions::default()
    })
}

#[test]
fn at_speed_an_answer_has_exactly_its_length_in_few_events_and_its_prompt_is_cached() {
    let mock = at_speed(Vllm, 50.0);
    let ask = json!({"prompt": "four".repeat(100), "max_tokens": 2000, "ignore_eos": true});
    let stream = mock.exchange(COMPLETIONS, Some(&request(merged(ask.clone(), json!({"stream": true}))))).1;
    assert_eq!(stream.matches(" the").count(), 2000);
    assert!(stream.matches("data: ").count() < 1000 && stream.contains(r#""finish_reason":"length""#));

    let asked = jiff::Timestamp::now();
    let whole = mock.ask(COMPLETIONS, ask);
    let answered = jiff::Timestamp::now();
    let first_token = whole["mock_first_token_us"].as_i64().unwrap();
    // A step takes at least 6 ms. These are lower bounds, which a busy machine cannot break.
    assert!(first_token - asked.as_microsecond() >= 6000 / 50);
    assert!(first_token <= answered.as_microsecond());
    assert!(answered.duration_since(asked).as_micros() >= 2000 * 6000 / 50);
    assert_eq!([&whole["usage"]["completion_tokens"], &cached(&whole.to_string())], [2000, 96]);

    assert_eq!(mock.ask(CHAT, json!({}))["choices"][0]["finish_reason"], "stop");
    assert_eq!(mock.metric("vllm:generation_tokens_total"), 4032.0);
    assert_eq!(mock.metric("vllm:prefix_cache_hits_total"), 96.0);
}

#[test]
fn at_speed_a_request_waits_for_memory_and_a_hang_up_frees_it() {
    let gauges = [
        (Vllm, ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]),
        (Sglang, ["sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage"]),
    ];
    for (engine, [running, waiting, usage]) in gauges {
        let mock = at_speed(engine, 1.0);
        let ask =
            |stream| json!({"prompt": [7, 8], "max_tokens": 11_998, "ignore_eos": true, "stream": stream});
        let first = mock.open(COMPLETIONS, ask(true));
        mock.wait_for_metric(usage, 0.75);
        let second = mock.open(COMPLETIONS, ask(false));
        mock.wait_for_metric(waiting, 1.0);
        if engine == Sglang {
            let loads: Value =
                serde_json::from_str(&mock.exchange("/v1/loads?include=core", None).1).unwrap();
            assert_eq!(
                [&loads["loads"][0]["num_waiting_reqs"], &loads["loads"][0]["num_used_tokens"]],
                [1, 12_000]
            );
        }
        drop(first);
        mock.wait_for_metric(waiting, 0.0);
        assert_eq!(mock.metric(running), 1.0);
        drop(second);
        mock.wait_for_metric(usage, 0.0);
    }
}

#[test]
fn at_speed_each_choice_of_each_prompt_is_answered() {
    let mock = at_speed(Vllm, 50.0);
    let prompts = ["four".repeat(40), "five".repeat(20)];
    let ask = json!({"prompt": prompts, "n": 3, "max_tokens": 50, "ignore_eos": true});
    let reply = mock.ask(COMPLETIONS, ask.clone());
    let choices = reply["choices"].as_array().unwrap();
    assert_eq!(choices.len(), 6);
    assert!(choices.iter().all(|choice| choice["text"] == " the".repeat(50)));
    assert_eq!([&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]], [60, 300]);
    assert_eq!(cached(&reply.to_string()), 0);
    assert_eq!(cached(&mock.ask(COMPLETIONS, ask.clone()).to_string()), 32 + 16);

    let stream = mock.exchange(COMPLETIONS, Some(&request(merged(ask, json!({"stream": true}))))).1;
    assert_eq!(stream.matches(" the").count(), 300);
    assert_eq!(stream.matches(r#""finish_reason":"length""#).count(), 6);
    for refused in
        [json!({"prompt": ["a", ""]}), json!({"prompt": []}), json!({"prompt": vec!["a"; 9], "n": 128})]
    {
        assert_eq!(mock.post(COMPLETIONS, refused).0, 400);
    }
}

#[test]
fn at_speed_each_rank_runs_no_more_sequences_than_its_limit() {
    let gauges = [
        (Vllm, ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]),
        (Sglang, ["sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage"]),
    ];
    for (engine, [running, waiting, usage]) in gauges {
        let mock = RunningMock::with_options(MockOptions {
            engine,
            ranks: 2,
            speed: Some(1.0),
            max_num_seqs: 4.try_into().ok(),
            ..MockOptions::default()
        });
        let ask = |prompt, n| json!({"prompt": prompt, "n": n, "max_tokens": 30_000, "ignore_eos": true});
        let six = mock.open(COMPLETIONS, ask(json!([[7], [8]]), 3));
        mock.wait_for_metric(waiting, 2.0);
        mock.wait_for_metric(running, 4.0);
        // The next request goes to the other rank, which has room.
        let three = mock.open(CHAT, ask(Value::Null, 3));
        mock.wait_for_metric(running, 7.0);
        assert_eq!(mock.metric(waiting), 2.0);
        drop(six);
        mock.wait_for_metric(running, 3.0);
        assert_eq!(mock.metric(waiting), 0.0);
        drop(three);
        mock.wait_for_metric(usage, 0.0);
    }
}
