//! Thinking or not, and the switch that a model reads for it.

use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Mode {
    Thinking,
    NonThinking,
}

/// A model with none of `keys`, `effort` and `text` is always in its `default` mode.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Switch {
    /// The keys of `chat_template_kwargs` that its template reads.
    pub keys: Vec<String>,
    /// It reads `reasoning_effort`: "none" is off, and this level is the one that we send for on.
    pub effort: Option<String>,
    /// It obeys `/think` and `/no_think` in the text, while thinking is on.
    pub text: bool,
    /// Its template has no use for the level of `reasoning_effort`.
    pub ignores_effort: bool,
    /// The mode when a request says nothing.
    pub default: Option<Mode>,
}

impl Mode {
    pub fn thinking_if(thinks: bool) -> Self {
        if thinks { Self::Thinking } else { Self::NonThinking }
    }
}

impl Switch {
    /// For a model with rules by mode, but no preset or switch: the key that most templates read.
    pub fn usual() -> Self {
        Self { keys: vec!["enable_thinking".into()], ..Self::default() }
    }

    /// The only mode of a model that cannot be switched.
    pub fn fixed(&self) -> Option<Mode> {
        self.default.filter(|_| self.keys.is_empty() && self.effort.is_none() && !self.text)
    }
}
