//! The routes that the console's page asks. Those under `/api/console/` are its own, and may change.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use http::request::Parts;
use http::{Method, StatusCode};
use hyper::body::Incoming;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::turn::Turn;
use super::{Refusal, experiments, explain, parameters, requests, state};
use crate::core::config::ANY_MODEL;
use crate::core::engine::Endpoint;
use crate::proxy::gateway::Gateway;
use crate::proxy::services::run_blocking;
use crate::proxy::telemetry::{History, LONGEST_WINDOW};

pub struct Console {
    gateway: Arc<Gateway>,
    started: Instant,
    history: Mutex<History>,
    plotting: Turn,
    summarising: Turn,
    searching: Turn,
    judging: Turn,
    explaining: Turn,
}

impl Console {
    pub fn start(gateway: Arc<Gateway>) -> Arc<Self> {
        let console = Arc::new(Self {
            gateway,
            started: Instant::now(),
            history: Mutex::default(),
            plotting: Default::default(),
            summarising: Default::default(),
            searching: Default::default(),
            judging: Default::default(),
            explaining: Default::default(),
        });
        tokio::spawn(keep_history(Arc::downgrade(&console)));
        console
    }

    /// Returns `None` for a route that is not the console's.
    pub async fn answer(self: &Arc<Self>, head: &Parts, body: Incoming) -> Option<Result<Value, Refusal>> {
        let own = self.clone();
        let path = head.uri.path();
        if head.method == Method::GET
            && let Some(id) = path.strip_prefix("/api/requests/")
        {
            let id = percent_decode_str(id).decode_utf8_lossy().into_owned();
            let find = move |patience| requests::find(&own.gateway, &id, &patience);
            return Some(self.searching.take(find).await);
        }
        let window = window(head);
        Some(match (&head.method, path.strip_prefix("/api/console/")?) {
            (&Method::GET, "replica") => Ok(run_blocking(|| self.replica())),
            (&Method::GET, "history") => self.plotting.take(move |_| Ok(own.plots(window?))).await,
            (&Method::GET, "parameters") => {
                self.summarising.take(move |_| parameters::summarise(&own.gateway, window?)).await
            }
            (&Method::GET, "report") => {
                let [name, phase, baseline] = ["experiment", "phase", "baseline"].map(|key| query(head, key));
                let question = experiments::Question { name: name.unwrap_or_default(), phase, baseline };
                self.judging
                    .take(move |patience| experiments::judge(&own.gateway, &question, &patience))
                    .await
            }
            (&Method::POST, "explain") => {
                let question = explain::Question::read(body).await;
                self.explaining.take(move |_| question?.answer(&own.gateway)).await
            }
            _ => return None,
        })
    }

    fn replica(&self) -> Value {
        let Gateway { services, registry, .. } = &*self.gateway;
        let snapshot = registry.snapshot();
        let config = snapshot.config();
        let experiments = config.experiments.iter().map(|one| json!({"name": one.name, "phase": one.phase}));
        json!({
            "instance": services.audit.instance.to_string(),
            "version": env!("CARGO_PKG_VERSION"),
            "config": config.digest,
            "other_replicas": registry.peers.as_ref().and_then(|peers| peers.replicas()),
            "findings": services.findings.list(),
            "backends": snapshot.backends().iter().map(|one| state::brief(&snapshot, one, &one.view())).collect::<Value>(),
            "queued": services.metrics.queue_requests.get(),
            "queued_bytes": services.metrics.queue_bytes.get(),
            "models": config.models.keys().filter(|name| *name != ANY_MODEL).collect::<Vec<_>>(),
            "keys": config.keys.keys().collect::<Vec<_>>(),
            "experiments": experiments.collect::<Vec<_>>(),
            "paths": Endpoint::generating().map(|endpoint| endpoint.path).collect::<Vec<_>>(),
        })
    }

    /// The times in the result are seconds after `started`.
    fn plots(&self, window: Duration) -> Value {
        let window = self.sampled().window(window);
        let started = (Timestamp::now() - self.started.elapsed()).as_millisecond() as f64 / 1000.0;
        json!({"started": started, "window": window})
    }

    fn sampled(&self) -> MutexGuard<'_, History> {
        let mut history = crate::core::sync::lock(&self.history);
        history.add(self.started.elapsed(), self.gateway.services.metrics.read());
        history
    }
}

async fn keep_history(console: Weak<Console>) {
    let mut ticks = tokio::time::interval(History::EVERY);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        let Some(console) = console.upgrade() else { return };
        tokio::task::spawn_blocking(move || drop(console.sampled())).await.ok();
    }
}

fn window(head: &Parts) -> Result<Duration, Refusal> {
    let window = query(head, "seconds").and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    window.filter(|window| !window.is_zero() && *window <= LONGEST_WINDOW).ok_or_else(|| {
        (StatusCode::BAD_REQUEST, format!("`seconds` must be from 1 to {}", LONGEST_WINDOW.as_secs()))
    })
}

fn query(head: &Parts, key: &str) -> Option<String> {
    let mut pairs = url::form_urlencoded::parse(head.uri.query()?.as_bytes());
    pairs.find(|(name, value)| name == key && !value.is_empty()).map(|(_, value)| value.into_owned())
}
