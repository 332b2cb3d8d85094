//! What tokens cost, for all models or for one.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use super::money::{Cost, NotAPrice, Price};
use crate::core::record::Usage;

const KINDS: [&str; 3] = ["input", "cached", "output"];
/// The most models without a price whose names are kept.
const MAX_UNPRICED: usize = 20;

/// One model's prices, written as `[MODEL:]input=0.5,cached=0.05,output=1.5`.
#[derive(Clone)]
pub struct ModelPrices {
    /// It is `None` for the prices of all models that have none of their own.
    model: Option<String>,
    input: Price,
    cached: Price,
    output: Price,
}

/// All prices, and what has been asked of them.
pub struct PriceList {
    /// Each has whether a request has been given those prices.
    by_model: BTreeMap<String, (ModelPrices, bool)>,
    others: Option<ModelPrices>,
    unpriced: BTreeSet<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum PriceError {
    #[error("`{0}` is not KIND=PRICE; write input=0.5,cached=0.05,output=1.5, after MODEL: for one model")]
    Shape(String),
    #[error("`{0}` is not a kind of token; there are input, cached and output")]
    UnknownKind(String),
    #[error(transparent)]
    Amount(#[from] NotAPrice),
    #[error("{0} has no price; write {0}=0 if it is free")]
    Missing(&'static str),
    #[error("{0} is given a price twice")]
    Twice(String),
    #[error("the model's name before the colon is empty")]
    EmptyModel,
}

impl PriceList {
    pub fn new(all: Vec<ModelPrices>) -> Result<Self, PriceError> {
        let mut list = Self { by_model: BTreeMap::new(), others: None, unpriced: BTreeSet::new() };
        for prices in all {
            let earlier = match prices.model.clone() {
                Some(model) => list.by_model.insert(model, (prices, false)).map(|(earlier, _)| earlier),
                None => list.others.replace(prices),
            };
            if let Some(earlier) = earlier {
                return Err(PriceError::Twice(earlier.model.unwrap_or_else(|| "every other model".into())));
            }
        }
        Ok(list)
    }

    pub fn is_empty(&self) -> bool {
        self.by_model.is_empty() && self.others.is_none()
    }

    /// Returns what `usage` costs under the first of `names` that has prices, or `None` if that is not known.
    pub fn cost(&mut self, names: [Option<&str>; 2], usage: &Usage) -> Option<Cost> {
        let [(input, _), (cached, _), (output, _)] = usage.billed();
        if self.is_empty() || input == 0 && output == 0 {
            return Some(Cost::default());
        }
        let priced = names.into_iter().flatten().find(|name| self.by_model.contains_key(*name));
        let own = priced.and_then(|name| self.by_model.get_mut(name)).map(|(prices, is_used)| {
            *is_used = true;
            &*prices
        });
        let Some(prices) = own.or(self.others.as_ref()) else {
            if self.unpriced.len() < MAX_UNPRICED {
                self.unpriced.insert(names[0].unwrap_or("(none named)").to_owned());
            }
            return None;
        };
        Some(prices.input.of(input - cached).plus(prices.cached.of(cached)).plus(prices.output.of(output)))
    }

    /// Returns the first models that used tokens and have no price.
    pub fn unpriced(&self) -> impl Iterator<Item = &str> {
        self.unpriced.iter().map(String::as_str)
    }

    /// Returns the models whose prices no request was given, which may be misspelt.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.by_model.iter().filter(|(_, (_, is_used))| !is_used).map(|(model, _)| model.as_str())
    }
}

impl FromStr for ModelPrices {
    type Err = PriceError;

    fn from_str(text: &str) -> Result<Self, PriceError> {
        // The name of an adapter has a colon of its own.
        let (model, list) = match text.rsplit_once(':') {
            Some(("", _)) => return Err(PriceError::EmptyModel),
            Some((model, list)) => (Some(model.to_owned()), list),
            None => (None, text),
        };
        let mut prices = [None; KINDS.len()];
        for part in list.split(',') {
            let (kind, price) = part.split_once('=').ok_or_else(|| PriceError::Shape(part.to_owned()))?;
            let kind = kind.trim();
            let index = KINDS.iter().position(|known| *known == kind);
            let index = index.ok_or_else(|| PriceError::UnknownKind(kind.to_owned()))?;
            if prices[index].replace(price.trim().parse::<Price>()?).is_some() {
                return Err(PriceError::Twice(kind.to_owned()));
            }
        }
        let [input, cached, output] = prices;
        let input = input.ok_or(PriceError::Missing("input"))?;
        let output = output.ok_or(PriceError::Missing("output"))?;
        Ok(Self { model, input, cached: cached.unwrap_or(input), output })
    }
}
