//! The gateway before prefill and decode workers, by vLLM's protocol. Each side has its scheduler, and a request has its
//! place on a decode worker before it waits for a prefill worker.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::driver::{Router, RouterAction, SimulatedFleet};
use super::engine::{Engine, JobId};
use super::tokenweir::SchedulerRouter;
use super::trace::Request;
use crate::core::config::DEFAULT_PREFILL_MIN_TOKENS;
use crate::core::routing::{Arrival, RequestEnd, SchedulerOptions};

pub struct PairRouter {
    /// It has the fleet's first engines, and `prefill` the rest.
    decode: SchedulerRouter,
    prefill: SchedulerRouter,
    /// The prefill legs of the jobs that have no decode worker yet.
    prefill_legs: BTreeMap<JobId, Arrival>,
    /// The decode workers of the open jobs that have a prefill leg.
    divided: BTreeMap<JobId, usize>,
    /// The jobs whose prefill leg has just ended.
    handed_over: VecDeque<JobId>,
}

impl PairRouter {
    /// `prefill_workers` must be fewer than the fleet's backends.
    pub fn new(options: SchedulerOptions, fleet: &SimulatedFleet, prefill_workers: usize, seed: u64) -> Self {
        let side = |backends| SchedulerRouter::new(options, &SimulatedFleet { backends, ..*fleet }, seed);
        Self {
            decode: side(fleet.backends - prefill_workers),
            prefill: side(prefill_workers),
            prefill_legs: BTreeMap::new(),
            divided: BTreeMap::new(),
            handed_over: VecDeque::new(),
        }
    }
}

impl Router for PairRouter {
    fn arrive(&mut self, now: Duration, id: JobId, request: &Request) {
        let arrival = self.decode.arrival(request);
        let eligible = self.prefill.backends.clone();
        self.prefill_legs
            .insert(id, Arrival { eligible, max_output: Some(1), streams: true, ..arrival.clone() });
        self.decode.admit(now, id, arrival);
    }

    fn prefilled(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32) {
        let (prompt, cached) = (Some(request.prompt_tokens.into()), Some(cached_tokens.into()));
        self.prefill.end(now, id, RequestEnd::Served { prompt, cached, output: Some(1) });
        self.handed_over.push_back(id);
    }

    fn first_token(&mut self, now: Duration, id: JobId) {
        self.decode.first_token(now, id);
    }

    fn finish(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32) {
        // After a handover, the reply says nothing of the decode worker's cache.
        let cached = self.divided.remove(&id).is_none().then_some(cached_tokens.into());
        let (prompt, output) = (Some(request.prompt_tokens.into()), Some(request.output_tokens.into()));
        self.decode.end(now, id, RequestEnd::Served { prompt, cached, output });
    }

    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<RouterAction> {
        if let Some(id) = self.handed_over.pop_front() {
            return Some(RouterAction::Send { id, backend: self.divided[&id] });
        }
        let (decode_workers, prefill_workers) = engines.split_at(self.decode.backends.len());
        while let Some(action) = self.decode.poll(now, decode_workers) {
            let (RouterAction::Send { id, .. } | RouterAction::Prefill { id, .. } | RouterAction::Shed(id)) =
                action;
            let prefill_leg = self.prefill_legs.remove(&id)?;
            let is_long = self
                .decode
                .last_placement
                .is_some_and(|it| it.uncached() >= DEFAULT_PREFILL_MIN_TOKENS.into());
            let (RouterAction::Send { backend, .. }, true) = (&action, is_long) else { return Some(action) };
            self.divided.insert(id, *backend);
            self.decode.prefills_elsewhere(now, id);
            self.prefill.admit(now, id, prefill_leg);
        }
        Some(match self.prefill.poll(now, prefill_workers)? {
            RouterAction::Send { id, backend } | RouterAction::Prefill { id, backend } => {
                RouterAction::Prefill { id, backend: decode_workers.len() + backend }
            }
            RouterAction::Shed(id) => {
                self.divided.remove(&id);
                self.decode.end(now, id, RequestEnd::Unserved);
                RouterAction::Shed(id)
            }
        })
    }

    fn deadline(&self) -> Option<Duration> {
        self.decode.deadline().into_iter().chain(self.prefill.deadline()).min()
    }
}
