//! Sets an engine's own counters against what we sent it.
//!
//! Each request of ours comes with an allowance: the most that it can add to the engine's count of
//! finished requests. What the engine counts beyond all allowances came from someone else. An
//! allowance that goes unused, as after a hang-up, lapses soon after its request ends, so that it
//! cannot hide a stranger later.

use std::collections::VecDeque;
use std::time::Duration;

use crate::core::engine::{EngineCounters, EngineFamily};

/// An engine may count a request a little after we have seen its end.
const LAG: Duration = Duration::from_secs(5);
/// Another replica may take this long to tell us of a request: a new one speaks only after its first looks.
const HEARSAY: Duration = Duration::from_secs(20);
const BYPASS_STANDS: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct BypassLedger {
    granted: u64,
    /// The allowances of requests that have ended.
    ended: u64,
    /// Allowances that are used up or have lapsed.
    spent: u64,
    /// What `ended` was at some time, to lapse after [`LAG`].
    lapsing: (Duration, u64),
    /// The last value of each counter since the engine started.
    last: EngineCounters,
    /// The last of each in any life of the engine.
    ever: EngineCounters,
    gone: Vec<&'static str>,
    /// Since the engine started, it has answered a request of ours.
    served: bool,
    /// Where other replicas tell us of their requests: until when we may have missed some.
    unheard: Option<Duration>,
    /// Readings that wait for their word. Looks are at least 50 ms apart, so these are few.
    unjudged: VecDeque<Reading>,
    /// How many came from elsewhere, and when the last did.
    strangers: Option<(u64, Duration)>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Duration,
    /// Since the reading before.
    counted: u64,
    ended: u64,
}

impl BypassLedger {
    pub fn set_unheard(&mut self, until: Option<Duration>) {
        self.unheard = until;
    }

    pub fn sent(&mut self, allowance: u64) {
        self.granted += allowance;
    }

    pub fn ended(&mut self, allowance: u64) {
        self.ended += allowance;
    }

    pub fn answered(&mut self) {
        self.served = true;
    }

    /// Only a restart makes a counter fall.
    pub fn fell(&self, read: EngineCounters) -> bool {
        read.requests.zip(self.last.requests).is_some_and(|(now, then)| now < then)
            || read.cache.zip(self.last.cache).is_some_and(|(now, then)| now.0 < then.0)
    }

    /// Returns what the cache's queries and hits have grown by.
    pub fn read(
        &mut self,
        now: Duration,
        read: EngineCounters,
        family: EngineFamily,
        restarted: bool,
    ) -> Option<(u64, u64)> {
        if restarted || self.fell(read) {
            (self.last, self.served) = (EngineCounters::default(), false);
        }
        self.strangers = self.strangers.filter(|&(_, last)| now < last + BYPASS_STANDS);
        // Its first count is no traffic around us: it holds SGLang's own warm-up.
        // Without a count nothing lapses, for the next one will hold those requests.
        if let Some(requests) = read.requests {
            let counted = requests - self.last.requests.unwrap_or(requests);
            self.unjudged.push_back(Reading { at: now, counted, ended: self.ended });
        }
        let wait = self.unheard.map_or(Duration::ZERO, |_| HEARSAY);
        while let Some(reading) = self.unjudged.pop_front_if(|reading| reading.at + wait <= now) {
            self.spend(reading);
        }
        let (queries, hits) = self.last.cache.unwrap_or_default();
        let or = |newer: EngineCounters, older: EngineCounters| EngineCounters {
            cache: newer.cache.or(older.cache),
            requests: newer.requests.or(older.requests),
        };
        let due = self.served || !EngineCounters::are_lazy(family);
        self.gone = if due { read.gone_since(self.ever, family) } else { Vec::new() };
        (self.last, self.ever) = (or(read, self.last), or(read, self.ever));
        read.cache.map(|now| (now.0 - queries, now.1.saturating_sub(hits)))
    }

    fn spend(&mut self, Reading { at: now, counted, ended }: Reading) {
        let beyond = self.spent.saturating_add(counted).saturating_sub(self.granted);
        self.spent = self.spent.saturating_add(counted).min(self.granted);
        if now >= self.lapsing.0 + LAG {
            self.spent = self.spent.max(self.lapsing.1);
            self.lapsing = (now, ended);
        }
        if beyond > 0 && self.unheard.is_none_or(|until| now > until) {
            self.strangers = Some((self.strangers.map_or(0, |(count, _)| count).saturating_add(beyond), now));
        }
    }

    /// Whether the engine has a count of requests for us to read.
    pub fn sees_requests(&self) -> bool {
        self.last.requests.is_some()
    }

