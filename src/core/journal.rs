//! The facts of one request, noted as they happen, and the record that is built from them once it has ended.

mod prefill;
mod work;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::request::Parts;

pub use self::prefill::PrefillJournal;
use crate::core::config::Config;
use crate::core::engine::{Endpoint, Failure, Outcome, Param, Surface, Value};
use crate::core::experiment::Exposure;
use crate::core::fleet::BackendInfo;
use crate::core::measure::ShortId;
use crate::core::metering::RequestSize;
use crate::core::planner::PlanSummary;
use crate::core::record::{
    AttemptCause, AttemptRecord, Millis, RequestRecord, RouteRecord, SpanIds, Time, clip,
};
use crate::core::request::{Admission, surface_of};
use crate::core::response::ResponseTracker;
use crate::core::retry::AttemptError;
use crate::core::routing::Placement;
use crate::core::sampling::{Mismatch, Params, SamplingPlan, Warnings};

pub const REQUEST_ID_HEADER: &str = "x-request-id";

/// What has happened to one request. Nothing is ever read from it to decide what happens next.
///
/// The record shows the last attempt that was sent, together with the plan that this attempt was made from. If none
/// was sent, it shows the last plan, with the client's values and none as sent. So a plan that came to nothing leaves
/// no trace beside one that ran. All times count from the request's arrival.
pub struct RequestJournal {
    pub id: String,
    pub time: Time,
    /// The client's own id for the request.
    pub request_id: Option<String>,
    pub span: Option<Box<SpanIds>>,
    pub surface: Surface,
    path: String,
    endpoint: Option<&'static Endpoint>,
    /// The caller's key at arrival, which a later configuration may lack.
    key: Option<String>,
    subject: Option<String>,
    /// The latest plan, or what is known before there is one.
    summary: SummarySoFar,
    /// The latest plan's values, on a backend that the request would go to.
    sampling: Option<Arc<SamplingPlan>>,
    /// The wait since the last attempt, if the request has been in the queue since then.
    queue: Option<QueueWait>,
    /// When the wait for room under the key's `concurrency` began, and when it ended.
    key_wait: Option<(Duration, Option<Duration>)>,
    attempts: Vec<Attempt>,
    /// The prefill leg of the latest attempt, if that is on a decode pool.
    prefill: Option<PrefillJournal>,
    /// Whether the client was sent a 200 while the request still waited.
    has_early_head: bool,
    /// The id that the engine's reply gave its response.
    response_id: Option<String>,
}

enum SummarySoFar {
    Arrived(Arc<Config>),
    Planned(Arc<PlanSummary>),
}

struct QueueWait {
    pool: Arc<str>,
    /// The time spent in the queue under earlier plans, or under this one if the request has left the queue.
    finished: Duration,
    /// When the request entered the queue, if it is still there.
    since: Option<Duration>,
}

/// Where an attempt goes, and with what.
#[derive(Clone)]
pub struct AttemptTarget {
    pub summary: Arc<PlanSummary>,
    pub sampling: Arc<SamplingPlan>,
    pub pool: Arc<str>,
    pub backend: Arc<str>,
    pub info: Arc<BackendInfo>,
    pub placement: Placement,
    pub size: RequestSize,
    /// Whether it goes there even if the backend has begun to drain.
    pub outlasts_drain: bool,
}

/// What a backend was known to run when a request was sent to it.
#[derive(Clone, Copy, Default)]
pub struct BackendIds {
    pub settings: Option<ShortId>,
    pub weights: Option<ShortId>,
}

struct Attempt {
    target: AttemptTarget,
    queued: Duration,
    start: Duration,
    was_sent: bool,
    /// Whether the backend is known to have the defaults that the plan took it to have.
    has_known_defaults: bool,
    ids: BackendIds,
    /// When it was answered, if that was before the request's end.
    answered: Option<Duration>,
    /// When and why it failed.
    failed: Option<(Duration, AttemptCause, Option<String>)>,
}

/// How a request ended.
pub enum RequestEnding<'a> {
    /// The client left, or the gateway stopped, before a reply had begun.
    Abandoned(Outcome),
    /// The gateway answered by itself, as it does for `/v1/models`.
    Answered(StatusCode),
    /// The gateway refused the request, or could get no reply for it.
    Failed(&'a Failure),
    /// The reply to the last attempt went to the client, whole or in part.
    Relayed(RelayedReply<'a>),
}

pub struct RelayedReply<'a> {
    pub tracker: &'a ResponseTracker,
    /// How the transfer ended.
    pub outcome: Outcome,
    /// Whether the engine reports cached tokens, so that a count that it leaves out is 0.
    pub reports_cached_tokens: bool,
}

