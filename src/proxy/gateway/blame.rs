//! Tells the outlier detector how one request's attempts end, and so whether a failure was a backend's or the request's.

use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::core::engine::Surface;
use crate::core::outlier::{Attempt, AttemptFailure, FailureKind, RequestClass, Scope};
use crate::core::planner::RoutePlan;
use crate::core::request::ParsedRequest;
use crate::core::response::ResponseTracker;
use crate::core::routing::BackendId;
use crate::proxy::backends::{Backend, BackendRegistry};

/// A backend that has worked on a request for this long would not have failed it as promptly as another did.
const ACCEPTED_AFTER: Duration = Duration::from_secs(2);

/// One request's attempts, as evidence for and against their backends. A request that is dropped says nothing more.
pub struct Blame {
    registry: Arc<BackendRegistry>,
    class: RequestClass,
    surface: Surface,
    /// The backends that a prefill leg may go to, in place of the plan's own.
    prefill_workers: Option<Vec<BackendId>>,
    /// The attempt that is under way.
    attempt: Option<Attempt>,
    /// Whether another backend could have taken that attempt.
    has_alternative: bool,
    /// The failed attempts whose fault is still open.
    unsettled: Vec<FailedAttempt>,
}

struct FailedAttempt {
    attempt: Attempt,
    kind: FailureKind,
    took: Duration,
}

impl Blame {
    /// Returns `None` for a request that may rightly fail on all backends but one.
    pub fn new(
        registry: &Arc<BackendRegistry>,
        request: &ParsedRequest,
        plan: &RoutePlan,
    ) -> Option<Box<Self>> {
        if request.is_opaque() || request.stored_response_id().is_some() {
            return None;
        }
        let summary = &plan.summary;
        // A client can make up any number of names that no backend lists.
        let model = if plan.has_unlisted_model() { None } else { summary.served_model.as_deref() };
        let scope = Scope {
            model: model.unwrap_or_default().into(),
            path: request.endpoint.path,
            streams: summary.streams,
        };
        let first_block = plan.fingerprint.to_blocks().next().map_or(0, |(hash, _)| hash);
        let prefix = xxh3_64_with_seed(summary.key.as_deref().unwrap_or_default().as_bytes(), first_block);
        Some(Box::new(Self {
            registry: registry.clone(),
            class: RequestClass { scope, prefix },
            surface: request.endpoint.surface,
            prefill_workers: None,
            attempt: None,
            has_alternative: false,
            unsettled: Vec::new(),
        }))
    }

    /// Returns the evidence of the same request's prefill leg, which may go to these workers.
    pub fn of_prefill(&self, workers: Vec<BackendId>) -> Box<Self> {
        Box::new(Self {
            registry: self.registry.clone(),
            class: self.class.clone(),
            surface: self.surface,
            prefill_workers: Some(workers),
            attempt: None,
            has_alternative: false,
            unsettled: Vec::new(),
        })
    }

    /// Returns the plan's backends that the request should go to only if it has no other.
    pub fn avoided(&self, plan: &RoutePlan) -> Vec<BackendId> {
        if self.registry.outliers().is_calm() {
            return Vec::new();
        }
        let candidates = Vec::from_iter(self.candidates(plan));
        self.registry.outliers().avoided(&self.class.scope, &candidates)
    }

    /// Returns the plan's backends that are suspect or set aside, however many they are.
    pub fn suspects(&self, plan: &RoutePlan) -> Vec<BackendId> {
        if self.registry.outliers().is_calm() {
            return Vec::new();
        }
        let candidates = Vec::from_iter(self.candidates(plan));
        self.registry.outliers().suspects(&self.class.scope, &candidates)
    }

    /// Returns the plan's backends whose last request failed.
    pub fn last_failed(&self, plan: &RoutePlan) -> Vec<BackendId> {
        let candidates = Vec::from_iter(self.candidates(plan));
        self.registry.outliers().last_failed(self.now(), &self.class.scope, &candidates)
    }

    /// Returns whether the request is to try this avoided backend. One that has no other goes there as no trial.
    pub fn claim_trial(&self, backend: BackendId, plan: &RoutePlan) -> bool {
        self.candidates(plan).any(|id| id != backend)
            && self.registry.outliers().claim_trial(self.now(), backend, &self.class)
    }

    /// Returns the attempt as the detector knows it.
    pub fn attempt_started(&mut self, backend: BackendId, is_trial: bool, plan: &RoutePlan) -> Attempt {
        let has_alternative = self.candidates(plan).any(|id| id != backend);
        self.has_alternative = has_alternative;
        *self.attempt.insert(Attempt { backend, began: self.now(), is_trial })
    }

