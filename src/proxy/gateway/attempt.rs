//! One attempt: a request on one leased backend, from connecting to a reply whose head may go to the client.

mod prefill;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, StatusCode};
use tokio::time::{Instant, sleep};
use ulid::Ulid;

pub use self::prefill::PrefillAttempt;
use super::record_guard::RecordGuard;
use super::upstream::{ReplyWatch, UpstreamResponse};
use super::{Gateway, headers};
use crate::core::engine::{Cause, Failure, Surface};
use crate::core::health::PauseSign;
use crate::core::journal::AttemptTarget;
use crate::core::metering::RequestSize;
use crate::core::outlier::Attempt;
use crate::core::planner::{LimitFit, RANK_HEADER, RESPONSE_ID_FIELD, ResponseId, RoutePlan};
use crate::core::record::AttemptCause;
use crate::core::request::ParsedRequest;
use crate::core::response::{ResponseOptions, ResponseTimeouts, ResponseTracker};
use crate::core::retry::{AttemptError, RetryState};
use crate::core::routing::BackendId;
use crate::core::sampling::{MaxTokensFit, RequestBody, Sampling, SamplingPlan};
use crate::core::wire::json::quote;
use crate::core::wire::pieces::Pieces;
use crate::proxy::backends::{Backend, BackendState, Lease};
use crate::proxy::net::{Connection, NetError};

/// How long a request waits for the inspection that follows a sign of a restart.
const INSPECTION_WAIT: Duration = Duration::from_secs(3);
/// If a stream has had only its opening events for this long, the engine is asked whether it is paused.
const OPENING_WAIT: Duration = Duration::from_millis(100);
/// This stands for any number of requests, as an engine may count for a beam search.
const ANY_NUMBER: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct AttemptContext<'a> {
    pub gateway: &'a Gateway,
    pub request: &'a ParsedRequest,
    pub plan: &'a RoutePlan,
    pub retry: &'a RetryState,
    /// The attempt as the outlier detector knows it, if it does.
    pub attempt: Option<Attempt>,
    /// The fields that tie this leg to the other, if the request has two.
    pub leg_fields: &'a [(&'static str, String)],
}

struct Connected {
    connection: Box<dyn Connection>,
    uri: http::Uri,
    state: BackendState,
}

/// Why nothing was sent.
pub enum Unconnected {
    Failed(AttemptError),
    /// The backend is no longer what the plan was made for.
    Stale,
}

pub enum AttemptResult {
    Reply(Box<UpstreamResponse>),
    /// The backend is no longer what the plan was made for. Nothing was sent.
    StalePlan(Lease),
    Failed(Box<FailedAttempt>),
}

pub struct FailedAttempt {
    pub backend: Arc<Backend>,
    pub error: AttemptError,
    /// Whether any of the request may have reached the engine.
    pub was_sent: bool,
    /// The engine's own error reply, which the client gets if no attempt follows.
    pub reply: Option<Box<UpstreamResponse>>,
    /// A lower output limit that the same backend would take.
    pub limit_fit: Option<LimitFit>,
}

pub async fn run(
    context: AttemptContext<'_>,
    lease: Lease,
    target: AttemptTarget,
    guard: &mut RecordGuard,
) -> AttemptResult {
    guard.journal.attempt_started(guard.arrived.elapsed(), target.clone());
    let mut result = context.send(lease, &target, guard).await;
    match &mut result {
        AttemptResult::Reply(_) => {}
        AttemptResult::StalePlan(_) => guard.journal.attempt_withdrawn(),
        AttemptResult::Failed(failed) => {
            let paused = || AttemptError::new(AttemptCause::Paused, None);
            failed.error = failed.error.clone().unless_paused(failed.backend.status().is_paused);
            // Where nothing would show the end of a pause, a refusal is all that it can be taken for.
            if failed.error.cause == AttemptCause::Paused
                && PauseSign::of(target.info.running.family).is_none()
            {
                failed.error = AttemptError::new(AttemptCause::Declined, None);
            }
            // The client may leave during the wait below, so the failure is noted first.
            guard.attempt_failed(&failed.backend, &failed.error);
            // Another release of vLLM may refuse in other words than those that we know.
            if failed.error.cause == AttemptCause::Declined
                && !failed.is_rate_limited()
                && matches!(PauseSign::of(target.info.running.family), Some(PauseSign::SchedulerRoute(_)))
                && Box::pin(failed.backend.recheck_is_paused()).await
            {
                failed.error = paused();
                guard.journal.attempt_failed_for(AttemptCause::Paused);
            }
        }
    }
    result
}

