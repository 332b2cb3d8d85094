//! Notices a request in one mode that runs on the other mode's values, with or without rules.
//! A checkpoint has one set of defaults, and they are usually those for thinking.

use super::mode::mode_in;
use super::{PlanBuilder, WarningCode};
use crate::core::config::{Mode, Preset, Profile};
use crate::core::engine::Param;
use crate::core::wire::json::Json;

/// Without a profile of the model's own, it takes this many equal values to recognise a preset's.
const RECOGNISABLE: usize = 3;

impl PlanBuilder<'_> {
    pub(super) fn compare_profiles(&mut self) {
        let Some(mode) = self.plan.mode.or_else(|| self.mode_asked_for()) else { return };
        self.plan.names_mode = true;
        let model = self.policy.model;
        let own = model
            .into_iter()
            .flat_map(|model| [Some(&model.profile), model.preset.map(|preset| &preset.profile)])
            .flatten();
        let found = match own.clone().any(Profile::depends_on_mode) {
            true => own
                .map(|profile| ("this model", profile, 1))
                .find_map(|found| self.runs_on_other(mode, found)),
            false => Preset::all()
                .iter()
                .find_map(|(name, preset)| self.runs_on_other(mode, (name, &preset.profile, RECOGNISABLE))),
        };
        if let Some(message) = found {
            self.plan.warnings.push(WarningCode::OtherModesProfile, "mode", message);
        }
    }

    /// For a model whose switch we do not know.
    fn mode_asked_for(&self) -> Option<Mode> {
        let body = &self.request.body;
        let key = ["chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking"]
            .into_iter()
            .find_map(|key| body.at(key)?.bool());
        key.map(Mode::thinking_if).or(body.at("reasoning_effort").map(Json::raw).map(mode_in))
    }

    fn runs_on_other(&self, mode: Mode, (name, profile, least): (&str, &Profile, usize)) -> Option<String> {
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
        // A value that we cannot see counts neither way.
        let seen: Vec<_> =
            values(other).filter(|(param, _)| self.plan.params.effective(*param).is_some()).collect();
        // A value that a rule chose is meant.
        let is_amiss = |&(param, value): &(Param, _)| {
            !runs((param, value))
                && seen.iter().any(|seen| seen.0 == param)
                && self.plan.params.get(param).is_some_and(|decision| !decision.is_ruled())
        };
        let amiss: Vec<_> = values(mode).filter(is_amiss).collect();
        let telling = seen.len() >= least || amiss.len() >= 2;
        if amiss.is_empty() || !telling || !seen.iter().copied().all(runs) {
            return None;
        }
        let say = |(param, meant): (Param, _)| {
            let decision = self.plan.params.get(param)?;
            Some(format!(
                "{param} {} from the {}, not {meant}",
                decision.effective.as_ref()?,
                decision.source
            ))
        };
        let said: Vec<_> = amiss.into_iter().filter_map(say).collect();
        Some(format!("a {mode} request runs on the {other} values of {name} ({})", said.join(", ")))
    }
}
