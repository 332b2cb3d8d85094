//! Caches plans, because most requests differ from an earlier one only in their prompt.
//!
//! A cached plan is made from its key and from nothing else: not from the request, but from the request's
//! [skeleton](super::RequestBody::skeleton). So it cannot depend on anything that the key leaves out.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard};

use lru::LruCache;

use super::prompt_signs::PromptSigns;
use super::{AdapterChoice, RandomSeed, RequestBody, RuleContext, SamplingPlan, skeleton};
use crate::core::config::{Mode, RuleSetId};
use crate::core::engine::{EngineSettings, Param, Value};

/// Beyond this many plans, the least recently used one is evicted.
pub(super) const MAX_PLANS: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// A bounded cache of plans, which keys, models and arms with equal rules share.
pub struct PlanCache {
    entries: Mutex<LruCache<PlanCacheKey, CachedPlan>>,
}

struct CachedPlan {
    plan: Arc<SamplingPlan>,
    /// Holding the settings keeps their address, which is in the key, from being reused.
    _settings: Arc<EngineSettings>,
}

#[derive(PartialEq, Eq, Hash)]
struct PlanCacheKey {
    path: &'static str,
    skeleton: Arc<str>,
    signs: PromptSigns,
    settings_address: usize,
    model: Option<RuleSetId>,
    key: RuleSetId,
    arms: Vec<RuleSetId>,
    mirror: Option<RuleSetId>,
    mode: Option<Mode>,
    salt: Option<String>,
    served_as: Option<String>,
    adapter: AdapterChoice,
    strict: bool,
    lenient: bool,
}

impl Default for PlanCache {
    fn default() -> Self {
        Self { entries: Mutex::new(LruCache::new(MAX_PLANS)) }
    }
}

impl PlanCache {
    /// Returns the cached plan, which it makes if need be, or `None` if this request's plan is not cacheable.
    fn get_or_insert(
        &self,
        request: &RequestBody,
        context: &RuleContext,
        settings: &Arc<EngineSettings>,
    ) -> Option<Arc<SamplingPlan>> {
        let key = PlanCacheKey::new(request, context, Arc::as_ptr(settings).addr())?;
        if let Some(cached) = self.lock().get(&key) {
            return Some(cached.plan.clone());
        }
        let skeleton =
            RequestBody::read(request.endpoint, key.skeleton.as_bytes()).ok()?.with_signs(key.signs);
        let plan = Arc::new(context.plan_with(RandomSeed::Placeholder, &skeleton, settings));
        drop(skeleton);
        // Binding the evicted entry drops it after the lock is released.
        let _evicted = self.lock().push(key, CachedPlan { plan: plan.clone(), _settings: settings.clone() });
        Some(plan)
    }

    fn lock(&self) -> MutexGuard<'_, LruCache<PlanCacheKey, CachedPlan>> {
        crate::core::sync::lock(&self.entries)
    }
}

impl RuleContext<'_> {
    /// Returns the same plan as [`SamplingPlan::new`], from the cache if this context has one.
    pub fn plan(&self, request: &RequestBody, settings: &Arc<EngineSettings>) -> Arc<SamplingPlan> {
        let cached = self.plans.and_then(|cache| cache.get_or_insert(request, self, settings));
        let cached = match skeleton::own_seed(&request.body) {
            Some(seed) => cached.and_then(|plan| plan.with_own_seed(seed, request, settings)).map(Arc::new),
            None => cached,
        };
        let plan =
            cached.unwrap_or_else(|| Arc::new(self.plan_with(RandomSeed::Placeholder, request, settings)));
        if !plan.draws_seed {
            return plan;
        }
        match self.seed.for_request(&plan, request, settings) {
            RandomSeed::Placeholder => plan,
            seed => Arc::new(self.plan_with(seed, request, settings)),
        }
    }

    /// Returns what the plans for a request depend on besides the backend and the arms, if it is worth remembering.
    /// Where `arms_set_seed`, an arm's seed may happen to be the client's.
    pub fn plan_inputs(&self, request: &RequestBody, arms_set_seed: bool) -> Option<impl Hash + use<>> {
        let modes = [None, Some(Mode::Thinking), Some(Mode::NonThinking)];
        let is_ruled =
            || arms_set_seed || modes.into_iter().any(|mode| self.scopes(mode).enforce(Param::Seed));
        // Otherwise only an engine's range tells seeds apart, and each ends just under a power of two.
        let seed = skeleton::own_seed(&request.body).map(|seed| match is_ruled() {
            true => Ok(seed),
            false => Err([seed, seed + 1].map(u64::leading_zeros)),
        });
        Some((PlanCacheKey::new(request, self, 0)?, seed))
    }

    fn plan_with(&self, seed: RandomSeed, request: &RequestBody, settings: &EngineSettings) -> SamplingPlan {
        SamplingPlan::new(request, &Self { seed, ..self.clone() }, settings)
    }
}

