//! A view of JSON text that never builds a tree.
//!
//! A tree would lose what engines act on: key order, duplicate keys, the spelling of numbers and
//! lone surrogates. The text is validated once; everything here then walks text that is known to be
//! valid. A value from a [`Document`] steps over strings and containers without reading them again.

mod document;
mod number;
mod object;
mod string;

use std::borrow::Cow;
use std::fmt;

pub use document::Document;
use document::Span;
pub use object::{Member, Object};
use string::Spelling;

/// The text of one valid JSON value, without the white space around it.
#[derive(Clone, Copy)]
pub struct Json<'a> {
    text: &'a str,
    /// The value's own span and then those within it, as far as the index goes. It is empty without an index.
    spans: &'a [Span],
}

/// The type of a JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    Bool,
    Number,
    String,
    Array,
    Object,
}

impl<'a> Json<'a> {
    /// Validates a text without indexing it, which suits a small text that is read once or twice.
    /// [`Document::parse`] keeps an index.
    pub fn parse(bytes: &'a [u8]) -> serde_json::Result<Self> {
        document::validate(bytes).map(Self::unindexed)
    }

    fn unindexed(text: &'a str) -> Self {
        Self { text, spans: &[] }
    }

    /// Returns the value's text as it was written.
    pub fn raw(self) -> &'a str {
        self.text
    }

    #[inline]
    pub fn kind(self) -> Kind {
        match self.text.as_bytes()[0] {
            b'n' => Kind::Null,
            b't' | b'f' => Kind::Bool,
            b'"' => Kind::String,
            b'[' => Kind::Array,
            b'{' => Kind::Object,
            _ => Kind::Number,
        }
    }

    /// Returns the value, or `None` if it is `null`.
    pub fn non_null(self) -> Option<Self> {
        (self.kind() != Kind::Null).then_some(self)
    }

    pub fn bool(self) -> Option<bool> {
        self.text.parse().ok()
    }

    pub fn u64(self) -> Option<u64> {
        self.text.parse().ok()
    }

    pub fn f64(self) -> Option<f64> {
        self.text.parse().ok()
    }

    /// Returns a string's decoded bytes. They are UTF-8 but for lone surrogates, which Python accepts.
    pub fn bytes(self) -> Option<Cow<'a, [u8]>> {
        let inner = self.between_quotes()?.as_bytes();
        Some(if self.has_escapes() { string::decode(inner).into() } else { inner.into() })
    }

    /// Returns a string's decoded text, with lone surrogates replaced.
    #[inline]
    pub fn str(self) -> Option<Cow<'a, str>> {
        let inner = self.between_quotes()?;
        Some(if self.has_escapes() { string::decode_lossy(inner).into() } else { inner.into() })
    }

    #[inline]
    fn between_quotes(self) -> Option<&'a str> {
        self.text.strip_prefix('"')?.strip_suffix('"')
    }

    #[inline]
    fn has_escapes(self) -> bool {
        self.spans
            .first()
            .map_or_else(|| self.text.contains('\\'), |span| span.spelling != Spelling::Unescaped)
    }

    /// Returns an array's items. Any other kind of value has none.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.children('[')
    }

    /// Returns the items of a list of token ids, or `None` if the list is empty or holds anything else.
    #[inline]
    pub fn token_ids(self) -> Option<impl Iterator<Item = u32>> {
        number::naturals(self.text.as_bytes())
    }

    /// Returns an object's members in order, duplicates included. Any other kind of value has none.
    #[inline]
    pub fn members(self) -> impl Iterator<Item = Member<'a>> {
        Members(self.children('{'))
    }

    #[inline]
    fn children(self, bracket: char) -> Children<'a> {
        Children {
            rest: self.text.strip_prefix(bracket).unwrap_or_default(),
            spans: self.spans.get(1..).unwrap_or_default(),
        }
    }

    /// Follows a path such as `choices.0.text`. Of duplicates the last wins, and `null` is absent.
    pub fn at(self, path: &str) -> Option<Self> {
        let (step, rest) = first_step(path);
        let child = match self.kind() {
            Kind::Array => self.items().nth(step.parse().ok()?)?,
            _ => self.members().filter(|member| member.name == step).map(|member| member.value).last()?,
        };
        rest.map_or(child.non_null(), |rest| child.at(rest))
    }

    /// Returns the value's text without white space between tokens.
    pub fn compact(self) -> String {
        let mut out = String::with_capacity(self.text.len());
        self.compact_into(&mut out);
        out
    }

    /// Appends what [`Self::compact`] returns.
    pub fn compact_into(self, out: &mut String) {
        self.compact_runs(|run, _| out.push_str(run));
    }

    /// Writes the value's canonical spelling, in pieces: it is compact, and has no `\u` or `\/`. Other escapes
    /// stay, so most clients' text is passed on whole, as it stands.
    #[inline]
    pub fn canonical(self, mut write: impl FnMut(&[u8])) {
        match (self.spans.first(), self.kind()) {
            (Some(span), _) if span.spelling != Spelling::Loose => write(self.text.as_bytes()),
            (_, Kind::String) => string::normalise(self.text.as_bytes(), &mut write),
            _ => self.compact_runs(|run, is_loose| {
                if is_loose {
                    string::normalise(run.as_bytes(), &mut write);
                } else {
                    write(run.as_bytes());
                }
            }),
        }
    }

    /// Calls `each` with every run of text between the white space outside strings, and whether it has `\u` or `\/`.
    fn compact_runs(self, mut each: impl FnMut(&'a str, bool)) {
        let text = self.text.as_bytes();
        let mut spans = self.spans.iter();
        let mut start = 0;
        let mut at = 0;
        let mut is_loose = false;
        while let Some(&byte) = text.get(at) {
            match byte {
                b'"' => {
                    let known = spans.next().map(|span| (span.length(), span.spelling));
                    let (length, spelling) = known.unwrap_or_else(|| measure_string(&text[at..]));
                    is_loose |= spelling == Spelling::Loose;
                    at += length - 1;
                }
                b'[' | b'{' => drop(spans.next()),
                ..=b' ' => {
                    if start < at {
                        each(&self.text[start..at], is_loose);
                    }
                    start = at + 1;
                    is_loose = false;
                }
                _ => {}
            }
            at += 1;
        }
        each(&self.text[start..], is_loose);
    }
}

