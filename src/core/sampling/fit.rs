//! Finds an output limit that fits, in an engine's refusal of one that did not.

use crate::core::engine::{EngineSettings, Param, Route};

/// The output limit to send in place of one that did not fit in the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxTokensFit {
    AtMost(u64),
    /// Leave the limit out: the end of the context comes before it anyway.
    Unlimited,
}

/// The phrases that come before the length of the context in engines' errors.
const BEFORE_CONTEXT_LENGTH: [&str; 5] = [
    "maximum context length is ",
    "maximum context length of ",
    "max_total_tokens=",
    "max_model_len=",
    "supports at most ",
];
/// The phrases that come after the exact length of the prompt.
const AFTER_PROMPT_LENGTH: [&str; 3] =
    [" tokens from the input messages", " in the messages", " in your prompt"];
/// The phrases that show that the output limit is at fault, and not the prompt alone.
const LIMIT_AT_FAULT: [&str; 5] = [
    "for the completion",
    "in the completion",
    "requested output tokens",
    "max_tokens",
    "max_completion_tokens",
];

impl MaxTokensFit {
    /// Returns the limit to retry with after this error, or `None` if the error is about something else or nothing fits.
    pub fn after(error: &str, route: &Route, settings: &EngineSettings) -> Option<Self> {
        if !LIMIT_AT_FAULT.iter().any(|phrase| error.contains(phrase)) {
            return None;
        }
        let is_digit = |c: char| c.is_ascii_digit();
        let context = BEFORE_CONTEXT_LENGTH.iter().find_map(|phrase| {
            error.split_once(phrase)?.1.split(|c| !is_digit(c)).next()?.parse::<u64>().ok()
        })?;
        let prompt = AFTER_PROMPT_LENGTH.iter().find_map(|phrase| {
            error.split_once(phrase)?.0.rsplit(|c| !is_digit(c)).next()?.parse::<u64>().ok()
        });
        let has_fixed_default = route.limit_required || route.fields[Param::MaxTokens].has_builtin();
        match prompt {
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
