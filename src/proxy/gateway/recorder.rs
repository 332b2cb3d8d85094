//! Leaves exactly one record for a request, however it ends: if nothing else closes it, dropping it does.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Response, header};
use http_body_util::Full;
use jiff::Timestamp;

use super::seats::Seat;
use super::upstream::Upstream;
use super::{Gateway, headers};
use crate::core::config::Config;
use crate::core::engine::{Cause, Endpoint, Failure, Outcome, Param, Surface, Value};
use crate::core::record::{Millis, RequestRecord, RouteRecord, Time, Usage, clip};
use crate::core::routing::Placement;
use crate::core::sampling::SamplingPlan;
use crate::proxy::audit::{Capture, Receipt};
use crate::proxy::backends::{Backend, BackendInfo, Fleet, Lease};
use crate::proxy::net::json_reply;
use crate::proxy::telemetry::{OTHER_MODEL, Trace};

pub struct Recorder {
    pub record: Box<RequestRecord>,
    /// The model's name in metrics.
    pub label: Option<String>,
    /// It has one prompt, so its usage is that prompt's.
    pub single: bool,
    pub capture: Option<Capture>,
    /// Given up with the record, before the client has the end of its reply.
    pub seat: Option<Seat>,
    /// While it waits in the queue: since when, and one of the backends that it waits for.
    pub queued: Option<(Instant, Arc<Backend>)>,
    names_mode: bool,
    /// The record as of the last failed attempt that reached an engine.
    reached: Option<Box<RequestRecord>>,
    receipt: Option<Receipt>,
    fleet: Arc<Fleet>,
    trace: Option<Trace>,
    arrived: Instant,
    written: bool,
}

impl Recorder {
    pub fn open(gateway: &Gateway, config: &Config, head: &Parts) -> Self {
        let mut recorder = Self::closed(gateway, config, head);
        recorder.written = false;
        recorder.trace =
            gateway.traces.as_ref().map(|traces| traces.start(recorder.record.surface, &head.headers));
        recorder
    }

    /// For a request that is only explained: it leaves no record, count or trace.
    pub fn closed(gateway: &Gateway, config: &Config, head: &Parts) -> Self {
        let path = head.uri.path();
        let endpoint = super::endpoint(config, &head.method, path).ok();
        // A near miss such as `/v1/messages/` still gets its error in that API's shape.
        let surface = endpoint
            .or_else(|| Endpoint::find(path.trim_end_matches('/')))
            .map_or(Surface::Other, |endpoint| endpoint.surface);
        let mut record = RequestRecord::new(
            ulid::Ulid::generate().to_string(),
            Time(Timestamp::now()),
            &config.digest,
            surface,
            path,
        );
        record.request_id = head.headers.get(headers::REQUEST_ID).and_then(|id| id.to_str().ok()).map(clip);
        record.governed = endpoint.is_none_or(|endpoint| endpoint.surface != Surface::Other);
        Self {
            record: Box::new(record),
            label: None,
            single: true,
            capture: None,
            seat: None,
            queued: None,
            names_mode: false,
            reached: None,
            receipt: None,
            fleet: gateway.fleet.clone(),
            trace: None,
            arrived: Instant::now(),
            written: true,
        }
    }

    pub fn is_open(&self) -> bool {
        !self.written
    }

    fn attempts(&self) -> u32 {
        self.record.route.as_ref().map_or(0, |route| route.attempts)
    }

    /// `headers` are about to go to the engine.
    pub fn attempt(
        &mut self,
        plan: &SamplingPlan,
        lease: &Lease,
        seen: &BackendInfo,
        headers: &mut HeaderMap,
    ) {
        let (attempts, record) = (self.attempts() + 1, &mut self.record);
        record.follow(plan);
        self.names_mode = plan.names_mode;
        record.pool = Some(lease.backend.pool.clone());
        record.backend = Some(lease.backend.name.clone());
        record.engine = Some(seen.settings.dialect.engine.to_string());
        let Placement { reason, rank, waited, .. } = lease.placement;
        let queue = Millis(record.route.as_ref().map_or(waited, |earlier| earlier.queue.0 + waited));
        let predicted_cached_tokens = lease.placement.predicted(None);
        record.route = Some(RouteRecord { reason, rank, predicted_cached_tokens, queue, attempts });
        if let Some(trace) = &mut self.trace {
            trace.attempt(record, &lease.backend.url, self.arrived.elapsed(), headers);
        }
    }

    /// This attempt failed, but an engine has had it.
    pub fn keep_attempt(&mut self) {
        self.reached = Some(self.record.clone());
    }

    /// The plan that the record follows came to nothing. What an earlier attempt sent still stands.
    pub fn nothing_sent(&mut self) {
        let Some(mut reached) = self.reached.clone() else { return self.record.nothing_sent() };
        if let (Some(then), Some(now)) = (&mut reached.route, &self.record.route) {
            (then.attempts, then.queue) = (now.attempts, now.queue);
        }
        self.record = reached;
    }

    /// This reply goes to the client.
    pub fn commit(&mut self, upstream: &mut Upstream) {
        self.record.status = Some(upstream.head.status.as_u16());
        self.record.stream |= upstream.streams();
        if upstream.streams() {
            let model = self.label.as_deref().unwrap_or(OTHER_MODEL);
            upstream.gaps.count_in(self.fleet.metrics.inter_token(&upstream.lease.backend.pool, model));
        }
    }

