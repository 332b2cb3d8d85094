//! Raises the finding `arms_alike`. An experiment's arms may come to run alike after they were checked, through a
//! backend's settings or through what clients send.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use crate::core::config::{Config, Experiment};
use crate::core::drift::join;
use crate::core::experiment::{ALGORITHM, EnrolmentReason, ExperimentProblem, Exposure};
use crate::core::moves::{Moves, UnitCounter};
use crate::core::record::view::ExperimentView;
use crate::core::record::{FindingCode, LogEntry, Time};
use crate::core::sync::lock;
use crate::proxy::services::{Services, Subject};

/// An experiment is flagged when more than this many of its last 32 eligible requests would have run alike.
const FLAG_ABOVE: u32 = 16;
/// The flag clears well below that, so that the finding does not flap.
const CLEAR_BELOW: u32 = 8;

/// Watches the running experiments, and keeps the finding up to date.
pub struct ExperimentMonitor {
    services: Arc<Services>,
    /// Requests take this lock, so it is held only to store a result and never to work one out.
    state: Mutex<MonitorState>,
}

#[derive(Default)]
struct MonitorState {
    /// The problems that follow from the backends' settings.
    problems: Vec<ExperimentProblem>,
    /// The running experiments, by name.
    recent: BTreeMap<String, RecentRequests>,
}

struct RecentRequests {
    phase: String,
    /// There is one bit for each request, which is set if the arms would have run it alike.
    alike: u32,
    is_flagged: bool,
    /// The units that have had an arm in this phase.
    units: UnitCounter,
}

impl ExperimentMonitor {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        Arc::new(Self { services, state: Mutex::default() })
    }

    /// Makes the configuration's experiments the running ones. Their designs go into the log before any request that is enrolled in
    /// them.
    pub fn announce(&self, config: &Config) {
        let mut state = lock(&self.state);
        let mut before = std::mem::take(&mut state.recent);
        for Experiment { name, phase, .. } in &config.experiments {
            let units =
                before.remove(name).filter(|recent| recent.phase == *phase).map(|recent| recent.units);
            let recent = RecentRequests {
                phase: phase.clone(),
                alike: 0,
                is_flagged: false,
                units: units.unwrap_or_default(),
            };
            state.recent.insert(name.clone(), recent);
        }
        drop(state);
        self.services.metrics.experiments.configure(config);
        self.services.audit.end_experiments();
        for experiment in &config.experiments {
            let mut design = experiment.design();
            design["config"] = config.digest.as_str().into();
            design["algorithm"] = ALGORITHM.into();
            self.services.audit.write(LogEntry::Experiment {
                time: Time(Timestamp::now()),
                name: experiment.name.clone(),
                phase: experiment.phase.clone(),
                design,
            });
        }
    }

    /// Says what `new` would do to the units of the running experiments, which are those of `old`.
    pub fn describe_moves(&self, old: &Config, new: &Config) -> Vec<String> {
        let describe = |new: &Experiment| {
            let designs = [old.experiment(&new.name)?, new].map(ExperimentView::of);
            let [Ok(before), Ok(after)] = &designs else { return None };
            let units = lock(&self.state).recent.get(&new.name).map(|recent| recent.units.count());
            Some(Moves::between(before, after)?.describe(units))
        };
        new.experiments.iter().filter_map(describe).collect()
    }

    pub(super) fn set_problems(&self, problems: Vec<ExperimentProblem>) {
        let mut state = lock(&self.state);
        state.problems = problems;
        self.update_finding(&state);
    }

    /// Counts one request.
    pub fn observe(&self, exposures: &BTreeMap<String, Exposure>) {
        if exposures.is_empty() {
            return;
        }
        let mut state = lock(&self.state);
        let mut has_changed = false;
        for (name, exposure) in exposures {
            if matches!(exposure.reason, EnrolmentReason::Hashed | EnrolmentReason::ArmsAlike)
                && let Some(recent) =
                    state.recent.get_mut(name).filter(|recent| recent.phase == exposure.phase)
            {
                has_changed |= recent.add(exposure.reason == EnrolmentReason::ArmsAlike);
                if let Some(unit) = exposure.unit.as_ref().filter(|_| exposure.arm.is_some()) {
                    recent.units.add(unit);
                }
            }
        }
        if has_changed {
            self.update_finding(&state);
        }
    }

    fn update_finding(&self, state: &MonitorState) {
        let flagged = state.recent.iter().filter(|(_, recent)| recent.is_flagged).map(|(name, _)| {
            format!(
                "experiment `{name}`: most requests would run alike in its arms and are not enrolled; `explain` on one \
                 shows why"
            )
        });
        let message = join(state.problems.iter().map(ExperimentProblem::to_string).chain(flagged));
        self.services.findings.set(&Subject::Gateway, FindingCode::ArmsAlike, message);
    }
}

impl RecentRequests {
    /// Returns whether the flag has changed.
    fn add(&mut self, is_alike: bool) -> bool {
        self.alike = self.alike << 1 | u32::from(is_alike);
        let count = self.alike.count_ones();
        let is_flagged = if self.is_flagged { count >= CLEAR_BELOW } else { count > FLAG_ABOVE };
        std::mem::replace(&mut self.is_flagged, is_flagged) != is_flagged
    }
}
