//! Finds the prefixes that many conversations start from, such as a system prompt.
//!
//! A request lands on the deepest block that any backend holds. A conversation's next turn lands
//! somewhere new each time; new conversations land on the end of what they share, or nowhere.

use std::collections::{HashMap, VecDeque};

/// The window holds this many requests for each backend.
const WINDOW: usize = 32;
const MIN_LANDINGS: usize = 3;

#[derive(Default)]
pub struct SharedPrefixes {
    window: VecDeque<Option<u64>>,
    landings: HashMap<Option<u64>, usize>,
    /// Places with one landing, which are next turns.
    once: usize,
}

impl SharedPrefixes {
    /// Counts a landing, and returns whether that block draws half of one backend's share of new conversations.
    pub fn land(&mut self, block: Option<u64>, backends: usize) -> bool {
        while self.window.len() >= WINDOW * backends
            && let Some(old) = self.window.pop_front()
        {
            self.count(old, -1);
        }
        self.window.push_back(block);
        let landings = self.count(block, 1);
        block.is_some() && landings >= MIN_LANDINGS.max((self.window.len() - self.once) / (2 * backends))
    }

    fn count(&mut self, block: Option<u64>, change: isize) -> usize {
        let before = self.landings.remove(&block).unwrap_or(0);
        let after = before.saturating_add_signed(change);
        self.once = self.once + usize::from(after == 1) - usize::from(before == 1);
        if after > 0 {
            self.landings.insert(block, after);
        }
        after
    }
}
