//! What is measured for every experiment, and how it is read from a request.

use enum_map::Enum;
use serde::{Deserialize, Serialize};
use strum::{EnumIter, EnumString, IntoStaticStr};

use crate::core::engine::Outcome;
use crate::core::record::view::RequestView;
use crate::core::record::{MAX_MAGNITUDE, Millis, RequestRecord, Usage};
use crate::core::sampling::WarningCode;
use crate::core::stats::MetricShape;

#[derive(Clone, Copy, PartialEq, Enum, EnumIter, EnumString, IntoStaticStr, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
pub enum BuiltInMetric {
    TtftMs,
    DurationMs,
    OutputTokens,
    CutOff,
    EmptyAnswer,
    Error,
    ClientClosed,
    HitRatio,
    SameAnswer,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MetricScale {
    Milliseconds,
    Tokens,
    Share,
    Score,
}

/// A sum whose mean is `total / weight`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct WeightedSum {
    pub total: f64,
    pub weight: f64,
}

/// What the metrics read of a request, whether it has just ended or is read from the log.
pub struct RequestFacts<'a> {
    outcome: Option<Outcome>,
    usage: Usage,
    ttft_ms: Option<f64>,
    duration_ms: Option<f64>,
    finish_reason: Option<&'a str>,
    has_empty_answer: bool,
}

/// Each surface's word for an answer that reached its limit.
const CUT_OFF: [&str; 4] = ["length", "max_tokens", "max_output_tokens", "limit"];

impl<'a> From<&'a RequestView<'_>> for RequestFacts<'a> {
    fn from(request: &'a RequestView) -> Self {
        Self {
            outcome: request.outcome.known(),
            usage: request.usage.reported(),
            ttft_ms: request.ttft_ms,
            duration_ms: request.duration_ms,
            finish_reason: request.finish_reason.as_deref(),
            has_empty_answer: request
                .warnings
                .iter()
                .any(|warning| warning.code.is(WarningCode::EmptyAnswer)),
        }
    }
}

impl<'a> From<&'a RequestRecord> for RequestFacts<'a> {
    fn from(record: &'a RequestRecord) -> Self {
        Self {
            outcome: Some(record.outcome),
            usage: record.usage.reported(),
            ttft_ms: record.ttft.map(Millis::number),
            duration_ms: Some(record.duration.number()),
            finish_reason: record.finish_reason.as_deref(),
            has_empty_answer: record.warnings.iter().any(|warning| warning.code == WarningCode::EmptyAnswer),
        }
    }
}

impl BuiltInMetric {
    /// Nobody wants more of such a metric, so it needs no guard to say so.
    pub fn is_always_bad(self) -> bool {
        matches!(self, Self::Error | Self::EmptyAnswer)
    }

    /// Returns `None` where the request says nothing about this metric. A failure has no length or speed to compare.
    pub fn measure(self, request: &RequestFacts) -> Option<WeightedSum> {
        let RequestFacts { outcome, usage, .. } = *request;
        let time = |ms: Option<f64>| ms.filter(|ms| (0.0..MAX_MAGNITUDE).contains(ms)).map(WeightedSum::one);
        match self {
            Self::Error => {
                Some(WeightedSum::one(!matches!(outcome, Some(Outcome::Ok | Outcome::ClientClosed))))
            }
            Self::ClientClosed => Some(WeightedSum::one(outcome == Some(Outcome::ClientClosed))),
            _ if outcome != Some(Outcome::Ok) => None,
            Self::TtftMs => time(request.ttft_ms),
            Self::DurationMs => time(request.duration_ms),
            Self::OutputTokens => Some(WeightedSum::one(usage.completion_tokens? as f64)),
            Self::CutOff => Some(WeightedSum::one(CUT_OFF.contains(&request.finish_reason?))),
            Self::EmptyAnswer => Some(WeightedSum::one(request.has_empty_answer)),
            Self::HitRatio => {
                let prompt = usage.prompt_tokens?;
                Some(WeightedSum { total: usage.cached_tokens?.min(prompt) as f64, weight: prompt as f64 })
            }
            // It takes two requests, so it comes from the report's join.
            Self::SameAnswer => None,
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        name.parse().ok()
    }

    pub fn shape(self) -> MetricShape {
        match self.scale() {
            MetricScale::Share if self == Self::SameAnswer => MetricShape::ShareOfPairs,
            MetricScale::Share => MetricShape::Share,
            _ => MetricShape::Unbounded,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::TtftMs => "first token",
            Self::DurationMs => "total time",
            Self::OutputTokens => "output length",
            Self::CutOff => "cut off",
            Self::EmptyAnswer => "empty answer",
            Self::Error => "errors",
            Self::ClientClosed => "client left",
            Self::HitRatio => "hit ratio",
            Self::SameAnswer => "same answer again",
        }
    }

    pub fn scale(self) -> MetricScale {
        match self {
            Self::TtftMs | Self::DurationMs => MetricScale::Milliseconds,
            Self::OutputTokens => MetricScale::Tokens,
            _ => MetricScale::Share,
        }
    }
}

impl WeightedSum {
    pub fn one(value: impl Into<f64>) -> Self {
        Self { total: value.into(), weight: 1.0 }
    }

    pub fn add(&mut self, other: Self) {
        self.total += other.total;
        self.weight += other.weight;
    }

    pub fn mean(self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.total / self.weight)
    }
}
