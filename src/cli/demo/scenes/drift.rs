//! An engine restarts with a default that no rule covers. The gateway is told nothing.

use std::time::Instant;

use serde_json::json;

use super::{ensure, exhibit, tell};
use crate::cli::demo::Shown;
use crate::cli::demo::chat::{ANSWER, question};
use crate::cli::demo::stage::{Stage, eventually};
use crate::cli::print;
use crate::core::record::FindingCode;
use crate::proxy::net::HttpClient;
use crate::tools::mock;

pub const QUESTIONS: u32 = 16;
const CHANGED: (&str, f64) = ("repetition_penalty", 1.3);

pub async fn play(stage: &mut Stage) -> Shown {
    let (param, value) = CHANGED;
    let before = ask_all(stage).await?;
    // SGLang does not reveal its defaults.
    let watched =
        (0..before.len()).filter(|&index| stage.engines[index].options.engine == mock::Engine::Vllm);
    let index = watched.max_by_key(|&index| before[index]).filter(|&index| before[index] > 0);
    let index = index.ok_or("no vLLM engine got a request")?;
    let url = stage.engines[index].url.clone();
    tell(format_args!(
        "The engine at {url} restarts with another generation_config.json, which has {param} {value}. Nobody \
         tells the gateway."
    ))?;
    print("")?;
    stage.engines[index].options.defaults.push((param.into(), value));
    stage.engines[index].restart().await?;
    let restarted = Instant::now();
    // A connection from before the restart may not yet look closed.
    let health = HttpClient::new().fetch(&format!("{url}/health"), None, None, ANSWER).await?.status;
    ensure(health.is_success(), format_args!("the engine's health check answers {health}"))?;
    let raised = || {
        let mut findings = stage.fleet.findings.list().into_iter();
        Ok(findings.find(|finding| finding.code == FindingCode::Drift && finding.backend == url))
    };
    let finding = eventually("there is no finding", raised).await?;
    let took = restarted.elapsed().as_secs_f64();
    ensure(finding.message.contains(param), format_args!("the finding says: {}", finding.message))?;
    let after = ask_all(stage).await?;
    ensure(after[index] == 0, format_args!("the changed engine still ran {} requests", after[index]))?;
    let answered: usize = after.iter().sum();
    exhibit(&[
        ("its health check", format!("answers {health}")),
        ("with tokenweir", format!("the finding `{}` after {took:.1} s: {}", finding.code, finding.message)),
        (
            "its requests",
            format!(
                "{} of {QUESTIONS} before, and {} now; the others answered {answered}",
                before[index], after[index]
            ),
        ),
    ])?;
    tell("Nobody mends the engine, so that the console has a finding to show.")
}

/// How many of the questions each engine ran.
async fn ask_all(stage: &mut Stage) -> Shown<Vec<usize>> {
    let mut replies = Vec::new();
    for number in 0..QUESTIONS {
        let text = format!("Is gate {number} of the weir open? ").repeat(20);
        replies.push(stage.ask(question(&text, json!({"max_tokens": 8}))).await?.answered()?);
    }
    let ran = stage.ran(&replies)?;
    Ok((0..stage.engines.len())
        .map(|index| ran.iter().filter(|(engine, _)| *engine == index).count())
        .collect())
}
