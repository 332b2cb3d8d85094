//! The five verbs at work on one parameter. Nothing here knows an engine.

use super::Action;
use crate::core::config::{Scopes, Source};
use crate::core::engine::{Cause, Failure, Param, Value};

/// What is on the table for one parameter.
#[derive(Clone, Copy)]
pub(super) struct Offer<'a> {
    pub param: Param,
    /// The client's spelling and, if it can be read, its value, whether or not the engine hears it.
    pub said: Option<(&'a str, Option<&'a Value>)>,
    /// Whether the client's value would run if no rule interfered.
    pub heard: bool,
    /// The engine's default, if it is known.
    pub fallback: Option<&'a Value>,
    pub take_default: bool,
}

/// A rule's value in place of the client's or the engine's.
#[derive(Clone, PartialEq)]
pub(super) struct Choice {
    pub value: Value,
    pub source: Source,
    pub action: Action,
}

impl Offer<'_> {
    /// `None` if the rules leave the parameter alone.
    pub fn choose(self, scopes: &Scopes) -> Result<Option<Choice>, Failure> {
        self.judge(scopes)?;
        let param = self.param;
        let ruled = |action| {
            move |(source, value): (_, &toml::Spanned<Value>)| Choice {
                value: value.get_ref().clone(),
                source,
                action,
            }
        };
        let default = scopes.default(param).filter(|_| self.take_default && !self.heard);
        let chosen = scopes.force(param).map(ruled(Action::Forced)).or(default.map(ruled(Action::Defaulted)));
        let unlimited = Value::Off;
        let runs = match (&chosen, self.said) {
            (Some(chosen), _) => Some(&chosen.value),
            (None, Some((_, value))) if self.heard => value,
            // An output limit that is not known may well be none.
            _ => self.fallback.or((param == Param::MaxTokens).then_some(&unlimited)),
        };
        let mut clamped: Option<Choice> = None;
        for (source, bounds) in scopes.clamps(param) {
            let now = clamped.as_ref().map(|clamped| &clamped.value).or(runs);
            if let Some(bound) = now.and_then(|now| bounds.get_ref().nearest(param, now)) {
                clamped = Some(Choice { value: bound.clone(), source, action: Action::Clamped });
            }
        }
        Ok(clamped.or(chosen))
    }

    fn judge(self, scopes: &Scopes) -> Result<(), Failure> {
        let Some((name, value)) = self.said else { return Ok(()) };
        for (source, rules) in &scopes.0 {
            if rules.forbid.contains(&self.param) {
                let message = format!("{name} is forbidden for this {source}; leave it out");
                return Err(Failure::about(Cause::AgainstRule, name, message));
            }
            if let Some((allowed, value)) = rules.allow.get(&self.param).zip(value)
                && !allowed.admits(self.param, value)
            {
                let off = if self.param.magnitude(value) == Some(f64::INFINITY) {
                    ", which means no limit,"
                } else {
                    ""
                };
                let message =
                    format!("{name} {value}{off} is not allowed for this {source}; it must be {allowed}");
                return Err(Failure::about(Cause::AgainstRule, name, message));
            }
        }
        Ok(())
    }
}
