//! A parameter's value.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use serde::ser::{Error, SerializeMap};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use crate::core::wire::json::{self, Json};

#[derive(Clone, Debug)]
pub enum Value {
    /// The parameter is off: there is no seed, no limit or no constraint.
    Off,
    Flag(bool),
    /// An integer, wide enough for any engine's seed, signed or not.
    Integer(i128),
    Number(f64),
    /// Anything else: a word, a list, an object.
    Compound(Compound),
}

#[derive(Clone, Debug)]
pub struct Compound {
    /// An `Arc<str>` could only be made by a second copy, and this may be as large as a body.
    json: Arc<Box<str>>,
    count: usize,
    /// Whether the value may hold users' text, and so is serialized as its count and digest.
    private: bool,
    digest: Option<String>,
}

/// Longer compounds are digested even if they hold no text, which bounds a record.
const MAX_SHOWN: usize = 512;

impl Value {
    /// Returns the value of some compact JSON text. A `private` one never shows in a record or a message.
    pub fn compound(json: String, private: bool) -> Self {
        let parsed = Json::parse(json.as_bytes()).ok();
        let count = parsed.map_or(1, |parsed| match parsed.kind() {
            json::Kind::Array => parsed.items().count(),
            json::Kind::Object => parsed.members().count(),
            _ => 1,
        });
        // Readers of the log refuse a line with the like of 1e999.
        let private =
            private || json.len() > MAX_SHOWN || serde_json::from_str::<serde_json::Value>(&json).is_err();
        Self::Compound(Compound { json: Arc::new(json.into()), count, private, digest: None })
    }

    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Integer(integer) => Some(integer as f64),
            Self::Number(number) => Some(number),
            _ => None,
        }
    }

    /// Returns the number of items in a compound value.
    pub fn count(&self) -> Option<usize> {
        match self {
            Self::Compound(compound) => Some(compound.count),
            _ => None,
        }
    }

    /// Returns the JSON text of a compound value, without a copy.
    pub fn compound_text(&self) -> Option<&str> {
        match self {
            Self::Compound(compound) => Some(&compound.json),
            _ => None,
        }
    }

    /// Returns the JSON text to send.
    pub fn json(&self) -> String {
        match self {
            Self::Off => "null".into(),
            Self::Flag(flag) => flag.to_string(),
            Self::Integer(integer) => integer.to_string(),
            Self::Number(number) => serde_json::Value::from(*number).to_string(),
            Self::Compound(compound) => compound.json.to_string(),
        }
    }

    /// Returns whether two values are equal but for the rounding of engines that hold numbers in 32 bits.
    pub fn is_close_to(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Number(a), Self::Number(b)) => *a as f32 == *b as f32,
            _ => self == other,
        }
    }

    /// Undoes 32-bit rounding: it returns 0.8 for an engine's 0.800000011920929.
    pub fn shortest(self) -> Self {
        match self {
            Self::Number(number) if f64::from(number as f32) == number => {
                Self::Number((number as f32).to_string().parse().unwrap_or(number))
            }
            other => other,
        }
    }

    pub fn is_private(&self) -> bool {
        matches!(self, Self::Compound(Compound { private: true, .. }))
    }

    /// Gives a private value the digest that stands for it in a record.
    pub fn seal(&mut self, digest: impl FnOnce(&[u8]) -> String) {
        if let Self::Compound(compound @ Compound { private: true, .. }) = self {
            compound.digest = Some(digest(compound.json.as_bytes()));
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Off, Self::Off) => Some(Ordering::Equal),
            (Self::Flag(a), Self::Flag(b)) => a.partial_cmp(b),
            (Self::Integer(a), Self::Integer(b)) => a.partial_cmp(b),
            (Self::Compound(a), Self::Compound(b)) => (a.json == b.json).then_some(Ordering::Equal),
            _ => self.number()?.partial_cmp(&other.number()?),
        }
    }
}

/// The displayed form never shows users' text.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.write_str("none"),
            Self::Compound(Compound { private: true, count: 1, .. }) => f.write_str("(1 item)"),
            Self::Compound(Compound { private: true, count, .. }) => write!(f, "({count} items)"),
            _ => f.write_str(&self.json()),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Off => serializer.serialize_unit(),
            Self::Flag(flag) => serializer.serialize_bool(*flag),
            Self::Integer(integer) => serializer.serialize_i128(*integer),
            Self::Number(number) => serializer.serialize_f64(*number),
            Self::Compound(Compound { private: false, json, .. }) => {
                serde_json::from_str::<&RawValue>(json).map_err(S::Error::custom)?.serialize(serializer)
            }
            Self::Compound(Compound { count, digest, .. }) => {
                let mut map = serializer.serialize_map(None)?;
                map.serialize_entry("count", count)?;
                if let Some(digest) = digest {
                    map.serialize_entry("digest", digest)?;
                }
                map.end()
            }
        }
    }
}
