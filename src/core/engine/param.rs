//! The sampling parameters, under vLLM's names, and how their values are read.

use std::ops::RangeInclusive;

use enum_map::Enum;
use serde::Serialize;
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use super::{Value, structured};
use crate::core::wire::json::{self, Json};

/// A sampling parameter. The first ten, up to `MaxTokens`, are the core parameters.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Enum,
    Serialize,
    serde::Deserialize,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Param {
    Temperature,
    TopP,
    TopK,
    MinP,
    PresencePenalty,
    FrequencyPenalty,
    RepetitionPenalty,
    Seed,
    N,
    MaxTokens,
    MinTokens,
    Stop,
    StopTokenIds,
    IgnoreEos,
    Logprobs,
    PromptLogprobs,
    LogprobTokenIds,
    StructuredOutputs,
    RepetitionDetection,
    BadWords,
    LogitBias,
    AllowedTokenIds,
    ThinkingTokenBudget,
    UseBeamSearch,
    LengthPenalty,
    ExtraArgs,
    ReasoningEffort,
}

/// The type of a parameter's value. It displays as the words that follow "must be" in a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
pub enum ParamKind {
    #[strum(to_string = "a number")]
    Number,
    #[strum(to_string = "a whole number of up to 64 bits")]
    Integer,
    #[strum(to_string = "true or false")]
    Flag,
    #[strum(to_string = "a word such as \"low\"")]
    Word,
    #[strum(to_string = "a list of strings")]
    Strings,
    #[strum(to_string = "a list of token ids")]
    Ids,
    #[strum(to_string = "an object from token ids to numbers")]
    Bias,
    #[strum(to_string = "one of json, regex, choice, grammar, json_object and structural_tag")]
    Constraint,
    #[strum(to_string = "an object with 0 <= min_pattern_size <= max_pattern_size and min_count at least 2")]
    Repetition,
    #[strum(to_string = "an object")]
    Object,
}

/// What some JSON text says as a parameter's value.
#[derive(Clone, Debug, PartialEq)]
pub enum ParamReading {
    /// Every engine reads the value as written.
    Plain(Value),
    /// The meaning is clear, but some engines need it respelt: `"0.7"`, or `20.0` for an integer.
    Respelt(Value),
    /// Some engines coerce it and others do not: `true` for a number.
    Doubtful,
    /// The text is not a value of this parameter.
    Wrong,
}

struct ParamSpec {
    kind: ParamKind,
    /// The values that a rule may set. An engine's own range can be narrower.
    range: &'static str,
    /// The parameter's other names, on any engine or route.
    spellings: &'static [&'static str],
}

