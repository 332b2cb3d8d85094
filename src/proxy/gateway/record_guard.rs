//! Leaves exactly one record for a request, however it ends: if nothing else has written it, dropping the guard does.
//! Past their rate, requests without a valid key are counted in its place.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Response, header};
use http_body_util::Full;
use jiff::Timestamp;
use tokio::time::Instant;
use ulid::Ulid;

use super::body_budget::RequestMemory;
use super::capture::BudgetedCapture;
use super::delivery::Undelivered;
use super::keep_alive::EarlyHead;
use super::key_limiter::{LimitedKey, Permit, Reservation};
use super::keyless::Standing;
use super::mirrors::{OpenCopy, PendingCopies};
use super::plan_memory::PlanMemory;
use super::{Gateway, headers, metering};
use crate::core::config::{BaseUrl, Config};
use crate::core::engine::{Cause, Endpoint, Failure, Outcome};
use crate::core::guard::Observation;
use crate::core::holdings::{Holder, Rank};
use crate::core::journal::{FinishedRequest, ReplyFacts, RequestEnding, RequestJournal};
use crate::core::planner::PlanSummary;
use crate::core::record::{AttemptCause, RequestRecord, Time};
use crate::core::retry::AttemptError;
use crate::core::sampling::{Params, Warnings};
use crate::core::sync::lock;
use crate::proxy::audit::Receipt;
use crate::proxy::backends::Backend;
use crate::proxy::net::{Exchange, json_reply};
use crate::proxy::telemetry::{OTHER_MODEL, PrefillSpan, RequestTrace};

pub struct RecordGuard {
    pub gateway: Arc<Gateway>,
    pub journal: Box<RequestJournal>,
    pub arrived: Instant,
    pub exchange: Arc<Exchange>,
    /// Whose part of the shared bounds the request takes.
    pub holder: Holder,
    pub memory: Arc<RequestMemory>,
    pub plans: PlanMemory,
    /// The record of a reply that has ended, for as long as it waits for the client.
    pub undelivered: Option<Box<Undelivered>>,
    /// The key's permit is given up with the record, as the last bytes of the reply go to the socket.
    pub permit: Option<Permit>,
    /// The caller's key, if it has limits.
    pub limited_key: Option<Arc<LimitedKey>>,
    /// It is settled on the usage in the record, unless it has been taken to be settled later.
    pub reservation: Option<Reservation>,
    pub capture: Option<Box<BudgetedCapture>>,
    /// The mirrors' copies of this request, which start when the guard is dropped.
    pub pending_copies: Option<Box<PendingCopies>>,
    /// It is there if the request is itself a copy. The record then goes to it, and into no metric of requests.
    pub copy: Option<Arc<OpenCopy>>,
    /// It is `None` once it has been sent, or if the client cannot have one.
    pub early_head: Option<Box<EarlyHead>>,
    trace: Option<Box<RequestTrace>>,
    /// It resolves once the record is on disk. There is one only where the log is required.
    receipt: Option<Receipt>,
    is_written: bool,
    /// Whether the request leaves no record, span or log line of its own.
    is_only_counted: bool,
}

impl RecordGuard {
    pub fn open(
        gateway: Arc<Gateway>,
        config: Arc<Config>,
        head: &Parts,
        endpoint: Option<&'static Endpoint>,
        standing: Standing,
    ) -> Self {
        let is_only_counted = standing == Standing::Counted;
        let is_tls = config.tls.server.is_some();
        let exchange = head.extensions.get::<Arc<Exchange>>().cloned().unwrap_or_default();
        let memory = gateway.body_budget.open(&config, exchange);
        let mut guard = Self::new(gateway, config, head, endpoint, memory);
        guard.is_only_counted = is_only_counted;
        if let Some(traces) = guard.gateway.traces.as_ref().filter(|_| !is_only_counted) {
            let trace = traces.start(guard.journal.surface, head, is_tls);
            guard.journal.span = trace.ids().map(Box::new);
            guard.trace = Some(Box::new(trace));
        }
        guard
    }

    pub fn for_copy(
        gateway: Arc<Gateway>,
        config: Arc<Config>,
        head: &Parts,
        endpoint: &'static Endpoint,
        copy: Arc<OpenCopy>,
    ) -> Self {
        let memory = gateway.mirrors.memory_under(&config);
        let mut guard = Self::new(gateway, config, head, Some(endpoint), memory);
        guard.copy = Some(copy);
        guard
    }

