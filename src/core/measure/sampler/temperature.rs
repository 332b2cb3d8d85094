//! Estimates the temperature of the draws, with a confidence sequence: an interval that holds however often it is read.
//!
//! Each temperature on a grid is tested like a claim of its own, by bets on its neighbours. The interval holds those
//! that have not been refuted. A lower temperature also makes the filters cut more, but cut tokens refute it only while
//! the filters are trusted, so that the estimate stays right if one is missing.

use super::TemperatureEstimate;
use super::draw::{Draw, Weights};
use super::filters::{FilterInput, Filters, PROVING_CUTS};

const LOWEST: f64 = 0.01;
/// The ratio of one temperature on the grid to the one before.
const SPACING: f64 = 1.03;
/// The grid ends near 6.
const POINTS: usize = 216;
/// The neighbours that are bet on, in points of the grid. Near ones win late, and far ones early.
const NEIGHBOURS: [isize; 6] = [-18, -6, -2, 2, 6, 18];
const NEXT_LOWER: usize = 2;
const NEXT_HIGHER: usize = 3;
/// These odds refute a temperature, which gives a 95% interval.
const REFUTING_ODDS: f64 = 20.0;

pub(super) struct TemperatureEstimator {
    filters: Filters,
    /// For each point, the logarithm of each neighbour's likelihood ratio.
    log_ratios: Vec<[f64; NEIGHBOURS.len()]>,
    /// For each point, the number of drawn tokens that the filters would have cut, as far as it matters.
    cuts: Vec<usize>,
}

impl TemperatureEstimator {
    pub fn new(filters: Filters) -> Self {
        Self { filters, log_ratios: vec![[0.0; NEIGHBOURS.len()]; POINTS], cuts: vec![0; POINTS] }
    }

    pub fn add(&mut self, draw: &Draw) {
        let shown = draw.choices.iter().take_while(|choice| choice.is_shown).count();
        let Some(index) = draw.index.filter(|&index| index < shown) else { return };
        let listed = &draw.weights(1.0);
        let grid: Vec<Weights> =
            (0..POINTS).map(|point| draw.weights(temperature_at(point as f64))).collect();
        let gap = draw.sampled.logprob - draw.best();
        for (point, (tempered, log_ratios)) in grid.iter().zip(&mut self.log_ratios).enumerate() {
            let input = FilterInput { draw, listed, tempered };
            let kept = self.filters.surely_kept(input).min(shown);
            if index >= kept && self.cuts[point] < PROVING_CUTS {
                self.cuts[point] +=
                    usize::from(!self.filters.surely_cutting(input, &draw.sampled).is_empty());
            }
            if index >= kept || kept == 1 {
                continue;
            }
            for (offset, log_ratio) in NEIGHBOURS.into_iter().zip(log_ratios) {
                let other = &grid[point.saturating_add_signed(offset).min(POINTS - 1)];
                *log_ratio += gap / other.temperature - gap / tempered.temperature
                    + (tempered.of_first(kept) / other.of_first(kept)).ln();
            }
        }
    }

    /// Returns `None` while no draw has had a choice.
    pub fn estimate(&self, trusts_filters: bool) -> Option<TemperatureEstimate> {
        if self.log_ratios.iter().flatten().all(|&log_ratio| log_ratio == 0.0) {
            return None;
        }
        // This is positive where the draws favour a higher temperature, and the estimate is where that ends.
        let pull = |point: usize| self.log_ratios[point][NEXT_HIGHER] - self.log_ratios[point][NEXT_LOWER];
        let below = (0..POINTS - 1).rev().find(|&point| pull(point) > 0.0);
        let mut measured = below.map_or(0.0, |point| {
            temperature_at(point as f64 + pull(point) / (pull(point) - pull(point + 1).min(0.0)))
        });
        let mut first_above = below.map_or(0, |point| point + 1);
        let least_uncut = self.cuts.partition_point(|&cuts| cuts >= PROVING_CUTS).min(POINTS - 1);
        if trusts_filters && least_uncut > first_above && !self.is_refuted(least_uncut) {
            (measured, first_above) = (temperature_at(least_uncut as f64), least_uncut);
        }
        let is_too_low =
            |point: usize| self.is_refuted(point) || trusts_filters && self.cuts[point] >= PROVING_CUTS;
        let low = (0..first_above).rev().find(|&point| is_too_low(point));
        let high = (first_above..POINTS).find(|&point| self.is_refuted(point));
        Some(TemperatureEstimate {
            measured,
            low: low.map_or(0.0, |point| temperature_at(point as f64)),
            high: high.map(|point| temperature_at(point as f64)),
        })
    }

    fn is_refuted(&self, point: usize) -> bool {
        let odds: f64 = self.log_ratios[point].iter().map(|log_ratio| log_ratio.exp()).sum();
        odds / NEIGHBOURS.len() as f64 >= REFUTING_ODDS
    }
}

fn temperature_at(point: f64) -> f64 {
    LOWEST * SPACING.powf(point)
}