/// The known levels of reasoning effort. Any other word may be a user's text, and so is not recorded.
const EFFORTS: [&str; 8] = ["none", "off", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The integers that fit in 64 bits, signed or not.
const INTEGERS: RangeInclusive<i128> = i64::MIN as i128..=u64::MAX as i128;

impl Param {
    pub const ALL: &[Self] = Self::VARIANTS;

    #[rustfmt::skip]
    const fn spec(self) -> ParamSpec {
        let (kind, range, spellings): (_, _, &[&str]) = match self {
            Self::Temperature => (ParamKind::Number, "[0, )", &["temp"]),
            Self::TopP => (ParamKind::Number, "(0, 1]", &[]),
            Self::TopK => (ParamKind::Integer, "[-1, )", &[]),
            Self::MinP => (ParamKind::Number, "[0, 1]", &[]),
            Self::PresencePenalty | Self::FrequencyPenalty => (ParamKind::Number, "[-2, 2]", &[]),
            Self::RepetitionPenalty => (ParamKind::Number, "(0, )", &["repeat_penalty", "penalty_repeat"]),
            Self::Seed => (ParamKind::Integer, "(, )", &["sampling_seed", "random_seed"]),
            Self::N => (ParamKind::Integer, "[1, )", &["n_cmpl"]),
            Self::MaxTokens => (ParamKind::Integer, "[1, )", &[
                "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict",
            ]),
            Self::MinTokens => (ParamKind::Integer, "[0, )", &["min_new_tokens"]),
            Self::Stop => (ParamKind::Strings, "", &["stop_sequences", "stop_strings"]),
            Self::StopTokenIds | Self::LogprobTokenIds | Self::AllowedTokenIds => (ParamKind::Ids, "", &[]),
            Self::IgnoreEos | Self::UseBeamSearch => (ParamKind::Flag, "", &[]),
            Self::Logprobs => (ParamKind::Integer, "[-1, )", &["top_logprobs", "n_probs"]),
            Self::PromptLogprobs => (ParamKind::Integer, "[-1, )", &[]),
            Self::StructuredOutputs => (ParamKind::Constraint, "", structured::PLACES),
            Self::RepetitionDetection => (ParamKind::Repetition, "", &[]),
            Self::BadWords => (ParamKind::Strings, "", &[]),
            Self::LogitBias => (ParamKind::Bias, "", &[]),
            Self::ThinkingTokenBudget => (ParamKind::Integer, "[-1, )", &["thinking.budget_tokens", "thinking_budget_tokens"]),
            Self::LengthPenalty => (ParamKind::Number, "(, )", &[]),
            Self::ExtraArgs => (ParamKind::Object, "", &["vllm_xargs", "custom_params"]),
            Self::ReasoningEffort => (ParamKind::Word, "", &[
                "reasoning.effort", "output_config.effort", "thinking.effort", "reasoning.reasoning_effort",
            ]),
        };
        ParamSpec { kind, range, spellings }
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn kind(self) -> ParamKind {
        self.spec().kind
    }

    pub fn range(self) -> super::Interval {
        self.spec().range.to_owned().try_into().unwrap_or_default()
    }

    /// Returns all the parameter's names, its own first.
    pub fn spellings(self) -> impl Iterator<Item = &'static str> {
        [self.name()].into_iter().chain(self.spec().spellings.iter().copied())
    }

    /// Returns the parameter that has this name on some engine or route.
    pub fn spelt(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|param| param.spellings().any(|spelling| spelling == name))
    }

    /// Returns whether this is one of the ten parameters that every record shows.
    pub fn is_core(self) -> bool {
        self <= Self::MaxTokens
    }

    pub fn core() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|param| param.is_core())
    }

    /// Returns the effective value that stands for "off".
    pub fn off(self) -> Value {
        if self == Self::TopK { Value::Integer(0) } else { Value::Off }
    }

    /// Returns the value at which the parameter does nothing.
    pub fn neutral(self) -> Value {
        match self {
            Self::Temperature | Self::TopP | Self::RepetitionPenalty | Self::LengthPenalty => {
                Value::Number(1.0)
            }
            Self::MinP | Self::PresencePenalty | Self::FrequencyPenalty => Value::Number(0.0),
            Self::N => Value::Integer(1),
            Self::MinTokens => Value::Integer(0),
            Self::IgnoreEos | Self::UseBeamSearch => Value::Flag(false),
            _ => self.off(),
        }
    }

    /// Returns the number by which a value is compared with bounds. A limit that is off is infinite.
    pub fn magnitude(self, value: &Value) -> Option<f64> {
        let unlimited = match self {
            Self::TopK => value.number().is_some_and(|k| k <= 0.0),
            Self::MaxTokens | Self::ThinkingTokenBudget => value.number().is_none_or(|limit| limit < 0.0),
            Self::Logprobs | Self::PromptLogprobs => value.number() == Some(-1.0),
            _ => false,
        };
        if unlimited { Some(f64::INFINITY) } else { value.number() }
    }

    /// Reads JSON as a value of this parameter. A constraint that stands anywhere but in `structured_outputs`
    /// needs [`structured::read`].
    pub fn read(self, json: Json) -> ParamReading {
        use json::Kind as Is;
        let compound = |private| ParamReading::Plain(Value::compound(json.compact(), private));
        match (self.kind(), json.kind()) {
            (ParamKind::Number | ParamKind::Integer, Is::Number) => self.read_number(json.raw()),
            (ParamKind::Number | ParamKind::Integer, Is::String) => {
                match json.str().map(|text| self.read_number(text.trim())) {
                    Some(ParamReading::Plain(value) | ParamReading::Respelt(value)) => {
                        ParamReading::Respelt(value)
                    }
                    _ => ParamReading::Wrong,
                }
            }
            (ParamKind::Number | ParamKind::Integer, Is::Bool)
            | (ParamKind::Flag, Is::Number | Is::String) => ParamReading::Doubtful,
            (ParamKind::Flag, Is::Bool) => ParamReading::Plain(Value::Flag(json.raw() == "true")),
            (ParamKind::Word, Is::String | Is::Number) => {
                let word = json.str().map_or_else(|| json.compact(), |word| json::quote(&word));
                let private = json.str().is_some_and(|word| !EFFORTS.contains(&&*word));
                ParamReading::Plain(Value::compound(word, private))
            }
            (ParamKind::Strings, Is::String) if self == Self::Stop => {
                ParamReading::Plain(Value::compound(format!("[{}]", json.raw()), true))
            }
            (ParamKind::Strings, Is::Array) if json.items().all(|item| item.kind() == Is::String) => {
                compound(true)
            }
            (ParamKind::Ids, Is::Array) if json.items().all(|id| id.raw().parse::<i64>().is_ok()) => {
                compound(false)
            }
            (ParamKind::Bias, Is::Object) if json.members().all(|bias| bias.value.kind() == Is::Number) => {
                compound(json.members().any(|bias| bias.name.parse::<i64>().is_err()))
            }
            (ParamKind::Strings | ParamKind::Ids | ParamKind::Bias, Is::Array)
            | (ParamKind::Bias, Is::Object) => ParamReading::Doubtful,
            (ParamKind::Constraint, _) => structured::read(self.name(), json),
            (ParamKind::Repetition, Is::Object) => read_repetition(json),
            (ParamKind::Object, Is::Object) => compound(true),
            _ => ParamReading::Wrong,
        }
    }

    fn read_number(self, text: &str) -> ParamReading {
        match (self.kind(), text.parse::<i128>(), text.parse::<f64>()) {
            (ParamKind::Integer, Ok(integer), _) if INTEGERS.contains(&integer) => {
                ParamReading::Plain(Value::Integer(integer))
            }
            // Beyond 53 bits, a float no longer says which integer was meant.
            (ParamKind::Integer, _, Ok(float)) if float.fract() == 0.0 && float.abs() < 2f64.powi(53) => {
                ParamReading::Respelt(Value::Integer(float as i128))
            }
            (ParamKind::Integer, _, Ok(float)) if float.fract() == 0.0 => ParamReading::Doubtful,
            (ParamKind::Number, _, Ok(float)) if float.is_finite() => {
                ParamReading::Plain(Value::Number(float + 0.0))
            }
            _ => ParamReading::Wrong,
        }
    }
}

