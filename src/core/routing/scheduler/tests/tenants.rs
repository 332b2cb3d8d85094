//! Tests of priorities, weights and headroom.

use super::*;
use crate::core::routing::Holdings;

const SECOND: Duration = Duration::from_secs(1);

fn high() -> Tenant {
    Tenant { key: KeyId(1), priority: 1, ..Tenant::default() }
}

fn low() -> Tenant {
    Tenant { key: KeyId(2), outranked_by: 1, ..Tenant::default() }
}

fn equal(key: u64, weight: f64) -> Tenant {
    Tenant { key: KeyId(key), weight, has_equals: true, ..Tenant::default() }
}

/// One backend, and the tenant of each request.
struct Teams {
    harness: Harness,
    tenants: BTreeMap<Ticket, Tenant>,
    ended: usize,
}

impl Teams {
    fn new(capacity: Capacity) -> Self {
        let mut harness = Harness::new(1, DEFAULTS);
        harness.scheduler.set_capacity(harness.ids[0], capacity);
        Self { harness, tenants: BTreeMap::new(), ended: 0 }
    }

    fn ask(&mut self, tenant: Tenant, prompt: u64, max_output: u64) -> Ticket {
        let arrival = self.harness.arrival(&[(self.tenants.len() as u64, prompt)]);
        let ticket = self.harness.arrive(Arrival { tenant, max_output: Some(max_output), ..arrival });
        self.tenants.insert(ticket, tenant);
        ticket
    }

    fn flood(&mut self, tenant: Tenant, requests: usize, prompt: u64, max_output: u64) {
        for _ in 0..requests {
            self.ask(tenant, prompt, max_output);
        }
    }

    /// Ends so many requests in the order of sending, one each 100 ms, and returns their keys.
    fn serve(&mut self, requests: usize) -> Vec<u64> {
        let mut keys = Vec::new();
        for _ in 0..requests {
            let ticket = self.harness.sent[self.ended].0;
            self.ended += 1;
            self.harness.advance(SECOND / 10);
            self.harness.finish(ticket);
            keys.push(self.tenants[&ticket].key.0);
        }
        keys
    }

    fn open(&self) -> u64 {
        (self.harness.sent.len() - self.ended) as u64
    }

    /// Answers readings for some seconds as an engine with so many places would, that decodes 100 steps a second.
    fn decode(&mut self, seconds: u32, places: u64, memory: f64) {
        for _ in 0..100 * seconds {
            self.harness.advance(SECOND / 100);
            let running = self.open().min(places);
            let generated = Some(running * self.harness.now.as_millis() as u64 / 10);
            let load =
                EngineLoad { running, waiting: self.open() - running, generated, memory: Some(memory) };
            for id in std::mem::take(&mut self.harness.load_reads) {
                self.harness.call(|scheduler, now| scheduler.report_load(now, id, Some(&[load])));
            }
        }
    }

    fn places(&self) -> Option<u64> {
        self.harness.scheduler.target_states(self.harness.now, self.harness.ids[0], &[])[0].places
    }

    fn is_sent(&self, ticket: Ticket) -> bool {
        self.harness.placement(ticket).is_some()
    }
}

fn count(keys: &[u64], key: u64) -> usize {
    keys.iter().filter(|&&other| other == key).count()
}

#[test]
fn a_higher_priority_goes_before_a_backlog_of_shorter_and_older_requests() {
    let mut teams = Teams::new(Capacity::default());
    teams.flood(low(), 50, 5000, 1);
    teams.flood(high(), 3, 50_000, 1);
    assert_eq!(teams.serve(5), [2, 1, 1, 1, 2]);
}

#[test]
fn backlogs_share_tokens_by_weight_whatever_the_size_of_their_requests() {
    let mut teams = Teams::new(Capacity::default());
    let keys = [(1, 1.0, 100), (2, 2.0, 20_000), (3, 4.0, 5000)];
    for (key, weight, prompt) in keys {
        teams.flood(equal(key, weight), 3_000_000 / prompt.max(750) as usize, prompt, 0);
    }
    let served = teams.serve(3000);
    let service = keys.map(|(key, weight, prompt)| count(&served, key) as f64 * prompt as f64 / weight);
    assert!(service.iter().all(|it| (it / service[0] - 1.0).abs() < 0.05), "{service:?}");
}

#[test]
fn having_been_idle_earns_nothing_and_having_been_alone_costs_nothing() {
    let mut teams = Teams::new(Capacity::default());
    teams.ask(equal(2, 1.0), 5000, 0);
    teams.flood(equal(1, 1.0), 200, 5000, 0);
    teams.serve(100);
    teams.flood(equal(2, 1.0), 100, 5000, 0);
    assert!((9..=12).contains(&count(&teams.serve(20), 2)));
}

#[test]
fn what_a_key_is_served_by_one_model_is_not_held_against_it_on_another() {
    let mut teams = Teams::new(Capacity::default());
    teams.flood(Tenant { scope: 7, ..equal(1, 1.0) }, 1, 900_000, 0);
    teams.flood(equal(1, 1.0), 20, 5000, 0);
    teams.flood(equal(2, 1.0), 20, 5000, 0);
    assert_eq!(count(&teams.serve(11)[1..], 1), 5);
}

#[test]
fn a_starved_key_gets_a_twentieth_of_the_tokens() {
    let mut teams = Teams::new(Capacity::default());
    teams.flood(high(), 900, 50_000, 0);
    teams.flood(low(), 100, 200_000, 0);
    assert_eq!(count(&teams.serve(45), 2), 0);
    // Each of its requests is as large as four of the others.
    assert_eq!(count(&teams.serve(77 * 8), 2), 8);
}

