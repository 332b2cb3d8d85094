//! A toy language model. Its words mean nothing, but their logits are spread as a real model's are, and depend
//! on the context and on the weights.

use std::borrow::Cow;

use fastrand::Rng;

use super::MockOptions;
use super::cache::hash;
use super::faults::MockFaults;
use super::params::SamplerParams;
use super::sampler::{self, Draw, NextToken};
use super::tokens::{self, Token};

/// The vocabulary. Each word is exactly one token, so an answer that is sent back in the next turn hits the
/// cache.
const WORDS: [&str; 40] = [
    " the", " old", " dam", " and", " its", " wet", " oak", " let", " one", " eel", " run", " out", " far",
    " low", " sun", " lit", " mud", " but", " two", " men", " saw", " her", " red", " net", " dip", " off",
    " our", " bay", " now", " ice", " may", " ebb", " yet", " few", " can", " row", " all", " day", " for",
    " sea",
];
/// How many tokens the model looks back.
const CONTEXT_WINDOW: usize = 32;
/// The end token is impossible before this many words, and ever more likely afterwards.
const MIN_WORDS: usize = 16;
/// The logit of every other token. It is so low that such a token is left out unless a request biases it.
const RARE_LOGIT: f64 = -12.0;
const END_TEXT: &str = "<|im_end|>";
/// JSON has no infinity, so vLLM 0.35 reports nothing below this.
const LOWEST_LOGPROB: f64 = -9999.0;

/// One answer while it is being generated.
pub struct Sequence<'a> {
    options: &'a MockOptions,
    params: &'a SamplerParams,
    /// The prompt, then the output.
    pub tokens: Vec<Token>,
    pub generated: usize,
    text_len: usize,
    /// The words, then the rare tokens that are biased, then the end token.
    candidates: Vec<NextToken>,
    rng: Rng,
}

pub struct GeneratedToken {
    /// It is `None` for the end token.
    pub text: Option<Cow<'static, str>>,
    pub logprobs: Option<TokenLogprobs>,
}

/// The logprobs at one position of an output.
#[derive(Clone)]
pub struct TokenLogprobs {
    pub sampled: ScoredToken,
    /// The most likely tokens, in falling order.
    pub top: Vec<ScoredToken>,
    pub text_offset: usize,
}

#[derive(Clone)]
pub struct ScoredToken {
    pub text: Cow<'static, str>,
    pub logprob: f32,
}

impl<'a> Sequence<'a> {
    pub fn new(options: &'a MockOptions, params: &'a SamplerParams, prompt: &[Token], rng: Rng) -> Self {
        let words = Vec::from_iter(WORDS.into_iter().flat_map(tokens::encode));
        let is_rare = |token: &&Token| **token != tokens::END && !words.contains(token);
        let all = words.iter().chain(params.logit_bias.keys().filter(is_rare)).chain([&tokens::END]);
        let candidate = |token: &Token| NextToken {
            token: *token,
            logit: RARE_LOGIT,
            in_prompt: prompt.contains(token),
            uses: 0,
        };
        let candidates = all.map(candidate).collect();
        Self { options, params, tokens: prompt.to_vec(), generated: 0, text_len: 0, candidates, rng }
    }

    /// Adds a token.
    pub fn advance(&mut self) -> GeneratedToken {
        let allowed = self.update_logits();
        let draw =
            sampler::draw(self.options.engine, &self.candidates[..allowed], self.params, &mut self.rng);
        let logprobs = self.params.top_logprobs.map(|count| self.logprobs(&draw, count));
        let text = self.text(draw.drawn);
        let drawn = &mut self.candidates[draw.drawn];
        drawn.uses += 1;
        self.generated += 1;
        self.text_len += text.len();
        self.tokens.push(drawn.token);
        GeneratedToken { text: (drawn.token != tokens::END).then_some(text), logprobs }
    }

    /// Sets the logits for the next position, and returns how many of the candidates are allowed there.
    fn update_logits(&mut self) -> usize {
        let MockFaults { weights, weights_error, .. } = self.options.faults;
        let context = hash(weights, &self.tokens[self.tokens.len().saturating_sub(CONTEXT_WINDOW)..]);
        let (mut logits, mut errors) = (Rng::with_seed(context), Rng::with_seed(!context));
        for word in &mut self.candidates[..WORDS.len()] {
            // The logits are exponentially distributed, so a few words are likely and the rest form a long
            // tail.
            word.logit = -1.5 * (1.0 - logits.f64()).ln();
            word.logit += weights_error.map_or(0.0, |size| size * (2.0 * errors.f64() - 1.0));
        }
        let end = self.candidates.len() - 1;
        if self.params.ignore_eos || self.generated < MIN_WORDS.max(self.params.min_tokens as usize) {
            return end;
        }
        self.candidates[end].logit = (self.generated - MIN_WORDS) as f64 / 3.0;
        end + 1
    }

    fn logprobs(&self, Draw { drawn, logprobs }: &Draw, count: usize) -> TokenLogprobs {
        let scored = |index: usize| ScoredToken {
            text: self.text(index),
            logprob: logprobs[index].max(LOWEST_LOGPROB) as f32,
        };
        let mut ranked = Vec::from_iter(0..logprobs.len());
        ranked.sort_by(|&a, &b| logprobs[b].total_cmp(&logprobs[a]));
        let top = ranked.into_iter().take(count).map(scored).collect();
        TokenLogprobs { sampled: scored(*drawn), top, text_offset: self.text_len }
    }

    fn text(&self, candidate: usize) -> Cow<'static, str> {
        match (WORDS.get(candidate), self.candidates[candidate].token) {
            (Some(&word), _) => word.into(),
            (None, tokens::END) => END_TEXT.into(),
            (None, rare) => format!(" t{rare}").into(),
        }
    }
}
