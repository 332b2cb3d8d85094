//! From the verbs' tables to rules.

use std::collections::BTreeMap;

use toml::Spanned;

use super::{Allowed, Bounds, Profile, Rules};
use crate::core::config::RuleSetId;
use crate::core::config::error::Fault;
use crate::core::config::file::{self, Named, Text, Verbs};
use crate::core::engine::{Param, ParamKind, ParamReading, Value};
use crate::core::wire::json::Json;

impl Profile {
    pub(in crate::core::config) fn build(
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
}

impl Rules {
    pub(in crate::core::config) fn build(verbs: Verbs) -> Result<Self, Fault> {
        let mut rules = Self {
            default: by_param(verbs.default, |param, given| spanned(given, value(param, given.get_ref())))?,
            force: by_param(verbs.force, |param, given| spanned(given, value(param, given.get_ref())))?,
            clamp: by_param(verbs.clamp, |param, given| spanned(given, bounds(param, given.get_ref())))?,
            allow: by_param(verbs.allow, |param, given| {
                Ok(spanned(given, allowed(param, given.get_ref()))?.into_inner())
            })?,
            forbid: verbs.forbid.iter().map(param).collect::<Result<_, _>>()?,
            id: RuleSetId::default(),
        };
        rules.id = RuleSetId::of_rules(&rules);
        Ok(rules)
    }

    pub(in crate::core::config) fn forcing(force: &Named<Spanned<toml::Value>>) -> Result<Self, Fault> {
        let none = &Named::new();
        Self::build(Verbs { force, default: none, clamp: none, allow: none, forbid: &[] })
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
        Ok(ParamReading::Plain(value) | ParamReading::Respelt(value)) => Ok(value),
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
    if !matches!(param.kind(), ParamKind::Number | ParamKind::Integer) {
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
    if let Some(max) = bounds.max.as_ref().filter(|max| param.magnitude(max) == Some(f64::INFINITY)) {
        return Err(format!("{param} {max} means no limit, so it bounds nothing; leave max out"));
    }
    // Every range holds 1, so that tells on which side of it a bound lies.
    let (range, one) = (param.range(), Value::Integer(1));
    let is_too_low = |max: &Value| !range.contains(max) && *max < one;
    let is_too_high = |min: &Value| !range.contains(min) && *min > one;
    match bounds.max.as_ref().is_some_and(is_too_low) || bounds.min.as_ref().is_some_and(is_too_high) {
        true => Err(format!("{param} must be {range}, so nothing is within these bounds")),
        false => Ok(bounds),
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
