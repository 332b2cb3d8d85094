//! Holds each key to its concurrency and its rate. The counts go by the key's name, so they outlast a reload.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::Caller;
use crate::core::config::{Config, Quota};
use crate::core::engine::{Cause, Failure};

#[derive(Default)]
pub struct Seats(Mutex<HashMap<String, Tally>>);

/// One of a key's open requests, until it is dropped.
pub struct Seat {
    _counted: Arc<()>,
}

/// A leaky bucket, and the open requests.
struct Tally {
    /// Each seat holds a clone.
    open: Arc<()>,
    /// Requests that the rate had not yet made up for at `at`.
    owed: f64,
    at: Instant,
}

impl Seats {
    /// `None` for a caller without limits.
    pub fn take(&self, caller: Caller) -> Result<Option<Seat>, Failure> {
        let limited = caller.name.zip(caller.key).filter(|(_, key)| key.quota != Quota::default());
        let Some((name, key)) = limited else { return Ok(None) };
        let (mut tallies, now) = (self.lock(), Instant::now());
        match tallies.get_mut(name) {
            Some(tally) => tally,
            None => tallies.entry(name.to_owned()).or_insert(Tally::new(now)),
        }
        .take(&key.quota, now)
        .map(Some)
    }

    /// Forgets the keys that are gone.
    pub fn keep(&self, config: &Config) {
        self.lock().retain(|name, _| config.keys.contains_key(name));
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Tally>> {
        crate::core::sync::lock(&self.0)
    }
}

impl Tally {
    fn new(now: Instant) -> Self {
        Self { open: Arc::default(), owed: 0.0, at: now }
    }

    /// A request that is refused costs nothing.
    fn take(&mut self, quota: &Quota, now: Instant) -> Result<Seat, Failure> {
        if let Some(most) = quota.concurrency.filter(|most| Arc::strong_count(&self.open) > *most as usize) {
            let message =
                format!("this key has reached its concurrency of {most}; wait for a request to end");
            return Err(Failure::new(Cause::KeyConcurrency, message));
        }
        if let Some(rate) = quota.rate {
            let (each, burst) = (rate.per.as_secs_f64() / f64::from(rate.requests), f64::from(rate.burst));
            // A reload may have lowered the burst.
            let owed = (self.owed.min(burst) - (now - self.at).as_secs_f64() / each).max(0.0) + 1.0;
            if owed > burst {
                let message = format!("this key has reached its rate of {} in {:?}", rate.requests, rate.per);
                let wait = Duration::from_secs_f64((owed - burst) * each);
                return Err(Failure::new(Cause::KeyRate, message).retry_after(wait));
            }
            (self.owed, self.at) = (owed, now);
        }
        Ok(Seat { _counted: self.open.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    fn quota(keys: &str) -> Quota {
        parse(&format!("[keys.k]\nsecrets = ['env:K']\n{keys}")).unwrap().keys["k"].quota
    }

    #[test]
    fn a_burst_passes_and_then_the_rate_holds_and_the_wait_is_true() {
        let (quota, start) = (quota("rate = '6/min'\nburst = 3"), Instant::now());
        let mut tally = Tally::new(start);
        let mut wait = |second| {
            let taken = tally.take(&quota, start + Duration::from_secs(second));
            taken.err().and_then(|failure| failure.wait())
        };
        assert_eq!(
            [0, 0, 0, 0, 5, 10, 10].map(&mut wait),
            [None, None, None, Some(10), Some(5), None, Some(10)]
        );
        // A long pause earns no more than the burst.
        assert_eq!([1000; 4].map(&mut wait), [None, None, None, Some(10)]);
    }

    #[test]
    fn a_request_over_the_concurrency_uses_none_of_the_rate() {
        let (quota, now) = (quota("rate = '2/h'\nconcurrency = 1"), Instant::now());
        let mut tally = Tally::new(now);
        let seat = tally.take(&quota, now);
        assert_eq!(tally.take(&quota, now).err().unwrap().cause, Cause::KeyConcurrency);
        drop(seat);
        assert!(tally.take(&quota, now).is_ok());
        assert_eq!(tally.take(&quota, now).err().unwrap().cause, Cause::KeyRate);
    }
}
