//! Who is calling, which endpoint, and with what body.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Method, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api::{Cause, Endpoint, Failure};
use crate::config::{Config, Key, Size};

#[derive(Clone, Copy, Default)]
pub struct Caller<'c> {
    pub name: Option<&'c str>,
    pub key: Option<&'c Key>,
}

/// A body, and its share of the memory for bodies.
pub struct Held {
    pub bytes: Bytes,
    _share: Option<OwnedSemaphorePermit>,
}

impl<'c> Caller<'c> {
    pub fn of(config: &'c Config, headers: &HeaderMap) -> Result<Self, Failure> {
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, secret) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then_some(secret.trim_ascii())
        });
        let given = [bearer, headers.get("x-api-key").map(|value| value.as_bytes())];
        match given.into_iter().find_map(|secret| config.key(secret?)) {
            Some((name, key)) => Ok(Self { name: Some(name), key: Some(key) }),
            None if config.keys.is_empty() => Ok(Self::default()),
            // A mistyped key must not pass as anonymous, and so escape its rules.
            None if config.anonymous && given == [None, None] => Ok(Self::default()),
            None => Err(Failure::new(
                Cause::InvalidKey,
                "send a valid key, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            )),
        }
    }
}

/// Paths match letter for letter: engines decode `%63ompletions`, and no rule would see it.
pub fn endpoint(config: &Config, method: &Method, path: &str) -> Result<&'static Endpoint, Failure> {
    let (endpoint, methods): (_, &[Method]) = match (Endpoint::find(path), stored_response(path)) {
        (Some(endpoint), _) => (endpoint, &[Method::POST]),
        _ if config.pass_paths.iter().any(|passed| passed == path) => return Ok(&Endpoint::OTHER),
        _ if path == Endpoint::MODELS.path => (&Endpoint::MODELS, &[Method::GET]),
        (_, Some(_)) if path.ends_with("/cancel") => (&Endpoint::STORED_RESPONSE, &[Method::POST]),
        (_, Some(_)) => (&Endpoint::STORED_RESPONSE, &[Method::GET, Method::DELETE]),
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

pub async fn read(mut body: Incoming, config: &Config, budget: &Arc<Semaphore>) -> Result<Held, Failure> {
    let (most, silence) = (config.limits.body, config.deadlines.read);
    let too_large = || Failure::new(Cause::BodyTooLarge, format!("the body is over {}", Size(most as u64)));
    if body.size_hint().lower() > most as u64 {
        return Err(too_large());
    }
    let (mut bytes, mut share) = (BytesMut::new(), None::<OwnedSemaphorePermit>);
    let too_slow = |_| Failure::new(Cause::BodyTooSlow, format!("no more of the body came for {silence:?}"));
    while let Some(frame) = tokio::time::timeout(silence, body.frame()).await.map_err(too_slow)? {
        let frame =
            frame.map_err(|_| Failure::new(Cause::BodyBroken, "the body broke off before its end"))?;
        let Ok(data) = frame.into_data() else { continue };
        if bytes.len() + data.len() > most {
            return Err(too_large());
        }
        let more = budget.clone().try_acquire_many_owned(data.len() as u32);
        let more = more.map_err(|_| {
            Failure::new(Cause::Overloaded, "the gateway holds all the request bodies that it can; try again")
        })?;
        match &mut share {
            Some(share) => share.merge(more),
            None => share = Some(more),
        }
        bytes.extend_from_slice(&data);
    }
    Ok(Held { bytes: bytes.freeze(), _share: share })
}
