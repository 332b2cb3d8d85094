//! Changes to a JSON object that leave every other byte as it was.

use bytes::Bytes;

use super::json::{Json, Kind, first_step};
use super::pieces::Pieces;

/// Changes to an object, by paths such as `sampling_params.top_k`. Of two for one path, the later holds.
#[derive(Clone, Debug, Default)]
pub struct Edits(Vec<Edit>);

#[derive(Clone, Debug)]
struct Edit {
    path: String,
    /// The new JSON text, or `None` to remove the member.
    value: Option<String>,
}

/// Texts that go at the start of some strings in one body, each with the offsets of its places.
#[derive(Clone, Debug, Default)]
pub struct Prefixes(Vec<(String, Vec<usize>)>);

/// A body after its edits. Long runs of the client's bytes stay where they are.
pub struct Edited<'a> {
    copied: Vec<u8>,
    /// The runs that are not copied, each with the offset in `copied` at which it belongs.
    kept: Vec<(usize, &'a [u8])>,
    /// The prefixes that are still to be written, each with its address in the client's bytes. The next one is last.
    prefixes: Vec<(usize, String)>,
}

/// A shorter run costs less to copy than to write by itself.
const MIN_SHARED_RUN: usize = 2048;

/// The part of an edit's path that lies below the object being written, and the edit's value.
type PendingEdit<'e> = (&'e str, Option<&'e str>);

impl Edits {
    /// Replaces the value in place, or appends the member and any objects on the way to it.
    pub fn set(&mut self, path: impl Into<String>, json: impl Into<String>) {
        self.push(Edit { path: path.into(), value: Some(json.into()) });
    }

    /// Earlier edits inside the member go with it, or they would make it anew.
    pub fn remove(&mut self, path: impl Into<String>) {
        let path = path.into();
        self.0.retain(|edit| !edit.path.strip_prefix(&path).is_some_and(|rest| rest.starts_with('.')));
        self.push(Edit { path, value: None });
    }

    fn push(&mut self, edit: Edit) {
        self.0.retain(|earlier| earlier.path != edit.path);
        self.0.push(edit);
    }

    /// Returns each path with its new JSON text, or with `None` if the member is removed.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.iter().map(|edit| (&*edit.path, edit.value.as_deref()))
    }

    /// Takes out the edits inside the member `name`, and returns them with paths from there.
    pub fn take_below(&mut self, name: &str) -> Self {
        let prefix = format!("{name}.");
        let below = self.0.extract_if(.., |edit| edit.path.starts_with(&prefix));
        Self(below.map(|edit| Edit { path: edit.path[prefix.len()..].to_owned(), ..edit }).collect())
    }

    /// Returns the value at `path` once the edits are made. `given` is the value before them.
    pub fn result_at<'j>(&'j self, path: &str, given: Option<Json<'j>>) -> Option<Json<'j>> {
        let Some(edit) = self.0.iter().find(|edit| edit.path == path) else { return given };
        Json::parse(edit.value.as_ref()?.as_bytes()).ok()?.non_null()
    }

    /// Returns the bytes that the new values take.
    pub fn heap_size(&self) -> usize {
        self.0.iter().filter_map(|edit| edit.value.as_ref()).map(String::capacity).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the edited body. `object` must have been parsed from `body` itself.
    pub fn apply<'a>(&self, body: &'a [u8], object: Json<'a>) -> Edited<'a> {
        self.apply_with(&Prefixes::default(), body, object)
    }

    /// Returns the edited body with its `prefixes`. A value that an edit replaces gets none.
    pub fn apply_with<'a>(&self, prefixes: &Prefixes, body: &'a [u8], object: Json<'a>) -> Edited<'a> {
        let start = offset(body, object);
        let room = body.len().min(MIN_SHARED_RUN) + 64 * self.0.len();
        let mut out =
            Edited { copied: Vec::with_capacity(room), kept: Vec::new(), prefixes: prefixes.places_in(body) };
        out.keep(&body[..start]);
        let pending: Vec<_> = self.iter().collect();
        write_object(Some(object), &pending, &mut out);
        out.keep(&body[start + object.raw().len()..]);
        out
    }
}

