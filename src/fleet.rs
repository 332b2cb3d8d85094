//! The backends: what each runs, whether it is up, and how busy we keep it.

mod assess;
mod backend;
mod confirm;
mod defaults;
mod desk;
mod experiments;
mod findings;
mod info;
mod lease;
mod look;
mod pulse;
mod watch;

use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
pub use backend::{Backend, View};
pub use confirm::Confirmation;
pub use findings::Findings;
pub use lease::Lease;
pub use look::{Seen, look};
use lru::LruCache;
pub use pulse::Pulse;
use tokio::sync::Semaphore;

use self::desk::Desk;
use crate::audit::Log;
use crate::config::Config;
use crate::net::Client;
use crate::routing::BackendId;
use crate::sampling::Plans;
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
    /// A request that is dropped from now on was ended by our stop, not by its client.
    pub cutting_off: AtomicBool,
    lineup: ArcSwap<Lineup>,
    desk: Arc<Desk>,
    epoch: Instant,
    /// Where responses are stored, by the hash of their id.
    stored: Mutex<LruCache<u64, BackendId>>,
    confirmations: Arc<Semaphore>,
    experiments: Mutex<experiments::Watch>,
}

/// A configuration and its backends. A request keeps one from start to end.
pub struct Lineup {
    pub config: Arc<Config>,
    pub backends: Vec<Arc<Backend>>,
    pub plans: Plans,
}

impl Fleet {
    /// It has no backends until [`Self::configure`].
    pub fn new(config: Arc<Config>, client: Client, log: Log) -> Arc<Self> {
        let metrics = Arc::new(Metrics::new());
        let desk = Desk::new(config.routing.options, &metrics);
        let fleet = Arc::new(Self {
            client,
            findings: Findings::new(metrics.clone(), log.clone()),
            metrics,
            log,
            cutting_off: false.into(),
            lineup: ArcSwap::from_pointee(Lineup::new(config, Vec::new())),
            desk: desk.clone(),
            epoch: Instant::now(),
            stored: Mutex::new(LruCache::sparse(MAX_STORED_RESPONSES)),
            confirmations: Arc::new(Semaphore::new(MAX_CONFIRMATIONS)),
            experiments: Mutex::default(),
        });
        tokio::spawn(desk.keep_time(Arc::downgrade(&fleet)));
        fleet
    }

    pub fn lineup(&self) -> Arc<Lineup> {
        self.lineup.load_full()
    }

    /// Takes up `config` once its new backends have had a first look, unless that would lose a backend that serves,
    /// or its experiments cannot work. The other backends keep all that we know of them.
    pub async fn configure(self: &Arc<Self>, config: Arc<Config>) -> Result<(), String> {
        let old = self.lineup();
        let members = config
            .pools
            .iter()
            .flat_map(|(name, pool)| pool.backends.iter().map(move |url| (name, url, pool)));
        let backends = members.map(|(name, url, pool)| {
            old.backends
                .iter()
                .find(|backend| backend.is(name, url, pool))
                .cloned()
                .unwrap_or_else(|| Arc::new(Backend::new(name, url, pool, self, &old.backends)))
        });
        let new = Arc::new(Lineup::new(config.clone(), backends.collect()));
        self.desk.tell(|scheduler, now| scheduler.set_backends(now, &[old.ids(), new.ids()].concat()));
        for backend in new.beyond(&old) {
            tokio::spawn(watch::watch(self.clone(), backend.clone()));
        }
        let deadline = tokio::time::Instant::now() + FIRST_LOOK;
        for backend in &new.backends {
            tokio::time::timeout_at(deadline, backend.first_look()).await.ok();
        }
        let failing = || new.failing_experiments().first().map(ToString::to_string);
        if let Some(why) = new.lost_backend().or_else(failing) {
            self.retire(&new, &old);
            return Err(why);
        }
        // A reload accepts what has changed so far.
        new.backends.iter().for_each(|backend| lock(&backend.history).earlier = None);
        self.announce_experiments(&new);
        self.lineup.store(new.clone());
        self.retire(&old, &new);
        Ok(())
    }

    /// Ends the watch over the backends of `leaving` that are not in `staying`.
    fn retire(&self, leaving: &Lineup, staying: &Lineup) {
        self.desk.tell(|scheduler, now| {
            scheduler.set_backends(now, &staying.ids());
            scheduler.set_options(staying.config.routing.options);
        });
        for gone in leaving.beyond(staying) {
            gone.retire();
            self.forget(gone, staying);
        }
        staying.config.pools.keys().for_each(|pool| self.assess(pool));
        self.review_experiments();
    }

    /// Drops a retired backend's findings and series, unless its successor has taken them over.
    fn forget(&self, gone: &Backend, staying: &Lineup) {
        if !staying.backends.iter().any(|kept| (&kept.pool, kept.id) == (&gone.pool, gone.id)) {
            self.findings.clear_all(gone);
            self.metrics.forget(&gone.pool, gone.url.as_str());
        }
    }

    pub fn store_response(&self, id: &str, backend: BackendId) {
        lock(&self.stored).put(xxhash_rust::xxh3::xxh3_64(id.as_bytes()), backend);
    }

    pub fn stored_response(&self, id: &str) -> Option<BackendId> {
        lock(&self.stored).get(&xxhash_rust::xxh3::xxh3_64(id.as_bytes())).copied()
    }
}

impl Lineup {
    fn new(config: Arc<Config>, backends: Vec<Arc<Backend>>) -> Self {
        Self { plans: Plans::new(config.clone()), config, backends }
    }

    /// Its backends that `other` lacks.
    fn beyond(&self, other: &Self) -> impl Iterator<Item = &Arc<Backend>> {
        self.backends.iter().filter(|backend| !other.backends.iter().any(|its| Arc::ptr_eq(backend, its)))
    }

    fn lost_backend(&self) -> Option<String> {
        let lost = self.backends.iter().find(|backend| backend.awaits_handover())?;
        let why = lock(&lost.history)
            .unreadable
            .take()
            .unwrap_or_else(|| format!("no reply within {FIRST_LOOK:?}"));
        Some(format!("backend {} is up, but cannot be read under its pool's new settings ({why})", lost.url))
    }

    fn ids(&self) -> Vec<BackendId> {
        self.backends.iter().map(|backend| backend.id).collect()
    }
}

/// One request's panic must not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
