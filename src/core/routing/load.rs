//! The work that we have sent to one target, and how much of it is still prefill.
//!
//! A stream shows the end of its prefill by its first token. An unstreamed request shows nothing until
//! its reply ends, and counting it until then would leave the engine idle. So its prefill is
//! *presumed* to end at the engine's rate, and the engine's own gauge of waiting requests corrects that
//! rate in both directions.

use std::collections::VecDeque;
use std::time::Duration;

use super::gate::SHORT_PREFILL;
use super::queue::SEQUENCE_TOKENS;
use super::{ReplicaId, Ticket};

/// The pending tokens that keep an engine busy until the next request reaches it. Above this, requests wait.
pub const PREFILL_BUDGET: u64 = 4096;
/// An engine that prefills more than that in this many seconds is allowed so much, up to one usual step's worth.
const BUDGET_SECONDS: f64 = 0.08;
const MAX_BUDGET: u64 = 8192;
/// The context length at which attention costs a token as much as all else does, in dense models of 8B to 32B.
const ATTENTION_PARITY: f64 = 24_000.0;
/// The prefill rate, in work a second, before any is learnt: about 0.6 of the peak of an 8B model on one H100.
const INITIAL_RATE: f64 = 25_000.0;
const MIN_RATE: f64 = 1000.0;
const MAX_RATE: f64 = 1e9;
/// The factors by which one reading of the gauge changes the rate. Each raise in a row is larger, up to a limit.
const RATE_INCREASE: f64 = 1.05;
const MAX_RAISES: i32 = 8;
const RATE_DECREASE: f64 = 0.9;
/// A stream is late when its prefill has taken this many times as long as expected, and at least a second.
const LATE_FACTOR: f64 = 3.0;
/// A request that was sent this shortly before a reading may not have reached the engine's scheduler.
const TRANSIT_TIME: Duration = Duration::from_millis(20);

/// The open requests and the unfinished prefills of one target.
#[derive(Default)]
pub struct TargetLoad {
    pub in_flight: u64,
    /// The unfinished prefills in the order of sending, which is the order in which engines work.
    prefills: VecDeque<Prefill>,
    /// When the first of `prefills` began.
    head_started_at: Duration,
    /// The tokens of the streamed prefills that are not short.
    streamed_tokens: u64,
    /// The tokens of the unstreamed prefills that are not short.
    unstreamed_tokens: u64,
    short_tokens: u64,
    /// The work of all prefills that were ever sent, and of the unfinished ones.
    pub sent_work: f64,
    pub pending_work: f64,
    /// The open requests that are not streamed.
    unstreamed_requests: u64,
    /// A moving average of their uncached tokens.
    mean_unstreamed_tokens: f64,
    /// The tokens that were presumed done, and that the engine says still wait.
    overrun_tokens: u64,
    /// The unstreamed tokens sent since the engine last said that nothing waits.
    unconfirmed_tokens: u64,
    /// Whether the engine has no usable gauge of waiting requests. Nothing is then held on a presumption.
    no_queue_gauge: bool,
    learnt_rate: Option<f64>,
    /// Whether the gauge has raised, or lowered, the rate since the last request was sent. A long prefill
    /// shows in many readings, and is evidence only once.
    rate_was_raised: bool,
    rate_was_lowered: bool,
    raises_in_a_row: i32,
    /// The work done since the last [`Self::take_progress`], in tokens.
    progress: u64,
    /// The unstreamed requests whose prefills have ended since the last [`Self::drain_presumed`].
    presumed: Vec<Ticket>,
}

#[derive(Clone, Copy)]
struct Prefill {
    ticket: Ticket,
    tokens: u64,
    /// The tokens, each weighted by how many it attends to.
    work: f64,
    streams: bool,
    sender: Sender,
    sent_at: Duration,
}

/// A request at the moment when it is sent.
pub struct NewRequest {
    pub cached: u64,
    pub uncached: u64,
    pub sequences: u64,
    pub streams: bool,
    pub sender: Sender,
}

/// The replica that sent a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Local,
    /// Another replica. We hear of its requests too late, or all at once, to learn a rate from them.
    Peer(ReplicaId),
}

impl TargetLoad {
    /// Returns the uncached tokens that the engine has yet to prefill.
    pub fn pending(&self) -> u64 {
        self.streamed_tokens + self.unstreamed_tokens + self.short_tokens + self.overrun_tokens
    }

