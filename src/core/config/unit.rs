//! The places where a request can name its experiment unit or its session.

use http::HeaderName;

/// A place in a request that identifies a user or a session.
#[derive(Debug)]
pub enum Unit {
    Header(HeaderName),
    /// A dotted path into the JSON body.
    Body(String),
    /// The name of the caller's key.
    Key,
}

impl Unit {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        const HINT: &str = "write \"header:NAME\", \"body:PATH\" (like body:metadata.user_id) or \"key\"";
        match text.split_once(':') {
            Some(("header", name)) => name.trim().parse().map(Self::Header).map_err(|_| HINT),
            Some(("body", path)) if !path.trim().is_empty() => Ok(Self::Body(path.trim().into())),
            None if text == "key" => Ok(Self::Key),
            _ => Err(HINT),
        }
    }
}
