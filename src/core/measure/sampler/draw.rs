//! One sampled token, beside the tokens that could have been sampled in its place.

use crate::core::measure::logprobs::Step;

/// Logprobs that are this close may have had the other order before they were rounded.
pub(super) const ROUNDING: f64 = 0.02;
/// Rounding can move the sum of the listed probabilities by this much.
const MASS_ROUNDING: f64 = 0.005;
/// A typical unlisted token is this far below the last listed one.
const TAIL_DEPTH: f64 = 1.5;
/// No vocabulary in use is larger.
const MAX_VOCABULARY: f64 = 300_000.0;

pub(super) struct Draw {
    /// The likeliest tokens, in falling order. There is at least one.
    pub choices: Vec<Choice>,
    pub sampled: Choice,
    /// The sampled token's index in `choices`.
    pub index: Option<usize>,
    /// The probability of all other tokens together. It is unknown if the engine lists logits.
    tail_mass: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub logprob: f64,
    /// The number of listed tokens that are surely more likely.
    pub surely_above: usize,
    /// The number of listed tokens that may be at least as likely, this one included.
    pub perhaps_above: usize,
    /// Whether a reply would show this token if it were drawn.
    pub is_shown: bool,
    /// Whether the output has had it before.
    pub is_repeat: bool,
}

/// A draw's choices at one temperature, weighted so that the likeliest has 1.
pub(super) struct Weights {
    pub temperature: f64,
    /// Entry `i` is the weight of the first `i` choices together.
    pub sums: Vec<f64>,
}

impl Draw {
    /// Returns the draw at the end of `output`, or `None` if its logprobs are unusable.
    pub fn last_of(output: &[Step], top_logprobs: usize) -> Option<Self> {
        let (step, earlier) = output.split_last()?;
        let choice = |token: &str, logprob: f64| Choice {
            logprob,
            surely_above: step.top.partition_point(|other| other.logprob > logprob + ROUNDING),
            perhaps_above: step.top.partition_point(|other| other.logprob >= logprob - ROUNDING),
            is_shown: is_shown(token),
            is_repeat: earlier.iter().any(|step| step.sampled.token == token),
        };
        // On vLLM an unlikely sampled token pushes out the last entry, and what we bet on must not depend on the draw.
        let listed = step.top.iter().take(top_logprobs - 1).filter(|listed| listed.logprob.is_finite());
        let choices: Vec<_> = listed.map(|listed| choice(&listed.token, listed.logprob)).collect();
        if choices.is_empty() || !step.sampled.logprob.is_finite() {
            return None;
        }
        let mass: f64 = choices.iter().map(|choice| choice.logprob.exp()).sum();
        Some(Self {
            sampled: choice(&step.sampled.token, step.sampled.logprob),
            index: step.rank().filter(|&index| index < choices.len()),
            tail_mass: (mass < 1.0 + 2.0 * MASS_ROUNDING).then_some((1.0 - mass).max(0.0)),
            choices,
        })
    }

    pub fn best(&self) -> f64 {
        self.choices[0].logprob
    }

    pub fn last(&self) -> &Choice {
        &self.choices[self.choices.len() - 1]
    }

    pub fn weight(&self, logprob: f64, temperature: f64) -> f64 {
        ((logprob - self.best()) / temperature).exp()
    }

    pub fn weights(&self, temperature: f64) -> Weights {
        let mut sums = Vec::with_capacity(self.choices.len() + 1);
        let mut sum = 0.0;
        sums.push(sum);
        for choice in &self.choices {
            sum += self.weight(choice.logprob, temperature);
            sums.push(sum);
        }
        Weights { temperature, sums }
    }

    /// Guesses what the unlisted tokens weigh together. Only bets use it, and a poor guess only makes a poor bet.
    pub fn likely_tail_weight(&self, temperature: f64) -> f64 {
        let typical = self.last().logprob - TAIL_DEPTH;
        self.tail_mass.unwrap_or_default() * (-typical + (typical - self.best()) / temperature).exp()
    }

    /// Returns the least and the most that the unlisted tokens can weigh together.
    pub fn tail_weight(&self, temperature: f64) -> (f64, f64) {
        let Some(mass) = self.tail_mass else { return (0.0, f64::INFINITY) };
        // The extremes are a few tokens as likely as the last listed one, and a whole vocabulary of equal ones.
        let extremes = |mass: f64| {
            let last = self.last().logprob;
            let bunched = mass * (-last + (last - self.best()) / temperature).exp();
            let spread = MAX_VOCABULARY * self.weight((mass / MAX_VOCABULARY).ln().min(last), temperature);
            (bunched.min(spread), bunched.max(spread))
        };
        (extremes((mass - MASS_ROUNDING).max(0.0)).0, extremes(mass + MASS_ROUNDING).1)
    }
}

impl Weights {
    /// Returns the weight of the first `count` choices, or of all if there are fewer.
    pub fn of_first(&self, count: usize) -> f64 {
        self.sums[count.min(self.sums.len() - 1)]
    }

    pub fn total(&self) -> f64 {
        self.of_first(usize::MAX)
    }
}

/// Some servers leave the end token and pieces of a character out of their logprobs. We would see only the draws
/// that went against such a token, so no test counts on it.
pub(super) fn is_shown(token: &str) -> bool {
    let is_special = token.starts_with('<') && token.ends_with('>');
    !token.is_empty() && !is_special && !token.contains('\u{fffd}') && !token.contains("\\x")
}
