//! Tells one model's weights from another's by the top logprobs of the first token on fixed prompts.
//!
//! Each prompt is read twice, alone and in a batch. The distance between those two readings is the backend's noise, and
//! two fingerprints differ if they are further apart than the noisier one explains. The idea is that of "Log Probability
//! Tracking of LLM APIs" (arXiv 2512.03816).

mod reading;
mod reference;
mod result;
#[cfg(test)]
pub mod tests;

use std::fmt::Write;

use serde_json::{Value, json};

pub use self::reading::{Reading, TopTokens};
pub use self::result::{Baseline, WeightsComparison, WeightsResult, WeightsVerdict};
use super::ShortId;

/// Each leaves the next token open, since a token that is certain shows little. A saved reference holds only for
/// these texts.
pub const PROMPTS: [&str; 16] = [
    "The old lighthouse keeper opened the door and saw a",
    "My favourite thing to cook on a rainy day is",
    "In the middle of the nineteenth century, the city of",
    "The main difference between a virus and a",
    "def parse(text):\n    result =",
    "SELECT name, total FROM orders WHERE",
    "Three animals that live in the desert are the",
    "She looked at the letter for a long time, then",
    "The committee decided that the new bridge should be",
    "To prove the theorem, we first show that every",
    "Patients who took the drug reported more",
    "The best way to learn a language is to",
    "Shares of the company fell sharply after its",
    "Here is a list of words that begin with the letter",
    "La semaine prochaine, nous allons visiter le",
    "After the second half began, the visiting team",
];
const TOP_LOGPROBS: usize = 10;
/// Other kernels or hardware move logprobs by less than this, and repeating a request does not show by how much.
const LEAST_LIMIT: f64 = 0.1;
/// The limit grows by this multiple of the noise.
const NOISE_FACTOR: f64 = 1.5;
/// More noise would hide 4-bit weights. Random weights have it, and so do weights that change between the readings.
const MAX_NOISE: f64 = 0.25;

/// What a backend's weights answer to [`PROMPTS`].
#[derive(Clone, Debug, PartialEq)]
pub struct Fingerprint {
    reading: Reading,
    noise: f64,
    id: ShortId,
}

/// Returns the body of the request to `/v1/completions` for one prompt. That route has no chat template, which could
/// hold today's date.
pub fn request(served_model: &str, prompt: &str) -> Value {
    // SGLang, and vLLM under `processed_logprobs`, report logprobs after penalties and the temperature. A greedy request
    // leaves them as they are, even behind a hop that multiplies the temperature.
    json!({
        "model": served_model,
        "prompt": prompt,
        "max_tokens": 1,
        "logprobs": TOP_LOGPROBS,
        "temperature": 0,
        "top_p": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "repetition_penalty": 1,
    })
}

impl Fingerprint {
    /// Returns `None` if a reading has logprobs for too few prompts.
    pub fn new(alone: Reading, in_batch: &Reading) -> Option<Self> {
        if !alone.is_usable() || !in_batch.is_usable() {
            return None;
        }
        // This is a mean where `distance` is a median, so noise on a few prompts raises only the limit.
        let distances = alone.distances(in_batch);
        let noise = rounded(distances.iter().sum::<f64>() / distances.len() as f64);
        Some(Self::of(alone, noise))
    }

    fn of(reading: Reading, noise: f64) -> Self {
        let mut text = String::new();
        for (token, logprob) in reading.0.iter().flat_map(TopTokens::iter) {
            writeln!(text, "{token} {logprob:.3}").ok();
        }
        Self { id: ShortId::of(&text), reading, noise }
    }

    /// Returns a hash of the logprobs, which any noise changes. Weights keep the id of their first fingerprint.
    pub fn id(&self) -> ShortId {
        self.id
    }

    pub fn noise(&self) -> f64 {
        self.noise
    }

    /// Returns whether the fingerprint can show only that weights differ, and never that they are the same.
    pub fn is_too_noisy(&self) -> bool {
        self.noise > MAX_NOISE
    }

    /// Returns the median over the prompts of the mean difference between the two's logprobs, in nats.
    pub fn distance(&self, other: &Self) -> f64 {
        if self.id == other.id {
            return 0.0;
        }
        let mut distances = self.reading.distances(&other.reading);
        distances.sort_by(f64::total_cmp);
        rounded((distances[(distances.len() - 1) / 2] + distances[distances.len() / 2]) / 2.0)
    }

    /// Returns the largest distance between the two that noise could explain.
    pub fn limit(&self, other: &Self) -> f64 {
        rounded(LEAST_LIMIT + NOISE_FACTOR * self.noise.max(other.noise))
    }

    pub fn differs_from(&self, other: &Self) -> bool {
        self.distance(other) > self.limit(other)
    }
}

fn rounded(nats: f64) -> f64 {
    (nats * 1000.0).round() / 1000.0
}
