//! Works out what the sampler runs for a request: defaults, range checks and the silent rewrites of
//! vLLM 0.35 and SGLang 1.0.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::MockKind::{self, Sglang, Vllm};
use super::fields::RequestFields;
use super::job::MockRoute::{Chat, Completions, Messages, Responses};
use super::refusal::MockRefusal;
use super::tokens::{self, Token};

/// The largest `n`. The engines allow more, but this bounds the memory that one reply takes.
const MAX_CHOICES: i64 = 128;
/// vLLM's default for `--max-logprobs`.
const MAX_LOGPROBS: i64 = 20;
/// The most biased tokens, which bounds the work for each output token.
const MAX_BIASED: usize = 1024;
/// SGLang's scheduler spells "no top_k" this way.
const WHOLE_VOCABULARY: i64 = 1 << 30;

/// The values that the sampler runs with. They serialize to the `params` of a log line.
#[derive(Clone, serde::Serialize)]
pub struct SamplerParams {
    pub temperature: f64,
    pub top_p: f64,
    pub top_k: i64,
    pub min_p: f64,
    pub repetition_penalty: f64,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub seed: Option<i64>,
    pub n: i64,
    pub max_tokens: i64,
    #[serde(skip)]
    pub min_tokens: i64,
    #[serde(skip)]
    pub stop: Vec<String>,
    #[serde(skip)]
    pub ignore_eos: bool,
    #[serde(skip)]
    pub logit_bias: BTreeMap<Token, f64>,
    /// How many of the most likely tokens are listed at each position, if the request wants logprobs.
    #[serde(skip)]
    pub top_logprobs: Option<usize>,
    /// The field that set `max_tokens`, if the request did.
    #[serde(skip)]
    limit_field: Option<&'static str>,
}

impl SamplerParams {
    /// Takes each value from the request, else from the model, else from the engine.
    /// `room` is what the prompt leaves of the context.
    pub fn read(fields: &RequestFields, model: &Value, room: i64) -> Result<Self, MockRefusal> {
        let &RequestFields { engine, route, .. } = fields;
        let from_model = |name: &str| match (engine, route, name) {
            (Sglang, Completions, _) => None,
            (Sglang, _, "presence_penalty" | "frequency_penalty" | "max_new_tokens") => None,
            _ => model[name].as_f64(),
        };
        let float =
            |name, built_in| fields.float(name).map(|sent| sent.or(from_model(name)).unwrap_or(built_in));
        let whole_from_model = |name| from_model(name).map(|value| value as i64);
        let (limit_field, max_tokens) = match (limit(fields)?, route) {
            (Some((field, limit)), _) => (Some(field), limit),
            (None, Messages) => return Err(MockRefusal::field("max_tokens", "Field required")),
            (None, Completions) => (None, 16),
            (None, _) => (None, whole_from_model("max_new_tokens").unwrap_or(room).min(room)),
        };
        Ok(Self {
            temperature: float(
                "temperature",
                if (engine, route) == (Sglang, Responses) { 0.7 } else { 1.0 },
            )?,
            top_p: float("top_p", 1.0)?,
            top_k: fields.integer("top_k")?.or(whole_from_model("top_k")).unwrap_or(engine.pick(0, -1)),
            min_p: float("min_p", 0.0)?,
            repetition_penalty: float("repetition_penalty", 1.0)?,
            presence_penalty: float("presence_penalty", 0.0)?,
            frequency_penalty: float("frequency_penalty", 0.0)?,
            seed: fields.integer("seed")?,
            n: fields.integer("n")?.unwrap_or(1),
            max_tokens,
            min_tokens: fields.integer("min_tokens")?.unwrap_or(0),
            stop: fields.strings(if route == Messages { "stop_sequences" } else { "stop" })?,
            ignore_eos: fields.flag("ignore_eos")?,
            logit_bias: logit_bias(fields)?,
            top_logprobs: top_logprobs(fields)?,
            limit_field,
        })
    }

