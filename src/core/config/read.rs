//! Helpers that turn raw values into valid ones, and report an error at the value's position.

use std::collections::BTreeMap;
use std::fmt::Display;

use toml::Spanned;

use super::error::BuildError;
use super::located::Located;
use super::raw::{Named, Text};
use super::{ANY_MODEL, Model, Pool, model_entry};

/// Builds each entry of a table whose keys the operator chooses.
pub(super) fn build_each<R, T>(
    table: &Named<R>,
    build: impl Fn(&Text, &R) -> Result<T, BuildError>,
) -> Result<BTreeMap<String, T>, BuildError> {
    table.iter().map(|(name, raw)| Ok((name.get_ref().clone(), build(name, raw)?))).collect()
}

pub(super) fn parse_one<T, E: Display>(
    text: &Located<impl AsRef<str>>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<T, BuildError> {
    parse(text.get_ref().as_ref()).map_err(|error| BuildError::at(text, error.to_string()))
}

pub(super) fn parse_list<T, E: Display>(
    texts: &[Located<impl AsRef<str>>],
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, BuildError> {
    texts.iter().map(|text| parse_one(text, &parse)).collect()
}

pub(super) fn parse_optional<T, E: Display>(
    text: &Option<Located<impl AsRef<str>>>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, BuildError> {
    text.as_ref().map(|text| parse_one(text, parse)).transpose()
}

/// Reads a whole number of at least 1.
pub(super) fn positive_count(raw: &Option<Located<i64>>) -> Result<Option<u32>, BuildError> {
    let Some(raw) = raw else { return Ok(None) };
    match u32::try_from(*raw.get_ref()) {
        Ok(count) if count > 0 => Ok(Some(count)),
        _ => Err(BuildError::at(raw, format!("write a whole number from 1 to {}", u32::MAX))),
    }
}

/// Returns `name` if `defined` has it. `what` is the kind of thing that it names, for the error.
pub(super) fn defined_name<T>(
    what: &str,
    name: &Spanned<String>,
    defined: &BTreeMap<String, T>,
) -> Result<String, BuildError> {
    if !defined.contains_key(name.get_ref()) {
        return Err(BuildError::unknown(what, name, defined.keys().map(String::as_str)));
    }
    Ok(name.get_ref().clone())
}

/// Reads a `pool` key, which has one name or a list of names.
pub(super) fn pool_names(
    raw: &Located<toml::Value>,
    pools: &BTreeMap<String, Pool>,
) -> Result<Vec<String>, BuildError> {
    let values = match raw.get_ref() {
        toml::Value::Array(values) if !values.is_empty() => values.as_slice(),
        value => std::slice::from_ref(value),
    };
    let mut names = Vec::new();
    for value in values {
        let Some(name) = value.as_str() else {
            return Err(BuildError::at(raw, "write a pool's name, or a list of names"));
        };
        names.push(defined_name("pool", &Spanned::new(raw.span(), name.to_owned()), pools)?);
    }
    Ok(names)
}

/// Reads a `models` list. Each name is one that clients can ask for, or `*`.
pub(super) fn model_names(
    raw: &Option<Vec<Text>>,
    models: &BTreeMap<String, Model>,
) -> Result<Option<Vec<String>>, BuildError> {
    let Some(raw) = raw else { return Ok(None) };
    let mut names = Vec::new();
    for name in raw {
        let text = name.get_ref();
        if !models.is_empty() && text != ANY_MODEL && model_entry(models, text).is_none() {
            return Err(BuildError::unknown("model", name, models.keys().map(String::as_str)));
        }
        names.push(text.clone());
    }
    Ok(Some(names))
}
