//! As much of a request's line as filters and `list` need, read without copying.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{FORMAT, foreign};

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an audit line")]
pub struct Row<'a> {
    #[serde(borrow)]
    pub time: Text<'a>,
    pub id: Text<'a>,
    pub request_id: Option<Text<'a>>,
    pub model: Option<Text<'a>>,
    pub served_model: Option<Text<'a>>,
    pub key: Option<Text<'a>>,
    pub backend: Option<Text<'a>>,
    pub surface: Text<'a>,
    pub outcome: Text<'a>,
    pub status: Option<u16>,
    pub duration_ms: Option<f64>,
    pub experiments: BTreeMap<Text<'a>, Exposure<'a>>,
    pub warnings: Vec<Warning<'a>>,
    pub params: Option<&'a RawValue>,
    v: Option<u32>,
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
}

/// serde borrows a `Cow` only where it is a field by itself, not inside an `Option`.
#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Deserialize)]
pub struct Exposure<'a> {
    #[serde(borrow)]
    pub arm: Option<Text<'a>>,
}

#[derive(Deserialize)]
pub struct Warning<'a> {
    #[serde(borrow)]
    pub code: Text<'a>,
}

#[derive(Deserialize)]
#[serde(expecting = "an audit line")]
struct Stamp<'a> {
    v: u32,
    #[serde(borrow, rename = "type")]
    kind: Text<'a>,
}

/// What stands in for `params` in a line that [`without_params`] made.
pub const STAND_IN: &str = "0";

impl<'a> Row<'a> {
    /// `None` for a line of another type.
    pub fn read(line: &'a str) -> Result<Option<Self>, String> {
        match serde_json::from_str::<Self>(line) {
            Ok(row) if row.v == Some(FORMAT) && row.kind.as_ref().is_some_and(|kind| kind.0 == "request") => {
                match row.id.0.is_empty() || row.time.0.is_empty() {
                    true => Err("the request has no id or no time".into()),
                    false => Ok(Some(row)),
                }
            }
            // Another type may use our keys for other things.
            read => {
                let Stamp { v, kind } = serde_json::from_str(line).map_err(|error| describe(&error))?;
                match (foreign(v, &kind.0), read) {
                    (Some(why), _) => Err(why),
                    (None, Err(error)) if kind.0 == "request" => Err(describe(&error)),
                    (None, _) => Ok(None),
                }
            }
        }
    }

    /// Each experiment that gave it an arm, and that arm.
    pub fn arms(&self) -> impl Iterator<Item = (&str, &str)> {
        self.experiments.iter().filter_map(|(name, exposure)| Some((&*name.0, &*exposure.arm.as_ref()?.0)))
    }
}

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// For a field where `null` is a value.
pub fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

/// Copies `line` to `short`, less its `params`, and returns those. They are over half of a line, and most
/// lines repeat an earlier one's. It is a guess until both parts have been read as JSON.
pub fn without_params<'l>(line: &'l str, short: &mut String) -> Option<&'l str> {
    const KEY: &str = ",\"params\":";
    static AROUND: LazyLock<[Finder; 2]> = LazyLock::new(|| [KEY, "}},\"edits\":"].map(Finder::new));
    let start = AROUND[0].find(line.as_bytes())? + KEY.len();
    let end = start + AROUND[1].find(&line.as_bytes()[start..])? + 2;
    short.clear();
    short.extend([&line[..start], STAND_IN, &line[end..]]);
    Some(&line[start..end])
}

pub fn describe(error: &serde_json::Error) -> String {
    format!("not an audit line: {}", cause(error))
}

pub fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    format!("{cause:.120} at column {}", error.column())
}
