//! How many units and days an experiment needs, for our intervals to show a given effect.

use serde::Serialize;

use super::results::Correction;
use super::{ExperimentTotals, PhaseFigures, ReportError, format};
use crate::core::record::view::ArmView;
use crate::core::stats::{MIN_UNITS, PlannedTest, Spread};
use crate::core::words::{count, percent, rounded};

/// A report mostly has about so many metrics with data, its own and one of feedback.
const USUAL_METRICS: usize = 10;
const MILLISECONDS_PER_DAY: f64 = 86_400_000.0;

/// What is known before the experiment, from a log or from the operator.
pub struct Basis {
    pub spread: Spread,
    /// The shares of the units that the baseline and the smallest other arm get.
    pub shares: [f64; 2],
    pub arms: usize,
    /// How many metrics share the chance of a false difference, if none is primary.
    pub metrics: usize,
    /// The share of the units that have the metric at all.
    pub coverage: f64,
    /// How many units come for the first time each day.
    pub units_per_day: Option<f64>,
    /// Where the figures come from, and what that leaves in doubt.
    pub notes: Vec<String>,
}

/// Its JSON form is what `report --plan --json` prints.
#[derive(Serialize)]
pub struct SizePlan {
    pub effect: f64,
    pub power: f64,
    pub arms: usize,
    /// What it takes if the experiment names this metric as its `primary`, and if not.
    pub as_primary: Size,
    pub among_all: Size,
    pub metrics: usize,
    pub coverage: f64,
    pub units_per_day: Option<f64>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Size {
    /// The units that must have the metric, in all arms together.
    pub scored_units: u64,
    /// The units that must be enrolled for that.
    pub units: u64,
    pub days: Option<f64>,
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(transparent)]
    Report(#[from] ReportError),
    #[error("the experiment names no primary metric; choose one with --metric: {0}")]
    NoMetric(String),
    #[error("under {MIN_UNITS} units of the baseline have {metric}; those that enough have: {known}")]
    TooLittle { metric: String, known: String },
    #[error(
        "every unit of the baseline has the same figure, so there is no noise to plan against; state one with --sd"
    )]
    NoVariation,
    #[error(
        "this metric is a share, and {mean} with an effect of {effect} leaves 0 to 1; five points are 0.05"
    )]
    OutOfRange { mean: String, effect: f64 },
    #[error("no experiment has enough units to show so small an effect")]
    TooSmall,
}

impl Basis {
    pub fn stated(spread: Spread) -> Self {
        let shares = [0.5; 2];
        Self {
            spread,
            shares,
            arms: 2,
            metrics: USUAL_METRICS,
            coverage: 1.0,
            units_per_day: None,
            notes: Vec::new(),
        }
    }

    /// Takes the baseline's figures from an experiment that has run. Without a `metric`, it is the primary one.
    pub fn from_log(
        totals: &ExperimentTotals,
        phase: Option<&str>,
        baseline: Option<&str>,
        metric: Option<&str>,
    ) -> Result<Self, PlanError> {
        let PhaseFigures { phase, arms, baseline, metrics, correction, .. } =
            PhaseFigures::new(totals, phase, baseline)?;
        let usable = || metrics.iter().filter(|metric| metric.sample(baseline).units >= MIN_UNITS);
        let known = || {
            Some(format::list(usable().map(|it| it.name.clone())))
                .filter(|it| !it.is_empty())
                .unwrap_or("none".into())
        };
        let name = metric.or(correction.primary.as_deref()).ok_or_else(|| PlanError::NoMetric(known()))?;
        let metric = usable().find(|metric| metric.is_named(name));
        let metric = metric.ok_or_else(|| PlanError::TooLittle { metric: name.into(), known: known() })?;
        let sample = metric.sample(baseline);

        let running = phase.design.iter().flat_map(|design| &design.arms).filter(|(_, arm)| !arm.retired);
        let all: f64 = phase.design.iter().flat_map(|design| &design.arms).map(|(_, arm)| arm.weight).sum();
        let (own, others): (Vec<_>, Vec<_>) = running.partition(|(name, _)| *name == arms[baseline].name);
        let smallest = |arms: &[&(String, ArmView)]| {
            arms.iter().map(|(_, arm)| arm.weight / all).filter(|share| *share > 0.0).min_by(f64::total_cmp)
        };
        let units = || phase.units.values().map(|&unit| &totals.units[unit as usize]);
        let in_baseline = units().filter(|unit| unit.arm == arms[baseline].number && unit.has_run()).count();
        let rate = new_units_per_day(units().map(|unit| unit.first_seen).collect(), phase.last.as_deref());
        let mut notes = vec![format!(
            "From phase {}: {name} is {} over {} units of {}.",
            phase.id,
            format::amount(sample.mean, metric.scale()),
            count(sample.units),
            arms[baseline].name
        )];
        if rate.is_some_and(|(_, days)| days < 1.0) {
            notes.push(
                "The log spans under a day, so the days are a rough guess; --units-per-day states the rate."
                    .into(),
            );
        }
        Ok(Self {
            spread: Spread::of(sample, metric.shape),
            shares: smallest(&own).zip(smallest(&others)).map_or([1.0 / arms.len() as f64; 2], Into::into),
            arms: if others.is_empty() { arms.len().max(2) } else { others.len() + 1 },
            metrics: correction.metrics + usize::from(correction.primary.is_some()),
            coverage: sample.units as f64 / in_baseline as f64,
            units_per_day: rate.map(|(rate, _)| rate),
            notes,
        })
    }

