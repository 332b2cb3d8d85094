//! Applies the rules (`forbid`, `allow`, `force`, `default` and `clamp`) to one parameter. Nothing here depends
//! on the engine.

use super::Action;
use crate::core::config::{Scopes, Source};
use crate::core::engine::{Cause, Failure, Param, Value};

/// The values that one parameter could take if no rule set it.
#[derive(Clone, Copy)]
pub(super) struct ParamInputs<'a> {
    pub param: Param,
    /// The client's spelling and, if it can be read, its value, whether or not the engine reads it.
    pub client_field: Option<(&'a str, Option<&'a Value>)>,
    /// Whether the client's value would run if no rule interfered.
    pub is_client_value_read: bool,
    /// The engine's default, if it is known.
    pub fallback: Option<&'a Value>,
    /// Whether a `default` rule may apply.
    pub take_default: bool,
}

/// A rule's value in place of the client's or the engine's.
#[derive(Clone, PartialEq)]
pub(super) struct RuleValue {
    pub value: Value,
    pub source: Source,
    pub action: Action,
}

impl ParamInputs<'_> {
    /// Returns the value that the rules set, or `None` if they leave the parameter alone.
    pub fn choose(self, scopes: &Scopes) -> Result<Option<RuleValue>, Failure> {
        self.check_allowed(scopes)?;
        let param = self.param;
        let from_rule = |source, value: &toml::Spanned<Value>, action| RuleValue {
            value: value.get_ref().clone(),
            source,
            action,
        };
        let chosen = if let Some((source, value)) = scopes.force(param) {
            Some(from_rule(source, value, Action::Forced))
        } else if self.take_default
            && !self.is_client_value_read
            && let Some((source, value)) = scopes.default(param)
        {
            Some(from_rule(source, value, Action::Defaulted))
        } else {
            None
        };
        let unlimited = Value::Off;
        let runs = match (&chosen, self.client_field) {
            (Some(chosen), _) => Some(&chosen.value),
            (None, Some((_, value))) if self.is_client_value_read => value,
            // An output limit that is not known may well be none.
            _ => self.fallback.or((param == Param::MaxTokens).then_some(&unlimited)),
        };
        let mut clamped: Option<RuleValue> = None;
        for (source, bounds) in scopes.clamps(param) {
            let current = clamped.as_ref().map(|clamped| &clamped.value).or(runs);
            if let Some(bound) = current.and_then(|current| bounds.get_ref().nearest(param, current)) {
                clamped = Some(RuleValue { value: bound.clone(), source, action: Action::Clamped });
            }
        }
        Ok(clamped.or(chosen))
    }

    /// Refuses a client's value that a `forbid` or an `allow` rule excludes.
    fn check_allowed(self, scopes: &Scopes) -> Result<(), Failure> {
        let Some((name, value)) = self.client_field else { return Ok(()) };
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
