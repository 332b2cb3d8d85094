//! A toy language model behind a real sampler. Its words mean nothing, but every sampling
//! parameter acts on them as it would on a real model's.

use fastrand::Rng;

use super::cache::hash;
use super::params::SamplerParams;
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

/// One answer while it is being generated.
pub struct Sequence {
    /// The prompt, then the output.
    pub tokens: Vec<Token>,
    pub generated: usize,
    words: Vec<VocabularyEntry>,
    rng: Rng,
}

struct VocabularyEntry {
    text: &'static str,
    token: Token,
    in_prompt: bool,
    uses: u32,
}

impl Sequence {
    pub fn new(prompt: &[Token], rng: Rng) -> Self {
        let word = |text, token| VocabularyEntry { text, token, in_prompt: prompt.contains(&token), uses: 0 };
        let words = WORDS.iter().flat_map(|text| tokens::encode(text).map(|token| word(text, token)));
        Self { tokens: prompt.to_vec(), generated: 0, words: words.collect(), rng }
    }

    /// Adds a token and returns its text, or `None` for the end token.
    pub fn advance(&mut self, params: &SamplerParams) -> Option<&'static str> {
        let drawn = sample(self.logits(params), params, &mut self.rng);
        self.generated += 1;
        let Some(word) = self.words.get_mut(drawn) else {
            self.tokens.push(tokens::END);
            return None;
        };
        word.uses += 1;
        self.tokens.push(word.token);
        Some(word.text)
    }

    /// Returns a logit for each word, then one for the end token where it is allowed.
    fn logits(&self, params: &SamplerParams) -> Vec<f64> {
        let mut context =
            Rng::with_seed(hash(0, &self.tokens[self.tokens.len().saturating_sub(CONTEXT_WINDOW)..]));
        let logit = |word: &VocabularyEntry| {
            // The logits are exponentially distributed, so a few words are likely and the rest form a long
            // tail.
            let mut logit = -1.5 * (1.0 - context.f64()).ln();
            if word.in_prompt || word.uses > 0 {
                logit /= params.repetition_penalty;
            }
            logit
                - params.frequency_penalty * f64::from(word.uses)
                - params.presence_penalty * f64::from(word.uses.min(1))
        };
        let may_end = !params.ignore_eos && self.generated >= MIN_WORDS.max(params.min_tokens as usize);
        let end = may_end.then(|| (self.generated - MIN_WORDS) as f64 / 3.0);
        self.words.iter().map(logit).chain(end).collect()
    }
}

/// Draws an index, filtering in vLLM 0.35's order: temperature, min_p, top_k, top_p.
fn sample(logits: Vec<f64>, params: &SamplerParams, rng: &mut Rng) -> usize {
    let mut ranked: Vec<_> = logits.into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (best, highest) = ranked[0];
    if params.temperature == 0.0 {
        return best;
    }
    let mut weights: Vec<f64> = ranked
        .iter()
        .map(|(_, logit)| ((logit - highest) / params.temperature).exp())
        .take_while(|&weight| weight >= params.min_p)
        .take(if params.top_k > 0 { params.top_k as usize } else { usize::MAX })
        .collect();
    let nucleus = params.top_p * weights.iter().sum::<f64>();
    weights.truncate(index_at_mass(&weights, nucleus) + 1);
    ranked[index_at_mass(&weights, rng.f64() * weights.iter().sum::<f64>())].0
}

/// Returns the first index at which the running sum of `weights` reaches `mass`.
fn index_at_mass(weights: &[f64], mass: f64) -> usize {
    let mut sum = 0.0;
    let reached = weights.iter().position(|weight| {
        sum += weight;
        sum >= mass
    });
    reached.unwrap_or(0)
}
