//! `/api/state`: each backend's load, settings and defaults.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::core::drift::RunningSettings;
use crate::core::engine::{Endpoint, EngineSettings, Route, Setting};
use crate::proxy::backends::{Backend, Fleet, View};

const NOT_OBSERVABLE: &str = "not observable";

pub fn whole(fleet: &Fleet) -> Value {
    let in_full = |backend: &Arc<Backend>| {
        let view = backend.view();
        let (mut state, seen) = (brief(backend, &view), view.seen.as_ref());
        state["url"] = backend.url.as_str().into();
        state["settings"] = seen.map(|seen| observed(&seen.running)).into();
        state["bypass"] = if backend.shows_bypass(fleet) { "observed" } else { NOT_OBSERVABLE }.into();
        state["confirms"] = seen.map(|seen| seen.renders).into();
        state["defaults"] = seen.map(|seen| defaults(&seen.settings)).into();
        state
    };
    let lineup = fleet.lineup();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "config": lineup.config.digest,
        "other_replicas": fleet.share.as_ref().and_then(|share| share.replicas()),
        "backends": lineup.backends.iter().map(in_full).collect::<Value>(),
    })
}

/// What is cheap enough to ask for every few seconds.
pub fn brief(backend: &Backend, view: &View) -> Value {
    json!({
        "pool": backend.pool,
        "backend": backend.name,
        "up": view.is_up(),
        "excluded": view.excluded,
        "engine": view.seen.as_ref().map(|seen| seen.settings.dialect.engine.to_string()),
        "models": view.seen.as_ref().map(|seen| &seen.models),
        "in_flight": backend.in_flight.get(),
        "pending_tokens": backend.pending_tokens(),
    })
}

fn observed(running: &RunningSettings) -> Map<String, Value> {
    let say = |setting: Setting| {
        (setting.to_string(), running.settings.get(&setting).map_or(NOT_OBSERVABLE, String::as_str).into())
    };
    Setting::all().map(say).collect()
}

/// By path, and then by parameter.
fn defaults(settings: &EngineSettings) -> Map<String, Value> {
    let of_route = |route: &Route| {
        let core = route.fields.iter().filter(|(param, _)| param.is_core());
        let known = core.filter_map(|(param, field)| {
            let known = settings.default(param, field, false)?;
            Some((param.to_string(), json!({"value": known.value, "evidence": known.evidence})))
        });
        Value::Object(known.collect())
    };
    Endpoint::generating()
        .filter_map(|endpoint| Some((endpoint.path.to_owned(), of_route(settings.dialect.route(endpoint)?))))
        .collect()
}
