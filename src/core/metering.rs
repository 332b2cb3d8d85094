//! Estimates the tokens of a request whose engine did not report them, as when its client hangs up.
//!
//! The engines could report running counts in every event, or count a prompt afterwards. The first would have each
//! event parsed and rewritten, and the second would keep each prompt in memory until its stream ends. So the gateway
//! learns from the requests that do finish, which costs an open stream two counters.

mod fit;

use std::num::NonZeroUsize;
use std::time::Duration;

use lru::LruCache;

use self::fit::LinearFit;
use crate::core::record::{Estimated, Usage};
use crate::core::response::OutputSize;

/// The most entries in each table. The least recently used one is forgotten.
const MAX_ENTRIES: NonZeroUsize = NonZeroUsize::new(1 << 14).unwrap();
/// What is assumed until requests have finished: the bytes of a token, the tokens that a chat template adds, the
/// prompt tokens that take as long as one output token, and that time in seconds.
const BYTES_PER_TOKEN: f64 = 4.0;
const TEMPLATE_TOKENS: f64 = 16.0;
const TOKENS_PER_STEP: f64 = 250.0;
const STEP_SECONDS: f64 = 0.02;
/// The samples that a fit remembers. An engine's pace changes with its load, and a key's language hardly at all.
const TOKEN_SAMPLES: f64 = 256.0;
const PACE_SAMPLES: f64 = 24.0;
/// How firmly a fit holds to what was assumed, in tokens and in steps.
const TOKEN_STIFFNESS: f64 = 1.0;
const PACE_STIFFNESS: f64 = 0.02;
/// With these inputs, a fit is the mean of its samples, and 64 tokens until there are any.
const MEAN: [f64; 2] = [64.0, 0.0];

/// Learns from finished requests with [`Self::learn`], and fills in the counts of others with [`Self::complete`].
pub struct UsageEstimator {
    /// By [`Work::model`], and by [`Work::caller`]. A key's fits start from its model's.
    tokens: LruCache<u64, TokenFits>,
    /// By [`Work::backend`].
    paces: LruCache<u64, Pace>,
}

/// What a backend was asked to do.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// A hash of the model and the surface.
    pub model: u64,
    /// A hash of those and the key.
    pub caller: u64,
    /// A hash of the model and the backend.
    pub backend: u64,
    pub generates: bool,
    pub size: RequestSize,
    /// The share of the prompt that the backend was believed to hold.
    pub cached_share: f64,
    /// The most tokens in one answer, and in a prompt and its answer together.
    pub output_limit: Option<u64>,
    pub context: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct RequestSize {
    pub prompt_bytes: u64,
    pub sequences: u64,
    /// Whether a stored conversation comes before the prompt, so that its bytes say little of its tokens.
    pub continues: bool,
}

/// What the gateway saw of how far the engine got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    /// The engine refused the request, or never got it.
    Refused,
    /// It gave no first token. Engines count a prompt only with that.
    Unstarted,
    Streamed(OutputSize),
    /// The first answer of a whole reply was this long.
    Answered(OutputSize),
    /// The engine worked for this long, and showed none of its output.
    Unseen {
        time: Duration,
        has_read_prompt: bool,
    },
    /// It has worked for this long, and goes on to an end that the gateway will not see.
    Continuing(Duration),
}

/// How a request that finished went. The times count from its sending.
#[derive(Clone, Copy)]
pub struct Timing {
    pub duration: Duration,
    /// The time of a stream's first output, and its output in all.
    pub stream: Option<(Duration, OutputSize)>,
}

#[derive(Clone, Copy, Default)]
struct TokenFits {
    /// The prompt's tokens, from its bytes and the template.
    prompt: LinearFit,
    /// The cached tokens, from those predicted and the template.
    cached: LinearFit,
    /// The tokens of a prompt that continues a stored conversation, and the cached ones among them. Its bytes are only
    /// the last turn, so these are means.
    continued: LinearFit,
    continued_cached: LinearFit,
    /// A stream's tokens, from its short and its long pieces. A short one has several under speculative decoding, and
    /// where a parser holds text back.
    streamed: LinearFit,
    /// The tokens of an answer.
    answer: LinearFit,
}

