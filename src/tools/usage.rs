//! Adds up the tokens in audit logs, and what they cost, for a bill.

mod grouping;
mod money;
mod prices;
mod tally;

use std::ops::ControlFlow;

use jiff::Timestamp;
use serde::Deserialize;

pub use self::grouping::{Grouping, MAX_MODELS, OTHER_MODELS};
pub use self::prices::{ModelPrices, PriceList};
use self::tally::{Charge, Entry};
pub use self::tally::{Tally, TooManyRows, Totals};
use crate::core::engine::{Outcome, Surface};
use crate::core::record::Usage;
use crate::core::record::view::{LineType, RequestView, Text, UsageView};
use crate::core::sampling::WarningCode;
use crate::proxy::audit::{
    LineLocation, RawLine, SequenceGaps, SequenceTracker, SkippedLines, UnreadableLine, parse_request,
};

/// A larger count in one record is damage. With this bound no sum of a real log can overflow.
const MAX_TOKENS: u64 = 1 << 32;

/// Reads a log once. The caller passes every line to [`Self::add_line`], in any order, and then calls [`Self::finish`].
///
/// A line counts once however many copies of it there are. Memory follows the number of rows, not that of requests.
pub struct UsageReader {
    selection: Selection,
    tally: Tally,
    sequence: SequenceTracker,
    skipped: SkippedLines,
    coverage: Coverage,
    failure: Option<TooManyRows>,
}

/// Which requests count. An empty list accepts all.
pub struct Selection {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub keys: Vec<String>,
    pub models: Vec<String>,
}

/// What the log shows of requests that the sums may lack.
#[derive(Default, serde::Serialize)]
pub struct Coverage {
    pub damaged_lines: u64,
    /// The lines that `seq` shows to be absent, without those that retention explains.
    pub missing_lines: u64,
    /// Retention has deleted lines from before this time, which the selection reaches back beyond.
    pub deleted_before: Option<Timestamp>,
    /// Whether the selection's own start is before that, so that a period was asked for which the log no longer covers.
    #[serde(skip)]
    starts_too_early: bool,
    /// The lines that a gateway could not write, at times that overlap the selection.
    pub lost_lines: u64,
    /// The lines that were read again from a copy, and left out.
    pub repeated_lines: u64,
    pub crashes: u64,
}

/// The line of a [`LineType::Gap`] or a [`LineType::UncleanStop`].
#[derive(Deserialize)]
struct Interruption {
    time: Timestamp,
    since: Option<Timestamp>,
    #[serde(default)]
    lost: u64,
}

/// The line of a [`LineType::Retention`].
#[derive(Deserialize)]
struct Deletion {
    before: Timestamp,
}

enum BilledLine<'a> {
    Entry(Entry<'a>),
    Gap(Interruption),
    Crash(Interruption),
    Deletion(Deletion),
    Other,
}

#[derive(Debug, thiserror::Error)]
enum Damage {
    #[error(transparent)]
    Unreadable(#[from] UnreadableLine),
    #[error("no request can have used so many tokens")]
    TooManyTokens,
}

impl UsageReader {
    pub fn new(selection: Selection, grouping: Grouping, prices: PriceList) -> Self {
        Self {
            selection,
            tally: Tally::new(grouping, prices),
            sequence: SequenceTracker::default(),
            skipped: SkippedLines::default(),
            coverage: Coverage::default(),
            failure: None,
        }
    }