    /// Returns whether the target is within its prefill budget, and so can take another request now.
    pub fn is_open(&self) -> bool {
        let presumed_tokens =
            if self.no_queue_gauge { 0 } else { self.unstreamed_tokens + self.overrun_tokens };
        self.streamed_tokens + presumed_tokens <= self.budget()
    }

    fn budget(&self) -> u64 {
        ((self.rate() * BUDGET_SECONDS) as u64).clamp(PREFILL_BUDGET, MAX_BUDGET)
    }

    pub fn sent(&mut self, now: Duration, ticket: Ticket, request: NewRequest) {
        let NewRequest { uncached: tokens, sequences, streams, .. } = request;
        self.start_prefill(now, ticket, request);
        self.in_flight += 1;
        self.progress += SEQUENCE_TOKENS * sequences;
        if tokens > SHORT_PREFILL {
            self.rate_was_raised = false;
            self.rate_was_lowered = false;
        }
        if !streams {
            self.unstreamed_requests += 1;
            let window = self.unstreamed_requests.min(16) as f64;
            self.mean_unstreamed_tokens += (tokens as f64 - self.mean_unstreamed_tokens) / window;
            if tokens > SHORT_PREFILL {
                self.unconfirmed_tokens += tokens;
            }
        }
    }

    /// Counts a request's prompt as work.
    pub fn start_prefill(&mut self, now: Duration, ticket: Ticket, request: NewRequest) {
        let NewRequest { cached, uncached: tokens, streams, sender, .. } = request;
        if self.prefills.is_empty() {
            self.head_started_at = now;
        }
        let work = tokens as f64 * (1.0 + (cached + tokens / 2) as f64 / ATTENTION_PARITY);
        let prefill = Prefill { ticket, tokens, work, streams, sender, sent_at: now };
        *self.counter_for(&prefill) += tokens;
        self.sent_work += prefill.work;
        self.pending_work += prefill.work;
        self.prefills.push_back(prefill);
    }

    /// Ends the prefill of a request that has shown output, and those of the unstreamed requests before it.
    pub fn prefilled(&mut self, now: Duration, ticket: Ticket) {
        let Some(position) = self.position(ticket) else { return };
        let Prefill { tokens, work, streams, sender, sent_at, .. } = self.prefills[position];
        if sender == Sender::Local && tokens > if streams { SHORT_PREFILL } else { PREFILL_BUDGET / 2 } {
            let rate_since = |start: Duration| work / now.saturating_sub(start).as_secs_f64().max(1e-6);
            if !streams {
                // The whole reply took less time than we allowed for its prefill. The rate at most doubles,
                // because the cause may be a cache hit that we did not foresee.
                self.set_rate(rate_since(sent_at).clamp(self.rate(), 2.0 * self.rate()));
            } else if position == 0 {
                self.set_rate(1.0 / (0.9 / self.rate() + 0.1 / rate_since(self.head_started_at)));
            }
        }
        for earlier in (0..=position).rev() {
            if earlier == position || !self.prefills[earlier].streams {
                self.end_prefill(earlier, now);
            }
        }
    }

    /// Takes a request's prefill out, without learning anything of the engine's rate.
    pub fn cancel_prefill(&mut self, now: Duration, ticket: Ticket) {
        if let Some(position) = self.position(ticket) {
            self.remove(position, now);
        }
    }

    pub fn ended(&mut self, now: Duration, ticket: Ticket, streams: bool) {
        self.cancel_prefill(now, ticket);
        self.in_flight -= 1;
        if !streams {
            self.unstreamed_requests -= 1;
        }
        if self.unstreamed_requests == 0 {
            self.overrun_tokens = 0;
            self.unconfirmed_tokens = 0;
        }
    }

    /// Returns when the first prefill is presumed to end, or `None` if there is none or it is streamed.
    pub fn presumed_prefill_end(&self) -> Option<Duration> {
        let first = self.prefills.front().filter(|first| !first.streams)?;
        Some(self.head_started_at + Duration::from_secs_f64(first.work / self.rate()))
    }

    pub fn end_presumed_prefills(&mut self, now: Duration) {
        while let Some(end) = self.presumed_prefill_end()
            && end <= now
        {
            self.end_prefill(0, end);
        }
    }

    /// Returns when the engine's gauge of waiting requests is next worth reading, if at all.
    pub fn next_load_read(&self, last_read_at: Duration) -> Option<Duration> {
        let interval = Duration::from_secs_f64((PREFILL_BUDGET as f64 / self.rate()).clamp(0.02, 0.25));
        if self.unconfirmed_tokens > PREFILL_BUDGET || self.overrun_tokens > 0 {
            return Some(last_read_at + interval);
        }
        let (_, late_at) = self.blocking_stream()?;
        Some(late_at.max(last_read_at + interval))
    }

