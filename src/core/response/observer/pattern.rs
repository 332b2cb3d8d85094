//! Most events of a stream are the one before with another text. Comparing costs far less than reading them.

use crate::core::wire::json::{Json, Kind};

/// Of an event without its text.
const MAX_PATTERN: usize = 1024;

/// An event with a hole where its text was. Any other string in the hole leaves the rest meaning what it did.
#[derive(Default)]
pub struct Pattern {
    around: Vec<u8>,
    /// Where the hole is, and what fills it; `None` if there is no pattern.
    hole: Option<(usize, Output)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Answer,
    Reasoning,
}

impl Pattern {
    /// `text` is a slice of `event`.
    pub fn learn(&mut self, event: &[u8], output: Output, text: Json) {
        let (before, rest) = event.split_at(text.raw().as_ptr().addr() - event.as_ptr().addr());
        let after = &rest[text.raw().len()..];
        if text.kind() == Kind::String && before.len() + after.len() <= MAX_PATTERN {
            self.around.clear();
            self.around.reserve_exact(before.len() + after.len());
            self.around.extend(before);
            self.around.extend(after);
            self.hole = Some((before.len(), output));
        }
    }

    pub fn forget(&mut self) {
        self.hole = None;
    }

    /// The text of an event that fits, unless it is empty.
    pub fn text<'e>(&self, event: &'e [u8]) -> Option<(Output, Json<'e>)> {
        let (at, output) = self.hole?;
        let text = event.strip_prefix(&self.around[..at])?.strip_suffix(&self.around[at..])?;
        let text =
            Json::parse(text).ok().filter(|text| text.kind() == Kind::String && text.raw() != "\"\"")?;
        Some((output, text))
    }
}
