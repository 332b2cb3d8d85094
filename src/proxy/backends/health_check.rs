//! Asks a backend whether it still answers and still generates. [`crate::core::health`] decides what the answers mean.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::monitor::SHORTEST_PAUSE;
use super::{Backend, BackendRegistry, EngineClient};
use crate::core::engine::EngineFamily;
use crate::core::health::{
    CheckResult, HealthEvent, Liveness, PauseSign, PauseState, SLOW_AFTER, STOPPED_AFTER,
};
use crate::proxy::net::{FetchedReply, NetError};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Requests may be waiting for a paused engine, and it has nothing else to do.
const CHECK_WHILE_PAUSED: Duration = Duration::from_millis(250);
/// How long a backend may have requests and show no output before its scheduler is asked.
const PROBE_AFTER: Duration = Duration::from_secs(3);
/// The scheduler's answer waits for the end of a step, so it gets more time than the health route.
const PROBE_IS_SLOW_AFTER: Duration = Duration::from_secs(3);
/// This is over the 20 s after which vLLM gives up on the probe by itself.
const PROBE_DEADLINE: Duration = Duration::from_secs(30);

/// Notices whether a backend's replies bring output.
struct OutputWatch<'b> {
    backend: &'b Backend,
    last_count: u64,
}

pub async fn check_health_route(registry: &BackendRegistry, backend: &Backend) -> Infallible {
    let mut output = OutputWatch::new(backend);
    let mut last_ended = Instant::now();
    loop {
        let began = Instant::now();
        let state = backend.state();
        let status = state.health.status();
        if let Some(info) = state.info() {
            let client = backend.client(&registry.services, &state.pool);
            let mut check = pin!(client.check_health(info.running.family, status.is_up));
            let checked = match timeout(SLOW_AFTER, &mut check).await {
                Ok(checked) => checked,
                Err(_) => {
                    if !output.has_grown() {
                        registry.report(backend, HealthEvent::Degraded, None);
                    }
                    check.await
                }
            };
            let elapsed = last_ended.elapsed().min(began.elapsed() + CHECK_EVERY);
            last_ended = Instant::now();
            let event =
                HealthEvent::Checked { result: result_of(&checked), had_output: output.has_grown(), elapsed };
            registry.report(backend, event, checked.as_ref().err());
            if let Ok(pause) = checked {
                registry.report_pause(backend, pause, status.is_paused);
            }
            if !state.is_inspected_since(backend.restart_signs.count()) {
                backend.inspection_wanted.notify_one();
            }
        }
        registry.health_check_ended(backend, began);
        sleep(SHORTEST_PAUSE).await;
        let pause = check_interval(backend).min(state.pool.check_every).saturating_sub(began.elapsed());
        timeout(pause, backend.health_check_wanted.notified()).await.ok();
    }
}

fn check_interval(backend: &Backend) -> Duration {
    if backend.status().is_paused { CHECK_WHILE_PAUSED } else { CHECK_EVERY }
}

fn result_of(checked: &Result<PauseState, NetError>) -> CheckResult {
    match checked {
        // The gateway's own lack of file descriptors says nothing against the backend.
        Ok(_) | Err(NetError::Exhausted(_)) => CheckResult::Passed,
        Err(NetError::Timeout(_) | NetError::Unreachable(_)) => CheckResult::Silent,
        Err(NetError::Broken(_) | NetError::Malformed(_)) => CheckResult::Broken,
        Err(NetError::Connect(_) | NetError::Withheld(_) | NetError::TooLarge | NetError::Unhealthy(..)) => {
            CheckResult::Failed
        }
    }
}

