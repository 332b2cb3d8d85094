//! The five verbs, and the order in which scopes of them apply.

mod written;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use strum::Display;
use toml::Spanned;

use super::error::Fault;
use super::{Key, Mode, Model, RuleSetId};
use crate::core::engine::{Param, Value};

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub default: BTreeMap<Param, Spanned<Value>>,
    pub force: BTreeMap<Param, Spanned<Value>>,
    pub clamp: BTreeMap<Param, Spanned<Bounds>>,
    pub allow: BTreeMap<Param, Allowed>,
    pub forbid: BTreeSet<Param>,
    /// Tables with the same id hold the same rules.
    pub id: RuleSetId,
}

#[derive(Clone, Debug, Default)]
pub struct Bounds {
    pub min: Option<Value>,
    pub max: Option<Value>,
}

#[derive(Clone, Debug)]
pub enum Allowed {
    Within(Bounds),
    OneOf(Vec<Value>),
}

/// Rules for any mode, and for each.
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
    Arm,
    Key,
    Mode,
    Model,
    Preset,
    #[default]
    Engine,
}

/// The rules over one request, the narrowest scope first.
#[derive(Clone, Default)]
pub struct Scopes<'a>(pub Vec<(Source, &'a Rules)>);

impl<'a> Scopes<'a> {
    pub fn new(key: Option<&'a Key>, model: Option<&'a Model>, mode: Option<Mode>) -> Self {
        let (own, preset) =
            (model.map(|model| &model.profile), model.and_then(|model| Some(&model.preset?.profile)));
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

    /// As it would be with a model's shadow rules in place of the ones that they overlap.
    pub fn with_shadow(&self, shadow: &'a Rules) -> Self {
        let at = self.0.iter().take_while(|(source, _)| matches!(source, Source::Arm | Source::Key)).count();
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

    /// Whether some rule constrains the value that runs.
    pub fn enforce(&self, param: Param) -> bool {
        let enforces = |rules: &Rules| {
            rules.force.contains_key(&param)
                || rules.clamp.contains_key(&param)
                || rules.allow.contains_key(&param)
                || rules.forbid.contains(&param)
        };
        self.0.iter().any(|(_, rules)| enforces(rules))
    }

    /// Refuses bounds that exclude each other, and a value that a clamp over it would move.
    pub(super) fn verify(&self) -> Result<(), Fault> {
        for &param in Param::ALL {
            let value = self.force(param).or_else(|| self.default(param));
            for (scope, clamp) in self.clamps(param) {
                let bounds = clamp.get_ref();
                let above = |other: &Bounds| other.min.iter().zip(&bounds.max).any(|(min, max)| min > max);
                if let Some((other, _)) = self.clamps(param).find(|(_, other)| above(other.get_ref())) {
                    return Err(Fault::at(
                        clamp,
                        format!("this clamp and the {other}'s leave no value for {param}"),
                    ));
                }
                if let Some((source, value)) =
                    value.filter(|(_, value)| bounds.nearest(param, value.get_ref()).is_some())
                {
                    let message = format!(
                        "{param} {} from the {source} is outside the {scope}'s clamp ({bounds}); change one of them, \
                         or give the {scope} a value of its own",
                        value.get_ref()
                    );
                    return Err(if source == Source::Preset {
                        Fault::at(clamp, message)
                    } else {
                        Fault::at(value, message)
                    });
                }
            }
        }
        Ok(())
    }
}

impl Profile {
    pub fn of(&self, mode: Mode) -> &Rules {
        if mode == Mode::Thinking { &self.thinking } else { &self.non_thinking }
    }

    pub fn depends_on_mode(&self) -> bool {
        !(self.thinking.is_empty() && self.non_thinking.is_empty())
    }
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        self.default.len() + self.force.len() + self.clamp.len() + self.allow.len() + self.forbid.len() == 0
    }
}

impl Bounds {
    /// The bound that `value` lies beyond, if any.
    pub fn nearest(&self, param: Param, value: &Value) -> Option<&Value> {
        let value = match param.magnitude(value)? {
            f64::INFINITY => &Value::Number(f64::INFINITY),
            _ => value,
        };
        self.min.as_ref().filter(|min| value < min).or(self.max.as_ref().filter(|max| value > max))
    }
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
