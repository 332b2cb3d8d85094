//! What requests ran with, by model and mode. It is read from the end of this replica's log when someone
//! asks, so that a request pays nothing for it, and it shows only what the log can prove.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::Refusal;
use super::turn::failed;
use crate::core::engine::Surface;
use crate::proxy::audit::tail;
use crate::proxy::backends::Fleet;

/// Some 5,000 requests.
const MAX_READ: usize = 8 << 20;
/// Requests past this many kinds are counted in `left_out`.
const MAX_GROUPS: usize = 64;
/// Of one parameter from one source, and of a group's warnings.
const MAX_SHOWN: usize = 4;
const MAX_WARNINGS: usize = 8;
/// How a value came about. Requests that agree in these are counted together.
const ORIGIN: [&str; 4] = ["source", "action", "evidence", "rewrite"];

#[derive(Deserialize)]
struct Line<'a> {
    time: &'a str,
    duration_ms: f64,
    id: &'a str,
    surface: Surface,
    model: Option<String>,
    mode: &'a str,
    sampling: &'a str,
    outcome: &'a str,
    backend: Option<String>,
    params: &'a RawValue,
    warnings: Vec<Warning>,
}

/// It comes after its record, so is read before it.
#[derive(Deserialize)]
struct Confirmation<'a> {
    id: &'a str,
    params: &'a RawValue,
    mismatches: Vec<IgnoredAny>,
}

#[derive(Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Warning {
    code: String,
    message: String,
}

#[derive(Default)]
struct Summary {
    groups: BTreeMap<(Option<String>, String), Group>,
    first: Option<String>,
    /// Refused, or failed before their reply: nothing is known to have run.
    unanswered: Tally,
    left_out: u64,
    /// By id, the `params` of confirmations that contradict their record.
    corrected: BTreeMap<String, String>,
}

#[derive(Default)]
struct Group {
    requests: Tally,
    sampling: BTreeMap<String, u64>,
    /// By the text of `params`, which most requests share.
    params: BTreeMap<String, Tally>,
    warnings: BTreeMap<Warning, Tally>,
}

#[derive(Clone, Default, Serialize)]
struct Tally {
    requests: u64,
    /// The id of the last of them.
    latest: String,
}

pub fn summarise(fleet: &Fleet, window: Duration) -> Result<Value, Refusal> {
    let since = Timestamp::now() - window;
    let (dir, mut summary) = (fleet.lineup().config.audit.dir.clone(), Summary::default());
    let complete = tail(&dir, &fleet.log.instance.to_string(), MAX_READ, |text| {
        // No other type of line has these keys.
        match serde_json::from_slice::<Line>(text) {
            // Records stand in the order of their ends.
            Ok(line) if line.end().is_some_and(|end| end < since) => return ControlFlow::Break(()),
            Ok(line) if line.surface.generates() => summary.add(line),
            Ok(_) => {}
            Err(_) => summary.correct(text),
        }
        ControlFlow::Continue(())
    })
    .map_err(failed)?;
    let Summary { groups, first, unanswered, left_out, .. } = summary;
    let groups: Vec<_> = groups.into_iter().map(|((model, mode), group)| group.shown(model, mode)).collect();
    Ok(json!({
        "groups": groups,
        "first": first,
        "complete": complete,
        "unanswered": unanswered,
        "left_out": left_out,
    }))
}

impl Line<'_> {
    fn end(&self) -> Option<Timestamp> {
        let duration = Duration::try_from_secs_f64(self.duration_ms / 1e3).ok()?;
        self.time.parse::<Timestamp>().ok()?.checked_add(duration).ok()
    }
}

impl Summary {
    fn correct(&mut self, text: &[u8]) {
        if let Ok(Confirmation { id, params, mismatches }) = serde_json::from_slice(text)
            && !mismatches.is_empty()
        {
            self.corrected.insert(id.to_owned(), params.get().to_owned());
        }
    }

    fn add(&mut self, line: Line) {
        if self.first.as_deref().is_none_or(|first| line.time < first) {
            self.first = Some(line.time.to_owned());
        }
        let one = Tally { requests: 1, latest: line.id.to_owned() };
        if line.backend.is_none() || !matches!(line.outcome, "ok" | "truncated" | "client_closed") {
            return self.unanswered.add(&one);
        }
        let name = (line.model, line.mode.to_owned());
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&name) {
            self.left_out += 1;
            return;
        }
        let group = self.groups.entry(name).or_default();
        group.requests.add(&one);
        *group.sampling.entry(line.sampling.to_owned()).or_default() += 1;
        let params = self.corrected.remove(line.id).unwrap_or_else(|| line.params.get().to_owned());
        group.params.entry(params).or_default().add(&one);
        line.warnings.into_iter().for_each(|warning| group.warnings.entry(warning).or_default().add(&one));
    }
}

