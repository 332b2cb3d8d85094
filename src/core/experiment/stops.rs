//! The arms that have been found harmful, or stopped by an operator.
//!
//! Replicas and restarts exchange these states in any order. Of two states of one arm, all keep the same: the more severe
//! of those that the later lift has not ended.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::core::config::is_plain_name;

/// The most arms whose state is kept. Beyond it, the oldest state is forgotten.
const MAX_ARMS: usize = 4096;

/// The state of each arm that has ever had one, by `experiment=arm`. It outlasts phases, and the experiment itself.
#[derive(Clone, Default)]
pub struct Stops(BTreeMap<String, ArmState>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArmState {
    pub status: ArmStatus,
    pub since: Timestamp,
    pub reason: String,
    /// When the operator last lifted a stop or a warning. Only evidence from after that counts.
    pub lifted: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ArmStatus {
    #[default]
    Running,
    /// It is harmful by a guard that only warns.
    Warned,
    Stopped,
}

impl Stops {
    pub const NONE: &Self = &Self(BTreeMap::new());

    /// Returns the name under which an arm's state is kept. Neither part can hold a `=`.
    pub fn key(experiment: &str, arm: &str) -> String {
        format!("{experiment}={arm}")
    }

    /// Returns whether `text` could be such a name, and so is safe as that of a file.
    pub fn is_key(text: &str) -> bool {
        text.split_once('=').is_some_and(|(experiment, arm)| is_plain_name(experiment) && is_plain_name(arm))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &ArmState)> {
        self.0.iter()
    }

    pub fn state(&self, experiment: &str, arm: &str) -> Option<&ArmState> {
        // Every enrolled request asks, and mostly there is nothing to find.
        if self.0.is_empty() { None } else { self.0.get(&Self::key(experiment, arm)) }
    }

    pub fn status(&self, experiment: &str, arm: &str) -> ArmStatus {
        self.state(experiment, arm).map(|state| state.status).unwrap_or_default()
    }

    /// Returns when any arm of the experiment was last lifted.
    pub fn last_lift(&self, experiment: &str) -> Option<Timestamp> {
        let prefix = Self::key(experiment, "");
        let own = self.0.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(&prefix));
        own.filter_map(|(_, state)| state.lifted).max()
    }

    /// Returns the state that an arm would have if it were given `status` now.
    pub fn changed(
        &self,
        experiment: &str,
        arm: &str,
        status: ArmStatus,
        reason: String,
        now: Timestamp,
    ) -> ArmState {
        let known = self.state(experiment, arm);
        let mut lifted = known.and_then(|state| state.lifted);
        if status == ArmStatus::Running {
            // The last change may have been on a replica whose clock is ahead.
            let last = lifted.max(known.map(|state| state.since));
            lifted =
                last.and_then(|last| last.checked_add(SignedDuration::from_millis(1)).ok()).max(Some(now));
        }
        ArmState { status, since: now, reason, lifted }
    }

    /// Returns whether [`Self::merge`] would change anything.
    pub fn would_take(&self, key: &str, state: &ArmState) -> bool {
        match self.0.get(key) {
            Some(own) => own.joined(state) != *own,
            None => self.0.len() < MAX_ARMS || self.0.values().any(|own| own.since < state.since),
        }
    }

    /// Joins `state` with the arm's own.
    pub fn merge(&mut self, key: &str, state: ArmState) {
        if self.would_take(key, &state) {
            let joined = self.0.get(key).map(|own| own.joined(&state));
            self.0.insert(key.to_owned(), joined.unwrap_or(state));
        }
        if self.0.len() > MAX_ARMS
            && let Some((oldest, _)) = self.0.iter().min_by_key(|(_, own)| own.since)
        {
            self.0.remove(&oldest.clone());
        }
    }
}

impl ArmState {
    /// A lift ends only the stops before it. A later one stands, though its replica had not heard of the lift.
    fn joined(&self, other: &Self) -> Self {
        let lifted = self.lifted.max(other.lifted);
        let [own, other] = [self, other].map(|state| {
            let outlasts_lift = state.status != ArmStatus::Running && Some(state.since) > lifted;
            Self { lifted: if outlasts_lift { lifted } else { state.lifted }, ..state.clone() }
        });
        if other.supersedes(&own) { other } else { own }
    }

    pub fn supersedes(&self, other: &Self) -> bool {
        let rank = |state: &Self| (state.lifted, state.status, Reverse(state.since));
        rank(self) > rank(other)
    }
}

#[cfg(test)]
mod tests {
    use super::ArmStatus::{Running, Stopped, Warned};
    use super::*;

    fn change(stops: &mut Stops, status: ArmStatus, second: i64) -> ArmState {
        let state = stops.changed("e", "a", status, String::new(), Timestamp::from_second(second).unwrap());
        stops.merge("e=a", state.clone());
        state
    }

    fn status_after(states: &[&ArmState]) -> ArmStatus {
        let mut stops = Stops::default();
        for state in states {
            stops.merge("e=a", (*state).clone());
        }
        stops.status("e", "a")
    }

    #[test]
    fn only_a_lift_ends_a_stop_in_whatever_order_and_by_whatever_clock() {
        let (mut here, mut there) = (Stops::default(), Stops::default());
        let stop = change(&mut here, Stopped, 10);
        let later_warning = change(&mut there, Warned, 20);
        let lift = change(&mut here, Running, 30);
        let second_stop = change(&mut here, Stopped, 5);
        let second_lift = change(&mut here, Running, 6);
        let unaware_stop = change(&mut there, Stopped, 40);
        for (older, newer) in [
            (&later_warning, &stop),
            (&stop, &lift),
            (&lift, &second_stop),
            (&second_stop, &second_lift),
            (&second_lift, &unaware_stop),
        ] {
            assert_eq!([status_after(&[older, newer]), status_after(&[newer, older])], [newer.status; 2]);
        }
        assert_eq!((here.last_lift("e"), here.last_lift("e2")), (second_lift.lifted, None));
    }
}
