//! Folds the log's lines into sums by phase, arm and unit.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::io;
use std::ops::ControlFlow;

use enum_map::EnumMap;
use foldhash::HashMap;
use sketches_ddsketch::DDSketch;
use xxhash_rust::xxh3::xxh3_128;

use super::ReportError;
use super::join::{DiskJoin, JoinResult, UnitArm};
use super::metric::{BuiltInMetric, MetricScale, WeightedSum};
use super::names::{NameTable, clipped};
use super::observed::{ObservedParams, ObservedSettings, SettingCatalog};
use super::placement::{Placement, PlacementNames};
use super::read_stats::{IngestError, ReadStats};
use super::samplers::SamplerLog;
use super::weights::WeightsLog;
use crate::core::engine::Outcome;
use crate::core::experiment::EnrolmentReason;
use crate::core::record::view::{
    ExperimentView, ExposureView, GapView, LineView, MeasurementView, ParamsSplitter, RequestView,
    SegmentView,
};
use crate::core::record::{MAX_MAGNITUDE, MAX_METRIC_NAME};
use crate::proxy::audit::{LineLocation, RawLine, SequenceGaps, SequenceTracker};

/// The most experiments, phases and reasons that are kept. What lies beyond a limit is counted in [`ReadStats::over_limits`].
const MAX_NAMES: usize = 256;
/// The most arms in one phase.
const MAX_ARMS: usize = 64;
const MAX_METRICS: usize = 1024;

/// Reads a log once for one experiment.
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

#[derive(Default)]
pub struct ExperimentTotals {
    pub experiment: String,
    /// All experiments in the log.
    pub experiments: NameTable,
    pub phases: Vec<PhaseTotals>,
    phase_numbers: NameTable,
    arms: Vec<ArmTotals>,
    pub units: Vec<UnitTotals>,
    pub catalog: SettingCatalog,
    /// The names of feedback metrics.
    pub metrics: NameTable,
    /// The feedback, by the numbers of its metric and its unit.
    pub scores: HashMap<(usize, u32), WeightedSum>,
    /// Whether a release that measures wrote any of the log. Reports on older logs stay as they were.
    pub knows_of_measuring: bool,
    pub names: PlacementNames,
    pub samplers: SamplerLog,
    pub weights: WeightsLog,
    pub log: ReadStats,
    key_ids: NameTable,
    /// The audit key of the segment being read, as a bit.
    current_key: u64,
}

#[derive(Default)]
pub struct PhaseTotals {
    pub id: String,
    pub design: Option<ExperimentView>,
    pub first: Option<String>,
    pub last: Option<String>,
    pub excluded: BTreeMap<String, u64>,
    /// Indexes into [`ExperimentTotals::units`], by a hash of the unit's digest.
    pub units: HashMap<u128, u32>,
    /// The audit keys behind those digests, a bit each.
    pub keys: u64,
    arms: Vec<u16>,
}

#[derive(Default)]
pub struct ArmTotals {
    pub number: u16,
    pub name: String,
    pub requests: u64,
    pub observed: ObservedSettings,
    pub placement: Placement,
    pub sketches: EnumMap<BuiltInMetric, Option<DDSketch>>,
}

pub struct UnitTotals {
    /// The first arm that it was seen in.
    pub arm: u16,
    pub in_two_arms: bool,
    pub sums: EnumMap<BuiltInMetric, WeightedSum>,
}

impl LogAggregator {
    pub fn new(experiment: &str) -> Self {
        let totals = ExperimentTotals { experiment: experiment.to_owned(), ..ExperimentTotals::default() };
        Self {
            totals,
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
            LineView::Segment(SegmentView { key_id }) => {
                totals.current_key =
                    totals.key_ids.number(&key_id, u64::BITS as usize).map_or(0, |key| 1 << key);
            }
            LineView::Measurement(measurement) => totals.add_measurement(*measurement),
            LineView::Settings(_) => totals.knows_of_measuring = true,
            LineView::Other => {}
        }
        Ok(())
    }
}

