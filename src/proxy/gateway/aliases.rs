//! The names that engines answer for without listing them, as SGLang and llama.cpp do for any name. Clients may use
//! such a name in every request, and must not wait for a listing of the models each time.

use std::sync::atomic::{AtomicU64, Ordering};

const SLOTS: usize = 256;

/// A direct-mapped cache of the names' hashes. A name that another has displaced waits for one more listing.
pub struct Aliases([AtomicU64; SLOTS]);

impl Aliases {
    pub fn new() -> Self {
        Self([const { AtomicU64::new(0) }; SLOTS])
    }

    pub fn insert(&self, model_hash: u64) {
        self.slot(model_hash).store(model_hash, Ordering::Relaxed);
    }

    pub fn contains(&self, model_hash: u64) -> bool {
        self.slot(model_hash).load(Ordering::Relaxed) == model_hash
    }

    fn slot(&self, model_hash: u64) -> &AtomicU64 {
        &self.0[model_hash as usize % SLOTS]
    }
}
