//! `tokenweir report`.

use std::path::PathBuf;

use super::{Exit, Ran, print, printable, table};
use crate::proxy::audit::each_piece;
use crate::tools::report::{Error, Reading, Report, Tally, Verdict, page, words};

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

pub fn run(args: Args) -> Ran {
    let mut tally = Tally::new(&args.experiment);
    let read = each_piece(&args.dirs, |place, piece| tally.take(place, piece));
    warn(tally.log());
    read?;
    let report = tally
        .finish()
        .and_then(|counted| Report::of(counted, args.phase.as_deref(), args.baseline.as_deref()))
        .map_err(|error: Error| printable(&error.to_string()))?;

    if let Some(path) = &args.html {
        let named = |error| format!("cannot write {}: {error}", path.display());
        std::fs::write(path, page(&report)).map_err(named)?;
    }
    print(if args.json { serde_json::to_string(&report)? } else { text(&report) })?;
    Ok(if report.validity.verdict == Verdict::Valid { Exit::Fine } else { Exit::Findings })
}

fn warn(log: &Reading) {
    for damage in &log.damaged {
        eprintln!("warning: {}: {}", printable(&damage.place), printable(&damage.why));
    }
    let more = log.damaged_lines - log.damaged.len() as u64;
    if more > 0 {
        eprintln!("warning: more lines that could not be read: {}", words::count(more));
    }
}

fn text(report: &Report) -> String {
    let lines = |lines: Vec<String>| lines.iter().map(|line| printable(line) + "\n").collect::<String>();
    let mut head = vec![
        format!("{}, {}", report.experiment, words::phase(&report.phase)),
        String::new(),
        words::verdict(&report.validity),
    ];
    head.extend(words::grounds(report).map(|line| format!("  - {line}")));
    let results = report.metrics.iter().filter(|figure| figure.has_data()).flat_map(|figure| {
        let mut label = figure.label.clone();
        let row = move |arm| [vec![std::mem::take(&mut label)], words::result_row(figure, arm)].concat();
        figure.arms.iter().map(row)
    });
    let parts = [
        lines(head),
        table(&words::ARM_COLUMNS, words::arm_rows(&report.validity).into_iter()),
        lines(words::checks(report)),
        lines(vec![format!("Results against {}. {}", report.baseline, words::METHOD)]),
        table(&[&["metric"], &words::RESULT_COLUMNS[..]].concat(), results),
        lines(words::footnotes(report)),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n").trim_end().to_owned()
}