impl Group {
    fn shown(self, model: Option<String>, mode: String) -> Value {
        // By parameter, origin and value. The last two are JSON, and an unknown value is empty.
        let mut tallies = BTreeMap::<String, BTreeMap<String, BTreeMap<String, Tally>>>::new();
        for (text, tally) in &self.params {
            for (param, decision) in serde_json::from_str::<Map<_, _>>(text).unwrap_or_default() {
                let origin = json!(ORIGIN.map(|key| &decision[key])).to_string();
                let value = decision.get("effective").map(Value::to_string).unwrap_or_default();
                tallies
                    .entry(param)
                    .or_default()
                    .entry(origin)
                    .or_default()
                    .entry(value)
                    .or_default()
                    .add(tally);
            }
        }
        let params = tallies.into_iter().map(|(param, origins)| {
            (param, origins.into_iter().flat_map(|(origin, values)| rows(&origin, values)).collect::<Value>())
        });
        let warnings = commonest(self.warnings);
        let shown = warnings.iter().take(MAX_WARNINGS).map(|(warning, tally)| json!([warning, tally]));
        json!({
            "model": model,
            "mode": mode,
            "requests": self.requests.requests,
            "sampling": self.sampling,
            "params": params.collect::<Map<_, _>>(),
            "warnings": shown.collect::<Vec<_>>(),
            "more_warnings": warnings.len().saturating_sub(MAX_WARNINGS),
        })
    }
}

/// One for each of the commonest values, and one for all others, such as seeds.
fn rows(origin: &str, values: BTreeMap<String, Tally>) -> Vec<Value> {
    let origin: Vec<Value> = serde_json::from_str(origin).unwrap_or_default();
    let row = |(key, value): (&str, Option<Value>), tally: &Tally| {
        let mut row = json!(tally);
        ORIGIN.iter().zip(&origin).for_each(|(key, value)| row[key] = value.clone());
        value.into_iter().for_each(|value| row[key] = value);
        row
    };
    let mut values = commonest(values);
    let others = values.split_off(values.len().min(MAX_SHOWN));
    let mut rest = Tally::default();
    others.iter().for_each(|(_, tally)| rest.add(tally));
    let rest = (!others.is_empty()).then(|| row(("other_values", Some(others.len().into())), &rest));
    values.iter().map(|(value, tally)| row(("effective", value.parse().ok()), tally)).chain(rest).collect()
}

fn commonest<T>(tallies: BTreeMap<T, Tally>) -> Vec<(T, Tally)> {
    let mut tallies = Vec::from_iter(tallies);
    tallies.sort_by_key(|(_, tally)| Reverse(tally.requests));
    tallies
}

impl Tally {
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

    fn add(summary: &mut Summary, id: &str, model: &str) {
        let line = json!({
            "time": "t", "id": id, "surface": "chat", "model": model, "mode": "unknown", "sampling": "random",
            "outcome": "ok", "backend": "b", "params": {"top_k": {"effective": 20}}, "warnings": [],
            "duration_ms": 1,
        });
        summary.add(serde_json::from_str(&line.to_string()).unwrap());
    }

    #[test]
    fn the_engines_word_replaces_a_record_that_it_contradicts() {
        let mut summary = Summary::default();
        summary.correct(br#"{"id": "1", "params": {"top_k": {"effective": 5}}, "mismatches": [{}]}"#);
        ["3", "2", "1"].iter().for_each(|id| add(&mut summary, id, "m"));
        let shown = summary.groups.pop_first().unwrap().1.shown(None, String::new());
        let rows = shown["params"]["top_k"].as_array().unwrap().iter();
        let rows: Value = rows.map(|row| json!([row["effective"], row["requests"], row["latest"]])).collect();
        assert_eq!(rows, json!([[20, 2, "3"], [5, 1, "1"]]));
    }

    #[test]
    fn model_names_past_the_bound_are_only_counted() {
        let mut summary = Summary::default();
        (0..100).for_each(|number| add(&mut summary, "1", &number.to_string()));
        assert_eq!((summary.groups.len(), summary.left_out), (MAX_GROUPS, 36));
    }
}
