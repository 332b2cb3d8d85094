//! Whether an experiment is valid, and then its results, from the audit log alone.
//!
//! The log is read once. `aggregate` keeps sums for each unit; what has to be matched across records
//! goes through `join`, on disk, so that memory follows the number of units. `docs/report.md`
//! gives the methods.

mod aggregate;
mod comparison;
pub mod format;
mod html;
mod join;
mod metric;
mod names;
mod observed;
mod placement;
mod read_stats;
mod results;
mod samplers;
mod spill;
mod stats;
mod validity;
mod weights;

use std::collections::BTreeMap;
use std::io;

pub use aggregate::LogAggregator;
use aggregate::{ExperimentTotals, PhaseTotals};
pub use html::page;
pub use read_stats::ReadStats;
pub use results::MetricResult;
use serde::Serialize;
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
}

#[derive(Serialize)]
pub struct ReportNote {
    pub code: &'static str,
    pub message: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error("the log has no experiment named {name}; {}", list_known(.known))]
    Experiment { name: String, known: Vec<String> },
    #[error("the experiment has no phase {name}; {}", list_known(.known))]
    Phase { name: String, known: Vec<String> },
    #[error("the experiment has no arm named {name}; {}", list_known(.known))]
    Baseline { name: String, known: Vec<String> },
    #[error("no request was enrolled in phase {phase} of {name}{why}")]
    NoData { name: String, phase: String, why: String },
    #[error("cannot use a temporary file; set TMPDIR to a folder with room: {0}")]
    TempFile(#[from] io::Error),
}

impl ExperimentReport {
    /// Reports on `phase`, which a unique prefix names too, or else on the phase with the newest enrolled request.
    pub fn new(
        totals: ExperimentTotals,
        phase: Option<&str>,
        baseline: Option<&str>,
    ) -> Result<Self, ReportError> {
        let chosen = choose_phase(&totals, phase)?;
        if chosen.units.is_empty() {
            let mut why = format::reasons(&chosen.excluded);
            if chosen.excluded.contains_key("no_unit") {
                why += "; clients must send what the experiment's `unit` names";
            }
            return Err(ReportError::NoData {
                name: totals.experiment.clone(),
                phase: chosen.id.clone(),
                why: if why.is_empty() { why } else { format!(" (left out: {why})") },
            });
        }
        let arms = totals.arms_of(chosen);
        let index_of = |name: &str| arms.iter().position(|arm| arm.name == name);
        let baseline = match baseline {
            Some(name) => index_of(name).ok_or_else(|| ReportError::Baseline {
                name: name.to_owned(),
                known: arms.iter().map(|arm| arm.name.clone()).collect(),
            })?,
            None => index_of("control").unwrap_or(0),
        };
        let (validity, mut notes) = validity::assess(&totals, chosen, &arms);
        let metrics = results::metric_results(&totals, &arms, baseline, &mut notes);
        notes.extend(totals.log.notes());
        let summary = |phase: &PhaseTotals| PhaseSummary {
            id: phase.id.clone(),
            first: phase.first.clone(),
            last: phase.last.clone(),
            units: phase.units.len(),
            requests: totals.arms_of(phase).iter().map(|arm| arm.requests).sum(),
        };
        Ok(Self {
            experiment: totals.experiment.clone(),
            phase: summary(chosen),
            other_phases: totals.phases.iter().filter(|phase| phase.id != chosen.id).map(summary).collect(),
            baseline: arms[baseline].name.clone(),
            validity,
            excluded: chosen.excluded.clone(),
            metrics,
            notes,
            log: totals.log,
        })
    }
}

fn choose_phase<'a>(
    totals: &'a ExperimentTotals,
    wanted: Option<&str>,
) -> Result<&'a PhaseTotals, ReportError> {
    let phases = || totals.phases.iter();
    let latest = phases().max_by_key(|phase| &phase.last).ok_or_else(|| ReportError::Experiment {
        name: totals.experiment.clone(),
        known: totals.experiments.iter().map(str::to_owned).collect(),
    })?;
    let Some(wanted) = wanted else { return Ok(latest) };
    let with_prefix: Vec<_> = phases().filter(|phase| phase.id.starts_with(wanted)).collect();
    if let [only] = with_prefix[..] {
        return Ok(only);
    }
    phases().find(|phase| phase.id == wanted).ok_or_else(|| ReportError::Phase {
        name: wanted.to_owned(),
        known: phases().map(|phase| phase.id.clone()).collect(),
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
