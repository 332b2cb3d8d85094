//! Faults that operators have reported of other proxies, of client libraries and of the engines.
//! Those that need a socket are in `tests/gateway`.

use super::*;
use crate::core::engine::Evidence;
use crate::core::sampling::review;

fn remarks(case: &Case) -> String {
    format!("{:?}", review(&case.config, "p", &case.settings))
}

#[test]
fn fields_that_we_do_not_know_arrive_byte_for_byte_and_are_named() {
    for (engine, path) in ROUTES {
        let kept = r#""future_knob" : {"b":1e2,"a":"\u00e9\ud800"},"tools":[{"function":{"name":"f"}}],"messages":7"#;
        let planned = under("force = { temperature = 0.5 }")
            .on(engine, path)
            .send(&format!(r#"{{"max_tokens":1,{kept}}}"#));
        assert!(planned.body.contains(kept) && planned.number("temperature") == 0.5, "{}", planned.body);
        assert!(planned.warnings().contains(&"ignored future_knob".into()), "{engine} {path}");
    }
}

#[test]
fn renaming_the_model_changes_nothing_else() {
    let body = r#"{"model":"chat","chat_template_kwargs":{"z":1,"enable_thinking":false},"top_k":7,"stream_options":{}}"#;
    let planned = under("")
        .send_under(&RuleContext { served_as: Some("qwen-b".into()), ..RuleContext::default() }, body);
    assert_eq!(planned.body, body.replace("\"chat\"", "\"qwen-b\""));
}

#[test]
fn an_effort_level_passes_unless_a_list_of_levels_is_declared() {
    assert_eq!(
        under("").send(r#"{"reasoning_effort":"ultra"}"#).sent(),
        json!({"reasoning_effort": "ultra"})
    );
    for (path, fields) in [
        (CHAT, json!({"reasoning_effort": "high"})),
        ("/v1/responses", json!({"reasoning": {"effort": "high"}})),
    ] {
        let refusal = under("preset = 'qwen3.8'").on("vllm", path).ask(fields).refusal();
        assert!(refusal.ends_with(r#"it must be one of "low", "medium", "xhigh""#), "{refusal}");
    }
}

#[test]
fn one_table_of_rules_holds_on_every_route_and_leaves_the_rest_to_the_client() {
    for (engine, path) in ROUTES {
        let planned = under("force = { temperature = 0.2 }\nclamp = { max_tokens = { max = 5 } }")
            .on(engine, path)
            .ask(json!({"temperature": 0.9, "top_k": 7}));
        let sent = planned.sent();
        let sent = sent.get("sampling_params").unwrap_or(&sent);
        assert_eq!(
            (&sent["temperature"], &sent["top_k"], sent.as_object().unwrap().len()),
            (&json!(0.2), &json!(7), 3),
            "{engine} {path}"
        );
        assert_eq!(["temperature", "top_k", "max_tokens"].map(|name| planned.number(name)), [0.2, 7.0, 5.0]);
    }
}

#[test]
fn a_value_lost_on_the_way_shows_as_the_engines_not_the_clients() {
    for (engine, path) in ROUTES {
        let min_p = under("").on(engine, path).ask(json!({})).param("min_p").clone();
        assert_eq!((&min_p["source"], min_p.get("requested")), (&json!("engine"), None));
    }
}

#[test]
fn a_misplaced_or_misspelt_parameter_is_never_effective_and_is_told_its_spelling() {
    for (path, fields, field, spelling) in [
        (CHAT, json!({"extra_body": {"top_k": 5}}), "extra_body.top_k", "top_k"),
        (CHAT, json!({"options": {"num_predict": 5}}), "options.num_predict", "max_tokens"),
        (CHAT, json!({"sampling_params": {"top_k": 5}}), "sampling_params.top_k", "top_k"),
        (CHAT, json!({"chat_template_kwargs": {"top_k": 5}}), "chat_template_kwargs.top_k", "top_k"),
        (CHAT, json!({"topK": 5}), "topK", "top_k"),
        (CHAT, json!({"Temprature": 5}), "Temprature", "temperature"),
        (CHAT, json!({"max_new_tokens": 5}), "max_new_tokens", "max_tokens"),
        ("/v1/completions", json!({"max_completion_tokens": 5}), "max_completion_tokens", "max_tokens"),
        ("/v1/responses", json!({"max_tokens": 5}), "max_tokens", "max_output_tokens"),
        ("/v1/messages", json!({"max_tokens": 9, "stop": ["x"]}), "stop", "stop_sequences"),
    ] {
        for engine in ["vllm", "sglang"] {
            let (body, hint) = (fields.to_string(), format!("did you mean {spelling}?"));
            let planned = under("").on(engine, path).send(&body);
            assert_eq!((&planned.body, planned.warnings()), (&body, vec![format!("ignored {field}")]));
            assert!(planned.tree["warnings"][0]["message"].as_str().unwrap().ends_with(&hint), "{body}");
            assert!(
                planned.tree["params"].as_object().unwrap().values().all(|param| param["effective"] != 5),
                "{body}"
            );
            let refusal = under("strict = true").on(engine, path).send(&body).refusal();
            assert!(refusal.starts_with(&format!("strict {field}")) && refusal.ends_with(&hint), "{refusal}");
        }
    }
    let outside = under("").on("sglang", "/generate").send(r#"{"text":"a","temperature":0.3}"#);
    assert_eq!(outside.number("temperature"), 1.0);
    assert!(
        outside.tree["warnings"][0]["message"]
            .as_str()
            .unwrap()
            .ends_with("did you mean sampling_params.temperature?")
    );
}

#[test]
fn a_librarys_own_values_displace_a_default_visibly_and_can_be_forced_or_refused() {
    let filled = json!({"temperature": 1, "top_p": 0.95});
    let planned = under("default = { temperature = 0.6, top_p = 0.95 }").ask(filled.clone());
    assert_eq!(
        [&planned.param("temperature")["default"], &planned.param("top_p")["default"]],
        [&json!(0.6), &Tree::Null]
    );
    assert_eq!(under("force = { temperature = 0.6 }").ask(filled.clone()).number("temperature"), 0.6);
    assert!(under("allow = { temperature = [0.6] }").ask(filled).refusal().starts_with("against_rule"));
}

#[test]
fn a_cap_holds_whichever_spelling_of_the_limit_the_engine_takes() {
    let names = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];
    for (engine, path) in ROUTES.into_iter().filter(|route| route.1 != "/generate") {
        for (small, large) in names.iter().flat_map(|a| names.map(|b| (*a, b))).filter(|(a, b)| a != b) {
            let fields = json!({small: 100, large: 9000});
            let planned = under("clamp = { max_tokens = { max = 512 } }").on(engine, path).ask(fields);
            // What the engine makes of the edited body, with no rule.
            let runs = under("").on(engine, path).send(&planned.body);
            assert!(runs.number("max_tokens") <= 512.0, "{engine} {path} {}", planned.body);
            assert_eq!(runs.number("max_tokens"), planned.number("max_tokens"));
        }
    }
}

#[test]
fn speculative_decoding_leaves_a_value_sent_but_not_known_to_apply() {
    let case =
        under("default = { min_p = 0.05 }\n[pools.p]\nbackends = ['a:1']").on("vllm@0.28+speculative", CHAT);
    assert!(remarks(&case).contains("the default for min_p is left out"), "{}", remarks(&case));
    for (engine, name) in
        [("vllm@0.28+speculative", "min_p"), ("sglang+speculative", "seed"), ("sglang@0.5.15", "seed")]
    {
        let planned = under("").on(engine, CHAT).ask(json!({name: 1}));
        assert!(planned.param(name)["sent"].is_number() && planned.effective(name).is_none(), "{engine}");
        assert_eq!(planned.warnings(), [format!("unverified {name}")]);
    }
    assert_eq!(
        under("").on("sglang@0.5.15+nondeterministic", CHAT).ask(json!({"seed": 1})).effective("seed"),
        Some(&Tree::Null)
    );
}

#[test]
fn a_checkpoints_top_k_of_1_is_flagged_as_greedy_in_effect() {
    for engine in ["vllm", "sglang", "llama_cpp"] {
        let planned =
            under("").on(engine, CHAT).with_defaults(Some(r#"{"top_k":1}"#)).ask(json!({"temperature": 1.3}));
        assert_eq!(
            (planned.number("temperature"), &planned.param("top_k")["source"]),
            (1.3, &json!("engine"))
        );
        assert_eq!(
            (&planned.tree["sampling"], planned.warnings()),
            (&json!("greedy"), vec!["greedy_in_effect top_k".into()])
        );
    }
}

#[test]
fn a_default_that_the_engine_accepts_and_drops_is_not_effective_and_is_reported() {
    let penalty = Some(r#"{"presence_penalty":1.5}"#);
    for engine in ["vllm@0.28.0", "sglang"] {
        let case = under("").on(engine, CHAT).with_defaults(penalty);
        assert_eq!(case.ask(json!({})).number("presence_penalty"), 0.0);
        assert!(remarks(&case).contains("generation_config has presence_penalty 1.5"), "{engine}");
    }
    assert_eq!(
        under("").on("vllm@0.31.0", CHAT).with_defaults(penalty).ask(json!({})).number("presence_penalty"),
        1.5
    );
    assert_eq!(
        under("").on("vllm@0.30.0", CHAT).with_defaults(penalty).ask(json!({})).effective("presence_penalty"),
        None
    );
}

#[test]
fn sglangs_preferred_parameters_count_only_where_it_uses_them() {
    for (path, top_k) in [
        (CHAT, 0.0),
        ("/v1/completions", 0.0),
        ("/v1/messages", 0.0),
        ("/v1/responses", 20.0),
        ("/generate", 20.0),
    ] {
        let mut case = under("").on("sglang", path);
        case.settings.preferred.set(
            crate::core::engine::Param::TopK,
            crate::core::engine::Value::Integer(20),
            Evidence::Probed,
        );
        assert_eq!(case.ask(json!({})).number("top_k"), top_k, "{path}");
        assert!(remarks(&case).contains("--preferred-sampling-params has top_k 20"));
    }
}

#[test]
fn the_neutral_preset_writes_every_field_so_that_nothing_is_inherited() {
    for engine in ["vllm", "sglang", "llama_cpp"] {
        let planned = under("preset = 'neutral'")
            .on(engine, CHAT)
            .with_defaults(Some(r#"{"repetition_penalty":1.1}"#))
            .ask(json!({}));
        assert_eq!(
            (
                planned.sent().as_object().unwrap().len(),
                planned.number("repetition_penalty"),
                planned.number("top_k")
            ),
            (7, 1.0, 0.0)
        );
    }
}

#[test]
fn at_temperature_0_the_filters_are_marked_inert() {
    for (engine, path) in ROUTES {
        let planned = under("").on(engine, path).ask(json!({"temperature": 0, "top_k": 9, "top_p": 0.4}));
        assert_eq!(
            planned.param("top_k"),
            &json!({"requested": 9, "sent": 9, "effective": 0, "source": "client", "evidence": "sent", "rewrite": "greedy"})
        );
        assert_eq!(
            (planned.number("top_p"), planned.number("min_p"), &planned.tree["sampling"]),
            (1.0, 0.0, &json!("greedy"))
        );
    }
}

#[test]
fn each_mode_gets_its_own_profile_and_names_it_as_the_source() {
    let rules = "preset = 'qwen3.8'\ndefault = { top_k = 20 }\n\
                 thinking.default = { temperature = 1.0, top_p = 0.95, presence_penalty = 0 }\n\
                 non_thinking.default = { temperature = 0.7, top_p = 0.8, presence_penalty = 1.5 }";
    for engine in ["vllm", "sglang", "llama_cpp"] {
        let case = under(rules).on(engine, CHAT).with_defaults(Some(THINKING_DEFAULTS));
        let runs = |planned: &Planned| {
            ["temperature", "top_p", "top_k", "presence_penalty"].map(|name| planned.number(name))
        };
        assert_eq!(runs(&case.ask(json!({}))), [1.0, 0.95, 20.0, 0.0]);
        for off in
            [json!({"chat_template_kwargs": {"enable_thinking": false}}), json!({"reasoning_effort": "none"})]
        {
            let planned = case.ask(off);
            assert_eq!(
                (runs(&planned), &planned.param("presence_penalty")["source"]),
                ([0.7, 0.8, 20.0, 1.5], &json!("mode"))
            );
            assert_eq!(planned.sent()["chat_template_kwargs"]["enable_thinking"], false);
        }
    }
}

#[test]
fn a_switch_that_does_nothing_for_this_model_changes_no_mode_and_is_named() {
    for (preset, fields, field) in [
        ("glm", json!({"chat_template_kwargs": {"thinking": false}}), "chat_template_kwargs.thinking"),
        (
            "kimi-k2.5",
            json!({"chat_template_kwargs": {"enable_thinking": false}}),
            "chat_template_kwargs.enable_thinking",
        ),
        ("qwen3", json!({"enable_thinking": false}), "enable_thinking"),
        ("deepseek-r1", json!({"reasoning_effort": "none"}), "reasoning_effort"),
    ] {
        let planned = under(&format!("preset = '{preset}'")).ask(fields);
        assert_eq!(
            (&planned.tree["mode"], planned.warnings()),
            (&json!("thinking"), vec![format!("switch_ignored {field}")])
        );
    }
}

#[test]
fn the_template_key_beats_the_effort_and_the_conflict_is_recorded() {
    for (key, effort, mode) in [(false, "high", "non_thinking"), (true, "none", "thinking")] {
        let planned = under("preset = 'qwen3'")
            .ask(json!({"reasoning_effort": effort, "chat_template_kwargs": {"enable_thinking": key}}));
        assert_eq!(
            (&planned.tree["mode"], planned.warnings()),
            (&json!(mode), vec!["mode_conflict reasoning_effort".into()])
        );
    }
}
