//! How a backend's last few requests ended, which is what another backend is compared with.

use std::collections::VecDeque;
use std::time::Duration;

use super::FailureKind;

const MAX_RESULTS: usize = 16;
/// An older result says nothing of the backend as it is now.
const MAX_AGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RecentResults(VecDeque<(Duration, Result<Option<Duration>, FailureKind>)>);

/// How many requests have ended, and how many of those failed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub failed: u32,
    pub ended: u32,
}

impl RecentResults {
    pub fn push_success(&mut self, now: Duration, answered_in: Option<Duration>) {
        self.push(now, Ok(answered_in));
    }

    pub fn push_failure(&mut self, now: Duration, kind: FailureKind) {
        self.push(now, Err(kind));
    }

    pub fn last_failed(&self, now: Duration) -> bool {
        self.0.back().is_some_and(|(at, result)| result.is_err() && now < *at + MAX_AGE)
    }

    /// Counts the successes since a time, and the failures of this kind.
    pub fn tally(&self, kind: FailureKind, since: Duration) -> Tally {
        let results = self.0.iter().filter(|(at, _)| *at >= since).map(|(_, result)| result);
        let failed = results.clone().filter(|result| **result == Err(kind)).count() as u32;
        Tally { failed, ended: failed + results.filter(|result| result.is_ok()).count() as u32 }
    }

    pub fn answer_times(&self, now: Duration) -> impl Iterator<Item = Duration> {
        self.0.iter().filter(move |(at, _)| now < *at + MAX_AGE).filter_map(|(_, result)| result.ok()?)
    }

    fn push(&mut self, now: Duration, result: Result<Option<Duration>, FailureKind>) {
        if self.0.len() == MAX_RESULTS {
            self.0.pop_front();
        }
        self.0.push_back((now, result));
    }
}
