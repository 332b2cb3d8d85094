//! What the prefill legs of both protocols share. A leg starts once the request has its place on a decode worker, so
//! nothing waits between the legs.

use std::sync::Arc;
use std::time::Duration;

use super::handover::HeldPrompt;
use super::{PlannedRoute, RetryLoop};
use crate::core::config::PrefillSide;
use crate::core::engine::{Failure, Protocol};
use crate::core::journal::{AttemptTarget, PrefillJournal};
use crate::core::legs::brings_own_room;
use crate::core::outlier::FailureKind;
use crate::core::record::SkipReason;
use crate::core::retry::{AttemptError, RetryState};
use crate::core::routing::{Arrival, BackendId, ShedReason};
use crate::core::sampling::RequestBody;
use crate::proxy::backends::{Backend, BackendRegistry, Lease};
use crate::proxy::gateway::attempt::{AttemptContext, AttemptResult, PrefillAttempt, Unconnected};
use crate::proxy::gateway::blame::Blame;
use crate::proxy::gateway::upstream::UpstreamResponse;

/// What a request has been through on prefill workers.
pub(super) struct PrefillState {
    pub retry: RetryState,
    /// A worker has broken under the request.
    pub broke_worker: bool,
    pub held_prompt: Option<HeldPrompt>,
    blame: Option<Box<Blame>>,
    /// The avoided worker that the next or current attempt is a trial of.
    trial: Option<BackendId>,
}

/// The prefill leg of one attempt on a decode worker.
pub(super) struct PrefillLeg<'a> {
    pub side: &'a PrefillSide,
    pub protocol: Protocol,
    pub route: &'a PlannedRoute,
    pub body: &'a RequestBody<'a>,
    pub journal: PrefillJournal,
    pub state: &'a mut PrefillState,
}

/// How a wait for a prefill worker has ended, if the request was not shed.
pub(super) enum PrefillWait {
    Leased(Lease),
    /// No worker is left to try.
    NoWorker,
    /// The request must be planned again, for example because its arm has been stopped.
    StalePlan,
}

impl PrefillState {
    /// No prefill worker has served the request. If it has failed on two, neither is to blame.
    pub fn gave_up(&mut self) {
        self.blame.iter_mut().for_each(|blame| blame.gave_up());
    }
}

