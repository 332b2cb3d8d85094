//! Folds the log's lines into sums by phase, arm and unit.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::io;
use std::ops::ControlFlow;

use enum_map::EnumMap;
use foldhash::HashMap;
use sketches_ddsketch::DDSketch;
use xxhash_rust::xxh3::xxh3_128;

use super::Error;
use super::join::{Join, Joined, Owner};
use super::line::{Design, Exposure, Gap, Line, Request, Segment, Shortcut};
use super::metric::{Metric, Scale, Sum};
use super::names::{Names, clipped};
use super::ran::{Catalog, Ran, Sighting};
use super::reading::{Reading, Trouble};
use crate::core::record::{MAX_MAGNITUDE, MAX_METRIC_NAME};
use crate::proxy::audit::{Piece, Place, Sequence, Shortfall};

/// Of experiments, phases and reasons. What lies beyond a limit is counted in [`Reading::over_limits`].
const MAX_NAMES: usize = 256;
/// In one phase.
const MAX_ARMS: usize = 64;
const MAX_METRICS: usize = 1024;

pub struct Tally {
    counted: Counted,
    join: Join,
    shortcut: Shortcut,
    sequence: Sequence,
    failure: Option<io::Error>,
}

#[derive(Default)]
pub struct Counted {
    pub experiment: String,
    pub experiments: Names,
    pub phases: Vec<Phase>,
    phase_numbers: Names,
    arms: Vec<Arm>,
    pub units: Vec<Unit>,
    pub catalog: Catalog,
    pub metrics: Names,
    /// By the numbers of metric and unit.
    pub scores: HashMap<(usize, u32), Sum>,
    pub log: Reading,
    keys: Names,
    /// The audit key of the segment being read, as a bit.
    key: u64,
}

#[derive(Default)]
pub struct Phase {
    pub id: String,
    pub design: Option<Design>,
    pub first: Option<String>,
    pub last: Option<String>,
    pub excluded: BTreeMap<String, u64>,
    /// Places in [`Counted::units`], by a hash of the digest.
    pub units: HashMap<u128, u32>,
    /// The audit keys behind those digests, a bit each.
    pub keys: u64,
    arms: Vec<u16>,
}

#[derive(Default)]
pub struct Arm {
    pub number: u16,
    pub name: String,
    pub requests: u64,
    pub ran: Ran,
    pub sketches: EnumMap<Metric, Option<DDSketch>>,
}

pub struct Unit {
    /// The first that it was seen in.
    pub arm: u16,
    pub in_two_arms: bool,
    pub sums: EnumMap<Metric, Sum>,
}

impl Tally {
    pub fn new(experiment: &str) -> Self {
        let counted = Counted { experiment: experiment.to_owned(), ..Counted::default() };
        let (join, shortcut, sequence) = Default::default();
        Self { counted, join, shortcut, sequence, failure: None }
    }

    pub fn log(&self) -> &Reading {
        &self.counted.log
    }

    /// Of all phases so far. Its memory follows their number.
    pub fn units(&self) -> usize {
        self.counted.units.len()
    }

    /// A line that cannot be read is noted. It breaks at an error, which [`Self::finish`] returns.
    pub fn take(&mut self, place: Place, piece: Piece) -> ControlFlow<()> {
        let read = match piece {
            Piece::Line(line) => self.read(line),
            Piece::Damage(why) => Err(why.into()),
            Piece::Unfinished => {
                self.counted.log.unfinished_lines += 1;
                Ok(())
            }
        };
        self.counted.log.lines += 1;
        match read {
            Ok(()) => {}
            Err(Trouble::Damaged(why)) => self.counted.log.damage(place, &why),
            Err(Trouble::Scratch(error)) => self.failure = Some(error),
        }
        if self.failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    pub fn finish(self) -> Result<Counted, Error> {
        self.failure.map_or(Ok(()), Err)?;
        let (mut counted, Shortfall { missing, expired, .. }) = (self.counted, self.sequence.shortfall());
        (counted.log.missing_lines, counted.log.expired_lines) = (missing, expired);
        self.join.run(|joined| counted.joined(joined))?;
        Ok(counted)
    }

    fn read(&mut self, line: &[u8]) -> Result<(), Trouble> {
        let Self { counted, join, shortcut, sequence, .. } = self;
        sequence.note(line);
        let text = str::from_utf8(line).map_err(|_| "not UTF-8")?;
        if let Some((request, params)) = shortcut.request(text)
            && let Ok(params) = counted.catalog.params(params)
        {
            return counted.request(&request, &params, join);
        }
        match Line::parse(text)? {
            Line::Request(request) => {
                let params = counted.catalog.params(request.params.map_or("{}", |params| params.get()))?;
                counted.request(&request, &params, join)?;
            }
            Line::Experiment(design) => counted.design(design)?,
            Line::Feedback(feedback) => {
                if feedback.metric.chars().count() > MAX_METRIC_NAME {
                    return Err("feedback with a name of over 64 characters".into());
                }
                if feedback.value.abs() > MAX_MAGNITUDE {
                    return Err("feedback with a value beyond ±1e100".into());
                }
                counted.log.feedback_lines += 1;
                join.score(&feedback)?;
            }
            Line::Confirmation(check) => join.check(&check.id, counted.catalog.checked(&check))?,
            Line::Gap(Gap { lost }) => {
                counted.log.gaps += 1;
                counted.log.lost = counted.log.lost.saturating_add(lost);
            }
            Line::Segment(Segment { key_id }) => {
                counted.key = counted.keys.number(&key_id, u64::BITS as usize).map_or(0, |key| 1 << key);
            }
            Line::Other => {}
        }
        Ok(())
    }
}

impl Counted {
    /// In the order of the configuration, and then any that it does not have.
    pub fn arms_of(&self, phase: &Phase) -> Vec<&Arm> {
        let mut arms: Vec<_> = phase.arms.iter().map(|&arm| &self.arms[usize::from(arm)]).collect();
        let planned = phase.design.as_ref().map_or(&[][..], |design| &design.arms);
        let place = |arm: &Arm| planned.iter().position(|(name, _)| *name == arm.name).unwrap_or(usize::MAX);
        arms.sort_by_key(|arm| (place(arm), &arm.name));
        arms
    }

