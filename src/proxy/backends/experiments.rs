//! Keeps watch over running experiments: their arms may come to coincide after they were checked.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Backend, Fleet, FleetSnapshot, lock};
use crate::core::experiment::{self, ALGORITHM, EnrolmentReason, ExperimentProblem, Exposure};
use crate::core::record::FindingCode;
use crate::core::record::{LogEntry, Time};

const CODE: FindingCode = FindingCode::ArmsAlike;
/// An experiment is flagged when over half of its last 32 eligible requests would have run alike.
const FLAG_ABOVE: u32 = 16;
/// It clears well below that, so that the finding does not flap.
const CLEAR_BELOW: u32 = 8;
/// So many kinds of backend are tried as the one that an experiment fails on.
const MAX_SUSPECTS: usize = 8;

#[derive(Default)]
pub(super) struct Watch {
    /// From the backends' settings.
    troubles: Vec<ExperimentProblem>,
    /// For each experiment, one bit for each recent request, and whether it is flagged.
    recent: BTreeMap<String, (u32, bool)>,
}

impl FleetSnapshot {
    /// The experiments that cannot work on these backends, as far as they have been seen.
    fn failing_experiments(&self) -> Vec<ExperimentProblem> {
        let mut kinds = BTreeMap::new();
        for (backend, view) in self.backends.iter().map(|backend| (&**backend, backend.view())) {
            if let Some(seen) = view.seen.filter(|_| !view.excluded) {
                kinds.entry((&backend.pool, seen.profile, seen.models.clone())).or_insert((backend, seen));
            }
        }
        let failing = |without: Option<&Backend>| {
            let others =
                kinds.values().filter(|(backend, _)| without.is_none_or(|without| without.id != backend.id));
            let served = |pool: &str| {
                others
                    .clone()
                    .filter(|(backend, _)| backend.pool == pool)
                    .map(|(_, seen)| seen.served())
                    .collect()
            };
            Vec::from_iter(
                experiment::verify(&self.config, served).into_iter().filter(|trouble| trouble.fatal),
            )
        };
        let mut troubles = failing(None);
        let has_peers = |odd: &&Backend| kinds.keys().filter(|(pool, ..)| **pool == odd.pool).count() > 1;
        let mut unexplained: Vec<_> = troubles.iter_mut().collect();
        for odd in kinds.values().map(|(backend, _)| *backend).filter(has_peers).take(MAX_SUSPECTS) {
            let left = if unexplained.is_empty() { break } else { failing(Some(odd)) };
            for trouble in
                unexplained.extract_if(.., |own| left.iter().all(|left| left.experiment != own.experiment))
            {
                trouble.alike = false;
                trouble.message += &format!(
                    ". That is so only on backends like {}: mend them, or set the pool's expect and exclude_drifted",
                    odd.name
                );
            }
        }
        troubles
    }

    /// The first that does not fail in `old` too, with the same arms. A drift must not keep a key from being revoked.
    pub(super) fn newly_failing(&self, old: &Self) -> Option<String> {
        let phase = |lineup: &Self, name: &str| {
            lineup.config.experiments.iter().find(|own| own.name == name).map(|own| own.phase.clone())
        };
        let standing = old.failing_experiments();
        let is_new = |ExperimentProblem { experiment: name, .. }: &ExperimentProblem| {
            standing.iter().all(|trouble| trouble.experiment != *name)
                || phase(self, name) != phase(old, name)
        };
        self.failing_experiments().into_iter().find(is_new).map(|trouble| trouble.to_string())
    }
}

impl Fleet {
    /// At a start or a reload.
    pub(super) fn announce_experiments(&self, lineup: &FleetSnapshot) {
        lock(&self.experiments).recent.clear();
        self.metrics.expect_experiments(&lineup.config.experiments);
        self.log.end_experiments();
        for experiment in &lineup.config.experiments {
            let (name, phase, mut design) =
                (experiment.name.clone(), experiment.phase.clone(), experiment.design());
            design["algorithm"] = ALGORITHM.into();
            self.log.write(LogEntry::Experiment { time: Time(Timestamp::now()), name, phase, design });
        }
    }

    /// After a backend's settings have changed.
    pub(super) fn review_experiments(&self) {
        let mut watch = lock(&self.experiments);
        watch.troubles = self.lineup().failing_experiments();
        self.findings.set(None, CODE, watch.message());
    }

    pub fn note_exposures(&self, exposures: &BTreeMap<String, Exposure>) {
        for (name, exposure) in exposures.iter().filter(|(_, exposure)| {
            matches!(exposure.reason, EnrolmentReason::Hashed | EnrolmentReason::ArmsAlike)
        }) {
            let mut watch = lock(&self.experiments);
            let (recent, flagged) = watch.recent.entry(name.clone()).or_default();
            *recent = *recent << 1 | u32::from(exposure.reason == EnrolmentReason::ArmsAlike);
            let flag =
                if *flagged { recent.count_ones() >= CLEAR_BELOW } else { recent.count_ones() > FLAG_ABOVE };
            if std::mem::replace(flagged, flag) != flag {
                self.findings.set(None, CODE, watch.message());
            }
        }
    }
}

impl Watch {
    fn message(&self) -> Option<String> {
        let flagged = self.recent.iter().filter(|(_, (_, flagged))| *flagged).map(|(name, _)| {
            format!("experiment `{name}`: most requests would run alike in its arms and are not enrolled; `explain` on one shows why")
        });
        crate::core::drift::join(self.troubles.iter().map(ExperimentProblem::to_string).chain(flagged))
    }
}
