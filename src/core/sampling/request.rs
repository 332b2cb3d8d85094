//! A request's body, read once.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use super::prompt_signs::{self, PromptSigns};
use super::warning::short_key;
use super::{skeleton, think_tag};
use crate::core::config::Mode;
use crate::core::engine::{Cause, Endpoint, Failure, LastTurn, Param};
use crate::core::wire::json::{Document, Json, Object};

/// A request's body, validated as one JSON object, with its top-level members listed.
pub struct RequestBody<'a> {
    pub endpoint: &'static Endpoint,
    pub bytes: &'a [u8],
    pub(super) document: Document<'a>,
    /// The body's members, for reading parameters. A walk through the prompt is faster on [`Self::indexed`].
    pub body: Object<'a>,
    /// The members of `endpoint.nest`.
    nested: Object<'a>,
    tag: OnceLock<Option<Mode>>,
    last_turn: OnceLock<Option<LastTurn>>,
    skeleton: OnceLock<Option<Arc<str>>>,
}

/// The objects below the body that we read or edit.
const INNER_OBJECTS: [&str; 8] = [
    "chat_template_kwargs",
    "stream_options",
    "reasoning",
    "thinking",
    "text",
    "output_config",
    "response_format",
    "structured_outputs",
];

impl<'a> RequestBody<'a> {
    /// Parses a body. One that we cannot read is refused, because an engine might read it and no rule would hold.
    pub fn read(endpoint: &'static Endpoint, bytes: &'a [u8]) -> Result<Self, Failure> {
        let malformed = |message: String| Failure::new(Cause::MalformedBody, message);
        let document = Document::parse(bytes).map_err(|error| {
            if error.is_data() {
                return malformed(format!("the body is {error}; flatten it"));
            }
            let hint = match bytes {
                [0xEF, 0xBB, 0xBF, ..] => "send it without a byte-order mark",
                [0x1F, 0x8B, ..] => "send it uncompressed, or with `Content-Encoding: gzip`",
                _ => "send one JSON object in UTF-8",
            };
            malformed(format!("the body is not valid JSON: {error}; {hint}"))
        })?;
        let body = document.object().ok_or_else(|| {
            malformed(format!("the body must be a JSON object of at most {} fields", Object::MAX_MEMBERS))
                .got(document.json().raw())
        })?;
        let nested = endpoint.nest.and_then(|nest| Object::of(body.at(nest)?)).unwrap_or_default();
        Ok(Self {
            endpoint,
            bytes,
            document,
            body,
            nested,
            tag: OnceLock::new(),
            last_turn: OnceLock::new(),
            skeleton: OnceLock::new(),
        })
    }

    /// Returns the whole body, with its index.
    pub fn json(&self) -> Json<'_> {
        self.document.json()
    }

    /// Returns the body's members, with the index that saves scanning what lies below them.
    pub fn indexed(&self) -> Object<'_> {
        Object::of(self.document.json()).unwrap_or_default()
    }

    /// Returns the bytes that the index and the lists of members take.
    pub fn heap_size(&self) -> usize {
        self.document.heap_size() + self.body.heap_size() + self.nested.heap_size()
    }

    /// Returns the size of the values that a plan may copy. It is 0 for a body whose plan is small enough to be cached.
    pub fn parameter_bytes(&self) -> usize {
        if !self.endpoint.generates() || self.skeleton().is_some() {
            return 0;
        }
        let size = |name: &str| self.body.at(name).map_or(0, |value| value.raw().len());
        match self.endpoint.nest {
            Some(nest) => size(nest),
            None => Param::ALL.iter().flat_map(|param| param.spellings()).map(size).sum(),
        }
    }

    /// Returns the model's name, or `None` if it is absent or empty, which engines take as their only model.
    pub fn model(&self) -> Result<Option<Cow<'a, str>>, Failure> {
        let Some(model) = self.body.at("model") else { return Ok(None) };
        let wrong =
            || Failure::about(Cause::InvalidValue, "model", "model must be a string").got(model.raw());
        Ok(Some(model.str().ok_or_else(wrong)?).filter(|name| !name.is_empty()))
    }

    pub fn streams(&self) -> bool {
        // These are the words that the Python engines take for true.
        let is_true = |word: Cow<str>| {
            ["true", "1", "on", "t", "y", "yes"].iter().any(|it| it.eq_ignore_ascii_case(&word))
        };
        let Some(stream) = self.body.at("stream") else { return false };
        stream.bool().unwrap_or_else(|| stream.f64() == Some(1.0) || stream.str().is_some_and(is_true))
    }

    /// Returns how many prompts the request has. An engine adds up their usage.
    pub fn prompts(&self) -> usize {
        self.prompt_list().map_or(1, |list| list.items().count())
    }

    /// Returns whether the field at `path` has any value but `false`.
    pub fn is_set(&self, path: &str) -> bool {
        self.body.at(path).is_some_and(|value| value.bool() != Some(false))
    }

    /// Returns the prompts of a batch.
    pub(super) fn prompt_list(&self) -> Option<Json<'_>> {
        let list = ["prompt", "text", "input_ids"].into_iter().find_map(|name| self.body.at(name));
        list.filter(is_batch)
    }

    /// Returns the mode that the last `/think` or `/no_think` in the prompt asks for.
    pub(super) fn tag(&self) -> Option<Mode> {
        *self.tag.get_or_init(|| think_tag::last(self.document.json()))
    }

    pub(super) fn last_turn(&self) -> Option<LastTurn> {
        *self.last_turn.get_or_init(|| prompt_signs::last_turn(self.document.json()))
    }

    /// Sets the signs of a skeleton, which has lost the text that held them.
    pub(super) fn with_signs(self, signs: PromptSigns) -> Self {
        Self { tag: signs.tag.into(), last_turn: signs.last_turn.into(), ..self }
    }

    /// Returns the body without the text that no plan depends on, or `None` if that is still long.
    pub(super) fn skeleton(&self) -> Option<Arc<str>> {
        self.skeleton.get_or_init(|| skeleton::of(self.endpoint, &self.body)).clone()
    }

    /// Returns the object that holds the parameters.
    pub(super) fn params(&self) -> &Object<'a> {
        if self.endpoint.nest.is_some() { &self.nested } else { &self.body }
    }

    /// Returns the name of the parameters' object, if it is there and is not one object. SGLang takes a list for a batch.
    pub(super) fn unreadable_nest(&self) -> Option<&'static str> {
        self.endpoint.nest.filter(|nest| self.body.at(nest).is_some_and(|nest| Object::of(nest).is_none()))
    }

    /// Returns the keys that occur twice in any object that we read.
    pub(super) fn duplicates(&self) -> Vec<String> {
        let inner =
            INNER_OBJECTS.iter().filter_map(|name| Object::of(self.body.at(name).or(self.nested.at(name))?));
        let inner: Vec<_> = inner.collect();
        [&self.body, &self.nested]
            .into_iter()
            .chain(&inner)
            .flat_map(Object::duplicates)
            .map(short_key)
            .collect()
    }
}

/// Returns whether this is a list of inputs. A text and a list of token ids are one input each.
pub fn is_batch(input: &Json) -> bool {
    input.items().next().is_some_and(|first| first.f64().is_none())
}
