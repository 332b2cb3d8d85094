//! Counts the requests without a valid key that get no record of their own, until the writer puts them in one line.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::chain::{EntryJson, InternalEntry};
use crate::core::record::Time;
use crate::core::sync::lock;

/// A summary is written at this age, so a flood of any size costs one line in this time.
pub const SUMMARY_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct KeylessCounter(Mutex<Option<KeylessSummary>>);

/// It holds nothing that a caller chose.
pub struct KeylessSummary {
    began: Instant,
    since: Time,
    requests: u64,
    /// The keys are the few statuses that the gateway itself gives such a request.
    statuses: BTreeMap<u16, u64>,
}

impl KeylessCounter {
    /// Counts a request that arrived at `time`. It has no `status` if its client left first.
    pub fn count(&self, time: Time, status: Option<u16>) {
        let mut pending = lock(&self.0);
        let summary = pending.get_or_insert_with(|| KeylessSummary {
            began: Instant::now(),
            since: time,
            requests: 0,
            statuses: BTreeMap::new(),
        });
        summary.requests += 1;
        if let Some(status) = status {
            *summary.statuses.entry(status).or_default() += 1;
        }
    }

    /// Takes the counts so far, if the first of them is at least `age` old.
    pub fn take(&self, age: Duration) -> Option<KeylessSummary> {
        lock(&self.0).take_if(|summary| summary.began.elapsed() >= age)
    }

    /// Takes back counts whose line did not reach the disk, so that a later line has them.
    pub fn put_back(&self, mut summary: KeylessSummary) {
        let mut pending = lock(&self.0);
        if let Some(later) = pending.take() {
            summary.requests += later.requests;
            for (status, count) in later.statuses {
                *summary.statuses.entry(status).or_default() += count;
            }
        }
        *pending = Some(summary);
    }
}

impl KeylessSummary {
    pub fn line(&self) -> EntryJson {
        EntryJson::new(&InternalEntry::Keyless {
            time: Time(Timestamp::now()),
            since: self.since,
            requests: self.requests,
            statuses: self.statuses.iter().map(|(status, count)| (status.to_string(), *count)).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn counts_that_were_put_back_join_the_later_ones() {
        let counter = KeylessCounter::default();
        counter.count(Time(Timestamp::UNIX_EPOCH), Some(401));
        assert!(counter.take(Duration::MAX).is_none());
        let unwritten = counter.take(Duration::ZERO).unwrap();
        for status in [Some(401), Some(204), None] {
            counter.count(Time(Timestamp::now()), status);
        }
        counter.put_back(unwritten);
        let line = counter.take(Duration::ZERO).unwrap().line().to_value();
        assert_eq!(line["since"], "1970-01-01T00:00:00.000Z");
        assert_eq!((&line["requests"], &line["statuses"]), (&json!(4), &json!({"204": 1, "401": 2})));
        assert!(counter.take(Duration::ZERO).is_none());
    }
}
