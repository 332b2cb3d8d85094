//! Each metric by arm and against the baseline. Every unit counts once, however much it sent.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use sketches_ddsketch::DDSketch;
use strum::IntoEnumIterator;

use super::ReportNote;
use super::totals::{ArmTotals, ExperimentTotals, UnitTotals};
use crate::core::metric::{BuiltInMetric, MetricScale, WeightedSum};
use crate::core::stats::{Confidence, ConfidenceInterval, Contrast, MetricShape, NoInterval, RunningStats};

/// The report shows this many feedback metrics: those that the most units gave.
const MAX_FEEDBACK_SHOWN: usize = 32;

#[derive(Serialize)]
pub struct MetricResult {
    pub name: String,
    pub feedback: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub primary: bool,
    pub label: String,
    pub scale: MetricScale,
    pub arms: Vec<ArmEstimate>,
}

#[derive(Serialize)]
pub struct ArmEstimate {
    pub arm: String,
    pub units: u64,
    /// The mean of the units' own means.
    pub mean: Option<f64>,
    pub interval: Option<ConfidenceInterval>,
    pub no_interval: Option<NoInterval>,
    /// The mean over all requests, or tokens for the hit ratio, as a dashboard has it. Heavy units weigh more.
    pub pooled: Option<f64>,
    pub quantiles: Option<Quantiles>,
    /// The difference from the baseline.
    pub difference: Option<Difference>,
}

#[derive(Serialize)]
pub struct Quantiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

#[derive(Serialize)]
pub struct Difference {
    pub estimate: f64,
    pub interval: Option<ConfidenceInterval>,
    pub detectable: Option<f64>,
    pub finding: Significance,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Significance {
    Higher,
    Lower,
    NoneShown,
    TooFewUnits,
    NoVariation,
}

#[derive(Clone, Copy, Default)]
struct ArmSample {
    sample: RunningStats,
    pooled: WeightedSum,
}

/// One metric's figures in each arm.
pub struct MetricSamples {
    pub name: String,
    /// It is `None` for feedback.
    pub built_in: Option<BuiltInMetric>,
    pub shape: MetricShape,
    arms: Vec<ArmSample>,
}

/// How the chance of a false difference is shared out between the comparisons.
#[derive(Serialize)]
pub struct Correction {
    /// The metric that has 5% to itself.
    pub primary: Option<String>,
    /// The arms that are compared with the baseline.
    pub arms: usize,
    /// The other metrics that have data, which share 5%.
    pub metrics: usize,
}

/// Returns every metric's figures, with those of feedback first.
pub fn metric_samples(
    totals: &ExperimentTotals,
    arms: &[&ArmTotals],
    named: &[&str],
    notes: &mut Vec<ReportNote>,
) -> Vec<MetricSamples> {
    let arm_index = |unit: &UnitTotals| {
        if unit.in_two_arms {
            return None;
        }
        arms.iter().position(|arm| arm.number == unit.arm)
    };
    let blank = vec![ArmSample::default(); arms.len()];

    // The scores are added in a fixed order, so that one log always gives the same digits.
    let mut scores: Vec<_> = totals.scores.iter().collect();
    scores.sort_unstable_by_key(|(key, _)| *key);
    let mut feedback = BTreeMap::new();
    for (&(metric, unit), &sum) in scores {
        let Some(arm) = arm_index(&totals.units[unit as usize]) else { continue };
        feedback.entry(totals.metrics.name(metric)).or_insert_with(|| blank.clone())[arm].add(sum);
    }
    let mut feedback: Vec<_> = feedback.into_iter().collect();
    // What the design names is shown, however many other names clients have sent.
    feedback.sort_by_key(|(name, samples)| {
        (!named.contains(name), Reverse(samples.iter().map(|arm| arm.sample.units).sum::<u64>()))
    });
    if feedback.len() > MAX_FEEDBACK_SHOWN {
        let message =
            format!("Of {} feedback metrics, the {MAX_FEEDBACK_SHOWN} most used are shown.", feedback.len());
        notes.push(ReportNote::new("many_metrics", message));
    }
    let feedback = feedback.into_iter().take(MAX_FEEDBACK_SHOWN).map(|(name, arms)| MetricSamples {
        name: name.to_owned(),
        built_in: None,
        shape: MetricShape::of_scores(arms.iter().map(|arm| &arm.sample)),
        arms,
    });

    let built_in = BuiltInMetric::iter().map(|metric| {
        let mut arms = blank.clone();
        for (arm, unit) in totals.units.iter().filter_map(|unit| Some((arm_index(unit)?, unit))) {
            arms[arm].add(unit.sums[metric]);
        }
        MetricSamples {
            name: <&str>::from(metric).to_owned(),
            built_in: Some(metric),
            shape: metric.shape(),
            arms,
        }
    });
    feedback.chain(built_in).collect()
}

impl MetricSamples {
    /// Returns whether a design means this metric by `name`. A built-in one goes before feedback of its name.
    pub fn is_named(&self, name: &str) -> bool {
        self.name == name && self.built_in == BuiltInMetric::named(name)
    }

