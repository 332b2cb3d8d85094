use serde_json::json;

use super::super::fingerprint::tests::of;
use super::*;

fn fleet(size: usize, port: usize) -> (Scheduler, Vec<BackendId>) {
    let ids: Vec<_> = (0..size).map(|n| BackendId::of(&format!("http://gpu-{n}:{port}"))).collect();
    let mut scheduler = Scheduler::new();
    scheduler.set_backends(&ids);
    (scheduler, ids)
}

fn chat(system: usize, conversation: usize, turns: usize) -> Fingerprint {
    let said = (0..2 * turns - 1).map(|n| json!({"role": "user", "content": format!("{conversation}: {n}")}));
    let system = (system > 0).then(|| json!({"role": "system", "content": "x".repeat(system)}));
    of(&json!({"messages": system.into_iter().chain(said).collect::<Vec<_>>()}).to_string())
}

/// Places each prompt, with `at_once` in flight at a time.
fn run(
    scheduler: &mut Scheduler,
    ids: &[BackendId],
    prompts: &[Fingerprint],
    at_once: usize,
    streams: bool,
) -> Vec<BackendId> {
    let mut chosen = Vec::new();
    for batch in prompts.chunks(at_once) {
        let open: Vec<_> = batch
            .iter()
            .map(|prompt| scheduler.place(Duration::ZERO, prompt, streams, ids).unwrap())
            .collect();
        for mut placement in open {
            chosen.push(placement.backend);
            scheduler.finished(&mut placement);
        }
    }
    assert!(scheduler.backends.values().all(|load| load.cost(Duration::ZERO, 0) == 0));
    chosen
}

#[test]
fn conversations_behind_one_system_prompt_spread_and_return() {
    for (port, at_once, streams) in
        (0..50).flat_map(|port| [(port, 1, false), (port, 8, true), (port, 40, false)])
    {
        let (mut scheduler, ids) = fleet(2, port);
        let turn = |turns| (0..40).map(|conversation| chat(8000, conversation, turns)).collect::<Vec<_>>();
        let first = run(&mut scheduler, &ids, &turn(1), at_once, streams);
        let on_one = first.iter().filter(|&&id| id == ids[0]).count();
        assert!((18..=22).contains(&on_one), "{on_one} of 40, port {port}, {at_once} at once");
        assert_eq!(
            run(&mut scheduler, &ids, &turn(2), at_once, streams),
            first,
            "port {port}, {at_once} at once"
        );
    }
}

#[test]
fn one_conversation_stays_however_long_it_is_alone() {
    let (mut scheduler, ids) = fleet(4, 0);
    let chosen =
        run(&mut scheduler, &ids, &(1..60).map(|turns| chat(500, 0, turns)).collect::<Vec<_>>(), 1, true);
    assert!(chosen.iter().all(|&id| id == chosen[0]));
}

#[test]
fn a_repeated_prompt_stays_while_its_backend_is_idle_and_spreads_in_a_burst() {
    let (mut scheduler, ids) = fleet(4, 0);
    let same = vec![chat(8000, 0, 1); 200];
    let calm = run(&mut scheduler, &ids, &same[..20], 1, false);
    assert!(calm.iter().all(|&id| id == calm[0]));
    let burst = run(&mut scheduler, &ids, &same, 200, true);
    assert!(ids.iter().all(|id| burst.iter().filter(|&chosen| chosen == id).count() < 90));
}

#[test]
fn load_outweighs_a_short_prefix_but_not_a_long_one() {
    for (system, reason) in [(100, Reason::Load), (100_000, Reason::Prefix)] {
        let (mut scheduler, ids) = fleet(2, 0);
        run(&mut scheduler, &ids[..1], &[chat(system, 0, 1)], 1, true);
        scheduler.backends.get_mut(&ids[0]).unwrap().in_flight = 60;
        assert_eq!(scheduler.place(Duration::ZERO, &chat(system, 0, 2), true, &ids).unwrap().reason, reason);
    }
}

#[test]
fn replicas_place_cold_prompts_alike() {
    let prompts: Vec<_> = (0..50).map(|conversation| chat(0, conversation, 1)).collect();
    let ((mut one, ids), (mut other, _)) = (fleet(4, 0), fleet(4, 0));
    let chosen = run(&mut one, &ids, &prompts, 1, true);
    let backwards: Vec<_> = prompts.into_iter().rev().collect();
    assert!(run(&mut other, &ids, &backwards, 1, true).iter().rev().eq(&chosen));
    assert!(ids.iter().all(|id| chosen.contains(id)));
}

#[test]
fn a_restarted_backend_holds_nothing() {
    let (mut scheduler, ids) = fleet(2, 0);
    let home = run(&mut scheduler, &ids, &[chat(4000, 0, 1)], 1, true)[0];
    scheduler.observed(home, None, true);
    let placement = scheduler.place(Duration::ZERO, &chat(4000, 0, 2), true, &ids).unwrap();
    assert_eq!((placement.reason, placement.predicted(None)), (Reason::Cold, 0));
}

#[test]
fn long_conversations_that_come_one_after_another_spread_too() {
    let (mut scheduler, ids) = fleet(2, 0);
    let prompts: Vec<_> = (0..400).map(|request| chat(8000, request / 10, request % 10 + 1)).collect();
    let chosen = run(&mut scheduler, &ids, &prompts, 1, false);
    assert!(chosen.chunks(10).all(|turns| turns.iter().all(|&id| id == turns[0])));
    assert!((140..=260).contains(&chosen.iter().filter(|&&id| id == ids[0]).count()));
}

#[test]
fn questions_on_many_documents_stay_with_their_document() {
    let (mut scheduler, ids) = fleet(2, 0);
    let prompts: Vec<_> = (0..200).map(|request| chat(100 + request % 20, request, 1)).collect();
    let chosen = run(&mut scheduler, &ids, &prompts, 1, false);
    assert!(chosen.chunks(20).all(|round| round == &chosen[..20]));
}
