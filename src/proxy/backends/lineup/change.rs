//! How the lineup changes under running requests: by a reload, or by discovery.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::{FleetSnapshot, Sources};
use crate::core::config::Config;
use crate::core::record::FindingCode;
use crate::proxy::backends::discovery::{Member, Source};
use crate::proxy::backends::{Backend, Fleet, lock, watch};

/// How long a start or a reload waits for its sources, and then for its new backends, to answer.
const FIRST_LOOK: Duration = Duration::from_secs(10);

/// Keeps the lineup to what its sources find.
pub async fn follow(fleet: Weak<Fleet>, discovered: Arc<Notify>) {
    while let Some(fleet) = fleet.upgrade() {
        fleet.rediscover().await;
        drop(fleet);
        discovered.notified().await;
    }
}

impl Fleet {
    /// Takes up `config` once its new backends have had a first look, unless that would lose backends that serve,
    /// or makes an experiment fail. The other backends keep all that we know of them.
    pub async fn configure(self: &Arc<Self>, config: Arc<Config>) -> Result<(), String> {
        let _turn = self.changing.lock().await;
        let old = self.lineup();
        let sources = self.sources(&config, &old).await;
        let new = self.line_up(config, sources, &old);
        let deadline = Instant::now() + FIRST_LOOK;
        for backend in &new.backends {
            timeout_at(deadline, backend.first_look()).await.ok();
        }
        if let Some(why) =
            new.lost_backend().or_else(|| new.lost_pool(&old)).or_else(|| new.newly_failing(&old))
        {
            self.retire(&new, &old);
            return Err(why);
        }
        self.announce_experiments(&new);
        self.install(&old, &new);
        Ok(())
    }

    async fn rediscover(self: &Arc<Self>) {
        let _turn = self.changing.lock().await;
        let old = self.lineup();
        if old.sources.is_empty() {
            return;
        }
        let new = self.line_up(old.config.clone(), old.sources.clone(), &old);
        // Those that leave may serve a moment longer, if none that stays is ready.
        let deadline = Instant::now() + FIRST_LOOK;
        for backend in new.beyond(&old) {
            if old.serves(&backend.pool) && !new.serves(&backend.pool) {
                timeout_at(deadline, backend.first_look()).await.ok();
            }
        }
        self.install(&old, &new);
    }

    /// Those that `old` has, and new ones that have had their time to answer.
    async fn sources(&self, config: &Config, old: &FleetSnapshot) -> Sources {
        let discovering =
            config.pools.iter().filter_map(|(name, pool)| Some((name, pool.discovery.as_ref()?)));
        let sources = Sources::from_iter(discovering.map(|(name, discovery)| {
            let same = old.sources.get(name).filter(|source| source.discovery == *discovery).cloned();
            (
                name.clone(),
                same.unwrap_or_else(|| Arc::new(Source::start(discovery, self.discovered.clone()))),
            )
        }));
        let deadline = Instant::now() + FIRST_LOOK;
        for source in sources.values() {
            timeout_at(deadline, source.first_answer()).await.ok();
        }
        sources
    }

    /// Starts to watch the backends that `old` lacks.
    fn line_up(
        self: &Arc<Self>,
        config: Arc<Config>,
        sources: Sources,
        old: &FleetSnapshot,
    ) -> Arc<FleetSnapshot> {
        let mut new = FleetSnapshot { sources, ..FleetSnapshot::empty(config.clone()) };
        let mut taken: HashSet<_> = config.pools.values().flat_map(|pool| pool.backends.clone()).collect();
        for (name, pool) in &config.pools {
            let found = new.sources.get(name).map(|source| source.found().members);
            for member in found.unwrap_or_else(|| pool.backends.iter().map(Member::at).collect()) {
                // One engine in two pools would have its requests counted as strangers in both.
                if pool.discovery.is_some() && !taken.insert(member.url.clone()) {
                    continue;
                }
                let has_left = || lock(&self.leaving).get(&member.id())?.upgrade();
                let former =
                    old.backend(member.id()).cloned().or_else(has_left).filter(|former| former.pool == *name);
                let same = former.clone().filter(|former| former.is_under(pool) && !former.is_retired());
                new.by_id.insert(member.id(), new.backends.len());
                new.backends.push(
                    same.unwrap_or_else(|| Arc::new(Backend::new(name, member, pool, self, former.as_ref()))),
                );
            }
            if new.backends.last().is_none_or(|last| last.pool != *name) {
                new.empty.push(name.clone());
            }
        }
        self.desk.tell(|scheduler, now| scheduler.set_backends(now, &[old.ids(), new.ids()].concat()));
        for backend in new.beyond(old) {
            tokio::spawn(watch::watch(self.clone(), backend.clone()));
        }
        Arc::new(new)
    }

