//! Detects requests that bypass the gateway, by comparing an engine's own counters with what we sent it.
//!
//! Each of our requests comes with an *allowance*: the most that it can add to the engine's count of
//! finished requests. What the engine counts beyond all allowances came from someone else. An allowance
//! that goes unused, as after a hang-up, expires soon after its request ends, so that it cannot hide a
//! bypass later.

use std::collections::VecDeque;
use std::time::Duration;

use crate::core::engine::{EngineCounters, EngineFamily};

/// The longest that an engine takes to count a request after we have seen its end.
const COUNTING_LAG: Duration = Duration::from_secs(5);
/// The longest that another replica takes to tell us of a request. A new one waits for its first inspections.
const PEER_REPORT_LAG: Duration = Duration::from_secs(20);
/// The time for which a bypass is still reported after the last such request.
const FINDING_LIFETIME: Duration = Duration::from_secs(300);

/// The allowances of our requests to one backend, set against that backend's counters.
///
/// Each request calls [`Self::sent`] before the engine can count it, and [`Self::ended`] once, with the same
/// allowance. Each inspection calls [`Self::add_reading`], which is the only place where a finding arises or clears.
/// All times count from the gateway's start.
#[derive(Default)]
pub struct BypassLedger {
    /// The allowances of all requests that were sent.
    granted: u64,
    /// The allowances of requests that have ended.
    ended: u64,
    /// The allowances that are used up or have expired.
    spent: u64,
    expiring: ExpiringAllowances,
    /// The last value of each counter since the engine started.
    last: EngineCounters,
    /// The last value of each counter, even from before a restart.
    last_ever: EngineCounters,
    /// The names of the counters that the engine once had and now lacks.
    gone: Vec<&'static str>,
    /// Whether the engine has answered a request of ours since it started.
    has_answered: bool,
    /// The time until which we may have missed other replicas' requests. It is `None` if no replicas share state.
    peers_unsynced_until: Option<Duration>,
    /// The readings that wait for other replicas to report. Inspections are at least 50 ms apart, so they are few.
    pending_readings: VecDeque<CounterReading>,
    bypassed: Option<BypassedRequests>,
}

/// What [`BypassLedger::ended`] was at some time. Those allowances expire [`COUNTING_LAG`] after it.
#[derive(Default)]
struct ExpiringAllowances {
    noted_at: Duration,
    ended: u64,
}

#[derive(Clone, Copy)]
struct BypassedRequests {
    count: u64,
    last_at: Duration,
}

#[derive(Clone, Copy)]
struct CounterReading {
    at: Duration,
    /// The requests that the engine has counted since the reading before.
    counted: u64,
    /// The allowances of the requests that had ended by then.
    ended: u64,
}

impl BypassLedger {
    /// Sets the time until which other replicas' requests may have gone unreported. `None` means that no replicas
    /// share state.
    pub fn set_peers_unsynced_until(&mut self, until: Option<Duration>) {
        self.peers_unsynced_until = until;
    }

    /// Adds the allowance of a request that is sent.
    pub fn sent(&mut self, allowance: u64) {
        self.granted += allowance;
    }

    /// Notes that the request with this allowance has ended.
    pub fn ended(&mut self, allowance: u64) {
        self.ended += allowance;
    }

    /// Notes that the engine has answered a request, after which even its lazy counters must exist.
    pub fn answered(&mut self) {
        self.has_answered = true;
    }

    /// Returns whether a counter is lower than before, which only a restart causes.
    pub fn counters_fell(&self, read: EngineCounters) -> bool {
        read.requests.zip(self.last.requests).is_some_and(|(now, then)| now < then)
            || read.cache.zip(self.last.cache).is_some_and(|(now, then)| now.0 < then.0)
    }

