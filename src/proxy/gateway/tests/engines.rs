//! A network of engines in memory. They speak as much of vLLM's protocol as the gateway uses, and note all that is
//! sent to them. Like SGLang, they answer for any model name, so a request on the wrong engine does not fail by itself.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::core::wire::pieces::Pieces;
use crate::proxy::net::{Connection, NetError, ReplyBody, RestartSigns, Transport};

const CONTEXT: u64 = 32_768;
/// The time that connecting takes, and also an answer on any route but chat.
pub const LATENCY: Duration = Duration::from_millis(2);
const TOKEN_TIME: Duration = Duration::from_millis(100);
/// The real client keeps an idle connection for as long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EngineSetup {
    /// It has SGLang's info routes in place of vLLM's.
    pub is_sglang: bool,
    pub model: &'static str,
    pub second_model: Option<&'static str>,
    pub default_temperature: f64,
    pub prefill_time: Duration,
}

/// How an engine fails one chat request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Status(u16),
    /// The stream opens with 200, and its only event is an error.
    ErrorEvent,
    /// The connection closes after this many pieces of the reply, of which the head is the first.
    CutAfter(usize),
    /// A 200 has this body, whether or not a stream was asked for.
    Body(&'static str),
    /// A stream gives a token, and then this event.
    EventAfterOutput(&'static str),
    NotHttp,
    NeverAnswers,
}

/// Says how an engine fails the request with this id and body, if it does.
type LastingFault = Box<dyn FnMut(&str, &Value) -> Option<Fault> + Send>;

/// What a paused engine does with a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    Refuses,
    RefusesInOtherWords,
    Holds,
}

/// A chat request that the gateway has written to a connection.
#[derive(Debug)]
pub struct Delivery {
    pub request_id: String,
    pub host: String,
    /// The body, without its messages.
    pub body: Value,
    /// The engine that received it. It is `None` if that had died.
    pub engine: Option<EngineSetup>,
}

#[derive(Clone, Default)]
pub struct Engines(Arc<Mutex<Network>>);

#[derive(Default)]
struct Network {
    hosts: BTreeMap<String, Host>,
    deliveries: Vec<Delivery>,
    starts: u64,
}

#[derive(Default)]
struct Host {
    process: Option<Arc<Process>>,
    /// The gateway's idle connections, each with the process at its other end and the time of its last use.
    idle: Vec<(Arc<Process>, Instant)>,
    next_fault: Option<Fault>,
    lasting_fault: Option<LastingFault>,
    /// A route that never answers.
    hanging_route: Option<&'static str>,
    /// Routes that answer with this status and no body.
    overridden_routes: BTreeMap<&'static str, u16>,
    /// How often each route other than chat has been asked.
    asked: BTreeMap<String, usize>,
}

/// One run of an engine, from its start to its death.
struct Process {
    setup: EngineSetup,
    start_marker: u64,
    is_dead: AtomicBool,
    /// The engine has died or resumed.
    changed: Notify,
    pause: Mutex<Option<Pause>>,
    adapters: Mutex<Vec<&'static str>>,
    frozen_until: Mutex<Instant>,
    prefilling: AtomicU64,
    /// Whether its gauges count requests as running. Otherwise they count them as waiting, and lack that gauge.
    reports_running: AtomicBool,
}

struct MemoryConnection {
    engines: Engines,
    host: String,
    process: Arc<Process>,
}

/// Counts a request in the engine's gauge for as long as it lives.
struct Prefilling<'p>(&'p AtomicU64);

impl Engines {
    /// Starts an engine, in place of any that runs on `host`.
    pub fn start(&self, host: &str, setup: EngineSetup) {
        self.kill(host);
        let mut network = self.0.lock().unwrap();
        network.starts += 1;
        let process = Process {
            setup,
            start_marker: network.starts,
            is_dead: AtomicBool::new(false),
            changed: Notify::new(),
            pause: Mutex::default(),
            adapters: Mutex::default(),
            frozen_until: Mutex::new(Instant::now()),
            prefilling: AtomicU64::new(0),
            reports_running: AtomicBool::new(false),
        };
        network.hosts.entry(host.into()).or_default().process = Some(Arc::new(process));
    }

    pub fn kill(&self, host: &str) {
        if let Some(process) = self.on(host, |host| host.process.take()) {
            process.is_dead.store(true, SeqCst);
            process.changed.notify_waiters();
        }
    }

    /// The engine takes connections, and answers nothing for this long.
    pub fn freeze(&self, host: &str, time: Duration) {
        if let Some(process) = self.on(host, |host| host.process.clone()) {
            *process.frozen_until.lock().unwrap() = Instant::now() + time;
        }
    }

    pub fn pause(&self, host: &str, pause: Pause) {
        self.set_pause(host, Some(pause));
    }

