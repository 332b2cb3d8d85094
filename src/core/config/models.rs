//! The `[models]` tables.

use std::collections::{BTreeMap, BTreeSet};

use super::error::BuildError;
use super::raw::{RawModel, Text};
use super::read::pool_names;
use super::{Experiment, Mode, Pool, Preset, Profile, RuleSetId, Rules, Switch};

/// One entry of `[models]`: where a model runs, and the rules over its requests.
#[derive(Debug, Default)]
pub struct Model {
    /// The names of the pools that serve it.
    pub pools: Vec<String>,
    /// The engine's name for it, if that is not the client's.
    pub served_as: Option<String>,
    /// The mode that runs whatever the client asks for.
    pub mode: Option<Mode>,
    /// Its own switch, or its preset's, or the usual one if its rules or an experiment need a switch.
    pub switch: Option<Switch>,
    pub preset: Option<&'static Preset>,
    /// Its own rules, which beat the preset's.
    pub profile: Profile,
    /// Rules whose effect is recorded and never applied.
    pub shadow: Rules,
    /// A warning about what the client sent becomes a refusal.
    pub strict: bool,
    /// Models with the same id give every request the same plan.
    pub rule_set: RuleSetId,
}

/// The name of the entry in `[models]` that takes any other model.
pub const ANY_MODEL: &str = "*";

/// Returns the base of a model that is named `base:adapter`.
pub fn base_of(name: &str) -> Option<&str> {
    name.rsplit_once(':').map(|(base, _)| base)
}

/// Returns the entry that a client's name falls under: its own, or its base's, or that of [`ANY_MODEL`].
pub(super) fn model_entry<'m>(
    models: &'m BTreeMap<String, Model>,
    name: &str,
) -> Option<(&'m str, &'m Model)> {
    let mut candidates = [Some(name), base_of(name), Some(ANY_MODEL)].into_iter().flatten();
    let (entry, model) = candidates.find_map(|candidate| models.get_key_value(candidate))?;
    Some((entry, model))
}

impl RawModel {
    /// The model is complete only after [`finish`].
    pub(super) fn build(&self, name: &Text, pools: &BTreeMap<String, Pool>) -> Result<Model, BuildError> {
        let preset = self.preset.as_ref().map(find_preset).transpose()?;
        let profile = Profile::build(self.verbs(), &self.thinking, &self.non_thinking)?;
        let switch = self.build_switch(preset, &profile)?;
        if let Some(mode) = &self.mode
            && let Some(fixed) = switch.as_ref().and_then(Switch::fixed)
            && *mode.get_ref() != fixed
        {
            return Err(BuildError::at(mode, format!("model `{name}` has no switch: it is always {fixed}")));
        }
        Ok(Model {
            pools: match &self.pool {
                Some(names) => pool_names(names, pools)?,
                None => super::answering_pools(pools),
            },
            served_as: self.served_as.clone(),
            mode: self.mode.as_ref().map(|mode| *mode.get_ref()),
            switch,
            preset,
            profile,
            shadow: Rules::build(self.shadow.verbs())?,
            strict: self.strict,
            rule_set: RuleSetId::default(),
        })
    }

    fn build_switch(&self, preset: Option<&Preset>, profile: &Profile) -> Result<Option<Switch>, BuildError> {
        if let Some(raw) = &self.switch {
            let switch = raw.get_ref();
            if *switch == Switch::default() || switch.keys.iter().any(|key| key.contains('.')) {
                let hint = "write a switch like { keys = [\"enable_thinking\"], default = \"thinking\" }";
                return Err(BuildError::at(raw, hint));
            }
            return Ok(Some(switch.clone()));
        }
        if let Some(switch) = preset.and_then(|preset| preset.switch.as_ref()) {
            return Ok(Some(switch.clone()));
        }
        let needs_switch = profile.depends_on_mode() || self.mode.is_some();
        Ok(needs_switch.then(Switch::usual))
    }
}

fn find_preset(name: &Text) -> Result<&'static Preset, BuildError> {
    let presets = Preset::all();
    presets
        .get(name.get_ref())
        .ok_or_else(|| BuildError::unknown("preset", name, presets.keys().map(String::as_str)))
}

/// Adds the switches that experiments need, and then gives each model its rule-set id.
pub(super) fn finish(
    models: &mut BTreeMap<String, Model>,
    experiments: &[Experiment],
) -> Result<(), BuildError> {
    for experiment in experiments {
        for mode in experiment.arms().filter_map(|arm| arm.mode) {
            require_switch(models, experiment, mode)?;
        }
    }
    for model in models.values_mut() {
        model.rule_set = RuleSetId::of_model(model);
    }
    Ok(())
}

/// An arm that sets the mode needs a switch on each of its models, as a model's own `mode` does.
fn require_switch(
    models: &mut BTreeMap<String, Model>,
    experiment: &Experiment,
    mode: Mode,
) -> Result<(), BuildError> {
    let entries = experiment.models(models).into_iter().filter_map(|(name, _)| model_entry(models, name));
    let covered: BTreeSet<_> = entries.map(|(entry, _)| entry.to_owned()).collect();
    for (name, model) in models.iter_mut().filter(|(name, _)| covered.contains(*name)) {
        if let Some(fixed) = model.switch.get_or_insert_with(Switch::usual).fixed()
            && fixed != mode
        {
            let message = format!("an arm is {mode}, but model `{name}` has no switch: it is always {fixed}");
            return Err(BuildError::at(&experiment.located_name, message));
        }
    }
    Ok(())
}
