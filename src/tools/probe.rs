//! Finds out by behaviour alone which parameters reach the sampler behind a URL, and at what values.
//!
//! Nothing that a server says about its parameters is believed. Every verdict rests on a control,
//! and a control that fails gives `inconclusive` rather than a guess. Only `endpoint` does I/O.

mod determinism;
mod endpoint;
#[cfg(test)]
mod fake_engine;
mod html;
mod length;
mod output_controls;
mod penalty;
mod reply;
mod report;
mod sampler;
mod session;
#[cfg(test)]
mod tests;

use serde_json::json;

pub use endpoint::ProbeTarget;
pub use html::page;
use reply::RequestFailure;
pub use report::{ProbeFinding, ProbeReport};
use report::{ProbeVerdict, TestResult};
pub use sampler::SamplerPlan;
use session::{ChatTransport, LIMIT_FIELDS, ProbeSession};

use crate::core::measure::sampler::SamplerResult;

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

pub struct ProbePlan<'a> {
    pub model: &'a str,
    pub parameters: Vec<&'static str>,
    /// The measurement that follows the tests, if there is one.
    pub sampler: Option<SamplerPlan>,
}

/// A step of a run, for showing its progress.
pub enum ProbeEvent<'a> {
    /// A test has ended. The report does not have its finding yet.
    Tested(&'a ProbeFinding, &'a ProbeReport),
    /// The measurement has read one more reply.
    Measuring(&'a SamplerResult),
}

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

/// Tests the plan's parameters, and then measures the sampler.
pub fn run(
    transport: ChatTransport,
    plan: &ProbePlan,
    rng: fastrand::Rng,
    mut on_event: impl FnMut(ProbeEvent),
) -> Result<ProbeReport, ProbeError> {
    let wanted = |field: &str| plan.parameters.contains(&field);
    let mut session = ProbeSession::open(transport, plan.model, rng).map_err(ProbeError::PlainRequest)?;
    let mut report = ProbeReport::new(plan.model);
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
            on_event(ProbeEvent::Tested(&finding, &report));
            report.findings.push(finding);
        }
    }
    report.sampler = match &plan.sampler {
        Some(plan) if has_limit => Some(sampler::measure(&mut session, plan, &mut on_event)?),
        Some(plan) => Some(plan.not_measured("no token limit was seen to work")),
        None => None,
    };
    report.usage = session.usage;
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
