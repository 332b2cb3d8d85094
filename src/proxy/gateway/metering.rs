//! Gives every request that was sent to a model its usage, just before its record is written.

use super::background::BackgroundResponse;
use super::record_guard::RecordGuard;
use super::upstream::UpstreamResponse;
use crate::core::engine::Outcome;
use crate::core::record::{RequestRecord, Usage};
use crate::core::sync::lock;

/// Fills in the counts that `record` lacks, and marks them as estimates. `reply` is the one that went to the client.
///
/// A background response gets no usage here. It takes the guard's permit and reservation, and has a line of its own when it ends.
pub fn complete_usage(guard: &mut RecordGuard, record: &mut RequestRecord, reply: Option<&UpstreamResponse>) {
    if record.surface.runs_no_model() {
        // A stored response shows the usage of the request that made it, which has been billed.
        record.usage = Usage::default();
        return;
    }
    let tracker = reply.map(UpstreamResponse::tracker);
    let Some(billed) = guard.journal.billed_attempt(record, tracker) else { return };
    if let Some(reply) = reply
        && let Some(response_id) = reply.tracker().observer.running_in_background()
    {
        record.usage = Usage::default();
        let mut response = BackgroundResponse::new(record, billed.work, billed.timing.duration);
        response.streamed = reply.tracker().is_stream().then_some(billed.extent);
        response.permit = guard.permit.take();
        response.reservation = guard.reservation.take();
        return response.follow(&guard.gateway, reply.backend(), response_id);
    }
    let mut estimator = lock(&guard.gateway.estimator);
    let reported = billed.reported;
    let is_whole =
        reported.prompt_tokens.is_some() && (reported.completion_tokens.is_some() || !billed.work.generates);
    // A copy runs on other weights or values, and must not move the estimates that users are billed by.
    if record.outcome == Outcome::Ok && guard.copy.is_none() {
        estimator.learn(&billed.work, reported, billed.timing);
    }
    if !is_whole {
        record.usage = estimator.complete(&billed.work, reported, billed.extent);
    }
    if billed.running_output.is_some() && record.usage.estimated.completion {
        record.usage.completion_tokens = billed.running_output;
    }
}
