//! Finds what the log says about one request, by any id that its client has seen, and about its mirrors' copies.
//! A measurement is found by its id too.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::Value;

use super::{BackendContext, LineLocation, RawLine, SkippedLines, UnreadableLine, parse_request};
use crate::core::engine::Surface;
use crate::core::record::view::{LineType, LineView, RequestView};
use crate::core::record::{clip, normal_id};

/// The most requests in a result, since a client may use one id for all of its requests. The newest are kept.
pub const MAX_REQUESTS: usize = 20;
/// The most lines of one type in a result, since a client may post any amount of feedback. The newest are kept.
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

#[derive(Clone)]
pub struct FoundLine {
    pub text: String,
    pub json: Value,
    /// Our id of the request that it is about, or the id of a measurement.
    pub owner: String,
    is_request: bool,
    rank: LineRank,
}

/// Decides which lines a result keeps when there are too many: those of the highest rank.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct LineRank {
    /// Whether the id was made for this request. Any number of later ones may quote it, as by reading its response.
    owns_the_id: bool,
    time: String,
    /// It counts the lines that the search has found, and so breaks ties.
    position: u64,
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
    requests: BTreeMap<LineRank, FoundLine>,
    feedback: BTreeMap<LineRank, FoundLine>,
    others: BTreeMap<LineRank, FoundLine>,
    lines_found: u64,
}

/// `read` goes through the log, and is called up to four times. Any damaged line may have had the id, so all of them
/// are reported to `skipped`.
pub fn look_up(
    id: &str,
    skipped: Option<SkippedLines>,
    mut read: impl FnMut(LineVisitor) -> io::Result<()>,
) -> io::Result<LookupResult> {
    let spellings = BTreeSet::from([normal_id(id), clip(id.trim())]);
    let mut found = search(&spellings, skipped, &mut read)?;
    let (ids, more_requests) = highest_ranked_requests(&found);
    // Later lines name only our id, and another replica's file may come before the request's own.
    if !ids.is_subset(&spellings) {
        found = search(&ids, None, &mut read)?;
        let is_wanted = |id: &Value| id.as_str().is_some_and(|id| ids.contains(id));
        found.lines.retain(|line| is_wanted(&line.json["id"]) || is_wanted(&line.json["mirror"]["original"]));
    }
    if found.has_request() {
        found.lines.retain(|line| line.is_request || ids.contains(&line.owner));
        let by_alias = scores_by_alias(&found, &mut read)?;
        found.lines.extend(by_alias);
    }
    found
        .lines
        .sort_by_cached_key(|line| (line.owner.clone(), !line.is_request, line.json["time"].to_string()));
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

    pub fn requests(&self) -> impl Iterator<Item = RequestView<'_>> {
        let lines = self.lines.iter().filter(|line| line.is_request);
        lines.filter_map(|line| RequestView::parse(&line.text).ok().flatten())
    }

    /// Returns whether the id is that of a measurement, or of a backend's settings.
    pub fn describes_a_backend(&self) -> bool {
        let mut types = self.lines.iter().map(|line| LineType::deserialize(&line.json["type"]));
        types.any(|line_type| matches!(line_type, Ok(LineType::Measurement | LineType::Settings)))
    }
}

/// Returns our ids of at most [`MAX_REQUESTS`] of the found requests, and whether there are more.
fn highest_ranked_requests(found: &LookupResult) -> (BTreeSet<String>, bool) {
    let mut requests = Vec::from_iter(found.lines.iter().filter(|line| line.is_request));
    requests.sort_by(|a, b| b.rank.cmp(&a.rank));
    let mut ids = BTreeSet::new();
    for id in requests.iter().filter_map(|line| line.json["id"].as_str()) {
        if ids.len() == MAX_REQUESTS && !ids.contains(id) {
            return (ids, true);
        }
        ids.insert(id.to_owned());
    }
    (ids, false)
}

