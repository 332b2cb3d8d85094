//! What can set, change or switch off sampling parameters without being one: a field of a request, or a setting of
//! the server.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Literal;
use toml::Table;

use super::condition::{Condition, Conditions};
use super::{Param, Value};

/// What an overrider or a server's setting does when it acts.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Effect {
    /// The parameters that it overrides.
    of: Vec<Param>,
    /// Whether it overrides every parameter.
    all: bool,
    /// Whether the switch for the thinking mode may not act.
    pub mode: bool,
    /// The values with which a parameter runs as it would have anyway.
    spares: BTreeMap<Param, Vec<Literal>>,
    /// The only values with which a parameter is overridden.
    hits: BTreeMap<Param, Vec<Literal>>,
    /// Whether it can only lower a number, so that a maximum still holds.
    pub lowers: bool,
}

/// A field of a request that overrides something, and the conditions under which it does.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Table")]
pub struct Overrider {
    /// The condition on the field's own value.
    pub condition: Condition,
    /// The conditions on other fields.
    pub beside: Conditions,
    pub effect: Effect,
    /// What a refused client can send beside the field, as the words that follow "send".
    instead: Option<String>,
}

/// A setting of a server that overrides something in every request.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Table")]
pub struct ServerOverride {
    /// The words that follow "the server runs with".
    pub name: String,
    /// The conditions on the reply of the engine's info route.
    pub shown: Conditions,
    /// The conditions on the request.
    pub beside: Conditions,
    /// The field with which a request replaces the setting.
    pub replaced_by: Option<String>,
    pub effect: Effect,
}

impl Overrider {
    /// Returns what a refused client can send, other than leaving the field out.
    pub fn instead(&self) -> Option<String> {
        self.instead.clone().or_else(|| self.condition.harmless_value().map(ToString::to_string))
    }
}

impl Effect {
    const KEYS: [&str; 6] = ["of", "all", "mode", "spares", "hits", "lowers"];

    pub fn params(&self) -> &[Param] {
        if self.all { Param::ALL } else { &self.of }
    }

    /// Returns whether it leaves `param` alone when that runs with `value`.
    pub fn spares(&self, param: Param, value: &Value) -> bool {
        let is_among =
            |literals: &Vec<Literal>| literals.iter().any(|literal| stands_for(literal, param, value));
        self.spares.get(&param).is_some_and(is_among)
            || self.hits.get(&param).is_some_and(|hit| !is_among(hit))
    }

    /// Returns whether it lists values that it spares.
    pub fn can_spare(&self) -> bool {
        !self.spares.is_empty()
    }

    fn take_from(table: &mut Table) -> Result<Self, toml::de::Error> {
        Table::from_iter(Self::KEYS.into_iter().filter_map(|key| table.remove_entry(key))).try_into()
    }
}

/// In a table, "off" stands for a parameter that is off, and so does 0 for `top_k`.
fn stands_for(literal: &Literal, param: Param, value: &Value) -> bool {
    if *value == param.off() && (literal == "off" || param == Param::TopK && literal == 0) {
        return true;
    }
    literal
        .as_f64()
        .map_or_else(|| *literal.to_string() == value.json(), |number| value.number() == Some(number))
}

// Serde cannot refuse unknown keys in a flattened struct, so these two take their table apart themselves.
impl TryFrom<Table> for Overrider {
    type Error = toml::de::Error;

    fn try_from(mut table: Table) -> Result<Self, Self::Error> {
        let effect = Effect::take_from(&mut table)?;
        let beside = table.remove("beside").map(toml::Value::try_into).transpose()?.unwrap_or_default();
        let instead = table.remove("instead").map(toml::Value::try_into).transpose()?;
        Ok(Self { condition: table.try_into()?, beside, effect, instead })
    }
}

impl TryFrom<Table> for ServerOverride {
    type Error = toml::de::Error;

    fn try_from(mut table: Table) -> Result<Self, Self::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Rest {
            name: String,
            shown: Conditions,
            #[serde(default)]
            beside: Conditions,
            replaced_by: Option<String>,
        }
        let effect = Effect::take_from(&mut table)?;
        let Rest { name, shown, beside, replaced_by } = table.try_into()?;
        Ok(Self { name, shown, beside, replaced_by, effect })
    }
}

impl PartialEq for ServerOverride {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}
