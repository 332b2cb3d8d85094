//! Rules on sampling parameters, and the order in which the rules of arms, keys, models and presets apply.

mod raw;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use strum::Display;
use toml::Spanned;

use super::error::BuildError;
use super::{Key, Mode, Model, RuleSetId};
use crate::core::engine::{Param, Value};

/// One table of rules, by verb. Values keep their position in the file, for errors that involve two tables.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// The values for parameters that the client leaves out.
    pub default: BTreeMap<Param, Spanned<Value>>,
    /// The values that run whatever the client sends.
    pub force: BTreeMap<Param, Spanned<Value>>,
    /// The bounds that a value is moved inside.
    pub clamp: BTreeMap<Param, Spanned<Bounds>>,
    /// The values that a client may send. Any other is refused.
    pub allow: BTreeMap<Param, Allowed>,
    /// The parameters that a client may not send.
    pub forbid: BTreeSet<Param>,
    /// Tables with the same id hold the same rules.
    pub id: RuleSetId,
}

/// An inclusive range, which may be open at one end.
#[derive(Clone, Debug, Default)]
pub struct Bounds {
    pub min: Option<Value>,
    pub max: Option<Value>,
}

/// The values that an `allow` rule admits.
#[derive(Clone, Debug)]
pub enum Allowed {
    Within(Bounds),
    OneOf(Vec<Value>),
}

/// A kind of rule that constrains the value that runs. `has_min` says whether a lower value can break it.
#[derive(Clone, Copy, Display)]
#[strum(serialize_all = "snake_case")]
pub enum Verb {
    Force,
    Clamp { has_min: bool },
    Allow { has_min: bool },
    Forbid,
}

/// A model's or a preset's rules: those for both modes, and those for each.
#[derive(Debug, Default)]
pub struct Profile {
    pub(super) general: Rules,
    pub(super) thinking: Rules,
    pub(super) non_thinking: Rules,
}

/// Who chose a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    Client,
    Mirror,
    Arm,
    Key,
    Mode,
    Model,
    Preset,
    #[default]
    Engine,
}

/// The tables of rules over one request, narrowest first: a mirror, arms, key, the model's for the mode, the model's for both
/// modes, and then the same two of the preset.
///
/// For `force` and for `default`, the narrowest table that has the parameter wins. The `clamp`, `allow` and `forbid`
/// rules of all tables hold together.
#[derive(Clone, Default)]
pub struct Scopes<'a>(pub Vec<(Source, &'a Rules)>);

impl<'a> Scopes<'a> {
    pub fn new(key: Option<&'a Key>, model: Option<&'a Model>, mode: Option<Mode>) -> Self {
        let own = model.map(|model| &model.profile);
        let preset = model.and_then(|model| Some(&model.preset?.profile));
        let scopes = [
            (Source::Key, key.map(|key| &key.rules)),
            (Source::Mode, own.zip(mode).map(|(own, mode)| own.of(mode))),
            (Source::Model, own.map(|own| &own.general)),
            (Source::Preset, preset.zip(mode).map(|(preset, mode)| preset.of(mode))),
            (Source::Preset, preset.map(|preset| &preset.general)),
        ];
        let scopes = scopes.into_iter().filter_map(|(source, rules)| Some((source, rules?)));
        Self(scopes.filter(|(_, rules)| !rules.is_empty()).collect())
    }

