mod stress;

use std::time::Duration;

use super::driver::{OpenLoop, SimulatedFleet, SimulationRun};
use super::figures::Figures;
use super::hardware::Hardware;
use super::logged::{Logged, reconstruct};
use super::study::{Objective, Study};
use super::tokenweir::SchedulerRouter;
use super::trace::{Request, Trace, link};
use crate::core::routing::{BalancePolicy, QueueOrder, SchedulerOptions};

const BLOCK: u32 = 128;

/// Conversations of four turns, 20 s apart, behind one system prompt. Two begin each second.
fn chats(sessions: u64, streams: bool) -> Trace {
    let turn = |session: u64, turn: u64| {
        let prompt_tokens = (2048 + (turn + 1) * (500 + link(0, session) % 3000)) as u32;
        let owner = |block: u64| if block < 2048 / u64::from(BLOCK) { u64::MAX } else { session };
        let blocks = (0..u64::from(prompt_tokens / BLOCK)).map(|block| link(owner(block), block)).collect();
        let at = Duration::from_millis(500 * session + 20_000 * turn + link(turn, session) % 500);
        Request { at, session, blocks, prompt_tokens, output_tokens: 100, streams }
    };
    let requests = (0..sessions).flat_map(|session| (0..4).map(move |nth| turn(session, nth)));
    Trace::of(requests.collect(), BLOCK).unwrap()
}

fn study(trace: &Trace, speed: f64) -> Study<'_> {
    Study { trace, speed, hardware: Hardware::H100_8B, seed: 0, prefill_workers: 0 }
}

fn play(trace: &Trace, options: SchedulerOptions, speed: f64) -> SimulationRun<'_> {
    let fleet = SimulatedFleet { backends: 3, hardware: Hardware::H100_8B, block_size: trace.block_size };
    fleet.run(&mut OpenLoop { trace, speed }, &mut SchedulerRouter::new(options, &fleet, 0), true)
}

fn with(policy: BalancePolicy) -> SchedulerOptions {
    SchedulerOptions { policy, ..SchedulerOptions::default() }
}

#[test]
fn a_seed_repeats_a_run_and_another_seed_gives_another() {
    for streams in [true, false] {
        let trace = chats(100, streams);
        let run = |seed| Study { seed, ..study(&trace, 8.0) }.run(SchedulerOptions::default(), 3);
        assert_eq!(run(1), run(1));
        assert_ne!(run(1), run(2));
    }
}

#[test]
fn in_overload_every_request_is_served_or_shed_under_every_policy_and_order() {
    let policies = [
        BalancePolicy::Prefix,
        BalancePolicy::RoundRobin,
        BalancePolicy::LeastRequests,
        BalancePolicy::SessionHash,
    ];
    for (trace, policy) in
        [chats(60, true), chats(60, false)].iter().flat_map(|trace| policies.map(|policy| (trace, policy)))
    {
        for order in [QueueOrder::Hrrn, QueueOrder::Fcfs, QueueOrder::Off] {
            let run = play(trace, SchedulerOptions { order, max_requests: 20, ..with(policy) }, 100.0);
            let served = run.outcomes.iter().filter(|outcome| outcome.first_token > outcome.arrived);
            let Figures { requests, shed, .. } = Figures::of(&run);
            assert_eq!((requests, served.count() + shed), (240, 240), "{policy}, {order}");
            assert_eq!(shed > 0, order != QueueOrder::Off, "{policy}, {order}");
        }
    }
}

#[test]
fn the_references_are_what_the_trace_can_share_and_prefix_routing_comes_close() {
    let trace = chats(100, true);
    let [prefix, round_robin] = [BalancePolicy::Prefix, BalancePolicy::RoundRobin]
        .map(|policy| study(&trace, 0.5).run(with(policy), 4));
    let measured = || trace.requests.iter().enumerate().skip(60);
    let shareable = measured().map(|(nth, request)| {
        let before = trace.requests[..nth].iter().rfind(|earlier| earlier.session == request.session);
        before.map_or(2048, |before| before.blocks.len() as u32 * BLOCK)
    });
    let prompts: u32 = measured().map(|(_, request)| request.prompt_tokens).sum();
    let best = f64::from(shareable.sum::<u32>()) / f64::from(prompts);
    assert_eq!((prefix.infinite_hit_ratio, prefix.pooled_hit_ratio), (Some(best), Some(best)));
    assert!(
        prefix.hit_ratio > 0.95 * best && round_robin.hit_ratio < 0.85 * best,
        "{prefix:?}\n{round_robin:?}"
    );
}