#[derive(Clone, Copy, Default)]
struct Pace {
    /// A request's seconds, from its steps of prefill and of decoding.
    seconds: LinearFit,
    reports_cached: bool,
}

impl UsageEstimator {
    pub fn new() -> Self {
        Self { tokens: LruCache::sparse(MAX_ENTRIES), paces: LruCache::sparse(MAX_ENTRIES) }
    }

    /// Learns from a request that has finished. `usage` must be the engine's word.
    pub fn learn(&mut self, work: &Work, usage: Usage, timing: Timing) {
        let Some(prompt) = usage.prompt_tokens.filter(|&tokens| tokens > 0) else { return };
        for entry in [work.model, work.caller] {
            self.tokens.get_or_insert_mut(entry, TokenFits::default).add(work, prompt as f64, usage, timing);
        }
        let pace = self.paces.get_or_insert_mut(work.backend, Pace::default);
        pace.reports_cached = usage.cached_tokens.is_some();
        if work.generates && usage.completion_tokens.is_none() {
            return;
        }
        let prefill = work.prefill_steps(prompt, usage.cached_tokens);
        let steps = usage.completion_tokens.unwrap_or(0) as f64 / work.sequences();
        let mut add = |steps, time: Duration| pace.seconds.add(steps, time.as_secs_f64(), PACE_SAMPLES);
        match timing.stream {
            Some((first_output, _)) if steps > 1.0 => {
                add([prefill, 1.0], first_output);
                add([0.0, steps - 1.0], timing.duration.saturating_sub(first_output));
            }
            _ => add([prefill, steps], timing.duration),
        }
    }

    /// Returns `reported` with an estimate for each count that it lacks. The cached tokens stay unknown on a backend
    /// that does not report them.
    pub fn complete(&self, work: &Work, reported: Usage, extent: Extent) -> Usage {
        if extent == Extent::Refused {
            return Usage::NOTHING;
        }
        let pace = self.paces.peek(&work.backend).copied().unwrap_or_default();
        let mut usage = reported;
        if usage.prompt_tokens.is_none() {
            let mut prompt = self.predict(work, |fits| fits.prompt, work.prompt_inputs());
            if work.size.continues {
                prompt = prompt.max(self.predict(work, |fits| fits.continued, MEAN));
            }
            usage.prompt_tokens =
                Some((prompt.max(1.0).round() as u64).min(work.in_all_sequences(work.context)));
            usage.estimated.prompt = true;
        }
        let prompt = usage.prompt_tokens.unwrap_or(0);
        // A stream's running usage may lack the cached tokens, as that of llama.cpp's `/completion` does.
        if pace.reports_cached && usage.cached_tokens.is_none() {
            let cached = if work.size.continues {
                self.predict(work, |fits| fits.continued_cached, MEAN)
            } else {
                self.predict(work, |fits| fits.cached, work.cached_inputs(prompt as f64))
            };
            usage.cached_tokens = Some((cached.round() as u64).min(prompt.saturating_sub(1)));
            usage.estimated.cached = true;
        }
        let output_in = |time| pace.steps_in(time, work.prefill_steps(prompt, usage.cached_tokens));
        let output = match extent {
            Extent::Streamed(size) => self.predict(work, |fits| fits.streamed, output_inputs(size)),
            Extent::Answered(size) => output_inputs(size).iter().sum::<f64>() * work.sequences(),
            Extent::Unseen { time, has_read_prompt }
                if has_read_prompt || output_in(time) >= work.first_step() =>
            {
                output_in(time).max(1.0) * work.sequences()
            }
            Extent::Continuing(time) => {
                output_in(time).max(self.predict(work, |fits| fits.answer, MEAN)) * work.sequences()
            }
            _ if usage.estimated.prompt => return work.unstarted(),
            _ => 0.0,
        };
        if work.generates && usage.completion_tokens.is_none() {
            let room =
                work.context.map(|context| context.saturating_sub(prompt / work.size.sequences.max(1)));
            let most = work.in_all_sequences(work.output_limit).min(work.in_all_sequences(room));
            usage.completion_tokens = Some((output.round() as u64).min(most));
            usage.estimated.completion = true;
        }
        usage
    }

