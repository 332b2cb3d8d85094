//! Handles whatever overrides parameters or the mode: a field of the request, or a setting of the server.
//!
//! If it would defeat a rule, the request is refused. Otherwise the values that it touches are not stated.

use super::decision::FILTERS;
use super::{PlanBuilder, WarningCode};
use crate::core::config::{Source, Verb};
use crate::core::engine::{Cause, Effect, Failure, Overrider, Param, ServerOverride, Surface};
use crate::core::wire::json::{Json, Kind};

/// Something that overrides parameters in this request.
#[derive(Clone, Copy)]
pub(super) enum Override<'a> {
    /// A field that the tables list as an overrider.
    Listed(&'a str, &'a Overrider),
    /// A parameter that overrides others at some values, or a field with which the engine drops others.
    Field(&'a str),
    Server(&'a ServerOverride),
    /// A last message that the engine continues, in the field of this name.
    Prefill(&'static str),
}

impl<'a> Override<'a> {
    pub fn effect(self) -> Option<&'a Effect> {
        match self {
            Self::Listed(_, overrider) => Some(&overrider.effect),
            Self::Server(setting) => Some(&setting.effect),
            Self::Field(_) | Self::Prefill(_) => None,
        }
    }

    /// Returns the words that follow "with" in a message.
    pub fn name(self) -> String {
        match self {
            Self::Listed(field, _) | Self::Field(field) => field.to_owned(),
            Self::Prefill(_) => "a last message that the engine would continue".into(),
            Self::Server(setting) => format!("a server that runs with {}", setting.name),
        }
    }

    /// Returns the refusal of a request in which it would defeat the `rule` for `subject`.
    pub fn refusal(self, subject: &str, rule: &str) -> Failure {
        let defeats = format!("{} would defeat the rule for {subject} ({rule})", self.name());
        match self {
            Self::Listed(field, overrider) => {
                let instead = overrider.instead().map(|value| format!(", or send {value}"));
                let message = format!("{defeats}; leave it out{}", instead.unwrap_or_default());
                Failure::about(Cause::AgainstRule, field, message)
            }
            Self::Field(field) => {
                Failure::about(Cause::AgainstRule, field, format!("{defeats}; leave it out"))
            }
            Self::Prefill(field) => {
                Failure::about(Cause::AgainstRule, field, format!("{defeats}; end with the user's turn"))
            }
            Self::Server(_) => {
                let message = format!("{defeats}; its operator must change one of them");
                Failure::about(Cause::Undeliverable, subject, message)
            }
        }
    }
}

impl<'a> PlanBuilder<'a> {
    /// Returns the fields and settings that act in this request.
    fn overrides(&self) -> Vec<Override<'a>> {
        let body = &self.request.body;
        // What a rule writes beside a field counts as what the client writes there.
        let as_sent = |path: &str| self.plan.edits.result_at(path, body.at(path));
        let mut acting = Vec::new();
        for (&path, &overrider) in &self.classes.overriders {
            if self.any_prompt_meets(overrider, body.at(path)) && overrider.beside.hold(as_sent) {
                acting.push(Override::Listed(path, overrider));
            }
        }
        let is_given = |field: &String| self.classes.reads(field) && body.at(field).is_some();
        let settings = self.settings.overrides.iter();
        let in_force = settings.filter(|setting| {
            !setting.replaced_by.as_ref().is_some_and(is_given) && setting.beside.hold(as_sent)
        });
        acting.extend(in_force.map(|&setting| Override::Server(setting)));
        acting
    }

    /// Returns what may keep the model's switch for the mode from acting.
    pub(super) fn mode_override(&self) -> Option<Override<'a>> {
        let last_turn = self.rules.signs(self.request).last_turn;
        let is_continued = self.route.continues.iter().any(|&kind| Some(kind) <= last_turn);
        let listed = self.overrides().into_iter().find(|by| by.effect().is_some_and(|effect| effect.mode));
        let field = if self.request.endpoint.surface == Surface::Responses { "input" } else { "messages" };
        listed.or(is_continued.then_some(Override::Prefill(field)))
    }

    /// Adds the fields without which a forced constraint may not hold, whatever the server's parsers are.
    pub(super) fn secure_forced_constraint(&mut self) {
        let body = &self.request.body;
        let is_forced = self.scopes.force(Param::StructuredOutputs).is_some()
            && self.plan.params.get(Param::StructuredOutputs).is_some_and(|it| it.sent.is_some());
        if !is_forced {
            return;
        }
        if let Some(flag) = &self.route.starts_constraint
            && body.at(flag).is_none()
        {
            self.plan.edit(flag, "true");
        }
        // A request that shows its tools is refused, and not quietly kept from calling them.
        let shows_tools = body.at("tools").is_some_and(|tools| tools.items().next().is_some());
        if let Some(none) = &self.route.no_tool_choice
            && !shows_tools
            && body.at("tool_choice").is_none_or(|choice| choice.compact() != *none)
        {
            self.plan.edit("tool_choice", none);
            if body.at("tool_choice").is_some() {
                let message = "tool_choice is sent as none, because a rule forces the form of the output";
                self.plan.warnings.push(WarningCode::Overridden, "tool_choice", message);
            }
        }
    }

    /// Returns whether a field's condition holds. In a batch, a list gives the field's value for each prompt.
    fn any_prompt_meets(&self, overrider: &Overrider, given: Option<Json>) -> bool {
        match given {
            Some(list) if self.route.lists_per_prompt && list.kind() == Kind::Array => {
                overrider.condition.holds(given)
                    && list.items().any(|item| overrider.condition.holds(item.non_null()))
            }
            _ => overrider.condition.holds(given),
        }
    }

    pub(super) fn apply_overrides(&mut self) -> Result<(), Failure> {
        let mut overrides = self.overrides();
        // A value is spared only if nothing else has made it unknown, and the filters depend on the temperature.
        overrides.sort_by_key(|by| {
            by.effect().map(|it| (!it.params().contains(&Param::Temperature), it.can_spare()))
        });
        for by in overrides {
            let Some(effect) = by.effect() else { continue };
            let touched =
                Vec::from_iter(effect.params().iter().copied().filter(|&it| !self.is_spared(it, effect)));
            for &param in &touched {
                self.mark_overridden(param, by)?;
            }
            self.warn_overridden(&touched, by);
        }
        let unreadable = self.plan.warnings.iter().find(|warning| warning.code == WarningCode::Unreadable);
        if let Some(field) = unreadable.map(|warning| warning.field.clone()) {
            for param in self.route.spoiled_by_wrong_type.iter().filter_map(|name| Param::spelt(name)) {
                self.mark_overridden(param, Override::Field(&field))?;
            }
        }
        Ok(())
    }

    fn is_spared(&self, param: Param, effect: &Effect) -> bool {
        let spares = |param: Param| match self.plan.params.get(param) {
            Some(decision) => decision.effective.as_ref().is_some_and(|value| effect.spares(param, value)),
            None => effect.spares(param, &param.neutral()),
        };
        let stays_greedy =
            self.plan.params.number(Param::Temperature) == Some(0.0) && spares(Param::Temperature);
        spares(param) || stays_greedy && FILTERS.contains(&param)
    }

    /// Makes a parameter unknown, or refuses the request if that would defeat a rule.
    pub(super) fn mark_overridden(&mut self, param: Param, by: Override) -> Result<(), Failure> {
        let only_lowers = by.effect().is_some_and(|effect| effect.lowers);
        let is_defeated = |&(_, verb): &(Source, Verb)| match verb {
            // `forbid` binds the client, who has no part in a server's setting.
            Verb::Forbid => !matches!(by, Override::Server(_)),
            Verb::Clamp { has_min } | Verb::Allow { has_min } => has_min || !only_lowers,
            Verb::Force => true,
        };
        if let Some((source, verb)) = self.scopes.constraints(param).find(is_defeated) {
            return Err(by.refusal(param.name(), &format!("`{verb}` of the {source}")));
        }
        if param == Param::ReasoningEffort && self.switch().is_some_and(|switch| switch.effort.is_some()) {
            return Err(by.refusal(param.name(), "`switch` of the model"));
        }
        if self.plan.params.get(param).is_some() {
            let decision = self.plan.params.entry(param);
            decision.forget();
            // An echo shows what the engine parsed, which is not what runs if a sampler is switched off.
            decision.is_overridden = by.effect().is_some();
        }
        Ok(())
    }

    fn warn_overridden(&mut self, touched: &[Param], by: Override) {
        let sources = touched.iter().filter_map(|&param| Some((param, self.plan.params.get(param)?.source)));
        let sources = Vec::from_iter(sources);
        let lost = |names: &str| format!("with {}, it is not known what becomes of {names}", by.name());
        if let Override::Listed(field, _) = by {
            if !sources.is_empty() {
                let names = Vec::from_iter(sources.iter().map(|(param, _)| param.name()));
                self.plan.warnings.push(WarningCode::Unverified, field, lost(&names.join(", ")));
            }
            return;
        }
        for (param, source) in sources {
            match source {
                Source::Engine => {}
                Source::Client => self.plan.warnings.push(WarningCode::Unverified, param, lost(param.name())),
                _ => self.plan.warnings.push(
                    WarningCode::LeftOut,
                    param,
                    lost(&format!("the default for {param}")),
                ),
            }
        }
    }
}
