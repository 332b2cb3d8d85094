//! Statistics that stay valid however often they are read. One observation is one unit.

#[cfg(test)]
mod tests;

use serde::Serialize;
use statrs::function::gamma::ln_gamma;

/// The chance that an interval ever misses.
const ALPHA: f64 = 0.05;
/// The number of units at which intervals are narrowest, relative to one planned look.
const TUNED_FOR: f64 = 1000.0;
/// Below this many units, a variance says too little.
pub const MIN_UNITS: u64 = 10;
/// The normal distribution's 80th percentile.
const POWER: f64 = 0.841_621_233_572_914_3;
/// A fair split ever raises the alarm with at most this chance.
pub const RATIO_ALARM: f64 = 0.001;
/// How closely the test's alternatives gather around the planned shares, as a number of units.
const RATIO_PRIOR: f64 = 100.0;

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

impl RunningStats {
    pub fn add(&mut self, value: f64) {
        let (least, most) = if self.units == 0 { (value, value) } else { self.range };
        self.range = (least.min(value), most.max(value));
        self.units += 1;
        let step = value - self.mean;
        self.mean += step / self.units as f64;
        self.squares += step * (value - self.mean);
    }

    pub fn interval(&self, shape: MetricShape) -> Result<ConfidenceInterval, NoInterval> {
        let margin = half_width(self.units as f64) * require_variation(self.variance_of_mean(shape)?)?.sqrt();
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

    pub fn minus(&self, baseline: &Self, shape: MetricShape) -> Result<Contrast, NoInterval> {
        let error =
            require_variation(self.variance_of_mean(shape)? + baseline.variance_of_mean(shape)?)?.sqrt();
        // The size of the even split that is as precise, so that a small arm is not hidden by a large one.
        let units = 4.0 / (1.0 / self.units as f64 + 1.0 / baseline.units as f64);
        let difference = self.mean - baseline.mean;
        let margin = half_width(units) * error;
        let most = if shape == MetricShape::Unbounded { f64::INFINITY } else { 1.0 };
        Ok(Contrast {
            interval: ConfidenceInterval {
                low: (difference - margin).max(-most),
                high: (difference + margin).min(most),
            },
            detectable: margin + POWER * error,
        })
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

/// Returns an always-valid p-value for units counted against weights: the inverse of the Bayes factor of a
/// Dirichlet mixture of splits against the planned one.
pub fn ratio_p_value(arms: &[(u64, f64)]) -> f64 {
    let weights: f64 = arms.iter().map(|(_, weight)| weight).sum();
    let units: u64 = arms.iter().map(|(units, _)| units).sum();
    let mut log_factor = ln_gamma(RATIO_PRIOR) - ln_gamma(RATIO_PRIOR + units as f64);
    for &(observed, weight) in arms.iter().filter(|(observed, _)| *observed > 0) {
        if weight <= 0.0 {
            return 0.0;
        }
        let observed = observed as f64;
        let share = weight / weights;
        log_factor +=
            ln_gamma(RATIO_PRIOR * share + observed) - ln_gamma(RATIO_PRIOR * share) - observed * share.ln();
    }
    (-log_factor).exp().min(1.0)
}

/// Returns half an interval in standard errors: the normal-mixture boundary of an asymptotic confidence sequence.
fn half_width(units: f64) -> f64 {
    let log = -2.0 * ALPHA.ln();
    let time = units / TUNED_FOR * (log + log.ln_1p());
    ((1.0 + 1.0 / time) * (log + time.ln_1p())).sqrt()
}

fn require_variation(variance: f64) -> Result<f64, NoInterval> {
    if variance > 0.0 { Ok(variance) } else { Err(NoInterval::NoVariation) }
}
