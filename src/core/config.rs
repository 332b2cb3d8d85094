//! The operator's intent: TOML text becomes file types with spans, and those become a [`Config`]
//! that is valid and never changes.

mod address;
mod audit;
mod build;
mod changes;
mod digest;
mod discovery;
mod error;
mod expect;
mod experiment;
mod file;
mod hints;
mod limits;
mod mode;
mod pools;
mod preset;
mod quantity;
mod quota;
mod read;
mod routing;
mod rule_set;
mod rules;
mod secret;
mod share;
mod tls;
mod unit;
mod verify;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use address::{BaseUrl, listen_address};
pub use audit::{Audit, Content};
pub use build::{NOT_UTF8, Outside, Overrides};
pub use discovery::{Discovery, Port, Service};
pub use error::ConfigError;
pub use expect::Expect;
pub use experiment::{Arm, Experiment};
use http::{HeaderName, HeaderValue};
pub use limits::{Deadlines, Limits, Shutdown};
pub use mode::{Mode, Switch};
pub use preset::Preset;
pub use quantity::{Size, time};
pub use quota::Quota;
pub use routing::Routing;
pub use rule_set::{KeyIndex, RuleSetId};
pub use rules::{Profile, Rules, Scopes, Source};
pub use share::Share;
pub use tls::Tls;
pub use unit::Unit;

use crate::core::engine::{Defaults, Dialect, Engine, EngineFamily, EngineSettings};

#[derive(Debug)]
pub struct Config {
    /// Of the file's text, the listed backends and their declared defaults. A record names what it ran under by it.
    pub digest: String,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    /// Hashes compare in constant time.
    pub admin_token: Option<blake3::Hash>,
    /// Its names, beside `localhost` and addresses.
    pub admin_hosts: Vec<String>,
    pub tls: Tls,
    pub strict: bool,
    pub anonymous: bool,
    pub pass_paths: Vec<String>,
    pub pass_headers: Vec<HeaderName>,
    pub routing: Routing,
    pub limits: Limits,
    pub deadlines: Deadlines,
    pub shutdown: Shutdown,
    pub audit: Audit,
    /// Where an OTLP collector takes spans.
    pub traces: Option<String>,
    pub share: Option<Share>,
    pub pools: BTreeMap<String, Pool>,
    pub models: BTreeMap<String, Model>,
    pub keys: BTreeMap<String, Key>,
    /// The name of the key that has each secret, by the secret's hash.
    key_names: HashMap<blake3::Hash, String>,
    /// By name.
    pub experiments: Vec<Experiment>,
    /// The file as it was written, to say what a reload changed.
    written: toml::Table,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// Empty if they are discovered.
    pub backends: Vec<BaseUrl>,
    pub discovery: Option<Discovery>,
    pub engine: Option<Engine>,
    /// From `generation_config`.
    pub declared: Option<Defaults>,
    /// Sent to the engines in place of the client's.
    pub authorization: Option<HeaderValue>,
    pub confirm: f64,
    pub check_every: Duration,
    pub expect: Expect,
    /// A backend that differs from `expect` gets no requests.
    pub exclude_drifted: bool,
    /// Others send to these backends too, so a bypass cannot be told.
    pub shared: bool,
}

#[derive(Debug, Default)]
pub struct Model {
    pub pools: Vec<String>,
    pub served_as: Option<String>,
    pub mode: Option<Mode>,
    pub switch: Option<Switch>,
    pub preset: Option<&'static Preset>,
    pub profile: Profile,
    pub shadow: Rules,
    pub strict: bool,
    /// Models with the same id give every request the same plan.
    pub rule_set: RuleSetId,
}

#[derive(Debug)]
pub struct Key {
    /// Hashes compare in constant time.
    secrets: Vec<blake3::Hash>,
    pub models: Option<Vec<String>>,
    pub rules: Rules,
    pub strict: bool,
    pub exact: bool,
    pub quota: Quota,
    /// Keys with the same id give every request the same plan.
    pub rule_set: RuleSetId,
}

/// The name of the entry in `[models]` that takes any other model.
pub const ANY_MODEL: &str = "*";

/// The base of a model that is named `base:adapter`.
pub fn base_of(name: &str) -> Option<&str> {
    name.rsplit_once(':').map(|(base, _)| base)
}

/// An adapter without an entry of its own falls under its base.
fn entry<'m>(models: &'m BTreeMap<String, Model>, name: &str) -> Option<(&'m str, &'m Model)> {
    let entry =
        [Some(name), base_of(name), Some(ANY_MODEL)].into_iter().find_map(|name| models.get_key_value(name?));
    entry.map(|(name, model)| (name.as_str(), model))
}

impl Config {
    /// The entry for a name that a client sent.
    pub fn model(&self, name: &str) -> Option<(&str, &Model)> {
        entry(&self.models, name)
    }

    pub fn admin_is_loopback(&self) -> bool {
        self.admin.ip().to_canonical().is_loopback()
    }

    /// No request passes without a key.
    pub fn requires_key(&self) -> bool {
        !self.keys.is_empty() && !self.anonymous
    }

    /// Returns the key that has this secret, and its name. Only hashes are compared, so timing reveals no secret.
    pub fn key(&self, secret: &[u8]) -> Option<(&str, &Key)> {
        let name = self.key_names.get(&blake3::hash(secret))?;
        Some((name, self.keys.get(name)?))
    }
}

impl Pool {
    /// What a pool that does not name its engine is taken to run, where its backends are not asked.
    pub const ASSUMED: [EngineFamily; 2] = [EngineFamily::Vllm, EngineFamily::Sglang];

    /// Its backends' settings by the file alone. `family` counts if it names no engine.
    pub fn assumed(&self, family: EngineFamily) -> EngineSettings {
        let engine = self.engine.clone().unwrap_or(Engine::new(family));
        EngineSettings::new(Arc::new(Dialect::of(engine)), self.declared.as_ref())
    }
}

impl Key {
    /// One that may use a base may use its adapters.
    pub fn may_use(&self, model: &str) -> bool {
        let allows = |name: &String| name == model || name == ANY_MODEL || base_of(model) == Some(name);
        self.models.as_ref().is_none_or(|models| models.iter().any(allows))
    }
}

#[cfg(test)]
pub mod tests;
