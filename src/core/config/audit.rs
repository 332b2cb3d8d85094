//! The `[audit]` table.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::address::collector;
use super::error::Fault;
use super::file::Text;
use super::quantity::{self, Amount};
use super::read::optional;
use super::secret::secret;
use super::{Outside, Overrides};

#[derive(Clone, Debug, PartialEq)]
pub struct Audit {
    pub dir: PathBuf,
    /// Derived from `secret`.
    pub key: Option<blake3::Hash>,
    pub required: bool,
    pub stdout: bool,
    /// Where an OTLP collector takes logs.
    pub otlp: Option<String>,
    pub rotate_size: u64,
    pub rotate_every: Duration,
    pub retain: Option<Duration>,
    pub content: Option<Content>,
}

/// Where requests and replies are captured, and how many bytes of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Content {
    pub dir: PathBuf,
    pub max_body: u64,
    pub max_total: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Written {
    dir: Option<Text>,
    secret: Option<Text>,
    required: bool,
    stdout: bool,
    otlp: Option<Text>,
    rotate_size: Option<Amount>,
    rotate_every: Option<Amount>,
    retain: Option<Amount>,
    content: Option<WrittenContent>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenContent {
    dir: Text,
    max_body: Option<Amount>,
    max_total: Option<Amount>,
}

const ROTATE_SIZE: u64 = 64 << 20;
const ROTATE_EVERY: Duration = Duration::from_secs(24 * 3600);
const MAX_BODY: u64 = 256 << 10;
const MAX_TOTAL: u64 = 10 << 30;

impl Audit {
    /// The key that a reference such as `env:NAME` stands for.
    pub fn key_of(reference: &str, outside: &Outside) -> Result<blake3::Hash, String> {
        Ok(blake3::derive_key("tokenweir audit key 1", secret(reference, outside)?.as_bytes()).into())
    }
}

impl Written {
    pub fn build(&self, outside: &Outside, flags: &Overrides) -> Result<Audit, Fault> {
        let dir = flags.audit_dir.clone().or(optional(&self.dir, |dir| folder(dir, outside))?);
        Ok(Audit {
            dir: dir.unwrap_or_else(|| "audit".into()),
            key: optional(&self.secret, |text| Audit::key_of(text, outside))?,
            required: self.required,
            stdout: self.stdout,
            otlp: optional(&self.otlp, |text| collector(text, "/v1/logs"))?,
            rotate_size: optional(&self.rotate_size, size)?.unwrap_or(ROTATE_SIZE),
            rotate_every: optional(&self.rotate_every, time)?.unwrap_or(ROTATE_EVERY),
            retain: optional(&self.retain, time)?,
            content: self.content.as_ref().map(|content| content.build(outside)).transpose()?,
        })
    }
}

impl WrittenContent {
    fn build(&self, outside: &Outside) -> Result<Content, Fault> {
        let body = |text: &str| quantity::size(text, 1024, 4 << 20);
        Ok(Content {
            dir: folder(self.dir.get_ref(), outside).map_err(|why| Fault::at(&self.dir, why))?,
            max_body: optional(&self.max_body, body)?.unwrap_or(MAX_BODY),
            max_total: optional(&self.max_total, size)?.unwrap_or(MAX_TOTAL),
        })
    }
}

fn folder(text: &str, outside: &Outside) -> Result<PathBuf, String> {
    match text.starts_with('~') {
        true => Err("only a shell expands ~; write the whole path".into()),
        false => Ok(outside.folder.join(text)),
    }
}

fn size(text: &str) -> Result<u64, String> {
    quantity::size(text, 1024, u64::MAX)
}

fn time(text: &str) -> Result<Duration, String> {
    // Someone who writes "6m" for six months must not lose the log after six minutes.
    let text = text.trim();
    match text.strip_suffix(['m', 'M']).is_some_and(|rest| rest.trim_end().parse::<f64>().is_ok()) {
        true => Err(format!(
            "{text} could be minutes or months; write a time like \"90min\", \"12h\" or \"180d\""
        )),
        false => quantity::time(text, Duration::from_secs(1)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_are_read_as_people_write_them_or_refused() {
        assert_eq!((size("64MiB"), size("1 GB")), (Ok(64 << 20), Ok(1_000_000_000)));
        assert_eq!(time("180d"), Ok(Duration::from_secs(180 * 86_400)));
        assert_eq!(time("90min"), Ok(Duration::from_secs(5400)));
        assert!(size("64").is_err());
        for vague in ["6m", "6 M", "1.5m", "6 months", "30", "0s", "-1d"] {
            assert!(time(vague).is_err(), "{vague}");
        }
    }
}
