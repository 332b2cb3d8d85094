//! The body of the reply that the client gets. It owns the lease and the record, and has no task or channel of its own,
//! so a hang-up reaches the engine. So does a slow reader's pace, unless [`super::read_ahead`] takes it up.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Response, header};
use http_body_util::Either;
use hyper::body::{Body, Frame};

use super::confirm::DueConfirmation;
use super::delivery::recorded;
use super::record_guard::RecordGuard;
use super::upstream::UpstreamResponse;
use super::{ClientReply, attempt, headers, metering};
use crate::core::engine::{Failure, Outcome};
use crate::core::journal::{FinishedRequest, RelayedReply, RequestEnding};
use crate::core::record::RequestRecord;
use crate::core::retry::AttemptError;
use crate::core::routing::RequestEnd;

pub struct Relay {
    response: Box<UpstreamResponse>,
    guard: RecordGuard,
    stage: RelayStage,
    confirmation: Option<Box<DueConfirmation>>,
}

/// A reply that fails gets an error event if it is a stream, and then a cut that no client can take for an end.
#[derive(PartialEq)]
enum RelayStage {
    /// The outcome is not certain yet, so there is no record.
    Open,
    Whole,
    Failed,
    Cut,
}

impl Relay {
    pub async fn start(mut response: Box<UpstreamResponse>, guard: RecordGuard) -> ClientReply {
        if response.tracker().is_stream() && guard.copy.is_none() {
            let histogram =
                guard.gateway.services.metrics.inter_token(&response.backend().pool, guard.metric_label());
            response.inter_token.count_in(histogram);
        }
        guard.plans.release_dropped();
        let mut reply_headers = std::mem::take(&mut response.headers);
        let status = response.tracker().head_status();
        let is_stream = response.tracker().is_stream();
        let mut relay = Box::new(Self { response, guard, stage: RelayStage::Open, confirmation: None });
        if let Some(record) = relay.finish_if_certain() {
            headers::towards_client(&mut reply_headers, &(&record).into(), is_stream);
            relay.write_on_delivery(record);
        } else if let Some(facts) = relay.guard.journal.reply_facts() {
            headers::towards_client(&mut reply_headers, &facts, is_stream);
        }
        relay.guard.state_limits_in(&mut reply_headers);
        if let Err(failure) = poll_fn(|cx| relay.guard.poll_recorded(cx)).await {
            return relay.guard.unrecorded_refusal(&failure).map(recorded);
        }
        if relay.stage == RelayStage::Open && relay.guard.gateway.services.audit.is_required() {
            // With a length, the client would have the end before the record is on disk.
            reply_headers.remove(header::CONTENT_LENGTH);
        }
        let mut reply = Response::new(Either::Right(relay));
        *reply.status_mut() = status;
        *reply.headers_mut() = reply_headers;
        reply
    }

    /// Builds the record as soon as the engine's part is certain, which is before the client has the last bytes. Returns
    /// the record if this call built it.
    fn finish_if_certain(&mut self) -> Option<RequestRecord> {
        // A client may cancel a response while it streams, so its backend is noted as soon as its id is known.
        if let Some(id) =
            self.response.tracker_mut().observer.response_id.take().filter(|_| self.guard.copy.is_none())
        {
            let key = self.guard.journal.summary().and_then(|summary| summary.key.as_deref());
            self.guard.gateway.stored_responses.insert(key, &id, self.response.backend().id);
            self.guard.journal.response_named(id);
        }
        if self.stage != RelayStage::Open {
            return None;
        }
        self.response.update_blame();
        let outcome = self.response.tracker().outcome()?;
        self.stage = RelayStage::Whole;
        if let Some(error) = AttemptError::in_reply(self.response.tracker()) {
            self.guard.attempt_failed(self.response.backend(), &error);
            if let Some(failure) = self.response.tracker().failure() {
                attempt::suspect(self.response.backend(), error.cause);
                self.fail(&failure);
            }
        }
        Some(self.finish(outcome))
    }

