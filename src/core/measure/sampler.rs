//! Measures a sampler from its output: did it run with the values that are claimed for it?
//!
//! A measurement has three stages. A few one-token requests show what the engine's logprobs mean (`calibration`).
//! Sampled text then tests the temperature and the filters (`draws`), with the penalties switched off. Greedy text
//! tests the penalties last (`penalties`).

mod calibration;
mod claim;
mod draw;
mod draws;
mod engines;
mod evidence;
mod filters;
mod penalties;
mod request;
mod result;
mod temperature;
#[cfg(test)]
mod tests;
mod verdict;

use std::ops::RangeInclusive;

use calibration::{CalibrationState, Calibrator};
pub use claim::Claim;
use draw::Draw;
use draws::{Draws, HOT};
use engines::SamplerFacts;
use penalties::{CHECK_TOKENS, PENALTIES, PenaltyCheck};
pub use request::SamplerRequest;
use request::Variation;
use result::REPEAT_ALARM_LOG10_ODDS;
pub use result::{
    ALARM_LOG10_ODDS, LogprobsKind, Progress, RankShare, SamplerResult, SamplerVerdict, TemperatureEstimate,
};
use verdict::Observations;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::logprobs::{Completion, Step};
use crate::core::engine::{Engine, Param};

/// The gateway's own measurements read this many output tokens: more than the least only while in doubt.
pub const USUAL_TOKENS: RangeInclusive<u64> = 500..=1500;
/// The lengths of list to ask for, in order. vLLM and the OpenAI API give 20 at most, and some servers fewer.
const TOP_LOGPROBS: [usize; 2] = [20, 5];
/// The first requests are short, so that a gross difference is reported soon.
const FIRST_REQUEST_TOKENS: u64 = 30;
const FIRST_TOKENS: u64 = 90;
const REQUEST_TOKENS: u64 = 64;
/// Hot text soon turns into noise, of which no list says enough, so these requests are very short.
const HOT_REQUESTS: u32 = 4;
const HOT_REQUEST_TOKENS: u64 = 8;
/// The draws end after this many replies that had no usable token.
const MAX_EMPTY_REPLIES: u32 = 3;
/// A reply counts as at least this long against the limit, which bounds the requests to a model that stops early.
const LEAST_REPLY_TOKENS: u64 = 8;
/// Each stage takes its prompts from a range of its own.
const DRAW_PROMPTS: u64 = 100;
const PENALTY_PROMPTS: u64 = 10;

/// One measurement. Its owner sends [`Self::next_request`] and gives the reply to [`Self::add_reply`], until there
/// is no next request. A request that was given up is simply asked for again.
pub struct SamplerMeasurement {
    claim: Claim,
    facts: SamplerFacts,
    limits: RangeInclusive<u64>,
    nonce: u64,
    /// The odds that refute the claim, as a power of ten.
    alarm: f64,
    /// The index in [`TOP_LOGPROBS`].
    list_length: usize,
    stage: Stage,
    /// The number of requests that have had an answer of any kind.
    replies: u64,
    tokens: u64,
    found_after: Option<u64>,
    progress: Vec<Progress>,
}

enum Stage {
    Calibrating(Box<Calibrator>),
    Sampling(Box<Sampling>),
    /// It ended before any draw, for this reason.
    Ended(SamplerVerdict, &'static str),
}

struct Sampling {
    draws: Draws,
    penalties: Vec<PenaltyCheck>,
    /// The tokens that count against the limits.
    spent: u64,
    hot_requests_left: u32,
    empty_replies: u32,
    is_drawing: bool,
}

impl SamplerMeasurement {
    /// It samples at least the first number of `tokens`, and while in doubt goes on to the last. Claimed penalties
    /// take up to 480 more, within that range if it has room. `nonce` varies the prompts and seeds.
    pub fn new(claim: Claim, engine: &Engine, tokens: RangeInclusive<u64>, nonce: u64) -> Self {
        let facts = SamplerFacts::of(engine);
        Self {
            claim,
            facts,
            limits: tokens,
            nonce,
            alarm: ALARM_LOG10_ODDS,
            list_length: 0,
            stage: Stage::Calibrating(Box::new(Calibrator::new(claim, facts))),
            replies: 0,
            tokens: 0,
            found_after: None,
            progress: Vec::new(),
        }
    }

