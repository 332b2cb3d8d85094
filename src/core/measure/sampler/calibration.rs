//! Finds out what an engine's logprobs mean, from a few one-token requests with the same prompt.
//!
//! A `logit_bias` does not show in raw logprobs. In those that come after the temperature it shows divided by that
//! temperature, so two biases give the temperature that ran, whatever a hop has done to the requests. Where a bias does
//! not show, the logprobs are compared with those of a greedy request, which no engine scales.

use super::draw::Draw;
use super::engines::SamplerFacts;
use super::filters::{FILTERS, FilterInput, Filters};
use super::request::{Variation, switched_off};
use super::{Claim, LogprobsKind};
use crate::core::engine::Param;
use crate::core::measure::logprobs::Step;

/// The first lifts any token to the top. The others serve where a reading is off the list or has underflowed.
const BIASES: [f64; 4] = [35.0, 25.0, 15.0, 45.0];
/// SGLang 1.0.1 takes the logarithm of a 32-bit probability, which loses its precision below this.
const LEAST_LOGPROB: f64 = -80.0;
/// Two requests with one prompt can differ by a batch's noise, so a scale within this ratio is the claimed one.
const SCALE_TOLERANCE: f64 = 1.05;
/// A scale this near to 1 may be none at all.
const UNSCALED_TOLERANCE: f64 = 1.015;
/// A comparison with a greedy request is noisier, and shows scaling only beyond this ratio.
const SLOPE_TOLERANCE: f64 = 1.1;
/// A scale counts as wrong only if it is so on this many prompts.
const ROUNDS: u64 = 3;
/// The same noise can move a filter's edge by this many tokens, or by half of those that it keeps.
const EDGE_TOLERANCE: usize = 2;

/// What the logprobs mean.
#[derive(Clone, Debug)]
pub(super) struct Calibration {
    pub kind: LogprobsKind,
    /// The temperature by which the logprobs have been divided. It is 1 if they have not.
    pub scale: f64,
    /// Whether they were divided by another temperature than the claimed one.
    pub is_scale_wrong: bool,
    /// The filters that visibly did not run as claimed, where the logprobs come after them.
    pub wrong_filters: Vec<Param>,
}

pub(super) struct Calibrator {
    claim: Claim,
    facts: SamplerFacts,
    round: u64,
    /// The scale of each earlier round that gave a wrong one.
    wrong_scales: Vec<f64>,
    /// The first token of this round's prompt, without a bias or a filter.
    plain: Option<Step>,
    next: Question,
}

enum Question {
    Plain,
    /// `token` is the biased token once that has shown, and `reading` is an earlier bias with the gap that it gave.
    Biased {
        index: usize,
        token: Option<String>,
        reading: Option<(f64, f64)>,
    },
    Greedy {
        has_bias_shown: bool,
    },
    TightFilters(Calibration),
    ClaimedFilters(Calibration),
}

pub(super) enum CalibrationState {
    Open(Box<Calibrator>),
    Done(Calibration),
    /// The first request got no logprobs.
    NoLogprobs,
    Unclear,
}

impl Calibrator {
    pub fn new(claim: Claim, facts: SamplerFacts) -> Self {
        Self { claim, facts, round: 0, wrong_scales: Vec::new(), plain: None, next: Question::Plain }
    }

    pub fn variation(&self) -> Variation {
        let mut overrides = switched_off(&FILTERS);
        let mut bias = None;
        match &self.next {
            Question::Plain => {}
            Question::Biased { index, .. } => bias = Some(BIASES[*index]),
            Question::Greedy { .. } => overrides.push((Param::Temperature, 0.0)),
            // A `min_p` would crash SGLang before 1.0.1 under deterministic inference.
            Question::TightFilters(_) => overrides.extend([(Param::TopP, 0.1), (Param::TopK, 2.0)]),
            Question::ClaimedFilters(_) => overrides.clear(),
        }
        Variation { max_tokens: 1, prompt_number: self.round, overrides, bias }
    }

