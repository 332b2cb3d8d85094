//! How many sequences one target has room for.
//!
//! No engine states that: it depends on a limit that no metric shows, and on the KV memory that the requests take.
//! So it is found as TCP finds a window. We keep open what the engine has taken into its batch, and a *margin* more.
//! While the engine's own queue stays empty the margin doubles. Once sequences wait there, it shrinks to the few
//! that refill the batch while the next ones are on their way.

use std::time::Duration;

use super::event_rate::EventRate;
use crate::core::engine::EngineLoad;

const INITIAL_MARGIN: u64 = 8;
/// A full engine is left this many waiting sequences, and as many more as it finishes in [`REFILL_TIME`].
const MIN_MARGIN: u64 = 2;
/// It is several times what a request takes to reach the engine, because sequences often end together.
const REFILL_TIME: Duration = Duration::from_millis(200);
/// Gauges change only between an engine's steps. What they have not shown after this long is not in its queue.
const GAUGE_LAG: Duration = Duration::from_secs(2);

/// The last room stands for this long while readings fail, or one bad reading would send the whole queue there.
const BLIND_TIME: Duration = Duration::from_secs(5);

/// How long a call to [`Room::be_cautious`] holds.
const CAUTIOUS_TIME: Duration = Duration::from_secs(10);

/// The time between readings of the gauges: while a reading may let requests go, while sequences may be waiting in
/// the engine, and otherwise.
const PROBING_INTERVAL: Duration = Duration::from_millis(20);
const WATCHING_INTERVAL: Duration = Duration::from_millis(250);
const RESTING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Room {
    /// The sequences that we and the other replicas have open there.
    open: u64,
    /// The open requests that have more than one sequence.
    batches: u64,
    /// The open requests that have shown output. The engine has taken at least so many sequences.
    started: u64,
    /// How many of the open sequences the engine had taken into its batch at the last reading.
    taken: u64,
    /// The most that it has ever run at once.
    most_running: u64,
    margin: u64,
    state: RoomState,
    /// When the first of an unbroken run of open requests was sent, and when the last was.
    busy_since: Duration,
    last_sent_at: Duration,
    /// The sequences that have ended since the last reading, and those of them that were served.
    ended_since_reading: u64,
    served_since_reading: u64,
    /// The sequences that the gauges last showed afresh, and those that have been sent since.
    shown: u64,
    sent_since_shown: u64,
    /// Since when readings have failed, or shown other clients' queue.
    blind_since: Option<Duration>,
    has_been_full: bool,
    /// Until when the margin grows by small steps.
    cautious_until: Duration,
    /// The time to the next reading while there is no space. Each costs the engine some milliseconds of CPU.
    backoff: Duration,
    /// The time of the last reading.
    read_at: Option<Duration>,
    served: EventRate,
}

#[derive(Clone, Copy, PartialEq)]
enum RoomState {
    /// Nothing waited in the engine at the last reading, or there has been none.
    Spare,
    /// Sequences waited in the engine.
    Full,
    /// The engine has no gauges, or they show other clients' queue. Nothing is then held for room.
    Unknown,
}

impl Room {
    pub fn new(now: Duration) -> Self {
        Self {
            open: 0,
            batches: 0,
            started: 0,
            taken: 0,
            most_running: 0,
            margin: INITIAL_MARGIN,
            state: RoomState::Spare,
            busy_since: now,
            last_sent_at: now,
            ended_since_reading: 0,
            served_since_reading: 0,
            shown: 0,
            sent_since_shown: 0,
            blind_since: None,
            has_been_full: false,
            cautious_until: Duration::ZERO,
            backoff: PROBING_INTERVAL,
            read_at: None,
            served: EventRate::new(now),
        }
    }

    pub fn open(&self) -> u64 {
        self.open
    }

    /// Returns whether another request may be sent, however many sequences it has.
    pub fn has_space(&self) -> bool {
        self.state == RoomState::Unknown || self.open < self.limit()
    }

    /// Returns whether there is no space, and the engine itself has shown that.
    pub fn is_full(&self) -> bool {
        self.state == RoomState::Full && !self.has_space()
    }

    /// Returns the most sequences that we keep open there, if there is such a limit.
    pub fn known_limit(&self) -> Option<u64> {
        (!self.is_unknown()).then(|| self.limit())
    }

    pub fn is_unknown(&self) -> bool {
        self.state == RoomState::Unknown
    }

    /// Returns whether sequences waited in the engine at the last reading.
    pub fn has_backlog(&self) -> bool {
        self.state == RoomState::Full
    }

    /// Returns whether the engine has no space so far, and has never yet shown where its room ends.
    pub fn is_unexplored(&self) -> bool {
        self.state == RoomState::Spare && !self.has_space() && !self.has_been_full
    }

    /// Returns the seconds until a request could start there, with so many sequences `ahead` of it at the gateway.
    pub fn expected_wait(&self, now: Duration, ahead: u64) -> f64 {
        let to_end = (self.open + ahead + 1).saturating_sub(self.taken.max(self.started));
        to_end as f64 / self.served.per_second(now).max(1.0)
    }

    pub fn sent(&mut self, now: Duration, sequences: u64) {
        if sequences == 0 {
            return;
        }
        if self.open == 0 {
            self.busy_since = now;
        }
        self.open += sequences;
        self.batches += u64::from(sequences > 1);
        self.sent_since_shown += sequences;
        self.last_sent_at = now;
    }

