//! Callers from an identity provider.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::signature::{Ed25519KeyPair, KeyPair};

use super::*;
use crate::commands::check;

/// A provider whose JWKS has the signing key with one id. With id 0 it is down.
struct Provider {
    server: Scripted,
    current: Arc<Mutex<u8>>,
}

impl Provider {
    fn with_key(id: u8) -> Self {
        let current = Arc::new(Mutex::new(id));
        let shared = current.clone();
        let server = Scripted::new(move |request, socket| match *shared.lock().unwrap() {
            _ if request.path() != "/keys" => answer(socket, 404, ""),
            0 => answer(socket, 503, ""),
            id => answer(socket, 200, &jwks(id)),
        });
        Self { server, current }
    }

    fn use_key(&self, id: u8) {
        *self.current.lock().unwrap() = id;
    }

    fn url(&self) -> String {
        format!("{}/keys", self.server.url)
    }
}

fn signing_key(id: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[id; 32]).unwrap()
}

fn jwks(id: u8) -> String {
    let x = URL_SAFE_NO_PAD.encode(signing_key(id).public_key());
    json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": id.to_string(), "x": x}]}).to_string()
}

fn token(id: u8, changes: Value) -> String {
    let mut claims =
        json!({"iss": "idp", "aud": "weir", "sub": "ada", "groups": ["a"], "exp": 4_102_444_800_u64});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let parts = [json!({"alg": "EdDSA", "kid": id.to_string()}), claims];
    let message = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{message}.{}", URL_SAFE_NO_PAD.encode(signing_key(id).sign(message.as_bytes())))
}

/// `more` goes on from the table `[jwt]`.
fn config(jwks: &str, more: &str, engine: &Scripted) -> String {
    let jwt = format!("[jwt]\nissuer = 'idp'\naudience = 'weir'\nclaim = 'groups'\njwks = '{jwks}'\n{more}");
    pooled(&format!("{jwt}\n[keys.a]\n[keys.b]\nsecrets = ['env:KEY_B']\nforce.top_k = 7"), &engine.url)
}

fn ask_with(gateway: &Gateway, token: &str) -> Reply {
    ask(gateway, &[("authorization", &format!("Bearer {token}"))])
}

#[test]
fn a_token_runs_as_its_key_and_only_its_subject_is_kept() {
    let (engine, _more) = engine();
    let gateway = start(&config("jwks.json", "", &engine), &[("jwks.json", &jwks(1))]);
    let token = token(1, json!({"groups": ["staff", "b"]}));
    let signature = token.rsplit('.').next().unwrap();
    for reply in [ask_with(&gateway, &token), ask(&gateway, &[("x-api-key", &token)])] {
        let record = gateway.record(&reply);
        assert_eq!((reply.status, &record["key"], &record["subject"]), (200, &json!("b"), &json!("ada")));
        assert!(!record.to_string().contains(signature));
    }
    assert_eq!(engine.received().len(), 2);
    for request in engine.received() {
        assert!(!request.head.contains(signature) && request.json()["top_k"] == 7, "{}", request.head);
    }
    assert!(!gateway.process.stderr().contains(signature));
    let export = tokenweir(&["audit", "export", "--dir", "audit"]).current_dir(&gateway.process.dir).output();
    let csv = String::from_utf8(export.unwrap().stdout).unwrap();
    assert!(csv.lines().map(|row| row.rsplit(',').nth(3).unwrap()).eq(["subject", "ada", "ada"]), "{csv}");
    assert_eq!(gateway.record(&ask(&gateway, &[("x-api-key", "secret-b")])).get("subject"), None);

    save(&gateway, "jwks.json", "{}");
    assert!(reload(&gateway).text.contains("jwt.jwks: jwks.json: it is not a JWKS"));
    assert_eq!(ask_with(&gateway, &token).status, 200);
    save(&gateway, "jwks.json", &jwks(2));
    assert_eq!(reload(&gateway).json()["changes"], json!(["jwt.jwks: other keys"]));
    assert_eq!(ask_with(&gateway, &token).status, 401);
}

