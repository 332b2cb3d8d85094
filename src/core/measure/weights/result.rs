//! What a fingerprint of a backend's weights has shown.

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
    /// The weights are other than before, in a pool that has `weights_change`.
    Changed,
    /// The two readings were too far apart to make a fingerprint.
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
}