    /// Seeks the engine's limit by small steps for a while, because what is sent past it will wait there ahead of
    /// requests that should go first.
    pub fn be_cautious(&mut self, now: Duration) {
        self.cautious_until = now + CAUTIOUS_TIME;
    }

    pub fn request_started(&mut self) {
        self.started += 1;
    }

    pub fn ended(&mut self, now: Duration, sequences: u64, has_started: bool, was_served: bool) {
        self.open -= sequences;
        self.batches -= u64::from(sequences > 1);
        self.started -= u64::from(has_started);
        self.ended_since_reading += sequences;
        if was_served {
            self.served.add(now, sequences);
            self.served_since_reading += sequences;
        }
        if self.open == 0 && self.state == RoomState::Full {
            self.state = RoomState::Spare;
            self.backoff = PROBING_INTERVAL;
            self.taken = self.most_running;
        }
    }

    /// Forgets what was learnt, since a restarted engine may have other limits.
    pub fn forget(&mut self, now: Duration) {
        *self = Self { open: self.open, batches: self.batches, started: self.started, ..Self::new(now) };
    }

    /// Returns when the gauges are next worth reading, if at all. A lone request that ends soon needs no reading.
    pub fn next_reading(&self, last_read_at: Duration) -> Option<Duration> {
        if !self.has_space() {
            return Some(last_read_at + self.backoff);
        }
        let interval = if self.open > self.started { WATCHING_INTERVAL } else { RESTING_INTERVAL };
        (self.open > 0).then(|| last_read_at.max(self.busy_since) + interval)
    }

    /// Returns whether a reading shows more waiting than we have sent. That queue is other clients'.
    pub fn is_others_queue(&self, load: EngineLoad) -> bool {
        load.waiting > self.open + self.ended_since_reading
    }

    pub fn report_no_gauges(&mut self) {
        self.state = RoomState::Unknown;
    }

    pub fn report_failure(&mut self, now: Duration) {
        if now >= *self.blind_since.get_or_insert(now) + BLIND_TIME {
            self.state = RoomState::Unknown;
        }
    }

    pub fn report(&mut self, now: Duration, load: EngineLoad) {
        let is_others_queue = self.is_others_queue(load);
        let is_lagging = self.gauges_lag_our_sends(now, load);
        self.ended_since_reading = 0;
        let served = std::mem::take(&mut self.served_since_reading);
        let since_reading = now.saturating_sub(self.read_at.replace(now).unwrap_or(self.busy_since));
        self.backoff = self.backoff_after(now, load, is_lagging);
        if is_others_queue {
            // Waiting for that queue to empty would starve our requests, so we wait only for a while.
            self.state = RoomState::Full;
            return self.report_failure(now);
        }
        self.blind_since = None;
        let EngineLoad { running, waiting, .. } = load;
        let was_at_limit = self.open >= self.limit();
        self.most_running = self.most_running.max(running.min(self.open));
        let taken = if is_lagging {
            self.taken.max(running).min(self.open.saturating_sub(waiting))
        } else {
            self.shown = running.saturating_add(waiting);
            self.sent_since_shown = 0;
            self.open.saturating_sub(waiting)
        };
        // The moving rate is slow to rise after a quiet time.
        let latest_rate = served as f64 / since_reading.max(WATCHING_INTERVAL).as_secs_f64();
        let rate = self.served.per_second(now).max(latest_rate);
        let least_margin = MIN_MARGIN + (rate * REFILL_TIME.as_secs_f64()) as u64;
        if waiting > 0 {
            self.state = RoomState::Full;
            self.has_been_full = true;
            self.taken = taken;
            self.margin = least_margin;
            return;
        }
        self.state = RoomState::Spare;
        if !was_at_limit && taken + self.margin < self.taken {
            // Demand has fallen, so the next burst may have what the engine has taken before.
            self.taken = self.most_running;
        } else if was_at_limit && !is_lagging {
            let most = if now < self.cautious_until {
                INITIAL_MARGIN.max(taken / 4)
            } else {
                2 * taken + INITIAL_MARGIN
            };
            self.margin = (2 * self.margin).min(most);
        }
        self.taken = self.taken.max(taken);
        self.margin = self.margin.max(least_margin);
    }

    /// Returns whether the sequences that we sent last may be in the engine, and in neither gauge yet. Others that are
    /// missing from the gauges have ended, while their requests stay open for other sequences or for a slow client.
    fn gauges_lag_our_sends(&self, now: Duration, load: EngineLoad) -> bool {
        let shown = load.running.saturating_add(load.waiting);
        self.sent_since_shown > 0
            && now < self.last_sent_at + GAUGE_LAG
            && self.served_since_reading == 0
            && shown.max(self.started) < self.open
            && (shown == self.shown || shown < self.sent_since_shown)
    }

    fn backoff_after(&self, now: Duration, load: EngineLoad, is_lagging: bool) -> Duration {
        if load.waiting == 0 && !is_lagging {
            return PROBING_INTERVAL;
        }
        // At its limit on sequences, an engine has room only when a request ends, which we see without a reading.
        let is_at_limit = self.has_been_full
            && now >= self.cautious_until
            && self.batches == 0
            && load.waiting > 0
            && load.running.abs_diff(self.most_running) <= 1;
        // Otherwise, those that wait may only have arrived in the middle of a step.
        if is_at_limit { RESTING_INTERVAL } else { (2 * self.backoff).min(WATCHING_INTERVAL) }
    }

    fn limit(&self) -> u64 {
        self.taken.max(self.started) + self.margin
    }
}
