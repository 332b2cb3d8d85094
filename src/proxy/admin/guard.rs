//! Decides who may use the admin port.

use http::request::Parts;
use http::{Method, StatusCode};

use super::AdminError;
use crate::core::config::{Config, SecretHash};
use crate::core::request::{bearer, is_from_browser, is_origin_of, is_own_host, requested_host};
use crate::proxy::net::OverLimit;

pub const NO_TOKEN: &str =
    "the admin port is not on loopback and has no admin_token, so it serves only metrics and health";

/// Checks a request against the admin port's rules.
pub fn admit(config: &Config, head: &Parts) -> Result<(), AdminError> {
    let path = head.uri.path();
    if matches!(path, "/healthz" | "/readyz") {
        return Ok(());
    }
    // Health checks pass even over the limit, so that idle scrapers cannot get the process killed.
    if head.extensions.get::<OverLimit>().is_some() {
        return Err(AdminError::new(StatusCode::SERVICE_UNAVAILABLE, "too many connections"));
    }
    let host = requested_host(head);
    if is_cross_origin(head, host) {
        return Err(AdminError::new(
            StatusCode::FORBIDDEN,
            "a web page of another origin cannot use the admin port",
        ));
    }
    let token = config.admin_token;
    let loopback = config.admin_is_loopback();
    if token.is_some() && token == bearer(&head.headers).map(SecretHash::of) {
        return Ok(());
    }
    // The console's files hold no data, and it is they that ask for the token.
    if token.is_some() && super::page::file(head).is_some() {
        return Ok(());
    }
    // This stops DNS rebinding: a page can point a name of its own at this address, and is then of the same origin.
    // Scrapers on other machines are exempt, because they use names that we cannot know.
    let has_foreign_host = (loopback || is_from_browser(head))
        && host.is_some_and(|host| !is_own_host(&config.admin_hosts, host));
    match token {
        Some(_) if path != "/metrics" => Err(AdminError::new(
            StatusCode::UNAUTHORIZED,
            "send the admin token, as `Authorization: Bearer TOKEN`",
        )),
        None if path != "/metrics" && !loopback => Err(AdminError::new(StatusCode::FORBIDDEN, NO_TOKEN)),
        _ if has_foreign_host => Err(AdminError::new(
            StatusCode::FORBIDDEN,
            "the admin port does not go by this name; use its address, or add the name to admin_hosts",
        )),
        _ => Ok(()),
    }
}

fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a [u8]> {
    head.headers.get(name).map(|value| value.as_bytes())
}

/// Returns whether a page of another origin made the request. Browsers set the headers that say so, and no page can
/// change them.
fn is_cross_origin(head: &Parts, host: Option<&[u8]>) -> bool {
    // The page that a link is on cannot read where it leads.
    let follows_link = head.method == Method::GET && header(head, "sec-fetch-dest") == Some(b"document");
    header(head, "origin").is_some_and(|origin| !is_origin_of(origin, host))
        || header(head, "sec-fetch-site")
            .is_some_and(|site| !matches!(site, b"same-origin" | b"none") && !follows_link)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    /// Returns the statuses of `/healthz`, `/metrics` and `/api/state`.
    fn statuses(config: &str, headers: &[(&str, &str)]) -> [u16; 3] {
        ["/healthz", "/metrics", "/api/state"].map(|path| {
            let request = headers
                .iter()
                .fold(http::Request::get(path), |request, (name, value)| request.header(*name, *value));
            let head = request.body(()).unwrap().into_parts().0;
            admit(&parse(config).unwrap(), &head).map_or_else(|error| error.status.as_u16(), |()| 200)
        })
    }

    #[test]
    fn beyond_loopback_all_but_metrics_and_health_need_the_token() {
        let open = "admin = '0.0.0.0:8081'";
        let name = ("host", "gateway.internal:8081");
        let guarded = format!("{open}\nadmin_token = 'env:T'");
        assert_eq!(statuses(open, &[name]), [200, 200, 403]);
        assert_eq!(statuses(open, &[("host", "127.0.0.1"), ("authorization", "Bearer ")]), [200, 200, 403]);
        assert_eq!(statuses(&guarded, &[name]), [200, 200, 401]);
        assert_eq!(statuses(&guarded, &[name, ("authorization", "Bearer U")]), [200, 200, 401]);
        assert_eq!(statuses(&guarded, &[name, ("authorization", "Bearer T")]), [200; 3]);
        assert_eq!(statuses(&guarded, &[name, ("user-agent", "Mozilla/5.0")]), [200, 403, 401]);
    }

    #[test]
    fn the_consoles_files_need_no_token_where_one_can_be_given() {
        let head =
            http::Request::get("/").header("host", "gateway.internal").body(()).unwrap().into_parts().0;
        let configs = ["", "admin = '0.0.0.0:8081'", "admin = '0.0.0.0:8081'\nadmin_token = 'env:T'"];
        assert_eq!(configs.map(|config| admit(&parse(config).unwrap(), &head).is_ok()), [false, false, true]);
    }

    #[test]
    fn on_loopback_only_its_own_names_work() {
        for host in ["localhost:8081", "LOCALHOST.", "127.0.0.1:8081", "[::1]:8081", "ops.test:443"] {
            assert_eq!(statuses("admin_hosts = ['Ops.test']", &[("host", host)]), [200; 3], "{host}");
        }
        for host in ["page.test:8081", "localhost.page.test", "127.0.0.1.page.test", ""] {
            assert_eq!(statuses("", &[("host", host)]), [200, 403, 403], "{host}");
        }
    }
}
