//! What a web page can do to a gateway on loopback. The headers are those that a browser sets.

use super::http2::{handshake, tcp};
use super::*;

const FORM: &str = "host: 127.0.0.1\r\norigin: https://page.test\r\nsec-fetch-site: cross-site\r\n\
    sec-fetch-mode: no-cors\r\ncontent-type: text/plain;charset=UTF-8\r\n";
const REBOUND: &str =
    "host: page.test:8080\r\norigin: http://page.test:8080\r\ncontent-type: application/json\r\n";
const PREFLIGHT: &str =
    "host: 127.0.0.1\r\norigin: https://page.test\r\naccess-control-request-method: POST\r\n";
const FEEDBACK: &str = r#"{"id":"01ARZ3NDEKTSV4RRFFQ69G5FAV","metric":"x","value":1}"#;

fn exchange(gateway: &Gateway, request: &str, headers: &str, body: &str) -> (u16, String) {
    let mut socket = connect(&gateway.url);
    write!(socket, "{request} HTTP/1.1\r\n{headers}content-length: {}\r\n\r\n{body}", body.len()).unwrap();
    hear(&mut socket)
}

fn chat_from(gateway: &Gateway, headers: &str) -> (u16, String) {
    exchange(gateway, &format!("POST {CHAT}"), headers, &chat(json!({})).to_string())
}

#[test]
fn neither_a_form_nor_a_rebound_name_reaches_an_engine_or_leaves_feedback() {
    let (engine, _more) = engine();
    for config in ["", "anonymous = true\n[keys.a]\nsecrets = ['env:KEY_A']"] {
        let gateway = start(&pooled(config, &engine.url), &[]);
        for (page, code, setting) in
            [(FORM, "403 origin_forbidden", "`origins`"), (REBOUND, "403 host_forbidden", "`hosts`")]
        {
            let feedback = exchange(&gateway, "POST /tokenweir/feedback", page, FEEDBACK);
            for said in [refusal(chat_from(&gateway, page)), refusal(feedback)] {
                assert!(said.starts_with(code) && said.contains(setting), "{said}");
            }
        }
        assert_eq!(exchange(&gateway, "GET /v1/models", "host: page.test\r\n", "").0, 403);
        assert_eq!(exchange(&gateway, "GET /health", "host: page.test\r\n", "").0, 200);
        assert!(gateway.records(5).iter().all(|record| record["outcome"] == "refused"));
        assert_eq!((gateway.entries("feedback").len(), engine.received().len()), (0, 0));
    }
}

#[test]
fn a_valid_key_or_the_setting_lets_them_through() {
    let (engine, _more) = engine();
    let keys = "anonymous = true\n[keys.a]\nsecrets = ['env:KEY_A']";
    let gateway = start(&pooled(keys, &engine.url), &[]);
    for page in [FORM, REBOUND] {
        assert_eq!(chat_from(&gateway, &format!("{page}x-api-key: secret-a\r\n")).0, 200);
    }
    let allowed = format!("hosts = ['page.test']\norigins = ['https://page.test']\n{keys}");
    save(&gateway, "gateway.toml", &pooled(&allowed, &engine.url));
    assert_eq!(reload(&gateway).status, 200);
    assert_eq!([FORM, REBOUND].map(|page| chat_from(&gateway, page).0), [200, 200]);
}

#[test]
fn a_page_cannot_fill_the_log() {
    let (engine, _more) = engine();
    for (method, headers, status) in [("POST", FORM, 403), ("OPTIONS", PREFLIGHT, 204)] {
        let gateway = start(&pooled("", &engine.url), &[]);
        assert!((0..200).all(|_| exchange(&gateway, &format!("{method} {CHAT}"), headers, "").0 == status));
        gateway.record(&ask(&gateway, &[]));
        assert!(gateway.entries("request").len() < 150, "{method}");
    }
    assert_eq!(engine.received().len(), 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn over_http2_the_authority_is_checked_on_both_ports_and_under_a_root_path() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("root_path = '/llm'", &engine.url), &[]);
    for (host, origin, status) in
        [("page.test", None, 403), ("localhost", Some("https://page.test"), 403), ("localhost", None, 200)]
    {
        for path in ["/v1/models", "/llm/v1/models", "/api/state"] {
            let socket = match path {
                "/api/state" => tokio::net::TcpStream::connect(address(&gateway.admin)).await.unwrap(),
                _ => tcp(&gateway).await,
            };
            let mut request = http::Request::get(format!("http://{host}{path}"));
            if let Some(origin) = origin {
                request = request.header("origin", origin);
            }
            let mut client = handshake(socket).await.ready().await.unwrap();
            let (reply, _) = client.send_request(request.body(()).unwrap(), true).unwrap();
            assert_eq!(reply.await.unwrap().status(), status, "{host} {origin:?} {path}");
        }
    }
}
