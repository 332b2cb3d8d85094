//! Whether an experiment is valid, and then its results, from the audit log alone.
//!
//! The log is read once. `tally` keeps sums for each unit; what has to be matched across records
//! goes through `join`, on disk, so that memory follows the number of units. `docs/report.md`
//! gives the methods.

mod html;
mod inspection;
mod join;
mod line;
mod metric;
mod names;
mod ran;
mod reading;
mod results;
mod spill;
mod stats;
mod tally;
mod validity;
pub mod words;

use std::collections::BTreeMap;
use std::io;

pub use html::page;
pub use reading::Reading;
pub use results::Figure;
use serde::Serialize;
pub use tally::Tally;
use tally::{Counted, Phase};
pub use validity::{Validity, Verdict};

#[derive(Serialize)]
pub struct Report {
    pub experiment: String,
    pub phase: PhaseSummary,
    pub other_phases: Vec<PhaseSummary>,
    pub baseline: String,
    pub validity: Validity,
    /// Requests that stay out of the statistics, by reason.
    pub excluded: BTreeMap<String, u64>,
    pub metrics: Vec<Figure>,
    /// What limits the results without making them invalid.
    pub notes: Vec<Remark>,
    pub log: Reading,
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
pub struct Remark {
    pub code: &'static str,
    pub message: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the log has no experiment named {name}; {}", there(.known))]
    Experiment { name: String, known: Vec<String> },
    #[error("the experiment has no phase {name}; {}", there(.known))]
    Phase { name: String, known: Vec<String> },
    #[error("the experiment has no arm named {name}; {}", there(.known))]
    Baseline { name: String, known: Vec<String> },
    #[error("no request was enrolled in phase {phase} of {name}{why}")]
    NoData { name: String, phase: String, why: String },
    #[error("cannot use a temporary file; set TMPDIR to a folder with room: {0}")]
    Scratch(#[from] io::Error),
}

impl Report {
    /// Without `phase`, the one with the newest enrolled request. A unique prefix names a phase too.
    pub fn of(counted: Counted, phase: Option<&str>, baseline: Option<&str>) -> Result<Self, Error> {
        let chosen = choose(&counted, phase)?;
        if chosen.units.is_empty() {
            let mut why = words::reasons(&chosen.excluded);
            if chosen.excluded.contains_key("no_unit") {
                why += "; clients must send what the experiment's `unit` names";
            }
            return Err(Error::NoData {
                name: counted.experiment.clone(),
                phase: chosen.id.clone(),
                why: if why.is_empty() { why } else { format!(" (left out: {why})") },
            });
        }
        let arms = counted.arms_of(chosen);
        let named = |name: &str| arms.iter().position(|arm| arm.name == name);
        let baseline = match baseline {
            Some(name) => named(name).ok_or_else(|| Error::Baseline {
                name: name.to_owned(),
                known: arms.iter().map(|arm| arm.name.clone()).collect(),
            })?,
            None => named("control").unwrap_or(0),
        };
        let (validity, mut notes) = validity::judge(&counted, chosen, &arms);
        let metrics = results::figures(&counted, &arms, baseline, &mut notes);
        notes.extend(counted.log.remarks());
        let summary = |phase: &Phase| PhaseSummary {
            id: phase.id.clone(),
            first: phase.first.clone(),
            last: phase.last.clone(),
            units: phase.units.len(),
            requests: counted.arms_of(phase).iter().map(|arm| arm.requests).sum(),
        };
        Ok(Self {
            experiment: counted.experiment.clone(),
            phase: summary(chosen),
            other_phases: counted.phases.iter().filter(|phase| phase.id != chosen.id).map(summary).collect(),
            baseline: arms[baseline].name.clone(),
            validity,
            excluded: chosen.excluded.clone(),
            metrics,
            notes,
            log: counted.log,
        })
    }
}

fn choose<'a>(counted: &'a Counted, wanted: Option<&str>) -> Result<&'a Phase, Error> {
    let phases = || counted.phases.iter();
    let latest = phases().max_by_key(|phase| &phase.last).ok_or_else(|| Error::Experiment {
        name: counted.experiment.clone(),
        known: counted.experiments.iter().map(str::to_owned).collect(),
    })?;
    let Some(wanted) = wanted else { return Ok(latest) };
    let mut alike = phases().filter(|phase| phase.id.starts_with(wanted));
    let unique = alike.next().filter(|_| alike.next().is_none());
    phases().find(|phase| phase.id == wanted).or(unique).ok_or_else(|| Error::Phase {
        name: wanted.to_owned(),
        known: phases().map(|phase| phase.id.clone()).collect(),
    })
}

fn there(known: &[String]) -> String {
    if known.is_empty() { "it has none".into() } else { format!("it has {}", known.join(", ")) }
}

impl Remark {
    fn new(code: &'static str, message: String) -> Self {
        Self { code, message }
    }
}
