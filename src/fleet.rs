//! The backends: what each runs, whether it is up, and how busy we keep it.

mod backend;
mod confirm;
mod defaults;
mod findings;
mod lease;
mod look;
mod watch;

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
pub use backend::{Backend, View};
pub use confirm::Confirmation;
pub use findings::Findings;
pub use lease::Lease;
pub use look::{Seen, look};
use lru::LruCache;
use tokio::sync::Semaphore;

use crate::audit::Log;
use crate::config::Config;
use crate::net::Client;
use crate::routing::{BackendId, Scheduler};
use crate::telemetry::Metrics;

/// How long a start or a reload waits for its new backends to answer.
const FIRST_LOOK: Duration = Duration::from_secs(10);
const MAX_STORED_RESPONSES: NonZeroUsize = NonZeroUsize::new(1 << 18).unwrap();
const MAX_CONFIRMATIONS: usize = 64;

pub struct Fleet {
    pub client: Client,
    pub findings: Findings,
    pub metrics: Arc<Metrics>,
    pub log: Log,
    lineup: ArcSwap<Lineup>,
    scheduler: Mutex<Scheduler>,
    epoch: Instant,
    /// Where responses are stored, by the hash of their id.
    stored: Mutex<LruCache<u64, BackendId>>,
    confirmations: Arc<Semaphore>,
}

/// A configuration and its backends. A request keeps one from start to end.
pub struct Lineup {
    pub config: Arc<Config>,
    pub backends: Vec<Arc<Backend>>,
}

impl Fleet {
    /// It has no backends until [`Self::configure`].
    pub fn new(config: Arc<Config>, client: Client, log: Log) -> Arc<Self> {
        let metrics = Arc::new(Metrics::new());
        Arc::new(Self {
            client,
            findings: Findings::new(metrics.clone(), log.clone()),
            metrics,
            log,
            lineup: ArcSwap::from_pointee(Lineup { config, backends: Vec::new() }),
            scheduler: Mutex::new(Scheduler::new()),
            epoch: Instant::now(),
            stored: Mutex::new(LruCache::sparse(MAX_STORED_RESPONSES)),
            confirmations: Arc::new(Semaphore::new(MAX_CONFIRMATIONS)),
        })
    }

    pub fn lineup(&self) -> Arc<Lineup> {
        self.lineup.load_full()
    }

    /// Takes up `config` once its new backends have had a first look. The others keep all that we know of them.
    pub async fn configure(self: &Arc<Self>, config: Arc<Config>) {
        let old = self.lineup();
        let mut backends = Vec::new();
        for (name, pool) in &config.pools {
            for url in &pool.backends {
                let kept = old.backends.iter().find(|backend| backend.is(name, url, pool)).cloned();
                backends.push(kept.unwrap_or_else(|| {
                    let backend = Arc::new(Backend::new(name, url, pool, &self.metrics));
                    tokio::spawn(watch::watch(self.clone(), backend.clone()));
                    backend
                }));
            }
        }
        let ids = |backends: &[Arc<Backend>]| backends.iter().map(|backend| backend.id).collect::<Vec<_>>();
        self.scheduler().set_backends(&[ids(&old.backends), ids(&backends)].concat());
        let deadline = tokio::time::Instant::now() + FIRST_LOOK;
        for backend in &backends {
            tokio::time::timeout_at(deadline, backend.first_look()).await.ok();
        }
        let new = Arc::new(Lineup { config, backends });
        self.lineup.store(new.clone());
        self.scheduler().set_backends(&ids(&new.backends));
        for gone in old.backends.iter().filter(|old| !new.backends.iter().any(|new| Arc::ptr_eq(old, new))) {
            gone.retire();
            if !new.backends.iter().any(|new| (&new.pool, new.id) == (&gone.pool, gone.id)) {
                self.findings.clear_all(gone);
                self.metrics.forget(&gone.pool, gone.url.as_str());
            }
        }
        new.backends.iter().for_each(|backend| watch::assess(self, backend));
    }

    pub fn store_response(&self, id: &str, backend: BackendId) {
        lock(&self.stored).put(xxhash_rust::xxh3::xxh3_64(id.as_bytes()), backend);
    }

    pub fn stored_response(&self, id: &str) -> Option<BackendId> {
        lock(&self.stored).get(&xxhash_rust::xxh3::xxh3_64(id.as_bytes())).copied()
    }

    fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
        lock(&self.scheduler)
    }
}

/// One request's panic must not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