impl FailedAttempt {
    /// Returns the attempt whose reply would have been passed on, had its backend not been failing others.
    pub fn of_suspect_reply(reply: Box<UpstreamResponse>) -> Box<Self> {
        Box::new(Self {
            backend: reply.backend().clone(),
            error: AttemptError::new(AttemptCause::SuspectReply, None),
            was_sent: true,
            reply: Some(reply),
            limit_fit: None,
        })
    }

    fn is_rate_limited(&self) -> bool {
        self.reply
            .as_ref()
            .is_some_and(|reply| reply.tracker().meant_status() == StatusCode::TOO_MANY_REQUESTS)
    }
}

/// Holds back the events with which a paused engine too opens a stream, until it is known whether this one is.
async fn opens_in_pause(response: &mut UpstreamResponse) -> bool {
    let backend = response.backend().clone();
    let ask = async {
        sleep(OPENING_WAIT).await;
        backend.recheck_is_paused().await
    };
    tokio::select! {
        biased;
        () = response.read_until_output_or_error() => {}
        is_paused = ask => return is_paused,
    }
    // On `/v1/responses`, vLLM 0.36 fails to write its refusal as an event, and breaks the stream off.
    !response.tracker().is_usable() && backend.recheck_is_paused().await
}

/// Has a backend checked after it has failed a request. A connection that broke may also mean that it has restarted.
pub fn suspect(backend: &Backend, cause: AttemptCause) {
    backend.request_health_check();
    if matches!(cause, AttemptCause::NoReply | AttemptCause::BrokenReply) {
        backend.suspect_restart();
    }
}

/// Returns `None` unless the plan holds for the leased backend in this state.
pub fn target_for(
    request: &ParsedRequest,
    plan: &RoutePlan,
    lease: &Lease,
    state: &BackendState,
) -> Option<AttemptTarget> {
    if !state.can_take(&lease.placement, plan.summary.ignores_pause) {
        return None;
    }
    let info = state.info()?;
    let sampling = plan.sampling_for(&lease.backend.pool, &info.profile)?;
    Some(AttemptTarget {
        summary: plan.summary.clone(),
        sampling: sampling.clone(),
        pool: lease.backend.pool.clone(),
        backend: lease.backend.name.clone(),
        info: info.clone(),
        placement: lease.placement,
        outlasts_drain: false,
        size: RequestSize {
            prompt_bytes: plan.fingerprint.prompt_bytes(),
            sequences: request.sequences(sampling),
            continues: request.stored_response_id().is_some(),
        },
    })
}

