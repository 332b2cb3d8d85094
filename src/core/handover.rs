//! vLLM's protocol between a prefill worker and a decode worker. The first runs the prompt with an output limit of 1, and
//! returns an object that says where its KV cache is. The second gets the original request with that object.

use crate::core::config::PrefillSide;
use crate::core::engine::{EngineFamily, Surface};
use crate::core::mirror::{leave_no_trace, stateful_field};
use crate::core::record::SkipReason;
use crate::core::routing::Placement;
use crate::core::sampling::{RequestBody, SamplingPlan};
use crate::core::wire::json::{Json, Kind};

/// The field that holds the object, in a request and in a reply.
const FIELD: &str = "kv_transfer_params";
const ASK_FOR_HANDOVER: &str = r#"{"do_remote_decode":true,"do_remote_prefill":false}"#;
/// Each spelling of the output limit, by surface. On chat the second wins over the first.
const LIMITS: [(Surface, &[&str]); 5] = [
    (Surface::Chat, &["max_tokens", "max_completion_tokens"]),
    (Surface::Completions, &["max_tokens"]),
    (Surface::Responses, &["max_output_tokens"]),
    (Surface::Messages, &["max_tokens"]),
    (Surface::Generate, &["max_tokens"]),
];
const PROMPT_LOGPROBS: [&str; 3] = ["echo", "prompt_logprobs", "sampling_params.prompt_logprobs"];

/// What a prefill worker has returned. It is passed on whole, since each release of vLLM adds to it.
pub struct Handover(String);

/// A request that has its place on a decode worker.
pub struct PlacedRequest<'a> {
    pub body: &'a RequestBody<'a>,
    pub is_one_sequence: bool,
    pub family: EngineFamily,
    pub placement: Placement,
}

impl PlacedRequest<'_> {
    /// Returns why the decode worker is to prefill the prompt itself, if it is.
    pub fn why_undivided(&self, side: &PrefillSide) -> Option<SkipReason> {
        let Self { body, placement, .. } = self;
        let is_few = |tokens: u64| tokens < side.min_tokens.into();
        let reasons = [
            (self.family != EngineFamily::Vllm, SkipReason::OtherEngine),
            (!self.is_one_sequence, SkipReason::SeveralSequences),
            (stateful_field(body).is_some(), SkipReason::Stateful),
            (PROMPT_LOGPROBS.iter().any(|path| body.is_set(path)), SkipReason::PromptLogprobs),
            (is_few(placement.uncached() + placement.predicted(None)), SkipReason::Short),
            (is_few(placement.uncached()), SkipReason::Cached),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }
}

/// Returns the prefill leg's edits. They include the decode leg's, so that both render one prompt under one cache salt.
pub fn prefill_plan(decode: &SamplingPlan, request: &RequestBody) -> SamplingPlan {
    let endpoint = request.endpoint;
    let mut plan = decode.with_field(FIELD, ASK_FOR_HANDOVER.into());
    let limits = LIMITS.iter().filter(|(surface, _)| *surface == endpoint.surface);
    for limit in limits.flat_map(|(_, limits)| *limits) {
        plan.edit(&endpoint.place(limit), "1");
    }
    plan.remove(&endpoint.place("min_tokens"));
    plan.edit("stream", "false");
    plan.remove("stream_options");
    leave_no_trace(&mut plan, request);
    plan
}

impl Handover {
    pub fn in_reply(reply: &[u8]) -> Option<Self> {
        let object = Json::parse(reply).ok()?.at(FIELD).filter(|object| object.kind() == Kind::Object)?;
        (object.at("do_remote_prefill")?.bool()?).then(|| Self(object.raw().to_owned()))
    }

    /// Returns the decode leg's edits.
    pub fn added_to(&self, plan: &SamplingPlan) -> SamplingPlan {
        plan.with_field(FIELD, self.0.clone())
    }
}
