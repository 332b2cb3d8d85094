//! Strings, enum values and objects that borrow from the JSON text that they were read from.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A string that is copied only if it has an escape. serde would always copy a bare `Cow` inside an `Option`.
#[derive(Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A value of the enum `T`, or a value that a later release has added to it. The default, for an absent key, is
/// empty text.
#[derive(Deserialize)]
#[serde(transparent, bound(deserialize = "'de: 'a"))]
pub struct OpenEnum<'a, T> {
    text: Text<'a>,
    #[serde(skip)]
    of: PhantomData<T>,
}

/// The members of an object, in their order.
pub struct Members<'a, T>(Vec<(Text<'a>, T)>);

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl<T> OpenEnum<'_, T> {
    /// Returns the value as the log spells it, whether or not it is known.
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl<T: DeserializeOwned + PartialEq> OpenEnum<'_, T> {
    /// Returns `None` for a value that this release does not know.
    pub fn known(&self) -> Option<T> {
        T::deserialize(StrDeserializer::<UnknownValue>::new(&self.text)).ok()
    }

    pub fn is(&self, value: T) -> bool {
        self.known() == Some(value)
    }
}

impl<T> Default for OpenEnum<'_, T> {
    fn default() -> Self {
        Self { text: Text::default(), of: PhantomData }
    }
}

/// An error without a message, so that an unknown value costs no allocation.
#[derive(Debug, thiserror::Error)]
#[error("the value is not known")]
struct UnknownValue;

impl de::Error for UnknownValue {
    fn custom<M: fmt::Display>(_: M) -> Self {
        Self
    }
}

impl<T> Members<'_, T> {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    /// Returns the last member of this name, as most readers of JSON do.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.0.iter().rfind(|(own, _)| &**own == name).map(|(_, value)| value)
    }

    pub fn into_owned(self) -> Vec<(String, T)> {
        self.0.into_iter().map(|(name, value)| (name.0.into_owned(), value)).collect()
    }
}

impl<T> Default for Members<'_, T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de: 'a, 'a, T: Deserialize<'de>> Deserialize<'de> for Members<'a, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MembersVisitor(PhantomData))
    }
}

struct MembersVisitor<'a, T>(PhantomData<Members<'a, T>>);

impl<'de: 'a, 'a, T: Deserialize<'de>> Visitor<'de> for MembersVisitor<'a, T> {
    type Value = Members<'a, T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some(member) = map.next_entry()? {
            members.push(member);
        }
        Ok(Members(members))
    }
}
