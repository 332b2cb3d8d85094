//! The limits on one key's requests.

use std::fmt;
use std::time::Duration;

use super::error::BuildError;
use super::quantity::{time, time_or_off};
use super::raw::RawKey;
use super::read::{parse_optional, positive_count};
use super::{Period, TokenLimit};

const DEFAULT_MAX_WAITING: u32 = 256;

/// A key's limits. `None` is no limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    /// The most requests that may be open at once.
    pub concurrency: Option<u32>,
    /// Without it, a request over `concurrency` is refused at once.
    pub wait: Option<Wait>,
    pub rate: Option<Rate>,
    /// A request must fit all of these.
    pub tokens: Vec<TokenLimit>,
}

/// The bounds on a key's requests that wait for room under its `concurrency`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait {
    pub max_time: Duration,
    pub max_requests: u32,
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
            wait: Wait::build(raw)?,
            rate: rate.map(|(requests, per)| Rate { requests, per, burst: burst.unwrap_or(requests) }),
            tokens: raw.tokens.as_ref().map(TokenLimit::build_all).transpose()?.unwrap_or_default(),
        })
    }

    pub fn is_limited(&self) -> bool {
        self.concurrency.is_some() || self.rate.is_some() || !self.tokens.is_empty()
    }
}

impl Wait {
    fn build(raw: &RawKey) -> Result<Option<Self>, BuildError> {
        match (&raw.concurrency, &raw.max_wait, &raw.max_waiting) {
            (None, Some(wait), _) => {
                return Err(BuildError::at(wait, "max_wait goes with a limit, like concurrency = 8"));
            }
            (_, None, Some(waiting)) => {
                return Err(BuildError::at(waiting, "max_waiting goes with a time, like max_wait = \"30s\""));
            }
            _ => {}
        }
        let max_time = parse_optional(&raw.max_wait, |text| time_or_off(text, Duration::from_millis(1)))?;
        let max_requests = positive_count(&raw.max_waiting)?.unwrap_or(DEFAULT_MAX_WAITING);
        Ok(max_time.flatten().map(|max_time| Self { max_time, max_requests }))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match u32::try_from(self.per.as_secs()) {
            Ok(seconds) if self.per.subsec_nanos() == 0 => {
                write!(f, "{}/{}", self.requests, Period::Seconds(seconds))
            }
            _ => write!(f, "{}/{:?}", self.requests, self.per),
        }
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
    use crate::core::config::tests::parse;

    #[test]
    fn a_wait_needs_a_concurrency_and_its_bound_needs_a_wait() {
        for (keys, says) in [
            ("max_wait = '5s'", "max_wait goes with a limit"),
            ("concurrency = 1\nmax_waiting = 5", "max_waiting goes with a time"),
            ("concurrency = 1\nmax_wait = 5", "with its unit"),
            ("concurrency = 1\nmax_wait = '5s'\nmax_waiting = 0", "a whole number from 1"),
        ] {
            let error = parse(&format!("[keys.k]\nsecrets = ['env:K']\n{keys}")).unwrap_err();
            assert!(error.message.contains(says), "{error}");
        }
    }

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
