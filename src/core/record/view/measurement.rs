//! The lines that describe a backend, read back: its measurements and its settings.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ParamsView;
use crate::core::engine::Param;
use crate::core::measure::sampler::{Claim, SamplerVerdict, TemperatureEstimate};
use crate::core::record::MeasuredArm;

/// A [`MeasurementRecord`](crate::core::record::MeasurementRecord). It owns its text, because readers keep it until they
/// have seen the requests that it is about. Verdicts stay text, since a later release may add some.
#[derive(Clone, Deserialize)]
pub struct MeasurementView {
    pub time: Timestamp,
    pub id: String,
    pub backend: String,
    pub served_model: Option<String>,
    #[serde(default)]
    pub arms: Vec<MeasuredArm>,
    pub sampler: Option<SamplerView>,
    pub weights: Option<WeightsView>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct SamplerView {
    pub verdict: String,
    pub claimed: Claim,
    pub tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<TemperatureEstimate>,
    #[serde(default, skip_serializing)]
    pub clears: bool,
    pub message: String,
}

#[derive(Clone, Deserialize)]
pub struct WeightsView {
    pub verdict: String,
    pub id: Option<String>,
    #[serde(default)]
    pub compared: Vec<WeightsComparisonView>,
    pub message: String,
}

#[derive(Clone, Deserialize)]
pub struct WeightsComparisonView {
    pub id: String,
    pub distance: f64,
    pub limit: f64,
}

#[derive(Deserialize)]
pub struct SettingsView {
    pub id: String,
    pub values: BTreeMap<String, String>,
}

impl SamplerView {
    pub fn is(&self, verdict: SamplerVerdict) -> bool {
        self.verdict == <&str>::from(verdict)
    }

    /// Returns the verdict with its reason, as a clause.
    pub fn summary(&self) -> String {
        summary(&self.verdict, &self.message)
    }
}

impl WeightsView {
    /// Returns the verdict with its reason, as a clause.
    pub fn summary(&self) -> String {
        summary(&self.verdict, &self.message)
    }
}

impl ParamsView<'_> {
    /// Returns the values that a measurement of this request's sampler would have claimed.
    pub fn claim(&self) -> Claim {
        let effective = |param: Param| self.get(param.name())?.effective;
        // Beside an unknown temperature a record states no filter, and a measurement claims the one that was sent.
        let is_claimed_as_sent = effective(Param::Temperature).is_none();
        Claim::of(|param| {
            let sent = || if is_claimed_as_sent { self.get(param.name())?.sent } else { None };
            let value: f64 = effective(param).or_else(sent)?.get().parse().ok()?;
            Some(if param == Param::TopK { value.max(0.0) } else { value })
        })
    }
}

fn summary(verdict: &str, message: &str) -> String {
    format!("{}: {message}", verdict.replace('_', " "))
}