    /// Refuses or rewrites the values as `engine` does, for a prompt of `prompt` tokens.
    pub fn validate(&mut self, engine: MockKind, prompt: i64, context: i64) -> Result<(), MockRefusal> {
        match engine {
            Vllm => self.validate_as_vllm(prompt, context),
            Sglang => self.validate_as_sglang(prompt, context),
        }
    }

    fn validate_as_vllm(&mut self, prompt: i64, context: i64) -> Result<(), MockRefusal> {
        if prompt >= context {
            let message = format!(
                "This model's maximum context length is {context} tokens. However, your prompt contains at \
                 least {prompt} input tokens, which exceeds this limit even without any output tokens. \
                 Please reduce the length of the input prompt."
            );
            return Err(MockRefusal::Parameter { message, name: "input_tokens", value: prompt.into() });
        }
        if let Some(name) = self.limit_field
            && self.max_tokens > context
        {
            let message = format!(
                "{name}={} cannot be greater than max_model_len={context}. Please request fewer output \
                 tokens.",
                self.max_tokens
            );
            return Err(MockRefusal::Parameter { message, name, value: self.max_tokens.into() });
        }
        self.max_tokens = self.max_tokens.min(context - prompt);
        self.check_ranges(Vllm)?;
        self.seed = self.seed.filter(|&seed| seed != -1);
        if self.temperature > 0.0 {
            self.temperature = self.temperature.max(0.01);
        } else if self.n > 1 {
            return Err(MockRefusal::Range(format!(
                "n must be 1 when using greedy sampling, got {}.",
                self.n
            )));
        } else {
            self.top_p = 1.0;
            self.top_k = 0;
            self.min_p = 0.0;
        }
        Ok(())
    }

    fn validate_as_sglang(&mut self, prompt: i64, context: i64) -> Result<(), MockRefusal> {
        let longest = context - 6;
        let limit = self.max_tokens;
        let total = prompt.saturating_add(limit);
        if prompt > longest {
            return Err(MockRefusal::Range(format!(
                "Input length ({prompt} tokens) exceeds the maximum allowed length ({longest} tokens). This \
                 model's maximum context length is {longest} tokens on this server. Use a shorter input or \
                 enable --allow-auto-truncate."
            )));
        }
        if total > context {
            return Err(MockRefusal::Range(format!(
                "Requested token count exceeds the model's maximum context length. This model's maximum \
                 context length is {context} tokens on this server. You requested a total of {total} tokens: \
                 {prompt} tokens from the input messages and {limit} tokens for the completion. Please \
                 reduce the number of tokens in the input messages or the completion to fit within the limit."
            )));
        }
        // This comes before the range checks, so a greedy request gets away with a top_k of 0.
        if (0.0..1e-6).contains(&self.temperature) {
            self.temperature = 1.0;
            self.top_k = 1;
        }
        if self.top_k == -1 || self.top_k > WHOLE_VOCABULARY {
            self.top_k = WHOLE_VOCABULARY;
        }
        self.check_ranges(Sglang)
    }

