//! A load balancer that leaves its prefix on the path.

use super::*;
use crate::commands::run;

const RULE: &str = "[models.mock]\nforce = { top_k = 5 }\n";

#[test]
fn every_route_is_governed_with_the_prefix_and_without_it() {
    let engine = serving(&["mock"]);
    let config = |root: &str| {
        format!(
            "root_path = '{root}'\npass_paths = ['/version']\n{}{RULE}{}",
            pool("p", &engine),
            keys(&["mock"])
        )
    };
    let gateway = Gateway::with(&config("/team/llm"));
    let post = |path: &str, key| gateway.send("POST", path, &[key], &chat(json!({})).to_string());
    for (path, key) in [("/team/llm/v1/chat/completions?a=%20", KEY_A), ("/v1/chat/completions?a=%20", KEY_B)]
    {
        let record = gateway.record(&post(path, key));
        assert_eq!([&record["path"], &record["outcome"]], [CHAT, "ok"]);
        let received = engine.received().pop().unwrap();
        assert_eq!((received.path(), &received.json()["top_k"]), ("/v1/chat/completions?a=%20", &json!(5)));
    }
    for path in ["/v1/models", "/v1/models/mock", "/version", "/health"] {
        assert_eq!(gateway.send("GET", &format!("/team/llm{path}"), &[KEY_B], "").status, 200, "{path}");
    }
    for prefix in ["/team", "/team/llm/", "/team/LLM", "/team/%6clm", "/team/llmx", "/team/llm/team/llm"] {
        assert_eq!(post(&format!("{prefix}{CHAT}"), KEY_B).status, 404, "{prefix}");
    }
    assert_eq!(post("/team/llm/v1/chat/completions", ("x-api-key", "wrong")).status, 401);

    // This prefix also begins the paths of the routes themselves.
    reload(&gateway, &config("/v1"));
    let statuses = ["/v1", "", "/team/llm"].map(|prefix| post(&format!("{prefix}{CHAT}"), KEY_A).status);
    assert_eq!(statuses, [200, 200, 404]);
}

#[test]
fn a_redirect_leads_back_under_the_prefix_that_the_client_used() {
    let engine = Scripted::vllm(|_, socket| {
        write!(socket, "HTTP/1.1 307 \r\nlocation: http://engine.test/docs\r\ncontent-length: 0\r\n\r\n")
            .ok();
    });
    let gateway =
        Gateway::with(&format!("root_path = '/llm'\npass_paths = ['/docs/']\n{}", pool("p", &engine)));
    for (path, location) in [("/llm/docs/", "location: /llm/docs\r\n"), ("/docs/", "location: /docs\r\n")] {
        let head = post_bytes(&gateway, path, &[], b"").head;
        assert!(head.contains(location), "{head}");
    }
}

#[test]
fn explain_takes_a_path_with_the_prefix() {
    let (config, body) = (format!("root_path = '/llm'\n{RULE}"), chat(json!({})).to_string());
    let files = [("a.toml", config.as_bytes()), ("body.json", body.as_bytes())];
    let (status, said) =
        run("explain --config a.toml --json --path /llm/v1/chat/completions body.json", &files);
    let record: Value = serde_json::from_str(&said).unwrap();
    assert_eq!((status, &record["path"], &record["params"]["top_k"]["sent"]), (0, &json!(CHAT), &json!(5)));
}
