//! Whether an experiment is valid, and then its results, from the audit log alone.
//!
//! The log is read once. `totals` keeps sums for each unit; what has to be matched across records
//! goes through `join`, on disk, so that memory follows the number of units. `docs/report.md`
//! gives the methods.

mod aggregate;
mod aliases;
mod comparison;
pub mod format;
mod harm;
mod html;
mod join;
pub mod mirror;
mod names;
mod observed;
mod phases;
mod placement;
pub mod plan;
mod read_stats;
mod results;
mod samplers;
mod spill;
mod totals;
mod validity;
mod weights;

pub use placement::Period;
use std::collections::BTreeMap;
use std::io;

pub use aggregate::LogAggregator;
use harm::Harm;
pub use html::page;
pub use read_stats::ReadStats;
pub use results::MetricResult;
use results::{Correction, MetricSamples};
use serde::Serialize;
pub use totals::ExperimentTotals;
use totals::{ArmTotals, PhaseTotals};
pub use validity::{Validity, ValidityVerdict};

/// The result for one phase of one experiment. Its JSON form is what `report --json` prints.
#[derive(Serialize)]
pub struct ExperimentReport {
    pub experiment: String,
    pub phase: PhaseSummary,
    pub other_phases: Vec<PhaseSummary>,
    pub baseline: String,
    pub validity: Validity,
    /// The number of requests that stay out of the statistics, by reason.
    pub excluded: BTreeMap<String, u64>,
    pub metrics: Vec<MetricResult>,
    pub correction: Correction,
    /// Where an arm is shown to be worse than the baseline. The verdict says nothing of this.
    pub harms: Vec<Harm>,
    /// What limits the results without making them invalid.
    pub notes: Vec<ReportNote>,
    pub log: ReadStats,
}

#[derive(Serialize)]
pub struct PhaseSummary {
    pub id: String,
    pub first: Option<String>,
    pub last: Option<String>,
    pub units: usize,
    pub requests: u64,
    /// Whether the log shows that no gateway runs it any more.
    pub ended: bool,
}

#[derive(Serialize)]
pub struct ReportNote {
    pub code: &'static str,
    pub message: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error("the log has no experiment or mirror named {name}; {}", list_known(.known))]
    Experiment { name: String, known: Vec<String> },
    #[error("the experiment has no phase {name}; {}", list_known(.known))]
    Phase { name: String, known: Vec<String> },
    #[error("the experiment has no arm named {name}; {}", list_known(.known))]
    Baseline { name: String, known: Vec<String> },
    #[error("no request was enrolled in phase {phase} of {name}{why}")]
    NoData { name: String, phase: String, why: String },
    #[error("no copy of mirror {name} was compared with its original in phase {phase} (dropped: {why})")]
    NoPairs { name: String, phase: String, why: String },
    #[error("cannot use a temporary file; set TMPDIR to a folder with room: {0}")]
    TempFile(#[from] io::Error),
}

/// One phase's figures, before any test.
struct PhaseFigures<'t> {
    phase: &'t PhaseTotals,
    arms: Vec<&'t ArmTotals>,
    /// The baseline's index in `arms`.
    baseline: usize,
    metrics: Vec<MetricSamples>,
    correction: Correction,
    notes: Vec<ReportNote>,
}

impl ExperimentReport {
    /// Reports on `phase`, which a unique prefix names too, or else on the phase with the newest enrolled request.
    pub fn new(
        totals: ExperimentTotals,
        phase: Option<&str>,
        baseline: Option<&str>,
    ) -> Result<Self, ReportError> {
        let PhaseFigures { phase, arms, baseline, metrics, correction, notes: of_metrics } =
            PhaseFigures::new(&totals, phase, baseline)?;
        let (validity, mut notes) = validity::assess(&totals, phase, &arms);
        notes.extend(of_metrics.into_iter().chain(totals.log.notes()));
        let metrics =
            Vec::from_iter(metrics.iter().map(|metric| metric.result(&arms, baseline, &correction)));
        let summary = |phase: &PhaseTotals| PhaseSummary {
            id: phase.id.clone(),
            first: phase.first.clone(),
            last: phase.last.clone(),
            units: phase.units.len(),
            requests: totals.arms_of(phase).iter().map(|arm| arm.requests).sum(),
            ended: phases::ending(&totals, phase).is_some(),
        };
        Ok(Self {
            experiment: totals.experiment.clone(),
            phase: summary(phase),
            other_phases: totals.phases.iter().filter(|other| other.id != phase.id).map(summary).collect(),
            baseline: arms[baseline].name.clone(),
            validity,
            excluded: phase.excluded.clone(),
            harms: harm::harms(&metrics, phase.design.as_ref().map_or(&[], |design| &design.guards)),
            metrics,
            correction,
            notes,
            log: totals.log,
        })
    }
}

impl<'t> PhaseFigures<'t> {
    fn new(
        totals: &'t ExperimentTotals,
        phase: Option<&str>,
        baseline: Option<&str>,
    ) -> Result<Self, ReportError> {
        let latest =
            totals.phases.iter().max_by_key(|phase| &phase.last).ok_or_else(|| ReportError::Experiment {
                name: totals.experiment.clone(),
                known: totals.experiments.iter().map(str::to_owned).collect(),
            })?;
        let phase =
            phase.map_or(Ok(latest), |wanted| phase_named(&totals.phases, wanted, |phase| &phase.id))?;
        if phase.first.is_none() {
            let mut why = format::reasons(&phase.excluded);
            if phase.excluded.contains_key("no_unit") {
                why += "; clients must send what the experiment's `unit` names";
            }
            return Err(ReportError::NoData {
                name: totals.experiment.clone(),
                phase: phase.id.clone(),
                why: if why.is_empty() { why } else { format!(" (left out: {why})") },
            });
        }
        let design = phase.design.as_ref();
        let arms = totals.arms_of(phase);
        let index_of = |name: &str| arms.iter().position(|arm| arm.name == name);
        let baseline = match baseline {
            Some(name) => index_of(name).ok_or_else(|| ReportError::Baseline {
                name: name.to_owned(),
                known: arms.iter().map(|arm| arm.name.clone()).collect(),
            })?,
            None => index_of(design.and_then(|design| design.baseline.as_deref()).unwrap_or("control"))
                .unwrap_or(0),
        };
        let primary = design.and_then(|design| design.primary.as_deref());
        let guarded = design.iter().flat_map(|design| &design.guards).map(|guard| &*guard.metric);
        let mut notes = Vec::new();
        let metrics =
            results::metric_samples(totals, &arms, &Vec::from_iter(guarded.chain(primary)), &mut notes);
        let correction = Correction::new(primary, &arms, &metrics);
        Ok(Self { phase, arms, baseline, metrics, correction, notes })
    }
}

/// Returns the phase that has this id, or else the only one whose id starts so.
fn phase_named<'p, P>(
    phases: &'p [P],
    wanted: &str,
    id: impl Fn(&P) -> &String,
) -> Result<&'p P, ReportError> {
    if let [only] = Vec::from_iter(phases.iter().filter(|phase| id(phase).starts_with(wanted)))[..] {
        return Ok(only);
    }
    phases.iter().find(|phase| id(phase) == wanted).ok_or_else(|| ReportError::Phase {
        name: wanted.to_owned(),
        known: phases.iter().map(|phase| id(phase).clone()).collect(),
    })
}

fn list_known(known: &[String]) -> String {
    if known.is_empty() { "it has none".into() } else { format!("it has {}", known.join(", ")) }
}

impl ReportNote {
    fn new(code: &'static str, message: String) -> Self {
        Self { code, message }
    }
}
