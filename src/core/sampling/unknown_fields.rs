//! Warns of the fields that the engine would silently ignore: typos, and parameters in the wrong place.

use super::warning::short_key;
use super::{PlanBuilder, WarningCode};
use crate::core::engine::{Cause, Failure, Param, Support, Value};
use crate::core::wire::json::{Member, Object};

impl PlanBuilder<'_> {
    pub(super) fn check_unknown_fields(&mut self) -> Result<(), Failure> {
        let request = self.request;
        for member in request.params().members() {
            // The spellings of parameters were handled when each parameter was decided.
            let is_known = || match request.endpoint.nest {
                Some(_) => self.classes.reads(&request.endpoint.place(&member.name)),
                None => self.is_known_field(&member.name),
            };
            if member.name.contains('.') || Param::spelt(&member.name).is_none() && !is_known() {
                // A release that we have not tested may have the field, and refuses it by itself if not.
                if self.route.closed
                    && self.settings.dialect.untested.is_none()
                    && !self.classes.leaves_unread(&request.endpoint.place(&member.name))
                {
                    let name = short_key(&member.name);
                    return Err(Failure::about(
                        Cause::InvalidValue,
                        &name,
                        self.unread_message(&name, closest_param(&name)),
                    ));
                }
                self.warn_unknown_field(member);
            }
        }
        if request.endpoint.nest.is_some() {
            for member in request.body.members() {
                if !self.is_known_field(&member.name) {
                    self.warn_unknown_field(member);
                }
            }
        }
        let in_template =
            request.body.at("chat_template_kwargs").into_iter().flat_map(|kwargs| kwargs.members());
        for inner in in_template.take(Object::MAX_MEMBERS) {
            if let Some(param) = inner.name.parse::<Param>().ok().filter(|param| param.is_core()) {
                self.warn_ignored(&format!("chat_template_kwargs.{param}"), Some(param));
            }
        }
        Ok(())
    }

    pub(super) fn is_known_field(&self, name: &str) -> bool {
        let endpoint = self.request.endpoint;
        let holds_param =
            |spelling: &String| spelling.split_once('.').is_some_and(|(outer, _)| outer == name);
        endpoint.fields.split_ascii_whitespace().any(|field| field == name)
            || self.classes.reads(name)
            || endpoint.nest == Some(name)
            || self
                .route
                .fields
                .values()
                .any(|field| field.support != Support::Ignored && field.names.iter().any(holds_param))
    }

    /// Refuses a number that the engine does not survive, in a field that is no parameter of ours.
    pub(super) fn check_own_ranges(&self) -> Result<(), Failure> {
        for (&path, range) in &self.classes.ranges {
            if let Some(given) = self.request.body.at(path)
                && !given.f64().is_some_and(|number| range.contains(&Value::Number(number)))
            {
                return Err(Failure::about(Cause::InvalidValue, path, format!("{path} must be {range}"))
                    .got(given.raw()));
            }
        }
        Ok(())
    }

    fn warn_unknown_field(&mut self, member: &Member) {
        let name = short_key(&member.name);
        let warnings = &mut self.plan.warnings;
        if member.value.non_null().is_none()
            || warnings.is_full(WarningCode::Ignored)
            || warnings.is_full(WarningCode::Unverified)
            || warnings.mentions(&name)
        {
            return;
        }
        if name.contains('.') {
            let message = format!("a key named {name} is ignored; write it as an object in an object");
            return warnings.push(WarningCode::Ignored, &name, message);
        }
        // The field may be an `extra_body` or `options` object that a client library should have unpacked.
        let inside = member.value.members().take(Object::MAX_MEMBERS);
        let inside: Vec<_> =
            inside.filter_map(|inner| Some((Param::spelt(&inner.name)?, inner.name))).collect();
        if inside.is_empty() {
            let engine = &self.settings.dialect.engine;
            match closest_param(&name) {
                None if self.settings.dialect.untested.is_some() => {
                    let message = format!("{engine} is untested, so it is not known what it makes of {name}");
                    self.plan.warnings.push(WarningCode::Unverified, &name, message);
                }
                meant => self.warn_ignored(&name, meant),
            }
        }
        for (param, inner) in inside {
            self.warn_ignored(&format!("{name}.{inner}"), Some(param));
        }
    }

    fn warn_ignored(&mut self, field: &str, meant: Option<Param>) {
        self.plan.warnings.push(WarningCode::Ignored, field, self.unread_message(field, meant));
    }
}

/// Returns the parameter that `name` is a misspelling of, as in `topP`, `Temperature` or `temprature`.
fn closest_param(name: &str) -> Option<Param> {
    let normalise = |name: &str| name.replace(['_', '-', ' '], "").to_lowercase();
    let typed = normalise(name);
    let distances = Param::ALL.iter().flat_map(|&param| {
        let typed = &typed;
        let near =
            param.spellings().map(normalise).filter(|spelling| spelling.len().abs_diff(typed.len()) <= 2);
        near.map(move |spelling| (strsim::osa_distance(typed, &spelling), param))
    });
    distances.min().filter(|&(distance, _)| distance <= (typed.len() / 4).min(2)).map(|(_, param)| param)
}
