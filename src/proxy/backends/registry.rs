//! The one owner of backend state.

mod backend;
mod commit;
mod health;
mod inspections;
mod prepare;
mod snapshot;
mod weights;

use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

pub use self::backend::{Backend, BackendState, Stage};
pub use self::prepare::{PrepareError, follow_discovery};
pub use self::snapshot::FleetSnapshot;
use self::snapshot::Membership;
use super::peer_sync::PeerSync;
use super::scheduler::QueueTotals;
use crate::core::config::{BaseUrl, Config};
use crate::core::fleet::{ActiveConfig, FindingUpdate};
use crate::core::outlier::{FailureKind, OutlierDetector};
use crate::core::record::FindingCode;
use crate::core::sampling::Mismatch;
use crate::core::sync::lock;
use crate::proxy::services::{Services, Subject};

/// Holds the set of backends and the state of each, and keeps the schedulers and the backends' findings in step with it.
///
/// State changes in three ways, each as one step under the registry's lock:
///
/// - [`Self::report`] and [`Self::report_pause`] apply a health event, from a monitor or from a request that failed.
///   [`Self::set_draining`] applies an operator's.
/// - [`Self::inspected`] and [`Self::adapters_changed`] take in what a monitor has read from its engine, and
///   [`Self::fingerprinted`] what it has measured of the weights.
/// - [`prepare::StagedFleet::commit`] replaces the configuration or the set of backends. All that can fail or take time happens
///   before that, in [`Self::prepare`], which changes nothing.
///
/// Each step ends by publishing a [`FleetSnapshot`]. A request that goes well reads one without a lock. The lock is
/// never held across I/O or a check of rules; those checks run in [`super::FleetReviewer`], after the step.
pub struct BackendRegistry {
    pub services: Arc<Services>,
    /// It is `None` without `[share]`.
    pub peers: Option<PeerSync>,
    snapshot: ArcSwap<FleetSnapshot>,
    state: Mutex<RegistryState>,
    outliers: Mutex<OutlierDetector>,
    /// It is held from preparing a change until that is committed or dropped.
    change_lock: Arc<tokio::sync::Mutex<()>>,
    queue_totals: Arc<QueueTotals>,
    /// A source of discovery has a new list.
    discovered: Arc<Notify>,
    /// A snapshot has been published since the last review.
    pub(super) review_wanted: Notify,
    published: Notify,
}

struct RegistryState {
    members: Arc<Membership>,
    /// The backends that have left the fleet and still have requests open.
    removed: Vec<Arc<Backend>>,
}

impl BackendRegistry {
    /// The registry has no backends until a fleet is prepared and committed.
    pub fn new(config: Arc<Config>, services: Arc<Services>) -> Arc<Self> {
        let peers = config.share.as_ref().map(PeerSync::new);
        let members = Arc::new(Membership::empty(ActiveConfig::new(config)));
        Arc::new(Self {
            peers,
            snapshot: ArcSwap::from_pointee(FleetSnapshot::of(members.clone(), None)),
            state: Mutex::new(RegistryState { members, removed: Vec::new() }),
            outliers: Mutex::default(),
            change_lock: Arc::default(),
            queue_totals: Arc::new(QueueTotals::new(&services.metrics)),
            discovered: Arc::default(),
            review_wanted: Notify::new(),
            published: Notify::new(),
            services,
        })
    }

    pub fn snapshot(&self) -> Arc<FleetSnapshot> {
        self.snapshot.load_full()
    }

    /// Returns the snapshot after any step that is under way. A request that has seen the first effects of a step needs
    /// this, or it could plan again on the snapshot that has just failed it.
    pub fn settled_snapshot(&self) -> Arc<FleetSnapshot> {
        let _state = lock(&self.state);
        self.snapshot()
    }

