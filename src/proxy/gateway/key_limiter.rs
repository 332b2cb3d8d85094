//! Holds each key to its concurrency and its rate. The counts go by the key's name, so they outlast a reload.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::core::config::{Config, Quota};
use crate::core::engine::{Cause, Failure};
use crate::core::request::Caller;
use crate::core::sync::lock;

#[derive(Default)]
pub struct KeyLimiter(Mutex<HashMap<String, KeyUsage>>);

/// It counts as one of a key's open requests until it is dropped.
pub struct Permit {
    open_requests: Arc<AtomicU32>,
}

/// A key's open requests, and a leaky bucket for its rate. Each request adds 1 to the bucket, which drains at the rate
/// and holds at most the burst.
struct KeyUsage {
    open_requests: Arc<AtomicU32>,
    bucket_level: f64,
    measured_at: Instant,
}

impl KeyLimiter {
    /// Returns no permit for a caller without limits. Unless it `needs_seat`, only its rate holds it back.
    pub fn acquire(&self, caller: Caller, needs_seat: bool) -> Result<Option<Permit>, Failure> {
        let (Some(name), Some(key)) = (caller.name, caller.key) else { return Ok(None) };
        if key.quota == Quota::default() {
            return Ok(None);
        }
        let mut keys = lock(&self.0);
        let now = Instant::now();
        let usage = match keys.get_mut(name) {
            Some(usage) => usage,
            None => keys.entry(name.to_owned()).or_insert(KeyUsage::new(now)),
        };
        let concurrency = if needs_seat { key.quota.concurrency } else { None };
        usage.acquire(&Quota { concurrency, ..key.quota }, now).map(Some)
    }

    /// Forgets the keys that `config` does not have.
    pub fn retain_keys_of(&self, config: &Config) {
        lock(&self.0).retain(|name, _| config.keys.contains_key(name));
    }
}

impl KeyUsage {
    fn new(now: Instant) -> Self {
        Self { open_requests: Arc::default(), bucket_level: 0.0, measured_at: now }
    }

    /// A request that is refused costs nothing.
    fn acquire(&mut self, quota: &Quota, now: Instant) -> Result<Permit, Failure> {
        if let Some(limit) = quota.concurrency
            && self.open_requests.load(Ordering::Relaxed) >= limit
        {
            let message =
                format!("this key has reached its concurrency of {limit}; wait for a request to end");
            return Err(Failure::new(Cause::KeyConcurrency, message));
        }
        if let Some(rate) = quota.rate {
            let seconds_each = rate.per.as_secs_f64() / f64::from(rate.requests);
            let burst = f64::from(rate.burst);
            let drained = (now - self.measured_at).as_secs_f64() / seconds_each;
            // A reload may have lowered the burst.
            let level = (self.bucket_level.min(burst) - drained).max(0.0) + 1.0;
            if level > burst {
                let message = format!("this key has reached its rate of {} in {:?}", rate.requests, rate.per);
                let wait = Duration::from_secs_f64((level - burst) * seconds_each);
                return Err(Failure::new(Cause::KeyRate, message).retry_after(wait));
            }
            self.bucket_level = level;
            self.measured_at = now;
        }
        self.open_requests.fetch_add(1, Ordering::Relaxed);
        Ok(Permit { open_requests: self.open_requests.clone() })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.open_requests.fetch_sub(1, Ordering::Relaxed);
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
        let mut usage = KeyUsage::new(start);
        let mut wait = |second| {
            let taken = usage.acquire(&quota, start + Duration::from_secs(second));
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
        let mut usage = KeyUsage::new(now);
        let permit = usage.acquire(&quota, now);
        assert_eq!(usage.acquire(&quota, now).err().unwrap().cause, Cause::KeyConcurrency);
        drop(permit);
        assert!(usage.acquire(&quota, now).is_ok());
        assert_eq!(usage.acquire(&quota, now).err().unwrap().cause, Cause::KeyRate);
    }
}
