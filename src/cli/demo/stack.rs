//! Runs the real gateway in front of the mock engines, and reads their logs and its records.

use std::future::pending;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, block_in_place};

use super::DemoResult;
use super::chat::{self, ChatReply};
use super::engine::{DemoEngine, GENERATION_CONFIG};
use crate::cli::serve::RunningGateway;
use crate::core::config::{Config, Outside, Overrides};
use crate::proxy::audit::for_each_line;
use crate::proxy::net;
use crate::proxy::net::HttpClient;
use crate::proxy::services::Services;
use crate::tools::mock;
use crate::tools::mock::MockKind::{Sglang, Vllm};

/// Each backend in the configuration, and the kind of mock engine that replaces it.
const BACKENDS: [(&str, mock::MockKind); 4] =
    [("gpu-1:8000", Vllm), ("gpu-2:8000", Vllm), ("gpu-3:8000", Vllm), ("gpu-4:8000", Sglang)];
/// The backend with a model of its own, and that model. A fault there touches no experiment.
const LLAMA: (&str, &str) = ("gpu-5:8000", "meta-llama/Llama-3.1-8B-Instruct");
const MODEL: &str = "qwen3";
const QWEN: &str = "Qwen/Qwen3-32B";
const POLL_TIMEOUT: Duration = Duration::from_secs(30);

/// The running gateway and engines that the scenes send their requests to.
pub struct DemoStack {
    pub url: String,
    pub admin: String,
    /// The requested ports that were in use, and were replaced by free ones.
    pub busy_ports: Vec<u16>,
    pub dir: PathBuf,
    /// The engines that serve [`MODEL`].
    pub engines: Vec<DemoEngine>,
    pub llama: DemoEngine,
    pub client: HttpClient,
    pub services: Arc<Services>,
    /// How many requests the demo has sent to the gateway.
    pub sent: u32,
    stop: oneshot::Sender<()>,
    serving: JoinHandle<()>,
}

impl DemoStack {
    pub async fn start(
        config: &str,
        dir: PathBuf,
        [listen, admin]: [Option<SocketAddr>; 2],
        is_watched: bool,
    ) -> DemoResult<Self> {
        // Engines that take a little time, and are all measured, give the console more to show. A script has no use for that.
        let token_ms = u64::from(is_watched);
        let variable = |name: &str| (name == "TOKENWEIR_MEASURE").then(|| is_watched.to_string());
        let mut text = config.to_owned();
        let mut engines = Vec::new();
        for (backend, kind) in BACKENDS {
            let engine = DemoEngine::start(kind, QWEN, token_ms).await?;
            text = text.replace(backend, &engine.url);
            engines.push(engine);
        }
        let llama = DemoEngine::start(Vllm, LLAMA.1, token_ms).await?;
        text = text.replace(LLAMA.0, &llama.url);
        let flags = Overrides { listen, admin, audit_dir: Some(dir.clone()), ..Overrides::default() };
        let outside = Outside {
            folder: Path::new(""),
            file: &|_| Ok(GENERATION_CONFIG.into()),
            variable: &variable,
            on_absent_secret: None,
        };
        let config =
            Config::parse("demo.toml", &text, &outside, &flags).map_err(|error| error.to_string())?;
        let mut busy_ports = Vec::new();
        let listener = bind_or_free_port(config.listen, &mut busy_ports).await?;
        let admin = bind_or_free_port(config.admin, &mut busy_ports).await?;
        let load = || Err("the demo has no file to read again".into());
        let running = RunningGateway::start(Arc::new(config), Box::new(load), listener, admin).await?;
        let (stop, stopped) = oneshot::channel();
        Ok(Self {
            url: format!("http://{}", running.address),
            admin: format!("http://{}", running.admin_address),
            busy_ports,
            dir,
            engines,
            llama,
            client: HttpClient::new(),
            services: running.gateway.services.clone(),
            sent: 0,
            stop,
            serving: tokio::spawn(running.serve(async { stopped.await.unwrap_or_default() }, pending())),
        })
    }

    /// Stops the gateway, and returns once its audit log is closed.
    pub async fn shut_down(self) -> DemoResult {
        drop(self.stop);
        Ok(self.serving.await?)
    }

    pub fn all_engines(&self) -> impl Iterator<Item = &DemoEngine> {
        self.engines.iter().chain([&self.llama])
    }

    pub async fn send(&mut self, body: Value) -> DemoResult<ChatReply> {
        self.sent += 1;
        chat::post(&self.client, &self.url, MODEL, body).await
    }

    /// Returns, for each reply, the index of the engine that ran it and the parameters in that engine's log.
    pub fn engine_params(&self, replies: &[ChatReply]) -> DemoResult<Vec<(usize, Value)>> {
        let logs = self.engines.iter().map(DemoEngine::log).collect::<DemoResult<Vec<_>>>()?;
        let find = |reply: &ChatReply| {
            let id = reply.id()?;
            logs.iter().enumerate().find_map(|(engine, log)| {
                Some((engine, log.iter().find(|line| line["request_id"] == id)?["params"].clone()))
            })
        };
        Ok(replies.iter().map(find).collect::<Option<_>>().ok_or("no engine logged an answered request")?)
    }

    /// Waits until the reply's record is in the audit log on disk, and returns it.
    pub async fn record(&self, reply: &ChatReply) -> DemoResult<Value> {
        let id = reply.id().ok_or("a reply has no x-tokenweir-id")?;
        let pick = |entry: Value| (entry["type"] == "request" && entry["id"] == id).then_some(entry);
        poll_until("a request has no record", || self.find_in_log(id, pick)).await
    }

    /// Returns the first result of `pick` among the lines of the audit log that contain `text`.
    pub fn find_in_log<T>(&self, text: &str, pick: impl Fn(Value) -> Option<T>) -> DemoResult<Option<T>> {
        let mut found = None;
        block_in_place(|| {
            self.services.audit.flush();
            for_each_line(std::slice::from_ref(&self.dir), |_, raw_line| {
                let line = raw_line
                    .bytes()
                    .ok()
                    .filter(|line| memchr::memmem::find(line, text.as_bytes()).is_some());
                found = line.and_then(|line| serde_json::from_slice(line).ok()).and_then(&pick);
                if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })
        })?;
        Ok(found)
    }
}

/// Calls `poll` until it returns a value. After [`POLL_TIMEOUT`], fails with the message `otherwise`.
pub async fn poll_until<T>(
    otherwise: &str,
    mut poll: impl FnMut() -> DemoResult<Option<T>>,
) -> DemoResult<T> {
    let start = Instant::now();
    while start.elapsed() < POLL_TIMEOUT {
        if let Some(found) = poll()? {
            return Ok(found);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Err(format!("{otherwise} after {POLL_TIMEOUT:?}").into())
}

/// Binds `address`. If its port is in use, adds that to `busy` and binds a free port instead.
async fn bind_or_free_port(address: SocketAddr, busy: &mut Vec<u16>) -> std::io::Result<TcpListener> {
    match net::bind(address).await {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => busy.push(address.port()),
        other => return other,
    }
    net::bind(SocketAddr::new(address.ip(), 0)).await
}
