//! Which origins the engines let read their replies. No info route shows that, so it is learnt origin by origin: from
//! the replies that pass, and else by asking.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use lru::LruCache;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};

use crate::core::config::Config;
use crate::core::engine::Endpoint;
use crate::core::sync::lock;
use crate::proxy::backends::{Backend, BackendRegistry};
use crate::proxy::net::{FetchedReply, fetch, own_request, own_request_id};

/// Beyond this many origins, the least recently used one is forgotten.
const MAX_ORIGINS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A longer origin is granted nothing, and a longer header is not copied.
const MAX_VALUE: usize = 1 << 10;
/// An answer is used for this long, and after that only while no engine gives another.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// Clients choose their origins, so they must not be able to flood the engines with our questions.
const MAX_ASKING: usize = 2;
const BETWEEN_QUESTIONS: Duration = Duration::from_millis(100);
const MAX_POOLS_ASKED: usize = 16;
/// A reply waits this long at most, for its turn and for the engines together.
const DEADLINE: Duration = Duration::from_secs(2);
const GRANTING: [HeaderName; 3] = [
    header::ACCESS_CONTROL_ALLOW_ORIGIN,
    header::ACCESS_CONTROL_ALLOW_CREDENTIALS,
    header::ACCESS_CONTROL_EXPOSE_HEADERS,
];

/// The headers that let an origin read a reply. There are none for an origin that may not.
type Grant = Vec<(HeaderName, HeaderValue)>;

pub struct EnginePolicy {
    answers: Mutex<LruCache<Box<[u8]>, Answer>>,
    turns: Semaphore,
    next_question: Mutex<Instant>,
}

struct Answer {
    grant: Grant,
    time: Instant,
    /// A reload may bring other engines, so it outdates the answer.
    config: Weak<Config>,
}

impl EnginePolicy {
    pub fn new() -> Self {
        Self {
            answers: Mutex::new(LruCache::new(MAX_ORIGINS)),
            turns: Semaphore::new(MAX_ASKING),
            next_question: Mutex::new(Instant::now()),
        }
    }

    /// Returns what any pool grants `origin`. A page that may use one model must be able to list it and read its errors.
    pub async fn grant_for(&self, origin: &HeaderValue, registry: &BackendRegistry) -> Grant {
        if origin.len() > MAX_VALUE {
            return Grant::new();
        }
        let config = registry.snapshot().config().clone();
        if let Some(grant) = self.fresh(origin, &config) {
            return grant;
        }
        let refresh = async {
            let _turn = self.turns.acquire().await;
            // Another request may have asked while this one waited.
            if self.fresh(origin, &config).is_some() {
                return;
            }
            sleep_until(self.reserve_question()).await;
            if let Some(grant) = ask_pools(origin, registry).await {
                self.keep(origin, grant, &config);
            }
        };
        timeout(DEADLINE, refresh).await.ok();
        lock(&self.answers).get(origin.as_bytes()).map(|answer| answer.grant.clone()).unwrap_or_default()
    }

    /// Keeps what a reply grants. One that grants nothing proves nothing, since an engine's 401 and 500 have no CORS.
    pub fn observe(&self, origin: &HeaderValue, reply: &HeaderMap, config: &Arc<Config>) {
        let grant = grant_in(reply, origin);
        if !grant.is_empty() && origin.len() <= MAX_VALUE {
            self.keep(origin, grant, config);
        }
    }

    /// Returns when the engines may next be asked.
    fn reserve_question(&self) -> Instant {
        let mut next = lock(&self.next_question);
        let due = Instant::now().max(*next);
        *next = due + BETWEEN_QUESTIONS;
        due
    }

    fn fresh(&self, origin: &HeaderValue, config: &Arc<Config>) -> Option<Grant> {
        let mut answers = lock(&self.answers);
        let answer = answers.get(origin.as_bytes())?;
        let is_fresh = answer.time.elapsed() < FRESH_FOR && answer.config.as_ptr() == Arc::as_ptr(config);
        is_fresh.then(|| answer.grant.clone())
    }

    fn keep(&self, origin: &HeaderValue, grant: Grant, config: &Arc<Config>) {
        let answer = Answer { grant, time: Instant::now(), config: Arc::downgrade(config) };
        lock(&self.answers).put(origin.as_bytes().into(), answer);
    }
}

/// Asks one backend of each pool until one grants something. Returns `None` if none has answered.
async fn ask_pools(origin: &HeaderValue, registry: &BackendRegistry) -> Option<Grant> {
    let snapshot = registry.snapshot();
    let most_responsive = |pool: &String| {
        let up = snapshot.view.backends_in(pool).filter(|backend| backend.status.is_up);
        snapshot.backend(up.min_by_key(|backend| backend.status.liveness)?.id).cloned()
    };
    let backends: Vec<_> =
        snapshot.config().pools.keys().filter_map(most_responsive).take(MAX_POOLS_ASKED).collect();
    let mut answer = None;
    for backend in backends {
        let mut reply = ask(Method::GET, origin, &backend, registry).await;
        // vLLM refuses a request without its key before it adds CORS, and lets a preflight through.
        if reply.as_ref().is_some_and(|reply| !reply.status.is_success()) {
            reply = ask(Method::OPTIONS, origin, &backend, registry).await;
        }
        let Some(reply) = reply.filter(|reply| !reply.status.is_server_error()) else { continue };
        let grant = grant_in(&reply.headers, origin);
        if !grant.is_empty() {
            return Some(grant);
        }
        answer = Some(grant);
    }
    answer
}

/// Asks for the list of models as a page from `origin` would.
async fn ask(
    method: Method,
    origin: &HeaderValue,
    backend: &Backend,
    registry: &BackendRegistry,
) -> Option<FetchedReply> {
    let url = backend.url.join(Endpoint::MODELS.path);
    let mut request =
        own_request(&own_request_id(), &url, None, backend.state().pool.authorization.as_ref()).ok()?;
    request.headers_mut().insert(header::ORIGIN, origin.clone());
    if method == Method::OPTIONS {
        request.headers_mut().insert(header::ACCESS_CONTROL_REQUEST_METHOD, HeaderValue::from_static("GET"));
    }
    *request.method_mut() = method;
    fetch(&*registry.services.transport, request, &backend.restart_signs, DEADLINE).await.ok()
}

fn grant_in(reply: &HeaderMap, origin: &HeaderValue) -> Grant {
    if !reply
        .get(header::ACCESS_CONTROL_ALLOW_ORIGIN)
        .is_some_and(|allowed| allowed == "*" || allowed == origin)
    {
        return Grant::new();
    }
    let copy = |name: HeaderName| {
        let value = reply.get(&name).filter(|value| value.len() <= MAX_VALUE)?;
        // A clone would keep the whole head of the reply alive.
        Some((name, HeaderValue::from_bytes(value.as_bytes()).ok()?))
    };
    GRANTING.into_iter().filter_map(copy).collect()
}
