//! Writes the head of a request, and parses that of a reply.

use std::io;
use std::mem::MaybeUninit;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version, header, request};

use super::invalid;

const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// The gateway adds about this many of its own.
const SPARE_HEADERS: usize = 7;

/// Returns the head of a request. It escapes nothing, because the types in `head` admit no line break.
pub fn write(head: &request::Parts, body_length: usize) -> Vec<u8> {
    let mut text = Vec::with_capacity(512);
    let mut line = |parts: &[&[u8]]| {
        for part in parts {
            text.extend_from_slice(part);
        }
        text.extend_from_slice(b"\r\n");
    };
    let (mark, query) = head.uri.query().map_or(("", ""), |query| ("?", query));
    line(&[head.method.as_str(), " ", head.uri.path(), mark, query, " HTTP/1.1"].map(str::as_bytes));
    // The host header leaves out the URL's user name and password.
    let host = head.uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    line(&[b"host: ", host.unwrap_or_default().as_bytes()]);
    for (name, value) in &head.headers {
        if !matches!(*name, header::HOST | header::CONTENT_LENGTH | header::TRANSFER_ENCODING) {
            line(&[name.as_ref(), b": ", value.as_bytes()]);
        }
    }
    if body_length > 0 || matches!(head.method, Method::POST | Method::PUT | Method::PATCH) {
        line(&[b"content-length: ", HeaderValue::from(body_length).as_bytes()]);
    }
    line(&[]);
    text
}

/// Returns the head of the final reply, after any 1xx ones, and the offset at which its body begins. Returns `None`
/// while `text` holds only a part of it.
pub fn read(text: &[u8]) -> io::Result<Option<(Response<()>, usize)>> {
    let mut start = 0;
    loop {
        let mut slots = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut []);
        let parsed = httparse::ParserConfig::default().parse_response_with_uninit_headers(
            &mut head,
            &text[start..],
            &mut slots,
        );
        let httparse::Status::Complete(length) = parsed.map_err(invalid)? else {
            return if text.len() < MAX_HEAD {
                Ok(None)
            } else {
                Err(invalid("the reply's head is too large"))
            };
        };
        let status = StatusCode::from_u16(head.code.unwrap_or_default()).map_err(invalid)?;
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return Err(invalid("the reply switches protocols"));
        }
        if status.is_informational() {
            start += length;
            continue;
        }
        let mut reply = Response::new(());
        *reply.status_mut() = status;
        *reply.version_mut() = if head.version == Some(1) { Version::HTTP_11 } else { Version::HTTP_10 };
        *reply.headers_mut() = headers(head.headers, &text[start..][..length])?;
        return Ok(Some((reply, start + length)));
    }
}

/// Returns the headers as a map whose values share one copy of `text`, which `parsed` points into.
fn headers(parsed: &[httparse::Header], text: &[u8]) -> io::Result<HeaderMap> {
    let mut headers = HeaderMap::with_capacity(parsed.len() + SPARE_HEADERS);
    let copy = Bytes::copy_from_slice(text);
    for httparse::Header { name, value } in parsed {
        let offset = value.as_ptr().addr() - text.as_ptr().addr();
        let value =
            HeaderValue::from_maybe_shared(copy.slice(offset..offset + value.len())).map_err(invalid)?;
        headers.append(HeaderName::from_bytes(name.as_bytes()).map_err(invalid)?, value);
    }
    // Transfer-Encoding overrides Content-Length, which would mislead whoever gets these headers next.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    Ok(headers)
}
