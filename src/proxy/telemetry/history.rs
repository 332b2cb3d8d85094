//! What the counters grew by, in steps that get coarser with age. It holds sums and no ratio, so the ratio of
//! any window is that of its tokens.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::metrics::{Counts, Reading, Totals};

pub const LONGEST_WINDOW: Duration = Duration::from_secs(24 * 3600);
/// A step's seconds, and for how many seconds such steps are kept.
const TIERS: [(u64, u64); 3] = [(2, 300), (20, 3600), (300, LONGEST_WINDOW.as_secs())];
/// In a step. Further ones count only in its `all`.
const MAX_BACKENDS: usize = 256;
/// A window has about this many points at most.
const POINTS: u64 = 60;

/// Its times count from the gateway's start.
#[derive(Default)]
pub struct History {
    last: Reading,
    now: Duration,
    tiers: [VecDeque<Step>; TIERS.len()],
}

#[derive(Clone, Default, Serialize)]
pub struct Step {
    from: f64,
    to: f64,
    #[serde(flatten)]
    totals: Totals,
    all: Counts,
    #[serde(serialize_with = "as_pairs")]
    backends: BTreeMap<Arc<(String, String)>, Counts>,
    /// Whether `backends` lacks any.
    more_backends: bool,
}

#[derive(Serialize)]
pub struct Window {
    whole: Step,
    points: Vec<Step>,
}

impl History {
    pub const EVERY: Duration = Duration::from_secs(TIERS[0].0);

    pub fn add(&mut self, now: Duration, mut reading: Reading) {
        // So that all steps share one copy of each name.
        let shared = |name| self.last.backends.get_key_value(&name).map_or(name, |(known, _)| known.clone());
        reading.backends =
            reading.backends.into_iter().map(|(name, counts)| (shared(name), counts)).collect();
        let Reading { totals, backends } = reading.since(&self.last);
        let all = backends.values().fold(Counts::default(), Counts::plus);
        let (from, to) = (self.now.as_secs_f64(), now.as_secs_f64());
        let growth = Step { from, to, totals, all, backends, more_backends: false };
        for (steps, (seconds, kept)) in self.tiers.iter_mut().zip(TIERS) {
            append(steps, &growth, seconds);
            steps.retain(|step| step.to > to - kept as f64);
        }
        (self.last, self.now) = (reading, now);
    }

    /// Whole steps, so it may begin up to one step early. It is shorter while the gateway is younger.
    pub fn window(&self, length: Duration) -> Window {
        let length = length.min(self.now);
        let tier = TIERS.iter().position(|(_, kept)| length.as_secs() <= *kept).unwrap_or(TIERS.len() - 1);
        let (start, step) = ((self.now - length).as_secs_f64(), TIERS[tier].0);
        let seconds = step * length.as_secs().div_ceil(step * POINTS).max(1);
        let mut points = VecDeque::new();
        for step in self.tiers[tier].iter().filter(|step| step.to > start) {
            append(&mut points, step, seconds);
        }
        // The last has often just begun, and a ratio of so little would only flicker.
        if points.len() > 1
            && let Some(last) = points.pop_back_if(|last| last.to - last.from < seconds as f64 / 2.0)
        {
            points.back_mut().into_iter().for_each(|before| before.extend(&last));
        }
        let mut whole = Step { from: points.front().map_or(start, |first| first.from), ..Step::default() };
        points.iter().for_each(|point| whole.extend(point));
        Window { whole, points: points.into() }
    }
}

/// To the last of `steps`, if both begin within the same `seconds`.
fn append(steps: &mut VecDeque<Step>, later: &Step, seconds: u64) {
    if steps.back().is_none_or(|last| last.from as u64 / seconds != later.from as u64 / seconds) {
        steps.push_back(Step { from: later.from, ..Step::default() });
    }
    steps.back_mut().into_iter().for_each(|last| last.extend(later));
}

impl Step {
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
    }
}

fn as_pairs<S: serde::Serializer>(
    backends: &BTreeMap<Arc<(String, String)>, Counts>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(backends)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(history: &mut History, second: u64, backends: &[(&str, u64, u64)]) {
        let backend = |&(name, queries, hits): &(&str, u64, u64)| {
            (Arc::new(("p".into(), name.into())), Counts { queries, hits, in_flight: 1, ..Counts::default() })
        };
        let reading = Reading { backends: backends.iter().map(backend).collect(), ..Reading::default() };
        history.add(Duration::from_secs(second), reading);
    }

    fn tokens(history: &History, seconds: u64) -> (u64, u64) {
        let all = history.window(Duration::from_secs(seconds)).whole.all;
        (all.queries, all.hits)
    }

    #[test]
    fn a_window_has_the_tokens_of_its_own_time_only() {
        let mut history = History::default();
        add(&mut history, 2, &[("a", 9000, 0)]);
        (2..=100).for_each(|step| add(&mut history, 2 * step, &[("a", 9000 + step, step)]));
        assert_eq!([60, 300].map(|seconds| tokens(&history, seconds)), [(30, 30), (9100, 100)]);
    }

    #[test]
    fn a_backend_that_leaves_and_comes_back_takes_nothing_away() {
        let mut history = History::default();
        add(&mut history, 2, &[("a", 100, 50), ("b", 100, 50)]);
        add(&mut history, 4, &[("a", 10, 5)]);
        add(&mut history, 6, &[("a", 10, 5), ("b", 200, 0)]);
        assert_eq!(tokens(&history, 60), (410, 105));
        assert_eq!(history.window(LONGEST_WINDOW).whole.all.in_flight, 2);
    }

    #[test]
    fn days_of_readings_and_any_number_of_backends_stay_bounded() {
        let mut history = History::default();
        (1..=17_280).for_each(|step| add(&mut history, 10 * step, &[("a", step, 0)]));
        assert_eq!(tokens(&history, LONGEST_WINDOW.as_secs()), (8640, 0));
        assert!(history.tiers.iter().map(VecDeque::len).sum::<usize>() <= 151 + 181 + 289);
        assert!(history.window(LONGEST_WINDOW).points.len() as u64 <= POINTS + 1);

        let names: Vec<_> = (0..300).map(|number| number.to_string()).collect();
        add(&mut history, 172_802, &names.iter().map(|name| (&**name, 1, 1)).collect::<Vec<_>>());
        let whole = history.window(History::EVERY).whole;
        assert_eq!((whole.backends.len(), whole.more_backends, whole.all.hits), (MAX_BACKENDS, true, 300));
    }
}
