//! The verdict, and the ways in which an experiment goes wrong.

use serde_json::{Value, json};

use crate::records::{design, id, request};
use crate::{Logs, arm_of, experiment};

/// The exit status, the verdict and the problems' codes.
pub fn verdict(lines: &[Value]) -> String {
    let output = Logs::of(lines).run(&["--json"]);
    let validity = &output.json()["validity"];
    let codes =
        validity["problems"].as_array().unwrap().iter().map(|problem| problem["code"].as_str().unwrap());
    format!(
        "{} {} {}",
        output.status,
        validity["verdict"].as_str().unwrap(),
        codes.collect::<Vec<_>>().join(" ")
    )
}

#[test]
fn arms_that_ran_their_own_values_are_valid() {
    let lines = experiment(40, |_, _| {});
    assert_eq!(verdict(&lines), "0 valid ");
    let text = Logs::of(&lines).run(&[]).stdout;
    for expected in [
        "VALID COMPARISON: the arms differed in temperature",
        "temperature 0.2",
        "100% sent",
        "share backends",
    ] {
        assert!(text.contains(expected), "{expected} in {text}");
    }
}

#[test]
fn a_value_that_never_arrived_is_caught_though_clients_differ_by_chance() {
    let lines = experiment(40, |number, record| {
        record["params"]["temperature"] = json!({"effective": 0.7, "source": "client", "evidence": "sent"});
        record["params"]["seed"] = json!({"effective": number, "source": "client", "evidence": "sent"});
    });
    assert_eq!(verdict(&lines), "1 invalid not_delivered arms_alike");
}

#[test]
fn values_that_the_engine_made_alike_are_no_difference() {
    let raised = experiment(40, |_, record| record["params"]["temperature"]["effective"] = json!(0.01));
    assert_eq!(verdict(&raised), "1 invalid arms_alike");
    let greedy = experiment(40, |_, record| record["sampling"] = json!("greedy"));
    assert_eq!(verdict(&greedy), "1 invalid arms_alike");
}

#[test]
fn an_unknown_value_is_not_proof() {
    let mut lines = experiment(40, |number, record| {
        if arm_of(number) == "warm" {
            record["params"]["temperature"] = json!({"source": "engine", "evidence": "unknown"});
        }
    });
    lines[0]["arms"]["warm"]["force"] = json!({});
    assert_eq!(verdict(&lines), "1 unproven unproven");
}

#[test]
fn an_arm_that_answered_nothing_or_a_missing_design_is_unproven() {
    let lines = experiment(40, |number, record| {
        if arm_of(number) == "cool" {
            record["outcome"] = json!("unavailable");
        }
    });
    assert_eq!(verdict(&lines), "1 unproven nothing_ran");
    assert_eq!(verdict(&experiment(40, |_, _| {})[1..]), "1 unproven no_design");
}

#[test]
fn arms_may_differ_in_pool_mode_or_served_model_alone() {
    for (configured, recorded) in [("pool", "pool"), ("mode", "mode"), ("served_as", "served_model")] {
        let with = |delivered: bool| {
            let mut lines = experiment(40, |number, record| {
                record["params"]["temperature"] =
                    json!({"effective": 1, "source": "client", "evidence": "sent"});
                if delivered && arm_of(number) == "cool" {
                    record[recorded] = json!("thinking");
                }
            });
            lines[0]["arms"] = json!({"warm": {"weight": 1}, "cool": {"weight": 1, configured: "thinking"}});
            verdict(&lines)
        };
        assert_eq!([with(true), with(false)], ["0 valid ", "1 invalid not_delivered arms_alike"]);
    }
}

#[test]
fn an_aa_test_is_expected_to_run_alike() {
    let mut alike = experiment(40, |_, record| record["params"]["temperature"]["effective"] = json!(0.7));
    let mut different = experiment(40, |_, _| {});
    alike[0]["aa"] = json!(true);
    different[0]["aa"] = json!(true);
    assert_eq!([verdict(&alike), verdict(&different)], ["0 valid ", "1 invalid aa_differs"]);
}

#[test]
fn confirmations_raise_the_evidence_and_a_mismatch_invalidates() {
    let confirmation = |number, mismatches: Value| {
        json!({"v": 1, "type": "confirmation", "id": id(number), "mismatches": mismatches,
            "params": {"temperature": {"effective": 0.2, "evidence": "confirmed"}}})
    };
    let mut lines = experiment(40, |_, _| {});
    lines.insert(0, confirmation(1, json!([])));
    lines.push(confirmation(3, json!([{"param": "top_p", "expected": 0.8, "reported": 1.0}])));
    let report = Logs::of(&lines).run(&["--json"]).json();
    let evidence = &report["validity"]["arms"][1]["settings"][0]["evidence"];
    assert_eq!([&evidence["confirmed"], &evidence["sent"]], [0.1, 0.9]);
    assert_eq!([&report["validity"]["verdict"], &report["notes"][0]["code"]], ["valid", "mismatch"]);

    lines.push(confirmation(5, json!([{"param": "temperature", "expected": 0.2, "reported": 0.7}])));
    assert_eq!(verdict(&lines), "1 invalid mismatch");
}

#[test]
fn a_fifth_that_got_a_third_of_the_units_alarms() {
    let mut lines = vec![design([800, 200])];
    lines.extend((0..1000).map(|unit| request(unit, if unit < 670 { "warm" } else { "cool" }, unit)));
    assert_eq!(verdict(&lines), "1 invalid sample_ratio");
}

#[test]
fn one_unit_that_sends_5000_requests_does_not_alarm() {
    let mut lines = experiment(200, |_, _| {});
    lines.extend((1000..6000).map(|number| request(number, "cool", 1)));
    assert_eq!(verdict(&lines), "0 valid ");
}

#[test]
fn a_unit_in_two_arms_invalidates_and_is_left_out() {
    let mut lines = experiment(40, |_, _| {});
    lines.push(request(99, "cool", 0));
    assert_eq!(verdict(&lines), "1 invalid units_in_two_arms");
    assert_eq!(Logs::of(&lines).run(&["--json"]).metric("error")[0]["units"], 19);
}

#[test]
fn an_experiment_that_hardly_ran_says_so_beside_its_verdict() {
    let after_verdict =
        |lines: Vec<Value>| Logs::of(&lines).run(&[]).stdout.lines().nth(3).unwrap().to_owned();
    let left_out = |reason: &str| {
        after_verdict(experiment(104, |number, record| {
            if number >= 4 {
                record["experiments"]["cooler"]["reason"] = json!(reason);
            }
        }))
    };
    assert!(left_out("arms_alike").ends_with("could not take part: 100 arms_alike, against 4 enrolled."));
    assert_eq!(left_out("outside_share"), "");
    let failing = experiment(56, |number, record| {
        if number >= 4 && arm_of(number) == "cool" {
            record["outcome"] = json!("unavailable");
        }
    });
    assert!(after_verdict(failing).ends_with("Only 2 of the 28 requests of cool were answered."));
}
