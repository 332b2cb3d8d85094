//! One task for each backend: its health every second, and its settings as often as its pool says.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backend::Health;
use super::look::{Asker, look};
use super::{Backend, Fleet, Seen, lock};
use crate::api::Param;
use crate::config::ANY_MODEL;
use crate::net::NetError;
use crate::sampling::review;
use crate::telemetry::{OTHER_MODEL, say};

const HEALTH_EVERY: Duration = Duration::from_secs(1);
/// However many requests fail, the checks stay this far apart.
const HEALTH_AT_MOST_EVERY: Duration = Duration::from_millis(50);
/// Checks without an answer, in a row. A refused connection or a 5xx needs only one.
const SILENT_TO_DOWN: u32 = 2;
const SILENT_TO_FROZEN: u32 = 4;
const MISMATCH_STANDS: Duration = Duration::from_secs(600);

pub async fn watch(fleet: Arc<Fleet>, backend: Arc<Backend>) {
    let (mut looked, mut silent) = (Instant::now(), 0);
    loop {
        let view = backend.view();
        let checked = match view.seen.as_deref().filter(|_| view.is_up()) {
            Some(seen) => check(&fleet, &backend, seen, &mut looked).await,
            None => look(&fleet.client, &backend.url, &backend.config, None).await.map(Some),
        };
        if backend.is_retired() {
            return;
        }
        silent =
            if matches!(checked, Err(NetError::Timeout(_) | NetError::Broken(_))) { silent + 1 } else { 0 };
        match checked {
            Ok(None) => {}
            Ok(Some(seen)) => adopt(&fleet, &backend, seen),
            Err(_) if view.is_up() && (1..SILENT_TO_DOWN).contains(&silent) => {}
            Err(error) => {
                let message = format!("it gets no requests until it answers again ({error})");
                fleet.findings.set(Some(&backend), "backend_down", Some(message));
                backend.set_health(if silent >= SILENT_TO_FROZEN { Health::Frozen } else { Health::Down });
            }
        }
        tokio::time::sleep(HEALTH_AT_MOST_EVERY).await;
        let pause = HEALTH_EVERY.min(backend.config.check_every).saturating_sub(HEALTH_AT_MOST_EVERY);
        tokio::time::timeout(pause, backend.suspicion.notified()).await.ok();
    }
}

async fn check(
    fleet: &Fleet,
    backend: &Backend,
    seen: &Seen,
    looked: &mut Instant,
) -> Result<Option<Seen>, NetError> {
    let (client, url, pool) = (&fleet.client, &backend.url, &backend.config);
    Asker { client, url, pool }.check_health(seen.settings.dialect.engine.family).await?;
    if looked.elapsed() < pool.check_every {
        return Ok(None);
    }
    // A mismatch may mean a restart that we missed, so all is learnt afresh.
    let doubted = lock(&backend.last_mismatch).is_some_and(|mismatch| mismatch > *looked);
    *looked = Instant::now();
    // An info route that is slow on a busy engine says nothing against its health.
    Ok(look(client, url, pool, Some(seen).filter(|_| !doubted)).await.ok())
}

fn adopt(fleet: &Fleet, backend: &Backend, seen: Seen) {
    let before = backend.view();
    let last = before.seen.as_deref();
    // Without a sign either way, any outage may have been a restart.
    let restarted = last.is_none_or(|last| {
        last.incarnation != seen.incarnation || seen.incarnation.is_none() && !before.is_up()
    });
    let changed =
        restarted || last.is_some_and(|last| last.profile != seen.profile || last.models != seen.models);
    fleet.scheduler().observed(backend.id, seen.cache_tokens, restarted);
    if changed {
        let models = seen
            .models
            .as_ref()
            .map_or("models unknown".into(), |models| models[..models.len().min(8)].join(", "));
        say(format_args!("backend {} is up: {}; {models}", backend.url, seen.settings.dialect.engine));
    }
    fleet.findings.set(Some(backend), "backend_down", None);
    backend.set_seen(Arc::new(seen), restarted);
    if lock(&backend.last_mismatch).is_none_or(|mismatch| mismatch.elapsed() > MISMATCH_STANDS) {
        fleet.findings.set(Some(backend), "mismatch", None);
    }
    if changed {
        assess(fleet, backend);
        fleet.review_experiments();
    }
}

/// Brings a backend's series and findings up to date with what it runs and with the configuration.
pub fn assess(fleet: &Fleet, backend: &Backend) {
    let (config, view) = (fleet.lineup().config.clone(), backend.view());
    let listed = view.seen.as_ref().and_then(|seen| seen.models.as_ref());
    let named = config
        .models
        .iter()
        .filter(|(_, model)| model.pools.contains(&backend.pool))
        .map(|(name, _)| name.as_str());
    for name in named.chain(config.models.is_empty().then_some(ANY_MODEL)) {
        let labels = match listed {
            _ if name != ANY_MODEL => vec![name],
            Some(listed) => listed.iter().map(String::as_str).collect(),
            None => vec![OTHER_MODEL],
        };
        labels.into_iter().for_each(|model| fleet.metrics.expect(&backend.pool, backend.url.as_str(), model));
    }
    if let Some(seen) = &view.seen {
        for (code, message) in seen.findings(&config, &backend.pool) {
            fleet.findings.set(Some(backend), code, message);
        }
    }
}

impl Seen {
    /// Every finding that a look can raise, with a message if it stands.
    pub fn findings(
        &self,
        config: &crate::config::Config,
        pool: &str,
    ) -> Vec<(&'static str, Option<String>)> {
        let (engine, given) = (&self.settings.dialect.engine, config.pools.get(pool));
        let untested = self.settings.dialect.untested.map(|newest| {
            format!("{engine} may be newer than {newest}, the last that we have tested: rules apply as for that, and only defaults that were read or declared are stated")
        });
        let declared = given.and_then(|pool| pool.engine.as_ref());
        let differs = declared.filter(|declared| !declared.describes(engine));
        let defaults = given.and_then(|pool| pool.declared.as_ref()).into_iter().flat_map(|declared| {
            Param::core().filter(|param| *param < Param::Seed).filter_map(|param| {
                let (file, live) = (declared.value(param)?, self.settings.model.value(param)?);
                (!file.is_close_to(live))
                    .then(|| format!("generation_config has {param} {file}, and the engine runs with {live}"))
            })
        });
        let remarks = review(config, pool, &self.settings);
        let remarked = |code| {
            join(remarks.iter().filter(|remark| remark.code == code).map(|remark| remark.message.clone()))
        };
        vec![
            ("untested_version", untested),
            ("engine_differs", differs.map(|declared| format!("the pool says {declared}, and it runs {engine}, which is what counts"))),
            ("defaults_differ", join(defaults)),
            ("models_unreadable", self.models.is_none().then(|| "it does not answer /v1/models, so it may get any model; if it needs a key, set the pool's api_key".into())),
            ("dead_setting", remarked("dead_setting")),
            ("clamp_unchecked", remarked("clamp_unchecked")),
        ]
    }
}

pub(super) fn join(messages: impl Iterator<Item = String>) -> Option<String> {
    Some(messages.take(8).collect::<Vec<_>>().join("; ")).filter(|all| !all.is_empty())
}
