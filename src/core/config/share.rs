//! The `[share]` table.

use std::fmt;

use serde::Deserialize;
use url::Url;

use super::Outside;
use super::error::BuildError;
use super::raw::Text;
use super::read::{parse_one, parse_optional};
use super::secret::read_secret;

/// The Valkey or Redis through which replicas tell each other what they send.
#[derive(Clone, PartialEq)]
pub struct Share {
    /// The address, which never holds a password.
    pub url: Url,
    pub password: Option<String>,
    /// The key of the stream.
    pub name: String,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct RawShare {
    /// The address, such as `redis://valkey:6379`, or `rediss://` for TLS.
    url: Text,
    /// The password, as env:NAME or file:PATH.
    #[cfg_attr(test, schemars(schema_with = "super::schema::secret"))]
    #[serde(default)]
    password: Option<Text>,
    /// The key of the stream.
    #[cfg_attr(test, schemars(extend("default" = "tokenweir")))]
    name: Option<String>,
}

impl RawShare {
    pub fn build(&self, outside: &Outside) -> Result<Share, BuildError> {
        Ok(Share {
            url: parse_one(&self.url, url)?,
            password: parse_optional(&self.password, |reference| read_secret(reference, outside))?,
            name: self.name.clone().unwrap_or("tokenweir".into()),
        })
    }
}

fn url(text: &str) -> Result<Url, String> {
    const HINT: &str = "write an address like redis://valkey:6379, or rediss:// for TLS";
    let (scheme, rest) = text.trim().split_once("://").unwrap_or(("redis", text.trim()));
    let scheme = match scheme.to_ascii_lowercase().as_str() {
        "redis" | "valkey" => "redis",
        "rediss" | "valkeys" => "rediss",
        _ => return Err(HINT.into()),
    };
    let url = Url::parse(&format!("{scheme}://{rest}")).map_err(|error| format!("{error}; {HINT}"))?;
    if url.password().is_some() {
        return Err("the address holds a password; give it as password = \"env:NAME\"".into());
    }
    let database = url.path().trim_matches('/');
    let is_plain = url.query().is_none() && url.fragment().is_none();
    if !url.has_host() || !is_plain || !(database.is_empty() || database.parse::<u16>().is_ok()) {
        return Err(HINT.into());
    }
    Ok(url)
}

/// The password is left out.
impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name, self.url)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_means_what_the_person_meant_or_is_refused_without_its_password() {
        for (typed, meant) in [
            ("valkey:6379", "redis://valkey:6379"),
            (" valkey://a ", "redis://a"),
            ("REDISS://user@a:1/2", "rediss://user@a:1/2"),
        ] {
            assert_eq!(url(typed).unwrap().as_str(), meant);
        }
        for bad in ["", "http://a", "redis://a/b", "a:99999", "redis://:hunter2@a", "redis://a?pass=hunter2"]
        {
            assert!(!url(bad).unwrap_err().contains("hunter2"), "{bad}");
        }
    }
}
