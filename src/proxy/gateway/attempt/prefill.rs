//! One attempt on a prefill worker. Once it has connected it needs nothing of the request's guard, so that it can run
//! beside the decode leg.

use std::sync::Arc;

use http::Request;
use tokio::time::Instant;

use super::{AttemptContext, Connected, Unconnected, max_engine_requests};
use crate::core::engine::Outcome;
use crate::core::journal::{AttemptTarget, PrefillJournal, RelayedReply, RequestEnding};
use crate::core::planner::RANK_HEADER;
use crate::core::record::AttemptCause;
use crate::core::retry::AttemptError;
use crate::core::routing::RequestEnd;
use crate::core::wire::pieces::Pieces;
use crate::proxy::backends::Lease;
use crate::proxy::gateway::body_budget::RequestMemory;
use crate::proxy::gateway::record_guard::RecordGuard;
use crate::proxy::gateway::upstream::{ReplyWatch, UpstreamResponse};
use crate::proxy::net::Connection;
use crate::proxy::telemetry::PrefillSpan;

pub struct PrefillAttempt {
    watch: ReplyWatch,
    connection: Box<dyn Connection>,
    request: Request<Pieces>,
    target: AttemptTarget,
    journal: PrefillJournal,
    memory: Arc<RequestMemory>,
    arrived: Instant,
    span: Option<PrefillSpan>,
}

impl AttemptContext<'_> {
    pub async fn connect_prefill(
        self,
        lease: Lease,
        target: AttemptTarget,
        journal: &PrefillJournal,
        guard: &RecordGuard,
    ) -> Result<PrefillAttempt, Unconnected> {
        let worker = lease.backend.clone();
        journal.with(|it| it.attempt_started(guard.arrived.elapsed(), target.clone()));
        let engine_requests = max_engine_requests(self.request, &target.sampling);
        let mut watch = ReplyWatch::new(lease, self.tracker(&target, engine_requests), guard.arrived);
        watch.attempt = self.attempt;
        let connected = self.connect(&mut watch, &target, &|| true).await;
        if matches!(connected, Err(Unconnected::Stale)) {
            journal.with(|it| it.attempt_withdrawn());
        }
        let Connected { connection, uri, state } = connected?;
        journal.with(|journal| {
            if state.is_inspected_since(worker.restart_signs.count()) {
                journal.backend_identified(state.ids());
            }
            journal.attempt_sent();
        });
        let mut request = self.engine_request(uri, &target, worker.id, &state, &guard.journal.id);
        if let Some(rank) = target.placement.rank {
            request.headers_mut().insert(RANK_HEADER, rank.into());
        }
        let span = guard.prefill_sent(&worker.url, request.headers_mut());
        watch.lease.sending(engine_requests);
        let (journal, memory) = (journal.clone(), guard.memory.clone());
        Ok(PrefillAttempt {
            watch,
            connection,
            request,
            target,
            journal,
            memory,
            arrived: guard.arrived,
            span,
        })
    }
}

impl PrefillAttempt {
    /// Returns the whole reply, which is a success or a refusal. `can_move` tells whether a silent worker may be left.
    pub async fn run(self, can_move: bool) -> Result<UpstreamResponse, AttemptError> {
        let Self { mut watch, connection, request, target, journal, memory, arrived, span } = self;
        let can_move = || can_move;
        let sent_at = watch.lease.registry.services.uptime();
        let head = watch.unless_timed_out(connection.send(request), &can_move).await?;
        let mut reply = UpstreamResponse::new(watch, head, &target, sent_at, memory.reservation(), None);
        reply.read_until_ready_to_relay(&can_move).await;
        if let Some(error) = AttemptError::before_relay(reply.tracker()) {
            return Err(error);
        }
        if !reply.tracker().head_status().is_success() {
            return Ok(reply);
        }
        if reply.tracker().observer.was_aborted() {
            return Err(AttemptError::new(AttemptCause::EngineError, None));
        }
        span.into_iter().for_each(PrefillSpan::succeed);
        journal.ended(arrived.elapsed(), None);
        learn_from(&mut reply, &journal, arrived);
        Ok(reply)
    }
}

/// Frees the worker for its next prompt, and tells its scheduler and its history what it had cached.
fn learn_from(reply: &mut UpstreamResponse, journal: &PrefillJournal, arrived: Instant) {
    let worker = reply.backend().clone();
    let reports_cached_tokens = worker.history().reports_cached_tokens(&reply.info);
    let ending = RelayedReply { tracker: reply.tracker(), outcome: Outcome::Ok, reports_cached_tokens };
    let ending = RequestEnding::Relayed(ending);
    let record = journal.with(|it| it.finish(arrived.elapsed(), &ending, &|_| String::new())).record;
    worker.history().add_prefill(&record, &reply.info);
    let is_batch = journal.with(|it| it.summary().is_some_and(|summary| summary.is_batch));
    let (prompt, cached) = (record.usage.prompt_tokens, record.usage.cached_tokens);
    let output = record.usage.completion_tokens;
    reply.release_lease(match is_batch {
        true => RequestEnd::Estimated { prompt, cached, output },
        false => RequestEnd::Served { prompt, cached, output },
    });
}
