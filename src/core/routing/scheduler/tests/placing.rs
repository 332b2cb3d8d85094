//! Tests of which backend a request goes to.

use super::*;

type Parts = Vec<(u64, u64)>;

fn chat(system: u64, conversation: u64, turns: u64) -> Parts {
    [(system, system)].into_iter().chain((0..2 * turns - 1).map(|_| (1 << 30 | conversation, 3))).collect()
}

/// Places each prompt, with `at_once` in flight at a time.
fn run(harness: &mut Harness, prompts: &[Parts], at_once: usize, streams: bool) -> Vec<usize> {
    let mut chosen = Vec::new();
    for batch in prompts.chunks(at_once) {
        let open: Vec<_> =
            batch.iter().map(|parts| harness.arrive(Arrival { streams, ..harness.arrival(parts) })).collect();
        for ticket in open {
            chosen.push(harness.backend(ticket).unwrap());
            harness.finish(ticket);
        }
    }
    assert!(harness.is_idle());
    chosen
}

fn count(chosen: &[usize], backend: usize) -> usize {
    chosen.iter().filter(|&&one| one == backend).count()
}

#[test]
fn conversations_behind_one_system_prompt_spread_and_return() {
    for (port, at_once, streams) in
        (0..50).flat_map(|port| [(port, 1, false), (port, 8, true), (port, 40, false)])
    {
        let mut harness = Harness::on_port(2, port, SchedulerOptions::default());
        let turn = |turns| (0..40).map(|conversation| chat(2000, conversation, turns)).collect::<Vec<_>>();
        let first = run(&mut harness, &turn(1), at_once, streams);
        assert!((18..=22).contains(&count(&first, 0)), "{first:?}, port {port}, {at_once} at once");
        assert_eq!(run(&mut harness, &turn(2), at_once, streams), first, "port {port}, {at_once} at once");
    }
}

#[test]
fn one_conversation_stays_however_long_it_is_alone() {
    let turns: Vec<_> = (1..60).map(|turns| chat(125, 0, turns)).collect();
    let chosen = run(&mut Harness::new(4, DEFAULTS), &turns, 1, true);
    assert_eq!(count(&chosen, chosen[0]), 59);
}

#[test]
fn a_repeated_prompt_stays_while_its_backend_is_idle_and_spreads_in_a_burst() {
    let (mut harness, same) = (Harness::new(4, DEFAULTS), vec![chat(2000, 0, 1); 200]);
    let calm = run(&mut harness, &same[..20], 1, false);
    assert_eq!(count(&calm, calm[0]), 20);
    let burst = run(&mut harness, &same, 200, true);
    assert!((0..4).all(|backend| count(&burst, backend) <= 81), "{burst:?}");
}

#[test]
fn load_outweighs_a_short_prefix_but_not_a_long_one() {
    for (system, reason) in [(25, RouteReason::Load), (25_000, RouteReason::Prefix)] {
        let mut harness = Harness::new(2, DEFAULTS);
        let first = harness.stream_on(0, &chat(system, 0, 1));
        harness.finish(first);
        harness.occupy(0, 60);
        let second = harness.stream(&chat(system, 0, 2));
        assert_eq!(harness.placement(second).unwrap().reason, reason);
    }
}

#[test]
fn a_new_prefix_goes_to_the_idle_backend_however_much_that_holds() {
    let mut harness = Harness::new(2, DEFAULTS);
    for name in 0..100 {
        let ticket = harness.stream_on(1, &[(name, 8000)]);
        harness.finish(ticket);
    }
    harness.occupy(0, 30);
    for tokens in [100, 4000, 100_000] {
        let new = harness.stream(&[(1000 + tokens, tokens)]);
        assert_eq!(harness.backend(new), Some(1));
        harness.finish(new);
    }
}

#[test]
fn one_overloaded_backend_does_not_end_affinity_on_the_others() {
    let mut harness = Harness::new(3, DEFAULTS);
    let first = harness.stream_on(1, &chat(300, 0, 1));
    harness.finish(first);
    for (backend, requests) in [60, 4, 3].into_iter().enumerate() {
        harness.occupy(backend, requests);
    }
    let second = harness.stream(&chat(300, 0, 2));
    assert_eq!(harness.backend(second), Some(1));
}