    /// Takes in a reading of the counters, and returns by how much the cache's queries and hits have grown.
    pub fn add_reading(
        &mut self,
        now: Duration,
        read: EngineCounters,
        family: EngineFamily,
        restarted: bool,
    ) -> Option<(u64, u64)> {
        if restarted || self.counters_fell(read) {
            self.last = EngineCounters::default();
            self.has_answered = false;
        }
        if self.bypassed.is_some_and(|bypassed| now >= bypassed.last_at + FINDING_LIFETIME) {
            self.bypassed = None;
        }
        // The first count is only a baseline, because it includes SGLang's own warm-up.
        // Without a count no allowance expires, because the next count will include those requests.
        if let Some(requests) = read.requests {
            let counted = requests - self.last.requests.unwrap_or(requests);
            self.pending_readings.push_back(CounterReading { at: now, counted, ended: self.ended });
        }
        let wait = if self.peers_unsynced_until.is_some() { PEER_REPORT_LAG } else { Duration::ZERO };
        while let Some(reading) = self.pending_readings.pop_front_if(|reading| reading.at + wait <= now) {
            self.spend(reading);
        }
        let (queries, hits) = self.last.cache.unwrap_or_default();
        let newest = |newer: EngineCounters, older: EngineCounters| EngineCounters {
            cache: newer.cache.or(older.cache),
            requests: newer.requests.or(older.requests),
        };
        let must_have_series = self.has_answered || !EngineCounters::are_lazy(family);
        self.gone = if must_have_series { read.gone_since(self.last_ever, family) } else { Vec::new() };
        self.last = newest(read, self.last);
        self.last_ever = newest(read, self.last_ever);
        read.cache.map(|(new_queries, new_hits)| (new_queries - queries, new_hits.saturating_sub(hits)))
    }

    /// Sets the requests of one reading against the allowances, and counts the excess as a bypass.
    fn spend(&mut self, reading: CounterReading) {
        let CounterReading { at: now, counted, ended } = reading;
        let excess = self.spent.saturating_add(counted).saturating_sub(self.granted);
        self.spent = self.spent.saturating_add(counted).min(self.granted);
        if now >= self.expiring.noted_at + COUNTING_LAG {
            self.spent = self.spent.max(self.expiring.ended);
            self.expiring = ExpiringAllowances { noted_at: now, ended };
        }
        if excess > 0 && self.peers_unsynced_until.is_none_or(|until| now > until) {
            let earlier = self.bypassed.map_or(0, |bypassed| bypassed.count);
            self.bypassed = Some(BypassedRequests { count: earlier.saturating_add(excess), last_at: now });
        }
    }

    /// Returns whether the engine has a count of requests for us to read.
    pub fn sees_requests(&self) -> bool {
        self.last.requests.is_some()
    }

    /// Returns the message of a finding, if requests have bypassed the gateway lately.
    pub fn bypass(&self) -> Option<String> {
        let count = self.bypassed?.count;
        Some(format!(
            "at least {count} requests reached it without passing through this gateway, so no rule applied to them: \
             close its port to others, or if other replicas use it, give them all one [share] or set the pool's shared = true"
        ))
    }

    /// Returns the message of a finding, if the engine has lost a counter that it had.
    pub fn metric_gone(&self) -> Option<String> {
        if self.gone.is_empty() {
            return None;
        }
        let names = self.gone.join(" and ");
        Some(format!(
            "its /metrics had {names} and no longer does: check its flags, and run `tokenweir lint` on your dashboards"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(ledger: &mut BypassLedger, second: u64, requests: u64) -> Option<u64> {
        ledger.add_reading(
            Duration::from_secs(second),
            EngineCounters { cache: None, requests: Some(requests) },
            EngineFamily::Vllm,
            second == 0,
        );
        ledger.bypassed.map(|bypassed| bypassed.count)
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
        for (told, peers_unsynced_until, bypassed) in [(3, 0, None), (2, 0, Some(1)), (0, 12, None)] {
            let mut ledger = BypassLedger::default();
            ledger.set_peers_unsynced_until(Some(Duration::ZERO));
            assert_eq!(
                [read(&mut ledger, 0, 0), read(&mut ledger, 10, 3), read(&mut ledger, 25, 3)],
                [None; 3]
            );
            ledger.sent(told);
            ledger.ended(told);
            ledger.set_peers_unsynced_until(Some(Duration::from_secs(peers_unsynced_until)));
            assert_eq!(read(&mut ledger, 30, 3), bypassed);
        }
    }

    #[test]
    fn hang_ups_cannot_hide_a_bypass_later() {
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
    fn neither_a_warm_up_nor_our_requests_during_a_gap_in_the_counts_are_a_bypass() {
        let mut ledger = BypassLedger::default();
        let mut at = |second, sent, requests| {
            ledger.sent(sent);
            ledger.ended(sent);
            ledger.add_reading(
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
            ledger.add_reading(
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
        ledger.add_reading(
            Duration::ZERO,
            EngineCounters { cache: None, requests: Some(1) },
            EngineFamily::Sglang,
            true,
        );
        ledger.add_reading(Duration::ZERO, EngineCounters::default(), EngineFamily::Sglang, true);
        assert_eq!(ledger.metric_gone(), None);
        ledger.answered();
        ledger.add_reading(Duration::ZERO, EngineCounters::default(), EngineFamily::Sglang, false);
        assert!(ledger.metric_gone().unwrap().contains("sglang:num_requests_total"));
    }
}
