//! Makes an experiment's report, by the code and in the words of `tokenweir report`.

use std::ops::ControlFlow;
use std::time::Duration;

use http::StatusCode;
use serde_json::{Value, json};

use super::AdminError;
use super::blocking::JobBudget;
use crate::proxy::audit::LogFollower;
use crate::proxy::gateway::Gateway;
use crate::tools::report::{ExperimentReport, LogAggregator, MetricResult, ReportError, format};

const MAX_READ_TIME: Duration = Duration::from_secs(60);
const MAX_UNITS: usize = 250_000;

pub struct ReportQuery {
    pub name: String,
    pub phase: Option<String>,
    pub baseline: Option<String>,
}

/// Returns the report on this replica's log. A verdict on part of the log could differ from that on all of it, so
/// past a bound there is none.
pub fn report(gateway: &Gateway, query: &ReportQuery, budget: &JobBudget) -> Result<Value, AdminError> {
    gateway.services.audit.flush();
    let dirs = [gateway.config().audit.dir.clone()];
    let mut aggregator = LogAggregator::new(&query.name);
    let mut is_over_limit = false;
    let read = LogFollower::default().catch_up(&dirs, |location, raw_line| {
        is_over_limit = aggregator.units() > MAX_UNITS || !budget.is_within(MAX_READ_TIME);
        if is_over_limit { ControlFlow::Break(()) } else { aggregator.add_line(location, raw_line) }
    });
    let _ = read.map_err(AdminError::internal)?;
    if is_over_limit {
        let advice = format!(
            "the log is more than a serving gateway should read (over {MAX_READ_TIME:?}, or {} units); \
             run `tokenweir report {} --dir {}`",
            format::count(MAX_UNITS as u64),
            query.name,
            dirs[0].display()
        );
        return Err(AdminError::new(StatusCode::UNPROCESSABLE_ENTITY, advice));
    }
    let totals = aggregator.finish().map_err(AdminError::internal)?;
    match ExperimentReport::new(totals, query.phase.as_deref(), query.baseline.as_deref()) {
        Ok(report) => Ok(json!({"words": formatted(&report), "report": report})),
        Err(error @ ReportError::TempFile(_)) => Err(AdminError::internal(error)),
        Err(error) => Err(AdminError::new(StatusCode::NOT_FOUND, error)),
    }
}

fn formatted(report: &ExperimentReport) -> Value {
    let rows = |result: &MetricResult| {
        if !result.has_data() {
            return None;
        }
        Some(result.arms.iter().map(|arm| format::result_row(result, arm)).collect::<Vec<_>>())
    };
    json!({
        "phase": format::phase(&report.phase),
        "verdict": format::headline(report),
        "tone": format::tone(report),
        "grounds": format::verdict_reasons(report).collect::<Vec<_>>(),
        "arm_columns": format::ARM_COLUMNS,
        "arm_rows": format::arm_rows(&report.validity),
        "checks": format::checks(report),
        "method": format::method(&report.correction),
        "result_columns": format::RESULT_COLUMNS,
        "result_rows": report.metrics.iter().map(rows).collect::<Vec<_>>(),
        "footnotes": format::footnotes(report),
    })
}