impl Prefixes {
    /// `strings` must have been parsed from `body` itself, and `text` must need no escapes.
    pub fn add(&mut self, body: &[u8], strings: &[Json], text: &str) {
        self.0.push((text.to_owned(), strings.iter().map(|string| offset(body, *string) + 1).collect()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn places_in(&self, body: &[u8]) -> Vec<(usize, String)> {
        let mut places = Vec::new();
        for (text, offsets) in &self.0 {
            places.extend(offsets.iter().map(|offset| (body.as_ptr().addr() + offset, text.clone())));
        }
        places.sort_unstable_by(|a, b| b.cmp(a));
        places
    }
}

impl<'a> Edited<'a> {
    /// Returns the body as pieces that share the long runs with `body`, which must hold the bytes that were edited.
    pub fn into_pieces(self, body: &Bytes) -> Pieces {
        let copied = Bytes::from(self.copied);
        let mut from = 0;
        if self.kept.is_empty() {
            return copied.into();
        }
        let mut pieces = Vec::with_capacity(2 * self.kept.len() + 1);
        for (at, kept) in self.kept {
            pieces.extend([copied.slice(from..at), body.slice_ref(kept)]);
            from = at;
        }
        pieces.push(copied.slice(from..));
        pieces.into()
    }

    pub fn into_vec(self) -> Vec<u8> {
        let mut out = Vec::new();
        let mut from = 0;
        for (at, kept) in self.kept {
            out.extend(&self.copied[from..at]);
            out.extend(kept);
            from = at;
        }
        out.extend(&self.copied[from..]);
        out
    }

    /// Appends some of the client's bytes, with the prefixes that belong among them.
    fn keep(&mut self, mut bytes: &'a [u8]) {
        let start = bytes.as_ptr().addr();
        let first = self.prefixes.partition_point(|(at, _)| *at >= start + bytes.len());
        let end = self.prefixes.partition_point(|(at, _)| *at >= start);
        for (at, prefix) in Vec::from_iter(self.prefixes.drain(first..end).rev()) {
            let (before, rest) = bytes.split_at(at - bytes.as_ptr().addr());
            self.keep_run(before);
            self.add(&prefix);
            bytes = rest;
        }
        self.keep_run(bytes);
    }

    fn keep_run(&mut self, bytes: &'a [u8]) {
        if bytes.len() >= MIN_SHARED_RUN {
            self.kept.push((self.copied.len(), bytes));
        } else {
            self.copied.extend(bytes);
        }
    }

    fn add(&mut self, text: &str) {
        self.copied.extend(text.as_bytes());
    }
}

fn write_object<'a>(object: Option<Json<'a>>, edits: &[PendingEdit], out: &mut Edited<'a>) {
    let text = object.map_or("{}", Json::raw).as_bytes();
    // `text[written..read]` is unchanged, and goes out in one run.
    let mut written = 0;
    let mut read = 1;
    let mut is_first_member = true;
    let mut edited_names: Vec<&str> = Vec::new();
    for member in object.into_iter().flat_map(Json::members) {
        // The comma and the white space before the key start at `gap`.
        let gap = read;
        let key = offset(text, member.key);
        let value = offset(text, member.value);
        read = value + member.value.raw().len();
        let name = edits.iter().map(|edit| first_step(edit.0).0).find(|name| *name == member.name);
        if let Some(name) = name
            && !edited_names.contains(&name)
        {
            edited_names.push(name);
        }
        if name.is_some_and(|name| edits.contains(&(name, None))) {
            out.keep(&text[written..gap]);
            written = read;
            continue;
        }
        // If every member before this one was removed, its comma must go too.
        if is_first_member && let Some(comma) = memchr::memchr(b',', &text[gap..key]) {
            out.keep(&text[written..gap + comma]);
            written = gap + comma + 1;
        }
        if let Some(name) = name {
            out.keep(&text[written..value]);
            write_value(name, Some(member.value), edits, out);
            written = read;
        }
        is_first_member = false;
    }
    out.keep(&text[written..read]);
    for name in edits.iter().filter(|edit| edit.1.is_some()).map(|edit| first_step(edit.0).0) {
        if !edited_names.contains(&name) {
            edited_names.push(name);
            out.add(if is_first_member { "" } else { "," });
            // Writing a string to a `Vec` cannot fail.
            let _ = serde_json::to_writer(&mut out.copied, name);
            out.add(":");
            write_value(name, None, edits, out);
            is_first_member = false;
        }
    }
    out.keep(&text[read..]);
}

fn write_value<'a>(name: &str, old: Option<Json<'a>>, edits: &[PendingEdit], out: &mut Edited<'a>) {
    for &(path, value) in edits {
        if path == name
            && let Some(new) = value
        {
            return out.add(new);
        }
    }
    let inner: Vec<PendingEdit> = edits
        .iter()
        .filter_map(|&(path, value)| Some((path.strip_prefix(name)?.strip_prefix('.')?, value)))
        .collect();
    let sets_inner_value = inner.iter().any(|edit| edit.1.is_some());
    match old {
        Some(old) if old.kind() == Kind::Object => write_object(Some(old), &inner, out),
        Some(old) if !sets_inner_value => out.keep(old.raw().as_bytes()),
        _ => write_object(None, &inner, out),
    }
}

fn offset(outer: &[u8], inner: Json) -> usize {
    inner.raw().as_ptr().addr() - outer.as_ptr().addr()
}

#[cfg(test)]
mod tests {
    use bytes::Buf;

