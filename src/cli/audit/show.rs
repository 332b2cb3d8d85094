//! `tokenweir audit show`.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::LogDirs;
use crate::cli::{CommandResult, Exit, print, printable, table};
use crate::core::record::clip;
use crate::core::record::view::MeasurementView;
use crate::proxy::audit::{
    BackendContext, FoundMeasurement, LookupResult, MAX_REQUESTS, Neighbours, SkippedLines, for_each_line,
    look_up,
};

const PARAM_KEYS: [&str; 9] =
    ["requested", "sent", "effective", "source", "action", "evidence", "rewrite", "default", "would"];
const ATTEMPT_KEYS: [&str; 6] = ["pool", "backend", "start_ms", "duration_ms", "error", "detail"];
/// These keys are shown in tables of their own, or are of no use to a person.
const UNLISTED_KEYS: [&str; 6] = ["v", "type", "chain", "params", "attempts", "warnings"];
/// A measurement has its result under one of these keys.
const RESULT_KEYS: [&str; 2] = ["sampler", "weights"];

#[derive(clap::Args)]
// One folder a flag, so that the id may follow it.
#[command(mut_arg("dirs", |dirs| dirs.num_args(1)))]
pub struct Args {
    /// The reply's x-tokenweir-id, the id in its body, the client's own x-request-id, or a measurement's id
    id: String,
    #[command(flatten)]
    dirs: LogDirs,
    /// Print the lines as they are, each request's record first
    #[arg(long)]
    json: bool,
}

pub fn run(Args { id, dirs, json }: Args) -> CommandResult {
    let found = look_up(&id, Some(SkippedLines::default()), |visit| for_each_line(&dirs.dirs, visit))?;
    let LookupResult { lines, more_requests, more_lines, contexts, .. } = &found;
    if *more_requests {
        eprintln!("more than {MAX_REQUESTS} requests have this id; these are the newest");
    }
    if *more_lines > 0 {
        eprintln!("{more_lines} more lines with this id, the oldest, are not shown");
    }
    for own in lines.chunk_by(|a, b| a.owner == b.owner) {
        for line in own {
            print(if json { line.text.clone() } else { describe(&line.json) })?;
        }
        let Some(context) = contexts.iter().find(|context| own[0].json["id"] == context.id) else { continue };
        if json {
            context.measurements().try_for_each(|measurement| print(&measurement.text))?;
        } else {
            print(describe_backend(context))?;
        }
    }
    if found.has_request() || found.describes_a_backend() {
        return Ok(Exit::Fine);
    }
    let id = printable(&clip(id.trim()));
    eprintln!(
        "no request has the id {id}; a record is written when its request ends, and one without a valid key may \
         only be counted"
    );
    Ok(Exit::Findings)
}

fn describe(line: &Value) -> String {
    let fields =
        line.as_object().into_iter().flatten().filter(|(key, _)| !UNLISTED_KEYS.contains(&key.as_str()));
    let rows = |(key, value): (&String, &Value)| match value.as_object() {
        Some(result) if line["type"] == "measurement" && RESULT_KEYS.contains(&key.as_str()) => {
            result.iter().map(|(part, value)| vec![format!("  {key} {part}"), as_words(value)]).collect()
        }
        Some(leg) if key == "prefill" => {
            let listed = leg.iter().filter(|(part, _)| *part != "attempts");
            listed.map(|(part, value)| vec![format!("  {key} {part}"), as_words(value)]).collect()
        }
        _ => vec![vec![format!("  {key}"), as_words(value)]],
    };
    let fields = fields.flat_map(rows).filter(|row| !row[1].is_empty());
    let mut text = table(&[&printable(&as_words(&line["type"])), ""], fields);
    if let Some(params) = line["params"].as_object() {
        let used = |key: &&str| *key == "effective" || params.values().any(|param| param.get(key).is_some());
        let keys: Vec<_> = PARAM_KEYS.into_iter().filter(used).collect();
        let rows = params.iter().map(|(name, param)| {
            let absent = |key: &str| if key == "effective" { "unknown" } else { "-" }.to_owned();
            let cells = keys.iter().map(|key| param.get(key).map_or_else(|| absent(key), as_words));
            [format!("  {name}")].into_iter().chain(cells).collect()
        });
        text += &format!("\n{}", table(&[&["  parameter"], &keys[..]].concat(), rows));
    }
    if let Some(attempts) = line["attempts"].as_array() {
        text += &format!("\n{}", attempts_table("attempt", attempts));
    }
    if let Some(attempts) = line["prefill"]["attempts"].as_array() {
        text += &format!("\n{}", attempts_table("prefill", attempts));
    }
    for warning in line["warnings"].as_array().into_iter().flatten() {
        let warning = format!("warning {}: {}", as_words(&warning["code"]), as_words(&warning["message"]));
        text += &format!("\n  {}\n", printable(&warning));
    }
    text
}

