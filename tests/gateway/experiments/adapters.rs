//! Arms that set the model, and clients that name an adapter.

use super::*;
use crate::scripted::{Scripted, answer};

const MODELS: [&str; 5] = ["base", "base:lora", "base:sql", "big", "big:lora"];

fn engine() -> Mock {
    Mock::start(&MODELS.map(|name| ["--model", name]).concat())
}

fn experiment(on: &str, [control, other]: [&str; 2]) -> String {
    format!(
        "{EXPERIMENT}models = ['{on}']\narms.control.served_as = '{control}'\narms.other.served_as = '{other}'\n"
    )
}

/// The arm header and the model that the engine was asked for, over many users.
fn runs(gateway: &Gateway, mock: &Mock, model: &str) -> Vec<String> {
    let run = |user| {
        let reply = ask(gateway, user, json!({"model": model}));
        assert_eq!(reply.status, 200, "{}", reply.text);
        let body: Value = serde_json::from_str(mock.log().pop().unwrap()["body"].as_str().unwrap()).unwrap();
        format!("{} {}", reply.header("x-tokenweir-arm"), body["model"].as_str().unwrap())
    };
    Vec::from_iter(BTreeSet::from_iter((0..16).map(run)))
}

#[test]
fn an_arm_replaces_the_base_and_keeps_the_adapter_whatever_entry_that_has() {
    let mock = engine();
    for entries in ["", "[models.base]", "[models.base]\n[models.'base:lora']"] {
        let gateway =
            Gateway::before(&[&mock.url], &format!("{entries}{}", experiment("base", ["base", "big"])));
        assert_eq!(
            runs(&gateway, &mock, "base:lora"),
            ["e=control base:lora", "e=other big:lora"],
            "{entries}"
        );
        assert_eq!(runs(&gateway, &mock, "base:sql"), [" base:sql"], "{entries}");
        gateway.records(32);
        let mut report = tokenweir(&["report", "e", "--dir", "audit"]);
        let (status, said) = ran(report.current_dir(&gateway.process.dir).output().unwrap());
        assert!(status == 0 && said.contains("the arms differed in served_model"), "{said}");
    }
}

#[test]
fn an_arm_may_name_an_adapter() {
    let mock = engine();
    for entries in ["[models.base]", "[models.base]\n[models.'base:lora']"] {
        let gateway =
            Gateway::before(&[&mock.url], &format!("{entries}{}", experiment("base", ["base", "base:lora"])));
        assert_eq!(runs(&gateway, &mock, "base"), ["e=control base", "e=other base:lora"]);
        assert_eq!(runs(&gateway, &mock, "base:lora"), [" base:lora"]);
    }
    let gateway = Gateway::before(
        &[&mock.url],
        &format!("[models.base]{}", experiment("base:lora", ["base:lora", "base:sql"])),
    );
    assert_eq!(runs(&gateway, &mock, "base:lora"), ["e=control base:lora", "e=other base:sql"]);
}

#[test]
fn check_notes_an_adapter_with_rules_of_its_own_and_one_that_nobody_lists() {
    let mock = engine();
    let pool = format!("[pools.p]\nbackends = ['{}']\n[models.base]\n[models.'base:sql']", mock.url);
    for (model, is_unlisted) in [("base:lroa", true), ("base:lora", false)] {
        let (_, said) = check("--live", &format!("{pool}{EXPERIMENT}models = ['{model}']\n{TEMPERATURES}"));
        assert!(said.contains("the rules of `base` do not apply"), "{said}");
        assert_eq!(said.contains("no backend lists"), is_unlisted, "{said}");
    }
}

#[test]
fn a_colon_does_not_make_two_names_for_one_model_differ() {
    let mock = Mock::start(&["--model", "q:8b"]);
    let config = format!("[pools.p]\nbackends = ['{}']{}", mock.url, experiment("q", ["q:8b", "q:32b"]));
    let (status, said) = check("--live", &config);
    assert!(status == 1 && said.contains("would run alike"), "{said}");
}

/// Lists `base` and these adapters, as SGLang 1.0.1 does.
fn sglang(adapters: &[&str]) -> Scripted {
    let adapters = adapters.iter().map(|id| json!({"id": id, "parent": "base"}));
    let cards = Vec::from_iter([json!({"id": "base", "owned_by": "sglang"})].into_iter().chain(adapters));
    Scripted::new(move |request, socket| match request.path() {
        "/v1/models" => answer(socket, 200, &json!({"data": cards}).to_string()),
        _ if request.is_clients() => {
            answer(socket, 200, r#"{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}]}"#)
        }
        _ => answer(socket, 404, "{}"),
    })
}

#[test]
fn an_adapter_on_sglang_is_offered_only_by_the_name_that_runs_it_and_only_where_it_is() {
    let backends = [sglang(&["sql"]), sglang(&[])];
    for entries in ["", "[models.base]"] {
        let gateway = Gateway::before(&[&backends[0].url, &backends[1].url], entries);
        let cards = gateway.send("GET", "/v1/models", &[], "").json();
        assert_eq!(
            Vec::from_iter(cards["data"].as_array().unwrap().iter().map(|card| &card["id"])),
            ["base", "base:sql"]
        );
        assert_eq!(gateway.chat(json!({"model": "sql"})).status, 404);
        assert!(
            (0..8)
                .all(|user| ask(&gateway, user, json!({"model": "base:sql", "messages": [user]})).status
                    == 200)
        );
    }
    assert_eq!(backends.map(|backend| backend.received().len()), [16, 0]);
}

#[test]
fn names_that_sglang_would_answer_alike_make_no_experiment() {
    let (bare, loaded) = (sglang(&[]), sglang(&["sql"]));
    let pool = |backend: &Scripted| format!("[pools.p]\nbackends = ['{}']", backend.url);
    let (_, said) = check("--live", &(pool(&bare) + &experiment("base:sql", ["base:sql", "big:sql"])));
    assert!(said.contains("would run alike"), "{said}");
    let (_, said) = check("--live", &(pool(&loaded) + &experiment("base", ["base", "sql"])));
    assert!(said.contains("no backend lists `sql`"), "{said}");
    for (other, reason) in [("sql", "undeliverable"), ("base:sql", "hashed")] {
        let gateway = Gateway::with(&(pool(&loaded) + &experiment("base", ["base", other])));
        assert_eq!(
            gateway.record(&ask(&gateway, 1, json!({"model": "base"})))["experiments"]["e"]["reason"],
            reason
        );
    }
}
