//! How much one key may ask for.

use std::time::Duration;

use toml::Spanned;

use super::error::Fault;
use super::file;
use super::limits::count;
use super::quantity::time;
use super::read::optional;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quota {
    /// Requests open at once.
    pub concurrency: Option<u32>,
    pub rate: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub requests: u32,
    pub per: Duration,
    /// Requests that may come together after a pause.
    pub burst: u32,
}

impl Quota {
    pub(super) fn build(given: &file::Key) -> Result<Self, Fault> {
        let (rate, burst) = (optional(&given.rate, rate)?, count(&given.burst)?);
        let lone =
            |burst: &Spanned<i64>| Err(Fault::at(burst, "burst goes with a rate, like rate = \"600/min\""));
        given.burst.as_ref().filter(|_| rate.is_none()).map_or(Ok(()), lone)?;
        Ok(Self {
            concurrency: count(&given.concurrency)?,
            rate: rate.map(|(requests, per)| Rate { requests, per, burst: burst.unwrap_or(requests) }),
        })
    }
}

/// `"10/s"`, `"600 per minute"`, `"5/10s"`.
fn rate(text: &str) -> Result<(u32, Duration), String> {
    let read = || {
        let (requests, per) = text.split_once('/').or_else(|| text.split_once(" per "))?;
        let requests = requests.trim().parse().ok().filter(|requests| *requests > 0)?;
        let one = if per.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        Some((requests, time(&format!("{one}{per}"), Duration::from_millis(1)).ok()?))
    };
    read()
        .ok_or("write a whole number of requests and a time, like \"10/s\", \"600/min\" or \"5/10s\"".into())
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