impl ExperimentTotals {
    /// Returns a phase's arms in the order of the configuration, and then any that it does not have.
    pub fn arms_of(&self, phase: &PhaseTotals) -> Vec<&ArmTotals> {
        let mut arms: Vec<_> = phase.arms.iter().map(|&arm| &self.arms[usize::from(arm)]).collect();
        let planned = phase.design.as_ref().map_or(&[][..], |design| &design.arms);
        let position =
            |arm: &ArmTotals| planned.iter().position(|(name, _)| *name == arm.name).unwrap_or(usize::MAX);
        arms.sort_by_key(|arm| (position(arm), &arm.name));
        arms
    }

    fn add_request(
        &mut self,
        request: &RequestView,
        params: &ObservedParams,
        join: &mut DiskJoin,
    ) -> Result<(), IngestError> {
        if let Some(key) = missing_key(request) {
            return Err(IngestError::Damaged(format!("missing field `{key}`")));
        }
        let mut enrolments = request.experiments.iter();
        let Some((_, exposure)) = enrolments.find(|(name, _)| self.is_about(name)) else { return Ok(()) };
        let Some(owner) = self.enrol(exposure, &request.time)? else { return Ok(()) };
        let arm = &mut self.arms[usize::from(owner.arm)];
        arm.requests += 1;
        for (metric, sum) in &mut self.units[owner.unit as usize].sums {
            let Some(one) = metric.measure(request) else { continue };
            sum.add(one);
            if metric.scale() != MetricScale::Share {
                arm.sketches[metric].get_or_insert_default().add(one.total);
            }
        }
        join.add_request(&request.id, request.key.as_deref(), owner)?;
        if request.outcome.is(Outcome::Ok) {
            arm.observed.add(request, &params.each, &mut self.catalog);
            arm.placement.add(request, params.values, &mut self.names);
            if let (Some(prompt), Some(answer)) = (&request.prompt_digest, &request.answer_digest) {
                join.add_answer(prompt, answer, owner)?;
            }
        }
        Ok(())
    }

