//! What the client said about one parameter, in whatever spelling, and whether the engine hears it.

use super::{PlanBuilder, WarningCode};
use crate::core::engine::{
    Cause, Failure, Field, Null, Param, ParamKind, ParamReading, Support, Value, WrongTypes, structured,
};
use crate::core::wire::json::{self, Json};

#[derive(Default)]
pub(super) struct Asked {
    /// The spelling that counts; `None` if the client said nothing.
    pub name: Option<&'static str>,
    /// As written. `None` if it cannot be read.
    pub value: Option<Value>,
    pub hearing: Hearing,
    /// The engine gets `null` for it.
    pub null: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Hearing {
    /// Nothing was said, or nothing that this engine reads.
    #[default]
    Nothing,
    Plain,
    /// The engine will hear it once we have rewritten it.
    Translated,
    /// The engine hears something, and we cannot say what.
    Uncertain,
}

/// Names that another engine reads on the same route. Another route's names are only warned of.
const TRANSLATED: [&str; 4] = ["repetition_penalty", "repeat_penalty", "n_predict", "n_cmpl"];

struct Said<'a> {
    name: &'static str,
    json: Json<'a>,
    reading: ParamReading,
}

impl<'a> PlanBuilder<'a> {
    /// Fills `asked` as far as it gets, so that a refusal's record shows the value.
    pub(super) fn ask(&mut self, param: Param, asked: &mut Asked) -> Result<(), Failure> {
        let field = &self.route.fields[param];
        asked.null = self.drop_refused_nulls(param, field);
        let mut said: Vec<_> = param.spellings().filter_map(|name| self.said(param, field, name)).collect();
        let rank = |said: &Said| field.names.iter().position(|name| name == said.name && field.reads(name));
        said.sort_by_key(|said| rank(said).unwrap_or(usize::MAX));
        let Some((first, others)) = said.split_first() else { return Ok(()) };
        asked.name = Some(first.name);
        asked.value = first.value().cloned();
        let foreign = field.support == Support::Honoured
            && (TRANSLATED.contains(&first.name)
                || self.route.closed && param.kind() != ParamKind::Constraint);
        if field.reads(first.name) || foreign {
            asked.hearing = self.hear(param, field, first)?;
        } else {
            self.refuse_if_closed(param, first)?;
        }
        let rivals = if asked.hearing == Hearing::Nothing { &[] } else { others };
        for other in rivals {
            if !self.weigh_rival(param, field, first, other)? {
                asked.hearing = Hearing::Uncertain;
            }
        }
        Ok(())
    }

    /// Returns whether a `null` stays in the request.
    fn drop_refused_nulls(&mut self, param: Param, field: &Field) -> bool {
        let is_null = |name: &&str| {
            !name.contains('.')
                && self.request.params().get(name).is_some_and(|json| json.non_null().is_none())
        };
        let nulls: Vec<_> = param.spellings().filter(is_null).collect();
        let mut stays = false;
        for name in nulls {
            if if field.reads(name) { field.null == Null::Refused } else { self.route.closed } {
                let place = self.request.endpoint.place(name);
                self.plan.edits.remove(&place);
                self.plan.edited.push(place);
            } else {
                stays |= field.reads(name);
            }
        }
        stays
    }

