//! Statistics that stay valid however often they are read. One observation is one unit.

mod size;
#[cfg(test)]
mod tests;

use serde::Serialize;
use statrs::function::gamma::ln_gamma;

pub use self::size::{PlannedTest, Spread};

/// Below this many units, a variance says too little.
pub const MIN_UNITS: u64 = 10;
/// The normal distribution's 80th percentile.
const POWER: f64 = 0.841_621_233_572_914_3;
/// A fair split ever raises the alarm with at most this chance.
pub const RATIO_ALARM: f64 = 0.001;
/// How closely the test's alternatives gather around the planned shares, as a number of units.
const RATIO_PRIOR: f64 = 100.0;

/// How sure an interval is, however often it is read.
#[derive(Clone, Copy)]
pub struct Confidence {
    /// The chance that the interval ever misses, on either side.
    alpha: f64,
    /// The number of units at which it is narrowest, relative to one planned look.
    tuned_for: f64,
    /// The smaller of two arms is taken to vary at least as much as the larger. A small arm that has not yet met a rare
    /// value would otherwise look both different and certain.
    doubts_small_arm: bool,
}

/// The mean and spread of units' figures, by Welford's method.
#[derive(Clone, Copy, Default)]
pub struct RunningStats {
    pub units: u64,
    pub mean: f64,
    /// The sum of squared deviations from the mean.
    squares: f64,
    range: (f64, f64),
}

/// What is known about a figure beforehand.
#[derive(Clone, Copy, PartialEq)]
pub enum MetricShape {
    Unbounded,
    /// It lies between 0 and 1.
    Share,
    /// A share of neighbouring pairs. Each answer is in two of them, which at most doubles the variance.
    ShareOfPairs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ConfidenceInterval {
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NoInterval {
    TooFewUnits,
    NoVariation,
}

pub struct Contrast {
    pub interval: ConfidenceInterval,
    /// A true difference of this size would have shown four times in five.
    pub detectable: f64,
}

impl Confidence {
    pub const REPORT: Self = Self { alpha: 0.05, tuned_for: 1000.0, doubts_small_arm: false };
    /// Only one side stops an arm, so that happens by chance in at most half of these. Harm should show early.
    pub const GUARD: Self = Self { alpha: 0.015, tuned_for: 300.0, doubts_small_arm: true };

    /// Returns the confidence that each of so many intervals needs, for all to hold together (Bonferroni).
    pub fn split(self, intervals: usize) -> Self {
        Self { alpha: self.alpha / intervals.max(1) as f64, ..self }
    }

    /// Returns half an interval in standard errors: the normal-mixture boundary of an asymptotic confidence sequence.
    fn half_width(self, units: f64) -> f64 {
        let log = -2.0 * self.alpha.ln();
        let time = units / self.tuned_for * (log + log.ln_1p());
        ((1.0 + 1.0 / time) * (log + time.ln_1p())).sqrt()
    }
}

impl MetricShape {
    /// Returns the shape of scores, whose scale only their values show.
    pub fn of_scores<'s>(samples: impl IntoIterator<Item = &'s RunningStats>) -> Self {
        let is_share = |sample: &RunningStats| sample.range.0 >= 0.0 && sample.range.1 <= 1.0;
        if samples.into_iter().all(is_share) { Self::Share } else { Self::Unbounded }
    }
}

impl RunningStats {
    pub fn add(&mut self, value: f64) {
        let (least, most) = if self.units == 0 { (value, value) } else { self.range };
        self.range = (least.min(value), most.max(value));
        self.units += 1;
        let step = value - self.mean;
        self.mean += step / self.units as f64;
        self.squares += step * (value - self.mean);
    }

    /// Returns the sample in which `yes` of the units gave 1, and the others 0.
    #[cfg(test)]
    pub fn of_answers(yes: u64, units: u64) -> Self {
        let mean = yes as f64 / units as f64;
        Self { units, mean, squares: yes as f64 * (1.0 - mean), range: (0.0, 1.0) }
    }

    pub fn interval(&self, shape: MetricShape) -> Result<ConfidenceInterval, NoInterval> {
        let margin = self.margin(shape, Confidence::REPORT)?.0;
        let low = self.mean - margin;
        let high = self.mean + margin;
        Ok(match shape {
            // Times and lengths spread in proportion to their mean, so the upper end gets the margin
            // that a mean of that size would have.
            MetricShape::Unbounded if self.range.0 >= 0.0 => {
                ConfidenceInterval { low, high: self.mean + margin * high / self.mean }
            }
            MetricShape::Unbounded => ConfidenceInterval { low, high },
            _ => ConfidenceInterval { low: low.max(0.0), high: high.min(1.0) },
        })
    }

