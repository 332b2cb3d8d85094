//! An engine restarts with a sampler that runs too hot, and all that it says about itself stays the same.

use std::time::Instant;

use serde_json::{Value, json};

use super::{ensure, narrate, print_table};
use crate::cli::demo::DemoResult;
use crate::cli::demo::chat::{self, REPLY_TIMEOUT, question};
use crate::cli::demo::stack::{DemoStack, poll_until};
use crate::core::measure::sampler::{SamplerResult, SamplerVerdict, USUAL_TOKENS};
use crate::core::record::FindingCode;
use crate::proxy::net::HttpClient;

const MODEL: &str = "llama";
const TEMPERATURE_SCALE: f64 = 1.5;

pub async fn play(stack: &mut DemoStack) -> DemoResult {
    let url = stack.llama.url.clone();
    narrate(format_args!(
        "The engine at {url} serves `{MODEL}`. It restarts with a fault that multiplies every temperature by \
         {TEMPERATURE_SCALE}. Nothing that it says about itself changes."
    ))?;
    let (_, earlier) = send_question(stack).await?;
    let before = finished_measurement(stack, false).await?;
    stack.llama.options.faults.scale_temperature = Some(TEMPERATURE_SCALE);
    stack.llama.restart().await?;
    let restarted = Instant::now();

    let (body, really) = send_question(stack).await?;
    let reported = rendered_temperature(&url, body).await?;
    ensure(reported != really, format_args!("the engine reports the temperature {really} that it runs"))?;

    let after = finished_measurement(stack, true).await?;
    let find = || {
        let mut findings = stack.services.findings.list().into_iter();
        Ok(findings.find(|finding| finding.code == FindingCode::SamplerDiffers && finding.backend == url))
    };
    let finding = poll_until("there is no finding", find).await?;
    let took = restarted.elapsed().as_secs_f64();
    let measured = after.temperature.map(|estimate| estimate.measured);
    ensure(measured > Some(reported), format_args!("the measurement says: {}", after.message))?;
    print_table(&[
        ("before the restart", before.message),
        ("the engine says", format!("temperature {reported}, as it was sent")),
        ("its sampler runs", format!("temperature {really:.2}, where it ran {earlier} before")),
        ("with tokenweir", format!("the finding `{}` within {took:.1} s: {}", finding.code, after.message)),
    ])?;
    narrate(format_args!(
        "The gateway saw it in the logprobs of {} tokens of its own. Ask the same of any endpoint with `tokenweir \
         probe URL`.",
        after.tokens
    ))
}

/// Sends a request through the gateway. Returns the body that the engine got, and the temperature that it sampled at.
async fn send_question(stack: &mut DemoStack) -> DemoResult<(String, f64)> {
    stack.sent += 1;
    let body = question("How deep is the pool below the weir?", json!({}));
    let reply = chat::post(&stack.client, &stack.url, MODEL, body).await?.error_for_status()?;
    let logged = stack.llama.log()?.into_iter().find(|line| line["request_id"].as_str() == reply.id());
    let read =
        |line: Value| Some((line["body"].as_str()?.to_owned(), line["params"]["temperature"].as_f64()?));
    Ok(logged.and_then(read).ok_or("the engine did not log the request")?)
}

/// Waits until the audit log has a whole measurement of the engine's sampler that `differs`, or one that does not.
async fn finished_measurement(stack: &DemoStack, differs: bool) -> DemoResult<SamplerResult> {
    // A difference gets a first line as soon as it is certain, when the estimate is still rough.
    let pick = |mut entry: Value| {
        let result: SamplerResult = serde_json::from_value(entry["sampler"].take()).ok()?;
        let is_whole = result.tokens >= *USUAL_TOKENS.start();
        let fits = (result.verdict == SamplerVerdict::Differs) == differs;
        (entry["backend"] == stack.llama.url && fits && is_whole).then_some(result)
    };
    let otherwise = if differs { "no measurement differs" } else { "the sound engine has no measurement" };
    poll_until(otherwise, || stack.find_in_log(&stack.llama.url, pick)).await
}

/// Returns the temperature that the engine's dry run reports for a request.
async fn rendered_temperature(url: &str, body: String) -> DemoResult<f64> {
    let url = format!("{url}/v1/chat/completions/render");
    // A connection from before the restart may not yet look closed.
    let reply = HttpClient::new().fetch(&url, Some(body.into()), None, REPLY_TIMEOUT).await?;
    let rendered: Value = serde_json::from_slice(&reply.body)?;
    Ok(rendered["sampling_params"]["temperature"].as_f64().ok_or("the engine reports no temperature")?)
}
