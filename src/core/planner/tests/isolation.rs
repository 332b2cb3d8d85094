//! What keeps keys apart inside an engine.

use std::collections::BTreeSet;

use serde_json::{Value as Tree, json};

use super::*;
use crate::core::sampling::{CacheIsolation, Isolation, PriorityRecord, WarningCode};

const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const KEYS: &str = "anonymous = true
pass_headers = ['x-vllm-priority', 'x-override-priority', 'x-override-rid']
pass_paths = ['/invocations', '/abort_request', '/v1/decisions', '/open_session', '/close_session']
keys.a = { secrets = ['env:a'], priority = 5 }
keys.b = { secrets = ['env:b'], priority = -3 }
keys.c = { secrets = ['env:c'], cache = 'g' }
keys.d = { secrets = ['env:d'], cache = 'g' }
";

/// A request. An empty `key` is an anonymous caller.
#[derive(Clone, Copy)]
struct Ask<'a> {
    config: &'a str,
    engine: &'a str,
    key: &'a str,
    path: &'a str,
    headers: &'a [(&'a str, &'a str)],
    nonce: u64,
}

struct Sent {
    body: Tree,
    plan: RoutePlan,
    sampling: Arc<SamplingPlan>,
}

const ASK: Ask = Ask { config: KEYS, engine: "vllm", key: "a", path: CHAT, headers: &[], nonce: 0 };

impl Ask<'_> {
    fn try_send(self, text: &str) -> Result<Sent, Failure> {
        let config = Arc::new(parse(&format!("{}\n{POOLS}", self.config)).unwrap());
        let key = [("x-api-key", self.key)].into_iter().filter(|(_, key)| !key.is_empty());
        let headers = key.chain(self.headers.iter().copied());
        let head = headers.fold(Request::post(self.path), |head, (name, value)| head.header(name, value));
        let head = head.body(()).unwrap().into_parts().0;
        let endpoint = find_endpoint(&config, &head.method, self.path).unwrap();
        let request =
            ParsedRequest::parse(head, endpoint, Credentials::InHeaders, text.to_owned().into()).unwrap();
        let fleet =
            Arc::new(FleetView::new(ActiveConfig::new(config), [backend("p1", self.engine, "m", UP)]));
        let inputs = PlanInputs {
            digest: &|bytes| format!("{bytes:x?}"),
            stored_on: None,
            nonce: self.nonce,
            ..PlanInputs::default()
        };
        let plan = plan(&fleet, &request, inputs).map_err(|rejection| rejection.failure)?;
        let sampling =
            plan.select(Constraints::default()).ok_or_else(|| plan.rejection(&request).failure)?.sampling;
        let bytes = request.edited(&sampling).map_or(request.bytes().clone(), |edited| edited.joined());
        Ok(Sent { body: serde_json::from_slice(&bytes).unwrap_or_default(), plan, sampling })
    }

    fn send(self, body: Tree) -> Sent {
        self.try_send(&body.to_string()).unwrap()
    }

    fn refusal(self, text: &str) -> Cause {
        self.try_send(text).err().unwrap().cause
    }
}

impl Sent {
    fn isolation(&self) -> &Isolation {
        self.sampling.isolation.as_ref().unwrap()
    }

    fn cache(&self) -> Option<CacheIsolation> {
        self.isolation().cache.as_ref().map(|cache| cache.isolation)
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.isolation().headers.iter().rfind(|(own, _)| own == name)?.1.as_deref()
    }

    fn is_told_of(&self, field: &str) -> bool {
        self.sampling
            .warnings
            .iter()
            .any(|warning| warning.code == WarningCode::Replaced && warning.field == field)
    }
}

fn prompt() -> Tree {
    json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
}

#[test]
fn without_keys_the_body_is_the_clients_own() {
    let body = json!({"input": "Hi", "priority": -9, "cache_salt": "s", "request_id": "r", "previous_response_id": "x"});
    let sent = Ask { config: "", path: RESPONSES, ..ASK }.send(body.clone());
    assert!(sent.body == body && sent.sampling.isolation.is_none());
}

