//! The identity provider as the gateway knows it: its current keys, and the tokens that they have verified.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use http::{HeaderValue, StatusCode, header};
use lru::LruCache;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::core::config::{Config, Jwks, JwksError, Jwt, KeySet};
use crate::core::request::{TokenError, VerifiedToken};
use crate::core::sync::lock;
use crate::proxy::net::{NetError, RestartSigns, Transport, fetch, own_request, own_request_id};

pub const FETCH_DEADLINE: Duration = Duration::from_secs(5);
/// Anyone can make up a `kid`, so tokens cause at most one fetch in this time.
const BETWEEN_PROMPTED_FETCHES: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// Beyond this many, the least recently used token is verified again at its next use.
const MAX_TOKENS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// One URL is in force, and a reload may be preparing another.
const MAX_URLS: NonZeroUsize = NonZeroUsize::new(2).unwrap();

pub struct IdentityProvider {
    transport: Arc<dyn Transport>,
    fetched: Mutex<LruCache<String, Fetched>>,
    /// Fetches take turns, so that a slow one cannot put back keys that a later one found withdrawn.
    fetch_lock: tokio::sync::Mutex<()>,
    /// When a token last prompted a fetch, and a channel that closes at that fetch's end.
    prompted: Mutex<Option<(Instant, watch::Receiver<()>)>>,
    /// The tokens are known by their hashes.
    verified: Mutex<LruCache<blake3::Hash, CachedToken>>,
}

struct Fetched {
    /// The last set that was good.
    keys: Option<Arc<KeySet>>,
    /// Why the last fetch failed, if it did.
    error: Option<String>,
    time: Instant,
}

/// A token's result, which holds only under the configuration and the keys that it was verified with.
struct CachedToken {
    token: Arc<VerifiedToken>,
    config: Weak<Config>,
    keys: Weak<KeySet>,
}

#[derive(Debug, thiserror::Error)]
#[error("jwt.jwks: {url}: {cause}")]
pub struct FetchError {
    url: String,
    cause: FetchCause,
}

