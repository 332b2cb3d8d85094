//! A request's path through the gateway. [`Gateway::answer`] reads in the order of the work.

mod browsers;
mod dispatch;
mod feedback;
mod headers;
mod intake;
mod log_watch;
mod memory;
mod models;
mod recorder;
mod relay;
mod reload;
mod seats;
mod target;
mod upload;
mod upstream;
mod vigil;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode, Version, header};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use jiff::Timestamp;
use serde_json::json;
use tower::retry::budget::TpsBudget;

use self::dispatch::{Arrival, Dispatch, Setbacks};
pub use self::intake::{Caller, bearer, endpoint, has_plan, refuse_rank};
use self::memory::Memory;
use self::recorder::Recorder;
use self::relay::Relay;
pub use self::reload::ReloadError;
use self::seats::Seats;
pub use self::target::Wanted;
use self::upload::{Coding, Upload};
use crate::core::config::Config;
use crate::core::engine::{Cause, Failure, Surface};
use crate::core::record::{LogEntry, Time};
use crate::proxy::audit::AuditLog;
use crate::proxy::backends::{Fleet, FleetSnapshot};
use crate::proxy::net::{self, HttpClient, OverLimit};
use crate::proxy::telemetry::{Traces, say};

/// Planning a larger body takes over a millisecond, which other streams must not wait for.
const LARGE_BODY: usize = 1 << 20;

pub struct Gateway {
    pub fleet: Arc<Fleet>,
    traces: Option<Traces>,
    bodies: Arc<Memory>,
    seats: Seats,
    /// For attempts that may have reached an engine: 10 a second, and a fifth of the traffic.
    retries: TpsBudget,
    reloading: tokio::sync::Mutex<()>,
}

type Reply = Response<Either<Full<Bytes>, Relay>>;

impl Gateway {
    /// It has no backends until its fleet is configured.
    pub fn new(config: Arc<Config>) -> io::Result<Arc<Self>> {
        let client = HttpClient::under(&config);
        let log = AuditLog::open(&config.audit, &client)?;
        let traces = config.traces.as_ref().map(|endpoint| Traces::new(endpoint, client.clone()));
        log.write(LogEntry::Start {
            time: Time(Timestamp::now()),
            version: env!("CARGO_PKG_VERSION"),
            config: config.digest.clone(),
        });
        let fleet = Fleet::new(config, client, log);
        tokio::spawn(log_watch::watch(Arc::downgrade(&fleet)));
        Ok(Arc::new(Self {
            traces: traces.transpose().map_err(io::Error::other)?,
            fleet,
            bodies: Arc::default(),
            seats: Seats::default(),
            // tower 0.5 moves two of its ten slots on each second, so this forgets after 5 s.
            retries: TpsBudget::new(Duration::from_secs(10), 10, 0.2),
            reloading: tokio::sync::Mutex::default(),
        }))
    }

