//! Goes through a log for `list`, `export` and `replay`, and finds the requests that pass a filter.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::ops::ControlFlow;
use std::{io, mem};

use serde_json::value::RawValue;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::filter::RequestFilter;
use super::keys::{Log, NO_KEY};
use crate::cli::{CommandResult, Exit, printable};
use crate::core::record::clip;
use crate::core::record::view::{LineView, ParamsSplitter, ParamsView, RequestView};
use crate::proxy::audit::{
    LineLocation, RawLine, SequenceGaps, SequenceTracker, SkippedLines, UnreadableLine, digest, key_id,
    parse_request, warn,
};

/// The most bytes of `params` texts in the cache. When it is reached, the cache is emptied.
const MAX_CACHED: usize = 4 << 20;
/// The most outcomes, surfaces or warning codes that are noted.
const MAX_VALUES_SEEN: usize = 64;
const SHOWN_PARAMS: [&str; 3] = ["temperature", "top_p", "top_k"];

/// The effective values that `list` shows, as JSON text.
pub type ShownValues = [Option<Box<str>>; SHOWN_PARAMS.len()];

pub struct RequestScanner {
    filter: RequestFilter,
    pub skipped: SkippedLines,
    sequence: SequenceTracker,
    /// The requests that `keyless` lines count.
    keyless: u64,
    units: UnitSearch,
    outcomes: ValuesSeen,
    surfaces: ValuesSeen,
    warnings: ValuesSeen,
    splitter: ParamsSplitter,
    /// The values to show for each text of `params`, or `None` if that text does not pass the filter.
    cache: HashMap<Box<str>, Option<ShownValues>, Xxh3DefaultBuilder>,
    cached_bytes: usize,
    /// The first failure to write.
    written: io::Result<()>,
}

/// What `--unit` has to know, to tell a user without requests from a search that could not have found any.
#[derive(Default)]
struct UnitSearch {
    key_ids: Vec<String>,
    /// Whether the segment being read has none of those keys.
    lacks_key: bool,
    /// The requests that name a user, and those of them whose key is not known.
    named: u64,
    unreadable: u64,
}

/// The values that the log has for one flag, to tell a typo from what never happened.
#[derive(Default)]
struct ValuesSeen(BTreeSet<String>);

