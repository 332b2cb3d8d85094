//! Gets one parameter's value to the engine, or says why that cannot be done.

use super::client_value::{ClientValue, EngineSupport};
use super::rule_value::{ParamInputs, RuleValue};
use super::{Action, MaxTokensFit, ParamDecision, PlanBuilder, WarningCode, Would};
use crate::core::config::Source;
use crate::core::engine::{
    Cause, Evidence, Failure, Field, FieldClass, KnownValue, Param, ParamKind, Support, Value, structured,
};
use crate::core::wire::json::Json;

impl PlanBuilder<'_> {
    /// Decides one parameter, and records the decision in the plan.
    ///
    /// `effort` is the `reasoning_effort` that the mode needs, for a model that has no other switch.
    pub(super) fn decide(&mut self, param: Param, effort: Option<&Value>) -> Result<(), Failure> {
        let mut client = ClientValue::default();
        let read = self.read_client_value(param, &mut client);
        let mut decision = ParamDecision { requested: client.value.clone(), ..ParamDecision::default() };
        let effort = if param == Param::ReasoningEffort { effort } else { None };
        let decided = read.and_then(|()| self.resolve(param, &client, effort, &mut decision));
        if param.is_core() || client.name.is_some() || decision.is_ruled() || decision.would.is_some() {
            *self.plan.params.entry(param) = decision;
        }
        decided
    }

    fn resolve(
        &mut self,
        param: Param,
        client: &ClientValue,
        effort: Option<&Value>,
        decision: &mut ParamDecision,
    ) -> Result<(), Failure> {
        let field = &self.route.fields[param];
        let acts_as_null = client.value.as_ref().is_some_and(|value| reads_as_null(field, value));
        let mut fallback = self.settings.default(param, field, client.null || acts_as_null);
        if self.request.unreadable_nest().is_some() {
            fallback = None;
        }
        let client_meaning = client.value.as_ref().map(|value| field.meaning(param, value));
        let inputs = ParamInputs {
            param,
            client_field: client.name.map(|name| (name, client_meaning.as_ref())),
            is_client_value_read: client.support != EngineSupport::Unread && !acts_as_null,
            fallback: fallback.as_ref().map(|known| &known.value),
            take_default: !self.is_exact() && !self.left_out.contains(&param),
        };
        let choice = inputs.choose(&self.scopes)?;
        decision.would = self.shadow_outcome(inputs, choice.as_ref());
        let choice = self.draw_seed(param, choice, inputs.is_client_value_read)?;
        let for_mode = effort.map(|value| RuleValue {
            value: value.clone(),
            source: Source::Mode,
            action: Action::Forced,
        });
        let choice =
            self.enforce_exact(inputs, for_mode.or(choice))?.map(|choice| self.fit_limit(param, choice));
        let delivered = match &choice {
            Some(choice) => self.deliver(choice, inputs, decision)?,
            None => false,
        };
        if !delivered && inputs.is_client_value_read {
            self.use_client_value(param, client, decision)?;
            let displaced = self.scopes.default(param).map(|(_, default)| default.get_ref());
            decision.default = displaced
                .filter(|default| {
                    client_meaning.as_ref().is_some_and(|client_meaning| client_meaning != *default)
                })
                .cloned();
        } else if !delivered {
            decision.from_engine_defaults = !field.default_layers(client.null || acts_as_null).is_empty();
            self.use_engine_default(param, client, fallback, decision)?;
        }
        if let Some(name) = client.name
            && client.support == EngineSupport::Unread
            && decision.effective != client_meaning
            && !self.classes.is(name, FieldClass::Overrides)
        {
            self.plan.warnings.push(WarningCode::Ignored, name, self.unread_message(name, Some(param)));
        }
        Ok(())
    }

    /// Returns what the shadow rules would have done, if that differs from what runs.
    fn shadow_outcome(&self, inputs: ParamInputs, live: Option<&RuleValue>) -> Option<Would> {
        let without_rules =
            if inputs.is_client_value_read { inputs.client_field?.1 } else { inputs.fallback };
        let runs = live.map(|live| &live.value).or(without_rules);
        match inputs.choose(&self.scopes.with_shadow(self.shadow_rules()?)) {
            Ok(choice) => choice
                .filter(|choice| Some(&choice.value) != runs)
                .map(|choice| Would { action: choice.action, value: Some(choice.value) }),
            Err(_) => Some(Would { action: Action::Refused, value: None }),
        }
    }

    /// Refuses an exact key's request if a rule would change it. A rule that agrees with the client is dropped.
    fn enforce_exact(
        &self,
        inputs: ParamInputs,
        choice: Option<RuleValue>,
    ) -> Result<Option<RuleValue>, Failure> {
        match choice {
            Some(choice) if !self.is_exact() => Ok(Some(choice)),
            Some(RuleValue { value, source, .. })
                if !inputs.is_client_value_read
                    || inputs.client_field.and_then(|(_, value)| value) != Some(&value) =>
            {
                let param = inputs.param;
                let message = format!(
                    "this key is exact, and a rule of the {source} would set {param} to {value}; send that"
                );
                Err(Failure::about(Cause::NotExact, param, message))
            }
            _ => Ok(None),
        }
    }

    /// Lowers an output limit of ours that the engine would refuse, or just did.
    fn fit_limit(&mut self, param: Param, choice: RuleValue) -> RuleValue {
        if param != Param::MaxTokens {
            return choice;
        }
        let whole_context = self.settings.context.map(MaxTokensFit::AtMost);
        let value = match self.rules.fit.or(whole_context) {
            Some(MaxTokensFit::AtMost(room)) if choice.value > Value::Integer(room.into()) => {
                Value::Integer(room.into())
            }
            Some(MaxTokensFit::Unlimited) => Value::Off,
            _ => return choice,
        };
        let message =
            format!("max_tokens {} does not fit in the context, so the limit sent is {value}", choice.value);
        self.plan.warnings.push(WarningCode::LimitLowered, param, message);
        RuleValue { value, ..choice }
    }

    /// Writes a rule's value into the request, and returns whether it will run. Only a `default` may fail to run
    /// without a refusal.
    fn deliver(
        &mut self,
        choice: &RuleValue,
        inputs: ParamInputs,
        decision: &mut ParamDecision,
    ) -> Result<bool, Failure> {
        let param = inputs.param;
        let RuleValue { value, source, action } = choice;
        let field = &self.route.fields[param];
        let runs_anyway = inputs.fallback == Some(value);
        match self.spell(param, field, value, runs_anyway) {
            Ok(sent) => {
                self.write_field(param, field, sent.as_ref());
                let evidence = if sent.is_some() { Evidence::Sent } else { self.fallback_evidence(param) };
                decision.set_effective(Some(KnownValue { value: field.meaning(param, value), evidence }));
                decision.from_engine_defaults = sent.is_none() && !field.default_layers(false).is_empty();
                decision.sent = sent;
                decision.source = *source;
                decision.action = Some(*action);
                Ok(true)
            }
            Err(_) if runs_anyway && !inputs.is_client_value_read => Ok(false),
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

    /// Returns the value as this engine reads it, or `None` if leaving the field out delivers it. An error is the
    /// clause that tells the user why the value cannot be delivered.
    fn spell(
        &self,
        param: Param,
        field: &Field,
        value: &Value,
        runs_anyway: bool,
    ) -> Result<Option<Value>, String> {
        let family = self.settings.dialect.engine.family;
        let path = self.request.endpoint.path;
        let engine = family.title();
        match (field.support, field.written_off()) {
            (Support::Ignored, _) => Err(format!("{} it on {path}", family.ignores())),
            (Support::Unverified, _) => Err(format!("{engine} is not known to honour it on {path}")),
            (_, Some(off)) if *value == param.off() => Ok(Some(off)),
            _ if *value == param.off() && (runs_anyway || param == Param::MaxTokens) => Ok(None),
            _ if *value == param.off() => Err(format!("{engine} cannot be told to switch it off on {path}")),
            _ if !field.range.contains(value) => Err(format!("on {engine} it must be {}", field.range)),
            _ if !field.takes_word(value) && field.said_elsewhere(value).is_none() => {
                Err(format!("{engine} does not take that word on {path}"))
            }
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
    fn write_field(&mut self, param: Param, field: &Field, sent: Option<&Value>) {
        let params = self.request.params();
        let endpoint = self.request.endpoint;
        let edits = &mut self.plan.edits;
        // A key with a dot in its name is not the path that it looks like.
        let in_request = |name: &str| if name.contains('.') { params.at(name) } else { params.get(name) };
        let present: Vec<&str> =
            field.names.iter().map(String::as_str).filter(|name| in_request(name).is_some()).collect();
        let writes = match (sent, &field.count_at) {
            (None, _) => Vec::new(),
            (Some(sent), _) if let Some((name, json)) = field.said_elsewhere(sent) => {
                vec![(name.as_str(), json.clone())]
            }
            (Some(sent), _) if param.kind() == ParamKind::Constraint => {
                constraint_place(field, sent).into_iter().collect()
            }
            (Some(sent), Some(count)) => {
                vec![(field.written_as(), "true".into()), (count.as_str(), sent.json())]
            }
            (Some(sent), None) if present.is_empty() => vec![(field.written_as(), sent.json())],
            (Some(sent), None) => present.iter().map(|&name| (name, sent.json())).collect(),
        };
        for name in present.iter().filter(|&name| writes.iter().all(|(written, _)| written != name)) {
            edits.remove(endpoint.place(name));
        }
        for (name, json) in writes {
            let place = endpoint.place(name);
            // The field may have been listed as a removed `null`, and now holds a value.
            self.plan.edited.retain(|edited| *edited != place);
            if in_request(name).map(Json::raw) != Some(&json) {
                edits.set(place, json);
            }
        }
    }

    /// Records that the client's value goes to the engine, and translates it if need be.
    fn use_client_value(
        &mut self,
        param: Param,
        client: &ClientValue,
        decision: &mut ParamDecision,
    ) -> Result<(), Failure> {
        let field = &self.route.fields[param];
        decision.source = Source::Client;
        let (Some(name), Some(value)) = (client.name, &client.value) else { return Ok(()) };
        decision.sent = Some(value.clone());
        if client.support == EngineSupport::Translated {
            if param == Param::TopK && matches!(value, Value::Integer(-1 | 0)) {
                decision.sent = field.written_off();
            }
            self.write_field(param, field, decision.sent.as_ref());
            decision.action = Some(Action::Translated);
        }
        let Some(sent) = decision.sent.clone() else {
            decision.set_effective(self.settings.default(param, field, false));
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
        } else if client.support != EngineSupport::Uncertain {
            decision.set_effective(Some(KnownValue {
                value: field.meaning(param, &sent),
                evidence: Evidence::Sent,
            }));
        }
        Ok(())
    }

    fn check_range(&mut self, param: Param, name: &str, sent: &Value) -> Result<(), Failure> {
        let field = &self.route.fields[param];
        let engine = self.settings.dialect.engine.family.title();
        let invalid = |message| Err(Failure::about(Cause::InvalidValue, name, message));
        let greedy = self.plan.params.number(Param::Temperature).is_some_and(|t| t < self.route.greedy_below);
        let unchecked = param == Param::TopK && greedy && self.route.greedy_skips_top_k_check;
        if !field.range.contains(sent) && !unchecked {
            return invalid(format!("{name} {sent} is out of range: on {engine} it must be {}", field.range));
        }
        let has_empty = |text: &str| {
            Json::parse(text.as_bytes()).is_ok_and(|list| list.items().any(|item| item.raw() == "\"\""))
        };
        if field.no_empty_string && sent.compound_text().is_some_and(has_empty) {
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

    /// Records that the engine's default runs.
    fn use_engine_default(
        &mut self,
        param: Param,
        client: &ClientValue,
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
        decision.sent.clone_from(&client.value);
        let is_ignored = client.name.is_some() && client.support == EngineSupport::Unread;
        decision.action = is_ignored.then_some(Action::Ignored);
        decision.set_effective(if param.is_core() { fallback } else { None });
        Ok(())
    }
}

/// Returns whether the engine reads this value as it reads `null`.
fn reads_as_null(field: &Field, value: &Value) -> bool {
    field.silent.is_some_and(|silent| *value == Value::Integer(silent.into()))
}

/// Returns the first of the field's names that can hold this constraint, and the JSON text to write there.
fn constraint_place<'f>(field: &'f Field, constraint: &Value) -> Option<(&'f str, String)> {
    let write = |place: &'f String| {
        Some((place.as_str(), structured::write(place, constraint, field.schema_as_text)?))
    };
    field.names.iter().find_map(write)
}
