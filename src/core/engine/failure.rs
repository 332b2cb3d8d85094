//! Why the gateway answers a request itself, and how any request can end.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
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
            | Self::Strict
            | Self::NotExact => (S::BAD_REQUEST, Refused, "invalid_request_error"),
            Self::InvalidKey => (S::UNAUTHORIZED, Refused, "authentication_error"),
            Self::ModelForbidden => (S::FORBIDDEN, Refused, "permission_error"),
            Self::UnknownModel | Self::UnknownPath | Self::UnknownResponse => {
                (S::NOT_FOUND, Refused, "not_found_error")
            }
            Self::WrongMethod => (S::METHOD_NOT_ALLOWED, Refused, "invalid_request_error"),
            Self::NoWebsocket => (S::UPGRADE_REQUIRED, Refused, "invalid_request_error"),
            Self::BodyTooLarge => (S::PAYLOAD_TOO_LARGE, Refused, "request_too_large"),
            Self::BodyTooSlow => (S::REQUEST_TIMEOUT, Timeout, "timeout_error"),
            Self::BodyBroken => (S::BAD_REQUEST, ClientClosed, "invalid_request_error"),
            Self::UnknownEncoding => (S::UNSUPPORTED_MEDIA_TYPE, Refused, "invalid_request_error"),
            Self::KeyConcurrency | Self::KeyRate | Self::QueueFull => {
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
        Self { cause, param: None, message: message.into(), got: None, wait: None }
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

    /// Returns the message for the client.
    pub fn told(&self) -> String {
        match &self.got {
            Some(got) => format!("{} (got {got})", self.message),
            None => self.message.clone(),
        }
    }

    /// Returns the error as a body in the shape of the surface that was called.
    pub fn body(&self, surface: Surface) -> serde_json::Value {
        let error = json!({"message": self.told(), "type": self.cause.row().2, "param": self.param, "code": self.cause});
        match surface {
            Surface::Messages | Surface::CountTokens => json!({"type": "error", "error": error}),
            _ => json!({"error": error}),
        }
    }

    /// Returns the error as a server-sent event, for a stream that has begun.
    pub fn event(&self, surface: Surface) -> String {
        let mut body = self.body(surface);
        if !matches!(surface, Surface::Messages | Surface::Responses) {
            return format!("data: {body}\n\n");
        }
        body["type"] = "error".into();
        format!("event: error\ndata: {body}\n\n")
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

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
