//! An estimate of what one engine's prefix cache holds, built from the prompts that were sent there.
//!
//! As in the engines, an open request pins its blocks, and the idle blocks are evicted least
//! recently used first. A new block is *provisional* until the engine is known to have prefilled
//! it. Lookups find it at once, so that a burst with one prefix stays together, but it evicts
//! nothing: an engine that refuses a prompt, or never receives it, keeps its cache as it was.
//!
//! An unstreamed request shows nothing until its reply ends, though the engine has evicted for it long
//! before. So once its prefill is *presumed* done, it evicts tentatively, and the evicted blocks come
//! back if the request turns out not to have been served.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::fingerprint::Fingerprint;
use super::sessions::{LIVE_SECONDS, MIN_TOKENS};

/// The size assumed for an engine that reports none: roughly an 8B model on one large GPU.
const DEFAULT_TOKENS: u64 = 500_000;
/// The bound on the index's memory, about 7 MiB. Only the blocks of open requests can exceed it.
const MAX_BLOCKS: usize = 100_000;
/// A prediction within this many tokens counts as right, because tokens are estimated from text.
const TOLERANCE: u64 = 1024;
/// The factor by which one wrong prediction changes the capacity.
const CORRECTION: f64 = 1.05;
/// The capacity stays within this factor of the size that the engine reported.
const MAX_SCALE: f64 = 8.0;
/// An index that is too small hides its own error, so each right prediction grows it by this factor.
const RECOVERY: f64 = 1.001;
/// The cache counts as flushed after this many prompts in a row were predicted warm and found cold.
const MISSES_TO_FLUSH: u32 = 3;
/// The idle blocks form a circular list through this node. Its `newer` is the next to be evicted.
const SENTINEL: u32 = 0;

/// The blocks that one target's prefix cache is believed to hold.
///
/// Each [`pin`](Self::pin) must be matched by one [`unpin`](Self::unpin) of the same prompt, with a
/// [`confirm`](Self::confirm) between them if the engine prefilled it. A
/// [`presume`](Self::presume) may come before that. The index never holds a block without all the
/// blocks before it.
pub struct PrefixIndex {
    /// The position in `nodes` of each block, by its hash.
    slots: HashMap<u64, u32>,
    nodes: Vec<Node>,
    free_slots: Vec<u32>,
    /// The tokens of all blocks.
    total_tokens: u64,
    /// The tokens of the blocks that no open request has pinned.
    idle_tokens: u64,
    /// Each of the last seconds, with the tokens of the idle blocks that were last used in it.
    idle_by_second: Box<[(u32, u32); LIVE_SECONDS]>,
    /// The tokens of the blocks in the state [`PROVISIONAL`].
    provisional_tokens: u64,
    /// The tokens of the blocks in the state [`PRESUMED`].
    presumed_tokens: u64,
    /// The number of blocks in either of those states.
    unconfirmed_blocks: usize,
    /// The blocks that only presumed prefills have evicted, oldest first. With the confirmed blocks, they
    /// fit within the index's bounds.
    displaced: VecDeque<Node>,
    displaced_tokens: u64,
    /// The size of the cache, as the engine reported it.
    reported_tokens: u64,
    /// The size that replies suggest, as a multiple of `reported_tokens`.
    scale: f64,
    consecutive_misses: u32,
    /// The first block of each of the last prompts that were predicted warm and were wholly cold.
    recent_misses: [u64; 8],
}

#[derive(Clone, Copy, Default)]
struct Node {
    hash: u64,
    /// When the block last became idle, in seconds, or else [`PROVISIONAL`] or [`PRESUMED`]. An enum
    /// would make the node a quarter larger.
    last_used: f64,
    tokens: u32,
    pins: u32,
    older: u32,
    newer: u32,
}

/// The `last_used` of a provisional block. Such a block is always pinned.
const PROVISIONAL: f64 = -1.0;
/// The `last_used` of a block whose prefill is presumed done, but not confirmed. It too is always pinned.
const PRESUMED: f64 = -2.0;

impl PrefixIndex {
    pub fn new() -> Self {
        Self {
            slots: HashMap::default(),
            nodes: vec![Node::default()],
            free_slots: Vec::new(),
            total_tokens: 0,
            idle_tokens: 0,
            idle_by_second: Box::default(),
            provisional_tokens: 0,
            presumed_tokens: 0,
            unconfirmed_blocks: 0,
            displaced: VecDeque::new(),
            displaced_tokens: 0,
            reported_tokens: DEFAULT_TOKENS,
            scale: 1.0,
            consecutive_misses: 0,
            recent_misses: [0; 8],
        }
    }

