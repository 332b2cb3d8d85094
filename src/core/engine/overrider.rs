//! Fields outside the table of parameters that can set, change or disable parameters in it.

use serde::Deserialize;

use super::{Interval, Param, Value};
use crate::core::wire::json::{Json, Object};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Overrider {
    pub of: Vec<Param>,
    /// The numbers at which it leaves them alone, as `false` does.
    harmless: Option<Interval>,
    /// The words at which it does, bare or as an object's `type`.
    harmless_words: Vec<String>,
    /// It acts only beside this field.
    beside: Option<String>,
    /// It is a list, and acts only with this entry.
    holding: Option<String>,
}

impl Overrider {
    pub fn acts(&self, given: Json, body: &Object) -> bool {
        let word = given.at("type").unwrap_or(given).str();
        let harmless = given.bool() == Some(false)
            || self
                .harmless
                .iter()
                .zip(given.f64())
                .any(|(harmless, n)| harmless.contains(&Value::Number(n)))
            || word.is_some_and(|word| self.harmless_words.iter().any(|harmless| *harmless == word));
        !harmless
            && self.beside.iter().all(|field| body.at(field).is_some())
            && self.holding.iter().all(|entry| given.items().any(|item| item.str().as_deref() == Some(entry)))
    }
}
