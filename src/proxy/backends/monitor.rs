//! The task that each backend has. It checks the backend's health, and beside that inspects its settings, so that a slow
//! inspection never holds up a health check. It only reports what it finds; the registry acts on that.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::health_check::{check_health_route, probe_engine_scheduler};
use super::inspect::inspect;
use super::measure::keep_fingerprinting;
use super::measure::keep_measuring_samplers;
use super::model_refresh::list_when_asked;
use super::outliers::{review_failures, watch_for_silence};
use super::registry::{BackendState, Stage};
use super::{Backend, BackendRegistry};
use crate::core::health::HealthEvent;
use crate::core::record::FindingCode;
use crate::proxy::net::NetError;

/// The pause between two inspections of a backend that is down.
const PAUSE_WHILE_DOWN: Duration = Duration::from_millis(500);
/// However many requests fail, inspections and health checks each stay this far apart.
pub const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// After this many failed inspections in a row, a healthy backend has the finding `settings_stale`.
const FAILURES_UNTIL_STALE: u32 = 3;

/// Runs until the backend has left the fleet and its last request has ended.
pub async fn monitor(registry: Arc<BackendRegistry>, backend: Arc<Backend>) {
    tokio::select! {
        biased;
        () = backend.wait_until(|state| state.stage == Stage::Gone) => {}
        _ = check_health_route(&registry, &backend) => {}
        _ = probe_engine_scheduler(&registry, &backend) => {}
        _ = keep_inspecting(&registry, &backend) => {}
        _ = keep_fingerprinting(&registry, &backend) => {}
        _ = list_when_asked(&registry, &backend) => {}
        _ = review_failures(&registry, &backend) => {}
        _ = watch_for_silence(&registry, &backend) => {}
        _ = keep_measuring_samplers(&registry, &backend) => {}
    }
}

/// The last inspection, whether or not it succeeded.
struct LastInspection {
    began: Instant,
    /// It is `None` if the last inspection was not this task's own.
    ended: Option<Instant>,
    /// The number of failures in a row.
    failures: u32,
}

async fn keep_inspecting(registry: &BackendRegistry, backend: &Backend) -> Infallible {
    // Backends that joined together would otherwise all be inspected at the same moment, for ever.
    let head_start = backend.state().pool.check_every.mul_f64(fastrand::f64() / 2.0);
    let now = Instant::now();
    let mut last =
        LastInspection { began: now.checked_sub(head_start).unwrap_or(now), ended: None, failures: 0 };
    let mut mismatches_seen_until = Duration::ZERO;
    loop {
        backend.wait_until(|state| state.stage == Stage::Installed).await;
        let due = next_inspection(backend, &backend.state(), &last);
        if timeout_at(due, backend.inspection_wanted.notified()).await.is_ok() {
            continue;
        }
        let _guard = backend.inspection_lock.lock().await;
        let state = backend.state();
        let was_up = state.health.status().is_up;
        let began = Instant::now();
        let restart_signs = backend.restart_signs.count();
        let uptime = registry.services.uptime();
        // What was learnt before may be kept only if the engine will show that it has not restarted since.
        let is_doubted = backend.history().has_mismatch_since(mismatches_seen_until)
            || !state.is_inspected_since(restart_signs)
                && state.inspection.as_ref().is_none_or(|inspection| inspection.start_marker.is_none());
        let previous = if was_up && !is_doubted { state.inspection.as_deref() } else { None };
        let client = backend.client(&registry.services, &state.pool);
        match inspect(&client, previous, state.inspection.as_deref()).await {
            Ok(inspection) => {
                last.failures = 0;
                mismatches_seen_until = uptime;
                registry.inspected(backend, &state.pool, inspection);
            }
            Err(error) => {
                last.failures = last.failures.saturating_add(1);
                report_failure(registry, backend, &error, last.failures);
                registry.inspection_failed(backend, restart_signs);
            }
        }
        last.began = began;
        last.ended = Some(Instant::now());
    }
}

fn next_inspection(backend: &Backend, state: &BackendState, last: &LastInspection) -> Instant {
    let after_pause = |pause| last.ended.map_or(last.began, |ended| ended + pause);
    let may_have_restarted =
        !state.is_inspected_since(backend.restart_signs.count()) && state.health.heeds_restart_signs();
    if state.health.status().is_up && !may_have_restarted {
        (last.began + state.pool.check_every).max(after_pause(SHORTEST_PAUSE))
    } else if last.failures == 0 {
        after_pause(SHORTEST_PAUSE)
    } else {
        after_pause(PAUSE_WHILE_DOWN.min(state.pool.check_every))
    }
}

fn report_failure(registry: &BackendRegistry, backend: &Backend, error: &NetError, failures: u32) {
    // An info route that is slow on a busy engine says nothing against the engine's health. Nor does one that is
    // slow while a paused engine loads its weights.
    if !backend.status().is_up || matches!(error, NetError::Connect(_)) {
        registry.report(backend, HealthEvent::InspectionFailed, Some(error));
    } else if failures >= FAILURES_UNTIL_STALE && !backend.status().is_paused {
        let message = format!(
            "its settings and counters cannot be read ({error}), so the last ones read stay in use and a \
             change would go unnoticed: check its info routes and /metrics"
        );
        registry.set_findings(backend, [(FindingCode::SettingsStale, Some(message))]);
    }
}
