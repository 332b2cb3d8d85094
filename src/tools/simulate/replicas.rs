//! Several gateways that share their state, as one router. Each request goes to one of them at random, and the
//! others hear a little later what it did.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::driver::{Router, RouterAction, SimulatedFleet};
use super::engine::{Engine, JobId};
use super::tokenweir::SchedulerRouter;
use super::trace::{Request, link};
use crate::core::routing::{Arrival, BackendId, ReplicaId, RequestEnd, SchedulerOptions, Ticket};

/// The time that an event takes to reach the others: the wait for its batch, and the way through Valkey.
const DELAY: Duration = Duration::from_millis(7);

pub struct Replicas {
    replicas: Vec<Replica>,
    seed: u64,
    /// The requests that have yet to be sent or shed.
    unsent: BTreeMap<JobId, Request>,
    /// The events on their way, each with when it arrives and whose it is.
    events: VecDeque<(Duration, usize, PeerEvent)>,
}

struct Replica {
    router: SchedulerRouter,
    /// The others' open requests.
    adopted: BTreeMap<JobId, Ticket>,
    /// What it has last told the others that it waits for.
    awaited: Vec<BackendId>,
}

enum PeerEvent {
    WaitsFor(Vec<BackendId>),
    Sent { id: JobId, request: Request, backend: usize },
    FirstToken(JobId),
    Ended(JobId),
}

impl Replicas {
    pub fn new(count: usize, options: SchedulerOptions, fleet: &SimulatedFleet, seed: u64) -> Self {
        let replica = |nth| {
            let mut router = SchedulerRouter::new(options, fleet, seed);
            router.scheduler.set_replica(ReplicaId(nth as u128));
            Replica { router, adopted: BTreeMap::new(), awaited: Vec::new() }
        };
        Self {
            replicas: (0..count).map(replica).collect(),
            seed,
            unsent: BTreeMap::new(),
            events: VecDeque::new(),
        }
    }

    fn owner(&self, id: JobId) -> usize {
        (link(self.seed, id as u64) % self.replicas.len() as u64) as usize
    }
}

impl Router for Replicas {
    fn arrive(&mut self, now: Duration, id: JobId, request: &Request) {
        let owner = self.owner(id);
        self.replicas[owner].router.arrive(now, id, request);
        self.unsent.insert(id, request.clone());
    }

    fn first_token(&mut self, now: Duration, id: JobId) {
        let owner = self.owner(id);
        self.replicas[owner].router.first_token(now, id);
        self.events.push_back((now + DELAY, owner, PeerEvent::FirstToken(id)));
    }

    fn finish(&mut self, now: Duration, id: JobId, request: &Request, cached_tokens: u32) {
        let owner = self.owner(id);
        self.replicas[owner].router.finish(now, id, request, cached_tokens);
        self.events.push_back((now + DELAY, owner, PeerEvent::Ended(id)));
    }

    fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<RouterAction> {
        while let Some((_, sender, event)) = self.events.pop_front_if(|event| event.0 <= now) {
            for (_, replica) in self.replicas.iter_mut().enumerate().filter(|&(nth, _)| nth != sender) {
                replica.hear(now, ReplicaId(sender as u128), &event);
            }
        }
        for (nth, replica) in self.replicas.iter_mut().enumerate() {
            let action = replica.router.poll(now, engines);
            let awaited = Vec::from_iter(replica.router.scheduler.awaited_backends());
            if awaited != replica.awaited {
                replica.awaited = awaited.clone();
                self.events.push_back((now + DELAY, nth, PeerEvent::WaitsFor(awaited)));
            }
            match action {
                Some(RouterAction::Send { id, backend } | RouterAction::Prefill { id, backend }) => {
                    let request = self.unsent.remove(&id)?;
                    self.events.push_back((now + DELAY, nth, PeerEvent::Sent { id, request, backend }));
                }
                Some(RouterAction::Shed(id)) => drop(self.unsent.remove(&id)),
                None => continue,
            }
            return action;
        }
        None
    }

    fn deadline(&self) -> Option<Duration> {
        let own = self.replicas.iter().filter_map(|replica| replica.router.deadline());
        own.chain(self.events.front().map(|event| event.0)).min()
    }
}

impl Replica {
    fn hear(&mut self, now: Duration, sender: ReplicaId, event: &PeerEvent) {
        match event {
            PeerEvent::WaitsFor(backends) => self.router.scheduler.set_rival(now, sender, backends),
            PeerEvent::Sent { id, request, backend } => {
                let eligible = [self.router.backends[*backend]].into();
                let arrival = Arrival { eligible, ..self.router.arrival(request) };
                if let Some(ticket) = self.router.scheduler.adopt(now, arrival, 0, sender) {
                    self.adopted.insert(*id, ticket);
                }
            }
            PeerEvent::FirstToken(id) => self.router.scheduler.first_token(now, self.adopted[id]),
            PeerEvent::Ended(id) => {
                if let Some(ticket) = self.adopted.remove(id) {
                    self.router.scheduler.finish(now, ticket, RequestEnd::SERVED_WITHOUT_USAGE);
                }
            }
        }
    }
}
