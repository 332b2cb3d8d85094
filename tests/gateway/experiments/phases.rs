//! Changes to a running experiment: who moves, who is told, and what `report` makes of it.

use serde_json::{Value, json};

use super::{EXPERIMENT, TEMPERATURES, ask, reload, score};
use crate::harness::*;

const HOT: &str = "arms.hot.force.temperature = 1.9\n";
const USERS: usize = 450;

/// Each user asks once, and gives a thumb up if `is_pleased`.
fn round(gateway: &Gateway, is_pleased: impl Fn(usize, &str) -> bool) -> Vec<String> {
    let before = gateway.entries("feedback").len();
    let arm_of = |user| {
        let reply = ask(gateway, user, json!({}));
        let arm = reply.header("x-tokenweir-arm").trim_start_matches("e=").to_owned();
        score(gateway, reply.header("x-tokenweir-id"), is_pleased(user, &arm));
        arm
    };
    let arms = (0..USERS).map(arm_of).collect();
    eventually(|| (gateway.entries("feedback").len() == before + USERS).then_some(()));
    arms
}

/// Whoever has met `hot` stays displeased, and the other two arms are equal. Returns the reload's message, each user's
/// arm before and after it, and the report.
fn end_the_hot_arm(edit: impl Fn(String) -> String) -> (String, [Vec<String>; 2], Value) {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("{EXPERIMENT}{TEMPERATURES}{HOT}"));
    let before = round(&gateway, |user, arm| arm != "hot" && user % 5 > 0);
    let said = reload(&gateway, edit).json()["changes"].as_array().unwrap().last().unwrap().to_string();
    let after = round(&gateway, |user, _| before[user] != "hot" && user % 5 > 0);
    (said, [before, after], gateway.json_of("report e --dir audit --json"))
}

fn finding_for_cool(report: &Value) -> &Value {
    let named = |list: &'_ Value, key: &str, name: &str| {
        list.as_array().unwrap().iter().position(|it| it[key] == name).unwrap()
    };
    let arms = &report["metrics"][named(&report["metrics"], "name", "thumbs_up")]["arms"];
    &arms[named(arms, "arm", "cool")]["difference"]["finding"]
}

#[test]
fn deleting_a_harmful_arm_is_warned_of_and_makes_the_next_phase_invalid() {
    let (said, [before, after], report) = end_the_hot_arm(|text| text.replace(HOT, ""));
    assert!(said.contains("33.3% from hot to cool") && said.contains("carry_over"), "{said}");
    assert!(before.iter().zip(&after).all(|(before, after)| before != "hot" || after == "cool"));
    assert_eq!(finding_for_cool(&report), "lower");
    let validity = &report["validity"];
    assert_eq!(
        (&validity["verdict"], &validity["problems"][0]["code"]),
        (&json!("invalid"), &json!("carry_over"))
    );
}

#[test]
fn retiring_it_moves_nobody_loses_no_data_and_shows_no_difference() {
    let (said, [before, after], report) = end_the_hot_arm(|text| text + "arms.hot.retired = true");
    assert!(said.contains("leave it; no unit moves to another arm; the phase goes on"), "{said}");
    assert!(
        before.iter().zip(&after).all(|(before, after)| after == if before == "hot" { "" } else { before })
    );
    assert_eq!(
        (&report["validity"]["verdict"], finding_for_cool(&report)),
        (&json!("valid"), &json!("none_shown"))
    );
    assert_eq!((&report["phase"]["units"], &report["other_phases"]), (&json!(USERS), &json!([])));
}

#[test]
fn a_new_salt_spreads_its_users_over_the_other_arms() {
    let (said, _, report) = end_the_hot_arm(|text| text.replace(HOT, "salt = '2'"));
    assert!(said.contains("a new phase begins") && !said.contains("carry_over"), "{said}");
    assert_eq!(
        (&report["validity"]["verdict"], finding_for_cool(&report)),
        (&json!("valid"), &json!("none_shown"))
    );
}

#[test]
fn a_retired_arms_users_run_as_if_not_enrolled() {
    let mock = Mock::start(&[]);
    let gateway =
        Gateway::before(&[&mock.url], &format!("{EXPERIMENT}{TEMPERATURES}{HOT}arms.hot.retired = true"));
    let records = (0..30).map(|user| gateway.record(&ask(&gateway, user, json!({"temperature": 1.1}))));
    let retired =
        records.into_iter().find(|record| record["experiments"]["e"]["reason"] == "retired").unwrap();
    let exposure = &retired["experiments"]["e"];
    assert_eq!((&exposure["arm"], &exposure["assigned"]), (&Value::Null, &json!("hot")));
    assert_eq!(mock.log().pop().unwrap()["params"]["temperature"], 1.1);
}

#[test]
fn check_counts_the_units_that_a_change_would_move_and_report_says_when_a_phase_has_ended() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("{EXPERIMENT}{TEMPERATURES}{HOT}"));
    (0..60).for_each(|user| drop(ask(&gateway, user, json!({}))));
    gateway.records(60);
    let running = std::fs::read_to_string(gateway.process.dir.path().join("gateway.toml")).unwrap();
    std::fs::write(gateway.process.dir.path().join("new.toml"), running.replace(HOT, "")).unwrap();
    for (flags, expected) in
        [("", "(about 30 of 60) move"), (" --against gateway.toml", "33.3% from hot to cool")]
    {
        let (status, said) = gateway.run(&format!("check --config new.toml{flags}"));
        assert!(status == 0 && said.contains(expected) && said.contains("carry_over"), "{said}");
    }
    assert!(!gateway.run("check --config gateway.toml").1.contains("move"));

    let has_ended = || gateway.json_of("report e --dir audit --json")["phase"]["ended"] == true;
    assert!(!has_ended());
    reload(&gateway, |text| text.split(EXPERIMENT).next().unwrap().to_owned());
    eventually(|| has_ended().then_some(()));
}
