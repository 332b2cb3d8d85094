//! Backends that leave service with requests open, as operators see them.

use std::sync::Barrier;

use super::*;

/// Returns a backend whose streams give a token, and end once the test waits at the barrier too.
fn held_backend() -> (Scripted, Arc<Barrier>) {
    let barrier = Arc::new(Barrier::new(2));
    let held = barrier.clone();
    let backend = Scripted::vllm(move |_, socket| {
        stream(socket, &[TOKEN]);
        held.wait();
        [DONE, ""].iter().for_each(|piece| chunk(socket, piece));
    });
    (backend, barrier)
}

fn drain(gateway: &Gateway, method: &str, name: &str, headers: &[(&str, &str)]) -> Reply {
    let name = name.replace(':', "%3A").replace('/', "%2F");
    send(method, &format!("{}/api/backends/{name}/drain", gateway.admin), headers, "")
}

fn state_of(gateway: &Gateway, backend: &Scripted) -> Option<Value> {
    let state = gateway.get("/api/state").json();
    state["backends"].as_array().unwrap().iter().find(|it| it["backend"] == *backend.url).cloned()
}

#[test]
fn a_drain_lets_a_stream_finish_is_recorded_and_can_be_ended() {
    let (backend, barrier) = held_backend();
    let gateway = Gateway::before(&[&backend.url], "");
    let mut open = gateway.open(&nth_chat(0, true));
    read_until(&mut open, TOKEN);

    let answer = drain(&gateway, "POST", &backend.url, &[]).json();
    assert_eq!((&answer["draining"], &answer["in_flight"]), (&json!(true), &json!(1)));
    assert_eq!(answer["pools_without_backend"].as_array().unwrap().len(), 1);
    assert_eq!(state_of(&gateway, &backend).unwrap()["draining"], true);
    assert_eq!((gateway.chat(json!({})).status, gateway.get("/readyz").status), (503, 503));
    barrier.wait();
    read_until(&mut open, DONE);
    assert_eq!(drain(&gateway, "POST", &backend.url, &[]).json()["in_flight"], 0);

    assert_eq!(drain(&gateway, "DELETE", &backend.url, &[]).json()["draining"], false);
    assert_eq!(gateway.get("/readyz").status, 200);
    eventually(|| {
        let entries = gateway.entries("finding").into_iter().filter(|it| it["code"] == "backend_draining");
        entries.map(|entry| entry["cleared"] == true).eq([false, true]).then_some(())
    });
}

#[test]
fn a_drain_needs_a_known_name_its_method_and_the_admin_ports_own_origin() {
    let rig = Rig::one("", serve);
    let (gateway, url) = (&rig.gateway, &rig.backends[0].url);
    assert_eq!(drain(gateway, "POST", "nobody%FF", &[]).status, 404);
    assert_eq!(drain(gateway, "GET", url, &[]).status, 405);
    assert_eq!(drain(gateway, "POST", url, &[("origin", "http://page.test")]).status, 403);
    assert_eq!(gateway.finding("backend_draining"), None);
}

#[test]
fn a_removed_backend_is_shown_until_its_last_request_ends() {
    let ((old, barrier), new) = (held_backend(), Scripted::vllm(serve));
    let gateway = Gateway::before(&[&old.url], "");
    let mut open = gateway.open(&nth_chat(0, true));
    read_until(&mut open, TOKEN);
    reload(&gateway, &format!("[pools.other]\nbackends = [{:?}]", new.url));

    let state = state_of(&gateway, &old).unwrap();
    assert_eq!((&state["removed"], &state["in_flight"]), (&json!(true), &json!(1)));
    assert_eq!(gateway.get("/api/console/replica").json()["backends"][1]["removed"], true);
    assert_eq!(gateway.metric("requests_in_flight", &[&old.url]), Some(1.0));
    let answer = drain(&gateway, "POST", &old.url, &[]).json();
    assert_eq!((&answer["removed"], &answer["in_flight"]), (&json!(true), &json!(1)));
    assert_eq!(answer["pools_without_backend"], json!([]));
    assert_eq!(gateway.finding("backend_draining"), None);
    assert_eq!(drain(&gateway, "DELETE", &old.url, &[]).status, 409);
    barrier.wait();
    read_until(&mut open, DONE);
    eventually(|| state_of(&gateway, &old).is_none().then_some(()));
    assert_eq!(drain(&gateway, "POST", &old.url, &[]).status, 404);
}

#[test]
fn a_drain_takes_a_url_as_the_configuration_spells_it() {
    let rig = Rig::one("", serve);
    let url = &rig.backends[0].url;
    let address = url.trim_start_matches("http://");
    for name in [address, &format!("{address}/v1"), &format!("{url}/v1/")] {
        assert_eq!(drain(&rig.gateway, "POST", name, &[]).json()["backend"], **url, "{name}");
    }
}
