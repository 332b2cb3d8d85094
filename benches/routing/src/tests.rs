use std::num::NonZeroUsize;

use clap::ValueEnum;

use crate::case::{Case, Contender};
use crate::contest::{Comparison, OURS, peers};
use crate::fairness;
use crate::generate::TraceGenerator;
use crate::memo::RunCache;
use crate::peers::PeerRule;
use crate::tables::Table;
use crate::workload::{Workload, WorkloadKind};
use routing_bench::sessions;
use tokenweir::unstable::simulate::figures::Figures;
use tokenweir::unstable::simulate::hardware::Hardware;

fn contest<'a>(workload: &'a Workload, run_cache: &'a RunCache) -> Comparison<'a> {
    Comparison { workload, hardware: Hardware::H100_8B, backends: 2, seeds: &[0], run_cache }
}

/// Sessions of five turns, each 512 tokens longer than the last.
fn sessions(count: usize) -> Workload {
    let turn = |nth: u64| {
        let tokens = 16_384 + 512 * nth;
        serde_json::json!({"in": tokens, "out": 20, "think_time": 1.5, "hash_runs": [[1, tokens / 64]]})
    };
    let line = format!("{}\n", serde_json::json!({"requests": Vec::from_iter((0..5).map(turn))}));
    Workload::like(WorkloadKind::Code, sessions::read(line.repeat(count).as_bytes()).unwrap())
}

#[test]
fn every_table_has_a_figure_in_every_column_on_generated_traffic() {
    let mut generator = TraceGenerator::new(0);
    let unshared = generator.unshared(100);
    let workloads = [Workload::like(WorkloadKind::Hot, generator.with_tools(unshared))];
    let run_cache = RunCache::default();
    let contests = workloads.each_ref().map(|workload| contest(workload, &run_cache));
    for table in Table::value_variants().iter().filter(|&&table| table != Table::Sessions) {
        let text = table.render(&contests, NonZeroUsize::MIN);
        let lines = Vec::from_iter(text.lines().skip(2));
        let columns = |line: &&str| line.matches('|').count();
        assert!(lines.len() > 2 && lines.iter().all(|line| columns(line) == columns(&lines[0])), "{text}");
        assert!(!text.contains("NaN") && !text.contains(" - "), "{text}");
    }
}

#[test]
fn the_knee_is_where_the_best_peer_starts_to_miss_the_objective() {
    let (workload, run_cache) =
        (Workload::like(WorkloadKind::Nosh, TraceGenerator::new(0).unshared(1000)), RunCache::default());
    let contest = contest(&workload, &run_cache);
    let knee = contest.knee().unwrap();
    let p90 = |share: f64| contest.best_peer(share * knee, |figures| figures.ttft.p90);
    assert!(p90(0.9) < workload.objective.p90 && workload.objective.p90 < p90(1.1), "{knee}");
}

#[test]
fn every_router_finds_most_of_what_one_cache_would_hold_of_a_chat() {
    let (workload, run_cache) =
        (Workload::like(WorkloadKind::Hot, TraceGenerator::new(0).chat(400)), RunCache::default());
    let contest = contest(&workload, &run_cache);
    let pooled = contest.at(OURS, 1.0).mean(|figures| figures.pooled_hit_ratio.unwrap());
    for contender in peers().chain([OURS]) {
        let found = contest.at(contender, 1.0).mean(|figures| figures.hit_ratio);
        assert!(pooled > 0.9 && found > 0.98 * pooled, "{contender:?}: {found} of {pooled}");
    }
}

#[test]
fn a_closed_loop_plays_each_session_in_order_and_shares_only_its_start() {
    let case = Case { contender: OURS, hardware: Hardware::H100_8B, backends: 1, load: 3.0, seed: 0 };
    let Figures { requests, hit_ratio, .. } = case.run(&sessions(200));
    // A first turn finds the shared 8k, and each other the turn before it.
    let expected = (8192.0 + 4.0 * 16_384.0 + 512.0 * 6.0) / (5.0 * 16_384.0 + 512.0 * 10.0);
    assert!(requests == 8000 && (hit_ratio - expected).abs() < 0.001, "{requests}, {hit_ratio}");
    assert!(sessions::read(&b"{\"requests\":[]}\n{}"[..]).unwrap_err().starts_with("line 2: missing field"));
}

#[test]
fn the_peers_runs_are_kept_for_the_next_time_and_ours_are_not() {
    let (folder, workload) = (
        tempfile::tempdir().unwrap(),
        Workload::like(WorkloadKind::Nosh, TraceGenerator::new(0).unshared(50)),
    );
    let run = |contender, seed| {
        Case { contender, hardware: Hardware::H100_8B, backends: 4, load: 9.0, seed }.run(&workload)
    };
    let again = |contender, seed| {
        let (run_cache, is_peer) = (RunCache::in_folder(folder.path()).unwrap(), contender != OURS);
        run_cache.get_or_run(format!("{contender:?}"), is_peer, || run(contender, seed))
    };
    let peer = Contender::Peer(PeerRule::LlmdSticky);
    assert_ne!(run(peer, 0), run(peer, 1));
    assert_eq!(again(peer, 0), again(peer, 1));
    assert_ne!(again(OURS, 0), again(OURS, 1));
}

#[test]
fn under_a_flood_a_higher_priority_starts_promptly_and_the_flood_keeps_its_throughput() {
    // The others take too long without optimisation.
    for flood in [0, 3, 5].map(|nth| fairness::FLOODS[nth]) {
        let result = flood.play(2, Some(1), 0);
        assert!(result.delay < 1.0 && result.throughput > 0.9, "{} s, {}", result.delay, result.throughput);
    }
}

#[test]
fn weights_hold_between_conversations_and_cost_few_cache_hits() {
    let contest = fairness::CONTESTS[3];
    let fleet = fairness::fleet(2, contest.hardware);
    let [weighted, equal] = [fairness::WEIGHTS, [1.0; 3]]
        .map(|weights| contest.play(&fleet, &mut fairness::weighted(&fleet, weights, 0), 0));
    assert!(weighted.shares.iter().all(|share| (share - 1.0).abs() < 0.05), "{:?}", weighted.shares);
    assert!(equal.hit_ratio > 0.5 && weighted.hit_ratio > 0.95 * equal.hit_ratio);
}

#[test]
fn sessions_that_outgrow_the_cache_make_more_turns_than_without_a_queue_and_wait_within_the_bound() {
    let turn = |nth: u64| {
        let tokens = 60_000 + 512 * nth;
        serde_json::json!({"in": tokens, "out": 20, "think_time": 3.0, "hash_runs": [[1, tokens / 64]]})
    };
    let line = format!("{}\n", serde_json::json!({"requests": Vec::from_iter((0..40).map(turn))}));
    let workload = Workload::like(WorkloadKind::Code, sessions::read(line.repeat(300).as_bytes()).unwrap());
    let run = |contender| {
        Case { contender, hardware: Hardware::H100_8B, backends: 1, load: 14.0, seed: 0 }.run(&workload)
    };
    let (ours, theirs) = (run(OURS), run(Contender::Peer(PeerRule::Smg)));
    assert!(
        ours.rate > 1.15 * theirs.rate
            && ours.hit_ratio > 2.0 * theirs.hit_ratio
            && ours.ttft.max < 180.0
            && ours.shed == 0,
        "{ours:?}\n{theirs:?}"
    );
}
