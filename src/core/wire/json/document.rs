//! The one pass that validates a text, and the index that it leaves behind.

use std::borrow::Cow;

use serde::de::Error;
use serde_json::value::RawValue;

use super::string::{self, Spelling};
use super::{Json, Member, Object, number};

/// A validated JSON text, with an index of the length of each of its strings and containers.
///
/// [`parse`](Self::parse) reads the text once. After that no read can fail or needs to validate, and a walk steps
/// over a string or a container without scanning it.
///
/// - **What it accepts** is one value of RFC 8259 in UTF-8, nested at most 256 deep, with white space around it.
///   Duplicate keys, escaped lone surrogates and numbers of any size pass, because the engines' parsers accept
///   them. A byte-order mark, `NaN` and trailing text do not.
/// - **It borrows the text** and copies none of it. Every [`Json`] that comes from it is a slice of the original
///   bytes, which is how [`Edits`](crate::core::wire::edit::Edits) finds its offsets.
/// - **The index is bounded** at 65,535 spans, and is empty for a text of 4 GiB or more. What lies beyond it is
///   scanned, with the same results.
/// - [`json`](Self::json) returns a view that uses the index, and so borrows the document.
///   [`object`](Self::object) returns the top-level members without the index, and so may outlive it.
pub struct Document<'a> {
    text: &'a str,
    spans: Vec<Span>,
}

/// A string or a container. Spans are listed in the order in which they open.
#[derive(Clone, Copy)]
pub(super) struct Span {
    length: u32,
    /// How many of the spans that follow lie within it.
    pub within: u16,
    pub spelling: Spelling,
}

const MAX_DEPTH: usize = 256;
/// The most spans in an index: 512 KiB, or about 13,000 messages.
const MAX_SPANS: usize = u16::MAX as usize;

impl<'a> Document<'a> {
    /// Validates and indexes a text.
    ///
    /// An error names the line and the column. For text that is nested too deeply, [`serde_json::Error::is_data`] holds.
    pub fn parse(bytes: &'a [u8]) -> serde_json::Result<Self> {
        Self::with_room(bytes, MAX_SPANS)
    }

    /// Parses as [`Self::parse`] does, with an index of at most `room` spans.
    pub fn with_room(bytes: &'a [u8], room: usize) -> serde_json::Result<Self> {
        let room = if u32::try_from(bytes.len()).is_ok() { room.min(MAX_SPANS) } else { 0 };
        let spans = Vec::with_capacity(room.min(64 + bytes.len() / 128));
        let mut validator = Validator { text: bytes, spans, room, loose: 0, too_deep: None };
        let start = validator.skip_space(0);
        let end = validator.value(start, 0).filter(|&end| validator.skip_space(end) == bytes.len());
        match end.and_then(|end| simdutf8::basic::from_utf8(&bytes[start..end]).ok()) {
            Some(text) => Ok(Self { text, spans: validator.spans }),
            None => Err(describe_error(bytes, validator.too_deep)),
        }
    }

    /// Returns the bytes that the index takes.
    pub fn heap_size(&self) -> usize {
        self.spans.capacity() * size_of::<Span>()
    }

    /// Returns the whole value.
    pub fn json(&self) -> Json<'_> {
        Json { text: self.text, spans: &self.spans }
    }

    /// Lists the members as [`Object::of`] does. The result may outlive the index, so a walk below its members
    /// scans them.
    pub fn object(&self) -> Option<Object<'a>> {
        let slice = |part: &str| &self.text[part.as_ptr().addr() - self.text.as_ptr().addr()..][..part.len()];
        Object::listing(self.json(), |member| Member {
            name: match member.name {
                Cow::Borrowed(name) => slice(name).into(),
                Cow::Owned(name) => name.into(),
            },
            key: Json::unindexed(slice(member.key.text)),
            value: Json::unindexed(slice(member.value.text)),
        })
    }
}

impl Span {
    #[inline]
    pub fn length(&self) -> usize {
        self.length as usize
    }
}