    use super::*;

    fn edited(body: &str, changes: &[(&str, Option<&str>)]) -> String {
        let mut edits = Edits::default();
        for (path, value) in changes {
            match value {
                Some(value) => edits.set(*path, *value),
                None => edits.remove(*path),
            }
        }
        String::from_utf8(edits.apply(body.as_bytes(), Json::parse(body.as_bytes()).unwrap()).into_vec())
            .unwrap()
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
        assert_eq!(edited("{}", &[("b.c", Some("3")), ("bc", Some("4")), ("b", None)]), r#"{"bc":4}"#);
        assert_eq!(edited(r#"{"b":null}"#, &[("b.c", Some("3")), ("x.y", None)]), r#"{"b":{"c":3}}"#);
    }

    #[test]
    fn a_long_prompt_is_not_copied() {
        let prompt = "x".repeat(MIN_SHARED_RUN);
        let body = Bytes::from(format!(r#"{{"a":1,"prompt":"{prompt}","b":2}}"#));
        let mut edits = Edits::default();
        edits.set("a", "3");
        edits.remove("b");
        let mut pieces = edits.apply(&body, Json::parse(&body).unwrap()).into_pieces(&body);
        assert_eq!(pieces.joined(), format!(r#"{{"a":3,"prompt":"{prompt}"}}"#));
        pieces.advance(r#"{"a":3"#.len());
        assert!(
            body.as_ptr_range().contains(&pieces.chunk().as_ptr()) && pieces.chunk().len() > prompt.len()
        );
    }

    #[test]
    fn prefixes_go_into_their_strings_beside_other_edits() {
        let long = "x".repeat(MIN_SHARED_RUN);
        let body = format!(r#"{{"a":"1","b":["","\u0032","{long}"],"c":"3","d":{{"e":"4"}}}}"#);
        let object = Json::parse(body.as_bytes()).unwrap();
        let mut prefixes = Prefixes::default();
        for (paths, text) in [(["d.e", "b.0", "a"], "p-"), (["b.1", "b.2", "c"], "q-")] {
            prefixes.add(body.as_bytes(), &paths.map(|path| object.at(path).unwrap()), text);
        }
        let mut edits = Edits::default();
        edits.remove("a");
        edits.set("c", "5");
        edits.set("d.f.g", "6");
        let sent = edits.apply_with(&prefixes, body.as_bytes(), object).into_vec();
        let expected =
            format!(r#"{{"b":["p-","q-\u0032","q-{long}"],"c":5,"d":{{"e":"p-4","f":{{"g":6}}}}}}"#);
        assert_eq!(String::from_utf8(sent).unwrap(), expected);
    }

    #[test]
    fn a_key_with_a_dot_is_no_path() {
        assert_eq!(edited(r#"{"a.b":1}"#, &[("a.b", Some("2"))]), r#"{"a.b":1,"a":{"b":2}}"#);
        assert_eq!(edited(r#"{"a.b":1,"a":{"b":2}}"#, &[("a.b", None)]), r#"{"a.b":1,"a":{}}"#);
    }
}
