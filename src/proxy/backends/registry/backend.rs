//! One backend, as requests and its monitor share it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use prometheus::IntGauge;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use crate::core::config::{BaseUrl, Pool};
use crate::core::fleet::{BackendHistory, BackendInfo, BackendView, WeightsState};
use crate::core::health::{HealthState, HealthStatus, PauseSign};
use crate::core::journal::BackendIds;
use crate::core::routing::{BackendId, Placement};
use crate::core::sync::lock;
use crate::proxy::backends::inspect::Inspection;
use crate::proxy::backends::model_refresh::LastListing;
use crate::proxy::backends::{EngineClient, PoolMember};
use crate::proxy::net::RestartSigns;
use crate::proxy::services::{Services, Subject};

/// How long a failed request waits for the health check that it has prompted.
const RECHECK_WAIT: Duration = Duration::from_secs(1);

/// One engine in one pool, from the moment it joins until its last request has ended. A reload that changes its pool's
/// settings keeps this object.
///
/// Only the registry writes its [`BackendState`]. The other fields are evidence and wake-up calls, which anyone may add to.
pub struct Backend {
    pub id: BackendId,
    pub pool: Arc<str>,
    /// Its name in records, metrics and findings.
    pub name: Arc<str>,
    pub url: BaseUrl,
    state: Mutex<BackendState>,
    state_changed: Notify,
    history: Mutex<BackendHistory>,
    /// Dropped connections, outages and mismatches count here. What an inspection read holds until the next of them.
    pub restart_signs: Arc<RestartSigns>,
    /// It grows while replies bring output.
    output_count: AtomicU64,
    /// The requests that the engine is working on.
    in_flight: AtomicUsize,
    in_flight_gauge: IntGauge,
    /// The leases that exist, those of replies that the client is still reading included.
    leases: AtomicUsize,
    pub(in crate::proxy::backends) health_check_wanted: Notify,
    pub(in crate::proxy::backends) scheduler_probe_wanted: Notify,
    pub(in crate::proxy::backends) inspection_wanted: Notify,
    pub(in crate::proxy::backends) listing_wanted: Notify,
    /// A reload inspects the backend too, and the engine must not count its probes before the history has them.
    pub(in crate::proxy::backends) inspection_lock: tokio::sync::Mutex<()>,
    /// A measurement holds it while it sends, so that a backend gets one such request at a time.
    pub(in crate::proxy::backends) measurement_lock: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
pub struct BackendState {
    pub stage: Stage,
    /// Its pool's settings, without the list of backends.
    pub pool: Arc<Pool>,
    pub health: HealthState,
    /// The last inspection that succeeded.
    pub inspection: Option<Arc<Inspection>>,
    /// It grows when the engine comes up, may have restarted, wakes or changes its settings. What was measured of the
    /// engine holds only for one epoch.
    pub epoch: u64,
    pub weights: Arc<WeightsState>,
    /// How many signs of a restart had been counted when the last inspection that failed began.
    pub failed_inspection_signs: u64,
    /// When the backend was last taken out.
    pub went_down: Option<Instant>,
    /// When the last health check that has ended began.
    pub last_check: Option<Instant>,
    /// The same, for a probe of the engine's scheduler.
    pub last_scheduler_probe: Option<Instant>,
    /// The last time that its models were read apart from an inspection.
    pub last_listing: Option<LastListing>,
    /// When the last such listing began that found other adapters.
    pub adapters_listed: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Installed,
    /// It has left the fleet, and still has requests open. It may come back.
    Removed,
    Gone,
}

impl Backend {
    pub(super) fn new(
        pool_name: &str,
        member: PoolMember,
        pool: Arc<Pool>,
        restart_signs: Arc<RestartSigns>,
        services: &Services,
    ) -> Self {
        let state = BackendState {
            stage: Stage::Installed,
            pool,
            health: HealthState::default(),
            inspection: None,
            weights: Arc::default(),
            epoch: 0,
            failed_inspection_signs: 0,
            went_down: None,
            last_check: None,
            last_scheduler_probe: None,
            last_listing: None,
            adapters_listed: None,
        };
        Self {
            id: member.id(),
            pool: pool_name.into(),
            in_flight_gauge: services.metrics.in_flight(pool_name, &member.name),
            name: member.name.into(),
            url: member.url,
            state: Mutex::new(state),
            state_changed: Notify::new(),
            history: Mutex::default(),
            restart_signs,
            output_count: AtomicU64::new(0),
            in_flight: AtomicUsize::new(0),
            leases: AtomicUsize::new(0),
            health_check_wanted: Notify::new(),
            scheduler_probe_wanted: Notify::new(),
            inspection_wanted: Notify::new(),
            listing_wanted: Notify::new(),
            inspection_lock: tokio::sync::Mutex::default(),
            measurement_lock: tokio::sync::Mutex::default(),
        }
    }

