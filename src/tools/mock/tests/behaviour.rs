//! Defaults, limits, the cache, stored responses and hang-ups.

use super::MockKind::{Sglang, Vllm};
use super::*;

#[test]
fn five_prompts_that_share_160_of_161_tokens_give_805_queries_and_640_hits() {
    let mock = RunningMock::for_engine(Vllm);
    let cached = [0, 1, 2, 3, 4].map(|last| {
        let reply = mock.ask(COMPLETIONS, json!({"prompt": Vec::from_iter((100..260).chain([last]))}));
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    });
    assert_eq!(cached, [0, 160, 160, 160, 160]);
    assert_eq!(mock.metric("vllm:prefix_cache_queries_total"), 805.0);
    assert_eq!(mock.metric("vllm:prefix_cache_hits_total"), 640.0);
    assert_eq!(mock.metric("vllm:generation_tokens_total"), 80.0);
    assert_eq!(mock.metric("vllm:request_success_total"), 5.0);
}

#[test]
fn an_answer_that_is_sent_back_hits_the_cache_unless_the_salt_differs() {
    let mock = RunningMock::for_engine(Sglang);
    let first = mock.ask(CHAT, json!({}));
    let user = json!({"role": "user", "content": "Hi"});
    let cached = |salt: Value| {
        let next = json!({"messages": [user, first["choices"][0]["message"], user], "cache_salt": salt});
        mock.ask(CHAT, next)["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    assert_eq!(cached(json!("other")), 0);
    let hits = cached(Value::Null);
    assert_eq!(first["usage"]["total_tokens"], hits + 1);
    assert_eq!(mock.metric("sglang:cached_tokens_total"), hits as f64);
}

#[test]
fn defaults_and_rewrites_depend_on_the_engine_and_the_route() {
    let defaults = [("top_k", 20.0), ("min_p", 0.1), ("presence_penalty", 1.5), ("max_new_tokens", 12.0)];
    let defaults = Vec::from(defaults.map(|(name, value)| (name.to_owned(), value)));
    let start = |engine| {
        RunningMock::with_options(MockOptions {
            engine,
            defaults: defaults.clone(),
            context_length: 100,
            ..MockOptions::default()
        })
    };
    let vllm = start(Vllm);
    let sglang = start(Sglang);
    #[rustfmt::skip]
    let rows = [
        (&vllm, CHAT, json!({}), json!({"temperature": 1.0, "top_k": 20, "presence_penalty": 1.5, "max_tokens": 12})),
        (&vllm, COMPLETIONS, json!({"top_k": null}), json!({"top_k": 20, "max_tokens": 16})),
        (&vllm, RESPONSES, json!({"n": 2, "seed": 7}), json!({"n": 1, "seed": 7, "max_tokens": 12})),
        (&vllm, MESSAGES, json!({"max_tokens": 2, "min_p": 0.5, "seed": 7}), json!({"min_p": 0.1, "seed": null})),
        (&vllm, CHAT, json!({"temperature": 0, "top_p": 0.5}), json!({"top_p": 1.0, "top_k": 0, "min_p": 0.0})),
        (&vllm, CHAT, json!({"temperature": "1e-9", "seed": -1}), json!({"temperature": 0.01, "seed": null})),
        (&vllm, CHAT, json!({"max_tokens": 1, "max_completion_tokens": 100}), json!({"max_tokens": 92})),
        (&sglang, CHAT, json!({}), json!({"temperature": 1.0, "top_k": 20, "presence_penalty": 0.0, "max_tokens": 92})),
        (&sglang, COMPLETIONS, json!({}), json!({"top_k": 1 << 30, "min_p": 0.0, "max_tokens": 16})),
        (&sglang, RESPONSES, json!({"seed": 7}), json!({"temperature": 0.7, "top_k": 20, "seed": null})),
        (&sglang, MESSAGES, json!({"max_tokens": 2, "min_p": 0.5}), json!({"min_p": 0.1, "max_tokens": 2})),
        (&sglang, CHAT, json!({"temperature": 0, "top_k": 0}), json!({"temperature": 1.0, "top_k": 1})),
    ];
    for (mock, path, sent, expected) in rows {
        mock.ask(path, sent.clone());
        let ran = mock.last_logged()["params"].take();
        assert_eq!(merged(ran.clone(), expected), ran, "{path} {sent}");
    }
}

#[test]
fn each_engine_refuses_in_its_own_words() {
    let too_long = "maximum context length is 32768 tokens on this server. You requested a total of 32776 \
                    tokens: 8 tokens from the input messages and 32768 tokens for the completion.";
    for (engine, sent, words) in [
        (Vllm, json!({"max_tokens": 32769}), "cannot be greater than max_model_len=32768"),
        (Vllm, json!({"temperature": 0, "n": 2}), "n must be 1 when using greedy sampling"),
        (Vllm, json!({"cache_salt": "a/b"}), "cache_salt"),
        (Sglang, json!({"max_tokens": 32768}), too_long),
        (Sglang, json!({"top_k": 0}), "top_k must be -1 (disable) or at least 1, got 0."),
        (Sglang, json!({"presence_penalty": null}), "valid number"),
    ] {
        let (status, reply) = RunningMock::for_engine(engine).post(CHAT, sent);
        assert!(status == 400 && reply.to_string().contains(words), "{status} {reply}");
    }
}

#[test]
fn the_log_holds_the_request_as_it_was_sent() {
    let mock = RunningMock::for_engine(Vllm);
    let body = r#"{ "prompt":"Hi",  "top_p": 0.50 }"#;
    mock.exchange(COMPLETIONS, Some(body));
    let line = mock.last_logged();
    assert_eq!([&line["path"], &line["body"], &line["request_id"]], [COMPLETIONS, body, "r1"]);
    assert_eq!(line["headers"]["x-request-id"], "r1");
}

#[test]
fn a_default_overrides_the_generation_config_file() {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, r#"{"temperature": 0.3, "top_p": 0.5, "do_sample": true}"#).unwrap();
    let generation_config = Some(file.path().into());
    let defaults = vec![("top_p".into(), 0.8)];
    let mock =
        RunningMock::with_options(MockOptions { generation_config, defaults, ..MockOptions::default() });
    let ran = &mock.ask("/v1/chat/completions/render", json!({}))["sampling_params"];
    assert_eq!(json!([ran["temperature"], ran["top_p"], ran["top_k"]]), json!([0.3, 0.8, null]));
}

#[test]
fn vllm_echoes_resolved_values_and_sglang_the_request() {
    assert_eq!(RunningMock::for_engine(Vllm).ask(RESPONSES, json!({}))["temperature"], 0.6);
    assert_eq!(RunningMock::for_engine(Sglang).ask(RESPONSES, json!({}))["temperature"], Value::Null);
}

#[test]
fn only_sglang_continues_a_stored_response() {
    for (engine, status) in [(Vllm, 404), (Sglang, 200)] {
        let mock = RunningMock::for_engine(engine);
        let first = mock.ask(RESPONSES, json!({}));
        let fetched = mock.exchange(&format!("{RESPONSES}/{}", first["id"].as_str().unwrap()), None);
        let next = mock.post(RESPONSES, json!({"previous_response_id": first["id"]}));
        assert_eq!([fetched.0, next.0], [status; 2]);
        assert_eq!(mock.post(RESPONSES, json!({"previous_response_id": "resp_x"})).0, 404);
        if engine == Sglang {
            assert_eq!(fetched.1, first.to_string());
            assert!(next.1["usage"]["input_tokens"].as_u64() > first["usage"]["total_tokens"].as_u64());
        }
    }
}

#[test]
fn a_client_that_hangs_up_ends_its_generation() {
    let mock = RunningMock::with_options(MockOptions { token_ms: 3_600_000, ..MockOptions::default() });
    for stream in [true, false] {
        let client = mock.open(CHAT, json!({"stream": stream}));
        mock.wait_for_metric("vllm:num_requests_running", 1.0);
        drop(client);
        mock.wait_for_metric("vllm:num_requests_running", 0.0);
    }
    assert_eq!(mock.metric("vllm:request_success_total"), 0.0);
}
