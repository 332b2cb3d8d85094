//! Keeps watch over running experiments: their arms may come to coincide after they were checked.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Fleet, Lineup, lock};
use crate::experiment::{self, ALGORITHM, Exposure, Reason, Trouble};
use crate::record::{Entry, Time};

const CODE: &str = "arms_alike";
/// An experiment is flagged when over half of its last 32 eligible requests would have run alike.
const FLAG_ABOVE: u32 = 16;
/// It clears well below that, so that the finding does not flap.
const CLEAR_BELOW: u32 = 8;

#[derive(Default)]
pub(super) struct Watch {
    /// From the backends' settings.
    troubles: Vec<Trouble>,
    /// For each experiment, one bit for each recent request, and whether it is flagged.
    recent: BTreeMap<String, (u32, bool)>,
}

impl Lineup {
    /// The experiments that cannot work on these backends, as far as they have been seen.
    pub fn failing_experiments(&self) -> Vec<Trouble> {
        let seen = self.backends.iter().filter_map(|backend| Some((&backend.pool, backend.view().seen?)));
        let seen: BTreeMap<_, _> =
            seen.map(|(pool, seen)| ((pool, (seen.profile, seen.models.clone())), seen)).collect();
        let known = |pool: &str| {
            seen.iter().filter(|((name, _), _)| *name == pool).map(|(_, seen)| seen.served()).collect()
        };
        experiment::verify(&self.config, known).into_iter().filter(|trouble| trouble.fatal).collect()
    }
}

impl Fleet {
    /// At a start or a reload.
    pub(super) fn announce_experiments(&self, lineup: &Lineup) {
        lock(&self.experiments).recent.clear();
        self.metrics.expect_experiments(&lineup.config.experiments);
        self.log.end_experiments();
        for experiment in &lineup.config.experiments {
            let (name, phase, mut design) =
                (experiment.name.clone(), experiment.phase.clone(), experiment.design());
            design["algorithm"] = ALGORITHM.into();
            self.log.write(Entry::Experiment { time: Time(Timestamp::now()), name, phase, design });
        }
    }

    /// After a backend's settings have changed.
    pub(super) fn review_experiments(&self) {
        let mut watch = lock(&self.experiments);
        watch.troubles = self.lineup().failing_experiments();
        self.findings.set(None, CODE, watch.message());
    }

    pub fn note_exposures(&self, exposures: &BTreeMap<String, Exposure>) {
        for (name, exposure) in exposures
            .iter()
            .filter(|(_, exposure)| matches!(exposure.reason, Reason::Hashed | Reason::ArmsAlike))
        {
            let mut watch = lock(&self.experiments);
            let (recent, flagged) = watch.recent.entry(name.clone()).or_default();
            *recent = *recent << 1 | u32::from(exposure.reason == Reason::ArmsAlike);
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
        crate::drift::join(self.troubles.iter().map(Trouble::to_string).chain(flagged))
    }
}
