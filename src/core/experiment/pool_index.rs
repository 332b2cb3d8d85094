//! Indexes the backends by pool and model, so that experiments can be checked before any request.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use super::BackendClass;
use crate::core::config::Config;
use crate::core::engine::{Endpoint, EngineSettings};

/// What is known of one backend, or of several that are alike.
#[derive(Clone)]
pub struct KnownBackend {
    pub settings: Arc<EngineSettings>,
    /// The models that it lists. It is empty if they are not known.
    pub models: Vec<String>,
}

/// The known backends of all pools. Equal settings share one `Arc` here, so their address identifies them.
pub(super) struct PoolIndex<'c> {
    pools: BTreeMap<&'c str, Vec<IndexedBackend>>,
    classes: RefCell<HashMap<ClassQuery, Rc<[BackendClass]>>>,
}

/// The names of some pools, and the model that they are asked for.
type ClassQuery = (Vec<String>, String);

struct IndexedBackend {
    settings: Arc<EngineSettings>,
    models: HashSet<String>,
    /// The model, if it lists just one. Otherwise it is empty.
    only_model: Vec<String>,
}

impl<'c> PoolIndex<'c> {
    /// Builds the index. It calls `backends_of` once for each pool.
    pub fn new(config: &'c Config, backends_of: impl Fn(&str) -> Vec<KnownBackend>) -> Self {
        let mut distinct: Vec<Arc<EngineSettings>> = Vec::new();
        let mut pools = BTreeMap::new();
        for pool in config.pools.keys() {
            let mut backends = Vec::new();
            for KnownBackend { mut settings, models } in backends_of(pool) {
                match distinct.iter().find(|other| **other == settings) {
                    Some(equal) => settings = equal.clone(),
                    None => distinct.push(settings.clone()),
                }
                let only_model = if models.len() == 1 { models.clone() } else { Vec::new() };
                backends.push(IndexedBackend { settings, models: models.into_iter().collect(), only_model });
            }
            pools.insert(pool.as_str(), backends);
        }
        Self { pools, classes: RefCell::default() }
    }

    /// Returns the distinct classes in `pools` that would take a request for `model` on `endpoint`.
    /// The list is empty if no backend is known, and `None` if none of those known has the route, or one would
    /// run the base for an adapter.
    pub fn classes(&self, pools: &[String], model: String, endpoint: &Endpoint) -> Option<Vec<BackendClass>> {
        let mut cache = self.classes.borrow_mut();
        let all = cache
            .entry((pools.to_vec(), model))
            .or_insert_with_key(|(pools, model)| self.classes_on_any_route(pools, model));
        let with_route: Vec<_> =
            all.iter().filter(|class| class.settings.dialect.route(endpoint).is_some()).cloned().collect();
        if with_route.is_empty() && !all.is_empty()
            || with_route.iter().any(|class| !class.can_serve(endpoint))
        {
            return None;
        }
        Some(with_route)
    }

    /// Returns the distinct classes in `pools`. If some backends list the model, only they count.
    fn classes_on_any_route(&self, pools: &[String], model: &str) -> Rc<[BackendClass]> {
        let mut backends = Vec::new();
        for (&pool, members) in &self.pools {
            if pools.iter().any(|name| name == pool) {
                backends.extend(members.iter().map(|backend| (pool, backend)));
            }
        }
        if backends.iter().any(|(_, backend)| backend.models.contains(model)) {
            backends.retain(|(_, backend)| backend.models.contains(model));
        }
        let mut seen = HashSet::new();
        let mut classes = Vec::new();
        for (pool, backend) in backends {
            if seen.insert((pool, Arc::as_ptr(&backend.settings), &backend.only_model)) {
                classes.push(BackendClass::new(pool, &backend.settings, &backend.only_model, Some(model)));
            }
        }
        classes.into()
    }
}