/// Returns the valid value in `bytes`, without the white space around it.
pub(super) fn validate(bytes: &[u8]) -> serde_json::Result<&str> {
    Document::with_room(bytes, 0).map(|document| document.text)
}

/// Returns the error for an invalid text. The validator does not say why or where it failed, so serde_json does.
#[cold]
fn describe_error(bytes: &[u8], too_deep: Option<usize>) -> serde_json::Error {
    let Some(at) = too_deep else {
        return serde_json::from_slice::<&RawValue>(bytes)
            .err()
            .unwrap_or_else(|| Error::custom("unreadable"));
    };
    let line = 1 + memchr::memchr_iter(b'\n', &bytes[..at]).count();
    let column = memchr::memrchr(b'\n', &bytes[..at]).map_or(at + 1, |newline| at - newline);
    Error::custom(format!("nested more than {MAX_DEPTH} levels deep at line {line} column {column}"))
}

/// The recursive-descent validator. Each method takes the offset at which something starts, and returns the
/// offset after it if it is valid.
struct Validator<'a> {
    text: &'a [u8],
    spans: Vec<Span>,
    room: usize,
    /// The number of departures from the canonical spelling so far.
    loose: usize,
    /// The offset of the container that exceeded the depth limit.
    too_deep: Option<usize>,
}

impl Validator<'_> {
    #[inline(always)]
    fn value(&mut self, at: usize, depth: usize) -> Option<usize> {
        match self.text.get(at)? {
            b'"' => self.string(at),
            b'{' => self.container::<b'}'>(at, depth + 1),
            b'[' => self.container::<b']'>(at, depth + 1),
            b'n' => self.literal(at, b"null"),
            b't' => self.literal(at, b"true"),
            b'f' => self.literal(at, b"false"),
            _ => number::scan(self.text, at),
        }
    }

    fn container<const CLOSE: u8>(&mut self, start: usize, depth: usize) -> Option<usize> {
        if depth > MAX_DEPTH {
            self.too_deep = Some(start);
            return None;
        }
        let own_span = self.spans.len();
        let loose_before = self.loose;
        self.push_span(0, Spelling::Loose);
        let mut at = self.skip_space(start + 1);
        if *self.text.get(at)? != CLOSE {
            loop {
                if CLOSE == b'}' {
                    at = self.key(at)?;
                }
                at = self.value(at, depth)?;
                at = self.skip_space(at);
                match *self.text.get(at)? {
                    b',' => at = self.skip_space(at + 1),
                    byte if byte == CLOSE => break,
                    _ => return None,
                }
            }
        }
        if let Some((span, within)) = self.spans[own_span..].split_first_mut() {
            let spelling = if self.loose == loose_before { Spelling::Canonical } else { Spelling::Loose };
            *span = Span { length: (at + 1 - start) as u32, within: within.len() as u16, spelling };
        }
        Some(at + 1)
    }

    /// Reads a key and its colon.
    #[inline(always)]
    fn key(&mut self, at: usize) -> Option<usize> {
        self.literal(at, b"\"")?;
        let at = self.string(at)?;
        let at = self.skip_space(at);
        self.literal(at, b":").map(|at| self.skip_space(at))
    }

    #[inline(always)]
    fn string(&mut self, start: usize) -> Option<usize> {
        let (end, spelling) = string::scan(self.text, start)?;
        self.loose += usize::from(spelling == Spelling::Loose);
        self.push_span(end - start, spelling);
        Some(end)
    }

    #[inline(always)]
    fn push_span(&mut self, length: usize, spelling: Spelling) {
        if self.spans.len() < self.room {
            self.spans.push(Span { length: length as u32, within: 0, spelling });
        }
    }

    #[inline(always)]
    fn literal<const N: usize>(&self, at: usize, literal: &[u8; N]) -> Option<usize> {
        (self.text[at..].first_chunk() == Some(literal)).then_some(at + N)
    }

    #[inline(always)]
    fn skip_space(&mut self, mut at: usize) -> usize {
        while let Some(b' ' | b'\n' | b'\r' | b'\t') = self.text.get(at) {
            self.loose += 1;
            at += 1;
        }
        at
    }
}
