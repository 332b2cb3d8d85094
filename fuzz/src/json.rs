//! Validation and look-ups agree with the tree, with a whole index, part of one, or none.

use fastrand::Rng;

use crate::edits;
use crate::tree::{JsonNode, JsonTree};
use tokenweir::unstable::wire::json::{Document, Json, Kind, Object};

pub fn check(input: &[u8], rng: &mut Rng) -> bool {
    let Some(tree) = JsonTree::parse(input) else {
        for error in [Json::parse(input).err(), Document::parse(input).err()] {
            let error = error.expect("what the reference refuses is refused").to_string();
            assert!(error.contains(" at line "), "{error:?} gives no position");
        }
        return false;
    };
    let respelt = tree.respelt(rng);
    let other = JsonTree::parse(&respelt).expect("a respelling is JSON");
    assert_eq!(other.canonical(), tree.canonical(), "a respelling means the same");
    for (bytes, tree) in [(input, &tree), (&respelt, &other)] {
        let whole = Document::parse(bytes).expect("valid JSON is accepted");
        let partial = Document::with_room(bytes, rng.usize(..16)).expect("valid JSON is accepted");
        for json in [whole.json(), partial.json(), Json::parse(bytes).expect("valid JSON is accepted")] {
            compare(json, tree, 0);
            look_up(json, whole.object(), tree, rng);
        }
        edits::check(bytes, rng);
    }
    true
}

fn compare(json: Json, tree: &JsonTree, depth: usize) {
    assert_eq!(json.raw(), tree.raw);
    assert_eq!(json.kind(), kind(tree));
    assert_eq!(json.bytes().as_deref(), tree.bytes());
    assert_eq!(json.str().map(String::from), tree.text());
    // Each of these reads all that lies below.
    if depth < 3 {
        assert_eq!(json.compact().into_bytes(), tree.compact());
        let mut canonical = Vec::<u8>::new();
        json.canonical(|bytes| canonical.extend(bytes));
        assert_eq!(canonical, tree.canonical());
    }
    assert_eq!(json.token_ids().map(Vec::from_iter), token_ids(tree));
    assert_eq!((json.items().count(), json.members().count()), (tree.items().len(), tree.members().len()));
    for (json, tree) in json.items().zip(tree.items()) {
        compare(json, tree, depth + 1);
    }
    for (member, (key, value)) in json.members().zip(tree.members()) {
        assert_eq!(Some(member.name.into_owned()), key.text());
        compare(member.key, key, depth + 1);
        compare(member.value, value, depth + 1);
    }
}

fn look_up(json: Json, detached: Option<Object>, tree: &JsonTree, rng: &mut Rng) {
    let is_listed = kind(tree) == Kind::Object && tree.members().len() <= Object::MAX_MEMBERS;
    let objects = [Object::of(json), detached];
    assert!(objects.iter().all(|object| object.is_some() == is_listed));
    let mut names = Vec::from_iter(tree.members().iter().filter_map(|(key, _)| key.text()));
    names.sort();
    let repeated = Vec::from_iter(names.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| &*pair[0]));
    for object in objects.iter().flatten() {
        assert_eq!(Vec::from_iter(object.duplicates()), repeated);
    }
    for _ in 0..4 {
        let path = random_path(tree, rng);
        // Pointers are compared, so that an equal value elsewhere does not pass.
        let expected = tree.at(&path).map(|tree| tree.raw as *const str);
        let found = objects.iter().flatten().map(|object| object.at(&path)).chain([json.at(&path)]);
        for found in found {
            assert_eq!(found.map(|json| json.raw() as *const str), expected, "{path}");
        }
    }
}

/// Returns a dotted path, which mostly leads to something in `tree`.
pub fn random_path(tree: &JsonTree, rng: &mut Rng) -> String {
    let (step, child) = match (rng.u8(..4), &tree.node) {
        (1.., JsonNode::Array(items)) => {
            let index = rng.usize(..=items.len());
            (index.to_string(), items.get(index))
        }
        (1.., JsonNode::Object(members)) if !members.is_empty() => {
            let (key, value) = &members[rng.usize(..members.len())];
            (key.text().unwrap_or_default(), Some(value))
        }
        _ => (["a", "b", "\"é", "a.b"][rng.usize(..4)].into(), None),
    };
    match child {
        Some(child) if rng.u8(..3) > 0 => format!("{step}.{}", random_path(child, rng)),
        _ => step,
    }
}

fn kind(tree: &JsonTree) -> Kind {
    match (&tree.node, tree.raw) {
        (JsonNode::String(_), _) => Kind::String,
        (JsonNode::Array(_), _) => Kind::Array,
        (JsonNode::Object(_), _) => Kind::Object,
        (_, "null") => Kind::Null,
        (_, "true" | "false") => Kind::Bool,
        _ => Kind::Number,
    }
}

fn token_ids(tree: &JsonTree) -> Option<Vec<u32>> {
    let id = |item: &JsonTree| {
        item.raw
            .chars()
            .try_fold(0_u32, |id, digit| Some(id.wrapping_mul(10).wrapping_add(digit.to_digit(10)?)))
    };
    tree.items().iter().map(id).collect::<Option<Vec<_>>>().filter(|ids| !ids.is_empty())
}
