//! Keeps the cost of a decision from growing with a large fleet. A request is weighed on the backends that were last sent
//! its prefix, and on a few dozen others that could take it at once.

use super::{BackendId, Fingerprint};

/// A fleet of up to this size is always weighed whole.
const MAX_WHOLE: usize = 128;
const OTHERS: usize = 32;
/// The most backends that are listed for having been sent a part of the prompt.
const MAX_HOLDERS: usize = 4;
/// The holders are taken from this many of a prompt's last known blocks.
const MAX_BLOCKS_READ: usize = 32;
/// The table has about twice as many entries as the caches have blocks.
const ENTRIES_PER_BACKEND: usize = 4096;
const MAX_ENTRIES: usize = 1 << 23;
/// Besides a prompt's last two blocks, only each such block is noted.
const STRIDE: usize = 8;

#[derive(Default)]
pub struct Shortlist {
    /// Half of a block's hash, and half of the id of the backend that was last sent it. The other half of the hash gives
    /// the position, where a later block replaces an earlier. The table is empty until a fleet is large.
    last_sent: Vec<(u32, u32)>,
}

impl Shortlist {
    /// Makes room for a fleet of this size. The table is not made anew when a fleet grows a little, since that forgets all.
    pub fn grow_for(&mut self, backends: usize) {
        let entries = (backends * ENTRIES_PER_BACKEND).next_power_of_two().min(MAX_ENTRIES);
        if backends > MAX_WHOLE && 4 * self.last_sent.len() <= entries {
            self.last_sent = vec![(0, 0); entries];
        }
    }

    /// Returns `None` if all of `eligible` should be weighed. `turn` counts up, so that the others take turns.
    pub fn of(
        &self,
        eligible: &[BackendId],
        prompt: &Fingerprint,
        turn: u64,
        is_open: impl Fn(BackendId) -> bool,
    ) -> Option<Vec<BackendId>> {
        if eligible.len() <= MAX_WHOLE || self.last_sent.is_empty() {
            return None;
        }
        let (last, first) = eligible.split_at((turn as usize).wrapping_mul(OTHERS + 1) % eligible.len());
        let in_turn = first.iter().chain(last).copied();
        let mut listed = Vec::from_iter(in_turn.clone().filter(|&id| is_open(id)).take(OTHERS));
        if listed.is_empty() {
            listed.extend(in_turn.take(OTHERS));
        }
        let holders = prompt.blocks.iter().rev().filter_map(|block| {
            let (hash, backend) = self.last_sent[self.position(block.hash)];
            (hash == (block.hash >> 32) as u32).then_some(backend)
        });
        // Most blocks of a prompt name the same backend.
        let mut distinct = Vec::new();
        for holder in holders.take(MAX_BLOCKS_READ) {
            if distinct.len() < MAX_HOLDERS && !distinct.contains(&holder) {
                distinct.push(holder);
            }
        }
        for holder in distinct {
            listed.extend(eligible.iter().find(|id| id.short() == holder).filter(|id| !listed.contains(id)));
        }
        Some(listed)
    }

    pub fn sent(&mut self, prompt: &Fingerprint, backend: BackendId) {
        if self.last_sent.is_empty() {
            return;
        }
        let blocks = &prompt.blocks;
        for block in blocks.iter().step_by(STRIDE).chain(blocks.iter().rev().take(2)) {
            let position = self.position(block.hash);
            self.last_sent[position] = ((block.hash >> 32) as u32, backend.short());
        }
    }

    fn position(&self, hash: u64) -> usize {
        hash as usize & (self.last_sent.len() - 1)
    }
}
