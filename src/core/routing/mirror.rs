//! What we believe one prefix cache holds. As in the engines, a running request pins its blocks,
//! and of the others the least recently used go first.

use std::time::Duration;

use foldhash::HashMap;

use super::fingerprint::Fingerprint;

/// For an engine that does not say: roughly an 8B model on one large GPU.
const USUAL_TOKENS: u64 = 500_000;
/// About 7 MiB, however small the blocks. Open requests keep theirs beyond it.
const MAX_BLOCKS: usize = 100_000;
/// Text says too little about tokens for a smaller error to mean anything.
const TOLERANCE: u64 = 1024;
/// How far one wrong prediction moves the size, and how far it may stray from what the engine said.
const CORRECTION: f64 = 1.05;
const STRAY: f64 = 8.0;
/// A mirror that is too small hides its own error, so right predictions let it grow back.
const RECOVERY: f64 = 1.001;
/// So many prompts in a row, predicted warm and found cold, mean a flushed cache.
const MISSES_TO_FLUSH: u32 = 3;
/// The idle blocks form a ring through this node: `newer` is the next to go.
const RING: u32 = 0;

pub struct Mirror {
    index: HashMap<u64, u32>,
    nodes: Vec<Node>,
    free: Vec<u32>,
    /// The tokens of all its blocks, and of those that no open request has.
    held: u64,
    idle: u64,
    stated: u64,
    /// What replies have taught us of its true size, as a multiple of `stated`.
    scale: f64,
    misses: u32,
    /// How the last prompts began that should have been warm, and were wholly cold.
    cold_starts: [u64; 8],
}

#[derive(Clone, Copy, Default)]
struct Node {
    hash: u64,
    /// In seconds.
    used: f64,
    tokens: u32,
    pins: u32,
    older: u32,
    newer: u32,
}

impl Mirror {
    pub fn new() -> Self {
        Self {
            index: HashMap::default(),
            nodes: vec![Node::default()],
            free: Vec::new(),
            held: 0,
            idle: 0,
            stated: USUAL_TOKENS,
            scale: 1.0,
            misses: 0,
            cold_starts: [0; 8],
        }
    }

    pub fn resize(&mut self, tokens: Option<u64>) {
        self.stated = tokens.unwrap_or(USUAL_TOKENS);
    }

    /// Forgets every block that no open request has.
    pub fn clear(&mut self) {
        while self.evict() {}
        self.nodes.iter_mut().for_each(|node| node.used = 0.0);
        (self.scale, self.misses) = (1.0, 0);
    }

    /// How many leading blocks it holds. Caches mostly agree, so another's answer is a good `guess`.
    pub fn depth(&self, prompt: &Fingerprint, guess: usize) -> usize {
        let holds = |depth: usize| self.index.contains_key(&prompt.blocks[depth].hash);
        let search = |from: usize, to: usize| {
            from + prompt.blocks[from..to].partition_point(|block| self.index.contains_key(&block.hash))
        };
        match guess {
            _ if self.stated == 0 => 0,
            1.. if !holds(guess - 1) => search(0, guess - 1),
            _ if guess < prompt.blocks.len() && holds(guess) => search(guess + 1, prompt.blocks.len()),
            _ => guess,
        }
    }

    /// Seconds since the block that would go next was used; `None` while there is room.
    pub fn staleness(&self, now: Duration) -> Option<f64> {
        (self.held as f64 >= 0.9 * self.capacity()).then(|| match self.node(RING).newer {
            RING => 0.0,
            next => now.as_secs_f64() - self.node(next).used,
        })
    }

    /// The share of the engine's memory that open requests' prompts take.
    pub fn usage(&self) -> f64 {
        ((self.held - self.idle) as f64 / self.stated.max(1) as f64).min(1.0)
    }

    pub fn pin(&mut self, prompt: &Fingerprint, tokens_per_byte: f64) {
        let mut start = 0;
        for block in &prompt.blocks {
            let tokens = ((block.end - start) as f64 * tokens_per_byte).round() as u32;
            start = block.end;
            match self.index.get(&block.hash) {
                Some(&at) => self.hold(at),
                None => self.add(Node { hash: block.hash, tokens, pins: 1, ..Node::default() }),
            }
        }
        // The engine will refuse a prompt that is larger than its cache, and evict nothing for it.
        let tokens = start as f64 * tokens_per_byte;
        let room = self.capacity() + if tokens > self.stated as f64 { tokens } else { 0.0 };
        while (self.held as f64 > room || self.index.len() > MAX_BLOCKS) && self.evict() {}
    }

