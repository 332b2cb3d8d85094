//! Where each API puts the usage, the answer and the finish reason in its replies.

/// Where things are in a whole reply, or in one event of a stream.
///
/// Of each list of paths, the first that is present counts. A *sign* is a path to something that is not
/// empty, or `path=text`.
#[derive(Debug)]
pub struct ReplyShape {
    /// The member in which some events wrap a reply.
    pub wrapper: Option<&'static str>,
    /// The id that the engine gives the reply.
    pub id: &'static [&'static str],
    /// The counts that add up to the prompt's tokens. Anthropic's input count leaves out the cached tokens.
    pub prompt_tokens: &'static [&'static str],
    pub cached_tokens: &'static [&'static str],
    pub completion_tokens: &'static [&'static str],
    pub finish_reason: &'static [&'static str],
    pub answer_signs: &'static [&'static str],
    pub reasoning_signs: &'static [&'static str],
    /// Where each event has its token ids, if events may repeat the answer so far. Their number shows whether they do.
    pub cumulative_ids: Option<&'static str>,
    /// Where an event says which answer it is about, if each answer has a usage of its own.
    pub index: Option<&'static str>,
    /// The finish reasons of a generation that the engine gave up.
    pub abort_reasons: &'static [&'static str],
    /// The signs of a part that must have a finish reason. Without one, the generation was aborted.
    pub finish_signs: &'static [&'static str],
    /// The signs of a generation that goes on in the engine, whatever becomes of the reply.
    pub background_signs: &'static [&'static str],
    /// The signs of a stream's last event, besides `[DONE]`. With an `index`, each answer has such an event.
    pub end_signs: &'static [&'static str],
}

pub(super) const OPENAI: ReplyShape = ReplyShape {
    wrapper: None,
    // vLLM's `/inference/v1/generate` has the second.
    id: &["id", "request_id"],
    prompt_tokens: &["usage.prompt_tokens"],
    cached_tokens: &["usage.prompt_tokens_details.cached_tokens"],
    completion_tokens: &["usage.completion_tokens"],
    finish_reason: &["choices.0.finish_reason"],
    answer_signs: &["choices.0.text", "choices.0.token_ids"],
    reasoning_signs: &[],
    cumulative_ids: None,
    index: None,
    // SGLang 1.0.1 says `server_interrupted` for Kimi K3.
    abort_reasons: &["abort", "error", "server_interrupted"],
    finish_signs: &[],
    background_signs: &[],
    end_signs: &[],
};
pub(super) const CHAT: ReplyShape = ReplyShape {
    answer_signs: &[
        "choices.0.delta.content",
        "choices.0.message.content",
        "choices.0.delta.tool_calls",
        "choices.0.message.tool_calls",
    ],
    reasoning_signs: &[
        "choices.0.delta.reasoning",
        "choices.0.delta.reasoning_content",
        "choices.0.message.reasoning",
        "choices.0.message.reasoning_content",
    ],
    ..OPENAI
};
pub(super) const RESPONSES: ReplyShape = ReplyShape {
    wrapper: Some("response"),
    prompt_tokens: &["usage.input_tokens"],
    cached_tokens: &["usage.input_tokens_details.cached_tokens"],
    completion_tokens: &["usage.output_tokens"],
    finish_reason: &[
        "incomplete_details.reason",
        "status=completed",
        "status=incomplete",
        "status=cancelled",
    ],
    answer_signs: &[
        "delta",
        "output.1.content.0.text",
        "output.1",
        "output.0.content.0.text",
        "output.0.arguments",
    ],
    reasoning_signs: &["type=response.reasoning_text.delta", "output.0.type=reasoning"],
    abort_reasons: &["cancelled"],
    background_signs: &["background=true", "status=queued"],
    end_signs: &["type=response.completed", "type=response.incomplete", "type=response.failed"],
    ..OPENAI
};
pub(super) const MESSAGES: ReplyShape = ReplyShape {
    wrapper: Some("message"),
    prompt_tokens: &[
        "usage.input_tokens",
        "usage.cache_read_input_tokens",
        "usage.cache_creation_input_tokens",
    ],
    cached_tokens: &["usage.cache_read_input_tokens"],
    completion_tokens: &["usage.output_tokens"],
    finish_reason: &["stop_reason", "delta.stop_reason"],
    answer_signs: &["delta.text", "delta.partial_json", "content.0.text", "content.0.input", "content.1"],
    reasoning_signs: &["delta.thinking", "content.0.thinking"],
    // vLLM 0.36.0 has no word for an abort here, and leaves the reason out.
    finish_signs: &["type=message", "type=message_delta"],
    end_signs: &["type=message_stop"],
    ..OPENAI
};
pub(super) const SGLANG_NATIVE: ReplyShape = ReplyShape {
    id: &["meta_info.id"],
    prompt_tokens: &["meta_info.prompt_tokens"],
    cached_tokens: &["meta_info.cached_tokens"],
    completion_tokens: &["meta_info.completion_tokens"],
    finish_reason: &["meta_info.finish_reason.type"],
    answer_signs: &["text", "output_ids"],
    cumulative_ids: Some("output_ids"),
    index: Some("index"),
    ..OPENAI
};
pub(super) const LLAMA_NATIVE: ReplyShape = ReplyShape {
    prompt_tokens: &["tokens_evaluated"],
    // Not `tokens_cached`, which counts the output too.
    cached_tokens: &["timings.cache_n"],
    completion_tokens: &["tokens_predicted"],
    finish_reason: &["stop_type"],
    answer_signs: &["content"],
    index: Some("index"),
    end_signs: &["stop=true"],
    ..OPENAI
};
