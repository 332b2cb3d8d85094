//! Tests of what restrained tenants leave free.

use super::*;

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
    teams.ask(low(), 50, 30_000);
    teams.end_next(SECOND, |_| served(50, 300));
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
        teams.send(Arrival { tenant: low(), sequences: 64, max_output: Some(999), ..arrival });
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
fn light_keys_that_fill_an_engine_do_not_keep_a_heavy_one_out() {
    let mut teams = Teams::new(Capacity { sequences: Some(32), kv_tokens: None });
    for key in 100..160 {
        teams.ask(equal(key, 1.0), 50, 2000);
    }
    teams.decode(1, 32, 0.1);
    teams.flood(equal(1, 20.0), 200, 50, 2000);
    let mut keys = Vec::new();
    for _ in 0..400 {
        teams.decode(1, 32, 0.1);
        keys.extend(teams.serve(1));
        if let Some(&light @ 100..) = keys.last() {
            teams.ask(equal(light, 1.0), 50, 2000);
        }
    }
    // Its weight is a quarter of all.
    assert!((80..=110).contains(&count(&keys, 1)), "{}", count(&keys, 1));
}

#[test]
fn a_high_priority_with_an_equal_is_not_heavy_beside_a_larger_flood() {
    let mut teams = Teams::new(Capacity { sequences: Some(128), kv_tokens: None });
    teams.flood(low(), 200, 50, 2000);
    teams.decode(3, 128, 0.1);
    assert_eq!(teams.open(), 124);
    teams.flood(Tenant { has_equals: true, ..high() }, 4, 50, 2000);
    assert_eq!(teams.open(), 128);
}

#[test]
fn short_replies_so_far_do_not_let_a_flood_take_the_last_place() {
    let mut teams = Teams::new(Capacity { sequences: Some(32), kv_tokens: None });
    teams.ask(low(), 50, 2000);
    teams.end_next(SECOND, |_| served(50, 3));
    teams.flood(low(), 100, 50, 2000);
    teams.decode(2, 32, 0.1);
    assert_eq!(teams.open(), 31);
}

#[test]
fn an_embedding_or_a_limit_that_means_none_says_nothing_of_other_limits() {
    for (limit, output) in [(0, 0), (i32::MAX as u64, 200)] {
        let mut teams = Teams::new(Capacity { sequences: None, kv_tokens: Some(420_000) });
        teams.ask(low(), 50, limit);
        teams.end_next(SECOND, |_| served(50, output));
        teams.flood(low(), 64, 50, 30_000);
        teams.decode(3, 512, 0.01);
        assert_eq!(teams.open(), 13);
    }
}

#[test]
fn a_stall_in_a_tiny_batch_is_not_believed_for_long() {
    let mut teams = Teams::new(Capacity::default());
    for believed_minutes in [1, 16] {
        teams.flood(low(), 2, 50, 2000);
        teams.decode(3, 1, 0.1);
        teams.serve(2);
        teams.harness.advance((60 * believed_minutes - 5) * SECOND);
        assert_eq!(teams.places(), Some(1));
        teams.harness.advance(5 * SECOND);
        assert_eq!(teams.places(), None);
    }
}

#[test]
fn the_output_that_another_replica_expects_is_booked() {
    let mut teams = Teams::new(Capacity { sequences: None, kv_tokens: Some(420_000) });
    let theirs = Arrival { sequences: 4, ..teams.arrival(Tenant::default(), 50, 90_000) };
    teams.harness.call(|scheduler, now| scheduler.adopt(now, theirs, 0, ReplicaId(1)));
    teams.flood(low(), 3, 50, 30_000);
    assert_eq!(teams.open(), 1);
}

#[test]
fn replicas_take_turns_at_headroom() {
    let mut teams = Teams::new(Capacity { sequences: Some(4), kv_tokens: None });
    teams.flood(low(), 9, 50, 2000);
    let ids = teams.harness.ids.clone();
    teams.harness.call(|scheduler, now| scheduler.set_rival(now, ReplicaId(1), &ids));
    teams.serve(1);
    assert_eq!(teams.open(), 2);
    let urgent = teams.ask(high(), 50, 2000);
    assert!(teams.is_sent(urgent));
    teams.harness.finish(urgent);
    let sent = teams.harness.sent.len();
    // The other replica has let its turn pass.
    teams.harness.advance(Duration::from_millis(30));
    assert_eq!(teams.harness.sent.len(), sent + 1);
}
