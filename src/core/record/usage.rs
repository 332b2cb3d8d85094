//! A request's tokens, and which of the counts are the gateway's estimates.

use serde::{Deserialize, Serialize};

use super::Time;
use crate::core::engine::Surface;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Usage {
    /// The count includes the cached tokens, on every surface.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_tokens: Option<u64>,
    #[serde(default, skip_serializing_if = "Estimated::is_empty")]
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    pub estimated: Estimated,
}

/// The counts that are not the engine's word. The log has them as a list of their names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<&'static str>")]
pub struct Estimated {
    pub prompt: bool,
    pub cached: bool,
    pub completion: bool,
}

/// The usage of a background response, which ends after its request's record was written. It repeats what a bill
/// groups by, so that no reader has to join it to that record.
#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct UsageRecord {
    pub time: Time,
    /// The id of the request.
    pub id: String,
    /// The `time` of the request.
    pub arrived: Time,
    pub surface: Surface,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served_model: Option<String>,
    pub end: BackgroundEnd,
    pub usage: Usage,
}

/// Why the gateway stopped following a background response.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum BackgroundEnd {
    Finished,
    Cancelled,
    Failed,
    /// The backend no longer has it, or has stopped answering.
    Lost,
    /// It ran for too long, there were too many to follow, or the backend would not show it to the gateway.
    Unfollowed,
    ShuttingDown,
}

const NAMES: [&str; 3] = ["prompt_tokens", "cached_tokens", "completion_tokens"];

impl Usage {
    /// The usage of a request that is known not to have run.
    pub const NOTHING: Self = Self {
        prompt_tokens: Some(0),
        cached_tokens: Some(0),
        completion_tokens: Some(0),
        estimated: Estimated { prompt: false, cached: false, completion: false },
    };

    /// Returns the counts that are the engine's word. Whatever judges an engine or an experiment must use only these.
    pub fn reported(&self) -> Self {
        if *self == Self::NOTHING {
            return Self::default();
        }
        let unless = |is_estimated: bool, count: Option<u64>| if is_estimated { None } else { count };
        Self {
            prompt_tokens: unless(self.estimated.prompt, self.prompt_tokens),
            cached_tokens: unless(self.estimated.cached, self.cached_tokens),
            completion_tokens: unless(self.estimated.completion, self.completion_tokens),
            estimated: Estimated::default(),
        }
    }

    /// Returns the input, the cached and the output tokens as they are billed, each with whether it is an estimate.
    pub fn billed(&self) -> [(u64, bool); 3] {
        let input = self.prompt_tokens.unwrap_or(0);
        [
            (input, self.estimated.prompt),
            (self.cached_tokens.unwrap_or(0).min(input), self.estimated.cached),
            (self.completion_tokens.unwrap_or(0), self.estimated.completion),
        ]
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Estimated {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl From<Vec<String>> for Estimated {
    fn from(names: Vec<String>) -> Self {
        let [prompt, cached, completion] = NAMES.map(|known| names.iter().any(|name| name == known));
        Self { prompt, cached, completion }
    }
}

impl From<Estimated> for Vec<&'static str> {
    fn from(Estimated { prompt, cached, completion }: Estimated) -> Self {
        let flagged = NAMES.into_iter().zip([prompt, cached, completion]);
        flagged.filter_map(|(name, is_estimated)| is_estimated.then_some(name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_estimate_is_named_and_never_passes_for_the_engines_word() {
        let line = json!({"prompt_tokens": 9, "completion_tokens": 4, "estimated": ["completion_tokens"]});
        let usage: Usage = serde_json::from_value(line.clone()).unwrap();
        assert_eq!((json!(usage), json!(usage.reported())), (line, json!({"prompt_tokens": 9})));
        assert_eq!(Usage::NOTHING.reported(), Usage::default());
    }
}
