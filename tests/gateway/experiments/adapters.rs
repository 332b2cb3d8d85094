//! Arms that set the model, and clients that name an adapter.

use super::*;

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
