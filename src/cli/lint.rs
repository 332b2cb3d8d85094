//! `tokenweir lint`: metric names that would return nothing.

mod against;
mod file_set;
mod output;

use std::path::PathBuf;

use self::file_set::FileSet;
use super::{CommandResult, Exit, block_on, print};
use crate::proxy::telemetry::Metrics;
use crate::tools::lint::{Linter, MetricCatalogue, MetricSource, Severity};

#[derive(clap::Args)]
pub struct Args {
    /// Dashboards, rules, manifests and Markdown: files, or folders to search
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// A /metrics URL, a saved scrape, or a release such as vllm@0.35.0. May be repeated [default: the
    /// newest known vLLM and SGLang, and this gateway]
    #[arg(long, value_name = "URL|FILE|RELEASE")]
    against: Vec<String>,
    /// Make the changes that keep a query's meaning, in place
    #[arg(long)]
    fix: bool,
    /// Say nothing of these names. A final * stands for any ending
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    ignore: Vec<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Print findings as annotations for GitHub Actions
    #[arg(long, conflicts_with = "json")]
    github: bool,
}

pub fn run(args: Args) -> CommandResult {
    block_on(async {
        let mut sources = if args.against.is_empty() { MetricSource::newest() } else { Vec::new() };
        for text in &args.against {
            sources.push(against::read_source(text).await?);
        }
        let linter =
            Linter { catalogue: MetricCatalogue::new(Metrics::names()), sources, ignored: args.ignore };
        let files = FileSet::read(&args.paths)?;
        let mut report = files.report(&linter);
        if args.fix {
            let fixed: Vec<_> = report.findings.into_iter().filter(|finding| finding.fix.is_some()).collect();
            files.fix(&fixed)?;
            // A fix moves the text after it, so the remaining findings need new positions.
            report = FileSet::read(&args.paths)?.report(&linter);
            report.fixed = fixed;
        }
        if args.json {
            print(serde_json::to_string_pretty(&report)?)?;
        } else {
            print(output::text(&report, args.github))?;
        }
        Ok(if report.count(Severity::Error) > 0 { Exit::Findings } else { Exit::Fine })
    })
}
