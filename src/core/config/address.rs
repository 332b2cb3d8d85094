//! Parses addresses as people type them.

use std::fmt;
use std::net::{AddrParseError, SocketAddr};
use std::str::FromStr;

use url::Url;

/// The URL at which an engine's routes start. It has no trailing slash and no `/v1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BaseUrl(String);

#[derive(Debug, thiserror::Error)]
#[error("not an engine's address ({0}); write it like http://gpu-1:8000")]
pub struct BadUrl(String);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on `{text}`; write an IP address and a port, like 127.0.0.1:8080")]
pub struct BadListenAddress {
    text: String,
    source: AddrParseError,
}

/// The paths that people paste along with the address, longest first.
const PASTED_PATHS: [&str; 4] = ["/v1/chat/completions", "/v1/completions", "/v1/models", "/v1"];

impl BaseUrl {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the scheme, the host and the port.
    pub fn origin(&self) -> &str {
        self.0.match_indices('/').nth(2).map_or(&self.0, |(path_start, _)| &self.0[..path_start])
    }

    /// Returns the host, which for IPv6 is in brackets.
    pub fn host(&self) -> String {
        Url::parse(&self.0).ok().and_then(|url| url.host_str().map(Into::into)).unwrap_or_default()
    }

    pub fn join(&self, path: &str) -> String {
        format!("{}{path}", self.0)
    }
}

impl FromStr for BaseUrl {
    type Err = BadUrl;

    fn from_str(text: &str) -> Result<Self, BadUrl> {
        let text = text.trim();
        let port = text.strip_prefix(':').unwrap_or(text);
        let full = if port.parse::<u16>().is_ok() {
            format!("http://127.0.0.1:{port}")
        } else if text.contains(":/") {
            text.to_owned()
        } else {
            format!("http://{text}")
        };
        let url = Url::parse(&full).map_err(|error| BadUrl(error.to_string()))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(BadUrl(format!("the scheme is {}, not http or https", url.scheme())));
        }
        // The address is a metric label and appears in every record.
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(BadUrl("it holds a user name, a password or a query".into()));
        }
        let path = url.path().trim_end_matches('/');
        let path = PASTED_PATHS.iter().find_map(|route| path.strip_suffix(route)).unwrap_or(path);
        let base = format!("{}{}", url.origin().ascii_serialization(), path.trim_end_matches('/'));
        base.parse::<http::Uri>().map_err(|error| BadUrl(error.to_string()))?;
        Ok(Self(base))
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Parses an address to listen on. A port alone means loopback.
pub fn listen_address(text: &str) -> Result<SocketAddr, BadListenAddress> {
    let bare = text.trim().trim_start_matches("http://").trim_end_matches('/');
    let port = bare.strip_prefix("localhost").unwrap_or(bare).trim_start_matches(':');
    if let Ok(port) = port.parse() {
        return Ok(SocketAddr::from(([127, 0, 0, 1], port)));
    }
    bare.parse().map_err(|source| BadListenAddress { text: text.into(), source })
}

/// Returns the URL of the route `path` on an OTLP collector. `text` may end in that path already.
pub(super) fn collector_url(text: &str, path: &str) -> Result<String, &'static str> {
    match text.trim_end_matches('/').trim_end_matches(path).parse::<BaseUrl>() {
        Ok(base) => Ok(base.join(path)),
        Err(_) => Err("write an address like http://collector:4318"),
    }
}

/// Parses a name as a `Host` header has it, and drops its port.
pub(super) fn host_name(text: &str) -> Result<String, &'static str> {
    match text.trim().parse::<http::uri::Authority>() {
        Ok(authority) if !text.contains(['*', '@']) => Ok(authority.host().trim_end_matches('.').to_owned()),
        _ => Err("write one whole name, like gateway.internal"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_means_what_the_person_meant() {
        for (typed, meant) in [
            ("http://gpu-1:8000/", "http://gpu-1:8000"),
            ("http://gpu-1:8000/v1", "http://gpu-1:8000"),
            (" HTTP://GPU-1:8000/v1/ ", "http://gpu-1:8000"),
            ("gpu-1:8000", "http://gpu-1:8000"),
            ("localhost:8000/v1/chat/completions", "http://localhost:8000"),
            ("[::1]:8000/v1", "http://[::1]:8000"),
            (":8000", "http://127.0.0.1:8000"),
            ("8000", "http://127.0.0.1:8000"),
            ("https://example.org/qwen/v1", "https://example.org/qwen"),
        ] {
            assert_eq!(typed.parse::<BaseUrl>().unwrap().as_str(), meant, "{typed}");
        }
    }

    #[test]
    fn a_bad_url_names_the_cause_and_no_secret() {
        for (typed, cause) in
            [("", "empty host"), ("ftp://a", "ftp"), ("a:99999", "port"), ("http://u:hunter2@a", "password")]
        {
            let error = typed.parse::<BaseUrl>().unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