    /// Only the first `kept` blocks are known to be in the cache.
    pub fn unpin(&mut self, prompt: &Fingerprint, kept: usize, now: Duration) {
        // Deepest first, so that a block always outlives those after it, as `depth` needs.
        for (depth, block) in prompt.blocks.iter().enumerate().rev() {
            let Some(&at) = self.index.get(&block.hash) else { continue };
            let node = self.node_mut(at);
            node.pins -= 1;
            match node.pins {
                // A block with a time has been in the cache for another request.
                0 if depth >= kept && node.used == 0.0 => self.remove(at),
                0 => self.rest(at, now),
                _ if depth < kept => node.used = f64::MIN_POSITIVE,
                _ => {}
            }
        }
    }

    /// Learns from what the engine found cached, against what we had predicted.
    pub fn correct(&mut self, prompt: &Fingerprint, predicted: u64, cached: u64) {
        if let Some(first) = prompt.blocks.first().filter(|_| cached == 0 && predicted > TOLERANCE) {
            // No flush does that twice. The engine sees something in this prompt's start that we do not.
            if self.cold_starts.contains(&first.hash) {
                return;
            }
            self.cold_starts.rotate_right(1);
            self.cold_starts[0] = first.hash;
        }
        // A prompt's start need not have as many tokens to the byte as the whole of it.
        let tolerance = TOLERANCE.max(predicted / 8);
        if predicted > TOLERANCE {
            self.misses = if cached < predicted / 16 { self.misses + 1 } else { 0 };
        }
        if self.misses == MISSES_TO_FLUSH {
            let scale = self.scale;
            self.clear();
            self.scale = scale;
        }
        let scale = if predicted > cached.saturating_add(tolerance) {
            // A size that it has never reached is not what made it wrong.
            (self.held as f64 / self.stated.max(1) as f64).clamp(self.scale / 2.0, self.scale) / CORRECTION
        } else if cached > predicted.saturating_add(tolerance) {
            self.scale * CORRECTION
        } else {
            (self.scale * RECOVERY).min(self.scale.max(1.0))
        };
        self.scale = scale.clamp(1.0 / STRAY, STRAY);
    }

    fn capacity(&self) -> f64 {
        self.stated as f64 * self.scale
    }

