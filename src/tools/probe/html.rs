//! The report as a page, with plots of the sampler's measurement. maud escapes all text from the server.

use maud::{Markup, html};

use super::report::ProbeReport;
use super::sampler::SamplerReport;
use crate::core::measure::sampler::{ALARM_LOG10_ODDS, Progress, RankShare, SamplerVerdict};
use crate::tools::page::document;
use crate::tools::plot::{Axis, linear_ticks, min_max};
use crate::tools::report::format::count;

// The size of a chart with its labels, and then the edges of the frame inside it.
const WIDTH: f64 = 360.0;
const HEIGHT: f64 = 270.0;
const LEFT: f64 = 42.0;
const RIGHT: f64 = 344.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 232.0;
/// The least room above and below the temperatures that are drawn.
const TEMPERATURE_MARGIN: f64 = 0.15;
/// Odds beyond this power of ten are drawn at it, since one impossible token makes them infinite.
const MAX_LOG10_ODDS: f64 = 20.0;

/// A linear axis that ends at round values.
struct TickedAxis {
    axis: Axis,
    ticks: Vec<f64>,
}

pub fn page(report: &ProbeReport, url: &str) -> String {
    let body = html! {
        h1 { "What really ran?" }
        p.quiet { (report.model) " at " (url) ". The probe used " (report.usage) "." }
        @if let Some(sampler) = &report.sampler { (measurement(sampler)) }
        @if !report.findings.is_empty() {
            h2 { "Parameters" }
            div.scroll { table {
                tr { th { "parameter" } th { "verdict" } th { "evidence" } }
                @for finding in &report.findings {
                    tr { td { (finding.parameter) } td { (finding.result.verdict) } td.prose { (finding.result.evidence) } }
                }
            } }
        }
    };
    document(&format!("{} · tokenweir probe", report.model), &body)
}

fn measurement(sampler: &SamplerReport) -> Markup {
    let SamplerReport { result, progress, rank_shares } = sampler;
    let tone = match result.verdict {
        SamplerVerdict::Consistent => "consistent",
        SamplerVerdict::Differs => "invalid",
        SamplerVerdict::TooLittleEvidence | SamplerVerdict::NotObservable => "unproven",
    };
    html! {
        section.verdict.(tone) {
            strong { "The sampler: " (sampler.verdict()) }
            p { (sampler.effort()) }
            p { "Result: " (result.message) "." }
        }
        @if !progress.is_empty() {
            div.charts {
                @if let Some(chart) = temperature_chart(sampler) { (chart) }
                (odds_chart(progress))
                @if !rank_shares.is_empty() { (rank_chart(rank_shares)) }
            }
        }
    }
}

fn temperature_chart(SamplerReport { result, progress, .. }: &SamplerReport) -> Option<Markup> {
    let (claimed, last) = (result.claimed.temperature?, result.temperature?);
    let shown = [claimed, last.low, last.measured, last.high.unwrap_or(last.measured)];
    let (low, high) = min_max(shown.into_iter().filter(|value| value.is_finite()));
    let y = TickedAxis::upward((low - TEMPERATURE_MARGIN).max(0.0), high + TEMPERATURE_MARGIN);
    let x = TickedAxis::of_tokens(progress);
    let estimates =
        Vec::from_iter(progress.iter().filter_map(|at| Some((at.tokens as f64, at.temperature?))));
    let upper = estimates.iter().map(|(tokens, at)| (*tokens, at.high.unwrap_or(f64::INFINITY)));
    let lower = estimates.iter().rev().map(|(tokens, at)| (*tokens, at.low));
    let marks = html! {
        polygon.band points=(points(&x, &y, upper.chain(lower))) {}
        (curve(&x, &y, &Vec::from_iter(estimates.iter().map(|(tokens, at)| (*tokens, at.measured)))))
        (level(&y, claimed, &format!("sent: {claimed}")))
        (x.labels_below())
    };
    let caption =
        "The line is the estimate, and the band its 95% interval, which holds however often it is read.";
    Some(chart("Temperature", caption, "output tokens", &y, &marks))
}

fn odds_chart(progress: &[Progress]) -> Markup {
    let shown = |at: &Progress| at.log10_odds.clamp(-MAX_LOG10_ODDS, MAX_LOG10_ODDS);
    let low = progress.iter().map(shown).fold(0.0, f64::min);
    let high = progress.iter().map(shown).fold(ALARM_LOG10_ODDS + 1.0, f64::max);
    let (x, y) = (TickedAxis::of_tokens(progress), TickedAxis::upward(low, high));
    let alarm = format!("alarm: {} to 1", count(10f64.powf(ALARM_LOG10_ODDS) as u64));
    let marks = html! {
        (curve(&x, &y, &Vec::from_iter(progress.iter().map(|at| (at.tokens as f64, shown(at))))))
        (level(&y, ALARM_LOG10_ODDS, &alarm))
        (x.labels_below())
    };
    let caption = format!(
        "As a power of ten, up to {MAX_LOG10_ODDS}. They stay under the alarm if the sampler runs what was sent."
    );
    chart("Odds against the values sent", &caption, "output tokens", &y, &marks)
}

