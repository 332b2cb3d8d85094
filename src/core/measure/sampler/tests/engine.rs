//! A sampler that draws from logprobs which were captured from real engines.

use serde_json::{Value as Json, json};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::core::engine::{EngineFamily, Param};
use crate::core::measure::logprobs::{Candidate, Completion, Step};
use crate::core::measure::sampler::claim::neutral;
use crate::core::measure::sampler::{Claim, LogprobsKind};

/// A captured list has the likeliest tokens. The rest of its probability goes to this many more.
const TAIL_TOKENS: usize = 150;
/// Logits are logprobs plus this, as in a real model.
const LOGIT_OFFSET: f64 = 15.0;
const BIASED: &str = "biased";

#[derive(Clone)]
pub struct Engine {
    pub family: EngineFamily,
    pub kind: LogprobsKind,
    /// The number of decimals in its logprobs.
    pub decimals: i32,
    pub max_top_logprobs: usize,
    /// It changes each request, as a faulty hop would.
    pub hop: fn(&mut Json),
    /// What runs where a request says nothing.
    pub defaults: Claim,
    /// Each row has the logprobs of one position, the tail included.
    pub positions: Vec<Vec<f64>>,
}

/// The tokens of one position, in falling order of their chances.
pub struct Position {
    family: EngineFamily,
    /// Each token with the logprob that the engine reports for it.
    tokens: Vec<Candidate>,
    /// The weights of the tokens that can be drawn.
    weights: Vec<f64>,
    listed: Vec<Candidate>,
}

impl Engine {
    pub fn new(family: EngineFamily) -> Self {
        let (kind, captured) = match family {
            EngineFamily::Vllm | EngineFamily::Openai => {
                (LogprobsKind::Raw, include_str!("../../../../../tests/captures/logprobs/vllm.txt"))
            }
            EngineFamily::Sglang => (
                LogprobsKind::AfterTemperature,
                include_str!("../../../../../tests/captures/logprobs/sglang.txt"),
            ),
            EngineFamily::LlamaCpp => {
                (LogprobsKind::Raw, include_str!("../../../../../tests/captures/logprobs/llama_cpp.txt"))
            }
        };
        let rows = captured.lines().filter(|line| !line.starts_with('#'));
        let positions =
            rows.map(|row| with_tail(row.split(' ').map(|it| it.parse().unwrap()).collect())).collect();
        Self {
            family,
            kind,
            decimals: 9,
            max_top_logprobs: 20,
            hop: |_| {},
            defaults: Claim::default(),
            positions,
        }
    }

    /// Returns `None` for a refusal.
    pub fn answer(&self, mut body: Json, random: &mut fastrand::Rng) -> Option<Completion> {
        (self.hop)(&mut body);
        let listed = body["top_logprobs"].as_u64().unwrap_or(0) as usize;
        if listed > self.max_top_logprobs {
            return None;
        }
        let sent = |param: Param| param.spellings().find_map(|name| body[name].as_f64());
        let values = Claim::of(|param| sent(param).or(self.defaults.value(param)).or(Some(neutral(param))));
        let bias =
            body["logit_bias"].as_object().map_or(0.0, |bias| bias.values().filter_map(Json::as_f64).sum());
        let mut context = xxh3_64(body["messages"].to_string().as_bytes());
        let mut steps: Vec<Step> = Vec::new();
        for _ in 0..body["max_tokens"].as_u64().unwrap() {
            let step = self.position(context, &values, bias, &steps, listed).draw(random);
            context = xxh3_64_with_seed(step.sampled.token.as_bytes(), context);
            steps.push(step);
        }
        // Going through JSON has the reader tested on each engine's form.
        let entry = |it: &Candidate| json!({"token": it.token, "logprob": it.logprob.max(-9999.0)});
        let content = steps.iter().filter(|_| listed > 0).map(|step| {
            let mut token = entry(&step.sampled);
            token["top_logprobs"] = step.top.iter().map(entry).collect();
            token
        });
        let reply = json!({"choices": [{"logprobs": {"content": content.collect::<Vec<_>>()}}]});
        Some(Completion::parse(reply.to_string().as_bytes()).unwrap())
    }

