//! The list of models and one model's card, as both SDKs read them.

use super::*;

#[test]
fn a_card_is_served_for_just_the_names_that_the_caller_is_listed() {
    let engine = serving(&["org/small", "org/small:tuned", "large"]);
    let config = |alias: &str| {
        let models = format!("[models.'org/small']\n[models.'{alias}']\nserved_as = 'large'\n");
        pool("p", &engine) + &models + &keys(&["org/small"])
    };
    let gateway = Gateway::with(&config("big é"));
    let get = |id: &str, key| gateway.send("GET", &format!("/v1/models{id}"), &[key], "");
    let listed = get("", KEY_B).json();
    for (id, index) in
        [("/big%20%C3%A9", 0), ("/org/small", 1), ("/org%2Fsmall", 1), ("/org%2fsmall%3Atuned?a=b", 2)]
    {
        assert_eq!(get(id, KEY_B).json(), listed["data"][index], "{id}");
    }
    let reply = get("/org/small:tuned", KEY_A);
    assert_eq!([&reply.json()["id"], &gateway.record(&reply)["surface"]], ["org/small:tuned", "models"]);
    for (id, key) in
        [("/big%20%C3%A9", KEY_A), ("/large", KEY_B), ("/org/small:absent", KEY_B), ("/org/small/", KEY_B)]
    {
        let reply = get(id, key);
        assert_eq!((reply.status, &reply.json()["error"]["code"]), (404, &json!("unknown_model")), "{id}");
    }
    assert_eq!(
        [get("/", KEY_B).status, get("/%FF", KEY_B).status, get("/org/small", ("x-api-key", "wrong")).status],
        [404, 404, 401]
    );
    assert_eq!(gateway.send("DELETE", "/v1/models/org/small", &[KEY_B], "").status, 405);

    reload(&gateway, &config("huge"));
    assert_eq!([get("/huge", KEY_B).status, get("/big%20%C3%A9", KEY_B).status], [200, 404]);
    assert_eq!(engine.received().len(), 0);
}

#[test]
fn anthropics_sdk_finds_its_fields_and_the_requests_id() {
    let engine = serving(&["mock"]);
    let gateway = Gateway::before(&[&engine.url], "");
    let reply = gateway.send("GET", "/v1/models", &[], "");
    let list = reply.json();
    assert_eq!(json!([list["has_more"], list["first_id"], list["last_id"]]), json!([false, "mock", "mock"]));
    let card = &list["data"][0];
    assert_eq!(
        [&card["type"], &card["display_name"], &card["created_at"]],
        ["model", "mock", "1970-01-01T00:00:00Z"]
    );
    for reply in [reply, gateway.chat(json!({})), gateway.chat(json!({"top_p": 9}))] {
        assert_eq!(gateway.record(&reply)["id"], reply.header("request-id"));
    }
    assert_eq!(
        gateway.send("GET", "/v1/models", &[("x-request-id", "mine")], "").header("request-id"),
        "mine"
    );
}

#[test]
fn an_engine_that_hides_its_list_is_asked_for_a_card_but_for_no_other_route() {
    let engine = Scripted::new(|request, socket| match request.is_clients() {
        true => answer(socket, 200, r#"{"id":"mock"}"#),
        false => answer(socket, 401, "{}"),
    });
    let gateway = Gateway::before(&[&engine.url], &keys(&["mock"]));
    let get = |id: &str, key| gateway.send("GET", &format!("/v1/models/{id}"), &[key], "").status;
    assert_eq!([get("mock", KEY_A), get("other", KEY_A), get("..%2F..%2Fmetrics", KEY_B)], [200, 404, 404]);
    assert_eq!(engine.received().iter().map(Received::path).collect::<Vec<_>>(), ["/v1/models/mock"]);
}
