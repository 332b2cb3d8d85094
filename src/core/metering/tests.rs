use super::*;

fn work(caller: u64, prompt_bytes: u64) -> Work {
    Work {
        model: 0,
        caller,
        backend: 0,
        generates: true,
        size: RequestSize { prompt_bytes, sequences: 1, continues: false },
        cached_share: 0.0,
        output_limit: None,
        context: None,
    }
}

fn usage(prompt: u64, output: u64) -> Usage {
    Usage { prompt_tokens: Some(prompt), completion_tokens: Some(output), ..Usage::default() }
}

fn unstreamed(milliseconds: u64) -> Timing {
    Timing { duration: Duration::from_millis(milliseconds), stream: None }
}

fn streamed(short_pieces: u64) -> Extent {
    Extent::Streamed(OutputSize { short_pieces, long_bytes: 0 })
}

fn unseen(milliseconds: u64) -> Extent {
    Extent::Unseen { time: Duration::from_millis(milliseconds), has_read_prompt: false }
}

/// Returns the prompt's tokens and the output's.
fn estimate(estimator: &UsageEstimator, work: Work, extent: Extent) -> [u64; 2] {
    let usage = estimator.complete(&work, Usage::default(), extent);
    assert!(usage.estimated.prompt && usage.estimated.completion, "{usage:?}");
    [usage.prompt_tokens.unwrap(), usage.completion_tokens.unwrap()]
}

#[track_caller]
fn assert_near(got: u64, expected: u64, share: f64) {
    assert!(got.abs_diff(expected) as f64 <= expected as f64 * share, "{got} is not near {expected}");
}

#[test]
fn each_key_has_its_own_density_and_a_new_key_starts_from_the_models() {
    let mut estimator = UsageEstimator::new();
    for bytes in (1..=40).map(|step| 60 * step) {
        estimator.learn(&work(1, bytes), usage(30 + bytes / 5, 1), unstreamed(10));
        estimator.learn(&work(2, bytes), usage(30 + bytes / 2, 1), unstreamed(10));
    }
    let prompt = |caller, bytes| estimate(&estimator, work(caller, bytes), streamed(1))[0];
    assert_near(prompt(1, 100_000), 20_030, 0.02);
    assert_near(prompt(2, 100_000), 50_030, 0.02);
    assert_near(prompt(1, 100), 50, 0.1);
    assert_near(prompt(3, 100_000), 35_030, 0.02);
}

#[test]
fn prompts_of_one_size_do_not_mislead_about_another() {
    let after = |bytes, tokens, asked| {
        let mut estimator = UsageEstimator::new();
        (0..100).for_each(|_| estimator.learn(&work(1, bytes), usage(tokens, 1), unstreamed(10)));
        estimate(&estimator, work(1, asked), streamed(1))[0]
    };
    assert_near(after(8, 32, 100_000), 25_000, 0.15);
    assert_near(after(10_000, 5000, 100), 66, 0.05);
}

#[test]
fn a_stored_conversation_has_the_usual_length_and_teaches_no_density() {
    let mut estimator = UsageEstimator::new();
    let mut continued = work(1, 40);
    continued.size.continues = true;
    estimator.learn(&continued, usage(9000, 1), unstreamed(10));
    assert_eq!(estimate(&estimator, work(1, 40), streamed(1))[0], 26);
    assert_near(estimate(&estimator, continued, streamed(1))[0], 9000, 0.01);
}

#[test]
fn a_stream_counts_its_events_at_the_tokens_that_they_are_known_to_hold() {
    for (tokens_in_20_events, expected) in [(20, 100), (21, 100), (61, 300)] {
        let mut estimator = UsageEstimator::new();
        let size = OutputSize { short_pieces: 20, long_bytes: 0 };
        let timing = Timing { stream: Some((Duration::ZERO, size)), ..unstreamed(10) };
        (0..10).for_each(|_| estimator.learn(&work(1, 40), usage(20, tokens_in_20_events), timing));
        assert_eq!(estimate(&estimator, work(1, 40), streamed(100))[1], expected);
    }
}

#[test]
fn tokens_that_a_lagging_engine_joined_do_not_change_what_a_single_event_is_worth() {
    // A token has 8 bytes, and of each stream's 100 some come joined.
    let size = |joined: u64| OutputSize { short_pieces: 100 - joined, long_bytes: 8 * joined };
    let mut estimator = UsageEstimator::new();
    for joined in [0, 40, 10, 60, 0, 20] {
        let timing = Timing { stream: Some((Duration::ZERO, size(joined))), ..unstreamed(10) };
        estimator.learn(&work(1, 40), usage(20, 100), timing);
    }
    for joined in [0, 50] {
        assert_near(estimate(&estimator, work(1, 40), Extent::Streamed(size(joined)))[1], 100, 0.02);
    }
}

#[test]
fn unseen_output_follows_from_the_backends_pace_and_keeps_to_its_limits() {
    // The backend takes 1 ms for a token of the prompt, and 50 ms for one of output.
    let mut estimator = UsageEstimator::new();
    for round in 0..40 {
        let (prompt, output) = (116 + 300 * (round % 7), 20 + 30 * (round % 5));
        estimator.learn(&work(1, 4 * (prompt - 16)), usage(prompt, output), unstreamed(prompt + 50 * output));
    }
    let asked = work(1, 4 * 984);
    assert_near(estimate(&estimator, asked, unseen(6000))[1], 100, 0.02);
    assert_eq!(estimate(&estimator, asked, unseen(500)), [0, 0]);
    assert_eq!(estimate(&estimator, Work { output_limit: Some(7), ..asked }, unseen(6000)), [1000, 7]);
    assert_eq!(estimate(&estimator, Work { context: Some(1009), ..asked }, unseen(6000)), [1000, 9]);
    assert_near(estimate(&estimator, asked, Extent::Continuing(Duration::ZERO))[1], 80, 0.05);
}

#[test]
fn what_the_engine_reported_stays_and_cached_tokens_are_estimated_only_where_it_reports_them() {
    let mut estimator = UsageEstimator::new();
    let warm = Work { cached_share: 0.5, ..work(1, 4 * 984) };
    assert_eq!(estimator.complete(&warm, Usage::default(), streamed(3)).cached_tokens, None);
    estimator.learn(&warm, Usage { cached_tokens: Some(496), ..usage(1000, 1) }, unstreamed(10));
    assert_eq!(estimator.complete(&warm, Usage::default(), streamed(3)).cached_tokens, Some(496));

    let opened = Usage { prompt_tokens: Some(1000), ..Usage::default() };
    let closed = estimator.complete(&warm, opened, streamed(3));
    assert_eq!(
        (closed.reported(), closed.cached_tokens, closed.completion_tokens),
        (opened, Some(496), Some(3))
    );
    assert_eq!(estimator.complete(&warm, opened, Extent::Refused), Usage::NOTHING);
}
