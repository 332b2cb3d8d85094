//! What a plan still states once the backend's defaults are no longer trusted.

use super::*;
use crate::core::engine::{Cap, Evidence, Param, Value};
use crate::core::sampling::Params;

/// Returns the parameters of a plan, or `None` if the request is refused.
fn params(case: &Case, mut fields: Tree) -> Option<Params> {
    if case.endpoint.path == "/v1/messages" && fields.get("max_tokens").is_none() {
        fields["max_tokens"] = 9.into();
    }
    let body =
        if case.endpoint.nest.is_some() { json!({"sampling_params": fields}) } else { fields }.to_string();
    let request = RequestBody::read(case.endpoint, body.as_bytes()).unwrap();
    let plan = SamplingPlan::new(&request, &case.rule_context(), &case.settings);
    plan.refusal.is_none().then_some(plan.params)
}

fn probed(mut case: Case, defaults: &str) -> Case {
    let json = crate::core::wire::json::Json::parse(defaults.as_bytes()).unwrap();
    case.settings.model = Defaults::read(json, Evidence::Probed).unwrap();
    case.settings.preferred = Defaults::unset(Evidence::Probed);
    case
}

#[test]
fn the_rest_is_what_a_plan_on_unknown_defaults_states() {
    let requests = [
        json!({}),
        json!({"temperature": 0}),
        json!({"temperature": 0, "top_k": 5, "top_p": 0.5}),
        json!({"temperature": 0.7, "top_p": 0.5}),
        json!({"temperature": null, "top_k": null}),
        json!({"top_p": 0.5, "top_k": 5, "min_p": 0.1}),
        json!({"top_p": 1, "top_k": -1, "min_p": 0}),
        json!({"use_beam_search": true, "top_p": 0.5}),
        json!({"max_tokens": 50, "seed": 1, "repetition_penalty": 1.2}),
    ];
    let all_defaults =
        ["{}", THINKING_DEFAULTS, r#"{"temperature":0,"repetition_penalty":1.1,"max_new_tokens":99}"#];
    let configs =
        ["", "force = { top_p = 0.8 }", "default = { temperature = 0.3 }"].map(|rules| under(rules).config);
    let mut compared = 0;
    let mut changed = 0;
    for (engine, path) in ROUTES {
        let unknown_settings = settings(engine, None);
        let endpoint = Endpoint::find(path).unwrap();
        for config in &configs {
            let case = || Case { config: config.clone(), settings: unknown_settings.clone(), endpoint };
            let unknown = case();
            for defaults in all_defaults {
                let known = probed(case(), defaults);
                for fields in &requests {
                    let Some(mut forgotten) = params(&known, fields.clone()) else { continue };
                    let Some(expected) = params(&unknown, fields.clone()) else { continue };
                    let before = json!(forgotten);
                    forgotten.forget_engine_defaults();
                    let context = format!("{engine} {path}, {defaults}, {fields}");
                    for (param, decision) in forgotten.iter() {
                        let expected = expected.get(param).unwrap();
                        assert_eq!(decision.effective, expected.effective, "{param}: {context}");
                        assert_eq!(decision.evidence, expected.evidence, "{param}: {context}");
                        let after = json!(decision);
                        for kept in ["requested", "sent", "source", "action"] {
                            assert_eq!(after[kept], before[param.name()][kept], "{param}: {context}");
                        }
                    }
                    assert_eq!(forgotten.header(), expected.header(), "{context}");
                    compared += 1;
                    changed += usize::from(json!(forgotten) != before);
                }
            }
        }
    }
    assert!(compared > 900 && changed > 600, "{compared} compared, {changed} changed");
}

#[test]
fn a_limit_that_the_cap_or_the_context_lowered_becomes_unknown() {
    let mut case = probed(under(""), "{}");
    case.settings.cap = Cap::At(100);
    case.settings.context = Some(1000);
    for (limit, prompt_tokens, before, after) in
        [(500, 0, 100, None), (80, 950, 50, None), (80, 0, 80, Some(80))]
    {
        let mut params = params(&case, json!({"max_tokens": limit})).unwrap();
        params.fit_beside(prompt_tokens, case.settings.chat().unwrap(), &case.settings);
        assert_eq!(params.effective(Param::MaxTokens), Some(&Value::Integer(before)));
        params.forget_engine_defaults();
        let decision = params.get(Param::MaxTokens).unwrap();
        assert_eq!(decision.effective, after.map(Value::Integer));
        assert_eq!((&decision.sent, decision.rewrite), (&Some(Value::Integer(limit)), None));
    }
}

#[test]
fn what_the_engine_confirmed_for_this_request_stays() {
    let mut params = params(&probed(under(""), THINKING_DEFAULTS), json!({"top_p": 0.5})).unwrap();
    params.confirm([(Param::Temperature, Value::Number(0.6))]);
    params.forget_engine_defaults();
    let effective = [Param::Temperature, Param::TopP, Param::TopK].map(|param| params.number(param));
    assert_eq!(effective, [Some(0.6), Some(0.5), None]);
}