#[test]
fn the_search_finds_a_fleet_that_suffices_where_one_backend_fewer_does_not() {
    let trace = chats(100, true);
    let objective = Objective { p90: Some(Duration::from_millis(300)), p99: None };
    let tried = study(&trace, 10.0).search(SchedulerOptions::default(), objective);
    let smallest = objective.smallest(&tried).unwrap();
    assert!(tried[&smallest].ttft.p90 <= 0.3 && tried[&(smallest - 1)].ttft.p90 > 0.3, "{tried:?}");
}

#[test]
fn a_replay_of_what_a_log_holds_finds_about_the_hits_that_were_logged() {
    let trace = chats(200, true);
    let original = play(&trace, SchedulerOptions::default(), 0.5);
    let turn_before = |request: &Request| {
        let before =
            trace.requests.iter().rfind(|other| other.session == request.session && other.at < request.at);
        before.map_or(0, |before| before.prompt_tokens)
    };
    let log = original.outcomes.iter().map(|outcome| Logged {
        at: outcome.arrived,
        cache: outcome.backend.unwrap() as u64,
        digest: None,
        prompt_tokens: outcome.request.prompt_tokens,
        // As from an engine with smaller blocks than the trace's.
        cached_tokens: match turn_before(outcome.request) {
            before if before / BLOCK * BLOCK == outcome.cached_tokens => before / 16 * 16,
            _ => outcome.cached_tokens,
        },
        output_tokens: outcome.request.output_tokens,
        streams: true,
    });
    let rebuilt = reconstruct(log.collect()).unwrap();
    let hits = |trace, policy, speed| Figures::of(&play(trace, with(policy), speed)).hit_ratio;
    for policy in [BalancePolicy::Prefix, BalancePolicy::RoundRobin] {
        let (truly, inferred) = (hits(&trace, policy, 0.5), hits(&rebuilt, policy, 1.0));
        assert!((truly - inferred).abs() < 0.05, "{policy}: {inferred} for {truly}");
    }
}

#[test]
fn logged_prompts_share_if_their_digests_are_equal_and_not_across_caches() {
    let logged = |cache, digest, cached_tokens| Logged {
        at: Duration::ZERO,
        cache,
        digest: Some(digest),
        prompt_tokens: 640,
        cached_tokens,
        output_tokens: 1,
        streams: false,
    };
    let log = vec![logged(0, 7, 0), logged(1, 7, 0), logged(0, 8, 160), logged(2, 9, 160), logged(0, 10, 0)];
    let requests = reconstruct(log).unwrap().requests;
    let shared =
        |other: &Request| other.blocks.iter().filter(|hash| requests[0].blocks.contains(hash)).count() * 16;
    assert_eq!(Vec::from_iter(requests.iter().map(shared)), [640, 640, 160, 0, 0]);
}

#[test]
fn calibration_meets_both_figures_or_refuses() {
    let millis = |millis| Some(Duration::from_millis(millis));
    let hardware = Hardware::H100_8B.calibrated(Some(5000.0), millis(30)).unwrap();
    assert!((hardware.prefill_rate() - 5000.0).abs() < 1e-6 && (hardware.token_time() - 0.03).abs() < 1e-9);
    assert_eq!(Hardware::H100X2_32B.calibrated(None, None), Some(Hardware::H100X2_32B));
    assert_eq!(Hardware::H100_8B.calibrated(Some(1e7), millis(30)), None);
    assert_eq!(Hardware::H100_8B.calibrated(Some(10.0), millis(1)), None);
}
