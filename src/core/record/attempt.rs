//! What a request's record says of each time that the request was given to a backend.

use serde::Serialize;
use strum::Display;

use super::Millis;

#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct AttemptRecord {
    pub pool: String,
    pub backend: String,
    /// The digest of the configuration that the attempt was planned under, if that is not the record's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
    /// The time from the request's arrival to the start of this attempt.
    #[serde(rename = "start_ms")]
    pub start: Millis,
    #[serde(rename = "duration_ms")]
    pub duration: Millis,
    /// Why the attempt failed. It is absent if the backend served the request, refused it as invalid, or was still
    /// at work when the client left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<AttemptCause>,
    /// The network error behind `error`, in the gateway's own words. It never quotes the engine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// Why an attempt failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AttemptCause {
    /// The backend refused the connection. Nothing was sent.
    ConnectRefused,
    /// The backend could not be reached within `deadlines.connect`. Nothing was sent.
    ConnectTimeout,
    /// The gateway had no file descriptor left, or could not form the URL. Nothing was sent.
    NotSent,
    /// The connection closed before the head of the reply.
    NoReply,
    /// The reply broke off, or a proxy in front of the engine said so with 502.
    BrokenReply,
    /// The reply's head is not valid HTTP, or names a transfer coding that was not asked for.
    MalformedReply,
    /// The backend gave no output, and had stopped answering its health checks or all requests.
    Stalled,
    /// The engine answered 429 or 503: its queue is full, or it is starting.
    Declined,
    /// The engine was asleep or paused. It refused the request, or held it while another backend was awake.
    Paused,
    /// The engine answered 500, or reported an error after its output had begun.
    EngineError,
    /// The reply was an error or held no answer, and the backend had been failing other requests too.
    SuspectReply,
    /// The engine refused an output limit that a rule had set, because it did not fit the context.
    LimitTooLarge,
    /// The gateway ended this leg, because the one that ran beside it had failed.
    OtherLegFailed,
    FirstTokenTimeout,
    SilenceTimeout,
    EventTooLarge,
    /// The gateway stopped before the reply had ended.
    ShuttingDown,
}

impl AttemptCause {
    pub fn may_have_killed_engine(self) -> bool {
        matches!(self, Self::NoReply | Self::BrokenReply | Self::Stalled | Self::EngineError)
    }
}
