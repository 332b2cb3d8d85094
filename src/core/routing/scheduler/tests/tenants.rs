//! Tests of priorities and weights.

mod charges;
mod headroom;

use super::*;
use crate::core::routing::QueuedByKey;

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

    fn arrival(&self, tenant: Tenant, prompt: u64, max_output: u64) -> Arrival {
        let arrival = self.harness.arrival(&[(self.tenants.len() as u64, prompt)]);
        Arrival { tenant, max_output: Some(max_output), ..arrival }
    }

    fn ask(&mut self, tenant: Tenant, prompt: u64, max_output: u64) -> Ticket {
        self.send(self.arrival(tenant, prompt, max_output))
    }

    fn send(&mut self, arrival: Arrival) -> Ticket {
        let tenant = arrival.tenant;
        let ticket = self.harness.arrive(arrival);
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
        (0..requests).map(|_| self.end_next(SECOND / 10, |_| SERVED)).collect()
    }

    /// Ends the next request in the order of sending, after so long, and returns its key.
    fn end_next(&mut self, after: Duration, end: impl Fn(u64) -> RequestEnd) -> u64 {
        let ticket = self.harness.sent[self.ended].0;
        let key = self.tenants[&ticket].key.0;
        self.ended += 1;
        self.harness.advance(after);
        self.harness.call(|scheduler, now| scheduler.finish(now, ticket, end(key)));
        key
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

fn served(prompt: u64, output: u64) -> RequestEnd {
    RequestEnd::Served { prompt: Some(prompt), cached: Some(0), output: Some(output) }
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
fn the_largest_holder_of_the_bound_that_was_met_loses_its_newest_request() {
    let options = SchedulerOptions { max_bytes: 1000, ..SchedulerOptions::default() };
    let mut holdings = QueuedByKey::default();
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
