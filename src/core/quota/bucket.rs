//! The leaky bucket of a key's `rate`. Each request adds 1, and the bucket drains at the rate.

use std::time::Duration;

use crate::core::config::Rate;

#[derive(Clone, Copy, Default)]
pub(super) struct Bucket {
    level: f64,
    measured_at: Duration,
}

impl Bucket {
    pub fn level(&self, rate: Rate, now: Duration) -> f64 {
        (self.level - drained(rate, now.saturating_sub(self.measured_at))).max(0.0)
    }

    /// Adds `cost` if there is room for one request. If not, it returns the time until there is.
    pub fn take(&mut self, rate: Rate, cost: f64, now: Duration) -> Result<(), Duration> {
        let level = self.level(rate, now);
        let excess = level + 1.0 - f64::from(rate.burst);
        if excess > 0.0 {
            return Err(time_to_drain(rate, excess));
        }
        *self = Self { level: level + cost, measured_at: now };
        Ok(())
    }

    /// Adds requests that came at unknown times since the last measurement, or takes some back. They count as early
    /// as they could have come, so that the level is never overstated.
    pub fn add_past(&mut self, requests: f64) {
        self.level = (self.level + requests).max(0.0);
    }

    pub fn raise_to(&mut self, rate: Rate, level: f64, now: Duration) {
        *self = Self { level: self.level(rate, now).max(level.min(rate.burst.into())), measured_at: now };
    }

    /// A reload may have lowered the burst.
    pub fn fit(&mut self, rate: Rate) {
        self.level = self.level.min(rate.burst.into());
    }
}

pub(super) fn drained(rate: Rate, time: Duration) -> f64 {
    time.as_secs_f64() / seconds_each(rate)
}

pub(super) fn time_to_drain(rate: Rate, level: f64) -> Duration {
    Duration::try_from_secs_f64(level * seconds_each(rate)).unwrap_or(Duration::MAX)
}

fn seconds_each(rate: Rate) -> f64 {
    rate.per.as_secs_f64() / f64::from(rate.requests)
}
