//! The lines that describe a backend, as the commands read them.

use std::fs;

use serde_json::{Value, json};

use crate::rig::{Rig, Server, parse, wait_until};

const BACKEND: &str = "http://gpu-1:8000";

fn line(kind: &str, id: &str, time: &str, mut rest: Value) -> Value {
    let mut line = json!({"v": 1, "type": kind, "id": id, "time": format!("2026-12-25T{time}:00.000Z"),
        "pool": "a", "backend": BACKEND, "served_model": "m"});
    line.as_object_mut().unwrap().append(rest.as_object_mut().unwrap());
    line
}

fn sampler(id: &str, time: &str, temperature: f64, verdict: &str) -> Value {
    let result = json!({"verdict": verdict, "claimed": {"temperature": temperature}, "tokens": 500,
        "message": format!("as {id} found\u{1b}[2J")});
    line("measurement", id, time, json!({"sampler": result}))
}

fn rig() -> Rig {
    let weights =
        json!({"weights": {"verdict": "first", "id": "w1", "requests": 32, "message": "it is new"}});
    let request = json!({"outcome": "ok", "surface": "chat", "settings": "s1", "weights": "w1",
        "params": {"temperature": {"effective": 0.7}}, "usage": {"prompt_tokens": 7, "completion_tokens": 3}});
    let mut elsewhere = sampler("elsewhere", "08:01", 0.7, "differs");
    elsewhere["backend"] = json!("http://gpu-2:8000");
    let lines = [
        sampler("later", "08:30", 0.7, "consistent"),
        line("settings", "s1", "07:00", json!({"values": {"version": "0.35.0"}})),
        line("measurement", "fingerprint", "07:00", weights),
        sampler("before", "07:58", 0.7, "consistent"),
        sampler("earlier", "07:10", 0.7, "consistent"),
        sampler("other-values", "07:59", 0.2, "differs"),
        line("request", "r1", "08:00", request),
        elsewhere,
        sampler("after", "08:05", 0.7, "differs"),
    ];
    let rig = Rig::empty();
    fs::create_dir(rig.path("audit")).unwrap();
    fs::write(rig.path("audit/a.jsonl"), lines.map(|line| format!("{line}\n")).concat()).unwrap();
    rig
}

#[test]
fn a_request_is_shown_with_its_backends_settings_and_nearest_measurements() {
    let rig = rig();
    let shown = rig.audit("show r1");
    for expected in [
        "settings: version 0.35.0",
        "weights: w1",
        "the sampler at this request's values, 2m before it (before), consistent: as before found",
        "the sampler at this request's values, 5m after it (after), differs: as after found",
        "the weights, 1h before it (fingerprint), first: it is new",
        "the weights: no measurement after the request",
    ] {
        assert!(shown.out.contains(expected), "{expected} in {}", shown.out);
    }
    assert!(shown.code == 0 && !shown.out.contains('\u{1b}'));
    let ids = Vec::from_iter(parse(&rig.audit("show r1 --json").out).iter().map(|line| line["id"].clone()));
    assert_eq!(ids, ["r1", "before", "after", "fingerprint"]);
}

#[test]
fn a_gateways_own_measurements_fit_the_schema_and_the_chain() {
    let rig = Rig::empty();
    let engine = Server::start(&mut rig.command("mock-engine --listen 127.0.0.1:0"));
    let config = format!(
        "listen = '127.0.0.1:0'\nadmin = '127.0.0.1:0'\n[pools.a]\nbackends = ['{}']\nmeasure = true",
        engine.url
    );
    fs::write(rig.path("t.toml"), config).unwrap();
    let gateway = rig.serve();
    wait_until(|| {
        let state: Value = serde_json::from_str(&gateway.admin("/api/state")).unwrap();
        let latest = state["backends"][0]["measurements"].as_array().unwrap();
        ["sampler", "weights"].iter().all(|kind| latest.iter().any(|line| line.get(kind).is_some()))
    });
    let reply = gateway.chat(json!({})).unwrap();
    gateway.stop();
    assert_eq!(rig.intact()["requests"], 1);
    let shown = rig.audit(&format!("show {}", reply.id)).out;
    assert!(shown.contains("context_length") && !shown.contains("no measurement before"), "{shown}");
}

#[test]
fn a_measurement_is_shown_by_its_id() {
    let shown = rig().audit("show after");
    let rows = Vec::from_iter(shown.out.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")));
    assert_eq!((shown.code, shown.err.as_str()), (0, ""));
    for expected in ["measurement", "sampler verdict differs", "sampler claimed temperature 0.7"] {
        assert!(rows.contains(&expected.to_owned()), "{expected} in {}", shown.out);
    }
}

#[test]
fn no_command_takes_a_measurement_for_a_request() {
    let rig = rig();
    for (command, rows) in [("list --json", 1), ("export", 2)] {
        let output = rig.audit(command);
        assert_eq!(
            (output.code, output.out.lines().count(), output.err.as_str()),
            (0, rows, ""),
            "{command}"
        );
    }
    let usage = |rig: &Rig| rig.command("usage --dir audit --json").output().unwrap();
    let with_measurements = usage(&rig);
    let request = rig.lines("request").remove(0);
    fs::write(rig.path("audit/a.jsonl"), format!("{request}\n")).unwrap();
    assert!(with_measurements.status.success(), "{with_measurements:?}");
    assert_eq!(with_measurements, usage(&rig));
}
