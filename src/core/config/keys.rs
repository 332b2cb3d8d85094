//! The `[keys]` tables.

use std::collections::{BTreeMap, HashMap};

use super::error::BuildError;
use super::raw::{Named, RawKey, Text};
use super::read::{model_names, parse_list};
use super::secret::hash_secret;
use super::{ANY_MODEL, Model, Outside, Quota, RuleSetId, Rules, base_of};

/// One entry of `[keys]`: a caller, what it may use, and the rules over its requests.
#[derive(Debug)]
pub struct Key {
    /// The hashes of its secrets, which compare in constant time.
    pub(super) secrets: Vec<blake3::Hash>,
    /// The models that it may use, or `None` for all.
    pub models: Option<Vec<String>>,
    pub rules: Rules,
    /// A warning about what the client sent becomes a refusal.
    pub strict: bool,
    /// Its requests run exactly the values that they sent, or are refused.
    pub exact: bool,
    pub quota: Quota,
    /// Keys with the same id give every request the same plan.
    pub rule_set: RuleSetId,
}

impl Key {
    /// Returns whether the key may ask for `model`. A key that may use a base may use its adapters.
    pub fn may_use(&self, model: &str) -> bool {
        let allows = |name: &String| name == model || name == ANY_MODEL || base_of(model) == Some(name);
        self.models.as_ref().is_none_or(|models| models.iter().any(allows))
    }
}

impl RawKey {
    pub(super) fn build(
        &self,
        name: &Text,
        models: &BTreeMap<String, Model>,
        outside: &Outside,
    ) -> Result<Key, BuildError> {
        if self.secrets.is_empty() {
            let message = format!("key `{name}` needs secrets = [\"env:NAME\"] or [\"file:PATH\"]");
            return Err(BuildError::at(name, message));
        }
        let verbs = self.verbs();
        if self.exact && !(verbs.default.is_empty() && verbs.force.is_empty()) {
            let message = "an exact key runs only what it sends, so it takes no default or force";
            return Err(BuildError::at(name, message));
        }
        let mut key = Key {
            secrets: parse_list(&self.secrets, |reference| hash_secret(reference, outside))?,
            models: model_names(&self.models, models)?,
            rules: Rules::build(verbs)?,
            strict: self.strict,
            exact: self.exact,
            quota: Quota::build(self)?,
            rule_set: RuleSetId::default(),
        };
        key.rule_set = RuleSetId::of_key(&key);
        Ok(key)
    }
}

/// Maps the hash of each secret to its key's name, and refuses a secret that two keys share.
pub(super) fn names_by_secret(
    raw: &Named<RawKey>,
    keys: &BTreeMap<String, Key>,
) -> Result<HashMap<blake3::Hash, String>, BuildError> {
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