#[test]
fn a_refusal_names_its_cause_and_never_passes_as_anonymous() {
    let (engine, _more) = engine();
    let keys = "[keys.old]\nexpires = 2001-01-01\n[keys.closed]\nsecrets = ['env:KEY_A']\nclaim_values = []";
    let config = format!("anonymous = true\n{}", config("jwks.json", keys, &engine));
    let gateway = start(&config, &[("jwks.json", &jwks(1))]);
    for (claims, says) in [
        (json!({"exp": 1_000_000_000}), "401 token_expired: the token expired at 2001-09-09"),
        (json!({"nbf": 4_000_000_000_u64}), "401 invalid_token: the token is not valid before 2096"),
        (json!({"aud": "other"}), "401 invalid_token: the token's `aud`"),
        (
            json!({"groups": ["staff", "closed"]}),
            "401 invalid_token: the token's claim `groups` names no key",
        ),
        (json!({"groups": ["a", "b"]}), "several keys (a, b); choose one with `x-tokenweir-key: NAME`"),
        (json!({"groups": "old"}), "401 key_expired: key `old` expired at 2001-01-01"),
    ] {
        let reply = ask_with(&gateway, &token(1, claims));
        assert_eq!(reply.header("www-authenticate"), "Bearer");
        let said = refusal((reply.status, reply.text));
        assert!(said.contains(says), "{said}");
    }
    assert_eq!(engine.received().len(), 0);
    let both = token(1, json!({"groups": ["a", "b"]}));
    let key_for = |name| {
        gateway.record(&ask(&gateway, &[("x-api-key", &both), ("x-tokenweir-key", name)]))["key"].clone()
    };
    assert_eq!(["a", "b", "closed"].map(key_for), [json!("a"), json!("b"), Value::Null]);
    assert_eq!(engine.received().len(), 2);
}

#[test]
fn the_first_token_of_a_new_signing_key_is_served_and_recorded_even_in_a_keyless_flood() {
    let ((engine, _more), provider) = (engine(), Provider::with_key(1));
    let gateway = start(&config(&provider.url(), "", &engine), &[]);
    assert_eq!(ask_with(&gateway, &token(1, json!({}))).status, 200);
    assert!((0..110).all(|_| ask(&gateway, &[]).status == 401));
    provider.use_key(2);
    assert_eq!(gateway.record(&ask_with(&gateway, &token(2, json!({}))))["status"], 200);
    assert_eq!(ask_with(&gateway, &token(1, json!({}))).status, 401);
}

#[test]
fn a_client_that_leaves_while_the_keys_are_fetched_has_a_record() {
    let (engine, _more) = engine();
    let (fetching, fetches) = mpsc::channel();
    let release = Arc::new(Mutex::new(()));
    let shared = release.clone();
    let provider = Scripted::new(move |_, socket| {
        fetching.send(()).ok();
        drop(shared.lock());
        answer(socket, 200, &jwks(1));
    });
    let gateway = start(&config(&provider.url, "", &engine), &[]);
    fetches.recv().unwrap();
    let _held = release.lock().unwrap();
    let mut socket = connect(&gateway.url);
    post(&mut socket, &format!("x-api-key: {}\r\n", token(2, json!({}))), padded(200));
    fetches.recv().unwrap();
    drop(socket);
    assert_eq!(gateway.records(1)[0]["outcome"], "client_closed");
}

#[test]
fn an_outage_is_a_finding_and_stops_neither_a_start_nor_known_keys() {
    let ((engine, _more), provider) = (engine(), Provider::with_key(0));
    let gateway = start(&config(&provider.url(), "refresh_every = '1s'", &engine), &[]);
    let token = token(1, json!({}));
    let reply = ask_with(&gateway, &token);
    assert!(refusal((reply.status, reply.text)).starts_with("503 jwks_unavailable"));
    assert_eq!(ask(&gateway, &[("x-api-key", "secret-b")]).status, 200);
    assert!(gateway.finding("jwks_failing").is_some());

    provider.use_key(1);
    eventually(|| gateway.finding("jwks_failing").is_none().then_some(()));
    provider.use_key(0);
    assert!(eventually(|| gateway.finding("jwks_failing"))["message"].to_string().contains("503"));
    assert_eq!([reload(&gateway).status, ask_with(&gateway, &token).status], [200, 200]);
}

#[test]
fn a_wrong_url_is_named_by_check_by_a_start_and_by_a_reload() {
    let ((engine, _more), provider) = (engine(), Provider::with_key(1));
    let wrong = config(&format!("{}/absent", provider.server.url), "", &engine);
    let says = "/absent: it answers 404";
    let serve = "serve --config a.toml --listen 127.0.0.1:0 --admin 127.0.0.1:0";
    for (status, said) in
        [check("--live", &wrong), crate::commands::run(serve, &[("a.toml", wrong.as_bytes())])]
    {
        assert!(status == 1 && said.contains(says), "{said}");
    }
    let gateway = start(&config(&provider.url(), "", &engine), &[]);
    save(&gateway, "gateway.toml", &wrong);
    assert!(reload(&gateway).text.contains(says));
    assert_eq!(ask_with(&gateway, &token(1, json!({}))).status, 200);
}

#[test]
fn explain_takes_a_key_without_a_secret_by_its_name() {
    let (engine, _more) = engine();
    let (config, body) = (config("https://idp.test/keys", "", &engine), chat(json!({})).to_string());
    let files = [("a.toml", config.as_bytes()), ("body", body.as_bytes())];
    let (status, said) = crate::commands::run("explain --config a.toml --key a --json body", &files);
    assert!(status == 0 && said.contains(r#""key":"a""#), "{said}");
}
