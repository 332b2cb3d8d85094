//! `tokenweir lint`: metric names that would return nothing.

mod against;
mod output;
mod tree;

use std::path::PathBuf;

use self::tree::Tree;
use super::{Exit, Ran, block_on, print};
use crate::proxy::telemetry::Metrics;
use crate::tools::lint::{Catalogue, Judge, Level, Source};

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

pub fn run(args: Args) -> Ran {
    block_on(async {
        let mut sources = if args.against.is_empty() { Source::newest() } else { Vec::new() };
        for text in &args.against {
            sources.push(against::source(text).await?);
        }
        let judge = Judge { catalogue: Catalogue::new(Metrics::names()), sources, ignored: args.ignore };
        let tree = Tree::read(&args.paths)?;
        let mut report = tree.report(&judge);
        if args.fix {
            let fixed: Vec<_> = report.findings.into_iter().filter(|finding| finding.fix.is_some()).collect();
            tree.fix(&fixed)?;
            // What is left is placed in the files as they now are.
            report = Tree::read(&args.paths)?.report(&judge);
            report.fixed = fixed;
        }
        match args.json {
            true => print(serde_json::to_string_pretty(&report)?)?,
            false => print(output::text(&report, args.github))?,
        }
        Ok(if report.count(Level::Error) > 0 { Exit::Findings } else { Exit::Fine })
    })
}
