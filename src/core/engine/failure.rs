//! Why the gateway answers a request itself, and how any request can end.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::IntoStaticStr;

use super::Surface;

/// How a request ended, as its record and the metrics name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Ok,
    Refused,
    EngineError,
    Truncated,
    ClientClosed,
    Timeout,
    Unavailable,
    Shed,
}

/// Why the gateway answers a request itself. It is the error's `code`, and determines its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, derive(strum::VariantArray))]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    MalformedBody,
    InvalidValue,
    AgainstRule,
    Undeliverable,
    Strict,
    NotExact,
    InvalidKey,
    KeyExpired,
    InvalidToken,
    TokenExpired,
    JwksUnavailable,
    HostForbidden,
    OriginForbidden,
    ModelForbidden,
    UnknownModel,
    UnknownPath,
    UnknownResponse,
    WrongMethod,
    NoWebsocket,
    BodyTooLarge,
    BodyTooSlow,
    BodyBroken,
    UnknownEncoding,
    KeyConcurrency,
    KeyRate,
    KeyTokens,
    OverKeyLimit,
    QueueFull,
    QueueTimeout,
    Overloaded,
    NoBackend,
    BrokenReply,
    EventTooLarge,
    ConnectTimeout,
    FirstTokenTimeout,
    SilenceTimeout,
    AuditFailing,
    ShuttingDown,
}

/// An error with which the gateway answers a request.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Failure {
    #[serde(rename = "code")]
    pub cause: Cause,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub param: Option<String>,
    /// The message, which names the field and the fix, and holds no text of the client's.
    pub message: String,
    /// The client's own text, which is quoted back to it and never recorded.
    #[serde(skip)]
    got: Option<String>,
    /// The seconds for `Retry-After`.
    #[serde(skip)]
    wait: Option<u32>,
    #[serde(skip)]
    may_be_retried: bool,
}

const MAX_QUOTED: usize = 80;

impl Cause {
    pub fn status(self) -> StatusCode {
        self.row().0
    }

    pub fn outcome(self) -> Outcome {
        self.row().1
    }

    /// Returns the status, the outcome and the error's `type`.
    fn row(self) -> (StatusCode, Outcome, &'static str) {
        use {Outcome::*, StatusCode as S};
        match self {
            Self::MalformedBody
            | Self::InvalidValue
            | Self::AgainstRule
            | Self::Undeliverable
            | Self::OverKeyLimit
            | Self::Strict
            | Self::NotExact => (S::BAD_REQUEST, Refused, "invalid_request_error"),
            Self::InvalidKey | Self::KeyExpired | Self::InvalidToken | Self::TokenExpired => {
                (S::UNAUTHORIZED, Refused, "authentication_error")
            }
            Self::JwksUnavailable => (S::SERVICE_UNAVAILABLE, Unavailable, "api_error"),
            Self::ModelForbidden | Self::HostForbidden | Self::OriginForbidden => {
                (S::FORBIDDEN, Refused, "permission_error")
            }
            Self::UnknownModel | Self::UnknownPath | Self::UnknownResponse => {
                (S::NOT_FOUND, Refused, "not_found_error")
            }
            Self::WrongMethod => (S::METHOD_NOT_ALLOWED, Refused, "invalid_request_error"),
            Self::NoWebsocket => (S::UPGRADE_REQUIRED, Refused, "invalid_request_error"),
            Self::BodyTooLarge => (S::PAYLOAD_TOO_LARGE, Refused, "request_too_large"),
            Self::BodyTooSlow => (S::REQUEST_TIMEOUT, Timeout, "timeout_error"),
            Self::BodyBroken => (S::BAD_REQUEST, ClientClosed, "invalid_request_error"),
            Self::UnknownEncoding => (S::UNSUPPORTED_MEDIA_TYPE, Refused, "invalid_request_error"),
            Self::KeyConcurrency | Self::KeyRate | Self::KeyTokens | Self::QueueFull => {
                (S::TOO_MANY_REQUESTS, Shed, "rate_limit_error")
            }
            Self::Overloaded | Self::QueueTimeout => (S::SERVICE_UNAVAILABLE, Shed, "overloaded_error"),
            Self::NoBackend | Self::AuditFailing => (S::SERVICE_UNAVAILABLE, Unavailable, "api_error"),
            Self::ShuttingDown => (S::SERVICE_UNAVAILABLE, Truncated, "api_error"),
            Self::BrokenReply | Self::EventTooLarge => (S::BAD_GATEWAY, Truncated, "api_error"),
            Self::ConnectTimeout | Self::FirstTokenTimeout | Self::SilenceTimeout => {
                (S::GATEWAY_TIMEOUT, Timeout, "timeout_error")
            }
        }
    }
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, param: None, message: message.into(), got: None, wait: None, may_be_retried: true }
    }

    /// Returns a failure that names the field at fault.
    pub fn about(cause: Cause, param: impl ToString, message: impl Into<String>) -> Self {
        Self { param: Some(param.to_string()), ..Self::new(cause, message) }
    }

    /// Adds the start of the client's offending text to what the client is told.
    pub fn got(self, text: &str) -> Self {
        let end = text.floor_char_boundary(MAX_QUOTED);
        Self { got: Some(format!("{}{}", &text[..end], if end < text.len() { "…" } else { "" })), ..self }
    }

    /// Sets `Retry-After`. It is rounded up, so that a client that waits so long is not refused again.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { wait: Some((wait.as_secs_f64().ceil() as u32).max(1)), ..self }
    }

    /// Returns the seconds for `Retry-After`, which every 429 and 503 has.
    pub fn wait(&self) -> Option<u32> {
        self.wait.or(matches!(self.cause.status().as_u16(), 429 | 503).then_some(1))
    }

    /// Tells the client not to send the request again, whatever the status suggests.
    pub fn without_retry(self) -> Self {
        Self { may_be_retried: false, ..self }
    }

    pub fn may_be_retried(&self) -> bool {
        self.may_be_retried
    }

    /// Returns the message for the client.
    pub fn told(&self) -> String {
        match &self.got {
            Some(got) => format!("{} (got {got})", self.message),
            None => self.message.clone(),
        }
    }

    /// Returns the error as a body in the shape of the surface that was called.
    pub fn body(&self, surface: Surface) -> Value {
        let error = json!({"message": self.told(), "type": self.cause.row().2, "param": self.param, "code": self.cause});
        match surface {
            Surface::Messages | Surface::CountTokens => json!({"type": "error", "error": error}),
            _ => json!({"error": error}),
        }
    }

    /// Returns the error as a server-sent event, for a stream that has had `events_before` events.
    pub fn event(&self, surface: Surface, events_before: u64) -> String {
        error_event(surface, self.body(surface)["error"].take(), events_before)
    }

    /// Returns the event that stands for a whole error reply, the gateway's or an engine's, as a stream's only event.
    pub fn event_for_reply(surface: Surface, status: StatusCode, body: &[u8]) -> String {
        let mut body: Value = serde_json::from_slice(body).unwrap_or_default();
        // SGLang 1.0.1 has the error's fields at the top, and FastAPI's own errors have only a `detail`.
        let text = ["error", "detail"].iter().find_map(|name| body[name].as_str()).map(str::to_owned);
        let mut error = match body.get_mut("error").map(Value::take) {
            Some(error) if error["message"].is_string() => error,
            _ if body["message"].is_string() => body,
            _ => json!({"message": text.unwrap_or_else(|| format!("the backend answered {status}"))}),
        };
        if !error["type"].is_string() {
            error["type"] =
                if status.is_client_error() { "invalid_request_error" } else { "api_error" }.into();
        }
        if error["code"].is_null() {
            error["code"] = status.as_u16().into();
        }
        error_event(surface, error, 0)
    }
}

