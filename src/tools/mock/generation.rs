//! A running job. Dropping it, as a client's hang-up does, ends it.

mod sampled;
mod timed;

use sampled::SampledGeneration;
use timed::TimedGeneration;

use super::MockEngine;
use super::job::MockJob;
use super::model::TokenLogprobs;

pub enum Generation<'a> {
    Sampled(SampledGeneration<'a>),
    Timed(TimedGeneration<'a>),
}

/// All that a job has generated so far, and its token counts.
#[derive(Default)]
pub struct GenerationOutput {
    pub choices: Vec<Choice>,
    /// The prompt tokens that were found in the cache.
    pub cached: usize,
    /// The prompt tokens that were added to the cache.
    pub newly_cached: usize,
    pub generated: usize,
    /// The part of `generated` that is reasoning.
    pub reasoning_tokens: usize,
    /// When the first token came. It is set only under `--speed`.
    pub first_token: Option<jiff::Timestamp>,
}

#[derive(Default)]
pub struct Choice {
    pub reasoning: Option<String>,
    pub text: String,
    pub logprobs: Vec<TokenLogprobs>,
    pub finish: Option<FinishReason>,
}

/// What one token, or several, add to a choice.
pub struct OutputDelta {
    pub index: usize,
    pub text: String,
    pub is_reasoning: bool,
    pub logprobs: Option<TokenLogprobs>,
    pub finish: Option<FinishReason>,
}

#[derive(Clone, PartialEq)]
pub enum FinishReason {
    EndToken,
    StopString(String),
    Length,
}

impl<'a> Generation<'a> {
    /// Returns when the prompt has been prefilled.
    pub async fn start(mock: &'a MockEngine, job: &'a MockJob) -> Self {
        let mut generation = match &mock.ranks[job.rank].pacer {
            Some(pacer) => Self::Timed(TimedGeneration::start(pacer, job).await),
            None => Self::Sampled(SampledGeneration::start(mock, job).await),
        };
        if let Some(room) = &job.room {
            room.prefilled(generation.output().cached);
        }
        generation
    }

    /// Waits for the next tokens, and returns `None` once every choice has ended.
    pub async fn next(&mut self) -> Option<OutputDelta> {
        match self {
            Self::Sampled(sampled) => sampled.next().await,
            Self::Timed(timed) => timed.next().await,
        }
    }

    pub fn output(&mut self) -> &mut GenerationOutput {
        match self {
            Self::Sampled(SampledGeneration { output, .. }) | Self::Timed(TimedGeneration { output, .. }) => {
                output
            }
        }
    }
}

impl GenerationOutput {
    /// Returns the only choice of a finished job, on the routes that have no `n`.
    pub fn answer(&self) -> &Choice {
        &self.choices[0]
    }
}
