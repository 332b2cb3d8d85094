//! Fields and servers' settings that override parameters or the mode.

use super::*;
use crate::core::engine::{Param, ServerOverride, Value};
use crate::core::wire::json::Json;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const NATIVE: &str = "/inference/v1/generate";
const SCHEMA: &str = "force.structured_outputs = { json = { type = 'integer' } }";
const NON_THINKING: &str = "preset = 'qwen3'\nmode = 'non_thinking'";

impl Case {
    /// Gives the engine the settings that this reply of its info route shows.
    fn showing(mut self, info: Tree) -> Self {
        let text = info.to_string();
        let info = Json::parse(text.as_bytes()).unwrap();
        self.settings.overrides =
            ServerOverride::shown_by(self.settings.dialect.engine.family, |path| info.at(path));
        self
    }
}

fn llama_props(params: Tree) -> Tree {
    let mut all = json!({"mirostat": 0, "dynatemp_range": 0.0, "repeat_last_n": 64,
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]});
    all.as_object_mut().unwrap().extend(params.as_object().unwrap().clone());
    json!({"default_generation_settings": {"params": all}})
}

#[test]
fn a_side_door_is_refused_under_a_rule_and_passes_without_one() {
    let tools = json!([{"type": "function", "function": {"name": "f", "strict": true}}]);
    let unfinished = json!({"input": [{"role": "assistant", "status": "incomplete", "content": "<think>"}]});
    #[rustfmt::skip]
    let cases = [
        ("force.temperature = 0.2", "llama_cpp", RESPONSES, "extra_params", json!({"extra_params": {"temperature": 1.9}})),
        (NON_THINKING, "llama_cpp", RESPONSES, "extra_params", json!({"extra_params": {"chat_template_kwargs": {}}})),
        ("forbid = ['thinking_token_budget']", "llama_cpp", CHAT, "reasoning_budget_tokens", json!({"reasoning_budget_tokens": 0})),
        ("force.top_p = 0.5", "llama_cpp", CHAT, "min_keep", json!({"min_keep": 1000})),
        ("force.top_p = 0.5", "llama_cpp", CHAT, "min_keep", json!({"min_keep": 1000, "temperature": 0, "xtc_probability": 0.5})),
        (SCHEMA, "llama_cpp", RESPONSES, "text.format.type", json!({"text": {"format": {"type": "text"}}})),
        ("force.reasoning_effort = 'high'", "vllm", MESSAGES, "thinking.type", json!({"thinking": {"type": "disabled"}, "max_tokens": 1})),
        ("forbid = ['prompt_logprobs']", "vllm", CHAT, "echo", json!({"echo": true})),
        ("forbid = ['prompt_logprobs']\ndefault.logprobs = 1", "vllm", "/v1/completions", "echo", json!({"echo": "yes"})),
        ("forbid = ['extra_args']", "vllm", CHAT, "kv_transfer_params", json!({"kv_transfer_params": {"a": 1}})),
        (SCHEMA, "vllm", CHAT, "tools", json!({"tools": tools})),
        (SCHEMA, "vllm", NATIVE, "reasoning_ended", json!({"reasoning_ended": false})),
        (NON_THINKING, "vllm", CHAT, "kv_transfer_params.prompt_token_ids", json!({"kv_transfer_params": {"prompt_token_ids": [1]}})),
        (NON_THINKING, "vllm", CHAT, "add_generation_prompt", json!({"add_generation_prompt": "false"})),
        (NON_THINKING, "vllm", CHAT, "continue_final_message", json!({"continue_final_message": true})),
        (NON_THINKING, "vllm", RESPONSES, "input", unfinished),
        (NON_THINKING, "llama_cpp", CHAT, "messages", json!({"messages": [{"role": "assistant", "content": "<think>"}]})),
        ("forbid = ['logprobs']", "vllm", NATIVE, "sampling_params.logprob_token_ids", json!({"sampling_params": {"logprob_token_ids": [5]}})),
        (NON_THINKING, "sglang", CHAT, "chat_template_kwargs.chat_template", json!({"chat_template_kwargs": {"chat_template": "a"}})),
    ];
    for (rules, engine, path, field, body) in cases {
        let refusal = under(rules).on(engine, path).send(&body.to_string()).refusal();
        assert!(refusal.starts_with(&format!("against_rule {field}:")), "{engine} {body}: {refusal}");
        assert_eq!(under("").on(engine, path).send(&body.to_string()).refusal(), "", "{engine} {body}");
    }
}

