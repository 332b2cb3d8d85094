use super::*;

const BLOCK: u32 = 256;

fn job(id: JobId, first_block: u64, prompt_tokens: u32, output_tokens: u32) -> Job {
    let blocks = (first_block..).take((prompt_tokens / BLOCK) as usize).collect();
    Job { id, blocks, prompt_tokens, output_tokens, is_prefilled: false }
}

fn drain(engine: &mut Engine) -> Vec<Event> {
    std::iter::from_fn(|| engine.poll(Duration::MAX)).collect()
}

fn find(events: &[Event], id: JobId, stage: Stage) -> Event {
    *events.iter().find(|event| (event.id, event.stage) == (id, stage)).unwrap()
}

fn assert_near(found: Duration, seconds: f64) {
    assert!((found.as_secs_f64() - seconds).abs() < 1e-7, "{found:?} is not {seconds} s");
}

#[test]
fn a_lone_job_takes_what_the_formula_says() {
    let mut engine = Engine::new(Hardware::H100_8B, BLOCK);
    engine.submit(Duration::ZERO, job(0, 0, 10_000, 101));
    let events = drain(&mut engine);
    // On its way, then two steps of prefill.
    let first = 0.015 + 2.0 * 1e-3 + 10_000.0 * 24e-6 + 1.05e-9 * 10_000.0 * 10_000.0 / 2.0;
    let decode: f64 = (1..=100).map(|made| 6e-3 + 47e-9 * f64::from(10_000 + made)).sum();
    assert_near(find(&events, 0, Stage::FirstToken).at, first);
    assert_near(find(&events, 0, Stage::Finished).at, first + decode);
}

#[test]
fn a_repeated_prompt_is_cached_but_for_its_last_token() {
    let mut engine = Engine::new(Hardware::H100_8B, BLOCK);
    for (id, tokens) in [1024, 1024, 2000].into_iter().enumerate() {
        engine.submit(Duration::from_secs(id as u64), job(id, 0, tokens, 1));
    }
    let events = drain(&mut engine);
    assert_eq!([0, 1, 2].map(|id| find(&events, id, Stage::FirstToken).cached_tokens), [0, 1023, 1024]);
}

#[test]
fn an_arrival_waits_for_one_decode_step_and_not_for_the_whole_run_of_them() {
    let mut engine = Engine::new(Hardware::H100_8B, BLOCK);
    engine.submit(Duration::ZERO, job(0, 0, 100, 1000));
    engine.submit(Duration::from_secs(1), job(1, 100, 100, 1));
    let admitted = find(&drain(&mut engine), 1, Stage::Admitted).at;
    assert!((1005..1012).contains(&admitted.as_millis()), "{admitted:?}");
}

#[test]
fn each_step_yields_one_token() {
    let mut engine = Engine::new(Hardware::H100_8B, BLOCK);
    engine.submit(Duration::ZERO, job(7, 0, 100, 5));
    let mut seen = Vec::new();
    for now in (0..100).map(Duration::from_millis) {
        while engine.poll(now).is_some() {}
        seen.extend(engine.produced(now));
    }
    seen.dedup();
    assert_eq!(seen, [(7, 1), (7, 2), (7, 3), (7, 4)]);
}

#[test]
fn a_job_waits_for_memory_and_one_that_can_never_fit_runs_alone() {
    let mut engine = Engine::new(Hardware { cache_tokens: 4096, ..Hardware::H100_8B }, BLOCK);
    engine.submit(Duration::ZERO, job(0, 0, 2048, 1024));
    engine.submit(Duration::ZERO, job(1, 100, 9000, 2));
    while engine.poll(Duration::from_secs(1)).is_some() {}
    assert_eq!((engine.waiting(), engine.running(), engine.cache().held() as u32 * BLOCK), (1, 1, 3072));
    let events = drain(&mut engine);
    assert_eq!(find(&events, 1, Stage::Admitted).at, find(&events, 0, Stage::Finished).at);
    assert_eq!((events.last().unwrap().id, engine.cache().held()), (1, 0));
}

#[test]
fn a_job_that_is_cancelled_at_any_time_leaves_nothing_behind() {
    for millis in (0..1500).step_by(7) {
        let (mut engine, now) = (Engine::new(Hardware::H100_8B, BLOCK), Duration::from_millis(millis));
        engine.submit(Duration::ZERO, job(0, 0, 20_000, 50));
        engine.submit(Duration::from_millis(20), job(1, 0, 21_000, 300));
        engine.cancel(now, 0);
        let stages = Vec::from_iter(drain(&mut engine).iter().map(|event| (event.id, event.stage)));
        assert_eq!(stages, [(1, Stage::Admitted), (1, Stage::FirstToken), (1, Stage::Finished)]);
        assert_eq!((engine.context, engine.cache().held(), engine.deadline()), (0, 0, None));
    }
}

#[test]
fn a_cancelled_prefill_leaves_only_what_was_computed_in_the_cache() {
    let (mut engine, long) = (Engine::new(Hardware::H100_8B, BLOCK), job(0, 0, 20_000, 1));
    engine.submit(Duration::ZERO, long.clone());
    engine.cancel(Duration::from_millis(100), 0);
    assert_eq!(engine.cache().depth(&long.blocks), 8192 / 256);
}