#[derive(Debug, thiserror::Error)]
enum FetchCause {
    #[error(transparent)]
    Net(#[from] NetError),
    #[error("it answers {0}")]
    Status(StatusCode),
    #[error(transparent)]
    Content(#[from] JwksError),
}

impl IdentityProvider {
    pub fn new(transport: Arc<dyn Transport>) -> Arc<Self> {
        Arc::new(Self {
            transport,
            fetched: Mutex::new(LruCache::new(MAX_URLS)),
            fetch_lock: tokio::sync::Mutex::default(),
            prompted: Mutex::default(),
            // It is bounded in `verify`, so that a gateway without tokens allocates nothing for them.
            verified: Mutex::new(LruCache::unbounded()),
        })
    }

    /// Verifies a token under `config`, whose table `jwt` is. Only tokens that the provider has signed are cached.
    pub fn verify(
        &self,
        config: &Arc<Config>,
        jwt: &Jwt,
        token: &[u8],
    ) -> Result<Arc<VerifiedToken>, TokenError> {
        let keys = match &jwt.jwks {
            Jwks::File(keys) => keys.clone(),
            Jwks::Url(url) => self.keys_at(url).ok_or(TokenError::NoKeys)?,
        };
        let hash = blake3::hash(token);
        if let Some(cached) = lock(&self.verified).get(&hash)
            && cached.config.as_ptr() == Arc::as_ptr(config)
            && cached.keys.as_ptr() == Arc::as_ptr(&keys)
        {
            return Ok(cached.token.clone());
        }
        let token = Arc::new(VerifiedToken::verify(token, jwt, &keys)?);
        let cached =
            CachedToken { token: token.clone(), config: Arc::downgrade(config), keys: Arc::downgrade(&keys) };
        let mut verified = lock(&self.verified);
        verified.put(hash, cached);
        if verified.len() > MAX_TOKENS.get() {
            verified.pop_lru();
        }
        Ok(token)
    }

    /// Fetches the keys that `config` needs, before it replaces `in_force`. At the start, the two are one.
    ///
    /// An outage must not stop a start, or a reload that keeps the URL. A URL that is wrong stops a start, and a new URL
    /// that gives no keys stops a reload.
    pub async fn prepare(&self, config: &Arc<Config>, in_force: &Arc<Config>) -> Result<(), FetchError> {
        let Some(url) = jwks_url(config) else { return Ok(()) };
        if let Some(old_url) = jwks_url(in_force) {
            lock(&self.fetched).promote(old_url);
        }
        let Err(error) = self.refresh(url).await else { return Ok(()) };
        let may_go_on =
            if Arc::ptr_eq(config, in_force) { error.is_outage() } else { jwks_url(in_force) == Some(url) };
        if may_go_on { Ok(()) } else { Err(error) }
    }

    /// Has the keys fetched for a token that they do not know, unless that was done a moment ago. The channel closes at
    /// the end of the latest such fetch.
    pub fn prompt_refresh(self: &Arc<Self>, url: &str) -> watch::Receiver<()> {
        let mut prompted = lock(&self.prompted);
        if let Some((time, ended)) = &*prompted
            && (time.elapsed() < BETWEEN_PROMPTED_FETCHES || ended.has_changed().is_ok())
        {
            return ended.clone();
        }
        let (end, ended) = watch::channel(());
        *prompted = Some((Instant::now(), ended.clone()));
        drop(prompted);
        let (provider, url) = (self.clone(), url.to_owned());
        tokio::spawn(async move {
            provider.refresh(&url).await.ok();
            drop(end);
        });
        ended
    }

    pub async fn refresh_if_due(&self, config: &Config) {
        let Some((jwt, url)) = config.jwt.as_ref().zip(jwks_url(config)) else { return };
        let is_due = lock(&self.fetched).peek(url).is_some_and(|last| {
            let age = last.time.elapsed();
            age >= jwt.refresh_every || (last.error.is_some() && age >= RETRY_AFTER)
        });
        if is_due {
            self.refresh(url).await.ok();
        }
    }

    /// Returns the message of `jwks_failing`, if that finding stands.
    pub fn problem(&self, config: &Config) -> Option<String> {
        let fetched = lock(&self.fetched);
        let Fetched { keys, error, .. } = fetched.peek(jwks_url(config)?)?;
        let effect = match keys {
            Some(_) => "tokens are checked with the last keys that it gave, so a rotation would be missed",
            None => "no token can be checked",
        };
        Some(format!("{}; {effect}", error.as_ref()?))
    }

    fn keys_at(&self, url: &str) -> Option<Arc<KeySet>> {
        lock(&self.fetched).peek(url)?.keys.clone()
    }

    async fn refresh(&self, url: &str) -> Result<(), FetchError> {
        let _turn = self.fetch_lock.lock().await;
        let (keys, result) = match (fetch_jwks(&*self.transport, url).await, self.keys_at(url)) {
            // The same keys stay the same object, so that cached tokens stay valid.
            (Ok(new), Some(old)) if new == *old => (Some(old), Ok(())),
            (Ok(new), _) => (Some(Arc::new(new)), Ok(())),
            (Err(error), old) => (old, Err(error)),
        };
        let error = result.as_ref().err().map(FetchError::to_string);
        lock(&self.fetched).put(url.to_owned(), Fetched { keys, error, time: Instant::now() });
        result
    }
}

impl FetchError {
    /// Returns whether the provider seems to be down, as opposed to the URL being wrong.
    fn is_outage(&self) -> bool {
        match &self.cause {
            FetchCause::Net(_) => true,
            FetchCause::Status(status) => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            FetchCause::Content(_) => false,
        }
    }
}

pub fn jwks_url(config: &Config) -> Option<&str> {
    config.jwt.as_ref()?.url()
}

/// Fetches a JWKS. A redirect is an error, since it could lead away from `https`.
pub async fn fetch_jwks(transport: &dyn Transport, url: &str) -> Result<KeySet, FetchError> {
    let exchange = async {
        let mut request = own_request(&own_request_id(), url, None, None)?;
        // The firewalls before some providers refuse a client without a name.
        request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static("tokenweir"));
        let reply = fetch(transport, request, &RestartSigns::default(), FETCH_DEADLINE).await?;
        if reply.status != StatusCode::OK {
            return Err(FetchCause::Status(reply.status));
        }
        Ok(KeySet::parse(&reply.body)?)
    };
    exchange.await.map_err(|cause| FetchError { url: url.to_owned(), cause })
}

#[cfg(test)]
mod tests;
