//! What clients try before their first request: a health check, or a WebSocket.

use super::*;

#[test]
fn a_websocket_probe_gets_426_on_served_paths_only() {
    let engine = serving(&["mock"]);
    let gateway =
        Gateway::with(&format!("pass_paths = ['/version']\n{}{}", pool("p", &engine), keys(&["mock"])));
    let probe = |path, key| {
        gateway.send("GET", path, &[key, ("connection", "Upgrade"), ("upgrade", "WebSocket")], "")
    };
    for (path, key) in [("/v1/responses", KEY_A), (CHAT, KEY_B)] {
        let reply = probe(path, key);
        assert_eq!((reply.status, reply.header("upgrade")), (426, "HTTP/1.1"));
        assert_eq!(gateway.record(&reply)["error"]["code"], "no_websocket");
    }
    let others =
        [probe("/v1/realtime", KEY_B), probe("/version", KEY_B), probe(CHAT, ("x-api-key", "wrong"))];
    assert_eq!(others.map(|reply| reply.status), [404, 200, 401]);
    assert_eq!(gateway.send("GET", "/v1/responses", &[KEY_B, ("upgrade", "h2c")], "").status, 405);
}

#[test]
fn health_needs_no_key_follows_readiness_and_says_nothing_more() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &keys(&["mock"]));
    let health = |method, headers| {
        let reply = gateway.send(method, "/health", headers, "");
        assert_eq!(reply.text, "");
        reply.status
    };
    assert_eq!([health("GET", &[]), health("HEAD", &[]), health("GET", &[("x-api-key", "wrong")])], [200; 3]);
    let posted = gateway.send("POST", "/health", &[KEY_B], "");
    assert_eq!((posted.status, &gateway.records(1)[0]["id"]), (405, &json!(posted.header("x-tokenweir-id"))));
    drop(mock);
    eventually(|| (gateway.get("/readyz").status == 503).then_some(()));
    assert_eq!(health("GET", &[]), 503);
}

#[test]
fn health_fails_during_the_notice_of_a_stop_while_requests_are_still_served() {
    let engine = serving(&["mock"]);
    let gateway = Gateway::before(&[&engine.url], "[shutdown]\nnotice = '1h'");
    gateway.process.signal("TERM");
    eventually(|| (gateway.send("GET", "/health", &[], "").status == 503).then_some(()));
    assert_eq!(gateway.chat(json!({})).status, 200);
}

#[test]
fn health_in_pass_paths_is_the_engines_for_callers_who_may_reach_it() {
    let engine = serving(&["mock"]);
    let config = format!("pass_paths = ['/health']\n{}", pool("p", &engine));
    let gateway = Gateway::with(&config);
    let health = |headers| {
        let reply = gateway.send("GET", "/health", headers, "");
        (reply.status, reply.text)
    };
    assert_eq!(health(&[]), (200, WHOLE.into()));
    reload(&gateway, &(config + &keys(&["mock"])));
    assert_eq!([health(&[KEY_B]), health(&[])], [(200, WHOLE.into()), (200, String::new())]);
}
