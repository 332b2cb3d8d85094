//! Cuts a stream of bytes into hashed blocks. How the stream arrives makes no difference.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Block;

/// Small blocks tell short prompts apart; larger ones keep long prompts cheap to schedule.
const MIN_BLOCK_BYTES: u64 = 256;
const MAX_BLOCK_BYTES: u64 = 2048;
/// Between those sizes, a block is the length of the prompt before it, divided by this.
const GROWTH_DIVISOR: u64 = 16;
/// The most blocks in a chain. The rest of a longer prompt goes into the last block.
pub const MAX_BLOCKS: usize = 2048;

/// Builds a fingerprint's blocks from a stream of bytes.
pub struct ChainBuilder {
    blocks: Vec<Block>,
    /// The bytes of the block that is being filled.
    buffer: Vec<u8>,
    /// The size at which that block is full.
    block_size: usize,
    /// The hash of all that came before that block.
    hash: u64,
    end: u64,
}

impl ChainBuilder {
    pub fn new() -> Self {
        Self {
            blocks: Vec::with_capacity(16),
            buffer: Vec::with_capacity(4 * MIN_BLOCK_BYTES as usize),
            block_size: MIN_BLOCK_BYTES as usize,
            hash: 0,
            end: 0,
        }
    }

    /// Mixes `bytes` into every later hash, without adding to the prompt's length.
    pub fn seed(&mut self, bytes: &[u8]) {
        self.end_block();
        self.hash = xxh3_64_with_seed(bytes, self.hash);
    }

    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) {
        if self.buffer.len() + bytes.len() < self.block_size {
            self.buffer.extend_from_slice(bytes);
        } else {
            self.write_across_blocks(bytes);
        }
    }

    fn write_across_blocks(&mut self, mut bytes: &[u8]) {
        while let Some((head, rest)) = bytes.split_at_checked(self.block_size - self.buffer.len()) {
            if self.buffer.is_empty() {
                self.push_block(xxh3_64(head), head.len());
            } else {
                self.buffer.extend_from_slice(head);
                self.end_block();
            }
            bytes = rest;
        }
        self.buffer.extend_from_slice(bytes);
    }

    /// Ends a block with a digest, which stands for `weight` bytes.
    pub fn write_digest(&mut self, digest: u64, weight: u64) {
        self.end += weight;
        self.write(&digest.to_le_bytes());
        self.end_block();
    }

    /// Ends a block, so that the next turn extends the chain. Thousands of short messages share
    /// blocks instead, and leave room for the rest of the prompt.
    pub fn end_message(&mut self) {
        if self.blocks.len() < MAX_BLOCKS / 2 {
            self.end_block();
        }
    }

    pub fn finish(mut self) -> Vec<Block> {
        self.end_block();
        self.blocks
    }

    fn end_block(&mut self) {
        if !self.buffer.is_empty() {
            self.push_block(xxh3_64(&self.buffer), self.buffer.len());
            self.buffer.clear();
        }
    }

    fn push_block(&mut self, digest: u64, bytes: usize) {
        // The digest is hashed again, because seeding XXH3 over a long input derives a new secret each time.
        let hash = xxh3_64_with_seed(&digest.to_le_bytes(), self.hash);
        self.hash = hash;
        self.end += bytes as u64;
        // A multiple of 64 bytes holds whole token ids, and whole stripes of XXH3.
        self.block_size =
            (self.end / GROWTH_DIVISOR / 64 * 64).clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES) as usize;
        self.blocks.truncate(MAX_BLOCKS - 1);
        self.blocks.push(Block { hash, end: self.end });
    }
}
