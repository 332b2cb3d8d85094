//! Draws the results as one SVG picture: a panel for each figure, against the size of the fleet.

use std::collections::BTreeSet;
use std::time::Duration;

use maud::{Markup, html};

use super::SimulationResults;
use super::output::seconds;
use crate::core::routing::{BalancePolicy, QueueOrder};
use crate::tools::plot::{Axis, min_max};
use crate::tools::simulate::figures::Figures;

// The size of a panel with its labels, and then the edges of the frame inside it.
const PANEL_WIDTH: f64 = 340.0;
const PANEL_HEIGHT: f64 = 330.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = 324.0;
const TOP: f64 = 34.0;
const BOTTOM: f64 = 284.0;
const HEADER_HEIGHT: f64 = 76.0;
const LEGEND_COLUMNS: usize = 4;
/// The least room between two labels of the fleet's size.
const LABEL_GAP: f64 = 32.0;
const GREY: &str = "#555";

struct Panel {
    title: &'static str,
    figure: fn(&Figures) -> f64,
    is_time: bool,
    objective: Option<Duration>,
}

impl SimulationResults<'_> {
    pub fn plot(&self) -> String {
        let objective = self.objective.unwrap_or_default();
        let time = |title, figure, objective| Panel { title, figure, is_time: true, objective };
        let panels = [
            time("TTFT, p90", |figures| figures.ttft.p90, objective.p90),
            time("TTFT, p99", |figures| figures.ttft.p99, objective.p99),
            Panel {
                title: "Prompt tokens cached",
                figure: |figures| figures.hit_ratio,
                is_time: false,
                objective: None,
            },
        ];
        let legend =
            |nth: usize| (LEFT + 230.0 * (nth % LEGEND_COLUMNS) as f64, 20.0 * (nth / LEGEND_COLUMNS) as f64);
        let width = PANEL_WIDTH * panels.len() as f64;
        let legend_top = HEADER_HEIGHT + PANEL_HEIGHT + 14.0;
        let height = legend_top + legend(self.series.len() - 1).1 + 44.0;
        let picture = html! {
            svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height) viewBox={"0 0 " (width) " " (height)}
                font-family="sans-serif" font-size="12" {
                title { "Simulated time to first token and cache hits, by the size of the fleet" }
                rect width="100%" height="100%" fill="white" {}
                text x="16" y="26" font-size="16" font-weight="bold" { "Simulated, not measured" }
                @for (line, y) in self.describe_setup().lines().zip([46, 62]) { text x="16" y=(y) fill=(GREY) { (line) } }
                @for (nth, panel) in panels.iter().enumerate() {
                    g transform={"translate(" (PANEL_WIDTH * nth as f64) " " (HEADER_HEIGHT) ")"} { (self.panel(panel)) }
                }
                @for (nth, series) in self.series.iter().enumerate() {
                    g transform={"translate(" (legend(nth).0) " " (legend_top + legend(nth).1) ")"} {
                        path d="M0 0h30" stroke=(colour(series.options.policy)) stroke-width="2"
                            stroke-dasharray=(dashes(series.options.order)) {}
                        text x="38" y="4" { (series.name()) }
                    }
                }
                @if self.series.iter().flat_map(|series| series.sizes.values()).any(|figures| figures.shed > 0) {
                    text x=(LEFT) y=(height - 14.0) fill=(GREY) {
                        "A hollow point is a fleet that shed requests. Its figures are those of the rest."
                    }
                }
            }
        };
        picture.into_string() + "\n"
    }

    fn panel(&self, panel: &Panel) -> Markup {
        let all = || self.series.iter().flat_map(|series| &series.sizes);
        let sizes = BTreeSet::from_iter(all().map(|(&backends, _)| backends));
        let (fewest, most) = min_max(sizes.iter().map(|&backends| backends.into()));
        let x = Axis { low: fewest / 1.15, high: most * 1.15, from: LEFT, to: RIGHT, is_logarithmic: true };
        let limit = panel.objective.map(|limit| limit.as_secs_f64());
        let values = all().map(|(_, figures)| (panel.figure)(figures)).chain(limit);
        let ticks = if panel.is_time { time_ticks(values) } else { share_ticks(values) };
        let (low, high) = min_max(ticks.iter().copied());
        let y = Axis { low, high, from: BOTTOM, to: TOP, is_logarithmic: panel.is_time };
        let label =
            |value: f64| if panel.is_time { seconds(value) } else { format!("{:.0}%", 100.0 * value) };
        let point =
            |backends: u16, figures| (x.coordinate(backends.into()), y.coordinate((panel.figure)(figures)));
        let mut labelled = Vec::from_iter(sizes);
        labelled
            .dedup_by(|next, last| x.coordinate((*next).into()) - x.coordinate((*last).into()) < LABEL_GAP);

        html! {
            text x=(LEFT) y=(TOP - 14.0) font-weight="bold" { (panel.title) }
            text x=(LEFT.midpoint(RIGHT)) y=(BOTTOM + 34.0) text-anchor="middle" fill=(GREY) { "backends" }
            @for tick in ticks {
                path d={"M" (LEFT) " " (y.coordinate(tick)) "H" (RIGHT)} stroke="#e2e2e2" {}
                text x=(LEFT - 6.0) y=(y.coordinate(tick) + 4.0) text-anchor="end" fill=(GREY) { (label(tick)) }
            }
            @for backends in labelled {
                path d={"M" (x.coordinate(backends.into())) " " (TOP) "V" (BOTTOM)} stroke="#f0f0f0" {}
                text x=(x.coordinate(backends.into())) y=(BOTTOM + 16.0) text-anchor="middle" fill=(GREY) { (backends) }
            }
            @if let Some(limit) = limit {
                path d={"M" (LEFT) " " (y.coordinate(limit)) "H" (RIGHT)} stroke="black" {}
                text x=(LEFT + 2.0) y=(y.coordinate(limit) + 13.0) { "objective, " (label(limit)) }
            }
            // The first series is drawn last, so that it is on top.
            @for series in self.series.iter().rev() {
                @let colour = colour(series.options.policy);
                polyline fill="none" stroke=(colour) stroke-width="2" stroke-dasharray=(dashes(series.options.order))
                    points={ @for (&backends, figures) in &series.sizes {
                        @let (x, y) = point(backends, figures);
                        (x) "," (y) " "
                    } } {}
                @for (&backends, figures) in &series.sizes {
                    @let (x, y) = point(backends, figures);
                    circle cx=(x) cy=(y) r="3" stroke=(colour) fill=(if figures.shed > 0 { "white" } else { colour }) {
                        title { (series.name()) " on " (backends) ": " (label((panel.figure)(figures))) }
                    }
                }
            }
        }
    }
}

