//! How often something has happened lately.

use std::time::Duration;

/// The time in which an event's weight falls to 1/e.
const WINDOW_SECONDS: f64 = 10.0;

/// An exponentially weighted rate. It counts time from its creation, so it is right from the first events on.
#[derive(Clone, Copy)]
pub struct EventRate {
    since: Duration,
    updated_at: Duration,
    weighted_count: f64,
}

impl EventRate {
    pub fn new(now: Duration) -> Self {
        Self { since: now, updated_at: now, weighted_count: 0.0 }
    }

    pub fn add(&mut self, now: Duration, count: u64) {
        self.weighted_count = self.weighted_count * decay(self.updated_at, now) + count as f64;
        self.updated_at = now;
    }

    pub fn per_second(&self, now: Duration) -> f64 {
        let weighted_seconds = WINDOW_SECONDS * (1.0 - decay(self.since, now));
        self.weighted_count * decay(self.updated_at, now) / weighted_seconds.max(0.1)
    }
}

fn decay(from: Duration, to: Duration) -> f64 {
    (-to.saturating_sub(from).as_secs_f64() / WINDOW_SECONDS).exp()
}
