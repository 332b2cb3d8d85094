mod endings;

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;

use super::*;
use crate::core::config::Mode;
use crate::core::engine::{Dialect, EngineSettings, Outcome};
use crate::core::record::{RequestRecord, Time};
use crate::core::sampling::{RequestBody, RuleContext, SamplingPlan};
use crate::core::wire::sse;

/// The record of `request`, given the engine's `reply`.
fn observe(
    engine: &str,
    path: &str,
    request: &str,
    reply: &str,
    mode: Option<Mode>,
) -> (serde_json::Value, ReplyObserver) {
    let endpoint = Endpoint::find(path).unwrap();
    let settings = EngineSettings {
        context: Some(2048),
        ..EngineSettings::new(Arc::new(Dialect::of(engine.parse().unwrap())), None)
    };
    let mut record = RequestRecord::new("id".into(), Time(Timestamp::UNIX_EPOCH), "", endpoint.surface, path);
    let request = RequestBody::read(endpoint, request.as_bytes()).unwrap();
    record.follow(&SamplingPlan::new(&request, &RuleContext::default(), &settings));
    record.outcome = Outcome::Ok;
    record.mode = mode;
    let expected = ExpectedAnswers { prompts: request.prompts(), is_one: request.prompts() == 1 };
    let mut observer = ReplyObserver::new(endpoint, settings.dialect.route(endpoint), expected);
    if reply.starts_with(['{', '[']) {
        observer.read(reply.as_bytes());
    }
    for data in sse::events(reply.as_bytes()).filter_map(sse::data) {
        observer.read(&data);
    }
    observer.complete(&mut record, settings.dialect.route(endpoint), &settings, expected.is_one);
    (json!(record), observer)
}

fn captured(name: &str) -> (serde_json::Value, ReplyObserver) {
    let (path, request, reply) = capture(name);
    observe(name.split('/').next().unwrap(), &path, &request, &reply, None)
}

/// Returns the path, the request's body and the reply.
fn capture(name: &str) -> (String, String, String) {
    let read = |folder| {
        std::fs::read_to_string(format!("{}/tests/{folder}/{name}.http", env!("CARGO_MANIFEST_DIR")))
    };
    let text = read("captures").or_else(|_| read("captures/unmocked")).unwrap();
    let (head, reply) = text.split_once("\n\n").unwrap();
    let sent: Vec<_> = head.lines().filter_map(|line| line.strip_prefix("> ")).collect();
    (sent[0].trim_start_matches("POST ").into(), sent[sent.len() - 1].into(), reply.into())
}

#[test]
fn usage_and_the_end_are_read_from_every_engines_real_replies() {
    for (name, prompt, cached, completion, finish) in [
        ("vllm/chat", 37, Some(0), 8, "stop"),
        ("vllm/completions-stream", 5, Some(0), 2, "length"),
        ("vllm/messages", 37, Some(32), 8, "end_turn"),
        ("vllm/messages-stream", 37, Some(32), 8, "end_turn"),
        ("vllm/responses-stream", 37, Some(32), 8, "completed"),
        ("vllm/generate-stream", 20, Some(16), 2, "length"),
        ("sglang/chat_without_cache_report", 33, None, 1, "length"),
        ("sglang/chat_stream_usage", 33, Some(32), 3, "length"),
        ("sglang/messages_stream", 33, Some(32), 3, "max_tokens"),
        ("sglang/responses", 33, Some(32), 3, "max_output_tokens"),
        ("sglang/native_stream", 4, Some(3), 3, "length"),
        ("llamacpp/completions_stream", 4, Some(3), 3, "length"),
        ("llamacpp/messages_stream", 33, Some(32), 3, "max_tokens"),
        ("llamacpp/responses_stream", 33, Some(32), 3, "completed"),
        ("llamacpp/native_stream", 4, Some(3), 3, "limit"),
    ] {
        let (record, observer) = captured(name);
        assert_eq!(
            observer.usage.first(),
            Usage {
                prompt_tokens: Some(prompt),
                cached_tokens: cached,
                completion_tokens: Some(completion),
                ..Usage::default()
            },
            "{name}"
        );
        assert_eq!(
            (&record["finish_reason"], &record["outcome"], &record["warnings"]),
            (&json!(finish), &json!("ok"), &json!([])),
            "{name}"
        );
    }
}

