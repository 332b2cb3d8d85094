//! Without keys, a page may read the gateway's own replies just where it may read the engine's.

use std::sync::{Arc, Mutex};

use super::*;

const FRIEND: &str = "https://friend.test";
const STRANGER: &str = "https://stranger.test";
const ALLOW_ORIGIN: &str = "access-control-allow-origin";

/// An engine that allows one origin or `*`, as Starlette does.
struct Engine {
    scripted: Scripted,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    allowed: &'static str,
    /// Only a preflight and a client's request get past its check of the key.
    needs_key: bool,
    is_failing: bool,
    /// How often the gateway has asked about an origin.
    asked: usize,
}

impl Engine {
    fn allowing(allowed: &'static str) -> Self {
        let state = Arc::new(Mutex::new(State { allowed, ..State::default() }));
        let shared = state.clone();
        let scripted = Scripted::new(move |request, socket| {
            let mut state = shared.lock().unwrap();
            if state.is_failing {
                return answer(socket, 500, "{}");
            }
            let Some(origin) = request.head.lines().find_map(|line| line.strip_prefix("origin: ")) else {
                return look_like_vllm(request, socket);
            };
            state.asked += usize::from(!request.is_clients());
            if state.needs_key && !request.is_clients() && !request.head.starts_with("OPTIONS") {
                return answer(socket, 401, "{}");
            }
            let mut head =
                "HTTP/1.1 200 \r\nconnection: close\r\naccess-control-allow-credentials: true\r\n".to_owned();
            if [origin, "*"].contains(&state.allowed) {
                head += &format!("{ALLOW_ORIGIN}: {}\r\n", state.allowed);
            }
            write!(socket, "{head}content-length: {}\r\n\r\n{WHOLE}", WHOLE.len()).ok();
        });
        Self { scripted, state }
    }

    /// The gateway lets every page through, so that the engine's policy alone decides what it may read.
    fn config(&self) -> String {
        format!("origins = ['*']\n{}", pool("p", &self.scripted))
    }
}

fn list(gateway: &Gateway, origin: &str) -> Reply {
    gateway.send("GET", "/v1/models", &[("origin", origin)], "")
}

fn post(gateway: &Gateway, origin: &str, fields: Value) -> Reply {
    gateway.send("POST", CHAT, &[("origin", origin)], &chat(fields).to_string())
}

#[test]
fn the_gateways_own_replies_follow_the_engines_policy_and_a_change_of_it() {
    let engine = Engine::allowing(FRIEND);
    let config = engine.config();
    let gateway = Gateway::with(&config);
    for (origin, allowed, credentials) in [(FRIEND, FRIEND, "true"), (STRANGER, "", "")] {
        let get = |path| gateway.send("GET", path, &[("origin", origin)], "");
        let replies = [list(&gateway, origin), get("/absent"), post(&gateway, origin, json!({"top_p": 9}))];
        for (reply, status) in replies.iter().zip([200, 404, 400]) {
            let headers =
                [ALLOW_ORIGIN, "access-control-allow-credentials", "vary"].map(|name| reply.header(name));
            assert_eq!((reply.status, headers), (status, [allowed, credentials, "Origin"]));
        }
    }
    assert!(engine.state.lock().unwrap().asked < 8, "the answers are kept");

    engine.state.lock().unwrap().allowed = STRANGER;
    reload(&gateway, &config);
    assert_eq!(
        [list(&gateway, FRIEND).header(ALLOW_ORIGIN), list(&gateway, STRANGER).header(ALLOW_ORIGIN)],
        ["", STRANGER]
    );
}

#[test]
fn one_pool_that_allows_a_page_is_enough_though_its_engine_wants_a_key() {
    let (closed, open) = (Engine::allowing(""), Engine::allowing("*"));
    open.state.lock().unwrap().needs_key = true;
    let pools = pool("closed", &closed.scripted) + &pool("open", &open.scripted);
    let gateway = Gateway::with(&format!("anonymous = true\n{pools}{}", keys(&["mock"])));
    let refused = gateway.send("GET", "/v1/models", &[("origin", FRIEND), ("x-api-key", "wrong")], "");
    assert_eq!((refused.status, refused.header(ALLOW_ORIGIN)), (401, "*"));
    assert_eq!(gateway.send("GET", "/v1/models", &[KEY_A], "").header(ALLOW_ORIGIN), "");
}

#[test]
fn a_page_that_needs_a_key_passes_its_preflight_only_if_the_engine_allows_it() {
    let engine = Engine::allowing(FRIEND);
    let gateway =
        Gateway::with(&format!("anonymous = true\n{}{}", pool("p", &engine.scripted), keys(&["mock"])));
    for (origin, allowed) in [(FRIEND, FRIEND), (STRANGER, "")] {
        let reply = gateway.send(
            "OPTIONS",
            CHAT,
            &[("origin", origin), ("access-control-request-method", "POST")],
            "",
        );
        assert_eq!((reply.status, reply.header(ALLOW_ORIGIN)), (204, allowed));
    }
    assert_eq!(engine.scripted.received().len(), 0);
    let keyed = gateway.send("POST", CHAT, &[("origin", FRIEND), KEY_A], &chat(json!({})).to_string());
    assert_eq!([keyed.status, post(&gateway, FRIEND, json!({})).status], [200, 403]);
}

#[test]
fn a_page_that_has_chatted_can_read_that_no_backend_is_up() {
    let engine = Engine::allowing(FRIEND);
    let gateway = Gateway::with(&engine.config());
    assert_eq!(post(&gateway, FRIEND, json!({})).status, 200);
    engine.state.lock().unwrap().is_failing = true;
    eventually(|| (gateway.get("/readyz").status == 503).then_some(()));
    for (origin, allowed) in [(FRIEND, FRIEND), (STRANGER, "")] {
        let reply = post(&gateway, origin, json!({}));
        assert_eq!((reply.status, reply.header(ALLOW_ORIGIN)), (503, allowed));
    }
}

#[test]
fn only_so_many_origins_are_remembered() {
    let engine = Engine::allowing("*");
    let gateway = Gateway::with(&engine.config());
    let allowed =
        |index: usize| list(&gateway, &format!("https://{index}.test")).header(ALLOW_ORIGIN).to_owned();
    assert!((0..=256).all(|index| allowed(index) == "*"));
    engine.state.lock().unwrap().is_failing = true;
    assert_eq!([allowed(0), allowed(1), allowed(256)], ["", "*", "*"]);
}