impl PartialEq for Json<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl fmt::Debug for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Json").field(&self.text).finish()
    }
}

/// Returns `text` as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Splits a path into its first step and the rest.
#[inline]
pub(super) fn first_step(path: &str) -> (&str, Option<&str>) {
    path.bytes().position(|byte| byte == b'.').map_or((path, None), |at| (&path[..at], Some(&path[at + 1..])))
}

/// The values in a container, keys included, from the text after its opening bracket.
struct Children<'a> {
    rest: &'a str,
    spans: &'a [Span],
}

impl<'a> Iterator for Children<'a> {
    type Item = Json<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Json<'a>> {
        let is_gap = |byte: u8| byte <= b' ' || byte == b',' || byte == b':';
        let rest = &self.rest[self.rest.bytes().position(|byte| !is_gap(byte))?..];
        let (length, span_count) = match (rest.as_bytes()[0], self.spans.first()) {
            (b']' | b'}', _) => return None,
            (b'"' | b'[' | b'{', Some(span)) => (span.length(), 1 + usize::from(span.within)),
            (b'"', None) => (measure_string(rest.as_bytes()).0, 0),
            (b'[' | b'{', None) => (container_length(rest.as_bytes()), 0),
            _ => (rest.bytes().position(|byte| is_gap(byte) || byte == b']' || byte == b'}')?, 0),
        };
        let (text, rest) = rest.split_at(length);
        let (spans, later_spans) = self.spans.split_at(span_count);
        self.rest = rest;
        self.spans = later_spans;
        Some(Json { text, spans })
    }
}

struct Members<'a>(Children<'a>);

impl<'a> Iterator for Members<'a> {
    type Item = Member<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Member<'a>> {
        let key = self.0.next()?;
        let value = self.0.next()?;
        Some(Member { name: key.str()?, key, value })
    }
}

fn measure_string(text: &[u8]) -> (usize, Spelling) {
    string::scan(text, 0).unwrap_or((text.len(), Spelling::Loose))
}

fn container_length(text: &[u8]) -> usize {
    let mut at = 0;
    let mut depth = 0_usize;
    loop {
        match text[at] {
            b'"' => at += measure_string(&text[at..]).0 - 1,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
        if depth == 0 {
            return at;
        }
    }
}

#[cfg(test)]
mod tests;
