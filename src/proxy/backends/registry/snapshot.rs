//! The fleet at one moment: the view that requests are planned on, and the live objects behind that view.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::Backend;
use crate::core::config::Config;
use crate::core::fleet::{ActiveConfig, FleetView};
use crate::core::health::Liveness;
use crate::core::routing::{BackendId, BackendLoad, TargetState};
use crate::proxy::backends::discovery::DiscoverySource;
use crate::proxy::backends::scheduler::SchedulerHandle;

pub struct FleetSnapshot {
    pub view: Arc<FleetView>,
    pub(super) members: Arc<Membership>,
}

/// The part of a snapshot that only a commit changes.
pub(super) struct Membership {
    pub active: Arc<ActiveConfig>,
    /// The backends are in the configuration's order.
    pub backends: Vec<Arc<Backend>>,
    /// There is one for each of [`ActiveConfig::pool_sets`].
    pub schedulers: Vec<Arc<SchedulerHandle>>,
    pub sources: DiscoverySources,
    index_by_id: HashMap<BackendId, usize>,
}

/// The sources of the pools whose backends are discovered, by pool.
pub(super) type DiscoverySources = BTreeMap<String, Arc<DiscoverySource>>;

impl FleetSnapshot {
    /// The snapshot remembers which of the models in `previous` have gone.
    pub(super) fn of(members: Arc<Membership>, previous: Option<&Self>) -> Self {
        let mut view =
            FleetView::new(members.active.clone(), members.backends.iter().map(|backend| backend.view()));
        if let Some(previous) = previous {
            view = view.after(&previous.view);
        }
        Self { view: Arc::new(view), members }
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.members.active.config
    }

    pub fn backends(&self) -> &[Arc<Backend>] {
        &self.members.backends
    }

    pub fn backend(&self, id: BackendId) -> Option<&Arc<Backend>> {
        self.members.backend(id)
    }

    /// Returns the tokens that the backend is estimated to have left to prefill. A removed one has no estimate.
    pub fn pending_tokens(&self, backend: &Backend) -> u64 {
        if self.backend(backend.id).is_none_or(|member| member.pool != backend.pool) {
            return 0;
        }
        self.scheduler_of(backend).with_scheduler(|scheduler, _| scheduler.pending(backend.id))
    }

    /// Returns the room of each of the backend's ranks, and its speed against the fastest of its pool.
    pub fn target_states(&self, backend: &Backend) -> Vec<TargetState> {
        let pool =
            Vec::from_iter(self.backends().iter().filter(|it| it.pool == backend.pool).map(|it| it.id));
        self.scheduler_of(backend)
            .with_scheduler(|scheduler, now| scheduler.target_states(now, backend.id, &pool))
    }

    /// A backend that is not in the fleet has no places.
    pub fn load_of(&self, backend: &Backend) -> BackendLoad {
        if self.backend(backend.id).is_none_or(|member| member.pool != backend.pool) {
            return BackendLoad { places: Some(0), ..BackendLoad::default() };
        }
        self.scheduler_of(backend).with_scheduler(|scheduler, now| scheduler.load_of(now, backend.id))
    }

    /// Returns how long a request for these backends of `pool_set` would wait in the queue.
    pub fn expected_wait(&self, pool_set: usize, backends: &[BackendId]) -> Duration {
        self.scheduler(pool_set).with_scheduler(|scheduler, now| scheduler.expected_wait(now, backends))
    }

    pub(in crate::proxy::backends) fn schedulers(&self) -> &[Arc<SchedulerHandle>] {
        &self.members.schedulers
    }

    pub(in crate::proxy::backends) fn scheduler(&self, pool_set: usize) -> &Arc<SchedulerHandle> {
        &self.members.schedulers[pool_set]
    }

    pub(in crate::proxy::backends) fn scheduler_of(&self, backend: &Backend) -> &Arc<SchedulerHandle> {
        self.members.scheduler_of(backend)
    }

    /// Lets the requests that wait for backends like this one go to it too.
    pub(in crate::proxy::backends) fn offer_to_the_queue(&self, backend: &Backend) {
        let is_its_group = |ids: &Vec<BackendId>| ids.contains(&backend.id);
        let groups = self.view.groups.iter().filter(|group| group.pool == backend.pool);
        let equals =
            groups.map(|group| group.members.iter().map(|member| member.id).collect()).find(is_its_group);
        if let Some(equals) = equals
            && backend.status().takes_requests()
        {
            self.scheduler_of(backend).with_scheduler(|scheduler, _| scheduler.widen(backend.id, &equals));
        }
    }
}

impl Membership {
    pub fn empty(active: Arc<ActiveConfig>) -> Self {
        Self::new(active, Vec::new(), Vec::new(), DiscoverySources::new())
    }

    pub fn new(
        active: Arc<ActiveConfig>,
        backends: Vec<Arc<Backend>>,
        schedulers: Vec<Arc<SchedulerHandle>>,
        sources: DiscoverySources,
    ) -> Self {
        let index_by_id = backends.iter().enumerate().map(|(index, backend)| (backend.id, index)).collect();
        Self { active, backends, schedulers, sources, index_by_id }
    }

    pub fn backend(&self, id: BackendId) -> Option<&Arc<Backend>> {
        self.backends.get(*self.index_by_id.get(&id)?)
    }

    pub fn has(&self, backend: &Arc<Backend>) -> bool {
        self.backend(backend.id).is_some_and(|member| Arc::ptr_eq(member, backend))
    }

    pub fn scheduler_of(&self, backend: &Backend) -> &Arc<SchedulerHandle> {
        &self.schedulers[self.active.pool_set_of(&backend.pool)]
    }

    /// Tells the backend's scheduler whether it takes requests, whether to wait for it, and whether to avoid it.
    pub fn tell_scheduler(&self, backend: &Backend) {
        let status = backend.status();
        self.scheduler_of(backend).with_scheduler(|scheduler, now| {
            scheduler.set_up(now, backend.id, status.takes_requests());
            scheduler.set_paused(backend.id, status.is_held() && status.is_in_service());
            scheduler.set_degraded(backend.id, status.liveness > Liveness::Responsive);
        });
    }

    /// Tells the backend's scheduler its ranks, their limits and the size of its cache.
    pub fn tell_scheduler_of_cache(&self, backend: &Backend, cache_is_lost: bool) {
        let Some(info) = backend.view().info else { return };
        let tokens = if info.has_prefix_cache() { info.cache_tokens } else { Some(0) };
        self.scheduler_of(backend).with_scheduler(|scheduler, _| {
            scheduler.observed(backend.id, info.ranks, tokens, cache_is_lost);
            scheduler.set_capacity(backend.id, info.capacity());
        });
    }
}