    fn new(
        gateway: Arc<Gateway>,
        config: Arc<Config>,
        head: &Parts,
        endpoint: Option<&'static Endpoint>,
        memory: Arc<RequestMemory>,
    ) -> Self {
        let journal =
            RequestJournal::new(Ulid::generate().to_string(), Time(Timestamp::now()), config, head, endpoint);
        Self {
            trace: None,
            gateway,
            journal: Box::new(journal),
            arrived: Instant::now(),
            exchange: memory.exchange.clone(),
            holder: None,
            memory,
            plans: PlanMemory::default(),
            undelivered: None,
            permit: None,
            limited_key: None,
            reservation: None,
            capture: None,
            pending_copies: None,
            copy: None,
            early_head: None,
            receipt: None,
            is_written: false,
            is_only_counted: false,
        }
    }

    /// Sends the head of a stream that still waits. It states no values, since those depend on the backend.
    pub fn send_early_head(&mut self, summary: &PlanSummary, warnings: &Warnings, interval: Duration) {
        let Some(early_head) = self.early_head.take() else { return };
        let facts = ReplyFacts {
            id: &self.journal.id,
            request_id: self.journal.request_id.as_deref(),
            experiments: &summary.experiments,
            params: Params::default(),
            warnings,
        };
        let mut own_headers = HeaderMap::new();
        headers::towards_client(&mut own_headers, &facts, true);
        self.state_limits_in(&mut own_headers);
        early_head.send(own_headers, self.journal.surface, interval);
        self.journal.early_head_sent();
    }

    /// Tells the client how its key's limits stand, if it has any.
    pub fn state_limits_in(&self, headers: &mut HeaderMap) {
        if let Some(key) = &self.limited_key {
            key.state_limits_in(headers);
        }
    }

    /// The request is about to go to `url` with these headers, to which the trace adds its own.
    pub fn attempt_sent(&mut self, url: &BaseUrl, headers: &mut HeaderMap) {
        self.journal.attempt_sent();
        self.memory.rerank(Rank::Running);
        if let Some(trace) = &mut self.trace {
            let now = self.arrived.elapsed();
            trace.attempt(&self.journal.record_so_far(now), url, now, headers);
        }
    }

    pub fn attempt_failed(&mut self, backend: &Backend, error: &AttemptError) {
        self.journal.attempt_failed(self.arrived.elapsed(), error);
        self.log_failure(backend, error);
    }

    /// If the request is a mirror's copy, this tells its task whose way it may be in.
    pub fn copy_runs_on(&self, backend: &Arc<Backend>) {
        if let Some(copy) = &self.copy {
            *lock(&copy.backend) = Some(backend.clone());
        }
    }

    /// As [`Self::attempt_sent`], for a prefill leg. Its span ends when it is dropped.
    pub fn prefill_sent(&self, url: &BaseUrl, headers: &mut HeaderMap) -> Option<PrefillSpan> {
        Some(self.trace.as_ref()?.prefill(url, headers))
    }

    pub fn log_failure(&self, backend: &Backend, error: &AttemptError) {
        let record_id = &self.journal.id;
        let (backend, cause, detail) = (&*backend.name, error.cause, error.detail.as_deref());
        // Clients can cause an engine's error replies at will, and must not be able to flood the log with them.
        // A pause has its finding.
        use AttemptCause::{Declined, EngineError, LimitTooLarge, Paused, SuspectReply};
        if matches!(cause, Declined | EngineError | LimitTooLarge | Paused | SuspectReply) {
            tracing::debug!(%record_id, backend, %cause, "an attempt failed");
        } else {
            tracing::warn!(%record_id, backend, %cause, detail, "an attempt failed");
        }
    }

    /// Keeps the next bytes of the reply for those who want them: the content's capture, and the request's copies.
    pub fn relayed(&mut self, bytes: &[u8]) {
        if let Some(capture) = &mut self.capture {
            capture.add_reply(bytes);
        }
        if let Some(copies) = &mut self.pending_copies {
            copies.reply.add(bytes);
        }
    }

    pub fn metric_label(&self) -> &str {
        self.journal.summary().and_then(|summary| summary.metric_label.as_deref()).unwrap_or(OTHER_MODEL)
    }

    pub fn outcome_if_abandoned(&self) -> Outcome {
        if self.gateway.services.is_cutting_off() {
            Outcome::Truncated
        } else if self.exchange.pushed_out_of().is_some() {
            Outcome::Shed
        } else {
            Outcome::ClientClosed
        }
    }

