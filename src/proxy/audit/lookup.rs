//! Finds what the log says about one request, by our id, the client's or that of its response. A measurement
//! is found by its id too.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::Value;

use super::{BackendContext, LineLocation, RawLine, SkippedLines, UnreadableLine, parse_request};
use crate::core::record::clip;
use crate::core::record::view::{LineType, LineView};

/// The most requests in a result, since a client may use one id for all of its requests.
pub const MAX_REQUESTS: usize = 20;
/// The most lines of one type in a result, since a client may post any amount of feedback.
const MAX_LINES: usize = 1000;

#[derive(Default)]
pub struct LookupResult {
    /// A request's record comes before its other lines.
    pub lines: Vec<FoundLine>,
    /// Whether more than [`MAX_REQUESTS`] requests have the id.
    pub more_requests: bool,
    /// The number of lines with the id that were left out.
    pub more_lines: u64,
    /// There is one for each request that a backend took, unless the log describes no backend at all.
    pub contexts: Vec<BackendContext>,
    log_describes_backends: bool,
}

pub struct FoundLine {
    pub text: String,
    pub json: Value,
    is_request: bool,
}

type LineVisitor<'v> = &'v mut dyn FnMut(LineLocation, RawLine) -> ControlFlow<()>;

/// One pass over the log, in search of some ids.
struct IdSearch<'a> {
    ids: &'a BTreeSet<String>,
    /// Each finds one id as a JSON string, so that most lines need no parsing.
    finders: Vec<Finder<'static>>,
    checks_every_line: bool,
    found: LookupResult,
    // Each kind is bounded by itself, so that a flood of feedback hides neither the record nor its confirmation.
    requests: usize,
    feedback: usize,
    others: usize,
}

/// `read` goes through the log, and is called up to three times. Any damaged line may have had the id, so all of them
/// are reported to `skipped`.
pub fn look_up(
    id: &str,
    skipped: Option<SkippedLines>,
    mut read: impl FnMut(LineVisitor) -> io::Result<()>,
) -> io::Result<LookupResult> {
    let id = clip(id.trim());
    let mut spellings = BTreeSet::new();
    // vLLM makes a reply's id of ours, as `chatcmpl-ID`. A ULID means the same in lower case.
    let bare = ["chatcmpl-", "cmpl-"].iter().find_map(|prefix| id.strip_prefix(prefix)).unwrap_or(&id);
    if bare.parse::<ulid::Ulid>().is_ok() {
        spellings.insert(bare.to_ascii_uppercase());
    }
    spellings.insert(id);
    let mut found = search(&spellings, skipped, &mut read)?;
    let requests = found.lines.iter().filter(|line| line.is_request);
    let ids: BTreeSet<_> = requests.filter_map(|line| Some(line.json["id"].as_str()?.to_owned())).collect();
    let more_requests = ids.len() > MAX_REQUESTS;
    // Later lines name only our id, and another replica's file may come before the request's own.
    if !ids.is_subset(&spellings) {
        let ids: BTreeSet<_> = ids.into_iter().take(MAX_REQUESTS).collect();
        found = search(&ids, None, &mut read)?;
        found.lines.retain(|line| line.json["id"].as_str().is_some_and(|own| ids.contains(own)));
    }
    found.lines.sort_by_cached_key(|line| {
        (line.json["id"].to_string(), !line.is_request, line.json["time"].to_string())
    });
    if found.log_describes_backends {
        found.contexts = found.lines.iter().filter_map(|line| BackendContext::of(&line.text)).collect();
        fill_contexts(&mut found.contexts, &mut read)?;
    }
    Ok(LookupResult { more_requests, ..found })
}

impl LookupResult {
    pub fn has_request(&self) -> bool {
        self.lines.iter().any(|line| line.is_request)
    }

    /// Returns whether the id is that of a measurement, or of a backend's settings.
    pub fn describes_a_backend(&self) -> bool {
        let mut types = self.lines.iter().map(|line| LineType::deserialize(&line.json["type"]));
        types.any(|line_type| matches!(line_type, Ok(LineType::Measurement | LineType::Settings)))
    }
}

fn fill_contexts(
    contexts: &mut [BackendContext],
    read: &mut impl FnMut(LineVisitor) -> io::Result<()>,
) -> io::Result<()> {
    if contexts.is_empty() {
        return Ok(());
    }
    read(&mut |_, raw_line| {
        if let RawLine::Complete(line) = raw_line
            && may_describe_a_backend(line)
            && let Ok(text) = str::from_utf8(line)
            && let Ok(view) = LineView::parse(text)
        {
            for context in &mut *contexts {
                match &view {
                    LineView::Measurement(measurement) => context.add_measurement(text, measurement),
                    LineView::Settings(settings) => context.add_settings(settings),
                    _ => {}
                }
            }
        }
        ControlFlow::Continue(())
    })
}

fn may_describe_a_backend(line: &[u8]) -> bool {
    // A request has the key `settings`, but never `values`.
    static SIGNS: LazyLock<[Finder; 2]> =
        LazyLock::new(|| [r#""measurement""#, r#""values""#].map(Finder::new));
    SIGNS.iter().any(|sign| sign.find(line).is_some())
}

fn search(
    ids: &BTreeSet<String>,
    mut skipped: Option<SkippedLines>,
    read: &mut impl FnMut(LineVisitor) -> io::Result<()>,
) -> io::Result<LookupResult> {
    let mut search = IdSearch {
        ids,
        finders: ids.iter().map(|id| Finder::new(&Value::from(&**id).to_string()).into_owned()).collect(),
        checks_every_line: skipped.is_some(),
        found: LookupResult::default(),
        requests: 0,
        feedback: 0,
        others: 0,
    };
    read(&mut |location, raw_line| {
        let problem = match raw_line.bytes() {
            Ok(line) => search.visit(line).err().map(|error| error.to_string()),
            Err(why) => Some(why.to_owned()),
        };
        if let Some(why) = problem
            && let Some(skipped) = &mut skipped
        {
            skipped.warn(location, why);
        }
        ControlFlow::Continue(())
    })?;
    Ok(search.found)
}

impl IdSearch<'_> {
    fn visit(&mut self, line: &[u8]) -> Result<(), UnreadableLine> {
        self.found.log_describes_backends = self.found.log_describes_backends || may_describe_a_backend(line);
        let mentions_an_id = self.finders.iter().any(|finder| finder.find(line).is_some());
        if !mentions_an_id && !self.checks_every_line {
            return Ok(());
        }
        let text = str::from_utf8(line)?;
        let is_request = parse_request(text)?.is_some();
        if !mentions_an_id {
            return Ok(());
        }
        let json: Value = serde_json::from_str(text).map_err(UnreadableLine::Json)?;
        let has_an_id = |key: &str| json[key].as_str().is_some_and(|id| self.ids.contains(id));
        if !["id", "request_id", "response_id"].into_iter().any(has_an_id) {
            return Ok(());
        }
        let count = match LineType::deserialize(&json["type"]) {
            Ok(LineType::Request) => &mut self.requests,
            Ok(LineType::Feedback) => &mut self.feedback,
            _ => &mut self.others,
        };
        *count += 1;
        if *count <= MAX_LINES {
            self.found.lines.push(FoundLine { text: text.to_owned(), json, is_request });
        } else {
            self.found.more_lines += 1;
        }
        Ok(())
    }
}
