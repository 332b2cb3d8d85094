//! A cached plan is the plan that would be made afresh, whatever was asked before.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::*;
use crate::core::config::Mode;
use crate::core::engine::{Param, Value};
use crate::core::sampling::plan_cache::MAX_PLANS;
use crate::core::sampling::{MaxTokensFit, Params, WarningCode, Warnings, skeleton};

const RULES: &str = "preset = 'qwen3'
default = { max_tokens = 64 }
[models.tagged]
switch = { text = true }
thinking.force = { top_p = 0.5 }
[models.plain]
force = { temperature = 0.3 }
[keys.k]
secrets = ['env:K']
clamp = { n = { max = 1 } }
[keys.exact]
secrets = ['env:E']
exact = true";
const TEXTS: [&str; 8] = [
    r#""Hi""#,
    r#""Hi /no_think""#,
    r#"[{"role":"user","content":"Hi \/think"}]"#,
    r#"[{"role":"user","content":[{"type":"text","text":"/no_think"}]}]"#,
    r#"[[1,2],[3]]"#,
    r#"{"temperature":1,"format":{"type":"json_object"}}"#,
    "null",
    "7",
];
const MEMBERS: [&str; 16] = [
    r#""temperature":0.9"#,
    r#""temper\u0061ture" : 0"#,
    r#""top_k":"5""#,
    r#""top_p":null"#,
    r#""n":2"#,
    r#""max_tokens":9"#,
    r#""stop":["a"]"#,
    r#""stream":true"#,
    r#""stream_options":{"include_usage":true}"#,
    r#""topP":0.1"#,
    r#""cache_salt":"s""#,
    r#""tool_choice":"required""#,
    r#""response_format":{"type":"json_object"}"#,
    r#""reasoning_effort":"none""#,
    r#""chat_template_kwargs":{"enable_thinking":false}"#,
    r#""sampling_params":{"top_k":3}"#,
];

/// Returns the names whose text a skeleton leaves out.
fn texts() -> Vec<&'static str> {
    let prompts = Endpoint::generating().flat_map(|endpoint| endpoint.prompt);
    prompts.chain(&skeleton::LABELS).copied().collect()
}

fn bodies() -> impl Strategy<Value = String> {
    let name = prop_oneof![select(texts()), select(&["messages", "input"][..])];
    let texts = prop::collection::vec((name, select(&TEXTS[..])), 0..3);
    (texts, subsequence(&MEMBERS[..], 0..4)).prop_map(|(texts, members)| {
        let texts = texts.iter().map(|(name, text)| format!(r#""{name}":{text}"#));
        format!("{{{}}}", texts.chain(members.into_iter().map(String::from)).collect::<Vec<_>>().join(","))
    })
}

/// Returns `context`, and for each of its fields the contexts that differ in that alone.
fn neighbours<'c>(config: &'c Config, context: &RuleContext<'c>) -> Vec<RuleContext<'c>> {
    let same = || context.clone();
    let mut warnings = Warnings::default();
    warnings.push(WarningCode::Ignored, "header", "it does nothing");
    let mut all = vec![
        same(),
        RuleContext { mode: Some(Mode::NonThinking), ..same() },
        RuleContext { salt: Some("a".into()), ..same() },
        RuleContext { salt: Some("b".into()), ..same() },
        RuleContext { served_as: Some("other".into()), ..same() },
        RuleContext { strict: true, ..same() },
        RuleContext { strict: true, lenient: true, ..same() },
        RuleContext { fit: Some(MaxTokensFit::AtMost(3)), ..same() },
        RuleContext { warnings, ..same() },
        RuleContext { model: None, ..same() },
    ];
    all.extend(config.models.values().map(|model| RuleContext { model: Some(model), ..same() }));
    all.extend(config.keys.values().map(|key| RuleContext { key: Some(key), ..same() }));
    all.extend(config.keys.values().map(|key| RuleContext { arms: vec![&key.rules], ..same() }));
    all
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 24, ..ProptestConfig::default() })]

    #[test]
    fn no_earlier_request_changes_a_plan(
        bodies in prop::collection::vec(bodies(), 2),
        routes in subsequence(&ROUTES[..], 2),
    ) {
        let case = under(RULES);
        let plans = PlanCache::default();
        let contexts = neighbours(&case.config, &RuleContext { key: None, plans: Some(&plans), ..case.rule_context() });
        let engines = [(routes[0].0, "{}"), (routes[1].0, THINKING_DEFAULTS)];
        for settings in engines.map(|(engine, defaults)| Arc::new(settings(engine, Some(defaults)))) {
            for ((_, path), body) in routes.iter().flat_map(|route| bodies.iter().map(move |body| (route, body))) {
                let request = RequestBody::read(Endpoint::find(path).unwrap(), body.as_bytes()).unwrap();
                for context in &contexts {
                    let afresh = SamplingPlan::new(&request, context, &settings);
                    prop_assert_eq!(Planned::of(&context.plan(&request, &settings), &request), Planned::of(&afresh, &request));
                }
            }
        }
    }
}

