//! The limits on one key's requests.

use std::time::Duration;

use super::error::BuildError;
use super::quantity::time;
use super::raw::RawKey;
use super::read::{parse_optional, positive_count};

/// A key's limits. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quota {
    /// The most requests that may be open at once.
    pub concurrency: Option<u32>,
    pub rate: Option<Rate>,
}

/// A token bucket that holds `burst` tokens, and gains `requests` of them in each `per`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub requests: u32,
    pub per: Duration,
    pub burst: u32,
}

impl Quota {
    pub(super) fn build(raw: &RawKey) -> Result<Self, BuildError> {
        let rate = parse_optional(&raw.rate, rate)?;
        let burst = positive_count(&raw.burst)?;
        if let Some(burst) = &raw.burst
            && rate.is_none()
        {
            return Err(BuildError::at(burst, "burst goes with a rate, like rate = \"600/min\""));
        }
        Ok(Self {
            concurrency: positive_count(&raw.concurrency)?,
            rate: rate.map(|(requests, per)| Rate { requests, per, burst: burst.unwrap_or(requests) }),
        })
    }
}

/// Parses a rate such as `"10/s"`, `"600 per minute"` or `"5/10s"`.
fn rate(text: &str) -> Result<(u32, Duration), &'static str> {
    const HINT: &str = "write a whole number of requests and a time, like \"10/s\", \"600/min\" or \"5/10s\"";
    let (requests, per) = text.split_once('/').or_else(|| text.split_once(" per ")).ok_or(HINT)?;
    let implied_one = if per.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
    let per = time(&format!("{implied_one}{per}"), Duration::from_millis(1)).map_err(|_| HINT)?;
    match requests.trim().parse() {
        Ok(requests) if requests > 0 => Ok((requests, per)),
        _ => Err(HINT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_read_as_people_write_it_or_refused() {
        for (text, requests, seconds) in [
            ("10/s", 10, 1),
            ("600 / min", 600, 60),
            ("600 per minute", 600, 60),
            ("5/10s", 5, 10),
            ("9/day", 9, 86_400),
        ] {
            assert_eq!(rate(text), Ok((requests, Duration::from_secs(seconds))), "{text}");
        }
        for vague in ["10", "0/s", "1.000/min", "1,000/min", "10/", "10/0s", "10/month"] {
            assert!(rate(vague).is_err(), "{vague}");
        }
    }
}
