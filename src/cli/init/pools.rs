//! Groups backends with equal settings into pools, so that one `expect` table holds for a whole pool.

use super::weights::{NoReference, Reference};
use crate::core::config::BaseUrl;
use crate::core::drift::RunningSettings;
use crate::core::engine::{Pairing, Role, Setting};
use crate::core::fleet::BackendInfo;

const MAX_NAME_LEN: usize = 32;

/// Backends that run with equal settings, and so become one pool.
pub struct BackendGroup {
    /// The pool's name, which is a bare TOML key.
    pub name: String,
    /// The members. There is at least one.
    pub backends: Vec<(BaseUrl, BackendInfo)>,
    pub reference: Result<Reference, NoReference>,
}

impl BackendGroup {
    /// Groups the backends that answered by their settings.
    pub fn all(up: Vec<(BaseUrl, BackendInfo)>) -> Vec<Self> {
        let mut groups: Vec<Self> = Vec::new();
        for (url, info) in up {
            let pairing = &info.settings().pairing;
            let is_alike = |group: &&mut Self| {
                *group.running() == info.running && group.pairing().side() == pairing.side()
            };
            if let Some(group) = groups.iter_mut().find(is_alike) {
                group.backends.push((url, info));
                continue;
            }
            let mut stem = pool_name(info.model_names().first().map_or("", String::as_str));
            if let Some(role) = pairing.side() {
                stem += &format!("-{role}");
            }
            let mut name = stem.clone();
            let mut number = 1;
            while groups.iter().any(|group| group.name == name) {
                number += 1;
                name = format!("{stem}-{number}");
            }
            let reference = Err(NoReference::NotTaken("the pool has only just been formed"));
            groups.push(Self { name, backends: vec![(url, info)], reference });
        }
        groups
    }

    pub fn running(&self) -> &RunningSettings {
        &self.backends[0].1.running
    }

    pub fn pairing(&self) -> &Pairing {
        &self.backends[0].1.settings().pairing
    }

    /// Returns the group that prefills for this one, if these are decode workers and there is one with their model.
    pub fn prefill_among<'g>(&self, groups: &'g [Self]) -> Option<&'g Self> {
        let fits = |other: &&Self| {
            other.pairing().role == Some(Role::Prefill)
                && other.running().family == self.running().family
                && other.models().any(|model| self.models().next() == Some(model))
        };
        groups.iter().find(fits).filter(|_| self.pairing().role == Some(Role::Decode))
    }

    /// Returns whether these are prefill workers that one of `groups` uses.
    pub fn prefills_for(&self, groups: &[Self]) -> bool {
        groups.iter().filter_map(|group| group.prefill_among(groups)).any(|prefill| prefill.name == self.name)
    }

    /// Returns the names that the backends list, adapters included. A name repeats if several list it.
    pub fn models(&self) -> impl Iterator<Item = &str> {
        self.backends.iter().flat_map(|(_, info)| info.model_names()).map(String::as_str)
    }

    /// Returns the checkpoint behind a served name, or `None` for an adapter or where it is ambiguous.
    pub fn checkpoint<'a>(&'a self, served: &'a str) -> Option<&'a str> {
        let known: Vec<_> = self.running().settings.get(&Setting::Model)?.split(", ").collect();
        if !known.contains(&served) {
            return None;
        }
        // A name that the engine reports but does not serve is the checkpoint's path.
        let paths: Vec<_> =
            known.iter().filter(|name| self.models().all(|listed| listed != **name)).collect();
        match paths[..] {
            [] => Some(served),
            [path] => Some(path),
            _ => None,
        }
    }

    /// Returns each setting that both groups report with different values: this group's, then the other's.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (Setting, &'a str, &'a str)> {
        self.running().settings.iter().filter_map(|(setting, here)| {
            let there = other.running().settings.get(setting).filter(|there| *there != here)?;
            Some((*setting, here.as_str(), there.as_str()))
        })
    }
}

/// Derives a pool's name from a model's: `qwen3-32b` from `Qwen/Qwen3-32B`.
fn pool_name(model: &str) -> String {
    let last = model.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    let words = last.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = words.collect::<Vec<_>>().join("-");
    stem.truncate(MAX_NAME_LEN);
    if stem.is_empty() { "pool".into() } else { stem }
}