impl SamplingPlan {
    /// Puts the client's seed into a plan that was made for [`skeleton::ANY_SEED`]. Returns `None` unless that seed only
    /// passes through, as any other would.
    fn with_own_seed(&self, seed: u64, request: &RequestBody, settings: &EngineSettings) -> Option<Self> {
        let field = &settings.dialect.route(request.endpoint)?.fields[Param::Seed];
        let (decision, seed) = (self.params.get(Param::Seed)?, Value::Integer(seed.into()));
        let passes = self.refusal.is_none()
            && !self.is_seed_ruled
            && decision.action.is_none()
            && decision.requested.as_ref().is_some_and(|any| any.json() == skeleton::ANY_SEED)
            && decision.sent == decision.requested
            && decision.effective == decision.requested
            && !self.warnings.mentions("seed")
            && field.range.contains(&seed)
            && field.sure.contains(&seed)
            && field.meaning(Param::Seed, &seed) == seed;
        let mut plan = passes.then(|| self.clone())?;
        let decision = plan.params.entry(Param::Seed);
        (decision.requested, decision.sent, decision.effective) =
            (Some(seed.clone()), Some(seed.clone()), Some(seed));
        Some(plan)
    }
}

impl PlanCacheKey {
    /// Returns `None` for a request whose plan is trivial, or unlikely to be needed again.
    fn new(request: &RequestBody, context: &RuleContext, settings_address: usize) -> Option<Self> {
        // Every field is named, so that a new one cannot be forgotten here.
        let RuleContext {
            model,
            key,
            arms,
            mirror,
            // A cached plan has only the placeholder.
            seed: _,
            mode,
            salt,
            strict,
            lenient,
            warnings,
            served_as,
            adapter,
            fit,
            plans: _,
        } = context;
        if !request.endpoint.generates() || fit.is_some() || warnings.iter().next().is_some() {
            return None;
        }
        Some(Self {
            path: request.endpoint.path,
            skeleton: request.skeleton()?,
            signs: context.signs(request),
            settings_address,
            model: model.map(|model| model.rule_set),
            key: RuleSetId::of_caller(*key),
            arms: arms.iter().map(|rules| rules.id).collect(),
            mirror: mirror.map(|rules| rules.id),
            mode: *mode,
            salt: salt.clone(),
            served_as: served_as.clone(),
            adapter: adapter.clone(),
            strict: *strict,
            lenient: *lenient,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::generated::many_alike;
    use crate::core::engine::{Endpoint, EngineFamily};

    #[test]
    fn keys_and_models_with_equal_rules_share_one_plan() {
        let config = Arc::new(many_alike(30, 30, ""));
        let cache = PlanCache::default();
        let settings = Arc::new(config.pools["p"].assumed(EngineFamily::Vllm));
        let request = RequestBody::read(Endpoint::find("/v1/chat/completions").unwrap(), b"{}").unwrap();
        for model in config.models.values() {
            for key in config.keys.values().map(Some).chain([None]) {
                let context =
                    RuleContext { model: Some(model), key, plans: Some(&cache), ..RuleContext::default() };
                context.plan(&request, &settings);
            }
        }
        assert_eq!(cache.lock().len(), 1);
    }
}
