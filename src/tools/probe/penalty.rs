//! Tests the three penalties. Greedy text under the strongest reward for repeating is compared with greedy
//! text under the strongest penalty.
//!
//! A difference may be a near-tie that fell the other way, so it has to come back, on two prompts.
//! Equal texts may mean that the penalty had nothing to change, so that is checked as well.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::reply::{RequestFailure, quote};
use super::report::TestResult;
use super::session::{ProbeSession, SamplingMode};

/// The prompts are open-ended and repetitive, so that a used token and a new one soon score about the same.
const PROMPTS: [&str; 3] = ["Write a nursery rhyme.", "Sing some nonsense syllables.", "Write a chant."];
const SHORT_TOKENS: u64 = 6;
const LONG_TOKENS: u64 = 40;
const PROMPTS_TO_AGREE: usize = 2;
const MIN_REPEATED_WORDS: usize = 2;
/// At this temperature, a token that scores far below the best is almost never drawn.
const MILD_TEMPERATURE: f64 = 0.7;

enum Comparison {
    Same(String),
    Differs(String, String),
    Unsteady,
}

/// Tests a penalty. `values` are its strongest reward, its neutral value and its strongest penalty.
pub fn changes_greedy_text(
    session: &mut ProbeSession,
    field: &'static str,
    values: [f64; 3],
) -> Result<TestResult, RequestFailure> {
    let [reward, neutral, penalty] = values;
    // Some servers take penalties only. This request also warms the prompt cache.
    let low = match session.send(PROMPTS[0], 1, SamplingMode::Greedy, &json!({field: reward})) {
        Err(RequestFailure::Refused(_)) => neutral,
        other => other.map(|_| reward)?,
    };
    let pair = [json!({field: low}), json!({field: penalty})];
    let mut changed = HashSet::new();
    let mut unchanged = 0;
    for tokens in [SHORT_TOKENS, LONG_TOKENS] {
        for prompt in PROMPTS {
            if changed.contains(prompt) {
                continue;
            }
            match compare(session, prompt, tokens, &pair)? {
                Comparison::Differs(with_low, with_high) => {
                    changed.insert(prompt);
                    if changed.len() == PROMPTS_TO_AGREE && unchanged == 0 {
                        return Ok(TestResult::honoured(format!(
                            "{low} gave {} and {penalty} gave {}, 3 times each; likewise on a second prompt",
                            quote(&with_low),
                            quote(&with_high)
                        )));
                    }
                }
                Comparison::Same(text) if tokens == LONG_TOKENS && could_change(session, prompt, &text)? => {
                    unchanged += 1
                }
                Comparison::Same(_) | Comparison::Unsteady => {}
            }
            if unchanged == PROMPTS_TO_AGREE && changed.is_empty() {
                return Ok(TestResult::ignored(format!(
                    "{low} and {penalty} gave the same greedy text on {unchanged} prompts, though it repeats \
                     words and temperature {MILD_TEMPERATURE} changes it"
                )));
            }
        }
    }
    Ok(TestResult::inconclusive(format!(
        "of {} prompts, {} changed steadily between {low} and {penalty}, and {unchanged} stayed as they were \
         though they could have changed",
        PROMPTS.len(),
        changed.len()
    )))
}

/// Compares the greedy texts under the two values in `pair`. A difference counts only if it is reproducible.
fn compare(
    session: &mut ProbeSession,
    prompt: &str,
    tokens: u64,
    pair: &[Value; 2],
) -> Result<Comparison, RequestFailure> {
    let [low, high] = pair;
    if tokens == SHORT_TOKENS && prompt != PROMPTS[0] {
        // A cold and a cached prompt round differently.
        session.send(prompt, 1, SamplingMode::Greedy, low)?;
    }
    let with_low = session.send(prompt, tokens, SamplingMode::Greedy, low)?.text;
    let with_high = session.send(prompt, tokens, SamplingMode::Greedy, high)?.text;
    if with_low == with_high {
        return Ok(Comparison::Same(with_low));
    }
    // The values do not alternate strictly, since two replicas behind a round robin could fake that pattern.
    let steady = session.reproduces(
        prompt,
        tokens,
        &[(high, &with_high), (low, &with_low), (low, &with_low), (high, &with_high)],
    )?;
    Ok(if steady { Comparison::Differs(with_low, with_high) } else { Comparison::Unsteady })
}

/// Returns whether a working penalty would have changed the greedy `text`: it repeats words, and mild
/// sampling shows that other tokens came close.
fn could_change(session: &mut ProbeSession, prompt: &str, text: &str) -> Result<bool, RequestFailure> {
    let words: Vec<_> = text.split_whitespace().collect();
    if words.len() - words.iter().collect::<HashSet<_>>().len() < MIN_REPEATED_WORDS {
        return Ok(false);
    }
    let mild = session
        .send(prompt, LONG_TOKENS / 4, SamplingMode::Hot, &json!({"temperature": MILD_TEMPERATURE}))?
        .text;
    // The limit can cut a character in two.
    Ok(!text.starts_with(mild.trim_end_matches(char::REPLACEMENT_CHARACTER).trim_end()))
}