/// Returns the scores that name one of the found requests by another id than ours. Where several requests have that id, a
/// score is for the newest before it, and first for one of its own key, as in `report`.
fn scores_by_alias(
    found: &LookupResult,
    read: &mut impl FnMut(LineVisitor) -> io::Result<()>,
) -> io::Result<Vec<FoundLine>> {
    let aliases = BTreeSet::from_iter(found.requests().flat_map(|request| request.aliases()));
    if aliases.is_empty() {
        return Ok(Vec::new());
    }
    let named = search(&aliases, None, read)?;
    let requests =
        Vec::from_iter(named.requests().chain(found.requests()).map(|request| (request.aliases(), request)));
    let owner_of = |score: &FoundLine| {
        let candidates = requests.iter().filter(|(aliases, _)| aliases.contains(&score.owner));
        let (_, request) = candidates.max_by_key(|(_, request)| {
            let is_before = Some(&*request.time) <= score.json["time"].as_str();
            (
                request.key.as_deref() == score.json["key"].as_str(),
                is_before,
                is_before.then_some(&*request.time),
            )
        })?;
        found.requests().any(|own| *own.id == *request.id).then(|| request.id.to_string())
    };
    // Where too many requests share an id, the one that a score means may have been left out.
    let scores = named.lines.iter().filter(|line| line.json["type"] == "feedback" && named.more_lines == 0);
    Ok(scores.filter_map(|score| Some(FoundLine { owner: owner_of(score)?, ..score.clone() })).collect())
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
        requests: BTreeMap::new(),
        feedback: BTreeMap::new(),
        others: BTreeMap::new(),
        lines_found: 0,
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
    let IdSearch { found, requests, feedback, others, .. } = search;
    let lines = [requests, others, feedback].into_iter().flat_map(BTreeMap::into_values).collect();
    Ok(LookupResult { lines, ..found })
}

impl IdSearch<'_> {
    fn visit(&mut self, line: &[u8]) -> Result<(), UnreadableLine> {
        self.found.log_describes_backends = self.found.log_describes_backends || may_describe_a_backend(line);
        let mentions_an_id = self.finders.iter().any(|finder| finder.find(line).is_some());
        if !mentions_an_id && !self.checks_every_line {
            return Ok(());
        }
        let text = str::from_utf8(line)?;
        let request = parse_request(text)?;
        if !mentions_an_id {
            return Ok(());
        }
        let json: Value = serde_json::from_str(text).map_err(UnreadableLine::Json)?;
        let has_an_id =
            |path: &str| json.pointer(path).and_then(Value::as_str).is_some_and(|id| self.ids.contains(id));
        if !["/id", "/request_id", "/reply_id", "/response_id", "/mirror/original"].into_iter().any(has_an_id)
        {
            return Ok(());
        }
        let is_request = request.is_some();
        let makes_its_reply = request.is_some_and(|request| !request.surface.is(Surface::StoredResponse));
        // An engine may put the client's id, which many requests can share, into its reply.
        let names_its_reply =
            (has_an_id("/reply_id") || has_an_id("/response_id")) && !has_an_id("/request_id");
        let rank = LineRank {
            owns_the_id: has_an_id("/id") || (makes_its_reply && names_its_reply),
            time: json["time"].as_str().unwrap_or_default().to_owned(),
            position: self.lines_found,
        };
        self.lines_found += 1;
        let kept = match LineType::deserialize(&json["type"]) {
            Ok(LineType::Request) => &mut self.requests,
            Ok(LineType::Feedback) => &mut self.feedback,
            _ => &mut self.others,
        };
        let owner = json["id"].as_str().unwrap_or_default().to_owned();
        kept.insert(rank.clone(), FoundLine { text: text.to_owned(), json, owner, is_request, rank });
        if kept.len() > MAX_LINES {
            kept.pop_first();
            self.found.more_lines += 1;
        }
        Ok(())
    }
}
