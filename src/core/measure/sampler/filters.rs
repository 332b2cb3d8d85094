//! Which tokens `top_k`, `top_p` and `min_p` surely keep and surely cut.
//!
//! Engines apply these in different orders, break ties as they like and list only the likeliest tokens. The bounds
//! here hold for every order, every tie-break and every tail. Between them lie tokens of which nothing is said.

use super::Claim;
use super::draw::{Choice, Draw, ROUNDING, Weights};
use crate::core::engine::Param;

pub(super) const FILTERS: [Param; 3] = [Param::TopP, Param::TopK, Param::MinP];
/// One token that the claim cuts would be proof, but a kernel's rare slip is not a wrong setting.
pub(super) const PROVING_CUTS: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct Filters {
    pub top_p: f64,
    /// It is `usize::MAX` when it is off.
    pub top_k: usize,
    pub min_p: f64,
    pub order: FilterOrder,
}

/// Whether the filters see the probabilities that the temperature has made, or the model's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FilterOrder {
    AfterTemperature,
    BeforeTemperature,
    Unknown,
}

/// A draw's weights as listed, and at the temperature in question.
#[derive(Clone, Copy)]
pub(super) struct FilterInput<'d> {
    pub draw: &'d Draw,
    pub listed: &'d Weights,
    pub tempered: &'d Weights,
}

impl Filters {
    pub fn of(claim: &Claim, order: FilterOrder) -> Self {
        let top_k = claim.expected(Param::TopK);
        Self {
            top_p: claim.expected(Param::TopP),
            top_k: if top_k < 1.0 { usize::MAX } else { top_k as usize },
            min_p: claim.expected(Param::MinP),
            order,
        }
    }

    pub fn none(order: FilterOrder) -> Self {
        Self::of(&Claim::default(), order)
    }

    pub fn are_off(&self) -> bool {
        self.top_p >= 1.0 && self.top_k == usize::MAX && self.min_p <= 0.0
    }

    /// Returns how many of the leading choices all filters surely keep.
    pub fn surely_kept(&self, input: FilterInput) -> usize {
        self.views(input).map(|weights| self.kept_at(input.draw, weights)).min().unwrap_or_default()
    }

    /// Returns the filters that each would surely have cut this token.
    pub fn surely_cutting(&self, input: FilterInput, token: &Choice) -> Vec<Param> {
        let cuts =
            |&filter: &Param| self.views(input).all(|weights| self.cuts(filter, input.draw, weights, token));
        FILTERS.into_iter().filter(cuts).collect()
    }

    /// Returns each set of weights that the filters may have seen.
    pub fn views<'d>(&self, input: FilterInput<'d>) -> impl Iterator<Item = &'d Weights> {
        let tempered = (self.order != FilterOrder::BeforeTemperature).then_some(input.tempered);
        tempered.into_iter().chain((self.order != FilterOrder::AfterTemperature).then_some(input.listed))
    }

    fn kept_at(&self, draw: &Draw, weights: &Weights) -> usize {
        let least = draw.best() + self.min_p.ln() * weights.temperature + ROUNDING;
        let survivors = draw
            .choices
            .partition_point(|choice| choice.perhaps_above <= self.top_k && choice.logprob >= least);
        let slack = slack(weights);
        let is_kept = |&(index, choice): &(usize, &Choice)| {
            let own = weights.sums[index + 1] - weights.sums[index];
            let before = weights.of_first(choice.perhaps_above) - own;
            // The nucleus is smallest if the other filters come first, and nothing unlisted survives them.
            let rest = weights.of_first(survivors) - before;
            let is_in_nucleus = self.top_p >= 1.0 || before * slack * (1.0 - self.top_p) < rest * self.top_p;
            // A tie with the last listed token may go on beyond the list.
            is_in_nucleus && choice.perhaps_above < draw.choices.len()
        };
        draw.choices[..survivors].iter().enumerate().take_while(is_kept).count()
    }

    fn cuts(&self, filter: Param, draw: &Draw, weights: &Weights, token: &Choice) -> bool {
        match filter {
            Param::TopK => token.surely_above >= self.top_k,
            Param::MinP => token.logprob + ROUNDING < draw.best() + self.min_p.ln() * weights.temperature,
            _ if self.top_p >= 1.0 => false,
            _ => {
                // The nucleus is largest if it is taken first, and the tail is as heavy as it can be.
                let before = weights.of_first(token.surely_above);
                let rest = weights.total() - before + draw.tail_weight(weights.temperature).1;
                before * (1.0 - self.top_p) > rest * slack(weights) * self.top_p
            }
        }
    }
}

/// Returns the factor by which rounding can have moved the ratio of two weights.
fn slack(weights: &Weights) -> f64 {
    (ROUNDING / weights.temperature).exp()
}