    /// Takes the reply's first token, or `None` if the request was refused or its reply had no logprobs.
    pub fn answer(mut self, step: Option<Step>) -> CalibrationState {
        let question = std::mem::replace(&mut self.next, Question::Plain);
        let Some(plain) = self.plain.clone() else {
            return match step {
                Some(_) => Self { plain: step, ..self }.ask(Question::Biased {
                    index: 0,
                    token: None,
                    reading: None,
                }),
                None if self.round == 0 => CalibrationState::NoLogprobs,
                None => CalibrationState::Unclear,
            };
        };
        match question {
            Question::Plain => CalibrationState::Unclear,
            Question::Biased { index, token, reading } => self.read_bias(&plain, step, index, token, reading),
            Question::Greedy { has_bias_shown } => self.read_slope(&plain, step, has_bias_shown),
            Question::TightFilters(calibration) => match step {
                Some(step) if possible(&step) < possible(&plain).div_ceil(2) => {
                    // Logprobs that come after the filters come after the temperature too, which then was 1.
                    let is_scale_wrong =
                        calibration.is_scale_wrong || calibration.kind == LogprobsKind::AfterPenalties;
                    self.ask(Question::ClaimedFilters(Calibration {
                        kind: LogprobsKind::AfterFilters,
                        is_scale_wrong,
                        ..calibration
                    }))
                }
                _ => CalibrationState::Done(calibration),
            },
            Question::ClaimedFilters(calibration) => {
                let wrong_filters =
                    step.and_then(|step| self.wrong_filters(&plain, &step)).unwrap_or_default();
                CalibrationState::Done(Calibration { wrong_filters, ..calibration })
            }
        }
    }

    fn ask(self, next: Question) -> CalibrationState {
        CalibrationState::Open(Box::new(Self { next, ..self }))
    }

    fn read_bias(
        self,
        plain: &Step,
        step: Option<Step>,
        index: usize,
        token: Option<String>,
        earlier: Option<(f64, f64)>,
    ) -> CalibrationState {
        let newcomer = || {
            let best = &step.as_ref()?.top[0].token;
            plain.top.iter().take(3).all(|listed| listed.token != *best).then(|| best.clone())
        };
        let Some(token) = token.or_else(newcomer) else {
            return self.ask(Question::Greedy { has_bias_shown: false });
        };
        let gap =
            step.and_then(|step| Some(logprob_of(&step, &token)? - logprob_of(&step, &plain.top[0].token)?));
        let reading = gap.map(|gap| (BIASES[index], gap));
        match earlier.zip(reading).map(|(earlier, later)| (later.0 - earlier.0) / (later.1 - earlier.1)) {
            Some(scale) if (0.0..10.0).contains(&scale) => self.found_scale(scale),
            // The token had only changed places with others, as it can where all are about as likely.
            Some(_) => self.ask(Question::Greedy { has_bias_shown: false }),
            None if index + 1 < BIASES.len() => self.ask(Question::Biased {
                index: index + 1,
                token: Some(token),
                reading: earlier.or(reading),
            }),
            None => self.ask(Question::Greedy { has_bias_shown: true }),
        }
    }

    fn read_slope(self, plain: &Step, greedy: Option<Step>, has_bias_shown: bool) -> CalibrationState {
        let claimed = self.claim.expected(Param::Temperature);
        match greedy.and_then(|greedy| slope(plain, &greedy)) {
            Some(slope) if !is_near(slope, 1.0, SLOPE_TOLERANCE) => self.found_scale(slope),
            Some(slope) if self.facts.usually_scales && is_near(slope, claimed, SCALE_TOLERANCE) => {
                self.found_scale(slope)
            }
            Some(_) if !has_bias_shown => {
                let kind =
                    if self.facts.usually_scales { LogprobsKind::AfterPenalties } else { LogprobsKind::Raw };
                CalibrationState::Done(Calibration::unscaled(kind))
            }
            _ => self.next_round(),
        }
    }

