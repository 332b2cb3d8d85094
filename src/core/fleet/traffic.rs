//! What a backend's recent requests sampled with, for those who measure it.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3Default;

use crate::core::config::Mode;
use crate::core::engine::{Outcome, Param, Value};
use crate::core::measure::sampler::Claim;
use crate::core::record::{MeasuredArm, RequestRecord};

/// Between two readings, further sets of values are not counted. A common one is nearly always among the first.
const MAX_SETS: usize = 16;

/// All that decides a request's sampling values. It holds no prompt, and not the client's seed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingChoice {
    /// The client's name for the model.
    pub model: Option<String>,
    pub key: Option<String>,
    pub mode: Option<Mode>,
    pub arms: Vec<MeasuredArm>,
    /// The client's own values.
    pub requested: Vec<(Param, Value)>,
}

/// The requests since the last reading.
#[derive(Default)]
pub struct RecentTraffic {
    pub output_tokens: u64,
    pub sets: Vec<ValueSet>,
}

/// Requests that were sent with the same values.
pub struct ValueSet {
    hash: u64,
    pub requests: u64,
    /// That of the first of them.
    pub choice: SamplingChoice,
}

impl RecentTraffic {
    /// Every request calls this, so it allocates only for a new set.
    pub fn add(&mut self, record: &RequestRecord) {
        self.output_tokens = self.output_tokens.saturating_add(record.usage.completion_tokens.unwrap_or(0));
        if record.outcome != Outcome::Ok {
            return;
        }
        let hash = hash_of_sent_values(record);
        if let Some(set) = self.sets.iter_mut().find(|set| set.hash == hash) {
            set.requests += 1;
        } else if self.sets.len() < MAX_SETS {
            self.sets.push(ValueSet { hash, requests: 1, choice: SamplingChoice::of(record) });
        }
    }
}

fn hash_of_sent_values(record: &RequestRecord) -> u64 {
    let mut hasher = Xxh3Default::new();
    (&record.served_model, record.mode).hash(&mut hasher);
    for (param, decision) in record.params.iter().take_while(|(param, _)| *param <= Param::Seed) {
        let sent = decision.sent.as_ref().and_then(Value::number);
        sent.map(|number| if param == Param::Seed { 0 } else { number.to_bits() }).hash(&mut hasher);
    }
    for exposure in record.experiments.values() {
        exposure.arm.hash(&mut hasher);
    }
    hasher.finish()
}

impl SamplingChoice {
    fn of(record: &RequestRecord) -> Self {
        let requested = |param: Param| {
            let value = record.params.get(param)?.requested.as_ref()?;
            value.number()?;
            Some((param, if param == Param::Seed { Value::Integer(1) } else { value.clone() }))
        };
        Self {
            model: record.model.clone(),
            key: record.key.clone(),
            mode: record.mode,
            arms: MeasuredArm::all_in(&record.experiments),
            requested: Claim::PARAMS.into_iter().chain([Param::Seed]).filter_map(requested).collect(),
        }
    }
}
