//! Sends the requests that measurements need. None of them is traffic: they take no lease, leave no request
//! record, and say nothing of a backend's health.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http::StatusCode;
use serde_json::Value;

use crate::core::engine::{Endpoint, EngineFamily, EngineSettings, Role, Tenancy};
use crate::core::measure::logprobs::Completion;
use crate::core::wire::json::Json;
use crate::proxy::backends::inspect::is_transient;
use crate::proxy::backends::{Backend, BackendRegistry, BackendState, EngineClient};
use crate::proxy::net::FetchedReply;

/// A reply needs a turn in the engine's queue, and the engine may run on a CPU.
const REPLY_DEADLINE: Duration = Duration::from_secs(120);
/// A proxy before the engine may not pass a hang-up on. The engine then finishes the request, and counts it late. So
/// its allowance is renewed this often, each time before it can expire.
const RENEWALS: u32 = 15;
const RENEW_EVERY: Duration = Duration::from_secs(4);

pub struct MeasuringClient<'a> {
    engine: EngineClient<'a>,
    settings: &'a EngineSettings,
    /// It is `None` in a command that does not keep running.
    running: Option<(&'a Arc<BackendRegistry>, &'a Arc<Backend>)>,
}

#[derive(Debug, thiserror::Error)]
pub enum NoCompletion {
    /// The engine has found fault with the request or its sender, and would again.
    #[error("{reason}")]
    Refused { status: StatusCode, reason: String },
    /// The engine is busy, paused, failing or out of reach.
    #[error("{0}")]
    TryLater(String),
}

/// Keeps a request out of the backend's bypass and cache counts, however it ends.
struct OpenRequest<'a> {
    registry: &'a Arc<BackendRegistry>,
    backend: &'a Arc<Backend>,
    /// It is `None` until the engine has answered.
    usage: Option<Usage>,
}

#[derive(Clone, Copy)]
struct Usage {
    prompt_tokens: u64,
    output_tokens: u64,
}

impl<'a> MeasuringClient<'a> {
    /// Returns a client for a backend of the running gateway, unless that has never answered. The caller holds the
    /// backend's `measurement_lock` while it sends.
    pub fn of(
        registry: &'a Arc<BackendRegistry>,
        backend: &'a Arc<Backend>,
        state: &'a BackendState,
    ) -> Option<Self> {
        Some(Self {
            engine: backend.client(&registry.services, &state.pool),
            settings: state.info()?.settings(),
            running: Some((registry, backend)),
        })
    }

    /// Returns a client for a command that does not keep running.
    pub fn standalone(engine: EngineClient<'a>, settings: &'a EngineSettings) -> Self {
        Self { engine, settings, running: None }
    }

    /// Returns whether the backend is known to be at work on real requests.
    pub fn is_busy(&self) -> bool {
        self.running.is_some_and(|(_, backend)| backend.in_flight() > 0)
    }

    /// Returns whether the engine may be asked to generate. Ask once for each of a backend's epochs, before any request.
    pub async fn may_generate(&self) -> Result<bool, NoCompletion> {
        match self.settings.dialect.engine.family {
            // Tokens may cost money there.
            EngineFamily::Openai => Ok(false),
            EngineFamily::Vllm => Ok(true),
            // In router mode it states no context, and a request would make it load a model.
            EngineFamily::LlamaCpp => Ok(self.settings.context.is_some()),
            // A decode worker computes no prompt.
            EngineFamily::Sglang if self.settings.pairing.role == Some(Role::Decode) => Ok(false),
            // SGLang 1.0.1 does not refuse to generate from an embedding model, and hands the request to its scheduler.
            EngineFamily::Sglang => {
                for path in ["/model_info", "/get_model_info"] {
                    let reply = self.engine.get(path).await;
                    let reply = reply.map_err(|error| NoCompletion::TryLater(error.to_string()))?;
                    if is_transient(reply.status) {
                        return Err(NoCompletion::of(&reply));
                    }
                    let json = Json::parse(&reply.body).ok();
                    if let Some(generates) = json.and_then(|json| json.at("is_generation")?.bool()) {
                        return Ok(generates);
                    }
                }
                Ok(true)
            }
        }
    }

