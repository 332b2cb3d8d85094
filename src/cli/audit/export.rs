//! `tokenweir audit export`: one row a request, with the same columns for every log.

use std::io::{self, Write};
use std::sync::LazyLock;

use serde_json::Value;

use super::filter::RequestFilter;
use super::scan::RequestScanner;
use super::{LogSources, out};
use crate::cli::CommandResult;
use crate::cli::spreadsheet::escape_cell;
use crate::core::engine::Param;
use crate::proxy::audit::for_each_line;

const SCALAR_KEYS: &str = "time id request_id instance seq config surface path model served_model mode key stream sampling
    pool backend engine route.reason route.rank route.predicted_cached_tokens route.queue_ms route.attempts queue_ms
    status outcome error.code finish_reason usage.prompt_tokens usage.cached_tokens usage.completion_tokens
    ttft_ms duration_ms prompt_digest answer_digest";
const EXPERIMENT_KEYS: [&str; 4] = ["arm", "phase", "unit", "reason"];
const PARAM_KEYS: [&str; 6] = ["requested", "sent", "effective", "source", "action", "evidence"];
const LIST_COLUMNS: [&str; 4] = ["experiments", "warnings", "edits", "other_params"];
/// These come last, so that the columns of release 0.1.0 keep their places.
const LATER_COLUMNS: [(&str, &str); 4] = [
    ("subject", "/subject"),
    ("reply_id", "/reply_id"),
    ("mirror", "/mirror/name"),
    ("original", "/mirror/original"),
];
/// A spreadsheet keeps 15 digits of a number.
const MAX_DIGITS: usize = 15;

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
    log: LogSources,
    /// Start with a byte-order mark, without which Excel misreads text that is not ASCII
    #[arg(long)]
    bom: bool,
    #[command(flatten)]
    filter: RequestFilter,
}

pub fn run(args: Args) -> CommandResult {
    let log = args.log.open()?;
    let mut scanner = RequestScanner::new(args.filter, &log)?;
    let mut out = out();
    if args.bom {
        out.write_all("\u{feff}".as_bytes())?;
    }
    let mut csv = csv::Writer::from_writer(out);
    let names = COLUMNS.iter().map(|(name, _)| name.clone()).chain(LIST_COLUMNS.map(str::to_owned));
    csv.write_record(
        names
            .chain(EXPERIMENT_KEYS.map(|key| format!("experiment_{key}")))
            .chain(LATER_COLUMNS.map(|(name, _)| name.into())),
    )?;
    for_each_line(&log.dirs, |location, raw_line| {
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
    let scalars = COLUMNS.iter().map(|(_, pointer)| match record.pointer(pointer) {
        Some(value) if !is_estimate(record, pointer) => cell(value),
        _ => String::new(),
    });
    scalars
        .chain(lists)
        .chain(experiments)
        .chain(LATER_COLUMNS.map(|(_, pointer)| record.pointer(pointer).map(cell).unwrap_or_default()))
}

/// No column could mark an estimate, so the cells have only the engine's own counts.
fn is_estimate(record: &Value, pointer: &str) -> bool {
    let mut estimated = record["usage"]["estimated"].as_array().into_iter().flatten();
    pointer.strip_prefix("/usage/").is_some_and(|count| estimated.any(|name| name == count))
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
