//! One run of one router.

use std::borrow::Cow;
use std::fmt;

use crate::peers::{Peer, PeerRule};
use crate::workload::Workload;
use routing_bench::sessions::ClosedLoop;
use tokenweir::unstable::routing::{QueueOrder, SchedulerOptions};
use tokenweir::unstable::simulate::driver::{OpenLoop, Router, SimulatedFleet, Traffic};
use tokenweir::unstable::simulate::figures::Figures;
use tokenweir::unstable::simulate::hardware::Hardware;
use tokenweir::unstable::simulate::tokenweir::SchedulerRouter;

/// A closed loop runs for this many requests a backend, and as if there were at least ten.
const CLOSED_REQUESTS: usize = 800;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub contender: Contender,
    pub hardware: Hardware,
    pub backends: usize,
    /// The load on each backend: requests a second or, in a closed loop, sessions.
    pub load: f64,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contender {
    Peer(PeerRule),
    /// Our scheduler, with every default but the order.
    Tokenweir(QueueOrder),
    /// Our scheduler, with every default and no request streamed.
    Unstreamed,
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Peer(rule) => rule.fmt(f),
            _ => f.write_str("**tokenweir**"),
        }
    }
}

impl Case {
    pub fn run(&self, workload: &Workload) -> Figures {
        let Self { contender, hardware, backends, load, seed } = *self;
        let mut trace = Cow::Borrowed(&workload.trace);
        let fleet = SimulatedFleet { backends, hardware, block_size: trace.block_size };
        let mut router: Box<dyn Router> = match contender {
            Contender::Peer(rule) => Box::new(Peer::new(rule, &fleet, seed)),
            Contender::Tokenweir(order) => Box::new(SchedulerRouter::new(
                SchedulerOptions { order, ..SchedulerOptions::default() },
                &fleet,
                seed,
            )),
            Contender::Unstreamed => {
                for request in &mut trace.to_mut().requests {
                    request.streams = false;
                }
                Box::new(SchedulerRouter::new(SchedulerOptions::default(), &fleet, seed))
            }
        };
        let total = load * backends as f64;
        let mut traffic: Box<dyn Traffic> = if workload.is_closed {
            Box::new(ClosedLoop::new(
                &trace,
                total.round() as usize,
                CLOSED_REQUESTS * backends.max(10),
                seed,
            ))
        } else {
            let recorded = trace.requests.len() as f64 / trace.span().as_secs_f64();
            Box::new(OpenLoop { trace: &trace, speed: total / recorded })
        };
        Figures::of(&fleet.run(
            &mut *traffic,
            &mut *router,
            contender == Contender::Tokenweir(QueueOrder::Hrrn),
        ))
    }
}
