//! Parameters whose effect can be counted: the token limits, `min_tokens` and `n`.

use serde_json::json;

use super::bench::{Bench, Sampling};
use super::reply::{Failure, Reply};
use super::report::Judged;

/// The answer is longer than the limits, and still ends soon where no limit works.
const COUNT: &str = "Count from 1 to 12.";
pub const BRIEF: &str = "Say only: yes";
const BRIEF_TOKENS: u64 = 16;
/// A proxy may count tokens with another tokenizer than the model's.
const MARGIN: u64 = 4;
const RETRIES: usize = 2;

pub fn limit(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    let mut cut = Vec::new();
    for limit in [2, 6] {
        let mut reply = bench.ask_plainly(COUNT, json!({field: limit}))?;
        // The server's own sampling applies here, and now and then it ends a reply early.
        for _ in 0..RETRIES {
            if reply.finish_reason != "length" && reply.length() <= limit {
                reply = bench.ask_plainly(COUNT, json!({field: limit}))?;
            }
        }
        // Some servers do not count reasoning against the limit.
        if reply.length().saturating_sub(uncounted(&reply)) > limit + MARGIN {
            return Ok(Judged::ignored(format!("{limit} gave {}", size(&reply))));
        }
        if reply.finish_reason != "length" || reply.length() > limit + 1 {
            return Ok(Judged::inconclusive(format!("{limit} gave {}, not cut off there", size(&reply))));
        }
        cut.push(reply);
    }
    let evidence = format!("2 gave {} and 6 gave {}", size(&cut[0]), size(&cut[1]));
    Ok(match cut[0].length() < cut[1].length() {
        true => Judged::honoured(evidence),
        false => Judged::inconclusive(evidence),
    })
}

pub fn minimum(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    let none = json!({});
    let control = bench.ask(BRIEF, BRIEF_TOKENS, Sampling::Greedy, &none)?;
    let minimum = control.length().min(BRIEF_TOKENS) + MARGIN;
    let fields = json!({field: minimum});
    let reply = bench.ask(BRIEF, minimum, Sampling::Greedy, &fields)?;
    if control.finish_reason != "stop" || control.output_tokens.is_none() {
        return Ok(Judged::inconclusive("the control did not end by itself after a known number of tokens"));
    }
    let evidence = format!("{minimum} gave {}; the control ended after {}", size(&reply), size(&control));
    if reply.finish_reason == "stop" && reply.length() + 1 < minimum {
        return Ok(Judged::ignored(evidence));
    }
    let goes_on = reply.length() >= minimum && reply.text.starts_with(&control.text);
    let again = [(&fields, reply.text.as_str()), (&none, control.text.as_str())];
    Ok(match goes_on && bench.reproduces(BRIEF, minimum, &again)? {
        true => Judged::honoured(evidence),
        false => Judged::inconclusive(format!("the replies are not steady: {evidence}")),
    })
}

pub fn choices(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    // vLLM 0.35 refuses more than one greedy choice.
    let mut count = |fields| bench.ask(COUNT, 1, Sampling::Hot, &fields).map(|reply| reply.choices);
    let (control, asked) = (count(json!({}))?, count(json!({field: 2}))?);
    let evidence = format!("2 gave {asked} in `choices`; the control gave {control}");
    Ok(match (control, asked) {
        (1, 2) => Judged::honoured(evidence),
        _ if control == asked && asked != 2 => Judged::ignored(evidence),
        _ => Judged::inconclusive(evidence),
    })
}

fn uncounted(reply: &Reply) -> u64 {
    if reply.output_tokens.is_some() { reply.reasoning_tokens } else { 0 }
}

fn size(reply: &Reply) -> String {
    format!("{} {}", reply.length(), if reply.output_tokens.is_some() { "tokens" } else { "words" })
}
