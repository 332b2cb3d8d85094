//! The `x-ratelimit-*` headers, in OpenAI's form.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use crate::core::quota::Headroom;

type Names = [&'static str; 3];

pub const REQUESTS: Names =
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"];
pub const TOKENS: Names =
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"];

pub fn insert(headers: &mut HeaderMap, [limit, remaining, reset]: Names, headroom: Option<Headroom>) {
    let Some(headroom) = headroom else { return };
    headers.insert(limit, headroom.limit.into());
    headers.insert(remaining, headroom.remaining.into());
    if let Ok(value) = HeaderValue::try_from(go_duration(headroom.reset)) {
        headers.insert(reset, value);
    }
}

/// Writes a time as Go does, rounded up to the millisecond below a second, and else to the second.
fn go_duration(time: Duration) -> String {
    let millis = time.as_nanos().div_ceil(1_000_000);
    let seconds = millis.div_ceil(1000);
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        _ if (1..1000).contains(&millis) => format!("{millis}ms"),
        (0, 0, seconds) => format!("{seconds}s"),
        (0, minutes, seconds) => format!("{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_is_written_as_openai_writes_it_and_is_never_early() {
        let written = [0, 1, 999_001, 1_000_001, 360_000_000, 86_399_500_000]
            .map(|micros| go_duration(Duration::from_micros(micros)));
        assert_eq!(written, ["0s", "1ms", "1s", "2s", "6m0s", "24h0m0s"]);
    }
}