    pub fn state(&self) -> BackendState {
        lock(&self.state).clone()
    }

    pub fn status(&self) -> HealthStatus {
        lock(&self.state).health.status()
    }

    pub fn stage(&self) -> Stage {
        lock(&self.state).stage
    }

    pub fn view(&self) -> BackendView {
        let state = lock(&self.state);
        BackendView {
            id: self.id,
            pool: self.pool.clone(),
            name: self.name.clone(),
            status: state.health.status(),
            info: state.info().cloned(),
        }
    }

    pub fn history(&self) -> MutexGuard<'_, BackendHistory> {
        lock(&self.history)
    }

    pub fn subject(&self) -> Subject {
        Subject::Backend { pool: self.pool.clone(), name: self.name.clone() }
    }

    /// Returns a client for the gateway's own requests to the engine, under these settings of its pool.
    pub fn client<'a>(&'a self, services: &'a Services, pool: &'a Pool) -> EngineClient<'a> {
        EngineClient {
            transport: &*services.transport,
            url: &self.url,
            pool,
            restart_signs: &self.restart_signs,
        }
    }

    /// Brings the next health check forward.
    pub fn request_health_check(&self) {
        self.health_check_wanted.notify_one();
    }

    /// The engine may have restarted, so what was read of it no longer holds until it has been inspected again.
    pub fn suspect_restart(&self) {
        self.restart_signs.add();
        self.inspection_wanted.notify_one();
    }

    /// Returns whether a health check, made now, takes the backend out.
    pub async fn recheck_is_down(&self) -> bool {
        let asked = Instant::now();
        self.request_health_check();
        timeout(RECHECK_WAIT, self.wait_until(|state| state.last_check >= Some(asked))).await.ok();
        !self.status().is_up
    }

    /// Brings forward the check that would show a pause or its end, and returns which that is.
    pub(super) fn request_pause_check(&self) -> Option<PauseSign> {
        let sign = PauseSign::of(self.view().info?.running.family)?;
        match sign {
            PauseSign::SchedulerRoute(_) => self.scheduler_probe_wanted.notify_one(),
            PauseSign::LivenessRoute(_) => self.request_health_check(),
        }
        Some(sign)
    }

    /// Returns whether the engine is known to be paused, or says so when it is asked now.
    pub async fn recheck_is_paused(&self) -> bool {
        let asked = Instant::now();
        let Some(sign) = self.request_pause_check() else { return false };
        let is_known = |state: &BackendState| {
            let last_asked = match sign {
                PauseSign::SchedulerRoute(_) => state.last_scheduler_probe,
                PauseSign::LivenessRoute(_) => state.last_check,
            };
            state.health.status().is_paused || last_asked >= Some(asked)
        };
        timeout(RECHECK_WAIT, self.wait_until(is_known)).await.ok();
        self.status().is_paused
    }

    /// Returns whether there is a sign of a restart that an inspection has yet to answer, and requests should wait for that.
    pub fn awaits_inspection(&self) -> bool {
        lock(&self.state).awaits_inspection(self.restart_signs.count())
    }

    /// Waits until an inspection has answered the signs so far, or until the deadline.
    pub async fn wait_for_inspection(&self, deadline: Instant) {
        let signs = self.restart_signs.count();
        self.inspection_wanted.notify_one();
        timeout_at(deadline, self.wait_until(|state| !state.awaits_inspection(signs))).await.ok();
    }

    pub fn note_output(&self) {
        self.output_count.fetch_add(1, Ordering::Relaxed);
    }

    pub fn output_count(&self) -> u64 {
        self.output_count.load(Ordering::Relaxed)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Relaxed)
    }

    pub(in crate::proxy::backends) fn lease_started(&self) {
        self.leases.fetch_add(1, Ordering::SeqCst);
        self.in_flight.fetch_add(1, Ordering::Relaxed);
        self.in_flight_gauge.inc();
    }

    pub(in crate::proxy::backends) fn engine_finished(&self) {
        self.in_flight.fetch_sub(1, Ordering::Relaxed);
        self.in_flight_gauge.dec();
    }

    /// Returns whether that was the last lease.
    pub(in crate::proxy::backends) fn lease_ended(&self) -> bool {
        self.leases.fetch_sub(1, Ordering::SeqCst) == 1
    }

    pub(super) fn has_leases(&self) -> bool {
        self.leases.load(Ordering::SeqCst) > 0
    }

    pub(in crate::proxy::backends) async fn wait_until(&self, holds: impl Fn(&BackendState) -> bool) {
        loop {
            let changed = self.state_changed.notified();
            if holds(&lock(&self.state)) {
                return;
            }
            changed.await;
        }
    }

    /// The caller holds the registry's lock.
    pub(super) fn change_state<T>(&self, change: impl FnOnce(&mut BackendState) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.state_changed.notify_waiters();
        result
    }
}

