//! `tokenweir report`.

mod plan;

use std::error::Error;
use std::path::PathBuf;

use self::plan::PlanArgs;
use super::{CommandResult, Exit, print, printable, table};
use crate::proxy::audit::for_each_line;
use crate::tools::report::mirror::{self, MirrorReport};
use crate::tools::report::{
    ExperimentReport, ExperimentTotals, LogAggregator, ReadStats, ValidityVerdict, format, page,
};

// `--dir` takes every word after it, so the name has to come first.
#[derive(clap::Args)]
#[command(override_usage = "tokenweir report <NAME> --dir <DIR>... [OPTIONS]
       tokenweir report <NAME> --dir <DIR>... --plan --effect <X> [OPTIONS]
       tokenweir report --plan --effect <X> <--mean <SHARE>|--sd <X>> [OPTIONS]")]
pub struct Args {
    /// The name of an experiment or a mirror
    #[arg(required_unless_present_any = ["mean", "sd"], requires = "dirs")]
    name: Option<String>,
    /// The audit folders of all replicas
    #[arg(long = "dir", value_name = "DIR", num_args = 1.., requires = "name")]
    dirs: Vec<PathBuf>,
    /// The phase, or the start of its id [default: the one with the newest request]
    #[arg(long)]
    phase: Option<String>,
    /// The arm to compare the others with [default: the experiment's baseline]
    #[arg(long, value_name = "ARM")]
    baseline: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also write it as one page, with plots
    #[arg(long, value_name = "FILE", conflicts_with = "plan")]
    html: Option<PathBuf>,
    #[command(flatten)]
    planning: PlanArgs,
}

pub fn run(args: Args) -> CommandResult {
    let totals = args.name.as_deref().map(|name| read(name, &args.dirs)).transpose()?;
    let (phase, baseline) = (args.phase.as_deref(), args.baseline.as_deref());
    let (output, page, verdict) = match totals {
        Some(totals) if !args.planning.plan && MirrorReport::suits(&totals) => {
            if baseline.is_some() {
                return Err(
                    "a mirror's copies are compared with their originals; leave --baseline out".into()
                );
            }
            let report = MirrorReport::new(totals, phase).map_err(for_terminal)?;
            let output = if args.json { serde_json::to_string(&report)? } else { mirror_text(&report) };
            (output, report.page(), report.verdict)
        }
        Some(totals) if !args.planning.plan => {
            let report = ExperimentReport::new(totals, phase, baseline).map_err(for_terminal)?;
            let output = if args.json { serde_json::to_string(&report)? } else { text(&report) };
            (output, page(&report), report.validity.verdict)
        }
        Some(totals) if MirrorReport::suits(&totals) => {
            return Err("--plan is for experiments, and this is a mirror".into());
        }
        totals => {
            let plan = args.planning.plan(totals.as_ref(), phase, baseline).map_err(for_terminal)?;
            print(if args.json { serde_json::to_string(&plan)? } else { join_parts([lines(plan.lines())]) })?;
            return Ok(Exit::Fine);
        }
    };
    if let Some(path) = &args.html {
        std::fs::write(path, page).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    print(output)?;
    Ok(if verdict == ValidityVerdict::Valid { Exit::Fine } else { Exit::Findings })
}

fn read(name: &str, dirs: &[PathBuf]) -> Result<ExperimentTotals, Box<dyn Error + Send + Sync>> {
    let mut aggregator = LogAggregator::new(name);
    let read = for_each_line(dirs, |location, raw_line| aggregator.add_line(location, raw_line));
    warn_of_damage(aggregator.log());
    read?;
    Ok(aggregator.finish().map_err(for_terminal)?)
}

/// An error may list names from the log.
fn for_terminal(error: impl Error) -> String {
    printable(&error.to_string())
}

fn warn_of_damage(log: &ReadStats) {
    for damage in &log.damaged {
        eprintln!("warning: {}: {}", printable(&damage.place), printable(&damage.why));
    }
    let more = log.damaged_lines - log.damaged.len() as u64;
    if more > 0 {
        eprintln!("warning: more lines that could not be read: {}", format::count(more));
    }
}

fn text(report: &ExperimentReport) -> String {
    let mut head = vec![
        format!("{}, {}", report.experiment, format::phase(&report.phase)),
        String::new(),
        format::headline(report),
    ];
    head.extend(format::verdict_reasons(report).map(|line| format!("  - {line}")));
    let results = report.metrics.iter().filter(|result| result.has_data()).flat_map(|result| {
        let mut label = format!("{}{}", result.label, if result.primary { " (primary)" } else { "" });
        let row = move |arm| [vec![std::mem::take(&mut label)], format::result_row(result, arm)].concat();
        result.arms.iter().map(row)
    });
    join_parts([
        lines(head),
        table(&format::ARM_COLUMNS, format::arm_rows(&report.validity).into_iter()),
        lines(format::checks(report)),
        lines(vec![format!("Results against {}. {}", report.baseline, format::method(&report.correction))]),
        table(&[&["metric"], &format::RESULT_COLUMNS[..]].concat(), results),
        lines(format::footnotes(report)),
    ])
}

fn mirror_text(report: &MirrorReport) -> String {
    let mut head = vec![report.title(), String::new(), report.headline()];
    head.extend(report.findings().iter().map(|line| format!("  - {line}")));
    join_parts([lines(head), table(&mirror::COLUMNS, report.rows()), lines(report.footnotes())])
}

fn lines(lines: Vec<String>) -> String {
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn join_parts(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n").trim_end().to_owned()
}
