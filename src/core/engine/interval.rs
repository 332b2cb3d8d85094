//! Ranges of numbers, written as in mathematics: `(0, 1]`, `[1, )`, or one number.

use std::fmt;

use serde::Deserialize;

use super::Value;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Interval {
    low: Option<End>,
    high: Option<End>,
}

#[derive(Clone, Debug)]
struct End {
    at: Value,
    closed: bool,
}

impl Interval {
    /// What is not a number lies in every interval.
    pub fn contains(&self, value: &Value) -> bool {
        let within = |end: &End, inside: bool| inside || (end.closed && *value == end.at);
        value.number().is_none()
            || self.low.iter().all(|low| within(low, *value > low.at))
                && self.high.iter().all(|high| within(high, *value < high.at))
    }
}

impl TryFrom<String> for Interval {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let end = |number: &str, closed: bool| {
            let at = match number.trim_matches(['[', '(', ' ', ')', ']']) {
                "" => return Ok(None),
                number => number.parse().map(Value::Integer).or_else(|_| number.parse().map(Value::Number)),
            };
            at.map(|at| Some(End { at, closed })).map_err(|_| format!("not an interval: {text}"))
        };
        let (low, high) = text.split_once(',').unwrap_or((&text, &text));
        Ok(Self { low: end(low, !text.starts_with('('))?, high: end(high, !text.ends_with(')'))? })
    }
}

/// Reads on from "must be".
impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let say = |end: &Option<End>, closed, open| {
            end.as_ref().map(|end| format!("{} {}", if end.closed { closed } else { open }, end.at))
        };
        match (say(&self.low, "at least", "above"), say(&self.high, "at most", "below")) {
            (Some(low), Some(high)) => write!(f, "{low} and {high}"),
            (Some(one), None) | (None, Some(one)) => f.write_str(&one),
            (None, None) => f.write_str("any number"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ends_are_exact_even_beyond_53_bits() {
        let holds = |text: &str, value| Interval::try_from(text.to_owned()).unwrap().contains(&value);
        assert!(!holds("(0, 1]", Value::Number(0.0)) && holds("(0, 1]", Value::Number(1.0)));
        assert!(holds("-1", Value::Integer(-1)) && !holds("-1", Value::Integer(0)));
        assert!(holds("(, 9223372036854775807]", Value::Integer(i64::MAX.into())));
        assert!(!holds("(, 9223372036854775807]", Value::Integer(1 << 63)));
    }
}
