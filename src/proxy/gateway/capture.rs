//! Holds captured content to `limits.bodies`. It takes only room that requests can spare, and is cut where there is none.

use super::body_budget::MemoryReservation;
use crate::core::record::Time;
use crate::core::replay::edits_to_keep;
use crate::core::sampling::SamplingPlan;
use crate::proxy::audit::{AuditLog, Capture};

pub struct BudgetedCapture {
    capture: Capture,
    reservation: MemoryReservation,
}

/// Returns `None` unless content is captured.
pub fn start(
    audit: &AuditLog,
    request: &[u8],
    mut reservation: MemoryReservation,
) -> Option<Box<BudgetedCapture>> {
    let capture = audit.capture(request, |bytes| reservation.charge_if_spare(bytes))?;
    Some(Box::new(BudgetedCapture { capture, reservation }))
}

impl BudgetedCapture {
    /// Notes the edits of an attempt that is being sent, in place of any earlier one's.
    pub fn sent_under(&mut self, plan: &SamplingPlan) {
        self.capture.set_edits(edits_to_keep(plan), |bytes| self.reservation.charge_if_spare(bytes));
    }

    pub fn add_reply(&mut self, bytes: &[u8]) {
        self.capture.reply(bytes, |bytes| self.reservation.charge_if_spare(bytes));
    }

    /// Hands the content to the thread that writes it, which has a bound of its own.
    pub fn keep(self, id: &str, time: Time) {
        self.capture.keep(id, time);
    }
}
