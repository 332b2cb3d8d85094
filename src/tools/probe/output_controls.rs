//! Parameters that put text into a reply or keep it out: stop, bad_words, logit_bias and
//! structured output. The control is the same greedy request without the field.

use serde_json::{Value, json};

use super::reply::{ProbeReply, RequestFailure, quote};
use super::report::TestResult;
use super::session::{ProbeSession, SamplingMode};

/// A question whose answer any model is sure of, so that near-ties are rare.
const QUESTION: &str = "Which planet is the largest in the solar system?";
const QUESTION_TOKENS: u64 = 8;
/// The ids to bias. They lie past the special and single-byte tokens of usual vocabularies, and within the
/// smallest.
const TOKEN_IDS: [&str; 2] = ["2000", "3000"];
const BIASED_TOKENS: usize = 4;
/// A key that appears only in the schema, so a model does not produce it unless the schema is enforced.
const SCHEMA_KEY: &str = "zq";
const STRUCTURED_TOKENS: u64 = 10;

pub fn stop(session: &mut ProbeSession, field: &'static str) -> Result<TestResult, RequestFailure> {
    let control = ask_question(session, &json!({}))?;
    let Some((before, word)) = inner_word(&control.text) else {
        return inconclusive_without_word(session, field, &control);
    };
    let reply = ask_question(session, &json!({field: [word]}))?;
    let evidence = describe_difference(word, &reply, &control);
    let runs_past =
        reply.answer.split_once(word).is_some_and(|(_, after)| after.contains(char::is_whitespace));
    let ends_there =
        [before.trim_end(), &control.text[..before.len() + word.len()]].contains(&reply.text.trim_end());
    Ok(if reply.finish_reason == "stop" && ends_there {
        TestResult::honoured(evidence)
    } else if runs_past {
        TestResult::ignored(evidence)
    } else {
        TestResult::inconclusive(with_reasoning_note(&reply, &evidence))
    })
}

pub fn bad_words(session: &mut ProbeSession, field: &'static str) -> Result<TestResult, RequestFailure> {
    let no_fields = json!({});
    let control = ask_question(session, &no_fields)?;
    let Some((before, word)) = inner_word(&control.text) else {
        return inconclusive_without_word(session, field, &control);
    };
    let fields = json!({field: [word]});
    let reply = ask_question(session, &fields)?;
    let evidence = describe_difference(word, &reply, &control);
    // The word alone proves nothing: a model can spell it with other tokens than the banned ones.
    if reply.text == control.text && reply.answer.contains(word) {
        return Ok(TestResult::ignored(evidence));
    }
    let avoids_word = reply.text.starts_with(before.trim_end()) && !reply.text.contains(word);
    let with = (&fields, reply.text.as_str());
    let without = (&no_fields, control.text.as_str());
    if avoids_word && session.reproduces(QUESTION, QUESTION_TOKENS, &[with, without, without, with])? {
        return Ok(TestResult::honoured(evidence));
    }
    Ok(TestResult::inconclusive(with_reasoning_note(&reply, &evidence)))
}

pub fn logit_bias(session: &mut ProbeSession, field: &'static str) -> Result<TestResult, RequestFailure> {
    let mut text = |fields| {
        session.send(QUESTION, BIASED_TOKENS as u64, SamplingMode::Greedy, &fields).map(|reply| reply.text)
    };
    let control = text(json!({}))?;
    let [first, second] = TOKEN_IDS.map(|id| json!({field: {id: 100}}));
    let first = text(first)?;
    let second = text(second)?;
    let evidence = format!(
        "+100 on two tokens gave {} and {}; the control gave {}",
        quote(&first),
        quote(&second),
        quote(&control)
    );
    Ok(
        if is_one_repeated_token(&first)
            && is_one_repeated_token(&second)
            && first != second
            && !is_one_repeated_token(&control)
        {
            TestResult::honoured(evidence)
        } else if first == control && second == control && control.split_whitespace().count() > 1 {
            TestResult::ignored(evidence)
        } else {
            TestResult::inconclusive(evidence)
        },
    )
}

