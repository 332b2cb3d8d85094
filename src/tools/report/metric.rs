//! What is measured for every experiment, and how it is read from a request.

use enum_map::Enum;
use serde::Serialize;
use strum::{EnumIter, IntoStaticStr};

use crate::core::engine::Outcome;
use crate::core::record::MAX_MAGNITUDE;
use crate::core::record::view::RequestView;
use crate::core::sampling::WarningCode;

#[derive(Clone, Copy, PartialEq, Enum, EnumIter, IntoStaticStr)]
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
#[derive(Clone, Copy, Default)]
pub struct WeightedSum {
    pub total: f64,
    pub weight: f64,
}

/// Each surface's word for an answer that reached its limit.
const CUT_OFF: [&str; 4] = ["length", "max_tokens", "max_output_tokens", "limit"];

impl BuiltInMetric {
    /// Returns `None` where the request says nothing about this metric. A failure has no length or speed to compare.
    pub fn measure(self, request: &RequestView) -> Option<WeightedSum> {
        let outcome = request.outcome.known();
        let usage = request.usage.reported();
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
            Self::CutOff => Some(WeightedSum::one(CUT_OFF.contains(&request.finish_reason.as_deref()?))),
            Self::EmptyAnswer => Some(WeightedSum::one(
                request.warnings.iter().any(|warning| warning.code.is(WarningCode::EmptyAnswer)),
            )),
            Self::HitRatio => {
                let prompt = usage.prompt_tokens?;
                Some(WeightedSum { total: usage.cached_tokens?.min(prompt) as f64, weight: prompt as f64 })
            }
            // It takes two requests, so it comes from the join.
            Self::SameAnswer => None,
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
