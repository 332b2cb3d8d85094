//! Keeps web pages from using a gateway that asks for no key.
//!
//! A page has two ways in. It can point a name of its own at the gateway's address (DNS rebinding), which shows in
//! `Host`. Or it can send from its own origin, which shows in `Origin` and `Sec-Fetch-Site`. Browsers set all three,
//! and no page can change them.

use std::net::IpAddr;

use http::request::Parts;
use http::uri::Authority;
use http::{Method, header};

use crate::core::config::{ANY_ORIGIN, Config};
use crate::core::engine::{Cause, Failure};

/// No public DNS server answers for these, so a site on the internet cannot rebind them.
const PRIVATE_SUFFIXES: [&str; 3] = [".internal", ".local", ".home.arpa"];

/// Returns why a request without a key must be refused, if a foreign page may have sent it.
pub fn check_page(config: &Config, head: &Parts) -> Result<(), Failure> {
    let host = requested_host(head);
    if let Some(host) = host
        && may_be_rebound(config, head, host)
    {
        let message = "the gateway does not go by this name; use its address, or add the name to `hosts`";
        return Err(Failure::new(Cause::HostForbidden, message).got(&String::from_utf8_lossy(host)));
    }
    let origin = value(head, "origin");
    let is_foreign = match value(head, "sec-fetch-site") {
        // A page's CORS request to another origin always has an `Origin`, so this is a desktop program's.
        Some(_) if origin.is_none() && value(head, "sec-fetch-mode") == Some(b"cors") => false,
        // This holds even behind a proxy that changes `Host`.
        Some(site) => !matches!(site, b"same-origin" | b"none"),
        None => origin.is_some_and(|origin| !is_origin_of(origin, host)),
    };
    if !is_foreign || is_allowed_origin(config, origin) {
        return Ok(());
    }
    // Engines allow every origin by default, so their CORS policy cannot guard a port that is meant to be private.
    if config.listens_on_loopback() || config.origins.is_some() || is_form_post(head) {
        let message = "a page of another origin cannot use the gateway without a key; add it to `origins`";
        let origin = String::from_utf8_lossy(origin.unwrap_or(b"no origin"));
        return Err(Failure::new(Cause::OriginForbidden, message).got(&origin));
    }
    Ok(())
}

/// Returns the name and port that the client asked for. HTTP/2 has them in the URI.
pub fn requested_host(head: &Parts) -> Option<&[u8]> {
    head.uri.authority().map(|host| host.as_str().as_bytes()).or_else(|| value(head, "host"))
}

/// Returns whether `host` is an address, `localhost` or one of `names`. A name that starts with a dot is a suffix.
pub fn is_own_host(names: &[String], host: &[u8]) -> bool {
    name_in(host).is_some_and(|name| {
        let matches = |own: &String| {
            let own = own.to_ascii_lowercase();
            name == own || (own.starts_with('.') && name.ends_with(&own))
        };
        name.parse::<IpAddr>().is_ok() || is_localhost(&name) || names.iter().any(matches)
    })
}

/// Returns whether a page with this origin was served by `host`.
pub fn is_origin_of(origin: &[u8], host: Option<&[u8]>) -> bool {
    web_host(origin).zip(host).is_some_and(|(origin, host)| origin.eq_ignore_ascii_case(host))
}

/// A browser sends `Origin` with all but a GET or HEAD, so only on those does its agent's name have to tell.
pub fn is_from_browser(head: &Parts) -> bool {
    let has_browsers_name = value(head, "user-agent").is_some_and(|agent| agent.starts_with(b"Mozilla/"));
    head.headers.contains_key(header::ORIGIN)
        || head.headers.contains_key("sec-fetch-site")
        || (head.method.is_safe() && has_browsers_name)
}

/// On loopback a public name is refused from any client, since a page can hide its browser's name on a GET.
fn may_be_rebound(config: &Config, head: &Parts, host: &[u8]) -> bool {
    let is_private =
        |name: String| !name.contains('.') || PRIVATE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
    let is_checked =
        is_from_browser(head) || (config.listens_on_loopback() && !name_in(host).is_some_and(is_private));
    is_checked && !is_own_host(&config.hosts, host)
}

/// Pages on the browser's own machine are allowed, and so are the schemes of extensions and desktop programs.
fn is_allowed_origin(config: &Config, origin: Option<&[u8]>) -> bool {
    let is_listed = |listed: &String| listed == ANY_ORIGIN || Some(listed.as_bytes()) == origin;
    let is_local = |origin: &[u8]| match web_host(origin) {
        Some(host) => name_in(host)
            .is_some_and(|name| is_localhost(&name) || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())),
        // Any site can make a page whose origin is `null`.
        None => origin.windows(3).any(|part| part == b"://"),
    };
    config.origins.iter().flatten().any(is_listed) || origin.is_some_and(is_local)
}

/// Returns whether a browser would send this POST without first asking the engines by a preflight.
fn is_form_post(head: &Parts) -> bool {
    let media_type = value(head, "content-type").and_then(|text| text.split(|&byte| byte == b';').next());
    let is_json = media_type.is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"application/json"));
    head.method == Method::POST && !is_json && super::bearer(&head.headers).is_none()
}

fn web_host(origin: &[u8]) -> Option<&[u8]> {
    origin.strip_prefix(b"http://").or_else(|| origin.strip_prefix(b"https://"))
}

/// Returns a host's name or address in lower case, without its port, brackets or final dot.
fn name_in(host: &[u8]) -> Option<String> {
    let authority = Authority::try_from(host).ok()?;
    Some(authority.host().trim_end_matches('.').trim_matches(['[', ']']).to_ascii_lowercase())
}

