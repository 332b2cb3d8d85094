//! Which requests one target may be sent at this moment.
//!
//! Replicas hear of a free place some milliseconds apart, and each would fill it. So those that have requests waiting
//! take turns, in the order of their ids. The others leave the place alone for long enough to hear that it is taken.

use std::time::Duration;

use super::ReplicaId;

/// A request with at most this many uncached tokens delays nobody's prefill, so it waits only for room.
pub const SHORT_PREFILL: u64 = 512;
/// The time that a replica has to hear of a free place, fill it, and be heard.
const TURN: Duration = Duration::from_millis(30);
/// A place is never left empty for more turns than this.
const MAX_TURNS: usize = 4;

/// What a target takes, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Opening {
    /// It has no room for another sequence.
    Closed,
    /// It has room, and is busy prefilling.
    Short,
    Open,
}

pub struct Gate {
    /// What the target's load allows.
    by_load: Opening,
    yielding: Option<Yielding>,
    /// The replica whose turn it was last.
    last_sender: ReplicaId,
    /// Whether anybody has sent since the gate last opened.
    was_used: bool,
}

/// A place that has come free while it is another replica's turn.
#[derive(Clone, Copy)]
struct Yielding {
    /// What the target took before, which we keep to.
    opening: Opening,
    since: Duration,
    until: Duration,
    /// The turns begin after this replica.
    after: ReplicaId,
}

impl Opening {
    /// Returns whether a request with so many uncached `tokens` may go.
    pub fn admits(self, tokens: u64) -> bool {
        self == Self::Open || self == Self::Short && tokens <= SHORT_PREFILL
    }
}

impl Gate {
    pub fn new() -> Self {
        Self { by_load: Opening::Open, yielding: None, last_sender: ReplicaId::default(), was_used: false }
    }

    pub fn opening(&self) -> Opening {
        self.yielding.map_or(self.by_load, |yielding| yielding.opening)
    }

    pub fn yields_until(&self) -> Option<Duration> {
        self.yielding.map(|yielding| yielding.until)
    }

    pub fn sent_by(&mut self, replica: ReplicaId) {
        // Replicas that have sent at once see that in different orders, and must still agree on the next turn.
        self.last_sender = if self.was_used { self.last_sender.max(replica) } else { replica };
        self.was_used = true;
    }

    /// Follows a change of the load or of the rivals. `rivals` are the other replicas that have requests waiting for this target.
    pub fn update(&mut self, now: Duration, by_load: Opening, own: ReplicaId, rivals: &[ReplicaId]) {
        if by_load > self.by_load {
            self.was_used = false;
            self.yielding.get_or_insert(Yielding {
                opening: self.by_load,
                since: now,
                until: now,
                after: self.last_sender,
            });
        }
        if let Some(yielding) = &mut self.yielding {
            let place = |replica| (replica <= yielding.after, replica);
            let turns = rivals.iter().filter(|&&rival| place(rival) < place(own)).count().min(MAX_TURNS);
            yielding.until = yielding.since + TURN * turns as u32;
        }
        self.yielding.take_if(|yielding| yielding.until <= now || by_load <= yielding.opening);
        self.by_load = by_load;
    }
}
