//! Who sent a request.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, header};
use jiff::Timestamp;

use super::token::{TokenError, VerifiedToken};
use crate::core::config::{Config, Key};
use crate::core::engine::{Cause, Failure};

/// With this header, a caller whose token names several keys chooses one.
const KEY_HEADER: &str = "x-tokenweir-key";
const MAX_KEYS_NAMED: usize = 10;

/// How a request shows who sent it.
pub enum Credentials {
    /// A secret or a token in its headers does.
    InHeaders,
    /// An operator asks what would happen to a request of the key with this name.
    KeyName(String),
    /// The gateway made the request itself. It needs no key, and no key's rules apply.
    Gateway,
}

/// What was established about a request's sender when it arrived. It travels in the extensions of the request's head,
/// so that a request which waits or is retried is not refused because its token or key has expired meanwhile.
#[derive(Clone)]
pub struct Admission {
    pub time: Timestamp,
    /// The result of verifying the request's token, if it has one.
    pub token: Option<Result<Arc<VerifiedToken>, TokenError>>,
    /// Why the request may not pass without a key, if a foreign page may have sent it.
    pub page_refusal: Option<Box<Failure>>,
}

/// The tenant that a request belongs to. Both fields are `None` for an anonymous caller.
#[derive(Clone, Copy, Default)]
pub struct Caller<'c> {
    pub name: Option<&'c str>,
    pub key: Option<&'c Key>,
}

impl<'c> Caller<'c> {
    pub fn identify(config: &'c Config, credentials: &Credentials, head: &Parts) -> Result<Self, Failure> {
        match credentials {
            Credentials::InHeaders => Self::authenticate(config, head),
            Credentials::KeyName(name) => Self::named(config, name, head),
            Credentials::Gateway => Ok(Self::default()),
        }
    }

    pub fn authenticate(config: &'c Config, head: &Parts) -> Result<Self, Failure> {
        let headers = &head.headers;
        // A mistyped key must not pass as anonymous, and so escape its rules.
        let sent_no_key =
            || !headers.contains_key("x-api-key") && !headers.contains_key(header::AUTHORIZATION);
        if config.keys.is_empty() || (config.anonymous && sent_no_key()) {
            return match Admission::page_refusal(head) {
                Some(refusal) => Err(refusal.clone()),
                None => Ok(Self::default()),
            };
        }
        if let Some((name, key)) = presented(headers).find_map(|secret| config.key(secret)) {
            return Self::unless_expired(name, key, head);
        }
        if let Some(jwt) = &config.jwt
            && let Some(Admission { time, token: Some(token), .. }) = head.extensions.get()
        {
            let token = token.as_ref().map_err(TokenError::clone)?;
            token.check_time(*time)?;
            return Self::named(config, chosen_key(token, &jwt.claim, headers)?, head);
        }
        Err(Failure::new(
            Cause::InvalidKey,
            "send a valid key, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        ))
    }

    pub fn may_use(&self, model: &str) -> bool {
        self.key.is_none_or(|key| key.may_use(model))
    }

    fn named(config: &'c Config, name: &str, head: &Parts) -> Result<Self, Failure> {
        match config.keys.get_key_value(name) {
            Some((name, key)) => Self::unless_expired(name, key, head),
            None => Err(Failure::new(Cause::InvalidKey, "no key has this name").got(name)),
        }
    }

    fn unless_expired(name: &'c str, key: &'c Key, head: &Parts) -> Result<Self, Failure> {
        if let Some(expires) = key.expires
            && head.extensions.get::<Admission>().is_none_or(|admission| admission.time >= expires)
        {
            let message =
                format!("key `{name}` expired at {expires}; ask the gateway's operator to renew it");
            return Err(Failure::new(Cause::KeyExpired, message));
        }
        Ok(Self { name: Some(name), key: Some(key) })
    }
}

impl Admission {
    pub fn page_refusal(head: &Parts) -> Option<&Failure> {
        head.extensions.get::<Self>()?.page_refusal.as_deref()
    }

    /// Returns who the provider says sent the request, even if the token has expired or names no key.
    pub fn subject(head: &Parts) -> Option<&str> {
        Some(&head.extensions.get::<Self>()?.token.as_ref()?.as_ref().ok()?.subject)
    }
}

/// Returns the key that a token stands for. Of several, none is picked for the caller, who would be billed to it.
fn chosen_key<'t>(token: &'t VerifiedToken, claim: &str, headers: &HeaderMap) -> Result<&'t str, Failure> {
    let wanted = headers.get(KEY_HEADER).map(|name| name.as_bytes());
    let mut matching = token.keys.iter().filter(|name| wanted.is_none_or(|wanted| wanted == name.as_bytes()));
    if let (Some(only), None) = (matching.next(), matching.next()) {
        return Ok(only);
    }
    let names = Vec::from_iter(token.keys.iter().take(MAX_KEYS_NAMED).map(String::as_str)).join(", ");
    let message = if token.keys.is_empty() {
        format!("the token's claim `{claim}` names no key of this gateway")
    } else if wanted.is_some() {
        format!("{KEY_HEADER} is none of the keys that the token's claim `{claim}` names ({names})")
    } else {
        format!(
            "the token's claim `{claim}` names several keys ({names}); choose one with `{KEY_HEADER}: NAME`"
        )
    };
    Err(Failure::new(Cause::InvalidToken, message))
}

/// Returns the JWT in a request's headers. A request that also has a key's secret goes by that.
pub fn presented_token<'h>(config: &Config, headers: &'h HeaderMap) -> Option<&'h [u8]> {
    let has_three_parts = |text: &&[u8]| text.split(|&byte| byte == b'.').count() == 3;
    let token = presented(headers).find(has_three_parts)?;
    presented(headers).all(|secret| config.key(secret).is_none()).then_some(token)
}

fn presented(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    [bearer(headers), headers.get("x-api-key").map(|value| value.as_bytes())].into_iter().flatten()
}

/// Returns the secret in `Authorization: Bearer SECRET`.
pub fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, secret) =
        headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(secret.trim_ascii())
}
