//! What a fingerprint of a backend's weights has shown.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct WeightsResult {
    pub verdict: WeightsVerdict,
    /// The id by which requests' records name these weights. It is absent if there is no fingerprint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The number of one-token requests that were sent.
    pub requests: u64,
    /// The distance between two readings of this backend, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noise: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub compared: Vec<WeightsComparison>,
    /// What the engine's replies gave under that name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system_fingerprint: Option<String>,
    /// The verdict's reason, as a clause for people.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WeightsVerdict {
    /// There was nothing to compare the fingerprint with.
    First,
    /// No difference above the noise showed.
    Consistent,
    Differs,
    /// The weights are other than before, and that is no fault: the pool has `weights_change`, or they are right again.
    Changed,
    /// The two readings were too far apart to make a fingerprint, or the requests failed.
    TooLittleEvidence,
    /// The engine gives no top logprobs on `/v1/completions`.
    NotObservable,
}

/// How far a fingerprint is from one other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct WeightsComparison {
    pub against: Baseline,
    /// The id of the other weights.
    pub id: String,
    /// A backend of the pool that has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    /// The typical difference between the two's logprobs, in nats.
    pub distance: f64,
    /// The largest distance that noise could explain.
    pub limit: f64,
}

/// Where the other fingerprint of a comparison comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Baseline {
    Expect,
    Pool,
    Past,
}

impl WeightsComparison {
    pub fn differs(&self) -> bool {
        self.distance > self.limit
    }

    /// Describes the comparisons that differ, or all if none does.
    pub fn summary(all: &[Self]) -> String {
        let any_differs = all.iter().any(Self::differs);
        let told = Vec::from_iter(all.iter().filter(|it| it.differs() == any_differs).map(Self::to_string));
        if told.is_empty() { "there are no other weights to compare with".into() } else { told.join("; ") }
    }
}

impl fmt::Display for WeightsComparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { against, id, backend, distance, limit } = self;
        write!(f, "its weights are at a logprob distance of {distance:.2} nats from ")?;
        match against {
            Baseline::Expect => f.write_str("those in expect.weights")?,
            Baseline::Pool => write!(f, "those of {}", backend.as_deref().unwrap_or("its pool"))?,
            Baseline::Past => f.write_str("its earlier ones")?,
        }
        write!(f, " ({id}), and up to {limit:.2} counts as noise")
    }
}
