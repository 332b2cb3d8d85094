//! Waits with a request for its reply, and says when to stop waiting.
//!
//! An event costs one store. The rest happens on a tick, and time is counted in ticks that found nothing new. A
//! reply that nobody polls has no ticks, so a slow reader is never taken for a silent engine.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

use crate::core::config::Deadlines;
use crate::core::engine::{Cause, Failure};
use crate::proxy::backends::{Backend, Pulse};

pub const TICK: Duration = Duration::from_secs(1);
/// A deadline is overrun by at most one tick, so a short one gets short ticks.
const TICKS_IN_A_DEADLINE: u32 = 8;

pub struct Vigil {
    backend: Arc<Backend>,
    timer: Pin<Box<Sleep>>,
    tick: Duration,
    first_token: Option<Duration>,
    silence: Option<Duration>,
    /// The reply has begun in earnest, so `silence` holds in place of `first_token`.
    begun: bool,
    /// The best since the last tick.
    heard: Heard,
    quiet: Duration,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Heard {
    Nothing,
    /// Such as a ping, which an engine's server sends whatever its scheduler does.
    Bytes,
    Output,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lapse {
    FirstToken(Duration),
    Silence(Duration),
    /// The backend has stopped, and the request would do better elsewhere, or has waited in vain.
    Stopped,
    /// The gateway stops, and its drain is over.
    CutOff,
}

impl Vigil {
    /// A reply that is not streamed shows no first token, and has no deadline until its body begins.
    pub fn new(backend: Arc<Backend>, deadlines: &Deadlines, streams: bool) -> Self {
        let (first_token, silence) = (deadlines.first_token.filter(|_| streams), deadlines.silence);
        let ticks = first_token.into_iter().chain(silence).map(|deadline| deadline / TICKS_IN_A_DEADLINE);
        let tick = ticks.fold(TICK, Duration::min);
        Self {
            backend,
            timer: Box::pin(tokio::time::sleep(tick)),
            tick,
            first_token,
            silence,
            begun: false,
            heard: Heard::Nothing,
            quiet: Duration::ZERO,
        }
    }

    pub fn begin(&mut self) {
        self.begun = true;
    }

    pub fn has_begun(&self) -> bool {
        self.begun
    }

    pub fn hear(&mut self, heard: Heard) {
        if heard > self.heard {
            self.heard = heard;
        }
    }

    /// For when the engine has nothing for us. `can_move` tells whether another backend could take the request.
    pub fn poll(&mut self, cx: &mut Context, can_move: &impl Fn() -> bool) -> Poll<Lapse> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let now = Instant::now();
            // What a slow reader takes from the buffers may be old.
            let is_punctual = now < self.timer.deadline() + TICK;
            self.timer.as_mut().reset(now + self.tick);
            match std::mem::replace(&mut self.heard, Heard::Nothing) {
                Heard::Nothing => self.quiet += self.tick,
                heard => {
                    self.quiet = Duration::ZERO;
                    if heard == Heard::Output && is_punctual {
                        self.backend.note_work();
                    }
                }
            }
            if let Some(lapse) = self.lapse(can_move) {
                return Poll::Ready(lapse);
            }
        }
    }

    fn lapse(&self, can_move: &impl Fn() -> bool) -> Option<Lapse> {
        let has_stopped = match self.backend.pulse() {
            _ if self.quiet.is_zero() => false,
            Pulse::Steady | Pulse::Late => false,
            Pulse::Stopped => can_move(),
            Pulse::Frozen => self.quiet > TICK || can_move(),
        };
        let passed = |deadline: Option<Duration>| deadline.filter(|&deadline| self.quiet >= deadline);
        match self.begun {
            _ if self.backend.is_cut_off() => Some(Lapse::CutOff),
            _ if has_stopped => Some(Lapse::Stopped),
            true => passed(self.silence).map(Lapse::Silence),
            false => passed(self.first_token).map(Lapse::FirstToken),
        }
    }
}

impl Lapse {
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
            Self::CutOff => Failure::new(
                Cause::ShuttingDown,
                "the gateway is stopping, and cannot wait for this request; send it again",
            ),
            Self::Stopped => Failure::new(Cause::BrokenReply, "the backend has stopped answering"),
        }
    }
}
