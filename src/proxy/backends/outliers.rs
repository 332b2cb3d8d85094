//! The part of a backend's monitor that has the outlier detector review it, and keeps `backend_failing` up to date.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use super::registry::Stage;
use super::{Backend, BackendRegistry};
use crate::core::engine::{EngineFamily, EngineLoad};
use crate::core::health::Liveness;
use crate::core::record::FindingCode;

const REVIEW_EVERY: Duration = Duration::from_millis(250);

/// Notices a backend that takes requests and answers none, though it passes its health checks.
struct SilenceWatch {
    output_count: u64,
    /// Since when the backend has had requests. Each check puts this off, so that a long generation draws few of them.
    busy_since: Duration,
    /// The checks since the backend was last idle or gave output.
    checks: u32,
}

pub async fn review_failures(registry: &BackendRegistry, backend: &Backend) -> Infallible {
    let mut was_failing = false;
    loop {
        sleep(REVIEW_EVERY).await;
        let (has_recovered, finding) = {
            let mut outliers = registry.outliers();
            outliers.review(registry.services.uptime(), backend.id);
            (outliers.take_recovery(backend.id), outliers.finding(backend.id))
        };
        if std::mem::replace(&mut was_failing, finding.is_some()) || was_failing {
            registry.set_findings(backend, [(FindingCode::BackendFailing, finding)]);
        }
        if has_recovered {
            registry.if_installed(backend, || registry.snapshot().offer_to_the_queue(backend));
        }
    }
}

pub async fn watch_for_silence(registry: &BackendRegistry, backend: &Backend) -> Infallible {
    let busy_since = registry.services.uptime();
    let mut watch = SilenceWatch { output_count: backend.output_count(), busy_since, checks: 0 };
    loop {
        sleep(REVIEW_EVERY).await;
        watch.check(registry, backend).await;
    }
}

impl SilenceWatch {
    async fn check(&mut self, registry: &BackendRegistry, backend: &Backend) {
        let now = registry.services.uptime();
        let output_count = backend.output_count();
        let has_output = std::mem::replace(&mut self.output_count, output_count) != output_count;
        if has_output {
            registry.outliers().on_sign_of_work(now, backend.id);
        }
        if has_output || backend.in_flight() == 0 || !seems_healthy(backend) {
            self.busy_since = now;
            self.checks = 0;
            return;
        }
        let Some(patience) = registry.outliers().overdue(now, backend.id, self.busy_since) else { return };
        self.busy_since = now + patience * ((1 << self.checks.min(5)) - 1);
        self.checks += 1;
        let is_explained = may_be_at_work(registry, backend).await || backend.recheck_is_paused().await;
        let now = registry.services.uptime();
        if is_explained || backend.output_count() != output_count {
            registry.outliers().on_sign_of_work(now, backend.id);
        } else if seems_healthy(backend) {
            registry.outliers().on_silence(now, backend.id, patience);
        }
    }
}

/// The health checks deal with a backend that is slow, paused or down.
fn seems_healthy(backend: &Backend) -> bool {
    let status = backend.status();
    backend.stage() == Stage::Installed && status.takes_requests() && status.liveness == Liveness::Responsive
}

/// Returns whether the engine says that it runs requests, does not say, or is of a kind that may run only one at a time.
async fn may_be_at_work(registry: &BackendRegistry, backend: &Backend) -> bool {
    let state = backend.state();
    let family = match state.info().map(|info| info.running.family) {
        Some(family @ (EngineFamily::Vllm | EngineFamily::Sglang)) => family,
        Some(EngineFamily::LlamaCpp | EngineFamily::Openai) | None => return true,
    };
    let Ok(scrape) = backend.client(&registry.services, &state.pool).get("/metrics").await else {
        return true;
    };
    let ranks = EngineLoad::read(&String::from_utf8_lossy(&scrape.body), family);
    ranks.is_empty() || ranks.iter().any(|load| load.running > 0)
}
