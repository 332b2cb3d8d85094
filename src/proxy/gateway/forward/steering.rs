//! Steers a request around the backends that outlier detection avoids, or to one of them as its trial.

use std::time::Duration;

use super::{PlannedRoute, RetryLoop};
use crate::core::outlier::FailureKind;
use crate::core::planner::{RoutePlan, Selection};
use crate::core::routing::{BackendId, Precedence};
use crate::proxy::backends::{Backend, Lease};
use crate::proxy::gateway::blame::is_only_aborted;
use crate::proxy::gateway::upstream::UpstreamResponse;

/// A trial waits this long for room on its backend, and then goes to the others.
pub const MAX_TRIAL_WAIT: Duration = Duration::from_secs(1);

impl RetryLoop<'_> {
    /// Keeps a new request from the backends that are avoided, unless it is to be the trial of one.
    pub(super) fn steer(&mut self, route: &mut PlannedRoute) {
        let avoided = self.avoided(&route.plan);
        if !avoided.is_empty()
            && !self.claim_trial(&avoided, route)
            && let Some(selection) = self.select(&route.plan, &avoided, None)
        {
            route.selection = selection;
        }
    }

    /// Steers a request again that has waited for its lease. Returns whether it gives that up for what `route` now has.
    pub(super) fn steer_after_wait(&mut self, lease: &Lease, route: &mut PlannedRoute) -> bool {
        if lease.placement.waited.is_zero() || self.trial.is_some() {
            return false;
        }
        // A backend that fails fast is always free, and would fail a whole backlog before any proof came. So what has
        // waited keeps from suspects even where they are the most.
        let suspects = self.blame.as_ref().map(|blame| blame.suspects(&route.plan)).unwrap_or_default();
        if suspects.is_empty() {
            return false;
        }
        let backend = lease.backend.id;
        // Behind a backlog there may be no new request to try a backend with.
        if self.precedence != Precedence::Retry && self.claim_trial(&suspects, route) {
            self.had_its_turn();
            return self.trial != Some(backend);
        }
        if suspects.contains(&backend)
            && let Some(selection) = self.select(&route.plan, &[self.retry.tried(), &suspects].concat(), None)
        {
            // This needs no count, since each time follows a wait, and `max_wait` bounds them all together.
            self.precedence = self.precedence.max(Precedence::Requeued);
            route.selection = selection;
            return true;
        }
        false
    }

    /// Returns whether the request was a trial that got no place, and `route` now has its usual backends.
    pub(super) fn abandon_trial(&mut self, route: &mut PlannedRoute) -> bool {
        let Some(selection) = self.trial.take().and_then(|_| self.select_next(&route.plan)) else {
            return false;
        };
        route.selection = selection;
        true
    }

    /// Returns whether the request is to try one of the `avoided` backends. If so, `route` now has only that.
    fn claim_trial(&mut self, avoided: &[BackendId], route: &mut PlannedRoute) -> bool {
        let plan = &route.plan;
        // The selection has only the backends that would honour the most of the request.
        let (Some(blame), Some(best)) = (&self.blame, self.select(plan, &[], None)) else { return false };
        let trial =
            avoided.iter().copied().find(|id| best.eligible.contains(id) && blame.claim_trial(*id, plan));
        let Some(selection) = trial.and_then(|id| self.select(plan, &[], Some(id))) else { return false };
        self.trial = trial;
        route.selection = selection;
        true
    }

    /// Selects among the backends that the attempts so far have left open.
    pub(super) fn select_next(&self, plan: &RoutePlan) -> Option<Selection> {
        let tried = self.retry.tried();
        if !tried.is_empty()
            && let Some(selection) = self.select_witness(plan)
        {
            return Some(selection);
        }
        let avoided = self.avoided(plan);
        if !avoided.is_empty()
            && let Some(selection) = self.select(plan, &[tried, &avoided].concat(), None)
        {
            return Some(selection);
        }
        let selection = self.select(plan, tried, None);
        // The client would be told that no backend is up, which is untrue while one is only paused.
        if selection.is_none() && self.retry.was_last_refused() {
            return plan.select_paused(tried);
        }
        selection.or_else(|| self.select(plan, &[], Some(self.retry.fallback()?)))
    }

    /// Selects among the backends that have not been failing, where a retry shows whose fault a failure was.
    fn select_witness(&self, plan: &RoutePlan) -> Option<Selection> {
        let last_failed = self.blame.as_ref()?.last_failed(plan);
        self.select(plan, &[self.retry.tried(), &self.avoided(plan), &last_failed].concat(), None)
    }

    fn avoided(&self, plan: &RoutePlan) -> Vec<BackendId> {
        self.blame.as_ref().map(|blame| blame.avoided(plan)).unwrap_or_default()
    }

    pub(super) fn failure_in(&self, response: &UpstreamResponse) -> Option<FailureKind> {
        self.blame.as_ref()?;
        FailureKind::of_reply(response.tracker(), self.request.endpoint.surface)
    }

    /// Reports a failure. Returns whether it is likely to be the backend's, which is if that has been failing other
    /// requests while another has not.
    pub(super) fn blames_backend(&mut self, backend: &Backend, kind: FailureKind, plan: &RoutePlan) -> bool {
        // Only some engines serve a name that none lists, so a 404 is then the answer.
        if kind == FailureKind::NotFound && plan.has_unlisted_model() {
            return false;
        }
        if !self.blame.as_mut().is_some_and(|blame| blame.attempt_failed(backend, kind)) {
            return false;
        }
        // A deadline is the request's and not one attempt's, unless it was we who chose a doubtful backend.
        self.trial == Some(backend.id) || kind != FailureKind::NoAnswer && self.select_witness(plan).is_some()
    }

    /// As [`Self::failure_in`], but an abort is no failure if the engine turns out to be paused.
    pub(super) async fn failure_unless_paused(
        &mut self,
        response: &mut UpstreamResponse,
    ) -> Option<FailureKind> {
        let kind = self.failure_in(response)?;
        let backend = response.backend().clone();
        let is_paused =
            is_only_aborted(response.tracker(), kind) && Box::pin(backend.recheck_is_paused()).await;
        (!is_paused).then_some(kind)
    }
}