    /// Does nothing the second time.
    pub fn close(&mut self, upstream: &mut Upstream, outcome: Outcome) {
        if self.written {
            return;
        }
        let (record, fleet, backend) = (&mut *self.record, &self.fleet, &upstream.lease.backend);
        let (observer, settings) = (&upstream.observer, &upstream.seen.settings);
        let route = settings.dialect.route(upstream.endpoint);
        record.outcome = outcome;
        let mismatches = observer.complete(record, route, settings, self.single);
        fleet.mismatched(backend, &record.id, &mismatches);
        record.ttft = upstream.first_output.map(|first| Millis(first - self.arrived));
        if let Some(routing) = &mut record.route {
            routing.predicted_cached_tokens =
                upstream.seen.cacheable(upstream.lease.placement.predicted(record.usage.prompt_tokens));
        }
        if let Some(route) = route {
            backend.note(record, &upstream.seen, route, self.names_mode);
        }
        let one_answer = self.single && record.params.effective(Param::N) == Some(&Value::Integer(1));
        let answer = observer.answer_hash().filter(|_| one_answer && record.outcome == Outcome::Ok);
        record.answer_digest = answer.map(|hash| fleet.log.digest(&hash.to_le_bytes()));
        let usage = if self.single { record.usage } else { Usage::default() };
        upstream.lease.release((record.outcome == Outcome::Ok).then_some(usage));
        self.note_stored_response(upstream);
        self.write();
        if let Some(drawn) = upstream.confirmation.take().filter(|_| self.record.outcome == Outcome::Ok) {
            self.fleet.confirm(drawn, &self.record);
        }
    }

    /// As soon as its id is known, for a client may cancel a response while it streams.
    pub fn note_stored_response(&self, upstream: &mut Upstream) {
        if let Some(id) = upstream.observer.response_id.take() {
            self.fleet.store_response(&id, upstream.lease.backend.id);
        }
    }

    /// A request that is known to leave no record must not reach an engine, where the log is required.
    pub fn admit(&self) -> Result<(), Failure> {
        if self.fleet.log.bars_service() { Err(unrecorded()) } else { Ok(()) }
    }

    /// Whether the log is required.
    pub fn holds_the_end(&self) -> bool {
        self.fleet.log.is_required()
    }

    /// Pending from the record's closing until it is on disk, where the log is required. It fails at most once.
    pub fn poll_recorded(&mut self, cx: &mut Context) -> Poll<Result<(), Failure>> {
        let Some(receipt) = &mut self.receipt else { return Poll::Ready(Ok(())) };
        let synced = ready!(receipt.as_mut().poll(cx));
        self.receipt = None;
        Poll::Ready(if synced { Ok(()) } else { Err(unrecorded()) })
    }

    /// The gateway's own reply to a request that succeeded.
    pub async fn answer(mut self, mut reply: Response<Full<Bytes>>) -> Response<Full<Bytes>> {
        (self.record.status, self.record.outcome) = (Some(reply.status().as_u16()), Outcome::Ok);
        headers::towards_client(reply.headers_mut(), &self.record, false);
        self.once_recorded(reply).await
    }

    pub async fn refuse(mut self, failure: &Failure) -> Response<Full<Bytes>> {
        let reply = self.refusal(failure);
        self.once_recorded(reply).await
    }

    pub fn refusal(&mut self, failure: &Failure) -> Response<Full<Bytes>> {
        self.record.fail(failure);
        let mut reply = json_reply(failure.cause.status(), &failure.body(self.record.surface));
        if failure.cause == Cause::InvalidKey {
            reply.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        if let Some(seconds) = failure.wait() {
            reply.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(seconds));
        }
        headers::towards_client(reply.headers_mut(), &self.record, false);
        reply
    }

    async fn once_recorded(mut self, reply: Response<Full<Bytes>>) -> Response<Full<Bytes>> {
        self.write();
        poll_fn(|cx| self.poll_recorded(cx)).await.map_or_else(|failure| self.refusal(&failure), |()| reply)
    }

    fn write(&mut self) {
        if std::mem::replace(&mut self.written, true) {
            return;
        }
        self.seat = None;
        if self.record.outcome == Outcome::ClientClosed && self.fleet.is_cutting_off() {
            self.record.outcome = Outcome::Truncated;
        }
        if let Some((since, backend)) = self.queued.take() {
            self.record.pool.get_or_insert_with(|| backend.pool.clone());
            self.record.queue = Some(Millis(since.elapsed()));
        }
        self.record.duration = Millis(self.arrived.elapsed());
        self.record.params.seal(|text| self.fleet.log.digest(text));
        self.fleet.metrics.count(&self.record, self.label.as_deref().unwrap_or(OTHER_MODEL));
        if let Some(trace) = self.trace.take() {
            trace.end(&self.record);
        }
        self.receipt = self.fleet.log.write_for_reply(&self.record);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.write();
        if let Some(capture) = self.capture.take() {
            capture.keep(&self.record.id, self.record.time);
        }
    }
}

fn unrecorded() -> Failure {
    Failure::new(Cause::AuditFailing, "the audit log is required and cannot be written; try again shortly")
}
