//! What is known of one backend's weights: which they are, whether that still holds, and what they were before.

mod findings;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use self::findings::PoolWeights;
use super::history::CHANGE_STANDS;
use crate::core::config::Pool;
use crate::core::engine::EngineFamily;
use crate::core::measure::ShortId;
use crate::core::measure::weights::Fingerprint;

/// One backend's weights over time. Times count from the gateway's start.
///
/// Weights are named by the first fingerprint that showed them, and later ones within its noise keep that name. So many
/// small changes add up to one that is found.
#[derive(Clone, Default)]
pub struct WeightsState {
    freshness: Freshness,
    /// It grows whenever the weights may have changed. A fingerprint that began before that is void.
    epoch: u64,
    /// The last fingerprint that could be taken.
    latest: Option<KnownWeights>,
    /// Why the last attempt gave none.
    obstacle: Option<String>,
    /// What the backend had before a change that nobody has accepted, and when it last changed.
    earlier: Option<(Arc<Fingerprint>, Duration)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Freshness {
    /// The backend is new, or has restarted, woken or loaded a model since its last fingerprint.
    #[default]
    Unknown,
    /// What is known still stands, and should be checked soon.
    Doubted,
    Current,
}

/// A fingerprint, with what it was taken of.
#[derive(Clone)]
pub struct WeightsSample {
    pub fingerprint: Arc<Fingerprint>,
    pub family: EngineFamily,
    pub served_model: String,
}

/// A fingerprint has this much noise, and cannot be told from weights that are known.
#[derive(Debug, thiserror::Error)]
#[error(
    "two readings of the same prompts are {0:.2} nats apart, so its weights are changing, differ between its ranks, or \
     are too noisy to tell"
)]
pub struct TooNoisy(pub f64);

#[derive(Clone)]
struct KnownWeights {
    sample: WeightsSample,
    /// The fingerprint whose id these weights go by.
    named_by: Arc<Fingerprint>,
}

impl WeightsState {
    pub fn freshness(&self) -> Freshness {
        self.freshness
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Returns the id for a request's record, unless the weights are not known at the moment.
    pub fn id(&self) -> Option<ShortId> {
        Some(self.current()?.named_by.id())
    }

    /// The engine may have other weights now.
    pub fn forget(&mut self) {
        self.freshness = Freshness::Unknown;
        self.epoch += 1;
    }

    /// Drops all that is known, since nothing will keep it up to date.
    pub fn clear(&mut self) {
        *self = Self { epoch: self.epoch + 1, ..Self::default() };
    }

    /// Asks for another fingerprint.
    pub fn doubt(&mut self) {
        if self.freshness == Freshness::Current {
            self.freshness = Freshness::Doubted;
        }
    }

    /// Accepts the weights that the backend has now as the intended ones.
    pub fn accept_changes(&mut self) {
        self.earlier = None;
    }

    /// Takes in a new fingerprint. `others` name the weights of the fleet's other backends.
    ///
    /// One that is too noisy is refused, unless it differs from all weights that are known well.
    pub fn add(
        &mut self,
        now: Duration,
        sample: WeightsSample,
        pool: &Pool,
        others: &[Arc<Fingerprint>],
    ) -> Result<(), TooNoisy> {
        let matches = |known: &&Arc<Fingerprint>| !sample.fingerprint.differs_from(known);
        let earlier = self.earlier.clone().filter(|(_, since)| now < *since + CHANGE_STANDS);
        let own = self.named_by().into_iter().chain(earlier.iter().map(|(earlier, _)| earlier));
        // The reference comes first, so that all replicas give the same id.
        let mut matching = pool.expected_weights.iter().chain(own).chain(others).filter(matches);
        let known_well = matching.clone().find(|known| !known.is_too_noisy());
        let known = match (sample.fingerprint.is_too_noisy(), known_well) {
            (true, Some(_)) => return Err(TooNoisy(sample.fingerprint.noise())),
            (true, None) => matching.next(),
            (false, known_well) => known_well,
        };
        let named_by = known.unwrap_or(&sample.fingerprint).clone();
        let last = self.latest.take();
        self.earlier = None;

        // Another engine may tokenize otherwise, and is `changed_at_restart`.
        let last = last.filter(|last| last.sample.family == sample.family);
        if let Some(KnownWeights { named_by: last, .. }) = last
            && pool.expected_weights.is_none()
            && !pool.weights_change
        {
            let first = earlier.as_ref().map_or(&last, |(earlier, _)| earlier);
            let since = earlier.as_ref().filter(|_| matches(&&last)).map_or(now, |(_, since)| *since);
            self.earlier = (!matches(&first)).then(|| (first.clone(), since));
        }
        self.latest = Some(KnownWeights { sample, named_by });
        self.obstacle = None;
        self.freshness = Freshness::Current;
        Ok(())
    }

    /// The engine cannot be fingerprinted as it runs now.
    pub fn set_unobservable(&mut self, why: String) {
        self.obstacle = Some(why);
        self.freshness = Freshness::Current;
    }

    /// The requests for a fingerprint keep failing. Broken weights can cause that, so it ends no wait for a comparison.
    pub fn set_failing(&mut self, why: String) {
        if self.freshness == Freshness::Unknown {
            self.obstacle = Some(why);
        }
    }

    /// Returns whether requests must keep off the backend until its weights have been compared with `expect`.
    pub fn awaits_comparison(&self, pool: &Pool) -> bool {
        pool.exclude_drifted
            && pool.measure
            && pool.expected_weights.is_some()
            && self.freshness == Freshness::Unknown
    }

    /// Only a fingerprint that matches ends an exclusion. A restart alone does not.
    pub fn is_excluded_from(&self, pool: &Pool) -> bool {
        pool.exclude_drifted && self.against_expect(pool).is_some_and(|comparison| comparison.differs())
    }

    /// Returns the fingerprint whose id the backend's last known weights go by.
    pub fn named_by(&self) -> Option<&Arc<Fingerprint>> {
        Some(&self.latest.as_ref()?.named_by)
    }

    fn current(&self) -> Option<&KnownWeights> {
        if self.freshness == Freshness::Unknown || self.obstacle.is_some() {
            None
        } else {
            self.latest.as_ref()
        }
    }
}

impl WeightsSample {
    fn is_comparable_with(&self, other: &Self) -> bool {
        self.family == other.family && self.served_model == other.served_model
    }
}
