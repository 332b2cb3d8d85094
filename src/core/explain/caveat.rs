//! Reasons why a request that the gateway would send may not run as planned. Only the engine can settle them.

use serde::Serialize;

use crate::core::engine::{EngineSettings, Param, Value};
use crate::core::record::RequestRecord;
use crate::core::request::ParsedRequest;
use crate::core::routing::Fingerprint;
use crate::core::wire::json::{Json, Kind};
use crate::core::words::count;

/// An allowance for what a chat template adds to the prompt.
const TEMPLATE_TOKENS: u64 = 256;
/// These parts of a prompt accompany another, and are no prompt by themselves.
const ACCOMPANYING_PARTS: [&str; 6] = ["tools", "functions", "documents", "suffix", "instructions", "system"];

#[derive(Serialize)]
#[serde(tag = "code", content = "message", rename_all = "snake_case")]
pub enum Caveat {
    NoPrompt(String),
    /// The prompt and the output limit may not fit in the context together.
    NearContextEnd(String),
}

impl Caveat {
    pub(super) fn all(
        request: &ParsedRequest,
        prompt: &Fingerprint,
        record: &RequestRecord,
        settings: &EngineSettings,
    ) -> Vec<Self> {
        if record.error.is_some() || !request.endpoint.generates() {
            return Vec::new();
        }
        no_prompt(request).into_iter().chain(near_context_end(prompt, record, settings)).collect()
    }
}

fn no_prompt(request: &ParsedRequest) -> Option<Caveat> {
    let body = request.body()?.indexed();
    let parts = request.endpoint.prompt.iter().filter(|part| !ACCOMPANYING_PARTS.contains(part));
    let is_prompt = |part: &str, value: Json| match value.kind() {
        Kind::Array => value.items().next().is_some(),
        _ => part != "messages",
    };
    if parts.clone().any(|part| body.at(part).is_some_and(|value| is_prompt(part, value))) {
        return None;
    }
    let parts = Vec::from_iter(parts.copied()).join(" or ");
    Some(Caveat::NoPrompt(format!(
        "The body has no prompt in {parts}. The gateway would send it on, and the engine is likely to refuse it."
    )))
}

/// The gateway has no tokenizer, so this takes the worst case for text, in which each byte is a token.
fn near_context_end(
    prompt: &Fingerprint,
    record: &RequestRecord,
    settings: &EngineSettings,
) -> Option<Caveat> {
    let context = settings.context?;
    let limit = record.params.effective(Param::MaxTokens).and_then(Value::number).map(|limit| limit as u64);
    if (prompt.prompt_bytes() + TEMPLATE_TOKENS).saturating_add(limit.unwrap_or(0)) <= context {
        return None;
    }
    let consequence = match limit {
        Some(limit) => format!(
            "If it leaves no room for a max_tokens of {}, a lower limit runs or the engine refuses the request.",
            count(limit)
        ),
        None => "If it does not fit, the engine may refuse the request.".to_owned(),
    };
    Some(Caveat::NearContextEnd(format!(
        "The context holds {} tokens. The prompt takes roughly {}, but only the engine can count them. {consequence}",
        count(context),
        count(prompt.rough_tokens()),
    )))
}
