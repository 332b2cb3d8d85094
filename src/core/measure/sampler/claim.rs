//! The values that a sampler is said to run with.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::core::engine::Param;

/// This is sent in place of a temperature that is not known. With 1, an engine that ignores the field would pass.
const STAND_IN_TEMPERATURE: f64 = 0.8;

/// The values that a sampler is said to run with. A value that is not known is `None`: a measurement then sends
/// one of its own in its place, where the engine reads the field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Claim {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f64>,
    /// It is 0 when it is off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_p: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence_penalty: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frequency_penalty: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition_penalty: Option<f64>,
}

impl Claim {
    /// The parameters that a measurement covers.
    pub const PARAMS: [Param; 7] = [
        Param::Temperature,
        Param::TopP,
        Param::TopK,
        Param::MinP,
        Param::PresencePenalty,
        Param::FrequencyPenalty,
        Param::RepetitionPenalty,
    ];

    /// Takes each parameter's effective value from `value_of`.
    pub fn of(value_of: impl Fn(Param) -> Option<f64>) -> Self {
        let [temperature, top_p, top_k, min_p, presence_penalty, frequency_penalty, repetition_penalty] =
            Self::PARAMS.map(value_of);
        Self { temperature, top_p, top_k, min_p, presence_penalty, frequency_penalty, repetition_penalty }
    }

    pub fn value(&self, param: Param) -> Option<f64> {
        match param {
            Param::Temperature => self.temperature,
            Param::TopP => self.top_p,
            Param::TopK => self.top_k,
            Param::MinP => self.min_p,
            Param::PresencePenalty => self.presence_penalty,
            Param::FrequencyPenalty => self.frequency_penalty,
            Param::RepetitionPenalty => self.repetition_penalty,
            _ => None,
        }
    }

    /// Returns the value that a measurement expects to run.
    pub(super) fn expected(&self, param: Param) -> f64 {
        // Some engines spell a `top_k` that is off as -1.
        self.value(param).filter(|&value| param != Param::TopK || value > 0.0).unwrap_or_else(|| {
            if param == Param::Temperature { STAND_IN_TEMPERATURE } else { neutral(param) }
        })
    }

    pub(super) fn is_greedy(&self) -> bool {
        self.expected(Param::Temperature) == 0.0 || self.expected(Param::TopK) == 1.0
    }

    /// Returns whether the parameter is claimed to do something.
    pub(super) fn uses(&self, param: Param) -> bool {
        self.expected(param) != neutral(param)
    }
}

pub(super) fn neutral(param: Param) -> f64 {
    param.neutral().number().unwrap_or_default()
}

/// It names the temperature and the other values that do something: `temperature 0.7, top_p 0.8`.
impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.temperature {
            Some(temperature) => write!(f, "temperature {temperature}")?,
            None => write!(f, "temperature {STAND_IN_TEMPERATURE} in place of an unknown one")?,
        }
        for param in Self::PARAMS.into_iter().skip(1).filter(|&param| self.uses(param)) {
            write!(f, ", {param} {}", self.expected(param))?;
        }
        Ok(())
    }
}
