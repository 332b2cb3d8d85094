//! Text that was cut or unquoted out of a file, with the file offset of each of its bytes. The offsets locate
//! a name even in a dashboard inside a ConfigMap, and let a fix leave the quoting alone.

use std::borrow::Cow;
use std::ops::Range;

pub struct MappedText<'a> {
    pub text: Cow<'a, str>,
    origin: OffsetMap<'a>,
}

enum OffsetMap<'a> {
    /// The text is an unchanged part of the file, which starts at this offset.
    Contiguous(usize),
    /// The file offset of each byte, and of the end.
    PerByte(Cow<'a, [usize]>),
}

impl<'a> MappedText<'a> {
    pub fn whole(text: &'a str) -> Self {
        Self { text: text.into(), origin: OffsetMap::Contiguous(0) }
    }

    /// Returns the file offset of the byte at `index`.
    pub fn offset(&self, index: usize) -> usize {
        match &self.origin {
            OffsetMap::Contiguous(start) => start + index,
            OffsetMap::PerByte(offsets) => offsets[index],
        }
    }

    /// Returns the range of the file that a range of this text came from.
    pub fn span(&self, range: Range<usize>) -> Range<usize> {
        self.offset(range.start)..self.offset(range.end)
    }

    pub fn slice(&self, range: Range<usize>) -> MappedText<'_> {
        let origin = match &self.origin {
            OffsetMap::Contiguous(start) => OffsetMap::Contiguous(start + range.start),
            OffsetMap::PerByte(offsets) => OffsetMap::PerByte(offsets[range.start..=range.end].into()),
        };
        MappedText { text: self.text[range].into(), origin }
    }

    /// Returns the value of the JSON or YAML string that has `range` between its quotes.
    pub fn unquote(&self, range: Range<usize>, quote: char) -> MappedText<'_> {
        let escape = if quote == '"' { '\\' } else { quote };
        if !self.text[range.clone()].contains(escape) {
            return self.slice(range);
        }
        let mut text = String::new();
        let mut offsets = Vec::new();
        let mut at = range.start;
        while let Some(next) = self.text[at..range.end].chars().next() {
            let (unescaped, length) = if next == escape {
                unescape(&self.text[at + 1..range.end])
            } else {
                (Some(next), next.len_utf8())
            };
            text.extend(unescaped);
            offsets.resize(text.len(), self.offset(at));
            at += length;
        }
        offsets.push(self.offset(range.end));
        MappedText { text: text.into(), origin: OffsetMap::PerByte(offsets.into()) }
    }
}

/// Returns the character that an escape stands for, and the escape's length. `rest` follows its first byte.
fn unescape(rest: &str) -> (Option<char>, usize) {
    let code = || rest.get(1..5).and_then(|hex| u32::from_str_radix(hex, 16).ok());
    match rest.chars().next() {
        Some('n') => (Some('\n'), 2),
        Some('r') => (Some('\r'), 2),
        Some('t') => (Some('\t'), 2),
        Some('u') if code().is_some() => (code().and_then(char::from_u32), 6),
        // In YAML, a backslash at the end of a line joins it to the next.
        Some('\r' | '\n') | None => (None, 1 + rest.len() - rest.trim_start().len()),
        Some(other) => (Some(other), 1 + other.len_utf8()),
    }
}