#[test]
fn each_route_is_salted_switched_off_or_said_to_be_shared() {
    use CacheIsolation::{ReuseOff, Salted, Unsalted};
    let common = "/v1/chat/completions /v1/completions /v1/responses /v1/messages";
    let pooling = "/v1/embeddings /v2/embed /rerank /v1/score /classify";
    for (engine, paths, expected, field) in [
        ("vllm", common, Salted, "cache_salt"),
        ("vllm", pooling, Salted, "cache_salt"),
        ("vllm", "/inference/v1/generate /invocations", Salted, "cache_salt"),
        ("vllm", "/v1/decisions", Unsalted, ""),
        ("vllm@0.28", "/v1/responses /v1/embeddings", Unsalted, "cache_salt"),
        ("sglang", common, Salted, "cache_salt"),
        ("sglang", "/generate", Salted, "cache_salt"),
        ("sglang", pooling, Unsalted, ""),
        ("sglang@0.5.15", "/generate", Salted, "extra_key"),
        ("sglang+rust", "/v1/completions /v1/messages", Unsalted, "cache_salt"),
        ("sglang+unsalted_cache", common, Unsalted, "cache_salt"),
        (
            "llama_cpp",
            "/v1/chat/completions /v1/completions /v1/responses /completion",
            ReuseOff,
            "cache_prompt",
        ),
        ("llama_cpp", "/v1/messages /v1/embeddings", Unsalted, ""),
        ("openai", common, Unsalted, ""),
    ] {
        for path in paths.split(' ') {
            let sent = Ask { engine, path, key: "c", ..ASK }.send(prompt());
            let added = ["cache_salt", "extra_key", "cache_prompt"]
                .into_iter()
                .find(|name| sent.body.get(name).is_some());
            assert_eq!((sent.cache(), added.unwrap_or_default()), (Some(expected), field), "{engine} {path}");
        }
    }
    assert_eq!(Ask { path: "/tokenize", ..ASK }.send(prompt()).body, prompt());
}

#[test]
fn the_salt_and_the_fingerprint_follow_the_cache_and_the_prompts_digest_does_not() {
    let sent = ["a", "b", "c", "d", ""].map(|key| Ask { key, ..ASK }.send(prompt()));
    let salts = BTreeSet::from_iter(sent.iter().map(|sent| sent.body["cache_salt"].as_str().unwrap()));
    let blocks =
        BTreeSet::from_iter(sent.iter().map(|sent| sent.plan.fingerprint.to_blocks().next().unwrap()));
    assert_eq!((salts.len(), blocks.len()), (4, 4));
    assert!(sent[2].body == sent[3].body && sent[2].plan.fingerprint == sent[3].plan.fingerprint);
    let without_keys = Ask { config: "", ..ASK }.send(prompt());
    assert!(
        sent.iter().all(|sent| sent.plan.summary.prompt_digest == without_keys.plan.summary.prompt_digest)
    );
}

