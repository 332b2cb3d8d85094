//! What the scheduler believes of each cache after failures, and after a move to another scheduler.

use super::*;

/// Returns a harness whose one backend has a cache of 32,768 tokens, filled by the prompts 0 to 7.
fn full_cache() -> Harness {
    let mut harness = Harness::new(1, NO_QUEUE);
    harness.scheduler.observed(harness.ids[0], 1, Some(8 * 4096), false);
    for name in 0..8 {
        let ticket = harness.stream(&[(name, 4096)]);
        harness.finish(ticket);
    }
    harness
}

/// Returns the tokens of a prompt of 4,096 that each rank of the first backend is believed to hold.
fn cached_by_rank(harness: &Harness, name: u64) -> Vec<usize> {
    let targets = harness.scheduler.targets.available(&harness.ids[..1]);
    targets.map(|target| 256 * target.prefix_index.depth(&prompt(&[(name, 4096)]))).collect()
}

fn cached(harness: &Harness) -> [usize; 8] {
    std::array::from_fn(|name| cached_by_rank(harness, name as u64)[0])
}

fn fail(harness: &mut Harness, ticket: Ticket) {
    harness.call(|scheduler, now| scheduler.finish(now, ticket, RequestEnd::Unserved));
}

#[test]
fn a_request_that_was_never_served_leaves_the_warm_prompts() {
    for streams in [true, false] {
        for tokens in [300, 30_000, 40_000] {
            let mut harness = full_cache();
            let refused = [100, 101]
                .map(|name| harness.arrive(Arrival { streams, ..harness.arrival(&[(name, tokens)]) }));
            assert_eq!(cached(&harness), [4096; 8], "{tokens} tokens");
            harness.advance(Duration::from_secs(30));
            // An unstreamed request is presumed to have been prefilled by now.
            assert_eq!(cached(&harness) == [4096; 8], streams, "{tokens} tokens");
            for ticket in refused {
                fail(&mut harness, ticket);
            }
            assert_eq!(cached(&harness), [4096; 8], "{tokens} tokens");
            assert_eq!(cached_by_rank(&harness, 100), [0]);
        }
    }
}

#[test]
fn a_request_that_is_served_beside_a_refused_one_evicts_only_its_own_size() {
    let mut harness = full_cache();
    let refused = harness.stream(&[(100, 30_000)]);
    let served = harness.stream(&[(101, 1024)]);
    harness.finish(served);
    fail(&mut harness, refused);
    assert_eq!(cached(&harness), [3072, 4096, 4096, 4096, 4096, 4096, 4096, 4096]);
}

#[test]
fn a_stream_evicts_at_its_first_token_and_another_request_when_its_prefill_is_presumed_done() {
    let mut harness = full_cache();
    let stream = harness.stream(&[(100, 4096)]);
    let whole = harness.arrive(Arrival { streams: false, ..harness.arrival(&[(101, 4096)]) });
    harness.first_token(stream);
    assert_eq!(cached(&harness)[..3], [0, 4096, 4096]);
    harness.advance(Duration::from_secs(1));
    assert_eq!(cached(&harness)[..3], [0, 0, 4096]);
    harness.finish(whole);
    let refused = harness.arrive(Arrival { streams: false, ..harness.arrival(&[(102, 4096)]) });
    harness.advance(Duration::from_secs(1));
    fail(&mut harness, refused);
    assert_eq!(cached(&harness)[..3], [0, 0, 4096]);
}

#[test]
fn a_moved_cache_keeps_each_ranks_blocks_and_its_size() {
    let mut old = Harness::new(1, NO_QUEUE);
    let backend = old.ids[0];
    old.scheduler.observed(backend, 2, Some(1 << 20), false);
    for name in 0..8 {
        let ticket = old.stream(&[(name, 4096)]);
        old.finish(ticket);
    }
    let all = |harness: &Harness| Vec::from_iter((0..8).map(|name| cached_by_rank(harness, name)));
    let before = all(&old);
    assert!(before.contains(&vec![4096, 0]) && before.contains(&vec![0, 4096]));

    let mut new = Harness::new(1, NO_QUEUE);
    new.scheduler.restore_prefix_indexes(backend, old.scheduler.take_prefix_indexes(backend).unwrap());
    assert_eq!(all(&new), before);
    assert_eq!(all(&old), vec![vec![0, 0]; 8]);
    assert!(old.scheduler.take_prefix_indexes(BackendId::of("another")).is_none());

    new.stream(&[(100, 1 << 18)]);
    let usage: f64 =
        new.scheduler.targets.available(&new.ids).map(|target| target.prefix_index.usage()).sum();
    assert_eq!(usage, 0.5);
}

