//! The fuzz targets' checks, on the same mutations of their seeds in every run.

use std::fs;
use std::path::Path;

use fastrand::Rng;

/// What parsers care about, between bars.
const TOKENS: &str = "\"|\\|\\\\|\\\"|\\n|\\/|\\u00e9|\\u0022|\\u000a|\\ud83d|\\ude42|\\u12|\\x|é|🙂|\u{1}|\n|\r\n|\n\n| \
                      |,|:|[|]|{|}|{{|}}|(|)|'|`|#|$|0|-|.|e|123456789|null|\"a\":1,|\"a\":{},|data:|vllm:";

fn holds(target: &str, check: fn(&[u8]) -> bool, cases: usize) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds").join(target);
    let mut seeds: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect();
    seeds.sort();
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for seed in seeds.iter().cycle().take(cases) {
        let mut input = seed.clone();
        (0..rng.usize(..4)).for_each(|_| mutate(&mut input, &mut rng));
        let verdict = std::panic::catch_unwind(|| check(&input));
        accepted += usize::from(verdict.unwrap_or_else(|_| panic!("{target}: {}", input.escape_ascii())));
    }
    assert!(accepted > cases / 5, "only {accepted} of {cases} inputs got past the parser");
}

fn mutate(input: &mut Vec<u8>, rng: &mut Rng) {
    let mut some_range = |longest: usize| {
        let start = rng.usize(..=input.len());
        start..input.len().min(start + rng.usize(..=longest))
    };
    let (place, source) = (some_range(2), some_range(80));
    let new = match rng.u8(..8) {
        0 => vec![rng.u8(..)],
        1 => input[source].to_vec(),
        _ => rng.choice(Vec::from_iter(TOKENS.split('|'))).unwrap().repeat(rng.usize(1..3)).into_bytes(),
    };
    input.splice(place, new);
}

#[test]
fn a_body_is_read_and_edited_as_a_tree_would_be_and_its_spelling_leaves_no_fingerprint() {
    holds("body", tokenweir_fuzz::body, 900);
}

#[test]
fn events_survive_any_split_and_samples_any_label() {
    holds("reply", tokenweir_fuzz::reply, 2000);
}

#[test]
fn lint_places_the_names_in_any_file() {
    holds("lint", tokenweir_fuzz::lint, 300);
}
