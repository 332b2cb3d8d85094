//! The settings of a running engine that the drift watch compares, and where each is changed.

use std::fmt;

use super::{EngineFamily, Param};

/// A setting of a running engine. It displays as `[pools.NAME.expect]` spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setting {
    Engine,
    Version,
    Model,
    ContextLength,
    PrefixCaching,
    BlockSize,
    SchedulingPolicy,
    /// The value that chat runs with when a request leaves the parameter out.
    Default(Param),
}

impl Setting {
    pub fn all() -> impl Iterator<Item = Self> {
        let plain = [
            Self::Engine,
            Self::Version,
            Self::Model,
            Self::ContextLength,
            Self::PrefixCaching,
            Self::BlockSize,
            Self::SchedulingPolicy,
        ];
        plain.into_iter().chain(Param::core().filter(|&param| param != Param::N).map(Self::Default))
    }

    /// Returns what an operator changes to change this setting, as the words that follow "change" in a message.
    pub fn changed_by(self, family: EngineFamily) -> &'static str {
        use EngineFamily::{LlamaCpp, Sglang, Vllm};
        match (self, family) {
            (Self::Engine | Self::Version, _) => "its image or package",
            (Self::Model, _) => "the model that it is started with",
            (Self::ContextLength, Vllm) => "--max-model-len",
            (Self::ContextLength, Sglang) => "--context-length",
            (Self::ContextLength, LlamaCpp) => "--ctx-size",
            (Self::PrefixCaching, Vllm) => "--enable-prefix-caching",
            (Self::PrefixCaching, Sglang) => "--disable-radix-cache",
            (Self::BlockSize, Vllm) => "--block-size",
            (Self::BlockSize, Sglang) => "--page-size",
            (Self::SchedulingPolicy, Vllm) => "--scheduling-policy",
            (Self::SchedulingPolicy, Sglang) => "--schedule-policy",
            (Self::Default(_), Vllm) => "--override-generation-config or the model's generation_config.json",
            (Self::Default(_), Sglang) => "--sampling-defaults or the model's generation_config.json",
            _ => "its flags",
        }
    }

    /// Returns the engine's option that would let us read this setting, if there is one.
    pub fn revealed_by(self, family: EngineFamily) -> Option<&'static str> {
        match (self, family) {
            (Self::Default(_), EngineFamily::Vllm) => Some("--enable-scale-out"),
            (Self::SchedulingPolicy, EngineFamily::Vllm) => Some("VLLM_SERVER_DEV_MODE=1"),
            _ => None,
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Engine => "engine",
            Self::Version => "version",
            Self::Model => "model",
            Self::ContextLength => "context_length",
            Self::PrefixCaching => "prefix_caching",
            Self::BlockSize => "block_size",
            Self::SchedulingPolicy => "scheduling_policy",
            Self::Default(param) => return write!(f, "defaults.{param}"),
        })
    }
}
