//! The tokenizer, four bytes to a token, and the chat template.

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

pub type Token = u32;

const START: Token = 1;
pub const END: Token = 2;
const VOCABULARY: u64 = 150_000;
pub const LAST: Token = END + VOCABULARY as Token;

pub fn encode(text: &str) -> impl Iterator<Item = Token> {
    text.as_bytes().chunks(4).map(|piece| END + 1 + (xxh3_64(piece) % VOCABULARY) as Token)
}

/// Applies the chat template: returns the tokens of every turn, up to where the assistant's answer begins.
pub fn conversation(body: &Value, turns: &Value) -> Vec<Token> {
    let mut tokens = Vec::new();
    let mut add_turn = |role: &str, content: &Value| {
        tokens.extend(turn_header(role).chain(encode(&text_of(content))).chain([END]));
    };
    for preamble in ["system", "instructions", "tools"].map(|name| &body[name]) {
        if !preamble.is_null() {
            add_turn("system", preamble);
        }
    }
    match turns.as_array() {
        Some(turns) => {
            for message in turns {
                add_turn(message["role"].as_str().unwrap_or("tool"), message);
            }
        }
        None => add_turn("user", turns),
    }
    tokens.extend(turn_header("assistant"));
    tokens
}

fn turn_header(role: &str) -> impl Iterator<Item = Token> {
    [START].into_iter().chain(encode(role))
}

/// Returns the text of a message. Whatever is not text, such as a tool or an image, counts as its JSON.
fn text_of(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        _ => [&content["text"], &content["content"]]
            .into_iter()
            .find(|inner| !inner.is_null())
            .map_or_else(|| content.to_string(), text_of),
    }
}