#[test]
fn a_refusal_names_the_field_the_rule_and_what_to_send() {
    assert_eq!(
        under("force.top_p = 0.5").on("llama_cpp", CHAT).ask(json!({"mirostat": 2})).refusal(),
        "against_rule mirostat: mirostat would defeat the rule for top_p (`force` of the model); leave it out, or send 0"
    );
}

#[test]
fn a_request_that_obeys_the_rules_is_not_refused() {
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    #[rustfmt::skip]
    let cases = [
        ("clamp.max_tokens = { max = 1024 }", "vllm", "/v1/completions", json!({"echo": true, "max_tokens": 0, "logprobs": 1})),
        ("clamp.max_tokens = { max = 1024 }", "vllm", CHAT, json!({"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": true}})),
        ("forbid = ['structured_outputs']", "vllm", CHAT, json!({"tools": tools})),
        (SCHEMA, "vllm", CHAT, json!({"tools": tools, "tool_choice": "none"})),
        (SCHEMA, "vllm", CHAT, json!({"tools": []})),
        ("force = { temperature = 0, top_p = 0.5 }", "llama_cpp", CHAT, json!({"min_keep": 1000})),
        ("forbid = ['logprobs']", "sglang", "/generate", json!({"text": ["a", "b"], "return_logprob": [false, false]})),
        (NON_THINKING, "vllm", CHAT, json!({"add_generation_prompt": true, "continue_final_message": false})),
    ];
    for (rules, engine, path, body) in cases {
        assert_eq!(under(rules).on(engine, path).send(&body.to_string()).refusal(), "", "{engine} {body}");
    }
}