    fn check_ranges(&self, engine: MockKind) -> Result<(), MockRefusal> {
        let &Self { temperature, top_p, top_k, min_p, n, max_tokens, min_tokens, .. } = self;
        let repetition = self.repetition_penalty;
        let presence = self.presence_penalty;
        let frequency = self.frequency_penalty;
        let check = |name, value: Value, valid: bool, range: &str| {
            if valid {
                return Ok(());
            }
            let message = format!("{name} must be {range}, got {value}.");
            let named = engine == Vllm && matches!(name, "temperature" | "top_p" | "max_tokens");
            Err(if named {
                MockRefusal::Parameter { message, name, value }
            } else {
                MockRefusal::Range(message)
            })
        };
        check("temperature", json!(temperature), temperature >= 0.0, "non-negative")?;
        check("top_p", json!(top_p), top_p > 0.0 && top_p <= 1.0, "in (0, 1]")?;
        check("min_p", json!(min_p), (0.0..=1.0).contains(&min_p), "in [0, 1]")?;
        check("presence_penalty", json!(presence), presence.abs() <= 2.0, "in [-2, 2]")?;
        check("frequency_penalty", json!(frequency), frequency.abs() <= 2.0, "in [-2, 2]")?;
        check("n", json!(n), (1..=MAX_CHOICES).contains(&n), &format!("in [1, {MAX_CHOICES}]"))?;
        check("max_tokens", json!(max_tokens), max_tokens >= 1, "at least 1")?;
        check("min_tokens", json!(min_tokens), (0..=max_tokens).contains(&min_tokens), "in [0, max_tokens]")?;
        let stops = self.stop.len();
        match engine {
            Vllm => {
                check("temperature", json!(temperature), temperature <= 2.0, "in [0, 2]")?;
                check("top_k", json!(top_k), top_k >= -1, "0 (disable), or at least 1")?;
                check("repetition_penalty", json!(repetition), repetition > 0.0, "greater than zero")?;
                check("stop", json!(""), !self.stop.contains(&String::new()), "free of empty strings")?;
                check("stop", json!(stops), stops <= 4, "at most 4 strings")
            }
            Sglang => {
                check("top_k", json!(top_k), top_k >= 1, "-1 (disable) or at least 1")?;
                let in_range = repetition > 0.0 && repetition <= 2.0;
                check("repetition_penalty", json!(repetition), in_range, "in (0, 2] (1.0 = no penalty)")?;
                check("stop", json!(stops), stops <= 32, "at most 32 strings")
            }
        }
    }
}

/// Returns the field that sets the request's output limit, and that limit.
fn limit(fields: &RequestFields) -> Result<Option<(&'static str, i64)>, MockRefusal> {
    let names: &[_] = match fields.route {
        Chat => &["max_completion_tokens", "max_tokens"],
        Completions | Messages => &["max_tokens"],
        Responses => &["max_output_tokens"],
    };
    for &name in names {
        if let Some(limit) = fields.integer(name)? {
            return Ok(Some((name, limit)));
        }
    }
    Ok(None)
}

fn logit_bias(fields: &RequestFields) -> Result<BTreeMap<Token, f64>, MockRefusal> {
    let sent = fields.by_token("logit_bias")?;
    if sent.len() > MAX_BIASED {
        return Err(MockRefusal::Range(format!("logit_bias must have at most {MAX_BIASED} tokens.")));
    }
    // vLLM 0.35 silently clamps a bias.
    let limit = fields.engine.pick(100.0, 1e30);
    let entry = |(id, bias): (i64, f64)| match Token::try_from(id) {
        Ok(token) if token <= tokens::LAST => Ok((token, bias.clamp(-limit, limit))),
        _ => {
            Err(MockRefusal::Range(format!("logit_bias must have keys in [0, {}], got {id}.", tokens::LAST)))
        }
    };
    sent.into_iter().map(entry).collect()
}

fn top_logprobs(fields: &RequestFields) -> Result<Option<usize>, MockRefusal> {
    let count = if fields.route == Completions {
        fields.integer("logprobs")?
    } else {
        let (is_wanted, count) = (fields.flag("logprobs")?, fields.integer("top_logprobs")?.unwrap_or(0));
        if fields.engine == Vllm && !is_wanted && count != 0 {
            return Err(MockRefusal::field("top_logprobs", "`logprobs` must be set to true"));
        }
        is_wanted.then_some(count)
    };
    let most = fields.engine.pick(MAX_LOGPROBS, tokens::LAST.into());
    match count {
        Some(count) if !(0..=most).contains(&count) => Err(MockRefusal::Range(format!(
            "Requested sample logprobs of {count}, which is not in [0, {most}]."
        ))),
        _ => Ok(count.map(|count| count as usize)),
    }
}
