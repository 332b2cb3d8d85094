//! The results, as Markdown, a row at a time.

use crate::trial::{Trial, TrialResult};
use crate::{Args, name};

/// A row whose requests left later than this at the 99th percentile, in seconds, says so.
const LATE: f64 = 0.02;

pub fn heading(args: &Args, requests: usize) {
    let Args { skip, backends, prefill, speed, .. } = args;
    let trace = name(args.trace);
    let engine = name(args.engine);
    println!(
        "{requests} requests of the {trace} trace from number {skip}; {backends} {engine} mocks at speed {speed}, of which {prefill} only prefill.\n"
    );
    println!(
        "| load | replies | router | requests a second | hit ratio | mean TTFT (s) | p50 | p90 | p99 | max | errors | late, p99 (ms) | cores: router / rig / all | router CPU a request (ms) |"
    );
    println!("|{}", "---|".repeat(14));
}

pub fn row(trial: &Trial, result: &TrialResult) {
    let TrialResult { rate, hit_ratio, ttfts, errors, lateness, cores, router_cpu_per_request } = result;
    let [router, rig, all] = cores;
    let late = quantile(lateness, 0.99);
    let mut cells = vec![format!("{:.2}", trial.load), name(trial.replies), name(trial.router)];
    cells.push(format!("{rate:.2}"));
    cells.push(format!("{:.1}%", 100.0 * hit_ratio));
    cells.push(format!("{:.2}", ttfts.iter().sum::<f64>() / ttfts.len() as f64));
    cells.extend([0.5, 0.9, 0.99, 1.0].map(|share| format!("{:.2}", quantile(ttfts, share))));
    cells.push(errors.len().to_string());
    cells.push(format!("{:.0}{}", 1e3 * late, if late > LATE { " (fell behind)" } else { "" }));
    cells.push(format!("{router:.2} / {rig:.2} / {all:.2}"));
    cells.push(format!("{:.2}", 1e3 * router_cpu_per_request.as_secs_f64()));
    println!("| {} |", cells.join(" | "));
    if let Some(error) = errors.first() {
        eprintln!("The first error of {}: {error:#}", name(trial.router));
    }
}

/// Returns a quantile by nearest rank, or NaN if there are no values.
fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}
