//! Tests of holding requests for an engine's room, and of replicas' turns.

use super::*;

const MILLISECOND: Duration = Duration::from_millis(1);

/// A harness before engines that each run `capacity` sequences, and whose gauges tell the truth.
struct Fleet {
    harness: Harness,
    capacity: u64,
    names: std::ops::RangeFrom<u64>,
    /// The backend whose gauges cannot be read.
    unreadable: Option<usize>,
}

impl Fleet {
    fn new(backends: usize, capacity: u64, max_requests: usize) -> Self {
        let options = SchedulerOptions { max_requests, ..SchedulerOptions::default() };
        Self { harness: Harness::on_port(backends, 0, options), capacity, names: 0.., unreadable: None }
    }

    /// Lets so many short, unstreamed requests arrive at once.
    fn burst(&mut self, requests: usize, sequences: u64) {
        for name in self.names.by_ref().take(requests) {
            self.harness.arrive(Arrival { streams: false, sequences, ..self.harness.arrival(&[(name, 50)]) });
        }
    }

    fn open(&mut self, backend: usize) -> u64 {
        self.harness.scheduler.targets.ranks_mut(self.harness.ids[backend])[0].room.open()
    }

    fn run(&mut self, milliseconds: u32) {
        for _ in 0..milliseconds {
            self.harness.advance(MILLISECOND);
            for id in std::mem::take(&mut self.harness.load_reads) {
                let open = self.harness.scheduler.targets.ranks_mut(id)[0].room.open();
                let running = open.min(self.capacity);
                let loads = [EngineLoad { running, waiting: open - running, ..EngineLoad::default() }];
                let is_readable = self.unreadable.is_none_or(|backend| self.harness.ids[backend] != id);
                self.harness
                    .call(|scheduler, now| scheduler.report_load(now, id, is_readable.then_some(&loads)));
            }
        }
    }

    /// Ends one request every 100 ms, in the order of sending.
    fn serve(&mut self, requests: std::ops::Range<usize>) {
        for nth in requests {
            self.harness.finish(self.harness.sent[nth].0);
            self.run(100);
        }
    }
}

#[test]
fn short_prompts_wait_here_once_the_engine_is_full_and_it_stays_full() {
    for (capacity, sequences) in [(4, 1), (100, 1), (100, 5)] {
        let mut fleet = Fleet::new(1, capacity, 10_000);
        fleet.burst(1000, sequences);
        fleet.run(500);
        fleet.serve(0..150);
        for nth in 150..200 {
            fleet.serve(nth..nth + 1);
            let open = fleet.open(0);
            assert!((capacity + 1..capacity + 5 * sequences).contains(&open), "{open} of {capacity}");
        }
    }
}

#[test]
fn a_burst_past_the_bound_is_shed_only_if_the_engine_has_no_room_for_it() {
    for (capacity, shed) in [(500, 0), (4, 200 - 8 - 10)] {
        let mut fleet = Fleet::new(1, capacity, 10);
        fleet.burst(200, 1);
        assert_eq!(fleet.harness.scheduler.waiting().0, 10);
        fleet.run(200);
        assert_eq!(fleet.harness.shed.len(), shed);
        assert_eq!(fleet.harness.sent.len() + shed + fleet.harness.scheduler.waiting().0, 200);
    }
}

#[test]
fn the_room_follows_the_engine_down_and_up() {
    let mut fleet = Fleet::new(1, 60, 10_000);
    fleet.burst(2000, 1);
    fleet.run(500);
    for (round, capacity) in [20, 200, 50].into_iter().enumerate() {
        fleet.capacity = capacity;
        fleet.serve(300 * round..300 * (round + 1));
        let open = fleet.open(0);
        assert!((capacity + 1..capacity + 6).contains(&open), "{open} of {capacity}");
    }
}

#[test]
fn gauges_that_have_yet_to_show_a_burst_let_no_more_go() {
    let mut fleet = Fleet::new(1, 0, 10_000);
    fleet.burst(100, 1);
    let Fleet { harness, .. } = &mut fleet;
    for _ in 0..50 {
        harness.advance(20 * MILLISECOND);
        for id in std::mem::take(&mut harness.load_reads) {
            harness.call(|scheduler, now| scheduler.report_load(now, id, Some(&[EngineLoad::default()])));
        }
    }
    assert_eq!(harness.sent.len(), 8);
}

#[test]
fn nothing_is_held_for_room_without_gauges_or_behind_other_clients() {
    let crowded = EngineLoad { running: 4, waiting: 500, ..EngineLoad::default() };
    for (loads, sent) in [(&[][..], [100, 100]), (&[crowded], [8, 100])] {
        let mut fleet = Fleet::new(1, 4, 10_000);
        fleet.burst(100, 1);
        let after = [20, 5000].map(|milliseconds| {
            fleet.harness.advance(milliseconds * MILLISECOND);
            let id = fleet.harness.load_reads[0];
            fleet.harness.call(|scheduler, now| scheduler.report_load(now, id, Some(loads)));
            fleet.harness.sent.len()
        });
        assert_eq!(after, sent);
    }
}

#[test]
fn batches_that_each_fill_the_engine_and_end_soon_come_to_run_side_by_side() {
    let mut fleet = Fleet::new(1, 8, 10_000);
    fleet.burst(100, 32);
    fleet.run(100);
    fleet.capacity = 100;
    fleet.serve(0..20);
    assert!(fleet.open(0) > 100, "{}", fleet.open(0));
}