/// Returns powers of ten around the values, with steps between if they are few.
fn time_ticks(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let (low, high) = min_max(values.map(|value| value.max(1e-3)));
    let steps: &[f64] = if high / low < 200.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
    let ticks =
        Vec::from_iter((-4..20).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))));
    let first = ticks.partition_point(|&tick| tick < low);
    let last = ticks.partition_point(|&tick| tick <= high);
    ticks[first - 1..=last.min(ticks.len() - 1)].to_vec()
}

/// Returns evenly spaced ticks from zero to the largest share.
fn share_ticks(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let high = min_max(values).1;
    let step = [0.01, 0.02, 0.05, 0.1].into_iter().find(|step| high <= 6.0 * step).unwrap_or(0.2);
    (0..=(high / step).ceil().max(1.0) as u32).map(|nth| f64::from(nth) * step).collect()
}

/// Returns a colour of the Okabe-Ito palette, whose colours the colour-blind can tell apart.
fn colour(policy: BalancePolicy) -> &'static str {
    match policy {
        BalancePolicy::Prefix => "#0072b2",
        BalancePolicy::RoundRobin => "#d55e00",
        BalancePolicy::LeastRequests => "#009e73",
        BalancePolicy::SessionHash => "#cc79a7",
    }
}

fn dashes(order: QueueOrder) -> &'static str {
    match order {
        QueueOrder::Hrrn => "none",
        QueueOrder::Fcfs => "7 4",
        QueueOrder::Off => "2 3",
    }
}
