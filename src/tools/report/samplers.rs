//! What measurements show of the samplers that an arm's requests ran on.

use std::collections::BTreeSet;

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::ReportNote;
use super::format::{count, minute};
use super::names::clipped;
use super::placement::{MAX_NAMES, Period, PlacementNames, ValuesKey};
use super::totals::ArmTotals;
use crate::core::measure::sampler::SamplerVerdict;
use crate::core::record::view::{MeasurementView, SamplerView};
use crate::core::record::{MeasuredArm, Time};

/// A measurement that does not name an arm is about it only this near to its requests.
const NEAR: SignedDuration = SignedDuration::from_hours(1);
const MAX_GROUPS: usize = 65_536;
const MAX_CONSISTENT: usize = 2_000_000;
const MAX_DIFFERENCES: usize = 100_000;
/// Beyond [`MAX_DIFFERENCES`], each group still keeps this many, so that an old fault cannot hide a new one.
const MIN_DIFFERENCES: usize = 2;

/// The log's measurements of samplers.
#[derive(Default)]
pub struct SamplerLog {
    /// By the number of their backend, what they claimed, and their model.
    series: HashMap<(usize, ValuesKey, Option<String>), Series>,
    groups: usize,
    consistent: usize,
    differences: usize,
}

#[derive(Default)]
struct Series {
    consistent: Vec<Timestamp>,
    groups: Vec<Group>,
}

/// The measurements of a series that name the same arms of the experiment.
struct Group {
    arms: Vec<MeasuredArm>,
    latest: ArmMeasurement,
    differences: Vec<ArmMeasurement>,
}

/// One measurement, as a report shows it.
#[derive(Clone, Serialize)]
pub struct ArmMeasurement {
    pub time: Time,
    pub id: String,
    pub backend: String,
    #[serde(flatten)]
    pub result: SamplerView,
}

#[derive(Serialize)]
pub struct ArmSampler {
    /// The number of backends that answered the arm's requests.
    pub backends: usize,
    /// The number of those on which a measurement of the arm was consistent, or differed.
    pub measured_backends: usize,
    pub latest: Option<ArmMeasurement>,
}

impl SamplerLog {
    /// Returns whether there was room for it.
    pub fn add(
        &mut self,
        measurement: MeasurementView,
        experiment: &str,
        names: &mut PlacementNames,
    ) -> bool {
        let MeasurementView { time, id, backend, served_model, mut arms, sampler, .. } = measurement;
        let Some(mut result) = sampler else { return true };
        let Some(number) = names.backends.number(&backend, MAX_NAMES) else { return false };
        let model = served_model.map(|name| clipped(&name).to_owned());
        let key = (number, ValuesKey::of(&result.claimed), model);
        arms.retain(|arm| arm.experiment == experiment);
        let groups = self.series.get(&key).map_or(&[][..], |series| &series.groups);
        let known = groups.iter().position(|group| group.arms == arms);
        if known.is_none() && self.groups == MAX_GROUPS {
            return false;
        }
        result.message = clipped(&result.message).to_owned();
        let [id, backend] = [id, backend].map(|text| clipped(&text).to_owned());
        let measurement = ArmMeasurement { time: Time(time), id, backend, result };
        let series = self.series.entry(key).or_default();
        let index = known.unwrap_or_else(|| {
            self.groups += 1;
            series.groups.push(Group { arms, latest: measurement.clone(), differences: Vec::new() });
            series.groups.len() - 1
        });
        let group = &mut series.groups[index];
        if group.latest.time.0 < time {
            group.latest.clone_from(&measurement);
        }
        if measurement.result.is(SamplerVerdict::Differs) {
            if self.differences >= MAX_DIFFERENCES && group.differences.len() >= MIN_DIFFERENCES {
                return false;
            }
            self.differences += 1;
            group.differences.push(measurement);
        } else if measurement.result.is(SamplerVerdict::Consistent) || measurement.result.clears {
            if self.consistent == MAX_CONSISTENT {
                return false;
            }
            self.consistent += 1;
            series.consistent.push(time);
        }
        true
    }

