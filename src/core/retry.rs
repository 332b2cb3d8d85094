//! Decides whether a request is sent again, and where. Retries happen only while the client has seen nothing.

use http::StatusCode;

use crate::core::engine::{Cause, Failure, Outcome};
use crate::core::health::is_pause_refusal;
use crate::core::planner::{LimitFit, no_backend};
use crate::core::record::AttemptCause;
use crate::core::response::{ResponseEnd, ResponseTracker, TimeoutKind, broken_reply};
use crate::core::routing::BackendId;

/// A broken reply may be the request's own doing, so a request that kills engines must not go round the fleet.
const MAX_BREAKS: u8 = 2;
/// The most attempts that reach an engine, those that it declines included.
const MAX_SENT: u8 = 3;
/// The most times that a request is planned again because the fleet changed under it.
const MAX_REPLANS: u8 = 16;
/// The most times that a request leaves a paused engine. These do not count among the attempts that are sent.
const MAX_PAUSES: u8 = 16;

/// Why one attempt failed.
#[derive(Clone, Debug)]
pub struct AttemptError {
    pub cause: AttemptCause,
    /// The network error behind it, for the record and the log.
    pub detail: Option<String>,
    /// What the client is told if no attempt follows, and the engine left no reply to pass on.
    pub failure: Failure,
}

/// What one request has been through, and what it may still do.
///
/// The retry loop reports each failed attempt with [`Self::on_failure`] or [`Self::on_limit_refused`], and each plan
/// that the fleet has outdated with [`Self::on_stale_plan`]. The loop always ends, because each report uses something
/// up: a backend that has not been tried, one of the attempts that may be sent, the one lower limit, a move from a
/// paused engine, or a new plan.
pub struct RetryState {
    is_repeatable: bool,
    tried: Vec<BackendId>,
    fallback: Option<BackendId>,
    was_last_refused: bool,
    sent: u8,
    breaks: u8,
    /// The breaks in which the engine died or stopped, as against those in which a deadline passed.
    engines_lost: u8,
    pauses: u8,
    replans: u8,
    limit_fit: Option<LimitFit>,
}

/// The conditions under which a request may be sent again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RetryTerms {
    pub target: RetryTarget,
    /// A health check, made now, must take the failed backend out. Otherwise the error was the request's own doing.
    pub only_if_backend_is_down: bool,
    /// The retry adds work to the fleet, so the gateway's retry budget must allow it.
    pub uses_budget: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
/// The backend that a retry may go to, beside the one that has failed.
pub enum RetryTarget {
    Another,
    /// The same backend will do if there is no other: it may have closed an idle connection just as we used it.
    AnotherOrSame,
    Same,
}

impl RetryState {
    /// A request that is not repeatable never reaches an engine twice.
    pub fn new(is_repeatable: bool) -> Self {
        Self {
            is_repeatable,
            tried: Vec::new(),
            fallback: None,
            was_last_refused: false,
            sent: 0,
            breaks: 0,
            engines_lost: 0,
            pauses: 0,
            replans: 0,
            limit_fit: None,
        }
    }

    /// Returns `None` if the request must give up. `was_sent` says whether any of it may have reached the engine.
    pub fn on_failure(
        &mut self,
        backend: BackendId,
        cause: AttemptCause,
        was_sent: bool,
    ) -> Option<RetryTerms> {
        if cause == AttemptCause::Paused {
            // The backend has not failed the request, and may serve it once it wakes.
            self.pauses += 1;
        } else {
            self.tried.push(backend);
            self.was_last_refused = cause == AttemptCause::ConnectRefused;
            self.fallback = (cause == AttemptCause::NoReply).then_some(backend);
            if was_sent {
                self.sent += 1;
                self.breaks +=
                    u8::from(!matches!(cause, AttemptCause::Declined | AttemptCause::SuspectReply));
                self.engines_lost += u8::from(cause.may_have_killed_engine());
            }
        }
        if was_sent && !self.is_repeatable || self.is_used_up() {
            return None;
        }
        let terms =
            RetryTerms { target: RetryTarget::Another, only_if_backend_is_down: false, uses_budget: true };
        match cause {
            // Leaving a backend that does no work adds none to the fleet.
            AttemptCause::ConnectRefused
            | AttemptCause::ConnectTimeout
            | AttemptCause::Stalled
            | AttemptCause::Paused => Some(RetryTerms { uses_budget: false, ..terms }),
            AttemptCause::NoReply => Some(RetryTerms { target: RetryTarget::AnotherOrSame, ..terms }),
            AttemptCause::BrokenReply | AttemptCause::Declined | AttemptCause::SuspectReply => Some(terms),
            // vLLM answers 500 when its engine dies, and every engine does for some requests.
            AttemptCause::EngineError => Some(RetryTerms { only_if_backend_is_down: true, ..terms }),
            // The engine has answered, so it has run the request.
            AttemptCause::MalformedReply => None,
            // Another backend would not help, and a deadline is the request's and not one attempt's.
            AttemptCause::NotSent
            | AttemptCause::OtherLegFailed
            | AttemptCause::LimitTooLarge
            | AttemptCause::FirstTokenTimeout
            | AttemptCause::SilenceTimeout
            | AttemptCause::EventTooLarge
            | AttemptCause::ShuttingDown => None,
        }
    }

