//! The scheduler's configuration methods: its options and its backends.

use std::time::Duration;

use super::{BackendCache, BackendId, OpenRequest, Scheduler, SchedulerOptions, Ticket};
use crate::core::routing::prefix_index::PrefixIndex;
use crate::core::routing::queue::BackendSet;
use crate::core::routing::speed::Speed;
use crate::core::routing::{Capacity, ReplicaId};

impl Scheduler {
    /// Replaces the options. Waiting requests follow the new order and the new `max_wait`.
    pub fn set_options(&mut self, options: SchedulerOptions) {
        self.queue.reorder(options.order);
        self.options = options;
        self.dirty = true;
    }

    /// Sets which replica this is, among those that take turns at a free place.
    pub fn set_replica(&mut self, replica: ReplicaId) {
        self.targets.replica = replica;
    }

    /// Sets which backends another replica has requests waiting for.
    pub fn set_rival(&mut self, now: Duration, replica: ReplicaId, waits_for: &[BackendId]) {
        self.targets.set_rival(now, replica, waits_for);
        self.dirty = true;
    }

    /// Sets whether other replicas send to these backends without telling us.
    pub fn set_peers_unsynced(&mut self, peers_unsynced: bool) {
        self.peers_unsynced = peers_unsynced;
    }

    /// Sets how much waits in the gateway's other schedulers. It counts against `max_requests` and
    /// `max_bytes` at later arrivals, and sheds nothing that already waits.
    pub fn set_waiting_elsewhere(&mut self, requests: usize, bytes: u64) {
        self.waiting_elsewhere = (requests, bytes);
    }

    /// Replaces the set of backends. Those that stay keep their load and their prefix indexes, and new
    /// ones start as up.
    pub fn set_backends(&mut self, now: Duration, ids: &[BackendId]) {
        self.targets.set_backends(now, ids);
        self.dirty = true;
    }

    /// Sets whether a backend may be given requests. One that comes back up starts slowly.
    pub fn set_up(&mut self, now: Duration, id: BackendId, up: bool) {
        self.targets.set_up(now, id, up);
        self.dirty = true;
    }

    /// Sets whether a backend that is not up is only paused. Requests that have no other backend then wait for it,
    /// whatever their size and the queue's order, where they would else be shed.
    pub fn set_paused(&mut self, id: BackendId, paused: bool) {
        if let Some(backend) = self.targets.backend(id) {
            backend.paused = paused;
        }
        self.dirty = true;
    }

    /// Makes the backend `new` eligible for the requests that wait for any of `equals`, unless they are pinned.
    pub fn widen(&mut self, new: BackendId, equals: &[BackendId]) {
        let gains_backend = |eligible: &&BackendSet| {
            !eligible.contains(&new) && eligible.iter().any(|id| equals.contains(id))
        };
        for narrow in Vec::from_iter(self.queue.lanes().filter(gains_backend).cloned()) {
            let wide: BackendSet = narrow.iter().copied().chain([new]).collect();
            for ticket in Vec::from_iter(self.queue.tickets_in(&narrow)) {
                if let Some(request) = self.requests.get_mut(&ticket)
                    && !request.arrival.is_pinned
                {
                    request.arrival.eligible = wide.clone();
                    self.queue.transfer(ticket, wide.clone());
                }
            }
        }
        self.dirty = true;
    }

    /// Sets whether a backend is degraded. A request goes to a degraded backend only if it has no other.
    pub fn set_degraded(&mut self, id: BackendId, degraded: bool) {
        if let Some(backend) = self.targets.backend(id) {
            backend.degraded = degraded;
        }
        self.dirty = true;
    }

    /// Records what an inspection of the backend found.
    ///
    /// `tokens` is the size of its prefix cache over all `ranks`, if it reports one. A backend that has
    /// `restarted` is believed to have nothing cached, and its room and speed are learnt anew.
    pub fn observed(&mut self, id: BackendId, ranks: usize, tokens: Option<u64>, restarted: bool) {
        self.targets.set_ranks(self.now, id, ranks);
        for target in self.targets.ranks_mut(id) {
            target.prefix_index.resize(tokens.map(|tokens| tokens / ranks.max(1) as u64));
            if restarted {
                target.prefix_index.clear();
                target.room.forget(self.now);
                target.headroom.forget();
                target.speed = Speed::new(self.now);
            }
        }
        self.targets.update(self.now, id);
        self.dirty = true;
    }

    /// Sets the limits that the backend states for each of the ranks that it was last [observed](Self::observed) to have.
    pub fn set_capacity(&mut self, id: BackendId, capacity: Capacity) {
        for target in self.targets.ranks_mut(id) {
            target.headroom.set_capacity(capacity);
        }
        self.dirty = true;
    }

    /// Takes out what is believed of a backend's cache, or returns `None` if the backend is not here.
    ///
    /// The blocks of open requests are idle in the result. Those requests stay in this scheduler,
    /// and must still be finished here.
    pub fn take_prefix_indexes(&mut self, backend: BackendId) -> Option<BackendCache> {
        let indexes = self.swap_prefix_indexes(backend, |_, index| index.take())?;
        Some(BackendCache { indexes })
    }

    /// Replaces what is believed of a backend's cache, with its size and its number of ranks. Does
    /// nothing if the backend is not here.
    ///
    /// The two schedulers must count time from the same instant, because blocks keep their ages.
    pub fn restore_prefix_indexes(&mut self, backend: BackendId, mut cache: BackendCache) {
        self.targets.set_ranks(self.now, backend, cache.indexes.len());
        self.swap_prefix_indexes(backend, |rank, index| std::mem::replace(index, cache.indexes[rank].take()));
        self.dirty = true;
    }

    /// Calls `swap` to replace each rank's index, and moves the pins of open requests to the replacement.
    /// Returns the old indexes.
    fn swap_prefix_indexes(
        &mut self,
        backend: BackendId,
        mut swap: impl FnMut(usize, &mut PrefixIndex) -> PrefixIndex,
    ) -> Option<Vec<PrefixIndex>> {
        let targets = &mut self.targets.backend(backend)?.ranks;
        let mut open: Vec<(Ticket, u64, &OpenRequest)> = Vec::new();
        for (&ticket, request) in &self.requests {
            if let Some(sent) = request.sent
                && sent.target.backend == backend
            {
                open.push((ticket, sent.generation, request));
            }
        }
        // The order of a hash map would make the order of eviction differ from run to run.
        open.sort_unstable_by_key(|&(ticket, ..)| ticket);

        let mut old_indexes = Vec::with_capacity(targets.len());
        for (rank, target) in targets.iter_mut().enumerate() {
            let mut old = swap(rank, &mut target.prefix_index);
            for &(_, generation, request) in &open {
                if generation == target.generation {
                    let prompt = &request.arrival.prompt;
                    old.confirm(prompt);
                    old.unpin(prompt, self.now);
                    target.prefix_index.pin(prompt, request.tokens_per_byte);
                }
            }
            old_indexes.push(old);
        }
        Some(old_indexes)
    }
}