#[test]
fn no_salt_that_a_client_sends_reaches_another_cache() {
    let of_a = ASK.send(json!({})).body["cache_salt"].clone();
    for (key, path) in [("b", CHAT), ("", CHAT), ("b", "/invocations"), ("b", "/v1/decisions")] {
        for salt in [of_a.clone(), json!(""), json!(null), json!([])] {
            let sent = Ask { key, path, ..ASK }.send(json!({"cache_salt": salt})).body;
            assert!(
                sent["cache_salt"].as_str().unwrap().len() == 32 && sent["cache_salt"] != of_a,
                "{path} {salt}"
            );
        }
    }
    let batch =
        Ask { engine: "sglang", path: "/generate", ..ASK }.send(json!({"cache_salt": ["", "x"]})).body;
    assert_eq!(batch["cache_salt"], json!([of_a, ASK.send(json!({"cache_salt": "x"})).body["cache_salt"]]));
    assert_ne!(batch["cache_salt"][1], of_a);
    assert_eq!(ASK.refusal(r#"{"cache_salt": 5}"#), Cause::InvalidValue);
    assert_eq!(ASK.refusal(&json!({"cache_salt": "x".repeat(1 << 17)}).to_string()), Cause::InvalidValue);
}

#[test]
fn isolated_arms_divide_each_keys_cache() {
    let arms = "[experiments.e]\nunit = ['body:user']\nisolate_cache = true\narms.x.force.top_k = 1\narms.y.force.top_k = 2";
    let config = &format!("{KEYS}{arms}");
    let mut salts = BTreeSet::new();
    for (key, user) in ["a", "b"].into_iter().flat_map(|key| (0..16).map(move |user| (key, user))) {
        let sent = Ask { config, key, ..ASK }.send(json!({"model": "m", "user": user.to_string()}));
        assert_eq!(sent.sampling.edited.iter().filter(|path| *path == "cache_salt").count(), 1);
        salts.insert(sent.body["cache_salt"].to_string());
    }
    assert_eq!(salts.len(), 4);
}

#[test]
fn without_keys_an_isolated_arm_is_salted_in_the_field_that_the_engine_reads() {
    let config = "[experiments.e]\nunit = ['body:user']\nisolate_cache = true\narms.x.force.top_k = 1\narms.y.force.top_k = 2";
    for (engine, field) in [("sglang", "cache_salt"), ("sglang@0.5.15", "extra_key")] {
        let ask = Ask { config, engine, path: "/generate", ..ASK };
        let sent = (0..16).map(|user| ask.send(json!({"model": "m", "user": user.to_string()})));
        let salts = BTreeSet::from_iter(sent.map(|sent| sent.body[field].as_str().unwrap().to_owned()));
        assert_eq!(salts.len(), 2, "{engine}");
    }
}

#[test]
fn a_media_id_names_nothing_in_another_cache() {
    let part = json!({"type": "image_url", "image_url": null, "uuid": "cat"});
    let item = json!({"role": "user", "content": [{"type": "text", "text": "Hi"}, part]});
    for (engine, path, body, pointer) in [
        ("vllm", CHAT, json!({"messages": [item]}), "/messages/0/content/1/uuid"),
        ("vllm", "/invocations", json!({"messages": [[item]]}), "/messages/0/0/content/1/uuid"),
        ("vllm", RESPONSES, json!({"input": [item]}), "/input/0/content/1/uuid"),
        ("vllm", RESPONSES, json!({"input": [{"output": [part]}]}), "/input/0/output/0/uuid"),
        ("vllm", "/v1/embeddings", json!({"messages": [item]}), "/messages/0/content/1/uuid"),
        ("vllm", "/classify", json!({"messages": [item]}), "/messages/0/content/1/uuid"),
        ("vllm", "/rerank", json!({"query": item}), "/query/content/1/uuid"),
        ("vllm", "/v1/score", json!({"text_2": [item]}), "/text_2/0/content/1/uuid"),
        ("vllm", "/inference/v1/generate", json!({"content_parts": [part]}), "/content_parts/0/uuid"),
        (
            "vllm",
            "/inference/v1/generate",
            json!({"features": {"mm_hashes": {"image": ["cat"]}}}),
            "/features/mm_hashes/image/0",
        ),
        ("sglang@0.5.15", "/generate", json!({"mm_hashes": ["cat"]}), "/mm_hashes/0"),
    ] {
        let ask = Ask { engine, path, ..ASK };
        let id = |ask: Ask, body: &Tree| ask.send(body.clone()).body.pointer(pointer).unwrap().clone();
        let ids = ["a", "b", "c", "d", ""].map(|key| id(Ask { key, ..ask }, &body));
        let distinct = BTreeSet::from_iter(ids.iter().map(|id| id.as_str().unwrap()));
        assert!(distinct.len() == 4 && ids[2] == ids[3], "{path} {ids:?}");
        assert!(distinct.iter().all(|id| id.ends_with("-cat")), "{path} {ids:?}");

        let mut as_shown = body.clone();
        *as_shown.pointer_mut(pointer).unwrap() = ids[0].clone();
        assert_eq!(id(ask, &as_shown), ids[0]);
        assert_ne!(id(Ask { key: "b", ..ask }, &as_shown), ids[0]);
        for keys in ["", "keys.a.secrets = ['env:a']"] {
            let config = &format!("pass_paths = ['/invocations']\n{keys}");
            assert_eq!(id(Ask { config, ..ask }, &body), "cat");
        }
    }
}

#[test]
fn every_media_id_is_found_or_refused_and_other_data_stays() {
    let chat = |parts: &str| format!(r#"{{"messages": [{{"role": "user", "content": [{parts}]}}]}}"#);
    let sent = ASK.try_send(&chat(r#"{"uuid": null, "uui\u0064": ""}"#)).unwrap();
    assert_eq!(sent.body["messages"][0]["content"][0]["uuid"].as_str().unwrap().len(), 17);
    assert!(sent.sampling.edited.iter().any(|path| path == "messages.content.uuid"));
    for parts in [r#"{"uuid": 7}"#, r#"{"uuid": 7, "uuid": null}"#, &[r#"{"uuid": "x"}"#; 4097].join(",")] {
        assert_eq!(ASK.refusal(&chat(parts)), Cause::InvalidValue);
    }
    let data = json!([{"role": "user", "uuid": "u", "content": [{"input": {"content": [{"uuid": "u"}]}}]}]);
    assert_eq!(ASK.send(json!({"messages": data})).body["messages"], data);
}

#[test]
fn a_session_is_reached_only_by_the_key_that_opened_it() {
    let sglang = Ask { engine: "sglang", path: "/open_session", ..ASK };
    let opened = |ask: Ask, body| ask.send(body).body["session_id"].as_str().unwrap().to_owned();
    let (named, unnamed) = (opened(sglang, json!({"session_id": "s"})), opened(sglang, json!({})));
    assert_ne!(unnamed, opened(Ask { nonce: 1, ..sglang }, json!({"session_id": null})));
    for (given, id) in [("s", &named), (named.as_str(), &named), (unnamed.as_str(), &unnamed)] {
        for key in ["a", "b", ""] {
            let turn =
                Ask { key, path: "/generate", ..sglang }.send(json!({"session_params": {"id": given}}));
            let close = Ask { key, path: "/close_session", ..sglang }.send(json!({"session_id": given}));
            let reaches =
                [&turn.body["session_params"]["id"], &close.body["session_id"]].map(|sent| sent == id);
            assert_eq!(reaches, [key == "a"; 2], "{key} {given}");
        }
    }
}

#[test]
fn json_that_only_the_engine_could_read_does_not_pass_between_keys() {
    let passed = Ask { path: "/invocations", ..ASK };
    for text in [r#" {"priority": -999, "x": NaN}"#, "\u{feff}{}", "\0{\0}"] {
        assert_eq!(passed.refusal(text), Cause::MalformedBody, "{text}");
        assert!(Ask { config: "pass_paths = ['/invocations']", ..passed }.try_send(text).is_ok());
    }
    for text in ["", "plain text", "[1]"] {
        assert!(passed.try_send(text).is_ok(), "{text}");
    }
}

#[test]
fn reuse_is_off_whatever_the_client_says_unless_all_callers_share_one_cache() {
    let llama = Ask { engine: "llama_cpp", path: RESPONSES, ..ASK };
    let body = json!({"input": "Hi", "cache_prompt": true, "extra_params": {"cache_prompt": true}});
    let sent = llama.send(body.clone());
    assert_eq!([&sent.body["cache_prompt"], &sent.body["extra_params"]["cache_prompt"]], [false, false]);
    assert!(sent.is_told_of("cache_prompt"));
    assert_ne!(sent.plan.fingerprint, Ask { nonce: 1, ..llama }.send(body.clone()).plan.fingerprint);

    let trusting =
        "keys.a = { secrets = ['env:a'], cache = 'g' }\nkeys.b = { secrets = ['env:b'], cache = 'g' }";
    let sent = Ask { config: trusting, ..llama }.send(body.clone());
    assert_eq!((sent.cache(), sent.body), (None, body));
}

#[test]
fn the_engine_gets_the_keys_priority_in_its_own_order_or_a_later_one() {
    let low_first = "sglang+priority+low_priority_first";
    for (engine, key, asked, expected, is_told) in [
        ("vllm", "a", json!(null), json!(-5), false),
        ("vllm", "b", json!(null), json!(3), false),
        ("vllm", "c", json!(null), json!(null), false),
        ("vllm", "a", json!(7), json!(7), false),
        ("vllm", "a", json!(1e30), json!(i32::MAX), false),
        ("vllm", "a", json!(-999), json!(-5), true),
        ("vllm", "a", json!(" -999"), json!(-5), true),
        ("vllm", "a", json!("-9_99"), json!(-5), true),
        ("vllm", "", json!(-1), json!(0), true),
        ("sglang+priority", "a", json!(null), json!(5), false),
        ("sglang+priority", "c", json!(null), json!(0), false),
        ("sglang+priority", "a", json!(2), json!(2), false),
        ("sglang+priority", "b", json!(999), json!(-3), true),
        (low_first, "a", json!(-999), json!(-5), true),
        ("sglang", "a", json!(null), json!(null), false),
        ("sglang", "a", json!(999), json!(null), true),
        ("openai", "a", json!(-999), json!(null), false),
    ] {
        let body = if asked.is_null() { json!({}) } else { json!({"priority": asked}) };
        let sent = Ask { engine, key, ..ASK }.send(body);
        assert_eq!(
            (&sent.body["priority"], sent.is_told_of("priority")),
            (&expected, is_told),
            "{engine} {key} {asked}"
        );
    }
    let unheard = Ask { engine: "sglang+priority", path: RESPONSES, ..ASK }.send(json!({"priority": 2}));
    assert!(unheard.is_told_of("priority") && unheard.isolation().priority.unwrap().sent.is_none());
    let twice = ASK.try_send(r#"{"priority": -999, "priority": null}"#).unwrap();
    assert_eq!(twice.body["priority"], -5);
    for path in ["/v1/embeddings", "/invocations"] {
        assert_eq!(Ask { path, key: "b", ..ASK }.send(json!({})).body["priority"], 3, "{path}");
    }
}

#[test]
fn a_header_cannot_raise_the_priority_and_carries_it_where_the_body_cannot() {
    let sent = Ask { headers: &[("x-vllm-priority", "-999")], ..ASK }.send(json!({"priority": 9}));
    assert_eq!((sent.header("x-vllm-priority"), &sent.body["priority"]), (Some("-5"), &json!(-5)));
    assert_eq!(
        sent.isolation().priority,
        Some(PriorityRecord { key: 5, requested: Some(-999), sent: Some(-5) })
    );
    let sent = Ask { path: MESSAGES, ..ASK }.send(prompt());
    assert_eq!((sent.header("x-vllm-priority"), sent.body.get("priority")), (Some("-5"), None));
    let sent = Ask { engine: "sglang", headers: &[("x-override-priority", "9")], ..ASK }.send(prompt());
    assert_eq!(sent.isolation().headers, [("x-override-priority".to_owned(), None)]);
}

#[test]
fn a_clients_id_cannot_begin_the_id_of_another_keys_request() {
    let sglang = Ask { engine: "sglang", headers: &[("x-override-rid", "")], ..ASK };
    let [a, b] = ["a", "b"].map(|key| Ask { key, ..sglang }.send(json!({"rid": ""})));
    let prefix = a.body["rid"].as_str().unwrap();
    assert!(prefix.len() == 17 && prefix.ends_with('-') && b.body["rid"] != prefix);
    assert_eq!(a.header("x-override-rid"), Some(prefix));
    for path in ["/generate", "/abort_request"] {
        // The second id is as a reply shows it.
        let sent = Ask { path, ..sglang }.send(json!({"rid": ["x", format!("{prefix}y")]}));
        assert_eq!(sent.body["rid"], json!([format!("{prefix}x"), format!("{prefix}y")]));
    }
    for (engine, expected) in [("vllm", None), ("vllm@0.11.2", Some(format!("{prefix}x")))] {
        let sent = Ask { engine, headers: &[("x-request-id", "x")], ..ASK }.send(prompt());
        assert_eq!(sent.header("x-request-id"), expected.as_deref());
    }
}

#[test]
fn a_response_is_named_only_by_its_key() {
    let id = ResponseId::new(&parse("").unwrap(), Some("a"), BackendId::of("p1"), b"1").to_string();
    let next = json!({"previous_response_id": id}).to_string();
    for path in [RESPONSES, "/invocations", &format!("{RESPONSES}/{id}/cancel")] {
        assert_eq!(Ask { path, ..ASK }.try_send(&next).unwrap().plan.stored_on, Some(BackendId::of("p1")));
        for key in ["b", ""] {
            assert_eq!(Ask { path, key, ..ASK }.refusal(&next), Cause::UnknownResponse, "{path} {key}");
        }
    }
    let of_b = Ask { path: RESPONSES, key: "b", ..ASK };
    let hidden = format!(r#"{{"previous_response_id": "{id}", "previous_response_id": null}}"#);
    assert_eq!(of_b.refusal(&hidden), Cause::InvalidValue);
    assert_eq!(of_b.refusal(&json!({"previous_response_id": [id]}).to_string()), Cause::InvalidValue);
    for engine in ["vllm", "sglang", "openai"] {
        let sent = Ask { engine, ..of_b }.send(json!({"request_id": id}));
        assert!(
            sent.isolation().names_response
                && sent.body["request_id"] != *id
                && sent.is_told_of("request_id")
        );
    }
    for body in [r#"{"conversation": "c"}"#, r#"{"input": [{"type": "item_reference", "id": "msg_1"}]}"#] {
        assert_eq!(Ask { engine: "openai", ..of_b }.refusal(body), Cause::Undeliverable);
    }
}

#[test]
fn a_backend_that_cannot_keep_caches_apart_is_a_finding() {
    for (config, engine, expected) in [
        (KEYS, "vllm", None),
        (KEYS, "sglang", None),
        (KEYS, "llama_cpp", Some("apart on /v1/messages, so")),
        (KEYS, "sglang+rust", Some("apart on /v1/completions, /v1/messages, so")),
        ("keys.a.secrets = ['env:a']", "llama_cpp", None),
        ("", "llama_cpp", None),
    ] {
        let config = parse(&format!("{config}\n{POOLS}")).unwrap();
        let updates =
            backend("p1", engine, "m", UP).info.unwrap().findings(&config, "p", &[], &BTreeSet::new());
        let is_it = |(code, _): &(_, _)| *code == crate::core::record::FindingCode::CacheShared;
        let message = updates.into_iter().find(is_it).unwrap().1;
        assert_eq!(message.is_some(), expected.is_some(), "{engine}");
        assert!(message.unwrap_or_default().contains(expected.unwrap_or_default()), "{engine}");
    }
}
