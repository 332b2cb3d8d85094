//! How long to wait before a request is tried again: exponential backoff with jitter, as OTLP asks.

use std::time::Duration;

use http::{HeaderMap, header};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// A server's mistake must not stop its client for days.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

/// Returns the wait after `retries` retries have failed too. `random` is between 0 and 1.
///
/// The jitter comes on top of `retry_after`, or all replicas would return at the same moment.
pub fn delay(retries: u32, retry_after: Option<Duration>, random: f64) -> Duration {
    let half = FIRST_DELAY.saturating_mul(2u32.saturating_pow(retries)).min(MAX_DELAY) / 2;
    half.max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER)) + half.mul_f64(random)
}

/// Reads `Retry-After`, which holds seconds or a date.
pub fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => DateTimeParser::new().parse_timestamp(text).ok()?.duration_since(now).try_into().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_a_bound_and_is_never_shorter_than_the_server_asks() {
        for (retries, asked, shortest, longest) in [
            (0, None, 0.5, 1.0),
            (3, None, 4.0, 8.0),
            (u32::MAX, None, 15.0, 30.0),
            (0, Some(30), 30.0, 30.5),
            (3, Some(0), 4.0, 8.0),
            (0, Some(u64::MAX), 600.0, 600.5),
        ] {
            let waits = [0.0, 1.0].map(|random| delay(retries, asked.map(Duration::from_secs), random));
            assert_eq!(waits, [shortest, longest].map(Duration::from_secs_f64), "{retries} {asked:?}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_that_lies_ahead() {
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        for (text, seconds) in [
            ("30", Some(30)),
            ("Thu, 01 Jan 2026 00:02:00 GMT", Some(120)),
            ("Wed, 31 Dec 2025 23:00:00 GMT", None),
            ("-1", None),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([(header::RETRY_AFTER, text.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{text}");
        }
    }
}
