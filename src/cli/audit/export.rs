//! `tokenweir audit export`: one row a request, with the same columns for every log.

use std::io::{self, Write};
use std::sync::LazyLock;

use serde_json::Value;

use super::filter::{Filter, Sieve};
use super::{Dirs, ended, out};
use crate::api::Param;
use crate::audit::each_piece;
use crate::cli::Ran;

const PLAIN: &str = "time id request_id instance seq config surface path model served_model mode key stream sampling
    pool backend engine route.reason route.predicted_cached_tokens route.queue_ms route.attempts status outcome
    error.code finish_reason usage.prompt_tokens usage.cached_tokens usage.completion_tokens ttft_ms duration_ms
    prompt_digest answer_digest";
const OF_EXPERIMENT: [&str; 4] = ["arm", "phase", "unit", "reason"];
const OF_PARAM: [&str; 6] = ["requested", "sent", "effective", "source", "action", "evidence"];
const LISTS: [&str; 4] = ["experiments", "warnings", "edits", "other_params"];
/// A spreadsheet keeps 15 digits of a number.
const MAX_DIGITS: usize = 15;

/// Each column's name, and the JSON pointer to its value.
static COLUMNS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let plain =
        PLAIN.split_whitespace().map(|name| (name.replace('.', "_"), format!("/{}", name.replace('.', "/"))));
    let params = Param::core()
        .flat_map(|param| OF_PARAM.map(|key| (format!("{param}_{key}"), format!("/params/{param}/{key}"))));
    plain.chain(params).collect()
});

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    dirs: Dirs,
    #[command(flatten)]
    filter: Filter,
    /// Start with a byte-order mark, without which Excel misreads text that is not ASCII
    #[arg(long)]
    bom: bool,
}

pub fn run(args: Args) -> Ran {
    let (mut sieve, mut out) = (Sieve::new(args.filter), out());
    if args.bom {
        out.write_all("\u{feff}".as_bytes())?;
    }
    let mut csv = csv::Writer::from_writer(out);
    let names = COLUMNS.iter().map(|(name, _)| name.clone()).chain(LISTS.map(str::to_owned));
    csv.write_record(names.chain(OF_EXPERIMENT.map(|key| format!("experiment_{key}"))))?;
    each_piece(&args.dirs.dirs, |place, piece| {
        sieve.sift(place, piece, |line, _, _| {
            let Ok(record) = serde_json::from_str(line) else {
                eprintln!("warning: {place}: a value is too large or too deep to export");
                return Ok(());
            };
            csv.write_record(cells(&record)).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => error,
                other => io::Error::other(format!("{other:?}")),
            })
        })
    })?;
    ended(std::mem::replace(&mut sieve.written, Ok(())).and_then(|()| csv.flush()))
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
    let experiments = OF_EXPERIMENT.map(|key| join(members("experiments").map(|(_, own)| word(&own[key]))));
    let plain = COLUMNS.iter().map(|(_, pointer)| record.pointer(pointer).map(cell).unwrap_or_default());
    plain.chain(lists).chain(experiments)
}

fn join(words: impl Iterator<Item = String>) -> String {
    as_text(&words.collect::<Vec<_>>().join(";"))
}

fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => as_text(text),
        Value::Number(number) if !number.is_f64() && number.to_string().len() > MAX_DIGITS => {
            format!("'{number}")
        }
        other => other.to_string(),
    }
}

/// An apostrophe goes before text that a spreadsheet would run as a formula, or turn into a number or date.
fn as_text(text: &str) -> String {
    let start = text.trim_start();
    let is_formula =
        start.starts_with(['=', '+', '-', '@', '\'', '＝', '＋', '－', '＠']) || start.len() < text.len();
    let is_numeric = !text.is_empty() && text.bytes().all(|byte| b"0123456789.,eE+-/:%".contains(&byte));
    let text = text.replace(char::is_control, " ");
    if is_formula || is_numeric && text.contains(|c: char| c.is_ascii_digit()) {
        format!("'{text}")
    } else {
        text
    }
}
