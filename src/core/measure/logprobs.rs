//! The logprobs of a chat completion, in one form for all engines.

use serde::Deserialize;

/// Engines write a number like -9999 for a token that cannot be drawn, since JSON has no infinity.
pub(super) const IMPOSSIBLE: f64 = -9000.0;

/// A token that the engine could have put at one position.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    /// Its text. Pieces of a character may all have the same, so this is a name and not an identity.
    pub token: String,
    /// It is negative infinity if the engine says that the token cannot be drawn.
    pub logprob: f64,
}

/// One position of an output.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub sampled: Candidate,
    /// The most likely tokens, in falling order, with none left out between them. It may lack the sampled one.
    pub top: Vec<Candidate>,
}

/// What a measurement reads from a reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Completion {
    /// It is empty if the reply has no top logprobs.
    pub steps: Vec<Step>,
    /// What its `usage` says.
    pub output_tokens: Option<u64>,
    pub system_fingerprint: Option<String>,
}

#[derive(Deserialize)]
struct ChatCompletion {
    choices: Vec<Choice>,
    usage: Option<Usage>,
    system_fingerprint: Option<String>,
}

#[derive(Deserialize)]
struct Usage {
    completion_tokens: Option<u64>,
}

#[derive(Deserialize)]
struct Choice {
    logprobs: Option<ChoiceLogprobs>,
}

#[derive(Deserialize)]
struct ChoiceLogprobs {
    content: Option<Vec<TokenLogprob>>,
}

#[derive(Deserialize)]
struct TokenLogprob {
    token: String,
    logprob: Option<f64>,
    top_logprobs: Option<Vec<TokenLogprob>>,
}

impl Completion {
    /// Reads the body of a chat completion that was not streamed.
    pub fn parse(body: &[u8]) -> Result<Self, serde_json::Error> {
        let reply: ChatCompletion = serde_json::from_slice(body)?;
        let tokens = reply.choices.into_iter().next().and_then(|choice| choice.logprobs?.content);
        let steps = tokens.into_iter().flatten().map_while(TokenLogprob::into_step).collect();
        let output_tokens = reply.usage.and_then(|usage| usage.completion_tokens);
        Ok(Self { steps, output_tokens, system_fingerprint: reply.system_fingerprint })
    }

    /// Returns the number of tokens that the engine generated. Under speculative decoding, few may have logprobs.
    pub fn generated(&self) -> u64 {
        self.output_tokens.unwrap_or_default().max(self.steps.len() as u64)
    }
}

impl Step {
    /// Takes an engine's list in any order.
    pub fn new(sampled: Candidate, mut top: Vec<Candidate>) -> Self {
        // vLLM 0.35 puts the sampled token first even if it is not among the most likely, which leaves a gap before it.
        if top.len() > 1 && top[0] == sampled && top[1..].iter().all(|other| other.logprob > sampled.logprob)
        {
            top.remove(0);
        }
        top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        Self { sampled, top }
    }

    /// Returns the sampled token's place in `top`.
    pub fn rank(&self) -> Option<usize> {
        self.top.iter().position(|candidate| *candidate == self.sampled)
    }
}

impl TokenLogprob {
    fn into_step(mut self) -> Option<Step> {
        let top = self.top_logprobs.take().filter(|top| !top.is_empty())?;
        Some(Step::new(self.into_candidate(), top.into_iter().map(Self::into_candidate).collect()))
    }

    fn into_candidate(self) -> Candidate {
        let logprob = self.logprob.filter(|&logprob| logprob > IMPOSSIBLE).unwrap_or(f64::NEG_INFINITY);
        Candidate { token: self.token, logprob }
    }
}