    /// Returns the stream that keeps other requests waiting, and the time at which it is late.
    fn blocking_stream(&self) -> Option<(Ticket, Duration)> {
        let first = self.prefills.front()?;
        if !first.streams || self.is_open() {
            return None;
        }
        let allowed = Duration::from_secs_f64((LATE_FACTOR * first.work / self.rate()).max(1.0));
        Some((first.ticket, self.head_started_at + allowed))
    }

    /// Corrects the presumptions by a reading of the engine's gauge.
    ///
    /// `waiting` is the engine's answer to the question asked at `asked_at`. `has_waiters` says whether
    /// requests wait for this backend at the gateway.
    pub fn report(&mut self, now: Duration, asked_at: Duration, waiting: Option<u64>, has_waiters: bool) {
        let held_on_presumption = has_waiters && self.unstreamed_tokens > self.budget();
        self.no_queue_gauge = waiting.is_none();
        self.overrun_tokens = 0;
        let Some(waiting) = waiting else { return };

        // A late stream may be waiting for an image or a grammar, while the engine has nothing to do.
        if waiting == 0
            && let Some((ticket, late_at)) = self.blocking_stream()
            && late_at <= asked_at
        {
            self.prefilled(now, ticket);
        }
        let arrived = self.prefills.partition_point(|prefill| prefill.sent_at + TRANSIT_TIME < asked_at);
        // Besides those that wait, one may be in the middle of its prefill. The rest are done.
        for _ in waiting.saturating_add(1)..arrived as u64 {
            if self.prefills.front().is_some_and(|first| !first.streams) {
                self.end_prefill(0, now);
            }
        }

        if waiting > 0 {
            self.raises_in_a_row = 0;
        }
        let wrongly_presumed =
            waiting.saturating_sub(self.prefills.len() as u64).min(self.unstreamed_requests);
        self.overrun_tokens = (wrongly_presumed as f64 * self.mean_unstreamed_tokens) as u64;
        if waiting == 0 {
            if held_on_presumption && !self.rate_was_raised {
                self.rate_was_raised = true;
                self.raises_in_a_row = (self.raises_in_a_row + 1).min(MAX_RAISES);
                self.set_rate(self.rate() * RATE_INCREASE.powi(self.raises_in_a_row));
            }
            self.unconfirmed_tokens = self.unstreamed_tokens;
        } else if wrongly_presumed > 0
            && (self.overrun_tokens <= self.budget() || !self.prefills.is_empty())
            && !self.rate_was_lowered
        {
            self.rate_was_lowered = true;
            self.set_rate(self.rate() * RATE_DECREASE);
        }
    }

    /// Returns the work done since the last call, as the queue counts it.
    pub fn take_progress(&mut self) -> u64 {
        std::mem::take(&mut self.progress)
    }

    /// Returns the unstreamed requests whose prefills have ended since the last call.
    pub fn drain_presumed(&mut self) -> impl Iterator<Item = Ticket> {
        self.presumed.drain(..)
    }

    fn end_prefill(&mut self, position: usize, now: Duration) {
        let Some(prefill) = self.remove(position, now) else { return };
        self.progress += prefill.tokens;
        if !prefill.streams {
            self.presumed.push(prefill.ticket);
        }
    }

    fn position(&self, ticket: Ticket) -> Option<usize> {
        self.prefills.iter().position(|prefill| prefill.ticket == ticket)
    }

    fn remove(&mut self, position: usize, now: Duration) -> Option<Prefill> {
        let prefill = self.prefills.remove(position)?;
        *self.counter_for(&prefill) -= prefill.tokens;
        self.pending_work -= prefill.work;
        if position == 0 {
            self.head_started_at = self.prefills.front().map_or(now, |next| next.sent_at.max(now));
        }
        Some(prefill)
    }

    fn counter_for(&mut self, prefill: &Prefill) -> &mut u64 {
        if prefill.tokens <= SHORT_PREFILL {
            &mut self.short_tokens
        } else if prefill.streams {
            &mut self.streamed_tokens
        } else {
            &mut self.unstreamed_tokens
        }
    }

    /// Returns the prefill rate, in work a second.
    pub fn rate(&self) -> f64 {
        self.learnt_rate.unwrap_or(INITIAL_RATE)
    }

    fn set_rate(&mut self, rate: f64) {
        self.learnt_rate = Some(rate.clamp(MIN_RATE, MAX_RATE));
    }
}
