//! Whether the arms differed in what ran.
//!
//! The configuration says only where to look: clients' own values, such as seeds, differ between any
//! two groups of people, and that is no treatment. The answer comes from the records.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::ReportNote;
use super::names::clipped;
use super::observed::{
    BACKEND, MODE, OTHER, ObservedSettings, POOL, SAMPLING, SERVED_MODEL, SettingCatalog, SettingCounts,
    normalize_number,
};
use super::totals::ArmTotals;
use crate::core::config::base_of;
use crate::core::engine::Evidence;
use crate::core::record::view::{ArmView, ExperimentView};
use crate::core::words::{count, percent};

/// Two arms differ if at least this share of their requests is known to.
const MIN_DISTANCE: f64 = 0.5;
/// A share of requests that is worth a remark.
const NOTABLE_SHARE: f64 = 0.05;
const MAX_VALUES_SHOWN: usize = 5;
/// These do nothing where the likeliest token always wins.
const UNUSED_WHEN_GREEDY: [&str; 5] = ["temperature", "top_p", "top_k", "min_p", "seed"];

/// One setting under test, in one arm, over its answered requests.
#[derive(Serialize)]
pub struct SettingSummary {
    pub name: String,
    /// The values that ran, the most common first.
    pub values: Vec<ValueShare>,
    /// The share of requests with each kind of evidence, the strongest first.
    pub evidence: BTreeMap<Reverse<Evidence>, f64>,
    pub mismatches: u64,
}

#[derive(Serialize)]
pub struct ValueShare {
    pub value: String,
    pub share: f64,
}

#[derive(Serialize)]
pub struct ArmPair {
    pub arms: [String; 2],
    pub differ_in: Vec<String>,
    /// The share of requests known to differ, in the setting where it is largest.
    pub apart: f64,
}

pub struct ArmComparison<'a> {
    catalog: &'a SettingCatalog,
    design: Option<&'a ExperimentView>,
    arms: &'a [&'a ArmTotals],
    /// The numbers of the settings that some arm sets.
    tested: Vec<usize>,
    pub problems: Vec<ReportNote>,
    pub notes: Vec<ReportNote>,
}

