//! What a report keeps of the log: sums by phase, arm and unit.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use enum_map::EnumMap;
use foldhash::HashMap;
use jiff::Timestamp;
use sketches_ddsketch::DDSketch;
use xxhash_rust::xxh3::xxh3_128;

use super::join::{DiskJoin, JoinResult, UnitArm};
use super::mirror::MirrorTotals;
use super::names::{NameTable, clipped};
use super::observed::{ObservedParams, ObservedSettings, SettingCatalog};
use super::placement::{Placement, PlacementNames};
use super::read_stats::{IngestError, ReadStats};
use super::samplers::SamplerLog;
use super::weights::WeightsLog;
use crate::core::engine::Outcome;
use crate::core::experiment::EnrolmentReason;
use crate::core::metric::{BuiltInMetric, MetricScale, RequestFacts, WeightedSum};
use crate::core::record::MAX_MAGNITUDE;
use crate::core::record::view::{ConfiguredView, ExperimentView, ExposureView, MeasurementView, RequestView};

/// The most experiments, phases and reasons that are kept. What lies beyond a limit is counted in [`ReadStats::over_limits`].
const MAX_NAMES: usize = 256;
/// The most arms in one phase.
const MAX_ARMS: usize = 64;
const MAX_METRICS: usize = 1024;
const MAX_CONFIGS: usize = 4096;

#[derive(Default)]
pub struct ExperimentTotals {
    pub experiment: String,
    /// All experiments and mirrors in the log.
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
    /// The phases of the mirror that has this name, if one does.
    pub mirror: Vec<MirrorTotals>,
    /// The newest start or reload.
    pub configured: Option<ConfiguredView>,
    pub log: ReadStats,
    key_ids: NameTable,
    /// The audit key of the segment being read, as a bit.
    current_key: u64,
}

#[derive(Default)]
pub struct PhaseTotals {
    pub id: String,
    pub design: Option<ExperimentView>,
    /// The digests of the configurations that are known to have had it.
    pub configs: NameTable,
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
    /// When one of its units first got something else, and whether that was for `retired` or `stopped`.
    pub ended: Option<(Timestamp, EnrolmentReason)>,
    pub observed: ObservedSettings,
    pub placement: Placement,
    pub sketches: EnumMap<BuiltInMetric, Option<DDSketch>>,
}

pub struct UnitTotals {
    /// The first arm that it was seen in.
    pub arm: u16,
    pub in_two_arms: bool,
    /// The Unix millisecond of its first request.
    pub first_seen: i64,
    pub sums: EnumMap<BuiltInMetric, WeightedSum>,
}

impl ExperimentTotals {
    pub(super) fn of(experiment: &str) -> Self {
        Self { experiment: experiment.to_owned(), ..Self::default() }
    }

    pub(super) fn begin_segment(&mut self, key_id: &str) {
        self.current_key = self.key_ids.number(key_id, u64::BITS as usize).map_or(0, |key| 1 << key);
    }

    pub fn arm(&self, number: u16) -> &ArmTotals {
        &self.arms[usize::from(number)]
    }

    /// Returns a phase's arms in the order of the configuration, and then any that it does not have.
    pub fn arms_of(&self, phase: &PhaseTotals) -> Vec<&ArmTotals> {
        let mut arms: Vec<_> = phase.arms.iter().map(|&arm| &self.arms[usize::from(arm)]).collect();
        let planned = phase.design.as_ref().map_or(&[][..], |design| &design.arms);
        let position =
            |arm: &ArmTotals| planned.iter().position(|(name, _)| *name == arm.name).unwrap_or(usize::MAX);
        arms.sort_by_key(|arm| (position(arm), &arm.name));
        arms
    }

