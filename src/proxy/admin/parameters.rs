//! Summarises what requests ran with, by model and mode. It reads the end of this replica's log when someone
//! asks, so that a request pays nothing for it, and it shows only what the log can prove.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::AdminError;
use crate::core::engine::{Outcome, Surface};
use crate::core::record::view::{DecisionView, LineView, OpenEnum, ParamsView, RequestView};
use crate::proxy::audit::tail;
use crate::proxy::gateway::Gateway;

/// This much of the log's end is read, which is some 5,000 requests.
const MAX_READ: usize = 8 << 20;
/// Requests past this many pairs of model and mode are counted in `left_out`.
const MAX_GROUPS: usize = 64;
/// The most values that are shown for one parameter from one origin.
const MAX_VALUES: usize = 4;
/// The most warnings that are shown for one group.
const MAX_WARNINGS: usize = 8;
/// These keys say how a value came about. Requests that agree in them are counted together.
const ORIGIN_KEYS: [&str; 4] = ["source", "action", "evidence", "rewrite"];

#[derive(Default)]
struct ParameterSummary {
    /// The groups, by model and mode.
    groups: BTreeMap<(Option<String>, String), RequestGroup>,
    first: Option<String>,
    /// The requests that were refused, or failed before their reply, so that nothing is known to have run.
    unanswered: RequestCount,
    left_out: u64,
    /// The `params` of confirmations that contradict their record, by id. The log is read backwards, so a
    /// confirmation is met before its record.
    corrected: BTreeMap<String, String>,
}

#[derive(Default)]
struct RequestGroup {
    requests: RequestCount,
    sampling: BTreeMap<String, u64>,
    /// The requests by the text of their `params`, which most of them share.
    params: BTreeMap<String, RequestCount>,
    warnings: BTreeMap<WarningText, RequestCount>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct WarningText {
    code: String,
    message: String,
}

#[derive(Clone, Default, Serialize)]
struct RequestCount {
    requests: u64,
    /// The id of the last of them.
    latest: String,
}

/// The requests by the JSON text of a parameter's value, which is empty where the value is not known.
type ValueCounts = BTreeMap<String, RequestCount>;

/// Returns the summary of the requests that ended within the last `window`.
pub fn summarise(gateway: &Gateway, window: Duration) -> Result<Value, AdminError> {
    let since = Timestamp::now() - window;
    let dir = gateway.config().audit.dir.clone();
    let mut summary = ParameterSummary::default();
    let complete = tail(&dir, &gateway.services.audit.instance.to_string(), MAX_READ, |line| {
        summary.add_line(line, since)
    })
    .map_err(AdminError::internal)?;
    let ParameterSummary { groups, first, unanswered, left_out, .. } = summary;
    let groups: Vec<_> =
        groups.into_iter().map(|((model, mode), group)| group.into_json(model, mode)).collect();
    Ok(json!({
        "groups": groups,
        "first": first,
        "complete": complete,
        "unanswered": unanswered,
        "left_out": left_out,
    }))
}

pub fn end_time(request: &RequestView) -> Option<Timestamp> {
    let duration = Duration::try_from_secs_f64(request.duration_ms? / 1e3).ok()?;
    request.time.parse::<Timestamp>().ok()?.checked_add(duration).ok()
}

impl ParameterSummary {
    /// Adds a line. It breaks at a request that ended before `since`, because records are in the order of their ends.
    fn add_line(&mut self, line: &[u8], since: Timestamp) -> ControlFlow<()> {
        let Ok(line) = str::from_utf8(line) else { return ControlFlow::Continue(()) };
        if let Ok(Some(request)) = RequestView::parse(line) {
            if end_time(&request).is_some_and(|end| end < since) {
                return ControlFlow::Break(());
            }
            if request.surface.known().is_some_and(Surface::generates) && request.mirror.is_none() {
                self.add_request(&request);
            }
        } else if let Ok(LineView::Confirmation(confirmation)) = LineView::parse(line)
            && !confirmation.mismatches.is_empty()
        {
            self.corrected.insert(confirmation.id.to_string(), confirmation.params.get().to_owned());
        }
        ControlFlow::Continue(())
    }

    fn add_request(&mut self, request: &RequestView) {
        if self.first.as_deref().is_none_or(|first| &*request.time < first) {
            self.first = Some(request.time.to_string());
        }
        let one = RequestCount { requests: 1, latest: request.id.to_string() };
        let may_have_run =
            matches!(request.outcome.known(), Some(Outcome::Ok | Outcome::Truncated | Outcome::ClientClosed));
        if request.backend.is_none() || !may_have_run {
            self.unanswered.add(&one);
            return;
        }
        let mode = request.mode.as_ref().map_or("", OpenEnum::as_str);
        let name = (request.model.as_deref().map(str::to_owned), mode.to_owned());
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&name) {
            self.left_out += 1;
            return;
        }
        let group = self.groups.entry(name).or_default();
        group.requests.add(&one);
        if let Some(sampling) = &request.sampling {
            *group.sampling.entry(sampling.as_str().to_owned()).or_default() += 1;
        }
        let params = self.corrected.remove(&*request.id).unwrap_or_else(|| request.params().to_owned());
        group.params.entry(params).or_default().add(&one);
        for warning in &request.warnings {
            let text = WarningText {
                code: warning.code.as_str().to_owned(),
                message: warning.message().unwrap_or_default(),
            };
            group.warnings.entry(text).or_default().add(&one);
        }
    }
}

