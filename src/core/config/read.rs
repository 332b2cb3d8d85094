//! Helpers that turn raw values into valid ones, and report an error at the value's position.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use toml::Spanned;

use super::error::BuildError;
use super::located::Located;
use super::raw::{Named, Text};
use super::{ANY_MODEL, Key, Model, Pool, model_entry};

const MAX_NAME_BYTES: usize = 64;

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
    let answering = |name: String| {
        if pools.get(&name).is_some_and(|pool| pool.is_prefill) {
            let message = format!("pool `{name}` only prefills; name the pool that has prefill = \"{name}\"");
            return Err(BuildError::at(raw, message));
        }
        defined_name("pool", &Spanned::new(raw.span(), name), pools)
    };
    listed_pools(raw)?.into_iter().map(answering).collect()
}

/// As [`pool_names`], for pools that need not exist.
pub(super) fn listed_pools(raw: &Located<toml::Value>) -> Result<Vec<String>, BuildError> {
    let values = match raw.get_ref() {
        toml::Value::Array(values) if !values.is_empty() => values.as_slice(),
        value => std::slice::from_ref(value),
    };
    let mut names = Vec::new();
    for value in values {
        let Some(name) = value.as_str() else {
            return Err(BuildError::at(raw, "write a pool's name, or a list of names"));
        };
        names.push(name.to_owned());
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

/// Reads a `keys` list.
pub(super) fn key_names(
    raw: &Option<Vec<Text>>,
    keys: &BTreeMap<String, Key>,
) -> Result<Option<BTreeSet<String>>, BuildError> {
    raw.as_ref().map(|names| names.iter().map(|name| defined_name("key", name, keys)).collect()).transpose()
}

/// Reads a number from 0 to 1, which is 1 if it is left out.
pub(super) fn share(raw: &Option<Located<f64>>, error: &str) -> Result<f64, BuildError> {
    match raw {
        Some(share) if !(0.0..=1.0).contains(share.get_ref()) => Err(BuildError::at(share, error)),
        _ => Ok(raw.as_ref().map_or(1.0, |share| *share.get_ref())),
    }
}

/// Returns whether this may name an experiment, an arm or a mirror. Such names go into headers, metric labels, paths and
/// command lines.
pub fn is_plain_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}

pub(super) fn plain_name(name: &Text) -> Result<String, BuildError> {
    let text = name.get_ref();
    if !is_plain_name(text) {
        return Err(BuildError::at(
            name,
            format!("a name has up to {MAX_NAME_BYTES} of a-z, A-Z, 0-9, _, - and ."),
        ));
    }
    Ok(text.clone())
}
