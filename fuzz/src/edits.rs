//! Edits to text equal the same edits to a tree, down to the spelling of all that they leave alone.

use bytes::Bytes;
use fastrand::Rng;

use crate::json::some_path;
use crate::tree::{Node, Tree};
use tokenweir::unstable::wire::edit::Edits;
use tokenweir::unstable::wire::json::{Document, quote};

const VALUES: [&str; 4] = ["1.50", "null", r#""x""#, r#"{"a":[]}"#];

/// `valid` is any JSON.
pub fn check(valid: &[u8], rng: &mut Rng) {
    // A long run goes out as a piece of its own.
    let long = format!("\"{}\"", "x".repeat(rng.usize(2000..2100)));
    let body = Bytes::from(match valid.trim_ascii_start().starts_with(b"{") && rng.u8(..4) > 0 {
        true => valid.to_vec(),
        false => {
            [b"{\"b\":", long.as_bytes(), b", \"a\":", valid, b",\"c\":", long.as_bytes(), b"}"].concat()
        }
    });
    let Some(mut tree) = Tree::parse(&body) else { return };
    let (mut edits, mut changes) = (Edits::default(), Vec::<(String, _)>::new());
    for _ in 0..rng.usize(..5) {
        let (path, value) = (some_path(&tree, rng), VALUES.get(rng.usize(..6)).copied());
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
    if let Some(got) = Tree::parse(&edited) {
        assert_eq!(String::from_utf8(got.compact()), String::from_utf8(tree.compact()), "{changes:?}");
    }
}

/// `keys` are the path's steps as JSON strings. Of duplicates, each is edited.
fn edit<'a>(tree: &mut Tree<'a>, keys: &'a [String], value: Option<&'a str>) {
    let parse = |text: &'a str| Tree::parse(text.as_bytes()).expect("ours is JSON");
    let [key, rest @ ..] = keys else { return *tree = parse(value.unwrap_or("null")) };
    if value.is_some() && !matches!(tree.node, Node::Object(_)) {
        *tree = parse("{}");
    }
    let (Node::Object(members), key) = (&mut tree.node, parse(key)) else { return };
    let is_it = |other: &Tree| other.text() == key.text();
    if value.is_none() && rest.is_empty() {
        return members.retain(|(other, _)| !is_it(other));
    }
    if value.is_some() && !members.iter().any(|(other, _)| is_it(other)) {
        members.push((key.clone(), parse("null")));
    }
    for (_, inner) in members.iter_mut().filter(|(other, _)| is_it(other)) {
        edit(inner, rest, value);
    }
}
