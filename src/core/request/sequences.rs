//! Counts the places that a request takes in an engine's batch.

use super::ParsedRequest;
use crate::core::engine::Surface;
use crate::core::sampling::{SamplingPlan, is_batch};
use crate::core::wire::json::Json;

/// A request with more fills any engine alone.
pub const MAX_SEQUENCES: u64 = 4096;

impl ParsedRequest {
    /// Returns its prompts times its samples, or 0 if it is not known to run the model.
    pub fn sequences(&self, sampling: &SamplingPlan) -> u64 {
        let Some(body) = self.body() else { return 0 };
        let longest_list = |names: &[&str]| {
            names.iter().filter_map(|name| body.body.at(name)).map(inputs_in).max().unwrap_or(1)
        };
        let sequences = match self.endpoint.surface {
            Surface::Chat
            | Surface::Completions
            | Surface::Responses
            | Surface::Messages
            | Surface::Generate => {
                let samples = sampling.samples().unwrap_or(1.0) as u64;
                samples.saturating_mul(body.prompts() as u64)
            }
            Surface::Embeddings | Surface::Classify => longest_list(&["input", "text"]),
            Surface::Rerank | Surface::Score => longest_list(&["documents", "text_2", "items"]),
            Surface::Audio => 1,
            Surface::Tokenize
            | Surface::CountTokens
            | Surface::Models
            | Surface::StoredResponse
            | Surface::Feedback
            | Surface::Other => return 0,
        };
        sequences.clamp(1, MAX_SEQUENCES)
    }
}

fn inputs_in(value: Json) -> u64 {
    if is_batch(&value) { value.items().take(MAX_SEQUENCES as usize).count() as u64 } else { 1 }
}
