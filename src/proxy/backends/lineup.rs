//! Which backends there are.

mod change;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

pub use self::change::follow;
use super::Backend;
use super::discovery::Source;
use crate::core::config::Config;
use crate::core::routing::BackendId;
use crate::core::sampling::PlanCache;

/// A configuration and its backends. A request keeps one from start to end.
pub struct FleetSnapshot {
    pub config: Arc<Config>,
    pub backends: Vec<Arc<Backend>>,
    pub plans: PlanCache,
    sources: Sources,
    by_id: HashMap<BackendId, usize>,
    /// Pools that have no backend just now.
    empty: Vec<String>,
}

/// By pool.
type Sources = BTreeMap<String, Arc<Source>>;

impl FleetSnapshot {
    pub(super) fn empty(config: Arc<Config>) -> Self {
        let (backends, sources, by_id, empty) = Default::default();
        Self { plans: PlanCache::new(config.clone()), config, backends, sources, by_id, empty }
    }

    pub(super) fn backend(&self, id: BackendId) -> Option<&Arc<Backend>> {
        self.backends.get(*self.by_id.get(&id)?)
    }

    /// Whether one of these pools, or with `None` of all, has no backend just now.
    pub fn has_empty(&self, pools: Option<&[String]>) -> bool {
        self.empty.iter().any(|empty| pools.is_none_or(|pools| pools.contains(empty)))
    }

    fn serves(&self, pool: &str) -> bool {
        self.backends.iter().any(|backend| backend.pool == pool && backend.view().takes_requests())
    }

    fn has_one_up(&self, pool: &str) -> bool {
        self.backends.iter().any(|backend| backend.pool == pool && backend.view().is_up())
    }

    /// Its backends that `other` lacks.
    fn beyond(&self, other: &Self) -> impl Iterator<Item = &Arc<Backend>> {
        let others: HashSet<_> = other.backends.iter().map(|backend| Arc::as_ptr(backend).addr()).collect();
        self.backends.iter().filter(move |backend| !others.contains(&Arc::as_ptr(backend).addr()))
    }

    /// The messages of `discovery_failing` and `pool_empty`.
    fn verdicts(&self, pool: &String) -> (Option<String>, Option<String>) {
        self.sources.get(pool).map(|source| source.verdicts(self.empty.contains(pool))).unwrap_or_default()
    }

    fn ids(&self) -> Vec<BackendId> {
        self.backends.iter().map(|backend| backend.id).collect()
    }
}
