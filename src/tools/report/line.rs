//! The parts of the log's lines that a report needs, borrowed from their text.

use std::fmt;
use std::marker::PhantomData;

use jiff::Timestamp;
use memchr::memmem::Finder;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::proxy::audit::row::{Text, Warning, present};
use crate::proxy::audit::{FORMAT, foreign};

pub enum Line<'a> {
    Request(Box<Request<'a>>),
    Experiment(Design),
    Feedback(Feedback<'a>),
    Confirmation(Confirmation<'a>),
    Gap(Gap),
    Segment(Segment),
    Other,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Request<'a> {
    v: u32,
    #[serde(rename = "type")]
    kind: Text<'a>,
    pub time: Text<'a>,
    pub id: Text<'a>,
    pub outcome: Text<'a>,
    #[serde(default)]
    pub experiments: Members<'a, Exposure<'a>>,
    pub params: Option<&'a RawValue>,
    pub sampling: Option<Text<'a>>,
    pub mode: Option<Text<'a>>,
    pub pool: Option<Text<'a>>,
    pub served_model: Option<Text<'a>>,
    pub backend: Option<Text<'a>>,
    pub finish_reason: Option<Text<'a>>,
    #[serde(default)]
    pub warnings: Vec<Warning<'a>>,
    #[serde(default)]
    pub usage: Usage,
    pub prompt_digest: Option<Text<'a>>,
    pub answer_digest: Option<Text<'a>>,
    pub ttft_ms: Option<f64>,
    pub duration_ms: Option<f64>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Exposure<'a> {
    pub phase: Text<'a>,
    pub reason: Text<'a>,
    pub arm: Option<Text<'a>>,
    pub unit: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
pub struct Usage {
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub completion_tokens: Option<u64>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Decision<'a> {
    /// `null` is a value here: no seed, no limit.
    #[serde(default, deserialize_with = "present")]
    pub effective: Option<&'a RawValue>,
    pub source: Option<Text<'a>>,
    pub evidence: Option<Text<'a>>,
    pub rewrite: Option<Text<'a>>,
}

#[derive(Deserialize)]
pub struct Design {
    pub time: String,
    pub name: String,
    pub phase: String,
    #[serde(default)]
    pub aa: bool,
    #[serde(default)]
    pub isolate_cache: bool,
    #[serde(deserialize_with = "in_order")]
    pub arms: Vec<(String, ArmDesign)>,
}

#[derive(Deserialize)]
pub struct ArmDesign {
    pub weight: f64,
    #[serde(default)]
    pub force: serde_json::Map<String, serde_json::Value>,
    pub pool: Option<String>,
    pub served_as: Option<String>,
    pub mode: Option<String>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Feedback<'a> {
    pub time: Timestamp,
    pub id: Text<'a>,
    pub metric: Text<'a>,
    pub value: f64,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Confirmation<'a> {
    pub id: Text<'a>,
    pub params: Members<'a, Decision<'a>>,
    pub mismatches: Vec<Mismatch<'a>>,
}

#[derive(Deserialize)]
pub struct Mismatch<'a> {
    #[serde(borrow)]
    pub param: Text<'a>,
}

#[derive(Deserialize)]
pub struct Gap {
    pub lost: u64,
}

#[derive(Deserialize)]
pub struct Segment {
    pub key_id: String,
}

/// An object's members in their order.
pub struct Members<'a, T>(pub Vec<(Text<'a>, T)>);

/// Two thirds of a request's record are its `params`, and few of those are distinct. This takes
/// them out, so that the caller can look their text up and only the rest is parsed.
pub struct Shortcut {
    start: Finder<'static>,
    end: Finder<'static>,
    rest: String,
}

impl<'a> Line<'a> {
    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Head<'a> {
            v: u32,
            #[serde(borrow, rename = "type")]
            kind: Text<'a>,
        }
        if !text.starts_with('{') {
            return Err(serde::de::Error::custom("not a JSON object"));
        }
        let Head { v, kind } = serde_json::from_str(text)?;
        if let Some(why) = foreign(v, &kind) {
            return Err(serde::de::Error::custom(why));
        }
        Ok(match &*kind {
            "request" => Self::Request(serde_json::from_str(text)?),
            "experiment" => Self::Experiment(serde_json::from_str(text)?),
            "feedback" => Self::Feedback(serde_json::from_str(text)?),
            "confirmation" => Self::Confirmation(serde_json::from_str(text)?),
            "gap" => Self::Gap(serde_json::from_str(text)?),
            "segment" => Self::Segment(serde_json::from_str(text)?),
            _ => Self::Other,
        })
    }
}

impl Shortcut {
    /// A request, and text that is its `params` provided that it is valid JSON. `None` says nothing
    /// about the line: [`Line::parse`] decides.
    pub fn request<'a>(&'a mut self, text: &'a str) -> Option<(Request<'a>, &'a str)> {
        let start = self.start.find(text.as_bytes())? + self.start.needle().len() - 1;
        let end = start + self.end.find(&text.as_bytes()[start..])? + self.end.needle().len();
        self.rest.clear();
        self.rest.extend([&text[..start], "{}", &text[end..]]);
        let request: Request = serde_json::from_str(&self.rest).ok()?;
        let was_top_level = request.params?.get().as_ptr() == self.rest[start..].as_ptr();
        (was_top_level && request.v == FORMAT && &*request.kind == "request")
            .then(|| (request, &text[start..end]))
    }
}

impl Default for Shortcut {
    fn default() -> Self {
        Self { start: Finder::new(r#""params":{"#), end: Finder::new("}}"), rest: String::new() }
    }
}

impl<T> Default for Members<'_, T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de: 'a, 'a, T: Deserialize<'de>> Deserialize<'de> for Members<'a, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Listing(PhantomData))
    }
}

struct Listing<'a, T>(PhantomData<Members<'a, T>>);

impl<'de: 'a, 'a, T: Deserialize<'de>> Visitor<'de> for Listing<'a, T> {
    type Value = Members<'a, T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Members)
    }
}

fn in_order<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, ArmDesign)>, D::Error> {
    let Members(arms) = Members::deserialize(deserializer)?;
    Ok(arms.into_iter().map(|(name, arm)| (name.0.into_owned(), arm)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = r#"{"v":1,"type":"request","time":"t","id":"i","outcome":"ok""#;

    #[test]
    fn the_shortcut_takes_the_records_own_params_and_no_others() {
        let params = r#"{"n":{"effective":1}}"#;
        let own = format!(r#"{HEAD},"params":{params},"pool":"b"}}"#);
        let mut shortcut = Shortcut::default();
        let (request, text) = shortcut.request(&own).unwrap();
        assert_eq!((request.pool.as_deref(), text), (Some("b"), params));

        let nested = format!(r#"{HEAD},"new":{{"params":{params}}},"params":{{}}}}"#);
        assert!(shortcut.request(&nested).is_none());
        assert!(matches!(Line::parse(&nested), Ok(Line::Request(_))));
    }

    #[test]
    fn a_null_value_is_known_and_an_absent_one_is_not() {
        let effective = |text| serde_json::from_str::<Decision>(text).unwrap().effective.map(RawValue::get);
        assert_eq!((effective(r#"{"effective":null}"#), effective("{}")), (Some("null"), None));
    }
}
