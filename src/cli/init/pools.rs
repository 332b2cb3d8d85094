//! Which backends make one pool: those that run alike, so that one `expect` holds for all of them.

use crate::core::config::BaseUrl;
use crate::core::drift::RunningSettings;
use crate::core::engine::Setting;
use crate::proxy::backends::BackendInfo;

const MAX_NAME: usize = 32;

pub struct Group {
    /// The pool's. It needs no quotes.
    pub name: String,
    /// Never empty.
    pub backends: Vec<(BaseUrl, BackendInfo)>,
}

impl Group {
    pub fn all(up: Vec<(BaseUrl, BackendInfo)>) -> Vec<Self> {
        let mut groups: Vec<Self> = Vec::new();
        for (url, seen) in up {
            if let Some(group) = groups.iter_mut().find(|group| *group.running() == seen.running) {
                group.backends.push((url, seen));
                continue;
            }
            let stem = stem(seen.models.iter().flatten().next().map_or("", String::as_str));
            let mut name = stem.clone();
            for number in (2..).take(groups.len()) {
                if groups.iter().any(|group| group.name == name) {
                    name = format!("{stem}-{number}");
                }
            }
            groups.push(Self { name, backends: vec![(url, seen)] });
        }
        groups
    }

    pub fn running(&self) -> &RunningSettings {
        &self.backends[0].1.running
    }

    /// Adapters too, and a name once for each backend that lists it.
    pub fn models(&self) -> impl Iterator<Item = &str> {
        self.backends.iter().flat_map(|(_, seen)| seen.models.iter().flatten()).map(String::as_str)
    }

    /// What lies behind a served name, which may be any word. `None` for an adapter, or where that is unclear.
    pub fn checkpoint<'a>(&'a self, served: &'a str) -> Option<&'a str> {
        let known: Vec<_> = self.running().settings.get(&Setting::Model)?.split(", ").collect();
        let paths: Vec<_> =
            known.iter().filter(|name| self.models().all(|listed| listed != **name)).collect();
        match paths[..] {
            _ if !known.contains(&served) => None,
            [] => Some(served),
            [path] => Some(path),
            _ => None,
        }
    }

    /// Each setting that both show, with its value here and there.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (Setting, &'a str, &'a str)> {
        self.running().settings.iter().filter_map(|(setting, here)| {
            let there = other.running().settings.get(setting).filter(|there| *there != here)?;
            Some((*setting, here.as_str(), there.as_str()))
        })
    }
}

/// `qwen3-32b` for `Qwen/Qwen3-32B`.
fn stem(model: &str) -> String {
    let last = model.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    let words = last.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = words.collect::<Vec<_>>().join("-");
    stem.truncate(MAX_NAME);
    if stem.is_empty() { "pool".into() } else { stem }
}
