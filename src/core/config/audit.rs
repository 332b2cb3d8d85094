//! The `[audit]` table.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::address::collector_url;
use super::error::BuildError;
use super::located::Located;
use super::quantity::{self, BadQuantity, RawSize, RawTime};
use super::raw::Text;
use super::read::{key_names, parse_optional, share};
use super::secret::{SecretError, read_secret};
use super::{Key, Outside, Overrides};

/// The settings of the audit log. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Audit {
    pub dir: PathBuf,
    /// The key of the hash chain and the digests, which is derived from `secret`.
    pub key: Option<blake3::Hash>,
    /// A reply ends only once its record is on disk.
    pub required: bool,
    /// Each line is also copied to standard output.
    pub stdout: bool,
    /// The URL at which an OTLP collector takes logs.
    pub otlp: Option<String>,
    pub rotate_size: u64,
    pub rotate_every: Duration,
    pub retain: Option<Duration>,
    /// The oldest segments are deleted to keep all of them within this size.
    pub max_total: Option<u64>,
    pub content: Option<Content>,
}

/// The settings for capturing requests and replies. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Content {
    pub dir: PathBuf,
    pub max_body: u64,
    pub max_total: u64,
    /// The age at which an exchange is deleted.
    pub retain: Option<Duration>,
}