fn read_repetition(json: Json) -> ParamReading {
    let names = ["max_pattern_size", "min_pattern_size", "min_count"];
    let sizes = names.map(|name| json.at(name).map_or(Some(0), |size| size.raw().parse::<i64>().ok()));
    let [Some(max), Some(min), Some(count)] = sizes else { return ParamReading::Doubtful };
    if !(0..=max).contains(&min) || (max > 0 && count < 2) {
        return ParamReading::Wrong;
    }
    let private = json
        .members()
        .any(|member| !names.contains(&&*member.name) || member.value.kind() != json::Kind::Number);
    ParamReading::Plain(Value::compound(json.compact(), private))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_parses_and_no_spelling_has_two_meanings() {
        for &param in Param::ALL {
            assert!(
                crate::core::engine::Interval::try_from(param.spec().range.to_owned()).is_ok(),
                "{param}"
            );
            assert!(param.spellings().all(|spelling| Param::spelt(spelling) == Some(param)), "{param}");
        }
    }

    #[test]
    fn numbers_are_read_by_what_they_mean() {
        let read = |param: Param, text: &str| param.read(Json::parse(text.as_bytes()).unwrap());
        assert_eq!(read(Param::Temperature, "\" 7e-1 \""), ParamReading::Respelt(Value::Number(0.7)));
        assert_eq!(read(Param::TopK, "20.0"), ParamReading::Respelt(Value::Integer(20)));
        assert_eq!(
            read(Param::Seed, "18446744073709551615"),
            ParamReading::Plain(Value::Integer(u64::MAX.into()))
        );
        assert_eq!(read(Param::TopK, "true"), ParamReading::Doubtful);
        for wrong in ["1e999", "\"nan\"", "\"inf\"", "[1]", "\"\""] {
            assert_eq!(read(Param::Temperature, wrong), ParamReading::Wrong, "{wrong}");
        }
        assert_eq!(read(Param::TopK, "20.5"), ParamReading::Wrong);
        for huge in ["18446744073709551616", "-9223372036854775809"] {
            assert_eq!(read(Param::Seed, huge), ParamReading::Doubtful, "{huge}");
        }
    }

    #[test]
    fn a_record_shows_no_text_and_no_number_that_readers_refuse() {
        for (param, text) in [
            (Param::LogitBias, r#"{"1":1e999}"#),
            (Param::ReasoningEffort, "1e999"),
            (Param::RepetitionDetection, r#"{"min_count":"a secret","min_count":2}"#),
        ] {
            let ParamReading::Plain(value) = param.read(Json::parse(text.as_bytes()).unwrap()) else {
                panic!("{text}")
            };
            assert!(value.is_private() && value.json() == text, "{text}");
        }
    }
}
