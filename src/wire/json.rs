//! A view of JSON text that never builds a tree.
//!
//! A tree would lose what engines act on: key order, duplicate keys, the spelling of numbers and
//! lone surrogates. serde_json validates the text once; everything here then walks text that is
//! known to be valid.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, Visitor};
use serde_json::value::RawValue;

/// The text of one valid JSON value, without the white space around it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Json<'a>(&'a str);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    Bool,
    Number,
    String,
    Array,
    Object,
}

#[derive(Clone, Debug)]
pub struct Member<'a> {
    /// Decoded, so that `"temper\u0061ture"` is found.
    pub name: Cow<'a, str>,
    pub key: Json<'a>,
    pub value: Json<'a>,
}

/// An object whose members were listed once, for many look-ups.
#[derive(Clone, Debug, Default)]
pub struct Object<'a>(Vec<Member<'a>>);

impl<'a> Json<'a> {
    pub fn parse(bytes: &'a [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice::<&RawValue>(bytes).map(|raw| Self(raw.get()))
    }

    pub fn raw(self) -> &'a str {
        self.0
    }

    pub fn kind(self) -> Kind {
        match self.0.as_bytes()[0] {
            b'n' => Kind::Null,
            b't' | b'f' => Kind::Bool,
            b'"' => Kind::String,
            b'[' => Kind::Array,
            b'{' => Kind::Object,
            _ => Kind::Number,
        }
    }

    /// `None` for `null`, which is silence.
    pub fn said(self) -> Option<Self> {
        (self.kind() != Kind::Null).then_some(self)
    }

    pub fn bool(self) -> Option<bool> {
        self.0.parse().ok()
    }

    pub fn u64(self) -> Option<u64> {
        self.0.parse().ok()
    }

    pub fn f64(self) -> Option<f64> {
        self.0.parse().ok()
    }

    /// A string's decoded bytes. They are UTF-8 but for lone surrogates, which Python accepts.
    pub fn bytes(self) -> Option<Cow<'a, [u8]>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if memchr::memchr(b'\\', inner.as_bytes()).is_none() {
            return Some(Cow::Borrowed(inner.as_bytes()));
        }
        serde_json::Deserializer::from_str(self.0).deserialize_bytes(Decoded).ok().map(Cow::Owned)
    }

    pub fn str(self) -> Option<Cow<'a, str>> {
        Some(match self.bytes()? {
            Cow::Borrowed(_) => Cow::Borrowed(&self.0[1..self.0.len() - 1]),
            Cow::Owned(bytes) => Cow::Owned(String::from_utf8_lossy(&bytes).into_owned()),
        })
    }

    /// An array's items; nothing for any other kind.
    pub fn items(self) -> impl Iterator<Item = Self> {
        Children(self.0.strip_prefix('[').unwrap_or("]"))
    }

    /// An object's members in order, duplicates included; nothing for any other kind.
    pub fn members(self) -> impl Iterator<Item = Member<'a>> {
        let mut children = Children(self.0.strip_prefix('{').unwrap_or("}"));
        std::iter::from_fn(move || {
            let (key, value) = (children.next()?, children.next()?);
            Some(Member { name: key.str()?, key, value })
        })
    }

    /// Follows a path such as `choices.0.text`. Of duplicates the last wins, and `null` is absent.
    pub fn at(self, path: &str) -> Option<Self> {
        path.split('.').try_fold(self, |json, step| match json.kind() {
            Kind::Array => json.items().nth(step.parse().ok()?)?.said(),
            _ => json.members().filter(|member| member.name == step).last()?.value.said(),
        })
    }

    /// The same value without white space between tokens.
    pub fn compact(self) -> String {
        let (mut out, mut rest) = (String::with_capacity(self.0.len()), self.0);
        while let Some(quote) = rest.find('"') {
            let end = quote + string_length(&rest.as_bytes()[quote..]);
            out.extend(rest[..quote].split_ascii_whitespace());
            out.push_str(&rest[quote..end]);
            rest = &rest[end..];
        }
        out.extend(rest.split_ascii_whitespace());
        out
    }
}

impl<'a> Object<'a> {
    pub const MAX_MEMBERS: usize = 1024;

