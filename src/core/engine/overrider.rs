//! Fields that are not sampling parameters themselves, but can set, change or disable some.

use serde::Deserialize;

use super::{Interval, Param, Value};
use crate::core::wire::json::{Json, Object};

/// A field that overrides some parameters, and the conditions under which it does.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Overrider {
    /// The parameters that it overrides.
    pub of: Vec<Param>,
    /// The numbers at which it leaves them alone, as it does at `false`.
    harmless: Option<Interval>,
    /// The words at which it leaves them alone, bare or as an object's `type`.
    harmless_words: Vec<String>,
    /// Another field without which it has no effect.
    beside: Option<String>,
    /// The entry without which it has no effect, if it is a list.
    holding: Option<String>,
}

impl Overrider {
    /// Returns whether the field, with the value `given`, overrides its parameters in this request.
    pub fn acts(&self, given: Json, body: &Object) -> bool {
        !self.is_harmless(given)
            && self.beside.as_ref().is_none_or(|field| body.at(field).is_some())
            && self
                .holding
                .as_ref()
                .is_none_or(|entry| given.items().any(|item| item.str().as_deref() == Some(entry)))
    }

    fn is_harmless(&self, given: Json) -> bool {
        if let Some(number) = given.f64() {
            return self.harmless.as_ref().is_some_and(|harmless| harmless.contains(&Value::Number(number)));
        }
        if let Some(word) = given.at("type").unwrap_or(given).str() {
            return self.harmless_words.iter().any(|harmless| *harmless == word);
        }
        given.bool() == Some(false)
    }
}
