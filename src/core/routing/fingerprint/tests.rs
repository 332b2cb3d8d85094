use serde_json::{Value, json};

use super::chain::MAX_BLOCKS;
use super::*;
use crate::core::engine::Endpoint;
use crate::core::wire::json::Document;

const CHAT: &str = "/v1/chat/completions";

type BodyWith<'a> = &'a dyn Fn(&str) -> Value;

fn seeded(path: &str, body: impl ToString, model: &str, salt: &str) -> Fingerprint {
    let body = body.to_string();
    let document = Document::parse(body.as_bytes()).unwrap();
    Fingerprint::of(&Object::of(document.json()).unwrap(), Endpoint::find(path).unwrap().prompt, model, salt)
}

fn of(path: &str, body: impl ToString) -> Fingerprint {
    seeded(path, body, "", "")
}

fn chat(messages: Value) -> Fingerprint {
    of(CHAT, json!({"messages": messages}))
}

fn weight(prompt: &Fingerprint) -> u64 {
    prompt.bytes(prompt.blocks.len())
}

fn assert_all_differ(prompts: impl IntoIterator<Item = Fingerprint>) {
    let hashes: Vec<_> = prompts.into_iter().map(|prompt| prompt.hash().unwrap()).collect();
    for (index, hash) in hashes.iter().enumerate() {
        assert_eq!(hashes.iter().position(|other| other == hash), Some(index));
    }
}

#[test]
fn the_same_conversation_has_one_fingerprint_however_it_is_written() {
    let plain =
        r#"{"tools":[{"name":"f","parameters":{"a":"é"}}],"messages":[{"role":"user","content":"é/\n🙂"}]}"#;
    let other = r#"{"temperature":1,"messages":[{"content":[{"text":"\u00e9\/\u000A\ud83d\ude42","type":"text",
        "cache_control":{"type":"ephemeral"}}], "name":null,"r\u006fle":"user"}],
        "tools":[{"parameters": {"a": "\u00E9"}, "cache_control":{}, "name":"f"}]}"#;
    assert_eq!(of(CHAT, plain), of(CHAT, other));
}

#[test]
fn an_assistant_turn_counts_alike_however_a_client_sends_it_back() {
    let (question, function) =
        (json!({"role": "user", "content": "Hi"}), json!({"name": "f", "arguments": "{}"}));
    let bare = json!({"role": "assistant", "tool_calls": [{"id": "1", "function": function}]});
    let dumped = json!({"content": "", "refusal": null, "annotations": [], "audio": null, "reasoning": null,
        "tool_calls": [{"function": function, "type": "function", "index": 0, "id": "1"}], "role": "assistant"});
    assert_eq!(chat(json!([question, bare])), chat(json!([question, dumped])));
    assert_eq!(chat(json!([question, dumped])).blocks[..1], chat(json!([question])).blocks);

    let item = json!({"id": "msg_1", "type": "message", "status": "completed", "role": "assistant",
        "content": [{"type": "output_text", "text": "Hello", "annotations": [], "logprobs": null}]});
    let input = |turn: Value| of("/v1/responses", json!({"input": [question, turn]}));
    assert_eq!(input(item), input(json!({"role": "assistant", "content": "Hello"})));
}

#[test]
fn prompts_that_join_to_the_same_text_differ() {
    let schema =
        |schema: Value| json!([{"role": "assistant", "content": [{"type": "tool_use", "input": schema}]}]);
    let messages = [
        json!([{"role": "user", "content": "ab"}]),
        json!([{"role": "user", "content": ["a", "b"]}]),
        json!([{"role": "user", "content": "a\"\"b"}]),
        json!([{"role": "usera", "content": "b"}]),
        json!([{"role": "user", "name": "a", "content": "b"}]),
        json!([{"role": "user", "reasoning": "a", "content": "b"}]),
        json!([{"role": "user", "content": "a"}, {"content": "b"}]),
        json!([{"role": "tool", "content": {"status": "a"}}]),
        json!([{"role": "tool", "content": {"status": "b"}}]),
        schema(json!({"a": 1, "b": 2})),
        schema(json!({"b": 2, "a": 1})),
        schema(json!({"a": 1, "c": 2})),
        schema(json!({"a": 1, "b": 2, "cache_control": 3})),
    ];
    assert_all_differ(messages.map(chat));
    let prompts =
        [json!([1, 2]), json!([12]), json!([[1], [2]]), json!("1,2"), json!(["1", "2"]), json!([1, "2"])];
    assert_all_differ(prompts.map(|prompt| of("/v1/completions", json!({"prompt": prompt}))));
}

#[test]
fn every_part_counts_on_every_surface_that_runs_a_prompt() {
    for endpoint in Endpoint::ALL {
        let runs = endpoint.generates() || endpoint.surface.pools();
        assert_eq!(!endpoint.prompt.is_empty(), runs, "{}", endpoint.path);
        let bodies = endpoint.prompt.iter().flat_map(|&part| ["a", "b"].map(|text| json!({part: text})));
        assert_all_differ(bodies.map(|body| of(endpoint.path, body)));
        assert_eq!(of(endpoint.path, json!({"user": "a", "cache_salt": "b", "messages": []})).hash(), None);
    }
}

#[test]
fn the_model_the_adapter_and_each_salt_change_the_first_block() {
    let body = |name: &str| json!({name: "a", "messages": [{"role": "user", "content": "Hi"}]});
    let ours = [("", ""), ("a", ""), ("", "a")].map(|(model, salt)| seeded(CHAT, body("user"), model, salt));
    assert_all_differ(SEEDS.map(|name| of(CHAT, body(name))).into_iter().chain(ours));
}

