//! `tokenweir audit show`.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;

use memchr::memmem::Finder;
use serde_json::Value;

use super::{Dirs, row};
use crate::audit::{Skipped, each_line};
use crate::cli::{Exit, Ran, print, printable, table};
use crate::record::clip;

/// A client may use one id for all its requests, and post any amount of feedback.
const MAX_REQUESTS: usize = 20;
const MAX_LINES: usize = 1000;
const OF_PARAM: [&str; 8] =
    ["requested", "sent", "effective", "source", "action", "evidence", "rewrite", "would"];
/// Shown in tables, or of no use to a person.
const APART: [&str; 5] = ["v", "type", "chain", "params", "warnings"];

#[derive(clap::Args)]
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
    let mut lines = find(&dirs, &BTreeSet::from([id.clone()]))?;
    let requests = lines.iter().filter(|(_, line)| line["type"] == "request");
    let ids: BTreeSet<_> = requests.filter_map(|(_, line)| Some(line["id"].as_str()?.to_owned())).collect();
    if ids.len() > MAX_REQUESTS {
        eprintln!("more than {MAX_REQUESTS} requests have this id; these are the first");
    }
    // Later lines name only our id, and another replica's file may come before the request's own.
    if ids.iter().any(|own| *own != id) {
        let ids: BTreeSet<_> = ids.into_iter().take(MAX_REQUESTS).collect();
        lines = find(&dirs, &ids)?;
        lines.retain(|(_, line)| line["id"].as_str().is_some_and(|own| ids.contains(own)));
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

fn find(dirs: &Dirs, ids: &BTreeSet<String>) -> io::Result<Vec<Found>> {
    let quoted: Vec<_> = ids.iter().map(|id| Value::from(&**id).to_string()).collect();
    let finders: Vec<_> = quoted.iter().map(Finder::new).collect();
    let (mut found, mut skipped, mut requests) = (Vec::new(), Skipped::default(), 0);
    each_line(&dirs.dirs, |place, text| {
        if finders.iter().all(|finder| finder.find(text).is_none()) {
            return ControlFlow::Continue(());
        }
        match serde_json::from_slice::<Value>(text) {
            Ok(line)
                if ["id", "request_id"]
                    .iter()
                    .any(|key| line[key].as_str().is_some_and(|id| ids.contains(id))) =>
            {
                // A flood of feedback must not hide the record.
                let is_request = line["type"] == "request";
                requests += usize::from(is_request);
                if if is_request { requests } else { found.len() } <= MAX_LINES {
                    found.push((String::from_utf8_lossy(text).into_owned(), line));
                }
            }
            Ok(_) => {}
            Err(error) => skipped.warn(place, row::describe(&error)),
        }
        ControlFlow::Continue(())
    })?;
    Ok(found)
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
