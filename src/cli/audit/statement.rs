//! `tokenweir audit statement`.

use std::ops::ControlFlow;

use jiff::Timestamp;
use serde::Serialize;

use super::filter::parse_time;
use super::verify::{VerifySources, describe};
use crate::cli::{CommandResult, Exit, print, printable, table};
use crate::core::words::{count, plural};
use crate::proxy::audit::{SkippedLines, VerifyReport, for_each_line};
use crate::tools::report::Period;
use crate::tools::statement::{Context, Named, Profile, ProfileUse, Scope, Statement, Tally};

const LEGEND: &str = "Evidence: confirmed = the engine reported the value; sent = it was sent on a route known to honour it; \
                      probed = a default read from the backend; declared = a default from the pool's generation_config; \
                      builtin = a default in the engine's source.";

#[derive(clap::Args)]
pub struct Args {
    /// The name of the caller's key [default: all callers]
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// From this time on: 2026-12-25, 2026-12-25T09:30 (both UTC), a time with its offset, or an age like 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    #[command(flatten)]
    sources: VerifySources,
    /// Print the statement as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct JsonOutput<'a> {
    #[serde(flatten)]
    context: &'a Context,
    chain: &'a VerifyReport,
}

pub fn run(Args { key, since, until, sources, json }: Args) -> CommandResult {
    let dirs = sources.dirs()?;
    let mut skipped = SkippedLines::default();
    let mut statement = Statement::new(Scope { key, since, until });
    for_each_line(&dirs, |location, raw_line| {
        if let Some(line) = skipped.complete(location, raw_line)
            && let Err(why) = statement.add_line(&String::from_utf8_lossy(line))
        {
            skipped.warn(location, why);
        }
        ControlFlow::Continue(())
    })?;
    let mut context = Context::new(statement);
    for_each_line(&dirs, |_, raw_line| {
        // The first reading has reported the lines that cannot be read.
        if let Ok(line) = raw_line.bytes() {
            context.add_line(&String::from_utf8_lossy(line)).ok();
        }
        ControlFlow::Continue(())
    })?;
    context.finish();
    // The chain is checked last, so that its verdict covers every line that was read.
    let chain = sources.verify()?;
    let is_sound = chain.intact && !skipped.damaged;
    if json {
        print(serde_json::to_string(&JsonOutput { context: &context, chain: &chain })?)?;
    } else {
        if !is_sound {
            print(
                "NOT EVIDENCE: the log did not verify, so what follows may be wrong. The last section says why.\n",
            )?;
        }
        if context.lost_lines > 0 {
            let lost = plural(context.lost_lines, "line");
            print(format_args!(
                "INCOMPLETE: the gateway could not write {lost} in this period, so requests may be missing.\n"
            ))?;
        }
        print(format_args!(
            "{}\nThe whole log\n{}",
            render(&context),
            indented(&describe(&chain)).trim_end()
        ))?;
    }
    Ok(if is_sound && context.lost_lines == 0 && context.statement.requests > 0 {
        Exit::Fine
    } else {
        Exit::Findings
    })
}

fn render(context: &Context) -> String {
    let statement = &context.statement;
    let who =
        statement.scope.key.as_ref().map_or("All callers".into(), |key| format!("Key {}", printable(key)));
    if statement.requests == 0 {
        return format!("{who}: the log has no request in this period.\n");
    }
    let mut text = format!("{who}: {}{}\n", plural(statement.requests, "request"), between(statement.period));
    text += &format!(
        "Kinds: {}\nOutcomes: {}\nWarnings: {}\n",
        counts(&statement.surfaces),
        counts(&statement.outcomes),
        counts(&statement.warnings)
    );
    let (confirmed, contradicted) = (count(statement.confirmed_later), count(statement.contradicted));
    text +=
        &format!("Checked with the engine afterwards: confirmed {confirmed}, contradicted {contradicted}\n");
    let sections = [
        ("Rules in force", rules(context)),
        ("What ran", profiles(statement)),
        ("Where it ran", backends(context)),
        ("Measurements of those backends", measurements(context)),
        ("Findings about those backends and the gateway", findings(context)),
    ];
    for (title, body) in sections {
        text += &format!("\n{title}\n{}", indented(if body.is_empty() { "none" } else { &body }));
    }
    text
}

