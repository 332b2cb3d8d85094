//! A request's wait for a backend, and what it is told if none comes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::steering::MAX_TRIAL_WAIT;
use super::{PlannedRoute, RetryLoop, told_arms};
use crate::core::engine::{Cause, Failure};
use crate::core::experiment::{ArmStatus, EnrolmentReason, Exposure};
use crate::core::mirror::copies_tenant;
use crate::core::planner::no_backend;
use crate::core::response::TimeoutKind;
use crate::core::routing::{Arrival, BackendId, Precedence, RouteReason, ShedReason};
use crate::proxy::backends::{FleetSnapshot, Lease};

/// The SDKs of OpenAI and Anthropic ignore a longer `Retry-After`, and come back within seconds.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// A copy asks for spare room this often and for this long, since even an idle engine takes one prefill at a time.
const SPARE_ROOM_INTERVAL: Duration = Duration::from_millis(50);
const SPARE_ROOM_PATIENCE: Duration = Duration::from_secs(1);

impl RetryLoop<'_> {
    pub(super) fn arrival(&self, PlannedRoute { plan, selection, .. }: &PlannedRoute) -> Arrival {
        let is_copy = self.guard.copy.is_some();
        Arrival {
            tenant: if is_copy { copies_tenant(selection.tenant) } else { selection.tenant },
            max_output: if self.request.endpoint.generates() {
                selection.sampling.max_output()
            } else {
                Some(0)
            },
            prompt: plan.fingerprint.clone(),
            eligible: selection.eligible.clone(),
            is_pinned: plan.stored_on.is_some() || self.retry.is_retry() || self.trial.is_some(),
            precedence: if is_copy { Precedence::Spare } else { self.precedence },
            ignores_pause: plan.summary.ignores_pause,
            model: plan.model_hash,
            streams: plan.summary.streams,
            sequences: self.request.sequences(&selection.sampling),
            session: plan.session_hash,
            bytes: self.request.bytes().len() as u64,
        }
    }

    pub(super) async fn wait_for_backend(&mut self, route: &PlannedRoute) -> Result<Lease, ShedReason> {
        let PlannedRoute { snapshot, plan, selection } = route;
        let arrival = self.arrival(route);
        let entered = Instant::now();
        self.guard.journal.entered_queue(entered - self.guard.arrived, selection.pool.clone());
        let deadline = self.queued_since.and_then(|since| since.checked_add(route.max_wait()));
        let trial_deadline = self.trial.map(|_| entered + MAX_TRIAL_WAIT);
        let deadline = deadline.into_iter().chain(trial_deadline).min();
        self.queued_since.get_or_insert(entered);
        let registry = &self.gateway.registry;
        let acquire = async {
            tokio::select! {
                biased;
                lease = Lease::acquire(registry, snapshot, selection.pool_set, arrival) => lease,
                () = self.while_queued(route) => Err(ShedReason::NoHealthyBackend),
            }
        };
        let mut lease = match deadline {
            Some(deadline) => {
                Box::pin(timeout_at(deadline, acquire)).await.unwrap_or(Err(ShedReason::Expired))?
            }
            // The scheduler itself holds the first wait to `max_wait`.
            None => acquire.await?,
        };
        self.guard.journal.left_queue(lease.placement.waited);
        self.guard.copy_runs_on(&lease.backend);
        if plan.stored_on.is_some() {
            lease.placement.reason = RouteReason::Stored;
        }
        Ok(lease)
    }

    /// Sends a stream's head once that is due. Returns when the request's arm is stopped, or when it waits for paused
    /// backends while one that it was not planned for is awake.
    pub(super) async fn while_queued(&mut self, route: &PlannedRoute) {
        self.gateway.mirrors.make_way();
        let registry = &self.gateway.registry;
        loop {
            let (next_snapshot, next_stop) = (registry.next_snapshot(), self.gateway.guards.next_change());
            let next_change = async {
                tokio::select! {
                    () = next_snapshot => {}
                    () = next_stop => {}
                }
            };
            if self.has_stopped_arm(route) {
                return;
            }
            let latest = registry.snapshot();
            let interval = latest.config().routing.keep_alive;
            if !Arc::ptr_eq(&latest, &route.snapshot)
                && route.is_held_in(&latest)
                && self.route(latest).is_ok_and(|other| !other.selection.is_paused)
            {
                return;
            }
            let is_event_stream = route.plan.summary.streams && self.request.endpoint.generates();
            // Should this wait end badly, the record has the arms of the last attempt, and the head must not name others.
            let recorded = self.guard.journal.summary();
            let has_recorded_arms =
                recorded.is_none_or(|it| told_arms(it).eq(told_arms(&route.plan.summary)));
            match interval {
                Some(interval) if is_event_stream && has_recorded_arms && self.guard.early_head.is_some() => {
                    if timeout_at(self.guard.arrived + interval, next_change).await.is_err() {
                        let summary = &route.plan.summary;
                        self.guard.send_early_head(summary, &route.selection.sampling.warnings, interval);
                        self.announced = Some(summary.clone());
                    }
                }
                _ => next_change.await,
            }
        }
    }

    pub(super) fn shed(&self, reason: ShedReason, route: &PlannedRoute) -> Failure {
        self.shed_from(route.selection.pool_set, &route.selection.eligible, reason, route)
    }

    /// The request has waited for these backends, which need not be the route's own.
    pub(super) fn shed_from(
        &self,
        pool_set: usize,
        eligible: &[BackendId],
        reason: ShedReason,
        route: &PlannedRoute,
    ) -> Failure {
        if self.gateway.services.is_cutting_off() {
            return TimeoutKind::ShuttingDown.failure();
        }
        let state = if route.is_held_in(&self.gateway.registry.snapshot()) { "paused" } else { "busy" };
        let wait = route.snapshot.expected_wait(pool_set, eligible).min(MAX_RETRY_AFTER);
        match reason {
            ShedReason::Full => Failure::new(
                Cause::QueueFull,
                format!("the backends are {state} and the queue is full; try again"),
            )
            .retry_after(wait),
            ShedReason::Displaced => Failure::new(
                Cause::QueueFull,
                format!(
                    "the backends are {state}, the queue is full, and this key held the most of it; try again"
                ),
            )
            .retry_after(wait),
            ShedReason::Expired => {
                let message = format!(
                    "the backends were still {state} after {:?} in the queue; try again",
                    self.gateway.config().routing.options.max_wait
                );
                Failure::new(Cause::QueueTimeout, message).retry_after(wait)
            }
            ShedReason::NoHealthyBackend => no_backend(),
            ShedReason::NoSpareRoom => Failure::new(Cause::Overloaded, "the backends have no room to spare"),
        }
    }

    /// Returns whether a copy may ask for room once more, after a pause.
    pub(super) async fn pause_for_spare_room(&mut self) -> bool {
        Box::pin(sleep(SPARE_ROOM_INTERVAL)).await;
        self.guard.arrived.elapsed() < SPARE_ROOM_PATIENCE
    }

    /// A stream whose head has named its arms keeps them.
    fn has_stopped_arm(&self, route: &PlannedRoute) -> bool {
        if self.announced.is_some() {
            return false;
        }
        let stops = self.gateway.guards.stops();
        let is_stopped = |(experiment, exposure): (&String, &Exposure)| {
            exposure.reason == EnrolmentReason::Hashed
                && exposure
                    .arm
                    .as_ref()
                    .is_some_and(|arm| stops.status(experiment, arm) == ArmStatus::Stopped)
        };
        route.plan.summary.experiments.iter().any(is_stopped)
    }
}

impl PlannedRoute {
    fn max_wait(&self) -> Duration {
        self.snapshot.config().routing.options.max_wait
    }

    /// Returns whether some of the selected backends are paused in `latest`, and none of them takes requests.
    fn is_held_in(&self, latest: &FleetSnapshot) -> bool {
        let backends = self.selection.eligible.iter().filter_map(|&id| latest.backend(id));
        let mut statuses = backends.map(|backend| backend.status());
        !statuses.clone().any(|status| status.takes_requests()) && statuses.any(|status| status.is_held())
    }
}
