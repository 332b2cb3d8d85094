//! The odds against a claim, from the tokens that were drawn.
//!
//! Given that a token is one of those that the claim surely keeps, the claim says exactly how likely each of them is.
//! Each alternative bets on its own probabilities against those. Under the claim no bet gains on average, so their
//! weighted mean is an e-process: by Ville's inequality it ever reaches `x` with a probability of at most `1 / x`,
//! however often it is read (Ramdas, Grünwald, Vovk and Shafer, "Game-theoretic statistics and safe anytime-valid
//! inference", 2023).

use std::f64::consts::LN_10;

use super::draw::Choice;
use super::filters::{FilterInput, Filters};

/// What may have run in place of the claim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Alternative {
    /// The claimed temperature, times this.
    Temperature(f64),
    TopP(f64),
    TopK(usize),
    MinP(f64),
    /// This is taken from the logit of each token that the output has had.
    Penalty(f64),
    /// A `top_k` that reaches beyond the listed tokens is missing.
    NoTopK,
    /// Some filter cuts the tokens beyond the listed ones.
    NoTail,
}

/// Each alternative, with its share of the stake.
const ALTERNATIVES: [(Alternative, f64); 29] = [
    (Alternative::Temperature(0.2), 1.0),
    (Alternative::Temperature(0.5), 2.0),
    (Alternative::Temperature(0.7), 8.0),
    (Alternative::Temperature(0.83), 4.0),
    (Alternative::Temperature(0.91), 2.0),
    (Alternative::Temperature(1.1), 2.0),
    (Alternative::Temperature(1.2), 4.0),
    (Alternative::Temperature(1.4), 16.0),
    (Alternative::Temperature(2.0), 2.0),
    (Alternative::Temperature(4.0), 1.0),
    (Alternative::TopP(0.3), 1.0),
    (Alternative::TopP(0.5), 1.0),
    (Alternative::TopP(0.7), 1.0),
    (Alternative::TopP(0.8), 1.0),
    (Alternative::TopP(0.9), 1.0),
    (Alternative::TopP(0.95), 1.0),
    (Alternative::TopK(2), 1.0),
    (Alternative::TopK(5), 1.0),
    (Alternative::TopK(10), 1.0),
    (Alternative::MinP(0.02), 1.0),
    (Alternative::MinP(0.05), 1.0),
    (Alternative::MinP(0.1), 1.0),
    (Alternative::MinP(0.2), 1.0),
    (Alternative::MinP(0.35), 1.0),
    (Alternative::Penalty(-0.6), 1.0),
    (Alternative::Penalty(0.5), 1.0),
    (Alternative::Penalty(1.5), 1.0),
    (Alternative::NoTopK, 1.0),
    (Alternative::NoTail, 1.0),
];
/// An alternative leaves this much weight to what it would cut, so that one token near its edge does not ruin it.
const CUT_WEIGHT: f64 = 0.03;
/// A token this far below the last listed one is deep in the tail.
const DEEP: f64 = 1.0;
/// A `top_k` also keeps the tokens that tie with its last. This allows for them.
const TIES: usize = 1;
/// Alternatives within these odds of the leading one, as a power of ten, explain the draws about as well.
const RIVAL_LOG10_ODDS: f64 = 1.5;

pub(super) struct Evidence {
    /// The logarithm of each alternative's wealth. They start with 1 between them.
    log_wealth: [f64; ALTERNATIVES.len()],
}

impl Evidence {
    pub fn new() -> Self {
        let total: f64 = ALTERNATIVES.iter().map(|(_, share)| share).sum();
        Self { log_wealth: ALTERNATIVES.map(|(_, share)| (share / total).ln()) }
    }

    /// `input` is at the claimed temperature.
    pub fn add(&mut self, input: FilterInput, filters: &Filters) {
        let kept = filters.surely_kept(input);
        for ((alternative, _), log_wealth) in ALTERNATIVES.iter().zip(&mut self.log_wealth) {
            let payoff = match alternative {
                Alternative::NoTopK => deep_tail_payoff(input, filters, kept),
                Alternative::NoTail => missing_tail_payoff(input, filters),
                _ => likelihood_ratio(*alternative, input, filters, kept),
            };
            // A ratio of weights that have underflowed says nothing.
            if let Some(log_payoff) = payoff.map(f64::ln).filter(|log_payoff| log_payoff.is_finite()) {
                *log_wealth += log_payoff;
            }
        }
    }