#[test]
fn an_answer_has_one_hash_streamed_or_not_on_any_surface() {
    let hashes = ["chat", "chat_stream_usage", "messages_stream", "responses", "responses_stream"]
        .map(|name| captured(&format!("sglang/{name}")).1.answer_hash());
    assert!(hashes[0].is_some() && hashes.iter().all(|hash| *hash == hashes[0]), "{hashes:?}");
    assert_eq!(
        captured("sglang/native_stream").1.answer_hash(),
        captured("llamacpp/native_stream").1.answer_hash()
    );
    assert_ne!(captured("sglang/native_stream").1.answer_hash(), hashes[0]);
}

#[test]
fn an_error_inside_a_200_is_never_ok() {
    for name in [
        "vllm/error-engine-check-stream",
        "sglang/chat_aborted",
        "sglang/responses_bad_value_stream",
        "sglang/messages_bad_value_stream",
        "sglang/native_bad_value_stream",
    ] {
        assert_eq!(captured(name).0["outcome"], "engine_error", "{name}");
    }
}

#[test]
fn a_choice_that_was_aborted_spoils_the_reply_wherever_it_stands() {
    for (reasons, outcome) in [
        (["abort", "stop", "stop"], "engine_error"),
        (["stop", "stop", "abort"], "engine_error"),
        (["stop", "length", "stop"], "ok"),
    ] {
        let reply = json!({"choices": reasons.map(|reason| json!({"finish_reason": reason}))}).to_string();
        assert_eq!(observe("sglang", "/v1/completions", "{}", &reply, None).0["outcome"], outcome, "{reply}");
    }
}