    /// Returns the contrast of pairs, whose differences are this sample's figures. Those of a share lie from -1 to 1.
    pub fn of_pairs(&self, shape: MetricShape, confidence: Confidence) -> Result<Contrast, NoInterval> {
        let is_share = shape != MetricShape::Unbounded;
        let ends = if is_share { (-1.0, 1.0) } else { self.range };
        let (margin, error) = Self { range: ends, ..*self }.margin(MetricShape::Unbounded, confidence)?;
        Ok(Contrast::new(self.mean, margin, error, shape))
    }

    pub fn minus(
        &self,
        baseline: &Self,
        shape: MetricShape,
        confidence: Confidence,
    ) -> Result<Contrast, NoInterval> {
        let (small, large) = if self.units < baseline.units { (self, baseline) } else { (baseline, self) };
        let (mut of_small, of_large) = (small.variance_of_mean(shape)?, large.variance_of_mean(shape)?);
        if confidence.doubts_small_arm {
            of_small = of_small.max(of_large * large.units as f64 / small.units as f64);
        }
        let error = require_variation(of_small + of_large)?.sqrt();
        let margin = confidence.half_width(even_split(self.units as f64, baseline.units as f64)) * error;
        Ok(Contrast::new(self.mean - baseline.mean, margin, error, shape))
    }

    /// Returns half an interval of the mean, and the standard error.
    fn margin(&self, shape: MetricShape, confidence: Confidence) -> Result<(f64, f64), NoInterval> {
        let error = require_variation(self.variance_of_mean(shape)?)?.sqrt();
        Ok((confidence.half_width(self.units as f64) * error, error))
    }

    fn variance_of_mean(&self, shape: MetricShape) -> Result<f64, NoInterval> {
        if self.units < MIN_UNITS {
            return Err(NoInterval::TooFewUnits);
        }
        let units = self.units as f64;
        let (least, most) = if shape == MetricShape::Unbounded { self.range } else { (0.0, 1.0) };
        // Means of equal values differ by rounding alone.
        if most - least <= 1e-9 * self.mean.abs() {
            return Ok(0.0);
        }
        // As if two more units had been seen at each end. A sample that has not yet met its failures,
        // or its long tail, has too low a mean and too low a variance at once.
        let unseen = 2.0 * ((self.mean - least).powi(2) + (most - self.mean).powi(2));
        let squares = self.squares * if shape == MetricShape::ShareOfPairs { 2.0 } else { 1.0 } + unseen;
        Ok(squares / (units - 1.0) / units)
    }
}

impl FromIterator<f64> for RunningStats {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut sample = Self::default();
        values.into_iter().for_each(|value| sample.add(value));
        sample
    }
}

impl Contrast {
    fn new(difference: f64, margin: f64, error: f64, shape: MetricShape) -> Self {
        let most = if shape == MetricShape::Unbounded { f64::INFINITY } else { 1.0 };
        let (low, high) = ((difference - margin).max(-most), (difference + margin).min(most));
        Self { interval: ConfidenceInterval { low, high }, detectable: margin + POWER * error }
    }
}

/// Returns an always-valid p-value for units counted against weights: the inverse of the Bayes factor of a
/// Dirichlet mixture of splits against the planned one.
pub fn ratio_p_value(arms: &[(u64, f64)]) -> f64 {
    (-log_bayes_factor(arms, RATIO_PRIOR)).exp().min(1.0)
}

/// Returns an always-valid p-value for the claim that all groups of units are split between the arms alike. Each group
/// has its count for each arm. The claim gets the split that suits it best, which errs on its side.
pub fn balance_p_value(groups: &[Vec<u64>]) -> f64 {
    let in_arm = |arm: usize| groups.iter().map(|group| group[arm] as f64).sum::<f64>();
    let log_factor = |group: &Vec<u64>| {
        let arms = Vec::from_iter(group.iter().enumerate().map(|(arm, &units)| (units, in_arm(arm))));
        // One unit's worth for each arm, because a group may well lie wholly in one.
        log_bayes_factor(&arms, group.len() as f64)
    };
    (-groups.iter().map(log_factor).sum::<f64>()).exp().min(1.0)
}

fn log_bayes_factor(arms: &[(u64, f64)], prior: f64) -> f64 {
    let weights: f64 = arms.iter().map(|(_, weight)| weight).sum();
    let units: u64 = arms.iter().map(|(units, _)| units).sum();
    let mut log_factor = ln_gamma(prior) - ln_gamma(prior + units as f64);
    for &(observed, weight) in arms.iter().filter(|(observed, _)| *observed > 0) {
        if weight <= 0.0 {
            return f64::INFINITY;
        }
        let observed = observed as f64;
        let share = weight / weights;
        log_factor += ln_gamma(prior * share + observed) - ln_gamma(prior * share) - observed * share.ln();
    }
    log_factor
}

/// Returns the size of the even split that is as precise as these two arms, so that a large arm hides no small one.
fn even_split(units: f64, other_units: f64) -> f64 {
    4.0 / (1.0 / units + 1.0 / other_units)
}

fn require_variation(variance: f64) -> Result<f64, NoInterval> {
    if variance > 0.0 { Ok(variance) } else { Err(NoInterval::NoVariation) }
}