#[test]
fn no_parameter_and_no_value_that_overrides_one_is_left_out_of_a_skeleton() {
    for (engine, path) in ROUTES {
        let (settings, endpoint) = (settings(engine, None), Endpoint::find(path).unwrap());
        let is_blanked = |name: &str| endpoint.prompt.contains(&name) || skeleton::LABELS.contains(&name);
        assert!(!Param::ALL.iter().flat_map(|param| param.spellings()).any(is_blanked), "{path}");
        for (name, overrider) in &settings.dialect.classes(endpoint).overriders {
            assert!(!name.split_once('.').is_some_and(|(outer, _)| is_blanked(outer)), "{name} on {path}");
            let holds = |text: &str| {
                overrider.condition.holds(crate::core::wire::json::Json::parse(text.as_bytes()).ok())
            };
            if is_blanked(name) {
                assert_eq!(
                    [holds("[0]"), holds("\"\"")],
                    [holds("[{}, 1]"), holds("\"a\"")],
                    "{name} on {path}"
                );
            }
        }
    }
}

#[test]
fn requests_share_a_plan_if_only_their_text_differs_until_it_is_crowded_out() {
    let case = under(RULES);
    let (plans, settings) = (PlanCache::default(), Arc::new(case.settings.clone()));
    let context = RuleContext { plans: Some(&plans), ..case.rule_context() };
    let plan = |body: Tree| {
        context.plan(&RequestBody::read(case.endpoint, body.to_string().as_bytes()).unwrap(), &settings)
    };
    let says = |text: &str| plan(json!({"messages": [{"role": "user", "content": text}], "user": text}));
    let first = says("Hi");
    assert!(Arc::ptr_eq(&first, &says("Bye")));
    assert_eq!((first.mode, says("Hi /no_think").mode), (Some(Mode::Thinking), Some(Mode::NonThinking)));
    for limit in 0..MAX_PLANS.get() {
        plan(json!({"max_tokens": limit + 1}));
    }
    assert!(!Arc::ptr_eq(&first, &says("Hi")));
    let long = || plan(json!({"stop": "x".repeat(5000)}));
    assert!(!Arc::ptr_eq(&long(), &long()));
}

#[test]
fn what_a_reply_changes_shows_in_its_own_record_and_header_and_in_no_other() {
    let case = under(RULES);
    let plan = SamplingPlan::new(
        &RequestBody::read(case.endpoint, b"{}").unwrap(),
        &case.rule_context(),
        &case.settings,
    );
    let told = |params: &Params| (json!(params), params.header().to_owned());
    let (before, mut own) = (told(&plan.params), plan.params.clone());
    for temperature in [0.25, 0.5] {
        own.confirm([(Param::Temperature, Value::Number(temperature))]);
        let (record, header) = told(&own);
        assert_eq!(record["temperature"]["effective"], temperature);
        assert!(header.starts_with(&format!("temperature={temperature};")), "{header}");
    }
    assert_eq!(told(&plan.params), before);
}

#[test]
fn a_plan_that_is_shared_between_seeds_is_that_of_each_seed() {
    let seeds =
        ["7", "8", "0", "-1", "4294967295", "4294967296", "9223372036854775808", "1.0", "\"7\"", "null"];
    for rules in [RULES, "force.seed = 3", "default.seed = 3", "forbid = ['seed']"] {
        let (case, plans) = (under(rules), PlanCache::default());
        let context = RuleContext { plans: Some(&plans), ..case.rule_context() };
        for (engine, path) in ROUTES {
            let settings = Arc::new(settings(engine, Some("{}")));
            for seed in seeds {
                let body = format!(r#"{{"messages":[],"seed":{seed}}}"#);
                let request = RequestBody::read(Endpoint::find(path).unwrap(), body.as_bytes()).unwrap();
                let afresh = Planned::of(&SamplingPlan::new(&request, &context, &settings), &request);
                assert_eq!(
                    Planned::of(&context.plan(&request, &settings), &request),
                    afresh,
                    "{path} {body}"
                );
            }
        }
    }
}
