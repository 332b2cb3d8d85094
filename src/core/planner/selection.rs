//! Which of a plan's backends the next attempt may go to. The scheduler then picks one of them by load and cache.

use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::pairs::no_prefill_worker;
use super::{Candidate, Rejection, RoutePlan, no_backend, requested_values};
use crate::core::engine::Cause;
use crate::core::fleet::{BackendGroup, BackendView, FleetView};
use crate::core::health::{HealthStatus, Liveness};
use crate::core::request::ParsedRequest;
use crate::core::routing::{BackendId, Tenant};
use crate::core::sampling::SamplingPlan;

/// What earlier attempts mean for the next one.
#[derive(Clone, Copy, Default)]
pub struct Constraints<'a> {
    /// The backends that have failed the request.
    pub avoid: &'a [BackendId],
    /// The attempt must go to this backend.
    pub only: Option<BackendId>,
    /// Any number. It spreads the requests that name no model over pools that share no scheduler.
    pub round_robin: usize,
}

pub struct Selection {
    /// At least one of these is up. The others may be back before the request leaves the queue.
    pub eligible: Arc<[BackendId]>,
    /// Whether those that are up are all paused or otherwise held, so that the request has to wait for one.
    pub is_paused: bool,
    /// The index of the set of pools, and so of the scheduler, that they belong to.
    pub pool_set: usize,
    /// The pool of the first of them that is up, which a request that ends in the queue is recorded against.
    pub pool: Arc<str>,
    /// The plan for that backend.
    pub sampling: Arc<SamplingPlan>,
    pub tenant: Tenant,
}

/// A backend on which the request would not be refused.
#[derive(Clone, Copy)]
struct AcceptingBackend<'p> {
    backend: &'p BackendView,
    group: &'p BackendGroup,
    sampling: &'p Arc<SamplingPlan>,
    /// How many of the values that someone asked for it would not run.
    shortfall: usize,
}

impl RoutePlan {
    /// Selects the backends that would honour the most of the request, or returns `None` if none of them is up.
    ///
    /// A backend that is merely busy, slow or already tried is no reason to settle for one that would honour less.
    /// Paused backends count only if none that would take the request is awake.
    pub fn select(&self, constraints: Constraints) -> Option<Selection> {
        let accepting = self.accepting_backends(constraints.only.or(self.stored_on));
        let ignores_pause = self.summary.ignores_pause;
        let is_paused =
            !ignores_pause && !accepting.clone().any(|accepting| accepting.status().takes_requests());
        let is_up = |accepting: &AcceptingBackend| {
            accepting.status().is_in_service() && (ignores_pause || accepting.status().is_held() == is_paused)
        };
        let best = accepting.clone().filter(is_up).map(|accepting| accepting.rank()).min()?;
        let equals = accepting.filter(|accepting| {
            accepting.rank() == best && !constraints.avoid.contains(&accepting.backend.id)
        });
        let liveness = equals.clone().filter(is_up).map(|accepting| accepting.status().liveness).min()?;
        let chosen = equals
            .filter(|accepting| accepting.status().liveness <= liveness && !accepting.status().is_excluded);

        let mut up = chosen.clone().filter(is_up);
        let mut first = up.next()?;
        if up.clone().any(|other| other.group.pool_set != first.group.pool_set) {
            first = chosen.clone().filter(is_up).nth(constraints.round_robin % (up.count() + 1))?;
        }
        let pool_set = first.group.pool_set;
        let in_set = chosen.filter(|accepting| accepting.group.pool_set == pool_set);
        Some(Selection {
            eligible: in_set.map(|accepting| accepting.backend.id).collect(),
            is_paused,
            pool_set,
            pool: first.group.pool.clone(),
            sampling: first.sampling.clone(),
            tenant: self.tenant_in(first.group),
        })
    }

    /// Keys contend for the engines of one pool and base model, whichever of its adapters they ask for.
    fn tenant_in(&self, group: &BackendGroup) -> Tenant {
        let models = group.profile.as_ref().and_then(|profile| profile.models.as_deref());
        let base = models.and_then(|models| models.names().first()).map_or("", String::as_str);
        let scope = xxh3_64_with_seed(base.as_bytes(), xxh3_64(group.pool.as_bytes()));
        let active = &self.fleet.active;
        active.standings.tenant(&active.config, self.summary.key.as_deref(), group.pool_set, scope)
    }

