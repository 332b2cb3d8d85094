//! `tokenweir audit export`: one row a request, with the same columns for every log.

use std::io::{self, Write};
use std::sync::LazyLock;

use serde_json::Value;

use super::filter::RequestFilter;
use super::scan::RequestScanner;
use super::{LogDirs, out};
use crate::cli::CommandResult;
use crate::core::engine::Param;
use crate::core::wire::is_control_or_bidi;
use crate::proxy::audit::for_each_line;

const SCALAR_KEYS: &str = "time id request_id instance seq config surface path model served_model mode key stream sampling
    pool backend engine route.reason route.rank route.predicted_cached_tokens route.queue_ms route.attempts queue_ms
    status outcome error.code finish_reason usage.prompt_tokens usage.cached_tokens usage.completion_tokens
    ttft_ms duration_ms prompt_digest answer_digest";
const EXPERIMENT_KEYS: [&str; 4] = ["arm", "phase", "unit", "reason"];
const PARAM_KEYS: [&str; 6] = ["requested", "sent", "effective", "source", "action", "evidence"];
const LIST_COLUMNS: [&str; 4] = ["experiments", "warnings", "edits", "other_params"];
/// A spreadsheet keeps 15 digits of a number.
const MAX_DIGITS: usize = 15;
/// With digits, these words or their first three letters make a number, a time or a date.
const NUMERIC_WORDS: &str =
    "e t am pm january february march april may june july august sept september october november december";

/// Each column's name, and the JSON pointer to its value.
static COLUMNS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let scalars = SCALAR_KEYS
        .split_whitespace()
        .map(|name| (name.replace('.', "_"), format!("/{}", name.replace('.', "/"))));
    let params = Param::core()
        .flat_map(|param| PARAM_KEYS.map(|key| (format!("{param}_{key}"), format!("/params/{param}/{key}"))));
    scalars.chain(params).collect()
});

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    dirs: LogDirs,
    #[command(flatten)]
    filter: RequestFilter,
    /// Start with a byte-order mark, without which Excel misreads text that is not ASCII
    #[arg(long)]
    bom: bool,
}

pub fn run(args: Args) -> CommandResult {
    let mut scanner = RequestScanner::new(args.filter);
    let mut out = out();
    if args.bom {
        out.write_all("\u{feff}".as_bytes())?;
    }
    let mut csv = csv::Writer::from_writer(out);
    let names = COLUMNS.iter().map(|(name, _)| name.clone()).chain(LIST_COLUMNS.map(str::to_owned));
    csv.write_record(
        names.chain(EXPERIMENT_KEYS.map(|key| format!("experiment_{key}"))).chain(["subject".into()]),
    )?;
    for_each_line(&args.dirs.dirs, |location, raw_line| {
        let mut is_unreadable = false;
        let flow = scanner.scan(location, raw_line, |line, _, _| {
            let Ok(record) = serde_json::from_str(line) else {
                is_unreadable = true;
                return Ok(());
            };
            csv.write_record(cells(&record)).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => error,
                other => io::Error::other(format!("{other:?}")),
            })
        });
        if is_unreadable {
            scanner.skipped.warn(location, "a value is too large or too deep to export");
        }
        flow
    })?;
    let written = scanner.take_written().and_then(|()| csv.flush());
    scanner.finish(written)
}

fn cells(record: &Value) -> impl Iterator<Item = String> {
    let members = |key: &str| record[key].as_object().into_iter().flatten();
    let items = |key: &str| record[key].as_array().into_iter().flatten();
    let word = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let others = members("params").filter(|(name, _)| Param::core().all(|core| core.name() != *name));
    let others: serde_json::Map<_, _> = others.map(|(name, value)| (name.clone(), value.clone())).collect();
    let lists = [
        join(members("experiments").map(|(name, _)| name.clone())),
        join(items("warnings").map(|warning| word(&warning["code"]))),
        join(items("edits").map(word)),
        if others.is_empty() { String::new() } else { Value::from(others).to_string() },
    ];
    let experiments = EXPERIMENT_KEYS.map(|key| join(members("experiments").map(|(_, own)| word(&own[key]))));
    let scalars = COLUMNS.iter().map(|(_, pointer)| record.pointer(pointer).map(cell).unwrap_or_default());
    scalars.chain(lists).chain(experiments).chain([record.get("subject").map(cell).unwrap_or_default()])
}

fn join(words: impl Iterator<Item = String>) -> String {
    escape_cell(&words.collect::<Vec<_>>().join(";"))
}

fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => escape_cell(text),
        Value::Number(number) if !number.is_f64() && number.to_string().len() > MAX_DIGITS => {
            format!("'{number}")
        }
        other => other.to_string(),
    }
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula, or turn into another value.
fn escape_cell(text: &str) -> String {
    let is_formula = |text: &str| {
        text.trim_start_matches(|c: char| c.is_whitespace() || c == '"')
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
    };
    let text = text.replace(is_control_or_bidi, " ");
    // Where the decimal mark is a comma, a spreadsheet starts a new cell at each semicolon, quoted or not.
    let parts = text.split(';').enumerate().map(|(at, part)| {
        let marked = at == 0
            && (text.starts_with(['\'', '#'])
                || text.starts_with(char::is_whitespace)
                || looks_like_value(&text));
        if marked || is_formula(part) { format!("'{part}") } else { part.to_owned() }
    });
    parts.collect::<Vec<_>>().join(";")
}

/// Returns whether a spreadsheet would take the text for a number, a date or a truth value.
fn looks_like_value(text: &str) -> bool {
    let fits = |word: &str| {
        let mut known = NUMERIC_WORDS.split(' ');
        known.any(|known| {
            word.eq_ignore_ascii_case(known)
                || known.get(..3).is_some_and(|short| word.eq_ignore_ascii_case(short))
        })
    };
    let mut words = text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
    text.contains(char::is_numeric) && words.all(fits)
        || ["true", "false"].iter().any(|word| text.trim().eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::escape_cell;

    #[test]
    fn what_a_spreadsheet_would_run_or_convert_is_marked_and_nothing_else() {
        let converted = [
            "=1+1", " =1", "'a", "007", "51e3", "1/2", "SEPT2", "1-Mar", "3:30 PM", "$5", "(5)", "True",
            "#N/A",
        ];
        for text in converted {
            assert_eq!(escape_cell(text), format!("'{text}"));
        }
        for text in ["", "qwen3", "may", "a;b", "vllm@0.35.0", "2026-12-25T04:00:00.123Z", "模型7"] {
            assert_eq!(escape_cell(text), text);
        }
        assert_eq!(escape_cell("a;=1+1;b"), "a;'=1+1;b");
        assert_eq!(escape_cell("a\n\u{202e}b"), "a  b");
    }
}