    /// Records a reply of the gateway's own, and returns it with the gateway's headers.
    pub async fn answer(mut self, mut reply: Response<Full<Bytes>>) -> Response<Full<Bytes>> {
        let record = self.finish(&RequestEnding::Answered(reply.status()));
        headers::towards_client(reply.headers_mut(), &(&record).into(), false);
        drop(record);
        self.once_recorded(reply).await
    }

    pub async fn refuse(mut self, failure: &Failure) -> Response<Full<Bytes>> {
        let reply = refusal(failure, &self.finish(&RequestEnding::Failed(failure)));
        self.once_recorded(reply).await
    }

    /// Returns the reply that replaces one whose record did not reach the disk.
    pub fn unrecorded_refusal(&self, failure: &Failure) -> Response<Full<Bytes>> {
        refusal(failure, &self.build_record(&RequestEnding::Failed(failure)).record)
    }

    pub fn build_record(&self, ending: &RequestEnding) -> FinishedRequest {
        self.journal.finish(self.arrived.elapsed(), ending, &|text| self.gateway.services.audit.digest(text))
    }

    pub fn write(&mut self, record: &RequestRecord) {
        if let Some(reservation) = self.reservation.take() {
            reservation.settle(&record.usage);
        }
        self.is_written = true;
        self.permit = None;
        if let Some(copy) = &self.copy {
            *lock(&copy.record) = Some(record.clone());
            return;
        }
        if let Some(copies) = &mut self.pending_copies {
            copies.record = Some(record.clone());
        }
        let services = &self.gateway.services;
        services.metrics.count_request(record, self.metric_label());
        if self.is_only_counted {
            return services.audit.count_keyless(record);
        }
        self.gateway.experiments.observe(&record.experiments);
        self.gateway.guards.observe(Observation::of_record(record));
        if let Some(trace) = self.trace.take() {
            trace.end(record);
        }
        tracing::debug!(
            record_id = %record.id,
            outcome = <&str>::from(record.outcome),
            status = record.status,
            backend = record.backend,
            "a request ended"
        );
        self.receipt = services.audit.write_for_reply(record);
    }

    /// Where the log is required, this is pending from the record's writing until it is on disk. It fails at most once.
    pub fn poll_recorded(&mut self, cx: &mut Context) -> Poll<Result<(), Failure>> {
        let Some(receipt) = &mut self.receipt else { return Poll::Ready(Ok(())) };
        let is_on_disk = ready!(receipt.as_mut().poll(cx));
        self.receipt = None;
        Poll::Ready(if is_on_disk { Ok(()) } else { Err(unrecorded()) })
    }

    fn finish(&mut self, ending: &RequestEnding) -> RequestRecord {
        let mut record = self.build_record(ending).record;
        metering::complete_usage(self, &mut record, None);
        self.write(&record);
        record
    }

    async fn once_recorded(mut self, mut reply: Response<Full<Bytes>>) -> Response<Full<Bytes>> {
        self.state_limits_in(reply.headers_mut());
        match poll_fn(|cx| self.poll_recorded(cx)).await {
            Ok(()) => reply,
            Err(failure) => self.unrecorded_refusal(&failure),
        }
    }
}

impl Drop for RecordGuard {
    fn drop(&mut self) {
        self.write_undelivered();
        if !self.is_written {
            let ending = RequestEnding::Abandoned(self.outcome_if_abandoned());
            let mut record = self.build_record(&ending).record;
            metering::complete_usage(self, &mut record, None);
            self.write_abandoned(record);
        }
        if let Some(capture) = self.capture.take() {
            capture.keep(&self.journal.id, self.journal.time);
        }
        if let Some(copies) = self.pending_copies.take() {
            copies.start(&self.gateway);
        }
    }
}

fn refusal(failure: &Failure, record: &RequestRecord) -> Response<Full<Bytes>> {
    let mut reply = json_reply(failure.cause.status(), &failure.body(record.surface));
    if reply.status() == http::StatusCode::UNAUTHORIZED {
        reply.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if let Some(seconds) = failure.wait() {
        reply.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(seconds));
    }
    if !failure.may_be_retried() {
        forbid_retry(reply.headers_mut());
    }
    headers::towards_client(reply.headers_mut(), &record.into(), false);
    reply
}

/// The SDKs of OpenAI and Anthropic send a request again after any 5xx, unless its reply has this header.
pub fn forbid_retry(headers: &mut HeaderMap) {
    headers.insert("x-should-retry", HeaderValue::from_static("false"));
}

pub fn unrecorded() -> Failure {
    Failure::new(Cause::AuditFailing, "the audit log is required and cannot be written; try again shortly")
}
