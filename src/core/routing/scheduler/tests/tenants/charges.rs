//! Tests of what tenants are charged, and of the ways in which that could favour or starve one.

use super::*;

/// Gives keys 1 and 2 backlogs of equal prompts, and returns how many of the next 40 requests are key 1's.
fn contest(teams: &mut Teams, after: Duration, end_of_first: RequestEnd) -> usize {
    teams.flood(equal(2, 1.0), 50, 5000, 1);
    teams.flood(equal(1, 1.0), 50, 5000, 1);
    let end = |key| if key == 1 { end_of_first } else { served(5000, 1) };
    count(&Vec::from_iter((0..40).map(|_| teams.end_next(after, end))), 1)
}

fn is_even(requests: usize) -> bool {
    (19..=21).contains(&requests)
}

#[test]
fn an_early_hang_up_pays_for_its_time_and_a_quick_refusal_hardly_anything() {
    let play = |after| contest(&mut Teams::new(Capacity::default()), after, RequestEnd::Unserved);
    assert!(is_even(play(SECOND / 2)));
    assert!(play(SECOND / 200) >= 37);
}

#[test]
fn a_stream_that_was_cut_short_pays_for_its_estimated_output() {
    let end = RequestEnd::Estimated { prompt: Some(5000), cached: None, output: Some(10_000) };
    assert!((10..=11).contains(&contest(&mut Teams::new(Capacity::default()), SECOND, end)));
}

#[test]
fn a_large_limit_that_was_not_used_while_alone_costs_nothing() {
    let mut teams = Teams::new(Capacity::default());
    teams.ask(equal(1, 1.0), 5000, 900_000);
    teams.end_next(SECOND, |_| served(5000, 1));
    assert!(is_even(contest(&mut teams, SECOND, served(5000, 1))));
}

#[test]
fn a_weight_that_a_reload_raises_counts_at_once() {
    let mut teams = Teams::new(Capacity::default());
    teams.ask(equal(1, 0.001), 5000, 1);
    teams.serve(1);
    assert!(is_even(contest(&mut teams, SECOND, served(5000, 1))));
}

#[test]
fn a_request_that_runs_no_model_does_not_clear_a_debt() {
    let mut teams = Teams::new(Capacity::default());
    teams.flood(equal(2, 1.0), 150, 5000, 1);
    teams.ask(equal(1, 1.0), 900_000, 1);
    assert_eq!(teams.serve(2), [2, 1]);
    teams.send(Arrival { sequences: 0, ..teams.arrival(equal(1, 1.0), 0, 0) });
    teams.serve(2);
    teams.flood(equal(1, 1.0), 50, 5000, 1);
    assert_eq!(count(&teams.serve(100), 1), 0);
}

#[test]
fn a_starved_turn_is_owed_for_what_it_took_and_not_for_its_limit() {
    let mut teams = Teams::new(Capacity::default());
    teams.flood(high(), 100, 5000, 1);
    teams.flood(low(), 9, 5000, 900_000);
    let keys = Vec::from_iter((0..70).map(|_| teams.end_next(SECOND, |_| served(5000, 1))));
    assert!((3..=4).contains(&count(&keys, 2)), "{keys:?}");
}

#[test]
fn two_scopes_on_one_engine_take_turns_whatever_their_pasts() {
    let mut teams = Teams::new(Capacity::default());
    let old = Tenant { scope: 7, ..equal(1, 1.0) };
    teams.flood(old, 50, 5000, 0);
    teams.serve(50);
    teams.flood(old, 50, 5000, 0);
    teams.flood(equal(2, 1.0), 50, 5000, 0);
    assert!(is_even(count(&teams.serve(40), 1)));
}
