//! Guards that stop a harmful arm, and how long a stop holds.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{EXPERIMENT, TEMPERATURES, ask, reload, score};
use crate::harness::*;
use crate::routing::queue::{held, prompt, waiting};
use crate::scripted::{Scripted, answer};

const GUARD: &str = "guard = { thumbs_up = 'higher' }\n";

fn guarded(mock: &Mock, guard: &str) -> Gateway {
    Gateway::before(&[&mock.url], &format!("{EXPERIMENT}{guard}{TEMPERATURES}"))
}

/// These users ask once each. Those in `cool` give a thumb down, and the others a thumb up. Returns one in `cool`.
fn dislike_cool(gateway: &Gateway, users: std::ops::Range<usize>) -> usize {
    let is_cool = |&user: &usize| {
        let reply = ask(gateway, user, json!({}));
        let is_cool = reply.header("x-tokenweir-arm") == "e=cool";
        score(gateway, reply.header("x-tokenweir-id"), !is_cool);
        is_cool
    };
    Vec::from_iter(users.filter(is_cool))[0]
}

fn set_stop(gateway: &Gateway, method: &str, arm: &str) -> Reply {
    send(method, &format!("{}/api/experiments/e/arms/{arm}/stop", gateway.admin), &[], "")
}

/// Returns the user's arm, why, and the temperature that the engine ran.
fn runs(gateway: &Gateway, mock: &Mock, user: usize) -> Value {
    let exposure = &gateway.record(&ask(gateway, user, json!({})))["experiments"]["e"];
    json!([exposure["arm"], exposure["reason"], mock.log().pop().unwrap()["params"]["temperature"]])
}

fn scored_units(gateway: &Gateway) -> Option<u64> {
    let reading = &gateway.get("/api/state").json()["experiments"][0]["guards"][0];
    Some(reading["units"].as_u64()? + reading["baseline_units"].as_u64()?)
}

#[test]
fn a_harmful_arm_stays_stopped_through_a_reload_and_a_restart_until_it_is_lifted() {
    let mock = Mock::start(&[]);
    let gateway = guarded(&mock, GUARD);
    let user = dislike_cool(&gateway, 0..80);
    let finding = eventually(|| gateway.finding("arm_harmful")).to_string();
    assert!(finding.contains("arm `cool` is stopped, and its users get `control`"), "{finding}");
    let stopped = json!(["control", "stopped", 0.7]);
    assert_eq!(runs(&gateway, &mock, user), stopped);
    assert_eq!(gateway.records(81).pop().unwrap()["experiments"]["e"]["assigned"], "cool");
    assert_eq!(gateway.metric("arm_harmful", &["arm=\"cool\"", "status=\"stopped\""]), Some(1.0));
    let report = gateway.run("report e --dir audit").1;
    assert!(report.contains("HARM SHOWN"), "{report}");

    // Neither a new phase nor the end of the guard lifts it.
    assert_eq!(reload(&gateway, |text| text.replace(GUARD, "isolate_cache = true\n")).status, 200);
    assert_eq!(runs(&gateway, &mock, user), stopped);
    eventually(|| gateway.process.dir.path().join("audit/stops/e=cool.json").exists().then_some(()));
    let gateway = gateway.restarted();
    assert_eq!(runs(&gateway, &mock, user), stopped);

    assert_eq!(set_stop(&gateway, "DELETE", "cool").json()["saved"], true);
    eventually(|| gateway.finding("arm_harmful").is_none().then_some(()));
    assert_eq!(runs(&gateway.restarted(), &mock, user), json!(["cool", "hashed", 0.2]));
}

#[test]
fn a_lifted_arm_is_judged_on_new_evidence_alone() {
    let mock = Mock::start(&[]);
    let gateway = guarded(&mock, GUARD);
    dislike_cool(&gateway, 0..80);
    eventually(|| gateway.finding("arm_harmful"));
    set_stop(&gateway, "DELETE", "cool");
    let gateway = gateway.restarted();
    dislike_cool(&gateway, 100..110);
    eventually(|| (scored_units(&gateway) == Some(10)).then_some(()));
    assert_eq!(gateway.finding("arm_harmful"), None);
    dislike_cool(&gateway, 110..180);
    eventually(|| gateway.finding("arm_harmful"));
}

