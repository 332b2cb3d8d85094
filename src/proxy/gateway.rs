//! A request's path through the gateway. [`Gateway::answer`] identifies its sender, and from
//! [`Gateway::answer_identified`] on this file reads in the order of the work.

mod aliases;
mod attempt;
mod background;
mod blame;
mod body_budget;
mod bounds;
mod capture;
mod confirm;
mod cors;
mod delivery;
mod feedback;
mod forward;
mod guards;
mod headers;
mod identity;
mod inter_token;
mod keep_alive;
mod key_limiter;
mod keyless;
mod metering;
mod mirrors;
mod per_key;
mod plan_memory;
mod provider;
mod read_ahead;
mod readiness;
mod record_guard;
mod relay;
mod reload;
mod stored_responses;
mod upload;
mod upstream;

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode, Version, header};
use http_body_util::{Either, Full};
use hyper::body::Body;
use jiff::Timestamp;
use serde_json::json;
use tower::retry::budget::TpsBudget;

use self::background::BackgroundResponses;
use self::body_budget::BodyBudget;
use self::confirm::Confirmer;
use self::cors::{EnginePolicy, Page};
use self::delivery::{OwnBody, recorded};
use self::guards::Guards;
use self::identity::watch_identity;
use self::keep_alive::{KeepAlive, KeptAlive};
use self::key_limiter::KeyLimiter;
pub use self::key_limiter::KeyStatus;
use self::keyless::KeylessLimiter;
use self::mirrors::Mirrors;
use self::per_key::PerKey;
use self::provider::IdentityProvider;
pub use self::provider::{fetch_jwks, jwks_url};
use self::read_ahead::ReadAhead;
use self::record_guard::RecordGuard;
use self::relay::Relay;
pub use self::reload::{FleetError, ReloadError};
use self::stored_responses::StoredResponses;
use self::upload::Upload;
use self::upstream::UpstreamResponse;
use crate::core::config::Config;
use crate::core::engine::{Endpoint, Failure, Surface};
use crate::core::guard::Observation;
use crate::core::metering::UsageEstimator;
use crate::core::planner::answer_models;
use crate::core::record::{LogEntry, Time};
use crate::core::request::{
    Caller, ContentCoding, Credentials, ParsedRequest, endpoint_of, is_form, strip_root_path,
};
use crate::core::response::LONGEST_TICK;
use crate::proxy::audit::{AuditLog, Shortfall};
use crate::proxy::backends::{
    BackendRegistry, ExperimentMonitor, FleetReviewer, FleetSnapshot, follow_discovery,
};
use crate::proxy::net::{BoundKind, HttpClient, SharedBound, json_reply};
use crate::proxy::otel::{Collectors, Variables};
use crate::proxy::services::{Services, run_blocking, run_blocking_if_large, watch_audit_log, watch_traces};
use crate::proxy::telemetry::TraceExporter;

/// Answers clients' requests. It holds what requests share; the backends' state is the registry's.
///
/// A gateway has no backends until [`Self::configure`]. At the end, [`Self::cut_off`] ends the requests that are still
/// open, and [`Self::close`] finishes the log.
pub struct Gateway {
    pub services: Arc<Services>,
    pub registry: Arc<BackendRegistry>,
    /// It is true from the first inspection of the backends until SIGTERM.
    pub serving: AtomicBool,
    /// Who holds the places in `limits.connections`. The server on the clients' port counts them.
    pub connections: Arc<SharedBound>,
    reviewer: Arc<FleetReviewer>,
    experiments: Arc<ExperimentMonitor>,
    pub guards: Arc<Guards>,
    pub mirrors: Mirrors,
    traces: Option<TraceExporter>,
    body_budget: Arc<BodyBudget>,
    pub key_limiter: KeyLimiter,
    keyless_limiter: KeylessLimiter,
    /// It bounds the retries of attempts that may have reached an engine: 10 a second, and a fifth of the traffic.
    retry_budget: TpsBudget,
    stored_responses: StoredResponses,
    confirmer: Confirmer,
    estimator: Mutex<UsageEstimator>,
    background: BackgroundResponses,
    per_key: PerKey,
    engine_cors: EnginePolicy,
    provider: Arc<IdentityProvider>,
    /// It spreads the requests that name no model over the sets of pools.
    round_robin: AtomicUsize,
    reload_lock: tokio::sync::Mutex<()>,
}

