//! The line that each measurement of a backend leaves in the log.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Time;
use crate::core::config::Mode;
use crate::core::experiment::Exposure;
use crate::core::measure::sampler::SamplerResult;
use crate::core::measure::weights::WeightsResult;

/// What a backend's output showed of its sampler or its weights.
#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct MeasurementRecord {
    pub time: Time,
    /// The `x-request-id` of each of its requests starts with this.
    pub id: String,
    pub pool: String,
    pub backend: String,
    /// The model, as the backend names it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served_model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// The arms that run with the measured values.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub arms: Vec<MeasuredArm>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampler: Option<SamplerResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<WeightsResult>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct MeasuredArm {
    pub experiment: String,
    pub phase: String,
    pub arm: String,
}

impl MeasuredArm {
    /// Returns the arms that a request with these exposures runs under.
    pub fn all_in(exposures: &BTreeMap<String, Exposure>) -> Vec<Self> {
        let arm_of = |(experiment, exposure): (&String, &Exposure)| {
            Some(Self {
                experiment: experiment.clone(),
                phase: exposure.phase.clone(),
                arm: exposure.arm.clone()?,
            })
        };
        exposures.iter().filter_map(arm_of).collect()
    }
}