fn is_localhost(name: &str) -> bool {
    name == "localhost" || name.ends_with(".localhost")
}

fn value<'h>(head: &'h Parts, name: &str) -> Option<&'h [u8]> {
    head.headers.get(name).map(|value| value.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    const OPEN: &str = "listen = '0.0.0.0:8080'";
    const JSON: &str = "content-type: application/json";
    const HOST: Option<Cause> = Some(Cause::HostForbidden);
    const ORIGIN: Option<Cause> = Some(Cause::OriginForbidden);

    fn refusal(config: &str, method: &str, headers: &[&str]) -> Option<Cause> {
        let mut request = http::Request::builder().method(method);
        for (name, value) in headers.iter().map(|line| line.split_once(": ").unwrap()) {
            request = request.header(name, value);
        }
        let head = request.body(()).unwrap().into_parts().0;
        check_page(&parse(config).unwrap(), &head).err().map(|failure| failure.cause)
    }

    #[test]
    fn a_name_that_a_page_could_own_is_refused_unless_it_is_listed() {
        let listed = "hosts = ['LLM.example.com', '*.tunnel.test']";
        // The columns are a program and a browser on loopback, and then both beyond it.
        for (host, expected) in [
            ("127.0.0.1:8080", [None; 4]),
            ("[::1]:8080", [None; 4]),
            ("LOCALHOST.:1", [None; 4]),
            ("app.localhost", [None; 4]),
            ("llm.example.com:443", [None; 4]),
            ("a.tunnel.test", [None; 4]),
            ("gateway:8080", [None, HOST, None, HOST]),
            ("host.docker.internal:8080", [None, HOST, None, HOST]),
            ("page.test:8080", [HOST, HOST, None, HOST]),
            ("page.test.", [HOST, HOST, None, HOST]),
            ("localhost.page.test", [HOST, HOST, None, HOST]),
            ("127.0.0.1.page.test", [HOST, HOST, None, HOST]),
            ("notunnel.test", [HOST, HOST, None, HOST]),
            ("x.llm.example.com", [HOST, HOST, None, HOST]),
        ] {
            let (name, origin) = (format!("host: {host}"), format!("origin: http://{host}"));
            let refusals = [listed.to_owned(), format!("{listed}\n{OPEN}")].map(|config| {
                [refusal(&config, "GET", &[&name]), refusal(&config, "POST", &[&name, &origin, JSON])]
            });
            assert_eq!(refusals.concat(), expected, "{host}");
        }
        assert_eq!(refusal(OPEN, "GET", &["host: page.test", "user-agent: Mozilla/5.0"]), HOST);
        // PowerShell names itself as a browser does, and Node's fetch sends one of their headers.
        let program = ["host: llm.test", "user-agent: Mozilla/5.0 PowerShell/7", "sec-fetch-mode: cors"];
        assert_eq!(refusal(OPEN, "POST", &program), None);
    }

    #[test]
    fn on_loopback_only_local_and_listed_origins_pass() {
        let config = "origins = ['HTTPS://Chat.test:443/']";
        for (origin, expected) in [
            ("https://chat.test", None),
            ("http://localhost:3000", None),
            ("http://[::1]:3000", None),
            ("chrome-extension://abc", None),
            ("http://chat.test", ORIGIN),
            ("https://chat.test.page.test", ORIGIN),
            ("http://localhost.page.test", ORIGIN),
            ("http://192.0.2.1", ORIGIN),
            ("null", ORIGIN),
        ] {
            let origin = format!("origin: {origin}");
            for other in [JSON, "content-type: text/plain", "sec-fetch-site: cross-site"] {
                let headers = ["host: 127.0.0.1:8080", &origin, other];
                assert_eq!(refusal(config, "POST", &headers), expected, "{headers:?}");
                assert_eq!(refusal("origins = ['*']", "POST", &headers), None);
            }
        }
        for (mode, expected) in [("no-cors", ORIGIN), ("navigate", ORIGIN), ("cors", None)] {
            let without_origin = ["sec-fetch-site: cross-site", &format!("sec-fetch-mode: {mode}")];
            assert_eq!(
                ["GET", "POST"].map(|method| refusal("", method, &without_origin)),
                [expected; 2],
                "{mode}"
            );
        }
        assert_eq!(refusal("", "GET", &["sec-fetch-site: none"]), None);
        let proxied = ["host: 127.0.0.1:8080", "origin: https://app.test", "sec-fetch-site: same-origin"];
        assert_eq!(refusal("", "POST", &proxied), None);
        let preflight = ["origin: https://app.test", "access-control-request-method: POST"];
        assert_eq!(["", OPEN].map(|config| refusal(config, "OPTIONS", &preflight)), [ORIGIN, None]);
    }

    #[test]
    fn beyond_loopback_the_engines_judge_what_has_had_a_preflight() {
        for (other, expected) in [
            (JSON, None),
            ("authorization: Bearer engines", None),
            ("authorization: Basic c3RvcmVk", ORIGIN),
            ("content-type: text/plain; application/json", ORIGIN),
            ("content-type: multipart/form-data; boundary=a", ORIGIN),
            ("accept: */*", ORIGIN),
        ] {
            let headers = ["origin: https://page.test", other];
            assert_eq!(refusal(OPEN, "POST", &headers), expected, "{other}");
            for origins in ["[]", "['https://chat.test']"] {
                assert_eq!(refusal(&format!("{OPEN}\norigins = {origins}"), "POST", &headers), ORIGIN);
            }
        }
    }
}