impl RetryLoop<'_> {
    /// As [`Self::run_legs`], on a decode worker.
    pub(super) async fn run_pair(
        &mut self,
        decode: Lease,
        target: AttemptTarget,
        side: &PrefillSide,
        route: &PlannedRoute,
    ) -> Result<Option<AttemptResult>, Failure> {
        let journal = self.guard.journal.prefill_began(&side.pool);
        let (protocol, body) = match (target.info.settings().protocol(), self.request.body()) {
            (Some(protocol), Some(body)) if !brings_own_room(body) => (protocol, body),
            (protocol, _) => {
                let reason = if protocol.is_some() { SkipReason::Stateful } else { SkipReason::OtherEngine };
                journal.ended(self.guard.arrived.elapsed(), Some(reason));
                return Ok(Some(self.attempt(decode, target, &route.plan, &[]).await));
            }
        };
        let mut state = self.prefill.take().unwrap_or_else(|| {
            let retry = RetryState::new(self.request.is_repeatable() && self.guard.copy.is_none());
            Box::new(PrefillState { retry, broke_worker: false, held_prompt: None, blame: None, trial: None })
        });
        let leg = PrefillLeg { side, protocol, route, body, journal, state: &mut state };
        let result = match protocol {
            Protocol::Handover => self.hand_over(decode, target, leg).await.map(Some),
            Protocol::Room => self.meet_in_room(decode, target, leg).await,
        };
        self.prefill = Some(state);
        result
    }

    /// It fails if the prefill pool sheds the request, since passing its overload on would stall the decode workers too.
    pub(super) async fn lease_prefill_worker(
        &mut self,
        leg: &mut PrefillLeg<'_>,
        decode: &Lease,
        tried: &[BackendId],
    ) -> Result<PrefillWait, Failure> {
        let pool_set = leg.route.plan.fleet.active.pool_set_of(&leg.side.pool);
        while let Some(eligible) = self.select_prefill_workers(leg, tried) {
            decode.prefills_elsewhere(true);
            match self.wait_for_prefill_worker(leg, pool_set, eligible.clone()).await {
                Ok(None) => return Ok(PrefillWait::StalePlan),
                Ok(Some(lease)) => {
                    self.guard.journal.moved_to_pool(decode.backend.pool.clone());
                    self.guard.copy_runs_on(&lease.backend);
                    self.check_budgets_after_queue()?;
                    return Ok(PrefillWait::Leased(lease));
                }
                Err(ShedReason::NoHealthyBackend) => break,
                Err(ShedReason::NoSpareRoom) if self.pause_for_spare_room().await => {}
                Err(reason) => return Err(self.shed_from(pool_set, &eligible, reason, leg.route)),
            }
        }
        Ok(PrefillWait::NoWorker)
    }

    /// Keeps from the workers that outlier detection avoids, unless the request is to be the trial of one.
    fn select_prefill_workers(&self, leg: &mut PrefillLeg, tried: &[BackendId]) -> Option<Arc<[BackendId]>> {
        let (plan, pool, state) = (&leg.route.plan, &leg.side.pool, &mut *leg.state);
        let all = plan.select_prefill(pool, leg.protocol, tried)?;
        if state.blame.is_none() {
            let workers = plan.prefill_workers(pool, leg.protocol).map(|worker| worker.id);
            state.blame = self.blame.as_ref().map(|blame| blame.of_prefill(workers.collect()));
        }
        let Some(blame) = &state.blame else { return Some(all) };
        let avoided = blame.avoided(plan);
        if avoided.is_empty() {
            return Some(all);
        }
        // A trial must not make its request wait behind a prompt that may never end.
        let is_idle = |id| leg.route.snapshot.backend(id).is_some_and(|worker| worker.in_flight() == 0);
        let may_try = |&id: &BackendId| tried.is_empty() && all.contains(&id) && is_idle(id);
        state.trial = avoided.iter().copied().filter(may_try).find(|&id| blame.claim_trial(id, plan));
        match state.trial {
            Some(id) => Some([id].into()),
            None => plan.select_prefill(pool, leg.protocol, &[tried, &avoided].concat()).or(Some(all)),
        }
    }

    /// Returns `None` if the plan has gone stale during the wait.
    async fn wait_for_prefill_worker(
        &mut self,
        leg: &PrefillLeg<'_>,
        pool_set: usize,
        eligible: Arc<[BackendId]>,
    ) -> Result<Option<Lease>, ShedReason> {
        let (registry, route) = (&self.gateway.registry, leg.route);
        // The end of this reply is the end of its prefill, as a stream's first token would be.
        let mut arrival =
            Arrival { eligible: eligible.clone(), max_output: Some(1), streams: true, ..self.arrival(route) };
        arrival.is_pinned |= leg.state.trial.is_some() || leg.state.retry.is_retry();
        let entered = self.guard.arrived.elapsed();
        self.guard.journal.entered_queue(entered, leg.side.pool.as_str().into());
        let lease = tokio::select! {
            biased;
            lease = Lease::acquire(registry, &route.snapshot, pool_set, arrival) => lease.map(Some),
            () = none_takes_requests(registry, &eligible), if leg.protocol == Protocol::Handover => {
                Err(ShedReason::NoHealthyBackend)
            }
            () = self.while_queued(route) => Ok(None),
        };
        // A wait that gets a worker is on the leg's record, and any other is on the request's own.
        match &lease {
            Ok(Some(_)) => self.guard.journal.left_queue(Duration::ZERO),
            Err(ShedReason::Full | ShedReason::Displaced | ShedReason::Expired) => {}
            _ => self.guard.journal.left_queue(self.guard.arrived.elapsed() - entered),
        }
        let Some(lease) = lease? else { return Ok(None) };
        leg.journal.with(|journal| {
            journal.entered_queue(entered, lease.backend.pool.clone());
            journal.left_queue(lease.placement.waited);
        });
        Ok(Some(lease))
    }

    pub(super) async fn connect_to_prefill_worker(
        &mut self,
        leg: &mut PrefillLeg<'_>,
        lease: Lease,
        target: AttemptTarget,
        leg_fields: &[(&'static str, String)],
    ) -> Result<PrefillAttempt, Unconnected> {
        let (plan, worker) = (&leg.route.plan, lease.backend.id);
        let is_trial = leg.state.trial.take() == Some(worker);
        let attempt = leg.state.blame.as_mut().map(|blame| blame.attempt_started(worker, is_trial, plan));
        let Self { gateway, request, retry, guard, .. } = self;
        let context = AttemptContext { gateway, request, plan, retry, attempt, leg_fields };
        context.connect_prefill(lease, target, &leg.journal, guard).await
    }

    /// Returns whether the worker has been failing other requests too.
    pub(super) fn prefill_failed(
        &mut self,
        leg: &mut PrefillLeg,
        worker: &Backend,
        error: &AttemptError,
    ) -> bool {
        leg.journal.with(|journal| journal.attempt_failed(self.guard.arrived.elapsed(), error));
        self.guard.log_failure(worker, error);
        self.report_to_backend(worker, error.cause);
        leg.state.broke_worker |= error.cause.may_have_killed_engine();
        let blame = leg.state.blame.as_mut().zip(FailureKind::of_cause(error.cause));
        blame.is_some_and(|(blame, kind)| blame.attempt_failed(worker, kind))
    }

    pub(super) fn prefill_answered(&self, leg: &mut PrefillLeg, reply: &UpstreamResponse) {
        if let Some(blame) = leg.state.blame.take() {
            blame.reply_ended(reply.backend(), reply.tracker(), self.guard.arrived.elapsed());
        }
    }
}

/// Returns the target of the leg that `lease` is for, with the decode leg's values until the caller sets others.
pub(super) fn prefill_target(lease: &Lease, decode: &AttemptTarget) -> Option<AttemptTarget> {
    Some(AttemptTarget {
        pool: lease.backend.pool.clone(),
        backend: lease.backend.name.clone(),
        info: lease.backend.view().info?,
        placement: lease.placement,
        ..decode.clone()
    })
}

/// A scheduler holds a request until a paused worker wakes, but vLLM's decode worker can do without.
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
