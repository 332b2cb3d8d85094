//! Tests of how the thinking mode is resolved.

use super::*;

fn says(text: &str) -> Tree {
    json!({"messages": [{"role": "user", "content": text}]})
}

#[test]
fn the_mode_follows_the_switch_that_this_model_reads_and_is_written_down() {
    for (preset, fields, mode, kwargs) in [
        ("qwen3", json!({}), "thinking", json!({"enable_thinking": true})),
        ("qwen3", json!({"reasoning_effort": "none"}), "non_thinking", json!({"enable_thinking": false})),
        (
            "qwen3",
            json!({"thinking": {"type": "disabled"}}),
            "non_thinking",
            json!({"enable_thinking": false}),
        ),
        ("gemma-4", json!({"reasoning_effort": "low"}), "thinking", json!({"enable_thinking": true})),
        ("kimi-k2.5", json!({"reasoning_effort": "none"}), "non_thinking", json!({"thinking": false})),
        (
            "deepseek-v3.2",
            json!({"chat_template_kwargs": {"enable_thinking": true}}),
            "thinking",
            json!({"enable_thinking": true, "thinking": true}),
        ),
        ("gpt-oss", json!({}), "thinking", Tree::Null),
    ] {
        for engine in ["vllm", "sglang", "llama_cpp"] {
            let planned = under(&format!("preset = '{preset}'")).on(engine, CHAT).ask(fields.clone());
            assert_eq!(
                (&planned.tree["mode"], &planned.sent()["chat_template_kwargs"]),
                (&json!(mode), &kwargs),
                "{preset} {fields}"
            );
        }
    }
}

#[test]
fn the_last_tag_from_the_user_counts_while_thinking_is_on() {
    let mode = |fields| under("preset = 'qwen3'").ask(fields).tree["mode"].as_str().unwrap().to_owned();
    assert_eq!(mode(says("Hi /no_think")), "non_thinking");
    assert_eq!(
        mode(json!({"messages": [{"role": "system", "content": [{"type": "text", "text": "/no_think"}]}]})),
        "non_thinking"
    );
    for thinking in [
        says("/no_think, no, /think"),
        says("see a/no_think and /no_thinking"),
        json!({"messages": [{"role": "assistant", "content": "/no_think"}]}),
    ] {
        assert_eq!(mode(thinking), "thinking");
    }
    assert_eq!(mode(says("/no_think <think></think>")), "non_thinking");
    assert_eq!(
        mode(json!({"messages": says("/think")["messages"], "reasoning_effort": "none"})),
        "non_thinking"
    );
    assert_eq!(under("preset = 'glm'").ask(says("/no_think")).tree["mode"], "thinking");
}

#[test]
fn an_effort_is_the_switch_of_a_model_that_has_no_key() {
    let case = under("preset = 'mistral-small-4'");
    assert_eq!(case.ask(json!({})).sent(), json!({"reasoning_effort": "none"}));
    assert_eq!(
        case.ask(json!({"reasoning_effort": "high"})).sent(),
        json!({"reasoning_effort": "high", "temperature": 0.7})
    );
}

#[test]
fn a_fixed_mode_beats_the_client_or_the_request_is_refused() {
    let planned = under("preset = 'qwen3'\nmode = 'non_thinking'")
        .ask(json!({"chat_template_kwargs": {"enable_thinking": true}}));
    assert_eq!(
        (planned.number("temperature"), &planned.sent()["chat_template_kwargs"]),
        (0.7, &json!({"enable_thinking": false}))
    );
    assert!(
        under("preset = 'qwen3'\nmode = 'thinking'")
            .ask(says("/no_think"))
            .refusal()
            .starts_with("against_rule")
    );
    let on_messages = |engine| under("mode = 'non_thinking'").on(engine, "/v1/messages").ask(json!({}));
    assert!(on_messages("sglang").refusal().starts_with("undeliverable"));
    assert_eq!(on_messages("sglang+reasoning_parser").sent()["thinking"], json!({"type": "disabled"}));
}

#[test]
fn where_the_mode_is_unknown_no_modes_rules_apply() {
    let rules = "thinking.force = { top_k = 1 }\nnon_thinking.force = { top_k = 2 }";
    for case in [under(rules), under(&format!("preset = 'qwen3'\n{rules}")).on("vllm", "/v1/completions")] {
        let planned = case.send("{}");
        assert_eq!((&*planned.body, planned.warnings()), ("{}", vec!["mode_unknown mode".into()]));
    }
}

#[test]
fn a_switch_that_a_template_would_misread_is_refused() {
    for value in [json!("false"), json!(0)] {
        let refusal = under("preset = 'qwen3'")
            .ask(json!({"chat_template_kwargs": {"enable_thinking": value}}))
            .refusal();
        assert!(refusal.contains("must be true or false"), "{refusal}");
    }
}