/// A finished record, and where the engine's own account of its values contradicted ours.
pub struct FinishedRequest {
    pub record: RequestRecord,
    pub mismatches: Vec<Mismatch>,
}

/// What the headers of a reply tell the client about its request.
pub struct ReplyFacts<'a> {
    pub id: &'a str,
    pub request_id: Option<&'a str>,
    pub experiments: &'a BTreeMap<String, Exposure>,
    pub params: Params,
    pub warnings: &'a Warnings,
}

impl RequestJournal {
    /// `endpoint` is `None` for a method or a path that is not served.
    pub fn new(
        id: String,
        time: Time,
        config: Arc<Config>,
        head: &Parts,
        endpoint: Option<&'static Endpoint>,
    ) -> Self {
        Self {
            request_id: head.headers.get(REQUEST_ID_HEADER).and_then(|id| id.to_str().ok()).map(clip),
            subject: Admission::subject(head).map(str::to_owned),
            ..Self::empty(id, time, SummarySoFar::Arrived(config), head.uri.path(), endpoint)
        }
    }

    fn empty(
        id: String,
        time: Time,
        summary: SummarySoFar,
        path: &str,
        endpoint: Option<&'static Endpoint>,
    ) -> Self {
        Self {
            id,
            time,
            request_id: None,
            span: None,
            surface: surface_of(endpoint, path),
            path: clip(path),
            endpoint,
            key: None,
            subject: None,
            summary,
            prefill: None,
            sampling: None,
            queue: None,
            key_wait: None,
            attempts: Vec::new(),
            has_early_head: false,
            response_id: None,
        }
    }

    pub fn authenticated(&mut self, name: Option<&str>) {
        self.key = name.map(str::to_owned);
    }

    /// The request has been planned, for the first time or again. The plan may be a refusal.
    pub fn planned(&mut self, summary: Arc<PlanSummary>, sampling: Option<Arc<SamplingPlan>>) {
        self.summary = SummarySoFar::Planned(summary);
        self.sampling = sampling;
    }

    pub fn began_key_wait(&mut self, now: Duration) {
        self.key_wait = Some((now, None));
    }

    pub fn ended_key_wait(&mut self, now: Duration) {
        if let Some((_, end)) = &mut self.key_wait {
            *end = Some(now);
        }
    }

    pub fn entered_queue(&mut self, now: Duration, pool: Arc<str>) {
        self.queue = Some(QueueWait { pool, finished: self.queued_for(now), since: Some(now) });
    }

    pub fn left_queue(&mut self, waited: Duration) {
        if let Some(queue) = &mut self.queue {
            queue.finished += waited;
            queue.since = None;
        }
    }

    /// The request has left a queue, and belongs to this pool until its next attempt.
    pub fn moved_to_pool(&mut self, pool: Arc<str>) {
        if let Some(queue) = &mut self.queue {
            queue.pool = pool;
        }
    }

    /// The client has been sent the head of a stream, to keep its connection alive in the queue.
    pub fn early_head_sent(&mut self) {
        self.has_early_head = true;
    }

    /// The request has a backend, and is about to connect to it.
    pub fn attempt_started(&mut self, now: Duration, target: AttemptTarget) {
        let queued = self.queued_for(now);
        self.queue = None;
        // Nearly every request has one attempt, and a stream keeps this memory to its end.
        self.attempts.reserve_exact(1);
        self.attempts.push(Attempt {
            target,
            queued,
            start: now,
            was_sent: false,
            has_known_defaults: true,
            ids: BackendIds::default(),
            answered: None,
            failed: None,
        });
    }

    /// The backend changed before anything was sent to it, so the last attempt was none.
    pub fn attempt_withdrawn(&mut self) {
        if let Some(Attempt { target, queued, .. }) = self.attempts.pop() {
            self.queue = Some(QueueWait { pool: target.pool, finished: queued, since: None });
        }
    }

    pub fn attempt_sent(&mut self) {
        if let Some(attempt) = self.attempts.last_mut() {
            attempt.was_sent = true;
        }
    }

    /// The last attempt is about to be sent to a backend that is known to run these.
    pub fn backend_identified(&mut self, ids: BackendIds) {
        if let Some(attempt) = self.attempts.last_mut() {
            attempt.ids = ids;
        }
    }

    /// The last attempt's backend may have restarted since it was inspected, so the record must not state its defaults,
    /// its settings or its weights.
    pub fn defaults_doubted(&mut self) {
        if let Some(attempt) = self.attempts.last_mut() {
            attempt.has_known_defaults = false;
            attempt.ids = BackendIds::default();
        }
    }

