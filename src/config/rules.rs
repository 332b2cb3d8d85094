//! The five verbs, and the order in which scopes of them apply.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use strum::Display;
use toml::Spanned;

use super::error::Fault;
use super::file::{self, Named, Text, Verbs};
use super::{Key, Mode, Model};
use crate::api::{Kind, Param, Reading, Value};
use crate::wire::json::Json;

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub default: BTreeMap<Param, Spanned<Value>>,
    pub force: BTreeMap<Param, Spanned<Value>>,
    pub clamp: BTreeMap<Param, Spanned<Bounds>>,
    pub allow: BTreeMap<Param, Allowed>,
    pub forbid: BTreeSet<Param>,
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
    pub general: Rules,
    thinking: Rules,
    non_thinking: Rules,
}

/// Who chose a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Display)]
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
    pub(super) fn build(
        general: Verbs,
        thinking: &file::Rules,
        non_thinking: &file::Rules,
    ) -> Result<Self, Fault> {
        Ok(Self {
            general: Rules::build(general)?,
            thinking: Rules::build(thinking.verbs())?,
            non_thinking: Rules::build(non_thinking.verbs())?,
        })
    }

    pub fn of(&self, mode: Mode) -> &Rules {
        if mode == Mode::Thinking { &self.thinking } else { &self.non_thinking }
    }

    pub fn depends_on_mode(&self) -> bool {
        !(self.thinking.is_empty() && self.non_thinking.is_empty())
    }
}

impl Rules {
    pub(super) fn build(verbs: Verbs) -> Result<Self, Fault> {
        Ok(Self {
            default: by_param(verbs.default, |param, given| spanned(given, value(param, given.get_ref())))?,
            force: by_param(verbs.force, |param, given| spanned(given, value(param, given.get_ref())))?,
            clamp: by_param(verbs.clamp, |param, given| spanned(given, bounds(param, given.get_ref())))?,
            allow: by_param(verbs.allow, |param, given| {
                Ok(spanned(given, allowed(param, given.get_ref()))?.into_inner())
            })?,
            forbid: verbs.forbid.iter().map(param).collect::<Result<_, _>>()?,
        })
    }

    pub(super) fn forcing(force: &Named<Spanned<toml::Value>>) -> Result<Self, Fault> {
        let none = &Named::new();
        Self::build(Verbs { force, default: none, clamp: none, allow: none, forbid: &[] })
    }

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

fn by_param<T>(
    table: &Named<Spanned<toml::Value>>,
    build: impl Fn(Param, &Spanned<toml::Value>) -> Result<T, Fault>,
) -> Result<BTreeMap<Param, T>, Fault> {
    table
        .iter()
        .map(|(name, given)| param(name).and_then(|param| Ok((param, build(param, given)?))))
        .collect()
}

fn spanned<T>(given: &Spanned<toml::Value>, built: Result<T, String>) -> Result<Spanned<T>, Fault> {
    built.map(|built| Spanned::new(given.span(), built)).map_err(|message| Fault::at(given, message))
}

fn param(name: &Text) -> Result<Param, Fault> {
    match Param::spelt(name.get_ref()) {
        Some(param) if [param.name(), "vllm_xargs"].contains(&name.get_ref().as_str()) => Ok(param),
        Some(param) => {
            Err(Fault::at(name, format!("rules use one name for every spelling: write `{param}`")))
        }
        None => Err(Fault::unknown("parameter", name, Param::ALL.iter().map(|param| param.name()))),
    }
}

/// A value as written, even if it means "off".
fn literal(param: Param, given: &toml::Value) -> Result<Value, String> {
    let text = serde_json::to_string(given).unwrap_or_default();
    match Json::parse(text.as_bytes()).map(|json| param.read(json)) {
        Ok(Reading::Plain(value) | Reading::Respelt(value)) => Ok(value),
        _ => Err(format!("{param} must be {}", param.kind())),
    }
}

fn value(param: Param, given: &toml::Value) -> Result<Value, String> {
    let value = literal(param, given)?;
    if !param.range().contains(&value) {
        return Err(format!("{param} must be {}", param.range()));
    }
    let off = matches!(param, Param::TopK | Param::Seed | Param::ThinkingTokenBudget)
        && value == Value::Integer(-1);
    Ok(if off { param.off() } else { value })
}

fn bounds(param: Param, given: &toml::Value) -> Result<Bounds, String> {
    if !matches!(param.kind(), Kind::Number | Kind::Integer) {
        return Err(format!(
            "{param} is not a number, so it has no bounds; use force, forbid or a list under allow"
        ));
    }
    let table = given.as_table().filter(|table| !table.is_empty());
    let mut bounds = Bounds::default();
    for (end, given) in table.ok_or("write bounds like { min = 0.1, max = 1.2 }; one of the two is enough")? {
        let end = match end.as_str() {
            "min" => &mut bounds.min,
            "max" => &mut bounds.max,
            other => return Err(format!("unknown key `{other}`; bounds have `min` and `max`")),
        };
        *end = Some(literal(param, given)?);
    }
    if bounds.min.iter().zip(&bounds.max).any(|(min, max)| min > max) {
        return Err("min is above max".into());
    }
    match &bounds.max {
        Some(max) if param.magnitude(max) == Some(f64::INFINITY) => {
            Err(format!("{param} {max} means no limit, so it bounds nothing; leave max out"))
        }
        Some(max) if !param.range().contains(max) && *max < Value::Integer(1) => {
            Err(format!("{param} must be {}, so nothing is within these bounds", param.range()))
        }
        _ => Ok(bounds),
    }
}

fn allowed(param: Param, given: &toml::Value) -> Result<Allowed, String> {
    match given.as_array() {
        Some(list) if list.is_empty() => {
            Err(format!("an empty list allows nothing; write forbid = [\"{param}\"]"))
        }
        Some(list) => {
            list.iter().map(|given| value(param, given)).collect::<Result<_, _>>().map(Allowed::OneOf)
        }
        None => bounds(param, given).map(Allowed::Within),
    }
}