    fn found_scale(mut self, mut scale: f64) -> CalibrationState {
        let claimed = self.claim.expected(Param::Temperature);
        // Either the logprobs come before the temperature, or a temperature of 1 ran. The draws will tell.
        if !self.claim.is_greedy()
            && is_near(scale, 1.0, UNSCALED_TOLERANCE)
            && !is_near(claimed, 1.0, UNSCALED_TOLERANCE)
        {
            return self.ask(Question::TightFilters(Calibration::unscaled(LogprobsKind::AfterPenalties)));
        }
        // Under greedy decoding the draws alone decide.
        let is_scale_wrong = !self.claim.is_greedy() && !is_near(scale, claimed, SCALE_TOLERANCE);
        if is_scale_wrong {
            self.wrong_scales.push(scale);
            if (self.wrong_scales.len() as u64) < ROUNDS {
                return self.next_round();
            }
            self.wrong_scales.sort_by(f64::total_cmp);
            scale = self.wrong_scales[self.wrong_scales.len() / 2];
            if !self.wrong_scales.iter().all(|&other| is_near(other, scale, SCALE_TOLERANCE)) {
                return CalibrationState::Unclear;
            }
        }
        let kind = LogprobsKind::AfterTemperature;
        self.ask(Question::TightFilters(Calibration {
            kind,
            scale,
            is_scale_wrong,
            wrong_filters: Vec::new(),
        }))
    }

    fn next_round(self) -> CalibrationState {
        if self.round + 1 == ROUNDS {
            return CalibrationState::Unclear;
        }
        Self { round: self.round + 1, plain: None, ..self }.ask(Question::Plain)
    }

    /// Compares the tokens that the engine has kept with those that the claim would keep.
    fn wrong_filters(&self, plain: &Step, filtered: &Step) -> Option<Vec<Param>> {
        let draw = &Draw::last_of(std::slice::from_ref(plain), plain.top.len().max(2))?;
        let weights = &draw.weights(1.0);
        let input = FilterInput { draw, listed: weights, tempered: weights };
        let filters = Filters::of(&self.claim, self.facts.filter_order);
        let kept = possible(filtered);
        let tolerance = EDGE_TOLERANCE.max(kept / 2);
        if self.claim.is_greedy() {
            None
        } else if kept + tolerance < filters.surely_kept(input) {
            Some(FILTERS.to_vec())
        } else {
            Some(filters.surely_cutting(input, draw.choices.get(kept.checked_sub(tolerance + 1)?)?))
        }
    }
}

impl Calibration {
    fn unscaled(kind: LogprobsKind) -> Self {
        Self { kind, scale: 1.0, is_scale_wrong: false, wrong_filters: Vec::new() }
    }

    /// Returns whether the logprobs come after the temperature.
    pub fn is_scaled(&self) -> bool {
        matches!(self.kind, LogprobsKind::AfterTemperature | LogprobsKind::AfterFilters)
    }

    /// Returns the least and the most that a wrong scale may really be.
    pub fn scale_bounds(&self) -> (f64, f64) {
        (self.scale / SCALE_TOLERANCE, self.scale * SCALE_TOLERANCE)
    }
}

fn is_near(a: f64, b: f64, ratio: f64) -> bool {
    a <= b * ratio && b <= a * ratio
}

/// Returns how many of the listed tokens can be drawn.
fn possible(step: &Step) -> usize {
    step.top.iter().filter(|listed| listed.logprob.is_finite()).count()
}

fn logprob_of(step: &Step, token: &str) -> Option<f64> {
    let mut named = step.top.iter().filter(|listed| listed.token == token);
    let logprob = named.next()?.logprob;
    (logprob > LEAST_LOGPROB && named.next().is_none()).then_some(logprob)
}

/// Returns how many times as far apart the logprobs of `raw` are as those of `scaled`.
fn slope(scaled: &Step, raw: &Step) -> Option<f64> {
    let both = |token: &str| logprob_of(scaled, token).zip(logprob_of(raw, token));
    let pairs: Vec<_> = scaled.top.iter().filter_map(|listed| both(&listed.token)).collect();
    let (first, others) = pairs.split_first()?;
    let (scaled, raw) =
        others.iter().fold((0.0, 0.0), |sums, pair| (sums.0 + first.0 - pair.0, sums.1 + first.1 - pair.1));
    (scaled > 0.0 && raw > 0.0).then(|| raw / scaled)
}
