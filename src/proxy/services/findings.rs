//! The findings that are active. A subject has at most one finding of each code.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use crate::core::record::{Finding, FindingCode, LogEntry, Time};
use crate::core::sync::lock;
use crate::proxy::audit::AuditLog;
use crate::proxy::telemetry::Metrics;

/// The messages of these hold settings or a cause, so a new message is announced again. Other messages count things,
/// and change all the time.
const ANNOUNCED_ON_CHANGE: [FindingCode; 8] = [
    FindingCode::ArmHarmful,
    FindingCode::AuditKeyChanged,
    FindingCode::AuditSegmentAltered,
    FindingCode::Drift,
    FindingCode::DiffersFromPool,
    FindingCode::ChangedAtRestart,
    FindingCode::KeyExpiry,
    FindingCode::ReloadFailed,
];

pub struct Findings {
    active: Mutex<BTreeMap<Subject, BTreeMap<FindingCode, Finding>>>,
    metrics: Arc<Metrics>,
    audit: AuditLog,
}

/// What a finding is about.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Gateway,
    Pool(Arc<str>),
    Backend { pool: Arc<str>, name: Arc<str> },
}

impl Findings {
    pub(super) fn new(metrics: Arc<Metrics>, audit: AuditLog) -> Self {
        Self { active: Mutex::default(), metrics, audit }
    }

    pub fn list(&self) -> Vec<Finding> {
        lock(&self.active).values().flat_map(BTreeMap::values).cloned().collect()
    }

    /// Raises the finding, or clears it if there is no message.
    pub fn set(&self, subject: &Subject, code: FindingCode, message: Option<String>) {
        let mut active = lock(&self.active);
        let Some(message) = message else {
            if let Some(finding) = active.get_mut(subject).and_then(|findings| findings.remove(&code)) {
                self.announce(finding, false);
            }
            return;
        };
        let findings = active.entry(subject.clone()).or_default();
        if let Some(finding) = findings.get_mut(&code) {
            let has_new_message = finding.message != message && ANNOUNCED_ON_CHANGE.contains(&code);
            finding.message = message;
            if has_new_message {
                self.announce(finding.clone(), true);
            }
            return;
        }
        let (pool, backend) = subject.labels();
        let finding = Finding {
            code,
            pool: pool.into(),
            backend: backend.into(),
            message,
            since: Time(Timestamp::now()),
        };
        findings.insert(code, finding.clone());
        self.announce(finding, true);
    }

    pub fn clear_all(&self, subject: &Subject) {
        let mut active = lock(&self.active);
        for finding in active.remove(subject).unwrap_or_default().into_values() {
            self.announce(finding, false);
        }
    }

    /// This runs under the lock, so that the log has a finding's changes in order. Neither log ever blocks.
    fn announce(&self, finding: Finding, is_active: bool) {
        let Finding { code, pool, backend, message, .. } = &finding;
        let about = format!("{code} {}", if backend.is_empty() { pool } else { backend });
        if is_active {
            tracing::warn!("finding {}: {message}", about.trim_end());
        } else {
            tracing::info!("cleared {}", about.trim_end());
        }
        self.metrics.set_finding(&finding, is_active);
        self.audit.write(LogEntry::Finding { time: Time(Timestamp::now()), cleared: !is_active, finding });
    }
}

impl Subject {
    /// Returns the names of the pool and the backend, each empty if there is none.
    fn labels(&self) -> (&str, &str) {
        match self {
            Self::Gateway => ("", ""),
            Self::Pool(pool) => (pool, ""),
            Self::Backend { pool, name } => (pool, name),
        }
    }
}
