//! Which engine a backend runs: `vllm@0.35.0`, `sglang@1.0.1+rust`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use strum::{Display, EnumString, VariantArray};

/// An engine's family, its version if that is known, and the flags that change its dialect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Engine {
    pub family: EngineFamily,
    pub version: Option<Version>,
    pub flags: BTreeSet<Flag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum EngineFamily {
    Vllm,
    Sglang,
    #[strum(to_string = "llama_cpp", serialize = "llama.cpp", serialize = "llamacpp")]
    LlamaCpp,
    Openai,
}

/// A fact about how the engine was started that changes what it does with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Flag {
    /// The Rust front end, which reports the same version as the Python one.
    Rust,
    /// We could not tell which front end it is.
    UnknownFrontend,
    Speculative,
    Deterministic,
    /// The engine is known to run without deterministic inference.
    Nondeterministic,
    ReasoningParser,
    AutoTruncate,
    /// A stream reports its usage unless the client declines it.
    UsageByDefault,
    /// The engine schedules by a request's priority.
    Priority,
    /// It takes a lower priority first, against its habit.
    LowPriorityFirst,
    /// It has a cache that finds blocks by their tokens alone.
    UnsaltedCache,
    /// Its chain of samplers has the temperature before a filter, against its habit.
    TemperatureFirst,
}

/// A release, as the engine spells it. Releases are ordered by `numbers`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Version {
    pub numbers: [u32; 3],
    text: String,
}

/// Why a text does not name an engine.
#[derive(Debug, thiserror::Error)]
pub enum ParseEngineError {
    #[error("unknown engine `{0}`; write vllm, sglang, llama_cpp or openai, or the like of vllm@0.35.0")]
    Family(String),
    #[error(
        "unknown engine flag `+{0}`; there are +rust, +speculative, +deterministic, +nondeterministic, +reasoning_parser, +auto_truncate, +usage_by_default, +priority, +low_priority_first, +unsalted_cache and +temperature_first"
    )]
    Flag(String),
    #[error("a version looks like 0.35.0")]
    Version,
}

impl Engine {
    pub fn new(family: EngineFamily) -> Self {
        Self { family, version: None, flags: BTreeSet::new() }
    }

    /// Returns whether this names the `running` engine: `vllm` is any vLLM, and `vllm@0.35` is any 0.35.
    pub fn describes(&self, running: &Self) -> bool {
        if self.family != running.family {
            return false;
        }
        let (Some(named), Some(running)) = (&self.version, &running.version) else { return true };
        let given = named.text.split('.').count().min(3);
        named.numbers[..given] == running.numbers[..given]
    }
}

impl Version {
    /// Returns whether this names the `running` build: `b9222` is that number with any commit after it.
    pub(super) fn names_build(&self, running: &Self) -> bool {
        self.text == running.text || running.text.split('-').next() == Some(&self.text)
    }
}

impl EngineFamily {
    /// Reads the `owned_by` of a model's card. vLLM's Rust front end says `vllm-frontend-rs`.
    pub fn of_owner(owner: &str) -> Option<Self> {
        owner.split('-').next()?.parse().ok()
    }

    /// Returns the family's name as it is written in a sentence.
    pub fn title(self) -> &'static str {
        match self {
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
            Self::LlamaCpp => "llama.cpp",
            Self::Openai => "the OpenAI API",
        }
    }

    /// Returns whether a running server has some way to report its model's defaults.
    pub fn reveals_defaults(self) -> bool {
        matches!(self, Self::Vllm | Self::LlamaCpp)
    }

    /// Returns whether an adapter has to be asked for as `base:adapter`. SGLang 1.0.1 lists an adapter's bare name,
    /// but answers that name from the base model.
    pub fn splits_adapters(self) -> bool {
        self == Self::Sglang
    }

    /// Returns the flag without which the engine's replies do not report cached tokens.
    pub fn cache_report_flag(self) -> Option<&'static str> {
        match self {
            Self::Vllm => Some("--enable-prompt-tokens-details"),
            Self::Sglang => Some("--enable-cache-report"),
            Self::LlamaCpp | Self::Openai => None,
        }
    }

    /// Returns the start of a sentence, such as "vLLM ignores", that goes on with the name of an unknown field.
    pub fn ignores(self) -> String {
        format!("{} {}", self.title(), if self == Self::Openai { "has no" } else { "ignores" })
    }
}

impl FromStr for Engine {
    type Err = ParseEngineError;

    fn from_str(text: &str) -> Result<Self, ParseEngineError> {
        let mut parts = text.trim().split('+');
        let name = parts.next().unwrap_or_default();
        let (family, version) = match name.split_once('@') {
            Some((family, version)) => (family, Some(version)),
            None => (name, None),
        };
        let mut engine = Self::new(family.parse().map_err(|_| ParseEngineError::Family(family.to_owned()))?);
        if let Some(version) = version {
            engine.version = Some(version.to_owned().try_into()?);
        }
        for flag in parts {
            engine.flags.insert(flag.parse().map_err(|_| ParseEngineError::Flag(flag.to_owned()))?);
        }
        Ok(engine)
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.family)?;
        if let Some(version) = &self.version {
            write!(f, "@{version}")?;
        }
        for flag in &self.flags {
            if matches!(flag, Flag::Rust | Flag::UnknownFrontend) {
                write!(f, "+{flag}")?;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for Version {
    type Error = ParseEngineError;

    fn try_from(text: String) -> Result<Self, ParseEngineError> {
        // What follows a plus is a local build's label, and would read as a flag.
        let text = text.split('+').next().unwrap_or_default().trim_start_matches('v');
        let digits = |part: &str| part.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
        let mut parts = text.trim_start_matches('b').split('.').map(digits);
        let is_plain =
            text.len() <= 40 && text.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b));
        if !is_plain {
            return Err(ParseEngineError::Version);
        }
        let major = parts.next().flatten().ok_or(ParseEngineError::Version)?;
        let mut next = || parts.next().flatten().unwrap_or(0);
        Ok(Self { numbers: [major, next(), next()], text: text.to_owned() })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_engines_report_them() {
        for (text, numbers) in [
            ("0.35.0", [0, 35, 0]),
            ("v0.28", [0, 28, 0]),
            ("0.11.1rc2.dev9+g1a.cu129", [0, 11, 1]),
            ("b9222", [9222, 0, 0]),
        ] {
            assert_eq!(Version::try_from(text.to_owned()).unwrap().numbers, numbers, "{text}");
        }
        assert!(Version::try_from("dev".to_owned()).is_err());
        assert_eq!("vLLM@0.35.0+rust".parse::<Engine>().unwrap().to_string(), "vllm@0.35.0+rust");
    }
}
