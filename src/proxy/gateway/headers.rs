//! Decides which headers cross the gateway, and adds the gateway's own.

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Version, header};

use crate::core::config::{Config, Pool};
use crate::core::experiment::ARM_HEADER;
use crate::core::journal::{REQUEST_ID_HEADER, ReplyFacts};
use crate::proxy::net::OWN_ID_PREFIX;

const REQUEST_ID: HeaderName = HeaderName::from_static(REQUEST_ID_HEADER);
/// Anthropic's SDK looks for the request's id under this name.
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");
const ID: HeaderName = HeaderName::from_static("x-tokenweir-id");
const ARM: HeaderName = HeaderName::from_static(ARM_HEADER);
const PARAMS: HeaderName = HeaderName::from_static("x-tokenweir-params");
const WARNINGS: HeaderName = HeaderName::from_static("x-tokenweir-warnings");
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
const CONTROL_PREFIXES: [&str; 7] = [
    "x-tokenweir-",
    "x-override-",
    "x-data-parallel-rank",
    "x-vllm-",
    "x-sgl-",
    "x-smg-",
    "x-body-compressed",
];
/// These are about the client's own connection.
const NOT_FOR_ENGINES: [&str; 3] = ["host", "content-length", "expect"];
const CREDENTIALS: [&str; 2] = ["authorization", "x-api-key"];

/// Joins the cookies into one header. HTTP/2 may split them over several, where the engine's HTTP/1.1 allows one.
pub fn join_cookies(head: &mut Parts) {
    if head.version == Version::HTTP_2 && head.headers.contains_key(header::COOKIE) {
        let cookies: Vec<_> =
            head.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..])) {
            head.headers.insert(header::COOKIE, joined);
        }
    }
}

/// Adds the gateway to `Via`, after the proxies that the request has come through.
pub fn add_via(head: &mut Parts) {
    let hop = match head.version {
        Version::HTTP_10 => "1.0 tokenweir",
        Version::HTTP_2 => "2 tokenweir",
        _ => "1.1 tokenweir",
    };
    head.headers.append(header::VIA, HeaderValue::from_static(hop));
}

/// Returns the headers for the engine: those of the client that may pass, the pool's credentials and a request id.
pub fn towards_engine(client: &HeaderMap, config: &Config, pool: &Pool, id: &str) -> HeaderMap {
    let is_hop_by_hop = is_hop_by_hop(client);
    let authorization = &pool.authorization;
    let withholds_credentials = !config.keys.is_empty() || authorization.is_some();
    let is_withheld = |name: &HeaderName| {
        let is_control = CONTROL_PREFIXES.iter().any(|control| name.as_str().starts_with(control));
        is_hop_by_hop(&name)
            || NOT_FOR_ENGINES.contains(&name.as_str())
            || (is_control && !config.pass_headers.contains(name))
            || (withholds_credentials && CREDENTIALS.contains(&name.as_str()))
    };
    let mut headers = HeaderMap::with_capacity(client.len() + 4);
    for (name, value) in client.iter().filter(|(name, _)| !is_withheld(name)) {
        headers.append(name, value.clone());
    }
    // We read the reply, so it must not be compressed. Without this header, any coding would be allowed.
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    if let Some(key) = authorization {
        headers.insert(header::AUTHORIZATION, key.clone());
    }
    // A client's request must not pass for one of the gateway's own in the engine's log.
    let looks_like_ours = |sent: &HeaderValue| sent.as_bytes().starts_with(OWN_ID_PREFIX.as_bytes());
    if !headers.contains_key(REQUEST_ID) || headers.get_all(REQUEST_ID).iter().any(looks_like_ours) {
        set_or_remove(&mut headers, REQUEST_ID, id);
    }
    headers
}

/// Sets each of these headers in turn, or removes it if it has no value.
pub fn replace(headers: &mut HeaderMap, replacements: &[(String, Option<String>)]) {
    for (name, value) in replacements {
        if let Ok(name) = name.parse() {
            set_or_remove(headers, name, value.as_deref().unwrap_or_default());
        }
    }
}

/// Removes the headers of a reply that must not reach the client, and adds the gateway's own.
pub fn towards_client(headers: &mut HeaderMap, facts: &ReplyFacts, is_stream: bool) {
    let hop_by_hop: Vec<_> = headers.keys().filter(is_hop_by_hop(headers)).cloned().collect();
    for name in hop_by_hop {
        headers.remove(name);
    }
    hide_addresses(headers);
    if is_stream {
        // We may take an event out, or add an error.
        headers.remove(header::CONTENT_LENGTH);
    }
    set_or_remove(headers, ID, facts.id);
    for name in [REQUEST_ID, ANTHROPIC_REQUEST_ID] {
        set_or_remove(headers, name, facts.request_id.unwrap_or(facts.id));
    }
    let mut arms = String::new();
    for (name, exposure) in facts.experiments {
        if !exposure.blind
            && let Some(arm) = &exposure.arm
        {
            if !arms.is_empty() {
                arms.push_str(", ");
            }
            arms.extend([name, "=", arm]);
        }
    }
    set_or_remove(headers, ARM, &arms);
    // The values would give the arm away, and so would leaving them out only for the enrolled.
    if facts.experiments.values().all(|exposure| !exposure.blind) {
        set_or_remove(headers, PARAMS, facts.params.header());
        set_or_remove(headers, WARNINGS, &facts.warnings.header());
    }
}

/// Takes the engine's address out of the headers. A redirect keeps its path, and so leads back to the gateway.
fn hide_addresses(headers: &mut HeaderMap) {
    headers.remove(header::ALT_SVC);
    for name in [header::LOCATION, header::CONTENT_LOCATION] {
        let Some(value) = headers.remove(&name) else { continue };
        if let Ok(uri) = http::Uri::try_from(value.as_bytes())
            && let Some(path) = uri.into_parts().path_and_query
            && !path.as_str().starts_with("//")
            && let Ok(path) = path.as_str().parse()
        {
            headers.insert(name, path);
        }
    }
}

/// Puts `root` back before the path of a redirect, for a client that reaches the gateway only under that prefix.
pub fn restore_root_path(headers: &mut HeaderMap, root: &str) {
    for name in [header::LOCATION, header::CONTENT_LOCATION] {
        if let Some(path) = headers.get_mut(name)
            && path.as_bytes().starts_with(b"/")
            && let Ok(whole) = HeaderValue::from_bytes(&[root.as_bytes(), path.as_bytes()].concat())
        {
            *path = whole;
        }
    }
}

/// Names the protocol to use in place of the one that was asked for, as every 426 must.
pub fn offer_plain_http(headers: &mut HeaderMap) {
    headers.insert(header::UPGRADE, HeaderValue::from_static("HTTP/1.1"));
    headers.append(header::CONNECTION, HeaderValue::from_static("upgrade"));
}

/// Returns a test of whether a header is for the next hop alone: by its nature, or because `Connection` names it.
fn is_hop_by_hop(headers: &HeaderMap) -> impl Fn(&&HeaderName) -> bool {
    let lists = headers.get_all(header::CONNECTION);
    move |name| {
        let mut named = lists.iter().flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
        HOP_BY_HOP.contains(&name.as_str())
            || named.any(|named| named.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
    }
}

/// Sets the header, or removes it if the value is empty.
fn set_or_remove(headers: &mut HeaderMap, name: HeaderName, value: &str) {
    match HeaderValue::from_str(value) {
        Ok(value) if !value.is_empty() => headers.insert(name, value),
        _ => headers.remove(name),
    };
}