#[test]
fn requests_that_are_open_during_a_move_end_harmlessly_on_both_sides() {
    let mut old = full_cache();
    let mut new = Harness::new(1, NO_QUEUE);
    let backend = old.ids[0];
    let open_in_old = [0, 0, 1].map(|name| old.stream(&[(name, 4096)]));
    let open_in_new = new.stream(&[(2, 4096)]);
    new.scheduler.restore_prefix_indexes(backend, old.scheduler.take_prefix_indexes(backend).unwrap());

    let later_in_old = old.stream(&[(0, 4096)]);
    old.first_token(open_in_old[0]);
    for ticket in open_in_old {
        old.finish(ticket);
    }
    fail(&mut old, later_in_old);
    fail(&mut new, open_in_new);
    assert!(old.is_idle() && new.is_idle());
    assert_eq!(cached(&new), [4096; 8]);

    // Nothing is left pinned, so one prompt of the cache's size displaces it all.
    let large = new.stream(&[(100, 8 * 4096)]);
    new.finish(large);
    assert_eq!(cached(&new), [0; 8]);
}

#[test]
fn in_a_fleet_too_large_to_weigh_whole_new_conversations_spread_and_each_stays_where_it_began() {
    let mut harness = Harness::new(300, DEFAULTS);
    let mut turn = |name: u64, tokens: u64| {
        let ticket = harness.stream(&[(name, tokens)]);
        harness.first_token(ticket);
        harness.backend(ticket).unwrap()
    };
    let homes = Vec::from_iter((1..=200).map(|name| turn(name, 4096)));
    assert!(std::collections::BTreeSet::from_iter(&homes).len() > 180);
    assert_eq!(Vec::from_iter((1..=200).map(|name| turn(name, 5120))), homes);
}

/// Two sessions take turns on a cache that holds one. Returns the first turn that is paused, if any is.
fn until_a_turn_is_paused(harness: &mut Harness) -> Option<Ticket> {
    harness.scheduler.observed(harness.ids[0], 1, Some(50_000), false);
    for turn in 0..20 {
        let ticket = harness.stream(&[(turn % 2, 40_960 + 256 * turn)]);
        let Some(placement) = harness.placement(ticket) else { return Some(ticket) };
        assert!(!placement.was_paused);
        harness.finish(ticket);
        harness.advance(Duration::from_secs(1));
    }
    None
}

/// Returns the seconds that the first paused turn waits, if any does.
fn first_pause(max_pause: u64, max_wait: u64) -> Option<u64> {
    let [max_pause, max_wait] = [max_pause, max_wait].map(Duration::from_secs);
    let mut harness = Harness::on_port(1, 0, SchedulerOptions { max_pause, max_wait, ..Default::default() });
    let ticket = until_a_turn_is_paused(&mut harness)?;
    let short = harness.stream(&[(9, 1000)]);
    assert!(harness.backend(short).is_some(), "a paused turn holds up no other request");
    harness.finish(short);
    let seconds = (1..100).find(|_| {
        harness.advance(Duration::from_secs(1));
        harness.backend(ticket).is_some()
    });
    assert!(harness.placement(ticket).unwrap().was_paused);
    seconds
}

#[test]
fn a_pause_ends_when_the_other_session_is_no_longer_live_or_at_its_bound() {
    assert!(matches!(first_pause(120, 600), Some(18..=21)), "{:?}", first_pause(120, 600));
    assert_eq!([first_pause(5, 600), first_pause(120, 6), first_pause(0, 600)], [Some(5), Some(3), None]);
}

#[test]
fn a_reload_that_turns_pauses_off_lets_a_paused_turn_go() {
    let mut harness = Harness::on_port(1, 0, SchedulerOptions::default());
    let ticket = until_a_turn_is_paused(&mut harness).unwrap();
    let options = SchedulerOptions { max_pause: Duration::ZERO, ..Default::default() };
    harness.call(|scheduler, _| scheduler.set_options(options));
    harness.advance(Duration::from_secs(1));
    assert!(harness.placement(ticket).unwrap().was_paused);
}

#[test]
fn an_engine_that_has_restarted_with_an_empty_cache_takes_a_paused_turn() {
    let mut harness = Harness::on_port(1, 0, SchedulerOptions::default());
    let ticket = until_a_turn_is_paused(&mut harness).unwrap();
    harness.scheduler.observed(harness.ids[0], 1, Some(50_000), true);
    harness.advance(Duration::from_secs(1));
    assert!(harness.placement(ticket).unwrap().was_paused);
}
