//! One task for each backend: its pulse, and beside that its settings, as often as its pool says. A slow look never
//! holds up a health check.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::backend::Health;
use super::look::look;
use super::{Backend, BackendInfo, Fleet, lock, pulse};
use crate::core::drift::ReplyStats;
use crate::core::record::FindingCode;
use crate::proxy::net::NetError;
use crate::proxy::telemetry::say;

/// Between two looks at a backend that is down.
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// Failed looks in a row at a healthy backend.
const FAILED_TO_STALE: u32 = 3;

struct Watch<'a> {
    fleet: &'a Fleet,
    backend: &'a Backend,
    /// Its pool has been assessed without it.
    is_out: AtomicBool,
}

pub async fn watch(fleet: Arc<Fleet>, backend: Arc<Backend>) {
    let watch = Watch { fleet: &fleet, backend: &backend, is_out: AtomicBool::new(false) };
    let answering = pulse::answering(&fleet.client, &backend, |error| watch.take_out(error));
    let others = async {
        tokio::join!(watch.keep_looking(), pulse::generating(&fleet.client, &backend));
    };
    tokio::select! {
        () = answering => {}
        () = others => {}
    }
}

impl Watch<'_> {
    /// Only a look brings a backend in, so its settings are known before it gets a request.
    async fn keep_looking(&self) {
        while !self.backend.is_retired() {
            match self.look(None).await {
                Ok(()) => tokio::select! {
                    () = self.look_while_up() => {}
                    () = self.backend.is_down() => tokio::time::sleep(pulse::CHECK_AT_MOST_EVERY).await,
                },
                Err(error) => {
                    self.take_out(&error);
                    tokio::time::sleep(LOOK_AGAIN.min(self.backend.config.check_every)).await;
                }
            }
        }
    }

    async fn look_while_up(&self) {
        let (backend, mut failed, mut last) = (self.backend, 0_u32, Instant::now());
        while !backend.is_retired() {
            let pause = backend.config.check_every.saturating_sub(last.elapsed());
            tokio::time::sleep(pause.max(pulse::CHECK_AT_MOST_EVERY)).await;
            // A mismatch may mean a restart that we missed, so all is learnt afresh.
            let doubted = lock(&backend.history).last_mismatch.is_some_and(|mismatch| mismatch > last);
            last = Instant::now();
            let looked = self.look(backend.view().seen.as_deref().filter(|_| !doubted)).await;
            failed = if looked.is_ok() { 0 } else { failed.saturating_add(1) };
            // An info route that is slow on a busy engine says nothing against its health.
            if let Some(error) = looked.err().filter(|_| failed >= FAILED_TO_STALE && !backend.is_retired()) {
                let message = format!(
                    "its settings and counters cannot be read ({error}), so the last ones stand and a change would go unnoticed: \
                     check its info routes and /metrics"
                );
                self.fleet.findings.set(Some(backend), FindingCode::SettingsStale, Some(message));
            }
        }
    }

    async fn look(&self, before: Option<&BackendInfo>) -> Result<(), NetError> {
        let Self { fleet, backend, .. } = self;
        let _turn = backend.turn.acquire().await;
        if backend.is_retired() {
            return Ok(());
        }
        let seen = look(&fleet.client, &backend.url, &backend.config, before).await?;
        if !backend.is_retired() {
            self.is_out.store(false, Ordering::Relaxed);
            adopt(fleet, backend, Arc::new(seen));
        }
        Ok(())
    }

    fn take_out(&self, error: &NetError) {
        let Self { fleet, backend, .. } = self;
        if backend.is_retired() {
            return;
        }
        if backend.awaits_handover() {
            lock(&backend.history).unreadable = Some(error.to_string());
            return;
        }
        let message = format!("it gets no requests until it answers again ({error})");
        fleet.findings.set(Some(backend), FindingCode::BackendDown, Some(message));
        backend.set_health(Health::Down);
        if !self.is_out.swap(true, Ordering::Relaxed) {
            fleet.assess(&backend.pool);
        }
    }
}

fn adopt(fleet: &Fleet, backend: &Backend, seen: Arc<BackendInfo>) {
    let before = backend.view();
    let last = before.seen.as_deref();
    let restarted = note(fleet, backend, &seen);
    // Without a sign either way, an outage may have been a restart.
    let forget = restarted || seen.incarnation.is_none() && !before.is_up();
    let changed = forget || !before.is_up() || last.is_some_and(|last| !last.is_like(&seen));
    let cache = if seen.caches() { seen.cache_tokens } else { Some(0) };
    fleet.desk.tell(|scheduler, _| scheduler.observed(backend.id, seen.ranks, cache, forget));
    if forget {
        let mut history = lock(&backend.history);
        (history.last_mismatch, history.replies) = (None, ReplyStats::default());
    }
    if changed {
        let models = seen
            .models
            .as_ref()
            .map_or("models unknown".into(), |models| models[..models.len().min(8)].join(", "));
        say(format_args!("backend {} is up: {}; {models}", backend.name, seen.settings.dialect.engine));
    }
    fleet.findings.set(Some(backend), FindingCode::BackendDown, None);
    fleet.findings.set(Some(backend), FindingCode::SettingsStale, None);
    backend.set_seen(seen.clone());
    fleet.assess_history(backend, &seen);
    if changed {
        fleet.assess(&backend.pool);
        fleet.review_experiments();
        fleet.offer_to_the_queue(backend);
    }
}

/// Adds a look to the backend's history, and returns whether the engine has restarted.
fn note(fleet: &Fleet, backend: &Backend, seen: &BackendInfo) -> bool {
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
    history.ledger.set_unheard(fleet.unheard());
    if let Some((queries, hits)) =
        history.ledger.read(fleet.epoch.elapsed(), seen.counters, seen.running.family, restarted)
    {
        fleet.metrics.engine_cache(&backend.pool, &backend.name, queries, hits);
    }
    // Our probes ran after the scrape, and will show in the next.
    history.ledger.sent(seen.learnt.generations);
    history.ledger.ended(seen.learnt.generations);
    fleet.share.iter().for_each(|share| share.probed(backend.id, seen.learnt.generations));
    restarted
}
