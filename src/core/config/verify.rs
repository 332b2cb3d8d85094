//! Checks across the tables of a configuration. Each combination of rule sets is checked once.

use std::collections::{BTreeMap, HashSet};

use super::error::BuildError;
use super::{Experiment, Key, KeyIndex, Mode, Model, RuleSetId, Scopes, Source};

const MODES: [Option<Mode>; 3] = [None, Some(Mode::Thinking), Some(Mode::NonThinking)];

/// Refuses rules of a key and of a model that contradict each other.
pub fn scopes(models: &BTreeMap<String, Model>, keys: &BTreeMap<String, Key>) -> Result<(), BuildError> {
    for key in keys.values() {
        Scopes::new(Some(key), None, None).verify()?;
    }
    // An exact key takes no defaults, and is refused where a force differs from what it sent.
    let index = KeyIndex::new(keys.values().filter(|key| !key.exact));
    let mut checked = HashSet::new();
    for (name, model) in models {
        Scopes(vec![(Source::Model, &model.shadow)]).verify()?;
        for key in index.keys_for(name).into_iter().map(Some).chain([None]) {
            if !checked.insert((RuleSetId::of_caller(key), model.rule_set)) {
                continue;
            }
            for mode in MODES {
                Scopes::new(key, Some(model), mode).verify()?;
            }
        }
    }
    Ok(())
}

/// Refuses experiments that conflict with each other, and arms that contradict the rules under them.
pub fn experiments(
    all: &[Experiment],
    models: &BTreeMap<String, Model>,
    keys: &BTreeMap<String, Key>,
) -> Result<(), BuildError> {
    for (position, experiment) in all.iter().enumerate() {
        for earlier in &all[..position] {
            experiment.verify_apart_from(earlier)?;
        }
        let covered = keys.iter().filter(|(name, key)| !key.exact && experiment.covers_key(Some(name)));
        let index = KeyIndex::new(covered.map(|(_, key)| key));
        let mut checked = HashSet::new();
        for (name, model) in experiment.models(models) {
            let anonymous = experiment.covers_key(None).then_some(None);
            for key in anonymous.into_iter().chain(index.keys_for(name).into_iter().map(Some)) {
                if checked.insert((RuleSetId::of_caller(key), model.rule_set)) {
                    arms(experiment, key, model)?;
                }
            }
        }
    }
    Ok(())
}

fn arms(experiment: &Experiment, key: Option<&Key>, model: &Model) -> Result<(), BuildError> {
    for arm in experiment.arms() {
        for mode in MODES {
            if arm.mode.is_none() || arm.mode == mode {
                Scopes::new(key, Some(model), mode).with_arms(&[&arm.rules]).verify()?;
            }
        }
    }
    Ok(())
}
