//! Stops harmful arms, as [`crate::core::guard`] decides, and keeps them stopped.
//!
//! A request only reads the stops, and leaves an observation in a bounded channel. `judge` tests the guards, `folder`
//! keeps the stops on disk, `link` exchanges stops and observations with the other replicas, and `history` reads the
//! evidence of earlier runs from the log.

mod folder;
mod history;
mod judge;
mod link;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::sync::futures::Notified;
use tokio::sync::{Notify, mpsc};

use self::folder::StopsFolder;
use crate::core::drift::join;
use crate::core::experiment::{ArmState, ArmStatus, Stops};
use crate::core::guard::{GuardReading, Observation};
use crate::core::record::FindingCode;
use crate::core::sync::lock;
use crate::proxy::backends::BackendRegistry;
use crate::proxy::services::Subject;

/// Beyond so many waiting observations, further ones are left out, whichever arm they are about.
const MAX_WAITING: usize = 65_536;

pub struct Guards {
    registry: Arc<BackendRegistry>,
    stops: ArcSwap<Stops>,
    stops_changed: Notify,
    to_judge: mpsc::Sender<Observation>,
    /// It is set once the link to the other replicas has been started.
    to_share: OnceLock<mpsc::Sender<Observation>>,
    /// Without one, the stops are only in memory.
    folder: OnceLock<StopsFolder>,
    /// The judge's latest readings, by experiment.
    readings: Mutex<BTreeMap<String, Vec<GuardReading>>>,
    problems: Mutex<BTreeMap<Store, String>>,
}

/// A place where stops are kept.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Store {
    Disk,
    Valkey,
}

impl Guards {
    pub fn start(registry: Arc<BackendRegistry>) -> Arc<Self> {
        let (to_judge, observations) = mpsc::channel(MAX_WAITING);
        let guards = Arc::new(Self {
            registry,
            stops: ArcSwap::default(),
            stops_changed: Notify::new(),
            to_judge,
            to_share: OnceLock::new(),
            folder: OnceLock::new(),
            readings: Mutex::default(),
            problems: Mutex::default(),
        });
        tokio::spawn(judge::judge_guards(Arc::downgrade(&guards), observations));
        guards
    }

    /// Reads the stops that earlier runs have left beside the audit log, and keeps them there from now on.
    pub fn keep_beside(self: &Arc<Self>, audit_dir: &Path) -> std::io::Result<()> {
        let folder = StopsFolder::start(audit_dir, self)?;
        self.folder.get_or_init(|| folder);
        Ok(())
    }

    /// Learns what the other replicas and earlier runs know. It returns once Valkey has answered or failed, so that a
    /// new replica serves no stopped arm.
    pub async fn catch_up(self: &Arc<Self>) {
        let config = self.registry.snapshot().config().clone();
        if let Some(share) = config.share.clone() {
            let (to_share, outbox) = mpsc::channel(MAX_WAITING);
            self.to_share.get_or_init(|| to_share);
            link::start(share, self.clone(), outbox).await;
        }
        history::read_in_background(&config, self.to_judge.clone());
    }

    pub fn stops(&self) -> Arc<Stops> {
        self.stops.load_full()
    }

    /// Resolves when the stops change after this call.
    pub fn next_change(&self) -> Notified<'_> {
        self.stops_changed.notified()
    }

    pub fn readings(&self, experiment: &str) -> Vec<GuardReading> {
        lock(&self.readings).get(experiment).cloned().unwrap_or_default()
    }

    /// Takes in a request or a score of this replica's. It never waits.
    pub fn observe(&self, observation: Option<Observation>) {
        let Some(observation) = observation else { return };
        if let Some(to_share) = self.to_share.get() {
            to_share.try_send(observation.clone()).ok();
        }
        self.to_judge.try_send(observation).ok();
    }

    /// Stops an arm or lifts its stop at an operator's word.
    pub fn set_status(&self, experiment: &str, arm: &str, status: ArmStatus) {
        let reason =
            if status == ArmStatus::Running { "an operator lifted it" } else { "an operator stopped it" };
        let state = self.stops().changed(experiment, arm, status, reason.into(), Timestamp::now());
        self.merge(&Stops::key(experiment, arm), &state);
    }

    /// Returns whether all stops are on disk.
    pub async fn save(&self) -> bool {
        match self.folder.get() {
            Some(folder) => folder.save().await,
            None => false,
        }
    }

    /// Joins an arm's state with ours.
    fn merge(&self, key: &str, state: &ArmState) {
        if self.stops.load().would_take(key, state) {
            self.stops.rcu(|stops| {
                let mut stops = Stops::clone(stops);
                stops.merge(key, state.clone());
                stops
            });
            self.stops_changed.notify_waiters();
        }
    }

    /// Merges what a store holds, and returns those of our states that it lacks.
    fn reconcile(&self, stored: &BTreeMap<String, ArmState>) -> Vec<(String, ArmState)> {
        for (key, state) in stored {
            self.merge(key, state);
        }
        let stops = self.stops();
        let newer =
            stops.iter().filter(|(key, own)| stored.get(*key).is_none_or(|stored| own.supersedes(stored)));
        newer.map(|(key, state)| (key.clone(), state.clone())).collect()
    }

    fn set_problem(&self, store: Store, problem: Option<String>) {
        let mut problems = lock(&self.problems);
        match problem {
            Some(problem) => problems.insert(store, problem),
            None => problems.remove(&store),
        };
        let findings = &self.registry.services.findings;
        findings.set(&Subject::Gateway, FindingCode::GuardStateFailing, join(problems.values().cloned()));
    }

    fn has_experiments(&self) -> bool {
        !self.registry.snapshot().config().experiments.is_empty()
    }
}
