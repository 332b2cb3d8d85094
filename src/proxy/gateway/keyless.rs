//! Bounds what callers without a valid key can leave behind: records, spans and open connections.

use std::sync::Mutex;
use std::time::Duration;

use http::request::Parts;
use tokio::time::Instant;

use super::cors;
use crate::core::config::Config;
use crate::core::request::Caller;
use crate::core::sync::lock;
use crate::proxy::net::AfterKeyless;

/// So many requests in a row get records, which is enough to find a client with a wrong key.
const BURST: u32 = 100;
/// After the burst, one request in this time does.
const INTERVAL: Duration = Duration::from_secs(10);

/// One rate limit for all such callers, since an address costs nothing and is often a proxy's.
/// It is the generic cell rate algorithm, which needs only the time at which the whole burst will be back.
pub struct KeylessLimiter(Mutex<Instant>);

/// How a request goes into the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// It has a valid key, or needs none.
    Admitted,
    /// It has no valid key, and gets a record.
    Keyless,
    /// It has no valid key and is past the rate, so it is only counted.
    Counted,
}

impl KeylessLimiter {
    pub fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    /// A request that leaves no record anyway, which is a health check, uses none of the rate.
    pub fn judge(&self, config: &Config, head: &Parts, leaves_record: bool) -> Standing {
        if Caller::authenticate(config, head).is_ok() {
            Standing::Admitted
        } else if !leaves_record || self.admits(Instant::now()) {
            Standing::Keyless
        } else {
            Standing::Counted
        }
    }

    fn admits(&self, now: Instant) -> bool {
        let mut full_at = lock(&self.0);
        let next = now.max(*full_at) + INTERVAL;
        let is_within_rate = next <= now + INTERVAL * BURST;
        if is_within_rate {
            *full_at = next;
        }
        is_within_rate
    }
}

impl Standing {
    /// Returns what becomes of the request's connection, if it had no valid key.
    pub fn connection(self, config: &Config, head: &Parts) -> Option<AfterKeyless> {
        match self {
            Self::Admitted => None,
            // A browser is about to send its key on this connection.
            Self::Keyless if cors::is_preflight(config, head) => Some(AfterKeyless::Keep),
            Self::Keyless => Some(AfterKeyless::CloseUnlessKeyed),
            Self::Counted => Some(AfterKeyless::Close),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_recorded_then_a_trickle_and_a_long_pause_earns_only_the_burst() {
        let limiter = KeylessLimiter::new();
        let start = Instant::now();
        let admitted =
            |seconds| (0..1000).filter(|_| limiter.admits(start + Duration::from_secs(seconds))).count();
        assert_eq!([0, 9, 10, 45, 86_400].map(admitted), [100, 0, 1, 3, 100]);
    }
}
