//! The prefix-cache counters. They have a series for each backend and model, which is too many where hundreds of backends
//! each list hundreds of adapters, so their number has a bound of its own.

use std::sync::{PoisonError, RwLock};

use foldhash::HashMap;
use prometheus::{IntCounter, IntCounterVec};

use super::OTHER_MODEL;

/// Beyond this many pairs of a backend and a model, a backend's further models are counted as [`OTHER_MODEL`].
const MAX_PAIRS: usize = 8192;

/// The four counters, either as families with labels or as the series of one backend and model.
#[derive(Clone)]
pub struct CacheCounters<C> {
    pub queries: C,
    pub hits: C,
    pub predicted: C,
    pub unreported: C,
}

pub struct CacheSeries {
    pub families: CacheCounters<IntCounterVec>,
    existing: RwLock<ExistingSeries>,
}

#[derive(Default)]
struct ExistingSeries {
    by_pool: HashMap<String, HashMap<String, SeriesByModel>>,
    pairs: usize,
}

type SeriesByModel = HashMap<String, CacheCounters<IntCounter>>;

impl CacheSeries {
    pub fn new(families: CacheCounters<IntCounterVec>) -> Self {
        Self { families, existing: RwLock::default() }
    }

    /// Runs `count` on the series of this backend and model, which start at 0 if they are new.
    pub fn with(
        &self,
        pool: &str,
        backend: &str,
        model: &str,
        count: impl FnOnce(&CacheCounters<IntCounter>),
    ) {
        let existing = self.existing.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(series) =
            existing.by_pool.get(pool).and_then(|backends| backends.get(backend)?.get(model))
        {
            return count(series);
        }
        drop(existing);
        let ExistingSeries { by_pool, pairs } =
            &mut *self.existing.write().unwrap_or_else(PoisonError::into_inner);
        let model = if *pairs < MAX_PAIRS { model } else { OTHER_MODEL };
        let models = by_pool.entry(pool.to_owned()).or_default().entry(backend.to_owned()).or_default();
        count(models.entry(model.to_owned()).or_insert_with(|| {
            *pairs += 1;
            let labels = [pool, backend, model];
            CacheCounters {
                queries: self.families.queries.with_label_values(&labels),
                hits: self.families.hits.with_label_values(&labels),
                predicted: self.families.predicted.with_label_values(&labels),
                unreported: self.families.unreported.with_label_values(&labels),
            }
        }));
    }

    pub fn remove(&self, pool: &str, backend: &str) {
        let existing = &mut *self.existing.write().unwrap_or_else(PoisonError::into_inner);
        let models =
            existing.by_pool.get_mut(pool).and_then(|backends| backends.remove(backend)).unwrap_or_default();
        existing.by_pool.retain(|_, backends| !backends.is_empty());
        existing.pairs -= models.len();
        let CacheCounters { queries, hits, predicted, unreported } = &self.families;
        for model in models.keys() {
            for family in [queries, hits, predicted, unreported] {
                family.remove_label_values(&[pool, backend, model]).ok();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxy::telemetry::Metrics;

    #[test]
    fn past_the_bound_tokens_count_under_other_until_a_backend_leaves() {
        let metrics = Metrics::new();
        let count =
            |backend, model: &str| metrics.cache.with("p", backend, model, |series| series.queries.inc_by(5));
        let queries =
            |backend, model| metrics.cache.families.queries.with_label_values(&["p", backend, model]).get();
        for model in 0..MAX_PAIRS {
            count("a", &model.to_string());
        }
        count("a", "0");
        count("b", "late");
        assert_eq!([queries("a", "0"), queries("b", "late"), queries("b", OTHER_MODEL)], [10, 0, 5]);
        metrics.cache.remove("p", "a");
        count("b", "late");
        assert_eq!([queries("a", "0"), queries("b", "late")], [0, 5]);
    }
}