    fn request(&mut self, request: &Request, params: &[Sighting], join: &mut Join) -> Result<(), Trouble> {
        let mut enrolments = request.experiments.0.iter();
        let Some((_, exposure)) = enrolments.find(|(name, _)| self.is_about(name)) else { return Ok(()) };
        let Some(owner) = self.enrol(exposure, &request.time)? else { return Ok(()) };
        let arm = &mut self.arms[usize::from(owner.arm)];
        arm.requests += 1;
        for (metric, sum) in &mut self.units[owner.unit as usize].sums {
            let Some(one) = metric.of(request) else { continue };
            sum.add(one);
            if metric.scale() != Scale::Share {
                arm.sketches[metric].get_or_insert_default().add(one.total);
            }
        }
        join.request(&request.id, owner)?;
        if &*request.outcome == "ok" {
            arm.ran.add(request, params, &mut self.catalog);
            if let (Some(prompt), Some(answer)) = (&request.prompt_digest, &request.answer_digest) {
                join.answer(prompt, answer, owner)?;
            }
        }
        Ok(())
    }

    /// `None` for a request that stays out of the statistics.
    fn enrol(&mut self, exposure: &Exposure, time: &str) -> Result<Option<Owner>, Trouble> {
        let Some(phase) = self.phase(&exposure.phase) else { return Ok(None) };
        if &*exposure.reason != "hashed" {
            let (excluded, reason) = (&mut self.phases[phase].excluded, clipped(&exposure.reason));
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
        let Some(arm) = self.arm(phase, arm) else { return Ok(None) };
        let (phase, time) = (&mut self.phases[phase], clipped(time));
        phase.keys |= self.key;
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
                self.units.push(Unit { arm, in_two_arms: false, sums: EnumMap::default() });
                *new.insert(unit)
            }
        };
        let known = &mut self.units[unit as usize];
        known.in_two_arms |= known.arm != arm;
        Ok(Some(Owner { unit, arm }))
    }

    fn design(&mut self, design: Design) -> Result<(), Trouble> {
        if !self.is_about(&design.name) {
            return Ok(());
        }
        if design.arms.iter().any(|(_, arm)| !(0.0..MAX_MAGNITUDE).contains(&arm.weight)) {
            return Err("an experiment with a weight out of range".into());
        }
        let Some(phase) = self.phase(&design.phase) else { return Ok(()) };
        for (name, arm) in &design.arms {
            self.arm(phase, name);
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

    fn joined(&mut self, joined: Joined) {
        match joined {
            Joined::Score(owner, metric, value) => match self.metrics.number(metric, MAX_METRICS) {
                Some(metric) => {
                    self.log.feedback_joined += 1;
                    self.scores.entry((metric, owner.unit)).or_default().add(Sum::one(value));
                }
                None => self.log.over_limits += 1,
            },
            Joined::Unmatched(scores) => self.log.feedback_unmatched += scores,
            Joined::Twin => self.log.counted_twice += 1,
            Joined::DroppedScore => self.log.over_limits += 1,
            Joined::Check(owner, checked, id) => self.arms[usize::from(owner.arm)].ran.check(checked, id),
            Joined::Repeat(owner, same) => {
                self.units[owner.unit as usize].sums[Metric::SameAnswer].add(Sum::one(same));
            }
        }
    }

    /// Notes the name too, to say what there is if ours is missing.
    fn is_about(&mut self, experiment: &str) -> bool {
        self.experiments.number(experiment, MAX_NAMES);
        experiment == self.experiment
    }

    fn phase(&mut self, id: &str) -> Option<usize> {
        let number = self.phase_numbers.number(id, MAX_NAMES);
        if number == Some(self.phases.len()) {
            self.phases.push(Phase { id: clipped(id).to_owned(), ..Phase::default() });
        }
        self.log.over_limits += u64::from(number.is_none());
        number
    }

    fn arm(&mut self, phase: usize, name: &str) -> Option<u16> {
        let (arms, name) = (&mut self.phases[phase].arms, clipped(name));
        if let Some(&known) = arms.iter().find(|&&arm| self.arms[usize::from(arm)].name == name) {
            return Some(known);
        }
        if arms.len() == MAX_ARMS {
            self.log.over_limits += 1;
            return None;
        }
        let number = u16::try_from(self.arms.len()).ok()?;
        arms.push(number);
        self.arms.push(Arm { number, name: name.to_owned(), ..Arm::default() });
        Some(number)
    }
}
