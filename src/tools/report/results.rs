//! Each metric by arm and against the baseline. Every unit counts once, however much it sent.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use sketches_ddsketch::DDSketch;
use strum::IntoEnumIterator;

use super::ReportNote;
use super::aggregate::{ArmTotals, ExperimentTotals, UnitTotals};
use super::metric::{BuiltInMetric, MetricScale, WeightedSum};
use super::stats::{ConfidenceInterval, MetricShape, NoInterval, RunningStats};

/// The report shows this many feedback metrics: those that the most units gave.
const MAX_FEEDBACK_SHOWN: usize = 32;

#[derive(Serialize)]
pub struct MetricResult {
    pub name: String,
    pub feedback: bool,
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

pub fn metric_results(
    totals: &ExperimentTotals,
    arms: &[&ArmTotals],
    baseline: usize,
    notes: &mut Vec<ReportNote>,
) -> Vec<MetricResult> {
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
        let fresh = || (blank.clone(), MetricShape::Share);
        let (samples, shape) = feedback.entry(totals.metrics.name(metric)).or_insert_with(fresh);
        samples[arm].add(sum);
        if !(0.0..=sum.weight).contains(&sum.total) {
            *shape = MetricShape::Unbounded;
        }
    }
    let mut feedback: Vec<_> = feedback.into_iter().collect();
    feedback.sort_by_key(|(_, (samples, _))| Reverse(samples.iter().map(|c| c.sample.units).sum::<u64>()));
    if feedback.len() > MAX_FEEDBACK_SHOWN {
        let message =
            format!("Of {} feedback metrics, the {MAX_FEEDBACK_SHOWN} most used are shown.", feedback.len());
        notes.push(ReportNote::new("many_metrics", message));
    }
    let feedback =
        feedback.into_iter().take(MAX_FEEDBACK_SHOWN).map(|(name, (samples, shape))| MetricResult {
            name: name.to_owned(),
            feedback: true,
            label: format!("feedback: {name}"),
            scale: MetricScale::Score,
            arms: estimates(arms, &samples, baseline, shape, None),
        });

    let built_in = BuiltInMetric::iter().map(|metric| {
        let mut samples = blank.clone();
        for (arm, unit) in totals.units.iter().filter_map(|unit| Some((arm_index(unit)?, unit))) {
            samples[arm].add(unit.sums[metric]);
        }
        let shape = match metric.scale() {
            MetricScale::Share if metric == BuiltInMetric::SameAnswer => MetricShape::ShareOfPairs,
            MetricScale::Share => MetricShape::Share,
            _ => MetricShape::Unbounded,
        };
        MetricResult {
            name: <&str>::from(metric).to_owned(),
            feedback: false,
            label: metric.label().to_owned(),
            scale: metric.scale(),
            arms: estimates(arms, &samples, baseline, shape, Some(metric)),
        }
    });
    feedback.chain(built_in).collect()
}

fn estimates(
    arms: &[&ArmTotals],
    samples: &[ArmSample],
    baseline: usize,
    shape: MetricShape,
    metric: Option<BuiltInMetric>,
) -> Vec<ArmEstimate> {
    let base = &samples[baseline].sample;
    let estimate = |(index, (arm, ArmSample { sample, pooled })): (usize, (&&ArmTotals, &ArmSample))| {
        // Only feedback can be negative.
        let floor = if metric.is_some() { 0.0 } else { f64::NEG_INFINITY };
        let interval =
            sample.interval(shape).map(|ends| ConfidenceInterval { low: ends.low.max(floor), ..ends });
        let comparable = index != baseline && sample.units > 0 && base.units > 0;
        ArmEstimate {
            arm: arm.name.clone(),
            units: sample.units,
            mean: (sample.units > 0).then_some(sample.mean),
            interval: interval.ok(),
            no_interval: interval.err(),
            pooled: pooled.mean(),
            quantiles: metric.and_then(|metric| Quantiles::of(arm.sketches[metric].as_ref()?)),
            difference: comparable.then(|| Difference::of(sample, base, shape)),
        }
    };
    arms.iter().zip(samples).enumerate().map(estimate).collect()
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
    fn of(sample: &RunningStats, baseline: &RunningStats, shape: MetricShape) -> Self {
        let contrast = sample.minus(baseline, shape);
        let finding = match &contrast {
            Ok(contrast) if contrast.interval.low > 0.0 => Significance::Higher,
            Ok(contrast) if contrast.interval.high < 0.0 => Significance::Lower,
            Ok(_) => Significance::NoneShown,
            Err(NoInterval::TooFewUnits) => Significance::TooFewUnits,
            Err(NoInterval::NoVariation) => Significance::NoVariation,
        };
        let (interval, detectable) = contrast.ok().map(|c| (c.interval, c.detectable)).unzip();
        Self { estimate: sample.mean - baseline.mean, interval, detectable, finding }
    }
}
