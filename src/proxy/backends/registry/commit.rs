//! The second half of a change to the fleet. It cannot fail, does no I/O, and is one step under the registry's lock.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::prepare::{StagedBackend, StagedFleet};
use super::snapshot::Membership;
use super::{Backend, BackendRegistry, RegistryState, Stage};
use crate::core::fleet::ActiveConfig;
use crate::core::health::HealthEvent;
use crate::core::record::FindingCode;
use crate::core::routing::BackendId;
use crate::core::sync::lock;
use crate::proxy::backends::monitor::monitor;
use crate::proxy::backends::scheduler::SchedulerHandle;
use crate::proxy::services::Subject;

/// A staged inspection that is older than this is made again, because no health check has watched a new backend since.
const INSPECTION_HOLDS: Duration = Duration::from_secs(1);

/// A backend that a commit has put into the fleet or kept there.
struct InstalledBackend {
    backend: Arc<Backend>,
    /// Whether it is new to the fleet, or has other settings than before.
    has_changed: bool,
    cache_is_lost: bool,
}

impl StagedFleet {
    /// Replaces the running fleet. Backends that stay keep their health, their history, their load and their prefix index.
    pub fn commit(self) {
        let registry = &self.registry;
        let state = &mut *lock(&registry.state);
        let old = state.members.clone();
        let mut backends = Vec::new();
        let mut installed = Vec::new();
        for staged in self.backends {
            let one = install(registry, &old, &backends, staged);
            backends.push(one.backend.clone());
            installed.push(one);
        }
        let schedulers = schedulers_for(registry, &old, &self.active);
        state.members = Arc::new(Membership::new(self.active, backends, schedulers, self.sources));
        retire_others(registry, state, &old);
        update_schedulers(&old, &state.members, &installed);
        registry.configure_schedulers(&state.members);
        let snapshot = registry.publish(state);
        for one in installed.iter().filter(|one| one.has_changed) {
            snapshot.offer_to_the_queue(&one.backend);
        }
        // Requests that waited for backends which have left are sent back to be planned again only now, when the new
        // snapshot and the backends that replace those are there.
        remove_from_schedulers(&old, &state.members);
        report_on_pools(registry, &old, &state.members);
    }
}

/// `fleet` has the backends that were installed before this one.
fn install(
    registry: &Arc<BackendRegistry>,
    old: &Membership,
    fleet: &[Arc<Backend>],
    staged: StagedBackend,
) -> InstalledBackend {
    let StagedBackend { pool_name, pool, member, existing, restart_signs, inspected } = staged;
    // A removed backend may have ended its last request since the change was prepared.
    let existing = existing.filter(|backend| backend.stage() != Stage::Gone);
    let is_new = existing.is_none();
    let mut has_changed = existing.as_ref().is_none_or(|backend| backend.stage() == Stage::Removed);
    let backend = existing.unwrap_or_else(|| {
        Arc::new(Backend::new(&pool_name, member, pool.clone(), restart_signs, &registry.services))
    });
    // A drain follows a backend into another pool, and ends when the backend leaves the fleet.
    let is_draining = old.backend(backend.id).is_some_and(|before| before.status().is_draining);
    let status_before = backend.status();
    backend.change_state(|state| {
        state.stage = Stage::Installed;
        state.health.apply(HealthEvent::Draining(is_draining));
        if state.pool != pool {
            state.set_pool(pool);
        }
    });
    if has_changed {
        registry.forget_failures(&backend);
    }
    has_changed |= backend.status() != status_before;
    registry.show_drain(&backend);
    let mut cache_is_lost = false;
    match inspected {
        Some((Ok(inspection), ended)) => {
            // An existing backend's own monitor keeps its history, and may have newer counters than these.
            if is_new {
                registry.add_to_history(&backend, &inspection);
                registry.account_for_probes(&backend, inspection.probe_requests());
            }
            let may_be_outdated =
                ended.elapsed() > INSPECTION_HOLDS || backend.state().is_newer_than(&inspection);
            let effect = registry.adopt(fleet, &backend, inspection, false);
            has_changed |= effect.has_changed;
            cache_is_lost = effect.cache_is_lost;
            if may_be_outdated {
                backend.suspect_restart();
            }
        }
        Some((Err(error), _)) => {
            registry.apply_event(&backend, HealthEvent::InspectionFailed, Some(&error));
        }
        // A backend that was removed has lost its findings.
        None => registry.show_pause(&backend),
    }
    if is_new {
        tokio::spawn(monitor(registry.clone(), backend.clone()));
    } else {
        // Its monitor works out again when the next inspection is due.
        backend.inspection_wanted.notify_one();
    }
    InstalledBackend { backend, has_changed, cache_is_lost }
}