#[test]
fn an_echo_confirms_values_fills_in_unknown_ones_and_exposes_a_mismatch() {
    let (record, _) = captured("llamacpp/native_stream");
    assert_eq!(
        record["params"]["repetition_penalty"],
        json!({"effective": 1.0, "source": "engine", "evidence": "confirmed"})
    );
    // SGLang only repeats the request, which proves nothing.
    assert_eq!(captured("sglang/responses").0["params"]["temperature"]["evidence"], "sent");
    let echo = r#"{"temperature":0.6,"top_p":0.5,"max_output_tokens":2011,"usage":{"input_tokens":37,"output_tokens":1}}"#;
    let (record, _) = observe("vllm", "/v1/responses", r#"{"temperature":0.2,"top_p":0.5}"#, echo, None);
    assert_eq!(
        record["params"]["temperature"],
        json!({"requested": 0.2, "sent": 0.2, "effective": 0.6, "source": "client", "evidence": "confirmed", "rewrite": "reported"})
    );
    assert_eq!(
        record["params"]["max_tokens"],
        json!({"effective": null, "source": "engine", "evidence": "confirmed"})
    );
    assert_eq!(
        (record["warnings"].as_array().unwrap().len(), &record["warnings"][0]["code"]),
        (1, &json!("mismatch"))
    );
}

#[test]
fn a_reply_that_contradicts_the_mode_or_spent_its_limit_thinking_is_flagged() {
    use Mode::{NonThinking, Thinking};
    for (mode, message, finish, flagged) in [
        (NonThinking, json!({"reasoning": "hm", "content": "a"}), "stop", Some("mode_contradicted")),
        (NonThinking, json!({"reasoning_content": "hm", "content": "a"}), "stop", Some("mode_contradicted")),
        (NonThinking, json!({"content": "<think>hm</think>a"}), "stop", Some("mode_contradicted")),
        (NonThinking, json!({"content": "<think>\n\n</think>a", "reasoning": ""}), "stop", None),
        (NonThinking, json!({"content": "The tag <think> opens a thought"}), "stop", None),
        (Thinking, json!({"content": "a"}), "stop", Some("mode_contradicted")),
        (Thinking, json!({"content": "hm</think>a"}), "stop", None),
        (Thinking, json!({"reasoning": "hm", "content": null}), "length", Some("empty_answer")),
        (Thinking, json!({"content": "<think>hm"}), "length", Some("empty_answer")),
        (Thinking, json!({"reasoning": "hm", "content": "a"}), "length", None),
    ] {
        for (key, frame) in [("message", ""), ("delta", "data: ")] {
            let usage = json!({"prompt_tokens": 1, "completion_tokens": 1});
            let reply = json!({"choices": [{key: message, "finish_reason": finish}], "usage": usage});
            let reply = format!("{frame}{reply}\n\n");
            let (record, _) = observe("vllm", "/v1/chat/completions", "{}", &reply, Some(mode));
            assert_eq!(record["warnings"][0]["code"].as_str(), flagged, "{reply}");
        }
    }
}

/// Each event is followed by copies of itself with something else in place of one of its strings.
#[test]
fn comparing_an_event_with_the_last_learns_what_reading_it_would() {
    let others = [
        r#""x""#,
        r#""<think>\u00e9\n""#,
        r#""</think>""#,
        r#""""#,
        "null",
        r#""error""#,
        r#""a","usage":{"prompt_tokens":9},"b":"c""#,
        r#""\""#,
    ];
    let known = |observer: &ReplyObserver| {
        let ReplyObserver {
            echo,
            usage,
            finish_reason,
            has_reasoning,
            think_tag,
            error,
            response_id,
            outputs,
            closed,
            ..
        } = observer;
        let hash = observer.answer_hash();
        json!([
            echo,
            usage.first(),
            finish_reason,
            has_reasoning,
            *think_tag as u8,
            error,
            response_id,
            outputs,
            closed,
            hash
        ])
    };
    let strings = regex::Regex::new(r#""(\\.|[^"\\])*":?"#).unwrap();
    let written = [
        ("/v1/chat/completions", r#"{"choices":[{"delta":{"reasoning":"hm","content":""}}]}"#),
        ("/v1/messages", r#"{"type":"content_block_delta","delta":{"thinking":"hm"}}"#),
        ("/v1/responses", r#"{"type":"response.reasoning_text.delta","delta":"hm"}"#),
        (
            "/v1/chat/completions",
            r#"{"choices":[{"delta":{"tool_calls":[{"index":0,"function":{"arguments":"a"}}]}}]}"#,
        ),
    ];
    let written = written.map(|(path, event)| (path.to_owned(), format!("data: {event}\n\n")));
    let real = [
        "vllm/completions-stream",
        "vllm/messages-stream",
        "vllm/responses-stream",
        "sglang/chat_stream_usage",
        "sglang/native_stream",
        "llamacpp/native_stream",
    ];
    let expected = ExpectedAnswers { prompts: 1, is_one: true };
    let mut compared = 0;
    for (path, reply) in real.map(capture).map(|(path, _, reply)| (path, reply)).into_iter().chain(written) {
        let [mut comparing, mut reading] =
            [(); 2].map(|()| ReplyObserver::new(Endpoint::find(&path).unwrap(), None, expected));
        for data in sse::events(reply.as_bytes()).filter_map(sse::data) {
            let event = str::from_utf8(&data).unwrap();
            let values = strings.find_iter(event).filter(|string| !string.as_str().ends_with(':'));
            let copies = values.flat_map(|value| {
                others.map(|other| [&event[..value.start()], other, &event[value.end()..]].concat())
            });
            for event in copies.flat_map(|copy| [event.to_owned(), copy]) {
                compared += usize::from(comparing.template.text(event.as_bytes()).is_some());
                reading.template.forget();
                assert_eq!(comparing.read(event.as_bytes()), reading.read(event.as_bytes()), "{event}");
                assert_eq!(known(&comparing), known(&reading), "{event}");
            }
        }
    }
    assert!(compared > 50, "{compared}");
}