    /// Asks for higher odds before it finds a difference, as befits values that are measured again and again.
    pub fn repeated(self) -> Self {
        Self { alarm: REPEAT_ALARM_LOG10_ODDS, ..self }
    }

    pub fn next_request(&self) -> Option<SamplerRequest> {
        let Variation { max_tokens, prompt_number, overrides, bias } = self.next_variation()?;
        let unknown = Claim::PARAMS.into_iter().filter(|&param| self.claim.value(param).is_none());
        let stand_ins = unknown.map(|param| (param, self.claim.expected(param)));
        Some(SamplerRequest {
            max_tokens,
            prompt: request::prompt(self.nonce.wrapping_add(prompt_number)),
            top_logprobs: TOP_LOGPROBS[self.list_length],
            overrides: stand_ins.chain(overrides).collect(),
            bias,
            // Every engine takes a seed below 2^31.
            seed: (xxh3_64_with_seed(&self.replies.to_le_bytes(), self.nonce) >> 33) as u32,
            needs_seed: self.facts.may_fix_seed,
            other_samplers: self.facts.other_samplers,
        })
    }

    pub fn add_reply(&mut self, reply: Completion) {
        let Some(request) = self.next_request() else { return };
        let generated = reply.generated().min(request.max_tokens);
        let mut output = reply.steps;
        output.truncate(request.max_tokens as usize);
        self.replies += 1;
        match std::mem::replace(&mut self.stage, Stage::Ended(SamplerVerdict::TooLittleEvidence, "")) {
            Stage::Calibrating(calibrator) => {
                self.tokens += output.len() as u64;
                self.stage = self.calibrate(*calibrator, output.into_iter().next());
            }
            Stage::Sampling(mut sampling) => {
                if sampling.is_drawing {
                    sampling.spent += LEAST_REPLY_TOKENS.max(generated);
                    self.add_draws(&mut sampling, &output, request.top_logprobs);
                } else if let Some(check) = sampling.penalties.iter_mut().find(|it| it.variation().is_some())
                {
                    self.tokens += output.len() as u64;
                    check.add(&request.prompt, output);
                }
                self.stage = Stage::Sampling(sampling);
            }
            ended @ Stage::Ended(..) => self.stage = ended,
        }
        self.note_progress();
    }

    /// Notes that the engine found fault with the request, as with a 400.
    pub fn add_refusal(&mut self) {
        self.add_reply(Completion::default());
    }

    /// Notes that the request failed. The next has another seed, since llama.cpp 9222 fails on an output that ends in
    /// half a character, and would do so again.
    pub fn add_failure(&mut self) {
        self.replies += 1;
    }

    /// It may be read at any time.
    pub fn result(&self) -> SamplerResult {
        let counted = SamplerResult {
            verdict: SamplerVerdict::TooLittleEvidence,
            claimed: self.claim,
            tokens: self.tokens,
            found_after: self.found_after,
            logprobs: None,
            temperature: None,
            differing: Vec::new(),
            held: Vec::new(),
            clears: false,
            message: "no token has been sampled yet".into(),
        };
        match &self.stage {
            Stage::Calibrating(_) => counted,
            Stage::Sampling(sampling) => {
                let mut result = sampling.observations(&self.claim).judge(counted);
                if self.claim.temperature.is_none() {
                    result.message += "; that temperature was sent only for the measurement, since the engine's own is unknown";
                }
                result
            }
            Stage::Ended(verdict, reason) => {
                SamplerResult { verdict: *verdict, message: (*reason).into(), ..counted }
            }
        }
    }

    pub fn progress(&self) -> &[Progress] {
        &self.progress
    }

    pub fn rank_shares(&self) -> Vec<RankShare> {
        match &self.stage {
            Stage::Sampling(sampling) => sampling.draws.shares().to_vec(),
            _ => Vec::new(),
        }
    }

