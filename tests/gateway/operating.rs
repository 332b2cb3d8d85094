//! What the person on call is told, and what `check` and `init` need in a pipeline.

use std::fs;
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::json;

use crate::commands::{check, run};
use crate::harness::*;
use crate::scripted::*;

fn config(mock: &Mock, rest: &str) -> String {
    format!("pools.p = {{ backends = ['{}'], check_every = '100ms' }}\n{rest}", mock.url)
}

/// Returns the reload's error, if it is refused.
fn reload(gateway: &Gateway, config: &str) -> Option<String> {
    fs::write(gateway.process.dir.path().join("gateway.toml"), config).unwrap();
    let reply = send("POST", &format!("{}/api/reload", gateway.admin), &[], "");
    reply.json()["error"].as_str().map(str::to_owned)
}

#[test]
fn a_model_that_no_backend_serves_fails_the_check_and_the_reload() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::with(&config(&mock, "models.mock = {}"));
    for (rest, user) in [
        ("models.mock.served_as = 'typo'", "model `mock`"),
        ("models.mock = {}\nmodels.typo = {}", "model `typo`"),
        (
            "experiments.e = { models = ['mock'], unit = ['key'], arms = { a = {}, b.served_as = 'typo' } }",
            "arm `b`",
        ),
        ("mirrors.m = { served_as = 'typo', share = 0.5 }", "mirror `m`"),
    ] {
        let wanted = format!("no backend serves `typo`, which {user}");
        let (status, said) = check("--live", &config(&mock, rest));
        assert!(status == 1 && said.contains(&wanted), "{said}");
        let refusal = reload(&gateway, &config(&mock, rest)).unwrap();
        assert!(refusal.contains(&wanted) && refusal.contains("serve mock"), "{refusal}");
        assert_eq!(gateway.chat(json!({})).status, 200);
    }
}

#[test]
fn a_model_that_is_unserved_already_is_a_finding_and_keeps_no_key_from_being_revoked() {
    let mock = Mock::start(&[]);
    let with_keys = |served, keys| config(&mock, &format!("models.mock.served_as = '{served}'\n{keys}"));
    let one_key = "keys.a.secrets = ['env:KEY_A']";
    let gateway =
        Gateway::with(&with_keys("typo", "keys = { a.secrets = ['env:KEY_A'], b.secrets = ['env:KEY_B'] }"));
    assert_eq!(eventually(|| gateway.finding("model_unserved"))["pool"], "p");
    assert_eq!(reload(&gateway, &with_keys("typo", one_key)), None);
    assert!(gateway.finding("model_unserved").is_some());
    assert_eq!(
        (reload(&gateway, &with_keys("mock", one_key)), gateway.finding("model_unserved")),
        (None, None)
    );
}

#[test]
fn an_engine_that_answers_to_any_name_serves_every_model() {
    let mock = Mock::start(&["--engine", "sglang"]);
    let gateway = Gateway::with(&config(&mock, "models.mock = {}"));
    assert_eq!(reload(&gateway, &config(&mock, "models.alias = {}")), None);
    assert_eq!(
        (gateway.chat(json!({"model": "alias"})).status, gateway.finding("model_unserved")),
        (200, None)
    );
}

#[test]
fn a_pool_is_down_only_once_all_its_backends_are_and_statuses_are_counted_by_class() {
    let [one, other] = [(); 2].map(|()| Mock::start(&[]));
    let gateway = Gateway::before(&[&one.url, &other.url], "check_every = '100ms'");
    let counted =
        || ["2xx", "4xx", "429", "5xx"].map(|class| gateway.metric("responses_total", &[class]).unwrap());
    assert_eq!(counted(), [0.0; 4]);
    let url = other.url.clone();
    drop(one);
    eventually(|| gateway.finding("backend_down"));
    assert_eq!([json!({}), json!({"model": "typo"})].map(|fields| gateway.chat(fields).status), [200, 404]);
    assert_eq!(gateway.finding("pool_down"), None);
    drop(other);
    eventually(|| gateway.finding("pool_down"));
    assert_eq!(gateway.chat(json!({})).status, 503);
    eventually(|| (counted() == [1.0, 1.0, 0.0, 1.0]).then_some(()));
    let _back = Mock::at(url.trim_start_matches("http://"), &[]);
    eventually(|| gateway.finding("pool_down").is_none().then_some(()));
}

#[test]
fn a_pool_that_is_removed_takes_its_findings_with_it() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::with(&config(&mock, "pools.old.backends = ['127.0.0.1:1']"));
    assert_eq!(eventually(|| gateway.finding("pool_down"))["pool"], "old");
    assert_eq!((reload(&gateway, &config(&mock, "")), gateway.finding("pool_down")), (None, None));
}

#[test]
fn a_check_without_secrets_names_them_and_still_finds_mistakes() {
    let config = "admin_token = 'file:/absent/token'\ntls = { certificate = 'absent.pem', key = 'absent.pem' }\n\
                  audit.secret = 'env:ABSENT_AUDIT'\npools.p = { backends = ['a:1'], api_key = 'env:ABSENT_ENGINE' }\n\
                  keys.a.secrets = ['env:ABSENT_A']\n";
    assert_eq!(check("", config).0, 1);
    let (status, said) = check("--without-secrets", config);
    assert!(
        status == 0 && said.contains("5 could not be read here") && said.contains("env:ABSENT_A"),
        "{said}"
    );
    for mistake in
        ["keys.b.secrets = ['env:ABSENT_A']", "keys.b.secrets = ['pasted']", "models.m.force.topk = 1"]
    {
        assert_eq!(check("--without-secrets", &format!("{config}{mistake}")).0, 1, "{mistake}");
    }
}

