//! A job whose tokens come when the engine model says, for all its choices side by side. Nothing is sampled:
//! every word is the same.

use super::{Choice, FinishReason, GenerationOutput, OutputDelta};
use crate::tools::mock::job::MockJob;
use crate::tools::mock::pacer::{JobHandle, JobProgress, Pacer};

/// The text of every token.
const WORD: &str = " the";
/// The number of tokens after which an answer ends by itself.
const NATURAL_LENGTH: i64 = 32;

pub struct TimedGeneration<'a> {
    handle: JobHandle<'a>,
    /// The tokens of the prompts that fill whole blocks.
    cacheable: usize,
    choices_per_prompt: usize,
    prefill_cached: Option<usize>,
    pub output: GenerationOutput,
    length: usize,
    finish: FinishReason,
}

impl<'a> TimedGeneration<'a> {
    pub async fn start(pacer: &'a Pacer, job: &MockJob) -> Self {
        let params = &job.params;
        let natural = NATURAL_LENGTH.max(params.min_tokens);
        let ends_at_limit = params.ignore_eos || params.max_tokens <= natural;
        let (length, finish) = if ends_at_limit {
            (params.max_tokens as usize, FinishReason::Length)
        } else {
            (natural as usize, FinishReason::EndToken)
        };
        let mut handle = pacer.submit(job, length, ends_at_limit);
        let has_begun = |all: &[JobProgress]| all.iter().any(|one| one.produced > 0).then_some(all.len());
        let choices = handle.wait_for(has_begun).await.unwrap_or(0);
        let output = GenerationOutput {
            choices: (0..choices).map(|_| Choice::default()).collect(),
            first_token: Some(jiff::Timestamp::now()),
            ..GenerationOutput::default()
        };
        let cacheable = job.prompts().map(|prompt| pacer.in_whole_blocks(prompt.len())).sum();
        let (choices_per_prompt, prefill_cached) = (params.n as usize, job.prefill_cached);
        let mut timed =
            Self { handle, cacheable, choices_per_prompt, prefill_cached, output, length, finish };
        // A stream's opening events may report the cache.
        timed.count_cache().await;
        timed
    }

    pub async fn next(&mut self) -> Option<OutputDelta> {
        let choices = &mut self.output.choices;
        if self.output.generated == choices.len() * self.length {
            self.count_cache().await;
            return None;
        }
        let first_with_news = |all: &[JobProgress]| {
            let unsent =
                |(one, choice): (&JobProgress, &Choice)| one.produced - choice.text.len() / WORD.len();
            all.iter().zip(&*choices).map(unsent).enumerate().find(|&(_, tokens)| tokens > 0)
        };
        let (index, tokens) = self.handle.wait_for(first_with_news).await?;
        self.output.generated += tokens;
        let text = WORD.repeat(tokens);
        let choice = &mut choices[index];
        choice.text += &text;
        choice.finish = (choice.text.len() == self.length * WORD.len()).then(|| self.finish.clone());
        Some(OutputDelta { index, text, is_reasoning: false, logprobs: None, finish: choice.finish.clone() })
    }

    /// Counts what the first choice of each prompt found in the cache. The others are not in a reply's usage.
    async fn count_cache(&mut self) {
        let n = self.choices_per_prompt;
        let cached = |all: &[JobProgress]| Some(all.iter().step_by(n).map(|one| one.cached).sum());
        self.output.cached = self.prefill_cached.or(self.handle.wait_for(cached).await).unwrap_or(0);
        self.output.newly_cached = self.cacheable.saturating_sub(self.output.cached);
    }
}