    /// As [`Self::on_failure`], for a backend that has been failing other requests too. An error that would else be
    /// taken for the request's own doing is then worth a retry.
    pub fn on_suspect_failure(
        &mut self,
        backend: BackendId,
        cause: AttemptCause,
        was_sent: bool,
    ) -> Option<RetryTerms> {
        use AttemptCause::{EngineError, FirstTokenTimeout, MalformedReply, SilenceTimeout};
        let terms = self.on_failure(backend, cause, was_sent);
        if matches!(cause, EngineError | MalformedReply | FirstTokenTimeout | SilenceTimeout)
            && self.is_repeatable
            && !self.is_used_up()
        {
            return Some(RetryTerms {
                target: RetryTarget::Another,
                only_if_backend_is_down: false,
                uses_budget: true,
            });
        }
        terms
    }

    /// The engine has refused an output limit that a rule had set, and `fit` would do. That is tried once.
    pub fn on_limit_refused(&mut self, fit: LimitFit) -> Option<RetryTerms> {
        if self.limit_fit.is_some() {
            return None;
        }
        self.limit_fit = Some(fit);
        Some(RetryTerms { target: RetryTarget::Same, only_if_backend_is_down: false, uses_budget: false })
    }

    /// Returns whether the request may be planned again.
    pub fn on_stale_plan(&mut self) -> bool {
        self.replans += 1;
        self.replans <= MAX_REPLANS
    }

    /// Returns the backends that have failed the request.
    pub fn tried(&self) -> &[BackendId] {
        &self.tried
    }

    /// Returns the backend that has been tried and will still do if there is no other, as in [`RetryTarget::AnotherOrSame`].
    pub fn fallback(&self) -> Option<BackendId> {
        self.fallback
    }

    /// Returns whether the last backend that failed the request refused its connection, and so left no answer to pass on.
    pub fn was_last_refused(&self) -> bool {
        self.was_last_refused
    }

    pub fn limit_fit(&self) -> Option<&LimitFit> {
        self.limit_fit.as_ref()
    }

    /// Returns whether the next attempt is not the first. It then goes only to the backends that were selected for it.
    pub fn is_retry(&self) -> bool {
        !self.tried.is_empty() || self.limit_fit.is_some()
    }

    /// Returns whether another attempt would be allowed if the current one broke.
    pub fn allows_retry_after_break(&self) -> bool {
        self.is_repeatable && self.breaks + 1 < MAX_BREAKS && self.sent + 1 < MAX_SENT
    }

    /// Returns whether the request may leave an engine that holds it in a pause.
    pub fn allows_move_from_paused(&self) -> bool {
        self.is_repeatable && self.pauses < MAX_PAUSES
    }

    /// Returns whether so many engines have gone down under the request that its client must not send it again.
    pub fn is_lethal(&self) -> bool {
        self.engines_lost >= MAX_BREAKS
    }

