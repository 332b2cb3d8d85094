//! Whether a backend still answers and still generates. Only its own routes and its output are evidence: an error in
//! a reply may be the request's doing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Backend;
use super::look::Asker;
use crate::core::engine::EngineFamily;
use crate::proxy::net::{HttpClient, NetError};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// However many requests fail, the checks stay this far apart.
pub const CHECK_AT_MOST_EVERY: Duration = Duration::from_millis(50);
const LATE: Duration = Duration::from_secs(1);
const STOPPED: Duration = Duration::from_secs(6);
const FROZEN: Duration = Duration::from_secs(15);
/// The most that one check adds to a silence. It takes longer only if the gateway itself was held up.
const LONGEST_CHECK: Duration = Duration::from_secs(4);
/// How long a backend may have requests and show no output before its scheduler is asked.
const UNPRODUCTIVE: Duration = Duration::from_secs(3);
/// The answer waits for the end of a step.
const LATE_TO_GENERATE: Duration = Duration::from_secs(3);
/// Over the 20 s after which vLLM gives up on it.
const GENERATE: Duration = Duration::from_secs(30);

/// From best to worst.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pulse {
    #[default]
    Steady,
    /// New requests go elsewhere, if they can.
    Late,
    /// So do those that wait for it.
    Stopped,
    /// Those that cannot, give up.
    Frozen,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Signs {
    pub answering: Pulse,
    /// Never [`Pulse::Frozen`]: one long step of a healthy engine looks the same, so no request may fail for it.
    pub generating: Pulse,
}

/// Notices a backend's output.
struct Work<'a> {
    backend: &'a Backend,
    count: u64,
}

/// Checks the health route, until the backend is retired and its last request has ended.
pub async fn answering(client: &HttpClient, backend: &Arc<Backend>, take_out: impl Fn(&NetError)) {
    let asker = Asker { client, url: &backend.url, pool: &backend.config };
    let (mut work, mut silence, mut broke) = (Work::of(backend), Duration::ZERO, false);
    let mut judged = Instant::now();
    while backend.is_in_use() {
        let began = Instant::now();
        if let Some(family) = backend.family() {
            let mut check = std::pin::pin!(asker.check_health(family));
            let checked = match tokio::time::timeout(LATE, &mut check).await {
                Ok(checked) => checked,
                Err(_) => {
                    if !work.goes_on() {
                        backend.doubt();
                    }
                    check.await
                }
            };
            let is_silent = matches!(checked, Err(NetError::Timeout(_) | NetError::Unreachable(_)));
            // A server that is too busy to answer, and still gives output, is not silent.
            silence = match (work.goes_on(), is_silent) {
                (false, true) => silence + judged.max(began - CHECK_EVERY).elapsed().min(LONGEST_CHECK),
                _ => Duration::ZERO,
            };
            judged = Instant::now();
            let broke_before = std::mem::replace(&mut broke, matches!(checked, Err(NetError::Broken(_))));
            match &checked {
                Ok(()) | Err(NetError::Exhausted(_)) => {}
                // It may have closed an idle connection just as we used it.
                Err(_) if broke && !broke_before => backend.suspect(),
                Err(_) if is_silent && silence < STOPPED => {}
                Err(error) => take_out(error),
            }
            backend.change_signs(|signs| signs.answering = Pulse::after(silence));
        }
        backend.checked.send_replace(began);
        tokio::time::sleep(CHECK_AT_MOST_EVERY).await;
        let pause = CHECK_EVERY.min(backend.config.check_every).saturating_sub(began.elapsed());
        tokio::time::timeout(pause, backend.suspicion.notified()).await.ok();
    }
}

/// The health routes of vLLM and SGLang answer while their scheduler hangs. This asks the scheduler itself, and
/// never returns.
pub async fn generating(client: &HttpClient, backend: &Backend) {
    let key = backend.config.authorization.as_ref();
    let (mut work, mut productive) = (Work::of(backend), Instant::now());
    let set = |pulse| backend.change_signs(|signs| signs.generating = pulse);
    loop {
        tokio::time::sleep(CHECK_EVERY).await;
        if work.goes_on() || backend.in_flight.get() == 0 {
            productive = Instant::now();
        }
        let path =
            backend.family().and_then(through_scheduler).filter(|_| productive.elapsed() >= UNPRODUCTIVE);
        let Some(url) = path.map(|path| backend.url.join(path)) else { continue };
        // Any answer in time will do: an older release lacks the route, and a paused engine says so at once.
        let answer = async {
            loop {
                let asked = Instant::now();
                let reply = client.fetch(&url, None, key, GENERATE).await;
                let gave_up = reply.as_ref().map_or_else(
                    |error| matches!(error, NetError::Timeout(_)),
                    |reply| reply.status.is_server_error() && asked.elapsed() > STOPPED,
                );
                if !gave_up {
                    return;
                }
            }
        };
        let output = async {
            let asked = Instant::now();
            while !work.goes_on() {
                match asked.elapsed() {
                    waited if waited >= STOPPED => set(Pulse::Stopped),
                    waited if waited >= LATE_TO_GENERATE => set(Pulse::Late),
                    _ => {}
                }
                tokio::time::sleep(CHECK_EVERY).await;
            }
        };
        tokio::select! {
            () = answer => {}
            () = output => {}
        }
        set(Pulse::Steady);
        productive = Instant::now();
    }
}

/// A route that the scheduler answers between two of its steps, and that adds no work to a busy one.
fn through_scheduler(family: EngineFamily) -> Option<&'static str> {
    match family {
        EngineFamily::Vllm => Some("/health_generate"),
        // On 1.0.1, a `/health_generate` that waits for 20 s makes `/ready` fail until another one succeeds.
        EngineFamily::Sglang => Some("/server_info"),
        EngineFamily::LlamaCpp | EngineFamily::Openai => None,
    }
}

impl Pulse {
    fn after(silence: Duration) -> Self {
        match silence {
            _ if silence >= FROZEN => Self::Frozen,
            _ if silence >= STOPPED => Self::Stopped,
            _ if silence >= LATE => Self::Late,
            _ => Self::Steady,
        }
    }
}

impl Signs {
    pub fn pulse(self) -> Pulse {
        self.answering.max(self.generating)
    }
}

impl<'a> Work<'a> {
    fn of(backend: &'a Backend) -> Self {
        Self { backend, count: backend.work() }
    }

    /// Whether there was output since the last call.
    fn goes_on(&mut self) -> bool {
        let count = self.backend.work();
        std::mem::replace(&mut self.count, count) != count
    }
}
