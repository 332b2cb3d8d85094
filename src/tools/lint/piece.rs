//! Text cut or unquoted out of a file, which still knows where each of its bytes came from. That is
//! what places a name in a dashboard in a ConfigMap, and lets a fix leave the quoting alone.

use std::borrow::Cow;
use std::ops::Range;

pub struct Piece<'a> {
    pub text: Cow<'a, str>,
    origin: Origin<'a>,
}

enum Origin<'a> {
    From(usize),
    /// The file offset of each byte, and of the end.
    Each(Cow<'a, [usize]>),
}

impl<'a> Piece<'a> {
    pub fn whole(text: &'a str) -> Self {
        Self { text: text.into(), origin: Origin::From(0) }
    }

    pub fn offset(&self, index: usize) -> usize {
        match &self.origin {
            Origin::From(start) => start + index,
            Origin::Each(offsets) => offsets[index],
        }
    }

    pub fn span(&self, range: Range<usize>) -> Range<usize> {
        self.offset(range.start)..self.offset(range.end)
    }

    pub fn slice(&self, range: Range<usize>) -> Piece<'_> {
        let origin = match &self.origin {
            Origin::From(start) => Origin::From(start + range.start),
            Origin::Each(offsets) => Origin::Each(offsets[range.start..=range.end].into()),
        };
        Piece { text: self.text[range].into(), origin }
    }

    /// The value of the JSON or YAML string that has `range` between its quotes.
    pub fn unquote(&self, range: Range<usize>, quote: char) -> Piece<'_> {
        let escape = if quote == '"' { '\\' } else { quote };
        if !self.text[range.clone()].contains(escape) {
            return self.slice(range);
        }
        let (mut text, mut offsets, mut at) = (String::new(), Vec::new(), range.start);
        while let Some(next) = self.text[at..range.end].chars().next() {
            let (meant, length) = match next == escape {
                true => unescape(&self.text[at + 1..range.end]),
                false => (Some(next), next.len_utf8()),
            };
            text.extend(meant);
            offsets.resize(text.len(), self.offset(at));
            at += length;
        }
        offsets.push(self.offset(range.end));
        Piece { text: text.into(), origin: Origin::Each(offsets.into()) }
    }
}

/// What an escape means, given what follows its first byte, and its whole length.
fn unescape(rest: &str) -> (Option<char>, usize) {
    let code = || rest.get(1..5).and_then(|hex| u32::from_str_radix(hex, 16).ok());
    match rest.chars().next() {
        Some('n') => (Some('\n'), 2),
        Some('r') => (Some('\r'), 2),
        Some('t') => (Some('\t'), 2),
        Some('u') if code().is_some() => (code().and_then(char::from_u32), 6),
        // YAML's folded line.
        Some('\r' | '\n') | None => (None, 1 + rest.len() - rest.trim_start().len()),
        Some(other) => (Some(other), 1 + other.len_utf8()),
    }
}