#[test]
fn the_evidence_outlasts_a_restart() {
    let mock = Mock::start(&[]);
    let gateway = guarded(&mock, GUARD);
    dislike_cool(&gateway, 0..12);
    eventually(|| (gateway.entries("feedback").len() == 12).then_some(()));
    let gateway = gateway.restarted();
    eventually(|| (scored_units(&gateway) == Some(12)).then_some(()));
    assert_eq!(gateway.metric("arm_feedback_total", &[]), Some(0.0));
}

#[test]
fn a_guard_that_only_warns_raises_the_finding_and_moves_nobody() {
    let mock = Mock::start(&[]);
    let gateway = guarded(&mock, "guard.thumbs_up = { better = 'higher', warn_only = true }\n");
    let user = dislike_cool(&gateway, 0..80);
    assert!(eventually(|| gateway.finding("arm_harmful")).to_string().contains("still runs"));
    assert_eq!(runs(&gateway, &mock, user), json!(["cool", "hashed", 0.2]));
    assert_eq!(gateway.metric("arm_harmful", &["status=\"warned\""]), Some(1.0));
    eventually(|| {
        (gateway.metric("arm_feedback_total", &["metric=\"thumbs_up\""]) == Some(80.0)).then_some(())
    });
    let of = |name, arm: &str| gateway.metric(name, &[&format!("arm=\"{arm}\"")]).unwrap();
    assert_eq!(of("arm_feedback_value_total", "control"), of("arm_outcomes_total", "control"));
    assert_eq!(of("arm_feedback_value_total", "cool"), 0.0);
}

#[test]
fn an_arm_that_fails_its_requests_is_stopped_without_any_feedback() {
    let (old, new) = (Mock::start(&[]), Scripted::vllm(|_, socket| answer(socket, 400, "{}")));
    let pools = format!("[pools.q]\nbackends = ['{}']\n[models.mock]\npool = 'p'", new.url);
    let arms = "guard.error = 'lower'\nbaseline = 'old'\narms.old = {}\narms.new.pool = 'q'";
    let gateway = Gateway::before(&[&old.url], &format!("{pools}{EXPERIMENT}{arms}"));
    let statuses = || BTreeSet::from_iter((0..80).map(|user| ask(&gateway, user, json!({})).status));
    assert_eq!(statuses(), BTreeSet::from([200, 400]));
    eventually(|| gateway.finding("arm_harmful"));
    assert_eq!(statuses(), BTreeSet::from([200]));
}

#[test]
fn a_guard_on_a_metric_that_never_arrives_is_a_finding_until_it_does() {
    let mock = Mock::start(&[]);
    let gateway = guarded(&mock, "guard.thumbsup = 'higher'\n");
    dislike_cool(&gateway, 0..100);
    let finding = eventually(|| gateway.finding("guard_without_data")).to_string();
    assert!(finding.contains("`thumbsup`") && finding.contains("thumbs_up"), "{finding}");
    reload(&gateway, |text| text.replace("thumbsup", "thumbs_up"));
    dislike_cool(&gateway, 0..10);
    eventually(|| gateway.finding("guard_without_data").is_none().then_some(()));
}

#[test]
fn another_keys_scores_stop_no_arm() {
    let mock = Mock::start(&[]);
    let keys = "[keys]\na.secrets = ['env:KEY_A']\nb.secrets = ['env:KEY_B']";
    let gateway = Gateway::before(&[&mock.url], &format!("{keys}{EXPERIMENT}{GUARD}{TEMPERATURES}"));
    for user in 0..85 {
        let headers = [("x-user", &*user.to_string()), ("x-api-key", "secret-a")];
        let reply = gateway.send("POST", CHAT, &headers, &chat(json!({})).to_string());
        let is_up = reply.header("x-tokenweir-arm") != "e=cool";
        let body = json!({"id": reply.header("x-tokenweir-id"), "metric": "thumbs_up", "value": is_up});
        let key = if user < 80 { "secret-b" } else { "secret-a" };
        gateway.send("POST", "/tokenweir/feedback", &[("x-api-key", key)], &body.to_string());
    }
    eventually(|| (scored_units(&gateway) == Some(5)).then_some(()));
    assert_eq!(gateway.finding("arm_harmful"), None);
}

