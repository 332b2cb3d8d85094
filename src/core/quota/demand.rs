//! What one request needs of its key's limits.

use crate::core::config::Quota;
use crate::core::engine::{Cause, Failure, Param, Surface, Value};
use crate::core::request::ParsedRequest;
use crate::core::routing::Fingerprint;
use crate::core::sampling::SamplingPlan;

/// The tokens that are reserved for each answer whose length the client has left open.
const OUTPUT_ALLOWANCE: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Demand {
    /// The places that it takes under `concurrency`.
    pub seats: u64,
    /// The tokens that a budget must have left for it. It is 0 for a request that runs no model.
    pub needed: u64,
    /// The tokens that are held for it until its usage is known.
    pub reserved: u64,
}

impl Demand {
    pub fn of(request: &ParsedRequest, prompt: &Fingerprint, sampling: &SamplingPlan) -> Self {
        let prompt = prompt.rough_tokens().max(1);
        match request.endpoint.surface {
            surface if surface.generates() => {
                let limit = sampling.params.get(Param::MaxTokens);
                let runs = limit.and_then(|limit| limit.effective.as_ref().or(limit.sent.as_ref()));
                let asked = limit.and_then(|limit| limit.requested.as_ref());
                let is_asked = asked.and_then(positive).is_some();
                Self::generating(prompt, request.sequences(sampling), runs.and_then(positive), is_asked)
            }
            // A spent budget must not keep a key from cancelling a response.
            Surface::Tokenize | Surface::CountTokens | Surface::Models | Surface::StoredResponse => {
                Self { seats: 1, needed: 0, reserved: 0 }
            }
            // The inputs of an embedding are read once, as a long prompt is, and keep no place in the batch.
            _ => Self { seats: 1, needed: prompt, reserved: prompt },
        }
    }

    /// A length that the client asked for must fit. Any other is our guess, which is no reason to refuse.
    pub(super) fn generating(prompt: u64, sequences: u64, max_tokens: Option<u64>, is_asked: bool) -> Self {
        let (needed, reserved) = match max_tokens {
            Some(max) if is_asked => (max, max),
            _ => (1, max_tokens.unwrap_or(OUTPUT_ALLOWANCE).min(OUTPUT_ALLOWANCE)),
        };
        let in_all = |each: u64| each.saturating_mul(sequences).saturating_add(prompt);
        Self { seats: sequences.max(1), needed: in_all(needed), reserved: in_all(reserved) }
    }

    /// Refuses a request that no wait would make room for. A 429 would have clients send it for ever.
    pub fn check_size(&self, quota: &Quota) -> Result<(), Failure> {
        let Self { seats, needed, .. } = *self;
        let message = if let Some(limit) = quota.concurrency.filter(|&limit| seats > u64::from(limit)) {
            format!(
                "this request runs {seats} sequences (its prompts times n), and this key's concurrency is {limit}; \
                 split it into smaller requests"
            )
        } else if let Some(limit) = quota.tokens.iter().find(|limit| needed > limit.tokens) {
            format!(
                "this request needs about {needed} tokens (its prompt, and max_tokens for each answer), which is more \
                 than this key's whole budget of {limit}; shorten the prompt, or lower max_tokens or n"
            )
        } else {
            return Ok(());
        };
        Err(Failure::new(Cause::OverKeyLimit, message))
    }
}

/// Some engines take -1 for no limit.
fn positive(value: &Value) -> Option<u64> {
    value.number().map(|number| number as u64).filter(|&number| number > 0)
}
