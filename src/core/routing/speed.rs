//! How fast one target prefills and decodes. Only the ratios between targets are used.
//!
//! An engine does both at once, so a sample is a stretch of time and all the work done in it: the steps of decoding,
//! and the prefill of all requests. It counts for the kind of work that most of it was.

use std::time::Duration;

use crate::core::engine::EngineLoad;

/// One step of decoding takes about as long as the prefill of this many tokens, on any hardware.
pub const TOKENS_PER_STEP: f64 = 250.0;
/// A target counts as slower than another only beyond this factor, which equal engines reach by chance.
const TOLERANCE: f64 = 1.5;
/// A pace is forgotten after this long without a sample, so that a target that is avoided gets another try.
const MEMORY: Duration = Duration::from_secs(30);
/// A pace is known from so many samples on.
const MIN_SAMPLES: u32 = 3;
/// The weight of a new sample, once there are many.
const WEIGHT: f64 = 0.15;
/// No later sample counts as further from the estimate than this factor.
const MAX_SURPRISE: f64 = 3.0;
/// Less work than this, in steps, says more about the network than about the engine.
const MIN_WORK: f64 = 4.0;
/// A step may take twice as long with this many sequences in the batch, or with this many tokens in their contexts.
const DOUBLING_BATCH: f64 = 64.0;
const DOUBLING_CONTEXT: f64 = 100_000.0;
/// Between readings that lie further apart, the batch may have been anything.
const MAX_READING_GAP: Duration = Duration::from_secs(2);

pub struct Speed {
    /// A stretch that began earlier spans a restart or a pause.
    since: Duration,
    prefill: Option<Pace>,
    decode: Option<Pace>,
    last_reading: Option<(Duration, EngineLoad)>,
    /// Where the stretch that readings are measuring began, and its steps so far.
    stretch: Option<(Progress, f64)>,
}

/// A target's state at one moment.
#[derive(Clone, Copy)]
pub struct Progress {
    pub at: Duration,
    /// The prefill work that it has ever been sent, and the part of it that is not known to be done.
    pub sent_work: f64,
    pub pending_work: f64,
    /// Its open sequences, and the tokens of their prompts.
    pub batch: u64,
    pub context: u64,
}

/// A moving estimate of the time for one step's worth of work.
#[derive(Clone, Copy)]
pub struct Pace {
    seconds: f64,
    /// The factor by which the batch may have slowed the samples.
    burden: f64,
    samples: u32,
    sampled_at: Duration,
}

impl Speed {
    pub fn new(now: Duration) -> Self {
        Self { since: now, prefill: None, decode: None, last_reading: None, stretch: None }
    }

    pub fn prefill(&self, now: Duration) -> Option<Pace> {
        self.prefill.filter(|pace| pace.is_known(now))
    }

    pub fn decode(&self, now: Duration) -> Option<Pace> {
        self.decode.filter(|pace| pace.is_known(now))
    }

    /// Learns from the moments of one reply: its sending if that is of use, a stream's first token, and its end.
    pub fn measure_reply(
        &mut self,
        sent: Option<Progress>,
        first_token: Option<Progress>,
        end: Progress,
        tokens: u64,
    ) {
        if let (Some(sent), Some(first_token)) = (sent, first_token) {
            self.measure(sent, first_token, 1.0);
        }
        if let Some(from) = first_token.or(sent) {
            self.measure(from, end, tokens as f64);
        }
    }

    /// Learns from a stretch in which the engine was busy throughout, and made so many `steps`. Returns whether that
    /// was a sample. It is none if the work is too little, or too uncertain because prefills straddle its ends.
    fn measure(&mut self, from: Progress, to: Progress, steps: f64) -> bool {
        let done_by = |progress: Progress| progress.sent_work - progress.pending_work;
        let most = (to.sent_work - done_by(from)) / TOKENS_PER_STEP;
        let least = (done_by(to) - from.sent_work).max(0.0) / TOKENS_PER_STEP;
        if from.at < self.since || steps + least < MIN_WORK || steps + most > 2.0 * (steps + least) {
            return false;
        }
        let prefill = least.midpoint(most);
        let sample = Pace {
            seconds: (to.at.saturating_sub(from.at).as_secs_f64() / (steps + prefill)).max(1e-9),
            burden: from.burden().max(to.burden()),
            samples: 1,
            sampled_at: to.at,
        };
        let pace = if prefill > steps { &mut self.prefill } else { &mut self.decode };
        *pace = Some(pace.filter(|old| old.is_fresh(to.at)).map_or(sample, |old| old.with(sample)));
        true
    }

    /// Learns from the tokens generated between readings. That shows a slow engine before any reply has ended.
    pub fn report(&mut self, now: Progress, load: EngineLoad) {
        let new_steps = self.last_reading.replace((now.at, load)).and_then(|(then, before)| {
            let tokens = load.generated?.checked_sub(before.generated?)?;
            let was_busy = before.running > 0 && load.running > 0 && now.at < then + MAX_READING_GAP;
            was_busy.then(|| tokens as f64 / before.running.midpoint(load.running) as f64)
        });
        self.stretch = match (self.stretch, new_steps) {
            (Some((from, steps)), Some(new)) if !self.measure(from, now, steps + new) => {
                Some((from, steps + new))
            }
            _ => Some((now, 0.0)),
        };
    }
}

impl Progress {
    fn burden(self) -> f64 {
        1.0 + self.batch as f64 / DOUBLING_BATCH + self.context as f64 / DOUBLING_CONTEXT
    }
}

impl Pace {
    pub fn faster(self, other: Self) -> Self {
        if other.seconds < self.seconds { other } else { self }
    }

    /// Returns how many times slower than `fastest` this is, beyond chance and beyond what a larger batch explains.
    pub fn slowdown(self, fastest: Self) -> f64 {
        let ratio = self.seconds / fastest.seconds / (self.burden / fastest.burden).max(1.0);
        (ratio - (TOLERANCE - 1.0)).max(1.0)
    }

    fn is_known(self, now: Duration) -> bool {
        self.samples >= MIN_SAMPLES && self.is_fresh(now)
    }

    fn is_fresh(self, now: Duration) -> bool {
        now < self.sampled_at + MEMORY
    }

    fn with(self, sample: Self) -> Self {
        let samples = self.samples.saturating_add(1);
        let weight = WEIGHT.max(1.0 / f64::from(samples));
        let most = if self.samples < MIN_SAMPLES { f64::INFINITY } else { MAX_SURPRISE };
        let surprise = (sample.seconds / self.seconds).clamp(1.0 / most, most);
        Self {
            seconds: self.seconds * surprise.powf(weight),
            burden: self.burden + weight * (sample.burden - self.burden),
            samples,
            sampled_at: self.sampled_at.max(sample.sampled_at),
        }
    }
}
