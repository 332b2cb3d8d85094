//! Checks across the tables of a configuration.

use std::collections::BTreeMap;

use super::error::Fault;
use super::file::File;
use super::{ANY_MODEL, Experiment, Key, Mode, Model, Scopes, Source};

const MODES: [Option<Mode>; 3] = [None, Some(Mode::Thinking), Some(Mode::NonThinking)];

pub fn secrets_differ(file: &File, keys: &BTreeMap<String, Key>) -> Result<(), Fault> {
    let mut owners = BTreeMap::new();
    for (name, key) in file.keys.keys().zip(keys.values()) {
        for secret in &key.secrets {
            if let Some(other) = owners.insert(*secret.as_bytes(), name).filter(|other| *other != name) {
                return Err(Fault::at(name, format!("keys `{other}` and `{name}` share a secret")));
            }
        }
    }
    Ok(())
}

pub fn scopes(models: &BTreeMap<String, Model>, keys: &BTreeMap<String, Key>) -> Result<(), Fault> {
    keys.values().try_for_each(|key| Scopes::new(Some(key), None, None).verify())?;
    for (name, model) in models {
        Scopes(vec![(Source::Model, &model.shadow)]).verify()?;
        // An exact key takes no defaults, and is refused where a force differs from what it sent.
        let callers = keys.values().filter(|key| !key.exact && (name == ANY_MODEL || key.may_use(name)));
        for key in callers.map(Some).chain([None]) {
            for mode in MODES {
                Scopes::new(key, Some(model), mode).verify()?;
            }
        }
    }
    Ok(())
}

pub fn experiments(
    all: &[Experiment],
    models: &BTreeMap<String, Model>,
    keys: &BTreeMap<String, Key>,
) -> Result<(), Fault> {
    for (index, experiment) in all.iter().enumerate() {
        all[..index].iter().try_for_each(|other| experiment.verify_apart_from(other))?;
        for (name, model) in experiment.models(models) {
            let callers = experiment
                .callers(keys)
                .into_iter()
                .filter(|key| name == ANY_MODEL || key.is_none_or(|key| key.may_use(name)));
            for (key, arm) in callers.flat_map(|key| experiment.arms.iter().map(move |arm| (key, arm))) {
                let modes = MODES.into_iter().filter(|mode| arm.mode.is_none() || arm.mode == *mode);
                modes
                    .map(|mode| Scopes::new(key, Some(model), mode).with_arms(&[&arm.rules]))
                    .try_for_each(|scopes| scopes.verify())?;
            }
        }
    }
    Ok(())
}
