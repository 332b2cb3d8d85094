//! When keys expire, and what the operator is told beforehand.

use jiff::{SignedDuration, Timestamp};
use toml::Value;

use super::Config;
use super::error::BuildError;
use super::located::Located;

/// The operator is warned this long before a key expires.
const NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

impl Config {
    /// Returns a sentence for each key that has expired or soon will.
    pub fn expiring_keys(&self, now: Timestamp) -> impl Iterator<Item = String> {
        self.keys.iter().filter_map(move |(name, key)| {
            let expires = key.expires.filter(|expires| expires.duration_since(now) <= NOTICE)?;
            Some(format!("key `{name}` {} at {expires}", if expires <= now { "expired" } else { "expires" }))
        })
    }
}

/// Reads `expires`, with or without quotes. A date alone is the start of that day in UTC.
pub(super) fn expires(raw: &Located<Value>) -> Result<Timestamp, BuildError> {
    let text = match raw.get_ref() {
        Value::String(text) => text.trim().to_owned(),
        Value::Datetime(time) => time.to_string(),
        _ => String::new(),
    };
    text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()).map_err(|_| {
        let message = "expires takes a date like \"2030-06-30\", or a time with its offset like \"2030-06-30T18:00:00Z\"";
        BuildError::at(raw, message)
    })
}
