//! Holds a planned request to its key's limits, now that its sequences and its prompt are known.

use std::future::pending;

use super::{PlannedRoute, RetryLoop};
use crate::core::engine::{Cause, Failure};
use crate::core::quota::Demand;
use crate::proxy::gateway::key_limiter::Permit;

impl RetryLoop<'_> {
    /// Takes the request's seat and reserves its tokens, once for all its attempts. Returns the route to go on with.
    pub(super) async fn pass_key_limits(&mut self, route: PlannedRoute) -> Result<PlannedRoute, Failure> {
        let passed = self.claim_and_reserve(route).await;
        passed.inspect_err(|failure| self.refund_if_limited(failure))
    }

    /// Keeps what is queued from running on a spent budget. A retry has been let through before.
    pub(super) fn check_budgets_after_queue(&mut self) -> Result<(), Failure> {
        let checked = match &self.guard.reservation {
            Some(reservation) if !self.retry.is_retry() => reservation.check_unspent(),
            _ => Ok(()),
        };
        checked.inspect_err(|failure| self.refund_if_limited(failure))
    }

    fn refund_if_limited(&mut self, failure: &Failure) {
        if matches!(failure.cause, Cause::KeyConcurrency | Cause::KeyTokens | Cause::OverKeyLimit)
            && let Some(permit) = self.guard.permit.take()
        {
            permit.refund();
        }
    }

    async fn claim_and_reserve(&mut self, mut route: PlannedRoute) -> Result<PlannedRoute, Failure> {
        self.guard.journal.planned(route.plan.summary.clone(), Some(route.selection.sampling.clone()));
        let Some(permit) = &self.guard.permit else { return Ok(route) };
        if let Some(turn) = permit.claim(self.demand(permit, &route))? {
            self.guard.journal.began_key_wait(self.guard.arrived.elapsed());
            let keep_alive = async {
                self.while_queued(&route).await;
                pending().await
            };
            let seated = tokio::select! {
                biased;
                seated = turn.wait() => seated,
                never = keep_alive => never,
            };
            self.guard.journal.ended_key_wait(self.guard.arrived.elapsed());
            seated?;
            // The fleet, the rules or the key itself may have changed during the wait.
            route = self.first_route().await.map_err(|rejection| self.reject(*rejection))?;
        }
        if let Some(permit) = &self.guard.permit {
            let demand = self.demand(permit, &route);
            self.guard.reservation = permit.reserve(demand).await?;
        }
        Ok(route)
    }

    fn demand(&self, permit: &Permit, route: &PlannedRoute) -> Demand {
        Demand::of(self.request, &route.plan.fingerprint, &route.selection.sampling, permit.usual_answer())
    }
}