    /// Builds the record, gives up the lease, and passes what the reply has shown to those who learn from it.
    fn finish(&mut self, outcome: Outcome) -> RequestRecord {
        let Self { response, guard, .. } = self;
        let backend = response.backend().clone();
        let history = backend.history();
        let reports_cached_tokens = history.reports_cached_tokens(&response.info);
        let was_contradicted = history.has_mismatch_since(response.sent_at);
        drop(history);
        // The request may have gone to an engine that had restarted, before anything showed it.
        let has_other_settings =
            backend.view().info.is_some_and(|info| !info.profile.has_settings(response.info.settings()));
        if was_contradicted || has_other_settings {
            guard.journal.defaults_doubted();
        }
        let reply = RelayedReply { tracker: response.tracker(), outcome, reports_cached_tokens };
        let FinishedRequest { mut record, mismatches } = guard.build_record(&RequestEnding::Relayed(reply));

        guard.gateway.registry.report_mismatches(&backend, &record.id, &mismatches);
        if record.surface.generates() {
            backend.history().add_reply(&record, &response.info, response.has_mode);
        } else {
            backend.history().add_other_reply(guard.gateway.services.uptime(), &record);
        }
        let is_batch = guard.journal.summary().is_some_and(|summary| summary.is_batch);
        // Those above must learn only from the engine's own counts, so the estimates come after them.
        metering::complete_usage(guard, &mut record, Some(response));
        let usage = record.usage;
        let (prompt, cached, output) = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
        let is_ok = record.outcome == Outcome::Ok;
        response.release_lease(if is_ok && !is_batch && usage.estimated.is_empty() {
            // After a handover, the cached tokens are the prefill worker's, and say nothing of this backend's cache.
            RequestEnd::Served { prompt, cached: cached.filter(|_| !record.was_handed_over()), output }
        } else if is_ok || response.tracker().has_read_prompt() {
            RequestEnd::Estimated { prompt, cached, output }
        } else {
            RequestEnd::Unserved
        });
        record
    }

    fn write_on_delivery(&mut self, record: RequestRecord) {
        let confirmation = self.response.confirmation.take();
        if record.outcome == Outcome::Ok {
            self.confirmation =
                confirmation.and_then(|drawn| drawn.due_for(&self.guard, self.response.backend(), &record));
        }
        let tracker = self.response.tracker_mut();
        let is_stream = tracker.is_stream();
        self.guard.write_on_delivery(record, &mut tracker.ready, is_stream);
        self.confirm_once_written();
    }

    /// A confirmation's line must follow its request's record in the log.
    fn confirm_once_written(&mut self) {
        if self.guard.undelivered.is_none()
            && let Some(confirmation) = self.confirmation.take()
        {
            confirmation.start(self.guard.gateway.registry.clone(), self.response.backend().clone());
        }
    }

    fn fail(&mut self, failure: &Failure) {
        let tracker = self.response.tracker_mut();
        if tracker.is_stream() {
            tracker.ready.push_back(failure.event(self.guard.journal.surface, tracker.events).into());
        }
        self.stage = RelayStage::Failed;
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        loop {
            if let Err(failure) = ready!(self.guard.poll_recorded(cx)) {
                self.response.tracker_mut().ready.clear();
                self.fail(&failure);
            }
            if let Some(bytes) = self.response.tracker_mut().ready.pop_front() {
                self.guard.relayed(&bytes);
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
            if let Some(end) = ready!(self.guard.poll_delivered(cx)) {
                self.confirm_once_written();
                if !end.is_empty() {
                    self.response.tracker_mut().ready.push_back(end);
                }
                continue;
            }
            match self.stage {
                RelayStage::Whole if self.response.tracker().end().is_some() => return Poll::Ready(None),
                // After a stream's closing event we read on to the end, or its connection could not be used again.
                RelayStage::Open | RelayStage::Whole => {
                    if self.response.poll_engine(cx, &|| false).is_pending()
                        && !self.response.release_overdue()
                    {
                        return Poll::Pending;
                    }
                    if let Some(record) = self.finish_if_certain() {
                        self.write_on_delivery(record);
                    }
                }
                RelayStage::Failed => {
                    // hyper writes out what it holds only when the body is pending.
                    self.stage = RelayStage::Cut;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                RelayStage::Cut => return Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into()))),
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.stage == RelayStage::Open {
            let record = self.finish(self.guard.outcome_if_abandoned());
            self.guard.write_abandoned(record);
        }
    }
}
