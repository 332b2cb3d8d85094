//! The retry loop. Each round plans the request on the latest fleet, waits for a backend, and makes one attempt.
//! [`RetryState`] decides whether there is another round.

mod handover;
mod key_limits;
mod prefill;
mod queueing;
mod room;
mod steering;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::xxh3_64;

use self::prefill::PrefillState;
use super::Gateway;
use super::attempt::{self, AttemptContext, AttemptResult, FailedAttempt};
use super::blame::Blame;
use super::per_key::KeyTables;
use super::record_guard::{RecordGuard, forbid_retry};
use super::upstream::UpstreamResponse;
use crate::core::config::{Config, base_of};
use crate::core::engine::{Cause, EngineFamily, Failure};
use crate::core::health::HealthEvent;
use crate::core::journal::AttemptTarget;
use crate::core::mirror::CopyOf;
use crate::core::outlier::FailureKind;
use crate::core::planner::{
    self, Constraints, PlanInputs, PlanSummary, Rejection, RoutePlan, Selection, no_backend,
};
use crate::core::record::AttemptCause;
use crate::core::request::{Caller, ParsedRequest};
use crate::core::retry::{RetryState, RetryTarget};
use crate::core::routing::{BackendId, Precedence, RequestEnd, ShedReason};
use crate::proxy::backends::{Backend, FleetSnapshot, Lease, refresh_models};
use crate::proxy::services::run_blocking_if_large;

/// A plan, the backends that it selects for the next attempt, and the snapshot that both were made on.
struct PlannedRoute {
    snapshot: Arc<FleetSnapshot>,
    plan: RoutePlan,
    selection: Selection,
}

struct RetryLoop<'a> {
    gateway: &'a Gateway,
    request: &'a ParsedRequest,
    guard: &'a mut RecordGuard,
    key_tables: Arc<KeyTables>,
    retry: RetryState,
    /// When the wait for the next attempt's backend began. A new plan does not start that wait anew.
    queued_since: Option<Instant>,
    precedence: Precedence,
    /// The engine's reply to the last attempt, which the client gets if no other attempt follows.
    last_reply: Option<Box<UpstreamResponse>>,
    /// The plan whose arms the client has been told in an early head.
    announced: Option<Arc<PlanSummary>>,
    /// It is `None` before the first plan, and for a request that outlier detection leaves alone.
    blame: Option<Box<Blame>>,
    /// The avoided backend that the next or current attempt is a trial of.
    trial: Option<BackendId>,
    /// It is there once the request has had a place on a decode worker.
    prefill: Option<Box<PrefillState>>,
}

/// Returns a reply whose head may go to the client, or why there is none.
pub async fn forward(
    gateway: &Gateway,
    request: &ParsedRequest,
    guard: &mut RecordGuard,
) -> Result<Box<UpstreamResponse>, Failure> {
    let key_tables = gateway.per_key.of(&guard.holder);
    // A copy is never sent twice, and so has no part in the budget for retries.
    if guard.copy.is_none() {
        key_tables.deposit(&gateway.retry_budget);
    }
    let retry = RetryState::new(request.is_repeatable() && guard.copy.is_none());
    let mut retry_loop = RetryLoop {
        gateway,
        request,
        guard,
        key_tables,
        retry,
        queued_since: None,
        precedence: Precedence::New,
        last_reply: None,
        announced: None,
        blame: None,
        trial: None,
        prefill: None,
    };
    retry_loop.run().await.or_else(|failure| retry_loop.give_up(failure))
}

