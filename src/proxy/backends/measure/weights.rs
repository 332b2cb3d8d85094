//! The part of a backend's monitor that decides when its weights are fingerprinted. It only reports what it finds; the
//! registry acts on that.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::MeasuringClient;
use super::fingerprint::{NoFingerprint, fingerprint};
use crate::core::fleet::Freshness;
use crate::core::routing::BackendLoad;
use crate::proxy::backends::{Backend, BackendRegistry, BackendState, Stage};

/// Weights that give no sign of a change are checked once in so many of the pool's `measure_every`.
const ROUNDS_BETWEEN_CHECKS: f64 = 2.5;
/// Doubts can come all the time, so a fingerprint for one waits this share of `measure_every` after the last.
const ROUNDS_AFTER_DOUBT: f64 = 0.25;
/// Under load, a check without a reason waits this many times as long as the last took, so that it costs a slow engine
/// no larger share of its time than a fast one.
const PAUSE_PER_DURATION: u32 = 300;
/// The pause after an attempt that came to nothing. It doubles each time, up to [`LONGEST_PAUSE`].
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(250);
/// After this many such attempts in a row, the cause is taken to last.
const ATTEMPTS_UNTIL_LASTING: u32 = 3;

/// Runs for as long as the backend's monitor does.
pub async fn keep_fingerprinting(registry: &Arc<BackendRegistry>, backend: &Arc<Backend>) -> Infallible {
    let mut last_ended = Instant::now();
    let mut last_duration = Duration::ZERO;
    let mut epoch = 0;
    let mut failures: u32 = 0;
    loop {
        backend.wait_until(can_be_fingerprinted).await;
        let state = backend.state();
        if epoch != state.weights.epoch() {
            (epoch, failures) = (state.weights.epoch(), 0);
        }
        let freshness = state.weights.freshness();
        let due = last_ended + pause(&state, failures);
        let has_news = |now: &BackendState| {
            is_overtaken(now, &state) || now.weights.freshness() != freshness || now.pool != state.pool
        };
        if timeout_at(due, backend.wait_until(has_news)).await.is_ok() {
            continue;
        }
        if freshness == Freshness::Current && failures == 0 {
            let affordable = last_ended + last_duration * PAUSE_PER_DURATION;
            let is_nearly_idle = |load: BackendLoad| !load.has_waiters && load.sequences <= 1;
            tokio::select! {
                biased;
                () = backend.wait_until(has_news) => continue,
                _ = timeout_at(affordable, wait_for_load(registry, backend, is_nearly_idle)) => {}
            }
        }
        let attempt = async {
            // Weights that are not known cannot wait, because requests may be waiting for them.
            if freshness != Freshness::Unknown {
                let has_room = |load: BackendLoad| {
                    !load.has_waiters && load.places.is_none_or(|places| load.sequences < places)
                };
                timeout(state.pool.measure_every, wait_for_load(registry, backend, has_room)).await.ok();
            }
            let (client, info) = (MeasuringClient::of(registry, backend, &state)?, state.info()?);
            let began = Instant::now();
            tokio::select! {
                biased;
                never = keep_other_measurements_off(backend) => match never {},
                attempt = fingerprint(&client, info) => Some((attempt, began.elapsed())),
            }
        };
        let attempt = tokio::select! {
            biased;
            () = backend.wait_until(|now| is_overtaken(now, &state)) => None,
            attempt = attempt => attempt,
        };
        last_ended = Instant::now();
        let Some((attempt, duration)) = attempt else { continue };
        last_duration = duration;
        let has_failed = matches!(attempt.result, Err(NoFingerprint::Failed(_)));
        let is_last_try = failures.saturating_add(1) >= ATTEMPTS_UNTIL_LASTING;
        let was_taken_in = registry.fingerprinted(backend, epoch, attempt, is_last_try);
        // An engine that answers, however noisily, is asked again only at the usual time.
        failures = if was_taken_in && !has_failed { 0 } else { failures.saturating_add(1) };
    }
}

/// A backend that is excluded is fingerprinted too, since that is how it comes back.
fn can_be_fingerprinted(state: &BackendState) -> bool {
    let status = state.health.status();
    state.stage == Stage::Installed
        && state.pool.measure
        && status.is_up
        && !status.is_paused
        && !status.is_draining
}

/// Returns whether a fingerprint that began in the state `then` should be given up.
fn is_overtaken(now: &BackendState, then: &BackendState) -> bool {
    !can_be_fingerprinted(now) || now.weights.epoch() != then.weights.epoch()
}

fn pause(state: &BackendState, failures: u32) -> Duration {
    if failures > 0 {
        return FIRST_PAUSE.saturating_mul(2u32.saturating_pow(failures - 1)).min(LONGEST_PAUSE);
    }
    match state.weights.freshness() {
        Freshness::Unknown => Duration::ZERO,
        Freshness::Doubted => state.pool.measure_every.mul_f64(ROUNDS_AFTER_DOUBT),
        // Backends that joined together would otherwise all be asked at the same moment, for ever.
        Freshness::Current => {
            state.pool.measure_every.mul_f64(ROUNDS_BETWEEN_CHECKS * (1.0 - fastrand::f64() / 4.0))
        }
    }
}

async fn wait_for_load(registry: &BackendRegistry, backend: &Backend, suits: fn(BackendLoad) -> bool) {
    while !suits(registry.snapshot().load_of(backend)) {
        sleep(LOOK_FOR_ROOM_EVERY).await;
    }
}

/// The fingerprint does not wait for a request that is open already, which may generate for a long time.
async fn keep_other_measurements_off(backend: &Backend) -> Infallible {
    let _turn = backend.measurement_lock.lock().await;
    std::future::pending().await
}
