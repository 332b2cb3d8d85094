//! Lists the values of JSON and YAML, each with its key. A parser would refuse a Helm template or a
//! fragment in a manual, and would not say where an escaped character stood; this refuses nothing.

use std::ops::Range;

use super::mapped_text::MappedText;

/// The key given to comments, and to keys themselves.
pub const COMMENT: &str = "#";

pub struct Scalar<'a> {
    pub key: &'a str,
    /// The file offset of the key, or of the dash of a list item.
    pub anchor: usize,
    pub value: MappedText<'a>,
    /// Whether the value is unquoted within `[...]` or `{...}`, where a bracket would end it.
    pub is_bare_in_flow: bool,
}

pub struct ScalarScanner<'a> {
    fragment: &'a MappedText<'a>,
    at: usize,
    key: &'a str,
    /// Where the last key or dash stands. A value goes on while lines are indented beyond it.
    parent: usize,
    /// Whether this line already has a key. Outside brackets, no second key can follow it.
    after_key: bool,
    /// How many `[` and `{` are open.
    flow_depth: usize,
}

impl<'a> Iterator for ScalarScanner<'a> {
    type Item = Scalar<'a>;

    fn next(&mut self) -> Option<Scalar<'a>> {
        let text: &'a str = &self.fragment.text;
        loop {
            let start = self.at;
            let rest = &text[start..];
            match rest.as_bytes() {
                [] => return None,
                [b'\n' | b'\r', ..] => {
                    self.at += 1;
                    self.after_key = false;
                }
                [b' ' | b'\t' | b',' | b':', ..] => self.at += 1,
                [b'-', b'-', b'-', b'\n' | b'\r', ..] => {
                    self.at += 3;
                    self.flow_depth = 0;
                }
                [b'-', b' ' | b'\n' | b'\r', ..] => {
                    self.at += 1;
                    self.parent = start;
                }
                [b'#', ..] | [b'/', b'/', ..] => {
                    return Some(self.take_scalar(COMMENT, start..start + first_line(rest).len()));
                }
                [b'{', b'{', ..] if !self.after_key || self.flow_depth > 0 => {
                    let length = rest.find("}}").map_or(rest.len(), |end| end + 2);
                    let comment = rest.trim_start_matches(['{', '-', ' ']).starts_with("/*");
                    return Some(self.take_scalar(if comment { COMMENT } else { "" }, start..start + length));
                }
                [b'{', b'{', ..] => return Some(self.read_unquoted()),
                [b'{' | b'[', ..] => {
                    self.at += 1;
                    self.flow_depth += 1;
                }
                [b'}' | b']', ..] => {
                    self.at += 1;
                    self.flow_depth = self.flow_depth.saturating_sub(1);
                }
                // A YAML anchor or tag is skipped.
                [b'&' | b'!', ..] => self.at += rest.find(char::is_whitespace).unwrap_or(rest.len()),
                [b'|' | b'>', ..] if self.flow_depth == 0 => {
                    let body = start + first_line(rest).len();
                    return Some(self.take_scalar(self.key, body..self.continuation_end(body, |_| true)));
                }
                [b'"' | b'\'', ..] => return Some(self.read_quoted()),
                _ if self.after_key && self.flow_depth == 0 => return Some(self.read_unquoted()),
                _ => {
                    let Some(key) = leading_key(rest) else { return Some(self.read_unquoted()) };
                    self.enter_key(key, start);
                    self.at += key.len() + 1;
                }
            }
        }
    }
}

impl<'a> ScalarScanner<'a> {
    pub fn new(fragment: &'a MappedText<'a>) -> Self {
        Self { fragment, at: 0, key: "", parent: 0, after_key: false, flow_depth: 0 }
    }

    fn enter_key(&mut self, key: &'a str, start: usize) {
        self.key = key;
        self.parent = start;
        self.after_key = true;
    }

