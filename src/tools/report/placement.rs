//! Where and when an arm's requests ran, so that measurements can be matched with them.

use foldhash::HashMap;
use jiff::Timestamp;
use xxhash_rust::xxh3::xxh3_64;

use super::names::NameTable;
use crate::core::measure::sampler::Claim;
use crate::core::record::view::RequestView;

/// The most backends, and the most ids of weights, that are told apart.
pub const MAX_NAMES: usize = 16_384;
/// The most entries in each of an arm's tables. Clients can give every request values of its own.
const MAX_ENTRIES: usize = 16_384;

/// The numbers of backends and weights, alike for all arms and measurements.
#[derive(Default)]
pub struct PlacementNames {
    pub backends: NameTable,
    pub weights: NameTable,
}

/// A hash of sampling values. The model is no part of it, since an engine may answer to names that it does not list.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ValuesKey(u64);

/// The answered requests of one arm.
#[derive(Default)]
pub struct Placement {
    pub by_backend: HashMap<usize, Period>,
    pub by_values: HashMap<(usize, ValuesKey), Period>,
    /// The number of requests, by the numbers of their backend and of its weights.
    pub by_weights: HashMap<(usize, usize), u64>,
}

/// The arrivals of the first and the last of some requests.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Period {
    pub first: Timestamp,
    pub last: Timestamp,
}

impl ValuesKey {
    pub fn of(claim: &Claim) -> Self {
        // Adding 0 makes -0 and 0 one value.
        let bytes =
            Claim::PARAMS.map(|param| (claim.value(param).unwrap_or(f64::INFINITY) + 0.0).to_le_bytes());
        Self(xxh3_64(bytes.as_flattened()))
    }
}

impl Placement {
    pub fn add(&mut self, request: &RequestView, values: ValuesKey, names: &mut PlacementNames) {
        let backend =
            request.backend.as_deref().and_then(|backend| names.backends.number(backend, MAX_NAMES));
        let (Some(backend), Ok(time)) = (backend, request.time.parse()) else { return };
        let alone = Period { first: time, last: time };
        self.by_backend.entry(backend).or_insert(alone).include(time);
        let key = (backend, values);
        if self.by_values.len() < MAX_ENTRIES || self.by_values.contains_key(&key) {
            self.by_values.entry(key).or_insert(alone).include(time);
        }
        if let Some(weights) = request.weights.as_deref().and_then(|id| names.weights.number(id, MAX_NAMES))
            && (self.by_weights.len() < MAX_ENTRIES || self.by_weights.contains_key(&(backend, weights)))
        {
            *self.by_weights.entry((backend, weights)).or_default() += 1;
        }
    }
}

impl Period {
    pub fn include(&mut self, time: Timestamp) {
        self.first = self.first.min(time);
        self.last = self.last.max(time);
    }
}