impl AttemptContext<'_> {
    async fn send(self, lease: Lease, target: &AttemptTarget, guard: &mut RecordGuard) -> AttemptResult {
        let backend = lease.backend.clone();
        let can_move = || self.can_move_from(&backend);
        let fail = |error, was_sent| {
            AttemptResult::Failed(Box::new(FailedAttempt {
                backend: backend.clone(),
                error,
                was_sent,
                reply: None,
                limit_fit: None,
            }))
        };
        let max_engine_requests = max_engine_requests(self.request, &target.sampling);
        let mut watch = ReplyWatch::new(lease, self.tracker(target, max_engine_requests), guard.arrived);
        watch.attempt = self.attempt;
        let Connected { connection, uri, state } = match self.connect(&mut watch, target, &can_move).await {
            Ok(connected) => connected,
            Err(Unconnected::Failed(error)) => return fail(error, false),
            Err(Unconnected::Stale) => return AttemptResult::StalePlan(watch.into_lease()),
        };
        if state.is_inspected_since(backend.restart_signs.count()) {
            guard.journal.backend_identified(state.ids());
        } else {
            guard.journal.defaults_doubted();
        }
        let mut request = self.engine_request(uri, target, backend.id, &state, &guard.journal.id);
        let confirmation =
            self.gateway.confirmer.draw(guard, target, &state, self.request.endpoint, request.body());
        guard.attempt_sent(&backend.url, request.headers_mut());
        if let Some(capture) = &mut guard.capture {
            capture.sent_under(&target.sampling);
        }
        watch.lease.sending(max_engine_requests);
        if !self.leg_fields.is_empty() {
            watch.lease.sent_prefilled();
        }
        let sent_at = self.gateway.services.uptime();
        let reply = match watch.unless_timed_out(connection.send(request), &can_move).await {
            Ok(reply) => reply,
            Err(error) => return fail(error, true),
        };

        let reservation = guard.memory.reservation();
        let mut response =
            Box::new(UpstreamResponse::new(watch, reply, target, sent_at, reservation, confirmation));
        response.read_until_ready_to_relay(&can_move).await;
        let may_lower_limit = self.retry.limit_fit().is_none() && target.sampling.params.limit_is_ours();
        if matches!(self.request.endpoint.surface, Surface::Responses | Surface::Messages)
            && PauseSign::of(target.info.running.family).is_some()
            && response.tracker().awaits_output_or_error()
        {
            if Box::pin(opens_in_pause(&mut response)).await && self.retry.allows_move_from_paused() {
                return fail(AttemptError::new(AttemptCause::Paused, None), true);
            }
            // That wait is for a pause alone. A stream that breaks in it ends as one does that breaks a moment later.
            if !response.tracker().is_usable() && !may_lower_limit {
                return AttemptResult::Reply(response);
            }
        }
        // A trial's error may follow the events that open its stream, and must not reach the client.
        if self.attempt.is_some_and(|attempt| attempt.is_trial) {
            response.read_until_output_or_error().await;
        }
        let mut limit_fit = None;
        if may_lower_limit {
            // SGLang may refuse a limit inside a stream that has begun with 200.
            response.read_until_output_or_error().await;
            limit_fit = self.limit_fit(response.tracker(), target);
        }
        let error = match (&limit_fit, AttemptError::before_relay(response.tracker())) {
            (Some(_), _) => AttemptError::new(AttemptCause::LimitTooLarge, None),
            (None, Some(error)) => error,
            (None, None) => return AttemptResult::Reply(response),
        };
        let reply = response.tracker().is_usable().then_some(response);
        AttemptResult::Failed(Box::new(FailedAttempt { backend, error, was_sent: true, reply, limit_fit }))
    }

    /// Connects to a backend that is still as `target` has it. Nothing may wait between this and sending, so that the
    /// check still holds then.
    async fn connect(
        &self,
        watch: &mut ReplyWatch,
        target: &AttemptTarget,
        can_move: &impl Fn() -> bool,
    ) -> Result<Connected, Unconnected> {
        let backend = watch.lease.backend.clone();
        let uri = self.uri_at(&backend)?;
        let inspection_deadline = Instant::now() + INSPECTION_WAIT;
        let connection = loop {
            let connect = self.gateway.services.transport.connect(&uri, &backend.restart_signs);
            let connection = watch.unless_timed_out(connect, can_move).await?;
            // Connecting may itself show that the engine has restarted, so this is asked afterwards.
            if !backend.awaits_inspection() || Instant::now() >= inspection_deadline {
                break connection;
            }
            // The engine might close a connection that waited with us.
            drop(connection);
            Box::pin(backend.wait_for_inspection(inspection_deadline)).await;
            if !is_still_as_planned(&backend.state(), target) {
                return Err(Unconnected::Stale);
            }
        };
        let state = backend.state();
        if is_still_as_planned(&state, target) {
            Ok(Connected { connection, uri, state })
        } else {
            Err(Unconnected::Stale)
        }
    }

    fn uri_at(&self, backend: &Backend) -> Result<http::Uri, AttemptError> {
        let path = self.request.head.uri.path_and_query().map_or("/", |path| path.as_str());
        backend.url.join(path).parse().map_err(|error: http::uri::InvalidUri| {
            AttemptError::not_sent(
                Failure::new(Cause::UnknownPath, "the path is too long"),
                error.to_string(),
            )
        })
    }

    fn tracker(&self, target: &AttemptTarget, max_engine_requests: u64) -> ResponseTracker {
        let config = self.plan.fleet.config();
        let endpoint = self.request.endpoint;
        let options = ResponseOptions {
            hides_usage: target.sampling.hides_usage,
            max_event: config.limits.event,
            has_one_answer: max_engine_requests == 1,
            prompts: self.request.body().map_or(1, RequestBody::prompts),
        };
        let timeouts = ResponseTimeouts::new(&config.deadlines, target.summary.streams);
        ResponseTracker::new(endpoint, target.info.settings().dialect.route(endpoint), options, timeouts)
    }

    /// The body goes out as slices of the client's bytes, with the plan's edits between them.
    fn engine_request(
        &self,
        uri: http::Uri,
        target: &AttemptTarget,
        backend: BackendId,
        state: &BackendState,
        id: &str,
    ) -> Request<Pieces> {
        let client = self.request;
        let mut plan = Cow::Borrowed(&*target.sampling);
        let fields = self.leg_fields.iter().cloned().chain(self.response_id_field(&target.sampling, backend));
        for (path, json) in self.rank_field(target).into_iter().chain(fields) {
            plan.to_mut().set_field(path, json);
        }
        let body = client.edited(&plan).unwrap_or_else(|| client.bytes().clone().into());
        let mut request = Request::new(body);
        *request.uri_mut() = uri;
        *request.method_mut() = client.head.method.clone();
        *request.headers_mut() =
            headers::towards_engine(&client.head.headers, self.plan.fleet.config(), &state.pool, id);
        if let Some(isolation) = &plan.isolation {
            headers::replace(request.headers_mut(), &isolation.headers);
        }
        if let Some(rank) = target.placement.rank {
            // A client that may choose the rank has chosen already.
            request.headers_mut().entry(RANK_HEADER).or_insert(rank.into());
        }
        request
    }

    /// Returns the rank as a field, if the route reads it only in the body and the client has named none.
    fn rank_field<'t>(&self, target: &'t AttemptTarget) -> Option<(&'t str, String)> {
        let rank = target.placement.rank?;
        let field = target.info.settings().dialect.route(self.request.endpoint)?.rank_field.as_ref()?;
        let is_unset = self.request.body()?.body.at(field).is_none();
        is_unset.then(|| (field.as_str(), rank.to_string()))
    }

    /// Returns a new id for the response as a field, if the gateway chooses that.
    fn response_id_field(&self, plan: &SamplingPlan, backend: BackendId) -> Option<(&'static str, String)> {
        plan.isolation.as_ref()?.names_response.then(|| {
            let key = self.plan.summary.key.as_deref();
            let id = ResponseId::new(self.plan.fleet.config(), key, backend, &Ulid::generate().to_bytes());
            (RESPONSE_ID_FIELD, quote(&id.to_string()))
        })
    }

    /// Returns whether the request could leave `backend`, should that stop or pause, for one that is healthy.
    fn can_move_from(&self, backend: &Backend) -> bool {
        let is_ruled_out = |id| id == backend.id || self.retry.tried().contains(&id);
        let is_allowed = if backend.status().is_paused {
            !self.plan.summary.ignores_pause && self.retry.allows_move_from_paused()
        } else {
            self.retry.allows_retry_after_break()
        };
        is_allowed && self.plan.has_healthy_backend_in(&self.gateway.registry.snapshot().view, is_ruled_out)
    }

    /// Returns an output limit that fits, if the engine has refused ours as too large.
    fn limit_fit(&self, reply: &ResponseTracker, target: &AttemptTarget) -> Option<LimitFit> {
        let settings = target.info.settings();
        let fit =
            MaxTokensFit::after(reply.refusal()?, settings.dialect.route(self.request.endpoint)?, settings)?;
        Some(LimitFit { settings: settings.clone(), fit })
    }
}