    pub fn attempt_failed(&mut self, now: Duration, error: &AttemptError) {
        if let Some(attempt) = self.attempts.last_mut() {
            attempt.failed.get_or_insert_with(|| (now, error.cause, error.detail.clone()));
        }
    }

    fn attempt_ended(&mut self, now: Duration) {
        if let Some(attempt) = self.attempts.last_mut() {
            attempt.answered.get_or_insert(now);
        }
    }

    /// The last attempt has turned out to have failed for another cause.
    pub fn attempt_failed_for(&mut self, true_cause: AttemptCause) {
        if let Some(Attempt { failed: Some((_, cause, _)), .. }) = self.attempts.last_mut() {
            *cause = true_cause;
        }
    }

    pub fn response_named(&mut self, id: String) {
        self.response_id = Some(id);
    }

    /// Returns the summary that the record follows, once the request has been planned.
    pub fn summary(&self) -> Option<&PlanSummary> {
        match (self.last_sent(), &self.summary) {
            (Some(attempt), _) => Some(&attempt.target.summary),
            (None, SummarySoFar::Planned(summary)) => Some(summary),
            (None, SummarySoFar::Arrived(_)) => None,
        }
    }

    /// Returns the facts for the head of a reply that has not ended yet, or `None` if nothing was sent.
    pub fn reply_facts(&self) -> Option<ReplyFacts<'_>> {
        let attempt = self.last_sent()?;
        Some(ReplyFacts {
            id: &self.id,
            request_id: self.request_id.as_deref(),
            experiments: &attempt.target.summary.experiments,
            params: attempt.params(),
            warnings: &attempt.target.sampling.warnings,
        })
    }

    /// Builds the record. `digest` gives the text that stands for users' text in it.
    pub fn finish(
        &self,
        now: Duration,
        ending: &RequestEnding,
        digest: &dyn Fn(&[u8]) -> String,
    ) -> FinishedRequest {
        let mut record = self.record_so_far(now);
        let mut mismatches = Vec::new();
        match ending {
            RequestEnding::Abandoned(outcome) => {
                record.outcome = *outcome;
                if self.last_sent().is_some_and(|attempt| attempt.failed.is_some()) {
                    record.params.nothing_ran();
                }
            }
            RequestEnding::Answered(status) => {
                record.status = Some(status.as_u16());
                record.outcome = Outcome::Ok;
            }
            RequestEnding::Failed(failure) => record.fail(failure),
            RequestEnding::Relayed(reply) => mismatches = self.add_reply(&mut record, reply, digest),
        }
        record.prefill = self.prefill.as_ref().map(|leg| leg.record(now, record.usage.prompt_tokens));
        if self.has_early_head {
            record.late_status = record.status.replace(StatusCode::OK.as_u16());
        }
        record.sampling = record.params.sampling();
        record.params.seal(digest);
        FinishedRequest { record, mismatches }
    }

    /// Returns the record as far as it follows from the plan and the attempts, without any ending.
    pub fn record_so_far(&self, now: Duration) -> RequestRecord {
        let config_digest = match (self.summary(), &self.summary) {
            (None, SummarySoFar::Arrived(config)) => &config.digest,
            (summary, _) => summary.map_or("", |summary| &summary.config_digest),
        };
        let mut record =
            RequestRecord::new(self.id.clone(), self.time, config_digest, self.surface, &self.path);
        record.request_id.clone_from(&self.request_id);
        (record.trace_id, record.span_id) =
            self.span.as_ref().map(|ids| (ids.trace_id.clone(), ids.span_id.clone())).unzip();
        record.subject.clone_from(&self.subject);
        record.governed = self.endpoint.is_none_or(|endpoint| endpoint.surface != Surface::Other);
        record.duration = Millis(now);
        record.response_id.clone_from(&self.response_id);
        if let Some(summary) = self.summary() {
            summary.state_in(&mut record);
        }
        if record.key.is_none() {
            record.key.clone_from(&self.key);
        }
        if let Some(attempt) = self.last_sent() {
            record.follow(&attempt.target.sampling);
            record.params = attempt.params();
        } else if let Some(sampling) = &self.sampling {
            record.follow(sampling);
            record.nothing_sent();
        }
        if let Some(queue) = &self.queue {
            record.pool = Some(queue.pool.to_string());
            record.queue = Some(Millis(self.queued_for(now)));
        }
        record.key_wait = self.key_wait.map(|(start, end)| Millis(end.unwrap_or(now).saturating_sub(start)));
        self.add_attempts(&mut record, now);
        record
    }

    fn add_attempts(&self, record: &mut RequestRecord, now: Duration) {
        let Some(Attempt { target, ids, .. }) = self.last_sent().or(self.attempts.last()) else { return };
        (record.settings, record.weights) = (ids.settings, ids.weights);
        record.pool = Some(target.pool.to_string());
        record.backend = Some(target.backend.to_string());
        record.engine = Some(target.info.settings().dialect.engine.to_string());
        record.route = Some(RouteRecord {
            reason: target.placement.reason,
            rank: target.placement.rank,
            paused: target.placement.was_paused,
            predicted_cached_tokens: target.placement.predicted(None),
            queue: Millis(self.attempts.iter().map(|attempt| attempt.queued).sum()),
            attempts: self.attempts.len() as u32,
        });
        record.attempts = self.attempts.iter().map(|attempt| attempt.record(now, &record.config)).collect();
    }

    fn add_reply(
        &self,
        record: &mut RequestRecord,
        reply: &RelayedReply,
        digest: &dyn Fn(&[u8]) -> String,
    ) -> Vec<Mismatch> {
        let Some(Attempt { target, .. }) = self.last_sent() else { return Vec::new() };
        let tracker = reply.tracker;
        let settings = target.info.settings();
        let route = self.endpoint.and_then(|endpoint| settings.dialect.route(endpoint));
        let is_single = !target.summary.is_batch;
        record.status = Some(tracker.head_status().as_u16());
        record.stream |= tracker.is_stream();
        record.outcome = reply.outcome;
        record.error = tracker.failure();
        record.ttft = tracker.first_output().map(Millis);
        let mismatches = tracker.observer.complete(record, route, settings, is_single);
        if !mismatches.is_empty() {
            // An engine that contradicts one value may have other defaults for the rest too.
            record.params.forget_engine_defaults();
        }
        if let Some(routing) = &mut record.route {
            let predicted = target.placement.predicted(record.usage.prompt_tokens);
            routing.predicted_cached_tokens =
                if target.sampling.is_reuse_off() { 0 } else { target.info.cacheable(predicted) };
        }
        if record.usage.prompt_tokens.is_some()
            && reply.reports_cached_tokens
            && route.is_some_and(|route| route.omits_zero_cached)
        {
            record.usage.cached_tokens.get_or_insert(0);
        }
        if is_single
            && record.outcome == Outcome::Ok
            && record.params.effective(Param::N) == Some(&Value::Integer(1))
        {
            record.answer_digest = tracker.observer.answer_hash().map(|hash| digest(&hash.to_le_bytes()));
        }
        mismatches
    }

    fn last_sent(&self) -> Option<&Attempt> {
        self.attempts.iter().rfind(|attempt| attempt.was_sent)
    }

    /// Returns the time spent in the queue since the last attempt.
    fn queued_for(&self, now: Duration) -> Duration {
        let Some(queue) = &self.queue else { return Duration::ZERO };
        queue.finished + queue.since.map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }
}

