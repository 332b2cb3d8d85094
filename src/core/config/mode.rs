//! A model's two modes, thinking and non-thinking, and the switch that chooses between them.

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

/// How a model is switched between modes. One with none of `keys`, `effort` and `text` is always in its `default` mode.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Switch {
    /// The keys of `chat_template_kwargs` that the model's template reads.
    pub keys: Vec<String>,
    /// The level of `reasoning_effort` that turns thinking on, for a model that "none" turns off.
    pub effort: Option<String>,
    /// Whether the model obeys `/think` and `/no_think` in the text, while thinking is on.
    pub text: bool,
    /// Whether the template ignores the level of `reasoning_effort`.
    pub ignores_effort: bool,
    /// The mode of a request that asks for none.
    pub default: Option<Mode>,
}

impl Mode {
    pub fn thinking_if(thinks: bool) -> Self {
        if thinks { Self::Thinking } else { Self::NonThinking }
    }
}

impl Switch {
    /// Returns the switch that most templates read. It is assumed for a model that needs one and names none.
    pub fn usual() -> Self {
        Self { keys: vec!["enable_thinking".into()], ..Self::default() }
    }

    /// Returns the only mode of a model that cannot be switched.
    pub fn fixed(&self) -> Option<Mode> {
        let can_switch = !self.keys.is_empty() || self.effort.is_some() || self.text;
        if can_switch { None } else { self.default }
    }
}