    pub fn sample(&self, arm: usize) -> &RunningStats {
        &self.arms[arm].sample
    }

    pub fn scale(&self) -> MetricScale {
        self.built_in.map_or(MetricScale::Score, BuiltInMetric::scale)
    }

    pub fn result(&self, arms: &[&ArmTotals], baseline: usize, correction: &Correction) -> MetricResult {
        let Self { shape, built_in, .. } = *self;
        let base = self.sample(baseline);
        let estimate = |(index, (arm, ArmSample { sample, pooled })): (usize, (&&ArmTotals, &ArmSample))| {
            // Only feedback can be negative.
            let floor = if built_in.is_some() { 0.0 } else { f64::NEG_INFINITY };
            let interval =
                sample.interval(shape).map(|ends| ConfidenceInterval { low: ends.low.max(floor), ..ends });
            let comparable = index != baseline && sample.units > 0 && base.units > 0;
            let contrast = || sample.minus(base, shape, correction.confidence(correction.is_primary(self)));
            ArmEstimate {
                arm: arm.name.clone(),
                units: sample.units,
                mean: (sample.units > 0).then_some(sample.mean),
                interval: interval.ok(),
                no_interval: interval.err(),
                pooled: pooled.mean(),
                quantiles: built_in.and_then(|metric| Quantiles::of(arm.sketches[metric].as_ref()?)),
                difference: comparable.then(|| Difference::of(sample.mean - base.mean, contrast())),
            }
        };
        MetricResult {
            name: self.name.clone(),
            feedback: built_in.is_none(),
            primary: correction.is_primary(self),
            label: built_in
                .map_or_else(|| format!("feedback: {}", self.name), |metric| metric.label().to_owned()),
            scale: self.scale(),
            arms: arms.iter().zip(&self.arms).enumerate().map(estimate).collect(),
        }
    }
}

impl Correction {
    pub fn new(primary: Option<&str>, arms: &[&ArmTotals], metrics: &[MetricSamples]) -> Self {
        let is_counted = |metric: &&MetricSamples| {
            metric.arms.iter().any(|arm| arm.sample.units > 0)
                && !primary.is_some_and(|name| metric.is_named(name))
        };
        Self {
            primary: primary.map(str::to_owned),
            arms: arms.iter().filter(|arm| arm.requests > 0).count().max(2) - 1,
            metrics: metrics.iter().filter(is_counted).count(),
        }
    }

    pub fn is_primary(&self, metric: &MetricSamples) -> bool {
        self.primary.as_ref().is_some_and(|name| metric.is_named(name))
    }

    pub fn confidence(&self, is_primary: bool) -> Confidence {
        Confidence::REPORT.split(self.arms * if is_primary { 1 } else { self.metrics })
    }
}

impl MetricResult {
    pub fn has_data(&self) -> bool {
        self.arms.iter().any(|arm| arm.units > 0)
    }
}

impl ArmSample {
    fn add(&mut self, unit: WeightedSum) {
        if let Some(mean) = unit.mean() {
            self.sample.add(mean);
            self.pooled.add(unit);
        }
    }
}

impl Quantiles {
    fn of(sketch: &DDSketch) -> Option<Self> {
        // The sketch answers with the middle of a bin, which may lie beyond all that it saw.
        let at = |share| Some(sketch.quantile(share).ok()??.max(sketch.min()?).min(sketch.max()?));
        Some(Self { p50: at(0.5)?, p95: at(0.95)?, p99: at(0.99)? })
    }
}

impl Difference {
    pub fn of(estimate: f64, contrast: Result<Contrast, NoInterval>) -> Self {
        let finding = match &contrast {
            Ok(contrast) if contrast.interval.low > 0.0 => Significance::Higher,
            Ok(contrast) if contrast.interval.high < 0.0 => Significance::Lower,
            Ok(_) => Significance::NoneShown,
            Err(NoInterval::TooFewUnits) => Significance::TooFewUnits,
            Err(NoInterval::NoVariation) => Significance::NoVariation,
        };
        let (interval, detectable) = contrast.ok().map(|c| (c.interval, c.detectable)).unzip();
        Self { estimate, interval, detectable, finding }
    }
}
