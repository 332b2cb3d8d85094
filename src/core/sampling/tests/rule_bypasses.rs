//! Ways in which a request could get round a rule, or make its record untrue.

use super::*;

const RESPONSES: &str = "/v1/responses";

#[test]
fn a_field_that_would_defeat_a_rule_is_refused_and_its_harmless_form_passes() {
    let schema = "force.structured_outputs = { json = { type = 'integer' } }";
    let (logprobs, prompt_logprobs) = ("forbid = ['logprobs']", "forbid = ['prompt_logprobs']");
    let include = |entry: &str| json!({"include": [entry]});
    let effort = json!({"chat_template_kwargs": {"reasoning_effort": "high"}});
    #[rustfmt::skip]
    let cases = [
        (schema, "llama_cpp", "/completion", json!({"grammar_lazy": true}), json!({"grammar_lazy": false})),
        (schema, "vllm", CHAT, json!({"tool_choice": "required"}), json!({"tool_choice": "auto"})),
        (schema, "sglang", CHAT, json!({"tool_choice": {"type": "function"}}), json!({"tool_choice": "none"})),
        (schema, "vllm", "/v1/messages", json!({"tool_choice": {"type": "any"}, "max_tokens": 1}), json!({"tool_choice": {"type": "auto"}, "max_tokens": 1})),
        (logprobs, "sglang", "/generate", json!({"return_logprob": true}), json!({"return_logprob": false})),
        (logprobs, "vllm", RESPONSES, include("message.output_text.logprobs"), include("reasoning.encrypted_content")),
        (prompt_logprobs, "vllm", "/v1/completions", json!({"echo": true, "logprobs": 5}), json!({"echo": true})),
        ("forbid = ['n']", "sglang", "/generate", json!({"sampling_params": {"beam_width": 4}}), json!({"sampling_params": {"beam_width": 1}})),
        ("allow.reasoning_effort = ['low']", "vllm", CHAT, effort.clone(), json!({"chat_template_kwargs": {}})),
        ("force.reasoning_effort = 'low'", "sglang", CHAT, effort.clone(), json!({})),
        ("switch = { effort = 'high' }", "sglang", CHAT, effort, json!({})),
    ];
    for (rules, engine, path, defeating, harmless) in cases {
        let case = under(rules).on(engine, path);
        let refusal = case.send(&defeating.to_string()).refusal();
        assert!(refusal.contains("would defeat the rule"), "{engine} {defeating}: {refusal}");
        assert_eq!(case.send(&harmless.to_string()).refusal(), "", "{engine} {harmless}");
    }
}

#[test]
fn without_a_rule_such_a_field_only_makes_unknown_what_the_client_also_set() {
    let case = under("");
    assert!(case.ask(json!({"tool_choice": "required"})).warnings().is_empty());
    let both = case.ask(json!({"tool_choice": "required", "structured_outputs": {"regex": "a"}}));
    assert_eq!(
        (both.effective("structured_outputs"), both.warnings()),
        (None, vec!["unverified tool_choice".into()])
    );
}

#[test]
fn a_key_with_a_dot_in_its_name_does_not_stand_for_the_path() {
    let planned = under("force.reasoning_effort = 'low'")
        .on("vllm", RESPONSES)
        .ask(json!({"reasoning.effort": "low", "reasoning": {"effort": "high"}}));
    assert_eq!(planned.sent()["reasoning"]["effort"], "low");
    assert_eq!(planned.warnings(), ["ignored reasoning.effort"]);
}

#[test]
fn a_forced_effort_is_written_under_each_of_sglangs_names() {
    let sent = under("force.reasoning_effort = 'low'")
        .on("sglang", CHAT)
        .ask(json!({"thinking": {"effort": "high"}, "reasoning": {"reasoning_effort": "high"}}))
        .sent();
    assert_eq!(sent, json!({"thinking": {"effort": "low"}, "reasoning": {"reasoning_effort": "low"}}));
    let off = under("preset = 'qwen3'").on("sglang", CHAT).ask(json!({"reasoning_effort": "off"}));
    assert_eq!(off.tree["mode"], "non_thinking");
}

#[test]
fn a_fixed_mode_is_kept_or_the_request_is_refused() {
    let thinking = under("preset = 'qwen3'\nmode = 'thinking'").on("sglang", CHAT);
    let escaped = r#"{"messages":[{"role":"user","content":"/no_th\u0069nk"}]}"#;
    assert!(thinking.send(escaped).refusal().starts_with("against_rule"));
    assert!(thinking.ask(json!({"input_ids": [1]})).refusal().starts_with("against_rule input_ids"));
    let by_text = under("switch = { text = true, default = 'thinking' }\nmode = 'non_thinking'");
    assert!(by_text.ask(json!({})).refusal().starts_with("undeliverable"));
    let tagged = by_text.ask(json!({"messages": [{"role": "user", "content": "/no_think"}]}));
    assert_eq!((tagged.refusal().as_str(), &tagged.tree["mode"]), ("", &json!("non_thinking")));
}

#[test]
fn an_old_sglang_gets_no_zero_that_could_yield_to_a_larger_limit() {
    let planned = under("clamp.max_tokens = { max = 10 }")
        .on("sglang@0.5.15", CHAT)
        .ask(json!({"max_completion_tokens": 0, "max_tokens": 900}));
    assert!(planned.refusal().starts_with("invalid_value max_completion_tokens"), "{}", planned.refusal());
}

#[test]
fn an_engines_own_form_of_a_value_is_refused_only_under_a_rule_for_that_value() {
    let pairs = json!({"logit_bias": [[5, 1]]});
    let passed = under("clamp.max_tokens = { max = 10 }").on("llama_cpp", CHAT).ask(pairs.clone());
    assert_eq!(
        (passed.effective("logit_bias"), passed.warnings()),
        (None, vec!["unreadable logit_bias".into()])
    );
    assert!(
        under("force.logit_bias = { 5 = 2 }")
            .on("llama_cpp", CHAT)
            .ask(pairs)
            .refusal()
            .starts_with("invalid_value")
    );
}

#[test]
fn an_effort_that_is_no_level_is_not_recorded() {
    assert!(!under("").ask(json!({"reasoning_effort": "canary"})).tree.to_string().contains("canary"));
}

#[test]
fn a_file_that_cannot_be_a_generation_config_is_an_error() {
    for (text, says) in [(r#"{"top_p":7}"#, "its top_p is 7"), (r#"{"architectures":["X"]}"#, "config.json")]
    {
        assert!(Defaults::declared(text).unwrap_err().to_string().contains(says));
    }
}

#[test]
fn an_echo_from_before_the_engines_lowest_temperature_is_no_mismatch() {
    let case = under("");
    let echo = crate::core::wire::json::Json::parse(br#"{"temperature":0.005}"#).unwrap();
    let route = case.settings.dialect.route(case.endpoint).unwrap();
    let reported =
        crate::core::sampling::Params::default().reported(echo, ["temperature"].into_iter(), route, None);
    assert_eq!(json!(reported), json!([["temperature", 0.01]]));
}
