//! The hop to the engine, on which another proxy may stand.

use super::*;

#[test]
fn the_engine_is_told_of_the_gateway_and_asked_not_to_compress() {
    let engine = serving(&["mock"]);
    let gateway = Gateway::before(&[&engine.url], "");
    for headers in [&[][..], &[("via", "1.1 balancer"), ("accept-encoding", "br")]] {
        assert_eq!(post_bytes(&gateway, CHAT, headers, chat(json!({})).to_string().as_bytes()).status, 200);
    }
    let values = |index: usize, name: &str| {
        let head = &engine.received()[index].head;
        head.lines().filter_map(|line| line.strip_prefix(name)).collect::<Vec<_>>().join(", ")
    };
    assert_eq!([values(0, "via: "), values(1, "via: ")], ["1.1 tokenweir", "1.1 balancer, 1.1 tokenweir"]);
    assert_eq!([values(0, "accept-encoding: "), values(1, "accept-encoding: ")], ["identity"; 2]);
}

#[test]
fn a_reply_that_cannot_be_read_is_a_502_and_the_request_does_not_run_again() {
    for (headers, detail) in [
        ("x-folded: a\r\n b\r\ncontent-length: 2", "invalid header name"),
        ("content-length: 2\r\ncontent-length: 3", "not one number"),
        ("transfer-encoding: gzip, chunked", "other than chunked"),
    ] {
        let engines = [(); 2].map(|()| {
            Scripted::vllm(move |_, socket| {
                write!(socket, "HTTP/1.1 200 OK\r\n{headers}\r\n\r\n2\r\nab\r\n0\r\n\r\n").ok();
            })
        });
        let gateway = Gateway::before(&[&engines[0].url, &engines[1].url], "");
        let reply = gateway.chat(json!({}));
        assert_eq!((reply.status, &reply.json()["error"]["code"]), (502, &json!("broken_reply")));
        let attempt = &gateway.record(&reply)["attempts"][0];
        assert!(
            attempt["error"] == "malformed_reply" && attempt["detail"].to_string().contains(detail),
            "{attempt}"
        );
        assert_eq!(engines[0].received().len() + engines[1].received().len(), 1);
    }
}
