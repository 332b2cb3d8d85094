//! Lists the values of JSON and YAML, each with its key. A parser would refuse a Helm template or a
//! fragment in a manual, and would not say where an escaped character stood; this refuses nothing.

use std::ops::Range;

use super::piece::Piece;

/// The key given to comments, and to keys themselves.
pub const COMMENT: &str = "#";

pub struct Scalar<'a> {
    pub key: &'a str,
    /// The file offset of the key, or of the dash of a list item.
    pub anchor: usize,
    pub value: Piece<'a>,
    /// Unquoted within `[...]` or `{...}`, where a bracket would end it.
    pub fragile: bool,
}

pub struct Scalars<'a> {
    piece: &'a Piece<'a>,
    at: usize,
    key: &'a str,
    /// Where the last key or dash stands. A value goes on while lines are indented beyond it.
    parent: usize,
    /// No second key can follow on a key's line.
    after_key: bool,
    flow: usize,
}

impl<'a> Iterator for Scalars<'a> {
    type Item = Scalar<'a>;

    fn next(&mut self) -> Option<Scalar<'a>> {
        let text: &'a str = &self.piece.text;
        loop {
            let (start, rest) = (self.at, &text[self.at..]);
            match rest.as_bytes() {
                [] => return None,
                [b'\n' | b'\r', ..] => (self.at, self.after_key) = (start + 1, false),
                [b' ' | b'\t' | b',' | b':', ..] => self.at += 1,
                [b'-', b'-', b'-', b'\n' | b'\r', ..] => (self.at, self.flow) = (start + 3, 0),
                [b'-', b' ' | b'\n' | b'\r', ..] => (self.at, self.parent) = (start + 1, start),
                [b'#', ..] | [b'/', b'/', ..] => {
                    return Some(self.cut(COMMENT, start..start + line(rest).len()));
                }
                [b'{', b'{', ..] if !self.after_key || self.flow > 0 => {
                    let length = rest.find("}}").map_or(rest.len(), |end| end + 2);
                    let comment = rest.trim_start_matches(['{', '-', ' ']).starts_with("/*");
                    return Some(self.cut(if comment { COMMENT } else { "" }, start..start + length));
                }
                [b'{', b'{', ..] => return Some(self.plain()),
                [b'{' | b'[', ..] => (self.at, self.flow) = (start + 1, self.flow + 1),
                [b'}' | b']', ..] => (self.at, self.flow) = (start + 1, self.flow.saturating_sub(1)),
                // An anchor or a tag.
                [b'&' | b'!', ..] => self.at += rest.find(char::is_whitespace).unwrap_or(rest.len()),
                [b'|' | b'>', ..] if self.flow == 0 => {
                    let body = start + line(rest).len();
                    return Some(self.cut(self.key, body..self.indented(body, |_| true)));
                }
                [b'"' | b'\'', ..] => return Some(self.quoted()),
                _ => match key(rest).filter(|_| !self.after_key || self.flow > 0) {
                    Some(key) => {
                        (self.key, self.parent, self.after_key) = (key, start, true);
                        self.at += key.len() + 1;
                    }
                    None => return Some(self.plain()),
                },
            }
        }
    }
}

impl<'a> Scalars<'a> {
    pub fn of(piece: &'a Piece<'a>) -> Self {
        Self { piece, at: 0, key: "", parent: 0, after_key: false, flow: 0 }
    }

    fn quoted(&mut self) -> Scalar<'a> {
        let (text, start): (&'a str, _) = (&self.piece.text, self.at);
        let Some(length) = quoted_length(&text[start..], true) else { return self.plain() };
        let inner = start + 1..start + length - 1;
        self.at += length;
        let mut key = self.key;
        if text[self.at..].trim_start().starts_with(':') {
            (self.key, self.parent, self.after_key, key) = (&text[inner.clone()], start, true, COMMENT);
        }
        let value = self.piece.unquote(inner, text.as_bytes()[start].into());
        Scalar { key, anchor: self.piece.offset(self.parent), value, fragile: false }
    }

    fn plain(&mut self) -> Scalar<'a> {
        let (start, rest) = (self.at, &self.piece.text[self.at..]);
        if self.flow > 0 {
            let mut depth = 0;
            let ends = |byte: u8| {
                depth += i32::from(b"([{".contains(&byte)) - i32::from(b")]}".contains(&byte));
                byte == b'\n' || depth < 0 || depth == 0 && byte == b','
            };
            let length = rest.bytes().position(ends).unwrap_or(rest.len()).max(1);
            return Scalar { fragile: true, ..self.cut(self.key, start..start + length) };
        }
        let first = line(rest);
        let goes_on = |line: &str| key(line).is_none() && !line.starts_with('#') && !line.starts_with("{{-");
        let end = match first.find(" #") {
            Some(comment) => start + comment,
            None => self.indented(start + first.len(), goes_on),
        };
        self.cut(self.key, start..end)
    }

    /// The end of the lines after `end` that belong to the value.
    fn indented(&self, mut end: usize, goes_on: impl Fn(&str) -> bool) -> usize {
        let text = &*self.piece.text;
        // No real indentation is deeper, and a file of one long line must not be searched again and again.
        let column =
            text.as_bytes()[..self.parent].iter().rev().take(256).take_while(|b| !b"\r\n".contains(b));
        let column = column.count();
        while end < text.len() {
            let next = line(&text[end + 1..]);
            let content = next.trim_start();
            let inside = next.len() - content.len() > column || content.starts_with("{{");
            if !(content.is_empty() || inside && goes_on(content)) {
                break;
            }
            end += 1 + next.len();
        }
        end
    }

    fn cut(&mut self, key: &'a str, range: Range<usize>) -> Scalar<'a> {
        self.at = range.end;
        Scalar { key, anchor: self.piece.offset(self.parent), value: self.piece.slice(range), fragile: false }
    }
}

/// The length of the string that `text` starts with, quotes included. YAML doubles a single quote
/// where PromQL puts a backslash.
pub fn quoted_length(text: &str, yaml: bool) -> Option<usize> {
    let (bytes, mut at) = (text.as_bytes(), 1);
    let quote = *bytes.first()?;
    let doubles = yaml && quote == b'\'';
    loop {
        at += memchr::memchr2(quote, b'\\', bytes.get(at..)?)?;
        at += match bytes[at] {
            b'\\' => 1 + usize::from(!doubles && quote != b'`'),
            _ if doubles && bytes.get(at + 1) == Some(&quote) => 2,
            _ => return Some(at + 1),
        };
    }
}

pub fn line(text: &str) -> &str {
    &text[..memchr::memchr2(b'\n', b'\r', text.as_bytes()).unwrap_or(text.len())]
}

/// The unquoted key that `text` starts with.
pub fn key(text: &str) -> Option<&str> {
    let length = text.bytes().position(|byte| !byte.is_ascii_alphanumeric() && !b"_-./".contains(&byte))?;
    let rest = text[length..].strip_prefix(':')?;
    (length > 0 && rest.chars().next().is_none_or(char::is_whitespace)).then(|| &text[..length])
}
