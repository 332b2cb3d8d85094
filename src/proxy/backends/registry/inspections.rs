//! The registry's steps for taking in what a monitor has read from its engine.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Backend, BackendRegistry, BackendState, Stage};
use crate::core::config::Pool;
use crate::core::engine::Setting;
use crate::core::fleet::{BackendInfo, ModelList};
use crate::core::health::HealthEvent;
use crate::core::record::FindingCode;
use crate::core::sync::lock;
use crate::proxy::backends::inspect::Inspection;
use crate::proxy::backends::model_refresh::LastListing;
use crate::proxy::backends::peer_sync::PeerSync;

/// The most models that the line about a backend's return names.
const MAX_LOGGED_MODELS: usize = 8;

/// What taking in an inspection means for the schedulers and the snapshot.
pub(super) struct InspectionEffect {
    pub has_changed: bool,
    pub cache_is_lost: bool,
}

impl BackendRegistry {
    /// Wakes the requests that wait for a listing of the backend's models.
    pub(in crate::proxy::backends) fn listing_ended(&self, backend: &Backend, listing: LastListing) {
        let _state = lock(&self.state);
        backend.change_state(|state| state.last_listing = Some(listing));
    }

    /// Takes in a list of models that differs from the one in `known` by its adapters alone. It is dropped if an
    /// inspection has found a change since.
    pub(in crate::proxy::backends) fn adapters_changed(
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

    /// Wakes the requests that wait for an inspection which began after this many signs of a restart.
    pub(in crate::proxy::backends) fn inspection_failed(&self, backend: &Backend, restart_signs: u64) {
        let _state = lock(&self.state);
        backend.change_state(|state| state.failed_inspection_signs = restart_signs);
    }

    /// Takes in an inspection that was made under these settings of the pool. It is dropped if a reload or an outage has
    /// overtaken it.
    pub(in crate::proxy::backends) fn inspected(
        &self,
        backend: &Backend,
        pool: &Arc<Pool>,
        inspection: Inspection,
    ) {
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

    /// Returns whether the engine has restarted since the inspection before.
    pub(super) fn add_to_history(&self, backend: &Backend, inspection: &Inspection) -> bool {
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
    pub(super) fn adopt(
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
