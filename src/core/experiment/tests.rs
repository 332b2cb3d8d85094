use std::cell::Cell;
use std::sync::Arc;

use serde_json::{Value as Tree, json};

use super::*;
use crate::core::config::tests::parse;
use crate::core::engine::{Defaults, Dialect, Endpoint, EngineSettings};
use crate::core::sampling::SamplingPlan;

const CHAT: &str = "/v1/chat/completions";

/// Returns a file with an experiment `e` on the model `m`, with `options`, and arms `a` and `b`.
fn text(options: &str, a: &str, b: &str) -> String {
    format!(
        "[pools.p]\nbackends = ['a:1']\n[models.m]\npool = 'p'\n[experiments.e]\nunit = ['header:x-user', 'body:metadata.user_id']\n{options}\n\
         [experiments.e.arms.a]\n{a}\n[experiments.e.arms.b]\n{b}\n"
    )
}

fn forcing(a: &str, b: &str) -> String {
    text("", &format!("force = {{ {a} }}"), &format!("force = {{ {b} }}"))
}

fn settings(engine: &str, defaults: &str) -> Arc<EngineSettings> {
    Arc::new(EngineSettings::new(
        Arc::new(Dialect::of(engine.parse().unwrap())),
        Some(&Defaults::declared(defaults).unwrap()),
    ))
}