    /// Sets the size of the cache. `None` means that the engine does not report it.
    pub fn resize(&mut self, tokens: Option<u64>) {
        self.reported_tokens = tokens.unwrap_or(DEFAULT_TOKENS);
    }

    /// Returns this index, and leaves an empty one of the same size in its place.
    pub fn take(&mut self) -> Self {
        let empty = Self { reported_tokens: self.reported_tokens, ..Self::new() };
        std::mem::replace(self, empty)
    }

    /// Forgets the idle blocks and the learnt size, and makes the pinned blocks provisional.
    pub fn clear(&mut self) {
        while self.evict_oldest().is_some() {}
        self.displaced.clear();
        self.displaced_tokens = 0;
        for node in &mut self.nodes {
            node.last_used = PROVISIONAL;
        }
        self.provisional_tokens = self.total_tokens;
        self.presumed_tokens = 0;
        self.unconfirmed_blocks = self.slots.len();
        self.scale = 1.0;
        self.consecutive_misses = 0;
    }

    /// Returns how many of the prompt's leading blocks the index holds.
    pub fn depth(&self, prompt: &Fingerprint) -> usize {
        if self.reported_tokens == 0 {
            return 0;
        }
        prompt.blocks.partition_point(|block| self.slots.contains_key(&block.hash))
    }

    /// Returns the seconds since the next block to be evicted was used, or `None` while the cache has room.
    pub fn eviction_age(&self, now: Duration) -> Option<f64> {
        if (self.total_tokens as f64) < 0.9 * self.capacity() {
            return None;
        }
        match self.node(SENTINEL).newer {
            SENTINEL => Some(0.0),
            oldest => Some(now.as_secs_f64() - self.node(oldest).last_used),
        }
    }

    /// Returns the share of the engine's memory that the prompts of open requests take.
    pub fn usage(&self) -> f64 {
        ((self.total_tokens - self.idle_tokens) as f64 / self.reported_tokens.max(1) as f64).min(1.0)
    }

    /// Returns the tokens of the open requests' prompts, each block once, unless the engine shares no blocks.
    pub fn pinned_tokens(&self) -> Option<u64> {
        (self.reported_tokens > 0).then(|| self.total_tokens - self.idle_tokens)
    }

    /// Returns whether so many more tokens would evict no prompt that is open, or was in the last [`LIVE_SECONDS`].
    pub fn has_room_beside_live(&self, now: Duration, tokens: u64) -> bool {
        let is_live = |second: u32| u64::from(second) + LIVE_SECONDS as u64 > now.as_secs();
        let idle = self.idle_by_second.iter().filter(|(second, _)| is_live(*second));
        let live = self
            .pinned_tokens()
            .map(|pinned| pinned + idle.map(|&(_, tokens)| u64::from(tokens)).sum::<u64>());
        live.is_none_or(|live| live < MIN_TOKENS || live + tokens <= self.reported_tokens)
    }

    /// Protects the prompt's blocks from eviction, and adds the missing ones as provisional.
    pub fn pin(&mut self, prompt: &Fingerprint, tokens_per_byte: f64) {
        let mut start = 0;
        for block in &prompt.blocks {
            let tokens = ((block.end - start) as f64 * tokens_per_byte).round() as u32;
            start = block.end;
            match self.slots.get(&block.hash) {
                Some(&slot) => self.add_pin(slot),
                None => self.insert_provisional(block.hash, tokens),
            }
        }
    }

    /// Notes that the engine has probably prefilled a pinned prompt, and tentatively evicts what that displaced.
    pub fn presume(&mut self, prompt: &Fingerprint) {
        for block in prompt.blocks.iter().rev() {
            let Some(&slot) = self.slots.get(&block.hash) else { continue };
            let node = self.node_mut(slot);
            if node.last_used != PROVISIONAL {
                // No block before this one is provisional either.
                break;
            }
            node.last_used = PRESUMED;
            let tokens = u64::from(node.tokens);
            self.provisional_tokens -= tokens;
            self.presumed_tokens += tokens;
        }
        self.evict_excess();
    }