fn rank_chart(shares: &[RankShare]) -> Markup {
    let most = min_max(shares.iter().flat_map(|share| [share.expected, share.observed as f64])).1;
    let y = TickedAxis::upward(0.0, most.max(6.0) * 1.05);
    let slot = (RIGHT - LEFT) / shares.len() as f64;
    let width = (0.36 * slot).round();
    let marks = html! {
        @for (nth, share) in shares.iter().enumerate() {
            @let middle = (LEFT + slot * (nth as f64 + 0.5)).round();
            @let (expected, drawn) = (y.at(share.expected), y.at(share.observed as f64));
            g {
                title { (format!("{} drawn, {:.1} expected", share.observed, share.expected)) }
                rect.expected x=(middle - width) y=(expected) width=(width) height=(BOTTOM - expected) {}
                rect x=(middle) y=(drawn) width=(width) height=(BOTTOM - drawn) {}
                text x=(middle + 1.0) y=(drawn - 3.0) { (share.observed) }
                text x=(middle) y=(BOTTOM + 15.0) text-anchor="middle" { (ranks(share)) }
            }
        }
    };
    let caption =
        "Grey is what the values sent would draw, and blue what was drawn. Rank 1 is the most likely token.";
    chart("Tokens drawn, by rank", caption, "rank", &y, &marks)
}

fn ranks(&RankShare { first_rank, last_rank, .. }: &RankShare) -> String {
    match last_rank {
        None => format!("{first_rank}+"),
        Some(last) if last == first_rank => last.to_string(),
        Some(last) => format!("{first_rank}–{last}"),
    }
}

fn chart(title: &str, caption: &str, x_title: &str, y: &TickedAxis, marks: &Markup) -> Markup {
    html! {
        figure {
            h2 { (title) }
            svg.shown viewBox={"0 0 " (WIDTH) " " (HEIGHT)} role="img" aria-label=(title) {
                @for &tick in &y.ticks {
                    line.track x1=(LEFT) x2=(RIGHT) y1=(y.at(tick)) y2=(y.at(tick)) {}
                    text x=(LEFT - 6.0) y=(y.at(tick) + 4.0) text-anchor="end" { (tick) }
                }
                text x=(LEFT.midpoint(RIGHT)) y=(BOTTOM + 32.0) text-anchor="middle" { (x_title) }
                (marks)
            }
            figcaption.quiet.small { (caption) }
        }
    }
}

/// The last value gets a dot, so that a single one shows too.
fn curve(x: &TickedAxis, y: &TickedAxis, values: &[(f64, f64)]) -> Markup {
    html! {
        polyline.curve points=(points(x, y, values.iter().copied())) {}
        @if let Some(&(across, up)) = values.last() { circle cx=(x.at(across)) cy=(y.at(up)) r="3.5" {} }
    }
}

/// Draws a dashed line across the chart.
fn level(y: &TickedAxis, value: f64, label: &str) -> Markup {
    html! {
        line.limit x1=(LEFT) x2=(RIGHT) y1=(y.at(value)) y2=(y.at(value)) {}
        text x=(RIGHT) y=(y.at(value) - 5.0) text-anchor="end" { (label) }
    }
}

fn points(x: &TickedAxis, y: &TickedAxis, values: impl Iterator<Item = (f64, f64)>) -> String {
    Vec::from_iter(values.map(|(across, up)| format!("{},{}", x.at(across), y.at(up)))).join(" ")
}

impl TickedAxis {
    fn upward(low: f64, high: f64) -> Self {
        let ticks = linear_ticks(low, high);
        let (low, high) = (ticks[0], ticks[ticks.len() - 1]);
        Self { axis: Axis { low, high, from: BOTTOM, to: TOP, is_logarithmic: false }, ticks }
    }

    /// It ends at the last token, and not at the next tick.
    fn of_tokens(progress: &[Progress]) -> Self {
        let high = progress.last().map_or(0, |last| last.tokens).max(10) as f64;
        let ticks = linear_ticks(0.0, high).into_iter().filter(|&tick| tick <= high).collect();
        Self { axis: Axis { low: 0.0, high, from: LEFT, to: RIGHT, is_logarithmic: false }, ticks }
    }

    fn at(&self, value: f64) -> f64 {
        self.axis.coordinate(value)
    }

    fn labels_below(&self) -> Markup {
        html! {
            @for &tick in &self.ticks {
                text x=(self.at(tick)) y=(BOTTOM + 15.0) text-anchor="middle" { (count(tick as u64)) }
            }
        }
    }
}
