//! The first half of a change to the fleet: finding the backends, and inspecting those that are new or whose pool has
//! new settings. It may take seconds and may fail, and nothing that requests or operators can see is changed by it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep, timeout_at};

use super::snapshot::{DiscoverySources, FleetSnapshot};
use super::{Backend, BackendRegistry};
use crate::core::config::{Config, Pool};
use crate::core::fleet::{ActiveConfig, BackendView, FleetView};
use crate::core::health::HealthStatus;
use crate::core::sync::lock;
use crate::proxy::backends::EngineClient;
use crate::proxy::backends::discovery::{DiscoverySource, PoolMember};
use crate::proxy::backends::inspect::{Inspection, MAX_PROBE_REQUESTS, inspect};
use crate::proxy::net::{NetError, RestartSigns};
use crate::proxy::services::run_blocking;

/// How long a change waits for its sources of discovery to answer, and then how long for its backends.
const FIRST_ANSWER: Duration = Duration::from_secs(10);
const INSPECT_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// A fleet that is ready to replace the running one. Dropping it abandons the change.
pub struct StagedFleet {
    pub(super) registry: Arc<BackendRegistry>,
    pub(super) active: Arc<ActiveConfig>,
    pub(super) sources: DiscoverySources,
    pub(super) backends: Vec<StagedBackend>,
    _guard: OwnedMutexGuard<()>,
}

pub(super) struct StagedBackend {
    pub pool_name: Arc<str>,
    /// The pool's settings, without the list of backends.
    pub pool: Arc<Pool>,
    pub member: PoolMember,
    /// The same backend, if the registry has it already.
    pub existing: Option<Arc<Backend>>,
    pub restart_signs: Arc<RestartSigns>,
    /// The inspection under the new settings and when it ended, if one was needed.
    pub inspected: Option<(Result<Inspection, NetError>, Instant)>,
}

/// Why a configuration cannot replace the running one. Either may pass once the backends have changed.
#[derive(Debug, thiserror::Error)]
pub enum PrepareError {
    #[error("backend {backend} is up, but cannot be read under its pool's new settings ({source})")]
    Unreadable { backend: String, source: NetError },
    #[error("pool `{pool}` would have no backend that is up: {why}")]
    PoolLost { pool: String, why: String },
}

/// Keeps the fleet to what discovery finds, for as long as the gateway runs.
pub async fn follow_discovery(registry: Arc<BackendRegistry>) {
    loop {
        registry.discovered.notified().await;
        let guard = registry.change_lock.clone().lock_owned().await;
        let current = registry.snapshot();
        let members = &current.members;
        let mut staged = StagedFleet::new(&registry, members.active.clone(), members.sources.clone(), guard);
        // Backends that leave may serve a moment longer, if none that stays is ready.
        let view = staged.view();
        let is_needed = |pool: &str| current.view.pool_is_in_service(pool) && !view.pool_is_in_service(pool);
        staged.inspect(|backend| backend.existing.is_none() && is_needed(&backend.pool_name)).await;
        run_blocking(|| staged.commit());
    }
}

impl BackendRegistry {
    /// Prepares to run under `config`, unless that would lose backends that serve. Changes take turns, so this waits
    /// until any other staged fleet has been committed or dropped.
    pub async fn prepare(self: &Arc<Self>, config: Arc<Config>) -> Result<StagedFleet, PrepareError> {
        let guard = self.change_lock.clone().lock_owned().await;
        let sources = self.sources_for(&config).await;
        let mut staged = StagedFleet::new(self, ActiveConfig::new(config), sources, guard);
        staged.inspect(StagedBackend::is_new_or_changed).await;
        staged.check_against(&self.snapshot())?;
        Ok(staged)
    }

    /// Keeps the running sources that `config` still names, and gives new ones their time to answer.
    async fn sources_for(&self, config: &Config) -> DiscoverySources {
        let running = self.snapshot().members.sources.clone();
        let mut sources = DiscoverySources::new();
        for (name, pool) in &config.pools {
            let Some(discovery) = &pool.discovery else { continue };
            let source = match running.get(name) {
                Some(source) if source.discovery == *discovery => source.clone(),
                _ => Arc::new(DiscoverySource::start(discovery, self.discovered.clone())),
            };
            sources.insert(name.clone(), source);
        }
        let deadline = Instant::now() + FIRST_ANSWER;
        for source in sources.values() {
            timeout_at(deadline, source.first_answer()).await.ok();
        }
        sources
    }

    /// Returns the count of one known backend at each origin.
    fn restart_signs_by_origin(&self) -> HashMap<String, Arc<RestartSigns>> {
        let state = lock(&self.state);
        let known = state.members.backends.iter().chain(&state.removed);
        known.map(|backend| (backend.url.origin().into(), backend.restart_signs.clone())).collect()
    }

    /// Returns this member of this pool, if it is installed, or removed with requests open.
    fn find(&self, pool: &str, member: &PoolMember) -> Option<Arc<Backend>> {
        let id = member.id();
        let state = lock(&self.state);
        let mut known = state.members.backend(id).into_iter().chain(&state.removed);
        known.find(|backend| backend.id == id && *backend.pool == *pool).cloned()
    }
}