/// Which requests are captured, if any are.
#[derive(Debug)]
pub struct CaptureChoice {
    /// The keys whose requests are captured, or `None` for all callers.
    keys: Option<BTreeSet<String>>,
    share: f64,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawAudit {
    /// The folder of the log.
    #[cfg_attr(test, schemars(extend("default" = "audit")))]
    dir: Option<Text>,
    /// The secret that keys the hash chain and the digests, as env:NAME or file:PATH.
    #[cfg_attr(test, schemars(schema_with = "super::schema::secret"))]
    secret: Option<Text>,
    /// Whether a reply ends only once its record is on disk.
    required: bool,
    /// Whether each line is also copied to standard output.
    stdout: bool,
    /// An OTLP/HTTP collector that also gets each line, such as `http://collector:4318`.
    otlp: Option<Text>,
    /// The size at which a segment is closed.
    #[cfg_attr(test, schemars(extend("default" = "64MiB")))]
    rotate_size: Option<RawSize>,
    /// The age at which a segment is closed.
    #[cfg_attr(test, schemars(extend("default" = "24h")))]
    rotate_every: Option<RawTime>,
    /// The age at which a segment is deleted, such as 180d. By default none is.
    retain: Option<RawTime>,
    /// The size of all segments in the folder, beyond which the oldest are deleted. By default none is.
    max_total: Option<RawSize>,
    /// The capture of requests and replies.
    content: Option<RawContent>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct RawContent {
    /// The folder for captured requests and replies.
    #[cfg_attr(test, schemars(extend("default" = "content")))]
    dir: Option<Text>,
    /// The most that is kept of each body.
    #[cfg_attr(test, schemars(extend("default" = "256KiB")))]
    max_body: Option<RawSize>,
    /// The most that is kept in all.
    #[cfg_attr(test, schemars(extend("default" = "10GiB")))]
    max_total: Option<RawSize>,
    /// The age at which an exchange is deleted. By default it is the log's retain.
    retain: Option<RawTime>,
    /// The keys whose requests are captured. By default all callers' are.
    keys: Option<Vec<Text>>,
    /// The share of those requests that is captured.
    #[cfg_attr(test, schemars(range(min = 0, max = 1), extend("default" = 1)))]
    share: Option<Located<f64>>,
}

const DEFAULT_ROTATE_SIZE: u64 = 64 << 20;
/// The open segment is not compressed, so by default it takes only this fraction of `max_total`.
const SEGMENTS_IN_TOTAL: u64 = 8;
const MIN_SIZE: u64 = 1024;
const DEFAULT_ROTATE_EVERY: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_MAX_BODY: u64 = 256 << 10;
const DEFAULT_MAX_TOTAL: u64 = 10 << 30;

impl Audit {
    /// Derives the audit key from the secret that a reference such as `env:NAME` names.
    pub fn key_of(reference: &str, outside: &Outside) -> Result<blake3::Hash, SecretError> {
        Ok(blake3::derive_key("tokenweir audit key 1", read_secret(reference, outside)?.as_bytes()).into())
    }
}

impl CaptureChoice {
    /// `draw` is a random number from 0 up to 1.
    pub fn takes(&self, key: Option<&str>, draw: f64) -> bool {
        draw < self.share && self.keys.as_ref().is_none_or(|keys| key.is_some_and(|key| keys.contains(key)))
    }
}

impl RawAudit {
    pub fn capture_choice(&self, keys: &BTreeMap<String, Key>) -> Result<CaptureChoice, BuildError> {
        let Some(content) = &self.content else { return Ok(CaptureChoice { keys: None, share: 0.0 }) };
        Ok(CaptureChoice {
            keys: key_names(&content.keys, keys)?,
            share: share(&content.share, "share is a share of requests, from 0 to 1")?,
        })
    }

    pub fn build(&self, outside: &Outside, flags: &Overrides) -> Result<Audit, BuildError> {
        let dir = flags.audit_dir.clone().or(parse_optional(&self.dir, |dir| folder(dir, outside))?);
        let rotate_size = parse_optional(&self.rotate_size, size)?;
        let max_total = parse_optional(&self.max_total, |text| total_size(text, rotate_size))?;
        let share_of_total = max_total.map_or(u64::MAX, |total| total / SEGMENTS_IN_TOTAL);
        let retain = parse_optional(&self.retain, time)?;
        Ok(Audit {
            dir: dir.unwrap_or_else(|| "audit".into()),
            key: parse_optional(&self.secret, |text| Audit::key_of(text, outside))?,
            required: self.required,
            stdout: self.stdout,
            otlp: parse_optional(&self.otlp, |text| collector_url(text, "/v1/logs"))?,
            rotate_size: rotate_size.unwrap_or(share_of_total.clamp(MIN_SIZE, DEFAULT_ROTATE_SIZE)),
            rotate_every: parse_optional(&self.rotate_every, time)?.unwrap_or(DEFAULT_ROTATE_EVERY),
            retain,
            max_total,
            content: self.content.as_ref().map(|content| content.build(outside, retain)).transpose()?,
        })
    }
}

impl RawContent {
    fn build(&self, outside: &Outside, logs_retain: Option<Duration>) -> Result<Content, BuildError> {
        let body_size = |text: &str| quantity::size(text, 1024, 4 << 20);
        Ok(Content {
            dir: parse_optional(&self.dir, |dir| folder(dir, outside))?
                .unwrap_or_else(|| outside.folder.join("content")),
            max_body: parse_optional(&self.max_body, body_size)?.unwrap_or(DEFAULT_MAX_BODY),
            max_total: parse_optional(&self.max_total, size)?.unwrap_or(DEFAULT_MAX_TOTAL),
            retain: parse_optional(&self.retain, time)?.or(logs_retain),
        })
    }
}

fn folder(text: &str, outside: &Outside) -> Result<PathBuf, &'static str> {
    if text.starts_with('~') {
        return Err("only a shell expands ~; write the whole path");
    }
    Ok(outside.folder.join(text))
}

fn size(text: &str) -> Result<u64, BadQuantity> {
    quantity::size(text, MIN_SIZE, u64::MAX)
}

fn total_size(text: &str, rotate_size: Option<u64>) -> Result<u64, String> {
    // With less, each segment would be deleted as soon as it closes.
    let least = rotate_size.unwrap_or(MIN_SIZE).saturating_mul(2);
    quantity::size(text, least, u64::MAX).map_err(|_| {
        format!(
            "write a size of at least {} (twice {}){}, or leave max_total out for no limit",
            quantity::Size(least),
            if rotate_size.is_some() { "rotate_size" } else { "the smallest rotate_size" },
            quantity::comma_hint(text)
        )
    })
}

fn time(text: &str) -> Result<Duration, String> {
    // Someone who writes "6m" for six months must not lose the log after six minutes.
    let text = text.trim();
    if text.strip_suffix(['m', 'M']).is_some_and(|number| number.trim_end().parse::<f64>().is_ok()) {
        return Err(format!(
            "{text} could be minutes or months; write a time like \"90min\", \"12h\" or \"180d\""
        ));
    }
    quantity::time(text, Duration::from_secs(1)).map_err(|error| error.to_string())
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
        assert_eq!(total_size("2MiB", Some(1 << 20)), Ok(2 << 20));
        assert!(total_size("1MiB", Some(1 << 20)).unwrap_err().contains("at least 2 MiB"));
        for vague in ["6m", "6 M", "1.5m", "6 months", "30", "0s", "-1d"] {
            assert!(time(vague).is_err(), "{vague}");
        }
    }

    #[test]
    fn every_refused_max_total_names_the_least_size_that_is_accepted() {
        for (rotate_size, least) in [(None, "2 KiB"), (Some(1 << 30), "2 GiB")] {
            for text in ["0", "off", "1KiB"] {
                let error = total_size(text, rotate_size).unwrap_err();
                assert!(error.contains(&format!("at least {least}")), "{error}");
            }
            assert!(total_size(least, rotate_size).is_ok());
        }
    }
}