pub fn is_still_as_planned(state: &BackendState, target: &AttemptTarget) -> bool {
    (state.can_take(&target.placement, target.summary.ignores_pause)
        || target.outlasts_drain && state.is_only_draining())
        && state.info().is_some_and(|info| info.profile == target.info.profile)
}

/// Returns the most that a request can add to the engine's own count of requests.
pub fn max_engine_requests(request: &ParsedRequest, sampling: &SamplingPlan) -> u64 {
    let surface = request.endpoint.surface;
    if matches!(surface, Surface::Tokenize | Surface::CountTokens | Surface::Models | Surface::StoredResponse)
    {
        return 0;
    }
    // An engine runs each clip of long audio, and each item to score or classify, as a request of its own.
    if request.is_form() || matches!(surface, Surface::Score | Surface::Classify) {
        return ANY_NUMBER;
    }
    let (Some(samples), Some(prompts)) = (sampling.samples(), request.body().map(RequestBody::prompts))
    else {
        return ANY_NUMBER;
    };
    if sampling.params.sampling() == Sampling::Beam {
        return ANY_NUMBER;
    }
    // For several samples, SGLang runs the prompt once more by itself.
    let runs = if samples > 1.0 { samples + 1.0 } else { samples };
    (runs as u64).saturating_mul(prompts as u64).min(ANY_NUMBER)
}

impl From<AttemptError> for Unconnected {
    fn from(error: AttemptError) -> Self {
        Self::Failed(error)
    }
}

impl From<NetError> for AttemptError {
    fn from(error: NetError) -> Self {
        let detail = error.to_string();
        let cause = match error {
            NetError::Connect(_) => AttemptCause::ConnectRefused,
            NetError::Unreachable(_) => AttemptCause::ConnectTimeout,
            NetError::Malformed(_) => AttemptCause::MalformedReply,
            NetError::Exhausted(_) => {
                let failure =
                    Failure::new(Cause::Overloaded, "the gateway is out of file descriptors; try again");
                return Self::not_sent(failure, detail);
            }
            _ => AttemptCause::NoReply,
        };
        Self::new(cause, Some(detail))
    }
}
