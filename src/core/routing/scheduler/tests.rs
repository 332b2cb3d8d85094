//! A scheduler in a rig that keeps what it decides.

mod caches;
mod placing;
mod properties;
mod waiting;

use std::collections::BTreeMap;

use super::*;
use crate::core::routing::{BalancePolicy, QueueOrder};

struct Rig {
    scheduler: Scheduler,
    ids: Arc<[BackendId]>,
    now: Duration,
    /// In the order of leaving.
    sent: Vec<(Ticket, Placement)>,
    shed: BTreeMap<Ticket, ShedReason>,
    asked: Vec<BackendId>,
}

const SERVED: RequestEnd = RequestEnd::Served { prompt: None, cached: None };
const NO_QUEUE: (BalancePolicy, QueueOrder) = (BalancePolicy::Prefix, QueueOrder::Off);
const DEFAULTS: (BalancePolicy, QueueOrder) = (BalancePolicy::Prefix, QueueOrder::Hrrn);

/// `parts` are the name and the tokens of each part, which is cut into blocks of 256.
fn prompt(parts: &[(u64, u64)]) -> Arc<Fingerprint> {
    let (mut hash, mut end) = (0_u64, 0);
    let blocks = parts.iter().flat_map(|&(name, tokens)| {
        (0..tokens.div_ceil(256)).map(move |block| (name, 256.min(tokens - 256 * block)))
    });
    Arc::new(Fingerprint::from_blocks(blocks.map(|(name, tokens)| {
        hash = xxhash_rust::xxh3::xxh3_64_with_seed(&name.to_le_bytes(), hash);
        end += 4 * tokens;
        (hash, end)
    })))
}

impl Rig {
    fn new(backends: usize, (policy, order): (BalancePolicy, QueueOrder)) -> Self {
        Self::on_port(backends, 0, SchedulerOptions { policy, order, ..SchedulerOptions::default() })
    }

    fn on_port(backends: usize, port: usize, options: SchedulerOptions) -> Self {
        let ids: Arc<[_]> = (0..backends).map(|n| BackendId::of(&format!("http://gpu-{n}:{port}"))).collect();
        let mut scheduler = Scheduler::new(options);
        scheduler.set_backends(Duration::ZERO, &ids);
        Self { scheduler, ids, now: Duration::ZERO, sent: vec![], shed: BTreeMap::new(), asked: vec![] }
    }

    fn tell<T>(&mut self, event: impl FnOnce(&mut Scheduler, Duration) -> T) -> T {
        let result = event(&mut self.scheduler, self.now);
        while let Some(decision) = self.scheduler.poll(self.now) {
            match decision {
                SchedulerAction::Send(ticket, placement) => self.sent.push((ticket, placement)),
                SchedulerAction::Shed(ticket, why) => assert!(self.shed.insert(ticket, why).is_none()),
                SchedulerAction::ReadLoad(backend) => self.asked.push(backend),
            }
        }
        result
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.tell(|_, _| ());
    }

    fn arrival(&self, parts: &[(u64, u64)]) -> Arrival {
        Arrival {
            prompt: prompt(parts),
            eligible: self.ids.clone(),
            is_pinned: false,
            model: 0,
            streams: true,
            session: None,
            bytes: 1,
        }
    }

    fn arrive(&mut self, arrival: Arrival) -> Ticket {
        self.tell(|scheduler, now| scheduler.arrive(now, arrival))
    }

    fn stream(&mut self, parts: &[(u64, u64)]) -> Ticket {
        self.arrive(self.arrival(parts))
    }

    fn stream_on(&mut self, backend: usize, parts: &[(u64, u64)]) -> Ticket {
        self.arrive(Arrival { eligible: [self.ids[backend]].into(), ..self.arrival(parts) })
    }

    fn first_token(&mut self, ticket: Ticket) {
        self.tell(|scheduler, now| scheduler.first_token(now, ticket));
    }

    fn finish(&mut self, ticket: Ticket) {
        self.tell(|scheduler, now| scheduler.finish(now, ticket, SERVED));
    }

    /// Gives a backend so many requests that are past their prefill.
    fn occupy(&mut self, backend: usize, requests: usize) {
        for _ in 0..requests {
            let ticket = self.stream_on(backend, &[]);
            self.first_token(ticket);
        }
    }

    fn placement(&self, ticket: Ticket) -> Option<Placement> {
        self.sent.iter().rev().find(|sent| sent.0 == ticket).map(|sent| sent.1)
    }

    fn backend(&self, ticket: Ticket) -> Option<usize> {
        let backend = self.placement(ticket)?.backend;
        self.ids.iter().position(|&id| id == backend)
    }

    fn is_idle(&self) -> bool {
        let mut loads = self.scheduler.targets.among(&self.ids).map(|target| &target.load);
        loads.all(|load| (load.in_flight, load.pending()) == (0, 0))
            && self.scheduler.requests.is_empty()
            && (self.scheduler.waiting(), self.scheduler.deadline()) == ((0, 0), None)
            && self.scheduler.queue.lanes().next().is_none()
    }
}
