//! Measures a sampler from its output.

mod claim;
mod result;

use std::ops::RangeInclusive;

pub use claim::Claim;
pub use result::{
    ALARM_LOG10_ODDS, LogprobsKind, Progress, RankShare, SamplerResult, SamplerVerdict, TemperatureEstimate,
};
use serde_json::{Map, Value};

use super::logprobs::Completion;
use crate::core::engine::{EngineFamily, Route};

/// The gateway's own measurements read this many output tokens: more than the least only while in doubt.
pub const USUAL_TOKENS: RangeInclusive<u64> = 500..=1500;

/// One measurement. Its owner sends [`Self::next_request`] and gives the reply to [`Self::add_reply`], until there
/// is no next request. A request that failed or was given up is simply asked for again.
pub struct SamplerMeasurement {
    claim: Claim,
}

/// One chat completion that a measurement needs.
pub struct SamplerRequest {
    pub max_tokens: u64,
}

impl SamplerMeasurement {
    /// It ends within `tokens`: sooner only if a difference is certain and sized, or nothing can be observed.
    /// `nonce` varies the prompts and seeds.
    pub fn new(claim: Claim, _family: EngineFamily, _tokens: RangeInclusive<u64>, _nonce: u64) -> Self {
        Self { claim }
    }

    pub fn next_request(&self) -> Option<SamplerRequest> {
        None
    }

    pub fn add_reply(&mut self, _reply: Completion) {}

    /// Notes that the engine found fault with the request, as with a 400.
    pub fn add_refusal(&mut self) {}

    /// It may be read at any time.
    pub fn result(&self) -> SamplerResult {
        SamplerResult {
            verdict: SamplerVerdict::TooLittleEvidence,
            claimed: self.claim,
            tokens: 0,
            found_after: None,
            logprobs: None,
            temperature: None,
            differing: Vec::new(),
            held: Vec::new(),
            message: String::new(),
        }
    }

    pub fn progress(&self) -> &[Progress] {
        &[]
    }

    pub fn rank_shares(&self) -> Vec<RankShare> {
        Vec::new()
    }
}

impl SamplerRequest {
    /// Returns the body to send. `planned` is a chat request with the model and the claimed values, as the engine
    /// would get it from a client. This replaces its messages, its limit and whatever the measurement must vary.
    pub fn body(&self, planned: &Map<String, Value>, _route: &Route) -> Value {
        planned.clone().into()
    }
}
