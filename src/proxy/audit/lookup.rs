//! Finds what the log says about one request, by our id or by the client's.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;

use memchr::memmem::Finder;
use serde_json::Value;

use super::row::{self, Row};
use super::{Piece, Place, Skipped};
use crate::core::record::clip;

/// A client may use one id for all its requests, and post any amount of feedback.
pub const MAX_REQUESTS: usize = 20;
const MAX_LINES: usize = 1000;

#[derive(Default)]
pub struct Found {
    /// Each line's text, and what it says. A request's record comes before its other lines.
    pub lines: Vec<(String, Value)>,
    /// Over [`MAX_REQUESTS`] have the id.
    pub more_requests: bool,
    pub more_lines: u64,
}

type Visit<'v> = &'v mut dyn FnMut(Place, Piece) -> ControlFlow<()>;

/// `read` goes through the log, once or twice. Any damaged line may have had the id, so all go to `skipped`.
pub fn look_up(
    id: &str,
    skipped: Option<Skipped>,
    mut read: impl FnMut(Visit) -> io::Result<()>,
) -> io::Result<Found> {
    let id = clip(id.trim());
    // vLLM makes a reply's id of ours, as `chatcmpl-ID`. A ULID means the same in lower case.
    let bare = ["chatcmpl-", "cmpl-"].iter().find_map(|prefix| id.strip_prefix(prefix)).unwrap_or(&id);
    let as_ours = bare.parse::<ulid::Ulid>().ok().map(|_| bare.to_ascii_uppercase());
    let spellings = as_ours.into_iter().chain([id]).collect();
    let mut found = find(&spellings, skipped, &mut read)?;
    let ids: BTreeSet<_> =
        found.requests().filter_map(|line| Some(line["id"].as_str()?.to_owned())).collect();
    let more_requests = ids.len() > MAX_REQUESTS;
    // Later lines name only our id, and another replica's file may come before the request's own.
    if ids.iter().any(|own| !spellings.contains(own)) {
        let ids: BTreeSet<_> = ids.into_iter().take(MAX_REQUESTS).collect();
        found = find(&ids, None, &mut read)?;
        found.lines.retain(|(_, line)| line["id"].as_str().is_some_and(|own| ids.contains(own)));
    }
    found.lines.sort_by_cached_key(|(_, line)| {
        (line["id"].to_string(), line["type"] != "request", line["time"].to_string())
    });
    Ok(Found { more_requests, ..found })
}

impl Found {
    pub fn has_request(&self) -> bool {
        self.requests().next().is_some()
    }

    fn requests(&self) -> impl Iterator<Item = &Value> {
        self.lines.iter().map(|(_, line)| line).filter(|line| line["type"] == "request")
    }
}

fn find(
    ids: &BTreeSet<String>,
    mut skipped: Option<Skipped>,
    read: &mut impl FnMut(Visit) -> io::Result<()>,
) -> io::Result<Found> {
    let quoted: Vec<_> = ids.iter().map(|id| Value::from(&**id).to_string()).collect();
    let finders: Vec<_> = quoted.iter().map(Finder::new).collect();
    let (mut found, mut of_type) = (Found::default(), [0; 3]);
    let mut take = |text: &[u8], judge: bool| {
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
            if *count <= MAX_LINES {
                found.lines.push((text.to_owned(), line))
            } else {
                found.more_lines += 1
            }
        }
        Ok::<_, String>(())
    };
    read(&mut |place, piece| {
        let taken = piece.line().map_err(str::to_owned).and_then(|text| take(text, skipped.is_some()));
        if let (Err(why), Some(skipped)) = (taken, &mut skipped) {
            skipped.warn(place, why);
        }
        ControlFlow::Continue(())
    })?;
    Ok(found)
}
