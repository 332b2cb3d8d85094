//! Recovers a default that an engine hides, from logprobs that come after its penalties and its temperature.
//!
//! The same prompt is sent with known values, and then with the value left out. A result is exact or absent: the known
//! values must move the logprobs as they should, and one value must explain the last reply to the precision of floats.

#[cfg(test)]
mod tests;

use serde_json::{Map, Value, json};

use super::logprobs::{Completion, Step};
use crate::core::engine::Param;

/// The error that 32-bit arithmetic may leave in the gap between two logits.
const TOLERANCE: f64 = 4e-5;
/// A default is taken to have at most three decimals. One with more fits no such number, and stays unknown.
const STEPS_PER_UNIT: f64 = 1000.0;
/// A value that is this far from the result must not fit as well.
const RESOLUTION: f64 = 2.5e-4;
/// SGLang 1.0.1 takes the logarithm of a 32-bit probability, which loses its digits below this.
const LOWEST_LOGPROB: f64 = -80.0;
/// Fewer distinct gaps could agree by chance.
const MIN_GAPS: usize = 4;
const TOP_LOGPROBS: u64 = 20;

const CONTROL_TEMPERATURE: f64 = 0.8;
/// A penalty divides a positive logit and multiplies a negative one, so it takes two controls to learn the logit.
const CONTROL_PENALTIES: [f64; 2] = [1.5, 0.8];
/// It is subtracted before the second control scales the logit, which exposes a hop that scales every penalty.
const CONTROL_PRESENCE: f64 = 1.0;
/// Every vocabulary has the tokens from this id on.
const FIRST_FORCED_TOKEN: u32 = 1000;
/// This bias puts a token before all others, and leaves their logprobs above [`LOWEST_LOGPROB`].
const FORCING_BIAS: f64 = 50.0;
/// A choice among this many unlikely tokens is open for any model.
const OPEN_CHOICE: u32 = 64;
const OPEN_CHOICE_STEPS: u64 = 6;

/// One try to recover one default. Its owner sends [`Self::next_request`] and gives the reply to [`Self::add_reply`],
/// until that returns a result. All requests must find the prefix cache in the same state, since a hit changes logits.
#[derive(Clone)]
pub struct DefaultRecovery {
    pub param: Param,
    /// It varies the token whose logit is read, since a logit near 0 shows no penalty.
    pub earlier_tries: u32,
    replies: Vec<Completion>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recovered {
    /// The model sets this value.
    Value(f64),
    /// The neutral value runs. The model may set it, or set nothing.
    Neutral,
    /// The replies fit no one value. Other requests in the batch may have changed the logits, so another try may do.
    Inexact,
    /// The logprobs do not follow the parameter.
    NotObservable,
}

impl DefaultRecovery {
    pub const PARAMS: [Param; 2] = [Param::Temperature, Param::RepetitionPenalty];
    /// The most requests of one try for each of [`Self::PARAMS`].
    pub const MAX_REQUESTS: u64 = 4;

    pub fn new(param: Param, earlier_tries: u32) -> Self {
        Self { param, earlier_tries, replies: Vec::new() }
    }

    /// Returns a chat request without a model.
    pub fn next_request(&self) -> Map<String, Value> {
        // At temperature 0 the logprobs are the model's own, and a hop that scales temperatures cannot change that.
        // With a `top_k` of 1, they would be so at any temperature.
        let mut body = json!({
            "messages": [{"role": "user", "content": "Name any word."}],
            "logprobs": true, "top_logprobs": TOP_LOGPROBS, "max_tokens": 1, "ignore_eos": true,
            "temperature": 0, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1,
        });
        let sent = self.replies.len();
        let force = |tokens: std::ops::Range<u32>| -> Map<String, Value> {
            // Tokens that were never trained may have equal logits, so their biases differ a little.
            let bias = |token| FORCING_BIAS + f64::from(token) / f64::from(OPEN_CHOICE);
            tokens.map(|token| ((FIRST_FORCED_TOKEN + token).to_string(), bias(token).into())).collect()
        };
        if self.param == Param::RepetitionPenalty {
            // The second token repeats the first, and so is the only one that is penalised.
            body["max_tokens"] = 2.into();
            let token = self.earlier_tries % OPEN_CHOICE;
            body["logit_bias"] = force(token..token + 1).into();
        }
        let value = match (self.param, sent) {
            (_, 0) => body[self.param.name()].as_f64(),
            (Param::RepetitionPenalty, 1) => Some(CONTROL_PENALTIES[0]),
            (Param::RepetitionPenalty, 2) => {
                body["presence_penalty"] = CONTROL_PRESENCE.into();
                Some(CONTROL_PENALTIES[1])
            }
            (Param::Temperature, 1) => Some(CONTROL_TEMPERATURE),
            (Param::Temperature, 3) => {
                body["max_tokens"] = OPEN_CHOICE_STEPS.into();
                body["logit_bias"] = force(0..OPEN_CHOICE).into();
                None
            }
            _ => None,
        };
        let Value::Object(mut body) = body else { unreachable!("it was written as an object") };
        match value {
            Some(value) => body.insert(self.param.name().into(), value.into()),
            None => body.remove(self.param.name()),
        };
        body
    }