    pub fn resume(&self, host: &str) {
        self.set_pause(host, None);
    }

    fn set_pause(&self, host: &str, pause: Option<Pause>) {
        if let Some(process) = self.on(host, |host| host.process.clone()) {
            *process.pause.lock().unwrap() = pause;
            process.changed.notify_waiters();
        }
    }

    pub fn load_adapter(&self, host: &str, name: &'static str) {
        self.on(host, |host| host.process.as_ref().unwrap().adapters.lock().unwrap().push(name));
    }

    pub fn report_running(&self, host: &str) {
        self.on(host, |host| host.process.as_ref().unwrap().reports_running.store(true, SeqCst));
    }

    pub fn override_route(&self, host: &str, path: &'static str, status: u16) {
        self.on(host, |host| host.overridden_routes.insert(path, status));
    }

    /// Returns how often the route has been asked since the last call.
    pub fn take_count(&self, host: &str, path: &str) -> usize {
        self.on(host, |host| host.asked.remove(path).unwrap_or(0))
    }

    pub fn fail_next_request(&self, host: &str, fault: Fault) {
        self.on(host, |host| host.next_fault = Some(fault));
    }

    /// From now on, `fault` says how the engine fails each request, given its id and its body.
    pub fn fail_requests(
        &self,
        host: &str,
        fault: impl FnMut(&str, &Value) -> Option<Fault> + Send + 'static,
    ) {
        self.on(host, |host| host.lasting_fault = Some(Box::new(fault)));
    }

    pub fn mend(&self, host: &str) {
        self.on(host, |host| host.lasting_fault = None);
    }

    pub fn hang_route(&self, host: &str, path: &'static str) {
        self.on(host, |host| host.hanging_route = Some(path));
    }

    /// Closes the idle connections as a proxy does that announces it, so that a restart gives no sign.
    pub fn close_idle_connections(&self, host: &str) {
        self.on(host, |host| host.idle.clear());
    }

    pub fn take_deliveries(&self) -> Vec<Delivery> {
        std::mem::take(&mut self.0.lock().unwrap().deliveries)
    }

    fn on<T>(&self, host: &str, work: impl FnOnce(&mut Host) -> T) -> T {
        work(self.0.lock().unwrap().hosts.entry(host.into()).or_default())
    }
}

#[async_trait]
impl Transport for Engines {
    async fn connect(
        &self,
        uri: &Uri,
        restart_signs: &RestartSigns,
    ) -> Result<Box<dyn Connection>, NetError> {
        let host = uri.host().unwrap();
        let connection =
            |process| Box::new(MemoryConnection { engines: self.clone(), host: host.into(), process });
        while let Some((process, last_used)) = self.on(host, |host| host.idle.pop()) {
            if last_used.elapsed() >= IDLE_TIMEOUT {
                continue;
            }
            if !process.is_dead.load(SeqCst) {
                return Ok(connection(process));
            }
            restart_signs.add_dropped_connection();
        }
        sleep(LATENCY).await;
        match self.on(host, |host| host.process.clone()) {
            Some(process) => Ok(connection(process)),
            None => Err(NetError::Connect("connection refused".into())),
        }
    }
}

#[async_trait]
impl Connection for MemoryConnection {
    async fn send(self: Box<Self>, request: Request<Pieces>) -> Result<Response<ReplyBody>, NetError> {
        let bytes = request.body().joined();
        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let path = request.uri().path();
        if path == "/v1/chat/completions" {
            let request_id = request.headers()["x-request-id"].to_str().unwrap().to_owned();
            return self.chat(request_id, body, bytes.len() as u64 / 4).await;
        }
        if path == "/v1/responses" && body["stream"] == true {
            return Ok(self.responses());
        }
        let (hangs, overridden) = self.engines.on(&self.host, |host| {
            *host.asked.entry(path.into()).or_default() += 1;
            (host.hanging_route == Some(path), host.overridden_routes.get(path).copied())
        });
        self.process.work(if hangs { Duration::from_secs(3600) } else { LATENCY }).await.map_err(broken)?;
        let (status, text) = match overridden {
            Some(status) => (status, String::new()),
            None => self.process.answer(path, &body),
        };
        Ok(self.reply(status, "application/json", vec![text], None))
    }
}

