//! The gateway's own requests to one engine. None of them is traffic: they take no lease and leave no record.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use crate::core::config::{BaseUrl, Pool};
use crate::core::engine::EngineFamily;
use crate::core::health::{PauseSign, PauseState};
use crate::core::wire::json::Json;
use crate::proxy::net::{
    FetchedReply, NetError, RestartSigns, Transport, fetch, own_request, own_request_id,
};

/// How long an info route may take.
pub const INFO_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub struct EngineClient<'a> {
    pub transport: &'a dyn Transport,
    pub url: &'a BaseUrl,
    pub pool: &'a Pool,
    pub restart_signs: &'a RestartSigns,
}

impl EngineClient<'_> {
    /// POSTs `json`, or GETs without it.
    pub async fn fetch(
        &self,
        path: &str,
        json: Option<Bytes>,
        deadline: Duration,
    ) -> Result<FetchedReply, NetError> {
        self.fetch_as(&own_request_id(), path, json, deadline).await
    }

    /// As [`Self::fetch`], with this `x-request-id`.
    pub async fn fetch_as(
        &self,
        id: &str,
        path: &str,
        json: Option<Bytes>,
        deadline: Duration,
    ) -> Result<FetchedReply, NetError> {
        let request = own_request(id, &self.url.join(path), json, self.pool.authorization.as_ref())?;
        fetch(self.transport, request, self.restart_signs, deadline).await
    }

    pub async fn get(&self, path: &str) -> Result<FetchedReply, NetError> {
        self.fetch(path, None, INFO_DEADLINE).await
    }

    /// As [`Self::get`], but if the route `has_answered` before, a 5xx or a 429 is an error. The inspection then fails,
    /// and what the route said before still stands.
    pub(super) async fn get_again(
        &self,
        path: &'static str,
        has_answered: bool,
    ) -> Result<FetchedReply, NetError> {
        let reply = self.get(path).await?;
        if is_transient(reply.status) && has_answered {
            Err(NetError::Unhealthy(path, reply.status))
        } else {
            Ok(reply)
        }
    }

    /// Any answer but a 5xx shows life: an older release may lack the route, and a guarded one refuses us.
    ///
    /// Where a pause cannot be told from a start or a stop, an engine that `was_up` is taken to be paused. It gets no
    /// requests either way, and one that stops will soon refuse connections.
    pub async fn check_health(&self, family: EngineFamily, was_up: bool) -> Result<PauseState, NetError> {
        let path = match family {
            EngineFamily::Vllm | EngineFamily::LlamaCpp => "/health",
            // SGLang's /health generates a token, and takes a second.
            EngineFamily::Sglang => "/ready",
            EngineFamily::Openai => "/v1/models",
        };
        let status = self.get(path).await?.status;
        let unhealthy = NetError::Unhealthy(path, status);
        let Some(PauseSign::LivenessRoute(liveness_path)) = PauseSign::of(family) else {
            return if status.is_server_error() { Err(unhealthy) } else { Ok(PauseState::Unknown) };
        };
        if status != StatusCode::SERVICE_UNAVAILABLE {
            return if status.is_server_error() { Err(unhealthy) } else { Ok(PauseState::Running) };
        }
        let liveness = self.get(liveness_path).await?.status;
        if liveness.is_success() || liveness.is_client_error() && was_up {
            Ok(PauseState::Paused)
        } else {
            Err(unhealthy)
        }
    }
}

/// Returns whether a route that gave this status may well answer the next time.
pub fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED
        || status == StatusCode::TOO_MANY_REQUESTS
}

/// Returns the body of a successful reply, if that is JSON.
pub fn json_of(reply: &FetchedReply) -> Option<Json<'_>> {
    if reply.status.is_success() { Json::parse(&reply.body).ok() } else { None }
}
