//! Identifies sets of rules by their content, so that keys and models with equal rules are planned once.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::json;

use super::{ANY_MODEL, Key, Model, Profile, Rules, Switch, base_of};
use crate::core::config::rules::{Allowed, Bounds};
use crate::core::engine::Value;

/// A digest of everything that planning reads from a key, a model or one table of rules.
///
/// Two keys (or two models, or two tables) with the same id give every request the same plan, whatever their names
/// and whichever configuration they are from. The default id is that of an empty table, and of a key that
/// changes no plan. Ids are never stored, so the digest may change between releases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct RuleSetId([u64; 2]);

// Each digest names every field, so that a new one cannot be forgotten here.
impl RuleSetId {
    /// Returns the id of a caller's rules. A caller without a key is planned like a key without rules.
    pub fn of_caller(key: Option<&Key>) -> Self {
        key.map(|key| key.rule_set).unwrap_or_default()
    }

    pub(super) fn of_rules(rules: &Rules) -> Self {
        if rules.is_empty() {
            return Self::default();
        }
        let Rules { default, force, clamp, allow, forbid, id: _ } = rules;
        let bounds =
            |Bounds { min, max }: &Bounds| json!([min, max].map(|end| end.as_ref().map(Value::json)));
        let allowed = |allowed: &Allowed| match allowed {
            Allowed::Within(within) => json!({"within": bounds(within)}),
            Allowed::OneOf(values) => json!({"one_of": values.iter().map(Value::json).collect::<Vec<_>>()}),
        };
        Self::digest(&json!([
            map_values(default, |value| value.get_ref().json()),
            map_values(force, |value| value.get_ref().json()),
            map_values(clamp, |clamp| bounds(clamp.get_ref())),
            map_values(allow, allowed),
            forbid,
        ]))
    }

    pub(super) fn of_key(key: &Key) -> Self {
        let Key {
            rules,
            strict,
            exact,
            scores_others: _,
            secrets: _,
            expires: _,
            models: _,
            quota: _,
            priority: _,
            weight: _,
            rule_set: _,
        } = key;
        if rules.is_empty() && !strict && !exact {
            return Self::default();
        }
        Self::digest(&json!([rules.id, strict, exact]))
    }

    pub(super) fn of_model(model: &Model) -> Self {
        let Model { mode, switch, preset, profile, shadow, strict, pools: _, served_as: _, rule_set: _ } =
            model;
        let switch = switch.as_ref().map(|Switch { keys, effort, text, ignores_effort, default }| {
            json!([keys, effort, text, ignores_effort, default])
        });
        let ids = |Profile { general, thinking, non_thinking }: &Profile| {
            [general.id, thinking.id, non_thinking.id]
        };
        let preset = preset.map(|preset| ids(&preset.profile));
        Self::digest(&json!([mode, switch, preset, ids(profile), shadow.id, strict]))
    }

    fn digest(content: &serde_json::Value) -> Self {
        let digest = xxhash_rust::xxh3::xxh3_128(content.to_string().as_bytes());
        Self([(digest >> 64) as u64, digest as u64])
    }
}

fn map_values<K, V, T>(map: &BTreeMap<K, V>, convert: impl Fn(&V) -> T) -> Vec<(&K, T)> {
    map.iter().map(|(key, value)| (key, convert(value))).collect()
}

/// Finds the distinct rule sets among the keys that may use a model, without visiting every key.
pub struct KeyIndex<'c> {
    /// The first key of each rule set.
    all: Vec<&'c Key>,
    /// For each name in the keys' `models`, the first key of each rule set that lists it, with its position.
    /// Keys without a list are under [`ANY_MODEL`].
    by_model: HashMap<&'c str, Vec<(usize, &'c Key)>>,
}

impl<'c> KeyIndex<'c> {
    pub fn new(keys: impl IntoIterator<Item = &'c Key>) -> Self {
        let mut index = Self { all: Vec::new(), by_model: HashMap::new() };
        let mut seen = HashSet::new();
        let mut seen_by_model = HashSet::new();
        for (position, key) in keys.into_iter().enumerate() {
            if seen.insert(key.rule_set) {
                index.all.push(key);
            }
            let names = match &key.models {
                Some(names) => names.iter().map(String::as_str).collect(),
                None => vec![ANY_MODEL],
            };
            for name in names {
                if seen_by_model.insert((name, key.rule_set)) {
                    index.by_model.entry(name).or_default().push((position, key));
                }
            }
        }
        index
    }

