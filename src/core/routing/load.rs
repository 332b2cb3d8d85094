//! The work that we have sent to one target, and how much of it is still prefill.
//!
//! A stream shows the end of its prefill by its first token. Another request shows nothing until
//! its reply ends, and counting it until then would leave the engine idle. So its prefill is
//! presumed to end at the engine's rate, and the engine's own count of waiting requests keeps that
//! rate honest in both directions.

use std::collections::VecDeque;
use std::time::Duration;

use super::Ticket;

/// Enough pending tokens to keep an engine busy until the next request reaches it.
pub const BUDGET: u64 = 4096;
/// So few uncached tokens delay nobody: such a request neither waits nor makes others wait.
pub const SHORT: u64 = 512;
/// After so many tokens, attention costs a token as much as all else does, in dense models of 8B to 32B.
const ATTENTION: f64 = 24_000.0;
/// In work a second: about 0.6 of the peak of an 8B model on one H100.
const FIRST_RATE: f64 = 25_000.0;
const MIN_RATE: f64 = 1000.0;
const MAX_RATE: f64 = 1e9;
/// How far one report moves the rate.
const FASTER: f64 = 1.05;
const SLOWER: f64 = 0.9;
/// A stream is late when its prefill has taken so many times as long as it should, and at least a second.
const LATE: f64 = 3.0;

#[derive(Default)]
pub struct Load {
    pub in_flight: u64,
    /// In the order of sending, which is the engines' order of work.
    prefills: VecDeque<Prefill>,
    /// When the first of them began.
    since: Duration,
    /// The tokens of those that are streamed, of the others, and of the short ones of either kind.
    watched: u64,
    presumed: u64,
    short: u64,
    /// Open requests that are not streamed, and the usual size of one.
    unseen: u64,
    usual: f64,
    /// Tokens that were presumed done, and that the engine says still wait.
    overrun: u64,
    /// Tokens presumed since the engine last said that nothing waits.
    unconfirmed: u64,
    /// The engine does not say how many wait, so nothing is held on a presumption.
    mute: bool,
    rate: Option<f64>,
    /// The rate has been raised, and lowered, since the last request. A long prefill is reported many
    /// times, and is evidence only once.
    moved: [bool; 2],
    /// Tokens prefilled since [`Self::take_progress`].
    progress: u64,
}

#[derive(Clone, Copy)]
struct Prefill {
    ticket: Ticket,
    tokens: u64,
    /// Its tokens, each weighed by how many it attends to.
    work: f64,
    streams: bool,
    /// We hear of another replica's too late, or all at once, to learn a rate from it.
    is_ours: bool,
    sent: Duration,
}

/// A request as it is sent.
pub struct Work {
    pub cached: u64,
    pub tokens: u64,
    pub streams: bool,
    pub is_ours: bool,
}

impl Load {
    /// Uncached tokens without a first token.
    pub fn pending(&self) -> u64 {
        self.watched + self.presumed + self.short + self.overrun
    }

    /// Whether it can use another request now.
    pub fn is_open(&self) -> bool {
        self.watched + if self.mute { 0 } else { self.presumed + self.overrun } <= BUDGET
    }

    pub fn sent(&mut self, now: Duration, ticket: Ticket, Work { cached, tokens, streams, is_ours }: Work) {
        if self.prefills.is_empty() {
            self.since = now;
        }
        let work = tokens as f64 * (1.0 + (cached + tokens / 2) as f64 / ATTENTION);
        let prefill = Prefill { ticket, tokens, work, streams, is_ours, sent: now };
        *self.sum_of(&prefill) += tokens;
        self.prefills.push_back(prefill);
        self.in_flight += 1;
        if tokens > SHORT {
            self.moved = [false; 2];
        }
        if !streams {
            self.unseen += 1;
            self.usual += (tokens as f64 - self.usual) / self.unseen.min(16) as f64;
            self.unconfirmed += if tokens > SHORT { tokens } else { 0 };
        }
    }

    /// The engine has shown output for this request, and so has prefilled those before it too.
    pub fn prefilled(&mut self, now: Duration, ticket: Ticket) {
        let Some(at) = self.position(ticket) else { return };
        let Prefill { tokens, work, streams, is_ours, sent, .. } = self.prefills[at];
        if is_ours && tokens > BUDGET / 2 {
            let rate = |since: Duration| work / now.saturating_sub(since).as_secs_f64().max(1e-6);
            match streams {
                true if at == 0 => self.set_rate(1.0 / (0.9 / self.rate() + 0.1 / rate(self.since))),
                // Its whole reply took less than we allowed for the prefill. That may be a hit that we did not foresee.
                false => self.set_rate(rate(sent).clamp(self.rate(), 2.0 * self.rate())),
                true => {}
            }
        }
        for earlier in (0..=at).rev() {
            if earlier == at || !self.prefills[earlier].streams {
                self.progress += self.remove(earlier, now);
            }
        }
    }