    pub fn bypass(&self) -> Option<String> {
        let (count, _) = self.strangers?;
        Some(format!(
            "all its traffic is meant to pass this gateway, and at least {count} requests did not, so no rule held for them: \
             close its port to others, or if other replicas use it, give them all one [share] or set the pool's shared = true"
        ))
    }

    pub fn metric_gone(&self) -> Option<String> {
        let names = Some(self.gone.join(" and ")).filter(|names| !names.is_empty())?;
        Some(format!(
            "its /metrics had {names} and no longer does: check its flags, and run `tokenweir lint` on your dashboards"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(ledger: &mut BypassLedger, second: u64, requests: u64) -> Option<u64> {
        ledger.read(
            Duration::from_secs(second),
            EngineCounters { cache: None, requests: Some(requests) },
            EngineFamily::Vllm,
            second == 0,
        );
        ledger.strangers.map(|(count, _)| count)
    }

    #[test]
    fn only_what_outgrows_our_own_requests_is_a_bypass_and_it_clears() {
        let mut ledger = BypassLedger::default();
        assert_eq!(read(&mut ledger, 0, 1000), None);
        ledger.sent(4);
        assert_eq!(read(&mut ledger, 60, 1002), None);
        ledger.ended(4);
        assert_eq!(
            [read(&mut ledger, 61, 1004), read(&mut ledger, 62, 1007), read(&mut ledger, 400, 1007)],
            [None, Some(3), None]
        );
    }

    #[test]
    fn another_replica_has_time_to_speak_and_none_is_blamed_while_we_cannot_hear() {
        for (told, unheard, strangers) in [(3, 0, None), (2, 0, Some(1)), (0, 12, None)] {
            let mut ledger = BypassLedger::default();
            ledger.set_unheard(Some(Duration::ZERO));
            assert_eq!(
                [read(&mut ledger, 0, 0), read(&mut ledger, 10, 3), read(&mut ledger, 25, 3)],
                [None; 3]
            );
            ledger.sent(told);
            ledger.ended(told);
            ledger.set_unheard(Some(Duration::from_secs(unheard)));
            assert_eq!(read(&mut ledger, 30, 3), strangers);
        }
    }

    #[test]
    fn hang_ups_cannot_hide_a_stranger_later() {
        let mut ledger = BypassLedger::default();
        read(&mut ledger, 0, 0);
        ledger.sent(500);
        ledger.ended(500);
        assert_eq!(
            [read(&mut ledger, 5, 0), read(&mut ledger, 10, 0), read(&mut ledger, 15, 1)],
            [None, None, Some(1)]
        );
    }

    #[test]
    fn neither_a_warm_up_nor_our_requests_during_a_gap_in_the_counts_are_strangers() {
        let mut ledger = BypassLedger::default();
        let mut at = |second, sent, requests| {
            ledger.sent(sent);
            ledger.ended(sent);
            ledger.read(
                Duration::from_secs(second),
                EngineCounters { cache: None, requests },
                EngineFamily::Sglang,
                false,
            );
            ledger.bypass().is_some()
        };
        let readings = [
            (0, 0, None),
            (5, 0, Some(1)),
            (10, 9, None),
            (20, 0, None),
            (30, 0, Some(10)),
            (35, 0, Some(11)),
        ];
        assert_eq!(
            readings.map(|(second, sent, requests)| at(second, sent, requests)),
            [false, false, false, false, false, true]
        );
    }

    #[test]
    fn counters_survive_restarts_seen_and_unseen() {
        let mut ledger = BypassLedger::default();
        let mut grown = |cache, restarted| {
            ledger.read(
                Duration::ZERO,
                EngineCounters { cache, requests: None },
                EngineFamily::Vllm,
                restarted,
            )
        };
        let readings = [
            (Some((100, 40)), true),
            (Some((150, 50)), false),
            (None, false),
            (Some((160, 50)), false),
            (Some((20, 5)), false),
            (Some((30, 0)), true),
        ];
        assert_eq!(
            readings.map(|(cache, restarted)| grown(cache, restarted)),
            [Some((100, 40)), Some((50, 10)), None, Some((10, 0)), Some((20, 5)), Some((30, 0))]
        );
    }

    #[test]
    fn a_lazy_counter_is_gone_only_once_it_is_due() {
        let mut ledger = BypassLedger::default();
        ledger.read(
            Duration::ZERO,
            EngineCounters { cache: None, requests: Some(1) },
            EngineFamily::Sglang,
            true,
        );
        ledger.read(Duration::ZERO, EngineCounters::default(), EngineFamily::Sglang, true);
        assert_eq!(ledger.metric_gone(), None);
        ledger.answered();
        ledger.read(Duration::ZERO, EngineCounters::default(), EngineFamily::Sglang, false);
        assert!(ledger.metric_gone().unwrap().contains("sglang:num_requests_total"));
    }
}