    pub fn with_arms(mut self, arms: &[&'a Rules]) -> Self {
        self.0.splice(..0, arms.iter().map(|&rules| (Source::Arm, rules)));
        self
    }

    pub fn with_mirror(mut self, mirror: Option<&'a Rules>) -> Self {
        self.0.splice(..0, mirror.filter(|rules| !rules.is_empty()).map(|rules| (Source::Mirror, rules)));
        self
    }

    /// Returns these scopes with a model's shadow rules ahead of its own.
    pub fn with_shadow(&self, shadow: &'a Rules) -> Self {
        let at = self
            .0
            .iter()
            .take_while(|(source, _)| matches!(source, Source::Mirror | Source::Arm | Source::Key))
            .count();
        let mut scopes = self.clone();
        scopes.0.insert(at, (Source::Model, shadow));
        scopes
    }

    pub fn force(&self, param: Param) -> Option<(Source, &'a Spanned<Value>)> {
        self.0.iter().find_map(|&(source, rules)| Some((source, rules.force.get(&param)?)))
    }

    pub fn default(&self, param: Param) -> Option<(Source, &'a Spanned<Value>)> {
        self.0.iter().find_map(|&(source, rules)| Some((source, rules.default.get(&param)?)))
    }

    pub fn clamps(&self, param: Param) -> impl Iterator<Item = (Source, &'a Spanned<Bounds>)> {
        self.0.iter().filter_map(move |&(source, rules)| Some((source, rules.clamp.get(&param)?)))
    }

    /// Returns whether some rule constrains the value that runs.
    pub fn enforce(&self, param: Param) -> bool {
        self.constraints(param).next().is_some()
    }

    /// Returns the rules that constrain the value that runs, the narrowest first.
    pub fn constraints(&self, param: Param) -> impl Iterator<Item = (Source, Verb)> {
        self.0.iter().flat_map(move |&(source, rules)| {
            let has_min = |allowed: &Allowed| !matches!(allowed, Allowed::Within(Bounds { min: None, .. }));
            let verbs = [
                rules.force.contains_key(&param).then_some(Verb::Force),
                rules.clamp.get(&param).map(|clamp| Verb::Clamp { has_min: clamp.get_ref().min.is_some() }),
                rules.allow.get(&param).map(|allowed| Verb::Allow { has_min: has_min(allowed) }),
                rules.forbid.contains(&param).then_some(Verb::Forbid),
            ];
            verbs.into_iter().flatten().map(move |verb| (source, verb))
        })
    }

    /// Refuses bounds that exclude each other, and a value that a clamp over it would move.
    pub(super) fn verify(&self) -> Result<(), BuildError> {
        for &param in Param::ALL {
            let value = self.force(param).or_else(|| self.default(param));
            for (scope, clamp) in self.clamps(param) {
                let bounds = clamp.get_ref();
                for (other_scope, other) in self.clamps(param) {
                    if is_inverted(&other.get_ref().min, &bounds.max) {
                        let message =
                            format!("this clamp and the {other_scope}'s leave no value for {param}");
                        return Err(BuildError::at(clamp, message));
                    }
                }
                if let Some((source, value)) = value
                    && (bounds.nearest(param, value.get_ref()).is_some()
                        || is_random_seed(param, value.get_ref()))
                {
                    let message = format!(
                        "{param} {} from the {source} is outside the {scope}'s clamp ({bounds}); change one of them, \
                         or give the {scope} a value of its own",
                        value.get_ref()
                    );
                    // A preset's value has no position in the operator's file.
                    if source == Source::Preset {
                        return Err(BuildError::at(clamp, message));
                    }
                    return Err(BuildError::at(value, message));
                }
            }
        }
        Ok(())
    }
}

impl Profile {
    /// Returns the rules that hold only in `mode`.
    pub fn of(&self, mode: Mode) -> &Rules {
        if mode == Mode::Thinking { &self.thinking } else { &self.non_thinking }
    }

    pub fn depends_on_mode(&self) -> bool {
        !(self.thinking.is_empty() && self.non_thinking.is_empty())
    }
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        self.default.is_empty()
            && self.force.is_empty()
            && self.clamp.is_empty()
            && self.allow.is_empty()
            && self.forbid.is_empty()
    }
}

impl Bounds {
    /// Returns the bound that `value` lies beyond, if any. A value that means "no limit" counts as infinite.
    pub fn nearest(&self, param: Param, value: &Value) -> Option<&Value> {
        let value = match param.magnitude(value)? {
            f64::INFINITY => &Value::Number(f64::INFINITY),
            _ => value,
        };
        self.min.as_ref().filter(|min| value < min).or(self.max.as_ref().filter(|max| value > max))
    }
}

/// The JSON text of a rule's value that stands for a fresh seed for each request.
const RANDOM_SEED: &str = "\"random\"";

pub fn is_random_seed(param: Param, value: &Value) -> bool {
    param == Param::Seed && value.compound_text() == Some(RANDOM_SEED)
}

/// Returns whether `min` lies above `max`, so that no value is between them.
fn is_inverted(min: &Option<Value>, max: &Option<Value>) -> bool {
    matches!((min, max), (Some(min), Some(max)) if min > max)
}

impl fmt::Display for Bounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.min, &self.max) {
            (Some(min), Some(max)) => write!(f, "from {min} to {max}"),
            (Some(min), None) => write!(f, "at least {min}"),
            (None, max) => write!(f, "at most {}", max.as_ref().unwrap_or(&Value::Off)),
        }
    }
}

impl Allowed {
    pub fn admits(&self, param: Param, value: &Value) -> bool {
        match self {
            Self::Within(bounds) => bounds.nearest(param, value).is_none(),
            Self::OneOf(values) => values.contains(value),
        }
    }
}

impl fmt::Display for Allowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Within(bounds) => bounds.fmt(f),
            Self::OneOf(values) => {
                write!(f, "one of {}", values.iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}
