//! The ways in which a backend can fail a request.

use http::StatusCode;
use strum::{EnumCount, IntoStaticStr, VariantArray};

use crate::core::engine::Surface;
use crate::core::record::AttemptCause;
use crate::core::response::ResponseTracker;
use crate::core::retry::AttemptError;

/// Its name in snake case is public, as a metric's label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum FailureKind {
    ServerError,
    Busy,
    NotFound,
    Unauthorized,
    Rejected,
    Redirect,
    ErrorInReply,
    InvalidReply,
    Broken,
    NoAnswer,
}

impl FailureKind {
    /// Returns how the reply has failed so far, if it has and that could be the backend's fault.
    pub fn of_reply(reply: &ResponseTracker, surface: Surface) -> Option<Self> {
        let error = AttemptError::in_reply(reply);
        if let Some(error) = &error {
            Self::of_cause(error.cause)?;
        }
        if let Some(kind) = Self::of_status(reply.meant_status()) {
            return Some(kind);
        }
        if reply.observer.error.is_some() {
            return Some(Self::ErrorInReply);
        }
        if let Some(error) = error {
            return Self::of_cause(error.cause);
        }
        // A finish reason may be yet to come.
        reply.outcome()?;
        if reply.observer.was_aborted() {
            return Some(Self::ErrorInReply);
        }
        // Some routes may answer in text or in bytes, but none in HTML.
        let is_html = reply.whole_body().is_some_and(|body| body.trim_ascii_start().starts_with(b"<"));
        let is_invalid = surface.generates() && (reply.lacks_answer() || reply.has_malformed_event());
        (is_invalid || surface.pools() && is_html).then_some(Self::InvalidReply)
    }

    /// Returns `None` for what is no failure of the backend's, and for what its health checks judge.
    pub fn of_cause(cause: AttemptCause) -> Option<Self> {
        use AttemptCause::*;
        match cause {
            NoReply | BrokenReply => Some(Self::Broken),
            MalformedReply | SuspectReply => Some(Self::InvalidReply),
            Declined => Some(Self::Busy),
            EngineError => Some(Self::ServerError),
            ConnectTimeout | Stalled | FirstTokenTimeout | SilenceTimeout => Some(Self::NoAnswer),
            ConnectRefused | NotSent | Paused | LimitTooLarge | OtherLegFailed | EventTooLarge
            | ShuttingDown => None,
        }
    }

    fn of_status(status: StatusCode) -> Option<Self> {
        Some(match status.as_u16() {
            429 | 503 => Self::Busy,
            404 => Self::NotFound,
            401 | 403 => Self::Unauthorized,
            300..400 => Self::Redirect,
            400..500 => Self::Rejected,
            500.. => Self::ServerError,
            _ => return None,
        })
    }

    pub(super) fn description(self) -> &'static str {
        match self {
            Self::ServerError => "a server error (500 or another 5xx)",
            Self::Busy => "429 or 503",
            Self::NotFound => "404",
            Self::Unauthorized => "401 or 403",
            Self::Rejected => "a refusal (400, 422 or another 4xx)",
            Self::Redirect => "a redirect",
            Self::ErrorInReply => "an error or an abort inside a stream or a 200",
            Self::InvalidReply => "a reply that holds no answer, or is not valid HTTP or JSON",
            Self::Broken => "a closed connection or a reply that broke off",
            Self::NoAnswer => "no answer in time",
        }
    }
}
