//! The real gateway in front of the mock engines, and the ways to learn what happened there.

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

use super::Shown;
use super::chat::{self, Reply};
use super::engine::{Engine, GENERATION_CONFIG};
use crate::cli::serve::Running;
use crate::core::config::{Config, Outside, Overrides};
use crate::proxy::audit::each_piece;
use crate::proxy::backends::Fleet;
use crate::proxy::net;
use crate::proxy::net::HttpClient;
use crate::tools::mock;
use crate::tools::mock::Engine::{Sglang, Vllm};

/// The backends in the configuration, and what stands in for each.
const BACKENDS: [(&str, mock::Engine); 4] =
    [("gpu-1:8000", Vllm), ("gpu-2:8000", Vllm), ("gpu-3:8000", Vllm), ("gpu-4:8000", Sglang)];
const MODEL: &str = "qwen3";
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Stage {
    pub url: String,
    pub admin: String,
    /// Those that were asked for, and not to be had.
    pub busy_ports: Vec<u16>,
    pub dir: PathBuf,
    pub engines: Vec<Engine>,
    pub client: HttpClient,
    pub fleet: Arc<Fleet>,
    /// The demo's own requests to the gateway.
    pub sent: u32,
    stop: oneshot::Sender<()>,
    serving: JoinHandle<()>,
}

impl Stage {
    pub async fn open(
        config: &str,
        dir: PathBuf,
        [listen, admin]: [Option<SocketAddr>; 2],
        token_ms: u64,
    ) -> Shown<Self> {
        let (mut text, mut engines) = (config.to_owned(), Vec::new());
        for (backend, kind) in BACKENDS {
            let engine = Engine::start(kind, token_ms).await?;
            text = text.replace(backend, &engine.url);
            engines.push(engine);
        }
        let flags = Overrides { listen, admin, audit_dir: Some(dir.clone()), ..Overrides::default() };
        let outside =
            Outside { folder: Path::new(""), file: &|_| Ok(GENERATION_CONFIG.into()), variable: &|_| None };
        let config =
            Config::parse("demo.toml", &text, &outside, &flags).map_err(|error| error.to_string())?;
        let mut busy_ports = Vec::new();
        let (listener, admin) =
            (bind(config.listen, &mut busy_ports).await?, bind(config.admin, &mut busy_ports).await?);
        let load = || Err("the demo has no file to read again".into());
        let running = Running::start(config, load, listener, admin).await??;
        let (stop, stopped) = oneshot::channel();
        Ok(Self {
            url: format!("http://{}", running.address),
            admin: format!("http://{}", running.admin_address),
            busy_ports,
            dir,
            engines,
            client: HttpClient::new(),
            fleet: running.gateway.fleet.clone(),
            sent: 0,
            stop,
            serving: tokio::spawn(running.serve(async { stopped.await.unwrap_or_default() }, pending())),
        })
    }

    /// Returns when the log is closed.
    pub async fn close(self) -> Shown {
        drop(self.stop);
        Ok(self.serving.await?)
    }

    pub async fn ask(&mut self, body: Value) -> Shown<Reply> {
        self.sent += 1;
        chat::post(&self.client, &self.url, MODEL, body).await
    }

    /// For each reply: which engine ran it, and with what, by that engine's own log.
    pub fn ran(&self, replies: &[Reply]) -> Shown<Vec<(usize, Value)>> {
        let logs = self.engines.iter().map(Engine::log).collect::<Shown<Vec<_>>>()?;
        let find = |reply: &Reply| {
            let id = reply.id()?;
            logs.iter().enumerate().find_map(|(engine, log)| {
                Some((engine, log.iter().find(|line| line["request_id"] == id)?["params"].clone()))
            })
        };
        Ok(replies.iter().map(find).collect::<Option<_>>().ok_or("no engine logged an answered request")?)
    }

    /// From the audit log on disk.
    pub async fn record(&self, reply: &Reply) -> Shown<Value> {
        let id = reply.id().ok_or("a reply has no x-tokenweir-id")?;
        let read = || {
            let mut found = None;
            block_in_place(|| {
                self.fleet.log.flush();
                each_piece(std::slice::from_ref(&self.dir), |_, piece| {
                    let line =
                        piece.line().ok().filter(|line| memchr::memmem::find(line, id.as_bytes()).is_some());
                    found = line
                        .and_then(|line| serde_json::from_slice::<Value>(line).ok())
                        .filter(|entry| entry["type"] == "request" && entry["id"] == id);
                    if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                })
            })?;
            Ok(found)
        };
        eventually("a request has no record", read).await
    }
}

/// Polls until there is something, or fails with `otherwise`.
pub async fn eventually<T>(otherwise: &str, mut look: impl FnMut() -> Shown<Option<T>>) -> Shown<T> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(found) = look()? {
            return Ok(found);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Err(format!("{otherwise} after {PATIENCE:?}").into())
}

/// Any other port of that address, if its own is taken.
async fn bind(address: SocketAddr, busy: &mut Vec<u16>) -> std::io::Result<TcpListener> {
    match net::bind(address).await {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => busy.push(address.port()),
        other => return other,
    }
    net::bind(SocketAddr::new(address.ip(), 0)).await
}
