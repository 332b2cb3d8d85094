//! The verdict: whether the results may be believed at all.

use serde::Serialize;

use super::ReportNote;
use super::comparison::{ArmComparison, ArmPair, SettingSummary};
use super::format::{minute, reasons};
use super::phases::{self, CarryOver};
use super::samplers::ArmSampler;
use super::totals::{ArmTotals, ExperimentTotals, PhaseTotals};
use super::weights::{WeightsShare, most_used};
use crate::core::experiment::EnrolmentReason;
use crate::core::record::Time;
use crate::core::stats::{RATIO_ALARM, ratio_p_value};
use crate::core::words::{count, percent};

/// These problems are a lack of proof, and not proof of a fault.
const UNPROVEN_CODES: [&str; 3] = ["unproven", "nothing_ran", "no_design"];
const LEFT_OUT_ON_PURPOSE: [&str; 5] = ["outside_share", "pinned", "exact_key", "retired", "stopped"];

#[derive(Serialize)]
pub struct Validity {
    pub verdict: ValidityVerdict,
    pub problems: Vec<ReportNote>,
    pub aa: bool,
    pub arms: Vec<ArmSummary>,
    pub pairs: Vec<ArmPair>,
    /// The test of the split. It is absent if the planned weights are not in the log.
    pub sample_ratio: Option<SampleRatio>,
    pub units_in_two_arms: u64,
    /// It is absent unless units came back from an earlier phase in which they got something else.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub carry_over: Option<CarryOver>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ValidityVerdict {
    Valid,
    Unproven,
    Invalid,
}

#[derive(Serialize)]
pub struct ArmSummary {
    pub name: String,
    pub units: u64,
    pub share: f64,
    pub planned_share: Option<f64>,
    pub requests: u64,
    pub answered: u64,
    /// It is there if the arm was retired or stopped in this phase.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<ArmEnd>,
    pub settings: Vec<SettingSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampler: Option<ArmSampler>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub weights: Vec<WeightsShare>,
}

#[derive(Serialize)]
pub struct ArmEnd {
    pub reason: EnrolmentReason,
    /// When one of its units first got something else. None has yet, if it is absent.
    pub time: Option<Time>,
}

#[derive(Serialize)]
pub struct SampleRatio {
    pub p_value: f64,
    pub mismatch: bool,
}

/// Returns a phase's validity, and the notes that limit its results without making them invalid.
pub fn assess(
    totals: &ExperimentTotals,
    phase: &PhaseTotals,
    arms: &[&ArmTotals],
) -> (Validity, Vec<ReportNote>) {
    let design = phase.design.as_ref();
    let mut comparison = ArmComparison::new(&totals.catalog, design, arms);
    let pairs = comparison.pairs();
    let units = || phase.units.values().map(|&unit| &totals.units[unit as usize]);
    let units_in_two_arms = units().filter(|unit| unit.in_two_arms).count() as u64;
    let mut measured_notes = totals.weights.notes(design, arms, &totals.names);
    let summary = |arm: &&ArmTotals| {
        let own = units().filter(|unit| unit.arm == arm.number && !unit.in_two_arms).count() as u64;
        let planned_share = design.map(|design| {
            let weights: f64 = design.arms.iter().map(|(_, planned)| planned.weight).sum();
            let planned =
                design.arms.iter().find(|(name, planned)| *name == arm.name && planned.weight > 0.0);
            planned.map_or(0.0, |(_, planned)| planned.weight / weights)
        });
        let is_retired =
            design.and_then(|design| design.arm(&arm.name)).is_some_and(|planned| planned.retired);
        let reason =
            if is_retired { Some(EnrolmentReason::Retired) } else { arm.ended.map(|(_, reason)| reason) };
        ArmSummary {
            ended: reason.map(|reason| ArmEnd { reason, time: arm.ended.map(|(time, _)| Time(time)) }),
            name: arm.name.clone(),
            units: own,
            share: own as f64 / (phase.units.len() as u64 - units_in_two_arms).max(1) as f64,
            planned_share,
            requests: arm.requests,
            answered: arm.observed.requests,
            settings: comparison.settings(arm),
            sampler: totals.knows_of_measuring.then(|| {
                totals.samplers.assess(&phase.id, arm, &mut comparison.problems, &mut measured_notes)
            }),
            weights: most_used(arm, &totals.names),
        }
    };
    let carry_over = CarryOver::of(totals, phase, arms);
    let arms: Vec<_> = arms.iter().map(summary).collect();
    let split: Option<Vec<_>> = arms.iter().map(|arm| Some((arm.units, arm.planned_share?))).collect();
    let p_value = split.map(|split| ratio_p_value(&split));
    let mut validity = Validity {
        verdict: ValidityVerdict::Valid,
        problems: comparison.problems,
        aa: design.is_some_and(|design| design.aa),
        arms,
        pairs,
        sample_ratio: p_value.map(|p_value| SampleRatio { p_value, mismatch: p_value <= RATIO_ALARM }),
        units_in_two_arms,
        carry_over,
    };
    let mut notes =
        Vec::from_iter(phases::ending(totals, phase).into_iter().chain(phases::interruption(totals, phase)));
    if let Some(carry_over) = &validity.carry_over {
        if carry_over.is_problem() { &mut validity.problems } else { &mut notes }.extend(carry_over.note());
    }
    validity.conclude();
    notes.extend(caveats(phase, &validity.arms).into_iter().chain(comparison.notes).chain(measured_notes));
    (validity, notes)
}

