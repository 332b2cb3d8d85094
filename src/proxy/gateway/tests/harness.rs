//! A gateway before engines in memory, and clients that call it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::engines::{EngineSetup, Engines};
use crate::core::config::{self, Config, ConfigError};
use crate::proxy::audit::AuditLog;
use crate::proxy::gateway::{Gateway, ReloadError};
use crate::proxy::services::Services;

/// A prompt of this many bytes fills a backend's prefill budget, so that the next request waits in the queue.
pub const LONG_PROMPT: usize = 20_000;
/// A prompt of this many bytes is just long enough to wait in the queue.
pub const MEDIUM_PROMPT: usize = 3_000;
pub const SECOND: Duration = Duration::from_secs(1);
pub const QUICK: EngineSetup = EngineSetup {
    is_sglang: false,
    model: "m",
    second_model: None,
    default_temperature: 0.6,
    prefill_time: Duration::ZERO,
};
pub const SLOW: EngineSetup = EngineSetup { prefill_time: Duration::from_secs(10), ..QUICK };
pub const EXPERIMENT: &str = "[experiments.e]\nunit = ['header:x-request-id']\n\
    arms.x.force.temperature = 0.7\narms.y.force.temperature = 0.2";
pub const SGLANG: EngineSetup = EngineSetup { is_sglang: true, ..QUICK };

pub struct TestGateway {
    pub gateway: Arc<Gateway>,
    take_entries: Box<dyn Fn() -> Vec<Value>>,
}

/// One request, and how patient its client is.
#[derive(Clone, Debug)]
pub struct Call {
    /// It is the `x-request-id`, the experiments' unit, and the start of the prompt.
    pub id: String,
    pub path: &'static str,
    pub origin: Option<&'static str>,
    pub model: &'static str,
    pub key: Option<&'static str>,
    pub temperature: Option<f64>,
    pub streams: bool,
    pub prompt_bytes: usize,
    pub hangs_up_after: Duration,
}

/// What a client has seen.
#[derive(Debug, Default)]
pub struct ClientView {
    pub status: Option<u16>,
    pub headers: HeaderMap,
    pub body: String,
    pub was_cut: bool,
    pub hung_up: bool,
    /// The longest time without a byte, from the request to the last byte.
    pub longest_silence: Duration,
}

pub async fn start(setups: &[(&str, EngineSetup)], config: &str) -> (Engines, TestGateway) {
    let engines = Engines::default();
    for (host, setup) in setups {
        engines.start(host, *setup);
    }
    let test = TestGateway::start(&engines, config).await;
    (engines, test)
}

impl TestGateway {
    pub async fn start(engines: &Engines, config: &str) -> Self {
        let config = Arc::new(parse(config).unwrap());
        let (audit, take_entries) = AuditLog::in_memory();
        let gateway = Gateway::new(config.clone(), Services::new(Arc::new(engines.clone()), audit), None);
        gateway.configure(config).await.unwrap();
        Self { gateway, take_entries: Box::new(take_entries) }
    }

    /// Fills the only backend that is up, and leaves `call` waiting in the queue for a second.
    pub async fn queue(&self, call: Call) -> JoinHandle<ClientView> {
        tokio::spawn(Call { prompt_bytes: LONG_PROMPT, ..Call::new("filler") }.send(self.gateway.clone()));
        sleep(SECOND).await;
        let waiting = tokio::spawn(call.send(self.gateway.clone()));
        sleep(SECOND).await;
        waiting
    }

    pub async fn record_for(&self, call: Call) -> Value {
        let id = call.id.clone();
        call.send(self.gateway.clone()).await;
        self.record(&id)
    }

    pub fn record(&self, id: &str) -> Value {
        self.take_entries().into_iter().find(|entry| entry["request_id"] == id).unwrap()
    }

    pub fn spawn(&self, call: Call) -> JoinHandle<ClientView> {
        tokio::spawn(call.send(self.gateway.clone()))
    }

    /// Returns the findings that say whether a backend serves, each as its code and its backend.
    pub fn outages(&self) -> Vec<String> {
        let findings = self.gateway.services.findings.list().into_iter();
        let findings = findings.map(|finding| format!("{} {}", finding.code, finding.backend));
        findings.filter(|finding| finding.starts_with("backend_")).collect()
    }

    pub fn queued(&self) -> i64 {
        self.gateway.services.metrics.queue_requests.get()
    }

    /// Returns the log's entries since the last call.
    pub fn take_entries(&self) -> Vec<Value> {
        (self.take_entries)()
    }
}

pub async fn reload(gateway: &Gateway, config: &str) -> Result<Vec<String>, ReloadError> {
    gateway.reload(|| Ok(Arc::new(parse(config).map_err(|error| error.to_string())?))).await
}

/// Tests count what the engines get, so the gateway measures only if the configuration speaks of that.
fn parse(text: &str) -> Result<Config, ConfigError> {
    let mut config = config::tests::parse(text)?;
    config.pools.values_mut().for_each(|pool| pool.measure &= text.contains("measure"));
    Ok(config)
}

impl Call {
    pub fn new(id: &str) -> Self {
        Self {
            id: id.into(),
            path: "/v1/chat/completions",
            origin: None,
            model: "m",
            key: None,
            temperature: None,
            streams: true,
            prompt_bytes: MEDIUM_PROMPT,
            hangs_up_after: Duration::from_secs(3600),
        }
    }

    pub async fn send(self, gateway: Arc<Gateway>) -> ClientView {
        let mut view = ClientView::default();
        let mut last_heard = Instant::now();
        let exchange = async {
            let (head, mut body) = gateway.answer(self.request()).await.into_parts();
            view.status = Some(head.status.as_u16());
            view.headers = head.headers;
            while let Some(frame) = body.frame().await {
                let Ok(frame) = frame else {
                    view.was_cut = true;
                    return;
                };
                view.longest_silence = view.longest_silence.max(last_heard.elapsed());
                last_heard = Instant::now();
                view.body += str::from_utf8(frame.data_ref().unwrap()).unwrap();
            }
        };
        view.hung_up = timeout(self.hangs_up_after, exchange).await.is_err();
        view
    }

    fn request(&self) -> Request<Full<Bytes>> {
        let Self { id, model, streams, .. } = self;
        let prompt = format!("{id} {}", "word ".repeat(self.prompt_bytes / 5));
        let temperature =
            self.temperature.map(|value| format!(r#""temperature":{value},"#)).unwrap_or_default();
        let prompt_field = match self.path {
            "/v1/responses" => r#""input""#,
            "/v1/messages" => r#""max_tokens":2,"messages""#,
            _ => r#""messages""#,
        };
        let body = format!(
            r#"{{"model":"{model}","stream":{streams},{temperature}{prompt_field}:[{{"role":"user","content":"{prompt}"}}]}}"#
        );
        let mut request = Request::post(self.path).header("x-request-id", id);
        if let Some(origin) = self.origin {
            request = request.header("origin", origin);
        }
        if let Some(key) = self.key {
            request = request.header("x-api-key", key);
        }
        request.body(body.into()).unwrap()
    }
}

impl ClientView {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}
