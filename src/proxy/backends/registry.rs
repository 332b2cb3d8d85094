//! The one owner of backend state.

mod backend;
mod commit;
mod prepare;
mod snapshot;
mod weights;

use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

pub use self::backend::{Backend, BackendState, Stage};
pub use self::prepare::{PrepareError, follow_discovery};
pub use self::snapshot::FleetSnapshot;
use self::snapshot::Membership;
use super::inspect::Inspection;
use super::model_refresh::LastListing;
use super::peer_sync::PeerSync;
use super::scheduler::QueueTotals;
use crate::core::config::{BaseUrl, Config, Pool};
use crate::core::engine::Setting;
use crate::core::fleet::{ActiveConfig, BackendInfo, FindingUpdate, ModelList, WeightsState};
use crate::core::health::{HealthAction, HealthEvent, PauseState};
use crate::core::outlier::{FailureKind, OutlierDetector};
use crate::core::record::FindingCode;
use crate::core::sampling::Mismatch;
use crate::core::sync::lock;
use crate::proxy::net::NetError;
use crate::proxy::services::{Services, Subject};

/// The most models that the line about a backend's return names.
const MAX_LOGGED_MODELS: usize = 8;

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

/// What taking in an inspection means for the schedulers and the snapshot.
struct InspectionEffect {
    has_changed: bool,
    cache_is_lost: bool,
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

