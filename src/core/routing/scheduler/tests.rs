//! A test harness that polls a scheduler after each call, and keeps its actions.

mod caches;
mod placing;
mod properties;
mod room;
mod tenants;
mod waiting;

use std::collections::BTreeMap;

use super::*;
use crate::core::engine::EngineLoad;
use crate::core::routing::{BalancePolicy, Capacity, QueueOrder, ReplicaId};

struct Harness {
    scheduler: Scheduler,
    ids: Arc<[BackendId]>,
    now: Duration,
    /// The requests that were sent, in order.
    sent: Vec<(Ticket, Placement)>,
    shed: BTreeMap<Ticket, ShedReason>,
    load_reads: Vec<BackendId>,
}

const SERVED: RequestEnd = RequestEnd::SERVED_WITHOUT_USAGE;
const NO_QUEUE: (BalancePolicy, QueueOrder) = (BalancePolicy::Prefix, QueueOrder::Off);
const DEFAULTS: (BalancePolicy, QueueOrder) = (BalancePolicy::Prefix, QueueOrder::Hrrn);

/// Returns a prompt of these parts. Each is a name and a number of tokens, and is cut into blocks of 256.
fn prompt(parts: &[(u64, u64)]) -> Arc<Fingerprint> {
    let mut hash = 0_u64;
    let mut end = 0;
    let blocks = parts.iter().flat_map(|&(name, tokens)| {
        (0..tokens.div_ceil(256)).map(move |block| (name, 256.min(tokens - 256 * block)))
    });
    Arc::new(Fingerprint::from_blocks(blocks.map(|(name, tokens)| {
        hash = xxhash_rust::xxh3::xxh3_64_with_seed(&name.to_le_bytes(), hash);
        end += 4 * tokens;
        (hash, end)
    })))
}

impl Harness {
    fn new(backends: usize, (policy, order): (BalancePolicy, QueueOrder)) -> Self {
        Self::on_port(backends, 0, SchedulerOptions { policy, order, ..SchedulerOptions::default() })
    }

    fn on_port(backends: usize, port: usize, options: SchedulerOptions) -> Self {
        let ids: Arc<[_]> = (0..backends).map(|n| BackendId::of(&format!("http://gpu-{n}:{port}"))).collect();
        let mut scheduler = Scheduler::new(options);
        scheduler.set_backends(Duration::ZERO, &ids);
        Self { scheduler, ids, now: Duration::ZERO, sent: vec![], shed: BTreeMap::new(), load_reads: vec![] }
    }

    fn call<T>(&mut self, event: impl FnOnce(&mut Scheduler, Duration) -> T) -> T {
        let result = event(&mut self.scheduler, self.now);
        while let Some(action) = self.scheduler.poll(self.now) {
            match action {
                SchedulerAction::Send(ticket, placement) => self.sent.push((ticket, placement)),
                SchedulerAction::Shed(ticket, why) => assert!(self.shed.insert(ticket, why).is_none()),
                SchedulerAction::ReadLoad(backend) => self.load_reads.push(backend),
            }
        }
        result
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        self.call(|_, _| ());
    }

    fn arrival(&self, parts: &[(u64, u64)]) -> Arrival {
        Arrival {
            tenant: Tenant::default(),
            max_output: None,
            prompt: prompt(parts),
            eligible: self.ids.clone(),
            is_pinned: false,
            precedence: Default::default(),
            ignores_pause: false,
            model: 0,
            streams: true,
            sequences: 1,
            session: None,
            bytes: 1,
        }
    }

    fn arrive(&mut self, arrival: Arrival) -> Ticket {
        self.call(|scheduler, now| scheduler.arrive(now, arrival))
    }

    fn stream(&mut self, parts: &[(u64, u64)]) -> Ticket {
        self.arrive(self.arrival(parts))
    }

    fn stream_on(&mut self, backend: usize, parts: &[(u64, u64)]) -> Ticket {
        self.arrive(Arrival { eligible: [self.ids[backend]].into(), ..self.arrival(parts) })
    }

    fn first_token(&mut self, ticket: Ticket) {
        self.call(|scheduler, now| scheduler.first_token(now, ticket));
    }

    fn finish(&mut self, ticket: Ticket) {
        self.call(|scheduler, now| scheduler.finish(now, ticket, SERVED));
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
        let mut loads = self.scheduler.targets.available(&self.ids).map(|target| &target.load);
        loads.all(|load| (load.in_flight, load.pending()) == (0, 0))
            && self.scheduler.requests.is_empty()
            && self.scheduler.accounts.is_idle()
            && self.scheduler.holdings().next().is_none()
            && (self.scheduler.waiting(), self.scheduler.deadline()) == ((0, 0), None)
            && self.scheduler.queue.lanes().next().is_none()
    }
}