    /// Notes that the engine has prefilled a pinned prompt, and evicts what that must have displaced.
    pub fn confirm(&mut self, prompt: &Fingerprint) {
        for block in prompt.blocks.iter().rev() {
            let Some(&slot) = self.slots.get(&block.hash) else { continue };
            if self.node(slot).is_confirmed() {
                // The blocks before a confirmed block are confirmed too.
                break;
            }
            self.mark_confirmed(slot);
        }
        self.evict_excess();
    }

    /// Releases the prompt's blocks. Those that nobody else pins become idle if they are confirmed. Otherwise
    /// they are removed, and what they had displaced comes back.
    pub fn unpin(&mut self, prompt: &Fingerprint, now: Duration) {
        let presumed_before = self.presumed_tokens;
        // The deepest goes first, so that a block outlives those after it, as `depth` needs.
        for block in prompt.blocks.iter().rev() {
            let Some(&slot) = self.slots.get(&block.hash) else { continue };
            let node = self.node_mut(slot);
            node.pins -= 1;
            if node.pins > 0 {
                continue;
            }
            if node.is_confirmed() {
                node.last_used = now.as_secs_f64();
                self.link_after(self.node(SENTINEL).older, slot);
            } else {
                self.uncount_unconfirmed(slot);
                self.remove(slot);
            }
        }
        if self.presumed_tokens < presumed_before {
            self.restore_displaced();
        }
        // Pinned blocks may have held the index above its bounds.
        self.evict_excess();
    }

    /// Adjusts the capacity by comparing the tokens that we `predicted` with those that the engine had `cached`.
    pub fn correct(&mut self, prompt: &Fingerprint, predicted: u64, cached: u64) {
        if cached == 0
            && predicted > TOLERANCE
            && let Some(first) = prompt.blocks.first()
        {
            // A repeated miss on one prefix is no flush: the engine hashes something in it that we do not.
            if self.recent_misses.contains(&first.hash) {
                return;
            }
            self.recent_misses.rotate_right(1);
            self.recent_misses[0] = first.hash;
        }
        if predicted > TOLERANCE {
            self.consecutive_misses = if cached < predicted / 16 { self.consecutive_misses + 1 } else { 0 };
        }
        if self.consecutive_misses == MISSES_TO_FLUSH {
            let scale = self.scale;
            self.clear();
            self.scale = scale;
        }
        // A prompt's start need not have as many tokens to the byte as the whole of it.
        let tolerance = TOLERANCE.max(predicted / 8);
        let scale = if predicted > cached.saturating_add(tolerance) {
            // Capacity that the index has never filled did not cause the error, so shrink from what it holds.
            let filled = self.prefilled_tokens() as f64 / self.reported_tokens.max(1) as f64;
            filled.clamp(self.scale / 2.0, self.scale) / CORRECTION
        } else if cached > predicted.saturating_add(tolerance) {
            self.scale * CORRECTION
        } else {
            (self.scale * RECOVERY).min(self.scale.max(1.0))
        };
        self.scale = scale.clamp(1.0 / MAX_SCALE, MAX_SCALE);
    }

    fn capacity(&self) -> f64 {
        self.reported_tokens as f64 * self.scale
    }

    /// Returns the tokens of the blocks that are confirmed or presumed.
    fn prefilled_tokens(&self) -> u64 {
        self.total_tokens - self.provisional_tokens
    }

    fn confirmed_blocks(&self) -> usize {
        self.slots.len() - self.unconfirmed_blocks
    }

    fn evict_excess(&mut self) {
        while self.prefilled_tokens() as f64 > self.capacity() || self.confirmed_blocks() > MAX_BLOCKS {
            let Some(evicted) = self.evict_oldest() else { break };
            self.displaced.push_back(evicted);
            self.displaced_tokens += u64::from(evicted.tokens);
            self.forget_displaced();
        }
        self.forget_displaced();
    }

    /// Forgets the displaced blocks that would have been evicted even without the presumed prefills.
    fn forget_displaced(&mut self) {
        let confirmed_tokens = self.prefilled_tokens() - self.presumed_tokens;
        while (confirmed_tokens + self.displaced_tokens) as f64 > self.capacity()
            || self.confirmed_blocks() + self.displaced.len() > MAX_BLOCKS
        {
            let Some(oldest) = self.displaced.pop_front() else { break };
            self.displaced_tokens -= u64::from(oldest.tokens);
        }
    }