impl RequestScanner {
    pub fn new(mut filter: RequestFilter, log: &Log) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let keys = if filter.unit.is_empty() { Vec::new() } else { log.keys()? };
        let digests = |key| filter.unit.iter().map(move |unit| digest(key, unit.as_bytes()));
        filter.unit_digests = keys.iter().flat_map(digests).collect();
        Ok(Self {
            filter,
            units: UnitSearch { key_ids: keys.iter().map(key_id).collect(), ..UnitSearch::default() },
            skipped: SkippedLines::default(),
            sequence: SequenceTracker::default(),
            keyless: 0,
            outcomes: ValuesSeen::default(),
            surfaces: ValuesSeen::default(),
            warnings: ValuesSeen::default(),
            splitter: ParamsSplitter::default(),
            cache: HashMap::default(),
            cached_bytes: 0,
            written: Ok(()),
        })
    }

    /// Calls `write` with a request that passes, and warns of a line that cannot be read. It breaks if `write` fails.
    pub fn scan(
        &mut self,
        location: LineLocation,
        raw_line: RawLine,
        write: impl FnOnce(&str, &RequestView, &ShownValues) -> io::Result<()>,
    ) -> ControlFlow<()> {
        let Some(line) = self.skipped.complete(location, raw_line) else { return ControlFlow::Continue(()) };
        self.sequence.observe(line);
        let mut splitter = mem::take(&mut self.splitter);
        if let Err(why) = self.scan_line(line, &mut splitter, write) {
            self.skipped.warn(location, why);
        }
        self.splitter = splitter;
        if self.written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// Returns how writing has gone since the last call.
    pub fn take_written(&mut self) -> io::Result<()> {
        mem::replace(&mut self.written, Ok(()))
    }

    /// Returns the command's result. A reader that has seen enough, such as `head`, is no error. Damage is a finding,
    /// because requests may be lost in it.
    pub fn finish(self, written: io::Result<()>) -> CommandResult {
        match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
            Err(_) => {}
            Ok(()) => self.print_warnings(),
        }
        if self.units.unreadable > 0 {
            return Err(format!(
                "--unit could not look at {} requests, because {NO_KEY}",
                self.units.unreadable
            )
            .into());
        }
        Ok(if self.skipped.damaged { Exit::Findings } else { Exit::Fine })
    }

    fn print_warnings(&self) {
        let SequenceGaps { missing, repeated, .. } = self.sequence.gaps();
        for (count, what) in [(missing, "missing from"), (repeated, "repeated in")] {
            if count > 0 {
                warn(format_args!("lines {what} this log: {count}; `tokenweir audit verify` names them"));
            }
        }
        if self.keyless > 0 {
            warn(format_args!("requests without a valid key that this log only counts: {}", self.keyless));
        }
        if !self.filter.unit.is_empty() && self.units.named == 0 {
            warn(format_args!(
                "no request in this log names a user: only an experiment's `unit` and a token's subject do"
            ));
        }
        self.outcomes.warn_of_absent("outcome", &self.filter.outcome);
        self.surfaces.warn_of_absent("surface", &self.filter.surface);
        self.warnings.warn_of_absent("warning", &self.filter.warning);
    }

    fn scan_line(
        &mut self,
        line: &[u8],
        splitter: &mut ParamsSplitter,
        write: impl FnOnce(&str, &RequestView, &ShownValues) -> io::Result<()>,
    ) -> Result<(), UnreadableLine> {
        let line = str::from_utf8(line)?;
        let (request, params) = match splitter.split(line) {
            Some((request, params)) if request.has_id_and_time() && self.cache_params(params).is_ok() => {
                (request, params)
            }
            _ => {
                let Some(request) = parse_request(line)? else {
                    match LineView::parse(line) {
                        Ok(LineView::Keyless(summary)) => {
                            self.keyless = self.keyless.saturating_add(summary.requests)
                        }
                        Ok(LineView::Segment(segment)) => {
                            self.units.lacks_key = !self.units.key_ids.contains(&segment.key_id)
                        }
                        _ => {}
                    }
                    return Ok(());
                };
                let params = request.params();
                self.cache_params(params).map_err(UnreadableLine::Params)?;
                (request, params)
            }
        };
        self.note_values(&request);
        if self.filter.accepts(&request)?
            && let Some(Some(values)) = self.cache.get(params)
        {
            self.written = write(line, &request, values);
        }
        Ok(())
    }

    fn note_values(&mut self, request: &RequestView) {
        if !self.filter.unit.is_empty() {
            let has_unit = request.experiments.iter().any(|(_, exposure)| exposure.unit.is_some());
            self.units.named += u64::from(has_unit || request.subject.is_some());
            self.units.unreadable +=
                u64::from(has_unit && (self.units.lacks_key || self.units.key_ids.is_empty()));
        }
        if !self.filter.outcome.is_empty() {
            self.outcomes.insert(request.outcome.as_str());
        }
        if !self.filter.surface.is_empty() {
            self.surfaces.insert(request.surface.as_str());
        }
        if !self.filter.warning.is_empty() {
            for warning in &request.warnings {
                self.warnings.insert(warning.code.as_str());
            }
        }
    }

    fn cache_params(&mut self, text: &str) -> serde_json::Result<()> {
        if self.cache.contains_key(text) {
            return Ok(());
        }
        let params: ParamsView = serde_json::from_str(text)?;
        let effective = |name: &str| params.get(name)?.effective.map(RawValue::get);
        let passes = self.filter.accepts_params(effective);
        self.cached_bytes += text.len();
        if self.cached_bytes > MAX_CACHED {
            self.cache.clear();
            self.cached_bytes = text.len();
        }
        self.cache
            .insert(text.into(), passes.then(|| SHOWN_PARAMS.map(|name| effective(name).map(Into::into))));
        Ok(())
    }
}

impl ValuesSeen {
    fn insert(&mut self, value: &str) {
        if self.0.len() < MAX_VALUES_SEEN && !self.0.contains(value) {
            self.0.insert(clip(value));
        }
    }

    fn warn_of_absent(&self, flag: &str, wanted: &[String]) {
        let seen = self.0.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        let seen = if seen.is_empty() { "none" } else { &seen };
        for value in wanted {
            if value != "any" && !self.0.contains(value) {
                eprintln!("{}", printable(&format!("no request has the {flag} {value}; the log has {seen}")));
            }
        }
    }
}
