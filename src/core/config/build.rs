//! From the file's types to a valid [`Config`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::address::{collector, host_name};
use super::error::Fault;
use super::experiment::Context;
use super::file::{self, File, Text};
use super::read::{each, list, model_name, optional, pool_names};
use super::secret::presented;
use super::{ANY_MODEL, BaseUrl, Config, ConfigError, Key, Model, Pool, Preset, Profile, Quota, Rules};
use super::{Experiment, RuleSetId, Switch, entry, listen_address, pools, verify};
use crate::core::engine::Endpoint;

/// Why [`Outside::file`] refuses a file that is not text.
pub const NOT_UTF8: &str = "it is not UTF-8; save it as that";

/// What the file may refer to. The caller does the I/O.
pub struct Outside<'a> {
    /// Relative paths in the file start here.
    pub folder: &'a Path,
    pub file: &'a dyn Fn(&Path) -> Result<String, String>,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
}

/// Flags, which beat the file.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// The backends of the pool named `default`.
    pub backends: Vec<BaseUrl>,
    pub listen: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    pub audit_dir: Option<PathBuf>,
}

impl Overrides {
    /// The file without what the flags beat, so that an edit of that is not reported as a change.
    fn beat(&self, mut written: toml::Table) -> toml::Table {
        written.retain(|key, _| {
            !(key == "listen" && self.listen.is_some() || key == "admin" && self.admin.is_some())
        });
        if let Some(audit) = written.get_mut("audit").and_then(toml::Value::as_table_mut) {
            audit.retain(|key, _| key != "dir" || self.audit_dir.is_none());
            if audit.is_empty() {
                written.remove("audit");
            }
        }
        written
    }
}

impl Config {
    pub fn parse(name: &str, text: &str, outside: &Outside, flags: &Overrides) -> Result<Self, ConfigError> {
        build(text, outside, flags).map_err(|fault| fault.locate(name, text))
    }
}

fn build(text: &str, outside: &Outside, flags: &Overrides) -> Result<Config, Fault> {
    let unreadable = |error| Fault::unreadable(&error, text);
    let file: &File = &toml::from_str(text).map_err(unreadable)?;
    let pools = pools::build(file, outside, flags)?;
    let mut models = each(&file.models, |name, given| model(name, given, &pools))?;
    if models.is_empty() && !file.experiments.is_empty() {
        // The same as no [models], with a place for what arms need.
        models.insert(ANY_MODEL.into(), Model { pools: pools.keys().cloned().collect(), ..Model::default() });
    }
    let keys = each(&file.keys, |name, given| key(name, given, &models, outside))?;
    let key_names = key_names(file, &keys)?;
    let context = Context { pools: &pools, models: &models, keys: &keys };
    let experiments: Vec<_> =
        each(&file.experiments, |name, given| given.build(name, &context))?.into_values().collect();
    give_switches(&mut models, &experiments)?;
    for model in models.values_mut() {
        model.rule_set = RuleSetId::of_model(model);
    }
    verify::scopes(&models, &keys)?;
    verify::experiments(&experiments, &models, &keys)?;
    let address = |flag: Option<SocketAddr>, given: &Option<Text>, port: u16| {
        let given = optional(given, listen_address)?;
        Ok::<_, Fault>(flag.or(given).unwrap_or(SocketAddr::from(([127, 0, 0, 1], port))))
    };
    let (listen, admin) =
        (address(flags.listen, &file.listen, 8080)?, address(flags.admin, &file.admin, 8081)?);
    if listen == admin && listen.port() != 0 {
        return Err(Fault::anywhere(format!("listen and admin are both {listen}; give each its own port")));
    }
    let limits = file.limits.build()?;
    Ok(Config {
        digest: super::digest::config_digest(text, pools.values()),
        written: flags.beat(toml::from_str(text).map_err(unreadable)?),
        listen,
        admin,
        admin_token: optional(&file.admin_token, |text| presented(text, outside))?,
        admin_hosts: list(&file.admin_hosts, host_name)?,
        tls: file.tls.build(outside)?,
        strict: file.strict,
        anonymous: file.anonymous,
        pass_paths: list(&file.pass_paths, pass_path)?,
        pass_headers: list(&file.pass_headers, |name| {
            name.parse().map_err(|_| "not a header's name".into())
        })?,
        routing: file.routing.build(&file.queue, &limits)?,
        limits,
        deadlines: file.deadlines.build()?,
        shutdown: file.shutdown.build()?,
        audit: file.audit.build(outside, flags)?,
        traces: optional(&file.traces.endpoint, |text| collector(text, "/v1/traces"))?,
        share: file.share.as_ref().map(|share| share.build(outside)).transpose()?,
        pools,
        models,
        keys,
        key_names,
        experiments,
    })
}