pub fn response_format(
    session: &mut ProbeSession,
    field: &'static str,
) -> Result<TestResult, RequestFailure> {
    let format =
        json!({"type": "json_schema", "json_schema": {"name": "probe", "strict": true, "schema": schema()}});
    check_schema_is_enforced(session, json!({field: format}))
}

pub fn structured_outputs(
    session: &mut ProbeSession,
    field: &'static str,
) -> Result<TestResult, RequestFailure> {
    check_schema_is_enforced(session, json!({field: {"json": schema()}}))
}

fn check_schema_is_enforced(session: &mut ProbeSession, fields: Value) -> Result<TestResult, RequestFailure> {
    let reply = session.send(QUESTION, STRUCTURED_TOKENS, SamplingMode::Greedy, &fields)?;
    let control = session.send(QUESTION, STRUCTURED_TOKENS, SamplingMode::Greedy, &json!({}))?;
    let evidence = format!("a schema gave {}; the control gave {}", quote(&reply.text), quote(&control.text));
    let key = format!("\"{SCHEMA_KEY}\"");
    // Where the template opens the reasoning and no parser takes it out, it looks like an answer. A
    // grammar then applies from the first token, so prose still shows that there is none.
    let is_prose = reply.answer.split_whitespace().count() > 1 && !reply.answer.contains(['{', '`']);
    Ok(if reply.answer.contains(&key) && !control.text.contains(&key) {
        TestResult::honoured(evidence)
    } else if is_prose {
        TestResult::ignored(evidence)
    } else {
        TestResult::inconclusive(with_reasoning_note(&reply, &evidence))
    })
}

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {SCHEMA_KEY: {"type": "integer", "enum": [7]}},
        "required": [SCHEMA_KEY],
        "additionalProperties": false,
    })
}

fn ask_question(session: &mut ProbeSession, fields: &Value) -> Result<ProbeReply, RequestFailure> {
    session.send(QUESTION, QUESTION_TOKENS, SamplingMode::Greedy, fields)
}

/// Finds the first whole word that is neither at an end of `text` nor part of an earlier word. Returns the
/// text before it, and the word.
fn inner_word(text: &str) -> Option<(&str, &str)> {
    let mut start = 0;
    for piece in text.split_inclusive(char::is_whitespace) {
        let word = piece.trim_end().trim_end_matches(|c: char| c.is_ascii_punctuation());
        let before = &text[..start];
        let after = &text[start + piece.len()..];
        let inner = !before.trim().is_empty() && !after.trim().is_empty();
        if inner && word.len() >= 3 && word.chars().all(char::is_alphabetic) && !before.contains(word) {
            return Some((before, word));
        }
        start += piece.len();
    }
    None
}

fn inconclusive_without_word(
    session: &mut ProbeSession,
    field: &str,
    control: &ProbeReply,
) -> Result<TestResult, RequestFailure> {
    // The field is sent all the same, in case the server refuses it.
    session.send(QUESTION, 1, SamplingMode::Greedy, &json!({field: [SCHEMA_KEY]}))?;
    Ok(TestResult::inconclusive(format!("the control has no word to aim at: {}", quote(&control.text))))
}

fn is_one_repeated_token(text: &str) -> bool {
    // Servers trim the first token's space.
    let chars: Vec<_> = text.chars().filter(|c| !c.is_whitespace()).collect();
    let token = &chars[..chars.len() / BIASED_TOKENS];
    !token.is_empty() && token.repeat(BIASED_TOKENS) == chars
}

fn describe_difference(word: &str, reply: &ProbeReply, control: &ProbeReply) -> String {
    format!("{} gave {}; the control gave {}", quote(word), quote(&reply.text), quote(&control.text))
}

fn with_reasoning_note(reply: &ProbeReply, evidence: &str) -> String {
    if reply.answer.is_empty() && !reply.text.is_empty() {
        return format!("the model was still reasoning: {evidence}");
    }
    evidence.to_owned()
}
