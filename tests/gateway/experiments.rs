//! Arms, feedback and reloads.

mod adapters;
mod drifted;
mod guards;
mod ids;
mod phases;

use std::collections::BTreeSet;
use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::commands::{check, run};
use crate::harness::*;

const EXPERIMENT: &str = "\n[experiments.e]\nunit = ['header:x-user']\n";
const TEMPERATURES: &str = "arms.control.force.temperature = 0.7\narms.cool.force.temperature = 0.2\n";

fn ask(gateway: &Gateway, user: usize, fields: Value) -> Reply {
    gateway.send("POST", CHAT, &[("x-user", &format!("user-{user}"))], &chat(fields).to_string())
}

fn score(gateway: &Gateway, id: &str, is_up: bool) {
    let reply =
        gateway.post("/tokenweir/feedback", &json!({"id": id, "metric": "thumbs_up", "value": is_up}));
    assert!(reply.status < 300, "{}", reply.text);
}

pub fn reload(gateway: &Gateway, edit: impl Fn(String) -> String) -> Reply {
    let file = gateway.process.dir.path().join("gateway.toml");
    std::fs::write(&file, edit(std::fs::read_to_string(&file).unwrap())).unwrap();
    send("POST", &format!("{}/api/reload", gateway.admin), &[], "")
}

#[test]
fn a_unit_has_one_arm_on_every_replica_and_the_engine_runs_it() {
    let mock = Mock::start(&[]);
    let replicas = [(); 2].map(|()| {
        Gateway::before(&[&mock.url], &format!("[audit]\nsecret = 'env:KEY_A'{EXPERIMENT}{TEMPERATURES}"))
    });
    assert_eq!(replicas[0].metric("arm_prefix_cache_hits_total", &["arm=\"cool\""]), Some(0.0));
    for user in 0..20 {
        let [one, other] = replicas.each_ref().map(|gateway| {
            let reply = ask(gateway, user, json!({"temperature": 1}));
            let exposure = gateway.record(&reply)["experiments"]["e"].clone();
            assert_eq!(reply.header("x-tokenweir-arm"), format!("e={}", exposure["arm"].as_str().unwrap()));
            assert_eq!(
                mock.log().pop().unwrap()["params"]["temperature"],
                if exposure["arm"] == "cool" { 0.2 } else { 0.7 }
            );
            exposure
        });
        assert!(one == other && !one.to_string().contains("user-"));
    }
    assert_eq!(replicas[0].metric("arm_requests_total", &[]), Some(20.0));
}

#[test]
fn an_arm_whose_backends_are_down_fails_as_itself() {
    let (old, new) = (Mock::start(&[]), Mock::start(&["--model", "newer"]));
    let arms = "arms.old = {}\narms.new = { pool = 'q', served_as = 'newer' }";
    let gateway = Gateway::before(
        &[&old.url],
        &format!("[pools.q]\nbackends = ['{}']\n[models.mock]\npool = 'p'{EXPERIMENT}{arms}", new.url),
    );
    let outcomes = || {
        let records = (0..12).map(|user| gateway.record(&ask(&gateway, user, json!({}))));
        records
            .map(|record| {
                format!(
                    "{} {} {}",
                    record["experiments"]["e"]["arm"], record["served_model"], record["status"]
                )
                .replace('"', "")
            })
            .collect::<BTreeSet<_>>()
    };
    assert!(outcomes().iter().eq(["new newer 200", "old mock 200"]));
    let served = old.log().len();
    drop(new);
    assert!(outcomes().iter().eq(["new newer 503", "old mock 200"]));
    assert_eq!(old.log().len(), 2 * served);
}

#[test]
fn isolated_arms_do_not_warm_each_others_cache() {
    for (isolate, cold) in [(false, 1), (true, 2)] {
        let mock = Mock::start(&[]);
        let gateway =
            Gateway::before(&[&mock.url], &format!("{EXPERIMENT}isolate_cache = {isolate}\n{TEMPERATURES}"));
        let long = json!({"messages": [{"role": "user", "content": "word ".repeat(99)}]});
        let cached = (0..12)
            .map(|user| gateway.record(&ask(&gateway, user, long.clone()))["usage"]["cached_tokens"].clone());
        assert_eq!(cached.filter(|cached| *cached == 0).count(), cold);
    }
}

#[test]
fn a_blind_experiment_tells_clients_nothing() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("{EXPERIMENT}blind = true\n{TEMPERATURES}"));
    let reply = ask(&gateway, 1, json!({}));
    assert_eq!([reply.header("x-tokenweir-arm"), reply.header("x-tokenweir-params")], ["", ""]);
    assert_eq!(gateway.record(&reply)["params"]["temperature"]["source"], "arm");
}