/// Returns the record's `experiments`, and the body that goes to vLLM.
fn run(config: &str, path: &str, headers: &[(&'static str, &str)], body: &Tree) -> (Tree, Tree) {
    let (config, body, settings) = (parse(config).unwrap(), body.to_string(), settings("vllm", "{}"));
    let request = RequestBody::read(Endpoint::find(path).unwrap(), body.as_bytes()).unwrap();
    let headers: HeaderMap = headers
        .iter()
        .map(|(name, value)| (http::HeaderName::from_static(name), value.parse().unwrap()))
        .collect();
    let mut rules =
        RuleContext { model: config.models.get("m"), key: config.keys.get("k"), ..RuleContext::default() };
    let experiment_request = ExperimentRequest {
        request: &request,
        headers: &headers,
        model: &["m"],
        key: None,
        rules: &rules,
        verdicts: None,
    };
    let enrolments = enrol(&config, &experiment_request, Stops::NONE, |_| {
        Some(vec![BackendClass::new("p", &settings, &[], None)])
    })
    .unwrap();
    let exposures = apply(&enrolments, &headers, &mut rules, |unit| String::from_utf8_lossy(unit).into());
    let sent = SamplingPlan::new(&request, &rules, &settings)
        .body(&request)
        .map_or(body.clone().into(), |sent| sent.into_vec());
    (json!(exposures), serde_json::from_slice(&sent).unwrap())
}

fn by_user(config: &str, path: &str, body: &Tree) -> Vec<(Tree, Tree)> {
    (0..12).map(|user| run(config, path, &[("x-user", &user.to_string())], body)).collect()
}

fn fatal(config: &str, engine: &str, defaults: &str) -> Option<String> {
    let known = KnownBackend { settings: settings(engine, defaults), models: vec!["m".into()] };
    verify(&parse(config).unwrap(), |_| vec![known.clone()])
        .iter()
        .find(|problem| problem.fatal)
        .map(ExperimentProblem::to_string)
}

#[test]
fn an_arm_beats_the_client_and_the_model_in_every_spelling() {
    let config =
        forcing("max_tokens = 5", "max_tokens = 7").replace("pool = 'p'", "force = { max_tokens = 6 }");
    for (path, name) in [
        (CHAT, "max_completion_tokens"),
        (CHAT, "max_tokens"),
        ("/v1/responses", "max_output_tokens"),
        ("/v1/messages", "max_tokens"),
    ] {
        let runs = by_user(&config, path, &json!({name: 99}));
        assert!(
            runs.iter()
                .all(|(record, sent)| *sent == json!({name: if record["e"]["arm"] == "a" { 5 } else { 7 }}))
        );
        assert!(runs.iter().any(|(record, _)| record["e"]["arm"] != runs[0].0["e"]["arm"]));
    }
}

#[test]
fn the_unit_is_the_first_one_present_however_it_is_written() {
    let config = forcing("top_k = 5", "top_k = 7");
    let unit = |headers: &[_], id: Tree| {
        run(&config, CHAT, headers, &json!({"metadata": {"user_id": id}})).0["e"].clone()
    };
    assert_eq!(
        [unit(&[], json!(42)), unit(&[("x-user", "")], json!("42"))],
        [(); 2].map(|()| unit(&[("x-user", "42")], json!("other")))
    );
    for none in [json!(null), json!(""), json!({})] {
        assert_eq!(
            (&unit(&[], none.clone())["reason"], unit(&[], none).get("arm")),
            (&json!("no_unit"), None)
        );
    }
}

#[test]
fn whether_a_request_takes_part_never_depends_on_its_arm() {
    for (a, b, path, body, reason) in [
        ("temperature = 0.2", "temperature = 0.9", CHAT, json!({"top_k": 1}), "arms_alike"),
        ("top_p = 0.5", "top_p = 0.9", CHAT, json!({"temperature": 0}), "arms_alike"),
        ("", "temperature = 0.9", CHAT, json!({"temperature": 0.9}), "arms_alike"),
        ("temperature = 0", "temperature = 0.9", CHAT, json!({"n": 2}), "undeliverable"),
        ("", "min_p = 0.1", "/v1/messages", json!({"max_tokens": 1}), "undeliverable"),
        ("top_p = 0.5", "", CHAT, json!({"use_beam_search": true}), "undeliverable"),
    ] {
        let runs = by_user(&forcing(a, b), path, &body);
        assert!(
            runs.iter().all(|(record, sent)| record["e"]["reason"] == reason
                && record["e"].get("arm").is_none()
                && *sent == body),
            "{body}"
        );
    }
    let exact = format!("{}[keys.k]\nsecrets = ['env:K']\nexact = true", forcing("top_k = 5", "top_k = 7"));
    assert!(
        by_user(&exact, CHAT, &json!({}))
            .iter()
            .all(|(record, sent)| record["e"]["reason"] == "exact_key" && *sent == json!({}))
    );
}

#[test]
fn another_experiments_arm_counts_in_whether_arms_differ() {
    let other = "[experiments.t]\nunit = ['header:x-user']\narms.cold.force.temperature = 0\narms.warm.force.temperature = 1";
    let runs = by_user(&format!("{}{other}", forcing("top_p = 0.5", "top_p = 0.9")), CHAT, &json!({}));
    assert!(
        runs.iter()
            .all(|(record, _)| (record["t"]["arm"] == "cold") == (record["e"]["reason"] == "arms_alike")
                && record["t"]["reason"] == "hashed")
    );
}

#[test]
fn experiments_that_cancel_each_other_still_split_evenly_and_check_names_them() {
    let other = "[experiments.t]\nunit = ['header:x-user']\narms.cold.force.temperature = 0\narms.warm.force.temperature = 1";
    let config = format!("{}{other}", forcing("top_k = 1", "top_k = 40"));
    let unit = |user: &str| run(&config, CHAT, &[("x-user", user)], &json!({})).0;
    let runs: Vec<_> = (0..200).map(|user| unit(&user.to_string())).collect();
    for (experiment, arms) in [("e", ["a", "b"]), ("t", ["cold", "warm"])] {
        let [one, two] =
            arms.map(|arm| runs.iter().filter(|record| record[experiment]["arm"] == arm).count());
        assert!(one.min(two) >= 35 && one.max(two) <= 65, "{experiment}: {one} and {two}");
    }
    let known = KnownBackend { settings: settings("vllm", "{}"), models: vec!["m".into()] };
    let problems = verify(&parse(&config).unwrap(), |_| vec![known.clone()]);
    assert!(problems.iter().any(|problem| problem.message.contains("in arm `cold` of experiment `t`")));
}

#[test]
fn values_that_differ_only_on_paper_are_alike() {
    let on = |model: &str, a, b| forcing(a, b).replace("pool = 'p'", &format!("pool = 'p'\n{model}"));
    for config in [
        forcing("stop = ['a', 'b']", "stop = ['b', 'a']"),
        on("preset = 'qwen3'", "reasoning_effort = 'low'", "reasoning_effort = 'high'"),
        on("mode = 'non_thinking'", "thinking_token_budget = 10", "thinking_token_budget = 100"),
    ] {
        assert!(fatal(&config, "vllm", "{}").is_some_and(|why| why.contains("run alike")), "{config}");
    }
    assert_eq!(
        fatal(
            &on("preset = 'gpt-oss'", "reasoning_effort = 'low'", "reasoning_effort = 'high'"),
            "vllm",
            "{}"
        ),
        None
    );
    let by_text = text("", "mode = 'thinking'", "mode = 'non_thinking'")
        .replace("pool = 'p'", "pool = 'p'\nswitch = { text = true, default = 'thinking' }");
    assert!(fatal(&by_text, "vllm", "{}").is_some_and(|why| why.contains("cannot run")));
}

#[test]
fn a_top_k_of_one_is_greedy_though_the_temperature_is_not_known() {
    let config = parse(&forcing("top_p = 0.5", "top_p = 0.9")).unwrap();
    let settings = Arc::new(EngineSettings::new(Arc::new(Dialect::of("sglang".parse().unwrap())), None));
    let request = RequestBody::read(Endpoint::find(CHAT).unwrap(), br#"{"top_k":1}"#).unwrap();
    let classes = |_: &Treatment| Some(vec![BackendClass::new("p", &settings, &[], None)]);
    let compared = compare_arms(
        &config.experiments[0],
        &Treatment::default(),
        &mut ClassCache::new(&classes),
        |treatment, settings| {
            SamplingBehaviour::of(
                &treatment.applied_to(&RuleContext::default()).plan(&request, settings),
                None,
            )
        },
    );
    assert_eq!(compared.err().map(|obstacle| obstacle.reason), Some(EnrolmentReason::ArmsAlike));
}

#[test]
fn backends_are_looked_up_once_for_each_destination_of_the_arms() {
    let lookups = |more_arms: &str| {
        let other = format!(
            "[experiments.t]\nunit = ['header:x-user']\narms.a.force.top_p = 0.5\narms.b.force.top_p = 0.9\n{more_arms}"
        );
        let config = parse(&(forcing("top_k = 5", "top_k = 7") + &other)).unwrap();
        let body = RequestBody::read(Endpoint::find(CHAT).unwrap(), b"{}").unwrap();
        let headers = HeaderMap::from_iter([("x-user".parse().unwrap(), "u".parse().unwrap())]);
        let rules = &RuleContext::default();
        let request = ExperimentRequest {
            request: &body,
            headers: &headers,
            model: &["m"],
            key: None,
            rules,
            verdicts: None,
        };
        let count = Cell::new(0);
        let enrolments = enrol(&config, &request, Stops::NONE, |treatment| {
            count.set(count.get() + 1);
            Some(vec![BackendClass::new(
                "p",
                &settings("vllm", "{}"),
                &[],
                treatment.served_as("m").as_deref(),
            )])
        });
        assert!(enrolments.unwrap().iter().all(|enrolment| enrolment.reason == EnrolmentReason::Hashed));
        count.get()
    };
    assert_eq!(lookups(""), 1);
    assert_eq!(lookups("arms.c.served_as = 'x'\narms.d.served_as = 'y'\narms.e.pool = 'p'"), 4);
}

#[test]
fn a_header_pins_an_arm_only_where_that_is_allowed() {
    for (options, reason, sent) in [("pin = true", "pinned", json!({"top_k": 7})), ("", "no_unit", json!({}))]
    {
        let (record, body) =
            run(&text(options, "", "force.top_k = 7"), CHAT, &[(ARM_HEADER, "other=a, e = b")], &json!({}));
        assert_eq!((&record["e"]["reason"], body), (&json!(reason), sent));
    }
}

#[test]
fn isolated_arms_have_salts_of_their_own_that_keep_clients_apart_too() {
    let config = text("isolate_cache = true\naa = true", "", "");
    let salts = [json!({}), json!({"cache_salt": "x"}), json!({"cache_salt": "y"})]
        .map(|body| by_user(&config, CHAT, &body));
    let salts: std::collections::BTreeSet<_> =
        salts.iter().flatten().map(|(_, sent)| sent["cache_salt"].as_str().unwrap()).collect();
    assert!(
        salts.len() == 6
            && salts.iter().all(|salt| salt.len() == 32 && salt.bytes().all(|byte| byte.is_ascii_hexdigit()))
    );
    assert!(fatal(&config, "llama_cpp", "{}").unwrap().contains("cannot set cache_salt"));
}

#[test]
fn arms_that_would_run_alike_after_the_engine_has_had_its_say_are_refused() {
    for (a, b, engine, defaults, says) in [
        ("temperature = 0.5", "temperature = 0.5", "vllm", "{}", "in both, temperature is 0.5"),
        ("", "temperature = 0.6", "sglang", r#"{"temperature":0.6}"#, "in both, temperature is 0.6"),
        (
            "temperature = 0, top_p = 0.5",
            "temperature = 0, top_p = 0.9",
            "sglang",
            "{}",
            "top_p does nothing, as sampling is greedy",
        ),
        ("top_p = 0.5", "top_p = 0.9", "vllm", r#"{"temperature":0}"#, "top_p does nothing"),
        ("temperature = 0.2", "temperature = 0.9", "vllm", r#"{"top_k":1}"#, "temperature does nothing"),
        ("temperature = 0", "top_k = 1", "llama_cpp", "{}", "would run alike"),
        ("temperature = 0.001", "temperature = 0.005", "vllm", "{}", "in both, temperature is 0.01"),
        ("top_k = 0", "top_k = -1", "vllm", "{}", "in both, top_k is 0"),
        ("", "ignore_eos = false, stop = []", "vllm", "{}", "would run alike"),
        ("length_penalty = 0.5", "length_penalty = 2", "vllm", "{}", "length_penalty does nothing"),
        ("", "bad_words = ['a']", "sglang", "{}", "SGLang ignores it"),
        ("seed = 1", "seed = 2", "sglang@0.5.15+nondeterministic", "{}", "SGLang ignores it"),
    ] {
        let refusal = fatal(&forcing(a, b), engine, defaults).unwrap_or_default();
        assert!(refusal.contains(says), "{a} | {b}: {refusal}");
    }
    // SGLang would answer both names from its one model.
    assert!(fatal(&text("", "", "served_as = 'other'"), "sglang", "{}").is_some());
    assert_eq!(fatal(&forcing("temperature = 0.001", "temperature = 0.005"), "sglang", "{}"), None);
    assert_eq!(fatal(&text("aa = true", "", ""), "vllm", "{}"), None);
    assert_eq!(fatal(&text("", "mode = 'thinking'", "mode = 'non_thinking'"), "vllm", "{}"), None);
}

#[test]
fn two_experiments_may_set_one_parameter_only_on_different_traffic() {
    let second = |options: &str| {
        let first = text("surfaces = ['chat']\nmodels = ['m']", "", "force.top_k = 7");
        parse(&format!(
            "{first}[models.n]\n[experiments.f]\nunit = ['key']\n{options}\narms.a = {{}}\narms.b.force.top_k = 9"
        ))
    };
    assert!(second("").unwrap_err().message.contains("`e` and `f` both set top_k"));
    assert!(second("surfaces = ['messages']").is_ok() && second("models = ['n']").is_ok());
}

#[test]
fn an_arm_outside_a_clamp_is_an_error() {
    let config = forcing("", "temperature = 1.5").replace("pool = 'p'", "clamp.temperature.max = 1");
    assert!(
        parse(&config)
            .unwrap_err()
            .message
            .contains("temperature 1.5 from the arm is outside the model's clamp")
    );
}

#[test]
fn the_phase_follows_the_arms_and_their_shares_and_not_enroll() {
    let phase = |options, a, b| parse(&text(options, a, b)).unwrap().experiments[0].phase.clone();
    let first = phase("", "", "force.top_k = 7");
    assert_eq!(first, "55233efccdc6aca0", "an upgrade must not start a phase");
    assert_eq!(phase("enroll = 0.3", "weight = 0.5", "weight = 0.5\nforce = { top_k = 7 }"), first);
    for (a, b) in
        [("weight = 2", "force.top_k = 7"), ("", "force.top_k = 8"), ("mode = 'thinking'", "force.top_k = 7")]
    {
        assert_ne!(phase("", a, b), first);
    }
}

#[test]
fn no_earlier_request_changes_a_verdict() {
    let settings = settings("vllm", "{}");
    let config = forcing("top_p = 0.5", "top_p = 0.9");
    let (config, cache) = (parse(&config).unwrap(), VerdictCache::default());
    let mut reasons = Vec::new();
    for user in 0..8 {
        for body in ["{}", r#"{"temperature":0}"#, r#"{"seed":1}"#, r#"{"seed":2,"temperature":0}"#] {
            let request = &RequestBody::read(Endpoint::find(CHAT).unwrap(), body.as_bytes()).unwrap();
            let headers = &HeaderMap::from_iter([("x-user".parse().unwrap(), user.into())]);
            let rules = &RuleContext::default();
            let [remembered, afresh] = [Some(&cache), None].map(|verdicts| {
                let request =
                    ExperimentRequest { request, headers, model: &["m"], key: None, rules, verdicts };
                let classes = || Some(vec![BackendClass::new("p", &settings, &[], None)]);
                enrol(&config, &request, Stops::NONE, |_| classes()).unwrap()[0].reason
            });
            assert_eq!(remembered, afresh, "{body}");
            reasons.push(afresh);
        }
    }
    assert_ne!(reasons[0], reasons[1]);
}