    fn said(&self, param: Param, field: &Field, name: &'static str) -> Option<Said<'a>> {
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
        (reading != ParamReading::Plain(Value::Off)).then_some(Said { name, json, reading })
    }

    fn hear(&mut self, param: Param, field: &Field, said: &Said) -> Result<Hearing, Failure> {
        let (name, engine) = (said.name, self.settings.dialect.engine.family.title());
        let Some(value) = said.value() else {
            let message = format!("{name} must be {}", param.kind());
            let is_compound = matches!(said.json.kind(), json::Kind::Array | json::Kind::Object);
            let refused = match self.route.wrong_types {
                WrongTypes::Coerced => said.reading == ParamReading::Wrong,
                WrongTypes::Refused => said.reading == ParamReading::Wrong || !is_compound,
                WrongTypes::Accepted => false,
            };
            if refused {
                return Err(Failure::about(Cause::InvalidValue, name, message).got(said.json.raw()));
            }
            if said.reading == ParamReading::Doubtful && is_compound && !self.scopes.enforce(param) {
                let message = format!("{name} is in a form of the engine's own, so its value is not known");
                self.plan.warnings.push(WarningCode::Unreadable, name, message);
            } else {
                self.doubt(WarningCode::Unreadable, name, message, Some(said.json.raw()))?;
            }
            return Ok(Hearing::Uncertain);
        };
        if field.support == Support::Unverified {
            self.plan.warnings.push(
                WarningCode::Unverified,
                name,
                format!("it is not known whether {engine} honours {name} here"),
            );
            return Ok(Hearing::Uncertain);
        }
        if structured::kind(value).is_some_and(|kind| field.lacks.iter().any(|lacked| lacked == kind)) {
            return Ok(Hearing::Nothing);
        }
        let off_elsewhere = param == Param::TopK
            && matches!(value, Value::Integer(-1 | 0))
            && !field.off.iter().any(|off| off.contains(value));
        let change = if !field.reads(name) {
            self.plan.edits.remove(self.request.endpoint.place(name));
            format!("{engine} calls it {}", field.written_as())
        } else if off_elsewhere {
            format!(
                "{engine} spells \"off\" as {}",
                field.written_off().map_or("no field at all".into(), |off| off.json())
            )
        } else if matches!(said.reading, ParamReading::Respelt(_)) {
            format!("it is sent as the plain number {value}")
        } else if field.list_only && said.json.kind() == json::Kind::String {
            format!("{engine} takes only a list here")
        } else {
            return Ok(Hearing::Plain);
        };
        self.plan.warnings.push(WarningCode::Translated, name, format!("{name} was translated: {change}"));
        Ok(Hearing::Translated)
    }

    /// Another spelling beside the one that counts. Returns whether we still know what runs.
    fn weigh_rival(
        &mut self,
        param: Param,
        field: &Field,
        first: &Said,
        other: &Said,
    ) -> Result<bool, Failure> {
        let (winner, loser) = (first.name, other.name);
        if !field.reads(loser) {
            self.refuse_if_closed(param, other)?;
        } else if param.kind() == ParamKind::Constraint {
            let message = format!("{winner} and {loser} both constrain the output; send one at a time");
            let kinds = [first, other].map(|said| said.value().and_then(structured::kind));
            if matches!(kinds, [Some(a), Some(b)] if a != b) && self.route.wrong_types != WrongTypes::Accepted
            {
                return Err(Failure::about(Cause::InvalidValue, loser, message));
            }
            return self.doubt(WarningCode::Duplicate, loser, message, None).map(|()| false);
        }
        if first.value() != other.value() {
            let code = if field.reads(loser) { WarningCode::Overridden } else { WarningCode::Ignored };
            self.plan.warnings.push(code, loser, format!("{loser} does nothing here: {winner} counts"));
        }
        Ok(true)
    }

    fn refuse_if_closed(&self, param: Param, said: &Said) -> Result<(), Failure> {
        match self.route.closed {
            true => Err(Failure::about(Cause::InvalidValue, said.name, self.unheard(said.name, Some(param)))),
            false => Ok(()),
        }
    }

    /// Says that the engine does not read `name`, and what it does read for the parameter that was meant.
    pub(super) fn unheard(&self, name: &str, meant: Option<Param>) -> String {
        let (family, path) = (self.settings.dialect.engine.family, self.request.endpoint.path);
        let verdict = if self.route.closed { format!("{} has no", family.title()) } else { family.ignores() };
        match meant.map(|param| &self.route.fields[param]).filter(|field| field.support != Support::Ignored) {
            Some(field) if field.reads(name) && self.request.params().at(name).is_some() => {
                format!("{verdict} this kind of {name} on {path}")
            }
            Some(field) => {
                format!("{verdict} {name}; did you mean {}?", self.request.endpoint.place(field.written_as()))
            }
            None => format!("{verdict} {name} on {path}"),
        }
    }
}

impl Said<'_> {
    fn value(&self) -> Option<&Value> {
        match &self.reading {
            ParamReading::Plain(value) | ParamReading::Respelt(value) => Some(value),
            ParamReading::Doubtful | ParamReading::Wrong => None,
        }
    }
}
