//! The sums of each row of a bill.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use xxhash_rust::xxh3::xxh3_64;

use super::grouping::{Dimension, Grouping, MAX_MODELS, OTHER_MODELS};
use super::money::Cost;
use super::prices::PriceList;
use crate::core::engine::Surface;
use crate::core::record::view::{OpenEnum, Text};
use crate::core::record::{Usage, clip};

const MAX_ROWS: usize = 250_000;

pub struct Tally {
    pub grouping: Grouping,
    pub prices: PriceList,
    /// The rows, by their value of each dimension.
    pub rows: BTreeMap<Vec<Option<String>>, Totals>,
    /// Hashes of the names of models that have rows, by a hash of the key.
    models: HashMap<u64, HashSet<u64>>,
    /// Whether any row is of [`OTHER_MODELS`].
    pub has_other_models: bool,
}

/// A line of the log that a bill counts.
pub struct Entry<'a> {
    pub arrived: Timestamp,
    pub key: Option<Text<'a>>,
    pub model: Option<Text<'a>>,
    pub served_model: Option<Text<'a>>,
    pub surface: OpenEnum<'a, Surface>,
    pub charge: Charge,
}

#[derive(Clone, Copy)]
pub enum Charge {
    /// A request whose record has its usage.
    Request(Usage),
    /// A request whose record has none.
    Unknown,
    /// A request that went on in the background, so that a [`Self::Settlement`] is due.
    Deferred,
    Settlement(Usage),
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub requests: u64,
    /// The input, cached and output tokens. The input includes the cached ones.
    pub tokens: [u64; 3],
    /// The requests with an estimate, and the part of `tokens` that is estimated.
    pub estimated_requests: u64,
    pub estimated: [u64; 3],
    unknown: u64,
    deferred: u64,
    settled: u64,
    cost: Cost,
    lacks_price: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("there would be over {MAX_ROWS} rows; give --by fewer columns, or use --since, --until or --key")]
pub struct TooManyRows;

impl Tally {
    pub fn new(grouping: Grouping, prices: PriceList) -> Self {
        Self { grouping, prices, rows: BTreeMap::new(), models: HashMap::default(), has_other_models: false }
    }

    pub fn add(&mut self, entry: &Entry) -> Result<(), TooManyRows> {
        let mut one = Totals::default();
        match entry.charge {
            Charge::Request(_) => one.requests = 1,
            Charge::Unknown => (one.requests, one.unknown) = (1, 1),
            Charge::Deferred => (one.requests, one.deferred) = (1, 1),
            Charge::Settlement(_) => one.settled = 1,
        }
        if let Charge::Request(usage) | Charge::Settlement(usage) = entry.charge {
            one.tokens = usage.billed().map(|(tokens, _)| tokens);
            one.estimated =
                usage.billed().map(|(tokens, is_estimated)| if is_estimated { tokens } else { 0 });
            one.estimated_requests = u64::from(!usage.estimated.is_empty());
            let cost = self.prices.cost([entry.model.as_deref(), entry.served_model.as_deref()], &usage);
            (one.cost, one.lacks_price) = (cost.unwrap_or_default(), cost.is_none());
        }
        let mut group = Vec::with_capacity(self.grouping.dimensions().len());
        for index in 0..self.grouping.dimensions().len() {
            group.push(self.value(self.grouping.dimensions()[index], entry));
        }
        let row = self.rows.entry(group).or_default();
        *row = row.plus(&one);
        if self.rows.len() > MAX_ROWS { Err(TooManyRows) } else { Ok(()) }
    }

    pub fn total(&self) -> Totals {
        // A settlement without its request, as after retention, must not cancel another row's open response.
        let closed = |row: &Totals| Totals { unknown: row.without_usage(), deferred: 0, settled: 0, ..*row };
        self.rows.values().fold(Totals::default(), |total, row| total.plus(&closed(row)))
    }

    fn value(&mut self, dimension: Dimension, entry: &Entry) -> Option<String> {
        let time = |format: &str| Some(entry.arrived.strftime(format).to_string());
        match dimension {
            Dimension::Key => entry.key.as_deref().map(clip),
            Dimension::Model => Some(self.model_name(entry, entry.model.as_deref()?)),
            Dimension::ServedModel => Some(self.model_name(entry, entry.served_model.as_deref()?)),
            Dimension::Surface => Some(clip(entry.surface.as_str())),
            Dimension::Month => time("%Y-%m"),
            Dimension::Day => time("%Y-%m-%d"),
            Dimension::Hour => time("%Y-%m-%dT%H:00Z"),
        }
    }

    fn model_name(&mut self, entry: &Entry, name: &str) -> String {
        let known =
            self.models.entry(xxh3_64(entry.key.as_deref().unwrap_or_default().as_bytes())).or_default();
        let hash = xxh3_64(name.as_bytes());
        if known.len() >= MAX_MODELS && !known.contains(&hash) {
            self.has_other_models = true;
            return OTHER_MODELS.to_owned();
        }
        known.insert(hash);
        clip(name)
    }
}

impl Totals {
    /// Returns how many of the requests have no usage in the log, and so add nothing to the tokens or the cost.
    pub fn without_usage(&self) -> u64 {
        self.unknown + self.deferred.saturating_sub(self.settled)
    }

    /// Returns the cost as an exact decimal, or `None` if some of the tokens have no price.
    pub fn cost(&self) -> Option<String> {
        (!self.lacks_price).then(|| self.cost.to_string())
    }

    fn plus(&self, other: &Self) -> Self {
        let sums =
            |own: [u64; 3], others: [u64; 3]| [0, 1, 2].map(|kind| own[kind].saturating_add(others[kind]));
        Self {
            requests: self.requests + other.requests,
            tokens: sums(self.tokens, other.tokens),
            estimated_requests: self.estimated_requests + other.estimated_requests,
            estimated: sums(self.estimated, other.estimated),
            unknown: self.unknown + other.unknown,
            deferred: self.deferred + other.deferred,
            settled: self.settled + other.settled,
            cost: self.cost.plus(other.cost),
            lacks_price: self.lacks_price || other.lacks_price,
        }
    }
}
