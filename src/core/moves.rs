//! What a change of an experiment does to its units: who moves to another arm, and who leaves.

use std::collections::{BTreeMap, BTreeSet};

use xxhash_rust::xxh3::xxh3_64;

use crate::core::record::view::ExperimentView;
use crate::core::words::{count, percent};

/// Smaller shares are rounding.
const NEGLIGIBLE: f64 = 1e-9;
const MAX_MOVES_NAMED: usize = 6;
/// Up to this many units are counted exactly, and more to about 3%.
const SKETCH_SIZE: usize = 1024;

/// The effect of one change. All shares are of the units that had an arm before it.
pub struct Moves<'a> {
    old: &'a ExperimentView,
    new: &'a ExperimentView,
    /// The share that goes from one arm to another, by their names.
    between: BTreeMap<(&'a str, &'a str), f64>,
    leaving: f64,
    /// Each retired arm whose users come back under the same draw, with an arm other than their own that gets them.
    returning: Vec<(&'a str, &'a str)>,
}

/// Estimates the number of distinct units in bounded memory, from the smallest of their hashes.
#[derive(Default)]
pub struct UnitCounter(BTreeSet<u64>);

/// An arm's part of the range of draws, from 0 to 1.
struct Span<'a> {
    arm: &'a str,
    start: f64,
    end: f64,
    is_retired: bool,
}

impl<'a> Moves<'a> {
    /// Returns `None` if every unit keeps its arm and the phase goes on.
    pub fn between(old: &'a ExperimentView, new: &'a ExperimentView) -> Option<Self> {
        let is_redrawn = old.salt != new.salt;
        let stays_enrolled = if is_redrawn { new.enroll } else { (new.enroll / old.enroll).min(1.0) };
        let (before, after) = (spans(old), spans(new));
        let running = || before.iter().filter(|span| !span.is_retired);
        let had_an_arm: f64 = running().map(Span::width).sum();
        let mut moves = Self { old, new, between: BTreeMap::new(), leaving: 1.0, returning: Vec::new() };
        for from in before.iter().filter(|span| span.is_retired && !is_redrawn) {
            let gets_them =
                |to: &&Span| !to.is_retired && to.arm != from.arm && from.overlap(to) > NEGLIGIBLE;
            moves.returning.extend(after.iter().filter(gets_them).map(|to| (from.arm, to.arm)));
        }
        for from in running() {
            for to in after.iter().filter(|span| !span.is_retired) {
                let common = if is_redrawn { from.width() * to.width() } else { from.overlap(to) };
                let share = common / had_an_arm * stays_enrolled;
                moves.leaving -= share;
                if from.arm != to.arm && share > NEGLIGIBLE {
                    moves.between.insert((from.arm, to.arm), share);
                }
            }
        }
        (old.phase != new.phase || moves.leaving > NEGLIGIBLE).then_some(moves)
    }

    /// Returns whether the units' former arms would weigh on the new phase.
    pub fn carries_over(&self) -> bool {
        let is_changed =
            |(name, arm): &(String, _)| self.new.arm(name).is_some_and(|new| !new.treats_like(arm));
        let were_alike = self.old.arms.windows(2).all(|pair| pair[0].1.treats_like(&pair[1].1));
        self.old.salt == self.new.salt
            && !were_alike
            && (!self.between.is_empty()
                || !self.returning.is_empty()
                || self.old.arms.iter().any(is_changed))
    }

    /// Says all this in words. `units` is how many the experiment has had in its present phase, if that is known.
    pub fn describe(&self, units: Option<u64>) -> String {
        let amount = |share: f64| match units {
            Some(units @ 1..) => {
                let part = (share * units as f64).round() as u64;
                format!("{} of its units (about {} of {})", percent(share), count(part), count(units))
            }
            _ => format!("{} of its units", percent(share)),
        };
        let mut parts = Vec::new();
        if self.leaving > NEGLIGIBLE {
            parts.push(format!("{} leave it", amount(self.leaving)));
        }
        if self.between.is_empty() {
            parts.push("no unit moves to another arm".into());
        } else {
            let each = self.between.iter().take(MAX_MOVES_NAMED);
            let each = each.map(|((from, to), share)| format!("{} from {from} to {to}", percent(*share)));
            let more = (self.between.len() > MAX_MOVES_NAMED).then(|| "…".to_owned());
            let each = Vec::from_iter(each.chain(more)).join(", ");
            parts.push(format!("{} move to another arm ({each})", amount(self.between.values().sum())));
        }
        for (from, to) in self.returning.iter().take(MAX_MOVES_NAMED) {
            parts.push(format!("users of the retired arm {from} come back in {to}"));
        }
        if self.old.unit.is_some() && self.old.unit != self.new.unit {
            parts.push("callers whose unit is now read from another place are drawn afresh".into());
        }
        parts.push(
            if self.old.phase == self.new.phase { "the phase goes on" } else { "a new phase begins" }.into(),
        );
        let mut text = format!("experiment `{}`: {}", self.new.name, parts.join("; "));
        if self.carries_over() {
            text += ". The effects of its units' earlier arms would fall unevenly on the new arms, so \
                     `report` would call it invalid (carry_over): end an arm by adding retired = true to \
                     its other keys, ramp with enroll, or set a new salt";
        }
        text
    }
}

