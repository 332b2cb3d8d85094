//! Keys that are given as hashes or that expire, and a gateway that has none.

use std::process::Stdio;

use super::*;
use crate::commands::{check, run};

fn hash_of(typed: &str) -> (i32, String) {
    let mut command = tokenweir(&["key", "hash"]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(typed.as_bytes()).unwrap();
    ran(child.wait_with_output().unwrap())
}

#[test]
fn a_new_secret_opens_the_key_that_has_its_hash() {
    let made = || serde_json::from_str::<Value>(&run("key new --json", &[]).1).unwrap();
    let (key, other) = (made(), made());
    let [secret, hash] = ["secret", "hash"].map(|name| key[name].as_str().unwrap());
    for ending in ["", "\n", "\r\n"] {
        assert_eq!(hash_of(&format!("{secret}{ending}")), (0, format!("{hash}\n")));
    }
    for (typed, says) in [("\n", "is empty"), ("a\nb", "several lines"), (hash, "a hash already")] {
        let (status, said) = hash_of(typed);
        assert!(status == 2 && said.contains(says), "{said}");
    }
    let (engine, _more) = engine();
    let gateway = start(&pooled(&format!("[keys.a]\nsecrets = ['{hash}']"), &engine.url), &[]);
    let tried = [secret, hash, other["secret"].as_str().unwrap()];
    assert_eq!(tried.map(|secret| ask(&gateway, &[("x-api-key", secret)]).status), [200, 401, 401]);
}

#[test]
fn a_key_is_announced_before_it_expires_refused_after_and_renewed_by_a_reload() {
    let (engine, more) = engine();
    let config = |expires: &str| {
        pooled(&format!("[keys.a]\nsecrets = ['env:KEY_A']\nexpires = {expires}"), &engine.url)
    };
    let tomorrow = config(&format!("{:.0}", jiff::Timestamp::now() + Duration::from_secs(86_400)));
    let (status, said) = check("", &tomorrow);
    assert!(status == 0 && said.contains("note: keys: key `a` expires at"), "{said}");
    let gateway = start(&tomorrow, &[]);
    assert!(gateway.finding("key_expiry").is_some());
    let mut open = streaming(&gateway, "x-api-key: secret-a\r\n");

    save(&gateway, "gateway.toml", &config("2001-01-01"));
    assert_eq!(reload(&gateway).status, 200);
    let reply = ask(&gateway, &[KEY_A]);
    assert!(
        refusal((reply.status, reply.text))
            .starts_with("401 key_expired: key `a` expired at 2001-01-01T00:00:00Z")
    );
    drop(more);
    finish(&mut open);

    save(&gateway, "gateway.toml", &config("2999-01-01"));
    assert_eq!([reload(&gateway).status, ask(&gateway, &[KEY_A]).status], [200, 200]);
    assert_eq!(gateway.finding("key_expiry"), None);
}

#[test]
fn check_and_serve_refuse_to_lend_an_engines_key_to_the_network() {
    let lending = "[pools.p]\nbackends = ['127.0.0.1:1']\napi_key = 'env:KEY_A'";
    // No machine has this address, so nothing would be served even if the check were missing.
    let served = run("serve --config a.toml --listen 192.0.2.1:8080", &[("a.toml", lending.as_bytes())]);
    for (status, said) in [served, check("", &format!("listen = '0.0.0.0:8080'\n{lending}"))] {
        assert!(status == 1 && said.contains("anonymous = true"), "{said}");
    }
    let (status, said) = check("", &format!("listen = '0.0.0.0:8080'\nanonymous = true\n{lending}"));
    assert!(status == 0 && said.contains("anyone who can reach 0.0.0.0:8080"), "{said}");
}
