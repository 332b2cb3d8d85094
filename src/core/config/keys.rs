//! The `[keys]` tables.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::error::BuildError;
use super::expiry::expires;
use super::located::Located;
use super::raw::{Named, RawKey, Text};
use super::read::{model_names, parse_list};
use super::secret::SecretHash;
use super::{ANY_MODEL, Model, Outside, Quota, Routing, RuleSetId, Rules, base_of};
use crate::core::routing::QueueOrder;

/// One entry of `[keys]`: a caller, what it may use, and the rules over its requests.
#[derive(Debug)]
pub struct Key {
    /// It may have none, if tokens can name it.
    pub(super) secrets: Vec<SecretHash>,
    /// Requests that arrive from this moment on are refused.
    pub expires: Option<Timestamp>,
    /// The models that it may use, or `None` for all.
    pub models: Option<Vec<String>>,
    pub rules: Rules,
    /// A warning about what the client sent becomes a refusal.
    pub strict: bool,
    /// Its requests run exactly the values that they sent, or are refused.
    pub exact: bool,
    /// Its feedback counts for other keys' requests too.
    pub scores_others: bool,
    pub quota: Quota,
    /// Keys with a higher priority are served first.
    pub priority: i32,
    /// Its share of the tokens served, beside other keys of its priority.
    pub weight: f64,
    /// Keys with the same id give every request the same plan.
    pub rule_set: RuleSetId,
}

impl Key {
    /// Returns whether the key may ask for `model`. A key that may use a base may use its adapters.
    pub fn may_use(&self, model: &str) -> bool {
        let allows = |name: &String| name == model || name == ANY_MODEL || base_of(model) == Some(name);
        self.models.as_ref().is_none_or(|models| models.iter().any(allows))
    }

    /// Returns the hash of its first secret, if it has any.
    pub(super) fn first_secret(&self) -> Option<&[u8]> {
        self.secrets.first().map(SecretHash::as_bytes)
    }
}

impl RawKey {
    pub(super) fn build(
        &self,
        name: &Text,
        models: &BTreeMap<String, Model>,
        outside: &Outside,
    ) -> Result<Key, BuildError> {
        let verbs = self.verbs();
        if self.exact && !(verbs.default.is_empty() && verbs.force.is_empty()) {
            let message = "an exact key runs only what it sends, so it takes no default or force";
            return Err(BuildError::at(name, message));
        }
        let mut key = Key {
            secrets: parse_list(&self.secrets, |reference| SecretHash::read(reference, outside))?,
            expires: self.expires.as_ref().map(expires).transpose()?,
            models: model_names(&self.models, models)?,
            rules: Rules::build(verbs)?,
            strict: self.strict,
            exact: self.exact,
            scores_others: self.scores_others,
            quota: Quota::build(self)?,
            priority: priority(self.priority.as_ref())?,
            weight: weight(self.weight.as_ref())?,
            rule_set: RuleSetId::default(),
        };
        key.rule_set = RuleSetId::of_key(&key);
        Ok(key)
    }
}

fn priority(raw: Option<&Located<i64>>) -> Result<i32, BuildError> {
    let Some(raw) = raw else { return Ok(0) };
    match *raw.get_ref() {
        priority @ -1000..=1000 => Ok(priority as i32),
        _ => Err(BuildError::at(raw, "a priority is a whole number from -1000 to 1000")),
    }
}

fn weight(raw: Option<&Located<f64>>) -> Result<f64, BuildError> {
    let Some(raw) = raw else { return Ok(1.0) };
    match *raw.get_ref() {
        weight @ 0.001..=1e6 => Ok(weight),
        _ => Err(BuildError::at(raw, "a weight is a number from 0.001 to 1000000")),
    }
}

/// Only the queue shares by weight, so without one a weight would silently do nothing.
pub(super) fn refuse_idle_weights(raw: &Named<RawKey>, routing: &Routing) -> Result<(), BuildError> {
    match raw.values().find_map(|key| key.weight.as_ref()) {
        Some(weight) if routing.options.order == QueueOrder::Off => {
            Err(BuildError::at(weight, "a weight needs the queue, and queue.order is \"off\""))
        }
        _ => Ok(()),
    }
}

/// Refuses a key that nobody could use, and one that expects tokens where there is no `[jwt]`.
pub(super) fn refuse_unreachable(raw: &Named<RawKey>, has_jwt: bool) -> Result<(), BuildError> {
    for (name, key) in raw {
        if !has_jwt && key.claim_values.is_some() {
            return Err(BuildError::at(
                name,
                format!("key `{name}` has claim_values, which need a [jwt] table"),
            ));
        }
        let takes_tokens = has_jwt && key.claim_values.as_ref().is_none_or(|values| !values.is_empty());
        if key.secrets.is_empty() && !takes_tokens {
            let message = format!(
                "key `{name}` needs secrets = [\"env:NAME\"], [\"file:PATH\"] or a hash, unless tokens of [jwt] name it"
            );
            return Err(BuildError::at(name, message));
        }
    }
    Ok(())
}

/// Maps the hash of each secret to its key's name, and refuses a secret that two keys share.
pub(super) fn names_by_secret(
    raw: &Named<RawKey>,
    keys: &BTreeMap<String, Key>,
) -> Result<HashMap<SecretHash, String>, BuildError> {
    let mut names = HashMap::new();
    for (name, key) in raw.keys().zip(keys.values()) {
        for secret in &key.secrets {
            if let Some(other) = names.insert(*secret, name.get_ref().clone())
                && other != *name.get_ref()
            {
                return Err(BuildError::at(name, format!("keys `{other}` and `{name}` share a secret")));
            }
        }
    }
    Ok(names)
}
