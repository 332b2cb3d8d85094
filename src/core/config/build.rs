//! Validates the raw types into a [`Config`].

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use http::HeaderName;

use super::access::{host_pattern, origin, refuse_lent_key};
use super::address::{collector_url, host_name};
use super::caches::Caches;
use super::error::BuildError;
use super::experiment::{Tables, mark_independent};
use super::paths::{pass_path, root_path};
use super::raw::{RawConfig, RawTraces, Text};
use super::read::{build_each, parse_list, parse_optional};
use super::secret::SecretHash;
use super::{
    ANY_MODEL, BaseUrl, Config, ConfigError, Model, Traces, keys, listen_address, models, pools, verify,
};
use crate::core::engine::ClosedField;

/// The reason with which [`Outside::file`] refuses a file that is not text.
pub const NOT_UTF8: &str = "it is not UTF-8; save it as that";

/// The files and environment variables that the configuration may refer to. The caller does the I/O.
pub struct Outside<'a> {
    /// Relative paths in the file start here.
    pub folder: &'a Path,
    /// Returns a file's text, or a message that names the file and says why it cannot be read.
    pub file: &'a dyn Fn(&Path) -> Result<String, String>,
    /// Returns an environment variable's value.
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// With this, a secret that cannot be read is no error, and is only reported here. Such a configuration can be
    /// checked, and must never be served.
    pub on_absent_secret: Option<&'a dyn Fn(&str)>,
}

/// The command-line flags that override the file.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// The backends of the pool named `default`.
    pub backends: Vec<BaseUrl>,
    pub listen: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    pub audit_dir: Option<PathBuf>,
}

impl Overrides {
    /// Returns the file without the keys that flags override, so that an edit of those is not reported as a change.
    fn remove_overridden(&self, mut file: toml::Table) -> toml::Table {
        if self.listen.is_some() {
            file.remove("listen");
        }
        if self.admin.is_some() {
            file.remove("admin");
        }
        if let Some(audit) = file.get_mut("audit").and_then(toml::Value::as_table_mut) {
            if self.audit_dir.is_some() {
                audit.remove("dir");
            }
            if audit.is_empty() {
                file.remove("audit");
            }
        }
        file
    }
}

impl Config {
    /// Validates `text`, and returns the first error if it has any. `name` is the file's name in that error.
    pub fn parse(name: &str, text: &str, outside: &Outside, flags: &Overrides) -> Result<Self, ConfigError> {
        build(text, outside, flags).map_err(|error| error.render(name, text))
    }
}

fn build(text: &str, outside: &Outside, flags: &Overrides) -> Result<Config, BuildError> {
    let from_toml = |error| BuildError::from_toml(&error, text);
    let raw: RawConfig = toml::from_str(text).map_err(from_toml)?;

    let pools = pools::build(&raw.pools, outside, flags)?;
    let mut models = build_each(&raw.models, |name, model| model.build(name, &pools))?;
    if models.is_empty() && !(raw.experiments.is_empty() && raw.mirrors.is_empty()) {
        // This entry acts like no [models] at all, and can hold the switch that an arm may need.
        models.insert(ANY_MODEL.into(), Model { pools: super::answering_pools(&pools), ..Model::default() });
    }
    keys::refuse_unreachable(&raw.keys, raw.jwt.is_some())?;
    let keys = build_each(&raw.keys, |name, key| key.build(name, &models, outside))?;
    let key_names = keys::names_by_secret(&raw.keys, &keys)?;
    let tables = Tables { pools: &pools, models: &models, keys: &keys };
    let experiments = build_each(&raw.experiments, |name, experiment| experiment.build(name, &tables))?;
    let mut experiments: Vec<_> = experiments.into_values().collect();
    mark_independent(&mut experiments);
    models::finish(&mut models, &experiments)?;
    let tables = Tables { pools: &pools, models: &models, keys: &keys };
    let mirrors = build_each(&raw.mirrors, |name, mirror| mirror.build(name, &tables, &experiments))?;
    verify::scopes(&models, &keys)?;
    verify::experiments(&experiments, &models, &keys)?;

    let listen = address(flags.listen, &raw.listen, 8080)?;
    let admin = address(flags.admin, &raw.admin, 8081)?;
    if listen == admin && listen.port() != 0 {
        let message = format!("listen and admin are both {listen}; give each its own port");
        return Err(BuildError::without_position(message));
    }
    let limits = raw.limits.build()?;
    let routing = raw.routing.build(&raw.queue, &limits)?;
    keys::refuse_idle_weights(&raw.keys, &routing)?;
    let root_path = parse_optional(&raw.root_path, root_path)?.flatten();
    let audit = raw.audit.build(outside, flags)?;
    let config = Config {
        digest: super::digest::config_digest(text, pools.values()),
        source: flags.remove_overridden(toml::from_str(text).map_err(from_toml)?),
        listen,
        admin,
        admin_token: parse_optional(&raw.admin_token, |reference| SecretHash::read(reference, outside))?,
        admin_hosts: parse_list(&raw.admin_hosts, host_name)?,
        tls: raw.tls.build(outside)?,
        strict: raw.strict,
        anonymous: raw.anonymous,
        hosts: parse_list(&raw.hosts, host_pattern)?,
        origins: raw.origins.as_ref().map(|origins| parse_list(origins, origin)).transpose()?,
        jwt: raw.jwt.as_ref().map(|jwt| jwt.build(&raw.keys, outside)).transpose()?,
        pass_paths: parse_list(&raw.pass_paths, |path| pass_path(path, root_path.as_deref()))?,
        root_path,
        pass_headers: parse_list(&raw.pass_headers, header_name)?,
        pass_fields: parse_list(&raw.pass_fields, pass_field)?,
        routing,
        limits,
        deadlines: raw.deadlines.build()?,
        shutdown: raw.shutdown.build()?,
        caches: Caches::build(&raw.keys, &keys, audit.key, raw.anonymous)?,
        audit,
        capture: raw.audit.capture_choice(&keys)?,
        traces: raw.traces.as_ref().map(traces).transpose()?,
        share: raw.share.as_ref().map(|share| share.build(outside)).transpose()?,
        pools,
        models,
        keys,
        key_names,
        experiments,
        mirrors: mirrors.into_values().collect(),
    };
    refuse_lent_key(&config, &raw)?;
    Ok(config)
}

/// Returns the flag's address, or the file's, or loopback. The file's must be valid even if a flag overrides it.
fn address(
    flag: Option<SocketAddr>,
    raw: &Option<Text>,
    default_port: u16,
) -> Result<SocketAddr, BuildError> {
    let in_file = parse_optional(raw, listen_address)?;
    Ok(flag.or(in_file).unwrap_or(SocketAddr::from(([127, 0, 0, 1], default_port))))
}

fn traces(raw: &RawTraces) -> Result<Traces, BuildError> {
    Ok(Traces { endpoint: parse_optional(&raw.endpoint, |text| collector_url(text, "/v1/traces"))? })
}

fn pass_field(name: &str) -> Result<String, String> {
    let closed = BTreeSet::from_iter(ClosedField::all().iter().map(ClosedField::name));
    if closed.contains(name) {
        return Ok(name.to_owned());
    }
    Err(format!(
        "pass_fields takes only the fields that are closed to clients by default: {}",
        Vec::from_iter(closed).join(", ")
    ))
}

fn header_name(name: &str) -> Result<HeaderName, &'static str> {
    name.parse().map_err(|_| "not a header's name")
}