impl<'a> ArmComparison<'a> {
    pub fn new(
        catalog: &'a SettingCatalog,
        design: Option<&'a ExperimentView>,
        arms: &'a [&'a ArmTotals],
    ) -> Self {
        let mut this = Self { catalog, design, arms, tested: vec![], problems: vec![], notes: vec![] };
        let settings = 0..catalog.settings.iter().count();
        this.tested =
            settings.filter(|&setting| arms.iter().any(|arm| this.is_under_test(arm, setting))).collect();
        this
    }

    pub fn settings(&self, arm: &ArmTotals) -> Vec<SettingSummary> {
        let describe = |&setting: &usize| {
            let counts = arm.observed.counts(setting);
            let mut values: Vec<_> =
                counts.values.iter().enumerate().filter(|(_, count)| **count > 0).collect();
            values.sort_by_key(|(_, count)| Reverse(**count));
            let usage = |(value, &count)| ValueShare {
                value: self.catalog.values(setting).name(value).to_owned(),
                share: share(count, &arm.observed),
            };
            SettingSummary {
                name: self.name(setting).to_owned(),
                values: values.into_iter().take(MAX_VALUES_SHOWN).map(usage).collect(),
                evidence: counts
                    .evidence
                    .iter()
                    .map(|(kind, &count)| (Reverse(kind), share(count, &arm.observed)))
                    .collect(),
                mismatches: counts.mismatches,
            }
        };
        self.tested.iter().map(describe).collect()
    }

    /// Checks each arm, and returns every pair of arms, since two treatments can be alike as well.
    pub fn pairs(&mut self) -> Vec<ArmPair> {
        let answered: Vec<_> = self.arms.iter().filter(|arm| arm.observed.requests > 0).collect();
        for arm in &answered {
            self.check_arm(arm);
        }
        let mut pairs = Vec::new();
        for (index, a) in answered.iter().enumerate() {
            for b in &answered[index + 1..] {
                pairs.push(self.compare(a, b));
            }
        }
        self.note_shared_backends();
        pairs
    }

    fn check_arm(&mut self, arm: &ArmTotals) {
        for setting in 0..self.catalog.settings.iter().count() {
            let counts = arm.observed.counts(setting);
            let name = self.name(setting);
            let arm_name = &arm.name;
            let tested = self.tested.contains(&setting);
            if let Some(id) = &counts.mismatched_request {
                let message = format!(
                    "In {arm_name}, the engine reported another {name} than was expected \
                     (requests: {}, such as {id}).",
                    count(counts.mismatches)
                );
                let note = ReportNote::new("mismatch", message);
                if tested {
                    self.problems.push(note);
                } else {
                    self.notes.push(note);
                }
            }
            if let Some(wanted) = self.intended(arm, setting) {
                // The engine may round or cap the arm's value; it is still the arm's.
                let is_wanted = |value: &str| {
                    // A client's adapter stays on the arm's model.
                    value == clipped(&wanted) || setting == SERVED_MODEL && base_of(value) == Some(&wanted)
                };
                let values = self.catalog.values(setting).iter().enumerate();
                let equal: u64 = values
                    .filter(|(_, value)| is_wanted(value))
                    .map(|(number, _)| counts.with_value(number))
                    .sum();
                let other =
                    share(counts.values.iter().sum::<u64>() - equal.max(counts.by_arm), &arm.observed);
                if other > NOTABLE_SHARE {
                    let message = format!(
                        "{arm_name} sets {name} to {wanted}, but {} of its requests ran with another value.",
                        percent(other)
                    );
                    self.problems.push(ReportNote::new("not_delivered", message));
                }
            }
            let unshown = counts.evidence[Evidence::Declared] + counts.evidence[Evidence::Builtin];
            let declared = share(unshown, &arm.observed);
            if tested && declared > NOTABLE_SHARE {
                let message = format!(
                    "In {arm_name}, {name} is known only from generation_config or the engine's built-in \
                     default for {} of requests: no running engine has reported it.",
                    percent(declared)
                );
                self.notes.push(ReportNote::new("declared", message));
            }
        }
    }

    fn compare(&mut self, a: &ArmTotals, b: &ArmTotals) -> ArmPair {
        let distances: Vec<_> = self
            .tested
            .iter()
            .map(|&setting| (setting, self.distance(setting, &a.observed, &b.observed)))
            .collect();
        let differing = || {
            distances
                .iter()
                .filter(|(_, distance)| *distance.start() >= MIN_DISTANCE)
                .map(|(setting, _)| *setting)
        };
        let differ_in: Vec<_> = differing().map(|setting| self.name(setting).to_owned()).collect();
        let apart = distances.iter().map(|(_, distance)| *distance.start()).fold(0.0, f64::max);
        let both = format!("{} and {}", a.name, b.name);
        if self.design.is_some_and(|design| design.aa) {
            // Two pools that should be alike are what an A/A test is for.
            if differing().any(|setting| setting != POOL) {
                let message =
                    format!("This is an A/A test, but {both} differed in {}.", differ_in.join(", "));
                self.problems.push(ReportNote::new("aa_differs", message));
            }
        } else if apart >= MIN_DISTANCE {
            if apart < 1.0 - NOTABLE_SHARE {
                let message = format!(
                    "Only {} of the requests of {both} are known to differ, which shrinks any effect.",
                    percent(apart)
                );
                self.notes.push(ReportNote::new("diluted", message));
            }
        } else if let Some((setting, _)) =
            distances.iter().find(|(_, distance)| *distance.end() >= MIN_DISTANCE)
        {
            let name = self.name(*setting);
            let message =
                format!("Nothing shows that {both} differed: too often, the {name} that ran is unknown.");
            self.problems.push(ReportNote::new("unproven", message));
        } else {
            let message = format!("{both} ran alike: {} of their requests differed.", percent(apart));
            self.problems.push(ReportNote::new("arms_alike", message));
        }
        ArmPair { arms: [a.name.clone(), b.name.clone()], differ_in, apart }
    }

    /// Returns the least and the most that the total variation distance can be, whatever the unknown values were.
    fn distance(
        &self,
        setting: usize,
        a: &ObservedSettings,
        b: &ObservedSettings,
    ) -> std::ops::RangeInclusive<f64> {
        let in_a = a.counts(setting);
        let in_b = b.counts(setting);
        let common = |value| share(in_a.with_value(value), a).min(share(in_b.with_value(value), b));
        let alike: f64 = (0..in_a.values.len()).map(common).sum();
        let unknown = |counts: &SettingCounts, observed| share(counts.evidence[Evidence::Unknown], observed);
        let mut most = 1.0 - alike;
        let least = most - unknown(&in_a, a) - unknown(&in_b, b);
        if UNUSED_WHEN_GREEDY.contains(&self.name(setting))
            && let Some(greedy) = self.catalog.values(SAMPLING).find("greedy")
        {
            let greedy =
                |observed: &ObservedSettings| share(observed.counts(SAMPLING).with_value(greedy), observed);
            most = most.min(1.0 - greedy(a).min(greedy(b)));
        }
        least.min(most).max(0.0)..=most
    }

    fn note_shared_backends(&mut self) {
        let used: Vec<_> = self.arms.iter().map(|arm| arm.observed.counts(BACKEND)).collect();
        let mut backends = OTHER..self.catalog.values(BACKEND).iter().count();
        if backends.any(|backend| used.iter().filter(|counts| counts.with_value(backend) > 0).count() > 1) {
            let is_isolated = self.design.is_some_and(|design| design.isolate_cache);
            let cache = if is_isolated { "cache memory (not hits)" } else { "cache" };
            let message = format!(
                "Arms share backends, and so share a queue and {cache}: \
                 one arm's times and hit ratio depend on the others."
            );
            self.notes.push(ReportNote::new("shared_backends", message));
        }
    }

    fn is_under_test(&self, arm: &ArmTotals, setting: usize) -> bool {
        self.intended(arm, setting).is_some()
            || arm.observed.counts(setting).by_arm > 0
            || self.design.is_none() && [MODE, POOL, SERVED_MODEL].contains(&setting)
    }

    /// Returns the value that the design gives a setting in this arm.
    fn intended(&self, arm: &ArmTotals, setting: usize) -> Option<String> {
        let (_, ArmView { force, pool, served_as, mode, .. }) =
            self.design?.arms.iter().find(|(name, _)| *name == arm.name)?;
        match setting {
            MODE => mode.clone(),
            POOL => pool.clone(),
            SERVED_MODEL => served_as.clone(),
            _ => force.get(self.name(setting)).map(|value| normalize_number(&value.to_string()).to_owned()),
        }
    }

    fn name(&self, setting: usize) -> &'a str {
        self.catalog.settings.name(setting)
    }
}

fn share(count: u64, observed: &ObservedSettings) -> f64 {
    count as f64 / observed.requests.max(1) as f64
}