#[test]
fn check_start_up_and_reload_refuse_arms_that_this_engine_runs_alike() {
    let mock = Mock::start(&[]);
    let pool = format!("[pools.p]\nbackends = ['{}']\n", mock.url);
    let tiny = TEMPERATURES.replace("0.7", "0.001").replace("0.2", "0.005");
    let unnamed = format!("{pool}{EXPERIMENT}{tiny}");
    let (status, said) = check("", &unnamed);
    assert!(status == 0 && said.contains("if its pool runs vllm, `serve` will refuse it"), "{said}");
    let serve = run("serve --config a.toml --listen 0 --admin 0", &[("a.toml", unnamed.as_bytes())]);
    for (status, said) in
        [check("", &format!("{pool}engine = 'vllm'{EXPERIMENT}{tiny}")), check("--live", &unnamed), serve]
    {
        assert!(
            status == 1
                && said.contains("arms `control` and `cool` would run alike: in both, temperature is 0.01"),
            "{said}"
        );
    }
    let gateway = Gateway::with(&format!("{pool}{EXPERIMENT}{TEMPERATURES}"));
    assert!(
        reload(&gateway, |_| unnamed.clone()).text.contains("would run alike")
            && gateway.finding("reload_failed").is_some()
    );
    assert!([0.7, 0.2].contains(
        &gateway.record(&ask(&gateway, 1, json!({})))["params"]["temperature"]["effective"].as_f64().unwrap()
    ));
}

#[test]
fn arms_that_come_to_coincide_while_running_raise_a_finding_that_clears() {
    let mock = Mock::start(&[]);
    let (gateway, url) = (
        Gateway::before(&[&mock.url], &format!("check_every = '100ms'{EXPERIMENT}{TEMPERATURES}")),
        mock.url.clone(),
    );
    for (fields, stands) in [(json!({"top_k": 1}), true), (json!({}), false)] {
        assert!((0..32).all(|user| ask(&gateway, user, fields.clone()).status == 200));
        assert_eq!(gateway.finding("arms_alike").is_some(), stands);
    }
    drop(mock);
    let _greedy = Mock::at(&url, &["--default", "top_k=1"]);
    assert!(
        eventually(|| gateway.finding("arms_alike"))["message"]
            .as_str()
            .unwrap()
            .contains("sampling is greedy")
    );
}

#[test]
fn a_reload_records_what_changed_and_new_weights_start_a_phase() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("{EXPERIMENT}enroll = 0.5\n{TEMPERATURES}"));
    let exposures = || {
        (0..20)
            .map(|user| gateway.record(&ask(&gateway, user, json!({})))["experiments"]["e"].clone())
            .collect::<Vec<_>>()
    };
    let before = exposures();
    assert_eq!(
        reload(&gateway, |text| text.replace("0.5", "1")).json(),
        json!({"changes": ["experiments.e.enroll: 0.5 -> 1"]})
    );
    let after = exposures();
    assert!(before.iter().zip(&after).all(|(before, after)| before == after
        || before["reason"] == "outside_share" && after["reason"] == "hashed"));
    assert!(
        reload(&gateway, |text| format!("strikt = 1\n{text}"))
            .text
            .contains("gateway.toml:1: unknown key `strikt`")
    );
    let file = gateway.process.dir.path().join("gateway.toml");
    std::fs::write(
        &file,
        std::fs::read_to_string(&file).unwrap().replace("strikt = 1", "") + "arms.cool.weight = 3",
    )
    .unwrap();
    gateway.process.signal("HUP");
    let reloads = eventually(|| Some(gateway.entries("reload")).filter(|reloads| reloads.len() == 3));
    assert_eq!(
        (&reloads[2]["changes"][0], gateway.finding("reload_failed")),
        (&json!("experiments.e.arms.cool.weight: (none) -> 3"), None)
    );
    assert!(reloads[2]["changes"][1].to_string().contains("25% of its units (about 5 of 20) move"));
    assert_ne!(exposures()[0]["phase"], after[0]["phase"]);
    assert_eq!(
        send("POST", &format!("{}/api/reload", gateway.admin), &[("origin", "http://127.0.0.1")], "").status,
        403
    );
}

