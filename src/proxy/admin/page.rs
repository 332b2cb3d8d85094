//! The console's files. They hold no data, and are served as they are written.

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, Response, header};
use http_body_util::Full;

/// The page may load only its own files. It may not run inline code, be framed, or turn text into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

pub struct StaticFile {
    name: &'static str,
    text: &'static str,
}

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(StaticFile { name: $name, text: include_str!(concat!("page/", $name)) }),*] };
}

const FILES: &[StaticFile] = files![
    "index.html",
    "console.css",
    "icon.svg",
    "address.js",
    "api.js",
    "cache.js",
    "dom.js",
    "experiments.js",
    "explain.js",
    "findings.js",
    "format.js",
    "guards.js",
    "keys.js",
    "load.js",
    "main.js",
    "measurements.js",
    "overview.js",
    "parameters.js",
    "plot.js",
    "recent.js",
    "record.js",
    "request.js",
    "uplot-1.6.32/LICENSE",
    "uplot-1.6.32/uPlot.iife.min.js",
    "uplot-1.6.32/uPlot.min.css",
    "verdicts.js",
];

/// Returns the file that a request asks for, if it asks for one.
pub fn file(head: &Parts) -> Option<&'static StaticFile> {
    if !matches!(head.method, Method::GET | Method::HEAD) {
        return None;
    }
    let name = match head.uri.path() {
        "/" => "index.html",
        path => path.strip_prefix("/console/")?,
    };
    FILES.iter().find(|file| file.name == name)
}

impl StaticFile {
    pub fn reply(&self) -> Response<Full<Bytes>> {
        let content_type = match self.name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("js") => "text/javascript; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/plain; charset=utf-8",
        };
        let mut reply = Response::new(Full::from(self.text));
        for (name, value) in [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::REFERRER_POLICY, "same-origin"),
        ] {
            reply.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        reply
    }
}