    /// Returns `None` for a request that stays out of the statistics.
    fn enrol(&mut self, exposure: &ExposureView, time: &str) -> Result<Option<UnitArm>, IngestError> {
        let Some(phase) = &exposure.phase else { return Err("missing field `phase`".into()) };
        let Some(reason) = &exposure.reason else { return Err("missing field `reason`".into()) };
        let Some(phase) = self.phase_number(phase) else { return Ok(None) };
        if !reason.is(EnrolmentReason::Hashed) {
            let excluded = &mut self.phases[phase].excluded;
            let reason = clipped(reason.as_str());
            if let Some(count) = excluded.get_mut(reason) {
                *count += 1;
            } else if excluded.len() < MAX_NAMES {
                excluded.insert(reason.to_owned(), 1);
            } else {
                self.log.over_limits += 1;
            }
            return Ok(None);
        }
        let (Some(arm), Some(digest)) = (&exposure.arm, &exposure.unit) else {
            return Err("an enrolled request without its arm or its unit".into());
        };
        let Some(arm) = self.arm_number(phase, arm) else { return Ok(None) };
        let phase = &mut self.phases[phase];
        let time = clipped(time);
        phase.keys |= self.current_key;
        if phase.first.as_deref().is_none_or(|first| time < first) {
            time.clone_into(phase.first.get_or_insert_default());
        }
        if phase.last.as_deref().is_none_or(|last| time > last) {
            time.clone_into(phase.last.get_or_insert_default());
        }
        let unit = match phase.units.entry(xxh3_128(digest.as_bytes())) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let unit = u32::try_from(self.units.len()).map_err(|_| "too many units")?;
                self.units.push(UnitTotals { arm, in_two_arms: false, sums: EnumMap::default() });
                *new.insert(unit)
            }
        };
        let known = &mut self.units[unit as usize];
        known.in_two_arms |= known.arm != arm;
        Ok(Some(UnitArm { unit, arm }))
    }

    fn add_design(&mut self, design: ExperimentView) -> Result<(), IngestError> {
        if !self.is_about(&design.name) {
            return Ok(());
        }
        if design.arms.iter().any(|(_, arm)| !(0.0..MAX_MAGNITUDE).contains(&arm.weight)) {
            return Err("an experiment with a weight out of range".into());
        }
        let Some(phase) = self.phase_number(&design.phase) else { return Ok(()) };
        for (name, arm) in &design.arms {
            self.arm_number(phase, name);
            for param in arm.force.keys() {
                self.catalog.param(param);
            }
        }
        let known = &mut self.phases[phase].design;
        if known.as_ref().is_none_or(|known| known.time <= design.time) {
            *known = Some(design);
        }
        Ok(())
    }

    fn add_measurement(&mut self, measurement: MeasurementView) {
        self.knows_of_measuring = true;
        let weights = measurement.weights.as_ref();
        let is_kept = weights.is_none_or(|weights| self.weights.add(weights, &mut self.names))
            & self.samplers.add(measurement, &self.experiment, &mut self.names);
        self.log.over_limits += u64::from(!is_kept);
    }

    fn add_joined(&mut self, joined: JoinResult) {
        match joined {
            JoinResult::Score(owner, metric, value) => match self.metrics.number(metric, MAX_METRICS) {
                Some(metric) => {
                    self.log.feedback_joined += 1;
                    self.scores.entry((metric, owner.unit)).or_default().add(WeightedSum::one(value));
                }
                None => self.log.over_limits += 1,
            },
            JoinResult::Unmatched(scores) => self.log.feedback_unmatched += scores,
            JoinResult::ForeignScores(scores) => self.log.feedback_foreign += scores,
            JoinResult::DuplicateRequest => self.log.counted_twice += 1,
            JoinResult::DroppedScore => self.log.over_limits += 1,
            JoinResult::Confirmation(owner, confirmed, id) => {
                self.arms[usize::from(owner.arm)].observed.add_confirmation(confirmed, id)
            }
            JoinResult::RepeatedPrompt(owner, same) => {
                self.units[owner.unit as usize].sums[BuiltInMetric::SameAnswer].add(WeightedSum::one(same));
            }
        }
    }

    /// Returns whether the report is about this experiment. It notes the name too, so that an error can list what the log has.
    fn is_about(&mut self, experiment: &str) -> bool {
        self.experiments.number(experiment, MAX_NAMES);
        experiment == self.experiment
    }

    fn phase_number(&mut self, id: &str) -> Option<usize> {
        let number = self.phase_numbers.number(id, MAX_NAMES);
        if number == Some(self.phases.len()) {
            self.phases.push(PhaseTotals { id: clipped(id).to_owned(), ..PhaseTotals::default() });
        }
        self.log.over_limits += u64::from(number.is_none());
        number
    }

    fn arm_number(&mut self, phase: usize, name: &str) -> Option<u16> {
        let arms = &mut self.phases[phase].arms;
        let name = clipped(name);
        if let Some(&known) = arms.iter().find(|&&arm| self.arms[usize::from(arm)].name == name) {
            return Some(known);
        }
        if arms.len() == MAX_ARMS {
            self.log.over_limits += 1;
            return None;
        }
        let number = u16::try_from(self.arms.len()).ok()?;
        arms.push(number);
        self.arms.push(ArmTotals { number, name: name.to_owned(), ..ArmTotals::default() });
        Some(number)
    }
}

/// Returns the first key that a report needs and the request lacks.
fn missing_key(request: &RequestView) -> Option<&'static str> {
    let needed = [("time", &*request.time), ("id", &*request.id), ("outcome", request.outcome.as_str())];
    needed.into_iter().find(|(_, value)| value.is_empty()).map(|(key, _)| key)
}
