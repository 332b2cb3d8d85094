//! Draws a token from the model's logits, and takes the logprobs where the imitated engine takes them.

use fastrand::Rng;

use super::MockKind::{self, Sglang, Vllm};
use super::params::SamplerParams;
use super::tokens::Token;

/// A token that may come next, with all that the sampler knows of it.
pub struct NextToken {
    pub token: Token,
    /// The model's own logit.
    pub logit: f64,
    pub in_prompt: bool,
    /// How often it is in the output so far.
    pub uses: u32,
}

/// The result of one step. Tokens are named by their index among the candidates.
pub struct Draw {
    pub drawn: usize,
    /// The logprob that the engine would report for each candidate. It is empty if the request wants none.
    pub logprobs: Vec<f64>,
}

pub fn draw(engine: MockKind, candidates: &[NextToken], params: &SamplerParams, rng: &mut Rng) -> Draw {
    let adjusted = Vec::from_iter(candidates.iter().map(|next| adjusted_logit(engine, next, params)));
    let logprobs = match (params.top_logprobs, engine) {
        (None, _) => Vec::new(),
        (_, Vllm) => log_softmax(&Vec::from_iter(candidates.iter().map(|next| next.logit)), 1.0),
        // SGLang 1.0 skips the temperature in a batch that is all greedy.
        (_, Sglang) => log_softmax(&adjusted, if params.top_k == 1 { 1.0 } else { params.temperature }),
    };
    Draw { drawn: sample(engine, adjusted, params, rng), logprobs }
}

/// Applies the bias and the penalties. vLLM 0.35 counts the prompt as repetition, and SGLang 1.0 only the output.
/// They take the three steps in opposite orders.
fn adjusted_logit(engine: MockKind, next: &NextToken, params: &SamplerParams) -> f64 {
    let bias = params.logit_bias.get(&next.token).copied().unwrap_or(0.0);
    let is_repeated = next.uses > 0 || (engine == Vllm && next.in_prompt);
    let scaled = |logit: f64| match (is_repeated, logit > 0.0) {
        (false, _) => logit,
        (true, true) => logit / params.repetition_penalty,
        (true, false) => logit * params.repetition_penalty,
    };
    let subtracted = params.frequency_penalty * f64::from(next.uses)
        + params.presence_penalty * f64::from(next.uses.min(1));
    engine.pick(scaled(next.logit + bias) - subtracted, scaled(next.logit - subtracted) + bias)
}

fn log_softmax(logits: &[f64], temperature: f64) -> Vec<f64> {
    let highest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let scaled = logits.iter().map(|logit| (logit - highest) / temperature);
    let log_total = scaled.clone().map(f64::exp).sum::<f64>().ln();
    scaled.map(|logit| logit - log_total).collect()
}

/// Draws an index. Both engines filter after the temperature. vLLM 0.35 takes top_p of what min_p and top_k have
/// left, and SGLang 1.0 of the whole distribution.
fn sample(engine: MockKind, logits: Vec<f64>, params: &SamplerParams, rng: &mut Rng) -> usize {
    let mut ranked: Vec<_> = logits.into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (best, highest) = ranked[0];
    if params.temperature == 0.0 {
        return best;
    }
    let mut weights =
        Vec::from_iter(ranked.iter().map(|(_, logit)| ((logit - highest) / params.temperature).exp()));
    let whole_mass: f64 = weights.iter().sum();
    weights.retain(|&weight| weight >= params.min_p);
    if params.top_k > 0 {
        weights.truncate(params.top_k as usize);
    }
    let nucleus = params.top_p * engine.pick(weights.iter().sum(), whole_mass);
    weights.truncate(index_at_mass(&weights, nucleus) + 1);
    ranked[index_at_mass(&weights, rng.f64() * weights.iter().sum::<f64>())].0
}

/// Returns the first index at which the running sum of `weights` reaches `mass`, or else the last.
fn index_at_mass(weights: &[f64], mass: f64) -> usize {
    let mut sum = 0.0;
    let reached = weights.iter().position(|weight| {
        sum += weight;
        sum >= mass
    });
    reached.unwrap_or(weights.len().saturating_sub(1))
}
