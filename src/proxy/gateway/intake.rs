//! Who is calling, which endpoint, and what no caller may ask for.

use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Version, header};

use crate::core::config::{Config, Key};
use crate::core::engine::{Cause, Endpoint, Failure, Surface};
use crate::core::sampling::RequestBody;

/// With these SGLang takes a data-parallel rank from the body. The last is its earlier name.
const RANK_FIELDS: [&str; 3] = ["routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank"];
const RANK_HEADER: &str = "x-data-parallel-rank";

#[derive(Clone, Copy, Default)]
pub struct Caller<'c> {
    pub name: Option<&'c str>,
    pub key: Option<&'c Key>,
}

impl<'c> Caller<'c> {
    pub fn of(config: &'c Config, headers: &HeaderMap) -> Result<Self, Failure> {
        let given = [bearer(headers), headers.get("x-api-key").map(|value| value.as_bytes())];
        let gave_none = given[1].is_none() && !headers.contains_key(header::AUTHORIZATION);
        match given.into_iter().find_map(|secret| config.key(secret?)) {
            Some((name, key)) => Ok(Self { name: Some(name), key: Some(key) }),
            None if config.keys.is_empty() => Ok(Self::default()),
            // A mistyped key must not pass as anonymous, and so escape its rules.
            None if config.anonymous && gave_none => Ok(Self::default()),
            None => Err(Failure::new(
                Cause::InvalidKey,
                "send a valid key, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            )),
        }
    }
}

/// The secret in `Authorization: Bearer SECRET`.
pub fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, secret) =
        headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(secret.trim_ascii())
}

/// Paths match letter for letter: engines decode `%63ompletions`, and no rule would see it.
pub fn endpoint(config: &Config, method: &Method, path: &str) -> Result<&'static Endpoint, Failure> {
    let (endpoint, methods): (_, &[Method]) = match (Endpoint::find(path), stored_response(path)) {
        (Some(endpoint), _) => (endpoint, &[Method::POST]),
        _ if config.pass_paths.iter().any(|passed| passed == path) => return Ok(&Endpoint::OTHER),
        _ if path == Endpoint::MODELS.path => (&Endpoint::MODELS, &[Method::GET]),
        (_, Some(_)) if path.ends_with("/cancel") => (&Endpoint::STORED_RESPONSE, &[Method::POST]),
        (_, Some(_)) => (&Endpoint::STORED_RESPONSE, &[Method::GET, Method::DELETE]),
        _ if ["/health", "/healthz", "/ready", "/readyz", "/metrics"].contains(&path) => {
            let message = "/healthz, /readyz and /metrics are on the admin port, not on this one";
            return Err(Failure::new(Cause::UnknownPath, message).got(path));
        }
        _ => {
            let nearest = Endpoint::ALL.iter().chain([&Endpoint::MODELS]).map(|endpoint| endpoint.path);
            let typed = &path[..path.floor_char_boundary(64)];
            let nearest = nearest.min_by_key(|known| strsim::levenshtein(typed, known)).unwrap_or_default();
            let message =
                format!("this path is not served; the nearest is {nearest}, and pass_paths opens others");
            return Err(Failure::new(Cause::UnknownPath, message).got(path));
        }
    };
    match methods.contains(method) {
        true => Ok(endpoint),
        // A browser's preflight, which is the engine's to answer.
        false if method == Method::OPTIONS => Ok(&Endpoint::OTHER),
        false => {
            Err(Failure::new(Cause::WrongMethod, format!("this path takes {}", methods[0]))
                .got(method.as_str()))
        }
    }
}

/// The id in `/v1/responses/ID` or `/v1/responses/ID/cancel`.
pub fn stored_response(path: &str) -> Option<&str> {
    let rest = path.strip_prefix(Endpoint::STORED_RESPONSE.path)?;
    let id = rest.strip_suffix("/cancel").unwrap_or(rest);
    // The engines keep other routes here too, such as `render`.
    (id.starts_with("resp") && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)))
        .then_some(id)
}

/// The gateway picks the rank, unless clients may set its header.
pub fn refuse_rank(config: &Config, request: &RequestBody) -> Result<(), Failure> {
    let members = request.body.members().iter();
    let mut picks =
        members.filter(|member| RANK_FIELDS.contains(&&*member.name) && member.value.raw() != "null");
    match picks.next().filter(|_| config.pass_headers.iter().all(|name| name != RANK_HEADER)) {
        Some(pick) => {
            let message =
                format!("{} picks one of the engine's ranks, which clients may not; leave it out", pick.name);
            Err(Failure::about(Cause::AgainstRule, &pick.name, message))
        }
        None => Ok(()),
    }
}

/// HTTP/2 may split the cookies over several headers, where the engine's HTTP/1.1 allows one.
pub fn join_cookies(head: &mut Parts) {
    if head.version == Version::HTTP_2 && head.headers.contains_key(header::COOKIE) {
        let crumbs: Vec<_> = head.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        let joined = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]));
        head.headers.extend(joined.ok().map(|joined| (Some(header::COOKIE), joined)));
    }
}

/// For a request that is only explained: refuses one that would never be planned.
pub fn has_plan(config: &Config, endpoint: &Endpoint, body: &[u8]) -> Result<(), Failure> {
    if body.len() > config.limits.body {
        return Err(super::upload::too_large(config.limits.body));
    }
    match endpoint.surface {
        Surface::Feedback => {
            Err(Failure::new(Cause::UnknownPath, "feedback goes to no backend, so it has no plan"))
        }
        _ => Ok(()),
    }
}