#[test]
fn a_request_that_waits_in_the_queue_while_its_arm_is_stopped_gets_the_baseline() {
    let (backend, go) = held();
    let experiment = format!("[experiments.e]\nunit = ['body:user']\n{TEMPERATURES}");
    let gateway = Gateway::before(&[&backend.url], &experiment);
    let mut open = vec![gateway.open(&prompt("a", 5000))];
    eventually(|| backend.received().pop());
    for user in ["b", "c", "d", "e", "f", "g"] {
        open.push(gateway.open(&prompt(user, 5000)));
    }
    waiting(&gateway, 6);
    assert_eq!(set_stop(&gateway, "POST", "cool").json()["status"], "stopped");
    (0..7).for_each(|_| go.send(()).unwrap());
    assert!(gateway.records(7).iter().any(|record| record["experiments"]["e"]["reason"] == "stopped"));
    let report = gateway.run("report e --dir audit").1;
    assert!(!report.contains("HARM"), "{report}");
    assert!(backend.received()[1..].iter().all(|request| request.json()["temperature"] == 0.7));
}

#[test]
fn a_request_that_waits_for_a_stopped_arms_own_pool_leaves_that_queue() {
    let (old, (new, _go)) = (Mock::start(&[]), held());
    let pools = format!("[pools.q]\nbackends = ['{}']\n[models.mock]\npool = 'p'", new.url);
    let experiment = "[experiments.e]\nunit = ['body:user']\narms.control = {}\narms.cool.pool = 'q'";
    let gateway = Gateway::before(&[&old.url], &format!("{pools}\n{experiment}"));
    let _open = ["a", "b", "c", "d", "e", "f", "g"].map(|user| gateway.open(&prompt(user, 5000)));
    eventually(|| {
        (new.received().len() == 1 && !gateway.get("/metrics").text.contains("queue_requests 0"))
            .then_some(())
    });
    set_stop(&gateway, "POST", "cool");
    assert!(gateway.records(6).iter().all(|record| record["pool"] == "p" && record["outcome"] == "ok"));
}

#[test]
fn the_stop_of_a_deleted_arm_can_be_lifted() {
    let mock = Mock::start(&[]);
    let gateway = guarded(&mock, "arms.hot.force.temperature = 1.9\n");
    set_stop(&gateway, "POST", "hot");
    reload(&gateway, |text| text.replace("arms.hot.force.temperature = 1.9", ""));
    assert_eq!(set_stop(&gateway, "DELETE", "hot").json()["was"], "stopped");
}

#[test]
fn check_notes_guards_that_could_never_stop_harm() {
    for (keys, note) in [
        ("guard.error = 'higher'", "more of `error` is good"),
        ("guard.error = { better = 'lower', margin = 5 }", "five points are 0.05"),
        ("guard.thumbs_up = 'higher'\nprimary = 'thumbsup'", "its guard is on `thumbs_up`"),
    ] {
        let said = crate::commands::check(
            "",
            &format!("pools.p.backends = ['a:1']{EXPERIMENT}{TEMPERATURES}{keys}"),
        )
        .1;
        assert!(said.contains(note), "{said}");
    }
}

#[test]
fn a_damaged_file_counts_as_a_stop_and_an_unknown_arm_cannot_be_stopped() {
    let mock = Mock::start(&[]);
    let gateway = guarded(&mock, GUARD);
    assert_eq!(
        [set_stop(&gateway, "POST", "cold").status, set_stop(&gateway, "GET", "cool").status],
        [404, 405]
    );
    set_stop(&gateway, "POST", "cool");
    std::fs::write(gateway.process.dir.path().join("audit/stops/e=cool.json"), "{").unwrap();
    let gateway = gateway.restarted();
    assert!((0..12).all(|user| ask(&gateway, user, json!({})).header("x-tokenweir-arm") == "e=control"));
}