fn describe_backend(context: &BackendContext) -> String {
    let settings = match (&context.settings_id, &context.settings) {
        (None, _) => "not known when it was sent".to_owned(),
        (Some(id), None) => format!("{id}, whose line is not in this log"),
        (Some(_), Some(values)) => as_words(&json!(values)),
    };
    let weights = context.weights_id.as_deref().unwrap_or("not known when it was sent");
    let mut sentences = vec![format!("settings: {settings}"), format!("weights: {weights}")];
    let mut add = |subject: &str, both: &Neighbours, summary: fn(&MeasurementView) -> Option<String>| {
        for (side, found) in [("before", &both.before), ("after", &both.after)] {
            sentences.push(match found {
                Some(FoundMeasurement { view, .. }) => {
                    let apart = time_apart(view.time, context.time);
                    format!(
                        "{subject}, {apart} {side} it ({}), {}",
                        view.id,
                        summary(view).unwrap_or_default()
                    )
                }
                None => format!("{subject}: no measurement {side} the request"),
            });
        }
    };
    if context.has_values() {
        add("the sampler at this request's values", &context.sampler, |view| {
            Some(view.sampler.as_ref()?.summary())
        });
    }
    add("the weights", &context.weights, |view| Some(view.weights.as_ref()?.summary()));
    sentences
        .iter()
        .fold("its backend\n".to_owned(), |text, sentence| format!("{text}  {}\n", printable(sentence)))
}

fn time_apart(a: Timestamp, b: Timestamp) -> String {
    format!("{:#}", SignedDuration::from_secs(a.duration_since(b).as_secs().abs()))
}

fn attempts_table(title: &str, attempts: &[Value]) -> String {
    let is_used = |key: &&str| attempts.iter().any(|attempt| attempt.get(key).is_some());
    let keys: Vec<_> = ATTEMPT_KEYS.into_iter().filter(is_used).collect();
    let rows = attempts.iter().zip(1..).map(|(attempt, number)| {
        let cells = keys.iter().map(|key| attempt.get(key).map_or_else(|| "-".to_owned(), as_words));
        [format!("  {number}")].into_iter().chain(cells).collect()
    });
    table(&[&[&*format!("  {title}")], &keys[..]].concat(), rows)
}

fn as_words(value: &Value) -> String {
    let member = |(key, value): (&String, &Value)| match value {
        Value::Object(_) => format!("{key} ({})", as_words(value)),
        _ => format!("{key} {}", as_words(value)),
    };
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_words).collect::<Vec<_>>().join(", "),
        Value::Object(members) => members.iter().map(member).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::core::record::{AttemptCause, AttemptRecord, Millis};

    #[test]
    fn each_attempt_has_a_row() {
        let attempt = |backend: &str, start_ms, error| AttemptRecord {
            config: None,
            pool: "a".into(),
            backend: backend.into(),
            start: Millis(Duration::from_millis(start_ms)),
            duration: Millis(Duration::from_millis(2)),
            error,
            detail: None,
        };
        let attempts = [attempt("gpu-1", 0, Some(AttemptCause::ConnectRefused)), attempt("gpu-2", 3, None)];
        let text = describe(&json!({"type": "request", "attempts": attempts}));
        let rows = text.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "));
        assert_eq!(
            rows.filter(|row| !row.is_empty()).collect::<Vec<_>>(),
            [
                "request",
                "attempt pool backend start_ms duration_ms error",
                "1 a gpu-1 0.0 2.0 connect_refused",
                "2 a gpu-2 3.0 2.0 -"
            ]
        );
    }
}
