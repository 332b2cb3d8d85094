//! A job whose tokens come when the engine model says. Nothing is sampled: every word is the same.

use super::{Choice, Finish, Output, Step};
use crate::tools::mock::job::Job;
use crate::tools::mock::pacer::{Pacer, Ticket};

/// One token.
const WORD: &str = " the";
/// Where an answer ends by itself.
const NATURAL_LENGTH: i64 = 32;

pub struct Timed<'a> {
    ticket: Ticket<'a>,
    pub output: Output,
    length: usize,
    finish: Finish,
}

impl<'a> Timed<'a> {
    pub async fn start(pacer: &'a Pacer, job: &Job) -> Self {
        let (params, natural) = (&job.params, NATURAL_LENGTH.max(job.params.min_tokens));
        let is_cut = params.ignore_eos || params.max_tokens <= natural;
        let (length, finish) = if is_cut {
            (params.max_tokens as usize, Finish::Length)
        } else {
            (natural as usize, Finish::EndToken)
        };
        let mut ticket = pacer.submit(job, length, is_cut);
        let cached = ticket.beyond(0).await.cached;
        let output = Output {
            choices: vec![Choice::default()],
            cached,
            newly_cached: pacer.in_whole_blocks(job.prompt.len()).saturating_sub(cached),
            first_token: Some(jiff::Timestamp::now()),
            ..Output::default()
        };
        Self { ticket, output, length, finish }
    }

    pub async fn next(&mut self) -> Option<Step> {
        let before = self.output.generated;
        if before == self.length {
            return None;
        }
        self.output.generated = self.ticket.beyond(before).await.produced;
        let (text, choice) = (WORD.repeat(self.output.generated - before), &mut self.output.choices[0]);
        choice.text += &text;
        choice.finish = (self.output.generated == self.length).then(|| self.finish.clone());
        Some(Step { index: 0, text, is_reasoning: false, finish: choice.finish.clone() })
    }
}