    /// Returns what the client is told when the request ends with `failure`. A request that an engine broke under must
    /// not end like one that never ran.
    pub fn final_failure(&self, failure: Failure) -> Failure {
        if self.is_lethal() {
            return failure.without_retry();
        }
        let says_it_never_ran =
            failure.cause == Cause::NoBackend || failure.cause.outcome() == Outcome::Refused;
        if !says_it_never_ran || self.breaks == 0 {
            return failure;
        }
        let mut broken = broken_reply();
        if failure.cause != Cause::NoBackend {
            broken.message += &format!(", and a retry was refused: {}", failure.message);
        }
        broken
    }

    fn is_used_up(&self) -> bool {
        self.breaks >= MAX_BREAKS || self.sent >= MAX_SENT || self.pauses > MAX_PAUSES
    }
}

impl AttemptError {
    pub fn new(cause: AttemptCause, detail: Option<String>) -> Self {
        let failure = match cause {
            AttemptCause::ConnectRefused | AttemptCause::Paused => no_backend(),
            AttemptCause::ConnectTimeout => Failure::new(
                Cause::ConnectTimeout,
                "the backend could not be reached in time (deadlines.connect)",
            ),
            AttemptCause::MalformedReply => {
                Failure::new(Cause::BrokenReply, "the backend's reply is not HTTP that the gateway can read")
            }
            _ => broken_reply(),
        };
        Self { cause, detail, failure }
    }

    /// An engine that is paused has not stalled.
    pub fn unless_paused(self, is_paused: bool) -> Self {
        if is_paused && self.cause == AttemptCause::Stalled {
            Self::new(AttemptCause::Paused, None)
        } else {
            self
        }
    }

    /// The gateway itself could not send the request.
    pub fn not_sent(failure: Failure, detail: String) -> Self {
        Self { cause: AttemptCause::NotSent, detail: Some(detail), failure }
    }

    /// Returns the error that a reply shows so far. A 4xx other than 429 is none: it is the engine's answer.
    pub fn in_reply(reply: &ResponseTracker) -> Option<Self> {
        if is_refused_in_pause(reply) {
            return Some(Self::new(AttemptCause::Paused, None));
        }
        if reply.is_usable()
            && let Some(cause) = cause_of(reply.meant_status())
        {
            return Some(Self::new(cause, None));
        }
        let failure = reply.failure()?;
        let cause = match reply.end()? {
            ResponseEnd::Whole | ResponseEnd::Broken => AttemptCause::BrokenReply,
            ResponseEnd::EventTooLarge => AttemptCause::EventTooLarge,
            ResponseEnd::TimedOut(kind) => return Some(kind.into()),
        };
        Some(Self { cause, detail: reply.break_detail().map(str::to_owned), failure })
    }

    /// Returns the error that rules out passing a reply on as it is. A stream that broke after its output had begun is
    /// passed on, since the engine has done that work.
    pub fn before_relay(reply: &ResponseTracker) -> Option<Self> {
        if reply.is_usable() && cause_of(reply.meant_status()).is_none() && !is_refused_in_pause(reply) {
            None
        } else {
            Self::in_reply(reply)
        }
    }
}

/// Returns whether the engine has refused the request because it is paused. Inside a stream that may have no status.
pub fn is_refused_in_pause(reply: &ResponseTracker) -> bool {
    reply.refusal().is_some_and(is_pause_refusal)
        && (reply.is_stream() || reply.head_status().is_server_error())
        && !reply.meant_status().is_client_error()
}

fn cause_of(status: StatusCode) -> Option<AttemptCause> {
    match status {
        StatusCode::INTERNAL_SERVER_ERROR => Some(AttemptCause::EngineError),
        StatusCode::BAD_GATEWAY => Some(AttemptCause::BrokenReply),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some(AttemptCause::Declined),
        _ => None,
    }
}

impl From<TimeoutKind> for AttemptError {
    fn from(kind: TimeoutKind) -> Self {
        let cause = match kind {
            TimeoutKind::FirstToken(_) => AttemptCause::FirstTokenTimeout,
            TimeoutKind::Silence(_) => AttemptCause::SilenceTimeout,
            TimeoutKind::BackendStopped => AttemptCause::Stalled,
            TimeoutKind::ShuttingDown => AttemptCause::ShuttingDown,
        };
        Self { cause, detail: None, failure: kind.failure() }
    }
}

#[cfg(test)]
mod tests {
    use AttemptCause::*;

    use super::*;

