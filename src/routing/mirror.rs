//! What we believe one backend's prefix cache holds: the blocks that we sent it, least recently used out.

use lru::LruCache;

use super::fingerprint::{BYTES_PER_TOKEN, Fingerprint};

/// For an engine that does not say: roughly an 8B model on one large GPU.
const USUAL_TOKENS: u64 = 500_000;
/// About 8 MiB for each backend, however small the blocks.
const MAX_BLOCKS: usize = 1 << 17;

pub struct Mirror {
    /// Each block's own bytes, by hash.
    blocks: LruCache<u64, u64>,
    held: u64,
    capacity: u64,
}

impl Mirror {
    pub fn new() -> Self {
        Self { blocks: LruCache::unbounded(), held: 0, capacity: USUAL_TOKENS * BYTES_PER_TOKEN }
    }

    pub fn resize(&mut self, tokens: Option<u64>) {
        self.capacity = tokens.unwrap_or(USUAL_TOKENS).saturating_mul(BYTES_PER_TOKEN);
    }

    pub fn clear(&mut self) {
        self.blocks.clear();
        self.held = 0;
    }

    /// How many leading blocks it holds.
    pub fn depth(&self, prompt: &Fingerprint) -> usize {
        prompt.blocks.partition_point(|block| self.blocks.contains(&block.hash))
    }

    pub fn insert(&mut self, prompt: &Fingerprint) {
        // Deepest first, so that a block always outlives those after it, as `depth` needs.
        for (depth, block) in prompt.blocks.iter().enumerate().rev() {
            let bytes = block.end - prompt.bytes(depth);
            self.held += bytes;
            self.held -= self.blocks.put(block.hash, bytes).unwrap_or(0);
        }
        while (self.held > self.capacity || self.blocks.len() > MAX_BLOCKS)
            && let Some((_, bytes)) = self.blocks.pop_lru()
        {
            self.held -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fingerprint::tests::of;
    use super::*;

    #[test]
    fn the_oldest_prompt_loses_its_end_first() {
        let prompt = |letter: &str| of(&format!(r#"{{"prompt":"{}"}}"#, letter.repeat(1024)));
        let mut mirror = Mirror::new();
        mirror.resize(Some(384));
        mirror.insert(&prompt("a"));
        mirror.insert(&prompt("b"));
        assert_eq!([mirror.depth(&prompt("a")), mirror.depth(&prompt("b"))], [2, 4]);
    }

    #[test]
    fn tiny_prompts_cannot_outgrow_the_bound() {
        let mut mirror = Mirror::new();
        (0..MAX_BLOCKS + 100).for_each(|n| mirror.insert(&of(&format!(r#"{{"prompt":"{n}"}}"#))));
        assert_eq!(mirror.blocks.len(), MAX_BLOCKS);
    }
}
