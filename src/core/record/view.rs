//! The log's lines as its readers see them: borrowed from the text, and in the writer's own enums.
//!
//! A view holds the keys that some reader uses. A later release may add keys, values and types of line, and none of
//! these makes a line unreadable: an unknown key is skipped, an unknown value stays text in an [`OpenEnum`], and a line
//! of an unknown type is [`LineView::Other`].

mod borrowed;
mod experiment;
mod measurement;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

pub use borrowed::{Members, OpenEnum, Text};
pub use experiment::{ArmView, ExperimentView};
use jiff::Timestamp;
pub use measurement::{MeasurementView, SamplerView, SettingsView, WeightsView};
use memchr::memmem::Finder;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{FORMAT, MirrorRecord, Usage, aliases};
use crate::core::config::{Mode, Source};
use crate::core::engine::{Evidence, Outcome, Surface};
use crate::core::experiment::EnrolmentReason;
use crate::core::sampling::{Action, Rewrite, Sampling, WarningCode};

/// The values of a line's `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum LineType {
    Request,
    Confirmation,
    Finding,
    Feedback,
    Experiment,
    Measurement,
    Reload,
    Rules,
    Settings,
    Start,
    Stop,
    Segment,
    UncleanStop,
    Gap,
    Keyless,
    Retention,
    Content,
    Usage,
}

pub enum LineView<'a> {
    Request(Box<RequestView<'a>>),
    Experiment(ExperimentView),
    Feedback(FeedbackView<'a>),
    Confirmation(ConfirmationView<'a>),
    Gap(GapView),
    Keyless(KeylessView),
    Segment(SegmentView),
    Measurement(Box<MeasurementView>),
    Settings(SettingsView),
    /// A `start` or a `reload`.
    Configured(ConfiguredView),
    /// A line of a type that has no view, or that this release does not know.
    Other,
}

/// Why a line is not one of the log's.
#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("format {0} is not one that this version reads")]
    UnknownFormat(u32),
    #[error("`{0:.40}` is not a type of line")]
    MalformedType(String),
}

/// A [`RequestRecord`](super::RequestRecord), read back. A key that the line lacks is empty or `None` here, and each
/// reader checks those that it cannot do without.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an audit line", bound(deserialize = "'de: 'a"))]
pub struct RequestView<'a> {
    v: Option<u32>,
    #[serde(rename = "type")]
    line_type: OpenEnum<'a, LineType>,
    pub time: Text<'a>,
    pub id: Text<'a>,
    pub request_id: Option<Text<'a>>,
    pub reply_id: Option<Text<'a>>,
    pub response_id: Option<Text<'a>>,
    pub mirror: Option<Box<MirrorRecord>>,
    pub config: Text<'a>,
    pub surface: OpenEnum<'a, Surface>,
    pub path: Option<Text<'a>>,
    pub governed: Option<bool>,
    pub model: Option<Text<'a>>,
    pub served_model: Option<Text<'a>>,
    /// [`UNKNOWN_MODE`](super::UNKNOWN_MODE) is no [`Mode`], so it reads as a value that is not known.
    pub mode: Option<OpenEnum<'a, Mode>>,
    pub key: Option<Text<'a>>,
    pub subject: Option<Text<'a>>,
    pub stream: bool,
    pub experiments: Members<'a, ExposureView<'a>>,
    pub sampling: Option<OpenEnum<'a, Sampling>>,
    /// The text of a [`ParamsView`]. Most requests repeat an earlier one's, so readers parse each distinct text once.
    params: Option<&'a RawValue>,
    edits: Option<&'a RawValue>,
    pub warnings: Vec<WarningView<'a>>,
    pub pool: Option<Text<'a>>,
    pub backend: Option<Text<'a>>,
    pub prefill: Option<PrefillView<'a>>,
    pub engine: Option<Text<'a>>,
    pub settings: Option<Text<'a>>,
    pub weights: Option<Text<'a>>,
    pub route: Option<RouteView>,
    pub status: Option<u16>,
    pub outcome: OpenEnum<'a, Outcome>,
    pub finish_reason: Option<Text<'a>>,
    pub usage: Usage,
    pub prompt_digest: Option<Text<'a>>,
    pub answer_digest: Option<Text<'a>>,
    pub ttft_ms: Option<f64>,
    pub duration_ms: Option<f64>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct ExposureView<'a> {
    pub arm: Option<Text<'a>>,
    pub assigned: Option<Text<'a>>,
    pub phase: Option<Text<'a>>,
    pub unit: Option<Text<'a>>,
    pub reason: Option<OpenEnum<'a, EnrolmentReason>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct WarningView<'a> {
    pub code: OpenEnum<'a, WarningCode>,
    /// The JSON text of the message. Few readers want it, and unescaping it would allocate.
    message: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct PrefillView<'a> {
    pub backend: Option<Text<'a>>,
    pub pool: Option<Text<'a>>,
    pub settings: Option<Text<'a>>,
    pub weights: Option<Text<'a>>,
}

#[derive(Deserialize)]
pub struct RouteView {
    pub predicted_cached_tokens: Option<u64>,
}

/// The decisions in `params`, by the parameter's name.
pub type ParamsView<'a> = Members<'a, DecisionView<'a>>;

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct DecisionView<'a> {
    /// The value that ran, or `None` if it is not known. `null` is a value here: no seed, no limit.
    #[serde(default, deserialize_with = "keep_null")]
    pub effective: Option<&'a RawValue>,
    pub sent: Option<&'a RawValue>,
    #[serde(default)]
    pub source: OpenEnum<'a, Source>,
    #[serde(default)]
    pub action: OpenEnum<'a, Action>,
    #[serde(default)]
    pub evidence: OpenEnum<'a, Evidence>,
    #[serde(default)]
    pub rewrite: OpenEnum<'a, Rewrite>,
}

