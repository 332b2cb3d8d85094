//! A trace from the audit log, which holds no prompt's blocks. It does say how many tokens each request
//! found cached, and on which backend: so it shared that many with an earlier request there. We take
//! the likeliest one. What the logged fleet missed leaves no sign, so the sharing is understated.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::trace::{Error, Request, Trace, link};

/// A conversation's next turn finds the one before cached, less a part of an engine's block and the
/// template's last tokens.
const SLACK: u32 = 80;
/// Blocks are the smallest in this range of which the mean prompt has no more than `MEAN_BLOCKS`.
const BLOCK_SIZES: (u64, u64) = (16, 4096);
const MEAN_BLOCKS: u64 = 48;

/// One served request, as its record has it.
#[derive(Clone, Debug)]
pub struct Logged {
    pub at: Duration,
    /// A hash of the backend and the model.
    pub cache: u64,
    /// A hash of the whole prompt.
    pub digest: Option<u64>,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub output_tokens: u32,
    pub streams: bool,
}

/// The requests that one backend has seen, each as its place in the trace.
#[derive(Default)]
struct BackendHistory {
    /// The latest request that ends at each length, with both of its ends: that of its prompt, and that of its reply.
    by_end: BTreeMap<u32, (usize, [u32; 2])>,
    /// The latest request that found each number of tokens cached.
    by_cached: HashMap<u32, usize>,
    /// Each request that is longer than all after it, with its length.
    longest: Vec<(u32, usize)>,
}

/// Returns a trace whose prompts share about as much as the logged ones did.
pub fn reconstruct(mut log: Vec<Logged>) -> Result<Trace, Error> {
    log.sort_by_key(|logged| logged.at);
    let tokens: u64 = log.iter().map(|logged| u64::from(logged.prompt_tokens)).sum();
    let size = tokens / (MEAN_BLOCKS * log.len().max(1) as u64);
    let size = size.next_power_of_two().clamp(BLOCK_SIZES.0, BLOCK_SIZES.1) as u32;
    if tokens / u64::from(size) > super::trace::MAX_BLOCKS as u64 {
        return Err(Error::Large);
    }

    let mut requests = Vec::<Request>::with_capacity(log.len());
    let mut caches = HashMap::<u64, BackendHistory>::new();
    let mut digests = HashMap::new();
    for (nth, logged) in log.iter().enumerate() {
        let Logged { at, prompt_tokens, cached_tokens, output_tokens, streams, .. } = *logged;
        let history = caches.entry(logged.cache).or_default();
        let same_prompt = logged.digest.and_then(|digest| digests.insert(digest, nth));
        let turn_before = same_prompt.or_else(|| history.take_previous_turn(cached_tokens));
        let source = turn_before.or_else(|| history.request_with_prefix(cached_tokens));
        // The depth is rounded to the nearest block, so that the errors cancel.
        let depth =
            if same_prompt.is_some() { usize::MAX } else { ((cached_tokens + size / 2) / size) as usize };
        let shared = source.iter().flat_map(|&source| requests[source].blocks.iter().take(depth).copied());
        let own = (0..).map(|block| link(nth as u64, block));
        let blocks = shared.chain(own).take(((prompt_tokens + size / 2) / size) as usize).collect();
        let session = turn_before.map_or(nth as u64, |before| requests[before].session);
        requests.push(Request { at, session, blocks, prompt_tokens, output_tokens, streams });
        history.record(nth, logged);
    }
    Trace::of(requests, size)
}

impl BackendHistory {
    /// Returns the previous turn of a conversation that found `cached` tokens. Each turn is returned once, or
    /// lengths that are alike by chance would join conversations into a tree, which shares more than they did.
    fn take_previous_turn(&mut self, cached: u32) -> Option<usize> {
        if cached == 0 {
            return None;
        }
        let near = self.by_end.range(cached..cached + SLACK);
        let (_, &(nth, ends)) = near.max_by_key(|(_, (nth, _))| nth)?;
        for end in ends {
            if self.by_end.get(&end).is_some_and(|&(holder, _)| holder == nth) {
                self.by_end.remove(&end);
            }
        }
        Some(nth)
    }

    /// Returns a request behind the same system prompt, or else the latest that is long enough.
    fn request_with_prefix(&self, cached: u32) -> Option<usize> {
        let long_enough = || self.longest.iter().rfind(|&&(length, _)| length >= cached).map(|&(_, nth)| nth);
        self.by_cached.get(&cached).copied().or_else(long_enough)
    }

    fn record(&mut self, nth: usize, logged: &Logged) {
        let length = logged.prompt_tokens;
        let ends = [length, length + logged.output_tokens];
        self.by_end.extend(ends.map(|end| (end, (nth, ends))));
        self.by_cached.insert(logged.cached_tokens, nth);
        self.longest.truncate(self.longest.partition_point(|&(earlier, _)| earlier > length));
        self.longest.push((length, nth));
    }
}
