//! The one state machine for a backend's health.
//!
//! Only the backend's own routes and its output are evidence against it. An error in a reply may be the request's
//! doing, so it never takes a backend out. [`super::outlier`] judges those.

mod pause;

use std::time::Duration;

pub use self::pause::{PauseSign, PauseState, is_pause_refusal};

/// A health check that has had no answer for this long is slow.
pub const SLOW_AFTER: Duration = Duration::from_secs(1);
pub const STOPPED_AFTER: Duration = Duration::from_secs(6);
const FROZEN_AFTER: Duration = Duration::from_secs(15);
/// The most that one check adds to a silence. A check takes longer only if the gateway itself was held up.
const LONGEST_CHECK: Duration = Duration::from_secs(4);
/// After this many inspections in a row that found no restart, signs of one no longer hold up requests.
const MAX_FALSE_ALARMS: u8 = 3;

/// What is known of one backend's health. It changes only through [`Self::apply`].
///
/// A backend starts down. Only [`HealthEvent::Inspected`] brings it up, so its settings are known before it gets a
/// request. Whether it is up is separate from its [`Liveness`]: a slow backend stays up and is merely avoided, and
/// the liveness of one that is down tells its open requests when to give up. A paused backend is up too: it gets no
/// requests, and those that have no other backend wait for it.
#[derive(Clone, Copy, Debug, Default)]
pub struct HealthState {
    is_up: bool,
    is_excluded: bool,
    /// Its weights, and not its settings, exclude it.
    has_other_weights: bool,
    awaits_comparison: bool,
    is_paused: bool,
    is_draining: bool,
    /// How promptly the health route answers.
    health_route: Liveness,
    /// How promptly the engine's scheduler answers. It is never [`Liveness::Frozen`]: one long step of a healthy
    /// engine looks the same, so no request may fail for it.
    engine_scheduler: Liveness,
    /// The time for which the backend has given neither an answer nor output.
    silence: Duration,
    last_check_broke: bool,
    false_alarms: u8,
}

/// The part of a backend's health that routing depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HealthStatus {
    pub is_up: bool,
    /// The backend has drifted, and its pool has `exclude_drifted`.
    pub is_excluded: bool,
    /// The engine is asleep or paused. A backend that is down is never paused.
    pub is_paused: bool,
    /// The backend is up, and gets no requests until its weights have been compared with `expect`.
    pub awaits_comparison: bool,
    /// An operator has taken the backend out of service. Only its open requests go on.
    pub is_draining: bool,
    pub liveness: Liveness,
}

/// How responsive a backend is, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liveness {
    #[default]
    Responsive,
    /// New requests go to another backend if they can.
    Slow,
    /// Requests that wait for its reply also move to another backend if they can.
    Stopped,
    /// Requests that cannot move give up.
    Frozen,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HealthEvent {
    /// The backend's settings were read. `false_alarm` is set if nothing had changed, and signs of a restart either
    /// forced a full inspection or went on during it. Merely reading the engine's start marker is no false alarm.
    Inspected { is_excluded: bool, false_alarm: bool },
    /// What is known of the weights has changed, or what the pool expects of them.
    WeightsJudged { is_excluded: bool, awaits_comparison: bool },
    /// An inspection could not connect, or failed in any way while the backend was down.
    InspectionFailed,
    /// A request's connection was refused, which no request can cause.
    ConnectionRefused,
    /// A health check is overdue, or another backend has served a request that this one failed.
    Degraded,
    /// A health check ended, `elapsed` after the one before.
    Checked { result: CheckResult, had_output: bool, elapsed: Duration },
    /// The engine's scheduler was asked for a sign of life, and has answered or not yet.
    SchedulerProbed(Liveness),
    /// The engine has said that it is asleep or paused.
    Paused,
    /// The engine has said that it runs again.
    Resumed,
    /// An operator has started a drain, or ended it.
    Draining(bool),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CheckResult {
    Passed,
    /// The check timed out, while connecting or afterwards.
    Silent,
    /// The connection closed during the check.
    Broken,
    /// The connection was refused, or the route answered with a 5xx.
    Failed,
}

/// What the owner of a [`HealthState`] has to do after an event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HealthAction {
    Nothing,
    CheckAgainNow,
    /// Raise the finding `backend_down`, with the error behind the event.
    ReportDown,
}

