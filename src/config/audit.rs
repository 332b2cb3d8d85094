//! The `[audit]` table.

use std::path::PathBuf;

use serde::Deserialize;

use super::build::{optional, secret};
use super::error::Fault;
use super::file::Text;
use super::{Outside, Overrides};

#[derive(Debug, PartialEq)]
pub struct Audit {
    pub dir: PathBuf,
    /// Derived from `secret`.
    pub key: Option<blake3::Hash>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Written {
    dir: Option<String>,
    secret: Option<Text>,
}

impl Written {
    pub fn build(&self, outside: &Outside, flags: &Overrides) -> Result<Audit, Fault> {
        let dir = flags.audit_dir.clone().or_else(|| self.dir.as_ref().map(|dir| outside.folder.join(dir)));
        let key = |secret: String| blake3::derive_key("tokenweir audit key 1", secret.as_bytes()).into();
        Ok(Audit {
            dir: dir.unwrap_or_else(|| "audit".into()),
            key: optional(&self.secret, |text| secret(text, outside))?.map(key),
        })
    }
}
