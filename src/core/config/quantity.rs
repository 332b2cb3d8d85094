//! Times and sizes as people write them.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::{Span, SpanRelativeTo};
use serde::{Deserialize, Deserializer, de};
use toml::{Spanned, Value};

/// A time or a size at its place in the file.
pub type Amount = Spanned<Spelling>;

/// A bare number gets this far too, so that its error can say which unit it lacks.
pub struct Spelling(String);

/// An instant that far ahead cannot overflow.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

/// `"5s"`, `"5 s"`, `"1m30s"`, `"250ms"`, `"180d"`.
pub fn time(text: &str, least: Duration) -> Result<Duration, String> {
    let span = plain(text).and_then(|text| text.parse::<Span>().ok());
    let time = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let time = time.and_then(|time| Duration::try_from(time).ok());
    time.filter(|time| (least..=LONGEST).contains(time)).ok_or_else(|| {
        let least = if least.is_zero() { String::new() } else { format!(" of at least {least:?}") };
        format!("write a time{least}, with its unit{}, like \"5s\", \"1m30s\" or \"12h\"", no_comma(text))
    })
}

/// As [`time`], or `"off"`.
pub fn time_or_off(text: &str, least: Duration) -> Result<Option<Duration>, String> {
    match text.trim().eq_ignore_ascii_case("off") {
        true => Ok(None),
        false => time(text, least).map(Some).map_err(|hint| format!("{hint}, or \"off\"")),
    }
}

/// `"64MiB"`, `"1 GB"`, or a number of bytes.
pub fn size(text: &str, least: u64, most: u64) -> Result<u64, String> {
    let bytes = plain(text).and_then(|text| text.parse::<ByteSize>().ok()).map(|size| size.as_u64());
    match bytes.filter(|bytes| *bytes >= least) {
        Some(bytes) if bytes <= most => Ok(bytes),
        Some(_) => Err(format!("write a size of at most {}", Size(most))),
        None => Err(format!("write a size of at least {}{}, like \"64MiB\"", Size(least), no_comma(text))),
    }
}

/// Shows a number of bytes exactly, in the largest unit that divides it.
pub struct Size(pub u64);

/// `None` with a comma: "1,500 ms" is one thing in London and another in Paris.
fn plain(text: &str) -> Option<String> {
    (!text.contains(',')).then(|| text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase())
}

fn no_comma(text: &str) -> &'static str {
    if text.contains(',') { " and no comma" } else { "" }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
        let (unit, name) =
            units.into_iter().find(|(unit, _)| self.0.is_multiple_of(*unit)).unwrap_or((1, "bytes"));
        write!(f, "{} {name}", self.0 / unit)
    }
}

impl AsRef<str> for Spelling {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Spelling {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self(text)),
            number @ (Value::Integer(_) | Value::Float(_)) => Ok(Self(number.to_string())),
            _ => Err(de::Error::custom("write a time or a size in quotes, like \"5s\" or \"64MiB\"")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_people_write_it_or_refused() {
        for (text, millis) in [
            ("5s", 5000),
            (" 5 s ", 5000),
            ("5\u{a0}S", 5000),
            ("5 seconds", 5000),
            ("1m30s", 90_000),
            ("1 min 30 s", 90_000),
            ("1.5s", 1500),
            ("250ms", 250),
            ("2d", 172_800_000),
        ] {
            assert_eq!(time(text, Duration::ZERO), Ok(Duration::from_millis(millis)), "{text}");
        }
        for vague in ["5", "", "1,500ms", "-1s", "6 months", "99999999h", "1ms", "off"] {
            assert!(time(vague, Duration::from_millis(2)).unwrap_err().contains("at least 2ms"), "{vague}");
        }
        assert_eq!(time_or_off("Off", Duration::ZERO), Ok(None));
    }

    #[test]
    fn a_size_is_read_as_people_write_it_or_refused() {
        let size = |text| size(text, 1024, 1 << 30);
        for (text, bytes) in [
            ("64MiB", 64 << 20),
            ("64 mib", 64 << 20),
            ("64Mi", 64 << 20),
            ("1 GB", 1_000_000_000),
            ("2048", 2048),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for vague in ["64", "1,5 MB", "-1MiB", "big", ""] {
            assert!(size(vague).unwrap_err().contains("at least 1 KiB"), "{vague}");
        }
        assert_eq!(size("2GiB").unwrap_err(), "write a size of at most 1 GiB");
    }
}
