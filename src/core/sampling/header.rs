//! Writes parameters and warnings as the values of a reply's headers, in the syntax of RFC 8941.

use std::fmt::Write;

use super::{Params, Warnings};
use crate::core::engine::Value;

/// The longest header of warnings. nginx gives all of a reply's headers 4 KiB.
const MAX_WARNING_BYTES: usize = 2000;

pub(super) fn params(params: &Params) -> String {
    let mut header = String::with_capacity(512);
    for (param, decision) in params.iter() {
        if let Some(item) = decision.effective.as_ref().and_then(item) {
            let separator = if header.is_empty() { "" } else { ", " };
            write!(header, "{separator}{param}={item};source={}", decision.source).unwrap_or_default();
        }
    }
    header
}

impl Warnings {
    /// Returns the warnings as an RFC 8941 list. When room runs short, their messages are left out first.
    pub fn header(&self) -> String {
        let mut warnings = Vec::new();
        let mut length = 0;
        for warning in self.iter() {
            let short = format!("{};field={}", <&str>::from(warning.code), string(&warning.field));
            let full = format!("{short};message={}", string(&warning.message));
            if let Some(text) = [full, short].into_iter().find(|text| length + text.len() < MAX_WARNING_BYTES)
            {
                length += text.len() + 2;
                warnings.push(text);
            }
        }
        warnings.join(", ")
    }
}

/// Returns a value as an RFC 8941 item. A number with more digits than that allows becomes a string, and is
/// never rounded.
fn item(value: &Value) -> Option<String> {
    if value.compound_text().is_some() {
        return None;
    }
    let text = value.json();
    let (whole, fraction) = text.trim_start_matches('-').split_once('.').unwrap_or((&text, ""));
    let fits = !text.contains('e')
        && whole.len() <= if fraction.is_empty() { 15 } else { 12 }
        && fraction.len() <= 3;
    match value {
        Value::Off => Some("none".into()),
        Value::Flag(flag) => Some(format!("?{}", u8::from(*flag))),
        Value::Integer(_) | Value::Number(_) => Some(if fits { text } else { string(&text) }),
        Value::Compound(_) => None,
    }
}

/// Returns text as an RFC 8941 string, with what that cannot hold percent-encoded.
fn string(text: &str) -> String {
    let mut out = String::from('"');
    for byte in text.bytes() {
        match byte {
            b' '..=b'~' if !b"\"\\%".contains(&byte) => out.push(byte.into()),
            _ => write!(out, "%{byte:02x}").unwrap_or_default(),
        }
    }
    out + "\""
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_never_rounded_to_fit_a_header() {
        let values = [
            Value::Number(0.2),
            Value::Number(-2.0),
            Value::Number(0.0005),
            Value::Number(1e-9),
            Value::Integer(1 << 60),
            Value::Off,
        ];
        assert_eq!(
            values.map(|value| item(&value).unwrap()),
            ["0.2", "-2.0", "\"0.0005\"", "\"1e-9\"", "\"1152921504606846976\"", "none"]
        );
    }

    #[test]
    fn a_clients_key_stays_text() {
        assert_eq!(string("a\r\nb\"é"), "\"a%0d%0ab%22%c3%a9\"");
    }
}
