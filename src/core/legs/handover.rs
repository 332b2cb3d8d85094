//! vLLM's protocol between a prefill worker and a decode worker. The first runs the prompt with an output limit of 1, and
//! returns an object that says where its KV cache is. The second gets the original request with that object.

use super::unstreamed;
use crate::core::config::PrefillSide;
use crate::core::engine::Surface;
use crate::core::record::SkipReason;
use crate::core::sampling::{RequestBody, SamplingPlan, stateful_field};
use crate::core::wire::json::{Json, Kind};

/// The field that holds the object, in a request and in a reply.
const FIELD: &str = "kv_transfer_params";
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

/// The estimated length of a prompt, and the part of it that the decode worker has not cached.
#[derive(Clone, Copy)]
pub struct PromptTokens {
    pub all: u64,
    pub uncached: u64,
}

/// Returns why the decode worker is to prefill the prompt itself, if it is.
pub fn why_undivided(
    body: &RequestBody,
    sequences: u64,
    tokens: PromptTokens,
    side: &PrefillSide,
) -> Option<SkipReason> {
    let is_few = |tokens: u64| tokens < side.min_tokens.into();
    let reasons = [
        (sequences != 1, SkipReason::SeveralSequences),
        (stateful_field(body).is_some(), SkipReason::Stateful),
        (PROMPT_LOGPROBS.iter().any(|path| body.is_set(path)), SkipReason::PromptLogprobs),
        (is_few(tokens.all), SkipReason::Short),
        (is_few(tokens.uncached), SkipReason::Cached),
    ];
    reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
}

/// Returns the prefill leg's edits. They include the decode leg's, so that both render one prompt under one cache salt.
pub fn ask_for_handover(decode: &SamplingPlan, request: &RequestBody) -> SamplingPlan {
    let endpoint = request.endpoint;
    let mut plan = decode.clone();
    let (field, json) = Handover::request();
    plan.set_field(field, json);
    let limits = LIMITS.iter().filter(|(surface, _)| *surface == endpoint.surface);
    for limit in limits.flat_map(|(_, limits)| *limits) {
        plan.edit(&endpoint.place(limit), "1");
    }
    plan.remove(&endpoint.place("min_tokens"));
    unstreamed(plan, request)
}

impl Handover {
    /// Returns the field that asks a prefill worker for one, with its JSON.
    pub fn request() -> (&'static str, String) {
        (FIELD, r#"{"do_remote_decode":true,"do_remote_prefill":false}"#.into())
    }

    pub fn in_reply(reply: &[u8]) -> Option<Self> {
        let object = Json::parse(reply).ok()?.at(FIELD).filter(|object| object.kind() == Kind::Object)?;
        (object.at("do_remote_prefill")?.bool()?).then(|| Self(object.raw().to_owned()))
    }

    /// Returns the field that the decode leg gets, with its JSON.
    pub fn field(&self) -> (&'static str, String) {
        (FIELD, self.0.clone())
    }
}
