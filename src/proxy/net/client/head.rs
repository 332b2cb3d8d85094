//! The head of a request as bytes, and that of a reply from bytes.

use std::io;
use std::mem::MaybeUninit;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version, header, request};

use super::invalid;

const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// The gateway adds about this many of its own.
const SPARE_HEADERS: usize = 6;

/// `length` is the body's. The types of `head` admit no line break.
pub fn write(head: &request::Parts, length: usize) -> Vec<u8> {
    let mut text = Vec::with_capacity(512);
    let mut line = |parts: &[&[u8]]| {
        parts.iter().for_each(|part| text.extend_from_slice(part));
        text.extend_from_slice(b"\r\n");
    };
    let (mark, query) = head.uri.query().map_or(("", ""), |query| ("?", query));
    line(&[head.method.as_str(), " ", head.uri.path(), mark, query, " HTTP/1.1"].map(str::as_bytes));
    // Without a user's name and password.
    let host = head.uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    line(&[b"host: ", host.unwrap_or_default().as_bytes()]);
    for (name, value) in &head.headers {
        if !matches!(*name, header::HOST | header::CONTENT_LENGTH | header::TRANSFER_ENCODING) {
            line(&[name.as_ref(), b": ", value.as_bytes()]);
        }
    }
    if length > 0 || matches!(head.method, Method::POST | Method::PUT | Method::PATCH) {
        line(&[b"content-length: ", HeaderValue::from(length).as_bytes()]);
    }
    line(&[]);
    text
}

/// The head of the final reply and the length of all up to its end, once `text` holds that.
pub fn read(text: &[u8]) -> io::Result<Option<(Response<()>, usize)>> {
    let mut start = 0;
    loop {
        let (mut slots, mut head) =
            ([const { MaybeUninit::uninit() }; MAX_HEADERS], httparse::Response::new(&mut []));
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
        } else if status.is_informational() {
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

/// The values share one copy of `text`.
fn headers(parsed: &[httparse::Header], text: &[u8]) -> io::Result<HeaderMap> {
    let (mut headers, copy) =
        (HeaderMap::with_capacity(parsed.len() + SPARE_HEADERS), Bytes::copy_from_slice(text));
    for httparse::Header { name, value } in parsed {
        let at = value.as_ptr().addr() - text.as_ptr().addr();
        let value = HeaderValue::from_maybe_shared(copy.slice(at..at + value.len())).map_err(invalid)?;
        headers.append(HeaderName::from_bytes(name.as_bytes()).map_err(invalid)?, value);
    }
    // A coding outranks a length, which would mislead whoever gets these headers next.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    Ok(headers)
}
