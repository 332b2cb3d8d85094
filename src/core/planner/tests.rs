mod fields;
mod isolation;

use http::Request;

use super::*;
use crate::core::config::tests::parse;
use crate::core::engine::Param;
use crate::core::fleet::{ActiveConfig, BackendInfo, BackendView, ModelList};
use crate::core::health::{HealthStatus, Liveness};
use crate::core::request::{Credentials, find_endpoint};

const POOLS: &str = "[pools.p]\nbackends = ['p:1']\n[pools.q]\nbackends = ['q:1']\n";
const UP: HealthStatus = HealthStatus::HEALTHY;
const DOWN: HealthStatus = HealthStatus { is_up: false, ..UP };
const SLOW: HealthStatus = HealthStatus { liveness: Liveness::Slow, ..UP };
const EXCLUDED: HealthStatus = HealthStatus { is_excluded: true, ..UP };
const CHAT: &str = r#"{"model":"m","messages":[],"temperature":0.77}"#;

/// The first letter of `name` is the backend's pool.
fn backend(name: &str, engine: &str, model: &str, status: HealthStatus) -> BackendView {
    let settings = EngineSettings::new(Arc::new(Dialect::of(engine.parse().unwrap())), None);
    let mut info = BackendInfo::assumed(settings);
    info.profile.models = Some(Arc::new(ModelList::new(vec![model.into(), "spare".into()])));
    BackendView {
        id: BackendId::of(name),
        pool: name[..1].into(),
        name: name.into(),
        status,
        info: Some(info.into()),
    }
}

fn plan_chat(rules: &str, backends: Vec<BackendView>) -> (ParsedRequest, Result<RoutePlan, Box<Rejection>>) {
    let config = Arc::new(parse(&format!("{POOLS}{rules}")).unwrap());
    let head = Request::post("/v1/chat/completions").body(()).unwrap().into_parts().0;
    let endpoint = find_endpoint(&config, &head.method, head.uri.path()).unwrap();
    let request = ParsedRequest::parse(head, endpoint, Credentials::InHeaders, CHAT.into()).unwrap();
    let fleet = Arc::new(FleetView::new(ActiveConfig::new(config), backends));
    let planned = plan(&fleet, &request, PlanInputs::default());
    (request, planned)
}

/// Returns the names of the eligible backends, or the cause of the refusal.
fn eligible(rules: &str, backends: Vec<BackendView>, avoid: &[BackendId]) -> Result<String, Cause> {
    let (request, planned) = plan_chat(rules, backends.clone());
    let plan = planned.map_err(|rejection| rejection.failure.cause)?;
    let selection = plan.select(Constraints { avoid, ..Constraints::default() });
    let selection = selection.ok_or_else(|| plan.rejection(&request).failure.cause)?;
    let chosen = backends.iter().filter(|backend| selection.eligible.contains(&backend.id));
    Ok(chosen.map(|backend| &*backend.name).collect::<Vec<_>>().join(" "))
}

#[test]
fn health_and_earlier_attempts_narrow_the_choice() {
    let tried = [BackendId::of("p1")];
    for (first, second, avoid, expected) in [
        (UP, UP, &[][..], Ok("p1 p2")),
        (DOWN, UP, &[], Ok("p1 p2")),
        (SLOW, UP, &[], Ok("p2")),
        (EXCLUDED, SLOW, &[], Ok("p2")),
        (UP, SLOW, &tried, Ok("p2")),
        (UP, DOWN, &tried, Err(Cause::NoBackend)),
        (DOWN, EXCLUDED, &[], Err(Cause::NoBackend)),
    ] {
        let backends = vec![backend("p1", "vllm", "m", first), backend("p2", "vllm", "m", second)];
        let chosen = eligible("[models.m]\npool = 'p'", backends, avoid);
        assert_eq!(chosen, expected.map(String::from), "{first:?} {second:?} {avoid:?}");
    }
}

#[test]
fn only_backends_that_list_the_model_and_can_deliver_its_rules_are_eligible() {
    let bad_words = "[models.m]\nforce.bad_words = ['x']";
    for (rules, (engine, model, status), expected) in [
        ("", ("vllm", "m", UP), Ok("p1 q1")),
        ("", ("vllm", "another", UP), Ok("p1")),
        (bad_words, ("vllm", "m", UP), Ok("q1")),
        (bad_words, ("vllm", "m", DOWN), Err(Cause::NoBackend)),
        (bad_words, ("sglang", "m", UP), Err(Cause::Undeliverable)),
        ("[models.m]\nserved_as = 'absent'", ("vllm", "m", UP), Err(Cause::UnknownModel)),
    ] {
        let backends = vec![backend("p1", "sglang", "m", UP), backend("q1", engine, model, status)];
        assert_eq!(eligible(rules, backends, &[]), expected.map(String::from), "{rules} {engine} {model}");
    }
}

#[test]
fn a_plan_holds_only_for_the_pool_the_settings_and_the_models_that_it_was_made_for() {
    let planned_for = vec![backend("p1", "vllm", "m", UP)];
    let plan = plan_chat("[models.m]\npool = 'p'", planned_for).1.ok().unwrap();
    for (name, engine, model, holds) in [
        ("p2", "vllm", "m", true),
        ("q1", "vllm", "m", false),
        ("p1", "sglang", "m", false),
        ("p1", "vllm", "n", false),
    ] {
        let later = backend(name, engine, model, UP);
        let sampling = plan.sampling_for(&later.pool, &later.info.unwrap().profile);
        assert_eq!(sampling.is_some(), holds, "{name} {engine} {model}");
    }
}

#[test]
fn a_request_for_an_unknown_model_keeps_its_values() {
    let rejection = plan_chat("[models.n]", vec![backend("p1", "vllm", "n", UP)]).1.err().unwrap();
    assert_eq!(rejection.failure.cause, Cause::UnknownModel);
    let sampling = rejection.sampling.unwrap();
    let temperature = sampling.params.get(Param::Temperature).unwrap();
    assert_eq!(temperature.requested.as_ref().and_then(|value| value.number()), Some(0.77));
    assert_eq!(temperature.sent, None);
}
