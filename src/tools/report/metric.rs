//! What is measured for every experiment, and how it is read from a request.

use enum_map::Enum;
use serde::Serialize;
use strum::{EnumIter, IntoStaticStr};

use super::line::Request;
use crate::core::record::MAX_MAGNITUDE;

#[derive(Clone, Copy, PartialEq, Enum, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Metric {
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
pub enum Scale {
    Milliseconds,
    Tokens,
    Share,
    Score,
}

/// A unit's figure is `total / weight`.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub total: f64,
    pub weight: f64,
}

/// Each surface's word for an answer that reached its limit.
const CUT_OFF: [&str; 4] = ["length", "max_tokens", "max_output_tokens", "limit"];

impl Metric {
    /// `None` where the request says nothing about it. A failure has no length or speed to compare.
    pub fn of(self, request: &Request) -> Option<Sum> {
        let (outcome, usage) = (&*request.outcome, &request.usage);
        let time = |ms: Option<f64>| ms.filter(|ms| (0.0..MAX_MAGNITUDE).contains(ms)).map(Sum::one);
        match self {
            Self::Error => Some(Sum::one(!matches!(outcome, "ok" | "client_closed"))),
            Self::ClientClosed => Some(Sum::one(outcome == "client_closed")),
            _ if outcome != "ok" => None,
            Self::TtftMs => time(request.ttft_ms),
            Self::DurationMs => time(request.duration_ms),
            Self::OutputTokens => Some(Sum::one(usage.completion_tokens? as f64)),
            Self::CutOff => Some(Sum::one(CUT_OFF.contains(&request.finish_reason.as_deref()?))),
            Self::EmptyAnswer => Some(Sum::one(request.warnings.iter().any(|w| &*w.code == "empty_answer"))),
            Self::HitRatio => {
                let prompt = usage.prompt_tokens?;
                Some(Sum { total: usage.cached_tokens?.min(prompt) as f64, weight: prompt as f64 })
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

    pub fn scale(self) -> Scale {
        match self {
            Self::TtftMs | Self::DurationMs => Scale::Milliseconds,
            Self::OutputTokens => Scale::Tokens,
            _ => Scale::Share,
        }
    }
}

impl Sum {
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
