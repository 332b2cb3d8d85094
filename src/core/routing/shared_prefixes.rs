//! Finds the prefixes that many conversations start from, such as a system prompt.
//!
//! A request's *branch point* is the deepest block of its prompt that any backend holds. Each turn
//! of a conversation has a new one. New conversations all branch at the end of what they share, or
//! have no branch point.

use std::collections::{HashMap, VecDeque};

/// The window holds this many requests for each backend.
const WINDOW_PER_BACKEND: usize = 32;
/// A prefix is shared only if at least this many requests in the window branch at its end.
const MIN_BRANCHES: usize = 3;

/// The branch points of recent requests.
#[derive(Default)]
pub struct SharedPrefixes {
    window: VecDeque<Option<u64>>,
    /// How often each branch point occurs in the window.
    counts: HashMap<Option<u64>, usize>,
    /// How many branch points occur once. Those requests are later turns, not new conversations.
    singletons: usize,
}

impl SharedPrefixes {
    /// Records a request's branch point, and returns whether the prefix that ends there is shared: whether
    /// it draws half of one backend's share of the new conversations.
    pub fn record(&mut self, branch_point: Option<u64>, backends: usize) -> bool {
        while self.window.len() >= WINDOW_PER_BACKEND * backends
            && let Some(oldest) = self.window.pop_front()
        {
            self.change_count(oldest, -1);
        }
        self.window.push_back(branch_point);
        let branches = self.change_count(branch_point, 1);
        let new_conversations = self.window.len() - self.singletons;
        branch_point.is_some() && branches >= MIN_BRANCHES.max(new_conversations / (2 * backends))
    }

    /// Returns the new count.
    fn change_count(&mut self, branch_point: Option<u64>, change: isize) -> usize {
        let before = self.counts.remove(&branch_point).unwrap_or(0);
        let after = before.saturating_add_signed(change);
        self.singletons = self.singletons + usize::from(after == 1) - usize::from(before == 1);
        if after > 0 {
            self.counts.insert(branch_point, after);
        }
        after
    }
}
