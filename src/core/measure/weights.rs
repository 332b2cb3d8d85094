//! Tells one model's weights from another's by the top logprobs of the first token on fixed prompts.

mod result;

pub use self::result::{Baseline, WeightsComparison, WeightsResult, WeightsVerdict};
