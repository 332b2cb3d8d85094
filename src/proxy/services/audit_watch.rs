//! Turns the audit log's problems into findings and counters, which the log's own layer cannot reach.

use std::sync::Arc;
use std::time::Duration;

use super::{Services, Subject};
use crate::core::record::FindingCode;

const POLL_EVERY: Duration = Duration::from_millis(100);
/// A finding clears after this many polls without a loss, so that a disk that fails and recovers by turns is one
/// finding and not many.
const CLEAR_AFTER: u32 = 10;

pub async fn watch_audit_log(services: Arc<Services>) {
    let mut polls_since_loss = CLEAR_AFTER;
    let mut polls_since_missed_export = CLEAR_AFTER;
    let audit = &services.audit;
    let set = |code, message| services.findings.set(&Subject::Gateway, code, message);
    loop {
        let problem = audit.write_error();
        let lost = audit.lost() - services.metrics.audit_lost.get();
        services.metrics.audit_lost.inc_by(lost);
        if problem.is_some() || lost > 0 {
            polls_since_loss = 0;
            let why = problem.as_deref().map_or("see the log's gap lines", String::as_str);
            set(FindingCode::AuditFailing, Some(format!("audit records are being lost: {why}")));
        } else {
            polls_since_loss = polls_since_loss.saturating_add(1);
        }
        if polls_since_loss == CLEAR_AFTER {
            set(FindingCode::AuditFailing, None);
        }

        let content = audit.content_error();
        set(
            FindingCode::AuditContentFailing,
            content.map(|why| format!("content is not being captured: {why}")),
        );
        let rotation = audit.rotation_error();
        let rotation = rotation
            .map(|why| format!("the next audit segment cannot be made, so the open one grows: {why}"));
        set(FindingCode::AuditRotationFailing, rotation);
        set(FindingCode::AuditUpkeepFailing, audit.upkeep_error().as_deref().cloned());

        let (unexported, problem) = audit.unexported();
        let missed = unexported - services.metrics.audit_unexported.get();
        services.metrics.audit_unexported.inc_by(missed);
        polls_since_missed_export = if missed > 0 { 0 } else { polls_since_missed_export.saturating_add(1) };
        let why = match &problem {
            Some(problem) => Some(problem.as_str()),
            None if polls_since_missed_export < CLEAR_AFTER => Some("it does not keep up"),
            None => None,
        };
        let export = why.map(|why| format!("records are on disk, but do not reach the collector: {why}"));
        set(FindingCode::AuditExportFailing, export);
        tokio::time::sleep(POLL_EVERY).await;
    }
}
