//! Lists the newest requests in the audit folder that pass a filter. It reads the end of each run's log, so the list
//! reaches back across restarts.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::AdminError;
use super::blocking::JobBudget;
use super::parameters::end_time;
use crate::core::record::Time;
use crate::core::record::view::{RequestView, Text};
use crate::proxy::audit::{runs, tail};
use crate::proxy::gateway::Gateway;

const MAX_ROWS: usize = 100;
/// This much of the end of each run's log is read, which is some 10,000 requests.
const MAX_READ: usize = 16 << 20;
/// No further run is begun after this time.
const MAX_READ_TIME: Duration = Duration::from_secs(10);
/// A file's time comes from another clock than a record's, which may be behind by this much.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// A request is listed if it has every value that is set here.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecentFilter {
    key: Option<String>,
    /// The client's or the engine's name for the model.
    model: Option<String>,
    outcome: Option<String>,
    /// It is written like `EXPERIMENT=ARM`.
    arm: Option<String>,
    /// The backend that took the request, or that prefilled it.
    backend: Option<String>,
    surface: Option<String>,
}

/// The newest matching requests of the runs that have been read so far.
#[derive(Default)]
struct RecentRequests {
    filter: RecentFilter,
    /// The rows, by the time of arrival and the id. One more than [`MAX_ROWS`] shows that there are more.
    rows: BTreeMap<(Timestamp, String), Value>,
    /// Requests that arrived before this time may lie beyond [`MAX_READ`].
    searched_since: Option<Timestamp>,
}

pub fn list(gateway: &Gateway, filter: RecentFilter, budget: &JobBudget) -> Result<Value, AdminError> {
    gateway.services.audit.flush();
    let dir = gateway.config().audit.dir.clone();
    let mut recent = RecentRequests { filter, ..RecentRequests::default() };
    let mut unread_runs = 0;
    for (instance, modified) in runs(&dir).map_err(AdminError::internal)? {
        let last_write = Timestamp::try_from(modified + CLOCK_SKEW).unwrap_or(Timestamp::MAX);
        if recent.horizon().is_some_and(|horizon| last_write < horizon) {
            break;
        }
        // One damaged file must not hide the other runs.
        if !budget.is_within(MAX_READ_TIME) || recent.add_run(&dir, &instance, MAX_READ).is_err() {
            unread_runs += 1;
        }
    }
    let mut answer = recent.into_json();
    answer["unread_runs"] = unread_runs.into();
    Ok(answer)
}

impl RecentFilter {
    /// Reads the query of a URL. An empty value sets nothing.
    pub fn parse(query: &str) -> Result<Self, AdminError> {
        let pairs = url::form_urlencoded::parse(query.as_bytes()).filter(|(_, value)| !value.is_empty());
        let fields = Value::from_iter(pairs.map(|(name, value)| (name.into_owned(), value.into_owned())));
        serde_json::from_value(fields).map_err(AdminError::bad_request)
    }

    fn accepts(&self, request: &RequestView) -> bool {
        self.key.as_deref().is_none_or(|key| request.key.as_deref() == Some(key))
            && self.model.as_deref().is_none_or(|model| request.is_for_model(model))
            && self.outcome.as_deref().is_none_or(|outcome| request.outcome.as_str() == outcome)
            && self.backend.as_deref().is_none_or(|backend| request.ran_on(backend))
            && self.surface.as_deref().is_none_or(|surface| request.surface.as_str() == surface)
            && self.arm.as_deref().is_none_or(|arm| request.is_in_arm(arm))
    }
}

impl RecentRequests {
    /// Reads one run backwards, until its requests are too old to be listed or `max_bytes` have been read.
    fn add_run(&mut self, dir: &Path, instance: &str, max_bytes: usize) -> io::Result<()> {
        let mut oldest_end = None;
        let is_whole = tail(dir, instance, max_bytes, |line| {
            let request = str::from_utf8(line).ok().and_then(|line| RequestView::parse(line).ok()?);
            let Some(request) = request else { return ControlFlow::Continue(()) };
            // Records are in the order of their ends, and no request arrives after its end.
            if let Some(end) = end_time(&request) {
                if self.horizon().is_some_and(|horizon| end < horizon) {
                    return ControlFlow::Break(());
                }
                oldest_end = Some(end);
            }
            self.add(&request);
            ControlFlow::Continue(())
        })?;
        if !is_whole {
            self.searched_since = self.searched_since.max(oldest_end);
        }
        Ok(())
    }