impl HealthState {
    pub fn apply(&mut self, event: HealthEvent) -> HealthAction {
        match event {
            HealthEvent::Inspected { is_excluded, false_alarm } => {
                self.is_up = true;
                self.is_excluded = is_excluded;
                self.false_alarms = if false_alarm { self.false_alarms.saturating_add(1) } else { 0 };
            }
            HealthEvent::WeightsJudged { is_excluded, awaits_comparison } => {
                self.has_other_weights = is_excluded;
                self.awaits_comparison = awaits_comparison;
            }
            HealthEvent::InspectionFailed => return self.take_out(),
            // The inspection that follows at once either brings the backend back or reports it.
            HealthEvent::ConnectionRefused => {
                self.take_out();
            }
            HealthEvent::Degraded => self.health_route = self.health_route.max(Liveness::Slow),
            HealthEvent::Checked { result, had_output, elapsed } => {
                return self.on_check(result, had_output, elapsed);
            }
            HealthEvent::SchedulerProbed(liveness) => self.engine_scheduler = liveness.min(Liveness::Stopped),
            HealthEvent::Paused => self.is_paused = self.is_up,
            HealthEvent::Draining(is_draining) => self.is_draining = is_draining,
            HealthEvent::Resumed => {
                self.is_paused = false;
                // Requests must wait for the inspection that follows, whatever earlier ones have found.
                self.false_alarms = 0;
            }
        }
        HealthAction::Nothing
    }

    pub fn status(&self) -> HealthStatus {
        let liveness = self.health_route.max(self.engine_scheduler);
        HealthStatus {
            is_up: self.is_up,
            is_excluded: self.is_excluded || self.has_other_weights,
            awaits_comparison: self.awaits_comparison && self.is_up,
            is_paused: self.is_paused,
            is_draining: self.is_draining,
            liveness,
        }
    }

    /// Returns whether a sign of a restart calls for an inspection at once, which requests wait for. That stops for a
    /// backend that gives such signs all the time, as one does that closes connections without notice.
    pub fn heeds_restart_signs(&self) -> bool {
        self.false_alarms < MAX_FALSE_ALARMS
    }

    fn on_check(&mut self, result: CheckResult, had_output: bool, elapsed: Duration) -> HealthAction {
        // A server that is too busy to answer, and still gives output, is not silent.
        if result == CheckResult::Silent && !had_output {
            self.silence += elapsed.min(LONGEST_CHECK);
        } else {
            self.silence = Duration::ZERO;
        }
        self.health_route = Liveness::after(self.silence);
        let broke_before = std::mem::replace(&mut self.last_check_broke, result == CheckResult::Broken);
        match result {
            CheckResult::Passed => HealthAction::Nothing,
            CheckResult::Silent if self.silence < STOPPED_AFTER => HealthAction::Nothing,
            // The backend may have closed an idle connection just as we used it.
            CheckResult::Broken if !broke_before => HealthAction::CheckAgainNow,
            CheckResult::Silent | CheckResult::Broken | CheckResult::Failed => self.take_out(),
        }
    }

    fn take_out(&mut self) -> HealthAction {
        self.is_up = false;
        self.is_paused = false;
        HealthAction::ReportDown
    }
}

impl HealthStatus {
    pub const HEALTHY: Self = Self {
        is_up: true,
        is_excluded: false,
        is_paused: false,
        awaits_comparison: false,
        is_draining: false,
        liveness: Liveness::Responsive,
    };

    pub fn takes_requests(self) -> bool {
        self.is_in_service() && !self.is_held()
    }

    /// Returns whether the backend takes no requests for the moment, so that those with no other backend wait for it.
    pub fn is_held(self) -> bool {
        self.is_paused || self.awaits_comparison
    }

