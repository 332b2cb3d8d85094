//! A job whose tokens come when the engine model says. Nothing is sampled: every word is the same.

use super::{Choice, FinishReason, GenerationOutput, OutputDelta};
use crate::tools::mock::job::MockJob;
use crate::tools::mock::pacer::{JobHandle, Pacer};

/// The text of every token.
const WORD: &str = " the";
/// The number of tokens after which an answer ends by itself.
const NATURAL_LENGTH: i64 = 32;

pub struct TimedGeneration<'a> {
    handle: JobHandle<'a>,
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
        let cached = handle.wait_for_more_than(0).await.cached;
        let output = GenerationOutput {
            choices: vec![Choice::default()],
            cached,
            newly_cached: pacer.in_whole_blocks(job.prompt.len()).saturating_sub(cached),
            first_token: Some(jiff::Timestamp::now()),
            ..GenerationOutput::default()
        };
        Self { handle, output, length, finish }
    }

    pub async fn next(&mut self) -> Option<OutputDelta> {
        let before = self.output.generated;
        if before == self.length {
            return None;
        }
        self.output.generated = self.handle.wait_for_more_than(before).await.produced;
        let text = WORD.repeat(self.output.generated - before);
        let choice = &mut self.output.choices[0];
        choice.text += &text;
        choice.finish = (self.output.generated == self.length).then(|| self.finish.clone());
        Some(OutputDelta { index: 0, text, is_reasoning: false, finish: choice.finish.clone() })
    }
}