impl RequestGroup {
    fn into_json(self, model: Option<String>, mode: String) -> Value {
        let mut by_param = BTreeMap::<String, BTreeMap<String, ValueCounts>>::new();
        for (text, count) in &self.params {
            for (param, decision) in serde_json::from_str::<ParamsView>(text).unwrap_or_default().iter() {
                let by_origin = by_param.entry(param.to_owned()).or_default();
                let by_value = by_origin.entry(origin_of(decision)).or_default();
                let value = decision.effective.map_or("", |value| value.get());
                by_value.entry(value.to_owned()).or_default().add(count);
            }
        }
        let mut params = Map::new();
        for (param, by_origin) in by_param {
            params.insert(
                param,
                by_origin.into_iter().flat_map(|(origin, values)| rows(&origin, values)).collect(),
            );
        }
        let warnings = most_common_first(self.warnings);
        let shown = warnings.iter().take(MAX_WARNINGS).map(|(warning, count)| json!([warning, count]));
        json!({
            "model": model,
            "mode": mode,
            "requests": self.requests.requests,
            "sampling": self.sampling,
            "params": params,
            "warnings": shown.collect::<Vec<_>>(),
            "more_warnings": warnings.len().saturating_sub(MAX_WARNINGS),
        })
    }
}

/// Returns the values of [`ORIGIN_KEYS`] as the text of a JSON array, with `null` for an absent one.
fn origin_of(decision: &DecisionView) -> String {
    let DecisionView { source, action, evidence, rewrite, .. } = decision;
    let values = [source.as_str(), action.as_str(), evidence.as_str(), rewrite.as_str()];
    json!(values.map(|value| if value.is_empty() { None } else { Some(value) })).to_string()
}

/// Returns a row for each of the most common values, and one for all others, such as seeds.
fn rows(origin: &str, values: ValueCounts) -> Vec<Value> {
    let origin: Vec<Value> = serde_json::from_str(origin).unwrap_or_default();
    let new_row = |count: &RequestCount| {
        let mut row = json!(count);
        for (key, value) in ORIGIN_KEYS.iter().zip(&origin) {
            row[key] = value.clone();
        }
        row
    };
    let mut values = most_common_first(values);
    let others = values.split_off(values.len().min(MAX_VALUES));
    let mut rows = Vec::new();
    for (value, count) in &values {
        let mut row = new_row(count);
        if let Ok(value) = value.parse() {
            row["effective"] = value;
        }
        rows.push(row);
    }
    if !others.is_empty() {
        let mut total = RequestCount::default();
        for (_, count) in &others {
            total.add(count);
        }
        let mut row = new_row(&total);
        row["other_values"] = others.len().into();
        rows.push(row);
    }
    rows
}

fn most_common_first<T>(counts: BTreeMap<T, RequestCount>) -> Vec<(T, RequestCount)> {
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| Reverse(count.requests));
    counts
}

impl RequestCount {
    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        // Our ids sort by time.
        if other.latest > self.latest {
            self.latest.clone_from(&other.latest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_line(summary: &mut ParameterSummary, line: &Value) {
        assert!(summary.add_line(line.to_string().as_bytes(), Timestamp::UNIX_EPOCH).is_continue());
    }

    fn request(id: &str, model: &str) -> Value {
        json!({
            "v": 1, "type": "request", "time": "t", "id": id, "surface": "chat", "model": model, "mode": "unknown",
            "sampling": "random", "outcome": "ok", "backend": "b", "params": {"top_k": {"effective": 20}},
            "warnings": [], "duration_ms": 1,
        })
    }

    #[test]
    fn the_engines_word_replaces_a_record_that_it_contradicts() {
        let mut summary = ParameterSummary::default();
        let confirmation = json!({
            "v": 1, "type": "confirmation", "id": "1", "params": {"top_k": {"effective": 5}},
            "mismatches": [{"param": "top_k"}],
        });
        add_line(&mut summary, &confirmation);
        for id in ["3", "2", "1"] {
            add_line(&mut summary, &request(id, "m"));
        }
        let shown = summary.groups.pop_first().unwrap().1.into_json(None, String::new());
        let rows = shown["params"]["top_k"].as_array().unwrap().iter();
        let rows: Value = rows.map(|row| json!([row["effective"], row["requests"], row["latest"]])).collect();
        assert_eq!(rows, json!([[20, 2, "3"], [5, 1, "1"]]));
    }

    #[test]
    fn model_names_past_the_bound_are_only_counted() {
        let mut summary = ParameterSummary::default();
        for number in 0..100 {
            add_line(&mut summary, &request("1", &number.to_string()));
        }
        assert_eq!((summary.groups.len(), summary.left_out), (MAX_GROUPS, 36));
    }
}
