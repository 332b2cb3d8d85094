//! One task for each backend: its health every second, and its settings as often as its pool says.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backend::Health;
use super::look::{Asker, look};
use super::{Backend, Fleet, Seen, lock};
use crate::drift::Replies;
use crate::net::NetError;
use crate::telemetry::say;

const HEALTH_EVERY: Duration = Duration::from_secs(1);
/// However many requests fail, the checks stay this far apart.
const HEALTH_AT_MOST_EVERY: Duration = Duration::from_millis(50);
/// Checks without an answer, in a row. A refused connection or a 5xx needs only one.
const SILENT_TO_DOWN: u32 = 2;
const SILENT_TO_FROZEN: u32 = 4;
/// Failed looks in a row at a healthy backend.
const FAILED_TO_STALE: u32 = 3;

struct Looks {
    last: Instant,
    failed: u32,
}

pub async fn watch(fleet: Arc<Fleet>, backend: Arc<Backend>) {
    let (mut looks, mut silent) = (Looks { last: Instant::now(), failed: 0 }, 0);
    let mut was_down = false;
    loop {
        let turn = backend.turn.acquire().await;
        let view = backend.view();
        let checked = match view.seen.as_deref().filter(|_| view.is_up()) {
            Some(seen) => check(&fleet, &backend, seen, &mut looks).await,
            None => look(&fleet.client, &backend.url, &backend.config, None).await.map(Some),
        };
        if backend.is_retired() {
            return;
        }
        silent =
            if matches!(checked, Err(NetError::Timeout(_) | NetError::Broken(_))) { silent + 1 } else { 0 };
        match checked {
            Ok(None) => {}
            Ok(Some(seen)) => {
                (looks.failed, was_down) = (0, false);
                adopt(&fleet, &backend, Arc::new(seen));
            }
            Err(_) if view.is_up() && (1..SILENT_TO_DOWN).contains(&silent) => {}
            Err(error) => {
                let message = format!("it gets no requests until it answers again ({error})");
                fleet.findings.set(Some(&backend), "backend_down", Some(message));
                backend.set_health(if silent >= SILENT_TO_FROZEN { Health::Frozen } else { Health::Down });
                if !std::mem::replace(&mut was_down, true) {
                    fleet.assess(&backend.pool);
                }
            }
        }
        drop(turn);
        tokio::time::sleep(HEALTH_AT_MOST_EVERY).await;
        let pause = HEALTH_EVERY.min(backend.config.check_every).saturating_sub(HEALTH_AT_MOST_EVERY);
        tokio::time::timeout(pause, backend.suspicion.notified()).await.ok();
    }
}

async fn check(
    fleet: &Fleet,
    backend: &Backend,
    seen: &Seen,
    looks: &mut Looks,
) -> Result<Option<Seen>, NetError> {
    let (client, url, pool) = (&fleet.client, &backend.url, &backend.config);
    Asker { client, url, pool }.check_health(seen.running.family).await?;
    if looks.last.elapsed() < pool.check_every {
        return Ok(None);
    }
    // A mismatch may mean a restart that we missed, so all is learnt afresh.
    let doubted = lock(&backend.history).last_mismatch.is_some_and(|mismatch| mismatch > looks.last);
    looks.last = Instant::now();
    let looked = look(client, url, pool, Some(seen).filter(|_| !doubted)).await;
    looks.failed = looks.failed.saturating_add(1);
    if let Some(error) =
        looked.as_ref().err().filter(|_| looks.failed >= FAILED_TO_STALE && !backend.is_retired())
    {
        let message = format!(
            "its settings and counters cannot be read ({error}), so the last ones stand and a change would go unnoticed: \
             check its info routes and /metrics"
        );
        fleet.findings.set(Some(backend), "settings_stale", Some(message));
    }
    // An info route that is slow on a busy engine says nothing against its health.
    Ok(looked.ok())
}

fn adopt(fleet: &Fleet, backend: &Backend, seen: Arc<Seen>) {
    let before = backend.view();
    let last = before.seen.as_deref();
    let restarted = note(fleet, backend, &seen);
    // Without a sign either way, an outage may have been a restart.
    let forget = restarted || seen.incarnation.is_none() && !before.is_up();
    let changed = forget || !before.is_up() || last.is_some_and(|last| !last.is_like(&seen));
    fleet.scheduler().observed(backend.id, seen.cache_tokens, forget);
    if forget {
        let mut history = lock(&backend.history);
        (history.last_mismatch, history.replies) = (None, Replies::default());
    }
    if changed {
        let models = seen
            .models
            .as_ref()
            .map_or("models unknown".into(), |models| models[..models.len().min(8)].join(", "));
        say(format_args!("backend {} is up: {}; {models}", backend.url, seen.settings.dialect.engine));
    }
    fleet.findings.set(Some(backend), "backend_down", None);
    fleet.findings.set(Some(backend), "settings_stale", None);
    backend.set_seen(seen.clone());
    fleet.assess_history(backend, &seen);
    if changed {
        fleet.assess(&backend.pool);
        fleet.review_experiments();
    }
}

/// Adds a look to the backend's history, and returns whether the engine has restarted.
fn note(fleet: &Fleet, backend: &Backend, seen: &Seen) -> bool {
    let history = &mut *lock(&backend.history);
    // A sign that could not be read is no sign of a restart.
    let restarted = history.incarnation.zip(seen.incarnation).is_some_and(|(then, now)| then != now)
        || history.ledger.fell(seen.counters);
    history.incarnation = seen.incarnation.or(history.incarnation.filter(|_| !restarted));
    let known = history.known.get_or_insert_with(|| seen.running.clone());
    if known.is_contradicted_by(&seen.running) {
        history.earlier.get_or_insert_with(|| (known.clone(), Instant::now()));
    }
    known.update(&seen.running);
    if let Some((queries, hits)) =
        history.ledger.read(fleet.epoch.elapsed(), seen.counters, seen.running.family, restarted)
    {
        fleet.metrics.engine_cache(&backend.pool, backend.url.as_str(), queries, hits);
    }
    // Our probes ran after the scrape, and will show in the next.
    history.ledger.sent(seen.learnt.generations);
    history.ledger.ended(seen.learnt.generations);
    restarted
}
