//! Checks the claimed penalties in greedy output, where nothing is left to chance.
//!
//! Raw logprobs do not hold the penalties, so these show in which token wins. Logprobs that come after the penalties
//! are compared with those of the same request without them. The repetition penalty divides a logit, whose size
//! logprobs hide, so of that one only its absence can be seen.

use std::collections::BTreeSet;

use super::draw::{ROUNDING, is_shown};
use super::request::{Variation, switched_off, without};
use super::{Claim, LogprobsKind};
use crate::core::engine::Param;
use crate::core::measure::logprobs::{Candidate, Step};

pub(super) const PENALTIES: [Param; 3] =
    [Param::PresencePenalty, Param::FrequencyPenalty, Param::RepetitionPenalty];
/// The most output tokens that one check takes.
pub(super) const CHECK_TOKENS: u64 = 240;
/// llama.cpp forgets all but the last 64 tokens.
const RAW_REQUEST_TOKENS: u64 = 60;
/// Two outputs can be compared only until they part, which is soon.
const PAIRED_REQUEST_TOKENS: u64 = 20;
/// The likeliest tokens of the models in use have logits of this size or more.
const TYPICAL_LOGIT: f64 = 10.0;
/// A verdict needs this many observations, and a difference needs them on as many different words.
const ENOUGH: usize = 6;
/// A batch's noise can move the mean of a few logprobs by this much.
const NOISE: f64 = 0.1;

/// The check of the repetition penalty, or of the presence and frequency penalties together.
pub(super) struct PenaltyCheck {
    claim: Claim,
    pub params: Vec<Param>,
    is_paired: bool,
    requests: u64,
    /// The output without penalties that waits for its pair.
    control: Option<Vec<Step>>,
    /// The times that a penalty has made another token win.
    upsets: usize,
    /// The times that another token has won than the claim says.
    misses: usize,
    /// The tokens that should have won then, as far as the prompt cannot be the reason.
    overdue: BTreeSet<String>,
    /// Those of them where both the winner and the loser were words.
    misplaced: BTreeSet<String>,
    /// What was taken from a logit: by the claim, and in fact.
    shifts: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PenaltyVerdict {
    Held,
    Missing,
    WrongSize,
    Untested,
}

impl PenaltyCheck {
    pub fn all_of(claim: &Claim, kind: LogprobsKind) -> Vec<Self> {
        let used =
            |group: &[Param]| group.iter().copied().filter(|&param| claim.uses(param)).collect::<Vec<_>>();
        let groups =
            [used(&PENALTIES[..2]), used(&PENALTIES[2..])].into_iter().filter(|group| !group.is_empty());
        let check = |params| Self {
            claim: *claim,
            params,
            is_paired: kind != LogprobsKind::Raw,
            requests: 0,
            control: None,
            upsets: 0,
            misses: 0,
            overdue: BTreeSet::new(),
            misplaced: BTreeSet::new(),
            shifts: Vec::new(),
        };
        groups.map(check).collect()
    }

    /// Returns `None` once the check has ended.
    pub fn variation(&self) -> Option<Variation> {
        let max_tokens = if self.is_paired { PAIRED_REQUEST_TOKENS } else { RAW_REQUEST_TOKENS };
        if self.requests * max_tokens >= CHECK_TOKENS || self.observed() == PenaltyVerdict::Held {
            return None;
        }
        let others: Vec<_> = PENALTIES.into_iter().filter(|param| !self.params.contains(param)).collect();
        let mut overrides = without(&self.claim, &others);
        overrides.extend([(Param::Temperature, 0.0), (Param::TopK, 1.0)]);
        if self.is_paired && self.control.is_none() {
            overrides.extend(switched_off(&self.params));
        }
        let prompt_number = if self.is_paired { self.requests / 2 } else { self.requests };
        Some(Variation { max_tokens, prompt_number, overrides, bias: None })
    }

    /// `output` is empty if the request was refused.
    pub fn add(&mut self, prompt: &str, output: Vec<Step>) {
        self.requests += 1;
        if !self.is_paired {
            (1..=output.len()).for_each(|end| self.add_winner(prompt, &output[..end]));
        } else if let Some(control) = self.control.take() {
            let agree =
                control.iter().zip(&output).take_while(|(a, b)| a.sampled.token == b.sampled.token).count();
            for (index, (plain, penalised)) in control.iter().zip(&output).enumerate().take(agree + 1) {
                self.add_shifts(&output[..index], plain, penalised);
            }
        } else {
            self.control = Some(output);
        }
    }

