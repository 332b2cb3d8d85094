//! Ranges of numbers, written as in mathematics: `(0, 1]`, `[1, )`, or one number.

use std::fmt;

use serde::Deserialize;

use super::Value;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Interval {
    low: Option<IntervalEnd>,
    high: Option<IntervalEnd>,
}

#[derive(Clone, Debug)]
struct IntervalEnd {
    at: Value,
    closed: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("not an interval: {text}")]
pub struct ParseIntervalError {
    text: String,
    source: std::num::ParseFloatError,
}

impl Interval {
    /// Returns whether the value is in the interval. A value that is not a number is in every interval.
    pub fn contains(&self, value: &Value) -> bool {
        let within = |end: &IntervalEnd, inside: bool| inside || (end.closed && *value == end.at);
        value.number().is_none()
            || self.low.as_ref().is_none_or(|low| within(low, *value > low.at))
                && self.high.as_ref().is_none_or(|high| within(high, *value < high.at))
    }
}

impl TryFrom<String> for Interval {
    type Error = ParseIntervalError;

    fn try_from(text: String) -> Result<Self, ParseIntervalError> {
        let end = |number: &str, closed: bool| {
            let at = match number.trim_matches(['[', '(', ' ', ')', ']']) {
                "" => return Ok(None),
                number => number.parse().map(Value::Integer).or_else(|_| number.parse().map(Value::Number)),
            };
            at.map(|at| Some(IntervalEnd { at, closed }))
                .map_err(|source| ParseIntervalError { text: text.clone(), source })
        };
        let (low, high) = text.split_once(',').unwrap_or((&text, &text));
        Ok(Self { low: end(low, !text.starts_with('('))?, high: end(high, !text.ends_with(')'))? })
    }
}

/// Writes the words that follow "must be" in a message.
impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |end: &Option<IntervalEnd>, closed, open| {
            end.as_ref().map(|end| format!("{} {}", if end.closed { closed } else { open }, end.at))
        };
        match (describe(&self.low, "at least", "above"), describe(&self.high, "at most", "below")) {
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
