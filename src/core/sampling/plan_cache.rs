//! Remembers plans, for most requests differ from an earlier one only in their prompt.
//!
//! A remembered plan is made from its key and from nothing else: not from the request, but from the request's
//! [skeleton](super::Request::skeleton). So it cannot depend on anything that the key leaves out.

use std::num::NonZeroUsize;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use lru::LruCache;

use super::{RequestBody, RuleContext, SamplingPlan};
use crate::core::config::{Config, Mode};
use crate::core::engine::EngineSettings;

/// The least recently used makes room.
pub(super) const MAX_PLANS: NonZeroUsize = NonZeroUsize::new(512).unwrap();

pub struct PlanCache {
    /// Rules are known by their address, which is theirs for as long as this lives.
    _config: Arc<Config>,
    plans: Mutex<Remembered>,
}

/// Each plan holds on to its settings, which are known by their address too.
type Remembered = LruCache<PlanCacheKey, (Arc<SamplingPlan>, Arc<EngineSettings>)>;

#[derive(PartialEq, Eq, Hash)]
struct PlanCacheKey {
    skeleton: Arc<str>,
    tag: Option<Mode>,
    /// Of the endpoint, the settings, the model, the key and each arm.
    addresses: Vec<usize>,
    mode: Option<Mode>,
    salt: Option<String>,
    served_as: Option<String>,
    strict: bool,
    lenient: bool,
}

impl PlanCache {
    /// For policies whose rules are all in `config`.
    pub fn new(config: Arc<Config>) -> Self {
        Self { _config: config, plans: Mutex::new(LruCache::new(MAX_PLANS)) }
    }

    /// `None` for a plan that is not worth remembering.
    fn get(
        &self,
        request: &RequestBody,
        policy: &RuleContext,
        settings: &Arc<EngineSettings>,
    ) -> Option<Arc<SamplingPlan>> {
        let basis = PlanCacheKey::of(request, policy, settings)?;
        if let Some((plan, _)) = self.plans().get(&basis) {
            return Some(plan.clone());
        }
        let skeleton =
            RequestBody::read(request.endpoint, basis.skeleton.as_bytes()).ok()?.with_tag(basis.tag);
        let plan = Arc::new(SamplingPlan::new(&skeleton, policy, settings));
        drop(skeleton);
        // The oldest is dropped after the lock.
        let _oldest = self.plans().push(basis, (plan.clone(), settings.clone()));
        Some(plan)
    }

    fn plans(&self) -> MutexGuard<'_, Remembered> {
        crate::core::sync::lock(&self.plans)
    }
}

impl RuleContext<'_> {
    /// As [`SamplingPlan::new`].
    pub fn plan(&self, request: &RequestBody, settings: &Arc<EngineSettings>) -> Arc<SamplingPlan> {
        let remembered = self.plans.and_then(|plans| plans.get(request, self, settings));
        remembered.unwrap_or_else(|| Arc::new(SamplingPlan::new(request, self, settings)))
    }
}

impl PlanCacheKey {
    fn of(request: &RequestBody, policy: &RuleContext, settings: &EngineSettings) -> Option<Self> {
        // Every field is named, so that a new one cannot be forgotten here.
        let RuleContext { model, key, arms, mode, salt, strict, lenient, warnings, served_as, fit, plans: _ } =
            policy;
        let is_usual = request.endpoint.generates() && fit.is_none() && warnings.iter().next().is_none();
        let skeleton = is_usual.then(|| request.skeleton())??;
        let fixed =
            [address(request.endpoint), address(settings), model.map_or(0, address), key.map_or(0, address)];
        Some(Self {
            skeleton,
            tag: policy.tag(request),
            addresses: fixed.into_iter().chain(arms.iter().copied().map(address)).collect(),
            mode: *mode,
            salt: salt.clone(),
            served_as: served_as.clone(),
            strict: *strict,
            lenient: *lenient,
        })
    }
}

fn address<T>(of: &T) -> usize {
    ptr::from_ref(of).addr()
}
