//! The most sequences that an engine runs at once.
//!
//! SGLang and llama.cpp state it. vLLM shows it only by a *stall*: it decodes step after step with memory to spare, and
//! admits none of the sequences that wait.

use std::time::Duration;

use crate::core::engine::EngineLoad;

const STALL_STEPS: u64 = 16;
/// A stall must also outlast any prefill that could explain it: this time, and twice what those should take.
const STALL_TIME: Duration = Duration::from_millis(200);
/// Restrained requests cannot disprove a limit that is too low. And a stall may have had another cause, such as a wait
/// for an adapter's slot. So a limit is believed for this long for each place, as a wrong small one costs the most.
const TIME_PER_PLACE: Duration = Duration::from_secs(60);
const MAX_PLACES_COUNTED: u64 = 30;
/// One that has been seen twice is believed this many times as long.
const CONFIRMED_FACTOR: u32 = 16;

#[derive(Default)]
pub struct Places {
    pub stated: Option<u64>,
    /// The limit that a stall has shown, and until when it is believed.
    learnt: Option<(u64, Duration)>,
    most_running: u64,
    stall: Option<Stall>,
}

/// The first of a run of readings in which sequences waited, and no request has ended.
#[derive(Clone, Copy)]
struct Stall {
    running: u64,
    generated: u64,
    counts_from: Duration,
}

impl Places {
    pub fn get(&self, now: Duration) -> Option<u64> {
        // A stated limit may be the operator's, and out of date.
        let stated = self.stated.filter(|&places| places >= self.most_running);
        stated.or(self.learnt.filter(|&(_, until)| now < until).map(|(places, _)| places))
    }

    pub fn request_ended(&mut self) {
        self.stall = None;
    }

    pub fn report(&mut self, now: Duration, load: EngineLoad, prefill_time: Duration, may_lack_memory: bool) {
        let EngineLoad { running, waiting, generated, .. } = load;
        self.most_running = self.most_running.max(running);
        self.learnt.take_if(|(places, _)| running > *places);
        let may_be_at_limit = waiting > 0 && running > 0 && running == self.most_running && !may_lack_memory;
        let Some(generated) = generated.filter(|_| may_be_at_limit && self.get(now).is_none()) else {
            self.stall = None;
            return;
        };
        self.stall.take_if(|stall| stall.running != running);
        let counts_from = now + STALL_TIME + 2 * prefill_time;
        let stall = self.stall.get_or_insert(Stall { running, generated, counts_from });
        if now >= stall.counts_from && generated.saturating_sub(stall.generated) / running >= STALL_STEPS {
            let is_confirmed = self.learnt.is_some_and(|(places, _)| places == running);
            let time = TIME_PER_PLACE * running.min(MAX_PLACES_COUNTED) as u32;
            self.learnt = Some((running, now + if is_confirmed { CONFIRMED_FACTOR * time } else { time }));
        }
    }

    pub fn forget(&mut self) {
        *self = Self { stated: self.stated, ..Self::default() };
    }
}
