//! Turns the audit log's trouble into findings and a counter, which the log's own layer cannot reach.

use std::sync::Weak;
use std::time::Duration;

use crate::core::record::FindingCode;
use crate::proxy::backends::Fleet;

const EVERY: Duration = Duration::from_millis(100);
/// A disk that fails and recovers by turns is one finding, not many.
const CLEAR_AFTER: u32 = 10;

pub async fn watch(fleet: Weak<Fleet>) {
    // Looks since the last loss, on disk and on the way to the collector.
    let (mut quiet, mut unexported) = (CLEAR_AFTER, CLEAR_AFTER);
    while let Some(fleet) = fleet.upgrade() {
        let (log, counter) = (&fleet.log, &fleet.metrics.audit_lost);
        let (trouble, lost) = (log.trouble(), log.lost() - counter.get());
        counter.inc_by(lost);
        quiet = if trouble.is_some() || lost > 0 { 0 } else { quiet.saturating_add(1) };
        if quiet == 0 || quiet == CLEAR_AFTER {
            let why = trouble.as_deref().map_or("see the log's gap lines", String::as_str);
            let message = format!("audit records are being lost: {why}");
            fleet.findings.set(None, FindingCode::AuditFailing, (quiet == 0).then_some(message));
        }
        let message = log.content_trouble().map(|why| format!("content is not being captured: {why}"));
        fleet.findings.set(None, FindingCode::AuditContentFailing, message);
        let message = log
            .rotation_trouble()
            .map(|why| format!("the next audit segment cannot be made, so the open one grows: {why}"));
        fleet.findings.set(None, FindingCode::AuditRotationFailing, message);
        fleet.findings.set(None, FindingCode::AuditUpkeepFailing, log.upkeep_trouble().as_deref().cloned());
        let ((missed, trouble), counter) = (log.unexported(), &fleet.metrics.audit_unexported);
        unexported = if missed > counter.get() { 0 } else { unexported.saturating_add(1) };
        counter.inc_by(missed - counter.get());
        let why = trouble
            .as_deref()
            .map(String::as_str)
            .or((unexported < CLEAR_AFTER).then_some("it does not keep up"));
        let message = why.map(|why| format!("records are on disk, but do not reach the collector: {why}"));
        fleet.findings.set(None, FindingCode::AuditExportFailing, message);
        drop(fleet);
        tokio::time::sleep(EVERY).await;
    }
}
