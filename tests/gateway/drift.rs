//! The drift watch: what the gateway notices about its backends over time.

mod counters;
mod hidden_defaults;
mod replies;
mod settings;
mod traces;
mod weights;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::*;

const OFTEN: &str = "check_every = '100ms'\n";

/// A backend whose routes answer what the test last said, and 404 otherwise.
struct Puppet {
    url: String,
    routes: Arc<Mutex<BTreeMap<String, (u16, String)>>>,
    looks: Arc<AtomicUsize>,
    chats: Arc<AtomicUsize>,
}

impl Puppet {
    fn new(owner: &str) -> Self {
        let (routes, looks) = (Arc::<Mutex<BTreeMap<String, (u16, String)>>>::default(), Arc::default());
        let (answers, counted): (_, Arc<AtomicUsize>) = (routes.clone(), Arc::clone(&looks));
        let chats = Arc::<AtomicUsize>::default();
        let counted_chats = chats.clone();
        let backend = Scripted::new(move |request, socket| {
            counted_chats.fetch_add(usize::from(request.path() == CHAT), Ordering::SeqCst);
            counted.fetch_add(usize::from(request.path() == "/v1/models"), Ordering::SeqCst);
            let known = answers.lock().unwrap().get(request.path()).cloned();
            let (status, body) = known.unwrap_or((404, "{}".into()));
            answer(socket, status, &body);
        });
        let puppet = Self { url: backend.url, routes, looks, chats };
        puppet.set("/v1/models", 200, VLLM_MODELS.replace("vllm", owner));
        puppet.set("/version", 200, r#"{"version":"0.35.0"}"#);
        puppet.set("/v1/messages", 400, "{}");
        puppet
    }

    fn set(&self, path: &str, status: u16, body: impl ToString) {
        self.routes.lock().unwrap().insert(path.into(), (status, body.to_string()));
    }

    /// Returns once the gateway has had a whole look at the change.
    fn show(&self, path: &str, status: u16, body: impl ToString) {
        self.set(path, status, body);
        let before = self.looks.load(Ordering::SeqCst);
        eventually(|| (self.looks.load(Ordering::SeqCst) >= before + 2).then_some(()));
    }

    fn reply_with(&self, prompt: u64, cached: Option<u64>) {
        let details = cached.map(|cached| json!({"cached_tokens": cached}));
        let usage =
            json!({"prompt_tokens": prompt, "completion_tokens": 1, "prompt_tokens_details": details});
        let choice = json!({"index": 0, "message": {"content": "Hi"}, "finish_reason": "stop"});
        self.set(CHAT, 200, json!({"choices": [choice], "usage": usage}));
    }
}

fn watching(backends: &[&str], config: &str) -> Gateway {
    Gateway::before(backends, &format!("{OFTEN}{config}"))
}

fn restart(mock: Mock, args: &[&str]) -> Mock {
    let url = mock.url.clone();
    drop(mock);
    Mock::at(&url, args)
}

/// Waits for a finding whose message has `words`.
#[track_caller]
fn raised(gateway: &Gateway, code: &str, words: &str) -> Value {
    eventually(|| {
        gateway.finding(code).filter(|finding| finding["message"].as_str().unwrap().contains(words))
    })
}

#[track_caller]
fn cleared(gateway: &Gateway, code: &str) {
    eventually(|| gateway.finding(code).is_none().then_some(()));
}

/// The backends for which a finding stands.
fn named(gateway: &Gateway, code: &str) -> Vec<String> {
    let all = gateway.get("/api/findings").json();
    let own = all.as_array().unwrap().iter().filter(|finding| finding["code"] == code);
    own.map(|finding| finding["backend"].as_str().unwrap().to_owned()).collect()
}

/// What `/api/state` says of the first backend.
fn state(gateway: &Gateway) -> Value {
    gateway.get("/api/state").json()["backends"][0].clone()
}

/// Adds `more` to the file, and reloads it.
fn reload(gateway: &Gateway, more: &str) {
    let path = gateway.process.dir.path().join("gateway.toml");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + more).unwrap();
    assert_eq!(send("POST", &format!("{}/api/reload", gateway.admin), &[], "").status, 200);
}

fn prompt(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1})
}
