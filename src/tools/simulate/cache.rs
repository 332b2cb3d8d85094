//! An engine's KV memory: a tree of blocks. Those that running requests hold stay; of the rest, the one
//! that was released longest ago goes first.
//!
//! A block's hash must cover all the blocks before it. Holding a block then holds its parent, so that
//! a prefix which is already held costs nothing to hold again, and a parent outlives its children.

use std::collections::HashMap;

use foldhash::fast::FixedState;

/// The parent of every first block, and the head of the ring of idle blocks.
const ROOT: usize = 0;

/// One engine's KV memory, counted in blocks.
pub struct BlockCache {
    capacity: usize,
    /// The position in `blocks` of each block, by its hash.
    slots: HashMap<u64, usize, FixedState>,
    blocks: Vec<CacheBlock>,
    free_slots: Vec<usize>,
    held: usize,
    idle: usize,
}

#[derive(Clone, Copy, Default)]
struct CacheBlock {
    hash: u64,
    parent: usize,
    /// The number of holds that end here, and of children that are held. At zero the block is in the ring.
    holders: u32,
    older: usize,
    newer: usize,
}

/// One request's claim on its blocks, which lasts until it is given to [`BlockCache::release`].
#[must_use]
pub struct CacheHold {
    last: usize,
    private: usize,
}

impl BlockCache {
    /// Returns an empty cache with room for `capacity` blocks.
    pub fn new(capacity: usize) -> Self {
        let blocks = vec![CacheBlock::default()];
        Self { capacity, slots: HashMap::default(), blocks, free_slots: Vec::new(), held: 0, idle: 0 }
    }

    /// Returns how many leading blocks of `chain` are cached.
    pub fn depth(&self, chain: &[u64]) -> usize {
        chain.partition_point(|hash| self.slots.contains_key(hash))
    }

    /// Returns how many leading blocks of `chain` some request holds.
    pub fn held_depth(&self, chain: &[u64]) -> usize {
        chain.partition_point(|hash| self.slots.get(hash).is_some_and(|&at| self.blocks[at].holders > 0))
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// Returns whether there is room to hold `chain` and `private` more blocks. A request that is larger than the
    /// whole memory fits when it is alone, so that every request ends.
    pub fn fits(&self, chain: &[u64], private: usize) -> bool {
        self.held == 0 || self.held + chain.len() - self.held_depth(chain) + private <= self.capacity
    }

    /// Holds `chain`, and `private` more blocks that nobody can share.
    pub fn hold(&mut self, chain: &[u64], private: usize) -> CacheHold {
        let (known, new) = chain.split_at(self.depth(chain));
        let mut last = known.last().and_then(|hash| self.slots.get(hash)).copied().unwrap_or(ROOT);
        self.add_holder(last);
        self.held += new.len() + private;
        while self.idle > 0 && self.held + self.idle > self.capacity {
            let oldest = self.blocks[ROOT].newer;
            self.unlink(oldest);
            self.remove(oldest);
        }
        for &hash in new {
            last = self.insert(CacheBlock { hash, parent: last, holders: 1, ..CacheBlock::default() });
        }
        CacheHold { last, private }
    }

    /// Ends a hold. Its deepest blocks become the oldest, so that what remains of a prompt still hits.
    pub fn release(&mut self, hold: CacheHold) {
        self.held -= hold.private;
        let mut at = hold.last;
        while at != ROOT {
            self.blocks[at].holders -= 1;
            if self.blocks[at].holders > 0 {
                break;
            }
            self.held -= 1;
            self.link_as_newest(at);
            at = self.blocks[at].parent;
        }
    }

    /// Drops the last `count` blocks of `hold`, which it added and which were never computed.
    pub fn shorten(&mut self, hold: &mut CacheHold, count: usize) {
        for _ in 0..count {
            self.held -= 1;
            self.remove(hold.last);
            hold.last = self.blocks[hold.last].parent;
        }
    }

    fn add_holder(&mut self, mut at: usize) {
        while at != ROOT {
            self.blocks[at].holders += 1;
            if self.blocks[at].holders > 1 {
                break;
            }
            self.held += 1;
            self.unlink(at);
            at = self.blocks[at].parent;
        }
    }

    fn insert(&mut self, block: CacheBlock) -> usize {
        let at = self.free_slots.pop().unwrap_or(self.blocks.len());
        match self.blocks.get_mut(at) {
            Some(free) => *free = block,
            None => self.blocks.push(block),
        }
        self.slots.insert(block.hash, at);
        at
    }

    fn remove(&mut self, at: usize) {
        self.slots.remove(&self.blocks[at].hash);
        self.free_slots.push(at);
    }

    fn link_as_newest(&mut self, at: usize) {
        let newest = std::mem::replace(&mut self.blocks[ROOT].older, at);
        self.blocks[newest].newer = at;
        self.blocks[at].older = newest;
        self.blocks[at].newer = ROOT;
        self.idle += 1;
    }

    fn unlink(&mut self, at: usize) {
        let CacheBlock { older, newer, .. } = self.blocks[at];
        self.blocks[older].newer = newer;
        self.blocks[newer].older = older;
        self.idle -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass(cache: &mut BlockCache, chain: &[u64]) {
        let hold = cache.hold(chain, 0);
        cache.release(hold);
    }

    #[test]
    fn the_prompt_that_was_released_longest_ago_loses_its_end_first() {
        let mut cache = BlockCache::new(6);
        for chain in [&[1, 2, 3][..], &[4, 5, 6], &[1, 2, 3], &[7]] {
            pass(&mut cache, chain);
        }
        assert_eq!([cache.depth(&[1, 2, 3]), cache.depth(&[4, 5, 6]), cache.held()], [3, 2, 0]);
    }

    #[test]
    fn a_shared_prefix_is_held_once_and_until_its_last_holder_ends() {
        let mut cache = BlockCache::new(6);
        let (first, second) = (cache.hold(&[1, 2, 3], 1), cache.hold(&[1, 2, 4], 0));
        assert_eq!(cache.held(), 5);
        assert!(cache.fits(&[1, 2, 5], 0) && !cache.fits(&[1, 2, 5], 1));
        cache.release(first);
        pass(&mut cache, &[7, 8, 9]);
        assert_eq!([cache.depth(&[1, 2, 3]), cache.held_depth(&[1, 2, 4])], [2, 3]);
        cache.release(second);
        assert_eq!(cache.held(), 0);
    }
}
