//! The prefill leg. It runs once the request has its place on a decode worker, so nothing waits between the legs.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{PlannedRoute, RetryLoop};
use crate::core::config::PrefillSide;
use crate::core::engine::{Failure, Outcome};
use crate::core::handover::{Handover, PlacedRequest, prefill_plan};
use crate::core::journal::{AttemptTarget, RelayedReply, RequestEnding};
use crate::core::record::{FindingCode, SkipReason};
use crate::core::retry::AttemptError;
use crate::core::routing::{Arrival, BackendId, RequestEnd, ShedReason};
use crate::core::sampling::SamplingPlan;
use crate::proxy::backends::{BackendRegistry, Lease};
use crate::proxy::gateway::attempt::{self, AttemptContext, max_engine_requests};
use crate::proxy::gateway::upstream::UpstreamResponse;
use crate::proxy::services::Subject;

/// After so many prefill workers have failed a request, its decode worker does without.
const MAX_WORKERS: usize = 2;
/// vLLM frees the blocks of a handover that nobody has claimed after 30 s.
const MAX_HANDOVER_AGE: Duration = Duration::from_secs(20);

/// A prompt that a prefill worker holds, and that no decode worker has been told of yet.
pub(super) struct HeldPrompt {
    pub handover: Handover,
    pool: String,
    /// The decode leg that it was made for.
    sampling: Arc<SamplingPlan>,
    since: Instant,
}

