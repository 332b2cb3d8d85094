//! Where a request says whose it is: the unit of an experiment, or a session.

use http::HeaderName;

#[derive(Debug)]
pub enum Unit {
    Header(HeaderName),
    Body(String),
    Key,
}

pub(super) fn unit(text: &str) -> Result<Unit, String> {
    let unit = match text.split_once(':') {
        Some(("header", name)) => name.trim().parse().ok().map(Unit::Header),
        Some(("body", path)) => {
            Some(path.trim()).filter(|path| !path.is_empty()).map(|path| Unit::Body(path.into()))
        }
        _ => (text == "key").then_some(Unit::Key),
    };
    unit.ok_or_else(|| "write \"header:NAME\", \"body:PATH\" (like body:metadata.user_id) or \"key\"".into())
}
