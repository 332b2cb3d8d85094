//! The bytes of a line. Each ends with a keyed hash of its own bytes and of the hash before it.

use std::io::Write;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::record::{FORMAT, Time};

const FIELD: &[u8] = b",\"chain\":\"";
const HASH: usize = 32;
/// Room for most records in one allocation.
const USUAL_SIZE: usize = 2048;

/// Derived from the log's key, so that no digest of a client's text can pass for a line's hash.
#[derive(Clone, Copy)]
pub struct ChainKey([u8; blake3::KEY_LEN]);

/// The end of one process's chain.
#[derive(Clone)]
pub struct Chain {
    key: ChainKey,
    pub end: Link,
}

/// Names a line, and through its hash all lines before it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Link {
    pub instance: String,
    /// Empty in a checkpoint that is a copy of a line.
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
pub enum Note<'a> {
    Segment {
        time: Time,
        segment: &'a str,
        key_id: String,
        previous: &'a [Link],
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

/// An entry or a note as a JSON object, which has no place in the chain yet.
#[derive(Clone)]
pub struct Body(Vec<u8>);

impl ChainKey {
    pub fn of(key: &blake3::Hash) -> Self {
        Self(blake3::derive_key("tokenweir audit chain 1", key.as_bytes()))
    }

    /// Tells a wrong key from a changed line.
    pub fn id(&self) -> String {
        hex::encode(&blake3::derive_key("tokenweir audit key id 1", &self.0)[..4])
    }

    pub fn hash(&self, previous: &str, covered: &[u8]) -> String {
        let hash = blake3::Hasher::new_keyed(&self.0).update(previous.as_bytes()).update(covered).finalize();
        super::key::short(hash)
    }
}

impl Chain {
    pub fn new(key: ChainKey, instance: String) -> Self {
        let (segment, chain) = Default::default();
        Self { key, end: Link { instance, segment, seq: 0, time: Timestamp::UNIX_EPOCH, chain } }
    }

    /// A segment's first line holds its predecessors' hashes, so that the segment verifies alone.
    pub fn begin(&mut self, segment: &str, previous: &[Link], now: Timestamp, text: &mut Vec<u8>) {
        (self.end.segment, self.end.chain) = (segment.to_owned(), String::new());
        let head = Note::Segment { time: Time(now), segment, key_id: self.key.id(), previous };
        self.append(&Body::of(&head), now, text);
    }

    pub fn append(&mut self, body: &Body, now: Timestamp, text: &mut Vec<u8>) {
        let (start, end) = (text.len(), &mut self.end);
        (end.seq, end.time) = (end.seq + 1, now);
        write!(text, r#"{{"v":{FORMAT},"instance":"{}","seq":{},"#, end.instance, end.seq)
            .unwrap_or_default();
        text.extend(&body.0[1..body.0.len() - 1]);
        end.chain = self.key.hash(&end.chain, &text[start..]);
        [FIELD, end.chain.as_bytes(), b"\"}\n"].into_iter().for_each(|part| text.extend(part));
    }
}

impl Body {
    /// `entry` is a tagged enum.
    pub fn of(entry: &impl Serialize) -> Self {
        let mut text = Vec::with_capacity(USUAL_SIZE);
        let Err(error) = serde_json::to_writer(&mut text, entry) else { return Self(text) };
        let (time, reason) = (Time(Timestamp::now()), error.to_string());
        Self::of(&Note::Gap { time, since: time, lost: 1, reason: &reason })
    }

    /// In memory.
    pub fn size(&self) -> usize {
        self.0.capacity()
    }
}

/// The bytes that a line's hash covers, and that hash.
pub fn split(line: &[u8]) -> Option<(&[u8], &str)> {
    let line = line.strip_suffix(b"\"}")?;
    let (rest, hash) = line.split_at(line.len().checked_sub(HASH)?);
    Some((rest.strip_suffix(FIELD)?, str::from_utf8(hash).ok()?))
}

/// Why a line with this `v` and `type` is none of ours. A new type is fine, but a mangled `request` must
/// not vanish in silence.
pub fn foreign(v: u32, kind: &str) -> Option<String> {
    if v != FORMAT {
        return Some(format!("format {v} is not one that this version reads"));
    }
    let is_word = kind.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    (kind.is_empty() || !is_word).then(|| format!("`{kind:.40}` is not a type of line"))
}
