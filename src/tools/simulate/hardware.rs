//! What an engine's steps cost, as roofline terms. Times are in seconds.

use std::time::Duration;

/// The cost model and the limits of one engine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hardware {
    /// The time for scheduling and kernel launches, in every step.
    pub overhead: f64,
    /// The time to read the weights once, which is the least that a step's matrix products take.
    pub weights: f64,
    /// The time of the matrix products for one token.
    pub token: f64,
    /// The time for one prompt token to attend to one before it.
    pub pair: f64,
    /// The time to read one token's keys and values, for a request that decodes.
    pub context: f64,
    /// The time that each request takes to reach the engine's queue.
    pub network: f64,
    /// The time to tokenize one token of prompt.
    pub tokenize: f64,
    /// The time to move one token's keys and values from a prefill worker to a decode worker.
    pub transfer: f64,
    /// The KV memory, which running requests and the prefix cache share.
    pub cache_tokens: u64,
    /// The most tokens in one step: a longer prompt takes several.
    pub step_tokens: u32,
    /// The most requests that run at once.
    pub batch: usize,
}

impl Hardware {
    /// An 8B model in BF16 on one H100.
    pub const H100_8B: Self = Self {
        overhead: 1e-3,
        weights: 5e-3,
        token: 24e-6,
        pair: 1.05e-9,
        context: 47e-9,
        network: 5e-3,
        tokenize: 1e-6,
        // That is 128 KiB at 25 GB a second. The larger model has twice the bytes, and two links.
        transfer: 5e-6,
        cache_tokens: 420_000,
        step_tokens: 8192,
        batch: 512,
    };

    /// A 32B model in BF16 on two H100s.
    pub const H100X2_32B: Self = Self {
        overhead: 2e-3,
        weights: 12e-3,
        token: 53.6e-6,
        pair: 2.1e-9,
        cache_tokens: 300_000,
        ..Self::H100_8B
    };

    /// Returns hardware with the same limits, whose steps take `factor` times as long.
    pub fn slowed(self, factor: f64) -> Self {
        let [overhead, weights, token, pair, context] =
            [self.overhead, self.weights, self.token, self.pair, self.context].map(|time| time * factor);
        Self { overhead, weights, token, pair, context, ..self }
    }

    /// Returns the time from sending a request until it is in the engine's queue.
    pub fn arrival_delay(&self, prompt_tokens: u32) -> Duration {
        Duration::from_secs_f64(self.network + self.tokenize * f64::from(prompt_tokens))
    }

    /// Returns the time of one step of `tokens`, whose prefills attend to `pairs` and whose decodes read `context` tokens.
    pub fn step(&self, tokens: u32, pairs: f64, context: f64) -> f64 {
        let products = self.weights.max(self.token * f64::from(tokens));
        self.overhead + products + self.pair * pairs + self.context * context
    }
}
