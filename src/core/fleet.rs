//! The fleet as a value: a configuration, and what is known of each backend at one moment.

mod active_config;
mod findings;
mod history;
mod info;
mod own_queries;
mod pairs;
mod standings;
mod traffic;
mod unserved;
mod weights;

use std::sync::Arc;

pub use self::active_config::{ActiveConfig, users_choices};
pub use self::findings::FindingUpdate;
pub use self::history::BackendHistory;
pub use self::info::{BackendInfo, BackendProfile, ModelList};
pub use self::traffic::SamplingChoice;
pub use self::unserved::UnservedModel;
pub use self::weights::{Freshness, PoolWeights, TooNoisy, WeightsSample, WeightsState};
use crate::core::config::{Config, Pool};
use crate::core::engine::{Defaults, Dialect, Endpoint, Engine, EngineFamily, EngineSettings};
use crate::core::experiment::VerdictCache;
use crate::core::health::HealthStatus;
use crate::core::routing::BackendId;

/// A view remembers at most this many lists of models that have gone.
const MAX_FORMER_LISTS: usize = 64;

/// All that the planner knows of the fleet. A view never changes: the running gateway publishes a new one whenever
/// the configuration, the set of backends, or a backend's health or settings change. `explain` and `check` build
/// theirs from a configuration or from one inspection of each backend.
pub struct FleetView {
    pub active: Arc<ActiveConfig>,
    /// The groups are in the order in which their first backends were given.
    pub groups: Vec<BackendGroup>,
    pub verdicts: VerdictCache,
    /// The pools for which discovery finds no backend at the moment.
    empty_pools: Vec<String>,
    /// The lists of models that pools had in earlier views and have no longer, the latest first.
    former_models: Vec<(Arc<str>, Arc<ModelList>)>,
}

/// The backends of one pool that have the same settings and models, so that one plan serves them all.
pub struct BackendGroup {
    pub pool: Arc<str>,
    /// The index of the pool's set in [`ActiveConfig::pool_sets`].
    pub pool_set: usize,
    /// It is `None` for backends that have never answered.
    pub profile: Option<BackendProfile>,
    pub members: Vec<BackendView>,
}

#[derive(Clone)]
pub struct BackendView {
    pub id: BackendId,
    pub pool: Arc<str>,
    pub name: Arc<str>,
    pub status: HealthStatus,
    /// The result of the last inspection that succeeded.
    pub info: Option<Arc<BackendInfo>>,
}

impl FleetView {
    pub fn new(active: Arc<ActiveConfig>, backends: impl IntoIterator<Item = BackendView>) -> Self {
        let mut groups: Vec<BackendGroup> = Vec::new();
        for backend in backends {
            let profile = backend.info.as_ref().map(|info| &info.profile);
            let is_alike =
                |group: &&mut BackendGroup| group.pool == backend.pool && group.profile.as_ref() == profile;
            match groups.iter_mut().rfind(is_alike) {
                Some(group) => group.members.push(backend),
                None => groups.push(BackendGroup {
                    pool: backend.pool.clone(),
                    pool_set: active.pool_set_of(&backend.pool),
                    profile: profile.cloned(),
                    members: vec![backend],
                }),
            }
        }
        let is_empty = |pool: &&String| groups.iter().all(|group| *group.pool != ***pool);
        let empty_pools = active.config.pools.keys().filter(is_empty).cloned().collect();
        Self { active, groups, verdicts: VerdictCache::default(), empty_pools, former_models: Vec::new() }
    }

    /// Makes this the successor of `previous`, so that it knows which models have gone.
    pub fn after(mut self, previous: &Self) -> Self {
        let current: Vec<_> = self.model_lists().collect();
        for list in previous.model_lists().chain(previous.former_models.iter().cloned()) {
            if self.former_models.len() == MAX_FORMER_LISTS {
                break;
            }
            if !current.contains(&list) && !self.former_models.contains(&list) {
                self.former_models.push(list);
            }
        }
        self
    }

    /// Returns whether a backend in one of `pools` has listed this model before a change. No pools means all.
    pub fn once_listed(&self, model: &str, pools: &[String]) -> bool {
        self.former_models.iter().any(|(pool, models)| is_among(pool, pools) && models.contains(model))
    }

    fn model_lists(&self) -> impl Iterator<Item = (Arc<str>, Arc<ModelList>)> {
        self.groups
            .iter()
            .filter_map(|group| Some((group.pool.clone(), group.profile.as_ref()?.models.clone()?)))
    }

