//! Resolves whether a request runs in thinking mode, from the switch that its model reads. That switch is then
//! written into the request, so that no default of the server decides.

use super::{PlanBuilder, WarningCode};
use crate::core::config::{Mode, Model, Source, Switch};
use crate::core::engine::{Cause, Failure, Param, Support, Surface, SwitchForm, Value};
use crate::core::wire::json::{Json, Kind, quote};

const KWARGS: &str = "chat_template_kwargs";
const NO_SWITCH: &str = "the request has no switch, and the server's default is not known";
/// The template keys that some model reads.
const TEMPLATE_KEYS: [&str; 3] = ["enable_thinking", "thinking", "thinking_mode"];

/// One way in which a request names a mode.
#[derive(Clone)]
struct ModeSignal {
    field: String,
    mode: Mode,
}

impl<'a> PlanBuilder<'a> {
    pub(super) fn switch(&self) -> Option<&'a Switch> {
        self.rules.model?.switch.as_ref()
    }

    /// Sets the plan's mode. Returns the `reasoning_effort` to force, for a model that is switched by that.
    pub(super) fn resolve_mode(&mut self) -> Result<Option<Value>, Failure> {
        let Some(switch) = self.switch() else { return Ok(None) };
        let signals = self.signals(switch)?;
        if switch.fixed().is_some() {
            self.accept_mode(switch.fixed(), switch, &signals)?;
        } else if matches!(self.request.endpoint.surface, Surface::Completions | Surface::Generate) {
            // The client has applied the template, so only an arm's mode is missed.
            self.cannot_switch(self.rules.mode, "this route has no chat template", false)?;
        } else if let Some(by) = self.mode_override() {
            if let Some(mode) = self.rules.fixed_mode() {
                let source = if self.rules.mode.is_some() { Source::Arm } else { Source::Model };
                return Err(by.refusal("mode", &format!("{mode}, of the {source}")));
            }
            let why = format!("with {} the model's switch may not act", by.name());
            self.cannot_switch(None, &why, !signals.is_empty())?;
        } else if switch.keys.is_empty() && switch.effort.is_none() {
            self.accept_mode(self.rules.signs(self.request).tag.or(switch.default), switch, &signals)?;
        } else if let Some(mode) = self.choose_mode(switch, &signals)? {
            return self.set_mode(mode, switch, &signals);
        } else if !self.is_exact() {
            self.cannot_switch(None, NO_SWITCH, false)?;
        }
        Ok(None)
    }

    /// Records the mode that `runs` on a model with no switch that we can set.
    fn accept_mode(
        &mut self,
        runs: Option<Mode>,
        switch: &Switch,
        signals: &[ModeSignal],
    ) -> Result<(), Failure> {
        for signal in signals.iter().filter(|signal| Some(signal.mode) != runs) {
            self.warn_switch_ignored(&signal.field, switch);
        }
        let missed = self.rules.fixed_mode().filter(|&fixed| Some(fixed) != runs);
        if runs.is_none() || missed.is_some() {
            return self.cannot_switch(
                missed,
                "only /think or /no_think in the text switches this model",
                false,
            );
        }
        self.plan.mode = runs;
        Ok(())
    }

    fn choose_mode(&mut self, switch: &Switch, signals: &[ModeSignal]) -> Result<Option<Mode>, Failure> {
        if let [first, rest @ ..] = signals
            && let Some(other) = rest.iter().find(|other| other.mode != first.mode)
        {
            let message =
                format!("{} says {} and wins; {} says {}", first.field, first.mode, other.field, other.mode);
            self.plan.warnings.push(WarningCode::ModeConflict, &other.field, message);
        }
        let fixed = self.rules.fixed_mode();
        let asked = signals.first().map(|signal| signal.mode);
        if let Some(mode) = fixed
            && self.is_exact()
            && asked != Some(mode)
        {
            let message = format!("this key is exact, and this model is set to {mode}; ask for that");
            return Err(Failure::about(Cause::NotExact, KWARGS, message));
        }
        let default = if self.is_exact() { None } else { switch.default };
        let mode = fixed.or(asked).or(default);
        // A tag in the text has no effect once the template has switched thinking off.
        let in_text = if mode == Some(Mode::NonThinking) { None } else { self.rules.signs(self.request).tag };
        if fixed.zip(in_text).is_some_and(|(fixed, in_text)| fixed != in_text) {
            let message =
                "this model is set to thinking, and /no_think in the text would switch that off; take it out";
            return Err(Failure::about(Cause::AgainstRule, "messages", message));
        }
        Ok(in_text.or(mode))
    }

    /// Writes the switch for `mode`. Returns the `reasoning_effort` to force, if that is the switch.
    fn set_mode(
        &mut self,
        mode: Mode,
        switch: &Switch,
        signals: &[ModeSignal],
    ) -> Result<Option<Value>, Failure> {
        let honoured = self.route.fields[Param::ReasoningEffort].support == Support::Honoured;
        let thinking_effort = if honoured { switch.effort.as_ref() } else { None };
        if thinking_effort.is_none() && !self.write_switch(switch, mode) {
            let why =
                format!("{} takes no switch on {}", self.settings.dialect.engine, self.request.endpoint.path);
            self.cannot_switch(self.rules.fixed_mode(), &why, !signals.is_empty())?;
            return Ok(None);
        }
        self.plan.mode = Some(mode);
        let effort_agrees =
            signals.iter().any(|signal| signal.field.ends_with("effort") && signal.mode == mode);
        if effort_agrees {
            return Ok(None);
        }
        let level = thinking_effort.map(|effort| if mode == Mode::Thinking { effort } else { "none" });
        Ok(level.map(|level| Value::compound(quote(level), false)))
    }

    /// Refuses the request if a mode is `required`. Otherwise warns, if a mode was `asked` for or has rules.
    fn cannot_switch(&mut self, required: Option<Mode>, why: &str, asked: bool) -> Result<(), Failure> {
        if let Some(mode) = required {
            let message = format!("this model must run as {mode}, but {why}");
            return Err(Failure::about(Cause::Undeliverable, KWARGS, message));
        }
        let has_rules = |model: &Model| {
            model.mode.is_some()
                || model.profile.depends_on_mode()
                || model.preset.is_some_and(|preset| preset.profile.depends_on_mode())
        };
        if asked || self.rules.model.is_some_and(has_rules) {
            self.plan.warnings.push(
                WarningCode::ModeUnknown,
                "mode",
                format!("no mode's rules apply, because {why}"),
            );
        }
        Ok(())
    }

    /// Returns the request's mode signals, the strongest first, as the engines rank them. Warns of those that this
    /// model does not read.
    fn signals(&mut self, switch: &Switch) -> Result<Vec<ModeSignal>, Failure> {
        let body = &self.request.body;
        if let Some(kwargs) = body.at(KWARGS).filter(|kwargs| kwargs.kind() != Kind::Object) {
            return Err(Failure::about(Cause::InvalidValue, KWARGS, format!("{KWARGS} must be an object"))
                .got(kwargs.raw()));
        }
        let mut signals = Vec::new();
        let other_models_keys =
            TEMPLATE_KEYS.into_iter().filter(|key| switch.keys.iter().all(|own| own != key));
        for (key, is_read) in switch
            .keys
            .iter()
            .map(|key| (key.as_str(), true))
            .chain(other_models_keys.map(|key| (key, false)))
        {
            let field = format!("{KWARGS}.{key}");
            let Some(given) = body.at(&field) else { continue };
            match given.bool().map(Mode::thinking_if) {
                Some(mode) if is_read || switch.fixed().is_some() => signals.push(ModeSignal { field, mode }),
                // Clients often set every family's key alike.
                Some(mode) if signals.first().is_some_and(|first| first.mode == mode) => {}
                // A template's `is false` takes "false" and 0 for on.
                None if is_read => {
                    return Err(Failure::about(
                        Cause::InvalidValue,
                        &field,
                        format!("{field} must be true or false"),
                    )
                    .got(given.raw()));
                }
                _ => self.warn_switch_ignored(&field, switch),
            }
        }
        if body.at("enable_thinking").is_some() {
            self.warn_switch_ignored("enable_thinking", switch);
        }
        let forced_effort = self.scopes.force(Param::ReasoningEffort);
        if let Some((_, effort)) = forced_effort {
            signals.push(ModeSignal {
                field: "reasoning_effort".into(),
                mode: mode_in(&effort.get_ref().json()),
            });
        }
        for field in [
            "thinking.type",
            "thinking.effort",
            "reasoning.effort",
            "reasoning.reasoning_effort",
            "reasoning_effort",
            "output_config.effort",
            "reasoning.enabled",
        ] {
            if field.ends_with("effort") && forced_effort.is_some() {
                continue;
            }
            let Some(given) = body.at(field) else { continue };
            let text = given.str().map_or_else(|| given.raw().to_owned(), |word| quote(&word));
            // Anthropic's effort is about the whole reply, and yields to `thinking` without a conflict.
            if field != "output_config.effort" || signals.is_empty() {
                signals.push(ModeSignal { field: field.into(), mode: mode_in(&text) });
            }
        }
        Ok(signals)
    }

    /// Writes the mode into the request, and returns whether the route has a field for it.
    fn write_switch(&mut self, switch: &Switch, mode: Mode) -> bool {
        if switch.keys.is_empty() {
            return false;
        }
        let body = &self.request.body;
        let thinks = mode == Mode::Thinking;
        match self.route.switch {
            SwitchForm::None => return false,
            SwitchForm::TemplateKwargs => {
                for key in &switch.keys {
                    let field = format!("{KWARGS}.{key}");
                    if body.at(&field).and_then(Json::bool) != Some(thinks) {
                        self.plan.edit(&field, thinks.to_string());
                    }
                }
            }
            SwitchForm::ThinkingType => {
                if body
                    .at("thinking.type")
                    .and_then(Json::str)
                    .is_none_or(|kind| (kind != "disabled") != thinks)
                {
                    self.plan.edit(
                        "thinking",
                        format!(r#"{{"type":"{}"}}"#, if thinks { "adaptive" } else { "disabled" }),
                    );
                }
            }
        }
        if body.at("thinking.type").is_some() && !self.is_known_field("thinking") {
            self.plan.warnings.push(
                WarningCode::Translated,
                "thinking.type",
                format!("thinking.type was translated into {KWARGS}"),
            );
        }
        true
    }

    fn warn_switch_ignored(&mut self, field: &str, switch: &Switch) {
        let instead = match (switch.fixed(), switch.keys.first()) {
            (Some(mode), _) => format!("it is always {mode}"),
            (None, Some(key)) => format!("it reads {KWARGS}.{key}"),
            (None, None) if switch.effort.is_some() => "it reads reasoning_effort".into(),
            (None, None) => "it reads /think and /no_think in the text".into(),
        };
        self.plan.warnings.push(
            WarningCode::SwitchIgnored,
            field,
            format!("{field} has no effect on this model: {instead}"),
        );
    }
}

/// Returns the mode that the JSON text of an effort or a switch asks for.
pub(super) fn mode_in(json: &str) -> Mode {
    Mode::thinking_if(!matches!(json, "\"none\"" | "\"off\"" | "\"disabled\"" | "false"))
}
