//! The facts of one request, noted as they happen. [`finish`] builds its record from them.

mod finish;
mod prefill;
mod work;

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;

pub use self::finish::{FinishedRequest, RelayedReply, ReplyFacts, RequestEnding};
pub use self::prefill::PrefillJournal;
use crate::core::config::Config;
use crate::core::engine::{Endpoint, Surface};
use crate::core::fleet::BackendInfo;
use crate::core::measure::ShortId;
use crate::core::metering::RequestSize;
use crate::core::planner::PlanSummary;
use crate::core::record::{AttemptCause, SpanIds, Time, clip};
use crate::core::request::{Admission, surface_of};
use crate::core::retry::AttemptError;
use crate::core::routing::Placement;
use crate::core::sampling::SamplingPlan;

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

    fn last_sent(&self) -> Option<&Attempt> {
        self.attempts.iter().rfind(|attempt| attempt.was_sent)
    }

    /// Returns the time spent in the queue since the last attempt.
    fn queued_for(&self, now: Duration) -> Duration {
        let Some(queue) = &self.queue else { return Duration::ZERO };
        queue.finished + queue.since.map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }
}
