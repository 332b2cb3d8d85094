//! The summary of a run. Times are in seconds, and are those of the requests that were served.

use serde::{Deserialize, Serialize};

use super::driver::{RequestResult, SimulationRun};

/// The share of the requests, the first ones, that fills the caches and the queues and is not measured.
pub const WARM_UP_PERCENT: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub requests: usize,
    /// The requests that were shed, those of the warm-up included.
    pub shed: usize,
    /// The requests that arrived in a second. Where each waits for an earlier reply, that is the throughput.
    #[serde(rename = "requests_per_second")]
    pub rate: f64,
    /// Cached tokens over prompt tokens.
    pub hit_ratio: f64,
    /// The hit ratio of one cache of the whole fleet's size. It is a reference, and not a bound.
    pub pooled_hit_ratio: Option<f64>,
    /// The hit ratio of a cache without a limit.
    pub infinite_hit_ratio: Option<f64>,
    #[serde(rename = "ttft_seconds")]
    pub ttft: Distribution,
    #[serde(rename = "end_to_end_seconds")]
    pub end_to_end: Distribution,
    /// Each request's time for a token after its first.
    #[serde(rename = "tpot_seconds")]
    pub tpot: Distribution,
    /// The busiest backend's work over the mean.
    pub imbalance: f64,
    /// When the last reply ended.
    #[serde(rename = "span_seconds")]
    pub span: f64,
}

/// A summary of some values. All its fields are zero if there are none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Figures {
    pub fn of(SimulationRun { outcomes, work }: &SimulationRun) -> Self {
        let measured = &outcomes[outcomes.len() * WARM_UP_PERCENT / 100..];
        let served = || measured.iter().filter(|outcome| outcome.backend.is_some());
        let prompts: f64 = served().map(|outcome| f64::from(outcome.request.prompt_tokens)).sum();
        let hit_ratio = |cached: f64| cached / prompts.max(1.0);
        let reference = |nth: usize| {
            let cached = served().map(|outcome| Some(f64::from(outcome.references?[nth])));
            cached.sum::<Option<f64>>().map(hit_ratio)
        };
        let arrivals =
            measured.first().zip(measured.last()).map(|(first, last)| last.arrived - first.arrived);
        let arrivals = arrivals.unwrap_or_default();
        let work = Distribution::of(work.iter().copied());
        Self {
            requests: outcomes.len(),
            shed: outcomes.iter().filter(|outcome| outcome.backend.is_none()).count(),
            rate: if arrivals.is_zero() { 0.0 } else { (measured.len() - 1) as f64 / arrivals.as_secs_f64() },
            hit_ratio: hit_ratio(served().map(|outcome| f64::from(outcome.cached_tokens)).sum()),
            pooled_hit_ratio: reference(0),
            infinite_hit_ratio: reference(1),
            ttft: Distribution::of(
                served().map(|outcome| (outcome.first_token - outcome.arrived).as_secs_f64()),
            ),
            end_to_end: Distribution::of(
                served().map(|outcome| (outcome.ended - outcome.arrived).as_secs_f64()),
            ),
            tpot: Distribution::of(served().filter_map(tpot)),
            imbalance: if work.mean > 0.0 { work.max / work.mean } else { 1.0 },
            span: outcomes.iter().map(|outcome| outcome.ended).max().unwrap_or_default().as_secs_f64(),
        }
    }
}

impl Distribution {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_unstable_by(f64::total_cmp);
        let Some(&max) = values.last() else { return Self::default() };
        // The nearest rank: at least this share of the values is no larger.
        let percentile = |percent: usize| values[(values.len() * percent).div_ceil(100) - 1];
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Self { mean, p50: percentile(50), p90: percentile(90), p99: percentile(99), max }
    }
}

fn tpot(outcome: &RequestResult) -> Option<f64> {
    let later = outcome.request.output_tokens.checked_sub(1).filter(|&later| later > 0)?;
    Some((outcome.ended - outcome.first_token).as_secs_f64() / f64::from(later))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_nearest_ranks() {
        let distribution = Distribution::of((1..=200).rev().map(f64::from));
        assert_eq!(
            distribution,
            Distribution { mean: 100.5, p50: 100.0, p90: 180.0, p99: 198.0, max: 200.0 }
        );
        assert_eq!(Distribution::of([1.0, 9.0].into_iter()).p99, 9.0);
    }
}