    pub fn log10_odds(&self) -> f64 {
        let most = self.most();
        (most + self.log_wealth.iter().map(|log_wealth| (log_wealth - most).exp()).sum::<f64>().ln()) / LN_10
    }

    /// Returns the alternatives that explain the draws best, the best first.
    pub fn leaders(&self) -> Vec<Alternative> {
        let least = self.most() - RIVAL_LOG10_ODDS * LN_10;
        let mut leaders: Vec<_> =
            ALTERNATIVES.iter().zip(self.log_wealth).filter(|(_, it)| *it >= least).collect();
        leaders.sort_by(|a, b| b.1.total_cmp(&a.1));
        leaders.into_iter().map(|((alternative, _), _)| *alternative).collect()
    }

    fn most(&self) -> f64 {
        self.log_wealth.into_iter().fold(f64::MIN, f64::max)
    }
}

fn likelihood_ratio(
    alternative: Alternative,
    input: FilterInput,
    filters: &Filters,
    kept: usize,
) -> Option<f64> {
    let FilterInput { draw, tempered, .. } = input;
    let sampled = draw.choices[..kept].get(draw.index?).filter(|sampled| sampled.is_shown)?;
    let filtered = filters.views(input).next()?;
    let total = filtered.total() + draw.likely_tail_weight(filtered.temperature);
    let unless_cut = |is_cut| if is_cut { CUT_WEIGHT } else { 1.0 };
    // This is the factor by which the alternative changes a token's weight.
    let tilt = |choice: &Choice| match alternative {
        Alternative::Temperature(ratio) => {
            draw.weight(choice.logprob, tempered.temperature * ratio / (1.0 - ratio))
        }
        Alternative::TopP(top_p) => unless_cut(filtered.of_first(choice.surely_above) > top_p * total),
        Alternative::TopK(top_k) => unless_cut(choice.surely_above >= top_k),
        Alternative::MinP(min_p) => unless_cut(draw.weight(choice.logprob, filtered.temperature) < min_p),
        Alternative::Penalty(penalty) if choice.is_repeat => (-penalty / tempered.temperature).exp(),
        _ => 1.0,
    };
    let (mut claimed, mut tilted) = (0.0, 0.0);
    for choice in draw.choices[..kept].iter().filter(|choice| choice.is_shown) {
        let weight = draw.weight(choice.logprob, tempered.temperature);
        claimed += weight;
        tilted += weight * tilt(choice);
    }
    Some(tilt(sampled) * claimed / tilted)
}

/// Bets on a token deep in the tail, where the claimed `top_k` leaves only a few.
fn deep_tail_payoff(input: FilterInput, filters: &Filters, kept: usize) -> Option<f64> {
    let FilterInput { draw, tempered, .. } = input;
    let unlisted = filters.top_k.checked_sub(draw.choices.len())?.checked_add(TIES)?;
    let edge = draw.last().logprob - DEEP;
    let at_most = unlisted as f64 * draw.weight(edge, tempered.temperature) / tempered.of_first(kept);
    let tail = draw.likely_tail_weight(tempered.temperature);
    // About half of a tail's weight is deep.
    let expected = tail / 2.0 / (tail + tempered.total());
    let is_deep = draw.sampled.logprob < edge;
    (expected > at_most)
        .then(|| if is_deep { expected / at_most } else { (1.0 - expected) / (1.0 - at_most) })
}

/// Bets against the tail, if the claim cuts none of it.
fn missing_tail_payoff(input: FilterInput, filters: &Filters) -> Option<f64> {
    let FilterInput { draw, tempered, .. } = input;
    let tail = draw.tail_weight(tempered.temperature).0;
    let at_least = tail / (tail + tempered.total());
    let is_in_tail = draw.sampled.logprob <= draw.last().logprob;
    filters
        .are_off()
        .then(|| if is_in_tail { CUT_WEIGHT } else { (1.0 - CUT_WEIGHT * at_least) / (1.0 - at_least) })
}
