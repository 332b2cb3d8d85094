//! Reads what the file gives, so that a fault keeps its place.

use std::collections::BTreeMap;

use toml::Spanned;

use super::error::Fault;
use super::file::{Named, Text};
use super::{ANY_MODEL, Model, Pool, entry};

pub fn known<T>(what: &str, name: &Text, all: &BTreeMap<String, T>) -> Result<String, Fault> {
    let unknown = || Fault::unknown(what, name, all.keys().map(String::as_str));
    all.contains_key(name.get_ref()).then(|| name.get_ref().clone()).ok_or_else(unknown)
}

pub fn each<F, T>(
    given: &Named<F>,
    build: impl Fn(&Text, &F) -> Result<T, Fault>,
) -> Result<BTreeMap<String, T>, Fault> {
    given.iter().map(|(name, given)| Ok((name.get_ref().clone(), build(name, given)?))).collect()
}

pub fn list<T>(
    given: &[Spanned<impl AsRef<str>>],
    read: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, Fault> {
    given.iter().map(|text| read(text.get_ref().as_ref()).map_err(|why| Fault::at(text, why))).collect()
}

pub fn optional<T>(
    given: &Option<Spanned<impl AsRef<str>>>,
    read: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, Fault> {
    Ok(list(given.as_slice(), read)?.pop())
}

pub fn pool_names(
    given: &Spanned<toml::Value>,
    pools: &BTreeMap<String, Pool>,
) -> Result<Vec<String>, Fault> {
    let names = given.get_ref().as_array().filter(|names| !names.is_empty());
    let name = |name: &toml::Value| {
        let name =
            name.as_str().ok_or_else(|| Fault::at(given, "write a pool's name, or a list of names"))?;
        known("pool", &Spanned::new(given.span(), name.to_owned()), pools)
    };
    names.map_or(std::slice::from_ref(given.get_ref()), Vec::as_slice).iter().map(name).collect()
}

/// A name that clients can ask for, or `*`.
pub fn model_name(name: &Text, models: &BTreeMap<String, Model>) -> Result<String, Fault> {
    let text = name.get_ref();
    match models.is_empty() || text == ANY_MODEL || entry(models, text).is_some() {
        true => Ok(text.clone()),
        false => known("model", name, models),
    }
}
