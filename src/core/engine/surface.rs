//! The paths that the gateway serves, and where things are in their requests and replies.
//! A path that is not here, or another spelling of one that is, is closed.

use enum_map::Enum;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

/// A kind of API call. Several paths can share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum, Serialize, Deserialize, Display, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Surface {
    Chat,
    Completions,
    Responses,
    Messages,
    Generate,
    Embeddings,
    Rerank,
    Tokenize,
    CountTokens,
    Models,
    /// Reading, cancelling or deleting a stored response.
    StoredResponse,
    Feedback,
    Other,
}

impl Surface {
    pub fn generates(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::Responses | Self::Messages | Self::Generate)
    }
}

/// One path that the gateway serves.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    pub path: &'static str,
    pub surface: Surface,
    /// The object that holds the parameters, if not the body itself.
    pub nest: Option<&'static str>,
    /// The parts of the prompt, in the order in which templates put them.
    pub prompt: &'static [&'static str],
    /// The API's own fields that are not sampling parameters, separated by spaces.
    pub fields: &'static str,
    pub reply: &'static ReplyShape,
}

/// Where things are in a whole reply, or in one event of a stream.
///
/// Of each list of paths, the first that is present counts. A *sign* is a path to something that is not
/// empty, or `path=text`.
#[derive(Debug)]
pub struct ReplyShape {
    /// The member in which some events wrap a reply.
    pub wrapper: Option<&'static str>,
    /// The counts that add up to the prompt's tokens. Anthropic's input count leaves out the cached tokens.
    pub prompt_tokens: &'static [&'static str],
    pub cached_tokens: &'static [&'static str],
    pub completion_tokens: &'static [&'static str],
    pub finish_reason: &'static [&'static str],
    pub answer_signs: &'static [&'static str],
    pub reasoning_signs: &'static [&'static str],
    /// Whether each event repeats the answer so far.
    pub cumulative: bool,
    /// The signs of a stream's last event, besides `[DONE]`.
    pub end_signs: &'static [&'static str],
}

const OPENAI: ReplyShape = ReplyShape {
    wrapper: None,
    prompt_tokens: &["usage.prompt_tokens"],
    cached_tokens: &["usage.prompt_tokens_details.cached_tokens"],
    completion_tokens: &["usage.completion_tokens"],
    finish_reason: &["choices.0.finish_reason"],
    answer_signs: &["choices.0.text", "choices.0.token_ids"],
    reasoning_signs: &[],
    cumulative: false,
    end_signs: &[],
};
const CHAT: ReplyShape = ReplyShape {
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
const RESPONSES: ReplyShape = ReplyShape {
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
    end_signs: &["type=response.completed", "type=response.incomplete", "type=response.failed"],
    ..OPENAI
};
const MESSAGES: ReplyShape = ReplyShape {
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
    end_signs: &["type=message_stop"],
    ..OPENAI
};
const SGLANG_NATIVE: ReplyShape = ReplyShape {
    prompt_tokens: &["meta_info.prompt_tokens"],
    cached_tokens: &["meta_info.cached_tokens"],
    completion_tokens: &["meta_info.completion_tokens"],
    finish_reason: &["meta_info.finish_reason.type"],
    answer_signs: &["text", "output_ids"],
    cumulative: true,
    ..OPENAI
};
const LLAMA_NATIVE: ReplyShape = ReplyShape {
    prompt_tokens: &["tokens_evaluated"],
    // Not `tokens_cached`, which counts the output too.
    cached_tokens: &["timings.cache_n"],
    completion_tokens: &["tokens_predicted"],
    finish_reason: &["stop_type"],
    answer_signs: &["content"],
    end_signs: &["stop=true"],
    ..OPENAI
};

/// Returns an endpoint that has no prompt and no parameters.
const fn passthrough(path: &'static str, surface: Surface) -> Endpoint {
    Endpoint { path, surface, nest: None, prompt: &[], fields: "", reply: &OPENAI }
}

const fn rerank(path: &'static str) -> Endpoint {
    Endpoint { prompt: &["instruction", "query", "documents"], ..passthrough(path, Surface::Rerank) }
}

const fn generate(
    path: &'static str,
    prompt: &'static [&'static str],
    reply: &'static ReplyShape,
) -> Endpoint {
    Endpoint {
        nest: Some("sampling_params"),
        prompt,
        fields: "model stream",
        reply,
        ..passthrough(path, Surface::Generate)
    }
}

impl Endpoint {
    pub const ALL: &[Self] = &[
        Self {
            prompt: &["tools", "functions", "documents", "messages", "input_ids"],
            fields: "model messages stream stream_options tools tool_choice parallel_tool_calls user metadata store \
                     service_tier modalities audio prediction verbosity web_search_options functions function_call \
                     prompt_cache_key prompt_cache_retention safety_identifier",
            reply: &CHAT,
            ..passthrough("/v1/chat/completions", Surface::Chat)
        },
        Self {
            prompt: &["prompt_embeds", "prompt", "suffix"],
            fields: "model prompt stream stream_options suffix echo user",
            ..passthrough("/v1/completions", Surface::Completions)
        },
        Self {
            prompt: &["tools", "prompt", "instructions", "previous_input_messages", "input"],
            fields: "model input instructions stream stream_options tools tool_choice parallel_tool_calls user \
                     metadata store service_tier background include max_tool_calls previous_response_id prompt \
                     reasoning text truncation prompt_cache_key prompt_cache_retention safety_identifier",
            reply: &RESPONSES,
            ..passthrough("/v1/responses", Surface::Responses)
        },
        Self {
            prompt: &["tools", "system", "messages"],
            fields: "model messages system stream tools tool_choice metadata thinking output_config service_tier \
                     betas context_management cache_control",
            reply: &MESSAGES,
            ..passthrough("/v1/messages", Surface::Messages)
        },
        generate("/inference/v1/generate", &["token_ids", "features", "content_parts"], &OPENAI),
        generate(
            "/generate",
            &["text", "input_ids", "input_embeds", "image_data", "video_data", "audio_data"],
            &SGLANG_NATIVE,
        ),
        Self { nest: None, ..generate("/completion", &["prompt"], &LLAMA_NATIVE) },
        Self { prompt: &["messages", "input"], ..passthrough("/v1/embeddings", Surface::Embeddings) },
        Self { prompt: &["texts", "images", "inputs"], ..passthrough("/v2/embed", Surface::Embeddings) },
        rerank("/rerank"),
        rerank("/v1/rerank"),
        rerank("/v2/rerank"),
        passthrough("/tokenize", Surface::Tokenize),
        passthrough("/detokenize", Surface::Tokenize),
        passthrough("/v1/messages/count_tokens", Surface::CountTokens),
        Self::FEEDBACK,
    ];
    pub const MODELS: Self = passthrough("/v1/models", Surface::Models);
    pub const STORED_RESPONSE: Self = passthrough("/v1/responses/", Surface::StoredResponse);
    pub const FEEDBACK: Self = passthrough("/tokenweir/feedback", Surface::Feedback);
    pub const OTHER: Self = passthrough("", Surface::Other);

    pub fn find(path: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|endpoint| endpoint.path == path)
    }

    pub fn generating() -> impl Iterator<Item = &'static Self> {
        Self::ALL.iter().filter(|endpoint| endpoint.generates())
    }

    pub fn generates(&self) -> bool {
        self.surface.generates()
    }

    /// Returns the path from the body to a parameter of this name.
    pub fn place(&self, name: &str) -> String {
        self.nest.map_or_else(|| name.to_owned(), |nest| format!("{nest}.{name}"))
    }
}
