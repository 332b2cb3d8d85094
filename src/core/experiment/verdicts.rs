//! Remembers which experiments a kind of request can take part in, since finding that out plans it for every arm.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use xxhash_rust::xxh3::Xxh3Default;

use super::{Enrolment, EnrolmentReason, ExperimentRequest};
use crate::core::engine::Param;
use crate::core::sync::lock;

const MAX_VERDICTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// For each experiment that covers a request, what keeps the request out of it, if anything.
pub(super) type Verdicts = Arc<[Option<EnrolmentReason>]>;

/// It holds for one configuration and one set of backends.
pub struct VerdictCache(Mutex<LruCache<u128, Verdicts>>);

impl Default for VerdictCache {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_VERDICTS)))
    }
}

impl VerdictCache {
    pub(super) fn get_or_judge(
        &self,
        request: &ExperimentRequest,
        enrolments: &[Enrolment],
        judge: impl FnOnce() -> Verdicts,
    ) -> Verdicts {
        let Some(key) = key_of(request, enrolments) else { return judge() };
        if let Some(verdicts) = lock(&self.0).get(&key) {
            return verdicts.clone();
        }
        let verdicts = judge();
        lock(&self.0).put(key, verdicts.clone());
        verdicts
    }
}

fn key_of(request: &ExperimentRequest, enrolments: &[Enrolment]) -> Option<u128> {
    let mut arms = enrolments.iter().flat_map(|enrolment| enrolment.experiment.arms());
    let arms_set_seed = arms.any(|arm| arm.rules.force.contains_key(&Param::Seed));
    let mut hasher = Xxh3Default::new();
    // The key's name is there because its list of models decides which backends count.
    (request.rules.plan_inputs(request.request, arms_set_seed)?, request.model, request.key)
        .hash(&mut hasher);
    let several_are_drawn = enrolments.iter().filter(|enrolment| enrolment.was_drawn()).count() > 1;
    for enrolment in enrolments {
        let is_pinned = enrolment.reason == EnrolmentReason::Pinned;
        let arm = enrolment.arm.filter(|_| is_pinned || several_are_drawn && enrolment.affects_others());
        (&enrolment.experiment.name, enrolment.was_drawn(), is_pinned, arm.map(|arm| &arm.name))
            .hash(&mut hasher);
    }
    Some(hasher.digest128())
}
