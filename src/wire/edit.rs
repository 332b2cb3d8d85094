//! Changes to a JSON object that leave every other byte as it was.

use super::json::{Json, Kind, quote};

/// Changes by path, such as `sampling_params.top_k`. Of two for one path, the later holds.
#[derive(Clone, Debug, Default)]
pub struct Edits(Vec<Edit>);

#[derive(Clone, Debug)]
struct Edit {
    path: String,
    /// JSON text; `None` removes the member.
    value: Option<String>,
}

/// What is left of an edit's path below the object in hand, and its value.
type Pending<'e> = (&'e str, Option<&'e str>);

impl Edits {
    /// Replaces the value in place, or appends the member and any objects on the way to it.
    pub fn set(&mut self, path: impl Into<String>, json: impl Into<String>) {
        self.push(Edit { path: path.into(), value: Some(json.into()) });
    }

    pub fn remove(&mut self, path: impl Into<String>) {
        self.push(Edit { path: path.into(), value: None });
    }

    fn push(&mut self, edit: Edit) {
        self.0.retain(|earlier| earlier.path != edit.path);
        self.0.push(edit);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `object` is what was parsed from `body`.
    pub fn apply(&self, body: &[u8], object: Json) -> Vec<u8> {
        let start = offset(body, object);
        let mut out = Vec::with_capacity(body.len() + 64 * self.0.len());
        out.extend(&body[..start]);
        let pending: Vec<_> = self.0.iter().map(|edit| (&*edit.path, edit.value.as_deref())).collect();
        write_object(Some(object), &pending, &mut out);
        out.extend(&body[start + object.raw().len()..]);
        out
    }
}

fn write_object(object: Option<Json>, edits: &[Pending], out: &mut Vec<u8>) {
    let text = object.map_or("{}", Json::raw).as_bytes();
    let (mut copied, mut empty) = (1, true);
    let mut done: Vec<&str> = Vec::new();
    out.push(b'{');
    for member in object.into_iter().flat_map(Json::members) {
        let (key, value) = (offset(text, member.key), offset(text, member.value));
        let gap = &text[copied..key];
        copied = value + member.value.raw().len();
        if let Some(name) = edits.iter().map(|edit| first_step(edit.0)).find(|name| *name == member.name)
            && !done.contains(&name)
        {
            done.push(name);
        }
        if !member.name.contains('.') && edits.contains(&(&member.name, None)) {
            continue;
        }
        out.extend(gap.iter().filter(|&&byte| !(empty && byte == b',')));
        out.extend(&text[key..value]);
        write_value(&member.name, Some(member.value), edits, out);
        empty = false;
    }
    for name in edits.iter().filter(|edit| edit.1.is_some()).map(|edit| first_step(edit.0)) {
        if !done.contains(&name) {
            done.push(name);
            out.extend(format!("{}{}:", if empty { "" } else { "," }, quote(name)).as_bytes());
            write_value(name, None, edits, out);
            empty = false;
        }
    }
    out.extend(&text[copied..]);
}

fn write_value(name: &str, old: Option<Json>, edits: &[Pending], out: &mut Vec<u8>) {
    // No path leads to a key with a dot in its name.
    let edits = if name.contains('.') { &[] } else { edits };
    if let Some(new) = edits.iter().find_map(|&(path, value)| value.filter(|_| path == name)) {
        return out.extend(new.as_bytes());
    }
    let inner: Vec<Pending> = edits
        .iter()
        .filter_map(|&(path, value)| Some((path.strip_prefix(name)?.strip_prefix('.')?, value)))
        .collect();
    let sets = inner.iter().any(|edit| edit.1.is_some());
    match old {
        Some(old) if old.kind() == Kind::Object && !inner.is_empty() => write_object(Some(old), &inner, out),
        Some(old) if !sets => out.extend(old.raw().as_bytes()),
        _ => write_object(None, &inner, out),
    }
}

fn first_step(path: &str) -> &str {
    path.split_once('.').map_or(path, |(first, _)| first)
}

fn offset(outer: &[u8], inner: Json) -> usize {
    inner.raw().as_ptr().addr() - outer.as_ptr().addr()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Map, Value};

