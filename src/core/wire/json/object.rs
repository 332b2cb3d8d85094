//! An object whose members were listed once, for many look-ups.

use std::borrow::Cow;

use super::{Json, Kind, first_step};

#[derive(Clone, Debug, Default)]
pub struct Object<'a>(pub(super) Vec<Member<'a>>);

#[derive(Clone, Debug)]
pub struct Member<'a> {
    /// Decoded, so that `"temper\u0061ture"` is found.
    pub name: Cow<'a, str>,
    pub key: Json<'a>,
    pub value: Json<'a>,
}

impl<'a> Object<'a> {
    pub const MAX_MEMBERS: usize = 1024;
    /// Room for most requests and events in one allocation.
    const USUAL_MEMBERS: usize = 11;

    /// `None` for any other kind, and for an object with more than [`Self::MAX_MEMBERS`].
    pub fn of(json: Json<'a>) -> Option<Self> {
        Self::listing(json, |member| member)
    }

    pub(super) fn listing<'j>(json: Json<'j>, keep: impl Fn(Member<'j>) -> Member<'a>) -> Option<Self> {
        let mut members = (json.kind() == Kind::Object).then(|| Vec::with_capacity(Self::USUAL_MEMBERS))?;
        for member in json.members() {
            if members.len() == Self::MAX_MEMBERS {
                return None;
            }
            members.push(keep(member));
        }
        Some(Self(members))
    }

    pub fn members(&self) -> &[Member<'a>] {
        &self.0
    }

    /// The last member of this name, even if it is `null`.
    pub fn get(&self, name: &str) -> Option<Json<'a>> {
        self.0.iter().rev().find(|member| member.name == name).map(|member| member.value)
    }

    /// As [`Json::at`].
    pub fn at(&self, path: &str) -> Option<Json<'a>> {
        let (name, rest) = first_step(path);
        let value = self.get(name)?;
        rest.map_or(value.non_null(), |rest| value.at(rest))
    }

    /// The names that stand more than once.
    pub fn duplicates(&self) -> impl Iterator<Item = &str> {
        let mut names: Vec<&str> = self.0.iter().map(|member| &*member.name).collect();
        names.sort_unstable();
        (1..names.len()).filter_map(move |i| (names[i] == names[i - 1]).then_some(names[i]))
    }
}
