//! A reply, with each of its objects listed once, however many paths lead through it.

use crate::core::wire::json::{Json, Object};

pub struct Outline<'a> {
    pub json: Json<'a>,
    members: Object<'a>,
    below: Vec<Place<'a>>,
}

struct Place<'a> {
    path: &'static str,
    json: Option<Json<'a>>,
    members: Option<Object<'a>>,
}

impl<'a> Outline<'a> {
    /// As [`Object::of`].
    pub fn of(json: Json<'a>) -> Option<Self> {
        Some(Self { json, members: Object::of(json)?, below: Vec::with_capacity(8) })
    }

    /// As [`Json::at`].
    pub fn at(&mut self, path: &'static str) -> Option<Json<'a>> {
        let Some(dot) = path.bytes().rposition(|byte| byte == b'.') else {
            return self.members.get(path)?.non_null();
        };
        let (parent, name) = (&path[..dot], &path[dot + 1..]);
        let index = self.below.iter().position(|place| place.path == parent).unwrap_or_else(|| {
            let json = self.at(parent);
            self.below.push(Place { path: parent, json, members: json.and_then(Object::of) });
            self.below.len() - 1
        });
        match &self.below[index] {
            Place { members: Some(members), .. } => members.get(name)?.non_null(),
            Place { json, .. } => json.as_ref()?.at(name),
        }
    }

    /// The first of `signs` that holds.
    pub fn find(&mut self, signs: &[&'static str]) -> Option<Json<'a>> {
        signs.iter().find_map(|sign| match sign.bytes().position(|byte| byte == b'=') {
            Some(at) => self.at(&sign[..at]).filter(|found| found.raw().trim_matches('"') == &sign[at + 1..]),
            None => self.at(sign).filter(|found| !matches!(found.raw(), "\"\"" | "[]")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_leads_where_it_would_without_an_outline_in_any_order() {
        let crowded = r#""x":1,"#.repeat(Object::MAX_MEMBERS);
        let text = format!(
            r#"{{"a":1,"a":[{{"b":{{"c":2,"\u0063":3}},"n":null}},4],"n":null,"m":{{{crowded}"0":5}}}}"#
        );
        let json = Json::parse(text.as_bytes()).unwrap();
        let paths = [
            "a", "a.0.b.c", "a.0.b", "a.0.n", "a.0.n.c", "a.1", "a.1.b", "a.2.b", "a.b", "n", "n.a", "m.0",
            "z.z",
        ];
        for first in 0..paths.len() {
            let mut outline = Outline::of(json).unwrap();
            for path in paths[first..].iter().chain(&paths) {
                assert_eq!(outline.at(path), json.at(path), "{path}");
            }
        }
    }
}
