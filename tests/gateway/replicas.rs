//! Discovery, shared state and the collector, as far as they need no other server. `tests/deploy` has the rest.

use std::sync::atomic::{AtomicUsize, Ordering};

use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value::StringValue;
use prost::Message;
use serde_json::json;

use crate::commands::run;
use crate::harness::*;
use crate::scripted::*;

/// The resolver refuses a label this long without asking anybody.
const NO_NAME: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";

#[test]
fn a_names_addresses_are_backends() {
    let mock = Mock::start(&[]);
    let config = format!("pools.p.dns = '{}'", mock.url.replace("127.0.0.1", "localhost"));
    let gateway = Gateway::with(&config);
    assert_eq!(gateway.record(&gateway.chat(json!({})))["backend"], *mock.url);
    let listed = Gateway::with(&format!("{config}\npools.q.backends = ['{}']", mock.url));
    assert_eq!(listed.record(&listed.chat(json!({})))["pool"], "q");
    assert!(listed.finding("pool_empty").unwrap()["message"].as_str().unwrap().contains("another pool"));
    let (_, said) = run("check --live --config a.toml", &[("a.toml", config.as_bytes())]);
    assert!(said.contains(&mock.url) && !said.contains("discovery_failing"), "{said}");
}

#[test]
fn a_pool_that_cannot_be_discovered_is_a_finding_and_its_requests_go_to_no_other() {
    let other = Mock::start(&["--model", "other"]);
    let sources =
        [(format!("dns = '{NO_NAME}:1'"), "the name"), ("kubernetes.service = 'a'".into(), "KUBECONFIG")];
    for (source, words) in sources {
        let dir = tempfile::TempDir::new().unwrap();
        std::fs::write(
            dir.path().join("a.toml"),
            format!("pools.other.backends = ['{}']\npools.p.{source}", other.url),
        )
        .unwrap();
        let no_cluster =
            [("KUBECONFIG", "none"), ("KUBERNETES_SERVICE_HOST", ""), ("KUBERNETES_SERVICE_PORT", "")];
        let gateway = Gateway::start_under(&no_cluster, &["--config", "a.toml"], dir);
        let finding = gateway.finding("discovery_failing").unwrap();
        assert!(finding["pool"] == "p" && finding["message"].as_str().unwrap().contains(words), "{finding}");
        assert_eq!(gateway.chat(json!({})).json()["error"]["code"], "no_backend");
        assert_eq!(gateway.chat(json!({"model": "other"})).status, 200);
        assert_eq!(gateway.process.stderr().matches("discovery_failing").count(), 1);
    }
}

#[test]
fn a_share_that_is_no_valkey_is_one_finding_and_fails_no_request() {
    let (mock, wrong) = (Mock::start(&[]), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let gateway = Gateway::before(&[&mock.url], &format!("[share]\nurl = '{}'", wrong.local_addr().unwrap()));
    for attempt in wrong.incoming().take(3) {
        drop(attempt);
        assert_eq!(gateway.chat(json!({})).status, 200);
    }
    assert!(gateway.finding("share_down").unwrap()["message"].as_str().unwrap().contains("check [share]"));
    assert_eq!(gateway.process.stderr().matches("share_down").count(), 1);
    assert_eq!(gateway.get("/api/state").json()["backends"][0]["bypass"], "not observable");
    let config = format!("share.url = '{}'", mock.url.replace("http", "redis"));
    let (status, said) = run("check --live --config a.toml", &[("a.toml", config.as_bytes())]);
    assert!(status == 1 && said.contains("check [share]") && said.contains("audit.secret"), "{said}");
}

#[test]
fn the_collector_gets_every_line_unchanged_after_an_outage_and_a_refusal_is_counted() {
    static STATUS: AtomicUsize = AtomicUsize::new(503);
    let (taken, lines) = std::sync::mpsc::channel();
    let collector = Scripted::new(move |request, socket| {
        let status = STATUS.load(Ordering::SeqCst) as u16;
        assert!(request.path() == "/v1/logs" && request.head.contains("application/x-protobuf"));
        let logs = ExportLogsServiceRequest::decode(&request.body[..]).unwrap().resource_logs.remove(0);
        for record in logs.scope_logs[0].log_records.iter().filter(|_| status == 200) {
            let Some(StringValue(line)) = record.body.clone().unwrap().value else { panic!("{record:?}") };
            assert!(record.time_unix_nano > 0 && record.attributes[0].key == "tokenweir.type");
            taken.send(line + "\n").ok();
        }
        answer(socket, status, "");
    });
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("[audit]\notlp = '{}'", collector.url));
    gateway.record(&gateway.chat(json!({})));
    assert!(
        eventually(|| gateway.finding("audit_export_failing"))["message"].as_str().unwrap().contains("503")
    );
    STATUS.store(200, Ordering::SeqCst);
    let mut stored = String::new();
    eventually(|| {
        stored.extend(lines.try_iter());
        (stored.contains("\"cleared\":true") && stored.contains("\"type\":\"request\"")).then_some(())
    });
    let folder = gateway.process.dir.path().join("audit");
    let segment = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let segment = segment.into_iter().find(|path| path.extension().is_some_and(|it| it == "jsonl")).unwrap();
    assert!(std::fs::read_to_string(segment).unwrap().starts_with(&stored));

    assert!(gateway.get("/metrics").text.contains("tokenweir_audit_unexported_total 0\n"));
    STATUS.store(400, Ordering::SeqCst);
    gateway.chat(json!({}));
    eventually(|| {
        (!gateway.get("/metrics").text.contains("tokenweir_audit_unexported_total 0\n")).then_some(())
    });
}

#[test]
fn completions_name_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let (status, script) = run(&format!("completions {shell}"), &[]);
        assert!(status == 0 && script.contains("mock-engine") && script.contains("audit-dir"), "{shell}");
    }
}