    fn next_variation(&self) -> Option<Variation> {
        let no_penalties = request::without(&self.claim, &PENALTIES);
        match &self.stage {
            Stage::Calibrating(calibrator) => {
                let variation = calibrator.variation();
                Some(Variation { overrides: [no_penalties, variation.overrides].concat(), ..variation })
            }
            Stage::Sampling(sampling) if sampling.hot_requests_left > 0 && sampling.is_drawing => {
                Some(Variation {
                    max_tokens: HOT_REQUEST_TOKENS,
                    prompt_number: DRAW_PROMPTS + self.replies,
                    overrides: [no_penalties, vec![(Param::Temperature, HOT)]].concat(),
                    bias: None,
                })
            }
            Stage::Sampling(sampling) if sampling.is_drawing => {
                let usual = if sampling.spent < FIRST_TOKENS { FIRST_REQUEST_TOKENS } else { REQUEST_TOKENS };
                let least = *self.limits.start();
                let end = if sampling.spent < least { least } else { self.last_draw(sampling) };
                Some(Variation {
                    max_tokens: usual.min(end.saturating_sub(sampling.spent)).max(1),
                    prompt_number: DRAW_PROMPTS + self.replies,
                    overrides: no_penalties,
                    bias: None,
                })
            }
            // Greedy text says nothing of the penalties if the temperature or the filters are not obeyed.
            Stage::Sampling(sampling) if !sampling.draws.test.is_refuted() => {
                let variation = sampling.penalties.iter().find_map(PenaltyCheck::variation)?;
                Some(Variation { prompt_number: PENALTY_PROMPTS + variation.prompt_number, ..variation })
            }
            Stage::Sampling(_) | Stage::Ended(..) => None,
        }
    }

    fn last_draw(&self, sampling: &Sampling) -> u64 {
        let reserved = sampling.penalties.len() as u64 * CHECK_TOKENS;
        self.limits.end().saturating_sub(reserved).max(*self.limits.start())
    }

    fn calibrate(&mut self, calibrator: Calibrator, first_token: Option<Step>) -> Stage {
        match calibrator.answer(first_token) {
            CalibrationState::Open(calibrator) => Stage::Calibrating(calibrator),
            CalibrationState::Done(calibration) => {
                let penalties = PenaltyCheck::all_of(&self.claim, calibration.kind);
                let mut draws = Draws::new(&self.claim, calibration, self.facts.filter_order);
                draws.test.alarm = self.alarm;
                Stage::Sampling(Box::new(Sampling {
                    hot_requests_left: if draws.can_heat() { HOT_REQUESTS } else { 0 },
                    draws,
                    penalties,
                    spent: self.tokens,
                    empty_replies: 0,
                    is_drawing: true,
                }))
            }
            CalibrationState::NoLogprobs if self.list_length + 1 < TOP_LOGPROBS.len() => {
                self.list_length += 1;
                Stage::Calibrating(Box::new(Calibrator::new(self.claim, self.facts)))
            }
            CalibrationState::NoLogprobs => {
                Stage::Ended(SamplerVerdict::NotObservable, "the engine gives no top logprobs")
            }
            CalibrationState::Unclear => Stage::Ended(
                SamplerVerdict::TooLittleEvidence,
                "it is unclear whether the engine's logprobs come before or after the temperature",
            ),
        }
    }

    fn add_draws(&mut self, sampling: &mut Sampling, output: &[Step], top_logprobs: usize) {
        for end in 1..=output.len() {
            self.tokens += 1;
            match Draw::last_of(&output[..end], top_logprobs) {
                Some(draw) if sampling.hot_requests_left > 0 => sampling.draws.add_hot(draw),
                Some(draw) => sampling.draws.add(draw),
                None => {}
            }
            if sampling.draws.test.is_refuted() {
                self.found_after.get_or_insert(self.tokens);
            }
        }
        sampling.hot_requests_left = sampling.hot_requests_left.saturating_sub(1);
        sampling.empty_replies += u32::from(output.is_empty());
        let is_enough =
            sampling.spent >= *self.limits.start() && sampling.observations(&self.claim).are_conclusive();
        sampling.is_drawing = !is_enough
            && sampling.spent < self.last_draw(sampling)
            && sampling.empty_replies < MAX_EMPTY_REPLIES;
    }

    fn note_progress(&mut self) {
        let Stage::Sampling(sampling) = &self.stage else { return };
        let mut log10_odds = sampling.draws.test.log10_odds();
        if sampling.observations(&self.claim).differs() {
            self.found_after.get_or_insert(self.tokens);
            log10_odds = log10_odds.max(ALARM_LOG10_ODDS);
        }
        self.progress.push(Progress {
            tokens: self.tokens,
            temperature: sampling.draws.estimate(),
            log10_odds,
        });
    }
}

impl Sampling {
    fn observations<'m>(&'m self, claim: &'m Claim) -> Observations<'m> {
        Observations { claim, draws: &self.draws, penalties: &self.penalties }
    }
}