impl BackendState {
    pub fn info(&self) -> Option<&Arc<BackendInfo>> {
        self.inspection.as_ref().map(|inspection| &inspection.info)
    }

    /// Returns the ids of the settings and the weights, as far as they are known.
    pub fn ids(&self) -> BackendIds {
        BackendIds { settings: self.inspection.as_ref().map(|it| it.settings_id), weights: self.weights.id() }
    }

    pub fn takes_requests(&self) -> bool {
        self.stage == Stage::Installed && self.health.status().takes_requests()
    }

    /// Returns whether the backend takes such a request, and has the rank that the scheduler chose.
    pub fn can_take(&self, placement: &Placement, ignores_pause: bool) -> bool {
        let ranks = self.info().map_or(0, |info| info.ranks);
        let is_open = self.takes_requests() || ignores_pause && self.health.status().is_in_service();
        is_open && placement.rank.is_none_or(|rank| usize::from(rank) < ranks)
    }

    /// Returns whether the backend is draining, and would take requests otherwise.
    pub fn is_only_draining(&self) -> bool {
        let status = self.health.status();
        status.is_draining && HealthStatus { is_draining: false, ..status }.takes_requests()
    }

    /// An inspection that has failed ends the wait too, or a slow info route would hold up every request.
    fn awaits_inspection(&self, restart_signs: u64) -> bool {
        !self.is_inspected_since(restart_signs)
            && self.failed_inspection_signs < restart_signs
            && self.takes_requests()
            && self.health.heeds_restart_signs()
    }

    /// Returns whether the backend has been inspected or taken out since `inspection` began.
    pub(super) fn is_newer_than(&self, inspection: &Inspection) -> bool {
        let last_inspected = self.inspection.as_ref().map(|last| last.began);
        last_inspected.max(self.went_down) > Some(inspection.began)
    }

    /// Returns whether the last inspection began after this many signs of a restart had been counted.
    pub fn is_inspected_since(&self, restart_signs: u64) -> bool {
        self.inspection.as_ref().is_some_and(|inspection| inspection.restart_signs >= restart_signs)
    }
}
