//! The configuration. TOML text is read into raw types that keep positions, and those are validated into a
//! [`Config`]. This module does no I/O: the caller supplies files and variables through [`Outside`].

mod access;
mod address;
mod audit;
mod build;
mod caches;
mod changes;
mod digest;
mod discovery;
mod error;
mod expect;
mod experiment;
mod expiry;
mod guard;
mod hints;
mod jwks;
mod jwt;
mod keys;
mod limits;
mod located;
mod logged_rules;
mod mirror;
mod mode;
mod models;
mod paths;
mod pools;
mod prefill;
mod preset;
mod quantity;
mod quota;
mod raw;
mod read;
mod routing;
mod rule_set;
mod rules;
#[cfg(test)]
mod schema;
mod secret;
mod share;
mod tls;
mod token_limit;
mod unit;
mod verify;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

pub use access::ANY_ORIGIN;
pub use address::{BaseUrl, listen_address};
pub use audit::{Audit, CaptureChoice, Content};
pub use build::{NOT_UTF8, Outside, Overrides};
pub use caches::{Cache, Caches};
pub use discovery::{Discovery, Port, Service};
pub use error::ConfigError;
pub use expect::Expect;
pub use experiment::{Arm, Experiment};
pub use guard::{Direction, Guard, MAX_METRIC_NAME, is_metric_name};
use http::HeaderName;
pub use jwks::{JwksError, KeySet};
pub use jwt::{Jwks, Jwt};
pub use keys::Key;
pub use limits::{Deadlines, Limits, Shutdown};
pub use mirror::Mirror;
pub use mode::{Mode, Switch};
use models::model_entry;
pub use models::{ANY_MODEL, Model, base_of};
pub use paths::below_root;
pub use pools::Pool;
pub use prefill::{DEFAULT_PREFILL_MIN_TOKENS, PrefillSide, answering_pools};
pub use preset::Preset;
pub use quantity::{Size, time};
pub use quota::{Quota, Rate};
pub use read::is_plain_name;
pub use routing::Routing;
pub use rule_set::{KeyIndex, RuleSetId};
pub use rules::{Profile, Rules, Scopes, Source, Verb, is_random_seed};
pub use secret::{SecretHash, read_secret};
pub use share::Share;
pub use tls::Tls;
pub use token_limit::{Period, TokenLimit};
pub use unit::Unit;

/// A valid configuration. It never changes: a reload builds a new one.
///
/// [`Config::parse`] has checked all that the file alone can show. Every pool, model and key that a table names
/// exists, no two keys share a secret, no rule sets a value outside a clamp over it, and no two experiments set one
/// thing on the same traffic. What depends on the engines is checked by `sampling::review` and `experiment::verify`.
#[derive(Debug)]
pub struct Config {
    /// A digest of the file's text, the listed backends and their declared defaults. Every record carries it.
    pub digest: String,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub admin_token: Option<SecretHash>,
    /// The host names that the admin port answers to, besides `localhost` and IP addresses.
    pub admin_hosts: Vec<String>,
    pub tls: Tls,
    /// A warning about what the client sent becomes a refusal.
    pub strict: bool,
    /// A request without a key passes even though keys are defined, or an engine's key is lent to the network.
    pub anonymous: bool,
    /// The names under which callers without a key may reach the clients' port. One that starts with a dot is a suffix.
    pub hosts: Vec<String>,
    /// The origins whose pages may use the clients' port without a key. An empty list allows only local pages.
    pub origins: Option<Vec<String>>,
    pub jwt: Option<Jwt>,
    /// A prefix under which every path is served too. It starts with a slash, and does not end with one.
    pub root_path: Option<String>,
    /// More paths to forward, under no rule.
    pub pass_paths: Vec<String>,
    /// The engine control headers that clients may set.
    pub pass_headers: Vec<HeaderName>,
    /// The closed engine controls that clients may send in a body.
    pub pass_fields: Vec<String>,
    pub routing: Routing,
    pub limits: Limits,
    pub deadlines: Deadlines,
    pub shutdown: Shutdown,
    pub audit: Audit,
    /// Which requests `audit.content` keeps. Unlike the rest of `[audit]`, a reload can change it.
    pub capture: CaptureChoice,
    pub traces: Option<Traces>,
    pub share: Option<Share>,
    pub pools: BTreeMap<String, Pool>,
    /// The entries of `[models]`. Without any, every name is passed to the engines under no model's rules.
    pub models: BTreeMap<String, Model>,
    pub keys: BTreeMap<String, Key>,
    /// The name of the key that has each secret, by the secret's hash.
    key_names: HashMap<SecretHash, String>,
    pub caches: Caches,
    /// The experiments, sorted by name.
    pub experiments: Vec<Experiment>,
    /// The mirrors, sorted by name.
    pub mirrors: Vec<Mirror>,
    /// The file as it was written, from which a reload's changes are listed.
    source: toml::Table,
}

#[derive(Debug, PartialEq)]
pub struct Traces {
    /// The URL at which an OTLP collector takes spans. `None` leaves it to the environment.
    pub endpoint: Option<String>,
}

impl Config {
    /// Returns the entry of `[models]` that a client's name falls under, and the entry's name.
    pub fn model(&self, name: &str) -> Option<(&str, &Model)> {
        model_entry(&self.models, name)
    }

    pub fn experiment(&self, name: &str) -> Option<&Experiment> {
        self.experiments.iter().find(|experiment| experiment.name == name)
    }

    pub fn mirror(&self, name: &str) -> Option<&Mirror> {
        self.mirrors.iter().find(|mirror| mirror.name == name)
    }

    /// Returns where this pool's prompts are prefilled, if it is a decode pool.
    pub fn prefill_side(&self, pool: &str) -> Option<&PrefillSide> {
        self.pools.get(pool)?.prefill.as_ref()
    }

    /// Returns the name of the group of pools that must have one set of weights with this one: a prefill pool and its
    /// decode pools are one group.
    pub fn weights_group<'c>(&'c self, pool: &'c str) -> &'c str {
        self.prefill_side(pool).map_or(pool, |side| &side.pool)
    }

    /// Returns whether `path` is in `pass_paths`.
    pub fn passes(&self, path: &str) -> bool {
        self.pass_paths.iter().any(|passed| passed == path)
    }

    /// Returns what the file has for `admin_token`: a reference, or a hash.
    pub fn admin_token_entry(&self) -> Option<&str> {
        self.source.get("admin_token")?.as_str()
    }

    /// Returns the reference that the file has for a pool's `api_key`.
    pub fn api_key_entry(&self, pool: &str) -> Option<&str> {
        self.source.get("pools")?.get(pool)?.get("api_key")?.as_str()
    }

    pub fn admin_is_loopback(&self) -> bool {
        self.admin.ip().to_canonical().is_loopback()
    }

    /// Returns whether a request without a key is refused.
    pub fn requires_key(&self) -> bool {
        !self.keys.is_empty() && !self.anonymous
    }

    /// Returns the key that has this secret, and its name. Only hashes are compared, so timing reveals no secret.
    pub fn key(&self, secret: &[u8]) -> Option<(&str, &Key)> {
        let name = self.key_names.get(&SecretHash::of(secret))?;
        Some((name, self.keys.get(name)?))
    }
}

#[cfg(test)]
pub mod tests;
