//! Finding a request by its user, or by any id that its client has seen.

use serde_json::json;

use super::{EXPERIMENT, TEMPERATURES, ask, score};
use crate::harness::*;

#[test]
fn a_users_requests_are_listed_by_the_value_that_was_sent() {
    let mock = Mock::start(&[]);
    let gateway = Gateway::before(&[&mock.url], &format!("{EXPERIMENT}{TEMPERATURES}"));
    let ids = [1, 2, 1].map(|user| ask(&gateway, user, json!({})).header("x-tokenweir-id").to_owned());
    gateway.records(3);
    let (status, said) = gateway.run("audit list --dir audit --unit user-1");
    assert_eq!((status, ids.map(|id| said.contains(&id))), (0, [true, false, true]), "{said}");
    let (status, said) = gateway.run("audit list --dir audit --unit user-1 --secret env:KEY_B");
    assert!(status == 2 && said.contains("key"), "{said}");
}

#[test]
fn every_id_that_a_client_sees_works_in_show_the_console_and_feedback() {
    for engine in ["vllm", "sglang"] {
        let mock = Mock::start(&["--engine", engine]);
        let gateway =
            Gateway::before(&[&mock.url], &format!("{EXPERIMENT}guard.thumbs_up = 'higher'\n{TEMPERATURES}"));
        let mut scores = 0;
        for (path, body) in [
            (CHAT, chat(json!({}))),
            (CHAT, chat(json!({"stream": true}))),
            ("/v1/completions", json!({"model": "mock", "prompt": "Hi"})),
            ("/v1/responses", json!({"model": "mock", "input": "Hi", "stream": true})),
            ("/v1/messages", chat(json!({"stream": true}))),
        ] {
            for kind in 0..3 {
                scores += 1;
                let own = format!("client-{scores}");
                let reply = gateway.send(
                    "POST",
                    path,
                    &[("x-user", &own), ("x-request-id", &own)],
                    &body.to_string(),
                );
                let in_body = reply.text.split("\"id\":").nth(1).unwrap().split('"').nth(1).unwrap();
                let (id, ours) =
                    ([reply.header("x-tokenweir-id"), &own, in_body][kind], reply.header("x-tokenweir-id"));
                score(&gateway, id, true);
                eventually(|| (gateway.entries("feedback").len() == scores).then_some(()));
                for asked in [id, ours] {
                    for said in [
                        gateway.run(&format!("audit show {asked} --dir audit")).1,
                        gateway.get(&format!("/api/requests/{asked}")).text,
                    ] {
                        assert!(
                            said.contains(ours) && said.contains("thumbs_up"),
                            "{engine} {path} {asked}: {said}"
                        );
                    }
                }
            }
        }
        assert_eq!(gateway.json_of("report e --dir audit --json")["log"]["feedback_joined"], scores);
        eventually(|| (gateway.metric("arm_feedback_total", &[]) == Some(scores as f64)).then_some(()));
    }
}
