//! The registry's steps for what is known of a backend's weights and settings, and the lines that they leave in the log.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Backend, BackendRegistry, BackendState, RegistryState, Stage};
use crate::core::config::Pool;
use crate::core::fleet::{PoolWeights, WeightsState};
use crate::core::health::HealthEvent;
use crate::core::measure::weights::{
    Baseline, Fingerprint, WeightsComparison, WeightsResult, WeightsVerdict,
};
use crate::core::record::{LogEntry, MeasurementRecord, Time, clip};
use crate::core::sync::lock;
use crate::proxy::backends::inspect::Inspection;
use crate::proxy::backends::measure::{Fingerprinting, NoFingerprint};

impl BackendRegistry {
    /// Takes in an attempt that began in this epoch of the backend's weights, and returns whether it did. One that came
    /// to nothing, and might not the next time, counts only if it `is_last_try`.
    pub(in crate::proxy::backends) fn fingerprinted(
        &self,
        backend: &Backend,
        epoch: u64,
        attempt: Fingerprinting,
        is_last_try: bool,
    ) -> bool {
        let state = lock(&self.state);
        let before = backend.state();
        if before.stage != Stage::Installed || !before.pool.measure || before.weights.epoch() != epoch {
            return false;
        }
        let Fingerprinting { id, requests, system_fingerprint, result } = attempt;
        let sample = result.as_ref().ok();
        let served_model = sample.map(|sample| sample.served_model.clone());
        let is_too_noisy = sample.is_some_and(|sample| sample.fingerprint.is_too_noisy());
        let mut line = WeightsResult {
            verdict: WeightsVerdict::TooLittleEvidence,
            id: None,
            requests,
            noise: sample.map(|sample| sample.fingerprint.noise()),
            compared: Vec::new(),
            system_fingerprint,
            message: String::new(),
        };
        let mut weights = WeightsState::clone(&before.weights);
        let now = self.services.uptime();
        match result.map(|sample| weights.add(now, sample, &before.pool, &named_weights(&state))) {
            Ok(Ok(())) => {}
            Ok(Err(_)) | Err(NoFingerprint::Failed(_)) if !is_last_try => return false,
            Ok(Err(too_noisy)) => {
                line.message = too_noisy.to_string();
                weights.set_unobservable(line.message.clone());
            }
            Err(failed @ NoFingerprint::Failed(_)) => {
                line.message = failed.to_string();
                weights.set_failing(line.message.clone());
            }
            Err(NoFingerprint::NotObservable(why)) => {
                (line.verdict, line.message) = (WeightsVerdict::NotObservable, why.clone());
                weights.set_unobservable(why);
            }
        }
        backend.change_state(|it| it.change_weights(|known| *known = weights));
        if line.message.is_empty() {
            self.judge(&state, backend, &before, &mut line);
        }
        if is_too_noisy && matches!(line.verdict, WeightsVerdict::First | WeightsVerdict::Consistent) {
            line.verdict = WeightsVerdict::TooLittleEvidence;
        }
        self.log_weights(backend, id, served_model, line);
        if backend.status() == before.health.status() {
            self.review_wanted.notify_one();
        } else {
            state.members.tell_scheduler(backend);
            self.publish(&state).offer_to_the_queue(backend);
        }
        true
    }

    /// Takes the `system_fingerprint` of a chat completion. Another one than before is a reason to check the weights.
    pub(in crate::proxy::backends) fn saw_system_fingerprint(&self, backend: &Backend, seen: &str) {
        let seen = clip(seen);
        let before = backend.history().system_fingerprint.replace(seen.clone());
        if before.is_some_and(|before| before != seen) {
            self.if_installed(backend, || backend.change_state(|it| it.change_weights(WeightsState::doubt)));
        }
    }

    /// Fills in `line` for the fingerprint that the backend has just got.
    fn judge(
        &self,
        state: &RegistryState,
        backend: &Backend,
        before: &BackendState,
        line: &mut WeightsResult,
    ) {
        let weights = backend.state().weights;
        let config = self.snapshot().config().clone();
        let group = config.weights_group(&backend.pool);
        let in_pool =
            state.members.backends.iter().filter(|other| config.weights_group(&other.pool) == group);
        let peers: Vec<_> = in_pool.map(|other| (other, other.state().weights)).collect();
        let pool_weights: PoolWeights =
            peers.iter().map(|(other, weights)| (&*other.name, &**weights)).collect();
        line.id = weights.id().map(|id| id.to_string());
        line.compared =
            weights.comparisons(self.services.uptime(), &backend.name, &before.pool, &pool_weights);
        let raises_finding = line.compared.iter().any(WeightsComparison::differs);

        let last = before.weights.named_by();
        let against_last = last.and_then(|last| weights.compare(Baseline::Past, last));
        let has_changed = against_last.as_ref().is_some_and(WeightsComparison::differs);
        line.compared.extend(against_last.filter(|comparison| !line.compared.contains(comparison)));
        line.verdict = match (raises_finding, has_changed) {
            (true, _) => WeightsVerdict::Differs,
            (false, true) => WeightsVerdict::Changed,
            (false, false) if line.compared.is_empty() => WeightsVerdict::First,
            (false, false) => WeightsVerdict::Consistent,
        };
        line.message = WeightsComparison::summary(&line.compared);
        if has_changed {
            // An update in place gives no sign, and has probably reached the backends that had the same weights.
            let had_same = |other: &WeightsState| other.id().is_some() && other.named_by() == last;
            for (other, _) in peers.iter().filter(|(_, weights)| had_same(weights)) {
                other.change_state(|it| it.change_weights(WeightsState::doubt));
            }
        }
    }