impl RetryLoop<'_> {
    async fn run(&mut self) -> Result<Box<UpstreamResponse>, Failure> {
        let mut route = self.first_route().await.map_err(|rejection| self.reject(*rejection))?;
        if self.guard.permit.is_some() {
            route = Box::pin(self.pass_key_limits(route)).await?;
        }
        // A copy's failure must not set aside a backend that serves its original well.
        if self.guard.copy.is_none() {
            self.blame = Blame::new(&self.gateway.registry, self.request, &route.plan);
        }
        self.steer(&mut route);
        let mut kept_lease = None;
        loop {
            self.guard.journal.planned(route.plan.summary.clone(), Some(route.selection.sampling.clone()));
            let lease = match kept_lease.take() {
                Some(lease) => lease,
                None => match self.wait_for_backend(&route).await {
                    Ok(lease) if self.steer_after_wait(&lease, &mut route) => continue,
                    Ok(lease) => lease,
                    Err(ShedReason::NoHealthyBackend) => {
                        route = self.replan()?;
                        continue;
                    }
                    Err(ShedReason::NoSpareRoom) if self.pause_for_spare_room().await => continue,
                    Err(_) if self.abandon_trial(&mut route) => continue,
                    Err(reason) => return Err(self.shed(reason, &route)),
                },
            };
            self.check_budgets_after_queue()?;
            let Some(result) = self.run_legs(lease, &route).await? else {
                self.had_its_turn();
                route = self.replan()?;
                continue;
            };
            let (mut failed, kind) = match result {
                AttemptResult::Reply(mut response) => match self.failure_unless_paused(&mut response).await {
                    None => return Ok(self.accept(response, &route.plan)),
                    kind => (FailedAttempt::of_suspect_reply(response), kind),
                },
                AttemptResult::StalePlan(lease) => {
                    let new_route = self.replan()?;
                    // The request keeps the place that it has waited for, if that still suits the new plan.
                    if new_route.can_use(&lease, &route) {
                        kept_lease = Some(lease);
                    }
                    route = new_route;
                    continue;
                }
                AttemptResult::Failed(failed) => {
                    let in_reply = failed.reply.as_ref().and_then(|reply| self.failure_in(reply));
                    let kind = FailureKind::of_cause(failed.error.cause).map(|kind| in_reply.unwrap_or(kind));
                    (failed, kind)
                }
            };
            let is_suspect = kind.is_some_and(|kind| self.blames_backend(&failed.backend, kind, &route.plan));
            let next_route = self.route_after(&mut failed, is_suspect).await;
            // A refusal for a pause, or of a limit that is ours, says less than that the retry was shed.
            let is_answer = !matches!(failed.error.cause, AttemptCause::Paused | AttemptCause::LimitTooLarge);
            self.last_reply = failed.reply.filter(|_| is_answer || next_route.is_err());
            route = next_route?;
            if let Some(reply) = &mut self.last_reply {
                reply.release_lease(RequestEnd::Unserved);
            }
        }
    }

    /// Returns the engine's last reply if there is one, and else what the client is told of `failure`.
    fn give_up(&mut self, mut failure: Failure) -> Result<Box<UpstreamResponse>, Failure> {
        if let Some(prefill) = &mut self.prefill {
            prefill.gave_up();
            failure = prefill.retry.final_failure(failure);
        }
        if let Some(blame) = &mut self.blame {
            blame.gave_up();
        }
        let mut reply = self.last_reply.take().ok_or_else(|| self.retry.final_failure(failure))?;
        if self.retry.is_lethal() {
            forbid_retry(&mut reply.headers);
        }
        Ok(reply)
    }

    /// The request has been given a backend, so its next wait is a new one, at the head of the queue.
    fn had_its_turn(&mut self) {
        self.queued_since = None;
        self.precedence = Precedence::Retry;
    }

    /// Runs the request on the leased backend, and on a prefill worker if that has any. Returns `None` if a prefill
    /// worker's failure has cost the request its place.
    async fn run_legs(
        &mut self,
        lease: Lease,
        route: &PlannedRoute,
    ) -> Result<Option<AttemptResult>, Failure> {
        let Some(target) = self.target_on(&lease, route) else {
            return Ok(Some(AttemptResult::StalePlan(lease)));
        };
        let side = route.snapshot.config().prefill_side(&target.pool);
        if let Some(side) = side.filter(|_| self.request.endpoint.generates()) {
            return Box::pin(self.run_pair(lease, target, side, route)).await;
        }
        self.guard.journal.no_prefill();
        Ok(Some(self.attempt(lease, target, &route.plan, &[]).await))
    }

    fn target_on(&self, lease: &Lease, route: &PlannedRoute) -> Option<AttemptTarget> {
        attempt::target_for(self.request, &route.plan, lease, &lease.backend.state())
    }

    async fn attempt(
        &mut self,
        lease: Lease,
        target: AttemptTarget,
        plan: &RoutePlan,
        leg_fields: &[(&'static str, String)],
    ) -> AttemptResult {
        self.last_reply = None;
        let Self { gateway, request, guard, retry, blame, trial, .. } = self;
        let backend = lease.backend.id;
        let attempt =
            blame.as_mut().map(|blame| blame.attempt_started(backend, *trial == Some(backend), plan));
        let settle_earlier_attempts = async {
            if let Some(blame) = blame
                && let Some(time) = blame.time_to_acceptance()
            {
                Box::pin(sleep(time)).await;
                blame.attempt_continues();
            }
            std::future::pending().await
        };
        let context = AttemptContext { gateway, request, plan, retry, attempt, leg_fields };
        tokio::select! {
            biased;
            result = attempt::run(context, lease, target, guard) => result,
            never = settle_earlier_attempts => never,
        }
    }

    /// If no backend that is up is known to have the request's model, this has them list their models and plans again.
    async fn first_route(&mut self) -> Result<PlannedRoute, Box<Rejection>> {
        let registry = &self.gateway.registry;
        let snapshot = registry.snapshot();
        let routed = self.route(snapshot.clone());
        let (summary, sampling) = match &routed {
            Ok(PlannedRoute { plan, selection, .. })
                if plan.has_unlisted_model() && !self.key_tables.aliases.contains(plan.model_hash) =>
            {
                (&plan.summary, Some(&selection.sampling))
            }
            Err(rejection) if matches!(rejection.failure.cause, Cause::UnknownModel | Cause::NoBackend) => {
                (&rejection.summary, rejection.sampling.as_ref())
            }
            _ => return routed,
        };
        let Some(pools) = pools_to_ask(snapshot.config(), summary) else { return routed };
        self.guard.journal.planned(summary.clone(), sampling.cloned());
        Box::pin(refresh_models(&snapshot, pools)).await;
        let latest = registry.settled_snapshot();
        if Arc::ptr_eq(&latest, &snapshot) { routed } else { self.route(latest) }
    }

    fn route(&self, snapshot: Arc<FleetSnapshot>) -> Result<PlannedRoute, Box<Rejection>> {
        let plan = self.plan(&snapshot)?;
        match self.select_next(&plan) {
            Some(selection) => Ok(PlannedRoute { snapshot, plan, selection }),
            None => Err(plan.rejection(self.request)),
        }
    }

    /// Plans from the start, because the fleet has changed under the last plan.
    fn replan(&mut self) -> Result<PlannedRoute, Failure> {
        if !self.retry.on_stale_plan() {
            return Err(no_backend());
        }
        self.trial = None;
        self.precedence = self.precedence.max(Precedence::Requeued);
        tracing::debug!(record_id = %self.guard.journal.id, "the backends have changed, so the request is planned again");
        self.route(self.gateway.registry.settled_snapshot()).map_err(|rejection| self.reject(*rejection))
    }

    fn plan(&self, snapshot: &FleetSnapshot) -> Result<RoutePlan, Box<Rejection>> {
        // A copy draws the seed that its original had.
        let copy = self.request.head.extensions.get::<CopyOf>();
        let inputs = PlanInputs {
            digest: &|text| self.gateway.services.audit.digest(text),
            stored_on: self.request.stored_response_id().and_then(|id| {
                let Self { request, gateway, .. } = self;
                let caller = Caller::identify(snapshot.config(), &request.credentials, &request.head).ok()?;
                gateway.stored_responses.backend_of(caller.name, &id)
            }),
            nonce: xxh3_64(copy.map_or(&self.guard.journal.id, |copy| &copy.original).as_bytes()),
            limit_fit: self.retry.limit_fit(),
            stops: &self.gateway.guards.stops(),
        };
        let plan = run_blocking_if_large(self.request.bytes().len(), || {
            let plan = || planner::plan(&snapshot.view, self.request, inputs);
            self.guard.plans.charge(&self.guard.memory, snapshot.config(), self.request, plan)
        })?;
        if self.announced.as_ref().is_some_and(|announced| !told_arms(announced).eq(told_arms(&plan.summary)))
        {
            let mut rejection = plan.rejection(self.request);
            rejection.failure = Failure::new(
                Cause::NoBackend,
                "the experiments have changed since this reply's head named its arms; send the request again",
            );
            return Err(rejection);
        }
        Ok(plan)
    }

    fn select(&self, plan: &RoutePlan, avoid: &[BackendId], only: Option<BackendId>) -> Option<Selection> {
        let round_robin = if self.request.is_opaque() {
            self.gateway.round_robin.fetch_add(1, Ordering::Relaxed)
        } else {
            0
        };
        plan.select(Constraints { avoid, only, round_robin })
    }

    fn reject(&mut self, rejection: Rejection) -> Failure {
        self.guard.journal.planned(rejection.summary, rejection.sampling);
        rejection.failure
    }

    fn accept(&mut self, mut response: Box<UpstreamResponse>, plan: &RoutePlan) -> Box<UpstreamResponse> {
        response.blame = self.blame.take();
        let is_success = response.tracker().meant_status().is_success();
        let family = response.info.running.family;
        // vLLM answers only for the models that it has, and SGLang only for its adapters. There, an unlisted name is
        // one that the engine has just loaded.
        let is_adapter = plan.summary.served_model.as_deref().and_then(base_of).is_some();
        let answers_any_name = family != EngineFamily::Vllm && !(family.splits_adapters() && is_adapter);
        if is_success && answers_any_name && plan.has_unlisted_model() {
            self.key_tables.aliases.insert(plan.model_hash);
        }
        // This backend serves what others did not, so the fault was theirs and not the request's.
        if !self.retry.tried().is_empty() && is_success {
            let registry = &self.gateway.registry;
            let snapshot = registry.snapshot();
            let others = self.retry.tried().iter().filter(|&&id| id != response.backend().id);
            for backend in others.filter_map(|&id| snapshot.backend(id)) {
                registry.report(backend, HealthEvent::Degraded, None);
            }
        }
        response
    }

    /// Returns the route of the next attempt. Without one, it returns what the client is told if the failed attempt has
    /// left no reply to pass on. `is_suspect` says whether the failure is likely to be the backend's.
    async fn route_after(
        &mut self,
        failed: &mut FailedAttempt,
        is_suspect: bool,
    ) -> Result<PlannedRoute, Failure> {
        let cause = failed.error.cause;
        if cause == AttemptCause::SuspectReply && !is_suspect {
            return Err(failed.error.failure.clone());
        }
        // The trials of a backend that is set aside are few, and a client must not pay for one.
        let is_beyond_budget =
            self.trial.take().is_some_and(|id| self.gateway.registry.outliers().finding(id).is_some());
        self.report_to_backend(&failed.backend, cause);
        let terms = match failed.limit_fit.take() {
            Some(fit) => self.retry.on_limit_refused(fit),
            None if is_suspect => self.retry.on_suspect_failure(failed.backend.id, cause, failed.was_sent),
            None => self.retry.on_failure(failed.backend.id, cause, failed.was_sent),
        };
        let own_failure = || failed.error.failure.clone();
        let terms = terms.ok_or_else(own_failure)?;
        let snapshot = self.gateway.registry.settled_snapshot();
        let plan = self.plan(&snapshot).map_err(|rejection| self.reject(*rejection))?;
        let selection = match terms.target {
            RetryTarget::Same => self.select(&plan, &[], Some(failed.backend.id)),
            RetryTarget::Another | RetryTarget::AnotherOrSame => self.select_next(&plan),
        };
        let Some(selection) = selection else {
            if plan.select(Constraints::default()).is_some() {
                return Err(own_failure());
            }
            return Err(plan.rejection(self.request).failure);
        };
        if terms.only_if_backend_is_down && !failed.backend.recheck_is_down().await {
            return Err(failed.error.failure.clone());
        }
        if terms.uses_budget && !is_beyond_budget && !self.key_tables.withdraw(&self.gateway.retry_budget) {
            return Err(failed.error.failure.clone());
        }
        // A reply that is passed on after all is the engine's answer, so this is noted only now.
        if cause == AttemptCause::SuspectReply {
            self.guard.attempt_failed(&failed.backend, &failed.error);
        }
        self.had_its_turn();
        Ok(PlannedRoute { snapshot, plan, selection })
    }

    /// Only a refused connection takes a backend out, since no request can cause that. The rest is for its health check.
    fn report_to_backend(&self, backend: &Backend, cause: AttemptCause) {
        match cause {
            AttemptCause::ConnectRefused => {
                self.gateway.registry.report(backend, HealthEvent::ConnectionRefused, None)
            }
            AttemptCause::NotSent
            | AttemptCause::LimitTooLarge
            | AttemptCause::ShuttingDown
            | AttemptCause::SuspectReply
            | AttemptCause::Paused => {}
            _ => attempt::suspect(backend, cause),
        }
    }
}

impl PlannedRoute {
    /// Returns whether a lease that was acquired for `old` is one that this route could have been given.
    fn can_use(&self, lease: &Lease, old: &Self) -> bool {
        let backend = &lease.backend;
        self.selection.eligible.contains(&backend.id)
            && self.snapshot.backend(backend.id).is_some_and(|installed| Arc::ptr_eq(installed, backend))
            && backend.state().can_take(&lease.placement, self.plan.summary.ignores_pause)
            && self.plan.fingerprint == old.plan.fingerprint
    }
}

/// Returns the pools that might have loaded the request's model, where none means all. It is `None` if the
/// configuration would refuse that name whatever the engines list.
fn pools_to_ask<'c>(config: &'c Config, summary: &PlanSummary) -> Option<&'c [String]> {
    let name = summary.model.as_deref()?;
    if config.models.is_empty() {
        return Some(&[]);
    }
    let (_, model) = config.model(name)?;
    // An arm may have pools of its own.
    Some(if summary.experiments.is_empty() { &model.pools } else { &[] })
}

/// Returns the experiments and the arms that a reply's head names.
fn told_arms(summary: &PlanSummary) -> impl Iterator<Item = (&String, &String)> {
    let open = summary.experiments.iter().filter(|(_, exposure)| !exposure.blind);
    open.filter_map(|(name, exposure)| Some((name, exposure.arm.as_ref()?)))
}
