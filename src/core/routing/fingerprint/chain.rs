//! Cuts a stream of bytes into hashed blocks. How the stream arrives makes no difference.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Block;

/// Small blocks tell short prompts apart; larger ones keep long prompts cheap to schedule.
const SMALLEST: u64 = 256;
const LARGEST: u64 = 2048;
/// Between the two, a block is this fraction of what came before it.
const GROWTH: u64 = 16;
/// What lies beyond goes into the last block.
pub const MAX_BLOCKS: usize = 2048;

pub struct Chain {
    blocks: Vec<Block>,
    /// The block in the making, and the size at which it is full.
    open: Vec<u8>,
    size: usize,
    hash: u64,
    end: u64,
}

impl Chain {
    pub fn new() -> Self {
        let (blocks, open) = (Vec::with_capacity(16), Vec::with_capacity(4 * SMALLEST as usize));
        Self { blocks, open, size: SMALLEST as usize, hash: 0, end: 0 }
    }

    /// Changes every later hash, and weighs nothing.
    pub fn seed(&mut self, bytes: &[u8]) {
        self.cut();
        self.hash = xxh3_64_with_seed(bytes, self.hash);
    }

    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) {
        match self.open.len() + bytes.len() < self.size {
            true => self.open.extend_from_slice(bytes),
            false => self.overflow(bytes),
        }
    }

    fn overflow(&mut self, mut bytes: &[u8]) {
        while let Some((head, rest)) = bytes.split_at_checked(self.size - self.open.len()) {
            if self.open.is_empty() {
                self.link(xxh3_64(head), head.len());
            } else {
                self.open.extend_from_slice(head);
                self.cut();
            }
            bytes = rest;
        }
        self.open.extend_from_slice(bytes);
    }

    /// Ends a block with a digest, which stands for `weight` bytes.
    pub fn write_digest(&mut self, digest: u64, weight: u64) {
        self.end += weight;
        self.write(&digest.to_le_bytes());
        self.cut();
    }

    /// Ends a block, so that the next turn extends the chain. Thousands of short messages share
    /// blocks instead, and leave room for the rest of the prompt.
    pub fn end_message(&mut self) {
        if self.blocks.len() < MAX_BLOCKS / 2 {
            self.cut();
        }
    }

    pub fn finish(mut self) -> Vec<Block> {
        self.cut();
        self.blocks
    }

    fn cut(&mut self) {
        if !self.open.is_empty() {
            self.link(xxh3_64(&self.open), self.open.len());
            self.open.clear();
        }
    }

    fn link(&mut self, digest: u64, bytes: usize) {
        // A seed for the block's own bytes would cost a new secret each time.
        let hash = xxh3_64_with_seed(&digest.to_le_bytes(), self.hash);
        (self.hash, self.end) = (hash, self.end + bytes as u64);
        // Whole token ids, and whole stripes of the hash.
        self.size = (self.end / GROWTH / 64 * 64).clamp(SMALLEST, LARGEST) as usize;
        self.blocks.truncate(MAX_BLOCKS - 1);
        self.blocks.push(Block { hash, end: self.end });
    }
}