impl UnitCounter {
    pub fn add(&mut self, unit: &str) {
        let hash = xxh3_64(unit.as_bytes());
        if self.0.len() < SKETCH_SIZE {
            self.0.insert(hash);
        } else if self.0.last().is_some_and(|&largest| hash < largest) && self.0.insert(hash) {
            self.0.pop_last();
        }
    }

    pub fn count(&self) -> u64 {
        match self.0.last() {
            Some(&largest) if self.0.len() == SKETCH_SIZE => {
                ((SKETCH_SIZE - 1) as f64 * (u64::MAX as f64 / largest as f64)) as u64
            }
            _ => self.0.len() as u64,
        }
    }
}

impl Span<'_> {
    fn width(&self) -> f64 {
        self.end - self.start
    }

    fn overlap(&self, other: &Self) -> f64 {
        (self.end.min(other.end) - self.start.max(other.start)).max(0.0)
    }
}

/// Lays the arms out as the hash does.
fn spans(design: &ExperimentView) -> Vec<Span<'_>> {
    let mut arms = Vec::from_iter(&design.arms);
    arms.sort_by_key(|(name, _)| name);
    let total: f64 = arms.iter().map(|(_, arm)| arm.weight).sum();
    let mut spans = Vec::<Span>::new();
    for (name, arm) in arms {
        let start = spans.last().map_or(0.0, |last| last.end);
        spans.push(Span { arm: name, start, end: start + arm.weight / total, is_retired: arm.retired });
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    const TWO: &str = "arms.control.force.top_k = 1\narms.cool.force.top_k = 2\n";
    const HOT: &str = "arms.hot.force.top_k = 3\n";

    fn said(old: &str, new: &str) -> String {
        let design = |keys: &str| {
            let config = parse(&format!("[experiments.e]\nunit = ['key']\n{keys}")).unwrap();
            ExperimentView::of(&config.experiments[0]).unwrap()
        };
        Moves::between(&design(old), &design(new)).map(|moves| moves.describe(Some(3000))).unwrap_or_default()
    }

    #[test]
    fn deleting_an_arm_moves_half_of_all_units_and_retiring_it_moves_none() {
        let three = format!("{TWO}{HOT}");
        let deleted = said(&three, TWO);
        let moves = "50% of its units (about 1,500 of 3,000) move to another arm \
                     (16.7% from cool to control, 33.3% from hot to cool); a new phase begins";
        assert!(deleted.contains(moves) && deleted.contains("carry_over"), "{deleted}");
        assert_eq!(
            said(&three, &format!("{three}arms.hot.retired = true")),
            "experiment `e`: 33.3% of its units (about 1,000 of 3,000) leave it; no unit moves to another arm; \
             the phase goes on"
        );
    }

    #[test]
    fn only_a_change_that_keeps_unlike_pasts_apart_is_warned_of() {
        for (old, new, expected, warns) in [
            (TWO.to_owned(), format!("salt = '2'\n{TWO}{HOT}"), "66.7% of its units", false),
            (
                format!("{TWO}{HOT}arms.hot.retired = true"),
                TWO.to_owned(),
                "retired arm hot come back in cool",
                true,
            ),
            (TWO.to_owned(), TWO.replace('2', "5"), "no unit moves", true),
            (TWO.to_owned(), format!("isolate_cache = true\n{TWO}"), "a new phase", false),
            (
                TWO.to_owned(),
                format!("enroll = 0.25\n{TWO}"),
                "75% of its units (about 2,250 of 3,000) leave",
                false,
            ),
            ("aa = true\narms.control = {}\narms.cool = {}".into(), format!("{TWO}{HOT}"), "move to", false),
        ] {
            let said = said(&old, &new);
            assert!(said.contains(expected) && said.contains("carry_over") == warns, "{said}");
        }
        assert_eq!(said(&format!("enroll = 0.1\n{TWO}"), TWO), "");
    }

    #[test]
    fn units_are_counted_once_however_often_they_come() {
        for units in [700_u64, 50_000] {
            let mut counter = UnitCounter::default();
            (0..2 * units).for_each(|n| counter.add(&(n % units).to_string()));
            assert!(counter.count().abs_diff(units) <= units / 1000 * 100, "{}", counter.count());
        }
    }
}