    use super::*;

    fn edited(body: &str, changes: &[(&str, Option<&str>)]) -> String {
        let mut edits = Edits::default();
        for (path, value) in changes {
            match value {
                Some(value) => edits.set(*path, *value),
                None => edits.remove(*path),
            }
        }
        String::from_utf8(edits.apply(body.as_bytes(), Json::parse(body.as_bytes()).unwrap())).unwrap()
    }

    #[test]
    fn only_the_edited_value_changes() {
        let body = " {\"z\":1.50, \"temper\\u0061ture\" :\t0.9 ,\"é\":\"\\u00e9\\ud800\",\"big\":123456789012345678901234567890 }\n";
        assert_eq!(edited(body, &[("temperature", Some("0.2"))]), body.replace("0.9", "0.2"));
    }

    #[test]
    fn members_come_and_go_at_either_end() {
        assert_eq!(edited(r#"{"a":1, "b":2}"#, &[("a", None)]), r#"{ "b":2}"#);
        assert_eq!(edited(r#"{"a":1, "b":2 }"#, &[("b", None), ("c", Some("3"))]), r#"{"a":1,"c":3 }"#);
        assert_eq!(edited(r#"{"a":1,"a":2}"#, &[("a", None), ("b.c", Some("3"))]), r#"{"b":{"c":3}}"#);
        assert_eq!(edited(r#"{"b":null}"#, &[("b.c", Some("3")), ("x.y", None)]), r#"{"b":{"c":3}}"#);
    }

    #[test]
    fn a_key_with_a_dot_is_no_path() {
        assert_eq!(edited(r#"{"a.b":1}"#, &[("a.b", Some("2"))]), r#"{"a.b":1,"a":{"b":2}}"#);
        assert_eq!(edited(r#"{"a.b":1,"a":{"b":2}}"#, &[("a.b", None)]), r#"{"a.b":1,"a":{}}"#);
    }

    fn tree() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<i32>().prop_map(Value::from),
            ".{0,6}".prop_map(Value::from)
        ];
        leaf.prop_recursive(3, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::vec(("[a-d]", inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    fn edit_tree(object: &mut Map<String, Value>, path: &str, value: Option<Value>) {
        match (path.split_once('.'), value) {
            (None, Some(value)) => drop(object.insert(path.into(), value)),
            (None, None) => drop(object.shift_remove(path)),
            (Some((first, rest)), value) => {
                if value.is_some() && !object.get(first).is_some_and(Value::is_object) {
                    object.insert(first.into(), Map::new().into());
                }
                if let Some(Value::Object(inner)) = object.get_mut(first) {
                    edit_tree(inner, rest, value);
                }
            }
        }
    }

    proptest! {
        #[test]
        fn an_edit_equals_the_same_edit_on_a_tree(
            members in prop::collection::vec(("[a-d]", tree()), 0..5),
            changes in prop::collection::btree_map("[ab]|[cd]\\.[a-d]", prop::option::of(tree()), 0..5),
            pretty: bool,
        ) {
            let mut tree = Map::from_iter(members);
            let body = if pretty { serde_json::to_string_pretty(&tree) } else { serde_json::to_string(&tree) };
            let texts: Vec<_> = changes.iter().map(|(path, new)| (path, new.as_ref().map(Value::to_string))).collect();
            let texts: Vec<_> = texts.iter().map(|(path, new)| (path.as_str(), new.as_deref())).collect();
            let got: Value = serde_json::from_str(&edited(&body.unwrap(), &texts)).unwrap();
            for (path, new) in changes.clone() {
                edit_tree(&mut tree, &path, new);
            }
            prop_assert_eq!(got.to_string(), Value::from(tree).to_string());
        }
    }
}
