//! A running job. Dropping it, as a client's hang-up does, ends it.

mod sampled;
mod timed;

use sampled::Sampled;
use timed::Timed;

use super::Mock;
use super::job::Job;

pub enum Generation<'a> {
    Sampled(Sampled<'a>),
    Timed(Timed<'a>),
}

#[derive(Default)]
pub struct Output {
    pub choices: Vec<Choice>,
    /// Prompt tokens that were found in the cache, and that were added to it.
    pub cached: usize,
    pub newly_cached: usize,
    pub generated: usize,
    /// The part of `generated` that is reasoning.
    pub reasoned: usize,
    /// Only under `--speed`.
    pub first_token: Option<jiff::Timestamp>,
}

#[derive(Default)]
pub struct Choice {
    pub reasoning: Option<String>,
    pub text: String,
    pub finish: Option<Finish>,
}

/// What one token, or several, add to a choice.
pub struct Step {
    pub index: usize,
    pub text: String,
    pub is_reasoning: bool,
    pub finish: Option<Finish>,
}

#[derive(Clone, PartialEq)]
pub enum Finish {
    EndToken,
    StopString(String),
    Length,
}

impl<'a> Generation<'a> {
    /// Returns when the prompt has been prefilled.
    pub async fn start(mock: &'a Mock, job: &'a Job) -> Self {
        match &mock.ranks[job.rank].pacer {
            Some(pacer) => Self::Timed(Timed::start(pacer, job).await),
            None => Self::Sampled(Sampled::start(mock, job).await),
        }
    }

    pub async fn next(&mut self) -> Option<Step> {
        match self {
            Self::Sampled(sampled) => sampled.next().await,
            Self::Timed(timed) => timed.next().await,
        }
    }

    pub fn output(&mut self) -> &mut Output {
        match self {
            Self::Sampled(Sampled { output, .. }) | Self::Timed(Timed { output, .. }) => output,
        }
    }
}

impl Output {
    /// The only choice of a finished job, on the routes that have no `n`.
    pub fn answer(&self) -> &Choice {
        &self.choices[0]
    }
}