impl RetryLoop<'_> {
    /// Leaves `held_prompt` empty if the leased backend is to prefill the prompt itself. It fails if the prefill pool
    /// sheds the request, since passing its overload on would stall the decode workers too.
    pub(super) async fn prefill(&mut self, decode: &Lease, route: &PlannedRoute) -> Result<(), Failure> {
        let earlier = self.held_prompt.take();
        let side = route.snapshot.config().prefill_side(&decode.backend.pool);
        let Some(side) = side.filter(|_| self.request.endpoint.generates()) else {
            self.guard.journal.no_prefill();
            return Ok(());
        };
        // Without a target the plan is stale, which the attempt finds at once.
        let Some(target) = self.decode_target(decode, route) else {
            self.held_prompt = earlier;
            return Ok(());
        };
        self.held_prompt = earlier.filter(|held| {
            held.pool == side.pool
                && held.since.elapsed() < MAX_HANDOVER_AGE
                && held.sampling.edits().iter().eq(target.sampling.edits().iter())
        });
        if self.held_prompt.is_some() {
            decode.prefills_elsewhere();
            return Ok(());
        }
        self.guard.journal.prefill_began(&side.pool);
        let result = Box::pin(self.run_prefill_leg(side, decode, &target, route)).await?;
        self.guard.journal.prefill_ended(self.guard.arrived.elapsed(), result.as_ref().err().copied());
        self.held_prompt = result.ok().map(|handover| {
            Box::new(HeldPrompt {
                handover,
                pool: side.pool.clone(),
                sampling: target.sampling,
                since: Instant::now(),
            })
        });
        Ok(())
    }

    fn decode_target(&self, decode: &Lease, route: &PlannedRoute) -> Option<AttemptTarget> {
        attempt::target_for(self.request, &route.plan, decode, &decode.backend.state())
    }

    async fn run_prefill_leg(
        &mut self,
        side: &PrefillSide,
        decode: &Lease,
        target: &AttemptTarget,
        route: &PlannedRoute,
    ) -> Result<Result<Handover, SkipReason>, Failure> {
        let request = self.request;
        let Some(body) = request.body() else { return Ok(Err(SkipReason::OtherEngine)) };
        let placed = PlacedRequest {
            body,
            is_one_sequence: max_engine_requests(request, &target.sampling) == 1,
            family: target.info.running.family,
            placement: decode.placement,
        };
        if let Some(reason) = placed.why_undivided(side) {
            return Ok(Err(reason));
        }
        let sampling = Arc::new(prefill_plan(&target.sampling, body));
        let mut tried = Vec::new();
        // A request that has ended an engine must not go round all of them.
        while tried.len() < MAX_WORKERS
            && !self.broke_prefill_worker
            && let Some(eligible) = route.plan.select_prefill(&side.pool, &tried)
        {
            decode.prefills_elsewhere();
            let pool_set = route.plan.fleet.active.pool_set_of(&side.pool);
            let lease = match self.wait_for_prefill_worker(route, &side.pool, eligible.clone()).await {
                Ok(lease) => lease,
                Err(ShedReason::NoHealthyBackend) => break,
                Err(ShedReason::NoSpareRoom) if self.pause_for_spare_room().await => continue,
                Err(reason) => return Err(self.shed_from(pool_set, &eligible, reason, route)),
            };
            self.guard.journal.moved_to_pool(decode.backend.pool.clone());
            // The decode worker has gone during the wait, so the request will be planned again.
            if self.decode_target(decode, route).is_none() {
                break;
            }
            let worker = lease.backend.clone();
            tried.push(worker.id);
            self.guard.copy_runs_on(&worker);
            let result = self.prefill_on(lease, target, &sampling, route).await;
            self.guard.copy_runs_on(&decode.backend);
            let error = match result {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            self.guard.prefill_failed(&worker, &error);
            self.report_to_backend(&worker, error.cause);
            self.broke_prefill_worker = error.cause.may_have_killed_engine();
        }
        let has_failed = self.broke_prefill_worker || !tried.is_empty();
        Ok(Err(if has_failed { SkipReason::Failed } else { SkipReason::NoWorker }))
    }

    async fn wait_for_prefill_worker(
        &mut self,
        route: &PlannedRoute,
        pool: &str,
        eligible: Arc<[BackendId]>,
    ) -> Result<Lease, ShedReason> {
        let (registry, pool_set) = (&self.gateway.registry, route.plan.fleet.active.pool_set_of(pool));
        // The end of this reply is the end of its prefill, as a stream's first token would be.
        let arrival =
            Arrival { eligible: eligible.clone(), max_output: Some(1), streams: true, ..self.arrival(route) };
        let entered = self.guard.arrived.elapsed();
        self.guard.journal.entered_queue(entered, pool.into());
        let keep_alive = async {
            self.while_queued(route).await;
            pending().await
        };
        let lease = tokio::select! {
            biased;
            lease = Lease::acquire(registry, &route.snapshot, pool_set, arrival) => lease,
            () = none_takes_requests(registry, &eligible) => Err(ShedReason::NoHealthyBackend),
            never = keep_alive => never,
        };
        // Only a request that ends in this queue has the wait in its own record. Otherwise it is the leg's.
        if !matches!(lease, Err(ShedReason::Full | ShedReason::Displaced | ShedReason::Expired)) {
            self.guard.journal.left_queue(Duration::ZERO);
        }
        let lease = lease?;
        if let Some(journal) = self.guard.journal.of_prefill() {
            journal.entered_queue(entered, lease.backend.pool.clone());
            journal.left_queue(lease.placement.waited);
        }
        Ok(lease)
    }

    /// Makes one attempt on a prefill worker. `decode` is where the other leg will go.
    async fn prefill_on(
        &mut self,
        lease: Lease,
        decode: &AttemptTarget,
        sampling: &Arc<SamplingPlan>,
        route: &PlannedRoute,
    ) -> Result<Result<Handover, SkipReason>, AttemptError> {
        let worker = lease.backend.clone();
        let Some(info) = worker.view().info else { return Ok(Err(SkipReason::NoWorker)) };
        let target = AttemptTarget {
            sampling: sampling.clone(),
            pool: worker.pool.clone(),
            backend: worker.name.clone(),
            info,
            placement: lease.placement,
            ..decode.clone()
        };
        let Self { gateway, request, retry, guard, .. } = self;
        let context =
            AttemptContext { gateway, request, plan: &route.plan, retry, attempt: None, handover: None };
        let mut reply = context.send_prefill(lease, &target, guard).await?;
        if !reply.tracker().head_status().is_success() {
            return Ok(Err(SkipReason::Refused));
        }
        let handover = reply.tracker().whole_body().and_then(Handover::in_reply);
        self.learn_from_prefill(&mut reply);
        let subject = Subject::Backend { pool: worker.pool.clone(), name: worker.name.clone() };
        let problem = "it prefills and hands nothing over, so prompts are computed twice; start it with \
                       the NixlConnector as kv_producer";
        self.gateway.services.findings.set(
            &subject,
            FindingCode::NoHandover,
            handover.is_none().then(|| problem.into()),
        );
        Ok(handover.ok_or(SkipReason::NoHandover))
    }

    /// Tells the worker's scheduler and its history what it had cached.
    fn learn_from_prefill(&mut self, reply: &mut UpstreamResponse) {
        let now = self.guard.arrived.elapsed();
        let Some(journal) = self.guard.journal.of_prefill() else { return };
        let worker = reply.backend().clone();
        let reports_cached_tokens = worker.history().reports_cached_tokens(&reply.info);
        let ending = RelayedReply { tracker: reply.tracker(), outcome: Outcome::Ok, reports_cached_tokens };
        let record = journal.finish(now, &RequestEnding::Relayed(ending), &|_| String::new()).record;
        worker.history().add_prefill(&record, &reply.info);
        let usage = record.usage;
        reply.release_lease(RequestEnd::Served {
            prompt: usage.prompt_tokens,
            cached: usage.cached_tokens,
            output: usage.completion_tokens,
        });
    }
}

/// A scheduler holds a request until a paused worker wakes, but the decode worker can do without.
async fn none_takes_requests(registry: &BackendRegistry, workers: &[BackendId]) {
    loop {
        let next_snapshot = registry.next_snapshot();
        let latest = registry.snapshot();
        if !workers.iter().filter_map(|&id| latest.backend(id)).any(|worker| worker.status().takes_requests())
        {
            return;
        }
        drop(latest);
        next_snapshot.await;
    }
}
