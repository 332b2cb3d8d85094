//! The bytes of a line. Each ends with a keyed hash of its own bytes and of the hash before it.

use std::collections::BTreeMap;
use std::io::Write;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::record::{FORMAT, Time};

const CHAIN_FIELD: &[u8] = b",\"chain\":\"";
/// The number of hex digits in a hash.
const HASH_DIGITS: usize = 32;
/// Most records fit in one allocation of this size.
const USUAL_SIZE: usize = 2048;

/// The key of the chain's hashes. It is derived from the log's key, so that no digest of a client's text can pass for a line's hash.
#[derive(Clone, Copy)]
pub struct ChainKey([u8; blake3::KEY_LEN]);

/// One process's chain: it numbers entries, and links each to the line before it.
#[derive(Clone)]
pub struct HashChain {
    key: ChainKey,
    /// The last line so far.
    pub end: ChainLink,
}

/// A link names a line, and through its hash all lines before it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ChainLink {
    pub instance: String,
    /// The segment's name. It is empty in a checkpoint that is a copy of a line.
    #[serde(default)]
    pub segment: String,
    pub seq: u64,
    #[cfg_attr(test, schemars(with = "String"))]
    pub time: Timestamp,
    #[cfg_attr(test, schemars(schema_with = "crate::core::record::schema::hash"))]
    pub chain: String,
}

/// The lines that the log writes about itself.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum InternalEntry<'a> {
    Segment {
        time: Time,
        segment: &'a str,
        key_id: String,
        previous: &'a [ChainLink],
    },
    UncleanStop {
        time: Time,
        segment: &'a str,
        last_seq: u64,
        torn_bytes: u64,
    },
    Gap {
        time: Time,
        since: Time,
        lost: u64,
        reason: &'a str,
    },
    /// The requests without a valid key that have no record of their own.
    Keyless {
        time: Time,
        since: Time,
        requests: u64,
        statuses: BTreeMap<String, u64>,
    },
    Retention {
        time: Time,
        before: Time,
        deleted: &'a [String],
    },
    Content {
        time: Time,
        id: &'a str,
        file: &'a str,
        #[cfg_attr(test, schemars(schema_with = "crate::core::record::schema::hash"))]
        digest: String,
    },
}

/// An entry as a JSON object, which has no place in the chain yet.
#[derive(Clone)]
pub struct EntryJson(Vec<u8>);

impl ChainKey {
    pub fn derive(key: &blake3::Hash) -> Self {
        Self(blake3::derive_key("tokenweir audit chain 1", key.as_bytes()))
    }

    /// Returns the key's public name, by which `verify` tells a wrong key from a changed line.
    pub fn id(&self) -> String {
        hex::encode(&blake3::derive_key("tokenweir audit key id 1", &self.0)[..4])
    }

    pub fn hash(&self, previous: &str, covered: &[u8]) -> String {
        let hash = blake3::Hasher::new_keyed(&self.0).update(previous.as_bytes()).update(covered).finalize();
        super::key::short_hex(hash)
    }
}

impl HashChain {
    pub fn new(key: ChainKey, instance: String) -> Self {
        let end = ChainLink {
            instance,
            segment: String::new(),
            seq: 0,
            time: Timestamp::now(),
            chain: String::new(),
        };
        Self { key, end }
    }

    /// Appends a segment's first line to `text`. It holds its predecessors' hashes, so that the segment verifies alone.
    pub fn begin_segment(
        &mut self,
        segment: &str,
        previous: &[ChainLink],
        now: Timestamp,
        text: &mut Vec<u8>,
    ) {
        self.end.segment = segment.to_owned();
        self.end.chain.clear();
        let head = InternalEntry::Segment { time: Time(now), segment, key_id: self.key.id(), previous };
        self.append(&EntryJson::new(&head), now, text);
    }

    /// Appends `body` to `text` as the chain's next line.
    pub fn append(&mut self, body: &EntryJson, now: Timestamp, text: &mut Vec<u8>) {
        let start = text.len();
        let end = &mut self.end;
        end.seq += 1;
        end.time = now;
        write!(text, r#"{{"v":{FORMAT},"instance":"{}","seq":{},"#, end.instance, end.seq)
            .unwrap_or_default();
        text.extend(&body.0[1..body.0.len() - 1]);
        end.chain = self.key.hash(&end.chain, &text[start..]);
        text.extend(CHAIN_FIELD);
        text.extend(end.chain.as_bytes());
        text.extend(b"\"}\n");
    }
}

impl EntryJson {
    /// `entry` must serialize as an object with a `type`. One that cannot be serialized becomes a `gap` line.
    pub fn new(entry: &impl Serialize) -> Self {
        let mut text = Vec::with_capacity(USUAL_SIZE);
        let Err(error) = serde_json::to_writer(&mut text, entry) else { return Self(text) };
        let time = Time(Timestamp::now());
        Self::new(&InternalEntry::Gap { time, since: time, lost: 1, reason: &error.to_string() })
    }

    #[cfg(test)]
    pub fn to_value(&self) -> serde_json::Value {
        serde_json::from_slice(&self.0).unwrap()
    }

    /// Returns the bytes of memory that it holds.
    pub fn size(&self) -> usize {
        self.0.capacity()
    }
}

/// Returns the bytes that a line's hash covers, and that hash.
pub fn split(line: &[u8]) -> Option<(&[u8], &str)> {
    let line = line.strip_suffix(b"\"}")?;
    let (rest, hash) = line.split_at(line.len().checked_sub(HASH_DIGITS)?);
    Some((rest.strip_suffix(CHAIN_FIELD)?, str::from_utf8(hash).ok()?))
}
