//! Turns the audit log's problems into findings and counters, which the log's own layer cannot reach.

use std::sync::Arc;
use std::time::Duration;

use prometheus::IntCounter;

use super::{Services, Subject};
use crate::core::record::FindingCode;
use crate::proxy::audit::Shortfall;

const POLL_EVERY: Duration = Duration::from_millis(100);
/// A finding clears after this many polls without a loss, so that a disk that fails and recovers by turns is one
/// finding and not many.
const CLEAR_AFTER: u32 = 10;

/// Follows what one of the log's outputs lacks.
#[derive(Default)]
struct LossWatch {
    counted: u64,
    /// The latest cause, and the polls since then.
    cause: Option<(String, u32)>,
}

pub async fn watch_audit_log(services: Arc<Services>) {
    let Services { audit, metrics, findings, .. } = &*services;
    let [mut disk, mut content, mut collector, mut stdout] = <[LossWatch; 4]>::default();
    let set = |code, message| findings.set(&Subject::Gateway, code, message);
    loop {
        let why = disk.poll(audit.lost(), &metrics.audit_lost, "see the log's gap lines");
        set(FindingCode::AuditFailing, why.map(|why| format!("audit records are being lost: {why}")));

        let why = content.poll(audit.uncaptured(), &metrics.audit_uncaptured, "some writes fail");
        set(FindingCode::AuditContentFailing, why.map(|why| format!("content is not being captured: {why}")));

        for (watch, shortfall, code, name) in [
            (&mut collector, audit.unexported(), FindingCode::AuditExportFailing, "the collector"),
            (&mut stdout, audit.unprinted(), FindingCode::AuditStdoutFailing, "standard output"),
        ] {
            let why = watch.poll(shortfall, &metrics.audit_unexported, "it does not keep up");
            set(code, why.map(|why| format!("records are on disk, but do not reach {name}: {why}")));
        }

        let rotation = audit.rotation_error();
        let rotation = rotation
            .map(|why| format!("the next audit segment cannot be made, so the open one grows: {why}"));
        set(FindingCode::AuditRotationFailing, rotation);
        set(FindingCode::AuditUpkeepFailing, audit.upkeep_error().as_deref().cloned());
        set(FindingCode::AuditSegmentAltered, audit.alteration());
        set(FindingCode::AuditKeyChanged, audit.key_error().as_deref().cloned());
        tokio::time::sleep(POLL_EVERY).await;
    }
}

impl LossWatch {
    /// Adds new losses to `counter`, and returns the cause while the finding should stand. `brief_cause` is for a
    /// failure that came and went between two polls.
    fn poll(
        &mut self,
        Shortfall { count, why }: Shortfall,
        counter: &IntCounter,
        brief_cause: &str,
    ) -> Option<&str> {
        let new_losses = count - std::mem::replace(&mut self.counted, count);
        counter.inc_by(new_losses);
        self.cause = match (why, self.cause.take()) {
            (Some(why), _) => Some((why.to_string(), 0)),
            (None, _) if new_losses > 0 => Some((brief_cause.to_owned(), 0)),
            (None, Some((why, polls))) if polls + 1 < CLEAR_AFTER => Some((why, polls + 1)),
            (None, _) => None,
        };
        self.cause.as_ref().map(|(why, _)| why.as_str())
    }
}
