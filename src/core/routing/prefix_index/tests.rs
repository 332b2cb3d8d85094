use super::*;

/// Blocks of 1,000 tokens.
fn prompt(name: u64, blocks: u64) -> Fingerprint {
    Fingerprint::from_blocks((1..=blocks).map(|n| (name << 20 | n, 1000 * n)))
}

fn holding(tokens: u64, prompts: &[Fingerprint]) -> PrefixIndex {
    let mut index = PrefixIndex::new();
    index.resize(Some(tokens));
    for prompt in prompts {
        run(&mut index, prompt);
    }
    index
}

fn run(index: &mut PrefixIndex, prompt: &Fingerprint) {
    index.pin(prompt, 1.0);
    index.confirm(prompt);
    index.unpin(prompt, Duration::ZERO);
}

#[test]
fn the_oldest_prompt_loses_its_end_first() {
    let index = holding(6000, &[prompt(1, 4), prompt(2, 4)]);
    assert_eq!([1, 2, 3].map(|name| index.depth(&prompt(name, 4))), [2, 4, 0]);
}

#[test]
fn a_running_prompt_is_never_evicted() {
    let mut index = holding(6000, &[]);
    index.pin(&prompt(1, 4), 1.0);
    index.confirm(&prompt(1, 4));
    for name in 2..9 {
        run(&mut index, &prompt(name, 2));
    }
    assert_eq!([1, 7, 8].map(|name| index.depth(&prompt(name, 4))), [4, 0, 2]);
}

#[test]
fn a_prompt_that_never_ran_leaves_only_what_others_put_there() {
    let mut index = holding(9000, &[]);
    index.pin(&prompt(1, 4), 1.0);
    run(&mut index, &prompt(1, 2));
    index.unpin(&prompt(1, 4), Duration::ZERO);
    assert_eq!((index.depth(&prompt(1, 4)), index.total_tokens), (2, 2000));
}

#[test]
fn a_prompt_that_cannot_fit_evicts_nothing() {
    let mut index = holding(9000, &[prompt(1, 4)]);
    index.pin(&prompt(2, 10), 1.0);
    index.unpin(&prompt(2, 10), Duration::ZERO);
    assert_eq!((index.depth(&prompt(1, 4)), index.total_tokens), (4, 4000));
}

#[test]
fn prompts_that_never_ran_leave_the_same_blocks_as_if_they_had_not_been_sent() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut index = holding(30_000, &[]);
        let mut undisturbed = holding(30_000, &[]);
        let mut failing = Vec::new();
        for name in 0..40 {
            let served = prompt(name, random.u64(1..6));
            run(&mut index, &served);
            run(&mut undisturbed, &served);
            if random.bool() {
                let unserved = prompt(100 + random.u64(..3), random.u64(1..40));
                index.pin(&unserved, 1.0);
                if random.bool() {
                    index.presume(&unserved);
                }
                failing.push(unserved);
            }
            if !failing.is_empty() && random.bool() {
                index.unpin(&failing.swap_remove(random.usize(..failing.len())), Duration::ZERO);
            }
            assert!(index.displaced_tokens <= 30_000);
        }
        for unserved in &failing {
            index.unpin(unserved, Duration::ZERO);
        }
        let depths =
            |index: &PrefixIndex| Vec::from_iter((0..103).map(|name| index.depth(&prompt(name, 40))));
        assert_eq!(depths(&index), depths(&undisturbed), "seed {seed}");
        assert_eq!((index.total_tokens, index.displaced.len()), (undisturbed.total_tokens, 0));
    }
}

#[test]
fn a_displaced_prompt_that_is_sent_again_is_restored_whole() {
    let mut index = holding(4000, &[prompt(1, 4)]);
    index.pin(&prompt(2, 4), 1.0);
    index.presume(&prompt(2, 4));
    assert_eq!(index.depth(&prompt(1, 4)), 0);
    index.pin(&prompt(1, 2), 1.0);
    index.unpin(&prompt(2, 4), Duration::ZERO);
    index.unpin(&prompt(1, 2), Duration::ZERO);
    assert_eq!((index.depth(&prompt(1, 4)), index.idle_tokens), (4, 4000));
}

#[test]
fn a_cache_that_is_off_holds_nothing() {
    assert_eq!(holding(0, &[prompt(1, 4)]).depth(&prompt(1, 4)), 0);
}

#[test]
fn a_size_that_is_twice_too_large_or_half_is_corrected() {
    for stated in [50_000, 200_000] {
        let (mut engine, mut index) = (holding(100_000, &[]), holding(stated, &[]));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let prompt = prompt(random.u64(..60), 4);
            let [cached, predicted] = [&engine, &index].map(|cache| 1000 * cache.depth(&prompt) as u64);
            run(&mut engine, &prompt);
            run(&mut index, &prompt);
            index.correct(&prompt, predicted, cached);
        }
        assert!((85e3..115e3).contains(&index.capacity()), "{stated}: {}", index.capacity());
    }
}

#[test]
fn three_different_cold_prompts_that_should_be_warm_are_a_flush() {
    let mut index = holding(9000, &[prompt(1, 4)]);
    let depths = [2, 2, 3, 2, 3, 4].map(|name| {
        index.correct(&prompt(name, 4), 4000, 0);
        index.depth(&prompt(1, 4))
    });
    assert_eq!(depths, [4, 4, 4, 4, 4, 0]);
}

#[test]
fn tiny_prompts_cannot_outgrow_the_bound() {
    let mut index = holding(u64::MAX, &[]);
    for name in 0..MAX_BLOCKS as u64 + 100 {
        run(&mut index, &prompt(name, 1));
    }
    assert_eq!((index.slots.len(), index.nodes.len()), (MAX_BLOCKS, MAX_BLOCKS + 2));
}

#[test]
fn a_prompt_that_never_ran_evicts_nothing_at_the_bound_on_blocks() {
    let mut index = holding(u64::MAX, &[prompt(1, MAX_BLOCKS as u64 - 1)]);
    index.pin(&prompt(2, 500), 1.0);
    run(&mut index, &prompt(3, 1));
    index.unpin(&prompt(2, 500), Duration::ZERO);
    assert_eq!(index.slots.len(), MAX_BLOCKS);
}