    /// Counts a line, or warns that it cannot be read. It breaks at an error that [`Self::finish`] returns.
    pub fn add_line(&mut self, location: LineLocation, raw_line: RawLine) -> ControlFlow<()> {
        self.coverage.damaged_lines += u64::from(matches!(raw_line, RawLine::Damaged(_)));
        let Some(line) = self.skipped.complete(location, raw_line) else { return ControlFlow::Continue(()) };
        match BilledLine::parse(line) {
            // Only a line that can be read is marked as seen, so that a whole copy makes up for a damaged one.
            Ok(parsed) => {
                if self.sequence.is_new(line) {
                    self.count(parsed);
                }
            }
            Err(why) => {
                self.coverage.damaged_lines += 1;
                self.skipped.warn(location, why);
            }
        }
        if self.failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    pub fn finish(self) -> Result<(Tally, Coverage), TooManyRows> {
        if let Some(error) = self.failure {
            return Err(error);
        }
        let SequenceGaps { missing, repeated, .. } = self.sequence.gaps();
        let coverage = Coverage { missing_lines: missing, repeated_lines: repeated, ..self.coverage };
        Ok((self.tally, coverage))
    }

    fn count(&mut self, line: BilledLine) {
        match line {
            BilledLine::Entry(entry) if self.selection.accepts(&entry) => {
                self.failure = self.tally.add(&entry).err();
            }
            BilledLine::Gap(gap) if self.selection.overlaps(&gap) => {
                self.coverage.lost_lines = self.coverage.lost_lines.saturating_add(gap.lost);
            }
            BilledLine::Crash(crash) if self.selection.overlaps(&crash) => self.coverage.crashes += 1,
            BilledLine::Deletion(Deletion { before }) if self.selection.since < Some(before) => {
                self.coverage.deleted_before = self.coverage.deleted_before.max(Some(before));
                self.coverage.starts_too_early = self.selection.since.is_some();
            }
            _ => {}
        }
    }
}

impl Selection {
    fn accepts(&self, entry: &Entry) -> bool {
        let is = |name: &Option<Text>, wanted: &String| name.as_deref() == Some(wanted.as_str());
        let is_model = |wanted| is(&entry.model, wanted) || is(&entry.served_model, wanted);
        self.since.is_none_or(|since| entry.arrived >= since)
            && self.until.is_none_or(|until| entry.arrived < until)
            && (self.keys.is_empty() || self.keys.iter().any(|wanted| is(&entry.key, wanted)))
            && (self.models.is_empty() || self.models.iter().any(is_model))
    }

    fn overlaps(&self, interruption: &Interruption) -> bool {
        self.since.is_none_or(|since| interruption.time >= since)
            && self.until.zip(interruption.since).is_none_or(|(until, start)| start < until)
    }
}

impl Coverage {
    /// Returns whether lines that should be there are not.
    pub fn has_holes(&self) -> bool {
        self.damaged_lines > 0 || self.missing_lines > 0 || self.lost_lines > 0 || self.starts_too_early
    }
}

impl<'a> BilledLine<'a> {
    fn parse(line: &'a [u8]) -> Result<Self, Damage> {
        let line = str::from_utf8(line).map_err(UnreadableLine::from)?;
        let parsed = match parse_request(line)? {
            Some(request) => Self::of_request(request)?,
            None => Self::of_other_type(line)?,
        };
        if let Self::Entry(Entry { charge: Charge::Request(usage) | Charge::Settlement(usage), .. }) = &parsed
            && usage.billed().iter().any(|&(tokens, _)| tokens > MAX_TOKENS)
        {
            return Err(Damage::TooManyTokens);
        }
        Ok(parsed)
    }

    fn of_request(request: RequestView<'a>) -> Result<Self, UnreadableLine> {
        // In logs of 0.1.0, each reading of a stored response repeats the usage of the request that made it.
        let runs_no_model = request.surface.known().is_some_and(Surface::runs_no_model);
        // A client that left during the prefill leg has used a worker, though its record has no `backend`.
        let left_in_prefill = request.prefill.is_some() && request.outcome.is(Outcome::ClientClosed);
        if request.backend.is_none() && !left_in_prefill || runs_no_model || request.mirror.is_some() {
            return Ok(Self::Other);
        }
        let charge = if request.usage != Usage::default() {
            Charge::Request(request.usage)
        } else if request.warnings.iter().any(|warning| warning.code.is(WarningCode::Background)) {
            Charge::Deferred
        } else {
            Charge::Unknown
        };
        let arrived = request.time.parse().map_err(UnreadableLine::Time)?;
        let RequestView { key, model, served_model, surface, .. } = request;
        Ok(Self::Entry(Entry { arrived, key, model, served_model, surface, charge }))
    }

    fn of_other_type(line: &'a str) -> Result<Self, UnreadableLine> {
        let interruption = || serde_json::from_str(line).map_err(UnreadableLine::Json);
        Ok(match LineType::of(line).map_err(UnreadableLine::Foreign)? {
            Some(LineType::Usage) => {
                let UsageView { arrived, key, model, served_model, surface, usage } =
                    serde_json::from_str(line).map_err(UnreadableLine::Json)?;
                let charge = Charge::Settlement(usage);
                Self::Entry(Entry { arrived, key, model, served_model, surface, charge })
            }
            Some(LineType::Gap) => Self::Gap(interruption()?),
            Some(LineType::UncleanStop) => Self::Crash(interruption()?),
            Some(LineType::Retention) => {
                Self::Deletion(serde_json::from_str(line).map_err(UnreadableLine::Json)?)
            }
            _ => Self::Other,
        })
    }
}
