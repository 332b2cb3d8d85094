//! Finds the prefixes that many conversations start from, such as a system prompt.
//!
//! A request lands on the deepest block that any backend holds. A conversation's next turn lands
//! somewhere new each time; new conversations all land on the end of what they share.

use std::collections::{HashMap, VecDeque};

/// The window holds this many requests for each backend.
const WINDOW: usize = 32;
const MIN_LANDINGS: usize = 3;

#[derive(Default)]
pub struct SharedPrefixes {
    window: VecDeque<u64>,
    landings: HashMap<u64, usize>,
}

impl SharedPrefixes {
    /// Counts a landing, and returns whether that block draws over half of one backend's share.
    pub fn land(&mut self, block: u64, backends: usize) -> bool {
        while self.window.len() >= WINDOW * backends
            && let Some(old) = self.window.pop_front()
        {
            if self.landings.get_mut(&old).is_some_and(|count| {
                *count -= 1;
                *count == 0
            }) {
                self.landings.remove(&old);
            }
        }
        self.window.push_back(block);
        let count = self.landings.entry(block).or_default();
        *count += 1;
        *count >= MIN_LANDINGS.max(self.window.len() / (2 * backends))
    }
}
