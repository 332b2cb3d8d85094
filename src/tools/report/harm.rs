//! The arms that are shown to be worse than the baseline, in a metric whose good direction is known.

use serde::Serialize;

use super::results::MetricResult;
use crate::core::config::{Direction, Guard};
use crate::core::metric::BuiltInMetric;

#[derive(Serialize)]
pub struct Harm {
    pub arm: String,
    pub metric: String,
}

pub fn harms(metrics: &[MetricResult], guards: &[Guard]) -> Vec<Harm> {
    let mut harms = Vec::new();
    for metric in metrics {
        let built_in = BuiltInMetric::named(&metric.name);
        let guard = guards.iter().find(|guard| guard.metric == metric.name);
        let (better, margin) = match guard {
            // It is feedback under the name of a built-in metric.
            _ if metric.feedback && built_in.is_some() => continue,
            Some(guard) => (guard.better, guard.margin),
            None if built_in.is_some_and(BuiltInMetric::is_always_bad) => (Direction::Lower, 0.0),
            None => continue,
        };
        for estimate in &metric.arms {
            let interval = estimate.difference.as_ref().and_then(|difference| difference.interval);
            if interval.is_some_and(|interval| better.shortfall(interval) > margin) {
                harms.push(Harm { arm: estimate.arm.clone(), metric: metric.name.clone() });
            }
        }
    }
    harms
}
