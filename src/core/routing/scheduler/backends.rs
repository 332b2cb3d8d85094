//! What the scheduler is told about its options and its backends.

use std::time::Duration;

use super::super::queue::BackendSet;
use super::{BackendId, Scheduler, SchedulerOptions};

impl Scheduler {
    pub fn set_options(&mut self, options: SchedulerOptions) {
        self.queue.reorder(options.order);
        (self.options, self.stirred) = (options, true);
    }

    /// Other replicas send to these backends, and we do not hear of it.
    pub fn set_peers_unsynced(&mut self, peers_unsynced: bool) {
        self.peers_unsynced = peers_unsynced;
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
            target.mirror.resize(tokens.map(|tokens| tokens / ranks.max(1) as u64));
            if restarted {
                target.mirror.clear();
            }
        }
        self.stirred = true;
    }
}
