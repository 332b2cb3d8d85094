//! How a phase stands among the experiment's others: whether it has ended, and whether an earlier one weighs on it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::ReportNote;
use super::totals::{ArmTotals, ExperimentTotals, PhaseTotals};
use crate::core::stats::{RATIO_ALARM, balance_p_value};
use crate::core::words::percent;

/// Where the arms' pasts differ in a smaller share of their units, that is a note and no problem.
const NOTABLE_IMBALANCE: f64 = 0.01;

/// The test of whether the arms are balanced in where their units were before.
#[derive(Serialize)]
pub struct CarryOver {
    /// The earlier phase that the arms are least balanced in.
    pub phase: String,
    /// The units of this phase that ran in that one too.
    pub units: u64,
    pub p_value: f64,
    /// The largest difference between two arms' pasts, as a share of their units.
    pub imbalance: f64,
    #[serde(skip)]
    example: String,
}

/// The returning units of one earlier phase: for each earlier treatment, by an arm's name, their number in each arm.
type Pasts<'a> = BTreeMap<&'a str, Vec<u64>>;

impl CarryOver {
    /// Returns `None` if no unit has a past that could matter.
    pub fn of(totals: &ExperimentTotals, phase: &PhaseTotals, arms: &[&ArmTotals]) -> Option<Self> {
        let mut sizes = vec![0; arms.len()];
        for &unit in phase.units.values() {
            let arm = totals.units[unit as usize].arm;
            arms.iter().position(|own| own.number == arm).inspect(|&arm| sizes[arm] += 1);
        }
        // Of two phases that began at one time, the log has the earlier first.
        let position = totals.phases.iter().position(|other| other.id == phase.id)?;
        let phases = totals.phases.iter().enumerate();
        let earlier = phases.filter(|(index, other)| {
            other.first.is_some() && (&other.first, *index) < (&phase.first, position)
        });
        let test = |(_, earlier): (usize, &PhaseTotals)| {
            let pasts = pasts(totals, earlier, phase, arms)?;
            let (imbalance, example) = largest_imbalance(&pasts, &sizes, arms)?;
            let groups = Vec::from_iter(pasts.into_values());
            let (units, p_value) = (groups.iter().flatten().sum(), balance_p_value(&groups));
            Some(Self { phase: earlier.id.clone(), units, p_value, imbalance, example })
        };
        let mut tests = Vec::from_iter(earlier.filter_map(test));
        let count = tests.len() as f64;
        tests.iter_mut().for_each(|test| test.p_value = (test.p_value * count).min(1.0));
        tests
            .into_iter()
            .min_by(|a, b| b.is_problem().cmp(&a.is_problem()).then(a.p_value.total_cmp(&b.p_value)))
    }

    pub fn is_problem(&self) -> bool {
        self.p_value <= RATIO_ALARM && self.imbalance >= NOTABLE_IMBALANCE
    }

    pub fn note(&self) -> Option<ReportNote> {
        let Self { phase, example, .. } = self;
        let what =
            format!("The arms of phase {phase} are not evenly spread over the present arms: {example}.");
        if self.is_problem() {
            let advice = "A lasting effect of an earlier arm would look like an effect of a present one. \
                          Set a new `salt` to reassign the units, and end an arm with `retired = true`.";
            return Some(ReportNote::new("carry_over", format!("{what} {advice}")));
        }
        (self.p_value <= RATIO_ALARM)
            .then(|| ReportNote::new("slight_carry_over", format!("{what} That is too few to matter much.")))
    }
}

