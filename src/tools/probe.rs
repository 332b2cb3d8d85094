//! Finds out by behaviour alone which parameters reach the sampler behind a URL.
//!
//! Nothing that a server says about its parameters is believed. Every verdict rests on a control,
//! and a control that fails gives `inconclusive` rather than a guess. Only `endpoint` does I/O.

mod bench;
mod endpoint;
mod length;
mod penalty;
mod reply;
mod report;
mod steer;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod toy;
mod variety;

use serde_json::json;

use bench::{Ask, Bench, LIMITS};
pub use endpoint::Endpoint;
use reply::Failure;
pub use report::{Finding, Report};
use report::{Judged, Verdict};

/// Judges the request field that it is given.
type Test = fn(&mut Bench, &'static str) -> Result<Judged, Failure>;

/// The limits come first, because every other test counts on one of them to keep replies short.
const TESTS: [(&str, Test); 17] = [
    ("max_tokens", length::limit),
    ("max_completion_tokens", length::limit),
    ("temperature", |bench, field| variety::repeats(bench, field, json!(0))),
    ("top_k", |bench, field| variety::repeats(bench, field, json!(1))),
    ("top_p", |bench, field| variety::repeats(bench, field, json!(0.0001))),
    ("min_p", |bench, field| variety::repeats(bench, field, json!(0.999))),
    ("seed", variety::seed),
    ("presence_penalty", |bench, field| penalty::bites(bench, field, [-2.0, 0.0, 2.0])),
    ("frequency_penalty", |bench, field| penalty::bites(bench, field, [-2.0, 0.0, 2.0])),
    // SGLang 1.0.1 refuses more than 2.
    ("repetition_penalty", |bench, field| penalty::bites(bench, field, [0.5, 1.0, 2.0])),
    ("n", length::choices),
    ("min_tokens", length::minimum),
    ("stop", steer::stop),
    ("logit_bias", steer::logit_bias),
    ("bad_words", steer::bad_words),
    ("response_format", steer::response_format),
    ("structured_outputs", steer::structured_outputs),
];

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("cannot list the models ({0}); if the server has no such list, name one with --model")]
    Models(String),
    #[error("a plain chat request failed: {0}")]
    Plain(Failure),
    #[error("the server stopped answering: {0}")]
    Gone(Failure),
}

/// The parameters that can be tested.
pub fn parameters() -> impl Iterator<Item = &'static str> {
    TESTS.iter().map(|(field, _)| *field)
}

/// Tests the parameters in `only`, or all if it is empty. `progress` hears of each finding with the
/// report so far and the number of findings that there will be.
pub fn run(
    ask: Ask,
    model: &str,
    only: &[String],
    rng: fastrand::Rng,
    mut progress: impl FnMut(&Finding, &Report, usize),
) -> Result<Report, ProbeError> {
    let wanted = |field: &str| only.is_empty() || only.iter().any(|name| name == field);
    let total = parameters().filter(|field| wanted(field)).count();
    let mut bench = Bench::open(ask, model, rng).map_err(ProbeError::Plain)?;
    let mut report = Report::new(model);
    let mut bounded = false;
    for (field, test) in TESTS {
        let is_limit = LIMITS.contains(&field);
        if !wanted(field) && (bounded || !is_limit) {
            continue;
        }
        let judged = match bounded || is_limit {
            true => judge(&mut bench, field, test)?,
            false => Judged::inconclusive("not tested: no token limit was seen to work"),
        };
        if !bounded && judged.verdict == Verdict::Honoured {
            bench.limit = field;
            bounded = true;
        }
        report.usage = bench.usage;
        if wanted(field) {
            let finding = Finding { parameter: field, judged };
            progress(&finding, &report, total);
            report.findings.push(finding);
        }
    }
    Ok(report)
}

fn judge(bench: &mut Bench, field: &'static str, test: Test) -> Result<Judged, ProbeError> {
    let judged = match test(bench, field) {
        Err(Failure::Refused(why)) => bench.blame(field, &why),
        other => other,
    };
    judged.or_else(|failure| {
        bench.check_alive().map_err(ProbeError::Gone)?;
        Ok(Judged::inconclusive(format!("a request failed: {failure}")))
    })
}
