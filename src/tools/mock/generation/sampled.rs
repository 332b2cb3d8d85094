//! A job on the toy model: prefill against the cache, then a token at a time, one choice after another.

use std::time::Duration;

use fastrand::Rng;

use super::{Choice, FinishReason, GenerationOutput, OutputDelta};
use crate::tools::mock::job::MockJob;
use crate::tools::mock::model::{GeneratedToken, Sequence};
use crate::tools::mock::rank::Rank;
use crate::tools::mock::{MockEngine, MockKind};

/// How many tokens a thinking answer spends on reasoning.
const REASONING_TOKENS: usize = 4;

pub struct SampledGeneration<'a> {
    mock: &'a MockEngine,
    job: &'a MockJob,
    rank: &'a Rank,
    is_waiting: bool,
    pub output: GenerationOutput,
    /// The choice that is being generated, or `None` between two choices.
    sequence: Option<Sequence<'a>>,
    /// How many bytes of that choice's text have been sent.
    sent_len: usize,
}

impl<'a> SampledGeneration<'a> {
    /// Returns when the prompt has been prefilled.
    pub async fn start(mock: &'a MockEngine, job: &'a MockJob) -> Self {
        let rank = &mock.ranks[job.rank];
        let output = GenerationOutput::default();
        rank.state().counters.waiting_requests += 1;
        let mut sampled = Self { mock, job, rank, is_waiting: true, output, sequence: None, sent_len: 0 };
        let _prefill_guard = rank.prefill.lock().await;
        sampled.admit();
        if let Some(cached) = job.prefill_cached {
            sampled.output.cached = cached;
        } else if let Some(rate) = mock.options.prefill_rate {
            let uncached = job.prompt.len() - sampled.output.cached;
            tokio::time::sleep(Duration::from_secs(uncached as u64) / rate).await;
        }
        sampled
    }

    fn admit(&mut self) {
        let job = self.job;
        let mut state = self.rank.state();
        self.is_waiting = false;
        state.counters.waiting_requests -= 1;
        state.counters.running_requests += 1;
        state.counters.held_tokens += job.prompt.len();
        let mut prefill = || {
            let cached = state.cache.lookup(&job.salt, &job.prompt);
            state.counters.prompt_tokens += job.prompt.len();
            state.counters.cached_tokens += cached;
            (cached, state.cache.store(&job.salt, &job.prompt) - cached)
        };
        // SGLang 1.0 warms the cache before it forks, so even a cold request reports a hit.
        if job.engine == MockKind::Sglang && job.params.n > 1 {
            prefill();
        }
        (self.output.cached, self.output.newly_cached) = prefill();
        // Later choices move the counters, but not the reply's usage.
        for _ in 1..job.params.n {
            prefill();
        }
    }

    pub async fn next(&mut self) -> Option<OutputDelta> {
        let mut sequence = self.sequence.take().or_else(|| self.next_choice())?;
        match self.mock.options.token_ms {
            // Even without a pause the task must yield, so that the connection can notice a hang-up.
            0 => tokio::task::coop::consume_budget().await,
            pause => tokio::time::sleep(Duration::from_millis(pause)).await,
        }
        let step = self.advance(&mut sequence);
        let mut state = self.rank.state();
        state.counters.generated_tokens += 1;
        match step.finish {
            None => {
                self.sequence = Some(sequence);
                return Some(step);
            }
            Some(FinishReason::Length) => state.counters.cut_off += 1,
            Some(_) => state.counters.stopped += 1,
        }
        // The last token was never fed to the model, so there is nothing to cache for it.
        state.cache.store(&self.job.salt, &sequence.tokens[..sequence.tokens.len() - 1]);
        Some(step)
    }

    fn next_choice(&mut self) -> Option<Sequence<'a>> {
        let index = self.output.choices.len() as i64;
        if index == self.job.params.n {
            return None;
        }
        self.output.choices.push(Choice::default());
        self.sent_len = 0;
        let params = &self.job.sampled_with;
        let seed = params.seed.map(|seed| seed.wrapping_add(index) as u64);
        Some(Sequence::new(
            &self.mock.options,
            params,
            &self.job.prompt,
            seed.map_or_else(Rng::new, Rng::with_seed),
        ))
    }

    fn advance(&mut self, sequence: &mut Sequence) -> OutputDelta {
        let params = &self.job.params;
        let index = self.output.choices.len() - 1;
        let GeneratedToken { text: word, logprobs } = sequence.advance();
        let choice = &mut self.output.choices[index];
        choice.logprobs.extend(logprobs.clone());
        let count = sequence.generated as i64;
        self.output.generated += 1;
        choice.finish = match word {
            None => Some(FinishReason::EndToken),
            Some(_) if count == params.max_tokens => Some(FinishReason::Length),
            Some(_) => None,
        };
        let word = word.unwrap_or_default();
        if self.job.is_thinking && sequence.generated <= REASONING_TOKENS {
            self.output.reasoning_tokens += 1;
            choice.reasoning.get_or_insert_default().push_str(&word);
            return OutputDelta {
                index,
                text: word.into(),
                is_reasoning: true,
                logprobs,
                finish: choice.finish.clone(),
            };
        }
        choice.text.push_str(&word);
        let stops = if count > params.min_tokens { params.stop.as_slice() } else { &[] };
        let (length, stop) = sendable_len(&choice.text[self.sent_len..], stops, choice.finish.is_some());
        let text = choice.text[self.sent_len..][..length].to_owned();
        self.sent_len += length;
        if let Some(stop) = stop {
            choice.text.truncate(self.sent_len);
            choice.finish = Some(FinishReason::StopString(stop.clone()));
        }
        OutputDelta { index, text, is_reasoning: false, logprobs, finish: choice.finish.clone() }
    }
}

impl Drop for SampledGeneration<'_> {
    fn drop(&mut self) {
        let counters = &mut self.rank.state().counters;
        if self.is_waiting {
            counters.waiting_requests -= 1;
        } else {
            counters.running_requests -= 1;
            counters.held_tokens -= self.job.prompt.len();
        }
    }
}

/// Returns how many bytes of `pending` may be sent, and the stop string that follows them, if one does.
/// What could still grow into a stop string is held back until the last token.
fn sendable_len<'a>(pending: &str, stops: &'a [String], is_last_token: bool) -> (usize, Option<&'a String>) {
    let found = stops.iter().filter_map(|stop| Some((pending.find(stop)?, Some(stop)))).min();
    let may_grow = |&at: &usize| !is_last_token && stops.iter().any(|stop| stop.starts_with(&pending[at..]));
    found.unwrap_or_else(|| ((0..pending.len()).find(may_grow).unwrap_or(pending.len()), None))
}
