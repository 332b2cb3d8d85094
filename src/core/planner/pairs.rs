//! The prefill workers that a request to a decode pool may use.

use std::sync::Arc;

use super::{Candidate, PlanSummary, RoutePlan};
use crate::core::engine::{Cause, Failure, Protocol, Role};
use crate::core::fleet::{BackendGroup, BackendProfile, BackendView, FleetView};
use crate::core::health::Liveness;
use crate::core::legs::{brings_own_room, refusal_by_pair};
use crate::core::request::ParsedRequest;
use crate::core::routing::BackendId;
use crate::core::sampling::SamplingPlan;

/// Plans the request for the prefill workers of those `candidates` that meet theirs in a room, and returns the result.
/// A candidate whose pair would refuse the request, or has no prefill worker, is marked so.
pub(super) fn plan_rooms(
    fleet: &FleetView,
    request: &ParsedRequest,
    summary: &PlanSummary,
    candidates: &mut [Candidate],
    plan_for: impl Fn(&[usize]) -> Vec<Candidate>,
) -> Vec<Candidate> {
    let mut planned: Vec<Candidate> = Vec::new();
    let is_awake = |group: &BackendGroup| group.members.iter().any(|member| member.status.takes_requests());
    let can_answer_now = |candidate: &Candidate| {
        let group = &fleet.groups[candidate.group];
        let has_prefill = |pool: &str| fleet.groups.iter().any(|it| *it.pool == *pool && is_awake(it));
        is_awake(group) && fleet.needed_prefill_pool(group).is_none_or(has_prefill)
    };
    let is_in_room = |candidate: &Candidate| fleet.groups[candidate.group].meets_in_rooms();
    if !candidates.iter().any(is_in_room)
        || !request.endpoint.generates()
        || request.body().is_none_or(brings_own_room)
    {
        return planned;
    }
    let any_can_answer_now = candidates.iter().any(can_answer_now);
    for candidate in candidates.iter_mut().filter(|candidate| is_in_room(candidate)) {
        let decode = &fleet.groups[candidate.group];
        let Some(pool) = fleet.needed_prefill_pool(decode) else {
            candidate.lacks_prefill = decode.role() == Some(Role::Decode);
            continue;
        };
        let is_in_pool = |worker: &&Candidate| *fleet.groups[worker.group].pool == *pool;
        if !planned.iter().any(|worker| is_in_pool(&worker)) {
            // SGLang runs its base model for a name that it does not list.
            let listed = summary.served_model.as_deref().filter(|name| decode.lists(name));
            let model = listed.or_else(|| Some(decode.models()?.names().first()?));
            let fits = |&group: &usize| can_prefill(&fleet.groups[group], pool, Protocol::Room, model);
            planned.extend(plan_for(&Vec::from_iter((0..fleet.groups.len()).filter(fits))));
        }
        let has_member = |worker: &&Candidate| {
            fleet.groups[worker.group].members.iter().any(|member| member.status.is_in_service())
        };
        let refusals = (planned.iter().filter(is_in_pool).filter(has_member))
            .map(|worker| worker.sampling.as_ref()?.refusal.clone());
        // It is `None` as soon as one worker would take the request.
        let refusals = refusals.collect::<Option<Vec<_>>>();
        candidate.lacks_prefill = refusals.as_ref().is_some_and(Vec::is_empty)
            // A request waits for paused prefill workers only if nothing else could answer it.
            || any_can_answer_now && is_awake(decode) && !can_answer_now(candidate);
        if let Some(plan) = candidate.sampling.as_mut().filter(|plan| plan.refusal.is_none())
            && let Some(refusal) = refusal_by_pair(plan).or_else(|| refusals?.pop())
        {
            *plan = Arc::new(SamplingPlan::clone(plan).refused(refusal));
        }
    }
    planned
}

impl RoutePlan {
    /// Returns the workers in `pool` that could run the request's prefill leg, now or after a pause.
    pub fn prefill_workers<'p>(
        &'p self,
        pool: &'p str,
        protocol: Protocol,
    ) -> impl Iterator<Item = &'p BackendView> + Clone {
        let fits = move |group: &&BackendGroup| match (protocol, &group.profile) {
            (Protocol::Room, Some(profile)) => {
                *group.pool == *pool && self.prefill_sampling_for(pool, profile).is_some()
            }
            _ => can_prefill(group, pool, protocol, self.summary.served_model.as_deref()),
        };
        let workers = self.fleet.groups.iter().filter(fits).flat_map(|group| &group.members);
        workers.filter(|worker| worker.status.is_in_service())
    }

    /// Selects the healthiest of them. A request waits for paused ones only if it cannot do without.
    pub fn select_prefill(
        &self,
        pool: &str,
        protocol: Protocol,
        avoid: &[BackendId],
    ) -> Option<Arc<[BackendId]>> {
        let workers = self.prefill_workers(pool, protocol).filter(|worker| !avoid.contains(&worker.id));
        let rank = |worker: &BackendView| (worker.status.is_held(), worker.status.liveness);
        let best @ (is_held, liveness) = workers.clone().map(rank).min()?;
        (protocol == Protocol::Room || !is_held && liveness < Liveness::Stopped)
            .then(|| workers.filter(|worker| rank(worker) == best).map(|worker| worker.id).collect())
    }

    /// As [`Self::sampling_for`], for a prefill worker that samples the first token.
    pub fn prefill_sampling_for(&self, pool: &str, profile: &BackendProfile) -> Option<&Arc<SamplingPlan>> {
        let is_match = |candidate: &&Candidate| {
            let group = &self.fleet.groups[candidate.group];
            *group.pool == *pool && group.profile.as_ref() == Some(profile)
        };
        self.prefill_candidates.iter().find(is_match)?.sampling.as_ref().filter(|plan| plan.refusal.is_none())
    }
}

fn can_prefill(group: &BackendGroup, pool: &str, protocol: Protocol, model: Option<&str>) -> bool {
    let speaks = |profile: &BackendProfile| {
        profile.settings.protocol() == Some(protocol) && profile.settings.pairing.role != Some(Role::Decode)
    };
    *group.pool == *pool
        && group.profile.as_ref().is_some_and(speaks)
        && (group.models().is_none() || model.is_none_or(|model| group.lists(model)))
}

pub(super) fn no_prefill_worker() -> Failure {
    let message = "no prefill worker can take this request: they are down or draining, or do not fit their decode workers \
                   (the finding pair_unfit)";
    Failure::new(Cause::NoBackend, message)
}