    /// Returns how many of these failures in a row are followed by another attempt.
    fn retries(is_repeatable: bool, failures: &[(AttemptCause, bool)]) -> usize {
        let mut state = RetryState::new(is_repeatable);
        let backend = BackendId::of("a");
        failures
            .iter()
            .take_while(|&&(cause, was_sent)| state.on_failure(backend, cause, was_sent).is_some())
            .count()
    }

    #[test]
    fn a_request_reaches_three_engines_at_most_and_breaks_two() {
        let (refused, declined, broken) = ((ConnectRefused, false), (Declined, true), (BrokenReply, true));
        assert_eq!(retries(true, &[refused; 9]), 9);
        assert_eq!(retries(true, &[declined; 9]), 2);
        assert_eq!(retries(true, &[broken; 9]), 1);
        assert_eq!(retries(true, &[refused, declined, refused, broken, refused, declined]), 5);
        assert_eq!(retries(true, &[(Stalled, false), (Stalled, true), (NoReply, true)]), 2);
        assert_eq!(retries(false, &[refused, declined]), 1);
        assert_eq!(retries(true, &[(FirstTokenTimeout, true)]), 0);
    }

    #[test]
    fn moves_from_paused_engines_have_a_bound_of_their_own() {
        let (paused, declined) = ((Paused, true), (Declined, true));
        assert_eq!(retries(true, &[paused; 99]), 16);
        assert_eq!(retries(true, &[paused, declined, paused, paused, declined, paused, declined]), 6);
        assert_eq!(retries(false, &[(Paused, false), paused]), 1);
    }

    #[test]
    fn only_a_request_that_two_engines_went_down_under_must_not_be_sent_again() {
        let may_retry = |causes: [AttemptCause; 2]| {
            let mut state = RetryState::new(true);
            for cause in causes {
                state.on_failure(BackendId::of("a"), cause, true);
            }
            state.final_failure(broken_reply()).may_be_retried()
        };
        assert!(!may_retry([NoReply, BrokenReply]) && !may_retry([Stalled, EngineError]));
        assert!(may_retry([NoReply, Declined]) && may_retry([Paused, NoReply]));
        assert!(may_retry([NoReply, ShuttingDown]));
    }

    #[test]
    fn a_suspect_backends_errors_are_sent_again_within_the_same_limits() {
        let retries = |is_repeatable, cause| {
            let mut state = RetryState::new(is_repeatable);
            (0..9).take_while(|_| state.on_suspect_failure(BackendId::of("a"), cause, true).is_some()).count()
        };
        let causes = [EngineError, MalformedReply, FirstTokenTimeout, SuspectReply, ShuttingDown];
        assert_eq!(causes.map(|cause| retries(true, cause)), [1, 1, 1, 2, 0]);
        assert_eq!(causes.map(|cause| retries(false, cause)), [0; 5]);
    }

    #[test]
    fn each_cause_has_its_terms() {
        let terms = |cause| {
            let terms = RetryState::new(true).on_failure(BackendId::of("a"), cause, true).unwrap();
            (terms.target, terms.only_if_backend_is_down, terms.uses_budget)
        };
        assert_eq!(terms(Stalled), (RetryTarget::Another, false, false));
        assert_eq!(terms(Paused), (RetryTarget::Another, false, false));
        assert_eq!(terms(Declined), (RetryTarget::Another, false, true));
        assert_eq!(terms(EngineError), (RetryTarget::Another, true, true));
        assert_eq!(terms(NoReply), (RetryTarget::AnotherOrSame, false, true));
    }

    #[test]
    fn a_request_that_an_engine_broke_under_does_not_end_as_unavailable() {
        let mut state = RetryState::new(true);
        state.on_failure(BackendId::of("a"), Declined, true);
        assert_eq!(state.final_failure(no_backend()).cause, Cause::NoBackend);
        state.on_failure(BackendId::of("b"), NoReply, true);
        assert_eq!(state.final_failure(no_backend()).cause, Cause::BrokenReply);
    }

    #[test]
    fn a_fleet_that_never_stops_changing_does_not_hold_a_request_for_ever() {
        let mut state = RetryState::new(true);
        assert_eq!((0..100).take_while(|_| state.on_stale_plan()).count(), 16);
    }
}