impl MemoryConnection {
    async fn chat(
        self: Box<Self>,
        request_id: String,
        mut body: Value,
        prompt_tokens: u64,
    ) -> Result<Response<ReplyBody>, NetError> {
        let process = self.process.clone();
        let streams = body["stream"] == true;
        body.as_object_mut().unwrap().remove("messages");
        let engine = (!process.is_dead.load(SeqCst)).then_some(process.setup);
        let lasting_fault =
            self.engines.on(&self.host, |host| host.lasting_fault.as_mut()?(&request_id, &body));
        let delivery = Delivery { request_id, host: self.host.clone(), body, engine };
        self.engines.0.lock().unwrap().deliveries.push(delivery);

        process.work(LATENCY).await.map_err(broken)?;
        let error = |status: u16| json!({"error": {"message": "it failed", "code": status}});
        if let Some(pause @ (Pause::Refuses | Pause::RefusesInOtherWords)) = process.pause() {
            let error = if pause == Pause::Refuses { pause_refusal() } else { error(503) };
            return Ok(if streams {
                self.reply(200, "text/event-stream", vec![format!("data: {error}\n\ndata: [DONE]\n\n")], None)
            } else {
                self.reply(503, "application/json", vec![error.to_string()], None)
            });
        }
        let cut_after = match self.engines.on(&self.host, |host| host.next_fault.take()).or(lasting_fault) {
            Some(Fault::ErrorEvent) if streams => {
                let events = vec![format!("data: {}\n\n", error(503)), "data: [DONE]\n\n".into()];
                return Ok(self.reply(200, "text/event-stream", events, None));
            }
            Some(Fault::Status(status)) => {
                return Ok(self.reply(status, "application/json", vec![error(status).to_string()], None));
            }
            Some(Fault::CutAfter(0)) => return Err(broken(io::ErrorKind::ConnectionReset.into())),
            Some(Fault::CutAfter(pieces)) => Some(pieces - 1),
            Some(Fault::Body(body)) => {
                return Ok(self.reply(200, "application/json", vec![body.into()], None));
            }
            Some(Fault::EventAfterOutput(event)) if streams => {
                let token = json!({"choices": [{"index": 0, "delta": {"content": "a"}}]});
                let events = vec![format!("data: {token}\n\n"), format!("data: {event}\n\ndata: [DONE]\n\n")];
                return Ok(self.reply(200, "text/event-stream", events, None));
            }
            Some(Fault::NotHttp) => return Err(NetError::Malformed("invalid HTTP version".into())),
            Some(Fault::NeverAnswers) => std::future::pending().await,
            Some(Fault::ErrorEvent | Fault::EventAfterOutput(_)) | None => None,
        };
        let prefilling = Prefilling::start(&process.prefilling);
        process.work(process.setup.prefill_time).await.map_err(broken)?;
        process.wait_while_held().await.map_err(broken)?;
        drop(prefilling);

        let usage = json!({"prompt_tokens": prompt_tokens, "completion_tokens": 2});
        if !streams {
            let choice = json!({"index": 0, "message": {"content": "ab"}, "finish_reason": "stop"});
            let text = json!({"choices": [choice], "usage": usage}).to_string();
            return Ok(self.reply(200, "application/json", vec![text], cut_after));
        }
        let chunk = |finish_reason: Value| {
            let choice = json!({"index": 0, "delta": {"content": "a"}, "finish_reason": finish_reason});
            format!("data: {}\n\n", json!({"choices": [choice]}))
        };
        let last = format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [], "usage": usage}));
        Ok(self.reply(
            200,
            "text/event-stream",
            vec![chunk(Value::Null), chunk("stop".into()) + &last],
            cut_after,
        ))
    }

    /// The stream opens before the engine has seen the request. In a pause that holds it, only comments follow, and
    /// vLLM's own refusal just breaks it off.
    fn responses(self: Box<Self>) -> Response<ReplyBody> {
        let event = |data: Value| format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap());
        let mut events =
            vec![event(json!({"type": "response.created", "response": {"status": "in_progress"}}))];
        match self.process.pause() {
            Some(Pause::Holds) => events.extend(vec![":\n\n".to_owned(); 600]),
            Some(Pause::Refuses) => {}
            Some(Pause::RefusesInOtherWords) => {
                events[0] += &event(json!({"type": "error", "error": {"message": "not now", "code": 503}}))
            }
            None => events.extend([
                event(json!({"type": "response.output_text.delta", "delta": "a"})),
                event(json!({"type": "response.completed", "response": {"status": "completed"}})),
            ]),
        }
        self.reply(200, "text/event-stream", events, None)
    }

    /// Sends the first piece at once and the others a token apart. After the last, the connection is idle again.
    fn reply(
        self: Box<Self>,
        status: u16,
        content_type: &str,
        pieces: Vec<String>,
        cut_after: Option<usize>,
    ) -> Response<ReplyBody> {
        let state = (self, pieces.into_iter(), 0);
        let frames = stream::try_unfold(state, move |(connection, mut pieces, sent)| async move {
            let Some(piece) = pieces.next() else {
                let idle = (connection.process.clone(), Instant::now());
                connection.engines.on(&connection.host, |host| host.idle.push(idle));
                return Ok(None);
            };
            if sent > 0 {
                connection.process.work(TOKEN_TIME).await?;
            }
            if cut_after == Some(sent) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            Ok(Some((Frame::data(Bytes::from(piece)), (connection, pieces, sent + 1))))
        });
        Response::builder()
            .status(StatusCode::from_u16(status).unwrap())
            .header(header::SERVER, "uvicorn")
            .header(header::CONTENT_TYPE, content_type)
            .header(header::TRANSFER_ENCODING, "chunked")
            .body(StreamBody::new(frames).boxed_unsync())
            .unwrap()
    }
}

