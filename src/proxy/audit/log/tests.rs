use std::ops::ControlFlow;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::core::record::{Finding, Time};
use crate::core::sampling::Params;
use crate::proxy::audit::each_piece;

fn open(dir: &std::path::Path) -> AuditLog {
    let (key, retain, content) = Default::default();
    let (dir, rotate_every) = (dir.to_owned(), Duration::from_secs(3600));
    let (required, stdout) = (false, false);
    AuditLog::open(
        &config::Audit {
            dir,
            key,
            required,
            stdout,
            otlp: None,
            rotate_size: 1024,
            rotate_every,
            retain,
            content,
        },
        &HttpClient::new(),
    )
    .unwrap()
}

fn lines(dir: &std::path::Path) -> Vec<Value> {
    let mut lines = Vec::new();
    each_piece(&[dir.to_owned()], |_, piece| {
        lines.push(serde_json::from_slice(piece.line().unwrap()).unwrap());
        ControlFlow::Continue(())
    })
    .unwrap();
    lines
}

fn experiment(name: &str, phase: &str) -> LogEntry {
    let design = json!({"algorithm": 1, "aa": false, "enroll": 0.5, "isolate_cache": false,
        "arms": {"cool": {"weight": 1, "force": {"temperature": 0.2}, "pool": "b", "mode": "thinking"}}});
    LogEntry::Experiment { time: Time(Timestamp::now()), name: name.into(), phase: phase.into(), design }
}

fn feedback() -> LogEntry {
    LogEntry::Feedback {
        time: Time(Timestamp::now()),
        id: "x".into(),
        metric: "good".into(),
        value: 1.0,
        key: None,
    }
}

#[test]
fn every_segment_starts_with_the_latest_line_of_each_experiment() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path());
    log.write(experiment("0", "ended"));
    log.end_experiments();
    [("a", "old"), ("b", "only"), ("a", "new")]
        .iter()
        .for_each(|(name, phase)| log.write(experiment(name, phase)));
    (0..20).for_each(|_| log.write(feedback()));
    log.write(LogEntry::Stop { time: Time(Timestamp::now()) });
    log.flush();
    let lines = lines(dir.path());
    let heads: Vec<_> = (1..lines.len()).filter(|at| lines[*at]["type"] == "segment").collect();
    assert!(heads.len() > 3);
    for at in &heads[2..] {
        assert_eq!([&lines[at + 1]["phase"], &lines[at + 2]["phase"]], ["new", "only"]);
    }
    assert_eq!(lines.iter().filter(|line| line["type"] == "feedback").count(), 20);
}

#[test]
fn entries_that_are_not_requests_fit_the_schema() {
    let dir = tempfile::tempdir().unwrap();
    let (log, time) = (open(dir.path()), Time(Timestamp::now()));
    let (pool, backend, message) = Default::default();
    let entries = [
        experiment("a", "b"),
        feedback(),
        LogEntry::Reload {
            time,
            config: "c".into(),
            changes: vec!["models.a".into()],
            error: Some("no".into()),
        },
        LogEntry::Confirmation { time, id: "x".into(), params: Params::default(), mismatches: Vec::new() },
        LogEntry::Finding {
            time,
            cleared: true,
            finding: Finding {
                code: crate::core::record::FindingCode::Drift,
                pool,
                backend,
                message,
                since: time,
            },
        },
        LogEntry::Stop { time },
    ];
    entries.into_iter().for_each(|entry| log.write(entry));
    log.flush();
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    let schema = compiler
        .compile(concat!(env!("CARGO_MANIFEST_DIR"), "/config/audit.schema.json"), &mut schemas)
        .unwrap();
    let lines = lines(dir.path());
    assert!(lines.len() > 6);
    lines.iter().for_each(|line| schemas.validate(line, schema).unwrap());
}