impl StagedFleet {
    fn new(
        registry: &Arc<BackendRegistry>,
        active: Arc<ActiveConfig>,
        sources: DiscoverySources,
        guard: OwnedMutexGuard<()>,
    ) -> Self {
        let pools = &active.config.pools;
        let mut taken: HashSet<_> = pools.values().flat_map(|pool| pool.backends.clone()).collect();
        let mut signs_by_origin = registry.restart_signs_by_origin();
        let mut backends = Vec::new();
        for (name, pool) in pools {
            let members = match sources.get(name) {
                // One engine in two pools would have its requests counted as a bypass in both.
                Some(source) => {
                    source.members().into_iter().filter(|member| taken.insert(member.url.clone())).collect()
                }
                None => pool.backends.iter().map(PoolMember::at).collect::<Vec<_>>(),
            };
            let pool_name: Arc<str> = name.as_str().into();
            let pool = Arc::new(Pool { backends: Vec::new(), ..pool.clone() });
            for member in members {
                let existing = registry.find(name, &member);
                let of_origin = signs_by_origin.entry(member.url.origin().into()).or_default();
                let restart_signs = match &existing {
                    Some(backend) => backend.restart_signs.clone(),
                    None => Arc::new(of_origin.for_same_origin()),
                };
                backends.push(StagedBackend {
                    pool_name: pool_name.clone(),
                    pool: pool.clone(),
                    existing,
                    restart_signs,
                    member,
                    inspected: None,
                });
            }
        }
        Self { registry: registry.clone(), active, sources, backends, _guard: guard }
    }

    /// Returns the fleet as it would be after the commit.
    pub fn view(&self) -> FleetView {
        FleetView::new(self.active.clone(), self.backends.iter().map(StagedBackend::view))
    }

    /// Inspects the backends that `is_wanted` picks, all at once. They share one task, so requests wait for at most one.
    async fn inspect(&mut self, is_wanted: impl Fn(&StagedBackend) -> bool) {
        let deadline = Instant::now() + FIRST_ANSWER;
        let wanted = self.backends.iter_mut().filter(|backend| is_wanted(backend));
        let inspections: Vec<_> = wanted.map(|backend| backend.inspect(&self.registry, deadline)).collect();
        join_all(inspections).await;
    }

    fn check_against(&mut self, current: &FleetSnapshot) -> Result<(), PrepareError> {
        for backend in &mut self.backends {
            if backend.is_serving()
                && let Some((Err(source), _)) = backend.inspected.take_if(|(result, _)| result.is_err())
            {
                return Err(PrepareError::Unreadable { backend: backend.member.name.clone(), source });
            }
        }
        let view = self.view();
        // A drain follows a backend into another pool and ends when it leaves, so only the running fleet knows of it.
        let is_draining = |id| current.backend(id).is_some_and(|backend| backend.status().is_draining);
        for pool in self.active.config.pools.keys() {
            let up = || view.backends_in(pool).filter(|backend| backend.status.is_up);
            if current.view.pool_is_in_service(pool) && up().all(|backend| is_draining(backend.id)) {
                let is_empty = view.backends_in(pool).next().is_none();
                let why = match self.sources.get(pool).and_then(|source| source.problem(is_empty)) {
                    Some(problem) => problem.message,
                    None if up().next().is_some() => {
                        "one that is draining does not count; end its drain first, or keep one that serves"
                            .into()
                    }
                    None => {
                        "none of its new ones answers; add them first, and remove the old ones once they do"
                            .into()
                    }
                };
                return Err(PrepareError::PoolLost { pool: pool.clone(), why });
            }
        }
        Ok(())
    }
}

impl StagedBackend {
    fn is_new_or_changed(&self) -> bool {
        self.existing.as_ref().is_none_or(|backend| backend.state().pool != self.pool)
    }

    /// Returns whether the backend is up in the running fleet.
    fn is_serving(&self) -> bool {
        self.existing
            .as_ref()
            .is_some_and(|backend| backend.stage() == super::Stage::Installed && backend.status().is_up)
    }

    /// A backend that serves is tried until the deadline, since its loss would refuse the whole change.
    async fn inspect(&mut self, registry: &BackendRegistry, deadline: Instant) {
        let result = loop {
            let result = timeout_at(deadline, self.inspect_once(registry)).await;
            let result = result.unwrap_or_else(|_| {
                if let Some(backend) = &self.existing {
                    // The inspection may have been cut short in the middle of its probes.
                    registry.account_for_probes(backend, MAX_PROBE_REQUESTS);
                }
                Err(NetError::Timeout(FIRST_ANSWER))
            });
            if result.is_ok() || !self.is_serving() || Instant::now() + INSPECT_AGAIN_AFTER >= deadline {
                break result;
            }
            sleep(INSPECT_AGAIN_AFTER).await;
        };
        self.inspected = Some((result, Instant::now()));
    }

    async fn inspect_once(&self, registry: &BackendRegistry) -> Result<Inspection, NetError> {
        let client = EngineClient {
            transport: &*registry.services.transport,
            url: &self.member.url,
            pool: &self.pool,
            restart_signs: &self.restart_signs,
        };
        let Some(backend) = &self.existing else { return inspect(&client, None, None).await };
        let _guard = backend.inspection_lock.lock().await;
        let last = backend.state().inspection.clone();
        let inspection = inspect(&client, None, last.as_deref()).await?;
        // The engine has run the probes, whether or not the change goes ahead.
        registry.account_for_probes(backend, inspection.probe_requests());
        Ok(inspection)
    }

    fn view(&self) -> BackendView {
        let mut view = match &self.existing {
            Some(backend) => backend.view(),
            None => BackendView {
                id: self.member.id(),
                pool: self.pool_name.clone(),
                name: self.member.name.as_str().into(),
                status: HealthStatus::default(),
                info: None,
            },
        };
        if let Some((Ok(inspection), _)) = &self.inspected {
            view.status = HealthStatus {
                is_excluded: inspection.info.is_excluded_from(&self.pool),
                is_paused: inspection.is_paused,
                is_draining: view.status.is_draining,
                ..HealthStatus::HEALTHY
            };
            view.info = Some(inspection.info.clone());
        }
        view
    }
}
