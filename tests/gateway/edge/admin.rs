//! Who may use the admin port. Addresses beyond loopback are in the guard's own tests.

use super::*;

fn status(gateway: &Gateway, request: &str, headers: &str) -> u16 {
    let mut socket = connect(&gateway.admin);
    let host = if headers.contains("host:") { "" } else { "host: localhost:1\r\n" };
    write!(socket, "{request} HTTP/1.1\r\n{host}{headers}\r\n").unwrap();
    read_until(&mut socket, "\r\n")[9..12].parse().unwrap()
}

#[test]
fn with_a_token_all_but_metrics_health_and_the_consoles_files_need_it() {
    let (engine, _more) = engine();
    let config = "admin_token = 'file:token'\n[keys.a]\nsecrets = ['env:KEY_A']";
    let gateway = start(&pooled(config, &engine.url), &[("token", "first\r\n")]);
    for open in ["GET /", "GET /metrics", "GET /healthz", "GET /readyz", "HEAD /healthz", "HEAD /readyz"] {
        assert_eq!(status(&gateway, open, ""), 200, "{open}");
    }
    let with = |request, token| status(&gateway, request, &format!("authorization: Bearer {token}\r\n"));
    for guarded in ["GET /api/console/replica", "GET /api/state", "GET /api/findings", "POST /api/reload"] {
        let statuses = ["", "firs", "secret-a", "first"].map(|token| with(guarded, token));
        assert_eq!((status(&gateway, guarded, ""), statuses), (401, [401, 401, 401, 200]), "{guarded}");
    }
    assert_eq!(gateway.get("/api/state").header("www-authenticate"), "Bearer");
    assert_eq!(ask(&gateway, &[("authorization", "Bearer first")]).status, 401);

    save(&gateway, "token", "second");
    assert_eq!(with("POST /api/reload", "first"), 200);
    assert_eq!(["first", "second"].map(|token| with("GET /api/state", token)), [401, 200]);
}

#[test]
fn a_page_in_the_operators_browser_can_neither_drive_nor_read_it() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("admin_hosts = ['ops.test']", &engine.url), &[]);
    for page in [
        "origin: https://page.test\r\n",
        "origin: null\r\n",
        "origin: http://localhost:2\r\n",
        "sec-fetch-site: cross-site\r\n",
        "sec-fetch-site: same-site\r\n",
        // Its own name, pointed at our address.
        "host: page.test:1\r\norigin: http://page.test:1\r\nsec-fetch-site: same-origin\r\n",
    ] {
        for request in ["POST /api/reload", "OPTIONS /api/reload", "GET /api/state", "GET /metrics"] {
            assert_eq!(status(&gateway, request, page), 403, "{request} {page}");
        }
    }
    let link = "sec-fetch-site: cross-site\r\nsec-fetch-dest: document\r\n";
    let requests = ["GET /api/state", "GET /api/reload", "POST /api/reload"];
    assert_eq!(requests.map(|request| status(&gateway, request, link)), [200, 405, 403]);
    let own = "host: ops.test\r\norigin: https://ops.test\r\nsec-fetch-site: same-origin\r\n";
    assert_eq!(status(&gateway, "POST /api/reload", own), 200);
    assert_eq!(eventually(|| Some(gateway.entries("reload").len()).filter(|count| *count > 0)), 1);
}

#[test]
fn health_answers_when_idle_connections_fill_the_port() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("", &engine.url), &[]);
    let _idle: Vec<_> = (0..128).map(|_| connect(&gateway.admin)).collect();
    assert_eq!(["GET /metrics", "GET /healthz"].map(|request| status(&gateway, request, "")), [503, 200]);
}

#[test]
fn the_clients_port_has_none_of_its_routes() {
    let (engine, _more) = engine();
    let gateway = start(&pooled("", &engine.url), &[]);
    for (method, path) in [("GET", "/metrics"), ("GET", "/api/state"), ("POST", "/api/reload")] {
        assert_eq!(gateway.send(method, path, &[], "").status, 404, "{path}");
    }
}