/// The health routes of vLLM and SGLang answer even while the engine's scheduler hangs. So when a backend has requests
/// and gives no output, this asks the scheduler itself.
///
/// Where only the scheduler shows a pause, it is also asked during one, when a request wants to know, and after each
/// `check_every` without output.
pub async fn probe_engine_scheduler(registry: &BackendRegistry, backend: &Backend) -> Infallible {
    let mut output = OutputWatch::new(backend);
    let mut last_heard = Instant::now();
    let mut last_idle = Instant::now();
    loop {
        let is_wanted =
            timeout(check_interval(backend), backend.scheduler_probe_wanted.notified()).await.is_ok();
        let began = Instant::now();
        if output.has_grown() {
            last_heard = began;
        }
        if backend.in_flight() == 0 {
            last_idle = began;
        }
        let state = backend.state();
        let status = state.health.status();
        let Some(family) = state.info().map(|info| info.running.family) else { continue };
        let Some(path) = scheduler_route(family) else { continue };
        let shows_pause = PauseSign::of(family) == Some(PauseSign::SchedulerRoute(path));
        let may_hang = last_heard.max(last_idle).elapsed() >= PROBE_AFTER;
        let may_be_paused =
            status.is_paused || last_heard.elapsed() >= state.pool.check_every.max(PROBE_AFTER);
        if !(may_hang || shows_pause && (is_wanted || status.is_up && may_be_paused)) {
            continue;
        }
        let client = backend.client(&registry.services, &state.pool);
        let reply = tokio::select! {
            biased;
            reply = wait_for_scheduler(&client, path) => reply,
            () = report_silence_until_output(registry, &mut output) => None,
        };
        registry.report(backend, HealthEvent::SchedulerProbed(Liveness::Responsive), None);
        if shows_pause && let Some(reply) = reply {
            registry.report_pause(
                backend,
                read_pause(&client, &reply, status.is_paused).await,
                status.is_paused,
            );
        }
        registry.scheduler_probe_ended(backend, began);
        last_heard = Instant::now();
        // Requests can ask for a probe, and must not set its rate.
        sleep(CHECK_WHILE_PAUSED).await;
    }
}

/// Any answer in time will do: an older release lacks the route, and a paused engine says so at once.
async fn wait_for_scheduler(client: &EngineClient<'_>, path: &str) -> Option<FetchedReply> {
    loop {
        let asked = Instant::now();
        let fetched = client.fetch(path, None, PROBE_DEADLINE).await;
        let has_timed_out = match &fetched {
            Ok(reply) => reply.status.is_server_error() && asked.elapsed() > STOPPED_AFTER,
            Err(error) => matches!(error, NetError::Timeout(_)),
        };
        if !has_timed_out {
            return fetched.ok();
        }
    }
}

async fn report_silence_until_output(registry: &BackendRegistry, output: &mut OutputWatch<'_>) {
    let backend = output.backend;
    let report = |liveness| registry.report(backend, HealthEvent::SchedulerProbed(liveness), None);
    let asked = Instant::now();
    loop {
        sleep(CHECK_EVERY).await;
        if output.has_grown() {
            return;
        }
        if asked.elapsed() >= STOPPED_AFTER {
            report(Liveness::Stopped);
        } else if asked.elapsed() >= PROBE_IS_SLOW_AFTER {
            report(Liveness::Slow);
        }
    }
}

/// An older release lacks the scheduler's route, and shows the end of its sleep only in its metrics.
async fn read_pause(client: &EngineClient<'_>, reply: &FetchedReply, is_paused: bool) -> PauseState {
    if !(is_paused && reply.status.is_client_error()) {
        return PauseState::in_scheduler_reply(reply.status, &reply.body);
    }
    match client.get("/metrics").await {
        Ok(scrape) if !scrape.status.is_server_error() => {
            PauseState::in_scrape(&String::from_utf8_lossy(&scrape.body))
        }
        _ => PauseState::Unknown,
    }
}

/// Returns a route that the engine's scheduler answers between two steps, and that adds no work to a busy engine.
fn scheduler_route(family: EngineFamily) -> Option<&'static str> {
    match family {
        EngineFamily::Vllm => Some("/health_generate"),
        // On 1.0.1, a `/health_generate` that waits for 20 s makes `/ready` fail until another one succeeds.
        EngineFamily::Sglang => Some("/server_info"),
        EngineFamily::LlamaCpp | EngineFamily::Openai => None,
    }
}

impl<'b> OutputWatch<'b> {
    fn new(backend: &'b Backend) -> Self {
        Self { backend, last_count: backend.output_count() }
    }

    /// Returns whether there has been output since the last call.
    fn has_grown(&mut self) -> bool {
        let count = self.backend.output_count();
        std::mem::replace(&mut self.last_count, count) != count
    }
}
