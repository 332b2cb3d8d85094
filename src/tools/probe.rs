//! Finds out by behaviour alone which parameters reach the sampler behind a URL.
//!
//! Nothing that a server says about its parameters is believed. Every verdict rests on a control,
//! and a control that fails gives `inconclusive` rather than a guess. Only `endpoint` does I/O.

mod determinism;
mod endpoint;
#[cfg(test)]
mod fake_engine;
mod length;
mod output_controls;
mod penalty;
mod reply;
mod report;
mod session;
#[cfg(test)]
mod tests;

use serde_json::json;

pub use endpoint::ProbeTarget;
use reply::RequestFailure;
pub use report::{ProbeFinding, ProbeReport};
use report::{ProbeVerdict, TestResult};
use session::{ChatTransport, LIMIT_FIELDS, ProbeSession};

/// A test of one parameter. It is given the name of the request field.
type ParameterTest = fn(&mut ProbeSession, &'static str) -> Result<TestResult, RequestFailure>;

/// The limits come first, because every other test counts on one of them to keep replies short.
const TESTS: [(&str, ParameterTest); 17] = [
    ("max_tokens", length::token_limit),
    ("max_completion_tokens", length::token_limit),
    ("temperature", |session, field| determinism::makes_replies_repeat(session, field, json!(0))),
    ("top_k", |session, field| determinism::makes_replies_repeat(session, field, json!(1))),
    ("top_p", |session, field| determinism::makes_replies_repeat(session, field, json!(0.0001))),
    ("min_p", |session, field| determinism::makes_replies_repeat(session, field, json!(0.999))),
    ("seed", determinism::seed),
    ("presence_penalty", |session, field| penalty::changes_greedy_text(session, field, [-2.0, 0.0, 2.0])),
    ("frequency_penalty", |session, field| penalty::changes_greedy_text(session, field, [-2.0, 0.0, 2.0])),
    // SGLang 1.0.1 refuses more than 2.
    ("repetition_penalty", |session, field| penalty::changes_greedy_text(session, field, [0.5, 1.0, 2.0])),
    ("n", length::choices),
    ("min_tokens", length::min_tokens),
    ("stop", output_controls::stop),
    ("logit_bias", output_controls::logit_bias),
    ("bad_words", output_controls::bad_words),
    ("response_format", output_controls::response_format),
    ("structured_outputs", output_controls::structured_outputs),
];

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("cannot list the models ({0}); if the server has no such list, name one with --model")]
    Models(RequestFailure),
    #[error("a plain chat request failed: {0}")]
    PlainRequest(RequestFailure),
    #[error("the server stopped answering: {0}")]
    ServerGone(RequestFailure),
}

/// Returns the parameters that can be tested.
pub fn parameters() -> impl Iterator<Item = &'static str> {
    TESTS.iter().map(|(field, _)| *field)
}

/// Tests the parameters in `only`, or all if it is empty. `progress` is called with each finding, the report
/// so far and the number of findings that there will be.
pub fn run(
    transport: ChatTransport,
    model: &str,
    only: &[String],
    rng: fastrand::Rng,
    mut progress: impl FnMut(&ProbeFinding, &ProbeReport, usize),
) -> Result<ProbeReport, ProbeError> {
    let wanted = |field: &str| only.is_empty() || only.iter().any(|name| name == field);
    let total = parameters().filter(|field| wanted(field)).count();
    let mut session = ProbeSession::open(transport, model, rng).map_err(ProbeError::PlainRequest)?;
    let mut report = ProbeReport::new(model);
    let mut has_limit = false;
    for (field, test) in TESTS {
        let is_limit = LIMIT_FIELDS.contains(&field);
        if !wanted(field) && (has_limit || !is_limit) {
            continue;
        }
        let result = if has_limit || is_limit {
            run_test(&mut session, field, test)?
        } else {
            TestResult::inconclusive("not tested: no token limit was seen to work")
        };
        if !has_limit && result.verdict == ProbeVerdict::Honoured {
            session.limit_field = field;
            has_limit = true;
        }
        report.usage = session.usage;
        if wanted(field) {
            let finding = ProbeFinding { parameter: field, result };
            progress(&finding, &report, total);
            report.findings.push(finding);
        }
    }
    Ok(report)
}

/// Runs one test, and turns a failed request into a verdict. Fails only if the server no longer answers at
/// all.
fn run_test(
    session: &mut ProbeSession,
    field: &'static str,
    test: ParameterTest,
) -> Result<TestResult, ProbeError> {
    let result = match test(session, field) {
        Err(RequestFailure::Refused(why)) => session.attribute_refusal(field, &why),
        other => other,
    };
    result.or_else(|failure| {
        session.check_alive().map_err(ProbeError::ServerGone)?;
        Ok(TestResult::inconclusive(format!("a request failed: {failure}")))
    })
}