pub type ClientBody = Either<OwnBody, Box<Relay>>;
pub type ClientReply = Response<ClientBody>;
/// A reply as the server gets it.
pub type ServedReply = Response<Either<KeptAlive, ReadAhead<KeptAlive>>>;

/// What a request that was not refused is answered with.
enum Answer {
    Own(Response<Full<Bytes>>),
    Upstream(Box<UpstreamResponse>),
}

impl Gateway {
    /// Opens the audit log, and reaches the backends over the network.
    pub fn open(config: Arc<Config>) -> io::Result<Arc<Self>> {
        let client = HttpClient::under(&config);
        let Collectors { traces, logs, warnings } =
            Variables::of_process().collectors(&config).map_err(io::Error::other)?;
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        let audit = AuditLog::open(&config.audit, logs.map(|collector| (collector, client.clone())))?;
        let traces = traces.map(|collector| TraceExporter::new(collector, client.clone()));
        let traces = traces.transpose().map_err(io::Error::other)?;
        let services = Services::new(Arc::new(client), audit);
        if let Some(traces) = &traces {
            tokio::spawn(watch_traces(services.clone(), traces.failure.clone()));
        }
        tokio::spawn(watch_audit_log(services.clone()));
        let gateway = Self::new(config.clone(), services, traces);
        gateway.key_limiter.keep_beside(&config.audit.dir);
        gateway.guards.keep_beside(&config.audit.dir)?;
        tokio::spawn(bounds::watch_bounds(gateway.clone()));
        tokio::spawn(watch_identity(Arc::downgrade(&gateway)));
        Ok(gateway)
    }

    fn new(config: Arc<Config>, services: Arc<Services>, traces: Option<TraceExporter>) -> Arc<Self> {
        services.audit.write(LogEntry::Start {
            time: Time(Timestamp::now()),
            version: env!("CARGO_PKG_VERSION"),
            config: config.digest.clone(),
        });
        let registry = BackendRegistry::new(config, services.clone());
        let experiments = ExperimentMonitor::new(services.clone());
        let reviewer = FleetReviewer::new(registry.clone(), experiments.clone());
        let key_limiter = KeyLimiter::new(services.clone());
        tokio::spawn(follow_discovery(registry.clone()));
        tokio::spawn(reviewer.clone().follow());
        Arc::new(Self {
            provider: IdentityProvider::new(services.transport.clone()),
            guards: Guards::start(registry.clone()),
            mirrors: Mirrors::new(),
            services,
            registry,
            serving: AtomicBool::new(false),
            connections: SharedBound::new(BoundKind::Connections),
            reviewer,
            experiments,
            traces,
            body_budget: BodyBudget::new(),
            key_limiter,
            keyless_limiter: KeylessLimiter::new(),
            // tower 0.5 moves two of its ten slots on each second, so this forgets after 5 s.
            retry_budget: TpsBudget::new(Duration::from_secs(10), 10, 0.2),
            stored_responses: StoredResponses::new(),
            confirmer: Confirmer::new(),
            estimator: Mutex::new(UsageEstimator::new()),
            background: BackgroundResponses::default(),
            per_key: PerKey::new(),
            engine_cors: EnginePolicy::new(),
            round_robin: AtomicUsize::new(0),
            reload_lock: tokio::sync::Mutex::default(),
        })
    }

    pub fn config(&self) -> Arc<Config> {
        self.registry.snapshot().config().clone()
    }