#[derive(Deserialize)]
pub struct ConfiguredView {
    #[serde(default)]
    pub time: String,
    #[serde(default)]
    pub config: String,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct FeedbackView<'a> {
    pub time: Timestamp,
    pub id: Text<'a>,
    pub metric: Text<'a>,
    pub value: f64,
    pub key: Option<Text<'a>>,
    #[serde(default)]
    pub scores_others: bool,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct ConfirmationView<'a> {
    pub id: Text<'a>,
    /// The text of a [`ParamsView`].
    pub params: &'a RawValue,
    pub mismatches: Vec<MismatchView<'a>>,
}

#[derive(Deserialize)]
pub struct MismatchView<'a> {
    #[serde(borrow)]
    pub param: Text<'a>,
}

/// A [`UsageRecord`](super::UsageRecord), read back.
#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct UsageView<'a> {
    pub arrived: Timestamp,
    pub key: Option<Text<'a>>,
    pub model: Option<Text<'a>>,
    pub served_model: Option<Text<'a>>,
    pub surface: OpenEnum<'a, Surface>,
    pub usage: Usage,
}

#[derive(Deserialize)]
pub struct GapView {
    pub lost: u64,
}

#[derive(Deserialize)]
pub struct KeylessView {
    pub requests: u64,
}

#[derive(Deserialize)]
pub struct SegmentView {
    pub key_id: String,
}

/// Reads a request's line without parsing its `params`, which are over half of it.
#[derive(Default)]
pub struct ParamsSplitter {
    /// The last line, with an empty object in place of its `params`.
    rest: String,
}

impl LineType {
    /// Returns the type of a line, or `None` if a later release added that type.
    pub fn of(line: &str) -> Result<Option<Self>, LineError> {
        #[derive(Deserialize)]
        #[serde(expecting = "an audit line")]
        struct Envelope<'a> {
            v: u32,
            #[serde(borrow, rename = "type")]
            line_type: OpenEnum<'a, LineType>,
        }
        let Envelope { v, line_type } = serde_json::from_str(line)?;
        if v != FORMAT {
            return Err(LineError::UnknownFormat(v));
        }
        // A new type is fine, but a mangled `request` must not vanish in silence.
        let name = line_type.as_str();
        let is_snake_case = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        if name.is_empty() || !is_snake_case {
            return Err(LineError::MalformedType(name.to_owned()));
        }
        Ok(line_type.known())
    }
}

