//! Where each key stands among those that may use the same pools. The scheduler keeps room for them by this.

use std::collections::{BTreeMap, BTreeSet};

use xxhash_rust::xxh3::xxh3_64;

use crate::core::config::{ANY_MODEL, Config, Key};
use crate::core::routing::{KeyId, Tenant};

/// For each set of pools, how many callers of each priority may use it. Those without a key count as one.
pub struct Standings(Vec<BTreeMap<i32, usize>>);

impl Standings {
    pub fn new(config: &Config, pool_sets: &[BTreeSet<String>]) -> Self {
        let count = |pools| {
            let keys = config.keys.values().filter(|key| may_reach(config, key, pools));
            let keyless = config.anonymous.then_some(Tenant::default().priority);
            let mut callers = BTreeMap::new();
            for priority in keys.map(|key| key.priority).chain(keyless) {
                *callers.entry(priority).or_default() += 1;
            }
            callers
        };
        Self(pool_sets.iter().map(count).collect())
    }

    /// Returns the tenant that the key with this name is in `scope`, which lies in the set of pools `pool_set`.
    pub fn tenant(&self, config: &Config, name: Option<&str>, pool_set: usize, scope: u64) -> Tenant {
        // Without keys, all requests are in one order, also where two models meet on an engine.
        if config.keys.is_empty() {
            return Tenant::default();
        }
        let mut tenant = Tenant { scope, ..Tenant::default() };
        if let Some((name, key)) = name.and_then(|name| config.keys.get_key_value(name)) {
            tenant.key = KeyId(xxh3_64(name.as_bytes()));
            (tenant.priority, tenant.weight) = (key.priority, key.weight);
        }
        if let Some(callers) = self.0.get(pool_set) {
            let higher = callers.range(tenant.priority + 1..).take(u8::MAX.into());
            tenant.outranked_by = higher.count() as u8;
            tenant.has_equals = callers.get(&tenant.priority).is_some_and(|&count| count > 1);
        }
        tenant
    }
}

fn may_reach(config: &Config, key: &Key, pools: &BTreeSet<String>) -> bool {
    // Without an entry in `[models]`, a model may be in any pool.
    let is_served = |name: &String| {
        name == ANY_MODEL
            || config.model(name).is_none_or(|(_, model)| model.pools.iter().any(|pool| pools.contains(pool)))
    };
    key.models.as_ref().is_none_or(|names| names.iter().any(is_served))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    /// Returns the tenant of a key in scope 7 of pool `p`.
    fn tenant(keys: &str, name: Option<&str>) -> Tenant {
        let pools = "[pools.p]\nbackends = ['p:1']\n[pools.q]\nbackends = ['q:1']\n";
        let config = parse(&format!("{pools}[models.other]\npool = 'q'\n{keys}")).unwrap();
        Standings::new(&config, &[["p".to_owned()].into()]).tenant(&config, name, 0, 7)
    }

    #[test]
    fn without_keys_every_request_has_the_same_tenant() {
        assert_eq!(tenant("", None), Tenant::default());
    }

    #[test]
    fn only_keys_that_may_use_the_pools_count() {
        let key = |name, rest| format!("[keys.{name}]\nsecrets = ['env:THE_SECRET_OF_KEY_{name}']\n{rest}\n");
        let keys = [
            key("a", "priority = 2"),
            key("b", "priority = 2"),
            key("c", "priority = 1\nmodels = ['other']"),
            key("d", ""),
        ];
        let standing = |name| {
            let Tenant { scope, outranked_by, has_equals, .. } = tenant(&keys.concat(), Some(name));
            (scope, outranked_by, has_equals)
        };
        assert_eq!(["a", "d"].map(standing), [(7, 0, true), (7, 1, false)]);
    }
}
