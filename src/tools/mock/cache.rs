//! The prefix cache. A block's key covers everything before it, so a block hits only in its place.

use lru::LruCache;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::tokens::Token;

pub struct BlockCache {
    block_size: usize,
    /// The most blocks that are kept. Beyond it, the least recently used one is evicted.
    capacity: usize,
    blocks: LruCache<u64, ()>,
}

impl BlockCache {
    pub fn new(block_size: usize, capacity: usize) -> Self {
        Self { block_size, capacity, blocks: LruCache::unbounded() }
    }

    /// Returns how many tokens of `prompt` are cached. The last is always computed, since it yields the
    /// logits.
    pub fn lookup(&self, salt: &str, prompt: &[Token]) -> usize {
        let keys = keys(salt, &prompt[..prompt.len().saturating_sub(1)], self.block_size);
        keys.iter().take_while(|key| self.blocks.contains(key)).count() * self.block_size
    }

    /// Caches the whole blocks of `tokens`, and returns how many of the tokens the cache now holds.
    pub fn store(&mut self, salt: &str, tokens: &[Token]) -> usize {
        let keys = keys(salt, tokens, self.block_size);
        // Blocks are added back to front, so that a sequence is evicted from its end and what remains still
        // hits.
        for &key in keys.iter().rev() {
            self.blocks.put(key, ());
        }
        while self.blocks.len() > self.capacity {
            self.blocks.pop_lru();
        }
        keys.len().min(self.capacity) * self.block_size
    }
}

/// Returns the key of each whole block.
pub fn keys(salt: &str, tokens: &[Token], block_size: usize) -> Vec<u64> {
    let mut key = xxh3_64(salt.as_bytes());
    let chained = tokens.chunks_exact(block_size).map(|block| {
        key = hash(key, block);
        key
    });
    chained.collect()
}

pub fn hash(parent: u64, tokens: &[Token]) -> u64 {
    xxh3_64_with_seed(&tokens.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>(), parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_blocks_before_the_last_token_hit() {
        let mut cache = BlockCache::new(16, 100);
        let prompt = Vec::from_iter(0..49);
        cache.store("", &prompt);
        assert_eq!(cache.lookup("", &prompt), 48);
        assert_eq!(cache.lookup("", &prompt[..48]), 32);
    }

    #[test]
    fn a_block_misses_under_another_salt_or_in_another_place() {
        let mut cache = BlockCache::new(2, 100);
        cache.store("a", &[1, 2, 3, 4]);
        assert_eq!(cache.lookup("b", &[1, 2, 3, 4, 5]), 0);
        assert_eq!(cache.lookup("a", &[3, 4, 5]), 0);
    }

    #[test]
    fn a_full_cache_drops_the_end_of_the_oldest_sequence() {
        let mut cache = BlockCache::new(1, 4);
        cache.store("", &[1, 2, 3]);
        cache.store("", &[7, 8]);
        assert_eq!(cache.lookup("", &[1, 2, 3, 0]), 2);
        assert_eq!(cache.lookup("", &[7, 8, 0]), 2);
    }
}
