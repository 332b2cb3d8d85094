//! Takes events in, and gives decisions out. Choosing a target, counting its load and noting the
//! prefix are one step, so that a burst does not all see one idle backend.

mod backends;
mod events;
mod release;

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use lru::LruCache;

use super::prefix_index::PrefixIndex;
use super::queue::Queue;
use super::shared::SharedPrefixes;
use super::targets::{TargetId, Targets};
use super::{BackendId, Fingerprint, RouteReason, SchedulerOptions, Ticket};

const MAX_MODELS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct Scheduler {
    options: SchedulerOptions,
    targets: Targets,
    queue: Queue,
    requests: HashMap<Ticket, Request>,
    decisions: VecDeque<SchedulerAction>,
    shared: SharedPrefixes,
    /// The tokens and the bytes of each model's recent prompts.
    densities: LruCache<u64, (f64, f64)>,
    /// Something has happened that may let a request leave the queue.
    stirred: bool,
    peers_unsynced: bool,
    /// The requests that wait in other schedulers, and their bytes.
    waiting_elsewhere: (usize, u64),
    /// The latest time that the caller has given.
    now: Duration,
    /// These only count up.
    arrivals: u64,
    placements: u64,
    pass: u64,
}

pub struct Arrival {
    pub prompt: Arc<Fingerprint>,
    /// The backends that may take it.
    pub eligible: Arc<[BackendId]>,
    /// It has a reason to go to just these, and not to others like them.
    pub is_pinned: bool,
    /// Any number that stands for its tokenizer.
    pub model: u64,
    pub streams: bool,
    /// A hash of its session's name.
    pub session: Option<u64>,
    /// The memory that it holds while it waits.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SchedulerAction {
    /// Answer with [`Scheduler::finish`].
    Send(Ticket, Placement),
    Shed(Ticket, ShedReason),
    /// Answer with [`Scheduler::report_load`].
    ReadLoad(BackendId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShedReason {
    Full,
    Expired,
    /// None of its backends is up.
    NoHealthyBackend,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub backend: BackendId,
    /// For a backend with several data-parallel ranks.
    pub rank: Option<u16>,
    pub reason: RouteReason,
    pub waited: Duration,
    cached_share: f64,
    tokens: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestEnd {
    /// The engine is not known to have read the prompt.
    Unserved,
    /// With what it said of the prompt's tokens.
    Served { prompt: Option<u64>, cached: Option<u64> },
}

/// What is believed of one backend's prefix cache, on its way from one scheduler to another.
pub struct BackendCache {
    /// One index for each data-parallel rank.
    indexes: Vec<PrefixIndex>,
}

struct Request {
    arrival: Arrival,
    since: Duration,
    tokens_per_byte: f64,
    /// This many of its blocks are shared by many.
    shared: usize,
    sent: Option<Sent>,
}

#[derive(Clone, Copy)]
struct Sent {
    target: TargetId,
    serial: u64,
    placement: Placement,
}

impl Scheduler {
    pub fn new(options: SchedulerOptions) -> Self {
        Self {
            options,
            targets: Targets::new(),
            queue: Queue::default(),
            requests: HashMap::default(),
            decisions: VecDeque::new(),
            shared: SharedPrefixes::default(),
            densities: LruCache::sparse(MAX_MODELS),
            stirred: false,
            peers_unsynced: false,
            waiting_elsewhere: (0, 0),
            now: Duration::ZERO,
            arrivals: 0,
            placements: 0,
            pass: 1,
        }
    }

    /// Call it after each event until it has no more, and at the [deadline](Self::deadline).
    pub fn poll(&mut self, now: Duration) -> Option<SchedulerAction> {
        if self.decisions.is_empty() {
            self.catch_up(now);
            self.release(now);
        }
        self.decisions.pop_front()
    }

    /// While nothing waits, all can wait for the next event.
    pub fn deadline(&self) -> Option<Duration> {
        let expiry = self.queue.oldest()?.1.saturating_add(self.options.max_wait);
        Some(self.targets.next_timer().map_or(expiry, |(timer, _)| timer.min(expiry)))
    }

    /// The requests in the queue, and their bytes.
    pub fn waiting(&self) -> (usize, u64) {
        (self.queue.len(), self.queue.bytes())
    }

    /// The prefill that we take this backend to have before it.
    pub fn pending(&self, backend: BackendId) -> u64 {
        self.targets.among(&[backend]).map(|target| target.load.pending()).sum()
    }
}

impl Request {
    /// Its tokens after the first `depth` blocks.
    fn tokens_after(&self, depth: usize) -> u64 {
        let prompt = &self.arrival.prompt;
        ((prompt.bytes(prompt.blocks.len()) - prompt.bytes(depth)) as f64 * self.tokens_per_byte) as u64
    }
}

impl Placement {
    /// The tokens that we expect to be cached, scaled to the prompt's true length once that is known.
    pub fn predicted(&self, prompt_tokens: Option<u64>) -> u64 {
        let tokens = prompt_tokens.unwrap_or(self.tokens);
        // Engines always compute the last token.
        ((tokens as f64 * self.cached_share) as u64).min(tokens.saturating_sub(1))
    }
}

#[cfg(test)]
mod tests;
