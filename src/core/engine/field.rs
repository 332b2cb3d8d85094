//! What an engine does with one parameter on one route. These are the keys under `params` in a dialect's layers.

use serde::Deserialize;

use super::settings::DefaultsLayer;
use super::{Interval, Param, Value};
use crate::core::wire::json::quote;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Field {
    pub support: Support,
    /// The spellings that the engine reads, the winning one first. By default, the parameter's name.
    pub names: Vec<String>,
    /// The spelling for a value that we add. By default, the first.
    pub(super) write: Option<String>,
    /// The values that the engine accepts. Any other makes it refuse the request or crash.
    pub range: Interval,
    /// The values that are known to run as sent. What any other runs as depends on the build.
    pub sure: Interval,
    /// The largest number or count that the server accepts, unless it was started otherwise.
    pub usual_max: Option<f64>,
    /// The values that the engine reads as "off".
    pub off: Vec<Interval>,
    /// The value by which "off" is sent. If there is none, or it is out of range, the field is left out.
    write_off: Option<i64>,
    /// A value that the engine reads as it reads `null`.
    pub silent: Option<i64>,
    pub null: Null,
    /// Where the engine looks for a default, in order.
    pub default: Vec<DefaultsLayer>,
    /// The default after those layers: a number, "neutral" or "unknown". Without it, the neutral value applies.
    pub(super) builtin: Option<toml::Value>,
    /// The field that holds the number, if this field is only a switch.
    pub count_at: Option<String>,
    /// Whether the engine takes only a list, and not a single string.
    pub list_only: bool,
    /// Whether the engine refuses a list that holds an empty string.
    pub no_empty_string: bool,
    /// Whether a JSON schema must be sent as a string.
    pub schema_as_text: bool,
    /// The kinds of constraint that are accepted and constrain nothing.
    pub lacks: Vec<String>,
    /// The only words that the engine takes, if it does not take all.
    words: Option<Vec<String>>,
    /// The field and the JSON text by which the word `none` is said, if it is not among the `words`.
    none_as: Option<(String, String)>,
}

/// Whether an engine reads a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Support {
    Honoured,
    /// The engine may read it; nobody has shown that it does.
    Unverified,
    #[default]
    Ignored,
}

/// What an engine makes of `null` in a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Null {
    /// The engine treats the field as absent.
    #[default]
    Absent,
    /// The engine answers 400, or fails, so we remove the field.
    Refused,
    /// The parameter does nothing, whatever the server's default.
    Neutral,
    /// The model's default applies, where an absent field would get a fixed one.
    Model,
}

impl Field {
    /// Returns the name under which we add this field.
    pub fn written_as(&self) -> &str {
        self.write.as_ref().unwrap_or(&self.names[0])
    }

    /// Returns the value that switches the parameter off, or `None` if the field has to be left out.
    pub fn written_off(&self) -> Option<Value> {
        self.write_off.map(|off| Value::Integer(off.into())).filter(|off| self.range.contains(off))
    }

    /// Returns whether the engine reads the parameter under this name.
    pub fn reads(&self, name: &str) -> bool {
        self.support != Support::Ignored && self.names.iter().chain(&self.count_at).any(|read| read == name)
    }

    /// Returns where the engine looks for a default, in order, when the field is absent or is `null`.
    pub fn default_layers(&self, null: bool) -> &[DefaultsLayer] {
        match self.null {
            Null::Neutral if null => &[],
            Null::Model if null => &[DefaultsLayer::Model],
            _ => &self.default,
        }
    }

    /// Returns whether the engine takes this value, as far as words go.
    pub fn takes_word(&self, value: &Value) -> bool {
        self.words.as_ref().is_none_or(|words| words.iter().any(|word| quote(word) == value.json()))
    }

    /// Returns the other field and its JSON text, if this value has to be said there.
    pub fn said_elsewhere(&self, value: &Value) -> Option<&(String, String)> {
        self.none_as.as_ref().filter(|_| value.compound_text() == Some(r#""none""#))
    }

    pub fn has_builtin(&self) -> bool {
        self.builtin.is_some()
    }

    pub(super) fn builtin(&self, param: Param) -> Option<Value> {
        match &self.builtin {
            None => Some(param.neutral()),
            Some(toml::Value::Integer(integer)) => Some(Value::Integer((*integer).into())),
            Some(toml::Value::Float(number)) => Some(Value::Number(*number)),
            Some(toml::Value::String(word)) if word == "neutral" => Some(param.neutral()),
            Some(_) => None,
        }
    }

    /// Returns the effective value for one that was sent, in which every spelling of "off" is the same.
    pub fn meaning(&self, param: Param, sent: &Value) -> Value {
        let off = sent.number().is_some() && self.off.iter().any(|off| off.contains(sent));
        if off { param.off() } else { sent.clone() }
    }
}