    /// Returns a view in which each pool is one healthy backend that does not list its models. It runs what the pool
    /// declares, or else vLLM, unless `engine` or `defaults` say otherwise. A configuration without pools gets one that
    /// has no name.
    pub fn assumed(config: Arc<Config>, engine: Option<&Engine>, defaults: Option<&Defaults>) -> Self {
        let assume = |pool: Option<&Pool>| {
            let engine =
                engine.or_else(|| pool?.engine.as_ref()).cloned().unwrap_or(Engine::new(EngineFamily::Vllm));
            EngineSettings::new(Arc::new(Dialect::of(engine)), defaults.or_else(|| pool?.declared.as_ref()))
        };
        let backend = |name: &str, pool: Option<&Pool>| BackendView {
            id: BackendId::of(name),
            pool: name.into(),
            name: name.into(),
            status: HealthStatus::HEALTHY,
            info: Some(Arc::new(BackendInfo::assumed(assume(pool)))),
        };
        // A prefill pool that names no engine runs that of its decode pool.
        let declaring = |name: &str| {
            let mut pair = config.pools.iter().filter(|(other, _)| config.weights_group(other) == name);
            pair.find(|(_, pool)| pool.engine.is_some()).map(|(_, pool)| pool)
        };
        let mut backends = Vec::from_iter(config.pools.iter().map(|(name, pool)| match pool.engine {
            None if pool.is_prefill => backend(name, declaring(name).or(Some(pool))),
            _ => backend(name, Some(pool)),
        }));
        if backends.is_empty() {
            backends.push(backend("", None));
        }
        Self::new(ActiveConfig::new(config), backends)
    }

    pub fn config(&self) -> &Config {
        &self.active.config
    }

    pub fn backends(&self) -> impl Iterator<Item = &BackendView> {
        self.groups.iter().flat_map(|group| &group.members)
    }

    pub fn backends_in<'v>(&'v self, pool: &'v str) -> impl Iterator<Item = &'v BackendView> {
        self.groups.iter().filter(move |group| *group.pool == *pool).flat_map(|group| &group.members)
    }

    /// Returns the indexes of the groups in `pools` that have this endpoint, or may have it. No pools means all
    /// but the prefill pools.
    pub fn groups_with(&self, endpoint: &Endpoint, pools: &[String]) -> Vec<usize> {
        let mut found = Vec::new();
        for (index, group) in self.groups.iter().enumerate() {
            let lacks_route = |profile: &BackendProfile| profile.settings.dialect.route(endpoint).is_none();
            let lacks_endpoint = endpoint.generates() && group.profile.as_ref().is_some_and(lacks_route);
            if is_among(&group.pool, pools) && !lacks_endpoint && !self.active.only_prefills(&group.pool) {
                found.push(index);
            }
        }
        found
    }

    /// Returns whether one of `pools` has no backend at the moment. No pools means all.
    pub fn has_empty_pool(&self, pools: &[String]) -> bool {
        self.empty_pools.iter().any(|empty| is_among(empty, pools))
    }

    pub fn pool_is_in_service(&self, pool: &str) -> bool {
        self.backends_in(pool).any(|backend| backend.status.is_in_service())
    }

    /// Returns a finding's message if the pool has backends, and none of them is in service.
    pub fn pool_down(&self, pool: &str) -> Option<String> {
        let count = self.backends_in(pool).count();
        let down = self.backends_in(pool).filter(|backend| !backend.status.is_up).count();
        (count > 0 && !self.pool_is_in_service(pool)).then(|| {
            format!(
                "none of its backends is in service (down: {down}, excluded or draining: {}); their own findings say why",
                count - down
            )
        })
    }
}

impl BackendGroup {
    /// Returns `None` if its backends have never answered, or do not list their models.
    pub fn models(&self) -> Option<&ModelList> {
        self.profile.as_ref()?.models.as_deref()
    }

    pub fn lists(&self, model: &str) -> bool {
        self.models().is_some_and(|models| models.contains(model))
    }

    pub fn is_wholly_excluded(&self) -> bool {
        self.members.iter().all(|backend| backend.status.is_excluded)
    }
}

fn is_among(pool: &str, pools: &[String]) -> bool {
    pools.is_empty() || pools.iter().any(|name| name == pool)
}
