//! Counts things by kind, for at most so many kinds.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

/// A value for each of at most `MAX` keys. In JSON, each group is one object with the members of both.
pub struct Groups<K, V, const MAX: usize> {
    pub listed: BTreeMap<K, V>,
    /// How often a further key found no room.
    pub others: u64,
}

pub type Tally<K, const MAX: usize> = Groups<K, Count, MAX>;

#[derive(Default, Serialize)]
pub struct Count {
    pub count: u64,
}

impl<K: Ord, V: Default, const MAX: usize> Groups<K, V, MAX> {
    /// Returns the key's value, or counts it among the others.
    pub fn group(&mut self, key: K) -> Option<&mut V> {
        if self.listed.len() >= MAX && !self.listed.contains_key(&key) {
            self.others += 1;
            return None;
        }
        Some(self.listed.entry(key).or_default())
    }
}

impl<K: Ord, const MAX: usize> Tally<K, MAX> {
    pub fn count(&mut self, key: K) {
        if let Some(group) = self.group(key) {
            group.count += 1;
        }
    }
}

impl<K, V, const MAX: usize> Default for Groups<K, V, MAX> {
    fn default() -> Self {
        Self { listed: BTreeMap::new(), others: 0 }
    }
}

impl<K: Serialize, V: Serialize, const MAX: usize> Serialize for Groups<K, V, MAX> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Group<'g, K, V> {
            #[serde(flatten)]
            key: &'g K,
            #[serde(flatten)]
            value: &'g V,
        }
        #[derive(Serialize)]
        struct All<'g, K, V> {
            listed: Vec<Group<'g, K, V>>,
            others: u64,
        }
        let listed = self.listed.iter().map(|(key, value)| Group { key, value }).collect();
        All { listed, others: self.others }.serialize(serializer)
    }
}
