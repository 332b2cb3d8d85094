//! The metrics that the console plots, read as a scrape reads them, so that a request pays nothing for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use prometheus::core::Collector;
use prometheus::proto::Metric;
use serde::{Serialize, Serializer};

use super::{Metrics, SECONDS};

/// Counters since the start, or what they grew by in some time.
#[derive(Clone, Default)]
pub struct Reading {
    pub totals: Totals,
    /// The backends are keyed by pool and name.
    pub backends: BTreeMap<Arc<(String, String)>, Counts>,
}

#[derive(Clone, Default, Serialize)]
pub struct Totals {
    pub outcomes: BTreeMap<String, u64>,
    pub ttft: Buckets,
    pub duration: Buckets,
    pub queue_time: Buckets,
    /// This is a gauge: over some time, it is the highest value that was read.
    pub queued: u64,
}

/// One backend's counters, all in prompt tokens, and its open requests.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub queries: u64,
    pub hits: u64,
    pub predicted: u64,
    pub unreported: u64,
    pub engine_queries: u64,
    pub engine_hits: u64,
    /// This is a gauge, like [`Totals::queued`].
    pub in_flight: u64,
}

/// How many times were at most each of `SECONDS`, and how many there were.
#[derive(Clone, Copy, Default)]
pub struct Buckets([u64; SECONDS.len() + 1]);

impl Metrics {
    pub fn read(&self) -> Reading {
        let Reading { mut totals, mut backends } = Reading::default();
        let mut by_backend = |of: &dyn Collector, field: fn(&mut Counts) -> &mut u64| {
            for_each_series(of, |series| {
                let name = (label(series, "pool"), label(series, "backend"));
                *field(backends.entry(name.into()).or_default()) += value(series);
            });
        };
        by_backend(&self.cache.families.hits, |counts| &mut counts.hits);
        by_backend(&self.cache.families.predicted, |counts| &mut counts.predicted);
        by_backend(&self.cache.families.queries, |counts| &mut counts.queries);
        by_backend(&self.cache.families.unreported, |counts| &mut counts.unreported);
        by_backend(&self.engine_hits, |counts| &mut counts.engine_hits);
        by_backend(&self.engine_queries, |counts| &mut counts.engine_queries);
        by_backend(&self.in_flight, |counts| &mut counts.in_flight);
        for_each_series(&self.requests, |series| {
            *totals.outcomes.entry(label(series, "outcome")).or_default() += value(series);
        });
        for_each_series(&self.ttft, |series| totals.ttft.add(series));
        for_each_series(&self.duration, |series| totals.duration.add(series));
        for_each_series(&self.queue, |series| totals.queue_time.add(series));
        totals.queued = self.queue_requests.get().max(0) as u64;
        Reading { totals, backends }
    }
}

/// How two values of a counter are combined, and how two values of a gauge are.
type CombineRule = (fn(u64, u64) -> u64, fn(u64, u64) -> u64);
/// A counter that fell has started again, as those of a backend do that left and came back.
const SINCE: CombineRule = (|now, before| now.checked_sub(before).unwrap_or(now), |now, _| now);
const PLUS: CombineRule = (u64::saturating_add, u64::max);

impl Reading {
    pub fn since(&self, before: &Self) -> Self {
        let mut growth = self.clone();
        growth.totals.combine(&before.totals, SINCE);
        for (name, counts) in &mut growth.backends {
            counts.combine(&before.backends.get(name).copied().unwrap_or_default(), SINCE);
        }
        growth
    }
}

impl Totals {
    /// Adds those of a later time.
    pub fn extend(&mut self, later: &Self) {
        self.combine(later, PLUS);
    }

    fn combine(&mut self, other: &Self, (counter, gauge): CombineRule) {
        for (outcome, count) in &other.outcomes {
            let own = self.outcomes.entry(outcome.clone()).or_default();
            *own = counter(*own, *count);
        }
        for (own, other) in [
            (&mut self.ttft, other.ttft),
            (&mut self.duration, other.duration),
            (&mut self.queue_time, other.queue_time),
        ] {
            for (own, other) in own.0.iter_mut().zip(other.0) {
                *own = counter(*own, other);
            }
        }
        self.queued = gauge(self.queued, other.queued);
    }
}

impl Counts {
    /// Adds those of a later time.
    pub fn extend(&mut self, later: &Self) {
        self.combine(later, PLUS);
    }

    /// Adds another backend's, of the same time.
    pub fn plus(mut self, other: &Self) -> Self {
        self.combine(other, (u64::saturating_add, u64::saturating_add));
        self
    }

    fn combine(&mut self, other: &Self, (counter, gauge): CombineRule) {
        *self = Self {
            queries: counter(self.queries, other.queries),
            hits: counter(self.hits, other.hits),
            predicted: counter(self.predicted, other.predicted),
            unreported: counter(self.unreported, other.unreported),
            engine_queries: counter(self.engine_queries, other.engine_queries),
            engine_hits: counter(self.engine_hits, other.engine_hits),
            in_flight: gauge(self.in_flight, other.in_flight),
        };
    }
}

impl Buckets {
    fn add(&mut self, series: &Metric) {
        let histogram = series.get_histogram();
        let counts = histogram.get_bucket().iter().map(|bucket| bucket.cumulative_count());
        for (own, count) in self.0.iter_mut().zip(counts.chain([histogram.get_sample_count()])) {
            *own += count;
        }
    }

    /// Returns the first bound that this share of the times is within. `None` past the last.
    fn bound(&self, share: f64) -> Option<f64> {
        let wanted = share * self.0[SECONDS.len()] as f64;
        SECONDS.into_iter().zip(self.0).find(|(_, count)| *count as f64 >= wanted).map(|(bound, _)| bound)
    }
}

impl Serialize for Buckets {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [p50, p95, p99] = [0.5, 0.95, 0.99].map(|share| self.bound(share));
        let count = self.0[SECONDS.len()];
        (count > 0)
            .then(|| serde_json::json!({"count": count, "p50": p50, "p95": p95, "p99": p99}))
            .serialize(serializer)
    }
}

fn for_each_series(collector: &dyn Collector, visit: impl FnMut(&Metric)) {
    collector.collect().iter().flat_map(|family| family.get_metric()).for_each(visit);
}

fn label(series: &Metric, name: &str) -> String {
    series.get_label().iter().find(|label| label.name() == name).map_or("", |label| label.value()).to_owned()
}

/// A series is a counter or a gauge, and the other reads 0.
fn value(series: &Metric) -> u64 {
    (series.get_counter().get_value() + series.get_gauge().get_value()) as u64
}
