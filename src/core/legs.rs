//! The two legs of a request whose prompt one worker computes, and whose answer another generates. Each leg is a set of
//! edits to the client's bytes.

mod handover;
mod prompt_logprobs;
mod room;

pub use handover::{Handover, PromptTokens, ask_for_handover, why_undivided};
pub use prompt_logprobs::PromptLogprobs;
pub use room::{Room, brings_own_room, refusal_by_pair};

use crate::core::sampling::{RequestBody, SamplingPlan, leave_no_trace};

/// Returns the plan of a prefill leg, whose reply only the gateway reads.
pub fn unstreamed(mut plan: SamplingPlan, request: &RequestBody) -> SamplingPlan {
    plan.edit("stream", "false");
    plan.remove("stream_options");
    leave_no_trace(&mut plan, request);
    plan
}
