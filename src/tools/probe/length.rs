//! Parameters whose effect can be counted: the token limits, `min_tokens` and `n`.

use serde_json::json;

use super::reply::{ProbeReply, RequestFailure};
use super::report::TestResult;
use super::session::{ProbeSession, SamplingMode};

/// A prompt whose answer is longer than the limits, and still ends soon where no limit works.
const COUNTING_PROMPT: &str = "Count from 1 to 12.";
pub const BRIEF_PROMPT: &str = "Say only: yes";
const BRIEF_TOKENS: u64 = 16;
/// A proxy may count tokens with another tokenizer than the model's.
const MARGIN: u64 = 4;
const RETRIES: usize = 2;

/// Tests a token limit: replies must be cut off at 2 tokens, and at 6.
pub fn token_limit(session: &mut ProbeSession, field: &'static str) -> Result<TestResult, RequestFailure> {
    let mut cut_replies = Vec::new();
    for limit in [2, 6] {
        let mut reply = session.send_plain(COUNTING_PROMPT, json!({field: limit}))?;
        // The server's own sampling applies here, and now and then it ends a reply early.
        for _ in 0..RETRIES {
            if reply.finish_reason != "length" && reply.length() <= limit {
                reply = session.send_plain(COUNTING_PROMPT, json!({field: limit}))?;
            }
        }
        // Some servers do not count reasoning against the limit.
        if reply.length().saturating_sub(reported_reasoning_tokens(&reply)) > limit + MARGIN {
            return Ok(TestResult::ignored(format!("{limit} gave {}", describe_length(&reply))));
        }
        if reply.finish_reason != "length" || reply.length() > limit + 1 {
            return Ok(TestResult::inconclusive(format!(
                "{limit} gave {}, not cut off there",
                describe_length(&reply)
            )));
        }
        cut_replies.push(reply);
    }
    let evidence = format!(
        "2 gave {} and 6 gave {}",
        describe_length(&cut_replies[0]),
        describe_length(&cut_replies[1])
    );
    Ok(if cut_replies[0].length() < cut_replies[1].length() {
        TestResult::honoured(evidence)
    } else {
        TestResult::inconclusive(evidence)
    })
}

/// Tests that a reply goes on past the point at which it ends without the field.
pub fn min_tokens(session: &mut ProbeSession, field: &'static str) -> Result<TestResult, RequestFailure> {
    let no_fields = json!({});
    let control = session.send(BRIEF_PROMPT, BRIEF_TOKENS, SamplingMode::Greedy, &no_fields)?;
    let minimum = control.length().min(BRIEF_TOKENS) + MARGIN;
    let fields = json!({field: minimum});
    let reply = session.send(BRIEF_PROMPT, minimum, SamplingMode::Greedy, &fields)?;
    if control.finish_reason != "stop" || control.output_tokens.is_none() {
        return Ok(TestResult::inconclusive(
            "the control did not end by itself after a known number of tokens",
        ));
    }
    let evidence = format!(
        "{minimum} gave {}; the control ended after {}",
        describe_length(&reply),
        describe_length(&control)
    );
    if reply.finish_reason == "stop" && reply.length() + 1 < minimum {
        return Ok(TestResult::ignored(evidence));
    }
    let extends_control = reply.length() >= minimum && reply.text.starts_with(&control.text);
    let runs = [(&fields, reply.text.as_str()), (&no_fields, control.text.as_str())];
    if extends_control && session.reproduces(BRIEF_PROMPT, minimum, &runs)? {
        return Ok(TestResult::honoured(evidence));
    }
    Ok(TestResult::inconclusive(format!("the replies are not steady: {evidence}")))
}

/// Tests that `n` = 2 gives two choices.
pub fn choices(session: &mut ProbeSession, field: &'static str) -> Result<TestResult, RequestFailure> {
    // vLLM 0.35 refuses more than one greedy choice.
    let mut count =
        |fields| session.send(COUNTING_PROMPT, 1, SamplingMode::Hot, &fields).map(|reply| reply.choices);
    let control = count(json!({}))?;
    let with_field = count(json!({field: 2}))?;
    let evidence = format!("2 gave {with_field} in `choices`; the control gave {control}");
    Ok(match (control, with_field) {
        (1, 2) => TestResult::honoured(evidence),
        _ if control == with_field && with_field != 2 => TestResult::ignored(evidence),
        _ => TestResult::inconclusive(evidence),
    })
}

fn reported_reasoning_tokens(reply: &ProbeReply) -> u64 {
    if reply.output_tokens.is_some() { reply.reasoning_tokens } else { 0 }
}

fn describe_length(reply: &ProbeReply) -> String {
    format!("{} {}", reply.length(), if reply.output_tokens.is_some() { "tokens" } else { "words" })
}
