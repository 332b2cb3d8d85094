//! A fingerprint as the file that `init` saves and `expect.weights` names.

use serde::Deserialize;
use serde_json::json;

use super::{Fingerprint, MAX_NOISE, PROMPTS, Reading, TopTokens};

const FORMAT: u32 = 1;

#[derive(Deserialize)]
struct Envelope {
    weights_format: u32,
}

#[derive(Deserialize)]
struct ReferenceFile {
    noise: f64,
    prompts: Vec<PromptEntry>,
}

#[derive(Deserialize)]
struct PromptEntry {
    prompt: String,
    top: TopTokens,
}

/// Why a text is not a reference.
#[derive(Debug, thiserror::Error)]
pub enum ReferenceError {
    #[error("it is not a fingerprint of weights ({0})")]
    Malformed(#[from] serde_json::Error),
    #[error("its format is {0}, and this release reads only {FORMAT}")]
    UnknownFormat(u32),
    #[error("its noise is {0}, and must be from 0 to {MAX_NOISE}")]
    Noise(f64),
    #[error("it does not have logprobs for the prompts that this release asks")]
    OtherPrompts,
}

impl Fingerprint {
    pub fn from_reference(text: &str) -> Result<Self, ReferenceError> {
        let Envelope { weights_format } = serde_json::from_str(text)?;
        if weights_format != FORMAT {
            return Err(ReferenceError::UnknownFormat(weights_format));
        }
        let ReferenceFile { noise, prompts } = serde_json::from_str(text)?;
        if !(0.0..=MAX_NOISE).contains(&noise) {
            return Err(ReferenceError::Noise(noise));
        }
        let has_our_prompts = prompts.iter().map(|entry| entry.prompt.as_str()).eq(PROMPTS);
        let reading = Reading(prompts.into_iter().map(|entry| entry.top).collect());
        if !has_our_prompts || !reading.is_usable() {
            return Err(ReferenceError::OtherPrompts);
        }
        Ok(Self::of(reading, noise))
    }

    /// Returns the file's text, with a line for each prompt. Its `id` and `served_model` are only for people.
    pub fn to_reference(&self, served_model: &str) -> String {
        let entries = PROMPTS.iter().zip(&self.reading.0);
        let lines = entries.map(|(prompt, top)| format!("    {}", json!({"prompt": prompt, "top": top})));
        format!(
            "{{\n  \"weights_format\": {FORMAT},\n  \"id\": \"{}\",\n  \"served_model\": {},\n  \"noise\": {},\n  \
             \"prompts\": [\n{}\n  ]\n}}\n",
            self.id,
            json!(served_model),
            self.noise,
            Vec::from_iter(lines).join(",\n")
        )
    }
}
