//! Compares the values that an engine reports having run with those that we expected.

use serde::Serialize;

use super::decision::FILTERS;
use super::{Params, Rewrite};
use crate::core::engine::{Evidence, Param, ParamReading, Route, Value};
use crate::core::wire::json::Json;

/// A parameter for which the engine reported another value than we expected.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Mismatch {
    #[cfg_attr(test, schemars(with = "String"))]
    pub param: Param,
    pub expected: Value,
    pub reported: Value,
}

impl Params {
    /// Records the values that the engine reported as confirmed, and returns those that we had wrong.
    pub fn confirm(&mut self, reported: impl IntoIterator<Item = (Param, Value)>) -> Vec<Mismatch> {
        let mut mismatches = Vec::new();
        // Whether the filters act depends on the temperature that really runs.
        let hides_filters = self.get(Param::Temperature).is_some_and(|it| it.is_overridden);
        for (param, reported) in reported {
            let decision = self.entry(param);
            if decision.is_overridden || hides_filters && FILTERS.contains(&param) {
                continue;
            }
            decision.evidence = Evidence::Confirmed;
            match decision.effective.clone() {
                Some(expected) if expected.is_close_to(&reported) => {}
                Some(expected) => {
                    decision.rewrite_to(reported.clone(), Rewrite::Reported);
                    mismatches.push(Mismatch { param, expected, reported });
                }
                None => decision.effective = Some(reported),
            }
        }
        mismatches
    }

    /// Reads the fields `names` from an engine's reply, and normalises them as effective values are.
    ///
    /// `room` is what the context has left beside the prompt, if that is known.
    pub fn reported<'n>(
        &self,
        object: Json,
        names: impl Iterator<Item = &'n str>,
        route: &Route,
        room: Option<u64>,
    ) -> Vec<(Param, Value)> {
        let greedy =
            object.at("temperature").and_then(Json::f64).is_some_and(|temperature| temperature <= 0.0);
        // Where samples echo their seeds, each of several has its own.
        let has_own_seeds = route.echoes.iter().any(|name| name == "seed")
            && self.get(Param::N).and_then(|n| n.sent.as_ref()?.number()) > Some(1.0);
        let read = |name: &str| {
            let param = Param::spelt(name)?;
            let ParamReading::Plain(value) = param.read(object.at(name)?) else { return None };
            let value = match (param, route.fields[param].meaning(param, &value.shortest())) {
                (Param::Seed, _) if has_own_seeds => return None,
                (Param::Temperature, _) if greedy => Value::Number(0.0),
                // vLLM's Rust front end reports the temperature before the engine raises it.
                (Param::Temperature, Value::Number(low)) => Value::Number(low.max(route.min_temperature)),
                (Param::TopP | Param::TopK | Param::MinP, _) if greedy => param.neutral(),
                (Param::MaxTokens, limit) if limit < Value::Integer(0) => Value::Off,
                (Param::MaxTokens, limit) if self.effective(param) == Some(&limit) => limit,
                (Param::MaxTokens, limit) if route.lowers_limit && limit == Value::Integer(room?.into()) => {
                    Value::Off
                }
                (Param::MaxTokens, limit) if route.always_one_token && limit == Value::Integer(0) => {
                    Value::Integer(1)
                }
                (_, value) => value,
            };
            Some((param, value))
        };
        names.filter_map(read).collect()
    }
}

impl std::fmt::Display for Mismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the engine reports {} {}, where we expected {}", self.param, self.reported, self.expected)
    }
}
