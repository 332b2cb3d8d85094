//! Notices a request in one mode that runs on the other mode's values, with or without rules.
//! A checkpoint has one set of defaults, and they are usually those for thinking.

use super::mode::mode_in;
use super::{PlanBuilder, WarningCode};
use crate::core::config::{Mode, Preset, Profile};
use crate::core::engine::Param;
use crate::core::wire::json::Json;

/// Without a profile of the model's own, it takes this many equal values to recognise a preset's.
const MIN_MATCHES_FOR_PRESET: usize = 3;

impl PlanBuilder<'_> {
    pub(super) fn compare_profiles(&mut self) {
        let Some(mode) = self.plan.mode.or_else(|| self.mode_asked_for()) else { return };
        self.plan.has_mode = true;
        let model = self.rules.model;
        let mut own_profiles = model
            .into_iter()
            .flat_map(|model| [Some(&model.profile), model.preset.map(|preset| &preset.profile)])
            .flatten();
        let warning = if own_profiles.clone().any(Profile::depends_on_mode) {
            own_profiles.find_map(|profile| self.other_modes_values(mode, "this model", profile, 1))
        } else {
            Preset::all().iter().find_map(|(name, preset)| {
                self.other_modes_values(mode, name, &preset.profile, MIN_MATCHES_FOR_PRESET)
            })
        };
        if let Some(message) = warning {
            self.plan.warnings.push(WarningCode::OtherModesProfile, "mode", message);
        }
    }

    /// Returns the mode that the request seems to ask for, for a model whose switch we do not know.
    fn mode_asked_for(&self) -> Option<Mode> {
        let body = &self.request.body;
        let key = ["chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking"]
            .into_iter()
            .find_map(|key| body.at(key)?.bool());
        key.map(Mode::thinking_if).or(body.at("reasoning_effort").map(Json::raw).map(mode_in))
    }

    /// Returns a warning if a request in `mode` runs on the values that `profile` has for the other mode.
    ///
    /// It takes `min_matches` matching values, or two that are wrong for `mode`, to recognise the profile.
    fn other_modes_values(
        &self,
        mode: Mode,
        name: &str,
        profile: &Profile,
        min_matches: usize,
    ) -> Option<String> {
        let other = Mode::thinking_if(mode != Mode::Thinking);
        let values = |mode| {
            profile
                .of(mode)
                .default
                .iter()
                .chain(&profile.of(mode).force)
                .map(|(param, value)| (*param, value.get_ref()))
        };
        let runs = |(param, value): (Param, _)| {
            self.plan.params.effective(param).is_some_and(|runs| runs.is_close_to(value))
        };
        // An unknown value counts neither way.
        let known: Vec<_> =
            values(other).filter(|(param, _)| self.plan.params.effective(*param).is_some()).collect();
        // A value that a rule chose is intended, whichever mode it belongs to.
        let is_wrong = |&(param, value): &(Param, _)| {
            !runs((param, value))
                && known.iter().any(|(other, _)| *other == param)
                && self.plan.params.get(param).is_some_and(|decision| !decision.is_ruled())
        };
        let wrong: Vec<_> = values(mode).filter(is_wrong).collect();
        let is_conclusive = known.len() >= min_matches || wrong.len() >= 2;
        if wrong.is_empty() || !is_conclusive || !known.iter().copied().all(runs) {
            return None;
        }
        let describe = |(param, meant): (Param, _)| {
            let decision = self.plan.params.get(param)?;
            Some(format!(
                "{param} {} from the {}, not {meant}",
                decision.effective.as_ref()?,
                decision.source
            ))
        };
        let descriptions: Vec<_> = wrong.into_iter().filter_map(describe).collect();
        Some(format!("a {mode} request runs on the {other} values of {name} ({})", descriptions.join(", ")))
    }
}
