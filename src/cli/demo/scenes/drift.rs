//! An engine restarts with a default that no rule covers. The gateway is told nothing.

use std::time::Instant;

use serde_json::json;

use super::{ensure, narrate, print_table};
use crate::cli::demo::DemoResult;
use crate::cli::demo::chat::{REPLY_TIMEOUT, question};
use crate::cli::demo::stack::{DemoStack, poll_until};
use crate::cli::print;
use crate::core::record::FindingCode;
use crate::proxy::net::HttpClient;
use crate::tools::mock;

pub const QUESTIONS: u32 = 16;
const CHANGED_DEFAULT: (&str, f64) = ("repetition_penalty", 1.3);

pub async fn play(stack: &mut DemoStack) -> DemoResult {
    let (param, value) = CHANGED_DEFAULT;
    let before = send_questions(stack).await?;
    // vLLM reports its defaults at every inspection.
    let vllm_engines =
        (0..before.len()).filter(|&index| stack.engines[index].options.engine == mock::MockKind::Vllm);
    let busiest = vllm_engines.filter(|&index| before[index] > 0).max_by_key(|&index| before[index]);
    let index = busiest.ok_or("no vLLM engine got a request")?;
    let url = stack.engines[index].url.clone();
    narrate(format_args!(
        "The engine at {url} restarts with another generation_config.json, which has {param} {value}. Nobody \
         tells the gateway."
    ))?;
    print("")?;
    stack.engines[index].options.defaults.push((param.into(), value));
    stack.engines[index].restart().await?;
    let restarted = Instant::now();
    // A connection from before the restart may not yet look closed.
    let health = HttpClient::new().fetch(&format!("{url}/health"), None, None, REPLY_TIMEOUT).await?.status;
    ensure(health.is_success(), format_args!("the engine's health check answers {health}"))?;
    let find_drift = || {
        let mut findings = stack.services.findings.list().into_iter();
        Ok(findings.find(|finding| finding.code == FindingCode::Drift && finding.backend == url))
    };
    let finding = poll_until("there is no finding", find_drift).await?;
    let took = restarted.elapsed().as_secs_f64();
    ensure(finding.message.contains(param), format_args!("the finding says: {}", finding.message))?;
    let after = send_questions(stack).await?;
    ensure(after[index] == 0, format_args!("the changed engine still ran {} requests", after[index]))?;
    let by_others: usize = after.iter().sum();
    print_table(&[
        ("its health check", format!("answers {health}")),
        ("with tokenweir", format!("the finding `{}` after {took:.1} s: {}", finding.code, finding.message)),
        (
            "its requests",
            format!(
                "{} of {QUESTIONS} before, and {} now; the others answered {by_others}",
                before[index], after[index]
            ),
        ),
    ])?;
    narrate("Nobody mends the engine, so that the console has a finding to show.")
}

/// Sends all the questions through the gateway, and returns how many of them each engine ran.
async fn send_questions(stack: &mut DemoStack) -> DemoResult<Vec<usize>> {
    let mut replies = Vec::new();
    for number in 0..QUESTIONS {
        let text = format!("Is gate {number} of the weir open? ").repeat(20);
        replies.push(stack.send(question(&text, json!({"max_tokens": 8}))).await?.error_for_status()?);
    }
    let engine_params = stack.engine_params(&replies)?;
    Ok((0..stack.engines.len())
        .map(|index| engine_params.iter().filter(|(engine, _)| *engine == index).count())
        .collect())
}
