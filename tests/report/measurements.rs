//! What measurements of samplers and weights do to a report.

use serde_json::{Value, json};

use crate::validity::verdict;
use crate::{Logs, arm_of, experiment, text};

const BACKEND: &str = "http://gpu-1:8000";
const INVALID: &str = "1 invalid sampler_differs";
const VALID: &str = "0 valid ";

/// Returns an experiment whose requests arrive from 08:00 to 08:39.
fn requests(change: impl Fn(u64, &mut Value)) -> Vec<Value> {
    experiment(40, |number, record| {
        record["time"] = json!(format!("2026-12-25T08:{number:02}:00.000Z"));
        change(number, record);
    })
}

fn line(time: &str) -> Value {
    json!({"v": 1, "type": "measurement", "time": format!("2026-12-25T{time}:30.000Z"),
        "id": format!("tokenweir-{time}"), "pool": "a", "backend": BACKEND})
}

/// A measurement with the values of the arm `cool`, which does not name it.
fn alike(time: &str, verdict: &str) -> Value {
    let mut line = line(time);
    line["served_model"] = json!("Qwen/Qwen3-32B");
    line["sampler"] = json!({"verdict": verdict, "tokens": 500, "message": format!("it was <{verdict}>"),
        "temperature": {"measured": 0.21, "low": 0.18, "high": 0.25},
        "claimed": {"temperature": 0.2, "top_p": 0.8, "top_k": 20.0, "min_p": 0.0, "presence_penalty": 0.0,
            "frequency_penalty": 0.0, "repetition_penalty": 1.0}});
    line
}

fn named(time: &str, verdict: &str) -> Value {
    let mut line = alike(time, verdict);
    line["arms"] = json!([{"experiment": "cooler", "phase": "51ac", "arm": "cool"}]);
    line
}

fn with(mut line: Value, pointer: &str, value: Value) -> Value {
    *line.pointer_mut(pointer).unwrap() = value;
    line
}

fn verdict_with(measurements: &[Value]) -> String {
    verdict(&[&requests(|_, _| {}), measurements].concat())
}

#[test]
fn an_arm_whose_sampler_differs_is_invalid_in_every_form_and_from_any_replicas_log() {
    let logs = Logs::of(&[named("08:10", "differs")]).and("b.jsonl", text(&requests(|_, _| {})));
    let file = logs.0[0].path().join("report.html");
    let output = logs.run(&["--html", file.to_str().unwrap()]);
    assert_eq!(output.status, 1);
    let reason = format!("The sampler of cool ran other values on {BACKEND}");
    for expected in ["INVALID", &reason, "tokenweir-08:10", "Sampler of warm: never measured."] {
        assert!(output.stdout.contains(expected), "{expected} in {}", output.stdout);
        assert!(std::fs::read_to_string(&file).unwrap().contains(expected), "{expected}");
    }
    assert!(!std::fs::read_to_string(&file).unwrap().contains("<differs>"));
    let validity = &logs.run(&["--json"]).json()["validity"];
    assert_eq!(validity["problems"][0]["code"], "sampler_differs");
    assert_eq!(validity["arms"][1]["sampler"]["latest"]["temperature"]["high"], 0.25);
}

#[test]
fn other_verdicts_are_shown_and_invalidate_nothing() {
    for word in ["consistent", "not_observable", "too_little_evidence", "novel"] {
        let lines = [requests(|_, _| {}), vec![named("08:20", word), named("08:10", "consistent")]].concat();
        let output = Logs::of(&lines).run(&[]);
        let expected = format!("at 2026-12-25 08:20 UTC, {}: it was <{word}>.", word.replace('_', " "));
        assert!(output.status == 0 && output.stdout.contains(&expected), "{}", output.stdout);
    }
}

#[test]
fn a_difference_counts_unless_a_consistent_measurement_parts_it_from_the_requests() {
    for (measurements, expected) in [
        (vec![named("08:10", "differs"), named("08:20", "consistent")], INVALID),
        (vec![named("08:30", "consistent"), named("12:00", "differs")], INVALID),
        (vec![named("12:00", "differs"), named("08:45", "consistent")], VALID),
        (vec![named("12:00", "differs"), named("08:45", "not_observable")], INVALID),
        (vec![named("07:00", "differs"), named("08:20", "consistent")], INVALID),
        (vec![named("07:00", "differs"), named("07:30", "consistent")], VALID),
    ] {
        assert_eq!(verdict_with(&measurements), expected, "{}", text(&measurements));
    }
}

