//! Parameters that can take the randomness away: temperature, top_k, top_p, min_p and seed.
//!
//! The control is a hot request whose replies all differ. The test is the same request with one
//! value changed. If that field is dropped on the way, the two are one and the same request.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::reply::{RequestFailure, quote};
use super::report::TestResult;
use super::session::{ProbeSession, SamplingMode};

/// The prompts and reply lengths to try, in order, until one gives a verdict. Another prompt avoids an exact
/// tie between two tokens; more tokens get past the set phrase with which reasoning starts.
const ROUNDS: [(&str, u64); 4] = [
    ("Random words:", 4),
    ("Write a list of unrelated words, with no introduction.", 8),
    ("Begin a story with an unusual word.", 16),
    ("Random words:", 48),
];
/// How many different replies show that sampling is random.
const VARIED_SAMPLES: usize = 6;
/// How many equal replies show that sampling is deterministic.
const REPEATED_SAMPLES: usize = 5;
/// A tie makes two versions of a greedy reply, so two need more samples to count as a repeat.
const REPEATED_SAMPLES_WITH_TIE: usize = 9;
/// How much later than the control's the replies may diverge, and still count as random. It is about a token.
const SLACK_CHARS: usize = 4;

/// Each round's control, which the tests share. A round has `None` if its replies did not vary.
#[derive(Default)]
pub struct ControlCache {
    rounds: HashMap<usize, Option<HotControl>>,
}

#[derive(Clone)]
struct HotControl {
    texts: Vec<String>,
    /// No two of the texts share more characters than this.
    common_prefix_chars: usize,
    /// Whether each request needs a seed of its own, because the server has a fixed one.
    needs_seed: bool,
}

pub fn seed(session: &mut ProbeSession, field: &'static str) -> Result<TestResult, RequestFailure> {
    let seed = session.fresh_seed();
    makes_replies_repeat(session, field, json!(seed))
}

/// Tests that `value` in `field` makes hot requests give the same reply.
pub fn makes_replies_repeat(
    session: &mut ProbeSession,
    field: &'static str,
    value: Value,
) -> Result<TestResult, RequestFailure> {
    let fields = json!({field: value});
    let mut undecided = None;
    let mut has_narrowed = false;
    for round in 0..ROUNDS.len() {
        let Some(control) = control_for_round(session, round)? else { continue };
        if field == "seed" && control.needs_seed && !session.defeats_caches()? {
            return Ok(TestResult::inconclusive("equal requests repeat without a seed too, as from a cache"));
        }
        let mut texts = Vec::new();
        while needs_more(&texts) {
            texts.push(sample(session, round, control.needs_seed, &fields)?);
        }
        let count = texts.len();
        let versions = count_distinct(&texts, usize::MAX);
        let observed = match versions {
            1 => format!("{value} gave {} {count} times", quote(&texts[0])),
            _ => format!("{value} gave {versions} different replies in {count}"),
        };
        let evidence = format!("{observed}; the hot control gave {VARIED_SAMPLES} in {VARIED_SAMPLES}");
        let is_unlike_control = |text: &String| !text.trim().is_empty() && !control.texts.contains(text);
        if versions <= 2 && texts.iter().all(is_unlike_control) {
            return Ok(TestResult::honoured(evidence));
        }
        // Given enough tokens, ties also make replies diverge, but not as early as sampling does.
        let diverges_early =
            count_distinct(&texts, control.common_prefix_chars + 1 + SLACK_CHARS) + 1 >= count;
        if versions == count && diverges_early && !has_narrowed {
            return Ok(TestResult::ignored(evidence));
        }
        has_narrowed |= versions * 2 <= count;
        undecided = Some(format!("neither a repeat nor as varied as the control: {evidence}"));
    }
    if let Some(undecided) = undecided {
        return Ok(TestResult::inconclusive(undecided));
    }
    // The field is sent all the same, in case the server refuses it.
    session.send(ROUNDS[0].0, 1, SamplingMode::Hot, &fields)?;
    Ok(TestResult::inconclusive(
        "replies hardly vary even at temperature 2 without filters: something forces greedy sampling, fixes the seed or caches",
    ))
}

fn needs_more(texts: &[String]) -> bool {
    let enough = match count_distinct(texts, usize::MAX) {
        0 | 1 => REPEATED_SAMPLES,
        2 => REPEATED_SAMPLES_WITH_TIE,
        _ => VARIED_SAMPLES,
    };
    texts.len() < enough
}

/// Returns a round's control, and samples it on first use.
fn control_for_round(session: &mut ProbeSession, round: usize) -> Result<Option<HotControl>, RequestFailure> {
    if let Some(known) = session.controls.rounds.get(&round) {
        return Ok(known.clone());
    }
    let mut texts = hot_texts(session, round, false)?;
    let needs_seed = count_distinct(&texts, usize::MAX) == 1;
    if needs_seed {
        match hot_texts(session, round, true) {
            Err(RequestFailure::Refused(_)) => {}
            other => texts = other?,
        }
    }
    // Replies that diverge only near their end could as well have come out alike.
    let mut lengths: Vec<_> = texts.iter().map(|text| text.chars().count()).collect();
    lengths.sort_unstable();
    let half = lengths[lengths.len() / 2] / 2;
    let common_prefix_chars = (0..=half)
        .find(|common_prefix_chars| count_distinct(&texts, common_prefix_chars + 1) == VARIED_SAMPLES);
    let control =
        common_prefix_chars.map(|common_prefix_chars| HotControl { texts, common_prefix_chars, needs_seed });
    session.controls.rounds.insert(round, control.clone());
    Ok(control)
}

/// Samples the control's replies. It stops at the first repeat, which already spoils the control.
fn hot_texts(
    session: &mut ProbeSession,
    round: usize,
    needs_seed: bool,
) -> Result<Vec<String>, RequestFailure> {
    let mut texts = Vec::new();
    while texts.len() < VARIED_SAMPLES && count_distinct(&texts, usize::MAX) == texts.len() {
        texts.push(sample(session, round, needs_seed, &json!({}))?);
    }
    Ok(texts)
}

fn sample(
    session: &mut ProbeSession,
    round: usize,
    needs_seed: bool,
    fields: &Value,
) -> Result<String, RequestFailure> {
    let (prompt, tokens) = ROUNDS[round];
    let mut fields = fields.clone();
    if needs_seed && fields.get("seed").is_none() {
        fields["seed"] = json!(session.fresh_seed());
    }
    Ok(session.send(prompt, tokens, SamplingMode::Hot, &fields)?.text)
}

/// Returns how many different texts there are, going by their first `chars` characters.
fn count_distinct(texts: &[String], chars: usize) -> usize {
    texts.iter().map(|text| text.chars().take(chars).collect::<String>()).collect::<HashSet<_>>().len()
}
