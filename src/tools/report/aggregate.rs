//! Reads the log's lines into the totals.

use std::io;
use std::ops::ControlFlow;

use super::ReportError;
use super::join::DiskJoin;
use super::read_stats::{IngestError, ReadStats};
use super::totals::ExperimentTotals;
use crate::core::config::MAX_METRIC_NAME;
use crate::core::record::MAX_MAGNITUDE;
use crate::core::record::view::{GapView, LineView, ParamsSplitter, SegmentView};
use crate::proxy::audit::{LineLocation, RawLine, SequenceGaps, SequenceTracker};

/// Reads a log once for one experiment or mirror.
///
/// The caller passes every line to [`Self::add_line`] and then calls [`Self::finish`]. Files may come in any order.
/// Memory follows the number of units and not that of requests, and every table of names has a bound.
pub struct LogAggregator {
    totals: ExperimentTotals,
    join: DiskJoin,
    splitter: ParamsSplitter,
    sequence: SequenceTracker,
    failure: Option<io::Error>,
}

impl LogAggregator {
    pub fn new(experiment: &str) -> Self {
        Self {
            totals: ExperimentTotals::of(experiment),
            join: DiskJoin::default(),
            splitter: ParamsSplitter::default(),
            sequence: SequenceTracker::default(),
            failure: None,
        }
    }

    pub fn log(&self) -> &ReadStats {
        &self.totals.log
    }

    /// Returns the number of units in all phases so far, which its memory follows.
    pub fn units(&self) -> usize {
        self.totals.units.len()
    }

    /// Counts a line, or notes that it cannot be read. It breaks at an I/O error, which [`Self::finish`] returns.
    pub fn add_line(&mut self, location: LineLocation, raw_line: RawLine) -> ControlFlow<()> {
        let read = match raw_line {
            RawLine::Complete(line) => self.read(line),
            RawLine::Damaged(why) => Err(why.into()),
            RawLine::Unfinished => {
                self.totals.log.unfinished_lines += 1;
                Ok(())
            }
        };
        self.totals.log.lines += 1;
        match read {
            Ok(()) => {}
            Err(IngestError::Damaged(why)) => self.totals.log.add_damaged(location, &why),
            Err(IngestError::TempFile(error)) => self.failure = Some(error),
        }
        if self.failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    pub fn finish(self) -> Result<ExperimentTotals, ReportError> {
        if let Some(error) = self.failure {
            return Err(error.into());
        }
        let mut totals = self.totals;
        let SequenceGaps { missing, expired, .. } = self.sequence.gaps();
        totals.log.missing_lines = missing;
        totals.log.expired_lines = expired;
        totals.samplers.finish();
        self.join.run(|joined| totals.add_joined(joined))?;
        Ok(totals)
    }

    fn read(&mut self, line: &[u8]) -> Result<(), IngestError> {
        let Self { totals, join, splitter, sequence, .. } = self;
        sequence.observe(line);
        let text = str::from_utf8(line).map_err(|_| "not UTF-8")?;
        if let Some((request, params)) = splitter.split(text)
            && let Ok(params) = totals.catalog.params(params)
        {
            return totals.add_request(&request, &params, join);
        }
        if !text.starts_with('{') {
            return Err("not a JSON object".into());
        }
        match LineView::parse(text)? {
            LineView::Request(request) => {
                let params = totals.catalog.params(request.params())?;
                totals.add_request(&request, &params, join)?;
            }
            LineView::Experiment(design) => totals.add_design(design)?,
            LineView::Feedback(feedback) => {
                if feedback.metric.chars().count() > MAX_METRIC_NAME {
                    return Err("feedback with a name of over 64 characters".into());
                }
                if feedback.value.abs() > MAX_MAGNITUDE {
                    return Err("feedback with a value beyond ±1e100".into());
                }
                totals.log.feedback_lines += 1;
                join.add_score(&feedback)?;
            }
            LineView::Confirmation(confirmation) => {
                join.add_confirmation(&confirmation.id, totals.catalog.confirmed(&confirmation)?)?;
            }
            LineView::Gap(GapView { lost }) => {
                totals.log.gaps += 1;
                totals.log.lost = totals.log.lost.saturating_add(lost);
            }
            LineView::Keyless(summary) => {
                totals.log.keyless = totals.log.keyless.saturating_add(summary.requests);
            }
            LineView::Segment(SegmentView { key_id }) => totals.begin_segment(&key_id),
            LineView::Measurement(measurement) => totals.add_measurement(*measurement),
            LineView::Settings(_) => totals.knows_of_measuring = true,
            LineView::Configured(configured) => {
                if totals.configured.as_ref().is_none_or(|known| known.time <= configured.time) {
                    totals.configured = Some(configured);
                }
            }
            LineView::Other => {}
        }
        Ok(())
    }
}
