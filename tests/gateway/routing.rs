//! Which backend gets a request.

mod load;
pub mod queue;
mod teams;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;

fn backend(gateway: &Gateway, reply: &Reply) -> Value {
    assert_eq!(reply.status, 200, "{}", reply.text);
    gateway.record(reply)["backend"].clone()
}

#[test]
fn forty_conversations_behind_one_system_prompt_spread_and_return() {
    let mocks = [Mock::start(&[]), Mock::start(&[])];
    let gateway = Gateway::before(&[&mocks[0].url, &mocks[1].url], "");
    let turn = |conversation: usize, turns: usize| {
        let said = (0..2 * turns - 1).map(|n| json!({"role": if n % 2 == 0 { "user" } else { "assistant" }, "content": format!("{conversation}: {n}")}));
        let messages: Vec<_> = [json!({"role": "system", "content": "Be brief. ".repeat(800)})]
            .into_iter()
            .chain(said)
            .collect();
        gateway.record(&gateway.chat(json!({"messages": messages, "stream": conversation.is_multiple_of(3)})))
    };
    let first: Vec<_> = (0..40).map(|conversation| turn(conversation, 1)["backend"].clone()).collect();
    assert!(mocks.iter().all(|mock| mock.log().len() >= 18));
    for conversation in (0..40).rev() {
        let second = turn(conversation, 2);
        assert_eq!(
            (&second["backend"], &second["route"]["reason"]),
            (&first[conversation], &json!("prefix"))
        );
    }
}

#[test]
fn a_backend_flag_alone_works_however_the_url_is_typed() {
    let mocks = ["a", "b", "c"].map(|model| Mock::start(&["--model", model]));
    let typed =
        [format!("{}/", mocks[0].url), format!("{}/v1", mocks[1].url), mocks[2].url.replace("http://", "")];
    let gateway = Gateway::start(
        &typed.iter().flat_map(|url| ["--backend", url]).collect::<Vec<_>>(),
        TempDir::new().unwrap(),
    );
    for (model, mock) in ["a", "b", "c"].into_iter().zip(&mocks) {
        assert_eq!(backend(&gateway, &gateway.chat(json!({"model": model}))), mock.url);
    }
    let listed = gateway.send("GET", "/v1/models", &[], "").json();
    assert!(listed["data"].as_array().unwrap().iter().map(|model| &model["id"]).eq(["a", "b", "c"]));
}

#[test]
fn a_request_never_goes_to_a_backend_of_another_model() {
    let mocks = ["a", "b"].map(|model| Mock::start(&["--engine", "sglang", "--model", model]));
    let gateway = Gateway::before(&[&mocks[0].url, &mocks[1].url], "");
    assert!(gateway.chat(json!({"model": "c"})).text.contains("use a, b (got c)"));
    assert_eq!(gateway.chat(json!({"model": null})).status, 400);
    let [a, b] = mocks;
    drop(a);
    assert_eq!(gateway.chat(json!({"model": "a"})).status, 503);
    assert_eq!(b.log().len(), 0);
}

#[test]
fn another_name_does_not_escape_a_models_rules() {
    let mock = Mock::start(&["--engine", "sglang"]);
    let gateway = Gateway::before(&[&mock.url], "[models.mock]\nforce = { top_k = 3 }\n[models.'*']");
    assert_eq!(gateway.chat(json!({"model": "alias"})).status, 404);
    for model in [json!(null), json!(""), json!("mock:adapter")] {
        assert_eq!(
            gateway.record(&gateway.chat(json!({"model": model})))["params"]["top_k"]["sent"],
            3,
            "{model}"
        );
    }
}

#[test]
fn the_engines_own_name_does_not_escape_a_models_rules() {
    let mock = Mock::start(&[]);
    let gateway =
        Gateway::before(&[&mock.url], "[models.q]\nserved_as = 'mock'\nforce = { top_k = 3 }\n[models.'*']");
    let refused = gateway.chat(json!({"model": "mock"}));
    assert!(refused.status == 404 && refused.text.contains("use q"), "{}", refused.text);
    assert!(!gateway.send("GET", "/v1/models", &[], "").text.contains("mock"));
}

#[test]
fn a_browsers_preflight_is_the_engines_to_answer() {
    let backend = crate::scripted::Scripted::vllm(|_, socket| crate::scripted::answer(socket, 200, "{}"));
    let gateway = Gateway::before(&[&backend.url], "");
    assert_eq!(
        [gateway.send("OPTIONS", CHAT, &[], "").status, gateway.send("PUT", CHAT, &[], "").status],
        [200, 405]
    );
}

#[test]
fn a_request_goes_to_a_backend_that_can_honour_it() {
    let (vllm, sglang) = (Mock::start(&[]), Mock::start(&["--engine", "sglang"]));
    let gateway = Gateway::before(
        &[&vllm.url, &sglang.url],
        "[models.mock]\n[models.seeded]\nserved_as = 'mock'\nforce = { seed = 1 }",
    );
    for n in 0..10 {
        let said = json!([{"role": "user", "content": n.to_string()}]);
        assert_eq!(backend(&gateway, &gateway.chat(json!({"messages": said, "bad_words": ["a"]}))), vllm.url);
        assert_eq!(backend(&gateway, &gateway.chat(json!({"messages": said, "temperature": 3}))), sglang.url);
        assert_eq!(
            backend(&gateway, &gateway.post("/v1/responses", &json!({"model": "seeded", "input": said}))),
            vllm.url
        );
    }
    let refused = gateway.post("/v1/messages", &chat(json!({"model": "seeded"})));
    assert_eq!((refused.status, &refused.json()["error"]["code"]), (400, &json!("undeliverable")));
    drop(vllm);
    assert_eq!(gateway.post("/v1/responses", &json!({"model": "seeded", "input": "Hi"})).status, 503);
}

#[test]
fn a_stored_response_is_followed_to_its_backend() {
    let mocks = [(); 3].map(|()| Mock::start(&["--engine", "sglang"]));
    let gateway = Gateway::before(&mocks.each_ref().map(|mock| &*mock.url), "");
    for n in 0..12 {
        let first = gateway
            .post("/v1/responses", &json!({"model": "mock", "input": format!("a{n}"), "stream": n % 2 == 0}));
        let id: String = first.text[first.text.find("resp_").unwrap()..].split('"').next().unwrap().into();
        let next = gateway.post(
            "/v1/responses",
            &json!({"model": "mock", "input": format!("b{n}"), "previous_response_id": id}),
        );
        let read = gateway.send("GET", &format!("/v1/responses/{id}"), &[], "");
        assert_eq!(
            [backend(&gateway, &next), backend(&gateway, &read)],
            [backend(&gateway, &first), backend(&gateway, &first)]
        );
    }
    assert_eq!(gateway.send("GET", "/v1/responses/resp_unknown", &[], "").status, 404);
}
