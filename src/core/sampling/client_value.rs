//! Reads the client's value for one parameter, in whatever spelling, and works out whether the engine reads it.

use super::{PlanBuilder, WarningCode};
use crate::core::engine::{
    Cause, Failure, Field, Null, Param, ParamKind, ParamReading, Support, Value, WrongTypes, structured,
};
use crate::core::wire::json::{self, Json};

/// What the client sent for one parameter.
#[derive(Default)]
pub(super) struct ClientValue {
    /// The spelling that counts, or `None` if the client sent none.
    pub name: Option<&'static str>,
    /// The value as written, or `None` if it cannot be read.
    pub value: Option<Value>,
    pub support: EngineSupport,
    /// Whether the engine gets `null` for the parameter.
    pub null: bool,
}

/// Whether the engine reads the client's value.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum EngineSupport {
    /// The client sent nothing, or nothing that this engine reads.
    #[default]
    Unread,
    /// The engine reads the value as it was sent.
    AsSent,
    /// The engine reads the value once we have respelt it.
    Translated,
    /// The engine reads something, and we cannot say what.
    Uncertain,
}

/// The names that another engine reads on the same route, which we translate. Another route's names get a warning.
const TRANSLATED: [&str; 4] = ["repetition_penalty", "repeat_penalty", "n_predict", "n_cmpl"];

/// One field of the request that spells a parameter.
struct FieldValue<'a> {
    name: &'static str,
    json: Json<'a>,
    reading: ParamReading,
}

impl<'a> PlanBuilder<'a> {
    /// Reads the client's value into `client`. It is filled in even after a refusal, so that the record shows the value.
    pub(super) fn read_client_value(
        &mut self,
        param: Param,
        client: &mut ClientValue,
    ) -> Result<(), Failure> {
        let field = &self.route.fields[param];
        client.null = self.drop_refused_nulls(param, field);
        let mut spellings: Vec<_> =
            param.spellings().filter_map(|name| self.read_field(param, field, name)).collect();
        let rank =
            |given: &FieldValue| field.names.iter().position(|name| name == given.name && field.reads(name));
        spellings.sort_by_key(|given| rank(given).unwrap_or(usize::MAX));
        let Some((first, others)) = spellings.split_first() else { return Ok(()) };
        client.name = Some(first.name);
        client.value = first.value().cloned();
        let is_translatable = field.support == Support::Honoured
            && (TRANSLATED.contains(&first.name)
                || self.route.closed && param.kind() != ParamKind::Constraint);
        if field.reads(first.name) || is_translatable {
            client.support = self.engine_support(param, field, first)?;
        } else {
            self.refuse_if_closed(param, first)?;
        }
        if client.support == EngineSupport::Unread {
            return Ok(());
        }
        for other in others {
            if !self.check_other_spelling(param, field, first, other)? {
                client.support = EngineSupport::Uncertain;
            }
        }
        Ok(())
    }

    /// Removes each `null` that the engine would refuse, and returns whether one that it reads is left.
    fn drop_refused_nulls(&mut self, param: Param, field: &Field) -> bool {
        let is_null = |name: &&str| {
            !name.contains('.')
                && self.request.params().get(name).is_some_and(|json| json.non_null().is_none())
        };
        let nulls: Vec<_> = param.spellings().filter(is_null).collect();
        let mut stays = false;
        for name in nulls {
            let is_refused = if field.reads(name) { field.null == Null::Refused } else { self.route.closed };
            if is_refused {
                let place = self.request.endpoint.place(name);
                self.plan.edits.remove(&place);
                self.plan.edited.push(place);
            } else {
                stays |= field.reads(name);
            }
        }
        stays
    }

