//! What is not as intended right now. There is at most one finding of each code for a backend.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use super::{Backend, lock};
use crate::core::record::FindingCode;
use crate::core::record::{Finding, LogEntry, Time};
use crate::proxy::audit::AuditLog;
use crate::proxy::telemetry::{Metrics, say};

/// Their messages hold settings or a cause, so a new message is news. Others count things, and change all the time.
const RESTATED: [FindingCode; 4] = [
    FindingCode::Drift,
    FindingCode::DiffersFromPool,
    FindingCode::ChangedAtRestart,
    FindingCode::ReloadFailed,
];

pub struct Findings {
    standing: Mutex<BTreeMap<(String, String, FindingCode), Finding>>,
    metrics: Arc<Metrics>,
    log: AuditLog,
}

impl Findings {
    pub(super) fn new(metrics: Arc<Metrics>, log: AuditLog) -> Self {
        Self { standing: Mutex::default(), metrics, log }
    }

    pub fn list(&self) -> Vec<Finding> {
        lock(&self.standing).values().cloned().collect()
    }

    /// Raises the finding, or clears it with `None`. Without a backend, it is about the gateway.
    pub fn set(&self, backend: Option<&Backend>, code: FindingCode, message: Option<String>) {
        let (pool, backend) =
            backend.map(|backend| (backend.pool.clone(), backend.name.clone())).unwrap_or_default();
        self.set_for(pool, backend, code, message);
    }

    pub(super) fn set_for_pool(&self, pool: &str, code: FindingCode, message: Option<String>) {
        self.set_for(pool.into(), String::new(), code, message);
    }

    fn set_for(&self, pool: String, backend: String, code: FindingCode, message: Option<String>) {
        let (key, mut standing) = ((pool.clone(), backend.clone(), code), lock(&self.standing));
        match (message, standing.get_mut(&key)) {
            (Some(message), Some(finding)) => {
                let is_news = finding.message != message && RESTATED.contains(&code);
                finding.message = message;
                if is_news {
                    self.announce(finding, true);
                }
            }
            (Some(message), None) => {
                let finding = Finding { code, pool, backend, message, since: Time(Timestamp::now()) };
                self.announce(&finding, true);
                standing.insert(key, finding);
            }
            (None, _) => standing.remove(&key).iter().for_each(|finding| self.announce(finding, false)),
        }
    }

    pub(super) fn clear_all(&self, backend: &Backend) {
        let own = self
            .list()
            .into_iter()
            .filter(|finding| finding.pool == backend.pool && finding.backend == backend.name);
        own.for_each(|finding| self.set(Some(backend), finding.code, None));
    }

    fn announce(&self, finding: &Finding, stands: bool) {
        let Finding { code, pool, backend, message, .. } = finding;
        let about = format!("{code} {}", if backend.is_empty() { pool } else { backend });
        let about = about.trim_end();
        match stands {
            true => say(format_args!("finding {about}: {message}")),
            false => say(format_args!("cleared {about}")),
        }
        self.metrics.finding(finding, stands);
        self.log.write(LogEntry::Finding {
            time: Time(Timestamp::now()),
            cleared: !stands,
            finding: finding.clone(),
        });
    }
}