#[test]
fn a_cold_prompt_evicts_the_stalest_cache() {
    let mut harness = Harness::new(3, DEFAULTS);
    for backend in [2, 0, 1] {
        harness.scheduler.observed(harness.ids[backend], 1, Some(4096), false);
        let ticket = harness.stream_on(backend, &[(backend as u64, 4096)]);
        harness.finish(ticket);
        harness.advance(Duration::from_secs(30));
    }
    let cold = harness.stream(&[(9, 2000)]);
    assert_eq!(harness.backend(cold), Some(2));
}

#[test]
fn a_long_prompt_goes_where_there_is_memory_for_it() {
    for crowded in 0..2 {
        let mut harness = Harness::new(2, DEFAULTS);
        let long = harness.stream_on(crowded, &[(1, 300_000)]);
        harness.first_token(long);
        harness.occupy(1 - crowded, 4);
        let next = harness.stream(&[(2, 100_000)]);
        assert_eq!(harness.backend(next), Some(1 - crowded));
    }
}

#[test]
fn replicas_place_cold_prompts_alike() {
    let prompts: Vec<_> = (0..50).map(|conversation| chat(0, conversation, 1)).collect();
    let chosen = run(&mut Harness::new(4, DEFAULTS), &prompts, 1, true);
    let backwards: Vec<_> = prompts.into_iter().rev().collect();
    assert!(run(&mut Harness::new(4, DEFAULTS), &backwards, 1, true).iter().rev().eq(&chosen));
    assert!((0..4).all(|backend| chosen.contains(&backend)));
}

#[test]
fn unsynced_replicas_agree_on_new_conversations_though_their_loads_differ() {
    let prompts: Vec<_> = (0..50).map(|conversation| vec![(0, 512), (1 + conversation, 4000)]).collect();
    let [one, other] = [0, 3].map(|busy| {
        let mut harness = Harness::new(4, DEFAULTS);
        harness.scheduler.set_peers_unsynced(true);
        harness.occupy(busy, 5);
        let place = |parts: &Parts| {
            let ticket = harness.stream(parts);
            harness.finish(ticket);
            harness.backend(ticket).unwrap()
        };
        Vec::from_iter(prompts.iter().map(place).skip(4))
    });
    assert!(one == other && (0..4).all(|backend| one.contains(&backend)), "{one:?} {other:?}");
}

#[test]
fn another_replicas_request_counts_as_load_and_leaves_its_prefix() {
    for home in 0..3 {
        let mut harness = Harness::new(3, DEFAULTS);
        let theirs = |harness: &Harness| Arrival {
            eligible: [harness.ids[home]].into(),
            ..harness.arrival(&chat(9000, 0, 1))
        };
        assert_eq!(harness.scheduler.adopt(harness.now, theirs(&harness), 1, ReplicaId(1)), None);
        let ticket = harness.scheduler.adopt(harness.now, theirs(&harness), 0, ReplicaId(1)).unwrap();
        assert_eq!(harness.scheduler.pending(harness.ids[home]), 9003);
        harness.finish(ticket);
        assert!(harness.is_idle() && harness.sent.is_empty());
        assert_eq!(run(&mut harness, &[chat(9000, 0, 2)], 1, true), [home]);
    }
}

#[test]
fn a_restarted_backend_holds_nothing() {
    let mut harness = Harness::new(2, DEFAULTS);
    let home = run(&mut harness, &[chat(1000, 0, 1)], 1, true)[0];
    harness.scheduler.observed(harness.ids[home], 1, None, true);
    let second = harness.stream(&chat(1000, 0, 2));
    let placement = harness.placement(second).unwrap();
    assert_eq!((placement.reason, placement.predicted(None)), (RouteReason::Cold, 0));
}

#[test]
fn a_backend_that_has_come_back_is_used_at_once_and_not_flooded() {
    let mut harness = Harness::new(4, DEFAULTS);
    harness.scheduler.set_up(harness.now, harness.ids[3], false);
    for backend in 0..3 {
        harness.occupy(backend, 200);
    }
    harness.scheduler.set_up(harness.now, harness.ids[3], true);
    // Without gauges, nothing waits for room.
    harness.scheduler.targets.ranks_mut(harness.ids[3])[0].room.report_no_gauges();
    let mut shares = Vec::new();
    for second in 0..12 {
        let open: Vec<_> = (0..100).map(|n| harness.stream(&[(100 * second + n, 10)])).collect();
        shares.push(open.iter().filter(|&&ticket| harness.backend(ticket) == Some(3)).count());
        for ticket in open {
            harness.finish(ticket);
        }
        harness.advance(Duration::from_secs(1));
    }
    assert!((1..=30).contains(&shares[0]) && shares.is_sorted() && shares[11] == 100, "{shares:?}");
}