    fn predict(&self, work: &Work, fit: fn(&TokenFits) -> LinearFit, inputs: [f64; 2]) -> f64 {
        let levels = [work.model, work.caller].into_iter().filter_map(|entry| self.tokens.peek(&entry));
        let [a, b] = levels.fold([1.0; 2], |assumed, fits| fit(fits).solve(assumed, TOKEN_STIFFNESS));
        a * inputs[0] + b * inputs[1]
    }
}

impl Work {
    fn sequences(&self) -> f64 {
        self.size.sequences.max(1) as f64
    }

    fn in_all_sequences(&self, limit: Option<u64>) -> u64 {
        limit.map_or(u64::MAX, |limit| limit.saturating_mul(self.size.sequences.max(1)))
    }

    fn prompt_inputs(&self) -> [f64; 2] {
        [self.size.prompt_bytes as f64 / BYTES_PER_TOKEN, TEMPLATE_TOKENS]
    }

    fn cached_inputs(&self, prompt: f64) -> [f64; 2] {
        [prompt * self.cached_share, TEMPLATE_TOKENS]
    }

    fn prefill_steps(&self, prompt: u64, cached: Option<u64>) -> f64 {
        let cached = cached.map_or(prompt as f64 * self.cached_share, |cached| cached.min(prompt) as f64);
        (prompt as f64 - cached) / TOKENS_PER_STEP
    }

    /// Returns the steps after the prefill from which on the engine counts the prompt.
    fn first_step(&self) -> f64 {
        if self.generates { 1.0 } else { 0.0 }
    }

    fn unstarted(&self) -> Usage {
        Usage {
            completion_tokens: self.generates.then_some(0),
            estimated: Estimated { prompt: true, cached: true, completion: self.generates },
            ..Usage::NOTHING
        }
    }
}

impl TokenFits {
    fn add(&mut self, work: &Work, prompt: f64, usage: Usage, timing: Timing) {
        if work.size.continues {
            self.continued.add(MEAN, prompt, TOKEN_SAMPLES);
            if let Some(cached) = usage.cached_tokens {
                self.continued_cached.add(MEAN, cached as f64, TOKEN_SAMPLES);
            }
        } else {
            self.prompt.add(work.prompt_inputs(), prompt, TOKEN_SAMPLES);
            if let Some(cached) = usage.cached_tokens {
                self.cached.add(work.cached_inputs(prompt), cached as f64, TOKEN_SAMPLES);
            }
        }
        let Some(output) = usage.completion_tokens else { return };
        self.answer.add(MEAN, output as f64 / work.sequences(), TOKEN_SAMPLES);
        if let Some((_, size)) = timing.stream {
            // The token that ends an answer has no text, and a stream that is cut has no such token.
            let with_text = output.saturating_sub(work.size.sequences).max(size.short_pieces.min(output));
            self.streamed.add(output_inputs(size), with_text as f64, TOKEN_SAMPLES);
        }
    }
}

impl Pace {
    /// Returns the steps of decoding that fit into `time` after the prefill. It is negative if the prefill does not.
    fn steps_in(&self, time: Duration, prefill_steps: f64) -> f64 {
        let mean = self.seconds.mean().unwrap_or(STEP_SECONDS);
        let [prefill, decode] = self.seconds.solve([mean; 2], PACE_STIFFNESS);
        (time.as_secs_f64() - prefill * prefill_steps) / if decode > 0.0 { decode } else { mean.max(1e-6) }
    }
}

fn output_inputs(size: OutputSize) -> [f64; 2] {
    [size.short_pieces as f64, size.long_bytes as f64 / BYTES_PER_TOKEN]
}

#[cfg(test)]
mod tests;
