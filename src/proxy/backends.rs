//! The backends: what each runs, whether it is up, and how busy we keep it.

mod assess;
mod backend;
mod confirm;
mod defaults;
mod desk;
mod discovery;
mod experiments;
mod findings;
mod info;
mod lease;
mod lineup;
mod look;
mod pulse;
mod share;
mod watch;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use arc_swap::ArcSwap;
pub use backend::{Backend, View};
pub use confirm::Confirmation;
pub use discovery::{Member, discover};
pub use findings::Findings;
pub use lease::Lease;
pub use lineup::FleetSnapshot;
pub use look::{BackendInfo, look};
use lru::LruCache;
pub use pulse::Pulse;
pub use share::try_share;
use tokio::sync::{Notify, Semaphore};

use self::desk::Desk;
use self::share::Share;
use crate::core::config::Config;
use crate::core::routing::BackendId;
use crate::core::sync::lock;
use crate::proxy::audit::AuditLog;
use crate::proxy::net::HttpClient;
use crate::proxy::telemetry::Metrics;

const MAX_STORED_RESPONSES: NonZeroUsize = NonZeroUsize::new(1 << 18).unwrap();
const MAX_CONFIRMATIONS: usize = 64;

pub struct Fleet {
    pub client: HttpClient,
    pub findings: Findings,
    pub metrics: Arc<Metrics>,
    pub log: AuditLog,
    lineup: ArcSwap<FleetSnapshot>,
    /// Held while the next lineup is made.
    changing: tokio::sync::Mutex<()>,
    /// Else a verdict on older views, or on a backend that has left, could be the last one written.
    assessing: Mutex<()>,
    /// Backends that have left, for as long as they have requests open. One may come back meanwhile.
    leaving: Mutex<HashMap<BackendId, Weak<Backend>>>,
    /// A source has news.
    discovered: Arc<Notify>,
    pub share: Option<Share>,
    desk: Arc<Desk>,
    epoch: Instant,
    /// Where responses are stored, by the hash of their id.
    stored: Mutex<LruCache<u64, BackendId>>,
    confirmations: Arc<Semaphore>,
    experiments: Mutex<experiments::Watch>,
}

impl Fleet {
    /// It has no backends until [`Self::configure`].
    pub fn new(config: Arc<Config>, client: HttpClient, log: AuditLog) -> Arc<Self> {
        let metrics = Arc::new(Metrics::new());
        let desk = Desk::new(config.routing.options, &metrics);
        let fleet = Arc::new(Self {
            client,
            findings: Findings::new(metrics.clone(), log.clone()),
            metrics,
            log,
            share: config.share.as_ref().map(Share::new),
            lineup: ArcSwap::from_pointee(FleetSnapshot::empty(config)),
            changing: Default::default(),
            assessing: Mutex::default(),
            leaving: Mutex::default(),
            discovered: Arc::default(),
            desk: desk.clone(),
            epoch: Instant::now(),
            stored: Mutex::new(LruCache::sparse(MAX_STORED_RESPONSES)),
            confirmations: Arc::new(Semaphore::new(MAX_CONFIRMATIONS)),
            experiments: Mutex::default(),
        });
        tokio::spawn(desk.keep_time(Arc::downgrade(&fleet)));
        tokio::spawn(lineup::follow(Arc::downgrade(&fleet), fleet.discovered.clone()));
        fleet
    }

    pub fn lineup(&self) -> Arc<FleetSnapshot> {
        self.lineup.load_full()
    }

    /// A request that ends from now on was ended by our stop, not by its client.
    pub fn cut_off(&self) {
        self.desk.close();
    }

    pub fn is_cutting_off(&self) -> bool {
        self.desk.is_closed()
    }

    pub fn store_response(&self, id: &str, backend: BackendId) {
        lock(&self.stored).put(xxhash_rust::xxh3::xxh3_64(id.as_bytes()), backend);
    }

    pub fn stored_response(&self, id: &str) -> Option<BackendId> {
        lock(&self.stored).get(&xxhash_rust::xxh3::xxh3_64(id.as_bytes())).copied()
    }
}
