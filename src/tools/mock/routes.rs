//! Routes each HTTP request to its handler, by method, path and engine.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::Incoming;
use serde_json::{Value, json};

use super::MockKind::{Sglang, Vllm};
use super::job::{MockJob, MockRoute};
use super::refusal::MockRefusal;
use super::reply::{self, EventStream};
use super::{MockEngine, handover, info, metrics, rank, room};
use crate::proxy::net;

/// A larger body gets a 400.
const MAX_BODY: usize = 64 << 20;

type MockResponse = Response<Either<Full<Bytes>, EventStream>>;

pub async fn handle(mock: Arc<MockEngine>, request: Request<Incoming>) -> MockResponse {
    let (head, body) = request.into_parts();
    let mut reply = dispatch(&mock, &head, body).await.unwrap_or_else(|refusal| {
        let path = head.uri.path();
        let fallback = if path.starts_with("/v1/responses") { MockRoute::Responses } else { MockRoute::Chat };
        let (status, body) =
            refusal.reply(mock.options.engine, MockRoute::from_path(path).unwrap_or(fallback));
        net::json_reply(status, &body).map(Either::Left)
    });
    reply.headers_mut().insert(header::SERVER, HeaderValue::from_static("uvicorn"));
    reply
}

async fn dispatch(mock: &Arc<MockEngine>, head: &Parts, body: Incoming) -> Result<MockResponse, MockRefusal> {
    let body = Limited::new(body, MAX_BODY).collect().await;
    let body =
        body.map_err(|_| MockRefusal::Schema("body".into(), "Body is cut off or too large"))?.to_bytes();
    let engine = mock.options.engine;
    let path = head.uri.path();
    let detail = |status: StatusCode| {
        net::json_reply(status, &json!({"detail": status.canonical_reason()})).map(Either::Left)
    };
    Ok(match (head.method.as_str(), path, engine) {
        ("POST", _, _) if let Some(route) = MockRoute::from_path(path) => {
            generate(mock, route, head, &body).await?
        }
        ("POST", "/v1/chat/completions/render", Vllm) => render(mock, MockRoute::Chat, &body)?,
        ("POST", "/v1/completions/render", Vllm) => render(mock, MockRoute::Completions, &body)?,
        ("POST", "/tokenize", _) => ok(&info::tokenize(mock, &parse_object(&body)?)?),
        ("GET", "/health", _) | ("GET", "/ready", Sglang) => Response::new(Either::Left(Full::default())),
        ("GET", "/v1/models", _) => ok(&info::models(mock)),
        ("GET", "/version", Vllm) => ok(&json!({"version": engine.version()})),
        ("GET", "/server_info", Vllm) if let Some(role) = mock.options.role => {
            ok(&handover::server_info(role))
        }
        ("GET", "/server_info", Sglang) => ok(&info::server_info(mock)),
        ("GET", "/v1/loads", Sglang) => ok(&info::loads(mock)),
        ("GET", _, Sglang) if let Some(Ok(number)) = path.strip_prefix(room::PATH).map(str::parse) => {
            ok(&room::claim(mock, number).await?)
        }
        ("GET", "/metrics", _) => with_content_type(
            "text/plain; version=0.0.4; charset=utf-8",
            Either::Left(metrics::page(mock).into()),
        ),
        ("GET", _, _) if let Some(id) = path.strip_prefix("/v1/responses/") => {
            ok(&mock.state().stored.get(id).ok_or_else(|| MockRefusal::UnknownResponse(id.into()))?.response)
        }
        _ if MockRoute::from_path(path).is_some() => detail(StatusCode::METHOD_NOT_ALLOWED),
        _ => detail(StatusCode::NOT_FOUND),
    })
}

async fn generate(
    mock: &Arc<MockEngine>,
    route: MockRoute,
    head: &Parts,
    body: &[u8],
) -> Result<MockResponse, MockRefusal> {
    let request_id = head.headers.get("x-request-id").and_then(|id| id.to_str().ok());
    let mut job = MockJob::read(mock, route, parse_object(body)?, request_id)?;
    job.rank = rank::choose(mock, &head.headers)?;
    let stream = |events| with_content_type("text/event-stream; charset=utf-8", Either::Right(events));
    if let Err(refusal) = job.validate(mock) {
        return reply::refused_in_stream(&job, &refusal).map(stream).ok_or(refusal);
    }
    if let Some(log) = &mut mock.state().log {
        let headers = head.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().ok()));
        let line = json!({
            "path": head.uri.path(), "request_id": request_id, "body": String::from_utf8_lossy(body),
            "headers": Value::from_iter(headers), "params": job.sampled_with, "rank": job.rank,
        });
        // The line is a single write, so that several mocks can share a file.
        log.write_all(format!("{line}\n").as_bytes())?;
    }
    job.prefill_cached = handover::taken(mock, &job);
    room::meet(mock, &mut job).await?;
    Ok(if job.stream {
        stream(reply::streamed(mock.clone(), job))
    } else {
        ok(&reply::whole(mock, &job).await)
    })
}

fn render(mock: &MockEngine, route: MockRoute, body: &[u8]) -> Result<MockResponse, MockRefusal> {
    if mock.options.no_render {
        return Err(MockRefusal::RenderDisabled);
    }
    let mut job = MockJob::read(mock, route, parse_object(body)?, None)?;
    job.validate(mock)?;
    Ok(ok(&info::render(&job)))
}

fn parse_object(body: &[u8]) -> Result<Value, MockRefusal> {
    match serde_json::from_slice(body) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(MockRefusal::Schema("body".into(), "Input should be a valid dictionary")),
        Err(error) => Err(MockRefusal::field(&error.column().to_string(), "JSON decode error")),
    }
}

fn ok(body: &Value) -> MockResponse {
    net::json_reply(StatusCode::OK, body).map(Either::Left)
}

fn with_content_type(content_type: &'static str, body: Either<Full<Bytes>, EventStream>) -> MockResponse {
    let mut reply = Response::new(body);
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}
