//! What a client or an operator is told about a request that still runs.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Warning {
    pub code: WarningCode,
    pub field: String,
    /// The message, which may name the client's keys and never quotes the text of its values.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WarningCode {
    // About what the client sent.
    Ignored,
    Unverified,
    Translated,
    Unreadable,
    Duplicate,
    Overridden,
    SwitchIgnored,
    ModeConflict,
    // About the rules and the engine.
    LeftOut,
    ClampUnchecked,
    ModeUnknown,
    OtherModesProfile,
    GreedyInEffect,
    Rewritten,
    AboveUsualLimit,
    LimitLowered,
    Replaced,
    // About the reply.
    ModeContradicted,
    EmptyAnswer,
    Mismatch,
    UnreadReply,
    UsageUnknown,
    Background,
}

/// One request's warnings. It keeps at most [`MAX_PER_CODE`] of each code, so that a flood of one hides no other.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Warnings(Vec<Warning>);

const MAX_PER_CODE: usize = 16;
const MAX_NAME: usize = 64;

impl WarningCode {
    /// Returns whether the warning is about what the client sent, which makes it a 400 under `strict`.
    pub(super) fn is_about_client(self) -> bool {
        matches!(
            self,
            Self::Ignored
                | Self::Unverified
                | Self::Translated
                | Self::Unreadable
                | Self::Duplicate
                | Self::Overridden
                | Self::SwitchIgnored
                | Self::ModeConflict
        )
    }

    /// Returns whether another engine might run the request without this warning.
    pub(super) fn is_shortfall(self) -> bool {
        matches!(
            self,
            Self::Ignored | Self::Unverified | Self::LeftOut | Self::ClampUnchecked | Self::ModeUnknown
        )
    }

    /// Returns whether what runs may differ from what was sent. A translation keeps the meaning.
    pub(super) fn breaks_exactness(self) -> bool {
        self.is_about_client() && self != Self::Translated || self == Self::Rewritten
    }
}

impl Warnings {
    pub fn push(&mut self, code: WarningCode, field: impl ToString, message: impl Into<String>) {
        let warning = Warning { code, field: field.to_string(), message: message.into() };
        if !self.is_full(code) && !self.0.contains(&warning) {
            self.0.push(warning);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Warning> {
        self.0.iter()
    }

    pub(super) fn is_full(&self, code: WarningCode) -> bool {
        self.0.iter().filter(|warning| warning.code == code).count() >= MAX_PER_CODE
    }

    /// Returns whether any warning is about `field` or something inside it.
    pub(super) fn mentions(&self, field: &str) -> bool {
        let within = |rest: &str| rest.is_empty() || rest.starts_with('.');
        self.0.iter().any(|warning| warning.field.strip_prefix(field).is_some_and(within))
    }
}

/// Returns a key of the client's, cut to a length that suits a record.
pub(super) fn short_key(name: &str) -> String {
    name[..name.floor_char_boundary(MAX_NAME)].to_owned()
}