fn model(name: &Text, given: &file::Model, pools: &BTreeMap<String, Pool>) -> Result<Model, Fault> {
    let presets = Preset::all();
    let preset = given.preset.as_ref().map(|name| {
        presets
            .get(name.get_ref())
            .ok_or_else(|| Fault::unknown("preset", name, presets.keys().map(String::as_str)))
    });
    let preset = preset.transpose()?;
    let profile = Profile::build(given.verbs(), &given.thinking, &given.non_thinking)?;
    if let Some(switch) = &given.switch
        && (*switch.get_ref() == Switch::default()
            || switch.get_ref().keys.iter().any(|key| key.contains('.')))
    {
        return Err(Fault::at(
            switch,
            "write a switch like { keys = [\"enable_thinking\"], default = \"thinking\" }",
        ));
    }
    let switch = (given.switch.as_ref().map(|switch| switch.get_ref().clone()))
        .or_else(|| preset?.switch.clone())
        .or_else(|| (profile.depends_on_mode() || given.mode.is_some()).then(Switch::usual));
    if let Some((mode, fixed)) = given.mode.as_ref().zip(switch.as_ref().and_then(Switch::fixed))
        && *mode.get_ref() != fixed
    {
        return Err(Fault::at(mode, format!("model `{name}` has no switch: it is always {fixed}")));
    }
    Ok(Model {
        pools: given
            .pool
            .as_ref()
            .map_or_else(|| Ok(pools.keys().cloned().collect()), |names| pool_names(names, pools))?,
        served_as: given.served_as.clone(),
        mode: given.mode.as_ref().map(|mode| *mode.get_ref()),
        switch,
        preset,
        profile,
        shadow: Rules::build(given.shadow.verbs())?,
        strict: given.strict,
        // It is set once experiments have added their switches.
        rule_set: RuleSetId::default(),
    })
}

fn key(
    name: &Text,
    given: &file::Key,
    models: &BTreeMap<String, Model>,
    outside: &Outside,
) -> Result<Key, Fault> {
    if given.secrets.is_empty() {
        return Err(Fault::at(
            name,
            format!("key `{name}` needs secrets = [\"env:NAME\"] or [\"file:PATH\"]"),
        ));
    }
    if given.exact && given.verbs().default.len() + given.verbs().force.len() > 0 {
        return Err(Fault::at(name, "an exact key runs only what it sends, so it takes no default or force"));
    }
    let model = |name| model_name(name, models);
    let mut key = Key {
        secrets: list(&given.secrets, |text| presented(text, outside))?,
        models: given.models.as_ref().map(|names| names.iter().map(model).collect()).transpose()?,
        rules: Rules::build(given.verbs())?,
        strict: given.strict,
        exact: given.exact,
        quota: Quota::build(given)?,
        rule_set: RuleSetId::default(),
    };
    key.rule_set = RuleSetId::of_key(&key);
    Ok(key)
}

/// Maps the hash of each secret to its key's name, and refuses a secret that two keys share.
fn key_names(file: &File, keys: &BTreeMap<String, Key>) -> Result<HashMap<blake3::Hash, String>, Fault> {
    let mut names = HashMap::new();
    for (name, key) in file.keys.keys().zip(keys.values()) {
        for secret in &key.secrets {
            if let Some(other) = names.insert(*secret, name.get_ref().clone())
                && other != *name.get_ref()
            {
                return Err(Fault::at(name, format!("keys `{other}` and `{name}` share a secret")));
            }
        }
    }
    Ok(names)
}

/// An arm that sets the mode needs a switch, as a model's own `mode` does.
fn give_switches(models: &mut BTreeMap<String, Model>, experiments: &[Experiment]) -> Result<(), Fault> {
    for (experiment, mode) in experiments
        .iter()
        .flat_map(|experiment| experiment.arms.iter().filter_map(move |arm| Some((experiment, arm.mode?))))
    {
        let covered = experiment.models(models).into_iter().filter_map(|(name, _)| entry(models, name));
        let covered: BTreeSet<_> = covered.map(|(name, _)| name.to_owned()).collect();
        for (name, model) in models.iter_mut().filter(|(name, _)| covered.contains(*name)) {
            if let Some(fixed) =
                model.switch.get_or_insert_with(Switch::usual).fixed().filter(|&fixed| fixed != mode)
            {
                return Err(Fault::at(
                    &experiment.place,
                    format!("an arm is {mode}, but model `{name}` has no switch: it is always {fixed}"),
                ));
            }
        }
    }
    Ok(())
}

fn pass_path(path: &str) -> Result<String, String> {
    if !path.starts_with('/') || path.contains(['?', '*', ' ']) {
        return Err("write one whole path, like /v1/audio/transcriptions".into());
    }
    match Endpoint::find(path).is_some() || path == Endpoint::MODELS.path {
        true => Err(format!("{path} is served already, and cannot be made ungoverned")),
        false => Ok(path.to_owned()),
    }
}