    fn read_field(&self, param: Param, field: &Field, name: &'static str) -> Option<FieldValue<'a>> {
        let json = self.request.params().at(name)?;
        let count = field.count_at.as_deref();
        let reading = match (param.kind(), json.bool()) {
            (ParamKind::Constraint, _) => structured::read(name, json),
            // On chat, `logprobs` is a switch and `top_logprobs` has the number.
            _ if count == Some(name) => return None,
            (_, Some(false)) if param == Param::Logprobs => return None,
            (_, Some(true)) if param == Param::Logprobs && (count.is_some() || !field.reads(name)) => {
                let number = count.and_then(|count| self.request.params().at(count));
                number.map_or(ParamReading::Plain(Value::Integer(0)), |number| param.read(number))
            }
            _ if count.is_some() => ParamReading::Doubtful,
            _ => param.read(json),
        };
        (reading != ParamReading::Plain(Value::Off)).then_some(FieldValue { name, json, reading })
    }

    /// Returns whether the engine reads this field, and warns or refuses where it does not read it as sent.
    fn engine_support(
        &mut self,
        param: Param,
        field: &Field,
        given: &FieldValue,
    ) -> Result<EngineSupport, Failure> {
        let name = given.name;
        let engine = self.settings.dialect.engine.family.title();
        let Some(value) = given.value() else {
            let message = format!("{name} must be {}", param.kind());
            let is_compound = matches!(given.json.kind(), json::Kind::Array | json::Kind::Object);
            let refused = match self.route.wrong_types {
                WrongTypes::Coerced => given.reading == ParamReading::Wrong,
                WrongTypes::Refused => given.reading == ParamReading::Wrong || !is_compound,
                WrongTypes::Accepted => false,
            };
            if refused {
                return Err(Failure::about(Cause::InvalidValue, name, message).got(given.json.raw()));
            }
            if given.reading == ParamReading::Doubtful && is_compound && !self.scopes.enforce(param) {
                let message = format!("{name} is in a form of the engine's own, so its value is not known");
                self.plan.warnings.push(WarningCode::Unreadable, name, message);
            } else {
                self.refuse_or_warn(WarningCode::Unreadable, name, message, Some(given.json.raw()))?;
            }
            return Ok(EngineSupport::Uncertain);
        };
        if field.support == Support::Unverified {
            self.plan.warnings.push(
                WarningCode::Unverified,
                name,
                format!("it is not known whether {engine} honours {name} here"),
            );
            return Ok(EngineSupport::Uncertain);
        }
        if structured::kind(value).is_some_and(|kind| field.lacks.iter().any(|lacked| lacked == kind)) {
            return Ok(EngineSupport::Unread);
        }
        let is_other_engines_off = param == Param::TopK
            && matches!(value, Value::Integer(-1 | 0))
            && !field.off.iter().any(|off| off.contains(value));
        let change = if !field.reads(name) {
            self.plan.edits.remove(self.request.endpoint.place(name));
            format!("{engine} calls it {}", field.written_as())
        } else if is_other_engines_off {
            format!(
                "{engine} spells \"off\" as {}",
                field.written_off().map_or("no field at all".into(), |off| off.json())
            )
        } else if matches!(given.reading, ParamReading::Respelt(_)) {
            format!("it is sent as the plain number {value}")
        } else if field.list_only && given.json.kind() == json::Kind::String {
            format!("{engine} takes only a list here")
        } else {
            return Ok(EngineSupport::AsSent);
        };
        self.plan.warnings.push(WarningCode::Translated, name, format!("{name} was translated: {change}"));
        Ok(EngineSupport::Translated)
    }

    /// Checks another spelling that stands beside the one that counts. Returns whether we still know what runs.
    fn check_other_spelling(
        &mut self,
        param: Param,
        field: &Field,
        first: &FieldValue,
        other: &FieldValue,
    ) -> Result<bool, Failure> {
        let winner = first.name;
        let loser = other.name;
        if !field.reads(loser) {
            self.refuse_if_closed(param, other)?;
        } else if param.kind() == ParamKind::Constraint {
            let message = format!("{winner} and {loser} both constrain the output; send one at a time");
            let kinds = [first, other].map(|given| given.value().and_then(structured::kind));
            if matches!(kinds, [Some(a), Some(b)] if a != b) && self.route.wrong_types != WrongTypes::Accepted
            {
                return Err(Failure::about(Cause::InvalidValue, loser, message));
            }
            self.refuse_or_warn(WarningCode::Duplicate, loser, message, None)?;
            return Ok(false);
        }
        if first.value() != other.value() {
            let code = if field.reads(loser) { WarningCode::Overridden } else { WarningCode::Ignored };
            self.plan.warnings.push(code, loser, format!("{loser} does nothing here: {winner} counts"));
        }
        Ok(true)
    }

    fn refuse_if_closed(&self, param: Param, given: &FieldValue) -> Result<(), Failure> {
        if self.route.closed {
            return Err(Failure::about(
                Cause::InvalidValue,
                given.name,
                self.unread_message(given.name, Some(param)),
            ));
        }
        Ok(())
    }

    /// Returns a message that says that the engine does not read `name`, and what it reads for the parameter `meant`.
    pub(super) fn unread_message(&self, name: &str, meant: Option<Param>) -> String {
        let family = self.settings.dialect.engine.family;
        let path = self.request.endpoint.path;
        let engine_ignores =
            if self.route.closed { format!("{} has no", family.title()) } else { family.ignores() };
        match meant.map(|param| &self.route.fields[param]).filter(|field| field.support != Support::Ignored) {
            Some(field) if field.reads(name) && self.request.params().at(name).is_some() => {
                format!("{engine_ignores} this kind of {name} on {path}")
            }
            Some(field) => {
                format!(
                    "{engine_ignores} {name}; did you mean {}?",
                    self.request.endpoint.place(field.written_as())
                )
            }
            None => format!("{engine_ignores} {name} on {path}"),
        }
    }
}

impl FieldValue<'_> {
    fn value(&self) -> Option<&Value> {
        match &self.reading {
            ParamReading::Plain(value) | ParamReading::Respelt(value) => Some(value),
            ParamReading::Doubtful | ParamReading::Wrong => None,
        }
    }
}
