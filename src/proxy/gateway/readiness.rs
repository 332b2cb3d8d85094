//! Whether the gateway would serve a request, for `/readyz` on the admin port and `/health` on the clients'.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode, header};
use http_body_util::Full;

use super::Gateway;
use crate::core::config::Config;
use crate::core::engine::Endpoint;
use crate::core::fleet::{BackendGroup, FleetView};
use crate::core::request::Caller;
use crate::proxy::net::OverLimit;

impl Gateway {
    /// Returns why the gateway is not ready, if it is not. A paused backend counts, since requests wait for it here.
    pub fn why_not_ready(&self) -> Option<&'static str> {
        if !self.serving.load(Ordering::Relaxed) {
            Some("starting or stopping")
        } else if self.services.audit.bars_service() {
            Some("the audit log is required, and failing")
        } else {
            why_none_serves(&self.registry.snapshot().view)
        }
    }

    /// Anyone may ask, so the reply is only a status, as the engines' is.
    pub(super) fn health_reply(&self, head: &Parts) -> Response<Full<Bytes>> {
        let mut reply = Response::new(Full::default());
        reply.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        if self.why_not_ready().is_some() || head.extensions.get::<OverLimit>().is_some() {
            *reply.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
            reply.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        reply
    }
}

/// A pool that only gets mirrors' copies does not count.
fn why_none_serves(fleet: &FleetView) -> Option<&'static str> {
    let statuses = || {
        fleet
            .backends()
            .filter(|backend| fleet.active.serves_users(&backend.pool))
            .map(|backend| backend.status)
    };
    if statuses().any(|status| status.is_in_service()) {
        let answers = |group: &BackendGroup| {
            fleet.active.serves_users(&group.pool)
                && group.members.iter().any(|backend| backend.status.is_in_service())
                && fleet.needed_prefill_pool(group).is_none_or(|pool| fleet.pool_is_in_service(pool))
        };
        (!fleet.groups.iter().any(answers)).then_some("every prefill worker is draining, down or excluded")
    } else if !statuses().any(|status| status.is_up && status.is_draining) {
        Some("no backend is up")
    } else if statuses().all(|status| status.is_draining) {
        Some("every backend is draining")
    } else {
        Some("every backend is draining, down or excluded")
    }
}

/// Returns whether the request is a health check that the gateway answers. With the path in `pass_paths`, an engine
/// answers those of the callers who may reach it.
pub fn is_health_check(config: &Config, head: &Parts) -> bool {
    let path = Endpoint::HEALTH.path;
    head.uri.path() == path
        && matches!(head.method, Method::GET | Method::HEAD)
        && !(config.passes(path) && Caller::authenticate(config, head).is_ok())
}
