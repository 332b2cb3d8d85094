//! The part of one engine that a restrained tenant leaves free, so that others' requests can start at once.
//!
//! Order in our queue does not help a request that then finds the engine full of long replies. So a restrained request
//! is held while it would take the last places in the batch, or the last of the KV memory.

mod memory;
mod places;

use std::time::Duration;

pub use self::memory::Booking;
use self::memory::Memory;
use self::places::Places;
use crate::core::engine::EngineLoad;

const MAX_LEVEL: u8 = 3;
/// What each level of restraint leaves free: one place in so many, and this share of the memory.
const PLACES_PER_FREE_PLACE: u64 = 32;
const FREE_MEMORY: f64 = 0.04;
/// At most one place in so many is left free.
const MIN_PLACES_PER_FREE_PLACE: u64 = 4;
/// A reply of at most so many tokens gives its place back too soon to keep anybody waiting. Only a limit can
/// promise that: of a flood's replies the short ones end first, and would make the rest look brief too.
const BRIEF_OUTPUT: u64 = 32;
/// An engine that is at most this full takes any request, or one that is larger than the ceiling would never run.
const NEARLY_EMPTY: f64 = 0.125;

/// How much of an engine a request must leave free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Restraint {
    pub level: u8,
    /// Whether to leave a place even in a small batch, where that costs a large share of it.
    rounds_up: bool,
}

/// What a request would take of an engine.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub sequences: u64,
    /// The uncached tokens of its prompt, and the expected output of all its sequences.
    pub prompt: u64,
    pub output: u64,
    /// The most that each sequence may generate.
    pub max_output: Option<u64>,
}

/// What is open on an engine.
#[derive(Clone, Copy)]
pub struct Occupancy {
    pub sequences: u64,
    /// The tokens of the prompts. A prefix that several have counts once.
    pub prompts: u64,
    /// The time that their unfinished prefills should take.
    pub prefill_time: Duration,
}

/// The limits that an engine states, for one data-parallel rank.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Capacity {
    pub sequences: Option<u64>,
    pub kv_tokens: Option<u64>,
}

#[derive(Default)]
pub struct Headroom {
    places: Places,
    memory: Memory,
}

impl Restraint {
    pub const NONE: Self = Self { level: 0, rounds_up: false };

    pub fn new(level: u8, rounds_up: bool) -> Self {
        Self { level: level.min(MAX_LEVEL), rounds_up }
    }

    fn free_places(self, places: u64) -> u64 {
        let for_each_level = (places / PLACES_PER_FREE_PLACE).max(self.rounds_up.into());
        (u64::from(self.level) * for_each_level).min(places / MIN_PLACES_PER_FREE_PLACE)
    }
}

impl Headroom {
    pub fn set_capacity(&mut self, capacity: Capacity) {
        self.places.stated = capacity.sequences.filter(|&sequences| sequences > 0);
        self.memory.capacity = capacity.kv_tokens.filter(|&tokens| tokens > 0);
    }

    /// Returns the most sequences that the engine runs at once, if it has said or shown that.
    pub fn places(&self, now: Duration) -> Option<u64> {
        self.places.get(now)
    }

    pub fn admits(&self, now: Duration, open: Occupancy, request: Footprint, restraint: Restraint) -> bool {
        let has_place = self.places(now).is_none_or(|places| {
            request.max_output.is_some_and(|limit| limit <= BRIEF_OUTPUT)
                || open.sequences + request.sequences <= places - restraint.free_places(places)
                || request.sequences > 1 && open.sequences as f64 <= NEARLY_EMPTY * places as f64
        });
        let ceiling = 1.0 - FREE_MEMORY * f64::from(restraint.level);
        let has_memory = self.memory.peak_with(open.prompts + request.prompt + request.output) <= ceiling
            || self.memory.booked_share(open.prompts) <= NEARLY_EMPTY;
        has_place && has_memory
    }

    /// Counts a request as open, until its booking is passed to [`Self::ended`].
    pub fn sent(&mut self, request: Footprint) -> Booking {
        self.memory.book(request)
    }

    pub fn ended(&mut self, booking: Booking) {
        self.memory.release(booking);
        self.places.request_ended();
    }

    pub fn report(&mut self, now: Duration, open: Occupancy, load: EngineLoad) {
        self.memory.report(open.prompts, load.memory);
        let may_lack_memory = self.memory.may_be_full(open.prompts, load.memory);
        self.places.report(now, load, open.prefill_time, may_lack_memory);
    }

    /// Forgets what was learnt, since a restarted engine may have other limits.
    pub fn forget(&mut self) {
        self.places.forget();
        self.memory.forget();
    }
}