    /// Resolves when a snapshot is published after this call.
    pub fn next_snapshot(&self) -> Notified<'_> {
        self.published.notified()
    }

    /// Returns the backends that have left the fleet and still have requests open.
    pub fn removed(&self) -> Vec<Arc<Backend>> {
        lock(&self.state).removed.clone()
    }

    /// No other lock may be taken while this one is held.
    pub fn outliers(&self) -> MutexGuard<'_, OutlierDetector> {
        lock(&self.outliers)
    }

    pub fn count_failure(&self, backend: &Backend, kind: FailureKind) {
        self.if_installed(backend, || {
            self.services.metrics.count_failure(&backend.pool, &backend.name, kind)
        });
    }

    /// Allows for one request that a command sends straight to the backend with this name or URL. Returns whether
    /// there is such a backend.
    pub fn allow_for_announced(&self, name: &str) -> bool {
        let named = lock(&self.state).named(name);
        for backend in &named {
            self.account_for_probes(backend, 1);
        }
        !named.is_empty()
    }

    /// An engine has reported other values than the record of request `id` would have stated.
    pub fn report_mismatches(&self, backend: &Backend, id: &str, mismatches: &[Mismatch]) {
        if mismatches.is_empty() {
            return;
        }
        backend.history().add_mismatch(self.services.uptime());
        backend.suspect_restart();
        let all = mismatches.iter().map(Mismatch::to_string).collect::<Vec<_>>().join("; ");
        let message =
            format!("for request {id}, {all}; check generation_config, and any proxy before the engine");
        self.set_findings(backend, [(FindingCode::Mismatch, Some(message))]);
    }

    pub(super) fn set_findings(&self, backend: &Backend, updates: impl IntoIterator<Item = FindingUpdate>) {
        self.if_installed(backend, || self.write_findings(backend, updates));
    }

    /// Sets nothing for a pool that a reload has removed meanwhile.
    pub(super) fn set_pool_findings(&self, pool: &str, updates: impl IntoIterator<Item = FindingUpdate>) {
        let state = lock(&self.state);
        if state.members.active.config.pools.contains_key(pool) {
            for (code, message) in updates {
                self.services.findings.set(&Subject::Pool(pool.into()), code, message);
            }
        }
    }

    /// Runs `work` unless the backend has left. So nothing can bring back a finding or a series that left with it.
    pub(super) fn if_installed(&self, backend: &Backend, work: impl FnOnce()) {
        let _state = lock(&self.state);
        if backend.stage() == Stage::Installed {
            work();
        }
    }

    /// Accepts the settings, the models and the weights that the backends run with now as the intended ones.
    pub fn accept_changes(&self) {
        let state = lock(&self.state);
        for backend in &state.members.backends {
            backend.history().accept_changes();
            backend.change_state(|state| state.accept_weights());
            self.write_findings(backend, [(FindingCode::ChangedAtRestart, None)]);
        }
        self.review_wanted.notify_one();
        self.snapshot.store(Arc::new(FleetSnapshot::of(state.members.clone(), None)));
    }

    /// Ends all waiting in the queues, for good.
    pub fn cut_off(&self) {
        let state = lock(&self.state);
        self.services.cut_off();
        self.configure_schedulers(&state.members);
    }

    /// The link to the other replicas has come up or gone down.
    pub(super) fn peer_link_changed(&self) {
        self.configure_schedulers(&lock(&self.state).members);
    }

    /// Returns whether requests that bypass the gateway would show on this backend.
    pub fn can_see_bypass(&self, backend: &Backend) -> bool {
        let peers_are_synced =
            self.peers.as_ref().is_none_or(|peers| peers.unsynced_until() < self.services.uptime());
        peers_are_synced && !backend.state().pool.shared && backend.history().ledger.sees_requests()
    }

    /// The last lease of a backend has ended.
    pub(super) fn forget_if_drained(&self, backend: &Backend) {
        if backend.stage() == Stage::Removed {
            self.forget_drained(&mut lock(&self.state));
        }
    }

    fn forget_drained(&self, state: &mut RegistryState) {
        for backend in state.removed.extract_if(.., |backend| !backend.has_leases()) {
            backend.change_state(|state| state.stage = Stage::Gone);
            // A pod that came back at another address has the same name, and has taken the series over.
            if !state.members.backends.iter().any(|other| other.subject() == backend.subject()) {
                self.services.metrics.remove_backend(&backend.pool, &backend.name);
            }
        }
    }

    /// The gateway's own requests to an engine must not be taken for a bypass, here or on another replica.
    pub(super) fn account_for_probes(&self, backend: &Backend, requests: u64) {
        backend.history().add_finished_requests(requests);
        if let Some(peers) = &self.peers {
            peers.probed(backend.id, requests);
        }
    }

    fn write_findings(&self, backend: &Backend, updates: impl IntoIterator<Item = FindingUpdate>) {
        let subject = backend.subject();
        for (code, message) in updates {
            self.services.findings.set(&subject, code, message);
        }
    }

    fn configure_schedulers(&self, members: &Membership) {
        let config = &members.active.config;
        let mut options = config.routing.options;
        if self.services.is_cutting_off() {
            options.max_wait = std::time::Duration::ZERO;
        }
        let link_is_down = self.peers.as_ref().is_some_and(|peers| peers.replicas().is_none());
        for (handle, pools) in members.schedulers.iter().zip(&members.active.pool_sets) {
            let is_shared = pools.iter().any(|pool| config.pools[pool].shared);
            handle.with_scheduler(|scheduler, _| {
                scheduler.set_options(options);
                scheduler.set_peers_unsynced(link_is_down || is_shared);
            });
        }
    }

    fn publish(&self, state: &RegistryState) -> Arc<FleetSnapshot> {
        let snapshot = Arc::new(FleetSnapshot::of(state.members.clone(), Some(&self.snapshot())));
        self.snapshot.store(snapshot.clone());
        self.review_wanted.notify_one();
        self.published.notify_waiters();
        snapshot
    }
}

impl RegistryState {
    /// Returns the backends that have this name or URL.
    fn named(&self, name: &str) -> Vec<Arc<Backend>> {
        let known = || self.members.backends.iter().chain(&self.removed);
        let mut named: Vec<_> = known().filter(|backend| *backend.name == *name).cloned().collect();
        // A pod's name would parse as a host, so names come first.
        if named.is_empty()
            && let Ok(url) = name.parse::<BaseUrl>()
        {
            named.extend(known().filter(|backend| backend.url == url).cloned());
        }
        named
    }
}
