//! Each unit's own mean of one metric, in one arm.

use std::collections::BTreeMap;

use crate::core::metric::WeightedSum;
use crate::core::stats::RunningStats;

pub const MAX_UNITS: usize = 32_768;

/// A full table keeps the units with the smallest hashes. That is a random sample, the same on every replica, and a unit
/// that has left it never comes back to be counted twice.
pub struct UnitTable {
    units: BTreeMap<u64, WeightedSum>,
    /// It is `None` after a change.
    sample: Option<RunningStats>,
    /// How many requests the arm had had when the table was made.
    pub began_at: u64,
}

impl UnitTable {
    pub fn new(began_at: u64) -> Self {
        Self { units: BTreeMap::new(), sample: None, began_at }
    }

    pub fn is_empty(&self) -> bool {
        self.units.is_empty()
    }

    pub fn add(&mut self, unit: u64, value: WeightedSum) {
        self.units.entry(unit).or_default().add(value);
        if self.units.len() <= MAX_UNITS || self.units.pop_last().is_some_and(|(left, _)| left != unit) {
            self.sample = None;
        }
    }

    /// Changes one of the unit's scores.
    pub fn replace(&mut self, unit: u64, old: f64, new: f64) {
        let change = WeightedSum { total: new - old, weight: 0.0 };
        self.add(unit, if self.units.contains_key(&unit) { change } else { WeightedSum::one(new) });
    }

    pub fn sample(&mut self) -> RunningStats {
        *self.sample.get_or_insert_with(|| self.units.values().filter_map(|sum| sum.mean()).collect())
    }
}
