//! Decides when to stop waiting for a reply.
//!
//! An event costs one store. All else happens on a tick, and time is counted in ticks that found nothing new. A reply
//! that nobody polls has no ticks, so a slow reader is never taken for a silent engine.

use std::time::Duration;

use crate::core::config::Deadlines;
use crate::core::engine::{Cause, Failure};
use crate::core::health::Liveness;

pub const LONGEST_TICK: Duration = Duration::from_secs(1);
/// A deadline is overrun by at most one tick, so a short deadline gets short ticks.
const TICKS_IN_A_DEADLINE: u32 = 8;

pub struct ResponseTimeouts {
    tick: Duration,
    first_token: Option<Duration>,
    silence: Option<Duration>,
    /// Once the reply has begun, `silence` applies in place of `first_token`.
    has_begun: bool,
    /// The strongest sign of life since the last tick.
    activity: StreamActivity,
    quiet_for: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StreamActivity {
    Nothing,
    /// Bytes such as a ping, which an engine's server sends whatever its scheduler does.
    Bytes,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeoutKind {
    FirstToken(Duration),
    Silence(Duration),
    /// The backend has stopped, and the request would do better elsewhere or has waited in vain.
    BackendStopped,
    /// The gateway is stopping, and the time to drain is over.
    ShuttingDown,
}

impl ResponseTimeouts {
    /// A reply that is not streamed shows no first token, so it has no deadline until its body begins.
    pub fn new(deadlines: &Deadlines, streams: bool) -> Self {
        let first_token = if streams { deadlines.first_token } else { None };
        let ticks =
            first_token.into_iter().chain(deadlines.silence).map(|deadline| deadline / TICKS_IN_A_DEADLINE);
        Self {
            tick: ticks.fold(LONGEST_TICK, Duration::min),
            first_token,
            silence: deadlines.silence,
            has_begun: false,
            activity: StreamActivity::Nothing,
            quiet_for: Duration::ZERO,
        }
    }

    /// Returns how often [`Self::on_tick`] is to be called while the engine has nothing to read.
    pub fn tick(&self) -> Duration {
        self.tick
    }

    /// Returns whether output has come since the last tick.
    pub fn on_tick(&mut self) -> bool {
        let activity = std::mem::replace(&mut self.activity, StreamActivity::Nothing);
        self.quiet_for =
            if activity == StreamActivity::Nothing { self.quiet_for + self.tick } else { Duration::ZERO };
        activity == StreamActivity::Output
    }

    /// Returns why to stop waiting, after a tick. `can_move` tells whether another backend could take the request.
    pub fn expired(&self, backend: Liveness, can_move: impl FnOnce() -> bool) -> Option<TimeoutKind> {
        if self.quiet_for.is_zero() {
            return None;
        }
        let gives_up_on_backend = match backend {
            Liveness::Responsive | Liveness::Slow => false,
            Liveness::Stopped => can_move(),
            Liveness::Frozen => self.quiet_for > LONGEST_TICK || can_move(),
        };
        let passed = |deadline: Option<Duration>| deadline.filter(|&deadline| self.quiet_for >= deadline);
        if gives_up_on_backend {
            Some(TimeoutKind::BackendStopped)
        } else if self.has_begun {
            passed(self.silence).map(TimeoutKind::Silence)
        } else {
            passed(self.first_token).map(TimeoutKind::FirstToken)
        }
    }

    /// Returns whether the last tick found nothing new, and nothing has come since.
    pub(super) fn is_quiet(&self) -> bool {
        !self.quiet_for.is_zero() && self.activity == StreamActivity::Nothing
    }

    pub(super) fn begin(&mut self) {
        self.has_begun = true;
    }

    pub(super) fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub(super) fn note_activity(&mut self, activity: StreamActivity) {
        self.activity = self.activity.max(activity);
    }
}

impl TimeoutKind {
    pub fn failure(self) -> Failure {
        match self {
            Self::FirstToken(deadline) => Failure::new(
                Cause::FirstTokenTimeout,
                format!("the backend gave no output within {deadline:?} (deadlines.first_token)"),
            ),
            Self::Silence(deadline) => Failure::new(
                Cause::SilenceTimeout,
                format!("the backend's reply stopped for {deadline:?} (deadlines.silence)"),
            ),
            Self::BackendStopped => Failure::new(Cause::BrokenReply, "the backend has stopped answering"),
            Self::ShuttingDown => Failure::new(
                Cause::ShuttingDown,
                "the gateway is stopping, and cannot wait for this request; send it again",
            ),
        }
    }
}
