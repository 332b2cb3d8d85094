//! Reads the metrics that the console plots as a scrape would, so that a request pays nothing for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use prometheus::core::Collector;
use prometheus::proto::Metric;
use serde::{Serialize, Serializer};

use super::{KeyCounts, LATENCY_BOUNDS, Metrics};

/// The values of the counters since the start, or what they grew by in some time.
#[derive(Clone, Default)]
pub struct MetricsSnapshot {
    pub totals: GatewayTotals,
    /// The backends are keyed by pool and name.
    pub backends: BTreeMap<Arc<(String, String)>, BackendCounts>,
    pub keys: BTreeMap<Arc<str>, KeyCounts>,
}

/// The metrics that are not kept by backend.
#[derive(Clone, Default, Serialize)]
pub struct GatewayTotals {
    pub outcomes: BTreeMap<String, u64>,
    pub ttft: LatencyBuckets,
    pub duration: LatencyBuckets,
    pub queue_time: LatencyBuckets,
    /// This is a gauge: over some time, it is the highest value that was read.
    pub queued: u64,
}

/// One backend's counters, all in prompt tokens, and its open requests.
#[derive(Clone, Copy, Default, Serialize)]
pub struct BackendCounts {
    pub queries: u64,
    pub hits: u64,
    pub predicted: u64,
    pub unreported: u64,
    pub engine_queries: u64,
    pub engine_hits: u64,
    /// This is a gauge, like [`GatewayTotals::queued`].
    pub in_flight: u64,
}

/// A cumulative histogram: the number of times within each of [`LATENCY_BOUNDS`], and then the number of all.
#[derive(Clone, Copy, Default)]
pub struct LatencyBuckets([u64; LATENCY_BOUNDS.len() + 1]);

impl Metrics {
    pub fn snapshot(&self) -> MetricsSnapshot {
        let MetricsSnapshot { mut totals, mut backends, .. } = MetricsSnapshot::default();
        let mut by_backend = |of: &dyn Collector, field: fn(&mut BackendCounts) -> &mut u64| {
            for_each_series(of, |series| {
                let name = (label(series, "pool"), label(series, "backend"));
                *field(backends.entry(name.into()).or_default()) += value(series);
            });
        };
        by_backend(&self.cache.families.hits, |counts| &mut counts.hits);
        by_backend(&self.cache.families.predicted, |counts| &mut counts.predicted);
        by_backend(&self.cache.families.queries, |counts| &mut counts.queries);
        by_backend(&self.cache.families.unreported, |counts| &mut counts.unreported);
        by_backend(&self.watched_engine_hits, |counts| &mut counts.engine_hits);
        by_backend(&self.watched_engine_queries, |counts| &mut counts.engine_queries);
        by_backend(&self.in_flight, |counts| &mut counts.in_flight);
        for_each_series(&self.requests, |series| {
            *totals.outcomes.entry(label(series, "outcome")).or_default() += value(series);
        });
        for_each_series(&self.ttft, |series| totals.ttft.add(series));
        for_each_series(&self.duration, |series| totals.duration.add(series));
        for_each_series(&self.queue, |series| totals.queue_time.add(series));
        totals.queued = self.queue_requests.get().max(0) as u64;
        MetricsSnapshot { totals, backends, keys: self.keys.read() }
    }
}

/// How two values of a counter are combined, and how two values of a gauge are.
struct CombineRule {
    counter: fn(u64, u64) -> u64,
    gauge: fn(u64, u64) -> u64,
}

/// Takes an earlier value from a later one. A counter that fell has started again, as when a backend left and came
/// back.
const SINCE: CombineRule =
    CombineRule { counter: |now, before| now.checked_sub(before).unwrap_or(now), gauge: |now, _| now };
/// Joins two stretches of time.
const OVER_TIME: CombineRule = CombineRule { counter: u64::saturating_add, gauge: u64::max };
/// Joins two backends at one time.
const OVER_BACKENDS: CombineRule = CombineRule { counter: u64::saturating_add, gauge: u64::saturating_add };

impl MetricsSnapshot {
    /// Returns what the counters have grown by since `before`.
    pub fn since(&self, before: &Self) -> Self {
        let mut growth = self.clone();
        growth.totals.combine(&before.totals, SINCE);
        for (name, counts) in &mut growth.backends {
            counts.combine(&before.backends.get(name).copied().unwrap_or_default(), SINCE);
        }
        growth.keys.retain(|key, counts| {
            counts.combine(&before.keys.get(key).copied().unwrap_or_default(), SINCE.counter);
            *counts != KeyCounts::default()
        });
        growth
    }
}

impl GatewayTotals {
    /// Adds the growth of a later time.
    pub fn extend(&mut self, later: &Self) {
        self.combine(later, OVER_TIME);
    }

    fn combine(&mut self, other: &Self, CombineRule { counter, gauge }: CombineRule) {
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

impl BackendCounts {
    /// Adds the growth of a later time.
    pub fn extend(&mut self, later: &Self) {
        self.combine(later, OVER_TIME);
    }

    /// Adds another backend's counts of the same time.
    pub fn plus(mut self, other: &Self) -> Self {
        self.combine(other, OVER_BACKENDS);
        self
    }

    fn combine(&mut self, other: &Self, CombineRule { counter, gauge }: CombineRule) {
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

impl LatencyBuckets {
    fn add(&mut self, series: &Metric) {
        let histogram = series.get_histogram();
        let counts = histogram.get_bucket().iter().map(|bucket| bucket.cumulative_count());
        for (own, count) in self.0.iter_mut().zip(counts.chain([histogram.get_sample_count()])) {
            *own += count;
        }
    }

    /// Returns the first bound that this share of the times is within, or `None` if there is none.
    fn quantile_bound(&self, share: f64) -> Option<f64> {
        let wanted = share * self.0[LATENCY_BOUNDS.len()] as f64;
        LATENCY_BOUNDS
            .into_iter()
            .zip(self.0)
            .find(|(_, count)| *count as f64 >= wanted)
            .map(|(bound, _)| bound)
    }
}

impl Serialize for LatencyBuckets {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let count = self.0[LATENCY_BOUNDS.len()];
        if count == 0 {
            return serializer.serialize_none();
        }
        let [p50, p95, p99] = [0.5, 0.95, 0.99].map(|share| self.quantile_bound(share));
        serde_json::json!({"count": count, "p50": p50, "p95": p95, "p99": p99}).serialize(serializer)
    }
}

fn for_each_series(collector: &dyn Collector, mut visit: impl FnMut(&Metric)) {
    for family in collector.collect() {
        for series in family.get_metric() {
            visit(series);
        }
    }
}

fn label(series: &Metric, name: &str) -> String {
    series.get_label().iter().find(|label| label.name() == name).map_or("", |label| label.value()).to_owned()
}

/// Returns the value of a counter or a gauge. Whichever of the two the series is not reads as 0.
fn value(series: &Metric) -> u64 {
    (series.get_counter().get_value() + series.get_gauge().get_value()) as u64
}
