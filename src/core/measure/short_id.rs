//! The ids by which a record names a backend's settings and weights.

use std::fmt;

use serde::{Serialize, Serializer};
use xxhash_rust::xxh3::xxh3_64;

/// A hash that is written as 12 hex digits. The same text gives the same id in every release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ShortId(#[cfg_attr(test, schemars(with = "String"))] u64);

impl ShortId {
    pub fn of(text: &str) -> Self {
        Self(xxh3_64(text.as_bytes()) >> 16)
    }
}

impl fmt::Display for ShortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

impl Serialize for ShortId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
