//! A stand-in for vLLM and SGLang: their routes, reply shapes, defaults, prefix cache and metrics
//! around a toy model, or under `--speed` around the simulator's model of an engine's time.
//!
//! It shares no table with the gateway, on purpose: tests of the gateway need a second opinion on
//! what an engine would run. A request goes `routes` → `job` → `generation` → `reply`.

mod cache;
mod fields;
mod generation;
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
mod routes;
#[cfg(test)]
mod tests;
mod tokens;

use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, iter};

use lru::LruCache;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use options::{Engine, Options};

use crate::proxy::net;

/// Beyond this, the response that was used longest ago is forgotten.
const MAX_STORED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Answers until `stop`, then returns once the open requests have ended.
pub async fn serve(
    listener: TcpListener,
    options: Options,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    options.check()?;
    let state = State { stored: LruCache::new(MAX_STORED), log: options.open_log()? };
    let (defaults, started) = (options.model_defaults()?, jiff::Timestamp::now());
    let ranks = (0..options.ranks).map(|_| rank::Rank::new(&options)).collect();
    let mock = Arc::new(Mock { options, defaults, started, ranks, turn: 0.into(), state: Mutex::new(state) });
    let mut pacers = JoinSet::new();
    for (rank, mock) in iter::repeat_n(mock.clone(), mock.ranks.len()).enumerate() {
        pacers.spawn(async move { mock.ranks[rank].run().await });
    }
    net::serve(listener, move |request| routes::answer(mock.clone(), request), stop).await;
    Ok(())
}

struct Mock {
    options: Options,
    /// The model's generation_config.json.
    defaults: Value,
    started: jiff::Timestamp,
    ranks: Vec<rank::Rank>,
    /// Counts the requests that named no rank.
    turn: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    /// What `/v1/responses` has answered, by id. Only SGLang keeps any.
    stored: LruCache<String, Stored>,
    log: Option<File>,
}

struct Stored {
    response: Value,
    /// The conversation up to and including that response.
    history: Vec<tokens::Token>,
}

impl Mock {
    fn state(&self) -> MutexGuard<'_, State> {
        crate::core::sync::lock(&self.state)
    }
}
