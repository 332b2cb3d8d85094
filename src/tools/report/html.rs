//! The report as a page. maud escapes all text from the log.

use maud::{Markup, html};

use super::results::{ArmEstimate, Significance};
use super::{ExperimentReport, MetricResult, format};
use crate::tools::page::document;

// These are a plot's dimensions, in pixels.
const WIDTH: f64 = 260.0;
const MARGIN: f64 = 8.0;
const MIDDLE: f64 = 11.0;

/// The values at a plot's two ends.
#[derive(Clone, Copy)]
struct PlotAxis {
    low: f64,
    high: f64,
}

pub fn page(report: &ExperimentReport) -> String {
    let validity = &report.validity;
    let body = html! {
        h1 { (report.experiment) }
        p.quiet { (format::phase(&report.phase)) }
        section.verdict.(format::tone(report)) {
            strong { (format::headline(report)) }
            @for line in format::verdict_reasons(report) { p { (line) } }
        }
        h2 { "What ran" }
        div.scroll { table {
            tr { @for column in format::ARM_COLUMNS { th { (column) } } }
            @for row in format::arm_rows(validity) { tr { @for cell in row { td { (cell) } } } }
        } }
        @for line in format::checks(report) { p { (line) } }
        h2 { "Results against " (report.baseline) }
        p.quiet {
            (format::method(&report.correction))
            " In the plots, a dot is a mean, a bar its interval, and the dashed line the baseline."
        }
        div.scroll { table {
            tr { @for column in format::RESULT_COLUMNS { th { (column) } } th {} }
            @for result in report.metrics.iter().filter(|result| result.has_data()) {
                (rows(result, &report.baseline))
            }
        } }
        h2 { "Notes" }
        ul {
            @for line in format::footnotes(report) { li { (line) } }
            @for damage in &report.log.damaged { li { (damage.place) ": " (damage.why) } }
            li { "Lines read: " (format::count(report.log.lines)) "." }
        }
    };
    document(&format!("{} · tokenweir report", report.experiment), &body)
}

fn rows(result: &MetricResult, baseline: &str) -> Markup {
    let axis = PlotAxis::of(result);
    let baseline =
        result.arms.iter().find(|estimate| estimate.arm == baseline).and_then(|estimate| estimate.mean);
    let amount = |value| format::amount(value, result.scale);
    html! {
        tbody {
            tr.metric {
                th colspan=(format::RESULT_COLUMNS.len()) { (result.label) }
                td { div.axis { span { (amount(axis.low)) } span { (amount(axis.high)) } } }
            }
            @for estimate in &result.arms {
                @let finding = estimate.difference.as_ref().map(|difference| difference.finding);
                tr.shown[matches!(finding, Some(Significance::Higher | Significance::Lower))] {
                    @for cell in format::result_row(result, estimate) { td { (cell) } }
                    td.plot { (plot(estimate, axis, baseline)) }
                }
            }
            @for estimate in &result.arms {
                @if let Some(of) = &estimate.quantiles {
                    tr { td.quiet.small colspan=(format::RESULT_COLUMNS.len() + 1) {
                        "Requests of " (estimate.arm) ": median " (amount(of.p50))
                        ", p95 " (amount(of.p95)) ", p99 " (amount(of.p99))
                    } }
                }
            }
        }
    }
}

fn plot(estimate: &ArmEstimate, axis: PlotAxis, baseline: Option<f64>) -> Markup {
    html! {
        svg width=(WIDTH) height=(2.0 * MIDDLE) aria-hidden="true" {
            line.track x1=(MARGIN) x2=(WIDTH - MARGIN) y1=(MIDDLE) y2=(MIDDLE) {}
            @if let Some(x) = baseline.map(|mean| axis.x(mean)) {
                line.baseline x1=(x) x2=(x) y1="0" y2=(2.0 * MIDDLE) {}
            }
            @if let Some(interval) = estimate.interval {
                line.interval x1=(axis.x(interval.low)) x2=(axis.x(interval.high)) y1=(MIDDLE) y2=(MIDDLE) {}
            }
            @if let Some(mean) = estimate.mean { circle cx=(axis.x(mean)) cy=(MIDDLE) r="4.5" {} }
        }
    }
}

impl PlotAxis {
    fn of(result: &MetricResult) -> Self {
        let ends = result.arms.iter().filter_map(|arm| arm.interval).flat_map(|ends| [ends.low, ends.high]);
        let values = ends.chain(result.arms.iter().filter_map(|arm| arm.mean));
        values.fold(Self { low: f64::INFINITY, high: f64::NEG_INFINITY }, |axis, value| Self {
            low: axis.low.min(value),
            high: axis.high.max(value),
        })
    }

    fn x(self, value: f64) -> f64 {
        let along = if self.high > self.low { (value - self.low) / (self.high - self.low) } else { 0.5 };
        (MARGIN + along * (WIDTH - 2.0 * MARGIN)).round()
    }
}
