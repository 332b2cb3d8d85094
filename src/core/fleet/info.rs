//! What an inspection finds out about a backend, as far as that stays the same from one inspection to the next.

use std::sync::Arc;

use http::StatusCode;
use xxhash_rust::xxh3::Xxh3;

use crate::core::config::Pool;
use crate::core::drift::RunningSettings;
use crate::core::engine::{EngineSettings, Setting};
use crate::core::routing::Capacity;

#[derive(Clone, PartialEq)]
pub struct BackendInfo {
    pub profile: BackendProfile,
    /// The settings that drift is judged by.
    pub running: RunningSettings,
    /// Whether the backend has a render route, through which requests can be confirmed.
    pub renders: bool,
    /// The size of its prefix cache over all ranks, if it says.
    pub cache_tokens: Option<u64>,
    /// The most sequences that each rank runs at once, if it or its pool says.
    pub max_sequences: Option<u64>,
    /// The number of data-parallel ranks that a request can choose among.
    pub ranks: usize,
    /// Whether it runs with the flag that reports cached tokens, if it says.
    pub reports_cached: Option<bool>,
    /// The port at which decode workers reach an SGLang prefill worker.
    pub bootstrap_port: Option<u16>,
    /// The status with which it refuses to list its models for lack of the right key.
    pub key_refusal: Option<StatusCode>,
}

/// All that a plan depends on in a backend. A plan holds for a backend only while its profile equals the one that the
/// plan was made for.
#[derive(Clone)]
pub struct BackendProfile {
    pub settings: Arc<EngineSettings>,
    /// It is `None` if the backend does not list its models.
    pub models: Option<Arc<ModelList>>,
}

/// The models that a backend lists, each as a request has to spell it.
#[derive(PartialEq, Eq)]
pub struct ModelList {
    /// It comes first, so that lists that differ are told apart without reading them.
    hash: u64,
    /// The names are in the backend's own order.
    names: Vec<String>,
    /// The indexes of the names in alphabetical order.
    sorted: Vec<usize>,
}

impl BackendInfo {
    /// Returns the info of a backend that was never asked.
    pub fn assumed(settings: EngineSettings) -> Self {
        Self {
            running: RunningSettings { family: settings.dialect.engine.family, settings: Default::default() },
            profile: BackendProfile { settings: Arc::new(settings), models: None },
            renders: false,
            cache_tokens: None,
            max_sequences: None,
            ranks: 1,
            reports_cached: None,
            bootstrap_port: None,
            key_refusal: None,
        }
    }

    pub fn settings(&self) -> &Arc<EngineSettings> {
        &self.profile.settings
    }

    /// Returns the listed models, which are none if the backend does not list any.
    pub fn model_names(&self) -> &[String] {
        self.profile.models.as_deref().map(ModelList::names).unwrap_or_default()
    }

    /// Returns whether the backend has drifted, and its pool sends nothing to such a backend.
    pub fn is_excluded_from(&self, pool: &Pool) -> bool {
        pool.exclude_drifted && self.running.against_expect(&pool.expect).is_some()
    }

    pub fn capacity(&self) -> Capacity {
        let kv_tokens = self.cache_tokens.map(|tokens| tokens / self.ranks.max(1) as u64);
        Capacity { sequences: self.max_sequences, kv_tokens }
    }

    pub fn block_size(&self) -> Option<u64> {
        self.running.settings.get(&Setting::BlockSize)?.parse().ok()
    }

    pub fn has_prefix_cache(&self) -> bool {
        self.running.settings.get(&Setting::PrefixCaching).is_none_or(|on| on == "true")
    }

    /// Returns how many tokens the engine can report as cached when it holds a prefix of this length.
    pub fn cacheable(&self, tokens: u64) -> u64 {
        if !self.has_prefix_cache() {
            return 0;
        }
        tokens - tokens % self.block_size().unwrap_or(1).max(1)
    }
}

impl BackendProfile {
    /// Returns false only if the backend lists its models, and this one is not among them.
    pub fn may_serve(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|models| models.contains(model))
            || self.numbered_adapters().any(|it| it == model)
    }

    /// Returns the names of the adapters that the engine has by number, and does not list.
    pub fn numbered_adapters(&self) -> impl Iterator<Item = String> {
        let base = self.models.as_ref().and_then(|models| models.names().first());
        let count = self.settings.numbered_adapters.map_or(0, |adapters| adapters.count);
        base.into_iter().flat_map(move |base| (0..count).map(move |number| format!("{base}:{number}")))
    }

    pub fn has_settings(&self, settings: &Arc<EngineSettings>) -> bool {
        Arc::ptr_eq(&self.settings, settings) || self.settings == *settings
    }

    /// Takes over each part of `other` that equals its own. Alike backends then share memory and remembered plans,
    /// and compare at no cost.
    pub fn share_with(&mut self, other: &Self) {
        if self.has_settings(&other.settings) {
            self.settings = other.settings.clone();
        }
        if self.models == other.models {
            self.models.clone_from(&other.models);
        }
    }
}

impl PartialEq for BackendProfile {
    fn eq(&self, other: &Self) -> bool {
        self.models == other.models && self.has_settings(&other.settings)
    }
}

impl ModelList {
    pub fn new(names: Vec<String>) -> Self {
        let mut hasher = Xxh3::new();
        for name in &names {
            hasher.update(name.as_bytes());
        }
        let mut sorted: Vec<_> = (0..names.len()).collect();
        sorted.sort_by_key(|&index| &names[index]);
        Self { hash: hasher.digest(), names, sorted }
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn contains(&self, name: &str) -> bool {
        self.starting_with(name).next() == Some(name)
    }

    /// Returns the names that have this prefix, in alphabetical order.
    pub fn starting_with<'l>(&'l self, prefix: &str) -> impl Iterator<Item = &'l str> {
        let first = self.sorted.partition_point(|&index| self.names[index].as_str() < prefix);
        let rest = self.sorted[first..].iter().map(|&index| self.names[index].as_str());
        rest.take_while(move |name| name.starts_with(prefix))
    }
}
