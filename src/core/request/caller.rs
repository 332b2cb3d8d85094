//! Who sent a request.

use http::{HeaderMap, header};

use crate::core::config::{Config, Key};
use crate::core::engine::{Cause, Failure};

/// How a request shows who sent it.
pub enum Credentials {
    /// A secret in its headers does.
    InHeaders,
    /// An operator asks what would happen to a request of the key with this name.
    KeyName(String),
    /// The gateway made the request itself. It needs no key, and no key's rules apply.
    Gateway,
}

/// The tenant that a request belongs to. Both fields are `None` for an anonymous caller.
#[derive(Clone, Copy, Default)]
pub struct Caller<'c> {
    pub name: Option<&'c str>,
    pub key: Option<&'c Key>,
}

impl<'c> Caller<'c> {
    pub fn identify(
        config: &'c Config,
        credentials: &Credentials,
        headers: &HeaderMap,
    ) -> Result<Self, Failure> {
        match credentials {
            Credentials::InHeaders => Self::authenticate(config, headers),
            Credentials::KeyName(name) => match config.keys.get_key_value(name) {
                Some((name, key)) => Ok(Self { name: Some(name), key: Some(key) }),
                None => Err(Failure::new(Cause::InvalidKey, "no key has this name").got(name)),
            },
            Credentials::Gateway => Ok(Self::default()),
        }
    }

    pub fn authenticate(config: &'c Config, headers: &HeaderMap) -> Result<Self, Failure> {
        if config.keys.is_empty() {
            return Ok(Self::default());
        }
        let api_key = headers.get("x-api-key").map(|value| value.as_bytes());
        for secret in [bearer(headers), api_key].into_iter().flatten() {
            if let Some((name, key)) = config.key(secret) {
                return Ok(Self { name: Some(name), key: Some(key) });
            }
        }
        // A mistyped key must not pass as anonymous, and so escape its rules.
        let sent_no_key = api_key.is_none() && !headers.contains_key(header::AUTHORIZATION);
        if config.anonymous && sent_no_key {
            return Ok(Self::default());
        }
        Err(Failure::new(
            Cause::InvalidKey,
            "send a valid key, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        ))
    }

    pub fn may_use(&self, model: &str) -> bool {
        self.key.is_none_or(|key| key.may_use(model))
    }
}

/// Returns the secret in `Authorization: Bearer SECRET`.
pub fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, secret) =
        headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(secret.trim_ascii())
}
