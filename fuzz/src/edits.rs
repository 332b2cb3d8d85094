//! Edits to text equal the same edits to a tree, down to the spelling of all that they leave alone.

use bytes::Bytes;
use fastrand::Rng;

use crate::json::random_path;
use crate::tree::{JsonNode, JsonTree};
use tokenweir::unstable::wire::edit::Edits;
use tokenweir::unstable::wire::json::{Document, quote};

const VALUES: [&str; 4] = ["1.50", "null", r#""x""#, r#"{"a":[]}"#];

/// Applies random edits to `valid`, which is any JSON, and compares the result with the same edits to its tree.
pub fn check(valid: &[u8], rng: &mut Rng) {
    // The editor sends a long unchanged stretch as a piece of its own, so some bodies get two.
    let long = format!("\"{}\"", "x".repeat(rng.usize(2000..2100)));
    let body = Bytes::from(if valid.trim_ascii_start().starts_with(b"{") && rng.u8(..4) > 0 {
        valid.to_vec()
    } else {
        [b"{\"b\":", long.as_bytes(), b", \"a\":", valid, b",\"c\":", long.as_bytes(), b"}"].concat()
    });
    let Some(mut tree) = JsonTree::parse(&body) else { return };
    let mut edits = Edits::default();
    let mut changes = Vec::<(String, _)>::new();
    for _ in 0..rng.usize(..5) {
        let path = random_path(&tree, rng);
        let value = VALUES.get(rng.usize(..6)).copied();
        // No plan edits both an object and something in it.
        let is_below =
            |inner: &str, outer: &str| inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.'));
        if changes.iter().any(|(other, _)| is_below(&path, other) || is_below(other, &path)) {
            continue;
        }
        match value {
            Some(value) => edits.set(&path, value),
            None => edits.remove(&path),
        }
        changes.retain(|(other, _)| *other != path);
        changes.push((path, value));
    }
    let document = Document::parse(&body).expect("valid JSON is accepted");
    let edited = edits.apply(&body, document.json()).into_vec();
    assert_eq!(edits.apply(&body, document.json()).into_pieces(&body).joined(), edited);
    assert!(!changes.is_empty() || edited == body);

    let keys = Vec::from_iter(changes.iter().map(|(path, _)| Vec::from_iter(path.split('.').map(quote))));
    for (keys, (_, value)) in keys.iter().zip(&changes) {
        edit(&mut tree, keys, *value);
    }
    serde_json::from_slice::<&serde_json::value::RawValue>(&edited).expect("edited JSON is valid");
    if let Some(got) = JsonTree::parse(&edited) {
        assert_eq!(String::from_utf8(got.compact()), String::from_utf8(tree.compact()), "{changes:?}");
    }
}

/// Sets or removes the member at a path, whose steps `keys` has as JSON strings. It edits every duplicate of a key.
fn edit<'a>(tree: &mut JsonTree<'a>, keys: &'a [String], value: Option<&'a str>) {
    let parse = |text: &'a str| JsonTree::parse(text.as_bytes()).expect("ours is JSON");
    let [key, rest @ ..] = keys else {
        *tree = parse(value.unwrap_or("null"));
        return;
    };
    if value.is_some() && !matches!(tree.node, JsonNode::Object(_)) {
        *tree = parse("{}");
    }
    let JsonNode::Object(members) = &mut tree.node else { return };
    let key = parse(key);
    let is_key = |other: &JsonTree| other.text() == key.text();
    if value.is_none() && rest.is_empty() {
        members.retain(|(other, _)| !is_key(other));
        return;
    }
    if value.is_some() && !members.iter().any(|(other, _)| is_key(other)) {
        members.push((key.clone(), parse("null")));
    }
    for (_, inner) in members.iter_mut().filter(|(other, _)| is_key(other)) {
        edit(inner, rest, value);
    }
}
