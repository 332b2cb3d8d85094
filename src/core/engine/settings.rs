//! What is known of one running engine: its dialect, its defaults and its limits.

use std::sync::Arc;

use enum_map::EnumMap;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::{
    Dialect, Endpoint, Field, Null, NumberedAdapters, Pairing, Param, ParamKind, ParamReading, Protocol,
    Route, ServerOverride, Value,
};
use crate::core::wire::json::{Json, Kind};

/// All that planning knows of one backend.
#[derive(Clone, Debug)]
pub struct EngineSettings {
    pub dialect: Arc<Dialect>,
    /// The model's defaults, after the server's flags.
    pub model: Defaults,
    /// The parameters that the model was seen to leave neutral, where nothing shows whether it sets them so or not at all.
    pub neutral_in_model: Vec<Param>,
    /// SGLang's `--preferred-sampling-params`.
    pub preferred: Defaults,
    pub cap: Cap,
    /// The context length in tokens, if the engine reports it.
    pub context: Option<u64>,
    /// The server's settings that override parameters, as far as its info routes show them.
    pub overrides: Vec<&'static ServerOverride>,
    /// The adapters that it has loaded, if it numbers them and has said so.
    pub numbered_adapters: Option<NumberedAdapters>,
    pub pairing: Pairing,
}

/// One of the places where an engine looks for a default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DefaultsLayer {
    Model,
    Preferred,
}

/// One layer of defaults, in which each parameter is unknown, known to be unset, or known to be set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Defaults(pub EnumMap<Param, Option<KnownValue<Option<Value>>>>);

#[derive(Clone, Debug, PartialEq)]
pub struct KnownValue<T = Value> {
    pub value: T,
    pub evidence: Evidence,
}

/// How a value is known, from the weakest evidence to the strongest.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    enum_map::Enum,
)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Evidence {
    #[default]
    Unknown,
    Builtin,
    Declared,
    Probed,
    Sent,
    Confirmed,
}

/// The server's cap on output limits. vLLM lowers any limit to `max_new_tokens`, if that came from a flag and
/// not from the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cap {
    None,
    At(u64),
    /// A declared file has this `max_new_tokens`, and does not say whether it is a cap or only a default.
    Perhaps(u64),
}

