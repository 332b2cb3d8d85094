//! The `[mirrors]` tables.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::json;

use super::error::BuildError;
use super::experiment::Tables;
use super::located::Located;
use super::raw::{ParamTable, Text};
use super::read::{key_names, model_names, plain_name, pool_names, positive_count, share};
use super::{ANY_MODEL, Experiment, Model, Rules, Scopes, base_of, model_entry};

const DEFAULT_CONCURRENCY: u32 = 64;

/// One entry of `[mirrors]`. It sends copies of requests, whose replies nobody sees.
#[derive(Debug)]
pub struct Mirror {
    pub name: String,
    /// A digest of what it changes in a copy.
    pub phase: String,
    /// The models that it lists, or `None` for all.
    models: Option<Vec<String>>,
    /// The keys that it lists, or `None` for all callers.
    keys: Option<BTreeSet<String>>,
    /// The share of requests that it copies.
    pub share: f64,
    /// The most copies that are open at once on one replica.
    pub concurrency: u32,
    pub pools: Option<Vec<String>>,
    pub served_as: Option<String>,
    /// Its rules, which have only `force`.
    pub rules: Rules,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawMirror {
    /// The models whose requests are copied. By default all are.
    models: Option<Vec<Text>>,
    /// The keys whose requests are copied. By default all callers' are.
    keys: Option<Vec<Text>>,
    /// The share of those requests that is copied.
    #[cfg_attr(test, schemars(range(min = 0, max = 1), extend("default" = 1)))]
    share: Option<Located<f64>>,
    /// The most copies that are open at once on each replica. Further ones are dropped.
    #[cfg_attr(test, schemars(range(min = 1), extend("default" = DEFAULT_CONCURRENCY)))]
    concurrency: Option<Located<i64>>,
    /// The pool that serves the copies in place of the model's, or a list of pools.
    #[cfg_attr(test, schemars(schema_with = "super::schema::pool_names"))]
    pool: Option<Located<toml::Value>>,
    /// The model that the engine is asked for in a copy.
    served_as: Option<String>,
    /// Values that a copy runs with, whatever its original did.
    #[cfg_attr(test, schemars(schema_with = "super::schema::values"))]
    force: ParamTable,
}

impl Mirror {
    /// Returns whether it copies requests that ask for `model` with this key.
    pub fn covers(&self, model: Option<&str>, key: Option<&str>) -> bool {
        self.covers_model(model)
            && self.keys.as_ref().is_none_or(|keys| key.is_some_and(|key| keys.contains(key)))
    }

    pub fn covers_model(&self, model: Option<&str>) -> bool {
        let own = [model, model.and_then(base_of)];
        self.models.as_ref().is_none_or(|names| names.iter().any(|name| own.contains(&Some(name))))
    }

    /// Returns the name that a copy asks the engine for, if the mirror sets one. An adapter in the client's `name`
    /// stays on it, unless `models` lists that whole name.
    pub fn renamed(&self, name: &str) -> Option<String> {
        let is_listed = self.models.iter().flatten().any(|listed| listed == name);
        let adapter = base_of(name).filter(|_| !is_listed).and_then(|base| name.strip_prefix(base));
        Some(format!("{}{}", self.served_as.as_ref()?, adapter.unwrap_or_default()))
    }

    /// Returns the entries of `[models]` that its requests can fall under, each with the name that they ask for.
    pub fn models<'c>(&'c self, all: &'c BTreeMap<String, Model>) -> Vec<(&'c str, &'c Model)> {
        match &self.models {
            Some(names) => {
                names.iter().filter_map(|name| Some((&**name, model_entry(all, name)?.1))).collect()
            }
            None => all.iter().map(|(name, model)| (&**name, model)).collect(),
        }
    }

    /// Returns whether a copy of a request for this model could run just as its original does.
    fn changes_nothing_for(&self, name: &str, model: &Model) -> bool {
        let shares_a_pool =
            self.pools.as_ref().is_none_or(|pools| pools.iter().any(|pool| model.pools.contains(pool)));
        let own_name = model.served_as.as_deref().unwrap_or(name);
        let scopes = Scopes::new(None, Some(model), None);
        let is_forced_already = |(param, value): (_, &toml::Spanned<_>)| {
            scopes.force(param).is_some_and(|(_, own)| own.get_ref() == value.get_ref())
        };
        shares_a_pool
            && self.served_as.as_deref().is_none_or(|served| served == own_name)
            && self.rules.force.iter().map(|(param, value)| (*param, value)).all(is_forced_already)
    }
}

impl RawMirror {
    pub fn build(
        &self,
        name: &Text,
        tables: &Tables,
        experiments: &[Experiment],
    ) -> Result<Mirror, BuildError> {
        if experiments.iter().any(|experiment| experiment.name == *name.get_ref()) {
            let message =
                format!("an experiment is named `{name}` too, and `report {name}` must mean one thing");
            return Err(BuildError::at(name, message));
        }
        if self.models.as_ref().is_some_and(Vec::is_empty) || self.keys.as_ref().is_some_and(Vec::is_empty) {
            let message = "an empty list of models or keys covers no request; leave it out to cover all";
            return Err(BuildError::at(name, message));
        }
        let pools = self.pool.as_ref().map(|names| pool_names(names, tables.pools)).transpose()?;
        let rules = Rules::forcing(&self.force)?;
        let force: BTreeMap<_, _> =
            rules.force.iter().map(|(param, value)| (param.name(), value.get_ref().json())).collect();
        let design = json!([pools, self.served_as, force]).to_string();
        let mirror = Mirror {
            name: plain_name(name)?,
            phase: blake3::hash(design.as_bytes()).to_hex()[..16].to_owned(),
            models: model_names(&self.models, tables.models)?
                .filter(|names| names.iter().all(|name| name != ANY_MODEL)),
            keys: key_names(&self.keys, tables.keys)?,
            share: share(&self.share, "share is a share of requests, from 0 to 1")?,
            concurrency: positive_count(&self.concurrency)?.unwrap_or(DEFAULT_CONCURRENCY),
            pools,
            served_as: self.served_as.clone(),
            rules,
        };
        for (model_name, model) in mirror.models(tables.models) {
            if mirror.changes_nothing_for(model_name, model) {
                return Err(BuildError::at(name, nothing_differs(&mirror, model_name, model)));
            }
            Scopes::new(None, Some(model), None).with_mirror(Some(&mirror.rules)).verify()?;
        }
        Ok(mirror)
    }
}

fn nothing_differs(mirror: &Mirror, name: &str, model: &Model) -> String {
    let Some(shared) = mirror.pools.iter().flatten().find(|pool| model.pools.contains(pool)) else {
        return format!(
            "mirror `{}` would run its copies of `{name}` just as their originals; give it another pool, served_as or force",
            mirror.name
        );
    };
    let hint = if model.pools.len() > 1 { " A model without `pool` is served by every pool." } else { "" };
    format!(
        "mirror `{}` copies `{name}` into pool `{shared}`, which serves that model's users too, and nothing else differs.\
         {hint} Give the mirror another pool, served_as or force, or give [models.{}] a `pool` without `{shared}`",
        mirror.name,
        toml::Value::from(name)
    )
}
