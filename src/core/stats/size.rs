//! How many units a comparison needs before our intervals show an effect.

use statrs::distribution::{ContinuousCDF, Normal};

use super::{Confidence, MIN_UNITS, MetricShape, RunningStats, even_split};

/// No experiment has more units than this.
const MAX_UNITS: u64 = 1 << 40;

/// How the baseline's units differ from each other.
#[derive(Clone, Copy)]
pub enum Spread {
    /// Each unit's figure lies from 0 to 1.
    Share { mean: f64, variance: f64 },
    /// `tails` is the sum of the squared distances from the mean to the least and the largest figure, if that is known.
    Unbounded { variance: f64, tails: Option<f64> },
}

/// One arm against the baseline, before it has run.
#[derive(Clone, Copy)]
pub struct PlannedTest {
    pub spread: Spread,
    /// The arm's true mean less the baseline's.
    pub effect: f64,
    /// The shares of all units that the baseline and the arm get.
    pub shares: [f64; 2],
    pub confidence: Confidence,
}

impl Spread {
    /// Returns the spread of units that each give one yes or no.
    pub fn of_share(mean: f64) -> Self {
        Self::Share { mean, variance: mean * (1.0 - mean) }
    }

    pub fn of(sample: &RunningStats, shape: MetricShape) -> Self {
        let RunningStats { units, mean, squares, range: (least, most) } = *sample;
        let variance = squares / (units.max(2) - 1) as f64;
        match shape {
            MetricShape::Share => Self::Share { mean, variance },
            MetricShape::ShareOfPairs => Self::Share { mean, variance: 2.0 * variance },
            MetricShape::Unbounded => {
                Self::Unbounded { variance, tails: Some((mean - least).powi(2) + (most - mean).powi(2)) }
            }
        }
    }

    /// Returns the variance of an arm whose mean lies `shift` higher, and its tails at so many units.
    fn shifted(self, shift: f64, units: f64) -> (f64, f64) {
        match self {
            Self::Share { mean, variance } => {
                let most = |mean: f64| mean * (1.0 - mean);
                // Units that give several figures vary less than those that give one, and are taken to go on so.
                let part = if most(mean) > 0.0 { variance / most(mean) } else { 1.0 };
                let mean = mean + shift;
                (part * most(mean), mean.powi(2) + (1.0 - mean).powi(2))
            }
            // The largest of n normal draws lies about sqrt(2 ln n) deviations out.
            Self::Unbounded { variance, tails } => (variance, tails.unwrap_or(4.0 * units.ln() * variance)),
        }
    }
}

impl PlannedTest {
    /// Returns the fewest units, in all arms together, at which one reading shows the effect with this chance.
    pub fn units_for(&self, power: f64) -> Option<u64> {
        let (mut too_few, mut enough) = (0, MAX_UNITS);
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            *(if self.power_at(middle) >= power { &mut enough } else { &mut too_few }) = middle;
        }
        (enough < MAX_UNITS).then_some(enough)
    }

    fn power_at(&self, units: u64) -> f64 {
        let sizes = self.shares.map(|share| share * units as f64);
        if sizes.iter().any(|&size| size < MIN_UNITS as f64) {
            return 0.0;
        }
        // The interval is made from a variance that is widened for unseen tails, and the noise is not.
        let (mut noise, mut widened) = (0.0, 0.0);
        for (size, shift) in sizes.into_iter().zip([0.0, self.effect]) {
            let (variance, tails) = self.spread.shifted(shift, size);
            noise += variance / size;
            widened += (variance + 2.0 * tails / (size - 1.0)) / size;
        }
        let margin = self.confidence.half_width(even_split(sizes[0], sizes[1])) * widened.sqrt();
        Normal::standard().cdf((self.effect.abs() - margin) / noise.sqrt().max(f64::MIN_POSITIVE))
    }
}
