//! The requests of a measurement: their prompts, and what each changes in the planned body.

use serde_json::{Map, Value as Json, json};

use super::claim::{Claim, neutral};
use crate::core::engine::{Param, Route, Support, Value};

/// An ordinary letter in most vocabularies. Any token would do that is rarely the first of an answer.
const BIASED_TOKEN: u32 = 70;

// Text that a model is sure of proves nothing, so the prompts leave it many choices.
const FORMS: [&str; 4] =
    ["Write a strange story", "Invent a long rumour", "Describe a vivid dream", "Write a rambling letter"];
const CHARACTERS: [&str; 16] = [
    "baker", "pilot", "fox", "ghost", "sailor", "queen", "robot", "tailor", "giant", "nurse", "crow",
    "miner", "clown", "spy", "monk", "child",
];
const THINGS: [&str; 16] = [
    "mirror", "ladder", "violin", "map", "lantern", "coin", "kite", "clock", "letter", "mask", "bell",
    "boat", "key", "seed", "drum", "coat",
];
const PLACES: [&str; 16] = [
    "desert", "harbour", "cellar", "market", "forest", "museum", "swamp", "tower", "station", "cave",
    "garden", "circus", "library", "glacier", "prison", "kitchen",
];

/// One chat completion that a measurement needs.
#[derive(Clone, Debug)]
pub struct SamplerRequest {
    pub max_tokens: u64,
    pub(super) prompt: String,
    pub(super) top_logprobs: usize,
    /// The values that are sent in place of the planned ones. Of two for one parameter, the later wins.
    pub(super) overrides: Vec<(Param, f64)>,
    pub(super) bias: Option<f64>,
    pub(super) seed: u32,
    /// Whether to send the seed even if the planned request has none.
    pub(super) needs_seed: bool,
    pub(super) other_samplers: &'static [(&'static str, f64)],
}

/// What one stage of a measurement asks of its next request.
#[derive(Clone, Debug, Default)]
pub(super) struct Variation {
    pub max_tokens: u64,
    /// Requests with the same number have the same prompt.
    pub prompt_number: u64,
    pub overrides: Vec<(Param, f64)>,
    pub bias: Option<f64>,
}

impl SamplerRequest {
    /// Returns the body to send. `planned` is a chat request with the model and the claimed values, as the engine
    /// would get it from a client. This replaces its messages, its limit and whatever the measurement must vary.
    pub fn body(&self, planned: &Map<String, Json>, route: &Route) -> Json {
        let mut body = planned.clone();
        body.insert("messages".into(), json!([{"role": "user", "content": self.prompt}]));
        body.insert("stream".into(), false.into());
        body.shift_remove("stream_options");
        body.insert("logprobs".into(), true.into());
        body.insert("top_logprobs".into(), self.top_logprobs.into());
        set(&mut body, route, Param::MaxTokens, Some(self.max_tokens.into()));
        for &(param, value) in &self.overrides {
            let value = match param {
                Param::TopK if value == 0.0 => route.fields[param]
                    .written_off()
                    .as_ref()
                    .and_then(Value::number)
                    .map(|off| json!(off as i64)),
                Param::TopK => Some(json!(value as i64)),
                _ => Some(json!(value)),
            };
            set(&mut body, route, param, value);
        }
        body.extend(self.other_samplers.iter().map(|&(name, off)| (name.into(), off.into())));
        if let Some(bias) = self.bias {
            set(&mut body, route, Param::LogitBias, Some(json!({BIASED_TOKEN.to_string(): bias})));
        }
        // One seed for all requests would give them the same random numbers, and the draws would not be independent.
        let seed = &route.fields[Param::Seed];
        if self.needs_seed || seed.has_builtin() || seed.names.iter().any(|name| body.contains_key(name)) {
            set(&mut body, route, Param::Seed, Some(self.seed.into()));
        }
        body.into()
    }
}

/// Replaces a parameter in all its spellings. It adds none that the engine may refuse as unknown.
fn set(body: &mut Map<String, Json>, route: &Route, param: Param, value: Option<Json>) {
    let field = &route.fields[param];
    let was_there = field.names.iter().filter_map(|name| body.shift_remove(name)).count() > 0;
    if let Some(value) = value
        && (was_there || field.support == Support::Honoured)
    {
        body.insert(field.written_as().into(), value);
    }
}

/// Returns the overrides that switch these parameters off.
pub(super) fn switched_off(params: &[Param]) -> Vec<(Param, f64)> {
    params.iter().map(|&param| (param, neutral(param))).collect()
}

/// Returns the overrides that switch off those of these parameters that the claim uses.
pub(super) fn without(claim: &Claim, params: &[Param]) -> Vec<(Param, f64)> {
    switched_off(params).into_iter().filter(|&(param, _)| claim.uses(param)).collect()
}

/// Returns one of 16,384 prompts. Consecutive numbers give prompts that share few words.
pub(super) fn prompt(number: u64) -> String {
    // An odd multiplier visits every prompt before it repeats one.
    let index = number.wrapping_mul(7_537) as usize;
    let (form, character) = (FORMS[index % 4], CHARACTERS[index / 4 % 16]);
    let (thing, place) = (THINGS[index / 64 % 16], PLACES[index / 1024 % 16]);
    format!("{form} about a {character}, a {thing}, a {place}. Use many surprising details.")
}
