//! A key's `tokens`: how many it may use in each period of the calendar.

use std::fmt;
use std::time::Duration;

use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Serialize};
use toml::Value;

use super::error::BuildError;
use super::located::Located;
use super::quantity::{comma_hint, time};

const MINUTE: u32 = 60;
const HOUR: u32 = 60 * MINUTE;
const DAY: u32 = 24 * HOUR;
const WEEK: u32 = 7 * DAY;
const NAMED: [(u32, &str); 5] = [(WEEK, "week"), (DAY, "day"), (HOUR, "hour"), (MINUTE, "min"), (1, "s")];
/// The Unix time of the first Monday.
const MONDAY: i64 = 4 * DAY as i64;
const MAX_PERIOD: u32 = 366 * DAY;
/// JSON's readers hold a count up to this exactly.
const MAX_TOKENS: u64 = 1_000_000_000_000_000;
const MAX_LIMITS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenLimit {
    pub tokens: u64,
    pub period: Period,
}

/// The length of a fixed window. Windows follow the calendar in UTC, so that all replicas have the same ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Seconds(u32),
    Month,
}

impl TokenLimit {
    /// Reads one limit, or a list of them.
    pub(super) fn build_all(raw: &Located<Value>) -> Result<Vec<Self>, BuildError> {
        let values = match raw.get_ref() {
            Value::Array(values) if !values.is_empty() => values.as_slice(),
            value => std::slice::from_ref(value),
        };
        if values.len() > MAX_LIMITS {
            return Err(BuildError::at(raw, format!("tokens takes at most {MAX_LIMITS} limits")));
        }
        let mut limits: Vec<Self> = Vec::new();
        for value in values {
            let refuse = |why| BuildError::at(raw, format!("{value} is no limit on tokens: {why}"));
            let limit = Self::parse(value.as_str().unwrap_or_default()).map_err(refuse)?;
            if let Some(other) = limits.iter().find(|other| other.period == limit.period) {
                return Err(BuildError::at(raw, format!("{other} and {limit} have one period; keep one")));
            }
            limits.push(limit);
        }
        Ok(limits)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let hint = || {
            let comma = comma_hint(text);
            format!(
                "write a whole number{comma}, and a period, like \"2000000/day\", \"50k/min\" or \"1500k/day\""
            )
        };
        let (tokens, period) = text.split_once('/').or_else(|| text.split_once(" per ")).ok_or_else(hint)?;
        Ok(Self { tokens: count(tokens).ok_or_else(hint)?, period: Period::parse(period)? })
    }
}

impl Period {
    fn parse(text: &str) -> Result<Self, &'static str> {
        const HINT: &str = "a period is min, hour, day, week, month, or whole seconds up to 366 days, like \"10s\" or \"6h\"";
        let text = text.trim().to_lowercase();
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit()).trim_start();
        let number = text[..text.len() - unit.len()].trim_end();
        match (number, unit) {
            (_, "m") => return Err("m could be minutes or months; write min or month"),
            ("" | "1", "month" | "mo") => return Ok(Self::Month),
            _ => {}
        }
        let implied_one = if number.is_empty() { "1" } else { "" };
        let length = time(&format!("{implied_one}{text}"), Duration::from_secs(1)).map_err(|_| HINT)?;
        match u32::try_from(length.as_secs()) {
            Ok(seconds @ ..=MAX_PERIOD) if length.subsec_nanos() == 0 => Ok(Self::Seconds(seconds)),
            _ => Err(HINT),
        }
    }

    /// Returns the end of the window that `time` is in.
    pub fn end_after(self, time: Timestamp) -> Timestamp {
        let end = match self {
            Self::Seconds(seconds) => {
                let origin = if seconds.is_multiple_of(WEEK) { MONDAY } else { 0 };
                let (now, length) = (time.as_second(), i64::from(seconds.max(1)));
                Timestamp::from_second(now - (now - origin).rem_euclid(length) + length)
            }
            Self::Month => {
                let first = Offset::UTC.to_datetime(time).date().first_of_month();
                first.checked_add(1.month()).and_then(|next| Offset::UTC.to_timestamp(next.at(0, 0, 0, 0)))
            }
        };
        end.unwrap_or(Timestamp::MAX)
    }
}