impl<'a> LineView<'a> {
    pub fn parse(line: &'a str) -> Result<Self, LineError> {
        Ok(match LineType::of(line)? {
            Some(LineType::Request) => Self::Request(serde_json::from_str(line)?),
            Some(LineType::Experiment) => Self::Experiment(serde_json::from_str(line)?),
            Some(LineType::Feedback) => Self::Feedback(serde_json::from_str(line)?),
            Some(LineType::Confirmation) => Self::Confirmation(serde_json::from_str(line)?),
            Some(LineType::Gap) => Self::Gap(serde_json::from_str(line)?),
            Some(LineType::Keyless) => Self::Keyless(serde_json::from_str(line)?),
            Some(LineType::Segment) => Self::Segment(serde_json::from_str(line)?),
            Some(LineType::Measurement) => Self::Measurement(serde_json::from_str(line)?),
            Some(LineType::Settings) => Self::Settings(serde_json::from_str(line)?),
            Some(LineType::Start | LineType::Reload) => Self::Configured(serde_json::from_str(line)?),
            _ => Self::Other,
        })
    }
}

impl<'a> RequestView<'a> {
    /// Returns `None` for a line of another type. It reads a request's line once, where [`LineView::parse`] reads it twice.
    pub fn parse(line: &'a str) -> Result<Option<Self>, LineError> {
        match serde_json::from_str::<Self>(line) {
            Ok(request) if request.is_request() => Ok(Some(request)),
            // An error counts only in a request, because another type of line may use these keys for other things.
            Err(error) if LineType::of(line)? == Some(LineType::Request) => Err(error.into()),
            Err(_) => Ok(None),
            Ok(_) => LineType::of(line).map(|_| None),
        }
    }

    /// Returns the text of a [`ParamsView`].
    pub fn params(&self) -> &'a str {
        self.params.map_or("{}", RawValue::get)
    }

    /// Returns each experiment that gave the request an arm, with that arm.
    pub fn arms(&self) -> impl Iterator<Item = (&str, &str)> {
        self.experiments.iter().filter_map(|(name, exposure)| Some((name, exposure.arm.as_deref()?)))
    }

    /// `arm` is written like `EXPERIMENT=ARM`, or like `ARM` for any experiment.
    pub fn is_in_arm(&self, arm: &str) -> bool {
        self.arms().any(|own| own.1 == arm || arm.split_once('=') == Some(own))
    }

    /// Returns whether this is the client's or the engine's name for the model.
    pub fn is_for_model(&self, name: &str) -> bool {
        [&self.model, &self.served_model].iter().any(|own| own.as_deref() == Some(name))
    }

    /// Returns whether this backend took the request, or prefilled it.
    pub fn ran_on(&self, backend: &str) -> bool {
        fn bare(url: &str) -> &str {
            url.trim_start_matches("http://").trim_end_matches('/')
        }
        let prefill_worker = self.prefill.as_ref().and_then(|leg| leg.backend.as_deref());
        [self.backend.as_deref(), prefill_worker].into_iter().flatten().any(|own| bare(own) == bare(backend))
    }

    /// Returns the paths of the gateway's changes to the body, other than those of parameters.
    pub fn edits(&self) -> Vec<String> {
        self.edits.and_then(|edits| serde_json::from_str(edits.get()).ok()).unwrap_or_default()
    }

    pub fn aliases(&self) -> Vec<String> {
        let others = [&self.request_id, &self.reply_id, &self.response_id].map(Option::as_deref);
        aliases(&self.id, self.surface.known(), others)
    }

    pub fn has_id_and_time(&self) -> bool {
        !self.id.is_empty() && !self.time.is_empty()
    }

    fn is_request(&self) -> bool {
        self.v == Some(FORMAT) && self.line_type.is(LineType::Request)
    }
}

impl WarningView<'_> {
    pub fn message(&self) -> Option<String> {
        serde_json::from_str(self.message?.get()).ok()
    }
}

impl ParamsSplitter {
    /// Returns a request, whose own `params` are empty, and the text that was cut out there. That text is the
    /// request's `params` only if it is valid JSON, which the caller must check. `None` says nothing about the line.
    pub fn split<'a>(&'a mut self, line: &'a str) -> Option<(RequestView<'a>, &'a str)> {
        static BEFORE: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#","params":"#));
        static AFTER: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#"}},"edits":"#));
        let start = BEFORE.find(line.as_bytes())? + BEFORE.needle().len();
        let end = start + AFTER.find(&line.as_bytes()[start..])? + "}}".len();
        self.rest.clear();
        self.rest.extend([&line[..start], "{}", &line[end..]]);
        let request: RequestView = serde_json::from_str(&self.rest).ok()?;
        let was_top_level = request.params?.get().as_ptr() == self.rest[start..].as_ptr();
        (was_top_level && request.is_request()).then(|| (request, &line[start..end]))
    }
}

fn keep_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}
