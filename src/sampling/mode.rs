//! Works out thinking or not from the switch that this model reads, and writes that switch into
//! the request so that no default of the server's decides.

use memchr::memmem;

use super::{Code, Draft};
use crate::api::{Cause, Failure, Param, Support, Surface, SwitchForm, Value};
use crate::config::{Mode, Switch};
use crate::wire::json::{Json, Kind, quote};

const KWARGS: &str = "chat_template_kwargs";
/// The template keys that some model reads.
const KEYS: [&str; 3] = ["enable_thinking", "thinking", "thinking_mode"];

/// One way in which a request names a mode.
#[derive(Clone)]
struct Signal {
    field: String,
    mode: Mode,
}

impl Draft<'_> {
    /// Returns the `reasoning_effort` to force, for a model whose switch that is.
    pub(super) fn settle_mode(&mut self) -> Result<Option<Value>, Failure> {
        let Some((model, switch)) = self.policy.model.and_then(|model| Some((model, model.switch.as_ref()?)))
        else {
            return Ok(None);
        };
        let fixed_mode = self.policy.fixed_mode();
        let matters = fixed_mode.is_some()
            || model.profile.depends_on_mode()
            || model.preset.is_some_and(|preset| preset.profile.depends_on_mode());
        let signals = self.signals(switch)?;
        let asked = signals.first();
        if let Some(fixed) = switch.fixed() {
            self.plan.mode = Some(fixed);
            signals
                .iter()
                .filter(|signal| signal.mode != fixed)
                .for_each(|signal| self.no_effect(&signal.field, switch));
            return Ok(None);
        }
        if matches!(self.request.endpoint.surface, Surface::Completions | Surface::Generate) {
            if let Some(mode) = self.policy.mode {
                return Err(Failure::about(
                    Cause::Undeliverable,
                    KWARGS,
                    format!("this route has no chat template to set to {mode}"),
                ));
            }
            self.unknown_mode(matters, "this route has no chat template");
            return Ok(None);
        }
        if let Some((first, other)) =
            asked.and_then(|first| Some((first, signals.iter().find(|other| other.mode != first.mode)?)))
        {
            let message =
                format!("{} says {} and wins; {} says {}", first.field, first.mode, other.field, other.mode);
            self.plan.warnings.push(Code::ModeConflict, &other.field, message);
        }
        let asked = asked.map(|signal| signal.mode);
        if let Some(mode) = fixed_mode.filter(|&mode| self.is_exact() && asked != Some(mode)) {
            return Err(Failure::about(
                Cause::NotExact,
                KWARGS,
                format!("this key is exact, and this model is set to {mode}; ask for that"),
            ));
        }
        let mut mode = fixed_mode.or(asked).or(switch.default.filter(|_| !self.is_exact()));
        if let Some(in_text) = self.text_switch().filter(|_| switch.text && mode != Some(Mode::NonThinking)) {
            if fixed_mode.is_some_and(|fixed| fixed != in_text) {
                let message = "this model is set to thinking, and /no_think in the text would switch that off; take it out";
                return Err(Failure::about(Cause::AgainstRule, "messages", message));
            }
            mode = Some(in_text);
        }
        let Some(mode) = mode else {
            self.unknown_mode(
                matters && !self.is_exact(),
                "the request has no switch, and the server's default is not known",
            );
            return Ok(None);
        };
        let by_effort = switch
            .effort
            .as_ref()
            .filter(|_| self.route.fields[Param::ReasoningEffort].support == Support::Honoured);
        if by_effort.is_none() && !self.write_switch(switch, mode) {
            let why =
                format!("{} takes no switch on {}", self.settings.dialect.engine, self.request.endpoint.path);
            if fixed_mode.is_some() {
                return Err(Failure::about(
                    Cause::Undeliverable,
                    KWARGS,
                    format!("this model must run as {mode}, but {why}; use another route"),
                ));
            }
            self.unknown_mode(matters || asked.is_some(), &why);
            return Ok(None);
        }
        self.plan.mode = Some(mode);
        let effort_agrees =
            signals.iter().any(|signal| signal.field.ends_with("effort") && signal.mode == mode);
        let level =
            by_effort.filter(|_| !effort_agrees).map(|on| if mode == Mode::Thinking { on } else { "none" });
        Ok(level.map(|level| Value::compound(quote(level), false)))
    }

    /// The strongest first, as the engines rank them. Warns of those that this model does not read.
    fn signals(&mut self, switch: &Switch) -> Result<Vec<Signal>, Failure> {
        let body = &self.request.body;
        if let Some(kwargs) = body.at(KWARGS).filter(|kwargs| kwargs.kind() != Kind::Object) {
            return Err(Failure::about(Cause::InvalidValue, KWARGS, format!("{KWARGS} must be an object"))
                .got(kwargs.raw()));
        }
        let mut signals = Vec::new();
        let foreign = KEYS.into_iter().filter(|key| switch.keys.iter().all(|own| own != key));
        for (key, read) in
            switch.keys.iter().map(|key| (key.as_str(), true)).chain(foreign.map(|key| (key, false)))
        {
            let field = format!("{KWARGS}.{key}");
            let Some(given) = body.at(&field) else { continue };
            match given.bool().map(Mode::thinking_if) {
                Some(mode) if read || switch.fixed().is_some() => signals.push(Signal { field, mode }),
                // Clients often set every family's key alike.
                Some(mode) if signals.first().is_some_and(|first| first.mode == mode) => {}
                // A template's `is false` takes "false" and 0 for on.
                None if read => {
                    return Err(Failure::about(
                        Cause::InvalidValue,
                        &field,
                        format!("{field} must be true or false"),
                    )
                    .got(given.raw()));
                }
                _ => self.no_effect(&field, switch),
            }
        }
        if body.at("enable_thinking").is_some() {
            self.no_effect("enable_thinking", switch);
        }
        let ruled = self.scopes.force(Param::ReasoningEffort).map(|(_, effort)| effort.get_ref().json());
        let thinks = |json: &str| Mode::thinking_if(!matches!(json, "\"none\"" | "\"disabled\"" | "false"));
        signals
            .extend(ruled.map(|effort| Signal { field: "reasoning_effort".into(), mode: thinks(&effort) }));
        for field in [
            "thinking.type",
            "reasoning.effort",
            "reasoning_effort",
            "output_config.effort",
            "reasoning.enabled",
        ] {
            let Some(given) = body.at(field).filter(|_| {
                !field.ends_with("effort") || self.scopes.force(Param::ReasoningEffort).is_none()
            }) else {
                continue;
            };
            let text = given.str().map_or_else(|| given.raw().to_owned(), |word| quote(&word));
            // Anthropic's effort is about the whole reply, and yields to `thinking` without a conflict.
            if field != "output_config.effort" || signals.is_empty() {
                signals.push(Signal { field: field.into(), mode: thinks(&text) });
            }
        }
        Ok(signals)
    }

    /// The last `/think` or `/no_think` from the user or the system.
    fn text_switch(&self) -> Option<Mode> {
        let body = &self.request.body;
        let spoken = |message: &Json| {
            matches!(message.at("role").and_then(Json::str).as_deref(), Some("user" | "system" | "developer"))
        };
        let turns = ["messages", "input"].into_iter().filter_map(|name| body.at(name)).flat_map(Json::items);
        let contents = ["system", "instructions"].into_iter().filter_map(|name| body.at(name));
        let contents = contents.chain(body.at("input").filter(|input| input.kind() == Kind::String));
        let contents = contents.chain(turns.filter(spoken).filter_map(|message| message.at("content")));
        let texts = contents.flat_map(|content| {
            [content].into_iter().chain(content.items().filter_map(|part| part.at("text")))
        });
        texts
            .filter(|text| memmem::find(text.raw().as_bytes(), b"think").is_some())
            .filter_map(|text| last_tag(&text.bytes()?))
            .last()
    }

    /// Returns whether the route has a way to.
    fn write_switch(&mut self, switch: &Switch, mode: Mode) -> bool {
        let (body, thinks) = (&self.request.body, mode == Mode::Thinking);
        match self.route.switch {
            _ if switch.keys.is_empty() => return switch.effort.is_none(),
            SwitchForm::None => return false,
            SwitchForm::TemplateKwargs => {
                let fields = switch.keys.iter().map(|key| format!("{KWARGS}.{key}"));
                let differ: Vec<_> =
                    fields.filter(|field| body.at(field).and_then(Json::bool) != Some(thinks)).collect();
                differ.iter().for_each(|field| self.plan.edit(field, thinks.to_string()));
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
        if body.at("thinking.type").is_some() && !self.is_known("thinking") {
            self.plan.warnings.push(
                Code::Translated,
                "thinking.type",
                format!("thinking.type was translated into {KWARGS}"),
            );
        }
        true
    }

    fn no_effect(&mut self, field: &str, switch: &Switch) {
        let instead = match (switch.fixed(), switch.keys.first()) {
            (Some(mode), _) => format!("it is always {mode}"),
            (None, Some(key)) => format!("it reads {KWARGS}.{key}"),
            (None, None) if switch.effort.is_some() => "it reads reasoning_effort".into(),
            (None, None) => "it reads /think and /no_think in the text".into(),
        };
        self.plan.warnings.push(
            Code::SwitchIgnored,
            field,
            format!("{field} has no effect on this model: {instead}"),
        );
    }

    fn unknown_mode(&mut self, matters: bool, why: &str) {
        if matters {
            self.plan.warnings.push(
                Code::ModeUnknown,
                "mode",
                format!("no mode's rules apply, because {why}"),
            );
        }
    }
}

/// A tag stands alone: `</think>` and `/thinking` are none.
fn last_tag(text: &[u8]) -> Option<Mode> {
    memmem::rfind_iter(text, b"think").find_map(|at| {
        let (before, after) = (&text[..at], text.get(at + "think".len()));
        let (before, mode) = (before.strip_suffix(b"/no_").map(|before| (before, Mode::NonThinking)))
            .or(before.strip_suffix(b"/").map(|before| (before, Mode::Thinking)))?;
        let joins = |byte: &u8| byte.is_ascii_alphanumeric() || b"</_".contains(byte);
        (!before.last().is_some_and(joins) && !after.is_some_and(joins)).then_some(mode)
    })
}
