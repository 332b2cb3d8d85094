//! Whether a phase ran on one set of weights.
//!
//! Noise can give the same weights another id on another replica, or after the gateway's restart. So two ids stand for
//! different weights only where a measurement has compared them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::ReportNote;
use super::placement::{MAX_NAMES, PlacementNames};
use super::totals::ArmTotals;
use crate::core::record::view::{ExperimentView, WeightsView};

const MAX_COMPARISONS: usize = 65_536;
const MAX_SHOWN: usize = 5;
/// Two arms ran on different weights if this share of their requests did.
const MIN_DISTANCE: f64 = 0.5;

/// What measurements found between two ids, by their numbers with the lower first: whether they ever differed.
#[derive(Default)]
pub struct WeightsLog(BTreeMap<(usize, usize), bool>);

#[derive(Serialize)]
pub struct WeightsShare {
    pub id: String,
    /// The share of the arm's answered requests.
    pub share: f64,
}

impl WeightsLog {
    /// Returns whether there was room for it.
    pub fn add(&mut self, result: &WeightsView, names: &mut PlacementNames) -> bool {
        let Some(id) = &result.id else { return true };
        result.compared.iter().filter(|other| other.id != *id).all(|other| {
            let [Some(a), Some(b)] = [id, &other.id].map(|id| names.weights.number(id, MAX_NAMES)) else {
                return false;
            };
            let pair = (a.min(b), a.max(b));
            let has_room = self.0.len() < MAX_COMPARISONS || self.0.contains_key(&pair);
            if has_room {
                *self.0.entry(pair).or_default() |= other.distance > other.limit;
            }
            has_room
        })
    }

    pub fn notes(
        &self,
        design: Option<&ExperimentView>,
        arms: &[&ArmTotals],
        names: &PlacementNames,
    ) -> Vec<ReportNote> {
        let id = |weights| names.weights.name(weights);
        let mut notes = Vec::new();
        let mut backends_of: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
        for &(backend, weights) in arms.iter().flat_map(|arm| arm.placement.by_weights.keys()) {
            backends_of.entry(weights).or_default().insert(backend);
        }
        let changed = self.different_pairs().find_map(|(a, b)| {
            Some((a, b, *backends_of.get(&a)?.intersection(backends_of.get(&b)?).next()?))
        });
        if let Some((a, b, backend)) = changed {
            let backend = names.backends.name(backend);
            let message =
                format!("The weights changed inside this phase: {backend} ran both {} and {}.", id(a), id(b));
            notes.push(ReportNote::new("weights_changed", message));
        }
        let shares = Vec::from_iter(arms.iter().map(|arm| (&arm.name, shares(arm))));
        let mixed = shares.iter().find_map(|(arm, own)| {
            Some((arm, self.different_pairs().find(|(a, b)| own.contains_key(a) && own.contains_key(b))?))
        });
        if let (None, Some((arm, (a, b)))) = (changed, mixed) {
            let message = format!("The backends of {arm} ran different weights: {} and {}.", id(a), id(b));
            notes.push(ReportNote::new("weights_mixed", message));
        }
        for (index, (first, in_first)) in shares.iter().enumerate() {
            for (second, in_second) in &shares[index + 1..] {
                let Some((a, b)) = apart_in(in_first, in_second) else { continue };
                if design.is_some_and(|design| asks_for_other_weights(design, first, second)) {
                    continue;
                }
                let ran = format!("{first} ran mostly on the weights {}, and {second} on {}", id(a), id(b));
                notes.extend(match self.0.get(&(a.min(b), a.max(b))) {
                    Some(false) => None,
                    Some(true) => Some(ReportNote::new(
                        "weights_differ",
                        format!("{ran}, which differ. The experiment's configuration does not ask for that."),
                    )),
                    None => Some(ReportNote::new(
                        "weights_not_compared",
                        format!("{ran}. No measurement compared the two, so they may differ."),
                    )),
                });
            }
        }
        notes
    }

    fn different_pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.0.iter().filter(|(_, differs)| **differs).map(|(pair, _)| *pair)
    }
}

/// Returns the weights that an arm ran on, the most common first.
pub fn most_used(arm: &ArmTotals, names: &PlacementNames) -> Vec<WeightsShare> {
    let named = |(weights, share)| WeightsShare { id: names.weights.name(weights).to_owned(), share };
    let mut used = Vec::from_iter(shares(arm).into_iter().map(named));
    used.sort_by(|a, b| b.share.total_cmp(&a.share));
    used.truncate(MAX_SHOWN);
    used
}

fn shares(arm: &ArmTotals) -> BTreeMap<usize, f64> {
    let mut requests = BTreeMap::<usize, u64>::new();
    for (&(_, weights), count) in &arm.placement.by_weights {
        *requests.entry(weights).or_default() += count;
    }
    requests
        .into_iter()
        .map(|(weights, count)| (weights, count as f64 / arm.observed.requests as f64))
        .collect()
}

/// If two arms' requests mostly had different ids, returns the id that each has the most of beyond the other.
fn apart_in(first: &BTreeMap<usize, f64>, second: &BTreeMap<usize, f64>) -> Option<(usize, usize)> {
    let lead = |own: &BTreeMap<usize, f64>, other: &BTreeMap<usize, f64>| {
        let leads = own.iter().map(|(&id, share)| (id, share - other.get(&id).unwrap_or(&0.0)));
        let leads = Vec::from_iter(leads.filter(|(_, lead)| *lead > 0.0));
        let (id, _) = leads.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        (leads.iter().map(|(_, lead)| lead).sum::<f64>() >= MIN_DISTANCE).then_some(*id)
    };
    lead(first, second).zip(lead(second, first))
}

/// Another pool may well hold other weights on purpose, except in an A/A test.
fn asks_for_other_weights(design: &ExperimentView, first: &str, second: &str) -> bool {
    let arm = |wanted: &str| design.arms.iter().find(|(name, _)| name == wanted).map(|(_, arm)| arm);
    let (Some(first), Some(second)) = (arm(first), arm(second)) else { return false };
    first.served_as != second.served_as || first.pool != second.pool && !design.aa
}
