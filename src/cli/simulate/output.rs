//! Formats the results as text and as JSON.

use serde_json::{Value, json};

use super::input::LogCoverage;
use super::{PolicySeries, SimulationResults};
use crate::cli::table;
use crate::tools::report::format::{count, percent};
use crate::tools::simulate::figures::{Figures, WARM_UP_PERCENT};
use crate::tools::simulate::study::{MAX_BACKENDS, Objective};

const COLUMNS: [&str; 14] = [
    "backends",
    "policy",
    "queue",
    "hits",
    "pooled",
    "TTFT mean",
    "p50",
    "p90",
    "p99",
    "max",
    "TPOT",
    "end to end",
    "imbalance",
    "shed",
];

/// Traffic that lasts less than this many times a request's mean latency is a burst, with no steady state.
const MIN_DURATION_IN_LATENCIES: f64 = 20.0;

impl SimulationResults<'_> {
    pub fn text(&self) -> String {
        let mut rows = Vec::from_iter(self.series.iter().flat_map(|series| {
            let shown = series.sizes.iter().filter(|(backends, _)| self.has_row(series, **backends));
            shown.map(|(&backends, figures)| (backends, self.row(series, backends, figures)))
        }));
        rows.sort_by_key(|(backends, _)| *backends);
        let head = Vec::from_iter(COLUMNS.into_iter().chain(self.objective.map(|_| "objective")));
        let mut parts = vec![format!(
            "Simulated, not measured: the real scheduler before modelled engines.\n{}",
            self.describe_setup()
        )];
        if let Some(log) = &self.input.log {
            parts.push(assumptions(log));
        }
        parts.push(table(&head, rows.into_iter().map(|(_, row)| row)));
        if let Some(objective) = self.objective {
            parts.push(self.smallest_fleets(objective));
        }
        if self.is_a_burst() {
            parts.push(format!(
"Warning: at this speed the traffic lasts only {}, under {MIN_DURATION_IN_LATENCIES} times a request's life. A fleet that falls behind\n\
                 catches up after its end, so such a load needs more backends if it lasts. Use a longer trace.",
seconds(self.duration())
));
        }
        Vec::from_iter(parts.iter().map(|part| part.trim_end())).join("\n\n")
    }

    pub fn json(&self) -> Value {
        let trace = &self.input.trace;
        let hardware = &self.study.hardware;
        let series = self.series.iter().map(|PolicySeries { options, prefill_workers, sizes }| {
            let fleets = sizes.iter().map(|(backends, figures)| {
                let meets = self.objective.map(|objective| objective.is_met(figures));
                json!({"backends": backends, "meets_objective": meets, "figures": figures})
            });
            json!({
                "policy": options.policy.to_string(),
                "queue": options.order.to_string(),
                "prefill_workers": prefill_workers,
                "smallest_fleet": self.objective.and_then(|objective| objective.smallest(sizes)),
                "fleets": Vec::from_iter(fleets),
            })
        });
        let objective = self.objective.map(|Objective { p90, p99 }| {
            let [p90, p99] = [p90, p99].map(|limit| limit.map(|limit| limit.as_secs_f64()));
            json!({"ttft_seconds": {"p90": p90, "p99": p99}})
        });
        json!({
            "simulated": true,
            "seed": self.study.seed,
            "traffic": {
                "requests": trace.requests.len(),
                "requests_per_second": self.rate(),
                "speed": self.study.speed,
                "seconds": self.duration(),
                "too_short": self.is_a_burst(),
                "block_size": trace.block_size,
                "warm_up_percent": WARM_UP_PERCENT,
                "audit_log": self.input.log,
            },
            "hardware": {
                "cache_tokens": hardware.cache_tokens,
                "prefill_tokens_per_second": hardware.prefill_rate(),
                "token_seconds": hardware.token_time(),
            },
            "objective": objective,
            "results": Vec::from_iter(series),
        })
    }

    /// Describes the traffic on one line, and the engines on a second.
    pub fn describe_setup(&self) -> String {
        let requests = &self.input.trace.requests;
        let hardware = &self.study.hardware;
        let mean = |total: u64| count(total / requests.len() as u64);
        format!(
            "{} requests {}, with {} tokens in and {} out on average. The first {WARM_UP_PERCENT}% are warm-up.\n\
             Each backend caches {} tokens, prefills {} a second, and takes {} a token for a lone request.",
            count(requests.len() as u64),
            self.rate().map_or("at once".to_owned(), |rate| format!("at {} a second", rounded(rate))),
            mean(requests.iter().map(|request| u64::from(request.prompt_tokens)).sum()),
            mean(requests.iter().map(|request| u64::from(request.output_tokens)).sum()),
            count(hardware.cache_tokens),
            count(hardware.prefill_rate().round() as u64),
            seconds(hardware.token_time()),
        )
    }

    fn duration(&self) -> f64 {
        self.input.trace.span().as_secs_f64() / self.study.speed
    }

    /// Returns whether the traffic is too short for a steady state, even on the fleet with the lowest
    /// latency.
    fn is_a_burst(&self) -> bool {
        let mut fleets = self.series.iter().flat_map(|series| series.sizes.values());
        fleets.all(|figures| self.duration() < MIN_DURATION_IN_LATENCIES * figures.end_to_end.mean)
    }

    fn rate(&self) -> Option<f64> {
        self.input.trace.rate().map(|rate| rate * self.study.speed)
    }

    /// Returns whether a size gets a row. After a search, only the smallest fleet that meets the objective
    /// (or else the largest that was tried) and the size below it do.
    fn has_row(&self, series: &PolicySeries, backends: u16) -> bool {
        let answer = self.objective.and_then(|objective| objective.smallest(&series.sizes));
        let last = answer.or(series.sizes.keys().next_back().copied());
        !self.searched || last.is_some_and(|last| (last - 1..=last).contains(&backends))
    }

    fn row(
        &self,
        PolicySeries { options, prefill_workers, .. }: &PolicySeries,
        backends: u16,
        figures: &Figures,
    ) -> Vec<String> {
        let Figures { ttft, tpot, end_to_end, .. } = figures;
        let fleet = match prefill_workers {
            0 => backends.to_string(),
            _ => format!("{prefill_workers} prefill + {} decode", backends - prefill_workers),
        };
        let mut row = vec![fleet, options.policy.to_string(), options.order.to_string()];
        row.extend([percent(figures.hit_ratio), figures.pooled_hit_ratio.map_or("-".into(), percent)]);
        row.extend(
            [ttft.mean, ttft.p50, ttft.p90, ttft.p99, ttft.max, tpot.mean, end_to_end.mean].map(seconds),
        );
        row.extend([format!("{:.2}", figures.imbalance), count(figures.shed as u64)]);
        if let Some(objective) = self.objective {
            row.push(if objective.is_met(figures) { "met" } else { "missed" }.into());
        }
        row
    }

    fn smallest_fleets(&self, objective: Objective) -> String {
        let limits =
            [("p90", objective.p90), ("p99", objective.p99)].into_iter().filter_map(|(name, limit)| {
                limit.map(|limit| format!("{name} within {}", seconds(limit.as_secs_f64())))
            });
        let answers = self.series.iter().map(|series| {
            let answer = match objective.smallest(&series.sizes) {
                Some(1) => "1 backend".to_owned(),
                Some(backends) => format!("{backends} backends"),
                None if self.searched && series.prefill_workers > 0 => {
                    "none, with any number of decode workers; try more prefill workers".to_owned()
                }
                None if self.searched => format!(
                    "none, up to {MAX_BACKENDS}; a long prompt may miss the objective even on an idle backend"
                ),
                None => format!("none, up to {}", series.sizes.keys().next_back().unwrap_or(&0)),
            };
            format!("  {}: {answer}\n", series.name())
        });
        format!(
            "The smallest fleet{} with TTFT {} and nothing shed:\n{}",
            if self.searched { "" } else { " of these" },
            Vec::from_iter(limits).join(", "),
            String::from_iter(answers)
        )
    }
}

