//! Answers `/api/backends/NAME/drain`.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::AdminError;
use crate::proxy::backends::{BackendRegistry, Stage};

/// Starts or ends the drain of the backends that have this name or URL.
pub fn answer(registry: &BackendRegistry, method: &Method, name: &str) -> Result<Value, AdminError> {
    let is_draining = match *method {
        Method::POST => true,
        Method::DELETE => false,
        _ => return Err(AdminError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes POST or DELETE")),
    };
    let backends = registry.set_draining(name, is_draining);
    let Some(first) = backends.first() else {
        let message = "no backend has this name; use `backend` or `url` from /api/state, percent-encoded";
        return Err(AdminError::new(StatusCode::NOT_FOUND, message));
    };
    let installed = Vec::from_iter(backends.iter().filter(|backend| backend.stage() == Stage::Installed));
    if installed.is_empty() && !is_draining {
        let message =
            "this backend has been removed, and only finishes its open requests; add it again to use it";
        return Err(AdminError::new(StatusCode::CONFLICT, message));
    }
    let view = &registry.snapshot().view;
    let mut pools_left_empty = Vec::from_iter(installed.iter().map(|backend| &backend.pool));
    pools_left_empty.retain(|pool| !view.pool_is_in_service(pool));
    Ok(json!({
        "backend": first.name,
        "draining": is_draining,
        "removed": installed.is_empty(),
        "in_flight": backends.iter().map(|backend| backend.in_flight()).sum::<usize>(),
        "pools_without_backend": pools_left_empty,
    }))
}
