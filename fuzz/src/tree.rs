//! The reference: JSON as a tree that serde_json reads. Unlike its `Value`, this one keeps duplicate
//! keys, lone surrogates and each value's spelling.

use std::fmt;
use std::io::Write;

use fastrand::Rng;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Clone, Debug)]
pub struct JsonTree<'a> {
    pub raw: &'a str,
    pub node: JsonNode<'a>,
}

#[derive(Clone, Debug)]
pub enum JsonNode<'a> {
    /// A number, `true`, `false` or `null`.
    Scalar,
    String(Vec<u8>),
    Array(Vec<JsonTree<'a>>),
    Object(Vec<(JsonTree<'a>, JsonTree<'a>)>),
}

pub const MAX_DEPTH: usize = 256;

impl<'a> JsonTree<'a> {
    /// Returns `None` if `bytes` are not JSON, or are nested too deeply.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self::from_raw(serde_json::from_slice(bytes).ok()?, 0)
    }

    fn from_raw(raw: &'a RawValue, depth: usize) -> Option<Self> {
        let raw = raw.get();
        let parse_child = |raw| Self::from_raw(raw, depth + 1);
        let mut reader = serde_json::Deserializer::from_str(raw);
        let node = match raw.as_bytes()[0] {
            b'[' | b'{' if depth == MAX_DEPTH => return None,
            b'"' => JsonNode::String(reader.deserialize_bytes(BytesVisitor).expect("a string")),
            b'[' => {
                let items: Vec<_> = serde_json::from_str(raw).expect("an array");
                JsonNode::Array(items.into_iter().map(parse_child).collect::<Option<_>>()?)
            }
            b'{' => {
                let members = reader.deserialize_map(MembersVisitor).expect("an object").into_iter();
                JsonNode::Object(
                    members
                        .map(|(key, value)| parse_child(key).zip(parse_child(value)))
                        .collect::<Option<_>>()?,
                )
            }
            _ => JsonNode::Scalar,
        };
        Some(Self { raw, node })
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        if let JsonNode::String(bytes) = &self.node { Some(bytes) } else { None }
    }

    pub fn text(&self) -> Option<String> {
        self.bytes().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    pub fn items(&self) -> &[Self] {
        if let JsonNode::Array(items) = &self.node { items } else { &[] }
    }

    pub fn members(&self) -> &[(Self, Self)] {
        if let JsonNode::Object(members) = &self.node { members } else { &[] }
    }

    pub fn at(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |tree, step| {
            let child = match &tree.node {
                JsonNode::Array(items) => items.get(step.parse::<usize>().ok()?)?,
                _ => &tree.members().iter().rfind(|(key, _)| key.text().as_deref() == Some(step))?.1,
            };
            (child.raw != "null").then_some(child)
        })
    }

    /// Returns the value with each string as it was spelt, and no white space.
    pub fn compact(&self) -> Vec<u8> {
        self.written(&mut |string, out| out.extend(string.map_or("", |string| string.raw).bytes()))
    }

    /// Returns the value with no escape but the short ones, and no white space.
    pub fn canonical(&self) -> Vec<u8> {
        self.written(&mut |string, out| {
            let Some(bytes) = string.and_then(Self::bytes) else { return };
            out.push(b'"');
            for &byte in bytes {
                match escape_letter(byte.into()) {
                    Some(letter) => out.extend([b'\\', letter]),
                    None => out.push(byte),
                }
            }
            out.push(b'"');
        })
    }

    /// Returns the same value with other escapes and white space: none, a few or many.
    pub fn respelt(&self, rng: &mut Rng) -> Vec<u8> {
        let [escapes, spaces] = [(); 2].map(|()| [0.0, 0.02, 0.3, 1.0][rng.usize(..4)]);
        self.written(&mut |string, out| {
            let Some(bytes) = string.and_then(Self::bytes) else {
                if rng.f32() < spaces {
                    out.extend(rng.choice(*b" \t\r\n"));
                }
                return;
            };
            out.push(b'"');
            for code in code_points(bytes) {
                spell(code, rng.f32() < escapes, rng.bool(), out);
            }
            out.push(b'"');
        })
    }

    /// `style` writes each string, and with `None` each place where white space may stand.
    fn written(&self, style: &mut dyn FnMut(Option<&Self>, &mut Vec<u8>)) -> Vec<u8> {
        let mut out = Vec::new();
        self.write(style, &mut out);
        out
    }

    fn write(&self, style: &mut dyn FnMut(Option<&Self>, &mut Vec<u8>), out: &mut Vec<u8>) {
        style(None, out);
        let comma = |index: usize| (index > 0).then_some(b',');
        match &self.node {
            JsonNode::Scalar => out.extend(self.raw.bytes()),
            JsonNode::String(_) => style(Some(self), out),
            JsonNode::Array(items) => {
                out.push(b'[');
                for (index, item) in items.iter().enumerate() {
                    out.extend(comma(index));
                    item.write(style, out);
                }
                style(None, out);
                out.push(b']');
            }
            JsonNode::Object(members) => {
                out.push(b'{');
                for (index, (key, value)) in members.iter().enumerate() {
                    out.extend(comma(index));
                    key.write(style, out);
                    out.push(b':');
                    value.write(style, out);
                }
                style(None, out);
                out.push(b'}');
            }
        }
        style(None, out);
    }
}

/// Writes one code point of a string. `other_way` chooses between two valid escapes.
fn spell(code: u32, escape: bool, other_way: bool, out: &mut Vec<u8>) {
    let mut units = [code as u16, 0];
    let whole = char::from_u32(code);
    match (whole, escape_letter(code)) {
        (Some('/'), _) if escape && other_way => out.extend(b"\\/"),
        (_, Some(letter)) if !escape => out.extend([b'\\', letter]),
        (Some(plain @ ' '..), _) if !escape => out.extend(plain.encode_utf8(&mut [0; 4]).bytes()),
        _ => {
            let count = whole.map_or(1, |whole| whole.encode_utf16(&mut units).len());
            for unit in &units[..count] {
                let written =
                    if other_way { write!(out, "\\u{unit:04X}") } else { write!(out, "\\u{unit:04x}") };
                written.expect("a vector takes any bytes");
            }
        }
    }
}

fn escape_letter(code: u32) -> Option<u8> {
    b"\"\\\n\t\r\x08\x0C".iter().position(|&byte| u32::from(byte) == code).map(|at| b"\"\\ntrbf"[at])
}

/// Decodes UTF-8 that may hold lone surrogates.
fn code_points(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.chunk_by(|_, next| next & 0xC0 == 0x80).map(|sequence| {
        let lead = u32::from(sequence[0]) & (0x7F >> sequence[0].leading_ones());
        sequence[1..].iter().fold(lead, |code, &byte| code << 6 | u32::from(byte & 0x3F))
    })
}

struct BytesVisitor;

impl Visitor<'_> for BytesVisitor {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        Ok(bytes.to_vec())
    }
}

struct MembersVisitor;

impl<'a> Visitor<'a> for MembersVisitor {
    type Value = Vec<(&'a RawValue, &'a RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