#[test]
fn one_that_does_not_name_the_arm_counts_by_its_backend_its_values_and_its_time() {
    let during = || alike("08:10", "differs");
    let of_another = |key, name| with(named("06:00", "differs"), key, json!(name));
    for (measurements, expected) in [
        (vec![during()], INVALID),
        (vec![alike("09:00", "differs")], INVALID),
        (vec![alike("07:50", "differs")], INVALID),
        (vec![alike("07:50", "differs"), alike("08:05", "consistent")], VALID),
        (vec![alike("12:00", "differs")], VALID),
        (vec![with(during(), "/sampler/claimed/top_p", json!(0.9))], VALID),
        (vec![with(during(), "/served_model", json!("its listed name"))], INVALID),
        (
            vec![alike("07:50", "differs"), with(alike("07:55", "consistent"), "/served_model", json!("b"))],
            INVALID,
        ),
        (vec![with(during(), "/backend", json!("http://gpu-2:8000"))], VALID),
        (vec![of_another("/arms/0/phase", "0ld0"), of_another("/arms/0/experiment", "other")], VALID),
    ] {
        assert_eq!(verdict_with(&measurements), expected, "{}", text(&measurements));
    }
}

#[test]
fn a_difference_on_a_backend_that_served_none_of_the_arm_is_a_note() {
    let elsewhere = with(named("08:10", "differs"), "/backend", json!("http://gpu-2:8000"));
    let output = Logs::of(&[requests(|_, _| {}), vec![elsewhere]].concat()).run(&["--json"]);
    assert_eq!(output.status, 0);
    assert!(output.json()["notes"].to_string().contains("sampler_differed_elsewhere"));
    assert_eq!(output.json()["validity"]["arms"][1]["sampler"]["latest"], Value::Null);
}

#[test]
fn weights_are_said_to_differ_only_where_a_measurement_compared_them() {
    let notes = |distance: Option<f64>, served_as: Value, place: fn(u64) -> (&'static str, &'static str)| {
        let mut lines = requests(|number, record| {
            (record["backend"], record["weights"]) = (json!(place(number).0), json!(place(number).1));
        });
        lines[0]["arms"]["cool"]["served_as"] = served_as;
        let mut measurement = line("08:00");
        let compared = distance.map(|distance| json!({"id": "aa", "distance": distance, "limit": 0.1}));
        measurement["weights"] =
            json!({"verdict": "differs", "id": "bb", "message": "", "compared": Vec::from_iter(compared)});
        lines.push(measurement);
        let report = Logs::of(&lines).run(&["--json"]).json();
        assert_eq!(report["validity"]["verdict"], "valid");
        let codes = report["notes"].as_array().unwrap().iter().map(|note| note["code"].as_str().unwrap());
        Vec::from_iter(codes.filter(|code| code.starts_with("weights"))).join(" ")
    };
    let by_arm = |number| if arm_of(number) == "cool" { ("x", "aa") } else { ("y", "bb") };
    let by_time = |number| ("x", if number < 20 { "aa" } else { "bb" });
    let by_backend = |number| if number < 20 { ("x", "aa") } else { ("y", "bb") };
    assert_eq!(notes(Some(0.9), Value::Null, by_arm), "weights_differ");
    assert_eq!(notes(Some(0.9), json!("Qwen/Qwen3-32B"), by_arm), "");
    assert_eq!(notes(Some(0.05), Value::Null, by_arm), "");
    assert_eq!(notes(None, Value::Null, by_arm), "weights_not_compared");
    assert_eq!(notes(Some(0.9), Value::Null, by_time), "weights_changed");
    assert_eq!(notes(None, Value::Null, by_time), "");
    assert_eq!(notes(Some(0.9), Value::Null, by_backend), "weights_mixed");
}
