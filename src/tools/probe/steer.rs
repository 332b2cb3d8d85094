//! Parameters that put text into a reply or keep it out: stop, bad_words, logit_bias and
//! structured output. The control is the same greedy request without the field.

use serde_json::{Value, json};

use super::bench::{Bench, Sampling};
use super::reply::{Failure, Reply, quote};
use super::report::Judged;

/// The model is sure of its answer, so near-ties are rare.
const QUESTION: &str = "Which planet is the largest in the solar system?";
const QUESTION_TOKENS: u64 = 8;
/// Past the special and single-byte tokens of the usual vocabularies, and inside the smallest.
const TOKEN_IDS: [&str; 2] = ["2000", "3000"];
const BIASED_TOKENS: usize = 4;
/// Stands only in the schema, so a model cannot say it unless it is made to.
const MARK: &str = "zq";
const STRUCTURED_TOKENS: u64 = 10;

pub fn stop(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    let control = answer(bench, &json!({}))?;
    let Some((before, word)) = inner_word(&control.text) else { return no_word(bench, field, &control) };
    let reply = answer(bench, &json!({field: [word]}))?;
    let evidence = contrast(word, &reply, &control);
    let runs_past =
        reply.answer.split_once(word).is_some_and(|(_, after)| after.contains(char::is_whitespace));
    let ends_there =
        [before.trim_end(), &control.text[..before.len() + word.len()]].contains(&reply.text.trim_end());
    Ok(match reply.finish_reason == "stop" && ends_there {
        true => Judged::honoured(evidence),
        false if runs_past => Judged::ignored(evidence),
        false => Judged::inconclusive(unclear(&reply, &evidence)),
    })
}

pub fn bad_words(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    let none = json!({});
    let control = answer(bench, &none)?;
    let Some((before, word)) = inner_word(&control.text) else { return no_word(bench, field, &control) };
    let fields = json!({field: [word]});
    let reply = answer(bench, &fields)?;
    let evidence = contrast(word, &reply, &control);
    // The word alone proves nothing: a model can spell it with other tokens than the banned ones.
    if reply.text == control.text && reply.answer.contains(word) {
        return Ok(Judged::ignored(evidence));
    }
    let swerves = reply.text.starts_with(before.trim_end()) && !reply.text.contains(word);
    let (with, without) = ((&fields, reply.text.as_str()), (&none, control.text.as_str()));
    Ok(match swerves && bench.reproduces(QUESTION, QUESTION_TOKENS, &[with, without, without, with])? {
        true => Judged::honoured(evidence),
        false => Judged::inconclusive(unclear(&reply, &evidence)),
    })
}

pub fn logit_bias(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    let mut text =
        |fields| bench.ask(QUESTION, BIASED_TOKENS as u64, Sampling::Greedy, &fields).map(|r| r.text);
    let control = text(json!({}))?;
    let [first, second] = TOKEN_IDS.map(|id| json!({field: {id: 100}}));
    let (first, second) = (text(first)?, text(second)?);
    let evidence = format!(
        "+100 on two tokens gave {} and {}; the control gave {}",
        quote(&first),
        quote(&second),
        quote(&control)
    );
    Ok(if one_token_only(&first) && one_token_only(&second) && first != second && !one_token_only(&control) {
        Judged::honoured(evidence)
    } else if first == control && second == control && control.split_whitespace().count() > 1 {
        Judged::ignored(evidence)
    } else {
        Judged::inconclusive(evidence)
    })
}

pub fn response_format(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    let format =
        json!({"type": "json_schema", "json_schema": {"name": "probe", "strict": true, "schema": schema()}});
    structured(bench, json!({field: format}))
}

pub fn structured_outputs(bench: &mut Bench, field: &'static str) -> Result<Judged, Failure> {
    structured(bench, json!({field: {"json": schema()}}))
}

fn structured(bench: &mut Bench, fields: Value) -> Result<Judged, Failure> {
    let reply = bench.ask(QUESTION, STRUCTURED_TOKENS, Sampling::Greedy, &fields)?;
    let control = bench.ask(QUESTION, STRUCTURED_TOKENS, Sampling::Greedy, &json!({}))?;
    let evidence = format!("a schema gave {}; the control gave {}", quote(&reply.text), quote(&control.text));
    let key = format!("\"{MARK}\"");
    // Where the template opens the reasoning and no parser takes it out, it looks like an answer. A
    // grammar then applies from the first token, so prose still shows that there is none.
    let prose = reply.answer.split_whitespace().count() > 1 && !reply.answer.contains(['{', '`']);
    Ok(if reply.answer.contains(&key) && !control.text.contains(&key) {
        Judged::honoured(evidence)
    } else if prose {
        Judged::ignored(evidence)
    } else {
        Judged::inconclusive(unclear(&reply, &evidence))
    })
}

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {MARK: {"type": "integer", "enum": [7]}},
        "required": [MARK],
        "additionalProperties": false,
    })
}

fn answer(bench: &mut Bench, fields: &Value) -> Result<Reply, Failure> {
    bench.ask(QUESTION, QUESTION_TOKENS, Sampling::Greedy, fields)
}

/// The first whole word that is neither at an end of `text` nor part of an earlier one, and the
/// text before it.
fn inner_word(text: &str) -> Option<(&str, &str)> {
    let mut start = 0;
    for piece in text.split_inclusive(char::is_whitespace) {
        let word = piece.trim_end().trim_end_matches(|c: char| c.is_ascii_punctuation());
        let (before, after) = (&text[..start], &text[start + piece.len()..]);
        let inner = !before.trim().is_empty() && !after.trim().is_empty();
        if inner && word.len() >= 3 && word.chars().all(char::is_alphabetic) && !before.contains(word) {
            return Some((before, word));
        }
        start += piece.len();
    }
    None
}

fn no_word(bench: &mut Bench, field: &str, control: &Reply) -> Result<Judged, Failure> {
    // A refusal needs no word to show.
    bench.ask(QUESTION, 1, Sampling::Greedy, &json!({field: [MARK]}))?;
    Ok(Judged::inconclusive(format!("the control has no word to aim at: {}", quote(&control.text))))
}

fn one_token_only(text: &str) -> bool {
    // Servers trim the first token's space.
    let chars: Vec<_> = text.chars().filter(|c| !c.is_whitespace()).collect();
    let token = &chars[..chars.len() / BIASED_TOKENS];
    !token.is_empty() && token.repeat(BIASED_TOKENS) == chars
}

fn contrast(word: &str, reply: &Reply, control: &Reply) -> String {
    format!("{} gave {}; the control gave {}", quote(word), quote(&reply.text), quote(&control.text))
}

fn unclear(reply: &Reply, evidence: &str) -> String {
    match reply.answer.is_empty() && !reply.text.is_empty() {
        true => format!("the model was still reasoning: {evidence}"),
        false => evidence.to_owned(),
    }
}