/// Describes what a replay of an audit log has to infer or leave out.
fn assumptions(&LogCoverage { left_out, turned_away, predicted, hit_ratio }: &LogCoverage) -> String {
    let mut text = format!(
        "An audit log holds no prompts, so their sharing is inferred from its cache hits ({} of tokens): a request shares\n\
         its cached tokens with the likeliest earlier one on its backend. Hits that the logged fleet missed are missing here.\n\
         Sessions are inferred too, which understates session_hash.\n",
        percent(hit_ratio)
    );
    for (number, what) in [
        (predicted, "Requests with the gateway's prediction in place of the engine's cached tokens"),
        (left_out, "Requests left out, for want of token counts"),
        (turned_away, "Of those, turned away or abandoned, so that the true load was higher than this"),
    ] {
        if number > 0 {
            text += &format!("{what}: {}.\n", count(number));
        }
    }
    text
}

pub fn seconds(time: f64) -> String {
    match time {
        0.0 => "-".into(),
        ..0.9995 => format!("{} ms", rounded(time * 1e3)),
        _ => format!("{} s", rounded(time)),
    }
}

/// Formats a number with three significant digits, or as a whole number if it has more.
fn rounded(number: f64) -> String {
    let text = format!("{number:.*}", (2.0 - number.log10().floor()).max(0.0) as usize);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}
