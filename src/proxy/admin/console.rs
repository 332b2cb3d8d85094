//! Answers the routes that the console's page uses. Those under `/api/console/` are its own, and may change.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use http::Method;
use http::request::Parts;
use hyper::body::Incoming;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::blocking::JobQueue;
use super::{AdminError, experiments, explain, parameters, recent, requests, state, stops};
use crate::core::config::ANY_MODEL;
use crate::core::engine::{Endpoint, EngineSettings, Param};
use crate::proxy::gateway::Gateway;
use crate::proxy::services::run_blocking;
use crate::proxy::telemetry::{LONGEST_WINDOW, MetricsHistory};

/// The state behind the console's routes. Each kind of slow work has a queue of its own, so that a long report does
/// not hold up the plots.
pub struct Console {
    gateway: Arc<Gateway>,
    started: Instant,
    history: Mutex<MetricsHistory>,
    history_jobs: JobQueue,
    parameter_jobs: JobQueue,
    list_jobs: JobQueue,
    search_jobs: JobQueue,
    report_jobs: JobQueue,
    explain_jobs: JobQueue,
}

impl Console {
    pub fn start(gateway: Arc<Gateway>) -> Arc<Self> {
        let console = Arc::new(Self {
            gateway,
            started: Instant::now(),
            history: Mutex::default(),
            history_jobs: JobQueue::default(),
            parameter_jobs: JobQueue::default(),
            list_jobs: JobQueue::default(),
            search_jobs: JobQueue::default(),
            report_jobs: JobQueue::default(),
            explain_jobs: JobQueue::default(),
        });
        tokio::spawn(sample_periodically(Arc::downgrade(&console)));
        console
    }

    /// Answers a request. Returns `None` for a route that is not the console's.
    pub async fn answer(self: &Arc<Self>, head: &Parts, body: Incoming) -> Option<Result<Value, AdminError>> {
        let console = self.clone();
        let path = head.uri.path();
        if head.method == Method::GET
            && let Some(id) = path.strip_prefix("/api/requests/")
        {
            let id = percent_decode_str(id).decode_utf8_lossy().into_owned();
            let find = move |budget| requests::find(&console.gateway, &id, &budget);
            return Some(self.search_jobs.run(find).await);
        }
        let window = requested_window(head);
        Some(match (&head.method, path.strip_prefix("/api/console/")?) {
            (&Method::GET, "replica") => Ok(run_blocking(|| self.replica())),
            (&Method::GET, "measurements") => Ok(run_blocking(|| self.measurements())),
            (&Method::GET, "history") => self.history_jobs.run(move |_| Ok(console.plots(window?))).await,
            (&Method::GET, "parameters") => {
                self.parameter_jobs.run(move |_| parameters::summarise(&console.gateway, window?)).await
            }
            (&Method::GET, "requests") => {
                let filter = recent::RecentFilter::parse(head.uri.query().unwrap_or_default());
                self.list_jobs.run(move |budget| recent::list(&console.gateway, filter?, &budget)).await
            }
            (&Method::GET, "report") => {
                let [name, phase, baseline] =
                    ["experiment", "phase", "baseline"].map(|key| query_value(head, key));
                let query = experiments::ReportQuery { name: name.unwrap_or_default(), phase, baseline };
                self.report_jobs
                    .run(move |budget| experiments::report(&console.gateway, &query, &budget))
                    .await
            }
            (&Method::POST, "explain") => {
                let request = explain::ExplainRequest::read(body).await;
                self.explain_jobs.run(move |_| request?.explain(&console.gateway)).await
            }
            _ => return None,
        })
    }

    fn replica(&self) -> Value {
        let Gateway { services, registry, .. } = &*self.gateway;
        let snapshot = registry.snapshot();
        let config = snapshot.config();
        let mut backends = Vec::new();
        for backend in &state::shown_backends(registry, &snapshot) {
            let view = backend.view();
            let mut summary = state::backend_summary(registry, &snapshot, backend, &view);
            summary["unknown_defaults"] =
                json!(view.info.as_deref().map(|info| unknown_defaults(info.settings())));
            backends.push(summary);
        }
        json!({
            "instance": services.audit.instance.to_string(),
            "started": self.start_time(),
            "uptime": self.started.elapsed().as_secs_f64(),
            "version": env!("CARGO_PKG_VERSION"),
            "config": config.digest,
            "other_replicas": registry.peers.as_ref().and_then(|peers| peers.replicas()),
            "findings": services.findings.list(),
            "backends": backends,
            "queued": services.metrics.queue_requests.get(),
            "queued_bytes": services.metrics.queue_bytes.get(),
            "models": config.models.keys().filter(|name| *name != ANY_MODEL).collect::<Vec<_>>(),
            "keys": config.keys.keys().collect::<Vec<_>>(),
            "experiments": stops::all(&self.gateway),
            "paths": Endpoint::generating().map(|endpoint| endpoint.path).collect::<Vec<_>>(),
        })
    }

    /// Returns a list of the latest measurements for each backend of the fleet.
    fn measurements(&self) -> Value {
        let snapshot = self.gateway.registry.snapshot();
        let latest =
            Vec::from_iter(snapshot.backends().iter().map(|backend| backend.history().measurements()));
        json!(latest)
    }

    /// Returns the last `window` of the metrics. The times in the result are seconds after `started`.
    fn plots(&self, window: Duration) -> Value {
        let window = self.sample_metrics().window(window);
        json!({"started": self.start_time(), "window": window})
    }

    /// Returns when the console started, in seconds since 1970.
    fn start_time(&self) -> f64 {
        (Timestamp::now() - self.started.elapsed()).as_millisecond() as f64 / 1000.0
    }

    /// Adds the metrics' current values to the history, and returns the history.
    fn sample_metrics(&self) -> MutexGuard<'_, MetricsHistory> {
        let mut history = crate::core::sync::lock(&self.history);
        history.add(self.started.elapsed(), self.gateway.services.metrics.snapshot());
        history
    }
}

async fn sample_periodically(console: Weak<Console>) {
    let mut ticks = tokio::time::interval(MetricsHistory::SAMPLE_INTERVAL);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        let Some(console) = console.upgrade() else { return };
        tokio::task::spawn_blocking(move || drop(console.sample_metrics())).await.ok();
    }
}

/// Returns the sampling parameters whose default on the chat route is neither read from the backend nor declared.
fn unknown_defaults(settings: &EngineSettings) -> Vec<&'static str> {
    let Some(chat) = settings.chat() else { return Vec::new() };
    let is_unknown = |param: &Param| settings.default(*param, &chat.fields[*param], false).is_none();
    Param::core().filter(|param| *param != Param::MaxTokens).filter(is_unknown).map(Param::name).collect()
}

fn requested_window(head: &Parts) -> Result<Duration, AdminError> {
    let window =
        query_value(head, "seconds").and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    match window {
        Some(window) if !window.is_zero() && window <= LONGEST_WINDOW => Ok(window),
        _ => {
            Err(AdminError::bad_request(format!("`seconds` must be from 1 to {}", LONGEST_WINDOW.as_secs())))
        }
    }
}

fn query_value(head: &Parts, key: &str) -> Option<String> {
    let mut pairs = url::form_urlencoded::parse(head.uri.query()?.as_bytes());
    pairs.find(|(name, value)| name == key && !value.is_empty()).map(|(_, value)| value.into_owned())
}
