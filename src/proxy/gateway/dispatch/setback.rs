//! How an attempt can fail before the client has seen anything, and how many such failures a request may have.

use http::StatusCode;

use super::unavailable;
use crate::core::engine::{Cause, Failure};
use crate::core::routing::BackendId;
use crate::proxy::backends::Backend;
use crate::proxy::gateway::upstream::{End, Upstream, broken};
use crate::proxy::gateway::vigil::Lapse;
use crate::proxy::net::NetError;

/// A break may be the request's own doing, so one that kills engines must not go round the fleet.
const MAX_BREAKS: u8 = 2;
/// Attempts that reach an engine, those that it declines included.
const MAX_REACHED: u8 = 3;

pub enum Setback {
    Refused,
    Unreachable,
    /// The connection closed before the reply's head.
    NoReply,
    /// The reply broke off, or a proxy before the engine says so with 502.
    Broken,
    /// The backend has stopped.
    Stalled,
    /// 503: the engine's queue is full, or it is starting or paused.
    Declined,
    /// 500, which vLLM gives when its engine dies, and any engine gives for some requests.
    InternalError,
    /// Another backend would not help.
    Final(Failure),
}

#[derive(Default)]
pub struct Setbacks {
    tried: Vec<BackendId>,
    breaks: u8,
    reached: u8,
    are_final: bool,
}

impl Setback {
    pub fn in_reply(upstream: &Upstream) -> Option<Self> {
        match (upstream.failure().filter(|_| !upstream.has_answered()), upstream.end) {
            (Some(_), Some(End::Broken)) => Some(Self::Broken),
            (Some(_), Some(End::Lapsed(lapse))) => Some(lapse.into()),
            (Some(failure), _) => Some(Self::Final(failure)),
            (None, _) => match upstream.status() {
                StatusCode::INTERNAL_SERVER_ERROR => Some(Self::InternalError),
                StatusCode::BAD_GATEWAY => Some(Self::Broken),
                StatusCode::SERVICE_UNAVAILABLE => Some(Self::Declined),
                _ => None,
            },
        }
    }

    /// Only a refused connection takes a backend out: no request can cause that. The rest is for its health check.
    pub fn report(&self, backend: &Backend) {
        match self {
            Self::Refused => backend.refused_connection(),
            Self::Final(_) => {}
            _ => backend.suspect(),
        }
    }

    pub fn reached_the_engine(&self) -> bool {
        match self {
            Self::Refused | Self::Unreachable => false,
            Self::Final(failure) => !matches!(failure.cause, Cause::Overloaded | Cause::UnknownPath),
            _ => true,
        }
    }

    /// Leaving a backend that does no work adds none to the fleet.
    pub fn draws_on_the_budget(&self) -> bool {
        !matches!(self, Self::Refused | Self::Unreachable | Self::Stalled)
    }

    /// What the client is told, if the engine has not answered. A stranded request lacks only a backend to go on to.
    pub fn failure(self, is_stranded: bool) -> Failure {
        match self {
            Self::Final(failure) => failure,
            _ if is_stranded => unavailable(),
            Self::Unreachable => Failure::new(
                Cause::ConnectTimeout,
                "the backend could not be reached in time (deadlines.connect)",
            ),
            Self::Refused => unavailable(),
            Self::Stalled => Lapse::Stopped.failure(),
            _ => broken(),
        }
    }
}

impl From<NetError> for Setback {
    fn from(error: NetError) -> Self {
        match error {
            NetError::Connect(_) => Self::Refused,
            NetError::Unreachable(_) => Self::Unreachable,
            NetError::Exhausted(_) => Self::Final(Failure::new(
                Cause::Overloaded,
                "the gateway is out of file descriptors; try again",
            )),
            _ => Self::NoReply,
        }
    }
}

impl From<Lapse> for Setback {
    /// A deadline is the request's, not one attempt's.
    fn from(lapse: Lapse) -> Self {
        if lapse == Lapse::Stopped { Self::Stalled } else { Self::Final(lapse.failure()) }
    }
}

impl Setbacks {
    /// A request that is not repeatable must not run twice.
    pub(super) fn add(&mut self, backend: BackendId, setback: &Setback, is_repeatable: bool) {
        self.tried.push(backend);
        if setback.reached_the_engine() {
            self.reached += 1;
            self.breaks += u8::from(!matches!(setback, Setback::Declined));
        }
        self.are_final = matches!(setback, Setback::Final(_))
            || !is_repeatable && self.reached > 0
            || self.breaks >= MAX_BREAKS
            || self.reached >= MAX_REACHED;
    }

    pub fn are_some(&self) -> bool {
        !self.tried.is_empty()
    }

    /// A request that an engine broke under must not end like one that never ran.
    pub fn explain(&self, failure: Failure) -> Failure {
        if failure.cause == Cause::NoBackend && self.breaks > 0 { broken() } else { failure }
    }

    pub fn has_tried(&self, backend: BackendId) -> bool {
        self.tried.contains(&backend)
    }

    /// Whether they rule out another attempt.
    pub fn are_final(&self) -> bool {
        self.are_final
    }

    /// Whether another attempt would be allowed if this one broke.
    pub fn can_bear_a_break(&self) -> bool {
        self.breaks + 1 < MAX_BREAKS && self.reached + 1 < MAX_REACHED
    }
}
