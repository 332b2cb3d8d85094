//! The demo's mock engines. Their own logs say what ran, independently of the gateway.

use std::{fs, io};

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::chat::{self, ChatReply};
use super::{ANY_PORT, DemoResult};
use crate::proxy::net;
use crate::proxy::net::HttpClient;
use crate::tools::mock;

pub const GENERATION_CONFIG: &str = include_str!("../../../config/generation_config.json");

/// A running mock engine, which stops when it is dropped.
pub struct DemoEngine {
    pub url: String,
    pub options: mock::MockOptions,
    /// The socket is held across a restart, so that no other program takes the port.
    socket: std::net::TcpListener,
    log: NamedTempFile,
    serving: Option<(oneshot::Sender<()>, JoinHandle<io::Result<()>>)>,
}

impl DemoEngine {
    pub async fn start(engine: mock::MockKind, model: &str, token_ms: u64) -> DemoResult<Self> {
        let socket = net::bind(ANY_PORT).await?.into_std()?;
        let log = NamedTempFile::new().map_err(|error| {
            format!("cannot use a temporary file; set TMPDIR to a folder with room: {error}")
        })?;
        let generation_config: serde_json::Map<_, _> = serde_json::from_str(GENERATION_CONFIG)?;
        let options = mock::MockOptions {
            engine,
            token_ms,
            models: vec![model.into()],
            defaults: generation_config
                .into_iter()
                .filter_map(|(name, value)| Some((name, value.as_f64()?)))
                .collect(),
            log: Some(log.path().into()),
            ..mock::MockOptions::default()
        };
        let url = format!("http://{}", socket.local_addr()?);
        let mut engine = Self { url, options, socket, log, serving: None };
        engine.restart().await?;
        Ok(engine)
    }

    /// Starts an engine of the same kind that the gateway does not know. The scenes send their direct
    /// requests there, since the gateway would report one to its own backend as a bypass.
    pub async fn start_standalone(&self) -> DemoResult<Self> {
        Self::start(self.options.engine, &self.options.models[0], self.options.token_ms).await
    }

    /// Restarts the engine with its current options, an empty cache and an empty log.
    pub async fn restart(&mut self) -> DemoResult {
        if let Some((stop, serving)) = self.serving.take() {
            drop(stop);
            serving.await??;
        }
        self.clear_log()?;
        let listener = TcpListener::from_std(self.socket.try_clone()?)?;
        let (stop, stopped) = oneshot::channel();
        let serving =
            mock::serve(listener, self.options.clone(), async { stopped.await.unwrap_or_default() });
        self.serving = Some((stop, tokio::spawn(serving)));
        Ok(())
    }

    pub async fn send(&self, client: &HttpClient, body: Value) -> DemoResult<ChatReply> {
        chat::post(client, &self.url, &self.options.models[0], body).await?.error_for_status()
    }

    /// Returns one entry for each generation, with its `request_id` and the `params` that the sampler ran.
    pub fn log(&self) -> DemoResult<Vec<Value>> {
        let text = fs::read_to_string(self.log.path())?;
        // One of the gateway's own probes may be half written.
        let complete_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        Ok(complete_lines.map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    pub fn clear_log(&self) -> io::Result<()> {
        self.log.as_file().set_len(0)
    }
}
