//! Asks the engine's render route what it made of a request. That happens after the request, and off its path.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use jiff::Timestamp;

use super::bounds::is_shared;
use super::record_guard::RecordGuard;
use crate::core::engine::{Endpoint, EngineSettings, Param};
use crate::core::holdings::{Admission, Bound, Rank};
use crate::core::journal::AttemptTarget;
use crate::core::record::{LogEntry, RequestRecord, Time};
use crate::core::sampling::{Mismatch, Params, Sampling};
use crate::core::wire::pieces::Pieces;
use crate::proxy::backends::{Backend, BackendRegistry, BackendState, EngineClient, read_rendered_request};
use crate::proxy::net::{BoundKind, RestartSigns, SharedBound, Stake};

const RENDER_DEADLINE: Duration = Duration::from_secs(30);
/// A body is kept until its request has ended, so larger ones are skipped.
const MAX_BODY: usize = 1 << 20;
/// While this many are kept or under way, others are skipped. The last eighth is for keys that have few.
const MAX_OPEN: usize = 64;

pub struct Confirmer {
    open: Arc<SharedBound>,
}

/// A request that was drawn for a confirmation.
pub struct Confirmation {
    settings: Arc<EngineSettings>,
    endpoint: &'static Endpoint,
    body: Bytes,
    _stake: Stake,
}

/// A confirmation whose request has ended well, with what the request's record states.
pub struct DueConfirmation {
    confirmation: Box<Confirmation>,
    id: String,
    params: Params,
}

impl Confirmer {
    pub fn new() -> Self {
        Self { open: SharedBound::new(BoundKind::Confirmations) }
    }

    /// Draws the pool's share of the requests that this backend can confirm.
    pub fn draw(
        &self,
        guard: &RecordGuard,
        target: &AttemptTarget,
        backend: &BackendState,
        endpoint: &'static Endpoint,
        body: &Pieces,
    ) -> Option<Box<Confirmation>> {
        let settings = target.info.settings();
        let can_confirm = target.info.renders && settings.dialect.route(endpoint)?.renders;
        if !can_confirm || guard.copy.is_some() || fastrand::f64() >= backend.pool.confirm {
            return None;
        }
        let bound = Bound::new(MAX_OPEN, 1, is_shared(&guard.gateway.config()));
        let mut stake = self.open.stake(guard.holder.clone(), Rank::Running, None);
        if body.remaining() > MAX_BODY
            || !stake.grow_if(1, |open, claim| open.admission(&claim.holder, 1, bound) == Admission::Fits)
        {
            guard.gateway.services.metrics.count_confirmation(&target.pool, "skipped");
            return None;
        }
        Some(Box::new(Confirmation {
            settings: settings.clone(),
            endpoint,
            body: body.joined(),
            _stake: stake,
        }))
    }
}

impl DueConfirmation {
    /// Starts a task that asks the engine, and writes its answer to the log.
    pub fn start(self, registry: Arc<BackendRegistry>, backend: Arc<Backend>) {
        let Self { confirmation, id, mut params } = self;
        tokio::spawn(async move {
            let services = &registry.services;
            let Some(mismatches) = confirmation.ask(&registry, &backend, &mut params).await else {
                return services.metrics.count_confirmation(&backend.pool, "failed");
            };
            services
                .metrics
                .count_confirmation(&backend.pool, if mismatches.is_empty() { "match" } else { "mismatch" });
            registry.report_mismatches(&backend, &id, &mismatches);
            services.audit.write(LogEntry::Confirmation {
                time: Time(Timestamp::now()),
                id,
                params,
                mismatches,
            });
        });
    }
}

impl Confirmation {
    /// Returns `None` if the engine cannot confirm the request of this record.
    pub fn due_for(
        self: Box<Self>,
        guard: &RecordGuard,
        backend: &Backend,
        record: &RequestRecord,
    ) -> Option<Box<DueConfirmation>> {
        // The render route does not do beam search.
        if record.sampling == Sampling::Beam {
            guard.gateway.services.metrics.count_confirmation(&backend.pool, "skipped");
            return None;
        }
        Some(Box::new(DueConfirmation {
            confirmation: self,
            id: record.id.clone(),
            params: record.params.clone(),
        }))
    }

    /// Confirms `params` by the engine's answer, and returns where that differs. It is `None` if there was no answer.
    async fn ask(
        &self,
        registry: &BackendRegistry,
        backend: &Backend,
        params: &mut Params,
    ) -> Option<Vec<Mismatch>> {
        let pool = backend.state().pool;
        let path = format!("{}/render", self.endpoint.path);
        let dropped_connections = RestartSigns::default();
        let client =
            EngineClient { restart_signs: &dropped_connections, ..backend.client(&registry.services, &pool) };
        let reply = client.fetch(&path, Some(self.body.clone()), RENDER_DEADLINE).await;
        // An engine that has restarted since would speak for its new settings, and not for this request.
        if dropped_connections.count() > 0 {
            backend.restart_signs.add_dropped_connection();
            return None;
        }
        let reply = reply.ok()?;
        let rendered = read_rendered_request(&reply)?;
        let route = self.settings.dialect.route(self.endpoint)?;
        params.fit_beside(rendered.prompt_tokens, route, &self.settings);
        let room = self.settings.context.map(|context| context.saturating_sub(rendered.prompt_tokens));
        let mut reported =
            params.reported(rendered.sampling_params, Param::core().map(Param::name), route, room);
        reported.extend(rendered.omitted_values(&self.settings));
        Some(params.confirm(reported))
    }
}
