//! One pass over the prompts, and how far it is from another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{PROMPTS, TOP_LOGPROBS, rounded};
use crate::core::measure::logprobs::{Completion, IMPOSSIBLE};

/// A shorter list says too little.
const MIN_TOKENS: usize = 3;
/// llama.cpp gives no logprobs with a token that is part of a character, so a few prompts may lack them. This is over
/// half, so any two readings have prompts in common.
const MIN_PROMPTS: usize = 12;
const MAX_TOKEN_BYTES: usize = 128;

/// The most likely first tokens for each of [`PROMPTS`], in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading(pub Vec<TopTokens>);

/// Tokens with their logprobs, in falling order. It is empty if the engine gave too few.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<(String, f64)>")]
pub struct TopTokens(Vec<(String, f64)>);

#[derive(Deserialize)]
struct TextCompletion {
    choices: Vec<Choice>,
}

#[derive(Deserialize)]
struct Choice {
    logprobs: Option<ChoiceLogprobs>,
}

#[derive(Deserialize)]
struct ChoiceLogprobs {
    top_logprobs: Vec<BTreeMap<String, Option<f64>>>,
}

impl Reading {
    pub(super) fn is_usable(&self) -> bool {
        self.0.len() == PROMPTS.len() && self.0.iter().filter(|top| !top.is_empty()).count() >= MIN_PROMPTS
    }

    /// Returns the mean difference of the logprobs on each prompt that both have.
    ///
    /// A temperature divides all logits by one number, and says nothing of the weights. So the flatter reading is first
    /// stretched, by one factor for all prompts, until it is as sharp as the other.
    pub(super) fn distances(&self, other: &Self) -> Vec<f64> {
        let both = self.0.iter().zip(&other.0).filter(|(a, b)| !a.is_empty() && !b.is_empty());
        let prompts: Vec<_> = both.map(|(a, b)| a.paired_with(b)).collect();
        let norms = [0, 1]
            .map(|side| prompts.iter().flatten().map(|pair| pair[side] * pair[side]).sum::<f64>().sqrt());
        let [stretch_a, stretch_b] =
            norms.map(|norm| if norm > 0.0 { norms[0].max(norms[1]) / norm } else { 1.0 });
        let distance = |pairs: &Vec<[f64; 2]>| {
            pairs.iter().map(|[a, b]| (a * stretch_a - b * stretch_b).abs()).sum::<f64>() / pairs.len() as f64
        };
        prompts.iter().map(distance).collect()
    }
}

impl TopTokens {
    /// Reads the first token of a reply from `/v1/completions`.
    pub fn parse(body: &[u8]) -> Self {
        // llama.cpp b9222 gives logprobs in chat's form on this route too.
        if let Some(step) = Completion::parse(body).ok().and_then(|reply| reply.steps.into_iter().next()) {
            return Vec::from_iter(step.top.into_iter().map(|it| (it.token, it.logprob))).into();
        }
        let reply = serde_json::from_slice::<TextCompletion>(body).ok();
        let first = reply
            .and_then(|reply| reply.choices.into_iter().next()?.logprobs?.top_logprobs.into_iter().next());
        Vec::from_iter(first.into_iter().flatten().filter_map(|(token, logprob)| Some((token, logprob?))))
            .into()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(token, logprob)| (token.as_str(), *logprob))
    }

    /// Returns both logprobs of each token that is in either list, less that list's mean. A token that a list lacks
    /// counts as its last one, so a swap at the end of the lists is a small difference.
    fn paired_with(&self, other: &Self) -> Vec<[f64; 2]> {
        let length = self.0.len().min(other.0.len());
        let lists = [&self.0[..length], &other.0[..length]];
        let find = |list: &[(String, f64)], token: &str| list.iter().find(|it| it.0 == token).map(|it| it.1);
        let only_in_other = lists[1].iter().filter(|(token, _)| find(lists[0], token).is_none());
        let pairs: Vec<_> = (lists[0].iter().chain(only_in_other))
            .map(|(token, _)| lists.map(|list| find(list, token).unwrap_or(list[length - 1].1)))
            .collect();
        let means = [0, 1].map(|side| pairs.iter().map(|pair| pair[side]).sum::<f64>() / pairs.len() as f64);
        pairs.iter().map(|[a, b]| [a - means[0], b - means[1]]).collect()
    }
}

impl From<Vec<(String, f64)>> for TopTokens {
    fn from(mut given: Vec<(String, f64)>) -> Self {
        given.retain(|(_, logprob)| logprob.abs() < IMPOSSIBLE.abs());
        for (token, logprob) in &mut given {
            token.truncate(token.floor_char_boundary(MAX_TOKEN_BYTES));
            // Adding zero drops the sign of -0, which would change the id.
            *logprob = rounded(*logprob) + 0.0;
        }
        given.sort_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        let mut top: Vec<(String, f64)> = Vec::new();
        for candidate in given {
            // Pieces of different characters may have the same text.
            if top.len() < TOP_LOGPROBS && top.iter().all(|(token, _)| *token != candidate.0) {
                top.push(candidate);
            }
        }
        if top.len() < MIN_TOKENS { Self::default() } else { Self(top) }
    }
}
