//! Tests of how the rules decide a parameter's value.

use super::*;
use crate::core::sampling::MaxTokensFit;

const KEY: &str = "[keys.k]\nsecrets = ['env:K']\n";

#[test]
fn force_beats_the_client_who_beats_default_which_beats_the_engine() {
    let case = under("force = { top_k = 5 }\ndefault = { temperature = 0.3, top_p = 0.5 }")
        .with_defaults(Some(r#"{"top_p":0.1,"min_p":0.2}"#));
    let planned = case.send(r#"{"top_k":7, "temperature":0.90}"#);
    assert_eq!(planned.body, r#"{"top_k":5, "temperature":0.90,"top_p":0.5}"#);
    assert_eq!(
        planned.param("top_k"),
        &json!({"requested": 7, "sent": 5, "effective": 5, "source": "model", "action": "forced", "evidence": "sent"})
    );
    assert_eq!(
        planned.param("min_p"),
        &json!({"effective": 0.2, "source": "engine", "evidence": "declared"})
    );
    assert_eq!(
        ["temperature", "top_p"].map(|name| planned.param(name)["source"].clone()),
        ["client", "model"]
    );
}

#[test]
fn the_narrower_scope_wins_and_all_bounds_hold() {
    let rules = "preset = 'qwen3'\ndefault = { top_p = 0.5, temperature = 0.5, seed = 1 }\nclamp = { n = { max = 2 } }\n\
                 thinking.default = { temperature = 0.4, seed = 2 }\n";
    let planned = under(&format!("{rules}{KEY}default = {{ seed = 3 }}\nclamp = {{ n = {{ max = 4 }} }}"))
        .ask(json!({"n": 8}));
    let chosen = ["seed", "temperature", "top_p", "top_k", "n"]
        .map(|name| (planned.number(name), planned.param(name)["source"].to_string()));
    assert_eq!(
        format!("{chosen:?}").replace(['"', '\\'], ""),
        "[(3.0, key), (0.4, mode), (0.5, model), (20.0, preset), (2.0, model)]"
    );
}

#[test]
fn zero_is_a_value_and_null_is_silence() {
    let case =
        under("default = { temperature = 0.7, seed = 7, presence_penalty = 1 }\nforbid = ['logit_bias']");
    let planned = case.send(r#"{"temperature":0,"seed":0,"presence_penalty":null,"logit_bias":null}"#);
    assert_eq!(planned.body, r#"{"temperature":0,"seed":0,"presence_penalty":1.0,"logit_bias":null}"#);
    let on_sglang = under("").on("sglang", "/v1/completions").send(r#"{"top_p":null,"seed":null}"#);
    assert_eq!((&*on_sglang.body, &on_sglang.tree["edits"]), (r#"{"seed":null}"#, &json!(["top_p"])));
}

#[test]
fn a_clamp_holds_for_the_value_that_runs() {
    let case = || under("clamp = { top_k = { max = 50 }, max_tokens = { max = 99 }, top_p = { min = 0.5 } }");
    assert_eq!(case().ask(json!({})).sent(), json!({"top_k": 50, "max_tokens": 99}));
    assert_eq!(
        case().ask(json!({"top_k": -1, "top_p": 0.1, "max_tokens": 99})).sent(),
        json!({"top_k": 50, "top_p": 0.5, "max_tokens": 99})
    );
    assert_eq!(
        case().with_defaults(Some(r#"{"top_k":20,"top_p":0.2,"max_new_tokens":7}"#)).ask(json!({})).sent(),
        json!({"top_p": 0.5})
    );
    let unknown = case().with_defaults(None).ask(json!({}));
    assert_eq!(unknown.sent(), json!({"max_tokens": 99}));
    assert_eq!(unknown.warnings(), ["clamp_unchecked top_p", "clamp_unchecked top_k"]);
}

#[test]
fn allow_and_forbid_name_the_field_the_value_and_the_fix() {
    let case = under(
        "allow = { temperature = { min = 0.1, max = 1.2 }, top_k = { max = 50 } }\nforbid = ['logit_bias', 'logprobs', 'structured_outputs']",
    );
    assert_eq!(
        case.ask(json!({"temperature": "1.5"})).refusal(),
        "against_rule temperature: temperature 1.5 is not allowed for this model; it must be from 0.1 to 1.2"
    );
    assert!(case.ask(json!({"top_k": 0})).refusal().contains("which means no limit"));
    for fields in [
        json!({"logit_bias": {}}),
        json!({"logprobs": true}),
        json!({"response_format": {"type": "json_object"}}),
    ] {
        assert!(case.ask(fields).refusal().ends_with("is forbidden for this model; leave it out"));
    }
    assert_eq!(
        case.ask(json!({"temperature": 1.2, "logprobs": false, "response_format": {"type": "text"}}))
            .refusal(),
        ""
    );
}

#[test]
fn spellings_are_translated_so_that_engines_can_be_mixed() {
    for (engine, path, asked, sent) in [
        ("sglang", CHAT, r#"{"top_k":0}"#, r#"{"top_k":-1}"#),
        ("vllm", CHAT, r#"{"repeat_penalty":1.1}"#, r#"{"repetition_penalty":1.1}"#),
        ("vllm", CHAT, r#"{"n_predict":5}"#, r#"{"max_tokens":5}"#),
        ("llama_cpp", CHAT, r#"{"repetition_penalty":1.1}"#, r#"{"repeat_penalty":1.1}"#),
        ("llama_cpp", CHAT, r#"{"temperature":"0.3"}"#, r#"{"temperature":0.3}"#),
        ("llama_cpp", "/v1/completions", r#"{"stop":"x"}"#, r#"{"stop":["x"]}"#),
        ("vllm+rust", CHAT, r#"{"top_k":20.0}"#, r#"{"top_k":20}"#),
        (
            "sglang",
            "/generate",
            r#"{"sampling_params":{"seed":1}}"#,
            r#"{"sampling_params":{"sampling_seed":1}}"#,
        ),
    ] {
        let planned = under("").on(engine, path).send(asked);
        assert_eq!(planned.body, sent);
        assert!(matches!(&planned.warnings()[..], [one] if one.starts_with("translated")), "{asked}");
        assert!(
            under("strict = true").on(engine, path).send(asked).refusal().starts_with("strict"),
            "{asked}"
        );
    }
}

#[test]
fn what_is_not_certain_is_a_warning_without_rules_and_a_refusal_under_them() {
    for (engine, body) in [
        ("vllm", r#"{"temperature":0.2,"temper\u0061ture":0.9}"#),
        ("vllm", r#"{"temperature":true}"#),
        ("vllm", r#"{"chat_template_kwargs":{"a":1,"a":2}}"#),
        ("llama_cpp", r#"{"temperature":"hot"}"#),
    ] {
        let free = under("").on(engine, CHAT).send(body);
        assert_eq!((&*free.body, free.refusal(), free.warnings().len()), (body, String::new(), 1));
        assert!(
            under("force = { temperature = 0.5 }")
                .on(engine, CHAT)
                .send(body)
                .refusal()
                .starts_with("invalid_value"),
            "{body}"
        );
    }
    let batch = r#"{"sampling_params":[[{"temperature":2}]]}"#;
    assert_eq!(under("").on("sglang", "/generate").send(batch).effective("temperature"), None);
    assert!(
        under("force = { temperature = 0.5 }")
            .on("sglang", "/generate")
            .send(batch)
            .refusal()
            .contains("one object")
    );
}

#[test]
fn what_the_engine_would_refuse_or_die_of_is_refused() {
    for (engine, fields, says) in [
        (
            "vllm",
            json!({"temperature": 2.5}),
            "temperature 2.5 is out of range: on vLLM it must be at least 0 and at most 2",
        ),
        ("vllm", json!({"top_p": "hot"}), "top_p must be a number (got \"hot\")"),
        ("vllm", json!({"min_tokens": 9, "max_tokens": 3}), "min_tokens 9 is above max_tokens 3"),
        ("vllm", json!({"temperature": 0, "n": 2}), "must be 1 at temperature 0"),
        ("vllm", json!({"stop": [""]}), "empty string"),
        (
            "vllm",
            json!({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}),
            "one at a time",
        ),
        ("vllm", json!({"repetition_detection": {"max_pattern_size": 3}}), "min_count at least 2"),
        ("vllm", json!({"stream": true, "prompt_logprobs": 1}), "a stream cannot have prompt_logprobs"),
        ("vllm", json!({"logprob_token_ids": [1]}), "logprob_token_ids needs logprobs"),
        ("sglang", json!({"regex": "a", "ebnf": "b"}), "one at a time"),
        ("sglang@0.5.15", json!({"top_k": 1_u64 << 31}), "at most 2147483647"),
    ] {
        let refusal = under("").on(engine, CHAT).ask(fields).refusal();
        assert!(refusal.starts_with("invalid_value") && refusal.contains(says), "{refusal}");
    }
    assert_eq!(under("").on("sglang", CHAT).ask(json!({"temperature": 2.5})).number("temperature"), 2.5);
    assert_eq!(
        under("force = { temperature = 1 }").ask(json!({"temperature": 2.5})).number("temperature"),
        1.0
    );
    assert_eq!(
        under("").ask(json!({"stop": ["a", "b", "c", "d", "e"]})).warnings(),
        ["above_usual_limit stop"]
    );
}

#[test]
fn a_default_gives_way_where_a_force_is_refused() {
    let greedy_pair = json!({"n": 2});
    let planned = under("default = { temperature = 0 }").ask(greedy_pair.clone());
    assert_eq!(
        (planned.sent(), planned.warnings()),
        (greedy_pair.clone(), vec!["left_out temperature".into()])
    );
    assert!(under("force = { temperature = 0 }").ask(greedy_pair).refusal().starts_with("invalid_value n:"));
    let on_messages = |rules| under(rules).on("vllm", "/v1/messages").ask(json!({}));
    assert_eq!(on_messages("default = { min_p = 0.1 }").warnings(), ["left_out min_p"]);
    assert!(on_messages("force = { min_p = 0.1 }").refusal().starts_with("undeliverable min_p"));
    assert_eq!(on_messages("force = { n = 1 }").number("n"), 1.0);
}

#[test]
fn no_other_field_can_defeat_a_rule() {
    for (engine, path, fields) in [
        ("llama_cpp", CHAT, json!({"samplers": []})),
        ("llama_cpp", CHAT, json!({"xtc_probability": 0.5})),
        ("llama_cpp", CHAT, json!({"top_k": (1_u64 << 32) + 1})),
        ("vllm", CHAT, json!({"use_beam_search": true})),
        ("sglang", "/generate", json!({"beam_width": 2})),
        ("sglang+rust", "/v1/messages", json!({"top_k": 7})),
    ] {
        let case = under("force = { temperature = 0 }\nallow = { top_k = { min = 5 } }").on(engine, path);
        assert_ne!(case.ask(fields.clone()).refusal(), "", "{fields}");
        assert_eq!(under("").on(engine, path).ask(fields).refusal(), "");
    }
    assert_eq!(
        under("force = { top_k = 5 }").on("llama_cpp", CHAT).ask(json!({"mirostat": 0})).number("top_k"),
        5.0
    );
}

#[test]
fn every_parameter_can_be_forced_forbidden_and_recorded() {
    let rules = r#"temperature = 1, top_p = 1, top_k = 2, min_p = 0, presence_penalty = 1, frequency_penalty = 1, repetition_penalty = 2,
        seed = 1, n = 2, max_tokens = 9, min_tokens = 1, stop = ["x"], stop_token_ids = [1], ignore_eos = true, logprobs = 1,
        prompt_logprobs = 1, logprob_token_ids = [1], structured_outputs = { regex = "x" }, bad_words = ["x"], logit_bias = { 1 = 2 },
        repetition_detection = { max_pattern_size = 2, min_count = 2 }, allowed_token_ids = [1], thinking_token_budget = 5,
        use_beam_search = false, length_penalty = 1, extra_args = { a = 1 }, reasoning_effort = "low""#;
    let forced = under(&format!("force = {{ {rules} }}")).ask(json!({}));
    let echoed = under("strict = true").send(&forced.body);
    for param in crate::core::engine::Param::ALL {
        assert!(
            forced.effective(param.name()).is_some()
                && forced.effective(param.name()) == echoed.effective(param.name()),
            "{param}"
        );
        assert!(
            under(&format!("forbid = ['{param}']")).send(&forced.body).refusal().starts_with("against_rule"),
            "{param}"
        );
    }
    assert_eq!(forced.param("stop")["sent"], json!({"count": 1}));
    assert_eq!(forced.param("logit_bias")["sent"], json!({"1": 2}));
}

#[test]
fn a_forced_constraint_takes_each_routes_form_and_replaces_the_clients() {
    let case = |engine, path| {
        under("force = { structured_outputs = { json = { type = 'integer' } } }").on(engine, path)
    };
    let schema = json!({"type": "integer"});
    assert_eq!(
        case("sglang", CHAT).ask(json!({"regex": "a"})).sent(),
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}})
    );
    assert_eq!(
        case("sglang", "/generate").ask(json!({})).sent()["sampling_params"]["json_schema"],
        schema.to_string()
    );
    assert_eq!(
        case("vllm", "/v1/messages").ask(json!({})).sent()["output_config"]["format"]["schema"],
        schema
    );
    assert!(case("llama_cpp", "/v1/messages").ask(json!({})).refusal().starts_with("undeliverable"));
}

#[test]
fn shadow_rules_are_recorded_and_never_applied() {
    let case = under(
        "default = { top_p = 0.8 }\nshadow.force = { top_p = 0.9 }\nshadow.forbid = ['seed']\nshadow.clamp = { n = { max = 4 } }",
    );
    let planned = case.ask(json!({"seed": 1, "n": 2}));
    assert_eq!(planned.sent(), json!({"seed": 1, "n": 2, "top_p": 0.8}));
    assert_eq!(
        ["top_p", "seed", "n"].map(|name| planned.param(name)["would"].clone()),
        [json!(0.9), json!("refused"), Tree::Null]
    );
    assert_eq!(under("shadow.force = { top_p = 0.9 }").send(r#"{"n":true}"#).refusal(), "");
}

#[test]
fn an_exact_caller_runs_what_it_sent_or_is_refused() {
    let case = under(&format!(
        "preset = 'qwen3'\nforce = {{ top_k = 20 }}\nclamp = {{ n = {{ max = 2 }} }}\n{KEY}exact = true"
    ));
    let body = r#"{"top_k":20,"temperature":0.3}"#;
    assert_eq!(
        (case.send(body).sent(), case.send(body).number("top_p")),
        (serde_json::from_str(body).unwrap(), 1.0)
    );
    for fields in [
        json!({}),
        json!({"top_k": 5}),
        json!({"top_k": 20, "n": 3}),
        json!({"top_k": 20, "temperature": 0.001}),
        json!({"top_k": 20, "topP": 1}),
        json!({"top_k": 20, "temperature": 0}),
    ] {
        assert!(case.ask(fields.clone()).refusal().starts_with("not_exact"), "{fields}");
    }
}

#[test]
fn unknown_is_an_answer() {
    let planned = under("").with_defaults(None).ask(json!({"top_p": 0.5, "min_p": 0}));
    assert_eq!(planned.param("temperature"), &json!({"source": "engine", "evidence": "unknown"}));
    // The default temperature may be 0, which resets top_p.
    assert_eq!((planned.effective("top_p"), planned.number("min_p")), (None, 0.0));
    assert_eq!(planned.tree["sampling"], "unknown");
    // A file does not say whether its max_new_tokens is a default or a cap.
    assert_eq!(
        under("")
            .with_defaults(Some(r#"{"max_new_tokens":8}"#))
            .ask(json!({"max_tokens": 20}))
            .effective("max_tokens"),
        None
    );
    let newer = under("force = { seed = 1 }")
        .on("vllm@9", CHAT)
        .with_defaults(Some(r#"{"temperature":0.6}"#))
        .ask(json!({}));
    assert_eq!(
        (newer.number("seed"), newer.number("temperature"), newer.effective("n"), newer.effective("top_p")),
        (1.0, 0.6, None, None)
    );
}

#[test]
fn a_limit_of_ours_is_fitted_to_what_the_engine_says() {
    let sglang = "This model's maximum context length is 4096 tokens on this server. You requested a total of 4129 tokens: 33 tokens from the input messages and 4096 tokens for the completion.";
    let old_vllm = "This model's maximum context length is 96 tokens. However, you requested 96 output tokens and your prompt contains 30 characters. Please reduce the length of the input prompt or the number of requested output tokens.";
    let long_prompt = "Input length (5031 tokens) exceeds the maximum allowed length (4090 tokens). This model's maximum context length is 4090 tokens on this server.";
    for (engine, error, sent) in [
        ("sglang", sglang, Some(json!({"max_tokens": 4062}))),
        (
            "vllm",
            "max_tokens=5000 cannot be greater than max_model_len=2048.",
            Some(json!({"max_tokens": 2048})),
        ),
        ("vllm@0.28", old_vllm, Some(json!({}))),
        ("sglang", long_prompt, None),
    ] {
        let case = under("default = { max_tokens = 5000 }").on(engine, CHAT);
        let fit =
            MaxTokensFit::after(error, case.settings.dialect.route(case.endpoint).unwrap(), &case.settings);
        let planned =
            fit.map(|fit| case.send_under(&RuleContext { fit: Some(fit), ..case.rule_context() }, "{}"));
        assert_eq!(planned.as_ref().map(Planned::sent), sent, "{error}");
        assert!(planned.iter().all(|planned| planned.warnings() == ["limit_lowered max_tokens"]));
    }
}

#[test]
fn asking_for_usage_switches_nothing_else_on_and_hides_none_that_the_client_would_get() {
    let continuous = json!({"continuous_usage_stats": true});
    for (engine, options, sent) in [
        ("vllm", continuous.clone(), json!({"continuous_usage_stats": false, "include_usage": true})),
        ("sglang", continuous, json!({"continuous_usage_stats": true, "include_usage": true})),
        ("sglang+usage_by_default", json!({}), json!({})),
        ("sglang+usage_by_default", json!({"include_usage": false}), json!({"include_usage": true})),
    ] {
        let planned = under("").on(engine, CHAT).ask(json!({"stream": true, "stream_options": options}));
        let body: serde_json::Value = serde_json::from_str(&planned.body).unwrap();
        assert_eq!(body["stream_options"], sent, "{engine}");
        assert_eq!(planned.tree["hides_usage"], sent != options, "{engine}");
    }
}
