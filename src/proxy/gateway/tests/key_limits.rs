//! Requests that wait for room under their key's `concurrency`.

use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::harness::*;

/// Each request takes 10 s.
fn config(limits: &str) -> String {
    format!("pools.p.backends = ['a']\n[keys.k]\nsecrets = ['env:K']\n{limits}")
}

fn call(id: &str) -> Call {
    Call { key: Some("K"), ..Call::new(id) }
}

/// Sends the calls a second apart.
async fn send_all<const N: usize>(test: &TestGateway, calls: [Call; N]) -> Vec<JoinHandle<ClientView>> {
    let mut sent = Vec::new();
    for call in calls {
        sent.push(test.spawn(call));
        sleep(SECOND).await;
    }
    sent
}

/// Returns each request's id, its error's code or else its outcome, and the seconds that it waited.
async fn endings(test: &TestGateway, sent: Vec<JoinHandle<ClientView>>) -> Vec<String> {
    for call in sent {
        call.await.unwrap();
    }
    let records = test.take_entries().into_iter().filter(|entry| entry["type"] == "request");
    let describe = |record: serde_json::Value| {
        let ending = record["error"]["code"].as_str().or(record["outcome"].as_str()).unwrap();
        let wait = record["key_wait_ms"].as_f64().map_or("-".into(), |ms| (ms / 1000.0).round().to_string());
        format!("{} {ending} {wait}", record["request_id"].as_str().unwrap())
    };
    records.map(describe).collect()
}

#[tokio::test(start_paused = true)]
async fn the_line_is_served_in_order_within_its_bounds_and_a_hang_up_leaves_it() {
    let limits = "concurrency = 1\nmax_wait = '20s'\nmax_waiting = 3\ntokens = '1M/month'";
    let (_engines, test) = start(&[("a", SLOW)], &config(limits)).await;
    let impatient = Call { hangs_up_after: SECOND * 7 / 2, ..call("b") };
    let sent = send_all(&test, [call("a"), impatient, call("c"), call("d"), call("e"), call("f")]).await;
    let status = test.gateway.key_limiter.status("k").unwrap();
    assert_eq!((status.open, status.waiting), (1, 3));
    assert!((1024..2048).contains(&status.budgets[0].reserved), "only the running request holds tokens");
    reload(&test.gateway, &config(limits)).await.unwrap();
    let expected =
        ["e key_concurrency -", "b client_closed 4", "a ok -", "c ok 8", "f key_concurrency 20", "d ok 17"];
    assert_eq!(endings(&test, sent).await, expected);
    let status = test.gateway.key_limiter.status("k").unwrap();
    assert_eq!((status.open, status.waiting, status.budgets[0].reserved), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_raises_the_limit_moves_the_line_and_one_that_revokes_the_key_refuses_it() {
    let (_engines, test) = start(&[("a", SLOW)], &config("concurrency = 1\nmax_wait = '1h'")).await;
    let sent = send_all(&test, [call("a"), call("b"), call("c")]).await;
    reload(&test.gateway, &config("concurrency = 2\nmax_wait = '1h'")).await.unwrap();
    sleep(SECOND).await;
    reload(&test.gateway, &config("").replace("keys.k", "keys.other").replace("env:K", "env:L"))
        .await
        .unwrap();
    assert_eq!(endings(&test, sent).await, ["c invalid_key 2", "a ok -", "b ok 2"]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_in_the_line_is_kept_alive_and_its_early_head_states_the_limits() {
    let limits = "concurrency = 1\nmax_wait = '1h'\nrate = '9/day'";
    let (_engines, test) = start(&[("a", SLOW)], &config(limits)).await;
    let mut sent = send_all(&test, [call("a"), call("b"), call("c"), call("d"), call("e")]).await;
    let view = sent.pop().unwrap().await.unwrap();
    assert!(view.body.starts_with(": keep-alive") && view.body.ends_with("[DONE]\n\n"), "{}", view.body);
    assert_eq!(view.header("x-ratelimit-remaining-requests"), Some("4"));
}

#[tokio::test(start_paused = true)]
async fn a_queued_request_does_not_run_once_the_budget_is_spent() {
    let (_engines, test) = start(&[("a", SLOW)], &config("tokens = '1M/366d'")).await;
    call("spends").send(test.gateway.clone()).await;
    test.take_entries();
    let filler = Call { prompt_bytes: LONG_PROMPT, ..call("running") };
    let sent = send_all(&test, [filler, call("queued")]).await;
    assert_eq!(test.queued(), 1);
    reload(&test.gateway, &config("tokens = '1/366d'")).await.unwrap();
    let mut endings = endings(&test, sent).await;
    endings.sort();
    assert_eq!(endings, ["queued key_tokens -", "running ok -"]);
    assert_eq!(test.gateway.key_limiter.status("k").unwrap().budgets[0].reserved, 0);
}