/// Each set of pools takes over the scheduler that has served the most of its pools, with its queue and its load.
fn schedulers_for(
    registry: &Arc<BackendRegistry>,
    old: &Membership,
    active: &ActiveConfig,
) -> Vec<Arc<SchedulerHandle>> {
    let mut unclaimed: Vec<_> = old.schedulers.iter().zip(&old.active.pool_sets).collect();
    let mut claim = |pools: &BTreeSet<String>| {
        let overlaps = unclaimed.iter().map(|(_, old_pools)| old_pools.intersection(pools).count());
        let (index, _) = overlaps
            .enumerate()
            .min_by_key(|&(_, overlap)| Reverse(overlap))
            .filter(|&(_, overlap)| overlap > 0)?;
        Some(unclaimed.swap_remove(index).0.clone())
    };
    let options = active.config.routing.options;
    let start = || SchedulerHandle::start(options, registry.queue_totals.clone(), registry);
    active.pool_sets.iter().map(|pools| claim(pools).unwrap_or_else(start)).collect()
}

fn retire_others(registry: &BackendRegistry, state: &mut RegistryState, old: &Membership) {
    let new = state.members.clone();
    state.removed.retain(|backend| !new.has(backend));
    for backend in old.backends.iter().filter(|backend| !new.has(backend)) {
        backend.change_state(|state| state.stage = Stage::Removed);
        registry.services.findings.clear_all(&backend.subject());
        if new.backend(backend.id).is_none() {
            registry.outliers().remove(backend.id);
        }
        state.removed.push(backend.clone());
    }
    registry.forget_drained(state);
}

/// Adds the new backends to their schedulers, which keep their old ones for the moment.
fn update_schedulers(old: &Membership, new: &Membership, installed: &[InstalledBackend]) {
    for handle in &new.schedulers {
        let ids = [backends_of(old, handle), backends_of(new, handle)].concat();
        let members = installed.iter().filter(|one| Arc::ptr_eq(new.scheduler_of(&one.backend), handle));
        handle.with_scheduler(|scheduler, now| {
            scheduler.set_backends(now, &ids);
            // A scheduler takes a new backend to be up, so this must happen before it next decides anything.
            for one in members {
                scheduler.set_up(now, one.backend.id, one.backend.status().takes_requests());
            }
        });
    }
    for InstalledBackend { backend, cache_is_lost, .. } in installed {
        let handle = new.scheduler_of(backend);
        new.tell_scheduler(backend);
        new.tell_scheduler_of_cache(backend, *cache_is_lost);
        if let Some(before) = old.backend(backend.id).map(|before| old.scheduler_of(before))
            && !Arc::ptr_eq(before, handle)
            && !cache_is_lost
            && let Some(cache) =
                before.with_scheduler(|scheduler, _| scheduler.take_prefix_indexes(backend.id))
        {
            handle.with_scheduler(|scheduler, _| scheduler.restore_prefix_indexes(backend.id, cache));
        }
    }
}

fn remove_from_schedulers(old: &Membership, new: &Membership) {
    for handle in &old.schedulers {
        let ids = backends_of(new, handle);
        handle.with_scheduler(|scheduler, now| scheduler.set_backends(now, &ids));
    }
}

fn backends_of(members: &Membership, handle: &Arc<SchedulerHandle>) -> Vec<BackendId> {
    let own = members.backends.iter().filter(|backend| Arc::ptr_eq(members.scheduler_of(backend), handle));
    own.map(|backend| backend.id).collect()
}

fn report_on_pools(registry: &BackendRegistry, old: &Membership, new: &Membership) {
    let findings = &registry.services.findings;
    let removed = old.active.config.pools.keys().filter(|pool| !new.active.config.pools.contains_key(*pool));
    for pool in old.sources.keys().filter(|pool| !new.sources.contains_key(*pool)).chain(removed) {
        findings.clear_all(&Subject::Pool(pool.as_str().into()));
    }
    for (pool, source) in &new.sources {
        let is_empty = new.backends.iter().all(|backend| *backend.pool != **pool);
        let problem = source.problem(is_empty);
        for code in [FindingCode::DiscoveryFailing, FindingCode::PoolEmpty] {
            let message = problem
                .as_ref()
                .filter(|problem| problem.code == code)
                .map(|problem| problem.message.clone());
            findings.set(&Subject::Pool(pool.as_str().into()), code, message);
        }
    }
}