    /// `None` for any other kind, and for an object with more than [`Self::MAX_MEMBERS`].
    pub fn of(json: Json<'a>) -> Option<Self> {
        let members: Vec<_> = json.members().take(Self::MAX_MEMBERS + 1).collect();
        (json.kind() == Kind::Object && members.len() <= Self::MAX_MEMBERS).then_some(Self(members))
    }

    pub fn members(&self) -> &[Member<'a>] {
        &self.0
    }

    /// The last member of this name, even if it is `null`.
    pub fn get(&self, name: &str) -> Option<Json<'a>> {
        self.0.iter().rev().find(|member| member.name == name).map(|member| member.value)
    }

    /// As [`Json::at`].
    pub fn at(&self, path: &str) -> Option<Json<'a>> {
        match path.split_once('.') {
            Some((first, rest)) => self.get(first)?.at(rest),
            None => self.get(path)?.said(),
        }
    }

    /// The names that stand more than once.
    pub fn duplicates(&self) -> impl Iterator<Item = &str> {
        let mut names: Vec<&str> = self.0.iter().map(|member| &*member.name).collect();
        names.sort_unstable();
        (1..names.len()).filter_map(move |i| (names[i] == names[i - 1]).then_some(names[i]))
    }
}

/// `text` as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The values in a container, keys included, from the text after its opening bracket.
struct Children<'a>(&'a str);

impl<'a> Iterator for Children<'a> {
    type Item = Json<'a>;

    fn next(&mut self) -> Option<Json<'a>> {
        let start = self.0.bytes().position(|b| !matches!(b, b' ' | b'\t' | b'\r' | b'\n' | b',' | b':'))?;
        let rest = &self.0[start..];
        let length = match rest.as_bytes()[0] {
            b']' | b'}' => return None,
            b'"' => string_length(rest.as_bytes()),
            b'[' | b'{' => container_length(rest.as_bytes()),
            _ => rest.bytes().position(|b| matches!(b, b',' | b']' | b'}') || b.is_ascii_whitespace())?,
        };
        self.0 = &rest[length..];
        Some(Json(&rest[..length]))
    }
}

fn string_length(text: &[u8]) -> usize {
    let is_escaped = |at: usize| text[..at].iter().rev().take_while(|&&b| b == b'\\').count() % 2 == 1;
    memchr::memchr_iter(b'"', text).skip(1).find(|&at| !is_escaped(at)).map_or(text.len(), |at| at + 1)
}

fn container_length(text: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        match text[at] {
            b'"' => at += string_length(&text[at..]) - 1,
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

struct Decoded;

impl Visitor<'_> for Decoded {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        Ok(bytes.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(text: &str) -> Json<'_> {
        Json::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn the_last_of_duplicate_keys_wins_however_it_is_spelt() {
        let body = Object::of(json(r#"{"t":1, "\u0074" : 2 }"#)).unwrap();
        assert_eq!(body.at("t").unwrap().raw(), "2");
        assert_eq!(body.duplicates().collect::<Vec<_>>(), ["t"]);
        assert_eq!(json(r#"{"t":1,"t":null}"#).at("t"), None);
    }

    #[test]
    fn brackets_and_quotes_inside_strings_end_nothing() {
        let body = json(r#" {"a":["}\"]\\",{"b":"\\\"["}],"c":-1e3} "#);
        assert_eq!(body.at("a.0").unwrap().str().unwrap(), "}\"]\\");
        assert_eq!(body.at("a.1.b").unwrap().str().unwrap(), "\\\"[");
        assert_eq!(body.at("c").unwrap().f64(), Some(-1000.0));
    }

    #[test]
    fn what_python_reads_and_a_tree_refuses_is_kept() {
        let deep =
            format!(r#"{{"\ud800":"\udc00","deep":{}{},"big":1e999}}"#, "[".repeat(9999), "]".repeat(9999));
        assert_eq!(json(&deep).members().count(), 3);
        assert_eq!(json(&deep).at("big").unwrap().raw(), "1e999");
    }

    #[test]
    fn what_cannot_be_read_with_certainty_is_an_error() {
        for text in ["", "{\"a\":NaN}", "\u{feff}{}", "{} {}", "{\"a\":1,}"] {
            assert!(Json::parse(text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn compact_text_keeps_the_spaces_in_strings() {
        assert_eq!(json("{ \"a b\" :\n[1, \" \\\" \"] }").compact(), r#"{"a b":[1," \" "]}"#);
    }
}
