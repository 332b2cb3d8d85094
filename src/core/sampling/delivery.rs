//! Gets one parameter's value to the engine, or says why that cannot be done.

use super::asked::{Asked, Hearing};
use super::choice::{Choice, Offer};
use super::{Action, MaxTokensFit, ParamDecision, PlanBuilder, WarningCode, Would};
use crate::core::config::Source;
use crate::core::engine::{
    Cause, Evidence, Failure, Field, KnownValue, Param, ParamKind, Support, Value, structured,
};
use crate::core::wire::json::Json;

impl PlanBuilder<'_> {
    /// `effort` is the `reasoning_effort` that the mode needs, for a model that has no other switch.
    pub(super) fn decide(&mut self, param: Param, effort: Option<&Value>) -> Result<(), Failure> {
        let mut asked = Asked::default();
        let read = self.ask(param, &mut asked);
        let mut decision = ParamDecision { requested: asked.value.clone(), ..ParamDecision::default() };
        let effort = effort.filter(|_| param == Param::ReasoningEffort);
        let decided = read.and_then(|()| self.settle(param, &asked, effort, &mut decision));
        if param.is_core() || asked.name.is_some() || decision.is_ruled() || decision.would.is_some() {
            *self.plan.params.entry(param) = decision;
        }
        decided
    }

    fn settle(
        &mut self,
        param: Param,
        asked: &Asked,
        effort: Option<&Value>,
        decision: &mut ParamDecision,
    ) -> Result<(), Failure> {
        let field = &self.route.fields[param];
        let silent = asked.value.as_ref().is_some_and(|value| is_silent(field, value));
        let mut fallback = self.settings.default(param, field, asked.null || silent);
        if self.request.unreadable_nest().is_some() {
            fallback = None;
        }
        let meant = asked.value.as_ref().map(|value| field.meaning(param, value));
        let offer = Offer {
            param,
            said: asked.name.map(|name| (name, meant.as_ref())),
            heard: asked.hearing != Hearing::Nothing && !silent,
            fallback: fallback.as_ref().map(|known| &known.value),
            take_default: !self.is_exact() && !self.left_out.contains(&param),
        };
        let choice = offer.choose(&self.scopes)?;
        decision.would = self.try_shadow(offer, choice.as_ref());
        let for_mode =
            effort.map(|value| Choice { value: value.clone(), source: Source::Mode, action: Action::Forced });
        let choice =
            self.hold_to_exactness(offer, for_mode.or(choice))?.map(|choice| self.fit(param, choice));
        let delivered = match &choice {
            Some(choice) => self.deliver(choice, offer, decision)?,
            None => false,
        };
        if !delivered && offer.heard {
            self.pass_on(param, asked, decision)?;
            let displaced = self.scopes.default(param).map(|(_, default)| default.get_ref());
            decision.default =
                displaced.filter(|default| meant.as_ref().is_some_and(|meant| meant != *default)).cloned();
        } else if !delivered {
            decision.from_engine_defaults = !field.default_layers(asked.null || silent).is_empty();
            self.fall_back(param, asked, fallback, decision)?;
        }
        if let Some(name) =
            asked.name.filter(|_| asked.hearing == Hearing::Nothing && decision.effective != meant)
        {
            self.plan.warnings.push(WarningCode::Ignored, name, self.unheard(name, Some(param)));
        }
        Ok(())
    }

    fn try_shadow(&self, offer: Offer, live: Option<&Choice>) -> Option<Would> {
        let runs = live.map(|live| &live.value).or(if offer.heard { offer.said?.1 } else { offer.fallback });
        match offer.choose(&self.scopes.with_shadow(self.shadow()?)) {
            Ok(choice) => choice
                .filter(|choice| Some(&choice.value) != runs)
                .map(|choice| Would { action: choice.action, value: Some(choice.value) }),
            Err(_) => Some(Would { action: Action::Refused, value: None }),
        }
    }

    fn hold_to_exactness(&self, offer: Offer, choice: Option<Choice>) -> Result<Option<Choice>, Failure> {
        match choice {
            Some(choice) if !self.is_exact() => Ok(Some(choice)),
            Some(Choice { value, source, .. })
                if !offer.heard || offer.said.and_then(|said| said.1) != Some(&value) =>
            {
                let param = offer.param;
                let message = format!(
                    "this key is exact, and a rule of the {source} would set {param} to {value}; send that"
                );
                Err(Failure::about(Cause::NotExact, param, message))
            }
            _ => Ok(None),
        }
    }

    /// Lowers an output limit of ours that the engine would refuse, or just did.
    fn fit(&mut self, param: Param, choice: Choice) -> Choice {
        let whole_context = self.settings.context.map(MaxTokensFit::AtMost);
        let value = match self.policy.fit.or(whole_context).filter(|_| param == Param::MaxTokens) {
            Some(MaxTokensFit::AtMost(room)) if choice.value > Value::Integer(room.into()) => {
                Value::Integer(room.into())
            }
            Some(MaxTokensFit::Unlimited) => Value::Off,
            _ => return choice,
        };
        let message =
            format!("max_tokens {} does not fit in the context, so the limit sent is {value}", choice.value);
        self.plan.warnings.push(WarningCode::LimitLowered, param, message);
        Choice { value, ..choice }
    }

    /// Returns whether the rule's value will run. Only a `default` may fail to without a refusal.
    fn deliver(
        &mut self,
        choice: &Choice,
        offer: Offer,
        decision: &mut ParamDecision,
    ) -> Result<bool, Failure> {
        let (param, Choice { value, source, action }) = (offer.param, choice);
        let field = &self.route.fields[param];
        let runs_anyway = offer.fallback == Some(value);
        match self.spell(param, field, value, runs_anyway) {
            Ok(sent) => {
                self.place(param, field, sent.as_ref());
                let evidence = if sent.is_some() { Evidence::Sent } else { self.fallback_evidence(param) };
                decision.know(Some(KnownValue { value: field.meaning(param, value), evidence }));
                decision.from_engine_defaults = sent.is_none() && !field.default_layers(false).is_empty();
                decision.sent = sent;
                decision.source = *source;
                decision.action = Some(*action);
                Ok(true)
            }
            Err(_) if runs_anyway && !offer.heard => Ok(false),
            Err(why) if *action == Action::Defaulted => {
                self.plan.warnings.push(
                    WarningCode::LeftOut,
                    param,
                    format!("the default for {param} is left out: {why}"),
                );
                Ok(false)
            }
            Err(why) => {
                let message =
                    format!("{param} must be {value} for this {source}, but {why}; use another route");
                Err(Failure::about(Cause::Undeliverable, param, message))
            }
        }
    }

    fn fallback_evidence(&self, param: Param) -> Evidence {
        self.settings
            .default(param, &self.route.fields[param], false)
            .map_or(Evidence::Unknown, |known| known.evidence)
    }

    /// The value as this engine wants it; `None` if it is delivered by leaving the field out.
    fn spell(
        &self,
        param: Param,
        field: &Field,
        value: &Value,
        runs_anyway: bool,
    ) -> Result<Option<Value>, String> {
        let (family, path) = (self.settings.dialect.engine.family, self.request.endpoint.path);
        let engine = family.title();
        match (field.support, field.written_off()) {
            (Support::Ignored, _) => Err(format!("{} it on {path}", family.ignores())),
            (Support::Unverified, _) => Err(format!("{engine} is not known to honour it on {path}")),
            (_, Some(off)) if *value == param.off() => Ok(Some(off)),
            _ if *value == param.off() && (runs_anyway || param == Param::MaxTokens) => Ok(None),
            _ if *value == param.off() => Err(format!("{engine} cannot be told to switch it off on {path}")),
            _ if !field.range.contains(value) => Err(format!("on {engine} it must be {}", field.range)),
            _ if !field.sure.contains(value) => {
                Err(format!("{engine} is not known to run that value as it is"))
            }
            _ if param.kind() == ParamKind::Constraint && constraint_place(field, value).is_none() => {
                Err(format!("{engine} has no such constraint on {path}"))
            }
            _ => Ok(Some(value.clone())),
        }
    }

    /// Writes the value under every spelling that the engine would read in this request, so that none outranks it.
    fn place(&mut self, param: Param, field: &Field, sent: Option<&Value>) {
        let (params, endpoint, edits) = (self.request.params(), self.request.endpoint, &mut self.plan.edits);
        // A key with a dot in its name is not the path that it looks like.
        let held = |name: &str| if name.contains('.') { params.at(name) } else { params.get(name) };
        let present: Vec<&str> =
            field.names.iter().map(String::as_str).filter(|name| held(name).is_some()).collect();
        let writes = match (sent, &field.count_at) {
            (None, _) => Vec::new(),
            (Some(sent), _) if param.kind() == ParamKind::Constraint => {
                constraint_place(field, sent).into_iter().collect()
            }
            (Some(sent), Some(count)) => {
                vec![(field.written_as(), "true".into()), (count.as_str(), sent.json())]
            }
            (Some(sent), None) if present.is_empty() => vec![(field.written_as(), sent.json())],
            (Some(sent), None) => present.iter().map(|&name| (name, sent.json())).collect(),
        };
        for name in present.iter().filter(|&name| writes.iter().all(|write| write.0 != *name)) {
            edits.remove(endpoint.place(name));
        }
        for (name, json) in writes {
            let place = endpoint.place(name);
            // A null that was to go is a value again.
            self.plan.edited.retain(|edited| *edited != place);
            if held(name).map(Json::raw) != Some(&json) {
                edits.set(place, json);
            }
        }
    }

    /// The client's value goes to the engine.
    fn pass_on(&mut self, param: Param, asked: &Asked, decision: &mut ParamDecision) -> Result<(), Failure> {
        let field = &self.route.fields[param];
        decision.source = Source::Client;
        let (Some(name), Some(value)) = (asked.name, &asked.value) else { return Ok(()) };
        decision.sent = Some(value.clone());
        if asked.hearing == Hearing::Translated {
            if param == Param::TopK && matches!(value, Value::Integer(-1 | 0)) {
                decision.sent = field.written_off();
            }
            self.place(param, field, decision.sent.as_ref());
            decision.action = Some(Action::Translated);
        }
        let Some(sent) = decision.sent.clone() else {
            decision.know(self.settings.default(param, field, false));
            decision.from_engine_defaults = !field.default_layers(false).is_empty();
            return Ok(());
        };
        self.check_range(param, name, &sent)?;
        if !field.sure.contains(&sent) {
            let engine = self.settings.dialect.engine.family.title();
            let message = format!("it is not known what {engine} makes of {name} {sent} here");
            if self.scopes.enforce(param) {
                return Err(Failure::about(Cause::InvalidValue, name, message));
            }
            self.plan.warnings.push(WarningCode::Unverified, name, message);
        } else if asked.hearing != Hearing::Uncertain {
            decision.know(Some(KnownValue { value: field.meaning(param, &sent), evidence: Evidence::Sent }));
        }
        Ok(())
    }

    fn check_range(&mut self, param: Param, name: &str, sent: &Value) -> Result<(), Failure> {
        let (field, engine) = (&self.route.fields[param], self.settings.dialect.engine.family.title());
        let invalid = |message| Err(Failure::about(Cause::InvalidValue, name, message));
        let greedy = self.plan.params.number(Param::Temperature).is_some_and(|t| t < self.route.greedy_below);
        let unchecked = param == Param::TopK && greedy && self.route.greedy_skips_top_k_check;
        if !field.range.contains(sent) && !unchecked {
            return invalid(format!("{name} {sent} is out of range: on {engine} it must be {}", field.range));
        }
        let has_empty = |text: String| {
            Json::parse(text.as_bytes()).is_ok_and(|list| list.items().any(|item| item.raw() == "\"\""))
        };
        if field.no_empty_string && has_empty(sent.json()) {
            return invalid(format!("{name} holds an empty string; leave that out"));
        }
        let size = sent.number().or(sent.count().map(|count| count as f64));
        if let Some(most) = field.usual_max.filter(|&most| size.is_some_and(|size| size > most)) {
            let message =
                format!("{engine} refuses more than {most} for {name}, unless it was started otherwise");
            self.plan.warnings.push(WarningCode::AboveUsualLimit, name, message);
        }
        Ok(())
    }

    /// The engine's default runs.
    fn fall_back(
        &mut self,
        param: Param,
        asked: &Asked,
        fallback: Option<KnownValue>,
        decision: &mut ParamDecision,
    ) -> Result<(), Failure> {
        if param == Param::MaxTokens && self.route.limit_required {
            let message = format!("{} needs max_tokens", self.request.endpoint.path);
            return Err(Failure::about(Cause::InvalidValue, param, message));
        }
        if fallback.is_none() && self.scopes.clamps(param).next().is_some() {
            let message = format!(
                "the engine's default for {param} is not known, so its clamp may not hold; give it a default"
            );
            self.plan.warnings.push(WarningCode::ClampUnchecked, param, message);
        }
        decision.sent.clone_from(&asked.value);
        decision.action = asked.name.filter(|_| asked.hearing == Hearing::Nothing).map(|_| Action::Ignored);
        decision.know(fallback.filter(|_| param.is_core()));
        Ok(())
    }
}

fn is_silent(field: &Field, value: &Value) -> bool {
    field.silent.is_some_and(|silent| *value == Value::Integer(silent.into()))
}

fn constraint_place<'f>(field: &'f Field, constraint: &Value) -> Option<(&'f str, String)> {
    let write = |place: &'f String| {
        Some((place.as_str(), structured::write(place, constraint, field.schema_as_text)?))
    };
    field.names.iter().find_map(write)
}