    /// Undoes tentative evictions, the latest first, while there is room.
    fn restore_displaced(&mut self) {
        while let Some(&node) = self.displaced.back()
            && (self.prefilled_tokens() + u64::from(node.tokens)) as f64 <= self.capacity()
        {
            self.displaced.pop_back();
            self.displaced_tokens -= u64::from(node.tokens);
            match self.slots.get(&node.hash) {
                None => {
                    let slot = self.insert(node);
                    self.link_after(SENTINEL, slot);
                }
                // A later request has added the block again.
                Some(&slot) if !self.node(slot).is_confirmed() => self.mark_confirmed(slot),
                Some(_) => {}
            }
        }
    }

    /// Removes and returns the idle block that was used longest ago.
    fn evict_oldest(&mut self) -> Option<Node> {
        let oldest = self.node(SENTINEL).newer;
        if oldest == SENTINEL {
            return None;
        }
        self.unlink(oldest);
        self.remove(oldest);
        Some(*self.node(oldest))
    }

    fn mark_confirmed(&mut self, slot: u32) {
        self.uncount_unconfirmed(slot);
        self.node_mut(slot).last_used = 0.0;
    }

    fn uncount_unconfirmed(&mut self, slot: u32) {
        let Node { last_used, tokens, .. } = *self.node(slot);
        if last_used == PRESUMED {
            self.presumed_tokens -= u64::from(tokens);
        } else {
            self.provisional_tokens -= u64::from(tokens);
        }
        self.unconfirmed_blocks -= 1;
    }

    fn insert_provisional(&mut self, hash: u64, tokens: u32) {
        self.insert(Node { hash, last_used: PROVISIONAL, tokens, pins: 1, ..Node::default() });
        self.provisional_tokens += u64::from(tokens);
        self.unconfirmed_blocks += 1;
    }

    /// Stores a node outside the list of idle blocks, and returns its slot.
    fn insert(&mut self, node: Node) -> u32 {
        let slot = match self.free_slots.pop() {
            Some(slot) => {
                *self.node_mut(slot) = node;
                slot
            }
            None => {
                self.nodes.push(node);
                self.nodes.len() as u32 - 1
            }
        };
        self.slots.insert(node.hash, slot);
        self.total_tokens += u64::from(node.tokens);
        slot
    }

    fn add_pin(&mut self, slot: u32) {
        if self.node(slot).pins == 0 {
            self.unlink(slot);
        }
        self.node_mut(slot).pins += 1;
    }

    /// Adds a block to the list of idle blocks, just newer than the node `older`.
    fn link_after(&mut self, older: u32, slot: u32) {
        let Node { last_used, tokens, .. } = *self.node(slot);
        self.idle_tokens += u64::from(tokens);
        if let Some(total) = self.idle_in_second(last_used) {
            *total = total.saturating_add(tokens);
        }
        let newer = std::mem::replace(&mut self.node_mut(older).newer, slot);
        self.node_mut(newer).older = slot;
        let node = self.node_mut(slot);
        node.older = older;
        node.newer = newer;
    }

    fn unlink(&mut self, slot: u32) {
        let Node { older, newer, tokens, last_used, .. } = *self.node(slot);
        self.idle_tokens -= u64::from(tokens);
        if let Some(total) = self.idle_in_second(last_used) {
            *total = total.saturating_sub(tokens);
        }
        self.node_mut(older).newer = newer;
        self.node_mut(newer).older = older;
    }

    /// Returns `None` for a time that is no longer counted.
    fn idle_in_second(&mut self, time: f64) -> Option<&mut u32> {
        let second = time as u32;
        let entry = &mut self.idle_by_second[second as usize % LIVE_SECONDS];
        if entry.0 < second {
            *entry = (second, 0);
        }
        (entry.0 == second).then_some(&mut entry.1)
    }

    fn remove(&mut self, slot: u32) {
        let Node { hash, tokens, .. } = *self.node(slot);
        self.slots.remove(&hash);
        self.total_tokens -= u64::from(tokens);
        self.free_slots.push(slot);
    }

    fn node(&self, slot: u32) -> &Node {
        &self.nodes[slot as usize]
    }

    fn node_mut(&mut self, slot: u32) -> &mut Node {
        &mut self.nodes[slot as usize]
    }
}

impl Node {
    fn is_confirmed(&self) -> bool {
        self.last_used >= 0.0
    }
}

#[cfg(test)]
mod tests;
