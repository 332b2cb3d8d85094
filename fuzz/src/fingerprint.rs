//! A fingerprint depends on all that a prompt says, and on nothing of how it is spelt.

use fastrand::Rng;

use crate::tree::{JsonNode, JsonTree};
use tokenweir::unstable::routing::Fingerprint;
use tokenweir::unstable::wire::json::{Document, Object, quote};

const PROMPT_FIELDS: [&str; 6] = ["tools", "documents", "system", "prompt", "image_data", "messages"];

/// Takes the input as a body if it is one, and as a message's text in any case.
pub fn check(input: &[u8], rng: &mut Rng) {
    check_text(&String::from_utf8_lossy(input), rng);
    let is_body = |tree: &JsonTree| tree.raw.starts_with('{') && tree.members().len() <= Object::MAX_MEMBERS;
    if let Some(body) = JsonTree::parse(input).filter(is_body) {
        check_body(body, rng);
    }
}

fn check_body(mut body: JsonTree, rng: &mut Rng) {
    let first = blocks(body.raw.as_bytes(), 999);
    assert!(first.is_sorted_by(|a, b| a.1 < b.1), "each block weighs something");
    for room in [0, rng.usize(..32), 999] {
        assert_eq!(
            blocks(&body.respelt(rng), room),
            first,
            "escapes, white space and the index do not count"
        );
    }

    shuffle(&mut body, rng);
    let JsonNode::Object(members) = &mut body.node else { return };
    let messages = members.iter_mut().rfind(|(key, _)| key.bytes() == Some(b"messages"));
    let Some((_, JsonTree { node: JsonNode::Array(messages), .. })) = messages else { return };
    for message in messages.iter_mut() {
        shuffle(message, rng);
    }
    if messages.len() < 1000 && messages.iter().all(|message| message.raw.starts_with('{')) {
        messages.extend(JsonTree::parse(br#"{"role":"user","content":"Go on"}"#));
        let next = blocks(&body.compact(), 999);
        assert!(
            next.len() > first.len() && next.starts_with(&first),
            "keys in any order, a turn extends the chain"
        );
    }
}

fn check_text(text: &str, rng: &mut Rng) {
    let text = text.repeat(rng.usize(1..4));
    let chat = |content: String| format!(r#"{{"messages":[{{"role":"user","content":{content}}}]}}"#);
    let hash = |body: &[u8]| blocks(body, 999).pop().map(|(hash, _)| hash);
    let whole = chat(quote(&text));
    check_body(JsonTree::parse(whole.as_bytes()).expect("ours is JSON"), rng);

    let (head, tail) = text.split_at(text.floor_char_boundary(rng.usize(..=text.len())));
    let others = [
        chat(quote(&format!("{head}x{tail}"))),
        chat(format!("[{},{}]", quote(head), quote(tail))),
        chat(format!(r#"{},"name":{}"#, quote(head), quote(&format!("{tail}x")))),
        chat(format!(r#"{}}},{{"content":{}"#, quote(head), quote(tail))),
    ];
    let mut hashes = Vec::from_iter(others.iter().chain([&whole]).map(|body| hash(body.as_bytes())));
    hashes.sort();
    assert!(hashes.is_sorted_by(|a, b| a < b), "different prompts differ");
}

/// Returns the hash and the end of each block, from a document whose index has `room` entries.
fn blocks(body: &[u8], room: usize) -> Vec<(u64, u64)> {
    let document = Document::with_room(body, room).expect("valid JSON is accepted");
    Fingerprint::of(&Object::of(document.json()).expect("an object"), &PROMPT_FIELDS, "", "")
        .to_blocks()
        .collect()
}

/// Reorders an object's members, but not those of one name among themselves.
fn shuffle(tree: &mut JsonTree, rng: &mut Rng) {
    let seed = rng.u64(..);
    if let JsonNode::Object(members) = &mut tree.node
        && members.len() <= Object::MAX_MEMBERS
    {
        let name = |key: &JsonTree| key.text().unwrap_or_default();
        members
            .sort_by_cached_key(|(key, _)| xxhash_rust::xxh3::xxh3_64_with_seed(name(key).as_bytes(), seed));
    }
}