    fn log_weights(
        &self,
        backend: &Backend,
        id: String,
        served_model: Option<String>,
        mut result: WeightsResult,
    ) {
        let mut history = backend.history();
        let last = history.weights_measurement.take().and_then(|last| last.weights);
        let last_marker = last.as_ref().and_then(|last| last.system_fingerprint.as_ref());
        if let Some((was, is)) = last_marker.zip(result.system_fingerprint.as_ref())
            && was != is
        {
            result.message += &format!("; its system_fingerprint was {was}, and is {is}");
        }
        // An engine that is never asked would fill the log with one line.
        let is_repeat = result.requests == 0 && last.as_ref() == Some(&result);
        let verdict = result.verdict;
        let record = MeasurementRecord {
            time: Time(Timestamp::now()),
            id,
            pool: backend.pool.to_string(),
            backend: backend.name.to_string(),
            served_model,
            mode: None,
            arms: Vec::new(),
            sampler: None,
            weights: Some(result),
        };
        history.weights_measurement = Some(record.clone());
        drop(history);
        if !is_repeat {
            self.services.metrics.count_measurement(&backend.pool, "weights", verdict.into());
            self.services.audit.write(LogEntry::Measurement(Box::new(record)));
        }
    }

    /// Writes what the id of the backend's settings stands for, if that is due. This comes before any request can name it.
    pub(super) fn log_settings(&self, backend: &Backend, inspection: &Inspection) {
        let (id, info) = (inspection.settings_id, &inspection.info);
        if backend.history().settings_are_due(self.services.uptime(), id) {
            self.services.audit.write(LogEntry::Settings {
                time: Time(Timestamp::now()),
                id,
                pool: backend.pool.to_string(),
                backend: backend.name.to_string(),
                values: info
                    .running
                    .settings
                    .iter()
                    .map(|(name, value)| (name.to_string(), value.clone()))
                    .collect(),
            });
        }
    }
}

impl BackendState {
    /// Decides what still holds of the weights, before `inspection` becomes the latest.
    pub(super) fn review_weights(&mut self, inspection: &Inspection, has_restarted: bool) {
        let Some(last) = &self.inspection else { return self.change_weights(WeightsState::forget) };
        // A reload's inspection does not look for a restart in the counters, so the markers are compared here too.
        let has_other_start =
            last.start_marker.zip(inspection.start_marker).is_some_and(|(old, new)| old != new);
        if has_restarted || has_other_start || inspection.names_other_weights_than(last) {
            self.change_weights(WeightsState::forget);
        } else if inspection.settings_id != last.settings_id
            || inspection.start_marker.is_none() && inspection.restart_signs > last.restart_signs
        {
            self.change_weights(WeightsState::doubt);
        }
    }

    /// Gives the backend new settings of its pool.
    pub(super) fn set_pool(&mut self, pool: Arc<Pool>) {
        let old = std::mem::replace(&mut self.pool, pool.clone());
        self.change_weights(|weights| {
            if !pool.measure {
                weights.clear();
            } else if old.expected_weights != pool.expected_weights || old.authorization != pool.authorization
            {
                weights.doubt();
            }
        });
    }

    /// An operator who reloads may have mended the weights of an excluded backend in place, which gives no sign.
    pub(super) fn accept_weights(&mut self) {
        let is_excluded = self.weights.is_excluded_from(&self.pool);
        self.change_weights(|weights| {
            weights.accept_changes();
            if is_excluded {
                weights.doubt();
            }
        });
    }

    /// Changes what is known of the weights, and keeps the backend's health in step with that and with its pool.
    pub(super) fn change_weights(&mut self, change: impl FnOnce(&mut WeightsState)) {
        change(Arc::make_mut(&mut self.weights));
        self.health.apply(HealthEvent::WeightsJudged {
            is_excluded: self.weights.is_excluded_from(&self.pool),
            awaits_comparison: self.weights.awaits_comparison(&self.pool),
        });
    }
}

/// Returns the fingerprints that name the fleet's weights, each once.
fn named_weights(state: &RegistryState) -> Vec<Arc<Fingerprint>> {
    let mut distinct: Vec<Arc<Fingerprint>> = Vec::new();
    for backend in &state.members.backends {
        if let Some(named_by) = backend.state().weights.named_by()
            && distinct.iter().all(|known| known.id() != named_by.id())
        {
            distinct.push(named_by.clone());
        }
    }
    distinct
}
