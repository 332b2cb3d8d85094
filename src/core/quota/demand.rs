//! What one request needs of its key's limits.

use crate::core::config::Quota;
use crate::core::engine::{Cause, Failure, Param};
use crate::core::request::ParsedRequest;
use crate::core::routing::Fingerprint;
use crate::core::sampling::SamplingPlan;

/// The least that is reserved for an answer whose length the client has left open.
const OPEN_ALLOWANCE: u64 = 1024;
/// A client's limit up to this is reserved in full. Many clients always send a far larger one, and use little of it.
const ASKED_ALLOWANCE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Demand {
    /// The answers that it generates.
    pub sequences: u64,
    /// The tokens that a budget must have left for it. It is 0 for a request that runs no model.
    pub needed: u64,
    /// The tokens that are held for it until its usage is known.
    pub reserved: u64,
    /// Whether its answers may outgrow their allowance.
    pub is_open_ended: bool,
}

/// The moving mean of the tokens in a key's open-ended answers.
#[derive(Clone, Copy, Debug, Default)]
pub struct UsualAnswer(u64);

impl Demand {
    pub fn of(
        request: &ParsedRequest,
        prompt: &Fingerprint,
        sampling: &SamplingPlan,
        usual: UsualAnswer,
    ) -> Self {
        let surface = request.endpoint.surface;
        // A spent budget must not keep a key from cancelling a response.
        let prompt = if surface.runs_no_model() { 0 } else { prompt.rough_tokens().max(1) };
        if !surface.generates() {
            return Self { sequences: 1, needed: prompt, reserved: prompt, is_open_ended: false };
        }
        let asked =
            sampling.params.get(Param::MaxTokens).and_then(|limit| limit.requested.as_ref()?.number());
        let is_asked = asked.is_some_and(|tokens| tokens >= 0.0);
        Self::generating(prompt, request.sequences(sampling), sampling.max_output(), is_asked, usual)
    }

    pub(super) fn generating(
        prompt: u64,
        sequences: u64,
        limit: Option<u64>,
        is_asked: bool,
        usual: UsualAnswer,
    ) -> Self {
        let (sequences, limit) = (sequences.max(1), limit.unwrap_or(u64::MAX));
        let allowance = limit.min(if is_asked { ASKED_ALLOWANCE } else { OPEN_ALLOWANCE });
        // Our guess at a length is no reason to refuse one answer, but `n` must not multiply a budget's last token.
        let last_answer = if is_asked { allowance } else { 1 };
        let each = usual.0.clamp(allowance, limit);
        Self {
            sequences,
            needed: prompt + (sequences - 1) * allowance + last_answer,
            reserved: each.saturating_mul(sequences).saturating_add(prompt),
            is_open_ended: limit > allowance,
        }
    }

    /// Refuses a request that no wait would make room for. A 429 would have clients send it for ever.
    pub fn check_size(&self, quota: &Quota) -> Result<(), Failure> {
        let needed = self.needed;
        let Some(limit) = quota.tokens.iter().find(|limit| needed > limit.tokens) else { return Ok(()) };
        let message = format!(
            "this request needs about {needed} tokens (its prompt, and room for each answer), which is more \
             than this key's whole budget of {limit}; shorten the prompt, or set a lower max_tokens or n"
        );
        Err(Failure::new(Cause::OverKeyLimit, message))
    }
}

impl UsualAnswer {
    /// Learns from a request that has generated `output` tokens in all.
    pub fn learn(&mut self, demand: Demand, output: u64) {
        if demand.is_open_ended && output > 0 {
            self.0 = self.0 - self.0 / 4 + output / demand.sequences / 4;
        }
    }
}