    /// Returns the first key of each rule set that may use `model`, in the order in which the keys were given.
    /// Any key may ask for some name that falls under [`ANY_MODEL`].
    pub fn keys_for(&self, model: &str) -> Vec<&'c Key> {
        if model == ANY_MODEL {
            return self.all.clone();
        }
        let names = [Some(ANY_MODEL), Some(model), base_of(model)].into_iter().flatten();
        let mut found: Vec<_> = names.filter_map(|name| self.by_model.get(name)).flatten().collect();
        found.sort_by_key(|(position, _)| *position);
        let mut seen = HashSet::new();
        found.into_iter().map(|(_, key)| *key).filter(|key| seen.insert(key.rule_set)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    const RULES: [&str; 13] = [
        "",
        "strict = true",
        "default.top_k = 5",
        "default.top_k = 6",
        "default.seed = 5",
        "force.top_k = 5",
        "force.stop = ['a']",
        "force.stop = ['b']",
        "clamp.top_k.min = 5",
        "clamp.top_k.max = 5",
        "allow.top_k.max = 5",
        "allow.top_k = [5]",
        "forbid = ['top_k']",
    ];

    fn assert_distinct(ids: impl Iterator<Item = RuleSetId>, count: usize) {
        assert_eq!(ids.collect::<HashSet<_>>().len(), count);
    }

    #[test]
    fn keys_share_an_id_exactly_if_they_plan_alike() {
        let variants = [&RULES[..], &["exact = true"]].concat();
        let mut text = String::new();
        for (n, rules) in variants.iter().enumerate() {
            text += &format!("[keys.a{n}]\nsecrets = ['env:A{n}']\n{rules}\n");
            text +=
                &format!("[keys.b{n}]\nsecrets = ['env:B{n}']\nmodels = ['m']\nconcurrency = 2\n{rules}\n");
        }
        let keys = parse(&text).unwrap().keys;
        for n in 0..variants.len() {
            assert_eq!(keys[&format!("a{n}")].rule_set, keys[&format!("b{n}")].rule_set);
        }
        assert_distinct(keys.values().map(|key| key.rule_set), variants.len());
    }

    #[test]
    fn models_share_an_id_exactly_if_they_plan_alike() {
        let own = [
            "mode = 'thinking'",
            "mode = 'non_thinking'",
            "preset = 'qwen3'",
            "preset = 'gpt-oss'",
            "switch.keys = ['enable_thinking']",
            "switch.keys = ['thinking']",
            "switch.effort = 'low'",
            "switch.text = true",
            "switch = { text = true, ignores_effort = true }",
            "switch.default = 'thinking'",
            "thinking.force.top_k = 5",
            "non_thinking.force.top_k = 5",
            "shadow.force.top_k = 5",
        ];
        let variants = [RULES, own].concat();
        let mut text = String::from("[pools.p]\nbackends = ['a:1']\n[pools.q]\nbackends = ['b:1']\n");
        for (n, rules) in variants.iter().enumerate() {
            text += &format!("[models.a{n}]\n{rules}\n[models.b{n}]\npool = 'q'\nserved_as = 'x'\n{rules}\n");
        }
        let models = parse(&text).unwrap().models;
        for n in 0..variants.len() {
            assert_eq!(models[&format!("a{n}")].rule_set, models[&format!("b{n}")].rule_set);
        }
        assert_distinct(models.values().map(|model| model.rule_set), variants.len());
    }

    #[test]
    fn a_switch_that_an_arm_gives_a_model_is_part_of_its_id() {
        let text = "[models.m]\n[models.n]\n[experiments.e]\nunit = ['key']\nmodels = ['m']\n\
                    arms.a = {}\narms.b.mode = 'thinking'";
        let models = parse(text).unwrap().models;
        assert_ne!(models["m"].rule_set, models["n"].rule_set);
    }

    #[test]
    fn the_index_gives_the_first_key_of_each_rule_set_that_may_use_a_model() {
        let lists = [
            "models = ['n']",
            "models = ['m:x']",
            "models = ['m', 'n']",
            "models = []",
            "models = ['*']",
            "",
        ];
        let mut text = String::new();
        for n in 0..14 {
            text += &format!("[keys.k{n:02}]\nsecrets = ['env:K{n}']\n{}\n{}\n", lists[n % 6], RULES[n % 5]);
        }
        let keys = parse(&text).unwrap().keys;
        let index = KeyIndex::new(keys.values());
        for model in ["m", "m:x", "m:y", "n", "other", ANY_MODEL] {
            let mut seen = HashSet::new();
            let allowed = keys.values().filter(|key| model == ANY_MODEL || key.may_use(model));
            let expected: Vec<_> =
                allowed.filter(|key| seen.insert(key.rule_set)).map(|key| &key.secrets).collect();
            assert_eq!(
                index.keys_for(model).iter().map(|key| &key.secrets).collect::<Vec<_>>(),
                expected,
                "{model}"
            );
        }
    }
}
