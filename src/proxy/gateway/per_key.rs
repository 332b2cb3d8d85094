//! The small tables that each key has to itself, so that another key's flood cannot use them up.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower::retry::budget::{Budget, TpsBudget};

use super::aliases::Aliases;
use crate::core::config::Config;
use crate::core::holdings::Holder;
use crate::core::sync::lock;

/// It has an entry for each configured key that has sent a request.
pub struct PerKey {
    keyless: Arc<KeyTables>,
    keys: Mutex<HashMap<Arc<str>, Arc<KeyTables>>>,
}

pub struct KeyTables {
    pub aliases: Aliases,
    /// The retries that are the key's even when others have spent the gateway's: 1 a second, and a fifth of its traffic.
    retry_budget: TpsBudget,
}

impl PerKey {
    pub fn new() -> Self {
        Self { keyless: KeyTables::new(), keys: Mutex::default() }
    }

    pub fn of(&self, holder: &Holder) -> Arc<KeyTables> {
        let Some(name) = holder else { return self.keyless.clone() };
        lock(&self.keys).entry(name.clone()).or_insert_with(KeyTables::new).clone()
    }

    /// Forgets the keys that `config` does not have.
    pub fn retain_keys_of(&self, config: &Config) {
        lock(&self.keys).retain(|name, _| config.keys.contains_key(&**name));
    }
}

impl KeyTables {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            aliases: Aliases::new(),
            retry_budget: TpsBudget::new(Duration::from_secs(10), 1, 0.2),
        })
    }

    /// Counts a request towards the key's retries, and towards the gateway's.
    pub fn deposit(&self, shared: &TpsBudget) {
        self.retry_budget.deposit();
        shared.deposit();
    }

    /// Returns whether a retry is allowed. It is taken from both budgets, so a lone key has no more than the gateway's.
    pub fn withdraw(&self, shared: &TpsBudget) -> bool {
        let is_in_own = self.retry_budget.withdraw();
        shared.withdraw() || is_in_own
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_key_that_has_spent_the_gateways_retries_and_aliases_leaves_another_its_own() {
        let (per_key, shared) = (PerKey::new(), TpsBudget::new(Duration::from_secs(10), 10, 0.2));
        let [a, b] = ["a", "b"].map(|name| per_key.of(&Some(name.into())));
        let retries = |key: &KeyTables| (0..1000).filter(|_| key.withdraw(&shared)).count();
        b.aliases.insert(1);
        for name in 2..502 {
            a.deposit(&shared);
            a.aliases.insert(name);
        }
        assert_eq!([retries(&a), retries(&b)], [200, 10]);
        assert!(b.aliases.contains(1) && !a.aliases.contains(1));
    }
}
