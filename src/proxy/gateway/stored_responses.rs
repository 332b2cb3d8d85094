//! Which backend stored a response of `/v1/responses`, so that requests about it go there. This is for the ids that
//! engines choose. One that the gateway chose names its owner and its backend by itself.

use std::num::NonZeroUsize;
use std::sync::Mutex;

use lru::LruCache;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::core::planner::ResponseId;
use crate::core::routing::BackendId;
use crate::core::sync::lock;

/// Beyond this many, the least recently used response is forgotten.
const MAX_RESPONSES: NonZeroUsize = NonZeroUsize::new(1 << 18).unwrap();

/// The backends, by the hash of a response's id and of the name of the key that got it.
pub struct StoredResponses(Mutex<LruCache<u64, BackendId>>);

impl StoredResponses {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_RESPONSES)))
    }

    pub fn insert(&self, key: Option<&str>, id: &str, backend: BackendId) {
        if ResponseId::parse(id).is_none_or(|id| !id.belongs_to(key)) {
            lock(&self.0).put(entry_hash(key, id), backend);
        }
    }

    pub fn backend_of(&self, key: Option<&str>, id: &str) -> Option<BackendId> {
        lock(&self.0).get(&entry_hash(key, id)).copied()
    }
}

fn entry_hash(key: Option<&str>, id: &str) -> u64 {
    xxh3_64_with_seed(id.as_bytes(), key.map_or(0, |name| xxh3_64(name.as_bytes())))
}
