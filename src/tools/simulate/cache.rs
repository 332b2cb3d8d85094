//! An engine's KV memory: a tree of blocks. Those that running requests hold stay; of the rest, the one
//! that was released longest ago goes first.
//!
//! A block's hash must cover all the blocks before it. Holding a block then holds its parent, so that
//! a prefix which is already held costs nothing to hold again, and a parent outlives its children.

use std::collections::HashMap;

use foldhash::fast::FixedState;

/// The parent of every first block, and the head of the ring of idle blocks.
const ROOT: usize = 0;

pub struct Cache {
    capacity: usize,
    places: HashMap<u64, usize, FixedState>,
    blocks: Vec<Block>,
    vacant: Vec<usize>,
    held: usize,
    idle: usize,
}

#[derive(Clone, Copy, Default)]
struct Block {
    hash: u64,
    parent: usize,
    /// The holds that end here, and the children that are held. At zero it is in the ring.
    holders: u32,
    older: usize,
    newer: usize,
}

/// One request's blocks, until it is given to `release`.
#[must_use]
pub struct Hold {
    last: usize,
    private: usize,
}

impl Cache {
    /// `capacity` is in blocks.
    pub fn new(capacity: usize) -> Self {
        let blocks = vec![Block::default()];
        Self { capacity, places: HashMap::default(), blocks, vacant: Vec::new(), held: 0, idle: 0 }
    }

    /// How many leading blocks of `chain` are here.
    pub fn depth(&self, chain: &[u64]) -> usize {
        chain.partition_point(|hash| self.places.contains_key(hash))
    }

    /// How many leading blocks of `chain` some request holds.
    pub fn held_depth(&self, chain: &[u64]) -> usize {
        chain.partition_point(|hash| self.places.get(hash).is_some_and(|&at| self.blocks[at].holders > 0))
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// A request that is larger than the whole memory fits when it is alone, so that every request ends.
    pub fn fits(&self, chain: &[u64], private: usize) -> bool {
        self.held == 0 || self.held + chain.len() - self.held_depth(chain) + private <= self.capacity
    }

    /// Holds `chain`, and `private` more blocks that nobody can share.
    pub fn hold(&mut self, chain: &[u64], private: usize) -> Hold {
        let (known, new) = chain.split_at(self.depth(chain));
        let mut last = known.last().and_then(|hash| self.places.get(hash)).copied().unwrap_or(ROOT);
        self.wake(last);
        self.held += new.len() + private;
        while self.idle > 0 && self.held + self.idle > self.capacity {
            let oldest = self.blocks[ROOT].newer;
            self.leave_ring(oldest);
            self.remove(oldest);
        }
        for &hash in new {
            last = self.insert(Block { hash, parent: last, holders: 1, ..Block::default() });
        }
        Hold { last, private }
    }

    /// The deepest blocks become the oldest, so that what remains of a prompt still hits.
    pub fn release(&mut self, hold: Hold) {
        self.held -= hold.private;
        let mut at = hold.last;
        while at != ROOT {
            self.blocks[at].holders -= 1;
            if self.blocks[at].holders > 0 {
                break;
            }
            self.held -= 1;
            self.join_ring(at);
            at = self.blocks[at].parent;
        }
    }

    /// Drops the last `count` blocks of `hold`, which it added and which were never computed.
    pub fn shorten(&mut self, hold: &mut Hold, count: usize) {
        for _ in 0..count {
            self.held -= 1;
            self.remove(hold.last);
            hold.last = self.blocks[hold.last].parent;
        }
    }

    fn wake(&mut self, mut at: usize) {
        while at != ROOT {
            self.blocks[at].holders += 1;
            if self.blocks[at].holders > 1 {
                break;
            }
            self.held += 1;
            self.leave_ring(at);
            at = self.blocks[at].parent;
        }
    }

    fn insert(&mut self, block: Block) -> usize {
        let at = self.vacant.pop().unwrap_or(self.blocks.len());
        match self.blocks.get_mut(at) {
            Some(vacant) => *vacant = block,
            None => self.blocks.push(block),
        }
        self.places.insert(block.hash, at);
        at
    }

    fn remove(&mut self, at: usize) {
        self.places.remove(&self.blocks[at].hash);
        self.vacant.push(at);
    }

    fn join_ring(&mut self, at: usize) {
        let newest = std::mem::replace(&mut self.blocks[ROOT].older, at);
        self.blocks[newest].newer = at;
        (self.blocks[at].older, self.blocks[at].newer) = (newest, ROOT);
        self.idle += 1;
    }

    fn leave_ring(&mut self, at: usize) {
        let Block { older, newer, .. } = self.blocks[at];
        self.blocks[older].newer = newer;
        self.blocks[newer].older = older;
        self.idle -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass(cache: &mut Cache, chain: &[u64]) {
        let hold = cache.hold(chain, 0);
        cache.release(hold);
    }

    #[test]
    fn the_prompt_that_was_released_longest_ago_loses_its_end_first() {
        let mut cache = Cache::new(6);
        for chain in [&[1, 2, 3][..], &[4, 5, 6], &[1, 2, 3], &[7]] {
            pass(&mut cache, chain);
        }
        assert_eq!([cache.depth(&[1, 2, 3]), cache.depth(&[4, 5, 6]), cache.held()], [3, 2, 0]);
    }

    #[test]
    fn a_shared_prefix_is_held_once_and_until_its_last_holder_ends() {
        let mut cache = Cache::new(6);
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
