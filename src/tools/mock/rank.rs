//! A data-parallel rank: a scheduler with a cache of its own, behind the engine's one port.

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard};

use http::HeaderMap;

use super::cache::BlockCache;
use super::metrics::RankCounters;
use super::pacer::Pacer;
use super::refusal::MockRefusal;
use super::{MockEngine, MockKind, MockOptions};

const RANK_HEADER: &str = "x-data-parallel-rank";

pub struct Rank {
    state: Mutex<RankState>,
    /// The lock that is held during a prefill that takes time. Its waiters are served in order.
    pub prefill: tokio::sync::Mutex<()>,
    /// The engine model. It is present only under `--speed`, where it replaces `state` and `prefill`.
    pub pacer: Option<Pacer>,
}

pub struct RankState {
    pub cache: BlockCache,
    pub counters: RankCounters,
}

impl Rank {
    pub fn new(options: &MockOptions) -> Self {
        let cache = BlockCache::new(options.block_size(), options.cache_blocks());
        let state = RankState { cache, counters: RankCounters::default() };
        let pacer = options.speed.map(|speed| Pacer::new(options, speed));
        Self { state: Mutex::new(state), prefill: ().into(), pacer }
    }

    pub async fn run(&self) {
        if let Some(pacer) = &self.pacer {
            pacer.run().await;
        }
    }

    pub fn counters(&self) -> RankCounters {
        self.pacer.as_ref().map_or_else(|| self.state().counters, Pacer::counters)
    }

    pub fn state(&self) -> MutexGuard<'_, RankState> {
        crate::core::sync::lock(&self.state)
    }
}

/// Returns the rank that the request's header names, or else the next one by round robin.
pub fn choose(mock: &MockEngine, headers: &HeaderMap) -> Result<usize, MockRefusal> {
    let engine = mock.options.engine;
    let ranks = mock.ranks.len();
    if let Some(value) = headers.get(RANK_HEADER) {
        let text = String::from_utf8_lossy(value.as_bytes());
        match text.parse::<i64>() {
            Ok(rank) if (0..ranks as i64).contains(&rank) => return Ok(rank as usize),
            Ok(rank) => {
                return Err(MockRefusal::Range(engine.pick(
                    format!("data_parallel_rank {rank} is out of range [0, {ranks})."),
                    format!("routed_dp_rank={rank} out of range [0, {ranks})"),
                )));
            }
            Err(_) if engine == MockKind::Sglang => {
                let message =
                    format!("Invalid X-Data-Parallel-Rank header: must be an integer, got '{text}'");
                return Err(MockRefusal::Range(message));
            }
            // vLLM 0.35 ignores a header that is no integer.
            Err(_) => {}
        }
    }
    Ok(mock.next_rank.fetch_add(1, Ordering::Relaxed) % ranks)
}