fn error_event(surface: Surface, error: Value, events_before: u64) -> String {
    let data = match surface {
        Surface::Messages => json!({"type": "error", "error": error}),
        // The API has the fields at the top. They are nested too, since only that makes OpenAI's Python SDK raise.
        Surface::Responses => json!({
            "type": "error",
            "code": error["code"].as_str().map_or_else(|| error["code"].to_string(), str::to_owned),
            "message": error["message"],
            "param": error["param"],
            "sequence_number": events_before,
            "error": error,
        }),
        _ => return format!("data: {}\n\n", json!({"error": error})),
    };
    format!("event: error\ndata: {data}\n\n")
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    fn data(event: &str) -> Value {
        serde_json::from_str(event.split_once("data: ").unwrap().1).unwrap()
    }

    #[test]
    fn an_error_event_on_responses_has_its_fields_at_the_top_and_nested() {
        let event = Failure::about(Cause::InvalidValue, "top_p", "too large").event(Surface::Responses, 4);
        let nested = json!({"message": "too large", "type": "invalid_request_error", "param": "top_p", "code": "invalid_value"});
        let expected = json!({
            "type": "error", "code": "invalid_value", "message": "too large", "param": "top_p",
            "sequence_number": 4, "error": nested,
        });
        assert!(event.starts_with("event: error\n"));
        assert_eq!(data(&event), expected);
    }

    #[test]
    fn a_reply_of_the_gateways_own_becomes_the_same_event_as_its_failure() {
        let failure = Failure::new(Cause::QueueTimeout, "busy");
        for surface in [Surface::Chat, Surface::Messages, Surface::Responses, Surface::Generate] {
            let body = failure.body(surface).to_string();
            let event = Failure::event_for_reply(surface, failure.cause.status(), body.as_bytes());
            assert_eq!(event, failure.event(surface, 0));
        }
    }

    #[test]
    fn an_engines_error_becomes_an_event_whatever_its_shape() {
        for (body, message) in [
            (r#"{"error":{"message":"too long","type":"BadRequestError","code":400}}"#, "too long"),
            (r#"{"object":"error","message":"too\nlong","code":400}"#, "too\nlong"),
            (r#"{"error":"Unauthorized"}"#, "Unauthorized"),
            (r#"{"detail":"Not Found"}"#, "Not Found"),
            ("[1]", "the backend answered 400 Bad Request"),
            ("<html>\n\n", "the backend answered 400 Bad Request"),
        ] {
            let event =
                |surface| data(&Failure::event_for_reply(surface, StatusCode::BAD_REQUEST, body.as_bytes()));
            assert_eq!(event(Surface::Chat)["error"]["message"], message);
            assert!(event(Surface::Messages)["error"]["type"].is_string(), "{body}");
            assert_eq!(event(Surface::Responses)["code"], "400");
        }
    }

    #[test]
    fn the_docs_give_every_code_under_its_status() {
        for cause in Cause::VARIANTS {
            let row = format!("| {} |", cause.status().as_u16());
            let code = json!(cause).to_string().replace('"', "`");
            let mut rows = include_str!("../../../docs/http.md").lines();
            assert!(rows.any(|line| line.starts_with(&row) && line.contains(&code)), "{row} {code}");
        }
    }
}