fn rules(context: &Context) -> String {
    let configurations = &context.statement.configurations;
    let mut in_order = Vec::from_iter(&configurations.listed);
    in_order.sort_by_key(|(_, used)| used.period.map(|period| period.first));
    let mut lines = Vec::new();
    for (name, used) in in_order {
        lines.push(format!(
            "Configuration {}: {}{}",
            name.config,
            plural(used.requests, "request"),
            between(used.period)
        ));
        match &used.rules {
            None => lines.push(
                "  The log has no rules for this configuration: it had none, they were deleted, or an earlier release ran it."
                    .into(),
            ),
            Some(rules) if rules.is_empty() => lines.push("  No rule bears on these requests.".into()),
            Some(rules) => lines.extend(rules.iter().map(|(path, value)| format!("  {path} = {value}"))),
        }
    }
    lines.extend(context.arms.iter().map(|(arm, force)| format!("Arm {arm} sets {force}")));
    joined(lines) + &others(configurations.others, "under other configurations")
}

fn profiles(statement: &Statement) -> String {
    let mut text = String::new();
    for (profile, used) in &statement.profiles.listed {
        text += &format!(
            "{}: {}\n{}",
            printable(&title(profile)),
            plural(used.requests, "request"),
            indented(&values(used))
        );
    }
    text += &others(statement.profiles.others, "with other models, modes or arms");
    if text.is_empty() { text } else { text + LEGEND }
}

fn title(Profile { ungoverned_path, model, served_model, mode, arms }: &Profile) -> String {
    if let Some(path) = ungoverned_path {
        return format!("{path}, where no rule applies");
    }
    let served = if served_model == model { String::new() } else { format!(" (served as {served_model})") };
    let arms = String::from_iter(
        arms.iter().map(|(experiment, it)| format!(", {experiment}={} (phase {})", it.arm, it.phase)),
    );
    format!("{model}{served}, mode {mode}{arms}")
}

fn values(used: &ProfileUse) -> String {
    let mut rows = Vec::new();
    for (Named { name }, values) in &used.params.listed {
        for (decision, times) in &values.listed {
            let value = decision.effective.as_deref().unwrap_or("unknown");
            rows.push(
                [name, value, &count(times.count), &decision.source, &decision.evidence].map(str::to_owned),
            );
        }
        if values.others > 0 {
            rows.push([name, "other values", &count(values.others), "", ""].map(str::to_owned));
        }
    }
    table_of(["parameter", "value", "requests", "chosen by", "evidence"], rows)
}

fn backends(context: &Context) -> String {
    let backends = &context.statement.backends;
    let rows = backends.listed.iter().map(|(it, times)| {
        let [engine, settings, weights] =
            [&it.engine, &it.settings, &it.weights].map(|text| text.clone().unwrap_or("unknown".into()));
        [
            format!("{}{}", it.backend, if it.prefills { " (prefill)" } else { "" }),
            count(times.count),
            engine,
            settings,
            weights,
        ]
    });
    let settings = context.settings.iter().map(|(id, values)| {
        let values = Vec::from_iter(values.iter().map(|(name, value)| format!("{name} {value}")));
        format!("Settings {id}: {}", values.join(", "))
    });
    table_of(["backend", "requests", "engine", "settings", "weights"], rows.collect())
        + &others(backends.others, "on other backends")
        + &joined(settings)
}

fn measurements(context: &Context) -> String {
    let rows = context.measurements.listed.iter();
    let rows =
        rows.map(|(it, times)| [it.backend.clone(), it.of.into(), it.verdict.clone(), count(times.count)]);
    table_of(["backend", "of", "verdict", "times"], rows.collect())
        + &others(context.measurements.others, "measurements")
}

fn findings(context: &Context) -> String {
    let lines = context.findings.listed.iter().map(|(finding, latest)| {
        let subject = if finding.backend.is_empty() { &finding.pool } else { &finding.backend };
        let title = format!("{} {subject}", finding.code);
        let times = if latest.times > 1 { format!(", {} times", count(latest.times)) } else { String::new() };
        let state = if latest.cleared { "cleared" } else { "not cleared" };
        format!("{}{times}{}, {state}: {}", title.trim_end(), between(latest.period), latest.message)
    });
    joined(lines) + &others(context.findings.others, "findings")
}

fn table_of<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> String {
    if rows.is_empty() { String::new() } else { table(&headings, rows.into_iter().map(Vec::from)) }
}

fn counts<const MAX: usize>(tally: &Tally<Named, MAX>) -> String {
    let listed =
        tally.listed.iter().map(|(it, times)| format!("{} {}", printable(&it.name), count(times.count)));
    let all =
        Vec::from_iter(listed.chain((tally.others > 0).then(|| format!("others {}", count(tally.others)))));
    if all.is_empty() { "none".into() } else { all.join(", ") }
}

fn others(number: u64, what: &str) -> String {
    if number == 0 {
        String::new()
    } else {
        format!("{} more {what} are not listed; choose a shorter period.\n", count(number))
    }
}

fn between(period: Option<Period>) -> String {
    period.map(|Period { first, last }| format!(", from {first:.3} to {last:.3}")).unwrap_or_default()
}

fn joined(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| printable(&line) + "\n").collect()
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}\n")).collect()
}