#[test]
fn a_live_check_without_a_pools_key_says_so_and_blames_no_backend() {
    let engine = Scripted::new(|_, socket| answer(socket, 401, "{}"));
    let config = format!("pools.p = {{ backends = ['{}'], api_key = 'env:ABSENT' }}", engine.url);
    let (status, said) = check("--live --without-secrets", &config);
    assert!(status == 2 && said.contains("the api_key of pool `p` cannot be read here"), "{said}");
}

#[test]
fn check_notes_the_otel_variables_that_serve_would_refuse_or_ignore() {
    let dir = tempfile::TempDir::new().unwrap();
    std::fs::write(dir.path().join("a.toml"), "pools.p.backends = ['a:1']").unwrap();
    for (name, value, is_refused) in
        [("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", true), ("OTEL_METRIC_EXPORT_INTERVAL", "5", false)]
    {
        let mut command = tokenweir(&["check", "--config", "a.toml"]);
        command.current_dir(&dir).env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1").env(name, value);
        let (status, said) = ran(command.output().unwrap());
        assert!(
            status == 0 && said.contains(name) && said.contains("would not start") == is_refused,
            "{said}"
        );
    }
}

#[test]
fn the_prompts_of_a_check_are_a_bypass_only_if_the_gateway_was_not_told() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::with(&config(&mock, ""));
    let file = format!("admin = '127.0.0.1:1'\npools.p = {{ backends = ['{}'], measure = true }}", mock.url);
    let engines_count = || gateway.metric("engine_prefix_cache_queries_total", &[]).unwrap();
    let before = eventually(|| gateway.metric("engine_prefix_cache_queries_total", &[]));
    let (_, said) = check(&format!("--live --gateway {}", gateway.admin), &file);
    assert!(said.contains("is consistent over") && !said.contains("bypass"), "{said}");
    // Once the gateway has read this request in the engine's counters, it has read the check's too.
    eventually(|| (engines_count() > before).then_some(()));
    let long = "word ".repeat(20_000 / 5);
    let checked = engines_count();
    gateway.chat(json!({"messages": [{"role": "user", "content": long}]}));
    eventually(|| (engines_count() > checked + 3000.0).then_some(()));
    assert!(gateway.entries("finding").iter().all(|finding| finding["code"] != "bypass"));

    let (_, said) = check("--live", &file);
    assert!(said.contains("could not announce its test prompts at http://127.0.0.1:1 ("), "{said}");
    eventually(|| gateway.finding("bypass"));
}

#[test]
fn a_check_sends_no_prompt_past_a_gateway_that_does_not_admit_it() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::with(&format!("admin_token = 'env:KEY_A'\n{}", config(&mock, "")));
    let file = |token| {
        let admin = gateway.admin.trim_start_matches("http://");
        format!(
            "admin = '{admin}'\nadmin_token = '{token}'\npools.p = {{ backends = ['{}'], measure = true }}",
            mock.url
        )
    };
    let generated = || {
        let scrape = send("GET", &format!("{}/metrics", mock.url), &[], "").text;
        scrape.lines().find(|line| line.starts_with("vllm:generation_tokens_total")).unwrap().to_owned()
    };
    let before = generated();
    let (status, said) = check("--live --without-secrets", &file("env:ABSENT"));
    assert!(status == 0 && said.contains("needs its admin token") && generated() == before, "{said}");
    let (_, said) = check("--live", &file("env:KEY_A"));
    assert!(!said.contains("gateway at") && generated() != before, "{said}");
}

#[test]
fn an_engine_that_refuses_the_key_is_said_to_and_no_flag_is_advised() {
    let engine = Scripted::new(|request, socket| match request.path() {
        "/metrics" => answer(socket, 200, "vllm:num_requests_running 0\n"),
        _ => answer(socket, 401, "{}"),
    });
    let expect = "expect.defaults = { temperature = 0.6, top_k = 20, top_p = 0.9 }";
    let (status, said) =
        check("--live", &format!("[pools.p]\nbackends = ['{}']\nengine = 'vllm'\n{expect}", engine.url));
    assert!(
        status == 1 && said.contains("it answers 401 Unauthorized to /v1/models: set the pool's api_key"),
        "{said}"
    );
    assert!(
        said.contains("401 Unauthorized, so its settings") && !said.contains("--enable-scale-out"),
        "{said}"
    );
}

#[test]
fn init_waits_for_an_engine_that_is_loading() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let (status, said) = run(&format!("init --backend {address} --output - --wait 1s"), &[]);
    assert!(status == 2 && said.contains("waiting for") && said.contains("nothing was written"), "{said}");
    let mut command = tokenweir(&["init", "--backend", &address, "--output", "-", "--wait", "60s"]);
    let mut init = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    read_until(init.stderr.as_mut().unwrap(), "waiting for");
    let _mock = Mock::at(&address, &[]);
    let (_, said) = ran(init.wait_with_output().unwrap());
    assert!(said.contains("[pools.") && said.contains(&address), "{said}");
}

#[test]
fn a_path_that_is_like_none_of_ours_gets_no_guess() {
    let mock = Mock::start(&[]);
    let said = Gateway::before(&[&mock.url], "").send("GET", "/version", &[], "").text;
    assert!(said.contains("only if pass_paths lists them") && !said.contains("nearest"), "{said}");
}
