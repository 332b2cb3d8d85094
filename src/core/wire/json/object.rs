//! An object whose members were listed once, for many look-ups.

use std::borrow::Cow;

use super::{Json, Kind, first_step};

/// An object's members in order, duplicates included.
#[derive(Clone, Debug, Default)]
pub struct Object<'a>(pub(super) Vec<Member<'a>>);

#[derive(Clone, Debug)]
pub struct Member<'a> {
    /// The decoded key, so that `"temper\u0061ture"` is found as `temperature`.
    pub name: Cow<'a, str>,
    pub key: Json<'a>,
    pub value: Json<'a>,
}

impl<'a> Object<'a> {
    pub const MAX_MEMBERS: usize = 1024;
    /// The capacity that holds most requests and events in one allocation.
    const USUAL_MEMBERS: usize = 11;

    /// Lists an object's members. Returns `None` for any other kind of value, or beyond [`Self::MAX_MEMBERS`].
    pub fn of(json: Json<'a>) -> Option<Self> {
        Self::listing(json, |member| member)
    }

    pub(super) fn listing<'j>(json: Json<'j>, keep: impl Fn(Member<'j>) -> Member<'a>) -> Option<Self> {
        if json.kind() != Kind::Object {
            return None;
        }
        let mut members = Vec::with_capacity(Self::USUAL_MEMBERS);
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

    /// Returns the bytes that the list takes, with the names that had to be decoded.
    pub fn heap_size(&self) -> usize {
        let decoded = |member: &Member| match &member.name {
            Cow::Owned(name) => name.capacity(),
            Cow::Borrowed(_) => 0,
        };
        self.0.capacity() * size_of::<Member>() + self.0.iter().map(decoded).sum::<usize>()
    }

    /// Returns the last member of this name, even if it is `null`.
    pub fn get(&self, name: &str) -> Option<Json<'a>> {
        self.0.iter().rev().find(|member| member.name == name).map(|member| member.value)
    }

    /// Follows a path as [`Json::at`] does.
    pub fn at(&self, path: &str) -> Option<Json<'a>> {
        let (name, rest) = first_step(path);
        let value = self.get(name)?;
        rest.map_or(value.non_null(), |rest| value.at(rest))
    }

    /// Returns the names that occur more than once.
    pub fn duplicates(&self) -> impl Iterator<Item = &str> {
        let mut names: Vec<&str> = self.0.iter().map(|member| &*member.name).collect();
        names.sort_unstable();
        (1..names.len()).filter_map(move |i| (names[i] == names[i - 1]).then_some(names[i]))
    }
}