    /// The client has seen nothing of the failure. Returns whether the backend has been failing other requests too.
    pub fn attempt_failed(&mut self, backend: &Backend, kind: FailureKind) -> bool {
        self.on_failure(backend, kind, false)
    }

    /// Returns how long the current attempt must go without a failure to put the earlier ones down to their backends.
    pub fn time_to_acceptance(&self) -> Option<Duration> {
        let slowest = self.unsettled.iter().map(|failed| failed.took).max()?;
        Some((self.attempt?.began + ACCEPTED_AFTER.max(4 * slowest)).saturating_sub(self.now()))
    }

    /// Settles the earlier attempts if the current one has gone on for long enough, so that a long reply delays no verdict.
    pub fn attempt_continues(&mut self) {
        if let Some(attempt) = self.attempt
            && self.time_to_acceptance() == Some(Duration::ZERO)
        {
            self.registry.outliers().on_accepted(self.now(), &self.class.scope, attempt);
            self.blame_earlier_backends(attempt, Duration::MAX);
        }
    }

    /// The reply that went to the client has ended. `arrived_for` is the time since the request's arrival.
    pub fn reply_ended(
        mut self: Box<Self>,
        backend: &Arc<Backend>,
        reply: &ResponseTracker,
        arrived_for: Duration,
    ) {
        if let Some(kind) = FailureKind::of_reply(reply, self.surface) {
            if !is_only_aborted(reply, kind) {
                return self.relayed_failure(backend, kind);
            }
            // The client must not wait while the engine is asked whether a pause was the cause.
            let backend = backend.clone();
            tokio::spawn(async move {
                if !backend.recheck_is_paused().await {
                    self.relayed_failure(&backend, kind);
                }
            });
            return;
        }
        let Some(attempt) = self.attempt.take() else { return };
        if reply.failure().is_some() || !reply.meant_status().is_success() || reply.observer.error.is_some() {
            return;
        }
        let now = self.now();
        let output_lasted =
            reply.first_output().map_or(Duration::ZERO, |first| arrived_for.saturating_sub(first));
        let answered_in = now.saturating_sub(attempt.began + output_lasted);
        self.registry.outliers().on_success(now, &self.class.scope, attempt, answered_in);
        self.blame_earlier_backends(attempt, answered_in);
    }

    /// The request has failed for good. If it did so on two backends, neither is to blame.
    pub fn gave_up(&mut self) {
        let unsettled = std::mem::take(&mut self.unsettled);
        if unsettled.windows(2).any(|pair| pair[0].attempt.backend != pair[1].attempt.backend) {
            let mut outliers = self.registry.outliers();
            for FailedAttempt { attempt, kind, .. } in unsettled {
                outliers.on_failed_elsewhere(self.now(), &self.class, attempt, kind);
            }
        }
    }

    fn relayed_failure(&mut self, backend: &Backend, kind: FailureKind) {
        self.on_failure(backend, kind, true);
        self.gave_up();
    }

    fn on_failure(&mut self, backend: &Backend, kind: FailureKind, was_relayed: bool) -> bool {
        let Some(attempt) = self.attempt.take() else { return false };
        // What a backend does while it is down or paused is not held against it.
        let status = backend.status();
        if !status.is_up || status.is_paused {
            return false;
        }
        let now = self.now();
        self.registry.count_failure(backend, kind);
        self.unsettled.push(FailedAttempt { attempt, kind, took: now - attempt.began });
        let failure = AttemptFailure { kind, was_relayed, had_alternative: self.has_alternative };
        self.registry.outliers().on_failure(now, &self.class, attempt, failure)
    }

    fn blame_earlier_backends(&mut self, serving: Attempt, answered_in: Duration) {
        for FailedAttempt { attempt, kind, took } in std::mem::take(&mut self.unsettled) {
            // A request that takes as long elsewhere was not left unanswered, but is a long one.
            let was_long = kind == FailureKind::NoAnswer && answered_in >= took;
            if attempt.backend != serving.backend && !was_long {
                self.registry.outliers().on_served_elsewhere(&self.class.scope, attempt);
            }
        }
    }

    fn candidates(&self, plan: &RoutePlan) -> impl Iterator<Item = BackendId> {
        let groups = plan.groups().filter(|_| self.prefill_workers.is_none());
        let members = groups.flat_map(|(group, _)| &group.members);
        let planned = members.filter(|backend| backend.status.takes_requests()).map(|backend| backend.id);
        planned.chain(self.prefill_workers.iter().flatten().copied())
    }

    fn now(&self) -> Duration {
        self.registry.services.uptime()
    }
}

/// Returns whether a reply that has failed in this way shows nothing but an abort, which a pause may have caused.
pub fn is_only_aborted(reply: &ResponseTracker, kind: FailureKind) -> bool {
    kind == FailureKind::ErrorInReply && reply.observer.error.is_none()
}
