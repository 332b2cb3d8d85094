//! The three penalties: greedy text under the strongest reward for repeating, against greedy text
//! under the strongest penalty.
//!
//! A difference may be a near-tie that fell the other way, so it has to come back, on two prompts.
//! Equal texts may mean that the penalty had nothing to change, so that is checked as well.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::bench::{Bench, Sampling};
use super::reply::{Failure, quote};
use super::report::Judged;

/// Open-ended and repetitive, so that a model is soon torn between a used token and a new one.
const PROMPTS: [&str; 3] = ["Write a nursery rhyme.", "Sing some nonsense syllables.", "Write a chant."];
const SHORT: u64 = 6;
const LONG: u64 = 40;
const PROMPTS_TO_AGREE: usize = 2;
const MIN_REPEATED_WORDS: usize = 2;
/// Low enough that a token far behind the best is next to never drawn.
const MILD_TEMPERATURE: f64 = 0.7;

enum Contrast {
    Same(String),
    Differs(String, String),
    Unsteady,
}

pub fn bites(bench: &mut Bench, field: &'static str, values: [f64; 3]) -> Result<Judged, Failure> {
    let [reward, neutral, penalty] = values;
    // Some servers take penalties only. This request also warms the prompt cache.
    let low = match bench.ask(PROMPTS[0], 1, Sampling::Greedy, &json!({field: reward})) {
        Err(Failure::Refused(_)) => neutral,
        other => other.map(|_| reward)?,
    };
    let pair = [json!({field: low}), json!({field: penalty})];
    let mut changed = HashSet::new();
    let mut unmoved = 0;
    for tokens in [SHORT, LONG] {
        for prompt in PROMPTS {
            if changed.contains(prompt) {
                continue;
            }
            match contrast(bench, prompt, tokens, &pair)? {
                Contrast::Differs(with_low, with_high) => {
                    changed.insert(prompt);
                    if changed.len() == PROMPTS_TO_AGREE && unmoved == 0 {
                        return Ok(Judged::honoured(format!(
                            "{low} gave {} and {penalty} gave {}, 3 times each; likewise on a second prompt",
                            quote(&with_low),
                            quote(&with_high)
                        )));
                    }
                }
                Contrast::Same(text) if tokens == LONG && could_change(bench, prompt, &text)? => unmoved += 1,
                Contrast::Same(_) | Contrast::Unsteady => {}
            }
            if unmoved == PROMPTS_TO_AGREE && changed.is_empty() {
                return Ok(Judged::ignored(format!(
                    "{low} and {penalty} gave the same greedy text on {unmoved} prompts, though it repeats \
                     words and temperature {MILD_TEMPERATURE} changes it"
                )));
            }
        }
    }
    Ok(Judged::inconclusive(format!(
        "of {} prompts, {} changed steadily between {low} and {penalty}, and {unmoved} stayed as they were \
         though they could have changed",
        PROMPTS.len(),
        changed.len()
    )))
}

fn contrast(bench: &mut Bench, prompt: &str, tokens: u64, pair: &[Value; 2]) -> Result<Contrast, Failure> {
    let [low, high] = pair;
    if tokens == SHORT && prompt != PROMPTS[0] {
        // A cold and a cached prompt round differently.
        bench.ask(prompt, 1, Sampling::Greedy, low)?;
    }
    let a = bench.ask(prompt, tokens, Sampling::Greedy, low)?.text;
    let b = bench.ask(prompt, tokens, Sampling::Greedy, high)?.text;
    if a == b {
        return Ok(Contrast::Same(a));
    }
    // Not in strict turns: two replicas behind a round robin would fake that pattern.
    let steady = bench.reproduces(prompt, tokens, &[(high, &b), (low, &a), (low, &a), (high, &b)])?;
    Ok(if steady { Contrast::Differs(a, b) } else { Contrast::Unsteady })
}

/// Whether the greedy `text` gave a penalty something to act on, and close calls to tip over.
fn could_change(bench: &mut Bench, prompt: &str, text: &str) -> Result<bool, Failure> {
    let words: Vec<_> = text.split_whitespace().collect();
    if words.len() - words.iter().collect::<HashSet<_>>().len() < MIN_REPEATED_WORDS {
        return Ok(false);
    }
    let mild = bench.ask(prompt, LONG / 4, Sampling::Hot, &json!({"temperature": MILD_TEMPERATURE}))?.text;
    // The limit can cut a character in two.
    Ok(!text.starts_with(mild.trim_end_matches(char::REPLACEMENT_CHARACTER).trim_end()))
}