    fn read_quoted(&mut self) -> Scalar<'a> {
        let text: &'a str = &self.fragment.text;
        let start = self.at;
        let Some(length) = quoted_length(&text[start..], true) else { return self.read_unquoted() };
        let inner = start + 1..start + length - 1;
        self.at += length;
        let mut key = self.key;
        if text[self.at..].trim_start().starts_with(':') {
            self.enter_key(&text[inner.clone()], start);
            key = COMMENT;
        }
        let value = self.fragment.unquote(inner, text.as_bytes()[start].into());
        Scalar { key, anchor: self.fragment.offset(self.parent), value, is_bare_in_flow: false }
    }

    fn read_unquoted(&mut self) -> Scalar<'a> {
        let start = self.at;
        let rest = &self.fragment.text[start..];
        if self.flow_depth > 0 {
            let mut depth = 0;
            let ends = |byte: u8| {
                depth += i32::from(b"([{".contains(&byte)) - i32::from(b")]}".contains(&byte));
                byte == b'\n' || depth < 0 || depth == 0 && byte == b','
            };
            let length = rest.bytes().position(ends).unwrap_or(rest.len()).max(1);
            return Scalar { is_bare_in_flow: true, ..self.take_scalar(self.key, start..start + length) };
        }
        let first = first_line(rest);
        let continues =
            |text: &str| leading_key(text).is_none() && !text.starts_with('#') && !text.starts_with("{{-");
        let end = match first.find(" #") {
            Some(comment) => start + comment,
            None => self.continuation_end(start + first.len(), continues),
        };
        self.take_scalar(self.key, start..end)
    }

    /// Returns the end of the lines after `end` that belong to the value.
    fn continuation_end(&self, mut end: usize, continues: impl Fn(&str) -> bool) -> usize {
        let text = &*self.fragment.text;
        // No real indentation is deeper, and a file of one long line must not be searched again and again.
        let column =
            text.as_bytes()[..self.parent].iter().rev().take(256).take_while(|b| !b"\r\n".contains(b));
        let column = column.count();
        while end < text.len() {
            let next = first_line(&text[end + 1..]);
            let content = next.trim_start();
            let inside = next.len() - content.len() > column || content.starts_with("{{");
            if !(content.is_empty() || inside && continues(content)) {
                break;
            }
            end += 1 + next.len();
        }
        end
    }

    /// Returns the scalar at `range`, and moves past it.
    fn take_scalar(&mut self, key: &'a str, range: Range<usize>) -> Scalar<'a> {
        self.at = range.end;
        Scalar {
            key,
            anchor: self.fragment.offset(self.parent),
            value: self.fragment.slice(range),
            is_bare_in_flow: false,
        }
    }
}

/// Returns the length of the string that `text` starts with, quotes included. YAML doubles a single quote
/// where PromQL puts a backslash.
pub fn quoted_length(text: &str, yaml: bool) -> Option<usize> {
    let bytes = text.as_bytes();
    let mut at = 1;
    let quote = *bytes.first()?;
    let escapes_by_doubling = yaml && quote == b'\'';
    loop {
        at += memchr::memchr2(quote, b'\\', bytes.get(at..)?)?;
        at += match bytes[at] {
            b'\\' => 1 + usize::from(!escapes_by_doubling && quote != b'`'),
            _ if escapes_by_doubling && bytes.get(at + 1) == Some(&quote) => 2,
            _ => return Some(at + 1),
        };
    }
}

pub fn first_line(text: &str) -> &str {
    &text[..memchr::memchr2(b'\n', b'\r', text.as_bytes()).unwrap_or(text.len())]
}

/// Returns the unquoted key that `text` starts with.
pub fn leading_key(text: &str) -> Option<&str> {
    let length = text.bytes().position(|byte| !byte.is_ascii_alphanumeric() && !b"_-./".contains(&byte))?;
    let rest = text[length..].strip_prefix(':')?;
    (length > 0 && rest.chars().next().is_none_or(char::is_whitespace)).then(|| &text[..length])
}
