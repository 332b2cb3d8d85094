//! An experiment's design, as its line in the log has it.

use serde::{Deserialize, Deserializer};

use super::Members;
#[cfg(test)]
use crate::core::config::Mode;
use crate::core::config::{Experiment, Guard};

/// An `experiment` line. It owns its text, because a report keeps it to the end.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ExperimentView {
    pub time: String,
    pub name: String,
    pub phase: String,
    /// The digest of the configuration that has it. Release 0.1.0 wrote none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
    #[serde(default = "all")]
    pub enroll: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub salt: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub primary: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub guards: Vec<Guard>,
    #[serde(default)]
    pub aa: bool,
    #[serde(default)]
    pub isolate_cache: bool,
    /// The arms by name, in the order of the configuration.
    #[serde(deserialize_with = "in_order")]
    #[cfg_attr(test, schemars(with = "std::collections::BTreeMap<String, ArmView>"))]
    pub arms: Vec<(String, ArmView)>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ArmView {
    pub weight: f64,
    #[serde(default)]
    pub force: serde_json::Map<String, serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served_as: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<Mode>"))]
    pub mode: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retired: bool,
}

impl ExperimentView {
    /// Returns a configured experiment as its line would read.
    pub fn of(experiment: &Experiment) -> serde_json::Result<Self> {
        let mut line = experiment.design();
        line["time"] = "".into();
        line["name"] = experiment.name.as_str().into();
        line["phase"] = experiment.phase.as_str().into();
        serde_json::from_str(&line.to_string())
    }

    pub fn arm(&self, name: &str) -> Option<&ArmView> {
        self.arms.iter().find(|(own, _)| own == name).map(|(_, arm)| arm)
    }
}

impl ArmView {
    /// Returns whether the two set the same, whatever their weights.
    pub fn treats_like(&self, other: &Self) -> bool {
        (&self.force, &self.pool, &self.served_as, &self.mode)
            == (&other.force, &other.pool, &other.served_as, &other.mode)
    }
}

fn all() -> f64 {
    1.0
}

fn in_order<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, ArmView)>, D::Error> {
    Members::deserialize(deserializer).map(Members::into_owned)
}