    /// Returns whether the backend takes requests, or will once it is no longer held.
    pub fn is_in_service(self) -> bool {
        self.is_up && !self.is_excluded && !self.is_draining
    }
}

impl Liveness {
    fn after(silence: Duration) -> Self {
        if silence >= FROZEN_AFTER {
            Self::Frozen
        } else if silence >= STOPPED_AFTER {
            Self::Stopped
        } else if silence >= SLOW_AFTER {
            Self::Slow
        } else {
            Self::Responsive
        }
    }
}

#[cfg(test)]
mod tests {
    use CheckResult::*;
    use Liveness::*;

    use super::*;

    const INSPECTED: HealthEvent = HealthEvent::Inspected { is_excluded: false, false_alarm: false };

    fn check(result: CheckResult, seconds: u64) -> HealthEvent {
        HealthEvent::Checked { result, had_output: false, elapsed: Duration::from_secs(seconds) }
    }

    fn after(events: &[HealthEvent]) -> HealthState {
        let mut state = HealthState::default();
        for &event in [INSPECTED].iter().chain(events) {
            state.apply(event);
        }
        state
    }

    #[test]
    fn each_run_of_events_ends_in_its_state() {
        let busy = HealthEvent::Checked { result: Silent, had_output: true, elapsed: Duration::from_secs(3) };
        let table: &[(&[HealthEvent], bool, Liveness)] = &[
            (&[check(Passed, 1)], true, Responsive),
            (&[check(Failed, 1)], false, Responsive),
            (&[check(Failed, 1), check(Passed, 1)], false, Responsive),
            (&[HealthEvent::ConnectionRefused], false, Responsive),
            (&[HealthEvent::ConnectionRefused, INSPECTED], true, Responsive),
            (&[check(Broken, 1), check(Passed, 1), check(Broken, 1)], true, Responsive),
            (&[check(Broken, 1), check(Broken, 1)], false, Responsive),
            (&[check(Silent, 3)], true, Slow),
            (&[check(Silent, 3); 2], false, Stopped),
            (&[check(Silent, 3); 5], false, Frozen),
            (&[check(Silent, 600)], true, Slow),
            (&[busy; 9], true, Responsive),
            (&[HealthEvent::Degraded], true, Slow),
            (&[HealthEvent::Degraded, check(Passed, 1)], true, Responsive),
            (&[HealthEvent::SchedulerProbed(Frozen), check(Passed, 1)], true, Stopped),
        ];
        for &(events, is_up, liveness) in table {
            assert_eq!(
                after(events).status(),
                HealthStatus { is_up, liveness, ..HealthStatus::HEALTHY },
                "{events:?}"
            );
        }
    }

    #[test]
    fn a_pause_lasts_until_the_engine_resumes_or_goes_down() {
        use HealthEvent::{ConnectionRefused, Paused, Resumed};
        let table: &[(&[HealthEvent], bool, bool)] = &[
            (&[Paused, check(Passed, 1), INSPECTED], true, true),
            (&[Paused, Resumed], true, false),
            (&[Paused, check(Failed, 1)], false, false),
            (&[Paused, ConnectionRefused, INSPECTED], true, false),
            (&[ConnectionRefused, Paused], false, false),
        ];
        for &(events, is_up, is_paused) in table {
            let expected = HealthStatus { is_up, is_paused, ..HealthStatus::HEALTHY };
            assert_eq!(after(events).status(), expected, "{events:?}");
        }
    }

    #[test]
    fn signs_of_a_restart_count_again_after_an_inspection_that_was_no_false_alarm() {
        let false_alarm = HealthEvent::Inspected { is_excluded: false, false_alarm: true };
        assert!(after(&[false_alarm; 2]).heeds_restart_signs());
        assert!(!after(&[false_alarm; 3]).heeds_restart_signs());
        assert!(after(&[false_alarm, false_alarm, false_alarm, INSPECTED]).heeds_restart_signs());
    }
}