#[test]
fn a_low_priority_leaves_a_stated_place_free_and_a_high_one_takes_it() {
    let mut teams = Teams::new(Capacity { sequences: Some(32), kv_tokens: None });
    teams.flood(low(), 100, 50, 2000);
    teams.decode(2, 32, 0.1);
    assert_eq!(teams.open(), 31);
    let urgent = teams.ask(high(), 50, 2000);
    assert!(teams.is_sent(urgent));
    teams.serve(1);
    assert_eq!(teams.open(), 31);
}

#[test]
fn the_places_are_learnt_from_a_stall_that_memory_does_not_explain() {
    for (memory, places) in [(0.1, Some(40)), (0.95, None)] {
        let mut teams = Teams::new(Capacity::default());
        teams.flood(low(), 200, 50, 2000);
        teams.decode(3, 40, memory);
        assert_eq!(teams.places(), places);
        assert!(teams.open() <= 50, "{} were sent to 40 places", teams.open());
    }
}

#[test]
fn learnt_places_give_way_to_a_larger_batch_and_to_a_restart() {
    let mut teams = Teams::new(Capacity::default());
    teams.flood(Tenant::default(), 200, 50, 2000);
    teams.decode(4, 40, 0.1);
    assert_eq!(teams.places(), Some(40));
    teams.decode(6, 64, 0.1);
    assert_eq!(teams.places(), Some(64));
    teams.harness.scheduler.observed(teams.harness.ids[0], 1, None, true);
    assert_eq!(teams.places(), None);
}

#[test]
fn long_outputs_are_held_before_they_have_grown_into_all_the_memory() {
    for flooder in [low(), equal(2, 1.0)] {
        let mut teams = Teams::new(Capacity { sequences: None, kv_tokens: Some(420_000) });
        teams.flood(flooder, 64, 50, 30_000);
        teams.decode(3, 512, 0.01);
        assert_eq!(teams.open(), 13);
        let other = teams.ask(if flooder.has_equals { equal(1, 1.0) } else { high() }, 2000, 4);
        assert!(teams.is_sent(other));
    }
}

#[test]
fn a_key_whose_replies_stay_far_below_their_limit_is_not_held_by_it() {
    let mut teams = Teams::new(Capacity { sequences: None, kv_tokens: Some(420_000) });
    let first = teams.ask(low(), 50, 30_000);
    let end = RequestEnd::Served { prompt: Some(50), cached: Some(0), output: Some(300) };
    teams.harness.call(|scheduler, now| scheduler.finish(now, first, end));
    teams.ended = 1;
    teams.flood(low(), 64, 50, 30_000);
    teams.decode(3, 512, 0.01);
    assert_eq!(teams.open(), 64);
}

#[test]
fn more_is_booked_once_replies_of_mixed_ages_have_shown_that_they_need_less() {
    let mut teams = Teams::new(Capacity { sequences: None, kv_tokens: Some(420_000) });
    teams.flood(low(), 200, 50, 30_000);
    for _ in 0..40 {
        let usage = teams.open() as f64 * 15_000.0 / 420_000.0;
        teams.decode(2, 512, usage);
        teams.serve(1);
    }
    assert!((24..=27).contains(&teams.open()), "{} are open", teams.open());
}

#[test]
fn a_request_larger_than_the_ceiling_runs_alone() {
    let mut teams = Teams::new(Capacity { sequences: Some(8), kv_tokens: Some(10_000) });
    for _ in 0..2 {
        let arrival = teams.harness.arrival(&[]);
        let ticket =
            teams.harness.arrive(Arrival { tenant: low(), sequences: 64, max_output: Some(999), ..arrival });
        teams.tenants.insert(ticket, low());
    }
    assert_eq!((teams.open(), teams.serve(2).len()), (1, 2));
}

#[test]
fn a_lone_key_fills_a_small_batch_until_a_light_one_has_been_seen() {
    let mut teams = Teams::new(Capacity { sequences: Some(8), kv_tokens: None });
    teams.flood(equal(1, 1.0), 100, 50, 2000);
    assert_eq!(teams.open(), 8);
    teams.ask(equal(2, 1.0), 50, 2000);
    teams.serve(12);
    assert_eq!(teams.open(), 7);
}

#[test]
fn the_largest_holder_of_the_bound_that_was_met_loses_its_newest_request() {
    let options = SchedulerOptions { max_bytes: 1000, ..SchedulerOptions::default() };
    let mut holdings = Holdings::default();
    holdings.add(KeyId(1), Holding { requests: 9, bytes: 90 });
    holdings.add(KeyId(2), Holding { requests: 2, bytes: 800 });
    let larger = |key, bytes| holdings.larger_than(KeyId(key), bytes, &options).map(|key| key.0);
    assert_eq!([larger(3, 10), larger(3, 200), larger(1, 200)], [Some(1), Some(2), Some(2)]);
    assert_eq!([larger(1, 10), larger(2, 200), larger(3, 900)], [None; 3]);

    let mut teams = Teams::new(Capacity::default());
    teams.flood(low(), 3, 9000, 0);
    let newest = teams.ask(low(), 9000, 0);
    let arrival = teams.harness.arrival(&[(99, 9000)]);
    teams.harness.arrive(Arrival { tenant: low(), precedence: Precedence::Retry, ..arrival });
    assert_eq!(teams.harness.call(|scheduler, _| scheduler.displace(low().key)), Some(1));
    assert_eq!(teams.harness.shed, BTreeMap::from([(newest, ShedReason::Displaced)]));
}