#[test]
fn without_a_rule_no_overridden_value_is_stated_even_if_the_engine_echoes_it() {
    let case = under("").on("llama_cpp", RESPONSES);
    let planned = case.ask(json!({"temperature": 0.2, "extra_params": {"temperature": 1.9}}));
    assert!(Param::core().all(|param| planned.effective(param.name()).is_none()), "{}", planned.tree);
    assert_eq!(planned.warnings(), ["unverified extra_params"]);

    let case = under("").on("llama_cpp", "/completion");
    let request = RequestBody::read(case.endpoint, br#"{"mirostat":2,"top_k":5}"#).unwrap();
    let mut params = SamplingPlan::new(&request, &case.rule_context(), &case.settings).params;
    params.confirm([(Param::TopK, Value::Integer(5)), (Param::Seed, Value::Integer(7))]);
    assert_eq!(
        (params.effective(Param::TopK), params.effective(Param::Seed)),
        (None, Some(&Value::Integer(7)))
    );
}

#[test]
fn an_echo_proves_neither_greedy_filters_under_xtc_nor_the_seed_of_several_samples() {
    let case = under("").on("llama_cpp", "/completion");
    let request =
        RequestBody::read(case.endpoint, br#"{"temperature":0,"xtc_probability":0.5,"n":2,"seed":0}"#)
            .unwrap();
    let mut params = SamplingPlan::new(&request, &case.rule_context(), &case.settings).params;
    let echo = Json::parse(br#"{"temperature":0,"top_k":40,"seed":1}"#).unwrap();
    let route = case.settings.dialect.route(case.endpoint).unwrap();
    let reported = params.reported(echo, ["temperature", "top_k", "seed"].into_iter(), route, None);
    assert!(params.confirm(reported).is_empty());
    assert_eq!(
        (params.effective(Param::TopK), params.effective(Param::Seed)),
        (None, Some(&Value::Integer(0)))
    );
}

#[test]
fn a_servers_setting_makes_a_rule_undeliverable_and_a_clients_value_unknown() {
    let eagle = json!({"speculative_algorithm": "EAGLE", "device": "cpu"});
    let lenient =
        json!({"speculative_algorithm": "EAGLE", "device": "cuda", "speculative_accept_threshold_acc": 0.5});
    for (engine, info, param, value) in [
        ("llama_cpp", llama_props(json!({"mirostat": 2})), "top_p", json!(0.5)),
        ("llama_cpp", llama_props(json!({"dynatemp_range": 0.5})), "temperature", json!(0.3)),
        ("llama_cpp", llama_props(json!({"samplers": ["top_k"]})), "temperature", json!(0.3)),
        ("llama_cpp", llama_props(json!({"repeat_last_n": 0})), "presence_penalty", json!(1.0)),
        ("sglang", eagle, "temperature", json!(0.9)),
        ("sglang", lenient, "temperature", json!(0.9)),
        ("sglang", json!({"dllm_algorithm": "LowConfidence"}), "temperature", json!(0.9)),
        ("sglang", json!({"model_info": {"model_type": "qwen4"}}), "reasoning_effort", json!("medium")),
    ] {
        let on_server = |rules: &str| under(rules).on(engine, CHAT).showing(info.clone());
        let refusal = on_server(&format!("force.{param} = {value}")).ask(json!({})).refusal();
        assert!(
            refusal.starts_with(&format!("undeliverable {param}: a server that runs with")),
            "{info}: {refusal}"
        );
        let asked = on_server("").ask(json!({param: value}));
        assert_eq!(asked.effective(param), None, "{info}");
        assert!(asked.warnings().contains(&format!("unverified {param}")), "{info}");
        let defaulted = on_server(&format!("default.{param} = {value}")).ask(json!({}));
        assert!(defaulted.warnings().contains(&format!("left_out {param}")), "{info}");
        assert_eq!(on_server(&format!("forbid = ['{param}']")).ask(json!({})).refusal(), "");
    }
}

#[test]
fn a_servers_setting_spares_what_runs_anyway_and_yields_to_the_request() {
    let forced = || under("force.top_p = 0.5").on("llama_cpp", CHAT);
    assert_eq!(forced().showing(llama_props(json!({}))).ask(json!({})).number("top_p"), 0.5);
    let mirostat = forced().showing(llama_props(json!({"mirostat": 2})));
    assert_eq!(mirostat.ask(json!({"mirostat": 0})).number("top_p"), 0.5);
    let eagle = json!({"speculative_algorithm": "EAGLE", "device": "cpu"});
    let greedy = under("force.temperature = 0").on("sglang", CHAT).showing(eagle).ask(json!({}));
    assert_eq!(greedy.tree["sampling"], "greedy");
}

#[test]
fn a_forced_schema_holds_against_a_reasoning_parser_and_tools_inside_the_prompt() {
    assert_eq!(under(SCHEMA).on("vllm", NATIVE).ask(json!({})).sent()["reasoning_ended"], true);
    assert_eq!(under(SCHEMA).on("vllm", RESPONSES).ask(json!({})).sent()["tool_choice"], "none");
    assert!(under("").on("vllm", RESPONSES).ask(json!({})).sent().get("tool_choice").is_none());
}

#[test]
fn no_effort_is_said_in_the_form_that_vllms_messages_route_takes() {
    let sent = under("force.reasoning_effort = 'none'")
        .on("vllm", MESSAGES)
        .ask(json!({"output_config": {"effort": "high"}}))
        .sent();
    assert_eq!(sent, json!({"max_tokens": 9, "output_config": {}, "thinking": {"type": "disabled"}}));
}

#[test]
fn a_null_that_would_erase_a_limit_is_taken_out() {
    let case = under("clamp.max_tokens = { max = 10 }").on("llama_cpp", RESPONSES);
    assert_eq!(
        case.ask(json!({"max_tokens": 5, "max_output_tokens": null})).sent(),
        json!({"max_tokens": 5})
    );
}

#[test]
fn an_untested_release_is_not_said_to_ignore_a_field() {
    let warnings = |engine| under("").on(engine, CHAT).ask(json!({"side_door": 1})).warnings();
    assert_eq!([warnings("vllm"), warnings("vllm@9")], [["ignored side_door"], ["unverified side_door"]]);
}

#[test]
fn a_stream_that_is_asked_for_in_quotes_reports_its_usage() {
    let sent = under("").ask(json!({"stream": "true"})).sent();
    assert_eq!(sent, json!({"stream": true, "stream_options": {"include_usage": true}}));
}