#[test]
fn a_reload_takes_up_new_backends_and_drops_the_series_of_old_ones() {
    let (old, new) = (Mock::start(&[]), Mock::start(&[]));
    let gateway = Gateway::before(&[&old.url], "");
    gateway.chat(json!({}));
    assert_eq!(reload(&gateway, |text| text.replace(&old.url, &new.url)).status, 200);
    assert_eq!(gateway.record(&gateway.chat(json!({})))["backend"], new.url);
    assert!(!gateway.get("/metrics").text.contains(&format!("{}\"", old.url)));
}

#[test]
fn a_reload_that_replaces_a_backend_fails_no_request_and_leaves_no_series() {
    let (old, new) = (Mock::start(&["--token-ms", "50"]), Mock::start(&[]));
    let gateway = Gateway::before(&[&old.url], "");
    let mut running = gateway.open(&chat(json!({"stream": true, "max_tokens": 1000, "ignore_eos": true})));
    read_until(&mut running, "data: ");
    let body = chat(json!({})).to_string();
    let mut arriving = TcpStream::connect(gateway.url.trim_start_matches("http://")).unwrap();
    write!(
        arriving,
        "POST {CHAT} HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        body.len()
    )
    .unwrap();
    read_until(&mut arriving, "100 Continue");
    assert_eq!(reload(&gateway, |text| text.replace(&old.url, &new.url)).status, 200);
    arriving.write_all(body.as_bytes()).unwrap();
    assert!(read_until(&mut arriving, "x-tokenweir-id").contains("200 OK"));
    drop(running);
    gateway.records(2);
    eventually(|| (!gateway.get("/metrics").text.contains(&format!("{}\"", old.url))).then_some(()));
}

#[test]
fn feedback_enters_the_log_unless_it_is_unsound() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], "");
    let post = |id: &str, metric: &str, value: &str| {
        gateway.send(
            "POST",
            "/tokenweir/feedback",
            &[],
            &format!(r#"{{"id":"{id}","metric":"{metric}","value":{value}}}"#),
        )
    };
    // Another replica may have served it.
    let id = "01ARZ3NDEKTSV4RRFFQ69G5FAV";
    let huge = "x".repeat(100_000);
    for (reply, field) in [
        (post(id, "b", "1e999"), "value"),
        (post(id, "b", "-1e200"), "value"),
        (post(id, "b", "\"1\""), "value"),
        (post(id, &huge, "1"), "metric"),
        (post("a user's text", "b", "1"), "id"),
        (post(id, "b\\n", "1"), "metric"),
    ] {
        assert!(
            reply.status == 400 && reply.json()["error"]["param"] == field && reply.text.len() < 400,
            "{}",
            reply.text
        );
    }
    assert_eq!([post(id, "thumbs up", "true").status, post(id, "score", "-0.5").status], [200; 2]);
    gateway.records(8);
    assert!(gateway.entries("feedback").iter().map(|line| &line["value"]).eq([1.0, -0.5].iter()));
}

#[test]
fn a_reload_removes_the_series_of_the_arms_and_experiments_that_it_ends() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("{EXPERIMENT}{TEMPERATURES}"));
    (0..10).for_each(|user| drop(gateway.record(&ask(&gateway, user, json!({})))));
    let requests = |arm: &str| gateway.metric("arm_requests_total", &[&format!("arm=\"{arm}\"")]);
    let control = requests("control");
    assert_eq!(reload(&gateway, |text| text.replace("arms.cool", "arms.cold")).status, 200);
    assert_eq!(["control", "cool", "cold"].map(requests), [control, None, Some(0.0)]);
    assert_eq!(gateway.metric("enrolments_total", &[]), Some(10.0));
    assert_eq!(reload(&gateway, |text| text.split(EXPERIMENT).take(1).collect()).status, 200);
    assert_eq!((requests("control"), gateway.metric("enrolments_total", &[])), (None, None));
}

#[test]
fn a_request_that_outlives_its_experiment_keeps_its_arm_and_brings_no_series_back() {
    let mock = Mock::start(&["--token-ms", "60000"]);
    let by_body = EXPERIMENT.replace("header:x-user", "body:user");
    let gateway = Gateway::before(&[&mock.url], &format!("{by_body}{TEMPERATURES}"));
    let mut open = gateway.open(&chat(json!({"user": "u", "stream": true})));
    read_until(&mut open, "data: ");
    assert_eq!(reload(&gateway, |text| text.split(&by_body).take(1).collect()).status, 200);
    drop(open);
    assert_eq!(gateway.records(1)[0]["experiments"]["e"]["reason"], "hashed");
    assert_eq!(
        ["arm_requests_total", "enrolments_total"].map(|name| gateway.metric(name, &[])),
        [None, None]
    );
}
