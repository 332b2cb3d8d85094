//! Compares a backend's weights with `expect`, with its pool and with its past. `serve`, `check --live` and `init` share this.

use std::time::Duration;

use super::{CHANGE_STANDS, KnownWeights, WeightsState};
use crate::core::config::Pool;
use crate::core::drift::join;
use crate::core::fleet::FindingUpdate;
use crate::core::measure::weights::{Baseline, Fingerprint, WeightsComparison};
use crate::core::record::FindingCode;

/// The weights that a pool's backends have at the moment, each kind once.
#[derive(Default)]
pub struct PoolWeights<'a>(Vec<WeightsGroup<'a>>);

struct WeightsGroup<'a> {
    known: &'a KnownWeights,
    /// The names of the backends that have them. There is at least one.
    backends: Vec<&'a str>,
}

impl<'a> FromIterator<(&'a str, &'a WeightsState)> for PoolWeights<'a> {
    /// Takes the pool's backends that are up, with their names.
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a WeightsState)>>(backends: I) -> Self {
        let mut groups: Vec<WeightsGroup> = Vec::new();
        for (name, state) in backends {
            let Some(known) = state.current() else { continue };
            let is_same = |group: &&mut WeightsGroup| {
                group.known.named_by.id() == known.named_by.id()
                    && group.known.sample.is_comparable_with(&known.sample)
            };
            match groups.iter_mut().find(is_same) {
                Some(group) => group.backends.push(name),
                None => groups.push(WeightsGroup { known, backends: vec![name] }),
            }
        }
        Self(groups)
    }
}

impl WeightsState {
    /// Adds `weights_differ` to `updates`, and what the weights have to add to its `drift` and `not_observable`.
    pub fn add_findings(
        &self,
        now: Duration,
        name: &str,
        pool: &Pool,
        peers: &PoolWeights,
        updates: &mut Vec<FindingUpdate>,
    ) {
        let comparisons = self.comparisons(now, name, pool, peers);
        let differing = || comparisons.iter().filter(|comparison| comparison.differs());
        let consequence = if pool.exclude_drifted { "; until then it gets no requests" } else { "" };
        let drift = differing().find(|comparison| comparison.against == Baseline::Expect);
        let differs = join(differing().map(|comparison| format!("{comparison}: {}", fix(comparison))));
        updates.push((FindingCode::WeightsDiffer, differs));
        // The size is left out, because it varies with the noise and each new message is announced.
        let drift = drift.map(|comparison| {
            format!("its weights are not those in expect.weights: {}{consequence}", fix(comparison))
        });
        for (code, addition) in
            [(FindingCode::Drift, drift), (FindingCode::NotObservable, self.unobservable(pool))]
        {
            match updates.iter_mut().find(|(known, _)| *known == code) {
                Some((_, message)) => *message = join(message.take().into_iter().chain(addition)),
                None => updates.push((code, addition)),
            }
        }
    }

    /// Returns the comparisons that decide the findings of the backend with this name. Weights in `expect` are compared
    /// only with that, and those that change on purpose with nothing.
    pub fn comparisons(
        &self,
        now: Duration,
        name: &str,
        pool: &Pool,
        peers: &PoolWeights,
    ) -> Vec<WeightsComparison> {
        if pool.weights_change || pool.expected_weights.is_some() {
            return Vec::from_iter(self.against_expect(pool));
        }
        let earlier = self.earlier.as_ref().filter(|(_, since)| now < *since + CHANGE_STANDS);
        let against_past = earlier.and_then(|(earlier, _)| self.compare(Baseline::Past, earlier));
        self.against_pool(name, peers).into_iter().chain(against_past).collect()
    }

    /// Compares the last fingerprint, if there is one, with `other`.
    pub fn compare(&self, against: Baseline, other: &Fingerprint) -> Option<WeightsComparison> {
        let own = &self.latest.as_ref()?.sample.fingerprint;
        Some(WeightsComparison {
            against,
            id: other.id().to_string(),
            backend: None,
            distance: own.distance(other),
            limit: own.limit(other),
        })
    }

    pub(super) fn against_expect(&self, pool: &Pool) -> Option<WeightsComparison> {
        self.compare(Baseline::Expect, pool.expected_weights.as_ref()?)
    }

    /// Returns a comparison with a backend that is alike if this one is with the majority, and else with one that is not.
    fn against_pool(&self, name: &str, peers: &PoolWeights) -> Option<WeightsComparison> {
        let own = self.current()?;
        // The backend itself is one of those that are alike.
        let mut lead = 1;
        let (mut alike, mut unlike) = (None, None);
        for group in peers.0.iter().filter(|group| group.known.sample.is_comparable_with(&own.sample)) {
            let mut others = group.backends.iter().filter(|backend| **backend != name);
            let count = others.clone().count() as isize;
            let Some(backend) = others.next() else { continue };
            let comparison = WeightsComparison {
                backend: Some((*backend).to_owned()),
                ..self.compare(Baseline::Pool, &group.known.named_by)?
            };
            // Two backends must agree on whether they are alike, so the nearer of the two views counts.
            if comparison.differs() && group.known.sample.fingerprint.differs_from(&own.named_by) {
                lead -= count;
                unlike.get_or_insert(comparison);
            } else {
                lead += count;
                if !comparison.differs() {
                    alike.get_or_insert(comparison);
                }
            }
        }
        if lead > 0 { alike } else { unlike }
    }

    fn unobservable(&self, pool: &Pool) -> Option<String> {
        pool.expected_weights.as_ref()?;
        let why = if pool.measure { self.obstacle.as_deref()? } else { "measuring is off" };
        let consequence = if self.awaits_comparison(pool) { "; until then it gets no requests" } else { "" };
        Some(format!(
            "its weights are meant to be those in expect.weights and are not observable, because {why}: mend that, or take \
             them out of the pool's expect{consequence}"
        ))
    }
}

fn fix(comparison: &WeightsComparison) -> &'static str {
    match comparison.against {
        Baseline::Expect => "load the intended ones, or renew the file with `tokenweir init --weights-only`",
        Baseline::Pool => "load the same checkpoint, with the same quantisation, on both",
        Baseline::Past => {
            "load the earlier ones, reload the gateway to accept these, or set the pool's weights_change"
        }
    }
}
