//! What a key may ask for, and what no caller may.

use super::*;

const KEY_B: (&str, &str) = ("x-api-key", "secret-b");

fn keyed(quota: &str, engine: &Scripted) -> Gateway {
    let keys = format!("[keys.a]\nsecrets = ['env:KEY_A']\n{quota}\n[keys.b]\nsecrets = ['env:KEY_B']");
    start(&pooled(&keys, &engine.url), &[])
}

#[test]
fn a_key_is_held_to_its_concurrency_across_a_reload_until_a_request_ends() {
    let (engine, more) = engine();
    let gateway = keyed("concurrency = 2", &engine);
    let open = || streaming(&gateway, "x-api-key: secret-a\r\n");
    let (left, mut first) = (open(), open());
    assert_eq!(reload(&gateway).status, 200);
    let reply = ask(&gateway, &[KEY_A]);
    let record = gateway.record(&reply);
    assert_eq!([&record["key"], &record["outcome"]], ["a", "shed"]);
    assert_eq!(reply.header("retry-after"), "1");
    assert!(refusal((reply.status, reply.text)).starts_with("429 key_concurrency: this key has reached"));
    assert_eq!(ask(&gateway, &[KEY_B]).status, 200);

    drop(left);
    eventually(|| (ask(&gateway, &[KEY_A]).status == 200).then_some(()));
    let _second = open();
    drop(more);
    finish(&mut first);
    // A client that has had its reply's end finds the place free.
    assert!((0..20).all(|_| ask(&gateway, &[KEY_A]).status == 200));
}

#[test]
fn a_key_is_held_to_its_rate_across_a_reload_and_told_how_long_to_wait() {
    let (engine, _more) = engine();
    let gateway = keyed("rate = '1 per hour'\nburst = 3", &engine);
    assert_eq!([(); 4].map(|()| ask(&gateway, &[KEY_A]).status), [200, 200, 200, 429]);
    assert_eq!(reload(&gateway).status, 200);
    let reply = ask(&gateway, &[KEY_A]);
    assert!((3000..=3600).contains(&reply.header("retry-after").parse::<u32>().unwrap()));
    assert!(refusal((reply.status, reply.text)).starts_with("429 key_rate: this key has reached its rate"));
    assert_eq!((ask(&gateway, &[KEY_B]).status, engine.received().len()), (200, 4));
}

#[test]
fn a_secret_is_rotated_by_reloads_and_an_open_connection_does_not_keep_the_old_one() {
    let (engine, _more) = engine();
    let config = |secrets| pooled(&format!("[keys.a]\nsecrets = {secrets}"), &engine.url);
    let gateway = start(&config("['file:old']"), &[("old", "\u{feff}one\r\n"), ("new", "two\n")]);
    let mut socket = connect(&gateway.url);
    for (secrets, expected) in
        [("['file:old']", [200, 401]), ("['file:old', 'file:new']", [200, 200]), ("['file:new']", [401, 200])]
    {
        save(&gateway, "gateway.toml", &config(secrets));
        assert_eq!(reload(&gateway).status, 200);
        let statuses = ["one", "two"].map(|secret| {
            post(&mut socket, &format!("authorization: Bearer {secret}\r\n"), padded(200));
            hear(&mut socket).0
        });
        assert_eq!(statuses, expected, "{secrets}");
    }
}

#[test]
fn with_keys_a_preflight_is_answered_here_and_a_page_can_read_its_refusal() {
    let (engine, _more) = engine();
    let (gateway, page) = (keyed("", &engine), ("origin", "https://page.test"));
    let asks =
        [page, ("access-control-request-method", "POST"), ("access-control-request-headers", "x-api-key")];
    let preflight = gateway.send("OPTIONS", CHAT, &asks, "");
    assert_eq!((preflight.status, preflight.header("access-control-allow-headers")), (204, "x-api-key"));
    let refused = ask(&gateway, &[page]);
    assert_eq!((refused.status, refused.header("access-control-allow-origin")), (401, "*"));
    assert_eq!(engine.received().len(), 0);
}

#[test]
fn no_control_reaches_the_engine_by_header_or_by_body_unless_it_is_let_through() {
    let (engine, _more) = engine();
    let controls = "X-Data-Parallel-Rank x-override-rid x-override-priority x-vllm-priority x-sgl-anything \
        x-smg-routing-key x-body-compressed x-tokenweir-id x-tokenweir-arm proxy-authorization x-next-hop";
    let mut headers: Vec<_> = controls.split_whitespace().map(|name| (name, "31337")).collect();
    headers.push(("connection", "x-next-hop"));
    let passed = |gateway: &Gateway| {
        let reply = ask(gateway, &headers);
        assert!(reply.status == 200 && reply.header("x-tokenweir-id") != "31337");
        let head = engine.received().pop().unwrap().head;
        head.lines().filter_map(|line| line.strip_suffix(": 31337")).collect::<Vec<_>>().join(" ")
    };
    let closed = start(&pooled("", &engine.url), &[]);
    assert_eq!(passed(&closed), "");
    for field in ["routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank"] {
        let reply = closed.chat(json!({field: 1}));
        assert_eq!((reply.status, &reply.json()["error"]["param"]), (400, &json!(field)));
    }
    let open = start(&pooled("pass_headers = ['x-data-parallel-rank']", &engine.url), &[]);
    assert_eq!(passed(&open), "x-data-parallel-rank");
    assert_eq!(open.chat(json!({"routed_dp_rank": 1})).status, 200);
}

#[test]
fn a_body_that_no_rule_would_see_does_not_reach_the_engine() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("", &engine.url), &[]);
    for line in ["OPTIONS /v1/chat/completions", "GET /v1/responses/resp_1"] {
        let mut socket = connect(&gateway.url);
        write!(socket, "{line} HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n{{}}").unwrap();
        assert_eq!((hear(&mut socket).0, engine.received().pop().unwrap().body), (200, vec![]), "{line}");
    }
}