    pub fn split_evenly(&mut self, arms: usize) {
        (self.arms, self.shares) = (arms, [1.0 / arms as f64; 2]);
    }

    pub fn plan(self, effect: f64, power: f64) -> Result<SizePlan, PlanError> {
        let Self { spread, shares, arms, metrics, coverage, units_per_day, notes } = self;
        match spread {
            Spread::Share { mean, .. } if !(0.0..=1.0).contains(&(mean + effect)) => {
                return Err(PlanError::OutOfRange { mean: rounded(mean), effect });
            }
            Spread::Unbounded { variance, .. } if variance <= 0.0 => return Err(PlanError::NoVariation),
            _ => {}
        }
        let size = |is_primary| {
            let confidence = Correction { primary: None, arms: arms - 1, metrics }.confidence(is_primary);
            let scored_units = PlannedTest { spread, effect, shares, confidence }
                .units_for(power)
                .ok_or(PlanError::TooSmall)?;
            let units = (scored_units as f64 / coverage).ceil();
            Ok::<_, PlanError>(Size {
                scored_units,
                units: units as u64,
                days: units_per_day.map(|rate| units / rate),
            })
        };
        Ok(SizePlan {
            effect,
            power,
            arms,
            as_primary: size(true)?,
            among_all: size(false)?,
            metrics,
            coverage,
            units_per_day,
            notes,
        })
    }
}

impl SizePlan {
    pub fn lines(&self) -> Vec<String> {
        let size = |Size { scored_units, units, days }: &Size| {
            let scored = if scored_units < units {
                format!(", of which {} have the metric", count(*scored_units))
            } else {
                String::new()
            };
            let days = match *days {
                Some(..1.0) => ", in under a day".to_owned(),
                Some(days) => format!(", in about {days:.1} days"),
                None => String::new(),
            };
            format!("{} units{scored}{days}", count(*units))
        };
        let rate = match self.units_per_day {
            Some(rate) => {
                format!(
                    "The days are at {} new units a day. Users who come back add none.",
                    count(rate.ceil() as u64)
                )
            }
            None => "--units-per-day gives the days too.".to_owned(),
        };
        let mut lines = vec![
            format!(
                "To show a difference of {:+} with a chance of {}, in {} arms together:",
                self.effect,
                percent(self.power),
                self.arms
            ),
            format!("  as the primary metric: {}", size(&self.as_primary)),
            format!("  as one of {} metrics: {}", self.metrics, size(&self.among_all)),
            String::new(),
        ];
        lines.extend(self.notes.iter().cloned().chain([rate]));
        lines
    }
}

/// Returns the rate of new units in the later half of a phase, and the days that it spans. The earlier half has all the
/// regular users, who will not be new again.
fn new_units_per_day(first_seen: Vec<i64>, last: Option<&str>) -> Option<(f64, f64)> {
    let (start, end) = (*first_seen.iter().min()?, last?.parse::<jiff::Timestamp>().ok()?.as_millisecond());
    let days = (end - start) as f64 / MILLISECONDS_PER_DAY;
    let late = first_seen.iter().filter(|&&time| (start.midpoint(end) + 1..=end).contains(&time)).count();
    (late > 0).then(|| (late as f64 / (days / 2.0), days))
}
