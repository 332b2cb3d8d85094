//! Secrets and the backends' addresses stay where they are.

use super::*;

const CONFIG: &str = "admin_token = 'file:admin'
[audit]
secret = 'file:chain'
content = { dir = 'content' }
[keys.a]
secrets = ['file:caller']";

fn files_under(path: &std::path::Path) -> String {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => {
            let bytes = std::fs::read(path).unwrap();
            String::from_utf8_lossy(&zstd::decode_all(&bytes[..]).unwrap_or(bytes)).into_owned()
        }
    }
}

#[test]
fn no_secret_is_in_any_log_record_metric_or_error() {
    let (engine, _more) = engine();
    // It refuses the gateway's key, and quotes it.
    let quoting = Scripted::new(|request, socket| {
        answer(socket, 401, &json!({"error": {"message": request.head}}).to_string())
    });
    let pools = format!(
        "api_key = 'file:engine'\n[pools.q]\nbackends = ['{}']\napi_key = 'file:engine'",
        quoting.url
    );
    let config = pooled(CONFIG, &engine.url) + &pools;
    let secrets =
        [("admin", "canary-1"), ("chain", "canary-2"), ("caller", "canary-3"), ("engine", "canary-4")];
    let mut gateway = start(&config, &secrets);
    let admin = |method, path| {
        send(method, &format!("{}{path}", gateway.admin), &[("authorization", "Bearer canary-1")], "").text
    };
    let mut told = String::new();
    for key in [("authorization", "Bearer canary-3"), ("x-api-key", "canary-3"), ("x-api-key", "canary-5")] {
        for (path, body) in [(CHAT, &*padded(200)), (CHAT, "{"), ("/nowhere?key=canary-3", "{}")] {
            let mut socket = connect(&gateway.url);
            let head = head(&format!(
                "{}: {}\r\nconnection: close\r\ncontent-length: {}\r\n",
                key.0,
                key.1,
                body.len()
            ));
            write!(socket, "{}{body}", head.replace(CHAT, path)).unwrap();
            told += &rest(&mut socket);
        }
    }
    let heads: Vec<_> = engine.received().into_iter().map(|request| request.head).collect();
    assert_eq!(heads.len(), 2);
    assert!(heads.iter().all(|head| head.contains("Bearer canary-4") && !head.contains("canary-3")));

    save(&gateway, "caller", "canary-6");
    save(&gateway, "engine", "canary-7");
    told += &admin("POST", "/api/reload");
    for (reference, pasted) in
        [("'file:admin'", "'canary-8'"), ("['file:caller']", "'canary-8'"), ("'file:engine'", "canary-8")]
    {
        save(&gateway, "gateway.toml", &config.replace(reference, pasted));
        told += &admin("POST", "/api/reload");
        told += &ran(tokenweir(&["check", "--config", "gateway.toml"])
            .current_dir(&gateway.process.dir)
            .output()
            .unwrap())
        .1;
    }
    told.extend(["/metrics", "/api/state", "/api/findings"].map(|path| admin("GET", path)));
    gateway.process.signal("TERM");
    assert!(gateway.process.child.wait().unwrap().success());
    told.extend(["audit", "content"].map(|name| files_under(&gateway.process.dir.path().join(name))));
    told += &gateway.process.stderr();

    for witness in ["invalid_key", "other secrets", "reload_failed", "tokenweir_requests_total", "\"stop\""] {
        assert!(told.contains(witness), "{witness}");
    }
    assert_eq!(told.lines().find(|line| line.contains("canary")), None);
}

#[test]
fn a_client_never_learns_a_backends_address() {
    let engine = Scripted::vllm(|request, socket| {
        let own = socket.local_addr().unwrap();
        match request.head.lines().find_map(|line| line.strip_prefix("x-case: ")).unwrap() {
            "redirect" => {
                let places = format!("location: http://{own}/v1/other?a=1\r\ncontent-location: //{own}/a");
                let rest = format!("alt-svc: h2=\"{own}\"\r\nconnection: close\r\ncontent-length: 0");
                write!(socket, "HTTP/1.1 307 \r\n{places}\r\n{rest}\r\n\r\n").unwrap();
            }
            "half" => write!(socket, "HTTP/1.1 200 \r\ncontent-length: 99\r\n\r\n{{").unwrap(),
            "stream" => {
                begin_stream(socket);
                chunk(socket, TOKEN);
            }
            "garbage" => write!(socket, "{own}\r\n\r\n").unwrap(),
            _ => {}
        }
    });
    let gateway = start(&pooled("", &engine.url), &[]);
    let told = |gateway: &Gateway, case: &str| {
        let mut socket = connect(&gateway.url);
        let body = chat(json!({"stream": case == "stream"})).to_string();
        post(&mut socket, &format!("x-case: {case}\r\nconnection: close\r\n"), body);
        let told = rest(&mut socket);
        assert!(!told.contains("127.0.0.1"), "{told}");
        told
    };
    assert!(told(&gateway, "redirect").contains("location: /v1/other?a=1\r\n"));
    for case in ["half", "stream", "garbage", "nothing"] {
        assert!(told(&gateway, case).contains("\"error\""), "{case}");
    }
    let mock = Mock::start(&[]);
    let gateway = start(&pooled("", &mock.url), &[]);
    drop(mock);
    assert!(told(&gateway, "dead").contains("no_backend"));
}
