//! Whether the arms differed in what ran.
//!
//! The configuration says only where to look: clients' own values, such as seeds, differ between any
//! two groups of people, and that is no treatment. The answer comes from the records.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::Remark;
use super::line::{ArmDesign, Design};
use super::names::clipped;
use super::ran::{BACKEND, Catalog, Evidence, MODE, OTHER, POOL, Ran, SAMPLING, SERVED_MODEL, Seen, plain};
use super::tally::Arm;
use super::words::{count, percent};
use crate::core::config::base_of;

/// Two arms differ if at least this share of their requests is known to.
const APART: f64 = 0.5;
/// A share of requests that is worth a remark.
const NOTABLE: f64 = 0.05;
const MAX_VALUES_SHOWN: usize = 5;
/// These do nothing where the likeliest token always wins.
const IDLE_WHEN_GREEDY: [&str; 5] = ["temperature", "top_p", "top_k", "min_p", "seed"];

/// One setting under test, in one arm, over its answered requests.
#[derive(Serialize)]
pub struct Setting {
    pub name: String,
    /// The most common first.
    pub values: Vec<Usage>,
    pub evidence: BTreeMap<Evidence, f64>,
    pub mismatches: u64,
}

#[derive(Serialize)]
pub struct Usage {
    pub value: String,
    pub share: f64,
}

#[derive(Serialize)]
pub struct Pair {
    pub arms: [String; 2],
    pub differ_in: Vec<String>,
    /// The share of requests known to differ, in the setting where it is largest.
    pub apart: f64,
}

pub struct Inspection<'a> {
    catalog: &'a Catalog,
    design: Option<&'a Design>,
    arms: &'a [&'a Arm],
    tested: Vec<usize>,
    pub problems: Vec<Remark>,
    pub notes: Vec<Remark>,
}