/// Returns `None` if every returning unit gets just what it got before, so that the same test goes on.
fn pasts<'t>(
    totals: &'t ExperimentTotals,
    earlier: &'t PhaseTotals,
    phase: &PhaseTotals,
    arms: &[&ArmTotals],
) -> Option<Pasts<'t>> {
    let mut by_arm = Pasts::new();
    for (digest, &unit) in &phase.units {
        let before =
            earlier.units.get(digest).map(|&unit| &totals.units[unit as usize]).filter(|it| it.has_run());
        let arm = arms.iter().position(|arm| arm.number == totals.units[unit as usize].arm);
        if let (Some(before), Some(arm)) = (before, arm) {
            by_arm.entry(&totals.arm(before.arm).name).or_insert_with(|| vec![0; arms.len()])[arm] += 1;
        }
    }
    let design_of = |name: &str| earlier.design.as_ref()?.arm(name);
    let goes_on = |was: &str, now: &ArmTotals| {
        let designs = design_of(was).zip(phase.design.as_ref().and_then(|design| design.arm(&now.name)));
        designs.is_some_and(|(before, now)| before.treats_like(now))
    };
    if by_arm
        .iter()
        .all(|(was, units)| arms.iter().zip(units).all(|(now, &units)| units == 0 || goes_on(was, now)))
    {
        return None;
    }
    // Arms that set the same, as those of an A/A test do, are one past.
    let mut pasts = Pasts::new();
    for (name, units) in by_arm {
        let is_alike =
            |other: &&str| design_of(name).zip(design_of(other)).is_some_and(|(a, b)| a.treats_like(b));
        let past = pasts.keys().copied().find(is_alike).unwrap_or(name);
        let sums = pasts.entry(past).or_insert_with(|| vec![0; arms.len()]);
        sums.iter_mut().zip(units).for_each(|(sum, units)| *sum += units);
    }
    Some(pasts)
}

/// Returns the largest difference between two arms in the share of their units that had one past, and that in words.
fn largest_imbalance(pasts: &Pasts, sizes: &[u64], arms: &[&ArmTotals]) -> Option<(f64, String)> {
    let of_past = |(past, units): (&&str, &Vec<u64>)| {
        let in_use = (0..arms.len()).filter(|&arm| sizes[arm] > 0);
        let shares = in_use.map(|arm| (units[arm] as f64 / sizes[arm] as f64, &arms[arm].name));
        let (most, in_one) = shares.clone().max_by(|a, b| a.0.total_cmp(&b.0))?;
        let (least, in_other) = shares.min_by(|a, b| a.0.total_cmp(&b.0))?;
        Some((
            most - least,
            format!("{} of {in_one} were in {past}, and {} of {in_other}", percent(most), percent(least)),
        ))
    };
    pasts.iter().filter_map(of_past).max_by(|a, b| a.0.total_cmp(&b.0))
}

/// Returns a note if the log shows that no gateway runs the phase any more.
pub fn ending(totals: &ExperimentTotals, phase: &PhaseTotals) -> Option<ReportNote> {
    let set_at = phase.design.as_ref().map(|design| &design.time);
    let is_after = |time: &String| Some(time) > phase.last.as_ref() && Some(time) > set_at;
    let began_after = |other: &&PhaseTotals| {
        other.id != phase.id
            && other.design.iter().map(|design| &design.time).chain(&other.last).any(is_after)
    };
    let newest =
        totals.phases.iter().filter(began_after).max_by_key(|other| other.design.as_ref().map(|it| &it.time));
    let why = if let Some(newest) = newest {
        format!("phase {} came after it", newest.id)
    } else {
        let configured = totals.configured.as_ref().filter(|configured| is_after(&configured.time))?;
        // Lines of release 0.1.0 name no configuration.
        phase.configs.iter().next()?;
        phase
            .configs
            .find(&configured.config)
            .is_none()
            .then_some("the experiment is no longer configured")?
            .to_owned()
    };
    Some(ReportNote::new("phase_ended", format!("This phase has ended: {why}.")))
}

/// Returns a note if another phase ran in the middle of this one, as after a change that was taken back.
pub fn interruption(totals: &ExperimentTotals, phase: &PhaseTotals) -> Option<ReportNote> {
    let inner = totals.phases.iter().find(|other| other.first > phase.first && other.last < phase.last)?;
    let message =
        format!("Phase {} ran in the middle of this one, and may have given its users other arms.", inner.id);
    Some(ReportNote::new("interrupted", message))
}
