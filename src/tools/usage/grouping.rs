//! What the rows of a bill are told apart by.

use std::str::FromStr;

use strum::{IntoStaticStr, VariantArray};

/// The most names of models that one key has rows for. Some engines answer to any name that a client makes up.
pub const MAX_MODELS: usize = 1024;
/// It stands for a key's models beyond [`MAX_MODELS`].
pub const OTHER_MODELS: &str = "(other)";

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Dimension {
    Key,
    Model,
    ServedModel,
    Surface,
    Month,
    Day,
    Hour,
}

/// Distinct dimensions in the order of their columns, written as `key,model,day`.
#[derive(Clone)]
pub struct Grouping(Vec<Dimension>);

#[derive(Debug, thiserror::Error)]
pub enum GroupingError {
    #[error("`{0}` is nothing to group by; there are {names}", names = Dimension::names())]
    Unknown(String),
    #[error("{0} is named twice")]
    Twice(&'static str),
}

impl Dimension {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Returns whether the values are names that someone chose, and not the gateway's own times.
    pub fn is_name(self) -> bool {
        !matches!(self, Self::Month | Self::Day | Self::Hour)
    }

    fn names() -> String {
        Vec::from_iter(Self::VARIANTS.iter().map(|dimension| dimension.name())).join(", ")
    }
}

impl Grouping {
    pub fn dimensions(&self) -> &[Dimension] {
        &self.0
    }
}

impl FromStr for Grouping {
    type Err = GroupingError;

    fn from_str(text: &str) -> Result<Self, GroupingError> {
        let mut dimensions = Vec::new();
        for name in text.split(',').map(str::trim) {
            let known = Dimension::VARIANTS.iter().find(|dimension| dimension.name() == name);
            let dimension = *known.ok_or_else(|| GroupingError::Unknown(name.to_owned()))?;
            if dimensions.contains(&dimension) {
                return Err(GroupingError::Twice(dimension.name()));
            }
            dimensions.push(dimension);
        }
        Ok(Self(dimensions))
    }
}
