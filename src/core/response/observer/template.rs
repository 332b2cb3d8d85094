//! A fast path for streams. Most events differ from the one before only in their text, and comparing the rest costs
//! far less than parsing it.

use crate::core::wire::json::{Json, Kind};

/// The most bytes that an event may have besides its text.
const MAX_TEMPLATE: usize = 1024;

/// An event with a hole where its text or its list of tool calls was. Any other value of that kind in the hole leaves the rest meaning what it did.
#[derive(Default)]
pub struct EventTemplate {
    around: Vec<u8>,
    /// The hole's offset in `around`, and what fills it. It is `None` if there is no template.
    hole: Option<(usize, OutputKind, Kind)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum OutputKind {
    Answer,
    Reasoning,
}

impl EventTemplate {
    /// Makes `event` the template, if it is short enough. `text` must be a slice of `event`.
    pub fn learn(&mut self, event: &[u8], output: OutputKind, text: Json) {
        let (before, rest) = event.split_at(text.raw().as_ptr().addr() - event.as_ptr().addr());
        let after = &rest[text.raw().len()..];
        if matches!(text.kind(), Kind::String | Kind::Array) && before.len() + after.len() <= MAX_TEMPLATE {
            self.around.clear();
            self.around.reserve_exact(before.len() + after.len());
            self.around.extend(before);
            self.around.extend(after);
            self.hole = Some((before.len(), output, text.kind()));
        }
    }

    pub fn forget(&mut self) {
        self.hole = None;
    }

    /// Returns the text of an event that matches the template, unless the text is empty.
    pub fn text<'e>(&self, event: &'e [u8]) -> Option<(OutputKind, Json<'e>)> {
        let (at, output, kind) = self.hole?;
        let text = event.strip_prefix(&self.around[..at])?.strip_suffix(&self.around[at..])?;
        let text = Json::parse(text).ok()?;
        if text.kind() != kind || matches!(text.raw(), "\"\"" | "[]") {
            return None;
        }
        Some((output, text))
    }
}
