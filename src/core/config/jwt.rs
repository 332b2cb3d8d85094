//! The `[jwt]` table.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use url::{Host, Url};

use super::Outside;
use super::error::BuildError;
use super::jwks::KeySet;
use super::quantity::{RawTime, time};
use super::raw::{Named, RawKey, Text};
use super::read::{parse_one, parse_optional};

const DEFAULT_REFRESH: Duration = Duration::from_secs(300);
const MAX_CLAIM_NAME: usize = 200;
/// These claims describe the token, and not its holder.
const NOT_ABOUT_THE_CALLER: [&str; 6] = ["iss", "aud", "exp", "nbf", "iat", "jti"];

/// The identity provider whose tokens stand for keys.
#[derive(Debug)]
pub struct Jwt {
    pub issuer: String,
    pub audience: String,
    pub jwks: Jwks,
    /// The claim that names the key.
    pub claim: String,
    /// The claim that says who called.
    pub subject_claim: String,
    pub refresh_every: Duration,
    /// The name of the key that each value of the claim stands for.
    pub key_names: BTreeMap<String, String>,
}

/// Where the provider's public keys come from.
#[derive(Debug, PartialEq)]
pub enum Jwks {
    File(Arc<KeySet>),
    Url(String),
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct RawJwt {
    /// What a token's iss must be, letter for letter.
    issuer: Text,
    /// What a token's aud must be or contain.
    audience: Text,
    /// The provider's public keys: an https URL, or a file.
    jwks: Text,
    /// The claim that names the key. It is a string or a list, and dots lead into objects.
    claim: Text,
    /// The claim that records give as the subject.
    #[cfg_attr(test, schemars(extend("default" = "sub")))]
    subject_claim: Option<Text>,
    /// How often a JWKS at a URL is fetched again.
    #[cfg_attr(test, schemars(extend("default" = "5m")))]
    refresh_every: Option<RawTime>,
}

impl Jwt {
    pub fn url(&self) -> Option<&str> {
        match &self.jwks {
            Jwks::Url(url) => Some(url),
            Jwks::File(_) => None,
        }
    }
}

impl RawJwt {
    pub fn build(&self, keys: &Named<RawKey>, outside: &Outside) -> Result<Jwt, BuildError> {
        let refresh_every = parse_optional(&self.refresh_every, |text| time(text, Duration::from_secs(1)))?;
        let subject_claim = parse_optional(&self.subject_claim, |name| claim("subject_claim", name))?;
        let jwt = Jwt {
            issuer: parse_one(&self.issuer, issuer)?,
            audience: parse_one(&self.audience, |text| exact_text("audience", text))?,
            jwks: parse_one(&self.jwks, |text| jwks(text, outside))?,
            claim: parse_one(&self.claim, |name| claim("claim", name))?,
            subject_claim: subject_claim.unwrap_or("sub".into()),
            refresh_every: refresh_every.unwrap_or(DEFAULT_REFRESH),
            key_names: names_by_claim_value(keys)?,
        };
        if jwt.key_names.is_empty() {
            let message =
                format!("there is no key that the claim `{}` could name; add [keys.NAME]", jwt.claim);
            return Err(BuildError::at(&self.claim, message));
        }
        Ok(jwt)
    }
}

fn names_by_claim_value(keys: &Named<RawKey>) -> Result<BTreeMap<String, String>, BuildError> {
    let mut names = BTreeMap::new();
    for (name, key) in keys {
        for value in key.claim_values.as_deref().unwrap_or(std::slice::from_ref(name)) {
            if value.get_ref().is_empty() {
                return Err(BuildError::at(value, format!("key `{name}` has an empty claim value")));
            }
            if let Some(other) = names.insert(value.get_ref().clone(), name.get_ref().clone())
                && other != *name.get_ref()
            {
                let message = format!("the claim value `{value}` names both `{other}` and `{name}`");
                return Err(BuildError::at(value, message));
            }
        }
    }
    Ok(names)
}

/// Reads a value that is compared with a token's, where a stray space would refuse every caller.
fn exact_text(setting: &str, text: &str) -> Result<String, String> {
    if text.is_empty() || text != text.trim() || text.contains(char::is_control) {
        return Err(format!(
            "jwt.{setting} is empty, or has space around it; write it as the tokens have it"
        ));
    }
    Ok(text.to_owned())
}

fn issuer(text: &str) -> Result<String, String> {
    if text.contains("/.well-known/") {
        return Err("jwt.issuer is the tokens' `iss`, which ends before /.well-known/".into());
    }
    exact_text("issuer", text)
}

fn claim(setting: &str, name: &str) -> Result<String, String> {
    if NOT_ABOUT_THE_CALLER.contains(&name) {
        return Err(format!(
            "jwt.{setting}: `{name}` says nothing of the caller; use one like `sub` or `groups`"
        ));
    }
    let is_path = !name.split('.').any(str::is_empty) && !name.starts_with(['$', '/']);
    if !is_path || name.len() > MAX_CLAIM_NAME {
        return Err(format!(
            "jwt.{setting} is not a claim's name; write it like `groups` or `realm_access.roles`"
        ));
    }
    exact_text(setting, name)
}

fn jwks(text: &str, outside: &Outside) -> Result<Jwks, String> {
    let text = text.trim();
    if text.starts_with('{') {
        return Err("jwt.jwks takes a URL or a file's path; save the keys to a file".into());
    }
    if text.contains("://") {
        return jwks_url(text).map(Jwks::Url).map_err(|why| format!("jwt.jwks: {why}"));
    }
    let path = text.strip_prefix("file:").unwrap_or(text);
    let json = (outside.file)(&outside.folder.join(path)).map_err(|why| format!("jwt.jwks: {why}"))?;
    let keys = KeySet::parse(json.as_bytes()).map_err(|why| format!("jwt.jwks: {path}: {why}"))?;
    Ok(Jwks::File(Arc::new(keys)))
}

fn jwks_url(text: &str) -> Result<String, String> {
    let mut url = Url::parse(text).map_err(|error| format!("not a URL ({error})"))?;
    url.set_fragment(None);
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    if url.scheme() != "https" && !(url.scheme() == "http" && is_loopback) {
        return Err("use https or a file, since whoever can alter these keys can pass as any caller".into());
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the URL holds a user name or a password".into());
    }
    if url.path().ends_with("/openid-configuration") {
        return Err(super::JwksError::Discovery.to_string());
    }
    url.as_str().parse::<http::Uri>().map_err(|error| format!("not a URL ({error})"))?;
    Ok(url.into())
}