    fn install(&self, old: &FleetSnapshot, new: &Arc<FleetSnapshot>) {
        self.lineup.store(new.clone());
        self.retire(old, new);
        for pool in old.sources.keys().chain(new.sources.keys()) {
            let (failing, empty) = new.verdicts(pool);
            self.findings.set_for_pool(pool, FindingCode::DiscoveryFailing, failing);
            self.findings.set_for_pool(pool, FindingCode::PoolEmpty, empty);
        }
        self.review_apartness();
        new.beyond(old).for_each(|backend| self.offer_to_the_queue(backend));
    }

    /// Requests that wait for backends like this one may go to it too, once it is up and in the lineup.
    pub(in crate::proxy::backends) fn offer_to_the_queue(&self, new: &Backend) {
        let (lineup, view) = (self.lineup(), new.view());
        let is_ready =
            view.takes_requests() && lineup.backend(new.id).is_some_and(|its| std::ptr::eq(&**its, new));
        let Some(seen) = view.seen.filter(|_| is_ready) else { return };
        let is_like = |other: &&Arc<Backend>| {
            other.pool == new.pool
                && other
                    .view()
                    .seen
                    .is_some_and(|its| (its.profile, &its.models) == (seen.profile, &seen.models))
        };
        let equals = Vec::from_iter(lineup.backends.iter().filter(is_like).map(|other| other.id));
        self.desk.tell(|scheduler, _| scheduler.widen(new.id, &equals));
    }

    /// Ends the watch over the backends of `leaving` that are not in `staying`.
    fn retire(&self, leaving: &FleetSnapshot, staying: &FleetSnapshot) {
        self.desk.tell(|scheduler, now| scheduler.set_backends(now, &staying.ids()));
        self.desk.set_options(staying.config.routing.options);
        lock(&self.leaving).retain(|_, backend| backend.strong_count() > 0);
        for gone in leaving.beyond(staying) {
            let _turn = lock(&self.assessing);
            gone.retire();
            self.forget(gone, staying);
            lock(&self.leaving).insert(gone.id, Arc::downgrade(gone));
        }
        staying.config.pools.keys().for_each(|pool| self.assess(pool));
        self.review_experiments();
    }

    /// Drops a retired backend's findings and series, unless its successor has taken them over.
    pub(in crate::proxy::backends) fn forget(&self, gone: &Backend, staying: &FleetSnapshot) {
        if !staying.backends.iter().any(|kept| (&kept.pool, &kept.name) == (&gone.pool, &gone.name)) {
            self.findings.clear_all(gone);
            self.metrics.forget(&gone.pool, &gone.name);
        }
    }
}

impl FleetSnapshot {
    fn lost_backend(&self) -> Option<String> {
        let lost = self.backends.iter().find(|backend| backend.awaits_handover())?;
        let why = lock(&lost.history)
            .unreadable
            .take()
            .unwrap_or_else(|| format!("no reply within {FIRST_LOOK:?}"));
        Some(format!("backend {} is up, but cannot be read under its pool's new settings ({why})", lost.name))
    }

    fn lost_pool(&self, old: &Self) -> Option<String> {
        let pool = self.config.pools.keys().find(|pool| old.serves(pool) && !self.has_one_up(pool))?;
        let (failing, empty) = self.verdicts(pool);
        let why = failing.or(empty).unwrap_or(
            "none of its new ones answers; add them first, and remove the old ones once they do".into(),
        );
        Some(format!("pool `{pool}` would have no backend that is up: {why}"))
    }
}