    /// A check is judged only at its end, since these are not tests that may be read at any time.
    pub fn verdict(&self) -> PenaltyVerdict {
        if self.variation().is_some() { PenaltyVerdict::Untested } else { self.observed() }
    }

    fn observed(&self) -> PenaltyVerdict {
        if self.is_paired {
            return self.judge_shifts();
        }
        let misplaced = self.misplaced.len();
        if self.overdue.len() >= ENOUGH && self.upsets == 0 {
            PenaltyVerdict::Missing
        } else if misplaced >= ENOUGH && misplaced > self.upsets && !self.is_repetition() {
            PenaltyVerdict::WrongSize
        } else if self.upsets >= ENOUGH && (self.is_repetition() || self.misses * 4 < self.upsets) {
            PenaltyVerdict::Held
        } else {
            PenaltyVerdict::Untested
        }
    }

    fn judge_shifts(&self) -> PenaltyVerdict {
        let count = self.shifts.len() as f64;
        let mean = |of: fn(&(f64, f64)) -> f64| self.shifts.iter().map(of).sum::<f64>() / count;
        let (claimed, size) = (mean(|shift| shift.0.abs()), mean(|shift| shift.1.abs()));
        let error = mean(|shift| shift.1 - shift.0).abs();
        if self.shifts.len() < 2 * ENOUGH {
            PenaltyVerdict::Untested
        } else if size < claimed / 20.0 {
            PenaltyVerdict::Missing
        } else if !self.is_repetition() && error > NOISE.max(claimed / 5.0) {
            PenaltyVerdict::WrongSize
        } else if size > NOISE {
            PenaltyVerdict::Held
        } else {
            PenaltyVerdict::Untested
        }
    }

    fn is_repetition(&self) -> bool {
        self.params == [Param::RepetitionPenalty]
    }

    /// Returns what the claim takes from the logit of a token after this output. It is a guess for repetition.
    fn penalty(&self, earlier: &[Step], token: &str) -> f64 {
        let count = earlier.iter().filter(|step| step.sampled.token == token).count() as f64;
        if count == 0.0 {
            0.0
        } else if self.is_repetition() {
            TYPICAL_LOGIT * (1.0 - 1.0 / self.claim.expected(Param::RepetitionPenalty))
        } else {
            self.claim.expected(Param::PresencePenalty) + count * self.claim.expected(Param::FrequencyPenalty)
        }
    }

    fn add_winner(&mut self, prompt: &str, output: &[Step]) {
        let Some((Step { sampled, top }, earlier)) = output.split_last() else { return };
        let score = |candidate: &Candidate| candidate.logprob - self.penalty(earlier, &candidate.token);
        let Some(due) = top.iter().max_by(|a, b| score(a).total_cmp(&score(b))) else { return };
        let is_upset = sampled.logprob + ROUNDING < top[0].logprob;
        // Engines may penalise the prompt too, and its template has short words and marks that we cannot see.
        let is_fresh = |candidate: &Candidate| {
            let word = candidate.token.trim();
            word.len() > 2 && is_shown(word) && !prompt.contains(word)
        };
        if score(sampled) + ROUNDING >= score(due) || self.is_repetition() && is_upset {
            self.upsets += usize::from(is_upset);
            return;
        }
        self.misses += 1;
        if !prompt.contains(due.token.trim()) {
            self.overdue.insert(due.token.clone());
        }
        if is_fresh(sampled) && is_fresh(due) {
            // A word of the template would lose every time, and so must count only once.
            self.misplaced.insert(due.token.clone());
        }
    }

    fn add_shifts(&mut self, earlier: &[Step], plain: &Step, penalised: &Step) {
        let mut shifts = Vec::new();
        for candidate in plain.top.iter().filter(|it| is_shown(&it.token) && it.logprob.is_finite()) {
            let after = penalised.top.iter().find(|it| it.token == candidate.token && it.logprob.is_finite());
            // SGLang's overlapping scheduler may not have counted the latest token yet.
            let is_latest = earlier.last().is_some_and(|step| step.sampled.token == candidate.token);
            if let Some(after) = after.filter(|_| !is_latest) {
                shifts.push((self.penalty(earlier, &candidate.token), candidate.logprob - after.logprob));
            }
        }
        // The tokens without a penalty show what the new normalisation has added to all.
        let mut common: Vec<_> = shifts.iter().filter(|shift| shift.0 == 0.0).map(|shift| shift.1).collect();
        common.sort_by(f64::total_cmp);
        if let Some(common) = common.get(common.len() / 2) {
            self.shifts.extend(
                shifts.iter().filter(|shift| shift.0 != 0.0).map(|shift| (shift.0, shift.1 - common)),
            );
        }
    }
}