/// Returns notes for the cases in which the arms differed as they should, but the figures may not be about what the reader takes them for.
fn caveats(phase: &PhaseTotals, arms: &[ArmSummary]) -> Vec<ReportNote> {
    let mut notes = Vec::new();
    let mut ineligible = phase.excluded.clone();
    ineligible.retain(|reason, _| !LEFT_OUT_ON_PURPOSE.contains(&reason.as_str()));
    let left_out: u64 = ineligible.values().sum();
    let enrolled = arms.iter().map(|arm| arm.requests).sum();
    if left_out > enrolled {
        let message = format!(
            "Most requests could not take part: {}, against {} enrolled.",
            reasons(&ineligible),
            count(enrolled)
        );
        notes.push(ReportNote::new("mostly_left_out", message));
    }
    for arm in arms.iter().filter(|arm| arm.answered > 0 && arm.is_mostly_unanswered()) {
        let name = &arm.name;
        let answered = count(arm.answered);
        let requests = count(arm.requests);
        let message = format!("Only {answered} of the {requests} requests of {name} were answered.");
        notes.push(ReportNote::new("mostly_unanswered", message));
    }
    for ArmSummary { name, ended, .. } in arms {
        let Some(ArmEnd { reason, time }) = ended else { continue };
        let (code, how) = match reason {
            EnrolmentReason::Retired => ("arm_retired", "was retired"),
            _ => ("arm_stopped", "was stopped"),
        };
        let when = time.map(|time| format!(" by {} UTC", minute(&time.0.to_string()))).unwrap_or_default();
        let message = format!("{name} {how}{when}, so its figures cover a shorter time than the others'.");
        notes.push(ReportNote::new(code, message));
    }
    if let keys @ 2.. = phase.keys.count_ones() {
        let message = format!(
            "These records were written with {keys} audit keys, so one user may count as several units and \
             the intervals may be too narrow. Give all replicas one [audit] secret, and keep it."
        );
        notes.push(ReportNote::new("several_keys", message));
    }
    notes
}

impl ArmSummary {
    pub fn is_mostly_unanswered(&self) -> bool {
        self.answered * 2 < self.requests
    }
}

impl Validity {
    fn conclude(&mut self) {
        let mut problem = |code, message| self.problems.push(ReportNote::new(code, message));
        let is_planned = |arm: &ArmSummary| arm.planned_share != Some(0.0) && arm.ended.is_none();
        let in_use = || self.arms.iter().filter(|arm| is_planned(arm) || arm.requests > 0);
        for arm in in_use().filter(|arm| arm.answered == 0) {
            problem(
                "nothing_ran",
                format!("No request of {} was answered, so nothing shows what it runs.", arm.name),
            );
        }
        if in_use().count() < 2 {
            problem("nothing_ran", "Only one arm is in use, so there is nothing to compare.".into());
        }
        match &self.sample_ratio {
            None => problem(
                "no_design",
                "The log has no experiment record for this phase, so the split cannot be checked.".into(),
            ),
            Some(SampleRatio { mismatch: true, .. }) => {
                let arm = |arm: &ArmSummary| {
                    let planned = percent(arm.planned_share.unwrap_or(0.0));
                    format!("{} has {} for {planned}", arm.name, percent(arm.share))
                };
                let arms = self.arms.iter().map(arm).collect::<Vec<_>>().join(", ");
                let advice = "Look for records that one arm loses, or clients that change their id.";
                problem("sample_ratio", format!("Units are not split as planned: {arms}. {advice}"));
            }
            Some(_) => {}
        }
        if self.units_in_two_arms > 0 {
            let units = count(self.units_in_two_arms);
            let message =
                format!("Units seen in two arms, and left out: {units}. Assignment was not sticky.");
            problem("units_in_two_arms", message);
        }
        self.verdict = match &self.problems[..] {
            [] => ValidityVerdict::Valid,
            problems if problems.iter().all(|problem| UNPROVEN_CODES.contains(&problem.code)) => {
                ValidityVerdict::Unproven
            }
            _ => ValidityVerdict::Invalid,
        };
    }
}
