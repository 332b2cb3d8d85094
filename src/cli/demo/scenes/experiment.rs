//! An A/B test of temperatures, judged by `report` from the audit log and checked against the engines' logs.

use serde_json::json;

use super::{ensure, narrate, print_table};
use crate::cli::demo::DemoResult;
use crate::cli::demo::chat::question;
use crate::cli::demo::stack::DemoStack;
use crate::proxy::audit::for_each_line;
use crate::tools::report::{ExperimentReport, LogAggregator, ValidityVerdict, format};

pub const USERS: u32 = 100;
const EXPERIMENT: &str = "cooler";
const METRIC: &str = "same_answer";

pub async fn play(stack: &mut DemoStack) -> DemoResult {
    let client_temperature = 0.9;
    narrate(format_args!(
        "Does the toy model answer more consistently when it is cooler? {USERS} users ask the same \
         question, each at temperature {client_temperature}. The experiment `{EXPERIMENT}` gives each user an arm, and the \
         arm overrules the client."
    ))?;
    let mut replies = Vec::new();
    for user in 1..=USERS {
        let fields = json!({
            "user": format!("user-{user}"), "temperature": client_temperature, "max_tokens": 5,
            "chat_template_kwargs": {"enable_thinking": false},
        });
        replies.push(stack.send(question("Why build a weir?", fields)).await?.error_for_status()?);
    }
    stack.record(replies.last().ok_or("nobody asked")?).await?;
    let report = tokio::task::block_in_place(|| report(stack))?;
    let verdict = format::headline(&report);
    ensure(report.validity.verdict == ValidityVerdict::Valid, &verdict)?;

    let engine_params = stack.engine_params(&replies)?;
    let figure =
        report.metrics.iter().find(|figure| figure.name == METRIC).ok_or("no answers were compared")?;
    let mut rows = vec![("the report", verdict)];
    let mut differences = Vec::new();
    for (facts, estimate) in report.validity.arms.iter().zip(&figure.arms) {
        let temperature = facts.settings.iter().find(|setting| setting.name == "temperature");
        let reported =
            temperature.and_then(|setting| setting.values.first()).ok_or("no temperature is under test")?;
        let reported = &reported.value;
        let arm = format!("{EXPERIMENT}={}", facts.name);
        let arm_replies = replies
            .iter()
            .zip(&engine_params)
            .filter(|(reply, _)| reply.header("x-tokenweir-arm") == Some(&arm));
        let logged: Vec<_> = arm_replies.map(|(_, (_, params))| params["temperature"].as_f64()).collect();
        ensure(
            !logged.is_empty()
                && logged
                    .iter()
                    .all(|logged| *logged == reported.parse().ok() && *logged != Some(client_temperature)),
            format_args!("the engines did not run all of {arm} at a temperature of its own"),
        )?;
        let users = logged.len();
        let share = format::percent(estimate.mean.ok_or("an arm has no mean")?);
        rows.push((
            &facts.name,
            format!("{users} users, all run at {reported}; {share} got the same answer as the one before"),
        ));
        if let [.., difference, finding] = &format::result_row(figure, estimate)[..]
            && estimate.difference.is_some()
        {
            differences.push(("difference", format!("{difference} with 95% confidence: {finding}")));
        }
    }
    print_table(&[rows, differences].concat())?;
    narrate(
        "The report goes by the records of what ran, not by the configuration. The engines' own logs \
         agree with it, request by request.",
    )
}

fn report(stack: &DemoStack) -> DemoResult<ExperimentReport> {
    let mut aggregator = LogAggregator::new(EXPERIMENT);
    for_each_line(std::slice::from_ref(&stack.dir), |location, line| aggregator.add_line(location, line))?;
    Ok(ExperimentReport::new(aggregator.finish()?, None, None)?)
}
