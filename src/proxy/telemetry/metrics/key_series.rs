//! The counters of each key's tokens and requests. Only keys of the configuration have series, up to a bound.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use prometheus::{IntCounter, IntCounterVec};
use serde::{Serialize, Serializer};
use serde_json::{Map, json};

use crate::core::engine::Outcome;
use crate::core::record::Usage;

/// The label of the keys beyond [`MAX_KEYS`], and of those that a reload has removed while their requests ran.
pub const OTHER_KEYS: &str = "(other)";
/// The label of requests without a valid key.
const NO_KEY: &str = "";
pub const MAX_KEYS: usize = 512;
/// These are in the order of [`Usage::billed`].
const KINDS: [&str; 3] = ["input", "cached", "output"];
const ESTIMATED: [&str; 2] = ["false", "true"];
pub(super) const OUTCOMES: [Outcome; 8] = {
    use Outcome::{ClientClosed, EngineError, Refused, Shed, Timeout, Truncated, Unavailable};
    [Outcome::Ok, Refused, EngineError, Truncated, ClientClosed, Timeout, Unavailable, Shed]
};

pub struct KeySeries {
    tokens: IntCounterVec,
    requests: IntCounterVec,
    /// It is empty without `[keys]`.
    by_key: RwLock<BTreeMap<Arc<str>, KeyCounters<IntCounter>>>,
}

/// One key's counters, or their values.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct KeyCounters<C> {
    /// By kind, and then by whether they are estimated.
    tokens: [[C; ESTIMATED.len()]; KINDS.len()],
    outcomes: [C; OUTCOMES.len()],
}

pub type KeyCounts = KeyCounters<u64>;

impl KeySeries {
    pub fn new(tokens: IntCounterVec, requests: IntCounterVec) -> Self {
        Self { tokens, requests, by_key: RwLock::default() }
    }

    /// Starts the series of new keys at 0, and removes those of keys that are gone. A key that has series keeps them.
    pub fn set_keys<K>(&self, keys: &BTreeMap<String, K>) {
        let mut by_key = self.by_key.write().unwrap_or_else(PoisonError::into_inner);
        let shared = if keys.is_empty() { &[][..] } else { &[NO_KEY, OTHER_KEYS] };
        by_key.retain(|key, _| {
            let stays = keys.contains_key(&**key) || shared.contains(&&**key);
            if !stays {
                self.remove_series(key);
            }
            stays
        });
        for key in shared.iter().copied().chain(keys.keys().map(String::as_str)) {
            if by_key.len() < MAX_KEYS + shared.len() && !by_key.contains_key(key) {
                by_key.insert(key.into(), self.start_series(key));
            }
        }
    }

    pub fn count(&self, key: Option<&str>, outcome: Option<Outcome>, usage: &Usage) {
        let by_key = self.by_key.read().unwrap_or_else(PoisonError::into_inner);
        let Some(counters) = by_key.get(key.unwrap_or(NO_KEY)).or_else(|| by_key.get(OTHER_KEYS)) else {
            return;
        };
        if let Some(index) = OUTCOMES.iter().position(|&known| Some(known) == outcome) {
            counters.outcomes[index].inc();
        }
        for (series, (tokens, is_estimated)) in counters.tokens.iter().zip(usage.billed()) {
            series[usize::from(is_estimated)].inc_by(tokens);
        }
    }

    pub fn read(&self) -> BTreeMap<Arc<str>, KeyCounts> {
        let values = |counters: &KeyCounters<IntCounter>| KeyCounts {
            tokens: counters.tokens.each_ref().map(|kind| kind.each_ref().map(IntCounter::get)),
            outcomes: counters.outcomes.each_ref().map(IntCounter::get),
        };
        let by_key = self.by_key.read().unwrap_or_else(PoisonError::into_inner);
        by_key.iter().map(|(key, counters)| (key.clone(), values(counters))).collect()
    }

    fn start_series(&self, key: &str) -> KeyCounters<IntCounter> {
        KeyCounters {
            tokens: KINDS.map(|kind| {
                ESTIMATED.map(|estimated| self.tokens.with_label_values(&[key, kind, estimated]))
            }),
            outcomes: OUTCOMES.map(|outcome| self.requests.with_label_values(&[key, outcome.into()])),
        }
    }

    fn remove_series(&self, key: &str) {
        for kind in KINDS {
            for estimated in ESTIMATED {
                self.tokens.remove_label_values(&[key, kind, estimated]).ok();
            }
        }
        for outcome in OUTCOMES {
            self.requests.remove_label_values(&[key, outcome.into()]).ok();
        }
    }
}

impl KeyCounts {
    /// Replaces each value by `combine` of it and the other's.
    pub fn combine(&mut self, other: &Self, combine: fn(u64, u64) -> u64) {
        let others = other.tokens.iter().flatten().chain(&other.outcomes);
        for (own, other) in self.tokens.iter_mut().flatten().chain(&mut self.outcomes).zip(others) {
            *own = combine(*own, *other);
        }
    }

    /// Returns the input and the output together.
    pub fn all_tokens(&self) -> u64 {
        let [input, _, output] = self.tokens;
        input.into_iter().chain(output).fold(0, u64::saturating_add)
    }
}

impl Serialize for KeyCounts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [input, cached, output] =
            self.tokens.map(|[reported, estimated]| reported.saturating_add(estimated));
        let estimated = self.tokens[0][1].saturating_add(self.tokens[2][1]);
        let seen = OUTCOMES.into_iter().zip(self.outcomes).filter(|(_, requests)| *requests > 0);
        let outcomes: Map<_, _> =
            seen.map(|(outcome, requests)| (<&str>::from(outcome).to_owned(), requests.into())).collect();
        json!({"input": input, "cached": cached, "output": output, "estimated": estimated, "outcomes": outcomes})
            .serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxy::telemetry::Metrics;

    #[test]
    fn keys_beyond_the_bound_share_series_until_a_reload_makes_room() {
        let metrics = Metrics::new();
        let mut keys: BTreeMap<_, _> = (0..=MAX_KEYS).map(|number| (format!("k{number:04}"), ())).collect();
        let last = format!("k{MAX_KEYS:04}");
        let usage = Usage { prompt_tokens: Some(5), ..Usage::default() };
        let tokens_after_a_request = |key: &str| {
            metrics.keys.count(Some(key), Some(Outcome::Ok), &usage);
            let counts = metrics.keys.read();
            [key, OTHER_KEYS].map(|label| counts.get(label).map(KeyCounts::all_tokens))
        };
        assert_eq!(tokens_after_a_request("k0000"), [None, None]);
        metrics.set_keys(&keys);
        assert_eq!(tokens_after_a_request("k0000"), [Some(5), Some(0)]);
        assert_eq!(tokens_after_a_request(&last), [None, Some(5)]);
        keys.remove("k0000");
        metrics.set_keys(&keys);
        assert_eq!(tokens_after_a_request(&last), [Some(5), Some(5)]);
        assert_eq!(tokens_after_a_request("k0000"), [None, Some(10)]);
        assert!(!metrics.render().contains("k0000"));
    }
}
