//! Parameters that can take the randomness away: temperature, top_k, top_p, min_p and seed.
//!
//! The control is a hot request whose replies all differ. The test is the same request with one
//! value changed. If that field is dropped on the way, the two are one and the same request.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::bench::{Bench, Sampling};
use super::reply::{Failure, quote};
use super::report::Judged;

/// Prompt and reply length, tried in turn until one decides. Another prompt gets away from an exact
/// tie between two tokens; more tokens get past the set phrase with which reasoning starts.
const ROUNDS: [(&str, u64); 4] = [
    ("Random words:", 4),
    ("Write a list of unrelated words, with no introduction.", 8),
    ("Begin a story with an unusual word.", 16),
    ("Random words:", 48),
];
const VARIED: usize = 6;
const REPEATED: usize = 5;
/// A tie makes two versions of a greedy reply, so two need more samples to count as a repeat.
const REPEATED_WITH_A_TIE: usize = 9;
/// About one token.
const SLACK_CHARS: usize = 4;

/// Each round's control, shared between the tests; `None` if it did not vary.
#[derive(Default)]
pub struct Controls {
    rounds: HashMap<usize, Option<Control>>,
}

#[derive(Clone)]
struct Control {
    texts: Vec<String>,
    /// No two of the texts share more characters than this.
    shared: usize,
    /// Each request needs a seed of its own, because the server has a fixed one.
    seeded: bool,
}

pub fn seed(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    let seed = bench.fresh_seed();
    repeats(bench, field, json!(seed))
}

pub fn repeats(bench: &mut Bench, field: &'static str, value: Value) -> Result<Judged, Failure> {
    let fields = json!({field: value});
    let mut doubt = None;
    let mut narrowed = false;
    for round in 0..ROUNDS.len() {
        let Some(control) = control(bench, round)? else { continue };
        if field == "seed" && control.seeded && !bench.defeats_caches()? {
            return Ok(Judged::inconclusive("equal requests repeat without a seed too, as from a cache"));
        }
        let mut texts = Vec::new();
        while needs_more(&texts) {
            texts.push(sample(bench, round, control.seeded, &fields)?);
        }
        let (count, versions) = (texts.len(), distinct(&texts, usize::MAX));
        let seen = match versions {
            1 => format!("{value} gave {} {count} times", quote(&texts[0])),
            _ => format!("{value} gave {versions} different replies in {count}"),
        };
        let evidence = format!("{seen}; the hot control gave {VARIED} in {VARIED}");
        let plain = |text: &String| !text.trim().is_empty() && !control.texts.contains(text);
        if versions <= 2 && texts.iter().all(plain) {
            return Ok(Judged::honoured(evidence));
        }
        // Ties also part replies, given enough tokens, but not as early as sampling does.
        let part_early = distinct(&texts, control.shared + 1 + SLACK_CHARS) + 1 >= count;
        if versions == count && part_early && !narrowed {
            return Ok(Judged::ignored(evidence));
        }
        narrowed |= versions * 2 <= count;
        doubt = Some(format!("neither a repeat nor as varied as the control: {evidence}"));
    }
    if let Some(doubt) = doubt {
        return Ok(Judged::inconclusive(doubt));
    }
    // A refusal needs no variety to show.
    bench.ask(ROUNDS[0].0, 1, Sampling::Hot, &fields)?;
    Ok(Judged::inconclusive(
        "replies hardly vary even at temperature 2 without filters: something forces greedy sampling, fixes the seed or caches",
    ))
}

fn needs_more(texts: &[String]) -> bool {
    let enough = match distinct(texts, usize::MAX) {
        0 | 1 => REPEATED,
        2 => REPEATED_WITH_A_TIE,
        _ => VARIED,
    };
    texts.len() < enough
}

fn control(bench: &mut Bench, round: usize) -> Result<Option<Control>, Failure> {
    if let Some(known) = bench.controls.rounds.get(&round) {
        return Ok(known.clone());
    }
    let mut texts = hot_texts(bench, round, false)?;
    let seeded = distinct(&texts, usize::MAX) == 1;
    if seeded {
        match hot_texts(bench, round, true) {
            Err(Failure::Refused(_)) => {}
            other => texts = other?,
        }
    }
    // Replies that part only near their end could as well have come out alike.
    let mut lengths: Vec<_> = texts.iter().map(|text| text.chars().count()).collect();
    lengths.sort_unstable();
    let half = lengths[lengths.len() / 2] / 2;
    let shared = (0..=half).find(|shared| distinct(&texts, shared + 1) == VARIED);
    let control = shared.map(|shared| Control { texts, shared, seeded });
    bench.controls.rounds.insert(round, control.clone());
    Ok(control)
}

/// Ends at the first repeat, which already spoils the control.
fn hot_texts(bench: &mut Bench, round: usize, seeded: bool) -> Result<Vec<String>, Failure> {
    let mut texts = Vec::new();
    while texts.len() < VARIED && distinct(&texts, usize::MAX) == texts.len() {
        texts.push(sample(bench, round, seeded, &json!({}))?);
    }
    Ok(texts)
}

fn sample(bench: &mut Bench, round: usize, seeded: bool, fields: &Value) -> Result<String, Failure> {
    let (prompt, tokens) = ROUNDS[round];
    let mut fields = fields.clone();
    if seeded && fields.get("seed").is_none() {
        fields["seed"] = json!(bench.fresh_seed());
    }
    Ok(bench.ask(prompt, tokens, Sampling::Hot, &fields)?.text)
}

/// How many different texts there are, going by their first `chars` characters.
fn distinct(texts: &[String], chars: usize) -> usize {
    texts.iter().map(|text| text.chars().take(chars).collect::<String>()).collect::<HashSet<_>>().len()
}
