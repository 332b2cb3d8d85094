//! A data-parallel rank: a scheduler with a cache of its own, behind the engine's one port.

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard};

use http::HeaderMap;

use super::cache::BlockCache;
use super::metrics::Counters;
use super::pacer::Pacer;
use super::refusal::Refusal;
use super::{Engine, Mock, Options};

const HEADER: &str = "x-data-parallel-rank";

pub struct Rank {
    state: Mutex<State>,
    /// Held during a prefill that takes time. Its waiters are served in order.
    pub prefill: tokio::sync::Mutex<()>,
    /// Under `--speed`, it takes the place of the other two.
    pub pacer: Option<Pacer>,
}

pub struct State {
    pub cache: BlockCache,
    pub counters: Counters,
}

impl Rank {
    pub fn new(options: &Options) -> Self {
        let cache = BlockCache::new(options.block_size(), options.cache_blocks());
        let (state, pacer) = (
            State { cache, counters: Counters::default() },
            options.speed.map(|speed| Pacer::new(options, speed)),
        );
        Self { state: Mutex::new(state), prefill: ().into(), pacer }
    }

    pub async fn run(&self) {
        if let Some(pacer) = &self.pacer {
            pacer.run().await;
        }
    }

    pub fn counters(&self) -> Counters {
        self.pacer.as_ref().map_or_else(|| self.state().counters, Pacer::counters)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        crate::core::sync::lock(&self.state)
    }
}

/// The rank that the request names, or else the next in turn.
pub fn choose(mock: &Mock, headers: &HeaderMap) -> Result<usize, Refusal> {
    let (engine, ranks) = (mock.options.engine, mock.ranks.len());
    let sent = headers.get(HEADER).map(|value| String::from_utf8_lossy(value.as_bytes()));
    match (sent.as_ref().map(|text| (text, text.parse::<i64>())), engine) {
        (Some((_, Ok(rank))), _) => {
            usize::try_from(rank).ok().filter(|&rank| rank < ranks).ok_or_else(|| {
                Refusal::Range(engine.pick(
                    format!("data_parallel_rank {rank} is out of range [0, {ranks})."),
                    format!("routed_dp_rank={rank} out of range [0, {ranks})"),
                ))
            })
        }
        (Some((text, Err(_))), Engine::Sglang) => Err(Refusal::Range(format!(
            "Invalid X-Data-Parallel-Rank header: must be an integer, got '{text}'"
        ))),
        // vLLM 0.35 ignores a header that is no integer.
        _ => Ok(mock.turn.fetch_add(1, Ordering::Relaxed) % ranks),
    }
}
