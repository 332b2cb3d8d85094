//! Which backend stored a response of `/v1/responses`, so that requests about it go there.

use std::num::NonZeroUsize;
use std::sync::Mutex;

use lru::LruCache;
use xxhash_rust::xxh3::xxh3_64;

use crate::core::routing::BackendId;
use crate::core::sync::lock;

/// Beyond this many, the least recently used response is forgotten.
const MAX_RESPONSES: NonZeroUsize = NonZeroUsize::new(1 << 18).unwrap();

/// The backends, by the hash of a response's id.
pub struct StoredResponses(Mutex<LruCache<u64, BackendId>>);

impl StoredResponses {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_RESPONSES)))
    }

    pub fn insert(&self, id: &str, backend: BackendId) {
        lock(&self.0).put(xxh3_64(id.as_bytes()), backend);
    }

    pub fn backend_of(&self, id: &str) -> Option<BackendId> {
        lock(&self.0).get(&xxh3_64(id.as_bytes())).copied()
    }
}
