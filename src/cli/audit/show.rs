//! `tokenweir audit show`.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;

use memchr::memmem::Finder;
use serde_json::Value;

use super::Dirs;
use super::row::{self, Row};
use crate::audit::{Skipped, each_piece};
use crate::cli::{Exit, Ran, print, printable, table};
use crate::record::clip;

/// A client may use one id for all its requests, and post any amount of feedback.
const MAX_REQUESTS: usize = 20;
const MAX_LINES: usize = 1000;
const OF_PARAM: [&str; 9] =
    ["requested", "sent", "effective", "source", "action", "evidence", "rewrite", "default", "would"];
/// Shown in tables, or of no use to a person.
const APART: [&str; 5] = ["v", "type", "chain", "params", "warnings"];

#[derive(clap::Args)]
// One folder a flag, so that the id may follow it.
#[command(mut_arg("dirs", |dirs| dirs.num_args(1)))]
pub struct Args {
    /// The reply's x-tokenweir-id, or the client's own x-request-id
    id: String,
    #[command(flatten)]
    dirs: Dirs,
    /// Print the lines as they are, each request's record first
    #[arg(long)]
    json: bool,
}

/// A line's text, and what it says.
type Found = (String, Value);

pub fn run(Args { id, dirs, json }: Args) -> Ran {
    let id = clip(id.trim());
    // A ULID means the same in lower case.
    let as_ours = id.parse::<ulid::Ulid>().ok().map(|_| id.to_ascii_uppercase());
    let spellings = as_ours.into_iter().chain([id.clone()]).collect();
    let (mut lines, mut left_out) = find(&dirs, &spellings, Some(Skipped::default()))?;
    let requests = lines.iter().filter(|(_, line)| line["type"] == "request");
    let ids: BTreeSet<_> = requests.filter_map(|(_, line)| Some(line["id"].as_str()?.to_owned())).collect();
    if ids.len() > MAX_REQUESTS {
        eprintln!("more than {MAX_REQUESTS} requests have this id; these are the first");
    }
    // Later lines name only our id, and another replica's file may come before the request's own.
    if ids.iter().any(|own| !spellings.contains(own)) {
        let ids: BTreeSet<_> = ids.into_iter().take(MAX_REQUESTS).collect();
        (lines, left_out) = find(&dirs, &ids, None)?;
        lines.retain(|(_, line)| line["id"].as_str().is_some_and(|own| ids.contains(own)));
    }
    if left_out > 0 {
        eprintln!("{left_out} more lines with this id are not shown");
    }
    lines.sort_by_cached_key(|(_, line)| {
        (plain(&line["id"]), line["type"] != "request", plain(&line["time"]))
    });
    for (text, line) in &lines {
        print(if json { text.clone() } else { describe(line) })?;
    }
    if lines.iter().any(|(_, line)| line["type"] == "request") {
        return Ok(Exit::Fine);
    }
    eprintln!("no request has the id {}; a record is written when its request ends", printable(&id));
    Ok(Exit::Findings)
}

/// Also counts the lines that were too many. Any damaged line may have had one of the ids, so all go to `skipped`.
fn find(dirs: &Dirs, ids: &BTreeSet<String>, mut skipped: Option<Skipped>) -> io::Result<(Vec<Found>, u64)> {
    let quoted: Vec<_> = ids.iter().map(|id| Value::from(&**id).to_string()).collect();
    let finders: Vec<_> = quoted.iter().map(Finder::new).collect();
    let (mut found, mut left_out, mut of_type) = (Vec::new(), 0, [0; 3]);
    let mut read = |text: &[u8], judge: bool| {
        let mentioned = finders.iter().any(|finder| finder.find(text).is_some());
        if !mentioned && !judge {
            return Ok(());
        }
        let text = str::from_utf8(text).map_err(|_| "the line is not UTF-8")?;
        Row::read(text)?;
        if !mentioned {
            return Ok(());
        }
        let line: Value = serde_json::from_str(text).map_err(|error| row::describe(&error))?;
        if ["id", "request_id"].iter().any(|key| line[key].as_str().is_some_and(|id| ids.contains(id))) {
            // A flood of feedback must hide neither the record nor its confirmation.
            let count = &mut of_type
                [["request", "feedback"].iter().position(|kind| line["type"] == *kind).unwrap_or(2)];
            *count += 1;
            if *count <= MAX_LINES { found.push((text.to_owned(), line)) } else { left_out += 1 }
        }
        Ok::<_, String>(())
    };
    each_piece(&dirs.dirs, |place, piece| {
        let read = piece.line().map_err(str::to_owned).and_then(|text| read(text, skipped.is_some()));
        if let (Err(why), Some(skipped)) = (read, &mut skipped) {
            skipped.warn(place, why);
        }
        ControlFlow::Continue(())
    })?;
    Ok((found, left_out))
}

fn describe(line: &Value) -> String {
    let facts = line.as_object().into_iter().flatten().filter(|(key, _)| !APART.contains(&key.as_str()));
    let facts =
        facts.map(|(key, value)| vec![format!("  {key}"), plain(value)]).filter(|row| !row[1].is_empty());
    let mut text = table(&[&printable(&plain(&line["type"])), ""], facts);
    if let Some(params) = line["params"].as_object() {
        let used = |key: &&str| *key == "effective" || params.values().any(|param| param.get(key).is_some());
        let keys: Vec<_> = OF_PARAM.into_iter().filter(used).collect();
        let rows = params.iter().map(|(name, param)| {
            let absent = |key: &str| if key == "effective" { "unknown" } else { "-" }.to_owned();
            let cells = keys.iter().map(|key| param.get(key).map_or_else(|| absent(key), plain));
            [format!("  {name}")].into_iter().chain(cells).collect()
        });
        text += &format!("\n{}", table(&[&["  parameter"], &keys[..]].concat(), rows));
    }
    for warning in line["warnings"].as_array().into_iter().flatten() {
        let warning = format!("warning {}: {}", plain(&warning["code"]), plain(&warning["message"]));
        text += &format!("\n  {}\n", printable(&warning));
    }
    text
}

fn plain(value: &Value) -> String {
    let member = |(key, value): (&String, &Value)| match value {
        Value::Object(_) => format!("{key} ({})", plain(value)),
        _ => format!("{key} {}", plain(value)),
    };
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        Value::Object(members) => members.iter().map(member).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}
