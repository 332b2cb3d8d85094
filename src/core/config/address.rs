//! Addresses as people type them.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use url::Url;

/// Where an engine's routes start: no trailing slash, no `/v1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BaseUrl(String);

#[derive(Debug, thiserror::Error)]
#[error("not an engine's address ({0}); write it like http://gpu-1:8000")]
pub struct BadUrl(String);

/// What people paste along with the address. Longest first.
const ROUTES: [&str; 4] = ["/v1/chat/completions", "/v1/completions", "/v1/models", "/v1"];

impl BaseUrl {
    pub fn as_str(&self) -> &str {
        &self.0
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
        // The address is a metric label and stands in every record.
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(BadUrl("it holds a user name, a password or a query".into()));
        }
        let path = url.path().trim_end_matches('/');
        let path = ROUTES.iter().find_map(|route| path.strip_suffix(route)).unwrap_or(path);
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

/// An address to listen on. A port alone means loopback.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let bare = text.trim().trim_start_matches("http://").trim_end_matches('/');
    let port = bare.strip_prefix("localhost").unwrap_or(bare).trim_start_matches(':');
    let address = port.parse().map(|port| SocketAddr::from(([127, 0, 0, 1], port))).or_else(|_| bare.parse());
    address.map_err(|_| {
        format!("cannot listen on `{text}`; write an IP address and a port, like 127.0.0.1:8080")
    })
}

/// An OTLP collector's route `path`, which the person may have written too.
pub(super) fn collector(text: &str, path: &str) -> Result<String, String> {
    let base = text.trim_end_matches('/').trim_end_matches(path).parse::<BaseUrl>();
    base.map(|base| base.join(path)).map_err(|_| "write an address like http://collector:4318".into())
}

/// A name as in a `Host` header. Its port does not count.
pub(super) fn host_name(text: &str) -> Result<String, String> {
    let authority = text.trim().parse::<http::uri::Authority>().ok().filter(|_| !text.contains(['*', '@']));
    let name = authority.map(|authority| authority.host().trim_end_matches('.').to_owned());
    name.ok_or("write one whole name, like gateway.internal".into())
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