impl Process {
    /// Takes `time`, and longer while the engine is frozen. It fails as soon as the engine dies.
    async fn work(&self, time: Duration) -> io::Result<()> {
        let mut until = Instant::now() + time;
        loop {
            let changed = self.changed.notified();
            if self.is_dead.load(SeqCst) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            until = until.max(*self.frozen_until.lock().unwrap());
            if until <= Instant::now() {
                return Ok(());
            }
            tokio::select! {
                biased;
                () = changed => {}
                () = sleep_until(until) => {}
            }
        }
    }

    fn pause(&self) -> Option<Pause> {
        *self.pause.lock().unwrap()
    }

    async fn wait_while_held(&self) -> io::Result<()> {
        loop {
            let changed = self.changed.notified();
            if self.is_dead.load(SeqCst) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            if self.pause() != Some(Pause::Holds) {
                return Ok(());
            }
            changed.await;
        }
    }

    /// Returns the status and the body of the answer on a route other than chat.
    fn answer(&self, path: &str, request: &Value) -> (u16, String) {
        match (self.setup.is_sglang, path) {
            (false, "/health_generate") if self.pause().is_some() => {
                (503, json!({"reason": "sleeping"}).to_string())
            }
            (true, "/ready") if self.pause().is_some() => (503, String::new()),
            (true, "/ready" | "/ping") => (200, String::new()),
            (true, "/server_info") => {
                (200, json!({"version": "1.0.1", "startup_time": self.start_marker}).to_string())
            }
            _ => self.info(path, request).map_or((404, String::new()), |text| (200, text)),
        }
    }

    /// Returns `None` if there is no such route.
    fn info(&self, path: &str, request: &Value) -> Option<String> {
        Some(match path {
            "/health" | "/health_generate" => String::new(),
            "/version" => json!({"version": "0.35.0"}).to_string(),
            "/v1/models" => {
                let names = [Some(self.setup.model), self.setup.second_model].into_iter().flatten();
                let owner = if self.setup.is_sglang { "sglang" } else { "vllm" };
                let cards = names.map(|id| json!({"id": id, "owned_by": owner, "max_model_len": CONTEXT}));
                let adapters = self.adapters.lock().unwrap();
                let adapters = adapters.iter().map(|id| json!({"id": id, "parent": self.setup.model}));
                json!({"data": cards.chain(adapters).collect::<Vec<_>>()}).to_string()
            }
            "/metrics" if self.reports_running.load(SeqCst) => format!(
                "process_start_time_seconds {}\nvllm:num_requests_waiting 0\nvllm:num_requests_running {}\n",
                self.start_marker,
                self.prefilling.load(SeqCst)
            ),
            "/metrics" => format!(
                "process_start_time_seconds {}\nvllm:num_requests_waiting{{engine=\"0\"}} {}\n\
                 vllm:engine_sleep_state{{sleep_state=\"awake\"}} {}\n",
                self.start_marker,
                self.prefilling.load(SeqCst),
                u8::from(self.pause() != Some(Pause::Holds))
            ),
            "/v1/chat/completions/render" => {
                let mut params = json!({"repetition_penalty": 1.0, "max_tokens": CONTEXT - 1});
                params["temperature"] = self.setup.temperature_for(request).into();
                for name in ["top_p", "seed"] {
                    if let Some(value) = request.get(name) {
                        params[name] = value.clone();
                    }
                }
                json!({"sampling_params": params, "token_ids": [1]}).to_string()
            }
            _ => return None,
        })
    }
}

impl EngineSetup {
    /// Returns the temperature that the engine runs this body with.
    pub fn temperature_for(&self, body: &Value) -> f64 {
        body["temperature"].as_f64().unwrap_or(self.default_temperature)
    }
}

impl<'p> Prefilling<'p> {
    fn start(gauge: &'p AtomicU64) -> Self {
        gauge.fetch_add(1, SeqCst);
        Self(gauge)
    }
}

impl Drop for Prefilling<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

fn pause_refusal() -> Value {
    json!({"error": {"message": "Generation is paused. Please retry after it resumes.", "code": 503}})
}

fn broken(error: io::Error) -> NetError {
    NetError::Broken(error.to_string())
}
