//! The admin port: metrics, health, state and the console.

mod announce;
mod blocking;
mod console;
mod drain;
mod experiments;
mod explain;
mod guard;
mod key_state;
mod page;
mod parameters;
mod recent;
mod requests;
mod state;
mod stops;

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use serde_json::json;

use self::console::Console;
pub use self::guard::NO_TOKEN;
use crate::core::config::Config;
use crate::proxy::gateway::{Gateway, ReloadError};
use crate::proxy::net::json_reply;
use crate::proxy::services::run_blocking;

/// Answers the requests on the admin port, and reloads the configuration.
pub struct Admin {
    pub gateway: Arc<Gateway>,
    load: LoadConfig,
    console: Arc<Console>,
}

/// Reads the configuration again.
pub type LoadConfig = Box<dyn Fn() -> Result<Arc<Config>, Box<dyn Error + Send + Sync>> + Send + Sync>;

/// A request that the admin port refuses or cannot answer. The message tells the caller what to do about it.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
struct AdminError {
    status: StatusCode,
    message: String,
}

const PATHS: [&str; 13] = [
    "/",
    "/metrics",
    "/healthz",
    "/readyz",
    "/api/state",
    "/api/findings",
    "/api/requests/ID",
    "POST /api/reload",
    "POST /api/backends/NAME/drain",
    "DELETE /api/backends/NAME/drain",
    "POST /api/backends/NAME/announce",
    "POST /api/experiments/NAME/arms/ARM/stop",
    "DELETE /api/experiments/NAME/arms/ARM/stop",
];

impl Admin {
    pub fn new(gateway: Arc<Gateway>, load: LoadConfig) -> Arc<Self> {
        Arc::new(Self { console: Console::start(gateway.clone()), gateway, load })
    }

    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (head, body) = request.into_parts();
        let mut reply = match guard::admit(&self.gateway.config(), &head) {
            Ok(()) => self.route(&head, body).await,
            Err(error) => error.reply(),
        };
        if reply.status() == StatusCode::UNAUTHORIZED {
            reply.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        reply.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        reply.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        reply
    }

    async fn route(self: Arc<Self>, head: &Parts, body: Incoming) -> Response<Full<Bytes>> {
        if let Some(file) = page::file(head) {
            return file.reply();
        }
        if let Some(name) = backend_in(head.uri.path(), "/drain") {
            return reply_to(drain::answer(&self.gateway.registry, &head.method, &name));
        }
        if let Some(name) = backend_in(head.uri.path(), "/announce") {
            return reply_to(announce::answer(&self.gateway.registry, &head.method, &name));
        }
        if let Some(names) = stops::names_in(head.uri.path()) {
            return reply_to(stops::answer(&self.gateway, &head.method, names).await);
        }
        match (&head.method, head.uri.path()) {
            (&Method::GET, "/metrics") => {
                text_reply(StatusCode::OK, run_blocking(|| self.gateway.services.metrics.render()))
            }
            (&Method::GET | &Method::HEAD, "/healthz") => text_reply(StatusCode::OK, "ok\n"),
            (&Method::GET | &Method::HEAD, "/readyz") => self.readiness(),
            (&Method::GET, "/api/findings") => {
                json_reply(StatusCode::OK, &json!(self.gateway.services.findings.list()))
            }
            (&Method::GET, "/api/state") => {
                json_reply(StatusCode::OK, &run_blocking(|| state::full_state(&self.gateway)))
            }
            // It runs as a task, so that a caller who hangs up does not leave it half done.
            (&Method::POST, "/api/reload") => {
                let reloaded = tokio::spawn(self.reload()).await;
                match reloaded.unwrap_or_else(|error| Err(error.into())) {
                    Ok(changes) => json_reply(StatusCode::OK, &json!({"changes": changes})),
                    Err(error) => AdminError::bad_request(error).reply(),
                }
            }
            (_, "/api/reload") => {
                AdminError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes POST").reply()
            }
            _ => match self.console.answer(head, body).await {
                Some(answer) => reply_to(answer),
                None => json_reply(StatusCode::NOT_FOUND, &json!({"paths": PATHS})),
            },
        }
    }

    /// Reloads at an operator's request, which also accepts what has changed on the backends. Returns the changes to
    /// the configuration.
    pub async fn reload(self: Arc<Self>) -> Result<Vec<String>, ReloadError> {
        let changes = self.reload_config().await?;
        self.gateway.registry.accept_changes();
        Ok(changes)
    }

    /// Reloads the configuration and returns its changes. Findings about changed backends stay.
    pub async fn reload_config(&self) -> Result<Vec<String>, ReloadError> {
        if !self.gateway.serving.load(Ordering::Relaxed) {
            return Err(ReloadError::NotServing);
        }
        self.gateway.reload(&self.load).await
    }

    fn readiness(&self) -> Response<Full<Bytes>> {
        match self.gateway.why_not_ready() {
            None => text_reply(StatusCode::OK, "ready\n"),
            Some(why) => text_reply(StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
        }
    }
}

impl AdminError {
    fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    fn bad_request(cause: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }

    fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    fn reply(&self) -> Response<Full<Bytes>> {
        json_reply(self.status, &json!({"error": self.message}))
    }
}

/// Returns the backend's name or URL, if the path is `/api/backends/NAME` followed by `action`.
fn backend_in(path: &str, action: &str) -> Option<String> {
    let name = path.strip_prefix("/api/backends/")?.strip_suffix(action)?;
    Some(percent_encoding::percent_decode_str(name).decode_utf8_lossy().trim_end_matches('/').to_owned())
}

fn reply_to(answer: Result<serde_json::Value, AdminError>) -> Response<Full<Bytes>> {
    match answer {
        Ok(answer) => json_reply(StatusCode::OK, &answer),
        Err(error) => error.reply(),
    }
}

fn text_reply(status: StatusCode, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    reply
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    reply
}