    /// Selects a paused backend that is not in `avoid`, and would honour as much of the request as any other.
    pub fn select_paused(&self, avoid: &[BackendId]) -> Option<Selection> {
        let mut in_service =
            self.accepting_backends(self.stored_on).filter(|accepting| accepting.status().is_in_service());
        let best = in_service.clone().map(|accepting| accepting.rank()).min()?;
        let paused = in_service.find(|accepting| {
            accepting.status().is_paused && accepting.rank() == best && !avoid.contains(&accepting.backend.id)
        })?;
        self.select(Constraints { only: Some(paused.backend.id), ..Constraints::default() })
    }

    /// Says why [`Self::select`] has found no backend.
    pub fn rejection(&self, request: &ParsedRequest) -> Box<Rejection> {
        let is_allowed = |candidate: &&Candidate| {
            let members = &self.fleet.groups[candidate.group].members;
            self.stored_on.is_none_or(|stored_on| members.iter().any(|backend| backend.id == stored_on))
        };
        let mut candidates = self.candidates.iter().filter(is_allowed);
        let mut planned =
            candidates.clone().filter_map(|candidate| Some((candidate.group, candidate.sampling.clone()?)));
        // If a backend that is down would take the request, or might, that is no fault of the request's.
        let accepting = planned.clone().find(|(_, sampling)| sampling.refusal.is_none());
        let (group, sampling) = accepting.or_else(|| planned.next()).unzip();
        let has_unknown_backend = candidates.any(|candidate| candidate.sampling.is_none());
        let failure = match sampling.as_ref().and_then(|sampling| sampling.refusal.as_ref()) {
            Some(refusal) if !(has_unknown_backend && refusal.cause == Cause::Undeliverable) => {
                refusal.clone()
            }
            _ if self.candidates.iter().any(|candidate| candidate.lacks_prefill) => no_prefill_worker(),
            _ => no_backend(),
        };
        let sampling = sampling.or_else(|| requested_values(request));
        Box::new(Rejection { failure, summary: self.summary.clone(), sampling, group })
    }

    /// Returns whether `latest` has a healthy backend that this plan holds for, other than those that `is_ruled_out`.
    pub fn has_healthy_backend_in(
        &self,
        latest: &FleetView,
        is_ruled_out: impl Fn(BackendId) -> bool,
    ) -> bool {
        let is_planned = |group: &&BackendGroup| {
            group.profile.as_ref().is_some_and(|profile| self.sampling_for(&group.pool, profile).is_some())
        };
        let mut backends = latest.groups.iter().filter(is_planned).flat_map(|group| &group.members);
        self.stored_on.is_none()
            && backends.any(|backend| backend.status == HealthStatus::HEALTHY && !is_ruled_out(backend.id))
    }

    /// Returns whether the request's model is in no list of the backends that it is planned for. It then goes to those
    /// of its base, to a pool's only model, or to backends that list nothing.
    pub fn has_unlisted_model(&self) -> bool {
        let served = self.summary.served_model.as_deref();
        served.is_some_and(|served| !self.groups().any(|(group, _)| group.lists(served)))
    }

    fn accepting_backends(
        &self,
        only: Option<BackendId>,
    ) -> impl Iterator<Item = AcceptingBackend<'_>> + Clone {
        let groups =
            (self.candidates.iter().filter(|candidate| !candidate.lacks_prefill)).filter_map(|candidate| {
                Some((&self.fleet.groups[candidate.group], candidate.sampling.as_ref()?))
            });
        let backends =
            groups.filter(|(_, sampling)| sampling.refusal.is_none()).flat_map(|(group, sampling)| {
                let shortfall = sampling.shortfall();
                group.members.iter().map(move |backend| AcceptingBackend {
                    backend,
                    group,
                    sampling,
                    shortfall,
                })
            });
        backends.filter(move |accepting| only.is_none_or(|only| accepting.backend.id == only))
    }
}

impl AcceptingBackend<'_> {
    fn status(&self) -> HealthStatus {
        self.backend.status
    }

    /// A lower rank is better. A backend that has stopped comes after all that have not.
    fn rank(&self) -> (bool, usize) {
        (self.status().liveness >= Liveness::Stopped, self.shortfall)
    }
}