    fn add(&mut self, request: &RequestView) {
        if self.filter.accepts(request)
            && let Ok(arrival) = request.time.parse()
        {
            self.rows.insert((arrival, request.id.to_string()), row(request));
            if self.rows.len() > MAX_ROWS + 1 {
                self.rows.pop_first();
            }
        }
    }

    /// Returns the time before which no request needs to be read.
    fn horizon(&self) -> Option<Timestamp> {
        match self.rows.first_key_value() {
            Some(((oldest, _), _)) if self.rows.len() > MAX_ROWS => self.searched_since.max(Some(*oldest)),
            _ => self.searched_since,
        }
    }

    fn into_json(mut self) -> Value {
        // Another run's older requests would follow a gap that nothing shows.
        self.rows.retain(|(arrival, _), _| Some(*arrival) >= self.searched_since);
        let more = self.rows.len() > MAX_ROWS;
        let requests = Vec::from_iter(self.rows.into_values().rev().take(MAX_ROWS));
        json!({"requests": requests, "more": more, "searched_since": self.searched_since.map(Time)})
    }
}

fn row(request: &RequestView) -> Value {
    let text = |text: &Option<Text>| Value::from(text.as_deref());
    json!({
        "id": &*request.id,
        "time": &*request.time,
        "surface": request.surface.as_str(),
        "model": text(&request.model),
        "key": text(&request.key),
        "arms": Vec::from_iter(request.arms().map(|(experiment, arm)| format!("{experiment}={arm}"))),
        "mirror": request.mirror.as_ref().map(|mirror| &mirror.name),
        "backend": text(&request.backend),
        "outcome": request.outcome.as_str(),
        "status": request.status,
        "duration_ms": request.duration_ms,
        "warnings": request.warnings.len(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes a run with a request at each of these seconds, and returns its instance.
    fn write_run(dir: &Path, number: u128, seconds: impl Iterator<Item = i64>) -> String {
        let instance = ulid::Ulid(number).to_string();
        let line = |second: i64| {
            let time = Time(Timestamp::from_second(second).unwrap());
            let id = format!("{second:04}");
            format!("{}\n", json!({"v": 1, "type": "request", "time": time, "id": id, "duration_ms": 1}))
        };
        let text = String::from_iter(seconds.map(line));
        std::fs::write(dir.join(format!("{instance}-00000001.jsonl")), text).unwrap();
        instance
    }

    fn listed(dir: &Path, instances: &[String], max_bytes: usize) -> (Vec<i64>, Value) {
        let mut recent = RecentRequests::default();
        for instance in instances {
            recent.add_run(dir, instance, max_bytes).unwrap();
        }
        let answer = recent.into_json();
        let rows = answer["requests"].as_array().unwrap().iter();
        (rows.map(|row| row["id"].as_str().unwrap().parse().unwrap()).collect(), answer)
    }

    #[test]
    fn the_newest_of_all_runs_are_listed() {
        let dir = tempfile::tempdir().unwrap();
        let instances = [1, 2].map(|run| write_run(dir.path(), run, (run as i64..=400).step_by(2)));
        assert_eq!(runs(dir.path()).unwrap().len(), 2);
        let (seconds, answer) = listed(dir.path(), &instances, MAX_READ);
        assert_eq!(seconds, Vec::from_iter((301..=400).rev()));
        assert!(answer["more"] == true && answer["searched_since"].is_null());
    }

    #[test]
    fn a_run_that_is_cut_short_leaves_no_gap_in_the_list() {
        let dir = tempfile::tempdir().unwrap();
        let instances = [write_run(dir.path(), 1, 1..=3), write_run(dir.path(), 2, 4..=400)];
        let (seconds, answer) = listed(dir.path(), &instances, 1000);
        assert!(seconds.len() > 1);
        assert_eq!(seconds, Vec::from_iter((1..=400).rev().take(seconds.len())));
        assert!(answer["more"] == false && answer["searched_since"].is_string());
    }
}
