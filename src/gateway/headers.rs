//! Which headers cross the gateway, and the ones that it adds.

use std::fmt::Write;

use http::{HeaderMap, HeaderName, HeaderValue, header};

use crate::api::Value;
use crate::config::Config;
use crate::experiment::ARM_HEADER;
use crate::fleet::Backend;
use crate::record::Record;

pub const REQUEST_ID: &str = "x-request-id";
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// With these a client could pick a rank, jump the queue, override the body or have it decoded again.
const CONTROLS: [&str; 6] =
    ["x-tokenweir-", "x-override-", "x-data-parallel-rank", "x-vllm-", "x-sgl-", "x-body-compressed"];
/// nginx gives all of a reply's headers 4 KiB.
const MAX_WARNINGS: usize = 2000;

pub fn towards_engine(client: &HeaderMap, config: &Config, backend: &Backend, id: &str) -> HeaderMap {
    let mut headers = client.clone();
    remove_hop_by_hop(&mut headers);
    let is_control = |name: &&HeaderName| CONTROLS.iter().any(|control| name.as_str().starts_with(control));
    let controls = client.keys().filter(is_control).filter(|name| !config.pass_headers.contains(name));
    // We read the reply, so it must not be compressed.
    for name in
        controls.chain(&[header::HOST, header::CONTENT_LENGTH, header::EXPECT, header::ACCEPT_ENCODING])
    {
        headers.remove(name);
    }
    if !config.keys.is_empty() || backend.config.authorization.is_some() {
        headers.remove("x-api-key");
        headers.remove(header::AUTHORIZATION);
        headers.extend(backend.config.authorization.clone().map(|key| (header::AUTHORIZATION, key)));
    }
    if !headers.contains_key(REQUEST_ID) {
        set(&mut headers, REQUEST_ID, id);
    }
    headers
}

pub fn towards_client(headers: &mut HeaderMap, record: &Record, streams: bool) {
    remove_hop_by_hop(headers);
    hide_addresses(headers);
    if streams {
        // We may take an event out, or add an error.
        headers.remove(header::CONTENT_LENGTH);
    }
    set(headers, "x-tokenweir-id", &record.id);
    set(headers, REQUEST_ID, record.request_id.as_ref().unwrap_or(&record.id));
    let told = record.experiments.iter().filter(|(_, exposure)| !exposure.blind);
    let arms = told.filter_map(|(name, exposure)| Some(format!("{name}={}", exposure.arm.as_ref()?)));
    set(headers, ARM_HEADER, &arms.collect::<Vec<_>>().join(", "));
    // The values would give the arm away, and so would leaving them out only for the enrolled.
    if record.experiments.values().all(|exposure| !exposure.blind) {
        tell_params(headers, record);
    }
}

fn tell_params(headers: &mut HeaderMap, record: &Record) {
    let params = record.params.iter().filter_map(|(param, decision)| {
        Some(format!("{param}={};source={}", item(decision.effective.as_ref()?)?, decision.source))
    });
    set(headers, "x-tokenweir-params", &params.collect::<Vec<_>>().join(", "));
    let mut warnings = Vec::new();
    let mut length = 0;
    for warning in record.warnings.iter() {
        let short = format!("{};field={}", <&str>::from(warning.code), string(&warning.field));
        let full = format!("{short};message={}", string(&warning.message));
        let fits = [full, short].into_iter().find(|text| length + text.len() < MAX_WARNINGS);
        length += fits.as_ref().map_or(0, |text| text.len() + 2);
        warnings.extend(fits);
    }
    set(headers, "x-tokenweir-warnings", &warnings.join(", "));
}

/// A redirect keeps its path, and so leads back to the gateway.
fn hide_addresses(headers: &mut HeaderMap) {
    headers.remove(header::ALT_SVC);
    for name in [header::LOCATION, header::CONTENT_LOCATION] {
        let Some(value) = headers.remove(&name) else { continue };
        let path = http::Uri::try_from(value.as_bytes()).ok().and_then(|uri| uri.into_parts().path_and_query);
        let path = path.filter(|path| !path.as_str().starts_with("//"));
        headers.extend(path.and_then(|path| Some((name, path.as_str().parse().ok()?))));
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<_> = named.flat_map(|names| names.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// An empty value is no header.
fn set(headers: &mut HeaderMap, name: &'static str, value: &str) {
    match HeaderValue::from_str(value).ok().filter(|value| !value.is_empty()) {
        Some(value) => headers.insert(name, value),
        None => headers.remove(name),
    };
}

/// An RFC 8941 item. A number with more digits than that allows goes as a string, never rounded.
fn item(value: &Value) -> Option<String> {
    let text = value.json();
    let (whole, fraction) = text.trim_start_matches('-').split_once('.').unwrap_or((&text, ""));
    let fits = !text.contains('e')
        && whole.len() <= if fraction.is_empty() { 15 } else { 12 }
        && fraction.len() <= 3;
    match value {
        Value::Off => Some("none".into()),
        Value::Flag(flag) => Some(format!("?{}", u8::from(*flag))),
        Value::Integer(_) | Value::Number(_) => Some(if fits { text } else { string(&text) }),
        Value::Compound(_) => None,
    }
}

/// An RFC 8941 string, with what it cannot hold percent-encoded.
fn string(text: &str) -> String {
    let mut out = String::from('"');
    for byte in text.bytes() {
        match byte {
            b' '..=b'~' if !b"\"\\%".contains(&byte) => out.push(byte.into()),
            _ => write!(out, "%{byte:02x}").unwrap_or_default(),
        }
    }
    out + "\""
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_never_rounded_to_fit_a_header() {
        let values = [
            Value::Number(0.2),
            Value::Number(-2.0),
            Value::Number(0.0005),
            Value::Number(1e-9),
            Value::Integer(1 << 60),
            Value::Off,
        ];
        assert_eq!(
            values.map(|value| item(&value).unwrap()),
            ["0.2", "-2.0", "\"0.0005\"", "\"1e-9\"", "\"1152921504606846976\"", "none"]
        );
    }

    #[test]
    fn a_clients_key_stays_text() {
        assert_eq!(string("a\r\nb\"é"), "\"a%0d%0ab%22%c3%a9\"");
    }
}
