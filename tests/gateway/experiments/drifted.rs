//! One backend whose defaults make the arms coincide.

use super::*;

const GREEDY: [&str; 2] = ["--default", "top_k=1"];

#[test]
fn it_is_named_and_once_excluded_stops_neither_a_start_nor_the_experiment() {
    let (sound, greedy) = (Mock::start(&[]), Mock::start(&GREEDY));
    let config = |more: &str| {
        format!("[pools.p]\nbackends = {:?}\n{more}{EXPERIMENT}{TEMPERATURES}", [&sound.url, &greedy.url])
    };
    let (status, said) =
        run("serve --config a.toml --listen 0 --admin 0", &[("a.toml", config("").as_bytes())]);
    assert!(status == 1 && said.contains(&format!("only on backends like {}:", greedy.url)), "{said}");
    let excluding = config("exclude_drifted = true\nexpect.defaults.top_k = 20");
    assert!(!check("--live", &excluding).1.contains("run alike"));
    let gateway = Gateway::with(&excluding);
    assert_eq!(gateway.record(&ask(&gateway, 1, json!({})))["experiments"]["e"]["reason"], "hashed");
}

#[test]
fn it_keeps_no_key_from_being_revoked() {
    let mock = Mock::start(&[]);
    let keys = "\n[keys.a]\nsecrets = ['env:KEY_A']\n[keys.b]\nsecrets = ['env:KEY_B']";
    let gateway =
        Gateway::before(&[&mock.url], &format!("check_every = '100ms'{EXPERIMENT}{TEMPERATURES}{keys}"));
    let url = mock.url.clone();
    drop(mock);
    let _greedy = Mock::at(&url, &GREEDY);
    eventually(|| gateway.finding("arms_alike"));
    assert_eq!(reload(&gateway, |text| text.split("\n[keys.b]").take(1).collect()).status, 200);
    assert_eq!(
        gateway.send("POST", CHAT, &[("x-api-key", "secret-b")], &chat(json!({})).to_string()).status,
        401
    );
    assert!(gateway.finding("arms_alike").is_some());
}
