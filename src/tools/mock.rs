//! A stand-in for vLLM and SGLang: their routes, reply shapes, defaults, prefix cache and metrics
//! around a toy model, or under `--speed` around the simulator's model of an engine's time.
//!
//! It shares no table with the gateway, on purpose: tests of the gateway need a second opinion on
//! what an engine would run. A request goes `routes` → `job` → `generation` → `reply`.

mod cache;
mod faults;
mod fields;
mod generation;
mod handover;
mod info;
mod job;
mod metrics;
mod model;
mod options;
mod pacer;
mod params;
mod rank;
mod refusal;
mod reply;
mod room;
mod routes;
mod sampler;
#[cfg(test)]
mod tests;
mod tokens;

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use lru::LruCache;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use faults::MockFaults;
pub use options::{MockKind, MockOptions};

use crate::proxy::net;

/// The most responses that are stored. Beyond it, the least recently used one is forgotten.
const MAX_STORED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Answers until `stop`, then returns once the open requests have ended.
pub async fn serve(
    listener: TcpListener,
    options: MockOptions,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    options.check()?;
    let state = SharedState { stored: LruCache::new(MAX_STORED), log: options.open_log()? };
    let defaults = options.model_defaults()?;
    let started = jiff::Timestamp::now();
    let ranks = (0..options.ranks).map(|_| rank::Rank::new(&options)).collect();
    let mock = Arc::new(MockEngine {
        options,
        defaults,
        started,
        ranks,
        next_rank: 0.into(),
        port: listener.local_addr()?.port(),
        rooms: Arc::default(),
        client: LazyLock::new(net::HttpClient::new),
        state: Mutex::new(state),
    });
    let mut pacers = JoinSet::new();
    for rank in 0..mock.ranks.len() {
        let mock = mock.clone();
        pacers.spawn(async move { mock.ranks[rank].run().await });
    }
    net::serve(listener, move |request| routes::handle(mock.clone(), request), stop).await;
    Ok(())
}

/// One running mock engine, shared by all its connections.
///
/// Each request is parsed into a [`job::MockJob`], assigned to a rank, and generated there. Nothing runs on a
/// request's behalf once its client has hung up. The locks here and in the ranks are never held across an
/// `.await`, except for a rank's `prefill`, which models the engine's queue.
struct MockEngine {
    options: MockOptions,
    /// The model's generation_config.json.
    defaults: Value,
    started: jiff::Timestamp,
    ranks: Vec<rank::Rank>,
    /// Counts the requests that named no rank.
    next_rank: AtomicUsize,
    port: u16,
    rooms: Arc<room::Rooms>,
    /// Only a decode worker of SGLang needs it.
    client: LazyLock<net::HttpClient>,
    state: Mutex<SharedState>,
}

struct SharedState {
    /// The replies of `/v1/responses`, by id. Only SGLang keeps any.
    stored: LruCache<String, StoredResponse>,
    log: Option<File>,
}

struct StoredResponse {
    response: Value,
    /// The conversation up to and including that response.
    history: Vec<tokens::Token>,
}

impl MockEngine {
    fn state(&self) -> MutexGuard<'_, SharedState> {
        crate::core::sync::lock(&self.state)
    }
}
