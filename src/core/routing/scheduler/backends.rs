//! What the scheduler is told about its options and its backends.

use std::time::Duration;

use super::super::queue::BackendSet;
use super::{BackendCache, BackendId, Request, Scheduler, SchedulerOptions, Ticket};
use crate::core::routing::prefix_index::PrefixIndex;

impl Scheduler {
    pub fn set_options(&mut self, options: SchedulerOptions) {
        self.queue.reorder(options.order);
        (self.options, self.stirred) = (options, true);
    }

    /// Other replicas send to these backends, and we do not hear of it.
    pub fn set_peers_unsynced(&mut self, peers_unsynced: bool) {
        self.peers_unsynced = peers_unsynced;
    }

    /// Sets how much waits in the gateway's other schedulers. It counts against `max_requests` and
    /// `max_bytes` at later arrivals, and sheds nothing that already waits.
    pub fn set_waiting_elsewhere(&mut self, requests: usize, bytes: u64) {
        self.waiting_elsewhere = (requests, bytes);
    }

    /// Those that stay keep their load and their mirrors.
    pub fn set_backends(&mut self, now: Duration, ids: &[BackendId]) {
        self.targets.set_backends(now, ids);
        self.stirred = true;
    }

    pub fn set_up(&mut self, now: Duration, id: BackendId, up: bool) {
        self.targets.set_up(now, id, up);
        self.stirred = true;
    }

    /// Those that wait for one of its `equals` may go to the backend `new` too.
    pub fn widen(&mut self, new: BackendId, equals: &[BackendId]) {
        let gains = |eligible: &&BackendSet| {
            !eligible.contains(&new) && eligible.iter().any(|id| equals.contains(id))
        };
        for narrow in Vec::from_iter(self.queue.lanes().filter(gains).cloned()) {
            let wide: BackendSet = narrow.iter().copied().chain([new]).collect();
            for ticket in Vec::from_iter(self.queue.all_in(&narrow)) {
                if let Some(request) =
                    self.requests.get_mut(&ticket).filter(|request| !request.arrival.is_pinned)
                {
                    request.arrival.eligible = wide.clone();
                    self.queue.transfer(ticket, wide.clone());
                }
            }
        }
        self.stirred = true;
    }

    /// Requests that wait go to a doubted backend only if they have no other.
    pub fn set_degraded(&mut self, id: BackendId, doubted: bool) {
        self.targets.backend(id).into_iter().for_each(|backend| backend.doubted = doubted);
        self.stirred = true;
    }

    /// `tokens` is the size of the backend's prefix cache over all its ranks, if it says.
    pub fn observed(&mut self, id: BackendId, ranks: usize, tokens: Option<u64>, restarted: bool) {
        self.targets.set_ranks(id, ranks);
        for target in self.targets.backend(id).into_iter().flat_map(|backend| &mut backend.ranks) {
            target.prefix_index.resize(tokens.map(|tokens| tokens / ranks.max(1) as u64));
            if restarted {
                target.prefix_index.clear();
            }
        }
        self.stirred = true;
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
        self.targets.set_ranks(backend, cache.indexes.len());
        self.swap_prefix_indexes(backend, |rank, index| std::mem::replace(index, cache.indexes[rank].take()));
        self.stirred = true;
    }

    /// Calls `swap` to replace each rank's index, and moves the pins of open requests to the replacement.
    /// Returns the old indexes.
    fn swap_prefix_indexes(
        &mut self,
        backend: BackendId,
        mut swap: impl FnMut(usize, &mut PrefixIndex) -> PrefixIndex,
    ) -> Option<Vec<PrefixIndex>> {
        let targets = &mut self.targets.backend(backend)?.ranks;
        let mut open: Vec<(Ticket, u64, &Request)> = Vec::new();
        for (&ticket, request) in &self.requests {
            if let Some(sent) = request.sent
                && sent.target.backend == backend
            {
                open.push((ticket, sent.serial, request));
            }
        }
        // The order of a hash map would make the order of eviction differ from run to run.
        open.sort_unstable_by_key(|&(ticket, ..)| ticket);

        let mut old_indexes = Vec::with_capacity(targets.len());
        for (rank, target) in targets.iter_mut().enumerate() {
            let mut old = swap(rank, &mut target.prefix_index);
            for &(_, serial, request) in &open {
                if serial == target.serial {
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