    fn add(&mut self, node: Node) {
        let at = self.free.pop().unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() as u32 - 1
        });
        *self.node_mut(at) = node;
        self.index.insert(node.hash, at);
        self.held += u64::from(node.tokens);
    }

    fn hold(&mut self, at: u32) {
        if self.node(at).pins == 0 {
            self.unlink(at);
        }
        self.node_mut(at).pins += 1;
    }

    fn rest(&mut self, at: u32, now: Duration) {
        self.idle += u64::from(self.node(at).tokens);
        let older = std::mem::replace(&mut self.node_mut(RING).older, at);
        self.node_mut(older).newer = at;
        let node = self.node_mut(at);
        (node.older, node.newer, node.used) = (older, RING, now.as_secs_f64().max(f64::MIN_POSITIVE));
    }

    /// Returns whether any block was idle.
    fn evict(&mut self) -> bool {
        let at = self.node(RING).newer;
        if at != RING {
            self.unlink(at);
            self.remove(at);
        }
        at != RING
    }

    fn unlink(&mut self, at: u32) {
        let Node { older, newer, tokens, .. } = *self.node(at);
        self.idle -= u64::from(tokens);
        self.node_mut(older).newer = newer;
        self.node_mut(newer).older = older;
    }

    fn remove(&mut self, at: u32) {
        let Node { hash, tokens, .. } = *self.node(at);
        self.index.remove(&hash);
        self.held -= u64::from(tokens);
        self.free.push(at);
    }

    fn node(&self, at: u32) -> &Node {
        &self.nodes[at as usize]
    }

    fn node_mut(&mut self, at: u32) -> &mut Node {
        &mut self.nodes[at as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Blocks of 1,000 tokens.
    fn prompt(name: u64, blocks: u64) -> Fingerprint {
        Fingerprint::from_blocks((1..=blocks).map(|n| (name << 20 | n, 1000 * n)))
    }

    fn holding(tokens: u64, prompts: &[Fingerprint]) -> Mirror {
        let mut mirror = Mirror::new();
        mirror.resize(Some(tokens));
        prompts.iter().for_each(|prompt| run(&mut mirror, prompt));
        mirror
    }

    fn run(mirror: &mut Mirror, prompt: &Fingerprint) {
        mirror.pin(prompt, 1.0);
        mirror.unpin(prompt, usize::MAX, Duration::ZERO);
    }

    #[test]
    fn the_oldest_prompt_loses_its_end_first_whatever_the_guess() {
        let mirror = holding(6000, &[prompt(1, 4), prompt(2, 4)]);
        for guess in 0..=4 {
            assert_eq!([1, 2, 3].map(|name| mirror.depth(&prompt(name, 4), guess)), [2, 4, 0]);
        }
    }

    #[test]
    fn a_running_prompt_is_never_evicted() {
        let mut mirror = holding(6000, &[]);
        mirror.pin(&prompt(1, 4), 1.0);
        (2..9).for_each(|name| run(&mut mirror, &prompt(name, 2)));
        assert_eq!([1, 7, 8].map(|name| mirror.depth(&prompt(name, 4), 0)), [4, 0, 2]);
    }

    #[test]
    fn a_prompt_that_never_ran_leaves_only_what_others_put_there() {
        let mut mirror = holding(9000, &[]);
        mirror.pin(&prompt(1, 4), 1.0);
        run(&mut mirror, &prompt(1, 2));
        mirror.unpin(&prompt(1, 4), 0, Duration::ZERO);
        assert_eq!((mirror.depth(&prompt(1, 4), 0), mirror.held), (2, 2000));
    }

    #[test]
    fn a_prompt_that_cannot_fit_evicts_nothing() {
        let mut mirror = holding(9000, &[prompt(1, 4)]);
        mirror.pin(&prompt(2, 10), 1.0);
        mirror.unpin(&prompt(2, 10), 0, Duration::ZERO);
        assert_eq!((mirror.depth(&prompt(1, 4), 0), mirror.held), (4, 4000));
    }

    #[test]
    fn a_cache_that_is_off_holds_nothing() {
        assert_eq!(holding(0, &[prompt(1, 4)]).depth(&prompt(1, 4), 4), 0);
    }

    #[test]
    fn a_size_that_is_twice_too_large_or_half_is_corrected() {
        for stated in [50_000, 200_000] {
            let (mut engine, mut mirror) = (holding(100_000, &[]), holding(stated, &[]));
            let mut random = fastrand::Rng::with_seed(1);
            for _ in 0..2000 {
                let prompt = prompt(random.u64(..60), 4);
                let [cached, predicted] =
                    [&engine, &mirror].map(|cache| 1000 * cache.depth(&prompt, 0) as u64);
                run(&mut engine, &prompt);
                run(&mut mirror, &prompt);
                mirror.correct(&prompt, predicted, cached);
            }
            assert!((85e3..115e3).contains(&mirror.capacity()), "{stated}: {}", mirror.capacity());
        }
    }

    #[test]
    fn three_different_cold_prompts_that_should_be_warm_are_a_flush() {
        let mut mirror = holding(9000, &[prompt(1, 4)]);
        let depths = [2, 2, 3, 2, 3, 4].map(|name| {
            mirror.correct(&prompt(name, 4), 4000, 0);
            mirror.depth(&prompt(1, 4), 0)
        });
        assert_eq!(depths, [4, 4, 4, 4, 4, 0]);
    }

    #[test]
    fn tiny_prompts_cannot_outgrow_the_bound() {
        let mut mirror = holding(u64::MAX, &[]);
        (0..MAX_BLOCKS as u64 + 100).for_each(|name| run(&mut mirror, &prompt(name, 1)));
        assert_eq!((mirror.index.len(), mirror.nodes.len()), (MAX_BLOCKS, MAX_BLOCKS + 2));
    }
}
