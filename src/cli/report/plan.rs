//! The flags of `tokenweir report --plan`.

use crate::core::stats::Spread;
use crate::tools::report::ExperimentTotals;
use crate::tools::report::plan::{Basis, PlanError, SizePlan};

#[derive(clap::Args)]
#[command(next_help_heading = "Planning an experiment")]
pub struct PlanArgs {
    /// Say how many units and days it takes to show an effect, from this log or from stated figures
    #[arg(long, requires = "effect")]
    pub plan: bool,
    /// The true difference to show, in the metric's unit: 0.05 is five points of a share
    #[arg(long, value_name = "X", requires = "plan", allow_negative_numbers = true, value_parser = effect)]
    effect: Option<f64>,
    /// The metric in the log [default: the experiment's primary]
    #[arg(long, value_name = "NAME", requires = "plan", conflicts_with_all = ["mean", "sd"])]
    metric: Option<String>,
    /// Without a log: the baseline's share, for a metric in which each unit gives a yes or a no
    #[arg(long, value_name = "SHARE", requires = "plan", conflicts_with_all = ["name", "sd"], value_parser = share)]
    mean: Option<f64>,
    /// Without a log: the standard deviation between units, for any other metric
    #[arg(long, value_name = "X", requires = "plan", conflicts_with = "name", value_parser = positive)]
    sd: Option<f64>,
    /// The number of equal arms [default: the log's arms and weights, or 2]
    #[arg(long, value_name = "N", requires = "plan", value_parser = clap::value_parser!(u8).range(2..=16))]
    arms: Option<u8>,
    /// The share of units that have the metric at all [default: the log's, or 1]
    #[arg(long, value_name = "SHARE", requires = "plan", value_parser = coverage)]
    coverage: Option<f64>,
    /// How many units are enrolled for the first time each day [default: the log's]
    #[arg(long, value_name = "N", requires = "plan", value_parser = positive)]
    units_per_day: Option<f64>,
    /// The chance that the effect shows [default: 0.8]
    #[arg(long, value_name = "SHARE", requires = "plan", value_parser = power)]
    power: Option<f64>,
}

impl PlanArgs {
    pub fn plan(
        &self,
        log: Option<&ExperimentTotals>,
        phase: Option<&str>,
        baseline: Option<&str>,
    ) -> Result<SizePlan, PlanError> {
        let mut basis = match (log, self.mean) {
            (Some(totals), _) => Basis::from_log(totals, phase, baseline, self.metric.as_deref())?,
            (None, Some(mean)) => Basis::stated(Spread::of_share(mean)),
            (None, None) => {
                Basis::stated(Spread::Unbounded { variance: self.sd.unwrap_or(0.0).powi(2), tails: None })
            }
        };
        if let Some(arms) = self.arms {
            basis.split_evenly(arms.into());
        }
        basis.coverage = self.coverage.unwrap_or(basis.coverage);
        basis.units_per_day = self.units_per_day.or(basis.units_per_day);
        basis.plan(self.effect.unwrap_or(0.0), self.power.unwrap_or(0.8))
    }
}

fn number(text: &str, is_valid: impl Fn(f64) -> bool, hint: &'static str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|&number: &f64| number.is_finite() && is_valid(number)).ok_or(hint)
}

fn effect(text: &str) -> Result<f64, &'static str> {
    let hint = "write a number other than 0, in the metric's unit: 0.05 for five points of a share. A % could be points or a part of the mean";
    number(text, |effect| effect != 0.0, hint)
}

fn share(text: &str) -> Result<f64, &'static str> {
    number(
        text,
        |share| (0.0..=1.0).contains(&share),
        "write a share from 0 to 1, like 0.6; for a time or a length, use --sd",
    )
}

fn coverage(text: &str) -> Result<f64, &'static str> {
    number(text, |share| share > 0.0 && share <= 1.0, "write a share above 0 and up to 1, like 0.05")
}

fn power(text: &str) -> Result<f64, &'static str> {
    number(text, |power| (0.5..1.0).contains(&power), "write a chance from 0.5 to below 1, like 0.8")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    number(text, |number| number > 0.0, "write a number above 0, like 1500")
}