    /// Returns `None` while it needs another reply.
    pub fn add_reply(&mut self, reply: Completion) -> Option<Recovered> {
        let needed_steps = if self.param == Param::RepetitionPenalty { 2 } else { 1 };
        if reply.steps.len() < needed_steps {
            return Some(Recovered::NotObservable);
        }
        self.replies.push(reply);
        let gaps = Vec::from_iter(self.replies.iter().map(|reply| gaps(&reply.steps[needed_steps - 1])));
        match self.param {
            Param::RepetitionPenalty => repetition_penalty(&gaps),
            _ => temperature(&gaps, self.replies.last()?),
        }
    }
}

/// Returns how far each token after the first is behind it. These do not depend on the unseen rest of the vocabulary.
fn gaps(step: &Step) -> Vec<f64> {
    let logprobs = || step.top.iter().map(|candidate| candidate.logprob);
    let first = logprobs().next().unwrap_or_default();
    logprobs().skip(1).take_while(|&logprob| logprob > LOWEST_LOGPROB).map(|other| first - other).collect()
}

fn temperature(gaps: &[Vec<f64>], last_reply: &Completion) -> Option<Recovered> {
    let [raw, control, later @ ..] = gaps else { return None };
    if !agree(raw, control, |gap| gap * CONTROL_TEMPERATURE) {
        let is_unmoved = agree(raw, control, |gap| gap);
        return Some(if is_unmoved { Recovered::NotObservable } else { Recovered::Inexact });
    }
    let unset = later.first()?;
    let estimate = raw.iter().zip(unset).next_back().map_or(f64::NAN, |(raw, unset)| raw / unset);
    match exactly(estimate, |temperature| agree(raw, unset, |gap| gap * temperature)) {
        // A default of 0 leaves the logprobs as 1 does. One token that was not the most likely rules it out.
        Recovered::Neutral if later.len() == 1 => None,
        Recovered::Neutral if !last_reply.steps.iter().any(is_behind_the_first) => Some(Recovered::Inexact),
        result => Some(result),
    }
}

fn is_behind_the_first(step: &Step) -> bool {
    step.top.first().is_some_and(|first| step.sampled.logprob < first.logprob - TOLERANCE)
}

fn repetition_penalty(gaps: &[Vec<f64>]) -> Option<Recovered> {
    let [plain, first, later @ ..] = gaps else { return None };
    // A penalty on the leading token narrows all gaps alike.
    let fell_by = |penalised: &[f64], fall: f64| agree(plain, penalised, |gap| gap + fall);
    let fall = |penalised: &[f64]| plain.first().zip(penalised.first()).map_or(f64::NAN, |(a, b)| a - b);
    if !fell_by(first, fall(first)) {
        return Some(Recovered::Inexact);
    }
    let second = later.first()?;
    let [strong, weak] = CONTROL_PENALTIES;
    let positive = fall(first) / (1.0 - 1.0 / strong);
    let negative = fall(first) / (1.0 - strong);
    let fits = |logit: &f64| fell_by(second, logit - penalise(logit - CONTROL_PRESENCE, weak));
    let [logit] = Vec::from_iter([positive, negative].into_iter().filter(fits))[..] else {
        let is_unmoved = fell_by(first, 0.0) && fell_by(second, CONTROL_PRESENCE) || fell_by(second, 0.0);
        return Some(if is_unmoved { Recovered::NotObservable } else { Recovered::Inexact });
    };
    let unset = later.get(1)?;
    let ratio = (logit - fall(unset)) / logit;
    let estimate = if logit < 0.0 { ratio } else { 1.0 / ratio };
    Some(exactly(estimate, |penalty| fell_by(unset, logit - penalise(logit, penalty))))
}

fn penalise(logit: f64, penalty: f64) -> f64 {
    if logit < 0.0 { logit * penalty } else { logit / penalty }
}

/// Returns whether `undo` makes each of the `changed` gaps the original one, and there are enough of them to tell.
fn agree(original: &[f64], changed: &[f64], undo: impl Fn(f64) -> f64) -> bool {
    let compared = &original[..original.len().min(changed.len())];
    let distinct = compared.windows(2).filter(|pair| pair[1] - pair[0] > TOLERANCE).count();
    distinct >= MIN_GAPS
        && compared
            .iter()
            .zip(changed)
            .all(|(original, &changed)| (original - undo(changed)).abs() <= TOLERANCE)
}

/// Rounds an estimate, if the rounded value fits and its neighbours do not.
fn exactly(estimate: f64, fits: impl Fn(f64) -> bool) -> Recovered {
    let value = (estimate * STEPS_PER_UNIT).round() / STEPS_PER_UNIT;
    if !(value > 0.0 && fits(value)) || fits(value - RESOLUTION) || fits(value + RESOLUTION) {
        Recovered::Inexact
    } else if value == 1.0 {
        Recovered::Neutral
    } else {
        Recovered::Value(value)
    }
}
