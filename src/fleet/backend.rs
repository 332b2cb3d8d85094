//! One backend, as requests and its watcher share it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use prometheus::IntGauge;
use tokio::sync::{Notify, watch};

use super::{Seen, lock};
use crate::config::{BaseUrl, Pool};
use crate::routing::BackendId;
use crate::telemetry::Metrics;

pub struct Backend {
    pub id: BackendId,
    pub pool: String,
    pub url: BaseUrl,
    /// Its pool's settings, without the list of backends.
    pub config: Pool,
    pub in_flight: IntGauge,
    view: watch::Sender<View>,
    /// Wakes the watcher before its time.
    pub(super) suspicion: Notify,
    pub(super) last_mismatch: Mutex<Option<Instant>>,
    /// Since it started, a reply has reported cached tokens where that needs a flag.
    pub reports_cached: AtomicBool,
    retired: AtomicBool,
}

#[derive(Clone, Default)]
pub struct View {
    pub health: Health,
    /// From the last good look; `None` if it has never answered.
    pub seen: Option<Arc<Seen>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Unchecked,
    Up,
    Down,
    /// It takes connections and has long answered nothing, so waiting requests give up.
    Frozen,
}

impl View {
    pub fn is_up(&self) -> bool {
        self.health == Health::Up
    }
}

impl Backend {
    pub(super) fn new(pool: &str, url: &BaseUrl, config: &Pool, metrics: &Metrics) -> Self {
        Self {
            id: BackendId::of(url.as_str()),
            pool: pool.to_owned(),
            url: url.clone(),
            config: Pool { backends: Vec::new(), ..config.clone() },
            in_flight: metrics.in_flight(pool, url.as_str()),
            view: watch::Sender::default(),
            suspicion: Notify::new(),
            last_mismatch: Mutex::default(),
            reports_cached: AtomicBool::new(false),
            retired: AtomicBool::new(false),
        }
    }

    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    /// A request could not connect. It gets no more until its watcher has seen it up.
    pub fn refused_connection(&self) {
        self.set_health(Health::Down);
        self.suspicion.notify_one();
    }

    /// A request broke off, which may be the request's own doing.
    pub fn suspect(&self) {
        self.suspicion.notify_one();
    }

    pub async fn frozen(&self) {
        self.view.subscribe().wait_for(|view| view.health == Health::Frozen).await.ok();
    }

    pub(super) async fn first_look(&self) {
        self.view.subscribe().wait_for(|view| view.health != Health::Unchecked).await.ok();
    }

    pub(super) fn is(&self, pool: &str, url: &BaseUrl, config: &Pool) -> bool {
        self.pool == pool
            && self.url == *url
            && self.config == Pool { backends: Vec::new(), ..config.clone() }
    }

    pub(super) fn set_health(&self, health: Health) {
        self.view.send_if_modified(|view| std::mem::replace(&mut view.health, health) != health);
    }

    pub(super) fn set_seen(&self, seen: Arc<Seen>, restarted: bool) {
        if restarted {
            *lock(&self.last_mismatch) = None;
            self.reports_cached.store(false, Ordering::Relaxed);
        }
        self.reports_cached.fetch_or(seen.reports_cached, Ordering::Relaxed);
        self.view.send_replace(View { health: Health::Up, seen: Some(seen) });
    }

    pub(super) fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Relaxed)
    }
}
