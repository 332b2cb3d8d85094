//! The `[audit]` table.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::{Span, SpanRelativeTo};
use serde::Deserialize;

use super::build::{optional, secret};
use super::error::Fault;
use super::file::Text;
use super::{Outside, Overrides};

#[derive(Clone, Debug, PartialEq)]
pub struct Audit {
    pub dir: PathBuf,
    /// Derived from `secret`.
    pub key: Option<blake3::Hash>,
    pub required: bool,
    pub stdout: bool,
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
    dir: Option<String>,
    secret: Option<Text>,
    required: bool,
    stdout: bool,
    rotate_size: Option<Text>,
    rotate_every: Option<Text>,
    retain: Option<Text>,
    content: Option<WrittenContent>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenContent {
    dir: String,
    max_body: Option<Text>,
    max_total: Option<Text>,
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
        let dir = flags.audit_dir.clone().or_else(|| self.dir.as_ref().map(|dir| outside.folder.join(dir)));
        Ok(Audit {
            dir: dir.unwrap_or_else(|| "audit".into()),
            key: optional(&self.secret, |text| Audit::key_of(text, outside))?,
            required: self.required,
            stdout: self.stdout,
            rotate_size: optional(&self.rotate_size, size)?.unwrap_or(ROTATE_SIZE),
            rotate_every: optional(&self.rotate_every, time)?.unwrap_or(ROTATE_EVERY),
            retain: optional(&self.retain, time)?,
            content: self.content.as_ref().map(|content| content.build(outside)).transpose()?,
        })
    }
}

impl WrittenContent {
    fn build(&self, outside: &Outside) -> Result<Content, Fault> {
        let body = |text: &str| match size(text)? {
            bytes if bytes > 4 << 20 => Err("write a size of at most 4MiB".into()),
            bytes => Ok(bytes),
        };
        Ok(Content {
            dir: outside.folder.join(&self.dir),
            max_body: optional(&self.max_body, body)?.unwrap_or(MAX_BODY),
            max_total: optional(&self.max_total, size)?.unwrap_or(MAX_TOTAL),
        })
    }
}

fn size(text: &str) -> Result<u64, String> {
    let bytes = text.trim().parse::<ByteSize>().ok().map(|size| size.as_u64());
    bytes.filter(|bytes| *bytes >= 1024).ok_or("write a size of at least 1KiB, like \"64MiB\"".into())
}

fn time(text: &str) -> Result<Duration, String> {
    // Someone who writes "6m" for six months must not lose the log after six minutes.
    let (text, hint) = (text.trim(), "write a time of at least 1s, like \"90min\", \"12h\" or \"180d\"");
    if text.strip_suffix('m').is_some_and(|rest| rest.trim_end().parse::<u64>().is_ok()) {
        return Err(format!("{text} could be minutes or months; {hint}"));
    }
    let span = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let time = span.ok().and_then(|time| Duration::try_from(time).ok());
    time.filter(|time| time.as_secs() >= 1).ok_or(hint.into())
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
        for vague in ["6m", "6 months", "30", "0s", "-1d"] {
            assert!(time(vague).is_err(), "{vague}");
        }
    }
}
