//! The memory for all bodies that are held whole, of requests and of replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

/// In bytes. A count of bodies would not do: 1,000 of 10 MB are 10 GB.
#[derive(Default)]
pub struct Memory {
    /// What has arrived.
    held: AtomicUsize,
    /// Room set aside for the lengths that clients claim. It is only address space until it is written
    /// to, so a false claim keeps nobody out.
    reserved: AtomicUsize,
}

/// One body's part of it, given back when it is dropped.
pub struct Portion {
    memory: Arc<Memory>,
    /// For all bodies.
    limit: usize,
    held: usize,
    reserved: usize,
}

/// A body, and its portion of the memory.
pub struct Held {
    pub bytes: Bytes,
    _portion: Portion,
}

impl Portion {
    pub fn of(memory: &Arc<Memory>, limit: usize) -> Self {
        Self { memory: memory.clone(), limit, held: 0, reserved: 0 }
    }

    /// Whether `more` bytes would fit as things are.
    pub fn has_room(&self, more: usize) -> bool {
        more <= self.limit.saturating_sub(self.memory.held.load(Relaxed))
    }

    /// Returns whether they fit. They count either way.
    pub fn charge(&mut self, more: usize) -> bool {
        self.held += more;
        more <= self.limit.saturating_sub(self.memory.held.fetch_add(more, Relaxed))
    }

    pub fn reserve(&mut self, length: usize) -> bool {
        let fits = |all: usize| Some(all + length).filter(|all| *all <= self.limit);
        let reserved = self.memory.reserved.try_update(Relaxed, Relaxed, fits).is_ok();
        self.reserved = if reserved { length } else { 0 };
        reserved
    }

    /// Hands all that it has over to `bytes`.
    pub fn hold(&mut self, bytes: Bytes) -> Held {
        Held { bytes, _portion: std::mem::replace(self, Self::of(&self.memory, self.limit)) }
    }
}

impl Drop for Portion {
    fn drop(&mut self) {
        for (all, own) in [(&self.memory.held, self.held), (&self.memory.reserved, self.reserved)] {
            if own > 0 {
                all.fetch_sub(own, Relaxed);
            }
        }
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
