//! A job on the toy model: prefill against the cache, then a token at a time, one choice after another.

use std::time::Duration;

use fastrand::Rng;

use super::{Choice, Finish, Output, Step};
use crate::tools::mock::job::Job;
use crate::tools::mock::model::Sequence;
use crate::tools::mock::rank::Rank;
use crate::tools::mock::{Engine, Mock};

/// How many tokens a thinking answer spends on reasoning.
const REASONING: usize = 4;

pub struct Sampled<'a> {
    mock: &'a Mock,
    job: &'a Job,
    rank: &'a Rank,
    is_waiting: bool,
    pub output: Output,
    /// The choice being written; `None` between two.
    sequence: Option<Sequence>,
    /// How much of that choice's text has been handed out.
    released: usize,
}

impl<'a> Sampled<'a> {
    /// Returns when the prompt has been prefilled.
    pub async fn start(mock: &'a Mock, job: &'a Job) -> Self {
        let (rank, output) = (&mock.ranks[job.rank], Output::default());
        rank.state().counters.waiting += 1;
        let mut sampled = Self { mock, job, rank, is_waiting: true, output, sequence: None, released: 0 };
        let _turn = rank.prefill.lock().await;
        sampled.admit();
        if let Some(rate) = mock.options.prefill_rate {
            let uncached = job.prompt.len() - sampled.output.cached;
            tokio::time::sleep(Duration::from_secs(uncached as u64) / rate).await;
        }
        sampled
    }

    fn admit(&mut self) {
        let (job, mut state) = (self.job, self.rank.state());
        self.is_waiting = false;
        state.counters.waiting -= 1;
        state.counters.running += 1;
        state.counters.held += job.prompt.len();
        let mut prefill = || {
            let cached = state.cache.lookup(&job.salt, &job.prompt);
            state.counters.prompt += job.prompt.len();
            state.counters.cached += cached;
            (cached, state.cache.store(&job.salt, &job.prompt) - cached)
        };
        // SGLang 1.0 warms the cache before it forks, so even a cold request reports a hit.
        if job.engine == Engine::Sglang && job.params.n > 1 {
            prefill();
        }
        (self.output.cached, self.output.newly_cached) = prefill();
        // Later choices move the counters, but not the reply's usage.
        for _ in 1..job.params.n {
            prefill();
        }
    }

    pub async fn next(&mut self) -> Option<Step> {
        let mut sequence = self.sequence.take().or_else(|| self.next_choice())?;
        match self.mock.options.token_ms {
            // Still a point at which the connection can notice a hang-up.
            0 => tokio::task::coop::consume_budget().await,
            pause => tokio::time::sleep(Duration::from_millis(pause)).await,
        }
        let step = self.advance(&mut sequence);
        let mut state = self.rank.state();
        state.counters.generated += 1;
        match step.finish {
            None => {
                self.sequence = Some(sequence);
                return Some(step);
            }
            Some(Finish::Length) => state.counters.cut_off += 1,
            Some(_) => state.counters.stopped += 1,
        }
        // The last token was never fed to the model, so there is nothing to cache for it.
        state.cache.store(&self.job.salt, &sequence.tokens[..sequence.tokens.len() - 1]);
        Some(step)
    }

    fn next_choice(&mut self) -> Option<Sequence> {
        let index = self.output.choices.len() as i64;
        if index == self.job.params.n {
            return None;
        }
        self.output.choices.push(Choice::default());
        self.released = 0;
        let seed = self.job.params.seed.map(|seed| seed.wrapping_add(index) as u64);
        Some(Sequence::new(&self.job.prompt, seed.map_or_else(Rng::new, Rng::with_seed)))
    }

    fn advance(&mut self, sequence: &mut Sequence) -> Step {
        let (params, index) = (&self.job.params, self.output.choices.len() - 1);
        let (word, choice) = (sequence.advance(params), &mut self.output.choices[index]);
        let count = sequence.generated as i64;
        self.output.generated += 1;
        choice.finish = match word {
            None => Some(Finish::EndToken),
            Some(_) => (count == params.max_tokens).then_some(Finish::Length),
        };
        let word = word.unwrap_or_default();
        if self.job.thinks && sequence.generated <= REASONING {
            self.output.reasoned += 1;
            choice.reasoning.get_or_insert_default().push_str(word);
            return Step { index, text: word.into(), is_reasoning: true, finish: choice.finish.clone() };
        }
        choice.text.push_str(word);
        let stops = if count > params.min_tokens { params.stop.as_slice() } else { &[] };
        let (length, stop) = releasable(&choice.text[self.released..], stops, choice.finish.is_some());
        let text = choice.text[self.released..][..length].to_owned();
        self.released += length;
        if let Some(stop) = stop {
            choice.text.truncate(self.released);
            choice.finish = Some(Finish::StopString(stop.clone()));
        }
        Step { index, text, is_reasoning: false, finish: choice.finish.clone() }
    }
}

impl Drop for Sampled<'_> {
    fn drop(&mut self) {
        let counters = &mut self.rank.state().counters;
        if self.is_waiting {
            counters.waiting -= 1;
        } else {
            counters.running -= 1;
            counters.held -= self.job.prompt.len();
        }
    }
}

/// How much of `pending` may go out, and the stop string that follows that much, if one does.
/// What could still grow into a stop string is held back until the last token.
fn releasable<'a>(pending: &str, stops: &'a [String], last: bool) -> (usize, Option<&'a String>) {
    let found = stops.iter().filter_map(|stop| Some((pending.find(stop)?, Some(stop)))).min();
    let may_grow = |&at: &usize| !last && stops.iter().any(|stop| stop.starts_with(&pending[at..]));
    found.unwrap_or_else(|| ((0..pending.len()).find(may_grow).unwrap_or(pending.len()), None))
}
