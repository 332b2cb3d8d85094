//! Each sampling parameter shows in the text.

use std::collections::HashSet;

use super::MockKind::{Sglang, Vllm};
use super::*;

fn text(mock: &RunningMock, fields: Value) -> String {
    mock.ask(CHAT, fields)["choices"][0]["message"]["content"].as_str().unwrap().into()
}

#[test]
fn greedy_settings_repeat_and_a_high_temperature_varies() {
    for mock in [Vllm, Sglang].map(RunningMock::for_engine) {
        let greedy = text(&mock, json!({"temperature": 0}));
        for narrow in
            [json!({"temperature": 0}), json!({"top_k": 1}), json!({"top_p": 0.001}), json!({"min_p": 1})]
        {
            assert_eq!(text(&mock, merged(json!({"temperature": 1.2}), narrow)), greedy);
        }
        assert_ne!(text(&mock, json!({"temperature": 1.2})), text(&mock, json!({"temperature": 1.2})));
    }
}

#[test]
fn a_seed_repeats_and_its_choices_differ() {
    let mock = RunningMock::for_engine(Vllm);
    let choices = || mock.ask(CHAT, json!({"temperature": 1.2, "seed": 7, "n": 2}))["choices"].take();
    assert_eq!(choices(), choices());
    assert_ne!(choices()[0]["message"], choices()[1]["message"]);
}

#[test]
fn each_penalty_widens_the_choice_of_words() {
    let mock = RunningMock::for_engine(Vllm);
    let distinct = |penalty| {
        let fields = merged(json!({"temperature": 0, "max_tokens": 40, "ignore_eos": true}), penalty);
        text(&mock, fields).split_whitespace().collect::<HashSet<_>>().len()
    };
    for name in ["repetition_penalty", "presence_penalty", "frequency_penalty"] {
        assert!(distinct(json!({name: 2})) > distinct(json!({})), "{name}");
    }
}

#[test]
fn an_answer_ends_by_itself_unless_told_not_to() {
    let mock = RunningMock::for_engine(Vllm);
    let length = |fields| {
        let reply = mock.ask(CHAT, merged(json!({"temperature": 0, "max_tokens": 200}), fields));
        reply["usage"]["completion_tokens"].as_u64().unwrap()
    };
    assert!((17..100).contains(&length(json!({}))));
    assert!((101..200).contains(&length(json!({"min_tokens": 100}))));
    assert_eq!(length(json!({"ignore_eos": true})), 200);
}

#[test]
fn a_stop_string_that_spans_tokens_never_reaches_the_client() {
    let mock = RunningMock::for_engine(Vllm);
    let full = text(&mock, json!({"temperature": 0}));
    let (before, stop) = (&full[..10], &full[10..19]);
    assert_eq!(text(&mock, json!({"temperature": 0, "stop": stop})), before);
    let stream =
        mock.exchange(CHAT, Some(&request(json!({"temperature": 0, "stop": [stop], "stream": true})))).1;
    let chunks = stream.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
    let content = |chunk: Value| chunk["choices"][0]["delta"]["content"].as_str().unwrap().to_owned();
    assert_eq!(String::from_iter(chunks.map(content)), before);
}

#[test]
fn thinking_puts_the_first_tokens_in_the_engines_reasoning_field() {
    for (engine, field) in [(Vllm, "reasoning"), (Sglang, "reasoning_content")] {
        let mock = RunningMock::for_engine(engine);
        let full = text(&mock, json!({"temperature": 0}));
        let reply =
            mock.ask(CHAT, json!({"temperature": 0, "chat_template_kwargs": {"enable_thinking": true}}));
        let message = &reply["choices"][0]["message"];
        assert_eq!([&message[field], &message["content"]], [&full[..16], &full[16..]]);
    }
}