/// Why a text is not a set of defaults.
#[derive(Debug, thiserror::Error)]
pub enum DefaultsError {
    #[error("it is not JSON: {0}")]
    NotJson(#[from] serde_json::Error),
    #[error("it is not a JSON object")]
    NotAnObject,
    #[error("it is a model's config.json, not its generation_config.json")]
    ModelConfig,
    #[error("no engine reads `{written}` there; write {meant} at the top level, or take it out")]
    Misplaced { written: String, meant: Param },
    #[error("its {name} is not {kind}")]
    WrongType { name: &'static str, kind: ParamKind },
    #[error("its {param} is {value}, and must be {}", param.range())]
    OutOfRange { param: Param, value: Value },
}

impl EngineSettings {
    /// Returns the settings before anything is read from the engine. A `declared` file stands for all the defaults
    /// that the server was given.
    pub fn new(dialect: Arc<Dialect>, declared: Option<&Defaults>) -> Self {
        let model = declared.cloned().unwrap_or_default();
        let preferred = declared.map(|_| Defaults::unset(Evidence::Declared)).unwrap_or_default();
        let limit = model.value(Param::MaxTokens).and_then(Value::number).filter(|&limit| limit > 0.0);
        let cap = limit.map_or(Cap::None, |limit| Cap::Perhaps(limit as u64));
        Self {
            dialect,
            model,
            neutral_in_model: Vec::new(),
            preferred,
            cap,
            context: None,
            overrides: Vec::new(),
            numbered_adapters: None,
            pairing: Pairing::default(),
        }
    }

    /// Returns how the engine works with the other side of a pair, if it can.
    pub fn protocol(&self) -> Option<Protocol> {
        self.pairing.protocol(self.dialect.engine.family)
    }

    /// Returns the chat route, by which a backend's defaults are compared and reported.
    pub fn chat(&self) -> Option<&Route> {
        self.dialect.route(Endpoint::generating().next()?)
    }

    /// Notes that the model's default is neutral or unset, and forgets a declared one that is neither.
    pub fn learn_neutral_default(&mut self, param: Param) {
        self.neutral_in_model.push(param);
        // Settings are compared, so the order of learning must not show.
        self.neutral_in_model.sort();
        if self.model.value(param).is_some_and(|declared| declared.number() != param.neutral().number()) {
            self.model.0[param] = None;
        }
    }

    /// Returns the value that runs when a request leaves the field out or has `null` there, if that is known.
    pub fn default(&self, param: Param, field: &Field, null: bool) -> Option<KnownValue> {
        // Whether the model sets the neutral value makes no difference if what follows it is neutral too.
        if self.neutral_in_model.contains(&param)
            && field.default_layers(null).first() == Some(&DefaultsLayer::Model)
            && let Some(next) = self.default_after(1, param, field, null)
            && next.value.number() == param.neutral().number()
        {
            return Some(next);
        }
        self.default_after(0, param, field, null)
    }

    /// Looks for a default as if the first `skipped` layers were known to be unset.
    fn default_after(&self, skipped: usize, param: Param, field: &Field, null: bool) -> Option<KnownValue> {
        let layers = field.default_layers(null);
        let builtin = match field.null {
            Null::Neutral | Null::Model if null => Some(param.neutral()),
            _ => field.builtin(param),
        };
        let mut evidence = if layers.is_empty() { Evidence::Builtin } else { Evidence::Probed };
        for layer in &layers[skipped..] {
            let defaults = if *layer == DefaultsLayer::Model { &self.model } else { &self.preferred };
            let known = defaults.0[param].as_ref()?;
            evidence = evidence.min(known.evidence);
            if let Some(value) = &known.value {
                let unlimited = param.magnitude(value) == Some(f64::INFINITY);
                return Some(KnownValue {
                    value: if unlimited { param.off() } else { field.meaning(param, value) },
                    evidence,
                });
            }
        }
        // A release that we have not seen may have other built-ins.
        if self.dialect.untested.is_some() {
            return None;
        }
        builtin.map(|value| KnownValue { value, evidence })
    }
}

impl PartialEq for EngineSettings {
    fn eq(&self, other: &Self) -> bool {
        let Self {
            dialect,
            model,
            neutral_in_model,
            preferred,
            cap,
            context,
            overrides,
            numbered_adapters,
            pairing,
        } = self;
        // A dialect follows from its engine.
        dialect.engine == other.dialect.engine
            && dialect.untested == other.dialect.untested
            && *overrides == other.overrides
            && *numbered_adapters == other.numbered_adapters
            && *pairing == other.pairing
            && *model == other.model
            && *neutral_in_model == other.neutral_in_model
            && *preferred == other.preferred
            && *cap == other.cap
            && *context == other.context
    }
}

impl Defaults {
    /// Returns a layer that is known to set nothing.
    pub fn unset(evidence: Evidence) -> Self {
        Self(EnumMap::from_fn(|_| Some(KnownValue { value: None, evidence })))
    }

    /// Reads the text of a `generation_config.json`.
    pub fn declared(text: &str) -> Result<Self, DefaultsError> {
        let json = Json::parse(text.as_bytes())?;
        if json.at("architectures").is_some() {
            return Err(DefaultsError::ModelConfig);
        }
        let defaults = Self::read(json, Evidence::Declared)?;
        refuse_misplaced(text)?;
        for param in Param::core().filter(|&param| param != Param::MaxTokens) {
            if let Some(value) = defaults.value(param).filter(|value| !param.range().contains(value)) {
                return Err(DefaultsError::OutOfRange { param, value: value.clone() });
            }
        }
        Ok(defaults)
    }

    /// Reads an object of defaults, in any engine's spelling. What it leaves out is unset.
    pub fn read(object: Json, evidence: Evidence) -> Result<Self, DefaultsError> {
        if object.kind() != Kind::Object {
            return Err(DefaultsError::NotAnObject);
        }
        let mut defaults = Self::unset(evidence);
        for param in Param::core().chain([Param::MinTokens]) {
            // No engine takes a default output limit under the name `max_tokens`.
            let spellings = param.spellings().filter(|&name| name != "max_tokens");
            if let Some((name, json)) = spellings.filter_map(|name| Some((name, object.at(name)?))).next() {
                let (ParamReading::Plain(value) | ParamReading::Respelt(value)) = param.read(json) else {
                    return Err(DefaultsError::WrongType { name, kind: param.kind() });
                };
                defaults.set(param, value.shortest(), evidence);
            }
        }
        Ok(defaults)
    }

    /// Replaces each default with the one in `better`, where that is known.
    pub fn overlay(&mut self, better: Option<&Self>) {
        let Some(better) = better else { return };
        for (param, known) in &better.0 {
            if known.is_some() {
                self.0[param].clone_from(known);
            }
        }
    }

    pub fn set(&mut self, param: Param, value: Value, evidence: Evidence) {
        self.0[param] = Some(KnownValue { value: Some(value), evidence });
    }

    pub fn value(&self, param: Param) -> Option<&Value> {
        self.0[param].as_ref()?.value.as_ref()
    }
}

/// A file has many keys that are none of ours, so only a near miss is refused: a slip in a name, or values one level down.
fn refuse_misplaced(text: &str) -> Result<(), DefaultsError> {
    let members: serde_json::Map<String, serde_json::Value> = serde_json::from_str(text)?;
    for (name, value) in members.iter().filter(|(name, _)| Param::spelt(name).is_none()) {
        let typed = name.to_lowercase().replace(['_', '-', ' '], "");
        let is_meant = |param: &Param| {
            // Short names are one letter from others that are real, such as `top_h`.
            let slips = usize::from(param.name().len() > "top_p".len());
            strsim::damerau_levenshtein(&typed, &param.name().replace('_', "")) <= slips
        };
        if let Some(meant) = Param::core().filter(|param| *param < Param::Seed).find(is_meant) {
            return Err(DefaultsError::Misplaced { written: name.clone(), meant });
        }
        if name.ends_with("generation_config")
            && let Some(meant) = Param::core().find(|param| value.get(param.name()).is_some())
        {
            return Err(DefaultsError::Misplaced { written: format!("{name}.{meant}"), meant });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_that_no_engine_would_read_is_refused_and_a_models_other_keys_are_not() {
        for written in
            [r#""temprature":1"#, r#""Temperature":1"#, r#""topP":1"#, r#""generation_config":{"top_k":1}"#]
        {
            let read = Defaults::declared(&format!("{{{written}}}"));
            assert!(matches!(read, Err(DefaultsError::Misplaced { .. })), "{written}");
        }
        let others =
            r#"{"top_h":1,"typical_p":1,"do_sample":true,"encoder_repetition_penalty":1,"min_new_tokens":1}"#;
        assert!(Defaults::declared(others).is_ok());
    }
}
