//! Decides whether a backend has room for a measurement's request, and whether its tokens can be afforded.

use std::time::Duration;

use crate::core::routing::BackendLoad;

/// The tokens that a nearly idle backend may spend at once, and for each second after that.
const IDLE_BURST: f64 = 6000.0;
const IDLE_RATE: f64 = 10.0;
/// That rate is for this `measure_every`. A shorter one raises it in proportion, up to this many times.
const USUAL_INTERVAL: Duration = Duration::from_secs(120);
const MAX_SPEEDUP: f64 = 24.0;
/// Repeats leave this much of the burst for new values and for a restart.
const IDLE_RESERVE: f64 = 2000.0;
/// The share of the output that a backend serves which it may spend on top, and the most that can be saved of it.
const EARNED_SHARE: f64 = 0.005;
const MAX_EARNED: f64 = 3000.0;
/// A request costs its output and this much more, for its prompt.
const REQUEST_COST: f64 = 16.0;
/// An engine with fewer places is not nearly idle while it runs one request.
const MIN_PLACES_TO_SHARE: u64 = 4;
/// How long a backend must have been nearly idle. The time doubles whenever traffic takes the place back.
const SHORTEST_LULL: Duration = Duration::from_secs(1);
const LONGEST_LULL: Duration = Duration::from_secs(32);
/// On a busy engine with room, requests wait for a moment all the time: for the next step, or for a prefill.
const LONGEST_BRIEF_WAIT: Duration = Duration::from_millis(500);

/// Two token buckets. One fills with time, and pays only while the backend is nearly idle. The other fills with the
/// tokens that the backend serves, and pays wherever there is room.
pub struct TokenBudget {
    idle: f64,
    idle_rate: f64,
    earned: f64,
    now: Duration,
    load: BackendLoad,
    idle_since: Option<Duration>,
    waiting_since: Option<Duration>,
    lull: Duration,
}

/// How an open request has been paid for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Funding {
    max_tokens: u64,
    is_earned: bool,
}

impl TokenBudget {
    pub fn new(now: Duration) -> Self {
        Self {
            idle: IDLE_BURST,
            idle_rate: IDLE_RATE,
            earned: 0.0,
            now,
            load: BackendLoad::default(),
            idle_since: None,
            waiting_since: None,
            lull: SHORTEST_LULL,
        }
    }

    /// The other methods decide by the last load that this was given.
    pub fn observe(&mut self, now: Duration, load: BackendLoad) {
        self.idle = (self.idle + self.idle_rate * now.saturating_sub(self.now).as_secs_f64()).min(IDLE_BURST);
        self.now = now;
        self.load = load;
        self.idle_since = self.is_nearly_idle().then(|| self.idle_since.unwrap_or(now));
        self.waiting_since = load.has_waiters.then(|| self.waiting_since.unwrap_or(now));
    }

    pub fn follow_interval(&mut self, measure_every: Duration) {
        self.idle_rate = IDLE_RATE * USUAL_INTERVAL.div_duration_f64(measure_every).clamp(1.0, MAX_SPEEDUP);
    }

    pub fn add_served(&mut self, output_tokens: u64) {
        self.earned = (self.earned + EARNED_SHARE * output_tokens as f64).min(MAX_EARNED);
    }

    /// Pays for a request, unless it must wait.
    pub fn fund(&mut self, max_tokens: u64, is_repeat: bool) -> Option<Funding> {
        let is_lull = self.idle_since.is_some_and(|since| self.now >= since + self.lull);
        let reserve = if is_repeat { IDLE_RESERVE } else { 0.0 };
        if is_lull && self.idle >= cost(max_tokens) + reserve {
            self.idle -= cost(max_tokens);
            return Some(Funding { max_tokens, is_earned: false });
        }
        // A request that takes the last place would nearly always have to give it back.
        let has_room = !self.load.has_waiters && self.has_places(2);
        ((has_room || is_lull) && self.spend_earned(max_tokens))
            .then_some(Funding { max_tokens, is_earned: true })
    }

    /// Returns whether an open request may go on. If not, its tokens stay spent.
    pub fn may_continue(&mut self, funding: &mut Funding) -> bool {
        let is_awaited = self.waiting_since.is_some_and(|since| self.now >= since + LONGEST_BRIEF_WAIT);
        if !is_awaited && self.has_places(1) {
            if funding.is_earned || self.runs_one_at_most() {
                return true;
            }
            funding.is_earned = self.spend_earned(funding.max_tokens);
            if funding.is_earned {
                return true;
            }
        }
        self.lull = (2 * self.lull).min(LONGEST_LULL);
        self.idle_since = None;
        false
    }

    /// Gives back what a request that has ended did not generate.
    pub fn settle(&mut self, funding: Funding, output_tokens: u64) {
        let bucket = if funding.is_earned { &mut self.earned } else { &mut self.idle };
        *bucket += funding.max_tokens.saturating_sub(output_tokens) as f64;
        self.lull = (self.lull / 2).max(SHORTEST_LULL);
    }

    fn spend_earned(&mut self, max_tokens: u64) -> bool {
        let can_pay = self.earned >= cost(max_tokens);
        if can_pay {
            self.earned -= cost(max_tokens);
        }
        can_pay
    }

    fn is_nearly_idle(&self) -> bool {
        !self.load.has_waiters && self.runs_one_at_most()
    }

    fn runs_one_at_most(&self) -> bool {
        let BackendLoad { sequences, places, .. } = self.load;
        sequences == 0 || sequences == 1 && places.is_none_or(|places| places >= MIN_PLACES_TO_SHARE)
    }

    fn has_places(&self, free: u64) -> bool {
        self.load.places.is_none_or(|places| self.load.sequences + free <= places)
    }
}

fn cost(max_tokens: u64) -> f64 {
    max_tokens as f64 + REQUEST_COST
}
