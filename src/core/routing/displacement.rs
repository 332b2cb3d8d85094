//! Chooses whose request leaves a full queue, so that no key can keep the others out of it.

use std::collections::BTreeMap;

use super::{Holding, KeyId, SchedulerOptions};

/// What each key has in the queues of all schedulers, whose bounds are common.
#[derive(Default)]
pub struct QueuedByKey(BTreeMap<KeyId, Holding>);

impl QueuedByKey {
    pub fn add(&mut self, key: KeyId, holding: Holding) {
        let sum = self.0.entry(key).or_default();
        sum.requests += holding.requests;
        sum.bytes += holding.bytes;
    }

    /// Takes out a request that has been displaced.
    pub fn remove(&mut self, key: KeyId, bytes: u64) {
        if let Some(holding) = self.0.get_mut(&key) {
            holding.requests = holding.requests.saturating_sub(1);
            holding.bytes = holding.bytes.saturating_sub(bytes);
        }
    }

    /// Returns whether a request of so many `bytes` fits within the bound on bytes.
    pub fn has_bytes_for(&self, bytes: u64, options: &SchedulerOptions) -> bool {
        self.0.values().map(|holding| holding.bytes).sum::<u64>() + bytes <= options.max_bytes
    }

    /// Returns the key that holds the most of the bound that a request of `key` has met, if that is more than `key`
    /// would hold with it.
    pub fn larger_than(&self, key: KeyId, bytes: u64, options: &SchedulerOptions) -> Option<KeyId> {
        if bytes > options.max_bytes {
            return None;
        }
        let is_by_count = self.has_bytes_for(bytes, options);
        let size = |holding: &Holding| if is_by_count { holding.requests as u64 } else { holding.bytes };
        let own = self.0.get(&key).map_or(0, size) + size(&Holding { requests: 1, bytes });
        let (most, largest) = self.0.iter().map(|(&other, holding)| (size(holding), other)).max()?;
        (most > own).then_some(largest)
    }
}