    pub fn ended(&mut self, now: Duration, ticket: Ticket, streams: bool) {
        if let Some(at) = self.position(ticket) {
            self.remove(at, now);
        }
        self.in_flight -= 1;
        self.unseen -= u64::from(!streams);
        if self.unseen == 0 {
            (self.overrun, self.unconfirmed) = (0, 0);
        }
    }

    /// When the first prefill is presumed to end, unless it will show that itself.
    pub fn due(&self) -> Option<Duration> {
        let first = self.prefills.front().filter(|first| !first.streams)?;
        Some(self.since + Duration::from_secs_f64(first.work / self.rate()))
    }

    pub fn presume(&mut self, now: Duration) {
        while let Some(due) = self.due().filter(|&due| due <= now) {
            self.progress += self.remove(0, due);
        }
    }

    /// When the engine's count of waiting requests is next worth reading, if it is at all.
    pub fn ask_at(&self, asked: Duration) -> Option<Duration> {
        let every = match self.mute {
            true => Duration::from_secs(5),
            false => Duration::from_secs_f64((BUDGET as f64 / self.rate()).clamp(0.02, 0.25)),
        };
        match self.unconfirmed > BUDGET || self.overrun > 0 {
            true => Some(asked + every),
            false => self.late().map(|(_, late)| late.max(asked + every)),
        }
    }

    /// The stream that keeps others waiting, and when it will be late.
    fn late(&self) -> Option<(Ticket, Duration)> {
        let first = self.prefills.front().filter(|first| first.streams && !self.is_open())?;
        Some((first.ticket, self.since + Duration::from_secs_f64((LATE * first.work / self.rate()).max(1.0))))
    }

    /// `waiting` is the engine's answer to a question of the time `asked`. `holding` says that requests wait for it here.
    pub fn report(&mut self, now: Duration, asked: Duration, waiting: Option<u64>, holding: bool) {
        // More than we sent: the queue is other people's, and says nothing about ours.
        let waiting = waiting.filter(|&waiting| waiting <= self.in_flight);
        (self.mute, self.overrun) = (waiting.is_none(), 0);
        let Some(waiting) = waiting else { return };
        // It may be waiting for an image or a grammar, while the engine has nothing to do.
        if let Some((ticket, _)) = self.late().filter(|&(_, late)| waiting == 0 && late <= asked) {
            self.prefilled(now, ticket);
        }
        // Those sent just before the question may not have reached its scheduler.
        let known = self.prefills.partition_point(|prefill| prefill.sent + Duration::from_millis(20) < asked);
        // One more than wait may be in the middle of its prefill.
        for _ in waiting.saturating_add(1)..known as u64 {
            if self.prefills.front().is_some_and(|first| !first.streams) {
                self.progress += self.remove(0, now);
            }
        }
        let missed = waiting.saturating_sub(self.prefills.len() as u64).min(self.unseen);
        self.overrun = (missed as f64 * self.usual) as u64;
        match (waiting, missed) {
            (0, _) if holding && self.presumed > BUDGET => self.move_rate(FASTER),
            (_, 1..) if self.overrun <= BUDGET || !self.prefills.is_empty() => self.move_rate(SLOWER),
            _ => {}
        }
        if waiting == 0 {
            self.unconfirmed = self.presumed;
        }
    }

    pub fn take_progress(&mut self) -> u64 {
        std::mem::take(&mut self.progress)
    }

    fn position(&self, ticket: Ticket) -> Option<usize> {
        self.prefills.iter().position(|prefill| prefill.ticket == ticket)
    }

    /// Returns its tokens.
    fn remove(&mut self, at: usize, now: Duration) -> u64 {
        let Some(prefill) = self.prefills.remove(at) else { return 0 };
        *self.sum_of(&prefill) -= prefill.tokens;
        if at == 0 {
            self.since = self.prefills.front().map_or(now, |next| next.sent.max(now));
        }
        prefill.tokens
    }

    fn sum_of(&mut self, prefill: &Prefill) -> &mut u64 {
        match prefill {
            Prefill { tokens: ..=SHORT, .. } => &mut self.short,
            Prefill { streams: true, .. } => &mut self.watched,
            _ => &mut self.presumed,
        }
    }

    fn rate(&self) -> f64 {
        self.rate.unwrap_or(FIRST_RATE)
    }

    fn move_rate(&mut self, factor: f64) {
        if !std::mem::replace(&mut self.moved[usize::from(factor < 1.0)], true) {
            self.set_rate(self.rate() * factor);
        }
    }

    fn set_rate(&mut self, rate: f64) {
        self.rate = Some(rate.clamp(MIN_RATE, MAX_RATE));
    }
}
