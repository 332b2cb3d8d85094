use std::ops::ControlFlow;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::core::record::{Finding, Time};
use crate::core::sampling::Params;
use crate::proxy::audit::for_each_line;

fn open(dir: &std::path::Path) -> AuditLog {
    let config = config::Audit {
        dir: dir.to_owned(),
        key: None,
        required: false,
        stdout: false,
        otlp: None,
        rotate_size: 1024,
        rotate_every: Duration::from_secs(3600),
        retain: None,
        max_total: None,
        content: None,
    };
    AuditLog::open(&config, None).unwrap()
}

fn lines(dir: &std::path::Path) -> Vec<Value> {
    let mut lines = Vec::new();
    for_each_line(&[dir.to_owned()], |_, raw_line| {
        lines.push(serde_json::from_slice(raw_line.bytes().unwrap()).unwrap());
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
        scores_others: false,
    }
}

#[test]
fn every_segment_starts_with_the_latest_line_of_each_experiment() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path());
    log.write(experiment("0", "ended"));
    log.end_experiments();
    for (name, phase) in [("a", "old"), ("b", "only"), ("a", "new")] {
        log.write(experiment(name, phase));
    }
    for _ in 0..20 {
        log.write(feedback());
    }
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
    let log = open(dir.path());
    let time = Time(Timestamp::now());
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
                pool: String::new(),
                backend: String::new(),
                message: String::new(),
                since: time,
            },
        },
        LogEntry::Usage(crate::core::record::UsageRecord {
            time,
            id: "x".into(),
            arrived: time,
            surface: crate::core::engine::Surface::Responses,
            key: Some("a".into()),
            model: None,
            served_model: None,
            end: crate::core::record::BackgroundEnd::Lost,
            usage: serde_json::from_str(r#"{"prompt_tokens": 3, "estimated": ["prompt_tokens"]}"#).unwrap(),
        }),
        LogEntry::Stop { time },
    ];
    for entry in entries {
        log.write(entry);
    }
    log.flush();
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    let schema = compiler
        .compile(concat!(env!("CARGO_MANIFEST_DIR"), "/config/audit.schema.json"), &mut schemas)
        .unwrap();
    let lines = lines(dir.path());
    assert!(lines.len() > 6);
    for line in &lines {
        schemas.validate(line, schema).unwrap();
    }
}

#[test]
fn a_flush_that_is_not_confirmed_counts_the_entries_that_still_wait() {
    let (queue, items) = WriteQueue::new();
    let log = AuditLog { queue, ..AuditLog::in_memory().0 };
    // Dropping a request for a sync ends its wait as the timeout would.
    thread::spawn(move || items.into_iter().for_each(drop));
    log.write(feedback());
    log.write(feedback());
    assert_eq!(log.flush(), 2);
}

#[test]
fn entries_that_are_synced_or_lost_no_longer_wait() {
    let home = tempfile::tempdir().unwrap();
    let log = open(&home.path().join("audit"));
    log.write(feedback());
    assert_eq!((log.flush(), log.queue.state.unsynced.load(Relaxed)), (0, 0));
    fs::rename(home.path().join("audit"), home.path().join("away")).unwrap();
    for lost in 1..=2 {
        log.write(feedback());
        assert_eq!((log.flush(), log.lost().count), (0, lost));
    }
}

#[test]
fn a_copy_that_refused_the_last_lines_is_behind() {
    let refuse = |_: &[u8], state: &crate::proxy::audit::sink::SinkState| {
        state.error.store(Some(Arc::new("Broken pipe".into())))
    };
    let sink = LogSink::start("closed", refuse).unwrap();
    let log = AuditLog { stdout: Some(sink.clone()), ..AuditLog::in_memory().0 };
    assert_eq!(log.copies_behind().count(), 0);
    sink.send(b"{}\n");
    sink.flush();
    assert_eq!(log.copies_behind().collect::<Vec<_>>(), ["standard output"]);
}
