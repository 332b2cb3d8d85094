//! Each metric by arm and against the baseline. Every unit counts once, however much it sent.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use sketches_ddsketch::DDSketch;
use strum::IntoEnumIterator;

use super::Remark;
use super::metric::{Metric, Scale, Sum};
use super::stats::{Interval, NoInterval, Sample, Shape};
use super::tally::{Arm, Counted, Unit};

/// Those that the most units gave.
const MAX_FEEDBACK_SHOWN: usize = 32;

#[derive(Serialize)]
pub struct Figure {
    pub name: String,
    pub feedback: bool,
    pub label: String,
    pub scale: Scale,
    pub arms: Vec<Estimate>,
}

#[derive(Serialize)]
pub struct Estimate {
    pub arm: String,
    pub units: u64,
    /// Of the units' own means.
    pub mean: Option<f64>,
    pub interval: Option<Interval>,
    pub no_interval: Option<NoInterval>,
    /// Over all requests, or tokens for the hit ratio, as a dashboard has it. Heavy units weigh more.
    pub pooled: Option<f64>,
    pub quantiles: Option<Quantiles>,
    /// Against the baseline.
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
    pub interval: Option<Interval>,
    pub detectable: Option<f64>,
    pub finding: Finding,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Higher,
    Lower,
    NoneShown,
    TooFewUnits,
    NoVariation,
}

#[derive(Clone, Copy, Default)]
struct Column {
    sample: Sample,
    pooled: Sum,
}

pub fn figures(counted: &Counted, arms: &[&Arm], baseline: usize, notes: &mut Vec<Remark>) -> Vec<Figure> {
    let place =
        |unit: &Unit| arms.iter().position(|arm| arm.number == unit.arm).filter(|_| !unit.in_two_arms);
    let blank = vec![Column::default(); arms.len()];

    // In a fixed order, so that one log always gives the same digits.
    let mut scores: Vec<_> = counted.scores.iter().collect();
    scores.sort_unstable_by_key(|(key, _)| *key);
    let mut feedback = BTreeMap::new();
    for (&(metric, unit), &sum) in scores {
        let Some(arm) = place(&counted.units[unit as usize]) else { continue };
        let fresh = || (blank.clone(), Shape::Share);
        let (columns, shape) = feedback.entry(counted.metrics.name(metric)).or_insert_with(fresh);
        columns[arm].add(sum);
        if !(0.0..=sum.weight).contains(&sum.total) {
            *shape = Shape::Unbounded;
        }
    }
    let mut feedback: Vec<_> = feedback.into_iter().collect();
    feedback.sort_by_key(|(_, (columns, _))| Reverse(columns.iter().map(|c| c.sample.units).sum::<u64>()));
    if feedback.len() > MAX_FEEDBACK_SHOWN {
        let message =
            format!("Of {} feedback metrics, the {MAX_FEEDBACK_SHOWN} most used are shown.", feedback.len());
        notes.push(Remark::new("many_metrics", message));
    }
    let feedback = feedback.into_iter().take(MAX_FEEDBACK_SHOWN).map(|(name, (columns, shape))| Figure {
        name: name.to_owned(),
        feedback: true,
        label: format!("feedback: {name}"),
        scale: Scale::Score,
        arms: estimates(arms, &columns, baseline, shape, None),
    });

    let built_in = Metric::iter().map(|metric| {
        let mut columns = blank.clone();
        for (arm, unit) in counted.units.iter().filter_map(|unit| Some((place(unit)?, unit))) {
            columns[arm].add(unit.sums[metric]);
        }
        let shape = match metric.scale() {
            Scale::Share if metric == Metric::SameAnswer => Shape::ShareOfPairs,
            Scale::Share => Shape::Share,
            _ => Shape::Unbounded,
        };
        Figure {
            name: <&str>::from(metric).to_owned(),
            feedback: false,
            label: metric.label().to_owned(),
            scale: metric.scale(),
            arms: estimates(arms, &columns, baseline, shape, Some(metric)),
        }
    });
    feedback.chain(built_in).collect()
}

fn estimates(
    arms: &[&Arm],
    columns: &[Column],
    baseline: usize,
    shape: Shape,
    metric: Option<Metric>,
) -> Vec<Estimate> {
    let base = &columns[baseline].sample;
    let estimate = |(place, (arm, Column { sample, pooled })): (usize, (&&Arm, &Column))| {
        // Only feedback can be negative.
        let floor = if metric.is_some() { 0.0 } else { f64::NEG_INFINITY };
        let interval = sample.interval(shape).map(|ends| Interval { low: ends.low.max(floor), ..ends });
        let comparable = place != baseline && sample.units > 0 && base.units > 0;
        Estimate {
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
    arms.iter().zip(columns).enumerate().map(estimate).collect()
}

impl Figure {
    pub fn has_data(&self) -> bool {
        self.arms.iter().any(|arm| arm.units > 0)
    }
}

impl Column {
    fn add(&mut self, unit: Sum) {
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
    fn of(sample: &Sample, baseline: &Sample, shape: Shape) -> Self {
        let contrast = sample.minus(baseline, shape);
        let finding = match &contrast {
            Ok(contrast) if contrast.interval.low > 0.0 => Finding::Higher,
            Ok(contrast) if contrast.interval.high < 0.0 => Finding::Lower,
            Ok(_) => Finding::NoneShown,
            Err(NoInterval::TooFewUnits) => Finding::TooFewUnits,
            Err(NoInterval::NoVariation) => Finding::NoVariation,
        };
        let (interval, detectable) = contrast.ok().map(|c| (c.interval, c.detectable)).unzip();
        Self { estimate: sample.mean - baseline.mean, interval, detectable, finding }
    }
}