#[test]
fn sequences_that_have_ended_leave_room_though_their_requests_are_open() {
    let mut fleet = Fleet::new(1, 32, 10_000);
    fleet.burst(100, 8);
    fleet.run(500);
    let Fleet { harness, .. } = &mut fleet;
    let before = harness.sent.len();
    harness.advance(250 * MILLISECOND);
    let (id, emptier) = (harness.ids[0], EngineLoad { running: 20, waiting: 0, ..EngineLoad::default() });
    harness.call(|scheduler, now| scheduler.report_load(now, id, Some(&[emptier])));
    assert!(harness.sent.len() > before);
}

#[test]
fn a_first_burst_has_a_bound_too() {
    let mut fleet = Fleet::new(1, 5000, 10);
    fleet.burst(1100, 1);
    assert_eq!(fleet.harness.shed.len(), 1100 - 8 - 10 - 1024);
}

#[test]
fn a_few_failed_readings_do_not_empty_the_queue_into_the_engine() {
    let mut fleet = Fleet::new(1, 4, 10_000);
    fleet.burst(100, 1);
    fleet.run(100);
    fleet.unreadable = Some(0);
    fleet.run(4000);
    assert_eq!(fleet.open(0), 8);
    fleet.run(2000);
    assert_eq!(fleet.open(0), 100);
}

#[test]
fn a_backend_without_gauges_does_not_draw_the_backlog_of_the_others() {
    for policy in [BalancePolicy::Prefix, BalancePolicy::LeastRequests] {
        let mut fleet = Fleet { unreadable: Some(2), ..Fleet::new(3, 20, 10_000) };
        fleet.harness.scheduler.set_options(SchedulerOptions { policy, ..SchedulerOptions::default() });
        fleet.harness.scheduler.targets.ranks_mut(fleet.harness.ids[2])[0].room.report_no_gauges();
        fleet.burst(500, 1);
        fleet.run(1000);
        let open = [0, 1, 2].map(|backend| fleet.open(backend));
        assert!(open.iter().all(|open| (20..100).contains(open)), "{open:?} under {policy}");
    }
}

#[test]
fn a_request_that_runs_no_model_passes_a_full_engine() {
    let mut fleet = Fleet::new(1, 4, 10_000);
    fleet.burst(100, 1);
    fleet.run(100);
    let tokenize = fleet.harness.arrive(Arrival { sequences: 0, ..fleet.harness.arrival(&[(999, 9000)]) });
    assert_eq!((fleet.harness.backend(tokenize), fleet.harness.scheduler.waiting().0), (Some(0), 92));
}

#[test]
fn cached_requests_cannot_starve_one_that_waits_for_room() {
    let mut fleet = Fleet::new(1, 4, 10_000);
    let cached = |fleet: &mut Fleet| fleet.harness.stream(&[(7, 256)]);
    for _ in 0..20 {
        cached(&mut fleet);
    }
    fleet.run(100);
    let cold = fleet.harness.stream(&[(8, 400)]);
    let served = (0..100).position(|nth| {
        cached(&mut fleet);
        fleet.serve(nth..nth + 1);
        fleet.harness.backend(cold).is_some()
    });
    assert!(served.is_some_and(|served| served < 50), "{served:?}");
}

#[test]
fn the_expected_wait_is_the_queue_over_the_rate_at_which_it_empties() {
    let mut fleet = Fleet::new(1, 4, 10_000);
    fleet.burst(500, 1);
    fleet.run(3000);
    let expected =
        |harness: &Harness| harness.scheduler.expected_wait(harness.now, &harness.ids).as_secs_f64();
    assert_eq!(expected(&fleet.harness), 3.0 * 62.0, "492 wait, for 8 places");
    fleet.serve(0..300);
    let left = fleet.harness.scheduler.waiting().0 as f64;
    assert!((expected(&fleet.harness) / (left / 10.0) - 1.0).abs() < 0.1, "{}", expected(&fleet.harness));
}

#[test]
fn a_restarted_engine_is_not_taken_to_have_its_old_room() {
    let mut fleet = Fleet::new(1, 100, 10_000);
    fleet.burst(90, 1);
    fleet.run(500);
    fleet.serve(0..90);
    let id = fleet.harness.ids[0];
    fleet.harness.call(|scheduler, _| scheduler.observed(id, 1, None, true));
    fleet.burst(90, 1);
    assert_eq!(fleet.open(0), 8);
}

#[test]
fn a_free_place_goes_to_the_next_replica_that_waits_and_to_us_if_it_passes() {
    for (sender, rival, yields) in [(1, 2, true), (1, 7, false), (5, 7, true), (7, 2, true), (2, 2, false)] {
        let mut harness = Harness::new(1, DEFAULTS);
        harness.scheduler.set_replica(ReplicaId(5));
        let ids = harness.ids.clone();
        let arrival = harness.arrival(&[(1, 9000)]);
        let running = harness.call(|scheduler, now| scheduler.adopt(now, arrival, 0, ReplicaId(sender)));
        harness.call(|scheduler, now| scheduler.set_rival(now, ReplicaId(rival), &ids));
        let ours = harness.stream(&[(2, 9000)]);
        // A short request takes no turn.
        harness.stream(&[(3, 50)]);
        harness.first_token(running.unwrap());
        assert_eq!(harness.backend(ours).is_none(), yields, "after {sender}, against {rival}");
        harness.advance(30 * MILLISECOND);
        assert_eq!(harness.backend(ours), Some(0));
    }
}
