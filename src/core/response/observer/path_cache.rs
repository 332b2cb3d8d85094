//! Looks up dotted paths in a reply, and lists each of its objects only once, however many paths lead through it.

use crate::core::wire::json::{Json, Object};

/// A JSON object, with the values that earlier lookups have passed through.
pub struct PathCache<'a> {
    pub json: Json<'a>,
    members: Object<'a>,
    parents: Vec<CachedParent<'a>>,
}

struct CachedParent<'a> {
    path: &'static str,
    json: Option<Json<'a>>,
    members: Option<Object<'a>>,
}

impl<'a> PathCache<'a> {
    /// Returns `None` where [`Object::of`] does.
    pub fn of(json: Json<'a>) -> Option<Self> {
        Some(Self { json, members: Object::of(json)?, parents: Vec::with_capacity(8) })
    }

    /// Returns what [`Json::at`] would.
    pub fn at(&mut self, path: &'static str) -> Option<Json<'a>> {
        let Some(dot) = path.bytes().rposition(|byte| byte == b'.') else {
            return self.members.get(path)?.non_null();
        };
        let parent = &path[..dot];
        let name = &path[dot + 1..];
        let index = match self.parents.iter().position(|cached| cached.path == parent) {
            Some(index) => index,
            None => {
                let json = self.at(parent);
                self.parents.push(CachedParent { path: parent, json, members: json.and_then(Object::of) });
                self.parents.len() - 1
            }
        };
        match &self.parents[index] {
            CachedParent { members: Some(members), .. } => members.get(name)?.non_null(),
            CachedParent { json, .. } => json.as_ref()?.at(name),
        }
    }

    /// Returns the value at the first of `signs` that holds. The sign `path=text` holds if the value is that text,
    /// and a bare `path` if the value is not empty.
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
    fn a_path_leads_where_it_would_without_the_cache_in_any_order() {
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
            let mut path_cache = PathCache::of(json).unwrap();
            for path in paths[first..].iter().chain(&paths) {
                assert_eq!(path_cache.at(path), json.at(path), "{path}");
            }
        }
    }
}