    pub fn position(
        &self,
        context: u64,
        values: &Claim,
        bias: f64,
        earlier: &[Step],
        listed: usize,
    ) -> Position {
        let raw = &self.positions[context as usize % self.positions.len()];
        // The likely tokens come from few words, so that they recur.
        let name = |rank: usize| {
            format!("word{}", if rank < 60 { (context as usize / 7 + rank * 7) % 60 } else { rank })
        };
        let mut tokens: Vec<_> =
            raw.iter().enumerate().map(|(rank, &logprob)| (name(rank), logprob, 0.0)).collect();
        tokens.push((BIASED.into(), -22.0, 0.0));
        for (token, logprob, logit) in &mut tokens {
            *logit = *logprob + LOGIT_OFFSET + if token == BIASED { bias } else { 0.0 };
            let count = earlier.iter().filter(|step| step.sampled.token == *token).count() as f64;
            if count > 0.0 {
                *logit /= values.expected(Param::RepetitionPenalty);
                *logit -= values.expected(Param::PresencePenalty)
                    + count * values.expected(Param::FrequencyPenalty);
            }
        }
        tokens.sort_by(|a, b| b.2.total_cmp(&a.2));
        let temperature = if values.is_greedy() { 1.0 } else { values.expected(Param::Temperature) };
        let weights_at = |temperature: f64| {
            tokens.iter().map(|it| ((it.2 - tokens[0].2) / temperature).exp()).collect::<Vec<_>>()
        };
        let mut weights = weights_at(temperature);
        let kept = match self.family {
            _ if values.is_greedy() => 1,
            EngineFamily::LlamaCpp => self.kept(&weights_at(1.0), values),
            _ => self.kept(&weights, values),
        };
        let shown =
            if self.kind == LogprobsKind::AfterFilters && !values.is_greedy() { kept } else { tokens.len() };
        let listed_weights =
            if self.kind == LogprobsKind::AfterPenalties { weights_at(1.0) } else { weights.clone() };
        let total: f64 = listed_weights[..shown].iter().sum();
        let reported =
            tokens.into_iter().zip(&listed_weights).enumerate().map(|(rank, ((token, raw, _), weight))| {
                let logprob = match self.kind {
                    LogprobsKind::Raw => raw,
                    _ if rank >= shown => f64::NEG_INFINITY,
                    _ => f64::from(((weight / total) as f32).ln()),
                };
                let unit = 10f64.powi(self.decimals);
                Candidate { token, logprob: (logprob * unit).round() / unit }
            });
        let tokens: Vec<_> = reported.collect();
        let mut top = tokens.clone();
        top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        top.truncate(listed);
        weights.truncate(kept);
        Position { family: self.family, tokens, weights, listed: top }
    }

    /// Applies the filters in the engine's order, and with its way of breaking ties.
    fn kept(&self, weights: &[f64], values: &Claim) -> usize {
        let by_min_p = weights.partition_point(|&weight| weight >= values.expected(Param::MinP));
        let top_k = values.expected(Param::TopK) as usize;
        let by_top_k = match self.family {
            _ if top_k == 0 => weights.len(),
            EngineFamily::Vllm => weights.partition_point(|&weight| weight >= weights[top_k - 1]),
            _ => top_k,
        };
        let before_top_p = match self.family {
            EngineFamily::Vllm => by_top_k.min(by_min_p),
            EngineFamily::Sglang => weights.len(),
            _ => by_top_k,
        };
        let by_top_p =
            count_to(weights, values.expected(Param::TopP) * weights[..before_top_p].iter().sum::<f64>());
        by_min_p.min(by_top_k).min(by_top_p)
    }
}

impl Position {
    /// The step's list is in the engine's own order.
    pub fn draw(&self, random: &mut fastrand::Rng) -> Step {
        let sampled =
            self.tokens[count_to(&self.weights, random.f64() * self.weights.iter().sum::<f64>()) - 1].clone();
        let mut top = self.listed.clone();
        if self.family == EngineFamily::Vllm {
            top.retain(|listed| listed.token != sampled.token);
            top.insert(0, sampled.clone());
            top.truncate(self.listed.len());
        }
        Step { sampled, top }
    }
}

/// Returns how many weights it takes to reach `sum`.
fn count_to(weights: &[f64], mut sum: f64) -> usize {
    let last = weights.iter().position(|weight| {
        sum -= weight;
        sum <= 0.0
    });
    last.map_or(weights.len(), |index| index + 1)
}

/// Adds a tail that falls off steadily, on the steps of a 16-bit logit, so that it ties as real ones do.
fn with_tail(mut logprobs: Vec<f64>) -> Vec<f64> {
    let last = logprobs[logprobs.len() - 1];
    let mass = (1.0 - logprobs.iter().map(|logprob| logprob.exp()).sum::<f64>()).max(1e-9);
    let ratio = mass / (mass + last.exp());
    logprobs.extend((1..=TAIL_TOKENS).map(|rank| last + (rank as f64 * ratio.ln() * 16.0).round() / 16.0));
    let total: f64 = logprobs.iter().map(|logprob| logprob.exp()).sum();
    logprobs.into_iter().map(|logprob| logprob - total.ln()).collect()
}
