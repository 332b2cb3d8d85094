//! An experiment's report, by the code and in the words of `tokenweir report`.

use std::ops::ControlFlow;
use std::time::Duration;

use http::StatusCode;
use serde_json::{Value, json};

use super::Refusal;
use super::turn::{Patience, failed};
use crate::proxy::audit::Follower;
use crate::proxy::backends::Fleet;
use crate::tools::report::{Error, Figure, Report, Tally, words};

const MAX_READING: Duration = Duration::from_secs(60);
const MAX_UNITS: usize = 250_000;

pub struct Question {
    pub name: String,
    pub phase: Option<String>,
    pub baseline: Option<String>,
}

/// A verdict on part of the log could differ from that on all of it, so past a bound there is none.
pub fn judge(fleet: &Fleet, question: &Question, patience: &Patience) -> Result<Value, Refusal> {
    fleet.log.flush();
    let dirs = [fleet.lineup().config.audit.dir.clone()];
    let (mut tally, mut is_too_much) = (Tally::new(&question.name), false);
    let read = Follower::default().catch_up(&dirs, |place, piece| {
        is_too_much = tally.units() > MAX_UNITS || !patience.lasts(MAX_READING);
        if is_too_much { ControlFlow::Break(()) } else { tally.take(place, piece) }
    });
    let _ = read.map_err(failed)?;
    if is_too_much {
        let advice = format!(
            "the log is more than a serving gateway should read (over {MAX_READING:?}, or {} units); \
             run `tokenweir report {} --dir {}`",
            words::count(MAX_UNITS as u64),
            question.name,
            dirs[0].display()
        );
        return Err((StatusCode::UNPROCESSABLE_ENTITY, advice));
    }
    let counted = tally.finish().map_err(failed)?;
    match Report::of(counted, question.phase.as_deref(), question.baseline.as_deref()) {
        Ok(report) => Ok(json!({"words": in_words(&report), "report": report})),
        Err(error @ Error::Scratch(_)) => Err(failed(error)),
        Err(error) => Err((StatusCode::NOT_FOUND, error.to_string())),
    }
}

fn in_words(report: &Report) -> Value {
    let rows = |figure: &Figure| {
        let rows = figure.arms.iter().map(|arm| words::result_row(figure, arm));
        figure.has_data().then(|| rows.collect::<Vec<_>>())
    };
    json!({
        "phase": words::phase(&report.phase),
        "verdict": words::verdict(&report.validity),
        "grounds": words::grounds(report).collect::<Vec<_>>(),
        "arm_columns": words::ARM_COLUMNS,
        "arm_rows": words::arm_rows(&report.validity),
        "checks": words::checks(report),
        "method": words::METHOD,
        "result_columns": words::RESULT_COLUMNS,
        "result_rows": report.metrics.iter().map(rows).collect::<Vec<_>>(),
        "footnotes": words::footnotes(report),
    })
}
