//! The `Content-Encoding` of a request's body.

use http::{HeaderMap, header};

use crate::core::engine::{Cause, Endpoint, Failure, Surface};

#[derive(Clone, Copy, PartialEq)]
pub enum ContentCoding {
    /// The body is used as it arrives.
    Identity,
    Gzip,
    Zstd,
}

impl ContentCoding {
    /// Removes a coding that the gateway undoes from `headers`, and returns it. Any other coding would hide the body
    /// from the rules, so it is refused unless the path is in `pass_paths`.
    pub fn take_from(headers: &mut HeaderMap, endpoint: &Endpoint) -> Result<Self, Failure> {
        if !headers.contains_key(header::CONTENT_ENCODING) {
            return Ok(Self::Identity);
        }
        let values: Vec<_> =
            headers.get_all(header::CONTENT_ENCODING).iter().map(|value| value.as_bytes()).collect();
        let coding = match String::from_utf8_lossy(&values.join(&b',')).to_lowercase().trim() {
            "" | "identity" => Self::Identity,
            "gzip" | "x-gzip" => Self::Gzip,
            "zstd" => Self::Zstd,
            _ if endpoint.surface == Surface::Other => return Ok(Self::Identity),
            other => {
                let message = "send the body as it is, or with `Content-Encoding: gzip` or `zstd`";
                return Err(Failure::new(Cause::UnknownEncoding, message).got(other));
            }
        };
        headers.remove(header::CONTENT_ENCODING);
        Ok(coding)
    }
}