    /// Dropping the future records that the client left, even if it was never polled.
    fn answer_identified<B>(
        self: Arc<Self>,
        snapshot: Arc<FleetSnapshot>,
        mut head: Parts,
        body: B,
    ) -> impl Future<Output = ServedReply>
    where
        B: Body<Data = Bytes, Error: Send> + Send + Unpin + 'static,
    {
        let config = snapshot.config();
        let root_path = if strip_root_path(config, &mut head) { config.root_path.clone() } else { None };
        let endpoint = endpoint_of(config, &head);
        // A health check leaves no record, since load balancers send one every few seconds.
        let leaves_record = !readiness::is_health_check(config, &head);
        let standing = self.keyless_limiter.judge(config, &head, leaves_record);
        let after_keyless = standing.connection(config, &head);
        let mut guard = leaves_record.then(|| {
            RecordGuard::open(self.clone(), config.clone(), &head, endpoint.as_ref().ok().copied(), standing)
        });
        let mut upload = Upload::new(body, &head.headers);
        // Nobody needs a key for a health check, so it must not make us ask the engines about an origin.
        let page = if guard.is_some() { Page::of(config, &head) } else { None };
        let is_http2 = head.version == Version::HTTP_2;
        let read_deadline = config.deadlines.read;
        let keep_alive = KeepAlive::new(guard.as_mut());
        let shared_memory = guard.as_ref().map(|guard| &guard.memory).filter(|it| it.is_shared).cloned();
        let early_cors = page.clone().map(|page| (page, self.clone()));
        let request = Box::pin(async move {
            let mut reply = match guard {
                None => self.health_reply(&head).map(recorded),
                Some(mut guard) => {
                    let exchange = guard.exchange.clone();
                    let served = tokio::select! {
                        biased;
                        failure = bounds::pushed_out(&exchange) => Err(failure),
                        served = self.serve(snapshot, head, endpoint, &mut upload, &mut guard) => served,
                    };
                    match bounds::unless_pushed_out(&exchange, served) {
                        Ok(Answer::Upstream(response)) => Relay::start(response, guard).await,
                        Ok(Answer::Own(reply)) => Box::pin(guard.deliver(reply)).await.map(Either::Left),
                        Err(failure) => guard.refuse(&failure).await.map(recorded),
                    }
                }
            };
            if let Some(root) = root_path {
                headers::restore_root_path(reply.headers_mut(), &root);
            }
            let is_own = matches!(reply.body(), Either::Left(_));
            match page {
                Some(page) if is_own => page.allow_reading(&self, reply.headers_mut()).await,
                Some(page) => page.learn_from(&self, reply.headers()),
                None => {}
            }
            if is_http2 {
                upload.discard_later(read_deadline);
                return reply;
            }
            if !upload.discard().await {
                reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            if reply.status() == StatusCode::UPGRADE_REQUIRED {
                headers::offer_plain_http(reply.headers_mut());
            }
            reply
        });
        async move {
            let mut reply = keep_alive.run(request).await;
            if let Some(after_keyless) = after_keyless {
                reply.extensions_mut().insert(after_keyless);
            }
            // A head that goes out before the engine's is the gateway's own too.
            let is_early = matches!(reply.body(), Either::Right(_));
            if is_early && let Some((page, gateway)) = early_cors {
                page.allow_reading(&gateway, reply.headers_mut()).await;
            }
            read_ahead::if_stream(reply, shared_memory)
        }
    }

    /// Admits the request under the configuration at its arrival, reads its body, and has it answered.
    async fn serve<B: Body<Data = Bytes, Error: Send> + Unpin>(
        &self,
        snapshot: Arc<FleetSnapshot>,
        mut head: Parts,
        endpoint: Result<&'static Endpoint, Failure>,
        upload: &mut Upload<B>,
        guard: &mut RecordGuard,
    ) -> Result<Answer, Failure> {
        self.check_audit_log()?;
        let config = snapshot.config();
        if cors::is_preflight(config, &head) {
            return Ok(Answer::Own(cors::preflight_reply(&head)));
        }
        let caller = Caller::authenticate(config, &head)?;
        guard.journal.authenticated(caller.name);
        bounds::hold_as(guard, config, caller.name)?;
        let endpoint = endpoint?;
        guard.limited_key = self.key_limiter.key_of(caller);
        if let Some(key) = &guard.limited_key {
            // A background response holds a seat, and its key must still be able to read or cancel it.
            if endpoint.surface == Surface::StoredResponse && self.background.has_any_of(caller.name) {
                key.count_against_rate().await?;
            } else {
                guard.permit = Some(key.admit().await?);
            }
        }
        if endpoint.surface == Surface::Models
            && let Some(models) = run_blocking(|| answer_models(&snapshot.view, caller, head.uri.path()))?
        {
            return Ok(Answer::Own(json_reply(StatusCode::OK, &models)));
        }

        headers::join_cookies(&mut head);
        headers::add_via(&mut head);
        let coding = ContentCoding::take_from(&mut head.headers, endpoint)?;
        let body = upload.read(coding, config, &guard.memory).await?;
        // A server that expects no body would take it for the next request, which no rule has seen.
        let bytes = if head.method.is_safe() { Bytes::new() } else { body.bytes.clone() };
        if endpoint.surface == Surface::Feedback {
            let score = run_blocking_if_large(bytes.len(), || feedback::read(&bytes, caller))?;
            if !config.experiments.is_empty() {
                self.guards.observe(Observation::of_entry(&score));
            }
            self.services.audit.write(score);
            return Ok(Answer::Own(json_reply(StatusCode::OK, &json!({"recorded": true}))));
        }
        if config.capture.takes(caller.name, fastrand::f64()) {
            guard.capture = capture::start(&self.services.audit, &bytes, guard.memory.reservation());
        }
        // Reading a form takes a second copy of it.
        let mut copy = guard.memory.reservation();
        if is_form(&head, endpoint) && !copy.charge(bytes.len()) {
            return Err(copy.refusal());
        }
        let parse = || ParsedRequest::parse(head, endpoint, Credentials::InHeaders, bytes);
        let request = run_blocking_if_large(body.bytes.len(), parse)?;
        drop((copy, snapshot));
        let _index = guard.memory.overhead(request.index_size())?;
        let forwarded = forward::forward(self, &request, guard).await;
        guard.pending_copies = self.mirrors.draw(self.registry.snapshot().config(), &request, guard);
        forwarded.map(Answer::Upstream)
    }

    /// Where the log is required, a request that is known to leave no record must not reach an engine.
    pub fn check_audit_log(&self) -> Result<(), Failure> {
        if self.services.audit.bars_service() { Err(record_guard::unrecorded()) } else { Ok(()) }
    }

    /// Ends the open requests, and returns once they have had the time to tell their clients.
    pub async fn cut_off(&self) {
        self.registry.cut_off();
        tokio::time::sleep(2 * LONGEST_TICK).await;
    }

    /// Finishes the log after the last request. It blocks until the log is on disk.
    pub fn close(&self) {
        self.background.settle_all(self);
        self.key_limiter.close();
        let audit = &self.services.audit;
        // Captured content adds lines, which belong before the stop.
        audit.flush();
        audit.write(LogEntry::Stop { time: Time(Timestamp::now()) });
        let unsynced = audit.flush();
        if unsynced > 0 {
            tracing::warn!("the disk does not answer, so the log's last {unsynced} lines may be lost");
        }
        if let Shortfall { count: count @ 1.., why: Some(why) } = audit.lost() {
            tracing::warn!("the log ends without its last lines, and this run lost {count} in all: {why}");
        }
        for copy in audit.copies_behind() {
            tracing::warn!("the log's last lines are on disk, but have not reached {copy}");
        }
        if let Some(traces) = &self.traces {
            traces.shut_down();
        }
        if let Some(peers) = &self.registry.peers {
            peers.leave();
        }
    }
}

#[cfg(test)]
mod tests;