    /// Sends a chat request, and reads its logprobs.
    pub async fn complete(&self, measurement_id: &str, body: Value) -> Result<Completion, NoCompletion> {
        let reply = self.send(measurement_id, Endpoint::CHAT, body).await?;
        let completion = Completion::parse(&reply.body).map_err(|_| NoCompletion::Refused {
            status: reply.status,
            reason: "its reply is not a chat completion".into(),
        })?;
        if let Some(((registry, backend), seen)) = self.running.zip(completion.system_fingerprint.as_ref()) {
            registry.saw_system_fingerprint(backend, seen);
        }
        Ok(completion)
    }

    /// Sends `body`, an object that asks for one answer and no stream, and returns the reply if that is a success.
    /// Dropping the future gives the request up.
    ///
    /// `measurement_id` comes from [`crate::proxy::net::own_request_id`], and the request's id starts with it.
    pub async fn send(
        &self,
        measurement_id: &str,
        endpoint: &Endpoint,
        mut body: Value,
    ) -> Result<FetchedReply, NoCompletion> {
        static SENT: AtomicU64 = AtomicU64::new(0);
        let id = format!("{measurement_id}-{}", SENT.fetch_add(1, Ordering::Relaxed));
        keep_out_of_the_cache(&mut body, self.settings.dialect.tenancy(endpoint), &id);
        let mut open = self.running.map(|(registry, backend)| OpenRequest::new(registry, backend));
        let json = Some(body.to_string().into());
        let reply = self.engine.fetch_as(&id, endpoint.path, json, REPLY_DEADLINE).await;
        let reply = reply.map_err(|error| NoCompletion::TryLater(error.to_string()))?;
        if let Some(open) = &mut open {
            open.usage = Some(Usage::of(&reply));
        }
        if reply.status.is_success() { Ok(reply) } else { Err(NoCompletion::of(&reply)) }
    }
}

/// A request that reads no cache has logprobs that do not depend on what was cached, and adds no hits to the engine's.
fn keep_out_of_the_cache(body: &mut Value, tenancy: &Tenancy, id: &str) {
    if tenancy.salts {
        body[tenancy.salt_field()] = id.into();
    } else if let Some(switch) = &tenancy.reuse_switch {
        body[switch] = false.into();
    }
}

impl NoCompletion {
    fn of(reply: &FetchedReply) -> Self {
        let status = reply.status;
        // An engine's own words stay out of the log, since they may repeat a header with its key.
        let reason = format!("it answers {}", status.as_u16());
        if is_transient(status) || status == StatusCode::REQUEST_TIMEOUT {
            Self::TryLater(reason)
        } else {
            Self::Refused { status, reason }
        }
    }
}

impl Usage {
    fn of(reply: &FetchedReply) -> Self {
        let json = Json::parse(&reply.body).ok();
        let count = |path| json.and_then(|json| json.at(path)?.u64()).unwrap_or(0);
        Self { prompt_tokens: count("usage.prompt_tokens"), output_tokens: count("usage.completion_tokens") }
    }
}

impl<'a> OpenRequest<'a> {
    fn new(registry: &'a Arc<BackendRegistry>, backend: &'a Arc<Backend>) -> Self {
        backend.history().measurement_sent();
        Self { registry, backend, usage: None }
    }
}

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        let Self { registry, backend, usage } = *self;
        backend.history().measurement_ended(usage.map(|usage| usage.prompt_tokens));
        if let Some(peers) = &registry.peers {
            peers.probed(backend.id, 1);
        }
        if let Some(Usage { prompt_tokens, output_tokens }) = usage {
            return registry.services.metrics.count_measurement_tokens(
                &backend.pool,
                prompt_tokens,
                output_tokens,
            );
        }
        // Its connection is closed, and a restart is noticed by one that drops. The health check opens another.
        backend.request_health_check();
        let (registry, backend) = (registry.clone(), backend.clone());
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                for _ in 0..RENEWALS {
                    tokio::time::sleep(RENEW_EVERY).await;
                    registry.account_for_probes(&backend, 1);
                }
            });
        }
    }
}
