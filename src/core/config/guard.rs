//! An experiment's guards: the metrics in which no arm may be worse than the baseline.

use serde::{Deserialize, Serialize};
use toml::Value;

use super::error::BuildError;
use super::located::Located;
use super::raw::{Named, Text};
use crate::core::stats::ConfidenceInterval;

/// Each guard has a table of units for each arm, so their number is bounded.
const MAX_GUARDS: usize = 8;
/// The most characters in the name of a metric.
pub const MAX_METRIC_NAME: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Guard {
    /// One of the report's own metrics, or else the name that feedback is posted under.
    pub metric: String,
    pub better: Direction,
    /// An arm may be worse by this much, in the metric's own unit.
    pub margin: f64,
    /// A harmful arm raises the finding, and goes on running.
    pub warn_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Higher,
    Lower,
}

/// A guard that is written as a table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawGuard {
    better: Direction,
    #[serde(default)]
    margin: f64,
    #[serde(default)]
    warn_only: bool,
}

impl Direction {
    /// Returns by how much an arm is worse at least, if its mean less the baseline's lies in this interval.
    pub fn shortfall(self, difference: ConfidenceInterval) -> f64 {
        if self == Self::Lower { difference.low } else { -difference.high }
    }
}

/// Returns whether feedback may be posted under this name.
pub fn is_metric_name(text: &str) -> bool {
    (1..=MAX_METRIC_NAME).contains(&text.chars().count())
        && text.chars().all(|c| c.is_alphanumeric() || "_-.:/ ".contains(c))
}

pub(super) fn metric_name(name: &Text) -> Result<String, BuildError> {
    if !is_metric_name(name.get_ref()) {
        let message =
            format!("a metric's name has up to {MAX_METRIC_NAME} letters, digits, spaces and _-.:/");
        return Err(BuildError::at(name, message));
    }
    Ok(name.get_ref().clone())
}

pub(super) fn build(table: &Named<Located<Value>>) -> Result<Vec<Guard>, BuildError> {
    if let Some(name) = table.keys().nth(MAX_GUARDS) {
        return Err(BuildError::at(name, format!("an experiment has at most {MAX_GUARDS} guards")));
    }
    table.iter().map(|(name, raw)| build_one(name, raw)).collect()
}

fn build_one(name: &Text, raw: &Located<Value>) -> Result<Guard, BuildError> {
    if name.get_ref() == "same_answer" {
        return Err(BuildError::at(name, "same_answer takes the whole log, so only `report` has it"));
    }
    let table = match raw.get_ref() {
        Value::Table(table) => table.clone(),
        better => toml::Table::from_iter([("better".to_owned(), better.clone())]),
    };
    let RawGuard { better, margin, warn_only } = table.try_into().map_err(|error: toml::de::Error| {
        let hint = "write the good direction, \"higher\" or \"lower\", or a table like \
                    { better = \"lower\", margin = 0.01, warn_only = true }";
        BuildError::at(raw, format!("{}; {hint}", error.message().trim_end()))
    })?;
    if !(0.0..f64::INFINITY).contains(&margin) {
        return Err(BuildError::at(
            raw,
            "a margin is 0 or more, in the metric's unit: 0.01 is one point of a share",
        ));
    }
    Ok(Guard { metric: metric_name(name)?, better, margin, warn_only })
}
