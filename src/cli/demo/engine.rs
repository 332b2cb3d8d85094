//! A mock engine as a witness: its own log and counters say what ran, whatever the gateway claims.

use std::{fs, io};

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::chat::{self, ANSWER, Reply};
use super::{ANY_PORT, Shown};
use crate::core::wire::exposition::samples;
use crate::proxy::net;
use crate::proxy::net::HttpClient;
use crate::tools::mock;

const MODEL: &str = "Qwen/Qwen3-32B";
pub const GENERATION_CONFIG: &str = include_str!("../../../config/generation_config.json");

/// It stops when it is dropped.
pub struct Engine {
    pub url: String,
    pub options: mock::Options,
    /// Held across a restart, so that no other program takes the port.
    socket: std::net::TcpListener,
    log: NamedTempFile,
    serving: Option<(oneshot::Sender<()>, JoinHandle<io::Result<()>>)>,
}

/// Prompt tokens.
#[derive(Clone, Copy, Default)]
pub struct Tokens {
    pub all: f64,
    pub cached: f64,
}

impl Engine {
    pub async fn start(engine: mock::Engine, token_ms: u64) -> Shown<Self> {
        let socket = net::bind(ANY_PORT).await?.into_std()?;
        let log = NamedTempFile::new().map_err(|error| {
            format!("cannot use a temporary file; set TMPDIR to a folder with room: {error}")
        })?;
        let file: serde_json::Map<_, _> = serde_json::from_str(GENERATION_CONFIG)?;
        let options = mock::Options {
            engine,
            token_ms,
            models: vec![MODEL.into()],
            defaults: file.into_iter().filter_map(|(name, value)| Some((name, value.as_f64()?))).collect(),
            log: Some(log.path().into()),
            ..mock::Options::default()
        };
        let url = format!("http://{}", socket.local_addr()?);
        let mut engine = Self { url, options, socket, log, serving: None };
        engine.restart().await?;
        Ok(engine)
    }

    /// Another of its kind, which the gateway does not know. To ask this one directly would be a bypass.
    pub async fn twin(&self) -> Shown<Self> {
        Self::start(self.options.engine, self.options.token_ms).await
    }

    /// With its options as they are now, an empty cache and an empty log.
    pub async fn restart(&mut self) -> Shown {
        if let Some((stop, serving)) = self.serving.take() {
            drop(stop);
            serving.await??;
        }
        self.forget()?;
        let (listener, (stop, stopped)) =
            (TcpListener::from_std(self.socket.try_clone()?)?, oneshot::channel());
        let serving =
            mock::serve(listener, self.options.clone(), async { stopped.await.unwrap_or_default() });
        self.serving = Some((stop, tokio::spawn(serving)));
        Ok(())
    }

    pub async fn ask(&self, client: &HttpClient, body: Value) -> Shown<Reply> {
        chat::post(client, &self.url, MODEL, body).await?.answered()
    }

    /// A line for each generation, with its `request_id` and the `params` that the sampler ran.
    pub fn log(&self) -> Shown<Vec<Value>> {
        let text = fs::read_to_string(self.log.path())?;
        // One of the gateway's own probes may be half written.
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        Ok(whole.map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    pub fn forget(&self) -> io::Result<()> {
        self.log.as_file().set_len(0)
    }
}

/// By the engines' own `/metrics`.
pub async fn counted(client: &HttpClient, engines: &[Engine]) -> Shown<Tokens> {
    let mut tokens = Tokens::default();
    for engine in engines {
        let scrape = client.fetch(&format!("{}/metrics", engine.url), None, None, ANSWER).await?.body;
        let scrape = String::from_utf8_lossy(&scrape);
        let [all, cached] = match engine.options.engine {
            mock::Engine::Vllm => ["vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"],
            mock::Engine::Sglang => ["sglang:prompt_tokens_total", "sglang:cached_tokens_total"],
        }
        .map(|name| samples(&scrape, name).map(|sample| sample.value).sum::<f64>());
        tokens = Tokens { all: tokens.all + all, cached: tokens.cached + cached };
    }
    Ok(tokens)
}
