//! Finds an output limit that fits, in an engine's refusal of one that did not.

use crate::core::engine::{EngineSettings, Param, Route};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxTokensFit {
    AtMost(u64),
    /// Leave the limit out: the end of the context comes before it anyway.
    Unlimited,
}

/// Each is followed by the length of the context.
const CONTEXT: [&str; 5] = [
    "maximum context length is ",
    "maximum context length of ",
    "max_total_tokens=",
    "max_model_len=",
    "supports at most ",
];
/// Each follows the exact length of the prompt.
const PROMPT: [&str; 3] = [" tokens from the input messages", " in the messages", " in your prompt"];
/// One of these shows that the limit is at fault, not the prompt alone.
const LIMIT: [&str; 5] = [
    "for the completion",
    "in the completion",
    "requested output tokens",
    "max_tokens",
    "max_completion_tokens",
];

impl MaxTokensFit {
    /// `None` if the error is about something else, or if nothing fits.
    pub fn after(error: &str, route: &Route, settings: &EngineSettings) -> Option<Self> {
        let digits = |c: char| c.is_ascii_digit();
        let context = CONTEXT
            .iter()
            .find_map(|words| error.split_once(words)?.1.split(|c| !digits(c)).next()?.parse::<u64>().ok())?;
        let prompt = PROMPT
            .iter()
            .find_map(|words| error.split_once(words)?.0.rsplit(|c| !digits(c)).next()?.parse::<u64>().ok());
        let has_fixed_default = route.limit_required || route.fields[Param::MaxTokens].has_builtin();
        match prompt {
            _ if !LIMIT.iter().any(|words| error.contains(words)) => None,
            // Older SGLang wants the sum below the context, not at it.
            Some(prompt) => {
                let room = context.min(settings.context.unwrap_or(u64::MAX)).saturating_sub(prompt + 1);
                (room > 0).then_some(Self::AtMost(room))
            }
            None if route.lowers_limit => Some(Self::AtMost(context)),
            None => (!has_fixed_default).then_some(Self::Unlimited),
        }
    }
}
