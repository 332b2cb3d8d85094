//! A configuration with what is worked out from it once, for all the requests that run under it.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::standings::Standings;
use crate::core::config::{Config, answering_pools, base_of};
use crate::core::sampling::PlanCache;

pub struct ActiveConfig {
    pub config: Arc<Config>,
    pub plans: PlanCache,
    /// The pools, parted into the smallest sets such that no model, arm or mirror has pools in two of them. Each set has
    /// a scheduler of its own.
    pub pool_sets: Vec<BTreeSet<String>>,
    pub standings: Standings,
    /// The pools that some model or arm has, and so not only mirrors.
    users_pools: BTreeSet<String>,
    /// The names of the entries in `[models]`, by the name that each has at the engine.
    entries_by_served_name: HashMap<String, Vec<String>>,
}

impl ActiveConfig {
    pub fn new(config: Arc<Config>) -> Arc<Self> {
        let mut entries_by_served_name: HashMap<_, Vec<_>> = HashMap::default();
        for (entry, model) in &config.models {
            let served = model.served_as.as_ref().unwrap_or(entry);
            entries_by_served_name.entry(served.clone()).or_default().push(entry.clone());
        }
        let pool_sets = pool_sets(&config);
        let users_pools = users_choices(&config).flatten().cloned().collect();
        Arc::new(Self {
            users_pools,
            plans: PlanCache::default(),
            standings: Standings::new(&config, &pool_sets),
            pool_sets,
            entries_by_served_name,
            config,
        })
    }

    /// Returns the entry in `[models]` that stands for the model that `pool` calls `served`, or for its base.
    pub fn entry_for(&self, pool: &str, served: &str) -> Option<&str> {
        let names = [Some(served), base_of(served)].into_iter().flatten();
        let entries = names.filter_map(|name| self.entries_by_served_name.get(name)).flatten();
        let uses_pool = |entry: &&String| self.config.models[*entry].pools.iter().any(|name| name == pool);
        entries.filter(uses_pool).min().map(String::as_str)
    }

    /// Returns whether requests other than mirrors' copies can be answered by this pool.
    pub fn serves_users(&self, pool: &str) -> bool {
        self.config.models.is_empty() && !self.only_prefills(pool) || self.users_pools.contains(pool)
    }

    /// Returns whether users' requests run in this pool, whole or their prefill leg.
    pub fn works_for_users(&self, pool: &str) -> bool {
        let mut pools = self.config.pools.iter();
        self.serves_users(pool)
            || pools.any(|(name, it)| {
                it.prefill.as_ref().is_some_and(|side| side.pool == pool) && self.serves_users(name)
            })
    }

    pub fn only_prefills(&self, pool: &str) -> bool {
        self.config.pools.get(pool).is_some_and(|pool| pool.is_prefill)
    }

    pub fn pool_set_of(&self, pool: &str) -> usize {
        self.pool_sets.iter().position(|set| set.contains(pool)).unwrap_or_default()
    }
}

/// Returns the list of pools of each model, and of each arm that has one.
pub fn users_choices(config: &Config) -> impl Iterator<Item = &Vec<String>> {
    let arms = config.experiments.iter().flat_map(|experiment| experiment.arms());
    config.models.values().map(|model| &model.pools).chain(arms.filter_map(|arm| arm.pools.as_ref()))
}

fn pool_sets(config: &Config) -> Vec<BTreeSet<String>> {
    // Without `[models]`, a request may go to any pool that lists its model.
    let any_pool = config.models.is_empty().then(|| answering_pools(&config.pools));
    let of_mirrors = config.mirrors.iter().filter_map(|mirror| mirror.pools.as_ref());
    let choices: BTreeSet<_> = users_choices(config).chain(of_mirrors).chain(&any_pool).collect();
    let mut sets: Vec<_> = config.pools.keys().map(|pool| BTreeSet::from([pool.clone()])).collect();
    for pools in choices {
        let touched = sets.extract_if(.., |set| pools.iter().any(|pool| set.contains(pool)));
        let joined = touched.flatten().collect();
        sets.push(joined);
    }
    sets
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    #[test]
    fn pools_share_a_set_only_if_a_request_can_choose_between_them() {
        let pools: String =
            ('a'..='d').map(|pool| format!("[pools.{pool}]\nbackends = ['{pool}:1']\n")).collect();
        let arms = "[experiments.e]\nunit = ['key']\narms.x.pool = 'a'\narms.y.pool = ['c', 'd']";
        for (rules, expected) in [
            ("", "abcd"),
            ("[models.m]", "abcd"),
            ("[models.m]\npool = 'a'\n[models.n]\npool = 'b'", "a b c d"),
            ("[models.m]\npool = ['a', 'b']\n[models.n]\npool = ['b', 'c']", "abc d"),
            (&format!("[keys.k]\nsecrets = ['env:K']\n[models.m]\npool = 'a'\n{arms}"), "a b cd"),
        ] {
            let sets = pool_sets(&parse(&format!("{pools}{rules}")).unwrap());
            let mut sets: Vec<String> = sets.into_iter().map(String::from_iter).collect();
            sets.sort();
            assert_eq!(sets.join(" "), expected, "{rules}");
        }
    }
}
