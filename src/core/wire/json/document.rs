//! The one pass that validates a text, and the index that it leaves behind.

use std::borrow::Cow;

use serde::de::Error;
use serde_json::value::RawValue;

use super::string::{self, Form};
use super::{Json, Member, Object, number};

/// Valid JSON, with the length of each of its strings and containers.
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
    pub form: Form,
}

const MAX_DEPTH: usize = 256;
/// 512 KiB, or about 13,000 messages. A walk scans what lies beyond.
const MAX_SPANS: usize = u16::MAX as usize;

impl<'a> Document<'a> {
    /// Valid text that is nested too deeply gives an error that [`serde_json::Error::is_data`].
    pub fn parse(bytes: &'a [u8]) -> serde_json::Result<Self> {
        Self::with_room(bytes, MAX_SPANS)
    }

    /// With an index of at most `room` spans.
    pub fn with_room(bytes: &'a [u8], room: usize) -> serde_json::Result<Self> {
        let room = if u32::try_from(bytes.len()).is_ok() { room.min(MAX_SPANS) } else { 0 };
        let spans = Vec::with_capacity(room.min(64 + bytes.len() / 128));
        let mut pass = Pass { text: bytes, spans, room, loose: 0, too_deep: None };
        let start = pass.space(0);
        let end = pass.value(start, 0).filter(|&end| pass.space(end) == bytes.len());
        match end.and_then(|end| simdutf8::basic::from_utf8(&bytes[start..end]).ok()) {
            Some(text) => Ok(Self { text, spans: pass.spans }),
            None => Err(explain(bytes, pass.too_deep)),
        }
    }

    pub fn json(&self) -> Json<'_> {
        Json { text: self.text, spans: &self.spans }
    }

    /// As [`Object::of`], but it may outlive the index, so a walk below its members scans them.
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

/// The value in `bytes`.
pub(super) fn validate(bytes: &[u8]) -> serde_json::Result<&str> {
    Document::with_room(bytes, 0).map(|document| document.text)
}

/// The pass only says no. serde_json has words for why, and where.
#[cold]
fn explain(bytes: &[u8], too_deep: Option<usize>) -> serde_json::Error {
    let Some(at) = too_deep else {
        return serde_json::from_slice::<&RawValue>(bytes)
            .err()
            .unwrap_or_else(|| Error::custom("unreadable"));
    };
    let line = 1 + memchr::memchr_iter(b'\n', &bytes[..at]).count();
    let column = memchr::memrchr(b'\n', &bytes[..at]).map_or(at + 1, |newline| at - newline);
    Error::custom(format!("nested more than {MAX_DEPTH} levels deep at line {line} column {column}"))
}

/// Each step takes the offset at which something starts, and returns the one after it if it is valid.
struct Pass<'a> {
    text: &'a [u8],
    spans: Vec<Span>,
    room: usize,
    /// Grows with each departure from the canonical spelling.
    loose: usize,
    too_deep: Option<usize>,
}

impl Pass<'_> {
    #[inline(always)]
    fn value(&mut self, at: usize, depth: usize) -> Option<usize> {
        match self.text.get(at)? {
            b'"' => self.string(at),
            b'{' => self.container::<b'}'>(at, depth + 1),
            b'[' => self.container::<b']'>(at, depth + 1),
            b'n' => self.word(at, b"null"),
            b't' => self.word(at, b"true"),
            b'f' => self.word(at, b"false"),
            _ => number::scan(self.text, at),
        }
    }

    fn container<const CLOSE: u8>(&mut self, start: usize, depth: usize) -> Option<usize> {
        if depth > MAX_DEPTH {
            self.too_deep = Some(start);
            return None;
        }
        let (own, loose) = (self.spans.len(), self.loose);
        self.note(0, Form::Loose);
        let mut at = self.space(start + 1);
        if *self.text.get(at)? != CLOSE {
            loop {
                if CLOSE == b'}' {
                    at = self.key(at)?;
                }
                at = self.value(at, depth)?;
                at = self.space(at);
                match *self.text.get(at)? {
                    b',' => at = self.space(at + 1),
                    byte if byte == CLOSE => break,
                    _ => return None,
                }
            }
        }
        if let Some((span, within)) = self.spans[own..].split_first_mut() {
            let form = if self.loose == loose { Form::Minimal } else { Form::Loose };
            *span = Span { length: (at + 1 - start) as u32, within: within.len() as u16, form };
        }
        Some(at + 1)
    }

    /// With its colon.
    #[inline(always)]
    fn key(&mut self, at: usize) -> Option<usize> {
        self.word(at, b"\"")?;
        let at = self.string(at)?;
        let at = self.space(at);
        self.word(at, b":").map(|at| self.space(at))
    }

    #[inline(always)]
    fn string(&mut self, start: usize) -> Option<usize> {
        let (end, form) = string::scan(self.text, start)?;
        self.loose += usize::from(form == Form::Loose);
        self.note(end - start, form);
        Some(end)
    }

    #[inline(always)]
    fn note(&mut self, length: usize, form: Form) {
        if self.spans.len() < self.room {
            self.spans.push(Span { length: length as u32, within: 0, form });
        }
    }

    #[inline(always)]
    fn word<const N: usize>(&self, at: usize, word: &[u8; N]) -> Option<usize> {
        (self.text[at..].first_chunk() == Some(word)).then_some(at + N)
    }

    #[inline(always)]
    fn space(&mut self, mut at: usize) -> usize {
        while let Some(b' ' | b'\n' | b'\r' | b'\t') = self.text.get(at) {
            self.loose += 1;
            at += 1;
        }
        at
    }
}