    pub(super) fn add_request(
        &mut self,
        request: &RequestView,
        params: &ObservedParams,
        join: &mut DiskJoin,
    ) -> Result<(), IngestError> {
        if let Some(key) = missing_key(request) {
            return Err(IngestError::Damaged(format!("missing field `{key}`")));
        }
        if let Some(mirror) = request.mirror.as_ref().filter(|mirror| self.is_about(&mirror.name)) {
            self.log.over_limits += u64::from(!MirrorTotals::add_to(&mut self.mirror, mirror, &request.time));
        }
        let mut enrolments = request.experiments.iter();
        let Some((_, exposure)) = enrolments.find(|(name, _)| self.is_about(name)) else { return Ok(()) };
        let time = request.time.parse().unwrap_or_default();
        let Some(owner) = self.enrol(exposure, &request.time, time)? else { return Ok(()) };
        let facts = RequestFacts::from(request);
        let arm = &mut self.arms[usize::from(owner.arm)];
        arm.requests += 1;
        for (metric, sum) in &mut self.units[owner.unit as usize].sums {
            let Some(one) = metric.measure(&facts) else { continue };
            sum.add(one);
            if metric.scale() != MetricScale::Share {
                arm.sketches[metric].get_or_insert_default().add(one.total);
            }
        }
        join.add_request(request, time, owner)?;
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
    fn enrol(
        &mut self,
        exposure: &ExposureView,
        time: &str,
        at: Timestamp,
    ) -> Result<Option<UnitArm>, IngestError> {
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
            self.add_unit_of_ended_arm(phase, exposure, at)?;
            return Ok(None);
        }
        let (Some(arm), Some(digest)) = (&exposure.arm, &exposure.unit) else {
            return Err("an enrolled request without its arm or its unit".into());
        };
        let Some(arm) = self.arm_number(phase, arm) else { return Ok(None) };
        let unit = self.add_unit(phase, digest, arm, at)?;
        let phase = &mut self.phases[phase];
        let time = clipped(time);
        phase.keys |= self.current_key;
        if phase.first.as_deref().is_none_or(|first| time < first) {
            time.clone_into(phase.first.get_or_insert_default());
        }
        if phase.last.as_deref().is_none_or(|last| time > last) {
            time.clone_into(phase.last.get_or_insert_default());
        }
        Ok(Some(UnitArm { unit, arm }))
    }

    /// The unit of a retired or stopped arm still counts in the split, or that would look wrong from then on.
    fn add_unit_of_ended_arm(
        &mut self,
        phase: usize,
        exposure: &ExposureView,
        at: Timestamp,
    ) -> Result<(), IngestError> {
        let reason = exposure.reason.as_ref().and_then(|reason| reason.known());
        let (Some(arm), Some(digest), Some(reason)) = (&exposure.assigned, &exposure.unit, reason) else {
            return Ok(());
        };
        let Some(arm) = self.arm_number(phase, arm) else { return Ok(()) };
        let ended = &mut self.arms[usize::from(arm)].ended;
        if ended.is_none_or(|(known, _)| at < known) {
            *ended = Some((at, reason));
        }
        self.add_unit(phase, digest, arm, at).map(drop)
    }

    fn add_unit(&mut self, phase: usize, digest: &str, arm: u16, at: Timestamp) -> Result<u32, IngestError> {
        let first_seen = at.as_millisecond();
        let unit = match self.phases[phase].units.entry(xxh3_128(digest.as_bytes())) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let unit = u32::try_from(self.units.len()).map_err(|_| "too many units")?;
                self.units.push(UnitTotals { arm, in_two_arms: false, first_seen, sums: EnumMap::default() });
                *new.insert(unit)
            }
        };
        let known = &mut self.units[unit as usize];
        known.in_two_arms |= known.arm != arm;
        known.first_seen = known.first_seen.min(first_seen);
        Ok(unit)
    }

    pub(super) fn add_design(&mut self, design: ExperimentView) -> Result<(), IngestError> {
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
        if let Some(config) = &design.config {
            self.phases[phase].configs.number(config, MAX_CONFIGS);
        }
        let known = &mut self.phases[phase].design;
        if known.as_ref().is_none_or(|known| known.time <= design.time) {
            *known = Some(design);
        }
        Ok(())
    }

    pub(super) fn add_measurement(&mut self, measurement: MeasurementView) {
        self.knows_of_measuring = true;
        let weights = measurement.weights.as_ref();
        let is_kept = weights.is_none_or(|weights| self.weights.add(weights, &mut self.names))
            & self.samplers.add(measurement, &self.experiment, &mut self.names);
        self.log.over_limits += u64::from(!is_kept);
    }

    pub(super) fn add_joined(&mut self, joined: JoinResult) {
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

impl UnitTotals {
    /// Returns whether any of its requests ran in its arm, which none does once that has ended.
    pub fn has_run(&self) -> bool {
        self.sums[BuiltInMetric::Error].weight > 0.0
    }
}

/// Returns the first key that a report needs and the request lacks.
fn missing_key(request: &RequestView) -> Option<&'static str> {
    let needed = [("time", &*request.time), ("id", &*request.id), ("outcome", request.outcome.as_str())];
    needed.into_iter().find(|(_, value)| value.is_empty()).map(|(key, _)| key)
}