impl<'a> Inspection<'a> {
    pub fn new(catalog: &'a Catalog, design: Option<&'a Design>, arms: &'a [&'a Arm]) -> Self {
        let mut this = Self { catalog, design, arms, tested: vec![], problems: vec![], notes: vec![] };
        let settings = 0..catalog.settings.iter().count();
        this.tested = settings.filter(|&setting| arms.iter().any(|arm| this.sets(arm, setting))).collect();
        this
    }

    pub fn settings(&self, arm: &Arm) -> Vec<Setting> {
        let describe = |&setting: &usize| {
            let seen = arm.ran.seen(setting);
            let mut values: Vec<_> =
                seen.values.iter().enumerate().filter(|(_, count)| **count > 0).collect();
            values.sort_by_key(|(_, count)| Reverse(**count));
            let usage = |(value, &count)| Usage {
                value: self.catalog.values(setting).name(value).to_owned(),
                share: share(count, &arm.ran),
            };
            Setting {
                name: self.name(setting).to_owned(),
                values: values.into_iter().take(MAX_VALUES_SHOWN).map(usage).collect(),
                evidence: seen.evidence.iter().map(|(kind, &count)| (kind, share(count, &arm.ran))).collect(),
                mismatches: seen.mismatches,
            }
        };
        self.tested.iter().map(describe).collect()
    }

    /// Every pair is compared, since two treatments can be alike as well.
    pub fn pairs(&mut self) -> Vec<Pair> {
        let ran: Vec<_> = self.arms.iter().filter(|arm| arm.ran.requests > 0).collect();
        ran.iter().for_each(|arm| self.check(arm));
        let pairs = ran.iter().enumerate().flat_map(|(at, a)| ran[at + 1..].iter().map(move |b| (a, b)));
        let pairs = pairs.map(|(a, b)| self.compare(a, b)).collect();
        self.shared_backends();
        pairs
    }

    fn check(&mut self, arm: &Arm) {
        for setting in 0..self.catalog.settings.iter().count() {
            let (seen, name, arm_name) = (arm.ran.seen(setting), self.name(setting), &arm.name);
            let tested = self.tested.contains(&setting);
            if let Some(id) = &seen.mismatched_request {
                let message = format!(
                    "In {arm_name}, the engine reported another {name} than was expected \
                     (requests: {}, such as {id}).",
                    count(seen.mismatches)
                );
                if tested { &mut self.problems } else { &mut self.notes }
                    .push(Remark::new("mismatch", message));
            }
            if let Some(wanted) = self.intended(arm, setting) {
                // The engine may round or cap the arm's value; it is still the arm's.
                let is_wanted = |value: &str| {
                    // A client's adapter stays on the arm's model.
                    value == clipped(&wanted) || setting == SERVED_MODEL && base_of(value) == Some(&wanted)
                };
                let values = self.catalog.values(setting).iter().enumerate();
                let equal: u64 =
                    values.filter(|(_, value)| is_wanted(value)).map(|(number, _)| seen.of(number)).sum();
                let other = share(seen.values.iter().sum::<u64>() - equal.max(seen.by_arm), &arm.ran);
                if other > NOTABLE {
                    let message = format!(
                        "{arm_name} sets {name} to {wanted}, but {} of its requests ran with another value.",
                        percent(other)
                    );
                    self.problems.push(Remark::new("not_delivered", message));
                }
            }
            let declared = share(seen.evidence[Evidence::Declared], &arm.ran);
            if tested && declared > NOTABLE {
                let message = format!(
                    "In {arm_name}, {name} is only declared for {} of requests: no engine has shown it.",
                    percent(declared)
                );
                self.notes.push(Remark::new("declared", message));
            }
        }
    }

    fn compare(&mut self, a: &Arm, b: &Arm) -> Pair {
        let gaps: Vec<_> =
            self.tested.iter().map(|&setting| (setting, self.gap(setting, &a.ran, &b.ran))).collect();
        let differing = || gaps.iter().filter(|(_, gap)| *gap.start() >= APART).map(|(setting, _)| *setting);
        let differ_in: Vec<_> = differing().map(|setting| self.name(setting).to_owned()).collect();
        let apart = gaps.iter().map(|(_, gap)| *gap.start()).fold(0.0, f64::max);
        let both = format!("{} and {}", a.name, b.name);
        if self.design.is_some_and(|design| design.aa) {
            // Two pools that should be alike are what an A/A test is for.
            if differing().any(|setting| setting != POOL) {
                let message =
                    format!("This is an A/A test, but {both} differed in {}.", differ_in.join(", "));
                self.problems.push(Remark::new("aa_differs", message));
            }
        } else if apart >= APART {
            if apart < 1.0 - NOTABLE {
                let message = format!(
                    "Only {} of the requests of {both} are known to differ, which shrinks any effect.",
                    percent(apart)
                );
                self.notes.push(Remark::new("diluted", message));
            }
        } else if let Some((setting, _)) = gaps.iter().find(|(_, gap)| *gap.end() >= APART) {
            let name = self.name(*setting);
            let message =
                format!("Nothing shows that {both} differed: too often, the {name} that ran is unknown.");
            self.problems.push(Remark::new("unproven", message));
        } else {
            let message = format!("{both} ran alike: {} of their requests differed.", percent(apart));
            self.problems.push(Remark::new("arms_alike", message));
        }
        Pair { arms: [a.name.clone(), b.name.clone()], differ_in, apart }
    }

    /// The least and the most that the total variation distance can be, whatever the unknown values were.
    fn gap(&self, setting: usize, a: &Ran, b: &Ran) -> std::ops::RangeInclusive<f64> {
        let (in_a, in_b) = (a.seen(setting), b.seen(setting));
        let common = |value| share(in_a.of(value), a).min(share(in_b.of(value), b));
        let alike: f64 = (0..in_a.values.len()).map(common).sum();
        let unknown = |seen: &Seen, ran| share(seen.evidence[Evidence::Unknown], ran);
        let mut most = 1.0 - alike;
        let least = most - unknown(&in_a, a) - unknown(&in_b, b);
        if IDLE_WHEN_GREEDY.contains(&self.name(setting))
            && let Some(greedy) = self.catalog.values(SAMPLING).find("greedy")
        {
            let greedy = |ran: &Ran| share(ran.seen(SAMPLING).of(greedy), ran);
            most = most.min(1.0 - greedy(a).min(greedy(b)));
        }
        least.min(most).max(0.0)..=most
    }

    fn shared_backends(&mut self) {
        let used: Vec<_> = self.arms.iter().map(|arm| arm.ran.seen(BACKEND)).collect();
        let mut backends = OTHER..self.catalog.values(BACKEND).iter().count();
        if backends.any(|backend| used.iter().filter(|seen| seen.of(backend) > 0).count() > 1) {
            let cache = match self.design.is_some_and(|design| design.isolate_cache) {
                true => "cache memory (not hits)",
                false => "cache",
            };
            let message = format!(
                "Arms share backends, and so queue and {cache}: \
                 one arm's times and hit ratio depend on the others."
            );
            self.notes.push(Remark::new("shared_backends", message));
        }
    }

    fn sets(&self, arm: &Arm, setting: usize) -> bool {
        self.intended(arm, setting).is_some()
            || arm.ran.seen(setting).by_arm > 0
            || self.design.is_none() && [MODE, POOL, SERVED_MODEL].contains(&setting)
    }

    fn intended(&self, arm: &Arm, setting: usize) -> Option<String> {
        let (_, ArmDesign { force, pool, served_as, mode, .. }) =
            self.design?.arms.iter().find(|(name, _)| *name == arm.name)?;
        match setting {
            MODE => mode.clone(),
            POOL => pool.clone(),
            SERVED_MODEL => served_as.clone(),
            _ => force.get(self.name(setting)).map(|value| plain(&value.to_string()).to_owned()),
        }
    }

    fn name(&self, setting: usize) -> &'a str {
        self.catalog.settings.name(setting)
    }
}

fn share(count: u64, ran: &Ran) -> f64 {
    count as f64 / ran.requests.max(1) as f64
}