impl Attempt {
    fn params(&self) -> Params {
        let mut params = self.target.sampling.params.clone();
        if !self.has_known_defaults {
            params.forget_engine_defaults();
        }
        params
    }

    fn record(&self, now: Duration, record_config: &str) -> AttemptRecord {
        let config = &self.target.summary.config_digest;
        let (end, error, detail) = match &self.failed {
            Some((end, cause, detail)) => (*end, Some(*cause), detail.clone()),
            None => (self.answered.unwrap_or(now), None, None),
        };
        AttemptRecord {
            pool: self.target.pool.to_string(),
            backend: self.target.backend.to_string(),
            config: (config != record_config).then(|| config.clone()),
            start: Millis(self.start),
            duration: Millis(end.saturating_sub(self.start)),
            error,
            detail,
        }
    }
}

impl PlanSummary {
    fn state_in(&self, record: &mut RequestRecord) {
        record.key.clone_from(&self.key);
        record.model.clone_from(&self.model);
        record.served_model.clone_from(&self.served_model);
        record.stream = self.streams;
        record.experiments.clone_from(&self.experiments);
        record.prompt_digest.clone_from(&self.prompt_digest);
        match record.surface {
            Surface::StoredResponse => record.response_id.clone_from(&self.named_response),
            _ => record.previous_response_id.clone_from(&self.named_response),
        }
    }
}

impl<'a> From<&'a RequestRecord> for ReplyFacts<'a> {
    fn from(record: &'a RequestRecord) -> Self {
        Self {
            id: &record.id,
            request_id: record.request_id.as_deref(),
            experiments: &record.experiments,
            params: record.params.clone(),
            warnings: &record.warnings,
        }
    }
}
