//! The recent history of the metrics, for the console's plots.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::metrics::{BackendCounts, GatewayTotals, KeyCounts, MAX_KEYS, MetricsSnapshot, OTHER_KEYS};

pub const LONGEST_WINDOW: Duration = Duration::from_secs(24 * 3600);
/// The resolutions at which the history is kept, from the finest.
const TIERS: [HistoryTier; 3] = [
    HistoryTier { step_seconds: 2, kept_seconds: 300 },
    HistoryTier { step_seconds: 20, kept_seconds: 3600 },
    HistoryTier { step_seconds: 300, kept_seconds: LONGEST_WINDOW.as_secs() },
];
/// The most backends that a step keeps apart. Further ones count only in its `all`.
const MAX_BACKENDS: usize = 256;
/// The points of a window have only this many keys: those with the most tokens in it.
const PLOTTED_KEYS: usize = 6;
/// A window has about this many points at most.
const MAX_POINTS: u64 = 60;

struct HistoryTier {
    step_seconds: u64,
    kept_seconds: u64,
}

/// What the counters grew by, in steps that get coarser with age.
///
/// It holds sums and no ratios, so the hit ratio of any window is that of its tokens. All times count from the
/// gateway's start.
#[derive(Default)]
pub struct MetricsHistory {
    last: MetricsSnapshot,
    now: Duration,
    tiers: [VecDeque<HistoryStep>; TIERS.len()],
}

/// The growth of the counters between two times, which are in seconds.
#[derive(Clone, Default, Serialize)]
pub struct HistoryStep {
    from: f64,
    to: f64,
    #[serde(flatten)]
    totals: GatewayTotals,
    all: BackendCounts,
    #[serde(serialize_with = "as_pairs")]
    backends: BTreeMap<Arc<(String, String)>, BackendCounts>,
    /// Whether `backends` lacks any.
    more_backends: bool,
    /// It has only the keys whose counters grew.
    keys: BTreeMap<Arc<str>, KeyCounts>,
}

/// A stretch of the history, as one sum and as the points of a plot.
#[derive(Serialize)]
pub struct HistoryWindow {
    whole: HistoryStep,
    points: Vec<HistoryStep>,
}

impl MetricsHistory {
    pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(TIERS[0].step_seconds);

    /// Adds what the counters have grown by since the last call.
    pub fn add(&mut self, now: Duration, mut snapshot: MetricsSnapshot) {
        // The names are replaced by those already known, so that all steps share one copy of each.
        let shared = |name| self.last.backends.get_key_value(&name).map_or(name, |(known, _)| known.clone());
        snapshot.backends =
            snapshot.backends.into_iter().map(|(name, counts)| (shared(name), counts)).collect();
        let MetricsSnapshot { totals, backends, keys } = snapshot.since(&self.last);
        let all = backends.values().fold(BackendCounts::default(), BackendCounts::plus);
        let from = self.now.as_secs_f64();
        let to = now.as_secs_f64();
        let growth = HistoryStep { from, to, totals, all, backends, more_backends: false, keys };
        for (steps, tier) in self.tiers.iter_mut().zip(TIERS) {
            append(steps, &growth, tier.step_seconds);
            steps.retain(|step| step.to > to - tier.kept_seconds as f64);
        }
        self.last = snapshot;
        self.now = now;
    }

    /// Returns the last `length` of the history, or all of it while the gateway is younger. The window is made of
    /// whole steps, so it may begin up to one step early.
    pub fn window(&self, length: Duration) -> HistoryWindow {
        let length = length.min(self.now);
        let start = (self.now - length).as_secs_f64();
        let tier =
            TIERS.iter().position(|tier| length.as_secs() <= tier.kept_seconds).unwrap_or(TIERS.len() - 1);
        let step_seconds = TIERS[tier].step_seconds;
        let point_seconds = step_seconds * length.as_secs().div_ceil(step_seconds * MAX_POINTS).max(1);
        let mut points = VecDeque::new();
        for step in self.tiers[tier].iter().filter(|step| step.to > start) {
            append(&mut points, step, point_seconds);
        }
        // The last point has often just begun, and a ratio of so little would only flicker.
        if points.len() > 1
            && let Some(last) = points.pop_back_if(|last| last.to - last.from < point_seconds as f64 / 2.0)
            && let Some(previous) = points.back_mut()
        {
            previous.extend(&last);
        }
        let from = points.front().map_or(start, |first| first.from);
        let mut whole = HistoryStep { from, ..HistoryStep::default() };
        for point in &points {
            whole.extend(point);
        }
        let mut busiest = Vec::from_iter(whole.keys.keys());
        busiest.sort_by_key(|key| Reverse(whole.keys[*key].all_tokens()));
        busiest.truncate(PLOTTED_KEYS);
        for point in &mut points {
            point.keys.retain(|key, _| busiest.contains(&key));
        }
        HistoryWindow { whole, points: points.into() }
    }
}