    /// Call it after the last [`Self::add`].
    pub fn finish(&mut self) {
        for series in self.series.values_mut() {
            series.consistent.sort_unstable();
        }
    }

    /// Adds a problem if the arm's requests may have run on a sampler that differs, and a note if one differed in
    /// the arm's name that none of them can have met.
    pub fn assess(
        &self,
        phase: &str,
        arm: &ArmTotals,
        problems: &mut Vec<ReportNote>,
        notes: &mut Vec<ReportNote>,
    ) -> ArmSampler {
        let mut latest = Vec::new();
        let mut measured = Vec::new();
        let mut met = Vec::new();
        let mut not_met = Vec::new();
        for ((backend, values, _), series) in &self.series {
            for group in &series.groups {
                let is_named = group.arms.iter().any(|named| named.phase == phase && named.arm == arm.name);
                let period = if is_named {
                    arm.placement.by_backend.get(backend)
                } else {
                    arm.placement.by_values.get(&(*backend, *values))
                };
                let Some(&period) = period else {
                    not_met.extend(group.differences.iter().filter(|_| is_named));
                    continue;
                };
                let is_about_it = |time: Timestamp| is_named || is_near(time, period);
                let mut is_measured = series.consistent.iter().any(|&time| is_about_it(time));
                for difference in &group.differences {
                    if series.may_have_met(difference.time.0, period, is_named) {
                        met.push(difference);
                        is_measured = true;
                    } else if is_named {
                        not_met.push(difference);
                    }
                }
                latest.extend(is_about_it(group.latest.time.0).then_some(&group.latest));
                measured.extend(is_measured.then_some(*backend));
            }
        }
        let name = &arm.name;
        if let Some(cited) = cite(&met) {
            let message = format!("The sampler of {name} ran other values {cited}");
            problems.push(ReportNote::new("sampler_differs", message));
        }
        if let Some(cited) = cite(&not_met) {
            let message = format!(
                "The sampler of {name} ran other values, but not on a backend or at a time that affects its \
                 requests. That was {cited}"
            );
            notes.push(ReportNote::new("sampler_differed_elsewhere", message));
        }
        measured.sort_unstable();
        measured.dedup();
        ArmSampler {
            backends: arm.placement.by_backend.len(),
            measured_backends: measured.len(),
            latest: newest(latest.into_iter().chain(met)).cloned(),
        }
    }
}

impl Series {
    /// A fault that showed at `time` may have stood from the consistent measurement before it to the one after it.
    fn may_have_met(&self, time: Timestamp, requests: Period, is_named: bool) -> bool {
        let later = self.consistent.partition_point(|&consistent| consistent <= time);
        let previous = later.checked_sub(1).map(|index| self.consistent[index]);
        let next = self.consistent.get(later);
        if previous.is_some_and(|previous| previous > requests.last)
            || next.is_some_and(|&next| next < requests.first)
        {
            return false;
        }
        // A fault from before the phase has often been mended for its sake, so it counts only if it still stands.
        is_named || is_near(time, requests) && (time >= requests.first || next.is_none())
    }
}

fn is_near(time: Timestamp, requests: Period) -> bool {
    requests.first.duration_since(time) <= NEAR && time.duration_since(requests.last) <= NEAR
}

fn newest<'m>(measurements: impl Iterator<Item = &'m ArmMeasurement>) -> Option<&'m ArmMeasurement> {
    measurements.max_by_key(|measurement| (measurement.time.0, &measurement.id))
}

/// Returns the end of a sentence that names the newest of these differences.
fn cite(differences: &[&ArmMeasurement]) -> Option<String> {
    let ArmMeasurement { time, id, backend, result } = newest(differences.iter().copied())?;
    let time = minute(&time.0.to_string());
    // A measurement writes a line when a difference is certain, and another when it ends.
    let all = count(BTreeSet::from_iter(differences.iter().map(|difference| &difference.id)).len() as u64);
    Some(format!("on {backend}, at {time} UTC: {} (measurements: {all}, such as {id}).", result.message))
}
