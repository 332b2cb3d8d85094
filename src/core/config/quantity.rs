//! Parses times and sizes as people write them.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::{Span, SpanRelativeTo};
use serde::{Deserialize, Deserializer, de};
use toml::Value;

use super::located::Located;

pub(super) type RawTime = Located<RawQuantity>;
pub(super) type RawSize = Located<RawBytes>;

// A bare number is read into this too, so that its error can say which unit it lacks.
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct RawQuantity(String);

// For a size, a bare number is valid: it counts bytes.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct RawBytes(
    #[cfg_attr(test, schemars(schema_with = "super::schema::string_or_integer"))] RawQuantity,
);

/// A text that is not a time or a size within its limits. The message says what to write.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct BadQuantity(String);

/// An instant this far ahead cannot overflow.
const MAX_TIME: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Parses a time such as `"5s"`, `"5 s"`, `"1m30s"`, `"250ms"` or `"180d"`.
pub fn time(text: &str, min: Duration) -> Result<Duration, BadQuantity> {
    if let Some(time) = duration(text)
        && (min..=MAX_TIME).contains(&time)
    {
        return Ok(time);
    }
    let at_least = if min.is_zero() { String::new() } else { format!(" of at least {min:?}") };
    Err(BadQuantity(format!(
        "write a time{at_least}, with its unit{}, like \"5s\", \"1m30s\" or \"12h\"",
        comma_hint(text)
    )))
}

fn duration(text: &str) -> Option<Duration> {
    let span: Span = normalize(text)?.parse().ok()?;
    span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

/// Parses a [`time`], or `"off"` as `None`.
pub fn time_or_off(text: &str, min: Duration) -> Result<Option<Duration>, BadQuantity> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    time(text, min).map(Some).map_err(|hint| BadQuantity(format!("{hint}, or \"off\"")))
}

/// Parses a size such as `"64MiB"` or `"1 GB"`, or a number of bytes.
pub fn size(text: &str, min: u64, max: u64) -> Result<u64, BadQuantity> {
    let bytes = normalize(text).and_then(|text| text.parse::<ByteSize>().ok()).map(|size| size.as_u64());
    let hint = match bytes {
        Some(bytes) if bytes > max => format!("write a size of at most {}", Size(max)),
        Some(bytes) if bytes >= min => return Ok(bytes),
        _ => format!("write a size of at least {}{}, like \"64MiB\"", Size(min), comma_hint(text)),
    };
    Err(BadQuantity(hint))
}

/// Lowers the case and collapses white space. It returns `None` for a text with a comma, because "1,500 ms" is one
/// thing in London and another in Paris.
fn normalize(text: &str) -> Option<String> {
    if text.contains(',') {
        return None;
    }
    Some(text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase())
}

pub(super) fn comma_hint(text: &str) -> &'static str {
    if text.contains(',') { " and no comma" } else { "" }
}

/// A number of bytes, which is displayed exactly, in the largest unit that divides it.
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
        let (unit, name) =
            units.into_iter().find(|(unit, _)| self.0.is_multiple_of(*unit)).unwrap_or((1, "bytes"));
        write!(f, "{} {name}", self.0 / unit)
    }
}

impl AsRef<str> for RawQuantity {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for RawBytes {
    fn as_ref(&self) -> &str {
        self.0.as_ref()
    }
}

impl<'de> Deserialize<'de> for RawQuantity {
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
            assert!(
                time(vague, Duration::from_millis(2)).unwrap_err().to_string().contains("at least 2ms"),
                "{vague}"
            );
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
            assert!(size(vague).unwrap_err().to_string().contains("at least 1 KiB"), "{vague}");
        }
        assert_eq!(size("2GiB").unwrap_err().to_string(), "write a size of at most 1 GiB");
    }
}
