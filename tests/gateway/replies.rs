//! What the record says of replies that end badly.

use serde_json::json;

use crate::harness::*;
use crate::scripted::*;

#[test]
fn an_aborted_answer_has_no_digest() {
    let engine = Scripted::vllm(|request, socket| {
        let reason = &request.json()["metadata"]["user_id"];
        let usage = json!({"input_tokens": 3, "output_tokens": 1});
        let content = json!([{"type": "text", "text": "a"}]);
        let reply = json!({"type": "message", "content": content, "stop_reason": reason, "usage": usage});
        answer(socket, 200, &reply.to_string());
    });
    let gateway = Gateway::before(&[&engine.url], "");
    for (reason, outcome) in [(json!("end_turn"), "ok"), (json!(null), "engine_error")] {
        let body = json!({"model": "mock", "max_tokens": 5, "messages": [], "metadata": {"user_id": reason}});
        let record = gateway.record(&gateway.post("/v1/messages", &body));
        assert_eq!(record["outcome"], outcome);
        assert_eq!(record["answer_digest"].is_string(), outcome == "ok", "{record}");
    }
}