/// Parses `2000000`, `2_000_000`, `2000k` or `2M`.
fn count(text: &str) -> Option<u64> {
    let text = text.trim().replace('_', "");
    let (digits, factor) = match (text.strip_suffix(['k', 'K']), text.strip_suffix('M')) {
        (Some(digits), _) => (digits, 1000),
        (_, Some(digits)) => (digits, 1_000_000),
        _ => (text.as_str(), 1),
    };
    digits.parse::<u64>().ok()?.checked_mul(factor).filter(|count| (1..=MAX_TOKENS).contains(count))
}

impl fmt::Display for TokenLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.tokens, self.period)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Seconds(seconds) = *self else { return f.write_str("month") };
        let (unit, name) =
            NAMED.into_iter().find(|(unit, _)| seconds.is_multiple_of(*unit)).unwrap_or((1, "s"));
        match seconds / unit {
            1 => f.write_str(name),
            count if unit >= HOUR => write!(f, "{count} {name}s"),
            count => write!(f, "{count} {name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    #[test]
    fn a_limit_is_read_as_people_write_it_and_shown_so_that_it_reads_back() {
        for (text, shown) in [
            ("2000000/day", "2000000/day"),
            (" 2_000_000 / Day", "2000000/day"),
            ("2M per month", "2000000/month"),
            ("50k/minute", "50000/min"),
            ("5/7d", "5/week"),
            ("5/week", "5/week"),
            ("5/6h", "5/6 hours"),
            ("5/90s", "5/90 s"),
        ] {
            let limit = TokenLimit::parse(text).unwrap();
            assert_eq!((limit.to_string().as_str(), TokenLimit::parse(shown)), (shown, Ok(limit)));
        }
    }

    #[test]
    fn a_wrong_limit_is_an_error_that_names_it() {
        for (value, says) in [
            ("2000000", "2000000 is no limit on tokens: write a whole number, and a period"),
            ("'0/day'", "0/day"),
            ("'-5/day'", "-5/day"),
            ("'2m/day'", "2m/day"),
            ("'1.5/day'", "1.5/day"),
            ("'2,000/day'", "no comma"),
            ("'99999999999999999M/day'", "whole number"),
            ("['5/day', '5/fortnight']", "5/fortnight"),
            ("'5/m'", "minutes or months"),
            ("'5/3 months'", "a period is"),
            ("'5/1500ms'", "a period is"),
            ("'5/400d'", "a period is"),
            ("'5/'", "a period is"),
            ("[]", "[] is no limit"),
            ("['5/day', '6/24h']", "5/day and 6/day have one period"),
        ] {
            let error = parse(&format!("[keys.k]\nsecrets = ['env:K']\ntokens = {value}")).unwrap_err();
            assert!(error.message.contains(says), "{value}: {}", error.message);
            assert!(error.to_string().contains("gateway.toml:3:"), "{error}");
        }
    }

    #[test]
    fn windows_follow_the_calendar_in_utc() {
        for (period, time, end) in [
            ("min", "2024-02-28T10:20:30.5Z", "2024-02-28T10:21:00Z"),
            ("day", "2024-02-28T23:59:59.999Z", "2024-02-29T00:00:00Z"),
            ("day", "2024-02-29T00:00:00Z", "2024-03-01T00:00:00Z"),
            ("week", "2024-02-28T10:00:00Z", "2024-03-04T00:00:00Z"),
            ("month", "2024-01-31T10:00:00Z", "2024-02-01T00:00:00Z"),
            ("month", "2024-12-01T00:00:00Z", "2025-01-01T00:00:00Z"),
        ] {
            assert_eq!(Period::parse(period).unwrap().end_after(time.parse().unwrap()).to_string(), end);
        }
    }
}
