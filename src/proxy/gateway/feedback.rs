//! Reads scores for earlier requests. They go into the log as they are; `report` joins them to their requests,
//! and leaves out those of a key that had no right to give them.

use jiff::Timestamp;

use crate::core::config::{MAX_METRIC_NAME, is_metric_name};
use crate::core::engine::{Cause, Endpoint, Failure};
use crate::core::record::{LogEntry, MAX_MAGNITUDE, Time, normal_id};
use crate::core::request::Caller;
use crate::core::sampling::RequestBody;
use crate::core::wire::is_control_or_bidi;

/// Checks a feedback body from `caller`, and returns its entry for the log.
pub fn read(bytes: &[u8], caller: Caller) -> Result<LogEntry, Failure> {
    let body = RequestBody::read(&Endpoint::FEEDBACK, bytes)?.body;
    let invalid = |field: &str, requirement: &str| {
        Failure::about(Cause::InvalidValue, field, format!("{field} must be {requirement}"))
            .got(body.get(field).map_or("nothing", |given| given.raw()))
    };
    let text_field = |field: &str, is_valid: fn(&str) -> bool, requirement: &str| {
        let text = body.at(field).and_then(|given| given.str()).filter(|text| is_valid(text));
        text.map(String::from).ok_or_else(|| invalid(field, requirement))
    };
    let value = body.at("value").and_then(|value| value.bool().map(f64::from).or(value.f64()));
    Ok(LogEntry::Feedback {
        time: Time(Timestamp::now()),
        id: normal_id(&text_field("id", is_request_id, "a reply's id, from its headers or its body")?),
        metric: text_field(
            "metric",
            is_metric_name,
            &format!("a name of up to {MAX_METRIC_NAME} letters, digits, spaces and _-.:/"),
        )?,
        value: value
            .filter(|value| value.abs() <= MAX_MAGNITUDE)
            .ok_or_else(|| invalid("value", "a number within ±1e100, true or false"))?,
        key: caller.name.map(str::to_owned),
        scores_others: caller.key.is_some_and(|key| key.scores_others),
    })
}

fn is_request_id(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || is_control_or_bidi(c))
}
