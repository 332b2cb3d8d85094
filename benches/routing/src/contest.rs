//! All routers on one workload and one fleet: where the knee is, and how each does at a share of it.

use strum::VariantArray;

use crate::case::{Case, Contender};
use crate::memo::RunCache;
use crate::peers::PeerRule;
use crate::workload::Workload;
use tokenweir::unstable::routing::QueueOrder;
use tokenweir::unstable::simulate::figures::Figures;
use tokenweir::unstable::simulate::hardware::Hardware;

pub const OURS: Contender = Contender::Tokenweir(QueueOrder::Hrrn);
/// The search for the highest load takes such steps until it has passed it, and then halves the last.
const STEP: f64 = 1.25;
const MAX_STEPS: usize = 24;
const HALVINGS: usize = 4;

#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub workload: &'a Workload,
    pub hardware: Hardware,
    pub backends: usize,
    /// The seeds, of which there is at least one. Searches use only the first.
    pub seeds: &'a [u64],
    pub run_cache: &'a RunCache,
}

/// The figures of one run for each seed.
pub struct Runs(Vec<Figures>);

pub type Metric = fn(&Figures) -> f64;

impl Comparison<'_> {
    /// Returns the knee: the highest load at which a peer without a queue meets the objective, if any has such a load.
    /// Shortest first meets it even past saturation, since it never serves the longest prompts.
    pub fn knee(&self) -> Option<f64> {
        let without_queue = peers().filter(|&peer| peer != Contender::Peer(PeerRule::DynamoTuned));
        without_queue.filter_map(|peer| self.highest_load(peer)).reduce(f64::max)
    }

    /// Returns the highest load at which a router meets the objective. Every router is searched on the same grid.
    pub fn highest_load(&self, contender: Contender) -> Option<f64> {
        let objective = self.workload.objective;
        // The excess is above zero where the objective is missed, and shedding misses it.
        let excess = |load: f64| {
            let Figures { ttft, shed, .. } = self.run(contender, load, self.seeds[0]);
            let shedding = if shed > 0 { 2.0 } else { 0.0 };
            (ttft.p90 / objective.p90).max(ttft.p99 / objective.p99).max(shedding).ln()
        };
        let start = self.workload.usual_load;
        let misses = excess(start) > 0.0;
        let step = if misses { 1.0 / STEP } else { STEP };
        let mut steps = std::iter::successors(Some((start, start * step)), |&(_, to)| Some((to, to * step)));
        let (from, to) = steps.by_ref().take(MAX_STEPS).find(|&(_, to)| (excess(to) > 0.0) != misses)?;
        let (mut low, mut high) = (from.min(to), from.max(to));
        for _ in 0..HALVINGS {
            let middle = (low * high).sqrt();
            if excess(middle) > 0.0 { high = middle } else { low = middle }
        }
        // A closed loop with no client at all misses nothing.
        Some(low + (high - low) * excess(low) / (excess(low) - excess(high))).filter(|load| load.is_finite())
    }

    pub fn at(&self, contender: Contender, load: f64) -> Runs {
        Runs(self.seeds.iter().map(|&seed| self.run(contender, load, seed)).collect())
    }

    /// Returns the lowest value of `metric` for any peer. Another metric may have another best peer.
    pub fn best_peer(&self, load: f64, metric: Metric) -> f64 {
        peers().map(|peer| self.at(peer, load).mean(metric)).fold(f64::INFINITY, f64::min)
    }

    /// Returns our value of `metric` over the best peer's.
    pub fn ratio(&self, load: f64, metric: Metric) -> f64 {
        self.at(OURS, load).mean(metric) / self.best_peer(load, metric)
    }

    fn run(&self, contender: Contender, load: f64, seed: u64) -> Figures {
        let case = Case { contender, hardware: self.hardware, backends: self.backends, load, seed };
        let key = format!("{:016x} {case:?}", self.workload.digest);
        self.run_cache.get_or_run(key, matches!(contender, Contender::Peer(_)), || case.run(self.workload))
    }
}

impl Runs {
    pub fn mean(&self, metric: Metric) -> f64 {
        self.0.iter().map(metric).sum::<f64>() / self.0.len() as f64
    }

    /// Returns the requests that were shed in all seeds together.
    pub fn shed(&self) -> usize {
        self.0.iter().map(|figures| figures.shed).sum()
    }
}

pub fn peers() -> impl Iterator<Item = Contender> {
    PeerRule::VARIANTS.iter().copied().map(Contender::Peer)
}