#[test]
fn an_agents_next_turn_extends_the_chain_though_its_billing_line_and_markers_move() {
    let text = |text: &str| json!({"type": "text", "text": text});
    let marked = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let first = json!({"system": [text("x-anthropic-billing-header: cch=1a;"), marked("Be brief.")],
        "messages": [{"role": "user", "content": [marked("Hi")]}]});
    let second = json!({"system": [text("x-anthropic-billing-header: cch=2b;"), text("Be brief.")],
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [text("Hello")]},
            {"role": "user", "content": [marked("Go on")]}]});
    let [first, second] = [first, second].map(|body| of("/v1/messages", body).blocks);
    assert_eq!((first.len(), second.len()), (2, 4));
    assert_eq!(second[..2], first);
}

#[test]
fn the_billing_line_is_left_out_of_any_system_prompt_and_nothing_else_is() {
    let billed = |turn: u8, rest: &str| format!("x-anthropic-billing-header: cch={turn};\n{rest}");
    let bodies: [(_, BodyWith); 4] = [
        ("/v1/messages", &|text| json!({"system": text})),
        ("/v1/responses", &|text| json!({"instructions": text})),
        (CHAT, &|text| json!({"messages": [{"role": "system", "content": text}]})),
        (CHAT, &|text| json!({"messages": [{"content": [{"text": text}], "role": "developer"}]})),
    ];
    for (path, body) in bodies {
        let plain = of(path, body("Be brief."));
        assert_eq!(of(path, body(&billed(1, "Be brief."))), plain);
        assert_eq!(of(path, body(&billed(2, "Be brief.")).to_string().replace("x-a", r"x\u002da")), plain);
        assert_ne!(of(path, body(&billed(1, "Be kind."))), plain);
    }
    let from_user =
        |turn| json!([{"role": "system", "content": "a"}, {"role": "user", "content": billed(turn, "")}]);
    assert_ne!(chat(from_user(1)), chat(from_user(2)));
}

#[test]
fn tools_and_the_system_prompt_come_before_the_turns_on_every_surface() {
    let (tools, long) = (json!([{"name": "f", "description": "t".repeat(600)}]), "s".repeat(600));
    let turn = |text: &str| json!({"role": "user", "content": text});
    let surfaces: [(_, BodyWith); 3] = [
        (
            CHAT,
            &|text| json!({"messages": [{"role": "system", "content": long}, turn(text)], "tools": tools}),
        ),
        ("/v1/messages", &|text| json!({"messages": [turn(text)], "system": long, "tools": tools})),
        ("/v1/responses", &|text| json!({"input": [turn(text)], "instructions": long, "tools": tools})),
    ];
    for (path, body) in surfaces {
        let [a, b] = ["a", "b"].map(|text| of(path, body(text)));
        let shared = a.blocks.iter().zip(&b.blocks).take_while(|(a, b)| a == b).count();
        assert!(a.bytes(shared) > 1200 && shared == a.blocks.len() - 1, "{path}");
    }
}

#[test]
fn token_ids_weigh_one_token_each_and_an_image_a_fixed_amount() {
    for ids in [r#"{"prompt":[1,22,33333]}"#, r#"{"prompt":[[1, 22, 33333]]}"#] {
        assert_eq!(of("/v1/completions", ids).bytes(1), 3 * BYTES_PER_TOKEN);
    }
    let part = |part: Value| chat(json!([{"content": [part]}]));
    let image = |url: &str| part(json!({"type": "image_url", "image_url": {"url": url, "detail": "low"}}));
    assert_eq!(weight(&image("a")), weight(&image(&"b".repeat(99_999))));
    assert_eq!(weight(&image("a")) / BYTES_PER_TOKEN / 100, 10);
    assert_eq!(image("a"), part(json!({"image_url": {"detail": "low", "url": "a"}, "type": "image_url"})));
    assert_ne!(image("a").hash(), image("b").hash());
}

#[test]
fn blocks_grow_with_their_offset_and_a_longer_text_shares_them() {
    let text = |bytes: usize| of("/v1/completions", json!({"prompt": "x".repeat(bytes)}));
    let (short, long) = (text(32 << 10), text(512 << 10));
    assert_eq!((short.blocks.len(), long.blocks.len()), (53, 293));
    assert_eq!((long.bytes(1), long.bytes(201) - long.bytes(200)), (256, 2048));
    assert!(long.blocks.starts_with(&short.blocks[..52]));
}

#[test]
fn a_huge_prompt_has_a_bounded_chain_that_still_covers_its_end() {
    let huge = |last: &str| {
        let mut messages = vec!["x".to_owned(); 5000];
        messages.push("y".repeat(3 << 20) + last);
        chat(messages.into())
    };
    let (first, second) = (huge("a"), huge("b"));
    assert_eq!(first.blocks.len(), MAX_BLOCKS);
    assert!(first.bytes(MAX_BLOCKS - 1) > 1 << 20, "short messages leave blocks for what follows");
    assert_ne!(first.hash(), second.hash());
}

#[test]
fn an_input_that_is_a_string_is_a_users_message() {
    let of = |body: &str| {
        Fingerprint::of(
            &Object::of(crate::core::wire::json::Json::parse(body.as_bytes()).unwrap()).unwrap(),
            &["input"],
            "",
            "",
        )
    };
    assert_eq!(of(r#"{"input":"Hi"}"#), of(r#"{"input":[{"role":"user","content":"Hi"}]}"#));
    assert_ne!(of(r#"{"input":"Hi"}"#), of(r#"{"input":[{"role":"system","content":"Hi"}]}"#));
}
