//! What a measurement of a sampler has found.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::Claim;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct SamplerResult {
    pub verdict: SamplerVerdict,
    pub claimed: Claim,
    /// The number of output tokens that were read.
    pub tokens: u64,
    /// The number of output tokens after which a difference was certain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found_after: Option<u64>,
    /// What the engine's logprobs turned out to mean.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<LogprobsKind>,
    /// An estimate, and never an effective value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<TemperatureEstimate>,
    /// The parameters that did not run as claimed. If the evidence cannot tell which of several it was, all are named.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub differing: Vec<String>,
    /// The parameters whose absence would have shown, and did not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<String>,
    /// Whether it has ended an earlier difference, although it is not `consistent`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub clears: bool,
    /// The verdict's reason, as a clause for people: "temperature 0.7 was claimed, and 0.98 ran (0.88 to 1.10)".
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SamplerVerdict {
    /// No difference showed, and a temperature outside the estimate's interval would have.
    Consistent,
    Differs,
    TooLittleEvidence,
    /// The engine gives no top logprobs.
    NotObservable,
}

/// The point in an engine's sampler at which it takes the logprobs that it reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum LogprobsKind {
    /// They are the model's own.
    Raw,
    /// They come after biases and penalties, and show no temperature.
    AfterPenalties,
    /// They come after the temperature too.
    AfterTemperature,
    /// They come after the filters too.
    AfterFilters,
}

/// A temperature with its 95% interval, which holds however often it is read. A bound is absent if there is none yet.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct TemperatureEstimate {
    pub measured: f64,
    pub low: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub high: Option<f64>,
}

/// The state of a measurement after one reply.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Progress {
    pub tokens: u64,
    pub temperature: Option<TemperatureEstimate>,
    /// The odds against the claim, as a power of ten. The verdict is `differs` from [`ALARM_LOG10_ODDS`] on.
    pub log10_odds: f64,
}

/// How often the tokens of some ranks were drawn, beside how often the claim would have had them drawn.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct RankShare {
    /// The first rank in this group. The most likely token has rank 1.
    pub first_rank: usize,
    /// The last group has no end.
    pub last_rank: Option<usize>,
    pub expected: f64,
    pub observed: u64,
}

/// An honest sampler reaches these odds in at most one measurement of 100,000.
pub const ALARM_LOG10_ODDS: f64 = 5.0;
/// A large fleet repeats 100,000 measurements in a day, so a repeat needs these.
pub(super) const REPEAT_ALARM_LOG10_ODDS: f64 = 7.0;

impl TemperatureEstimate {
    pub fn holds(&self, temperature: f64) -> bool {
        self.low <= temperature && self.high.is_none_or(|high| temperature <= high)
    }
}

/// It displays as `0.98 (0.88 to 1.10)`.
impl fmt::Display for TemperatureEstimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.high {
            Some(high) => write!(f, "{:.2} ({:.2} to {high:.2})", self.measured, self.low),
            None => write!(f, "{:.2} (at least {:.2})", self.measured, self.low),
        }
    }
}