#[test]
fn long_conversations_that_come_one_after_another_spread_too() {
    let prompts: Vec<_> = (0..400).map(|request| chat(2000, request / 10, request % 10 + 1)).collect();
    let chosen = run(&mut Harness::new(2, DEFAULTS), &prompts, 1, false);
    assert!(chosen.chunks(10).all(|turns| count(turns, turns[0]) == 10));
    assert!((140..=260).contains(&count(&chosen, 0)));
}

#[test]
fn questions_on_many_documents_stay_with_their_document() {
    let prompts: Vec<_> = (0..200).map(|request| chat(25 + request % 20, request, 1)).collect();
    let chosen = run(&mut Harness::new(2, DEFAULTS), &prompts, 1, false);
    assert!(chosen.chunks(20).all(|round| round == &chosen[..20]));
}

#[test]
fn a_long_shared_prefix_spreads_only_once_its_backend_is_busy() {
    let questions: Vec<_> = (0..40).map(|question| chat(20_000, question, 1)).collect();
    let mut harness = Harness::new(4, DEFAULTS);
    let calm = run(&mut harness, &questions[..20], 1, true);
    assert_eq!(count(&calm, calm[0]), 20);
    harness.occupy(calm[0], 3);
    let next = harness.stream(&questions[20]);
    assert!(harness.backend(next).is_some_and(|backend| backend != calm[0]));
}

#[test]
fn each_data_parallel_rank_has_its_own_cache() {
    let mut harness = Harness::new(1, DEFAULTS);
    harness.scheduler.observed(harness.ids[0], 4, None, false);
    let mut ranks = |turns| {
        run(
            &mut harness,
            &(0..40).map(|conversation| chat(0, conversation, turns)).collect::<Vec<_>>(),
            8,
            true,
        );
        harness.sent.drain(..).map(|sent| sent.1.rank.unwrap()).collect::<Vec<_>>()
    };
    let first = ranks(1);
    assert!((0..4).all(|rank| first.contains(&rank)) && ranks(2) == first);
}

#[test]
fn a_models_tokens_to_the_byte_are_learnt() {
    let mut harness = Harness::new(1, NO_QUEUE);
    let dense = harness.stream(&[(1, 100_000)]);
    harness.scheduler.finish(
        harness.now,
        dense,
        RequestEnd::Served { prompt: Some(200_000), cached: None, output: None },
    );
    harness.stream(&[(2, 1000)]);
    assert!((1950..=2000).contains(&harness.scheduler.pending(harness.ids[0])));
    harness.arrive(Arrival { model: 1, ..harness.arrival(&[(3, 1000)]) });
    assert!((2950..=3000).contains(&harness.scheduler.pending(harness.ids[0])));
}

#[test]
fn the_other_policies_take_turns_count_requests_or_follow_sessions() {
    let place = |policy, session: fn(u64) -> Option<u64>| {
        let mut harness = Harness::new(3, (policy, QueueOrder::Off));
        harness.occupy(0, 30);
        let open: Vec<_> = (0..60)
            .map(|n| harness.arrive(Arrival { session: session(n), ..harness.arrival(&[(1, 900)]) }))
            .collect();
        let chosen: Vec<_> = open.iter().map(|&ticket| harness.backend(ticket).unwrap()).collect();
        (chosen, harness.placement(open[0]).unwrap().reason)
    };
    assert_eq!(place(BalancePolicy::RoundRobin, |_| None), ([1, 2, 0].repeat(20), RouteReason::RoundRobin));
    assert_eq!(
        place(BalancePolicy::LeastRequests, |_| None),
        ([1, 2].repeat(30), RouteReason::LeastRequests)
    );
    assert_eq!(place(BalancePolicy::SessionHash, |_| None), place(BalancePolicy::LeastRequests, |_| None));
    let (chosen, reason) = place(BalancePolicy::SessionHash, |n| Some(n % 30));
    assert!(
        reason == RouteReason::Session
            && chosen[..30] == chosen[30..]
            && (0..3).all(|one| chosen.contains(&one))
    );
}