    /// Starts or ends the drain of the backends that have this name or URL, and returns them. Those that have left the
    /// fleet with requests open are returned too, unchanged.
    pub fn set_draining(&self, name: &str, is_draining: bool) -> Vec<Arc<Backend>> {
        let state = lock(&self.state);
        let named = state.named(name);
        for backend in named.iter().filter(|backend| backend.stage() == Stage::Installed) {
            if self.apply_event(backend, HealthEvent::Draining(is_draining), None) {
                self.show_drain(backend);
                state.members.tell_scheduler(backend);
                self.publish(&state).offer_to_the_queue(backend);
            }
        }
        named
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

    /// Applies an event to the backend's health. `error` is what caused the event, if anything did.
    pub fn report(&self, backend: &Backend, event: HealthEvent, error: Option<&NetError>) {
        let state = lock(&self.state);
        if self.apply_event(backend, event, error) && backend.stage() == Stage::Installed {
            state.members.tell_scheduler(backend);
            self.publish(&state);
        }
    }

    /// Takes in what the engine has said about a pause. Unless it `was_paused` when it was asked, an answer that it
    /// runs may be older than the pause, and does not end it.
    pub fn report_pause(&self, backend: &Backend, pause: PauseState, was_paused: bool) {
        let event = match pause {
            PauseState::Paused => HealthEvent::Paused,
            PauseState::Running if was_paused => HealthEvent::Resumed,
            PauseState::Running | PauseState::Unknown => return,
        };
        let state = lock(&self.state);
        let resumes = event == HealthEvent::Resumed && backend.status().is_paused;
        if resumes {
            // It may have other weights now, so requests wait for an inspection as they do after a restart.
            backend.suspect_restart();
        }
        if !self.apply_event(backend, event, None) || backend.stage() != Stage::Installed {
            return;
        }
        if resumes {
            backend.change_state(|state| state.epoch += 1);
            // By default, both engines clear their prefix cache for new weights and for sleep.
            state.members.tell_scheduler_of_cache(backend, true);
        } else if backend.in_flight() > 0 {
            // A weight update pauses a whole pool, and requests must not give up their work for another paused engine.
            for other in state.members.backends.iter().filter(|other| other.pool == backend.pool) {
                if other.status().takes_requests() {
                    other.request_pause_check();
                }
            }
        }
        state.members.tell_scheduler(backend);
        self.publish(&state);
    }

    /// Wakes the requests that wait for the answer to a probe of the engine's scheduler that began at this time.
    pub(super) fn scheduler_probe_ended(&self, backend: &Backend, began: Instant) {
        let _state = lock(&self.state);
        backend.change_state(|state| state.last_scheduler_probe = Some(began));
    }

    /// Wakes the requests that wait for a listing of the backend's models.
    pub(super) fn listing_ended(&self, backend: &Backend, listing: LastListing) {
        let _state = lock(&self.state);
        backend.change_state(|state| state.last_listing = Some(listing));
    }

    /// Takes in a list of models that differs from the one in `known` by its adapters alone. It is dropped if an
    /// inspection has found a change since.
    pub(super) fn adapters_changed(
        &self,
        backend: &Backend,
        known: &Arc<BackendInfo>,
        models: Arc<ModelList>,
        began: Instant,
    ) {
        let state = lock(&self.state);
        let before = backend.state();
        let Some(mut inspection) = before.inspection else { return };
        if before.stage != Stage::Installed || !Arc::ptr_eq(&inspection.info, known) {
            return;
        }
        let info = Arc::make_mut(&mut Arc::make_mut(&mut inspection).info);
        info.profile.models = Some(models);
        share_profile(info, &state.members.backends);
        backend.change_state(|state| {
            state.inspection = Some(inspection);
            state.adapters_listed = Some(began);
        });
        self.publish(&state).offer_to_the_queue(backend);
    }

    /// Wakes the requests that wait for the result of a health check that began at this time.
    pub(super) fn health_check_ended(&self, backend: &Backend, began: Instant) {
        let _state = lock(&self.state);
        backend.change_state(|state| state.last_check = Some(began));
    }

    /// Wakes the requests that wait for an inspection which began after this many signs of a restart.
    pub(super) fn inspection_failed(&self, backend: &Backend, restart_signs: u64) {
        let _state = lock(&self.state);
        backend.change_state(|state| state.failed_inspection_signs = restart_signs);
    }

    /// Takes in an inspection that was made under these settings of the pool. It is dropped if a reload or an outage has
    /// overtaken it.
    pub(super) fn inspected(&self, backend: &Backend, pool: &Arc<Pool>, inspection: Inspection) {
        let state = lock(&self.state);
        let probes = inspection.probe_requests();
        let before = backend.state();
        if before.stage == Stage::Installed
            && Arc::ptr_eq(&before.pool, pool)
            && !before.is_newer_than(&inspection)
        {
            let has_restarted = self.add_to_history(backend, &inspection);
            let effect = self.adopt(&state.members.backends, backend, inspection, has_restarted);
            state.members.tell_scheduler_of_cache(backend, effect.cache_is_lost);
            if effect.has_changed {
                state.members.tell_scheduler(backend);
                self.publish(&state).offer_to_the_queue(backend);
            }
        }
        // The probes ran after the counters were read, and will show in the next reading.
        self.account_for_probes(backend, probes);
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

    /// Returns whether the backend's status has changed.
    fn apply_event(&self, backend: &Backend, event: HealthEvent, error: Option<&NetError>) -> bool {
        let before = backend.status();
        let action = backend.change_state(|state| {
            let action = state.health.apply(event);
            let after = state.health.status();
            // Outages, pauses and drains are when weights are changed.
            let has_drain_ended = before.is_draining && !after.is_draining;
            if (before.is_up, before.is_paused) != (after.is_up, after.is_paused) || has_drain_ended {
                state.change_weights(WeightsState::forget);
            }
            action
        });
        let after = backend.status();
        if before.is_up && !after.is_up {
            backend.change_state(|state| state.went_down = Some(Instant::now()));
            backend.suspect_restart();
        }
        if (before.is_up, before.is_paused) != (after.is_up, after.is_paused) {
            self.forget_failures(backend);
        }
        if before.is_paused != after.is_paused {
            self.show_pause(backend);
        }
        match (action, error) {
            (HealthAction::CheckAgainNow, _) => backend.request_health_check(),
            (HealthAction::ReportDown, Some(error)) if backend.stage() == Stage::Installed => {
                let message = format!("it gets no requests until it answers again ({error})");
                self.write_findings(backend, [(FindingCode::BackendDown, Some(message))]);
            }
            _ => {}
        }
        after != before
    }

    /// An outage, a pause or a restart explains the failures around it, and may have mended their cause.
    fn forget_failures(&self, backend: &Backend) {
        if backend.stage() == Stage::Installed {
            self.outliers().reset(self.services.uptime(), backend.id, backend.pool.clone());
        }
    }

    fn show_drain(&self, backend: &Backend) {
        let message = "it gets no new requests until its drain is ended by DELETE /api/backends/NAME/drain";
        let message = backend.status().is_draining.then(|| message.to_owned());
        self.write_findings(backend, [(FindingCode::BackendDraining, message)]);
    }

    /// Makes the finding say whether the backend is paused.
    fn show_pause(&self, backend: &Backend) {
        let message =
            "it is asleep or paused, and gets no requests until it wakes; those with no other backend wait";
        if backend.stage() == Stage::Installed {
            let message = backend.status().is_paused.then(|| message.to_owned());
            self.write_findings(backend, [(FindingCode::BackendPaused, message)]);
        }
    }

    /// Returns whether the engine has restarted since the inspection before.
    fn add_to_history(&self, backend: &Backend, inspection: &Inspection) -> bool {
        let mut history = backend.history();
        history.ledger.set_peers_unsynced_until(self.peers.as_ref().map(PeerSync::unsynced_until));
        let now = self.services.uptime();
        let result = history.add_inspection(
            now,
            &inspection.info.running,
            inspection.counters,
            inspection.start_marker,
        );
        if let Some((queries, hits)) = result.cache_growth {
            let metrics = &self.services.metrics;
            metrics.count_engine_cache(&backend.pool, &backend.name, queries, hits);
            if !result.is_first_reading {
                metrics.count_watched_engine_cache(&backend.pool, &backend.name, queries, hits);
            }
        }
        result.has_restarted
    }

    /// Makes `inspection` the backend's latest, which brings the backend up. `fleet` has the backends to share memory with.
    fn adopt(
        &self,
        fleet: &[Arc<Backend>],
        backend: &Backend,
        mut inspection: Inspection,
        has_restarted: bool,
    ) -> InspectionEffect {
        let before = backend.state();
        let was_up = before.health.status().is_up;
        keep_newer_adapters(&mut inspection, &before);
        let has_same_info = before.info() == Some(&inspection.info);
        match before.info() {
            Some(info) if has_same_info => inspection.info = info.clone(),
            _ => share_profile(Arc::make_mut(&mut inspection.info), fleet),
        }
        let info = inspection.info.clone();
        let is_new_or_changed = has_restarted || !was_up || !has_same_info;
        // Without a marker either way, an outage may have been a restart.
        let cache_is_lost = has_restarted || !was_up && inspection.start_marker.is_none();
        let was_interrupted = backend.restart_signs.count() > inspection.restart_signs;
        let event = HealthEvent::Inspected {
            is_excluded: info.is_excluded_from(&before.pool),
            false_alarm: !is_new_or_changed && (was_interrupted || inspection.is_from_scratch),
        };
        // The end of a pause counts as a sign of a restart, so after a sign the pause may be over.
        let is_paused = inspection.is_paused && !(was_up && was_interrupted);
        let shows_no_start = inspection.start_marker.is_none();
        let may_have_restarted = has_restarted
            || shows_no_start && inspection.is_from_scratch && before.health.heeds_restart_signs();
        let runs_as_before = before.info().is_some_and(|known| {
            known.running == info.running && known.profile.has_settings(info.settings())
        });
        self.log_settings(backend, &inspection);
        backend.change_state(|state| {
            state.review_weights(&inspection, has_restarted);
            state.epoch += u64::from(may_have_restarted || !was_up || !runs_as_before);
            state.inspection = Some(Arc::new(inspection));
            state.health.apply(event);
            if is_paused {
                state.health.apply(HealthEvent::Paused);
            }
        });
        self.show_pause(backend);
        if has_restarted {
            self.forget_failures(backend);
        }
        if is_new_or_changed {
            log_return(backend, &info);
        }
        let mut history = backend.history();
        if cache_is_lost {
            history.forget_replies();
        }
        let updates = history.findings(self.services.uptime(), &info, &before.pool);
        drop(history);
        let recovered = [(FindingCode::BackendDown, None), (FindingCode::SettingsStale, None)];
        self.write_findings(backend, recovered.into_iter().chain(updates));
        InspectionEffect {
            has_changed: is_new_or_changed || backend.status() != before.health.status(),
            cache_is_lost,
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

/// An inspection reads the models first, so a listing that began after it may have found adapters that it lacks.
fn keep_newer_adapters(inspection: &mut Inspection, state: &BackendState) {
    if state.adapters_listed >= Some(inspection.began)
        && let Some(known) = state.info()
        && known.running.settings.get(&Setting::Model)
            == inspection.info.running.settings.get(&Setting::Model)
    {
        Arc::make_mut(&mut inspection.info).profile.models.clone_from(&known.profile.models);
    }
}

fn share_profile(info: &mut BackendInfo, fleet: &[Arc<Backend>]) {
    for other in fleet.iter().filter_map(|other| other.view().info) {
        info.profile.share_with(&other.profile);
        if info.profile == other.profile {
            return;
        }
    }
}

fn log_return(backend: &Backend, info: &BackendInfo) {
    let models = match &info.profile.models {
        Some(models) => models.names()[..models.names().len().min(MAX_LOGGED_MODELS)].join(", "),
        None => "models unknown".into(),
    };
    tracing::info!("backend {} is up: {}; {models}", backend.name, info.settings().dialect.engine);
}
