//! A request's fields as one engine reads them on one route: some dropped, the rest coerced.

use std::collections::BTreeMap;

use serde_json::Value;

use super::MockKind::{self, Sglang, Vllm};
use super::job::MockRoute::{self, Chat, Completions, Messages, Responses};
use super::refusal::MockRefusal;

pub struct RequestFields<'a> {
    pub engine: MockKind,
    pub route: MockRoute,
    pub body: &'a Value,
}

impl RequestFields<'_> {
    pub fn float(&self, name: &str) -> Result<Option<f64>, MockRefusal> {
        self.read(name, "Input should be a valid number", number)
    }

    pub fn integer(&self, name: &str) -> Result<Option<i64>, MockRefusal> {
        let whole =
            |value: &Value| number(value).filter(|float| float.fract() == 0.0).map(|float| float as i64);
        self.read(name, "Input should be a valid integer", |value| value.as_i64().or_else(|| whole(value)))
    }

    pub fn flag(&self, name: &str) -> Result<bool, MockRefusal> {
        let flag = |value: &Value| match value.to_string().trim_matches('"').to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        };
        Ok(self.read(name, "Input should be a valid boolean", flag)?.unwrap_or(false))
    }

    /// Reads a list of strings, or a single string as a list of one.
    pub fn strings(&self, name: &str) -> Result<Vec<String>, MockRefusal> {
        let strings = |value: &Value| {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            list.iter().map(|item| item.as_str().map(String::from)).collect()
        };
        Ok(self.read(name, "Input should be a valid string", strings)?.unwrap_or_default())
    }

    /// Reads an object of numbers by token id.
    pub fn by_token(&self, name: &str) -> Result<BTreeMap<i64, f64>, MockRefusal> {
        let entry = |(id, value): (&String, &Value)| Some((id.parse().ok()?, number(value)?));
        let entries = |value: &Value| value.as_object()?.iter().map(entry).collect();
        Ok(self
            .read(name, "Input should be a dictionary of numbers by token id", entries)?
            .unwrap_or_default())
    }

    fn read<T>(
        &self,
        name: &str,
        problem: &'static str,
        coerce: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>, MockRefusal> {
        if self.drops(name) {
            return Ok(None);
        }
        match self.body.get(name) {
            None => Ok(None),
            Some(Value::Null) if !self.refuses_null(name) => Ok(None),
            Some(value) => coerce(value).map(Some).ok_or_else(|| MockRefusal::field(name, problem)),
        }
    }

    /// Returns whether the engine accepts this field on this route, and silently ignores it.
    fn drops(&self, name: &str) -> bool {
        match (self.engine, self.route) {
            (_, Chat | Completions) => false,
            _ if matches!(name, "logit_bias" | "logprobs" | "top_logprobs") => true,
            (Vllm, Responses) => matches!(name, "n" | "min_tokens"),
            (Sglang, Responses) => matches!(name, "n" | "min_tokens" | "seed" | "ignore_eos"),
            (Sglang, Messages) if name == "min_tokens" => true,
            (_, Messages) => {
                matches!(name, "n" | "min_p" | "seed" | "ignore_eos") || name.ends_with("_penalty")
            }
        }
    }

    /// Returns whether the engine refuses null for this field. For any other, null is the same as absent.
    fn refuses_null(&self, name: &str) -> bool {
        match (self.engine, self.route, name) {
            (_, _, "min_tokens" | "ignore_eos") | (Vllm, Completions, "n") => true,
            (Sglang, Completions, _) => !matches!(name, "seed" | "stop" | "logit_bias" | "logprobs"),
            (Sglang, _, "presence_penalty" | "frequency_penalty" | "n") => true,
            _ => false,
        }
    }
}

/// Coerces a value to a number as pydantic does in both engines, which accepts `"0.7"` and `true`.
fn number(value: &Value) -> Option<f64> {
    match value {
        Value::String(text) => text.trim().parse().ok().filter(|number: &f64| number.is_finite()),
        Value::Bool(flag) => Some(f64::from(*flag)),
        _ => value.as_f64(),
    }
}
