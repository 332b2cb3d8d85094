//! What one run of one replica has used of a key's limits. This is the form in which it is stored and exchanged.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::config::Period;

/// The id of one run of a gateway, from its start to its stop.
pub type RunId = Arc<str>;

/// Only its own run changes a share, and raises `version` when it does. So copies can be passed on in any order and
/// any number of times, and the highest version is right: the shares of all runs are a grow-only counter (a CRDT).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunShare {
    pub version: u64,
    pub(super) tallies: Vec<Tally>,
    /// The tokens that are held for its open requests.
    pub(super) reserved: u64,
    /// The requests that it has ever counted against the rate.
    pub(super) requests: u64,
    /// The level of the key's bucket as the run last saw it, and when that was.
    pub(super) level: f64,
    pub(super) level_at: Timestamp,
}

/// The tokens used in one window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Tally {
    period: Period,
    end: Timestamp,
    tokens: u64,
}

impl RunShare {
    pub(super) fn used(&self, period: Period, now: Timestamp) -> u64 {
        let current = self.tallies.iter().filter(|tally| tally.counts_in(period, now));
        current.map(|tally| tally.tokens).fold(0, u64::saturating_add)
    }

    pub(super) fn add(&mut self, period: Period, tokens: u64, now: Timestamp) {
        self.tallies.retain(|tally| now < tally.end);
        match self.tallies.iter_mut().find(|tally| tally.counts_in(period, now)) {
            Some(tally) => tally.tokens = tally.tokens.saturating_add(tokens),
            None => self.tallies.push(Tally { period, end: period.end_after(now), tokens }),
        }
    }

    /// Returns the end of the last window in which its tokens count, unless all are over.
    pub(super) fn counts_until(&self, now: Timestamp) -> Option<Timestamp> {
        self.tallies.iter().map(|tally| tally.end).filter(|&end| now < end).max()
    }

    pub(super) fn largest_tally(&self) -> u64 {
        self.tallies.iter().map(|tally| tally.tokens).max().unwrap_or(0)
    }
}

impl Tally {
    /// A clock may be a little ahead of ours, so the next window counts too. One beyond that does not count yet, but is
    /// kept, since the wrong clock may be ours.
    fn counts_in(&self, period: Period, now: Timestamp) -> bool {
        self.period == period && now < self.end && self.end <= period.end_after(period.end_after(now))
    }
}