    /// Dropping the future records that the client left, even if it was never polled.
    pub fn answer(self: Arc<Self>, request: http::Request<Incoming>) -> impl Future<Output = Reply> {
        let (mut head, body) = request.into_parts();
        let (lineup, mut upload) = (self.fleet.lineup(), Upload::new(body, &head.headers));
        let mut recorder = Recorder::open(&self, &lineup.config, &head);
        async move {
            let mut own = match self.serve(&lineup, &mut head, &mut upload, &mut recorder).await {
                Ok(Served::Relayed(reply)) => return Relay::start(*reply, recorder).await,
                Ok(Served::Own(own)) => recorder.answer(net::json_reply(StatusCode::OK, &own)).await,
                Ok(Served::Preflight) => recorder.answer(browsers::preflight(&head)).await,
                Err(failure) => recorder.refuse(&failure).await,
            };
            browsers::share(&lineup.config, &head, own.headers_mut());
            if head.version == Version::HTTP_2 {
                upload.discard_later(lineup.config.deadlines.read);
            } else if !upload.discard().await {
                own.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            own.map(Either::Left)
        }
    }

    async fn serve(
        &self,
        lineup: &FleetSnapshot,
        head: &mut Parts,
        upload: &mut Upload,
        recorder: &mut Recorder,
    ) -> Result<Served, Failure> {
        recorder.admit()?;
        if head.extensions.get::<OverLimit>().is_some() {
            let message = "the gateway has all the connections that it can take; try again";
            return Err(Failure::new(Cause::Overloaded, message));
        }
        let config = &*lineup.config;
        if browsers::is_ours_to_answer(config, head) {
            return Ok(Served::Preflight);
        }
        let caller = Caller::of(config, &head.headers)?;
        recorder.record.key = caller.name.map(str::to_owned);
        let endpoint = endpoint(config, &head.method, head.uri.path())?;
        if let Some(names) =
            (endpoint.surface == Surface::Models).then(|| models::cards(lineup, caller)).flatten()
        {
            return Ok(Served::Own(json!({"object": "list", "data": names})));
        }
        recorder.seat = self.seats.take(caller)?;
        intake::join_cookies(head);
        let coding = Coding::take(&mut head.headers, endpoint.surface == Surface::Other)?;
        let mut body = upload.read(coding, config, &self.bodies).await?;
        // A server that expects no body would take it for the next request, which no rule has seen.
        if head.method.is_safe() {
            body.bytes.clear();
        }
        if endpoint.surface == Surface::Feedback {
            self.fleet.log.write(aside(&body.bytes, || feedback::read(&body.bytes, caller.name))?);
            return Ok(Served::Own(json!({"recorded": true})));
        }
        recorder.capture = self.fleet.log.capture(&body.bytes);
        let mut setbacks = Setbacks::default();
        loop {
            // A reload may have replaced the backends while the body arrived, or while it waited for one of them.
            let latest = self.fleet.lineup();
            let mut caller = caller;
            if !std::ptr::eq(lineup, &*latest) {
                caller = Caller::of(&latest.config, &head.headers)?;
                (recorder.record.key, recorder.record.config) =
                    (caller.name.map(str::to_owned), latest.config.digest.clone());
            }
            let arrival = Arrival { lineup: &latest, head, caller, endpoint, bytes: &body.bytes };
            let dispatch = aside(&body.bytes, || Dispatch::plan(self, arrival, &mut setbacks, recorder));
            let served = match dispatch {
                Ok(dispatch) => dispatch.run(recorder).await,
                Err(failure) => return Err(setbacks.explain(failure)),
            };
            let is_stranded = served.as_ref().is_err_and(|failure| failure.cause == Cause::NoBackend);
            if !is_stranded || setbacks.are_final() || Arc::ptr_eq(&latest, &self.fleet.lineup()) {
                return Ok(Served::Relayed(Box::new(served.map_err(|failure| setbacks.explain(failure))?)));
            }
        }
    }

    /// Returns once the open requests have had the time to tell their clients.
    pub async fn cut_off(&self) {
        self.fleet.cut_off();
        tokio::time::sleep(2 * vigil::TICK).await;
    }

    /// After the last request. It blocks until the log is on disk.
    pub fn close(&self) {
        // Captured content adds lines, which belong before the stop.
        self.fleet.log.flush();
        self.fleet.log.write(LogEntry::Stop { time: Time(Timestamp::now()) });
        self.fleet.log.flush();
        if self.fleet.log.is_exporting() {
            say("the log's last lines are on disk, but have not reached the collector");
        }
        self.traces.iter().for_each(Traces::shut_down);
        self.fleet.share.iter().for_each(|share| share.leave());
    }
}

/// Does `work` on a large `body` where no other stream waits for it.
fn aside<T>(body: &[u8], work: impl FnOnce() -> T) -> T {
    if body.len() > LARGE_BODY { tokio::task::block_in_place(work) } else { work() }
}

enum Served {
    Preflight,
    Own(serde_json::Value),
    Relayed(Box<upstream::Upstream>),
}
