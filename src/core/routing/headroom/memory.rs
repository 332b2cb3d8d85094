//! How much of an engine's KV memory its open requests will come to need.
//!
//! A reply takes memory as it grows, so the gauge says too late that the engine is overcommitted. Each request *books*
//! its prompt and its expected output instead. Replies of mixed ages never need all of that at once, so the share
//! that they do need, the *fill*, is learnt in rounds. A round lasts as long as the requests that were open at its start.

use super::Footprint;

const MIN_FILL: f64 = 0.25;
/// A round in which less of the memory was booked says too little.
const MIN_BOOKED_SHARE: f64 = 0.5;
/// With so much of the memory in use, sequences may be waiting for memory.
const NEARLY_FULL: f64 = 0.8;

pub struct Memory {
    /// The tokens that fit, if the engine says. Without that, nothing is held for memory.
    pub capacity: Option<u64>,
    requests: u64,
    /// The expected output of the open requests, and all their tokens, with shared prefixes counted for each.
    outputs: u64,
    tokens: u64,
    fill: f64,
    /// The share of the memory that was in use at the last reading, beyond what the bookings explain.
    unexplained: f64,
    round: Round,
}

#[derive(Default)]
struct Round {
    number: u64,
    /// The requests from before it that are still open, and the tokens that all such had.
    older_requests: u64,
    older_tokens: u64,
    /// The highest values at any reading.
    peak_tokens: u64,
    peak_booked: f64,
    peak_usage: f64,
}

/// What one open request has booked.
#[derive(Clone, Copy)]
pub struct Booking {
    request: Footprint,
    round: u64,
}

impl Default for Memory {
    fn default() -> Self {
        let round = Round::default();
        Self { capacity: None, requests: 0, outputs: 0, tokens: 0, fill: 1.0, unexplained: 0.0, round }
    }
}

impl Memory {
    /// Returns the share of the memory that the open requests' output and so many more `tokens` come to.
    pub fn booked_share(&self, tokens: u64) -> f64 {
        self.capacity.map_or(0.0, |capacity| (self.outputs + tokens) as f64 / capacity as f64)
    }

    /// Returns the most of the memory that they are expected to need at once.
    pub fn peak_with(&self, tokens: u64) -> f64 {
        self.fill * self.booked_share(tokens) + self.unexplained
    }

    /// Returns whether sequences that wait in the engine might be waiting for memory.
    pub fn may_be_full(&self, prompts: u64, usage: Option<f64>) -> bool {
        usage.is_none_or(|usage| usage >= NEARLY_FULL) || self.peak_with(prompts) > 1.0
    }

    pub fn book(&mut self, request: Footprint) -> Booking {
        self.requests += 1;
        self.outputs += request.output;
        self.tokens += request.prompt + request.output;
        Booking { request, round: self.round.number }
    }

    pub fn release(&mut self, Booking { request, round }: Booking) {
        self.requests -= 1;
        self.outputs -= request.output;
        self.tokens -= request.prompt + request.output;
        self.round.older_requests -= u64::from(round < self.round.number);
        // The next burst may be of replies that all grow together.
        if self.requests == 0 {
            self.forget();
        }
    }

    pub fn report(&mut self, prompts: u64, usage: Option<f64>) {
        let Some(usage) = usage else { return };
        let booked = self.booked_share(prompts);
        let round = &mut self.round;
        round.peak_tokens = round.peak_tokens.max(self.tokens);
        round.peak_booked = round.peak_booked.max(booked);
        round.peak_usage = round.peak_usage.max(usage);
        if round.peak_booked >= MIN_BOOKED_SHARE {
            let fill = (round.peak_usage / round.peak_booked).clamp(MIN_FILL, 1.0);
            // Requests that came during the round have yet to grow, so they must not be most of it.
            let is_telling = round.older_requests == 0 && 2 * round.older_tokens >= round.peak_tokens;
            self.fill = if is_telling { fill } else { self.fill.max(fill) };
        }
        self.unexplained = (usage - self.fill * booked).max(0.0);
        if self.round.older_requests == 0 {
            self.begin_round();
        }
    }

    pub fn forget(&mut self) {
        self.fill = 1.0;
        self.unexplained = 0.0;
        self.begin_round();
    }

    fn begin_round(&mut self) {
        self.round = Round {
            number: self.round.number + 1,
            older_requests: self.requests,
            older_tokens: self.tokens,
            ..Round::default()
        };
    }
}
