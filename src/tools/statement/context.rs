//! The second reading of the log: the rules, arms, settings, measurements and findings behind a statement's requests.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{ConfigurationName, Groups, Period, Statement, StatementError, Tally, extend_period};
use crate::core::config::{ANY_MODEL, base_of};
use crate::core::record::view::{ExperimentView, LineType, MeasurementView, SettingsView};

const MAX_MEASUREMENTS: usize = 1024;
const MAX_FINDINGS: usize = 256;
/// The most findings that are followed from their start to their end at once.
const MAX_OPEN_FINDINGS: usize = 65_536;

#[derive(Serialize)]
pub struct Context {
    #[serde(flatten)]
    pub statement: Statement,
    /// The lines, of any key, that the gateway could not write in the period.
    pub lost_lines: u64,
    /// What each arm set, by `EXPERIMENT=ARM (phase PHASE)`.
    pub arms: BTreeMap<String, Value>,
    /// The values behind each id of settings.
    pub settings: BTreeMap<String, BTreeMap<String, String>>,
    pub measurements: Tally<Measured, MAX_MEASUREMENTS>,
    /// The findings about the gateway, or about a pool or backend that ran the requests, from the first request to the end of the scope.
    pub findings: Groups<PeriodFinding, FindingHistory, MAX_FINDINGS>,
    /// The pools and backends that ran the requests.
    #[serde(skip)]
    subjects: BTreeSet<String>,
    /// The findings that are not cleared yet, by the run of the gateway that raised them.
    #[serde(skip)]
    open_findings: BTreeMap<(String, PeriodFinding), FindingLine>,
    /// The latest time of each run that has open findings. They end with their run.
    #[serde(skip)]
    last_times: BTreeMap<String, Timestamp>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Measured {
    pub backend: String,
    /// `sampler` or `weights`.
    pub of: &'static str,
    pub verdict: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PeriodFinding {
    pub code: String,
    pub pool: String,
    pub backend: String,
}

#[derive(Default, Serialize)]
pub struct FindingHistory {
    /// How often it was raised.
    pub times: u64,
    /// From its first start to its last end, or to the end of the log.
    pub period: Option<Period>,
    /// Whether it was cleared the last time.
    pub cleared: bool,
    /// The message of the last time.
    pub message: String,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    instance: &'a str,
    time: Timestamp,
}

#[derive(Deserialize)]
struct FindingLine {
    #[serde(flatten)]
    about: PeriodFinding,
    message: String,
    since: Timestamp,
    cleared: bool,
}

#[derive(Deserialize)]
struct GapLine {
    since: Timestamp,
    lost: u64,
}

#[derive(Deserialize)]
struct RulesLine {
    config: String,
    values: Map<String, Value>,
}

impl Context {
    pub fn new(statement: Statement) -> Self {
        let names = statement.backends.listed.keys().flat_map(|it| it.pool.iter().chain([&it.backend]));
        Self {
            subjects: names.cloned().collect(),
            statement,
            lost_lines: 0,
            arms: BTreeMap::new(),
            settings: BTreeMap::new(),
            measurements: Tally::default(),
            findings: Groups::default(),
            open_findings: BTreeMap::new(),
            last_times: BTreeMap::new(),
        }
    }

    pub fn add_line(&mut self, line: &str) -> Result<(), StatementError> {
        let Envelope { instance, time } = serde_json::from_str(line)?;
        if let Some(last) = self.last_times.get_mut(instance) {
            *last = time.max(*last);
        }
        match LineType::of(line)? {
            Some(LineType::Rules) => self.add_rules(serde_json::from_str(line)?),
            Some(LineType::Experiment) => self.add_experiment(serde_json::from_str(line)?),
            Some(LineType::Settings) => self.add_settings(serde_json::from_str(line)?),
            Some(LineType::Measurement) => self.add_measurement(serde_json::from_str(line)?),
            Some(LineType::Finding) => self.add_finding(instance, time, serde_json::from_str(line)?),
            Some(LineType::Gap) => {
                let GapLine { since, lost } = serde_json::from_str(line)?;
                if self.statement.scope.overlaps(since, time) {
                    self.lost_lines = self.lost_lines.saturating_add(lost);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Ends the findings that were never cleared.
    pub fn finish(&mut self) {
        for ((instance, _), finding) in std::mem::take(&mut self.open_findings) {
            let end = self.last_times.get(&instance).copied().unwrap_or(finding.since);
            self.close_finding(finding, end);
        }
    }

    fn add_rules(&mut self, RulesLine { config, values }: RulesLine) {
        let Statement { scope, configurations, models, .. } = &mut self.statement;
        let Some(used) = configurations.listed.get_mut(&ConfigurationName { config }) else { return };
        let rules = used.rules.get_or_insert_default();
        let models = || models.listed.keys().map(|model| model.name.as_str());
        let bears_on_requests = |table: &str, name: &str, entry: &Value| match table {
            "keys" => scope.key.as_ref().is_none_or(|key| key == name),
            "models" => {
                name == ANY_MODEL || models().any(|model| model == name || base_of(model) == Some(name))
            }
            // A mirror copies the requests of the keys that it lists, or of all.
            _ => entry["keys"]
                .as_array()
                .zip(scope.key.as_ref())
                .is_none_or(|(keys, key)| keys.iter().any(|it| it == key)),
        };
        for (table, value) in values {
            let Value::Object(entries) = value else {
                rules.insert(table, value);
                continue;
            };
            for (name, entry) in
                entries.into_iter().filter(|(name, entry)| bears_on_requests(&table, name, entry))
            {
                add_leaves(rules, path(&table, &name), entry);
            }
        }
    }

    fn add_experiment(&mut self, ExperimentView { name, phase, arms, .. }: ExperimentView) {
        let used = Vec::from_iter(self.statement.profiles.listed.keys().filter_map(|it| it.arms.get(&name)));
        for (arm, design) in arms {
            if used.iter().any(|it| it.arm == arm && it.phase == phase) {
                let mut sets = design.force;
                let others = [("pool", design.pool), ("served_as", design.served_as), ("mode", design.mode)];
                sets.extend(
                    others.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.into()))),
                );
                self.arms.insert(format!("{name}={arm} (phase {phase})"), sets.into());
            }
        }
    }

    fn add_settings(&mut self, SettingsView { id, values }: SettingsView) {
        if self.statement.backends.listed.keys().any(|backend| backend.settings.as_ref() == Some(&id)) {
            self.settings.insert(id, values);
        }
    }

    fn add_measurement(&mut self, MeasurementView { time, backend, sampler, weights, .. }: MeasurementView) {
        let verdict = sampler.map(|it| ("sampler", it.verdict)).or(weights.map(|it| ("weights", it.verdict)));
        if let Some((of, verdict)) = verdict
            && self.subjects.contains(&backend)
            && self.statement.scope.overlaps(time, time)
        {
            self.measurements.count(Measured { backend, of, verdict });
        }
    }

    fn add_finding(&mut self, instance: &str, time: Timestamp, finding: FindingLine) {
        let PeriodFinding { pool, backend, .. } = &finding.about;
        if ![pool, backend].iter().all(|name| name.is_empty() || self.subjects.contains(*name)) {
            return;
        }
        let key = (instance.to_owned(), finding.about.clone());
        if finding.cleared {
            self.open_findings.remove(&key);
            self.close_finding(finding, time);
        } else if self.open_findings.len() < MAX_OPEN_FINDINGS {
            self.last_times.entry(instance.into()).or_insert(time);
            self.open_findings.insert(key, finding);
        } else {
            self.findings.others += 1;
        }
    }

    fn close_finding(&mut self, finding: FindingLine, end: Timestamp) {
        // A finding is raised after its cause, so one that began after the last request, within the scope, counts too.
        let follows_first_request = self.statement.period.is_some_and(|period| end >= period.first);
        if follows_first_request
            && self.statement.scope.overlaps(finding.since, end)
            && let Some(group) = self.findings.group(finding.about)
        {
            if group.period.is_none_or(|period| end >= period.last) {
                (group.cleared, group.message) = (finding.cleared, finding.message);
            }
            group.times += 1;
            extend_period(&mut group.period, finding.since);
            extend_period(&mut group.period, end);
        }
    }
}

/// Adds each value in a table under its whole path.
fn add_leaves(rules: &mut BTreeMap<String, Value>, at: String, value: Value) {
    match value {
        Value::Object(members) => {
            for (name, value) in members {
                add_leaves(rules, path(&at, &name), value);
            }
        }
        leaf => drop(rules.insert(at, leaf)),
    }
}

/// Joins two parts of a path as TOML would.
fn path(table: &str, name: &str) -> String {
    let is_bare = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_bare { format!("{table}.{name}") } else { format!("{table}.{}", Value::from(name)) }
}
