//! One trace on fleets of several sizes, and the smallest that meets an objective.

use std::collections::BTreeMap;
use std::time::Duration;

use super::driver::{OpenLoop, Router, SimulatedFleet};
use super::figures::Figures;
use super::hardware::Hardware;
use super::pair::PairRouter;
use super::tokenweir::SchedulerRouter;
use super::trace::Trace;
use crate::core::routing::SchedulerOptions;

pub const MAX_BACKENDS: u16 = 1024;

/// A trace, and the speed and the hardware at which to replay it.
#[derive(Clone, Copy)]
pub struct Study<'t> {
    pub trace: &'t Trace,
    pub speed: f64,
    pub hardware: Hardware,
    pub seed: u64,
    /// How many of a fleet's backends only compute prompts for the others.
    pub prefill_workers: u16,
}

/// The longest acceptable times to the first token. A fleet that sheds meets no objective.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Objective {
    pub p90: Option<Duration>,
    pub p99: Option<Duration>,
}

/// The figures for each number of backends.
pub type Sizes = BTreeMap<u16, Figures>;

impl Study<'_> {
    pub fn run(&self, options: SchedulerOptions, backends: u16) -> Figures {
        let Self { trace, speed, hardware, seed, prefill_workers } = *self;
        let fleet = SimulatedFleet { backends: backends.into(), hardware, block_size: trace.block_size };
        let router: &mut dyn Router = match prefill_workers {
            0 => &mut SchedulerRouter::new(options, &fleet, seed),
            _ => &mut PairRouter::new(options, &fleet, prefill_workers.into(), seed),
        };
        Figures::of(&fleet.run(&mut OpenLoop { trace, speed }, router, true))
    }

    /// Doubles the fleet until it meets `objective`, and then bisects. Returns every size that it tried.
    pub fn search(&self, options: SchedulerOptions, objective: Objective) -> Sizes {
        let mut tried = Sizes::new();
        let mut too_few = self.prefill_workers;
        let mut enough = None;
        loop {
            let next = enough.map_or((2 * too_few).max(1), |enough: u16| enough.midpoint(too_few));
            if next == too_few || next > MAX_BACKENDS {
                return tried;
            }
            let figures = self.run(options, next);
            if objective.is_met(&figures) {
                enough = Some(next)
            } else {
                too_few = next
            }
            tried.insert(next, figures);
        }
    }
}

impl Objective {
    pub fn is_met(&self, Figures { ttft, shed, .. }: &Figures) -> bool {
        let within =
            |limit: Option<Duration>, seconds| limit.is_none_or(|limit| seconds <= limit.as_secs_f64());
        *shed == 0 && within(self.p90, ttft.p90) && within(self.p99, ttft.p99)
    }

    /// Returns the smallest of the sizes that meets the objective.
    pub fn smallest(&self, sizes: &Sizes) -> Option<u16> {
        sizes.iter().find(|(_, figures)| self.is_met(figures)).map(|(&backends, _)| backends)
    }
}
