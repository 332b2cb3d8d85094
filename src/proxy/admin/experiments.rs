//! An experiment's report, by the code and in the words of `tokenweir report`.

use std::ops::ControlFlow;
use std::time::Duration;

use http::StatusCode;
use serde_json::{Value, json};

use super::Refusal;
use super::turn::{Patience, failed};
use crate::proxy::audit::LogFollower;
use crate::proxy::gateway::Gateway;
use crate::tools::report::{ExperimentReport, LogAggregator, MetricResult, ReportError, format};

const MAX_READ_TIME: Duration = Duration::from_secs(60);
const MAX_UNITS: usize = 250_000;

pub struct Question {
    pub name: String,
    pub phase: Option<String>,
    pub baseline: Option<String>,
}

/// Returns the report on this replica's log. A verdict on part of the log could differ from that on all of it, so
/// past a bound there is none.
pub fn judge(gateway: &Gateway, question: &Question, patience: &Patience) -> Result<Value, Refusal> {
    gateway.services.audit.flush();
    let dirs = [gateway.config().audit.dir.clone()];
    let mut aggregator = LogAggregator::new(&question.name);
    let mut is_too_much = false;
    let read = LogFollower::default().catch_up(&dirs, |location, raw_line| {
        is_too_much = aggregator.units() > MAX_UNITS || !patience.lasts(MAX_READ_TIME);
        if is_too_much { ControlFlow::Break(()) } else { aggregator.add_line(location, raw_line) }
    });
    let _ = read.map_err(failed)?;
    if is_too_much {
        let advice = format!(
            "the log is more than a serving gateway should read (over {MAX_READ_TIME:?}, or {} units); \
             run `tokenweir report {} --dir {}`",
            format::count(MAX_UNITS as u64),
            question.name,
            dirs[0].display()
        );
        return Err((StatusCode::UNPROCESSABLE_ENTITY, advice));
    }
    let totals = aggregator.finish().map_err(failed)?;
    match ExperimentReport::new(totals, question.phase.as_deref(), question.baseline.as_deref()) {
        Ok(report) => Ok(json!({"words": formatted(&report), "report": report})),
        Err(error @ ReportError::TempFile(_)) => Err(failed(error)),
        Err(error) => Err((StatusCode::NOT_FOUND, error.to_string())),
    }
}

fn formatted(report: &ExperimentReport) -> Value {
    let rows = |result: &MetricResult| {
        let rows = result.arms.iter().map(|arm| format::result_row(result, arm));
        result.has_data().then(|| rows.collect::<Vec<_>>())
    };
    json!({
        "phase": format::phase(&report.phase),
        "verdict": format::verdict(&report.validity),
        "grounds": format::verdict_reasons(report).collect::<Vec<_>>(),
        "arm_columns": format::ARM_COLUMNS,
        "arm_rows": format::arm_rows(&report.validity),
        "checks": format::checks(report),
        "method": format::METHOD,
        "result_columns": format::RESULT_COLUMNS,
        "result_rows": report.metrics.iter().map(rows).collect::<Vec<_>>(),
        "footnotes": format::footnotes(report),
    })
}