/// Adds `later` to the last of `steps` if both begin in the same interval of `seconds`, and otherwise to a new step.
fn append(steps: &mut VecDeque<HistoryStep>, later: &HistoryStep, seconds: u64) {
    if steps.back().is_none_or(|last| last.from as u64 / seconds != later.from as u64 / seconds) {
        steps.push_back(HistoryStep { from: later.from, ..HistoryStep::default() });
    }
    if let Some(last) = steps.back_mut() {
        last.extend(later);
    }
}

impl HistoryStep {
    fn extend(&mut self, later: &Self) {
        self.to = later.to;
        self.totals.extend(&later.totals);
        self.all.extend(&later.all);
        self.more_backends |= later.more_backends;
        for (name, counts) in &later.backends {
            if self.backends.len() < MAX_BACKENDS || self.backends.contains_key(name) {
                self.backends.entry(name.clone()).or_default().extend(counts);
            } else {
                self.more_backends = true;
            }
        }
        for (key, counts) in &later.keys {
            // Over several reloads there may be more keys than have series at one time.
            let has_room = self.keys.len() < 2 * MAX_KEYS || self.keys.contains_key(key);
            let key = if has_room { key.clone() } else { OTHER_KEYS.into() };
            self.keys.entry(key).or_default().combine(counts, u64::saturating_add);
        }
    }
}

fn as_pairs<S: serde::Serializer>(
    backends: &BTreeMap<Arc<(String, String)>, BackendCounts>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(backends)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(history: &mut MetricsHistory, second: u64, backends: &[(&str, u64, u64)]) {
        let backend = |&(name, queries, hits): &(&str, u64, u64)| {
            (
                Arc::new(("p".into(), name.into())),
                BackendCounts { queries, hits, in_flight: 1, ..BackendCounts::default() },
            )
        };
        let snapshot = MetricsSnapshot {
            backends: backends.iter().map(backend).collect(),
            ..MetricsSnapshot::default()
        };
        history.add(Duration::from_secs(second), snapshot);
    }

    fn tokens(history: &MetricsHistory, seconds: u64) -> (u64, u64) {
        let all = history.window(Duration::from_secs(seconds)).whole.all;
        (all.queries, all.hits)
    }

    #[test]
    fn a_window_has_the_tokens_of_its_own_time_only() {
        let mut history = MetricsHistory::default();
        add(&mut history, 2, &[("a", 9000, 0)]);
        for step in 2..=100 {
            add(&mut history, 2 * step, &[("a", 9000 + step, step)]);
        }
        assert_eq!([60, 300].map(|seconds| tokens(&history, seconds)), [(30, 30), (9100, 100)]);
    }

    #[test]
    fn a_backend_that_leaves_and_comes_back_takes_nothing_away() {
        let mut history = MetricsHistory::default();
        add(&mut history, 2, &[("a", 100, 50), ("b", 100, 50)]);
        add(&mut history, 4, &[("a", 10, 5)]);
        add(&mut history, 6, &[("a", 10, 5), ("b", 200, 0)]);
        assert_eq!(tokens(&history, 60), (410, 105));
        assert_eq!(history.window(LONGEST_WINDOW).whole.all.in_flight, 2);
    }

    #[test]
    fn days_of_readings_and_any_number_of_backends_stay_bounded() {
        let mut history = MetricsHistory::default();
        for step in 1..=17_280 {
            add(&mut history, 10 * step, &[("a", step, 0)]);
        }
        assert_eq!(tokens(&history, LONGEST_WINDOW.as_secs()), (8640, 0));
        assert!(history.tiers.iter().map(VecDeque::len).sum::<usize>() <= 151 + 181 + 289);
        assert!(history.window(LONGEST_WINDOW).points.len() as u64 <= MAX_POINTS + 1);

        let names: Vec<_> = (0..300).map(|number| number.to_string()).collect();
        add(&mut history, 172_802, &names.iter().map(|name| (&**name, 1, 1)).collect::<Vec<_>>());
        let whole = history.window(MetricsHistory::SAMPLE_INTERVAL).whole;
        assert_eq!((whole.backends.len(), whole.more_backends, whole.all.hits), (MAX_BACKENDS, true, 300));
    }
}
