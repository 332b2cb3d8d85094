//! Asks a backend whether it still answers and still generates. [`crate::core::health`] decides what the answers mean.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::monitor::SHORTEST_PAUSE;
use super::{Backend, BackendRegistry, EngineClient};
use crate::core::engine::EngineFamily;
use crate::core::health::{CheckResult, HealthEvent, Liveness, SLOW_AFTER, STOPPED_AFTER};
use crate::proxy::net::NetError;

const CHECK_EVERY: Duration = Duration::from_secs(1);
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
        if let Some(info) = state.info() {
            let client = backend.client(&registry.services, &state.pool);
            let mut check = pin!(client.check_health(info.running.family));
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
            if !state.is_inspected_since(backend.restart_signs.count()) {
                backend.inspection_wanted.notify_one();
            }
        }
        registry.health_check_ended(backend, began);
        sleep(SHORTEST_PAUSE).await;
        let pause = CHECK_EVERY.min(state.pool.check_every).saturating_sub(began.elapsed());
        timeout(pause, backend.health_check_wanted.notified()).await.ok();
    }
}

fn result_of(checked: &Result<(), NetError>) -> CheckResult {
    match checked {
        // The gateway's own lack of file descriptors says nothing against the backend.
        Ok(()) | Err(NetError::Exhausted(_)) => CheckResult::Passed,
        Err(NetError::Timeout(_) | NetError::Unreachable(_)) => CheckResult::Silent,
        Err(NetError::Broken(_) | NetError::Malformed(_)) => CheckResult::Broken,
        Err(NetError::Connect(_) | NetError::TooLarge | NetError::Unhealthy(..)) => CheckResult::Failed,
    }
}

/// The health routes of vLLM and SGLang answer even while the engine's scheduler hangs. So when a backend has requests
/// and gives no output, this asks the scheduler itself.
pub async fn probe_engine_scheduler(registry: &BackendRegistry, backend: &Backend) -> Infallible {
    let mut output = OutputWatch::new(backend);
    let mut last_productive = Instant::now();
    let report = |liveness| registry.report(backend, HealthEvent::SchedulerProbed(liveness), None);
    loop {
        sleep(CHECK_EVERY).await;
        if output.has_grown() || backend.in_flight() == 0 {
            last_productive = Instant::now();
        }
        if last_productive.elapsed() < PROBE_AFTER {
            continue;
        }
        let state = backend.state();
        let Some(path) = state.info().and_then(|info| scheduler_route(info.running.family)) else { continue };
        let client = backend.client(&registry.services, &state.pool);
        let wait_for_output = async {
            let asked = Instant::now();
            while !output.has_grown() {
                if asked.elapsed() >= STOPPED_AFTER {
                    report(Liveness::Stopped);
                } else if asked.elapsed() >= PROBE_IS_SLOW_AFTER {
                    report(Liveness::Slow);
                }
                sleep(CHECK_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            () = wait_for_scheduler(&client, path) => {}
            () = wait_for_output => {}
        }
        report(Liveness::Responsive);
        last_productive = Instant::now();
    }
}

/// Any answer in time will do: an older release lacks the route, and a paused engine says so at once.
async fn wait_for_scheduler(client: &EngineClient<'_>, path: &str) {
    loop {
        let asked = Instant::now();
        let has_timed_out = match client.fetch(path, None, PROBE_DEADLINE).await {
            Ok(reply) => reply.status.is_server_error() && asked.elapsed() > STOPPED_AFTER,
            Err(error) => matches!(error, NetError::Timeout(_)),
        };
        if !has_timed_out {
            return;
        }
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
