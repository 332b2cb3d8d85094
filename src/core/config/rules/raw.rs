//! Validates the five verbs' tables into rules.

use std::collections::BTreeMap;

use toml::Spanned;

use super::{Allowed, Bounds, Profile, RANDOM_SEED, Rules, is_inverted};
use crate::core::config::RuleSetId;
use crate::core::config::error::BuildError;
use crate::core::config::raw::{ParamTable, RawRules, RawVerbs, Text};
use crate::core::engine::{Param, ParamKind, ParamReading, Value};
use crate::core::wire::json::Json;

impl Profile {
    pub(in crate::core::config) fn build(
        general: RawVerbs,
        thinking: &RawRules,
        non_thinking: &RawRules,
    ) -> Result<Self, BuildError> {
        Ok(Self {
            general: Rules::build(general)?,
            thinking: Rules::build(thinking.verbs())?,
            non_thinking: Rules::build(non_thinking.verbs())?,
        })
    }
}

impl Rules {
    pub(in crate::core::config) fn build(verbs: RawVerbs) -> Result<Self, BuildError> {
        let mut rules = Self {
            default: by_param(verbs.default, value_to_set)?,
            force: by_param(verbs.force, value_to_set)?,
            clamp: by_param(verbs.clamp, bounds)?,
            allow: by_param(verbs.allow, allowed)?
                .into_iter()
                .map(|(param, allowed)| (param, allowed.into_inner()))
                .collect(),
            forbid: verbs.forbid.iter().map(param).collect::<Result<_, _>>()?,
            id: RuleSetId::default(),
        };
        rules.id = RuleSetId::of_rules(&rules);
        Ok(rules)
    }

    /// Builds rules that have only `force`.
    pub(in crate::core::config) fn forcing(force: &ParamTable) -> Result<Self, BuildError> {
        let none = &ParamTable::new();
        Self::build(RawVerbs { force, default: none, clamp: none, allow: none, forbid: &[] })
    }
}

/// Builds each entry of a verb's table, and keeps its position.
fn by_param<T>(
    table: &ParamTable,
    build: impl Fn(Param, &toml::Value) -> Result<T, String>,
) -> Result<BTreeMap<Param, Spanned<T>>, BuildError> {
    let mut built = BTreeMap::new();
    for (name, raw) in table {
        let param = param(name)?;
        let entry = build(param, raw.get_ref()).map_err(|message| BuildError::at(raw, message))?;
        built.insert(param, Spanned::new(raw.span(), entry));
    }
    Ok(built)
}

fn param(name: &Text) -> Result<Param, BuildError> {
    match Param::spelt(name.get_ref()) {
        Some(param) if [param.name(), "vllm_xargs"].contains(&name.get_ref().as_str()) => Ok(param),
        Some(param) => {
            Err(BuildError::at(name, format!("rules use one name for every spelling: write `{param}`")))
        }
        None => Err(BuildError::unknown("parameter", name, Param::ALL.iter().map(|param| param.name()))),
    }
}

/// Reads a value as it is written, even if it means "off".
fn literal(param: Param, raw: &toml::Value) -> Result<Value, String> {
    let text = serde_json::to_string(raw).unwrap_or_default();
    match Json::parse(text.as_bytes()).map(|json| param.read(json)) {
        Ok(ParamReading::Plain(value) | ParamReading::Respelt(value)) => Ok(value),
        _ => Err(format!("{param} must be {}", param.kind())),
    }
}

/// Reads the value of a `default` or a `force`.
fn value_to_set(param: Param, raw: &toml::Value) -> Result<Value, String> {
    match (param, raw.as_str()) {
        (Param::Seed, Some("random")) => Ok(Value::compound(RANDOM_SEED.into(), false)),
        (Param::Seed, _) => value(param, raw).map_err(|error| format!("{error}, or \"random\"")),
        _ => value(param, raw),
    }
}

/// Reads a value within the parameter's range. Where -1 means "off", it becomes that.
fn value(param: Param, raw: &toml::Value) -> Result<Value, String> {
    let value = literal(param, raw)?;
    if !param.range().contains(&value) {
        return Err(format!("{param} must be {}", param.range()));
    }
    let is_off = matches!(param, Param::TopK | Param::Seed | Param::ThinkingTokenBudget)
        && value == Value::Integer(-1);
    Ok(if is_off { param.off() } else { value })
}

fn bounds(param: Param, raw: &toml::Value) -> Result<Bounds, String> {
    if !matches!(param.kind(), ParamKind::Number | ParamKind::Integer) {
        return Err(format!(
            "{param} is not a number, so it has no bounds; use force, forbid or a list under allow"
        ));
    }
    let table = raw.as_table().filter(|table| !table.is_empty());
    let mut bounds = Bounds::default();
    for (end, raw) in table.ok_or("write bounds like { min = 0.1, max = 1.2 }; one of the two is enough")? {
        let end = match end.as_str() {
            "min" => &mut bounds.min,
            "max" => &mut bounds.max,
            other => return Err(format!("unknown key `{other}`; bounds have `min` and `max`")),
        };
        *end = Some(literal(param, raw)?);
    }
    if is_inverted(&bounds.min, &bounds.max) {
        return Err("min is above max".into());
    }
    if let Some(max) = bounds.max.as_ref().filter(|max| param.magnitude(max) == Some(f64::INFINITY)) {
        return Err(format!("{param} {max} means no limit, so it bounds nothing; leave max out"));
    }
    // Every range holds 1, so comparing with 1 tells on which side of the range a bound lies.
    let range = param.range();
    let one = Value::Integer(1);
    let is_too_low = |max: &Value| !range.contains(max) && *max < one;
    let is_too_high = |min: &Value| !range.contains(min) && *min > one;
    if bounds.max.as_ref().is_some_and(is_too_low) || bounds.min.as_ref().is_some_and(is_too_high) {
        return Err(format!("{param} must be {range}, so nothing is within these bounds"));
    }
    Ok(bounds)
}

fn allowed(param: Param, raw: &toml::Value) -> Result<Allowed, String> {
    match raw.as_array() {
        Some(list) if list.is_empty() => {
            Err(format!("an empty list allows nothing; write forbid = [\"{param}\"]"))
        }
        Some(list) => list.iter().map(|raw| value(param, raw)).collect::<Result<_, _>>().map(Allowed::OneOf),
        None => bounds(param, raw).map(Allowed::Within),
    }
}
