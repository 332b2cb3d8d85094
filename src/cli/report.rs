//! `tokenweir report`.

use std::path::PathBuf;

use super::{CommandResult, Exit, print, printable, table};
use crate::proxy::audit::for_each_line;
use crate::tools::report::{
    ExperimentReport, LogAggregator, ReadStats, ReportError, ValidityVerdict, format, page,
};

// `--dir` takes every word after it, so the name has to come first.
#[derive(clap::Args)]
#[command(override_usage = "tokenweir report <EXPERIMENT> --dir <DIR>... [OPTIONS]")]
pub struct Args {
    /// The experiment's name
    experiment: String,
    /// The audit folders of all replicas
    #[arg(long = "dir", value_name = "DIR", required = true, num_args = 1..)]
    dirs: Vec<PathBuf>,
    /// The phase, or the start of its id [default: the one with the newest request]
    #[arg(long)]
    phase: Option<String>,
    /// The arm to compare the others with [default: control, or else the first]
    #[arg(long, value_name = "ARM")]
    baseline: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also write it as one page, with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(args: Args) -> CommandResult {
    let mut aggregator = LogAggregator::new(&args.experiment);
    let read = for_each_line(&args.dirs, |location, raw_line| aggregator.add_line(location, raw_line));
    warn_of_damage(aggregator.log());
    read?;
    let report = aggregator
        .finish()
        .and_then(|totals| ExperimentReport::new(totals, args.phase.as_deref(), args.baseline.as_deref()))
        .map_err(|error: ReportError| printable(&error.to_string()))?;

    if let Some(path) = &args.html {
        let named = |error| format!("cannot write {}: {error}", path.display());
        std::fs::write(path, page(&report)).map_err(named)?;
    }
    print(if args.json { serde_json::to_string(&report)? } else { text(&report) })?;
    Ok(if report.validity.verdict == ValidityVerdict::Valid { Exit::Fine } else { Exit::Findings })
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
    let lines = |lines: Vec<String>| lines.iter().map(|line| printable(line) + "\n").collect::<String>();
    let mut head = vec![
        format!("{}, {}", report.experiment, format::phase(&report.phase)),
        String::new(),
        format::verdict(&report.validity),
    ];
    head.extend(format::verdict_reasons(report).map(|line| format!("  - {line}")));
    let results = report.metrics.iter().filter(|result| result.has_data()).flat_map(|result| {
        let mut label = result.label.clone();
        let row = move |arm| [vec![std::mem::take(&mut label)], format::result_row(result, arm)].concat();
        result.arms.iter().map(row)
    });
    let parts = [
        lines(head),
        table(&format::ARM_COLUMNS, format::arm_rows(&report.validity).into_iter()),
        lines(format::checks(report)),
        lines(vec![format!("Results against {}. {}", report.baseline, format::METHOD)]),
        table(&[&["metric"], &format::RESULT_COLUMNS[..]].concat(), results),
        lines(format::footnotes(report)),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n").trim_end().to_owned()
}
