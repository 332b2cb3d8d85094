//! Answers `/api/state` with each backend's load, settings and defaults.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{key_state, stops};
use crate::core::drift::RunningSettings;
use crate::core::engine::{Endpoint, EngineSettings, Route, Setting};
use crate::core::fleet::BackendView;
use crate::proxy::backends::{Backend, BackendRegistry, FleetSnapshot, Stage};
use crate::proxy::gateway::Gateway;

const NOT_OBSERVABLE: &str = "not observable";

pub fn full_state(gateway: &Gateway) -> Value {
    let registry = &*gateway.registry;
    let snapshot = registry.snapshot();
    let mut backends = Vec::new();
    for backend in &shown_backends(registry, &snapshot) {
        let view = backend.view();
        let info = view.info.as_deref();
        let mut state = backend_summary(registry, &snapshot, backend, &view);
        state["url"] = backend.url.as_str().into();
        state["suspect"] = registry.outliers().is_avoided(backend.id).into();
        state["ranks"] = json!(snapshot.target_states(backend));
        state["settings"] = info.map(|info| observed_settings(&info.running)).into();
        state["bypass"] = if registry.can_see_bypass(backend) { "watched" } else { NOT_OBSERVABLE }.into();
        state["confirms"] = info.map(|info| info.renders).into();
        state["defaults"] = info.map(|info| defaults(info.settings())).into();
        let measurements = backend.history().measurements();
        state["measurements"] = json!(measurements);
        backends.push(state);
    }
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "config": snapshot.config().digest,
        "other_replicas": registry.peers.as_ref().and_then(|peers| peers.replicas()),
        "backends": backends,
        "keys": key_state::all(gateway),
        "experiments": stops::all(gateway),
    })
}

/// Returns the fleet's backends, and then those that have left it and still have requests open.
pub fn shown_backends(registry: &BackendRegistry, snapshot: &FleetSnapshot) -> Vec<Arc<Backend>> {
    let mut removed = registry.removed();
    // A reload may have removed one since the snapshot was taken.
    removed.retain(|backend| !snapshot.backend(backend.id).is_some_and(|it| Arc::ptr_eq(it, backend)));
    [snapshot.backends(), &removed].concat()
}

/// Returns the part of a backend's state that the console asks for every few seconds.
pub fn backend_summary(
    registry: &BackendRegistry,
    snapshot: &FleetSnapshot,
    backend: &Backend,
    view: &BackendView,
) -> Value {
    let info = view.info.as_deref();
    let is_failing = registry.outliers().finding(backend.id).is_some();
    json!({
        "pool": backend.pool,
        "backend": backend.name,
        "up": view.status.is_up,
        "excluded": view.status.is_excluded,
        "paused": view.status.is_paused,
        "awaits_comparison": view.status.awaits_comparison,
        "failing": is_failing,
        "draining": view.status.is_draining,
        "removed": backend.stage() != Stage::Installed,
        "engine": info.map(|info| info.settings().dialect.engine.to_string()),
        "models": info.and_then(|info| Some(info.profile.models.as_ref()?.names())),
        "in_flight": backend.in_flight(),
        "pending_tokens": snapshot.pending_tokens(backend),
    })
}

fn observed_settings(running: &RunningSettings) -> Map<String, Value> {
    let entry = |setting: Setting| {
        (setting.to_string(), running.settings.get(&setting).map_or(NOT_OBSERVABLE, String::as_str).into())
    };
    Setting::all().map(entry).collect()
}

/// Returns the known defaults by path, and then by parameter.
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
