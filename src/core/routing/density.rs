//! Learns how many tokens a model makes of a byte of prompt, since the gateway has no tokenizer.

use super::fingerprint::BYTES_PER_TOKEN;

/// The density is a moving average over about this many bytes of prompt.
const WINDOW_BYTES: f64 = 4e6;

/// The tokens and the bytes of one model's recent prompts.
#[derive(Clone, Copy)]
pub struct TokenDensity {
    tokens: f64,
    bytes: f64,
}

impl TokenDensity {
    /// The estimate for a model that has not answered yet.
    pub const INITIAL: Self = Self { tokens: 4096.0, bytes: 4096.0 * BYTES_PER_TOKEN as f64 };

    /// Returns the density of one prompt, or `None` if its tokens are mostly not those of its own text,
    /// but the template's or a stored conversation's.
    pub fn of_prompt(tokens: u64, bytes: u64) -> Option<Self> {
        let sample = Self { tokens: tokens as f64, bytes: bytes as f64 };
        let is_plausible = sample.tokens <= sample.bytes && sample.tokens * 64.0 >= sample.bytes;
        (is_plausible && bytes >= 1024).then_some(sample)
    }

    pub fn tokens_per_byte(self) -> f64 {
        self.tokens / self.bytes
    }

    pub fn add(&mut self, sample: Self) {
        let decay = (-sample.bytes / WINDOW_BYTES).exp();
        self.tokens = self.tokens * decay + sample.tokens;
        self.bytes = self.bytes * decay + sample.bytes;
    }
}
