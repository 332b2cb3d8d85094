//! Tests on one JSON value, by which the tables say when a field or a server's setting has an effect.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Literal;

use super::{Interval, Value};
use crate::core::wire::json::{Json, Kind};

/// It holds for a value that is present, is not `null`, and passes every test that is given.
///
/// Tables list the values that are harmless, so that one which an engine would coerce, such as `"false"`, has an effect.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Condition {
    /// The value is none of these. A word also matches an object's `type`.
    unless: Vec<Literal>,
    /// The value is one of these.
    only: Option<Vec<Literal>>,
    /// The value is not a number in this interval.
    unless_in: Option<Interval>,
    /// The value is a list with this entry.
    holding: Option<Literal>,
    /// The value is not a list with this entry.
    lacking: Option<Literal>,
    /// Whether it also holds when there is no value.
    or_absent: bool,
}

/// Conditions by the path of the value that each tests.
#[derive(Debug, Default, Deserialize)]
pub struct Conditions(BTreeMap<String, Condition>);

impl Condition {
    pub fn holds(&self, given: Option<Json>) -> bool {
        let Some(given) = given else { return self.or_absent };
        let is_among = |literals: &[Literal]| literals.iter().any(|literal| matches(given, literal));
        let is_within =
            |interval: &Interval| given.f64().is_some_and(|n| interval.contains(&Value::Number(n)));
        let has = |entry: &Literal| given.items().any(|item| equals(item, entry));
        !is_among(&self.unless)
            && self.only.as_deref().is_none_or(is_among)
            && !self.unless_in.as_ref().is_some_and(is_within)
            && self.holding.as_ref().is_none_or(has)
            && !self.lacking.as_ref().is_some_and(has)
    }

    /// Returns a plain value for which the condition does not hold, to offer to a client.
    pub fn harmless_value(&self) -> Option<&Literal> {
        self.unless.iter().find(|literal| !literal.is_array() && !literal.is_object())
    }
}

impl Conditions {
    /// Returns whether all of them hold. `at` looks up a path.
    pub fn hold<'j>(&self, at: impl Fn(&str) -> Option<Json<'j>>) -> bool {
        self.0.iter().all(|(path, condition)| condition.holds(at(path)))
    }
}

fn matches(given: Json, literal: &Literal) -> bool {
    equals(given, literal)
        || literal.is_string() && given.at("type").is_some_and(|kind| equals(kind, literal))
}

fn equals(given: Json, literal: &Literal) -> bool {
    match literal {
        Literal::Null => given.non_null().is_none(),
        Literal::Bool(flag) => given.bool() == Some(*flag),
        Literal::Number(number) => given.f64() == number.as_f64(),
        Literal::String(word) => {
            given.kind() == Kind::String && given.str().is_some_and(|text| text == *word)
        }
        Literal::Array(items) => {
            given.kind() == Kind::Array
                && given.items().take(items.len() + 1).count() == items.len()
                && given.items().zip(items).all(|(item, literal)| equals(item, literal))
        }
        Literal::Object(members) => {
            given.kind() == Kind::Object
                && given.members().take(members.len() + 1).count() == members.len()
                && members.iter().all(|(name, literal)| given.at(name).is_some_and(|it| equals(it, literal)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_holds_for_all_but_the_values_that_it_names() {
        for (condition, holds, fails) in [
            ("unless = [0, false]", r#"[1, "0", true, [0]]"#, "[0, 0.0, -0, false]"),
            (
                "unless = ['auto', [], {}]",
                r#"["any", {"type":"any"}, [0]]"#,
                r#"["auto", {"type":"auto"}, [ ], { }]"#,
            ),
            ("unless = [['a', 'b']]", r#"[["b","a"], ["a"], ["a","b","c"]]"#, r#"[["a","b"]]"#),
            ("only = ['off']", r#"["off", "o\u0066f"]"#, r#"["on", 0]"#),
            ("unless_in = '[1, )'", r#"[0, "1"]"#, "[1, 64]"),
            ("holding = 'a'", r#"[["b","a"]]"#, r#"[["b"], "a"]"#),
            ("lacking = 'a'", r#"[["b"], "a"]"#, r#"[["b","a"]]"#),
        ] {
            let parsed: Condition = toml::from_str(condition).unwrap();
            for (values, expected) in [(holds, true), (fails, false)] {
                for value in Json::parse(values.as_bytes()).unwrap().items() {
                    assert_eq!(parsed.holds(Some(value)), expected, "{condition}: {}", value.raw());
                }
            }
            assert!(!parsed.holds(None));
        }
        assert!(toml::from_str::<Condition>("or_absent = true").unwrap().holds(None));
    }
}
