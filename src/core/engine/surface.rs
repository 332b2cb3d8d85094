//! The paths that the gateway serves, and where things are in their requests.
//! A path that is not here, or another spelling of one that is, is closed.

use enum_map::Enum;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::reply_shape::{CHAT, LLAMA_NATIVE, MESSAGES, OPENAI, RESPONSES, ReplyShape, SGLANG_NATIVE};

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
    Score,
    Classify,
    /// Transcribing or translating speech, which comes in a form.
    Audio,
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

    /// Returns whether the model reads a prompt and answers with numbers, in one JSON reply.
    pub fn pools(self) -> bool {
        matches!(self, Self::Embeddings | Self::Rerank | Self::Score | Self::Classify)
    }

    /// Returns whether a request is known to use no tokens, whatever its reply says.
    pub fn runs_no_model(self) -> bool {
        matches!(
            self,
            Self::Tokenize | Self::CountTokens | Self::Models | Self::StoredResponse | Self::Feedback
        )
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

/// Returns an endpoint that has no prompt and no parameters.
const fn passthrough(path: &'static str, surface: Surface) -> Endpoint {
    Endpoint { path, surface, nest: None, prompt: &[], fields: "", reply: &OPENAI }
}

const fn rerank(path: &'static str) -> Endpoint {
    Endpoint { prompt: &["instruction", "query", "documents"], ..passthrough(path, Surface::Rerank) }
}

const fn score(path: &'static str) -> Endpoint {
    Endpoint {
        prompt: &[
            "instruction",
            "query",
            "queries",
            "text_1",
            "data_1",
            "items",
            "documents",
            "text_2",
            "data_2",
        ],
        ..passthrough(path, Surface::Score)
    }
}

/// SGLang's `/classify` takes the prompt in the fields of its native route.
const fn classify(path: &'static str) -> Endpoint {
    Endpoint {
        prompt: &[
            "messages",
            "input",
            "text",
            "input_ids",
            "input_embeds",
            "image_data",
            "video_data",
            "audio_data",
        ],
        ..passthrough(path, Surface::Classify)
    }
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
        score("/score"),
        score("/v1/score"),
        classify("/classify"),
        classify("/v1/classify"),
        passthrough("/v1/audio/transcriptions", Surface::Audio),
        passthrough("/v1/audio/translations", Surface::Audio),
        passthrough("/tokenize", Surface::Tokenize),
        passthrough("/detokenize", Surface::Tokenize),
        passthrough("/v1/messages/count_tokens", Surface::CountTokens),
        Self::FEEDBACK,
    ];
    pub const CHAT: &Self = &Self::ALL[0];
    pub const COMPLETIONS: &Self = &Self::ALL[1];
    pub const MODELS: Self = passthrough("/v1/models", Surface::Models);
    pub const MODEL: Self = passthrough("/v1/models/", Surface::Models);
    pub const HEALTH: Self = passthrough("/health", Surface::Other);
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
