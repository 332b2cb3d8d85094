//! `tokenweir usage`.

mod output;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::audit::parse_time;
use super::{CommandResult, Exit, print, printable};
use crate::proxy::audit::{for_each_line, for_each_line_newest_first, warn};
use crate::tools::usage::{
    Coverage, Grouping, MAX_MODELS, ModelPrices, OTHER_MODELS, PriceList, Selection, Tally, UsageReader,
};

#[derive(clap::Args)]
pub struct Args {
    /// The audit folders of all replicas
    #[arg(long = "dir", value_name = "DIR", default_value = "audit", num_args = 1..)]
    dirs: Vec<PathBuf>,
    /// What to group the rows by: any of key, model, served_model, surface, month, day and hour (UTC)
    #[arg(long, value_name = "LIST", default_value = "key")]
    by: Grouping,
    /// Requests from this time on: 2026-12-25, 2026-12-25T09:30 (both UTC), a time with its offset, or an age like 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Requests before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Only this key; repeat it for several
    #[arg(long = "key", value_name = "NAME")]
    keys: Vec<String>,
    /// Only this model, by the client's or the engine's name; repeat it for several
    #[arg(long = "model", value_name = "NAME")]
    models: Vec<String>,
    /// The prices of a million tokens, like input=0.5,cached=0.05,output=1.5; repeat it with MODEL: in front
    #[arg(long = "price", value_name = "[MODEL:]PRICES")]
    prices: Vec<ModelPrices>,
    /// Print the result as JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print the rows as CSV
    #[arg(long)]
    csv: bool,
    /// Start the CSV with a byte-order mark, without which Excel misreads text that is not ASCII
    #[arg(long, requires = "csv")]
    bom: bool,
}

pub fn run(Args { dirs, by, since, until, keys, models, prices, json, csv, bom }: Args) -> CommandResult {
    if let Some((since, until)) = since.zip(until)
        && since >= until
    {
        return Err(format!("--since ({since}) must be before --until ({until})").into());
    }
    let prices = PriceList::new(prices).map_err(|error| printable(&format!("--price: {error}")))?;
    for dir in dirs.iter().filter(|dir| dir.is_dir()) {
        require_log(dir)?;
    }
    let mut reader = UsageReader::new(Selection { since, until, keys, models }, by, prices);
    for_each_line(&dirs, |location, raw_line| reader.add_line(location, raw_line))?;
    let (tally, coverage) = reader.finish()?;

    print_warnings(&tally, &coverage);
    let is_complete = !coverage.has_holes() && tally.total().cost().is_some();
    print(if json {
        output::json(&tally, &coverage, is_complete)?
    } else if csv {
        output::csv(&tally, bom)?
    } else {
        output::text(&tally)
    })?;
    Ok(if is_complete { Exit::Fine } else { Exit::Findings })
}

/// A wrong folder among the replicas' would otherwise only make the bill smaller.
fn require_log(dir: &Path) -> std::io::Result<()> {
    let mut has_line = false;
    for_each_line_newest_first(&[dir.to_owned()], |_, _| {
        has_line = true;
        ControlFlow::Break(())
    })?;
    if has_line {
        Ok(())
    } else {
        Err(std::io::Error::other(format!("{} holds no audit log", dir.display())))
    }
}

fn print_warnings(tally: &Tally, coverage: &Coverage) {
    for (count, what) in [
        (coverage.damaged_lines, "damaged or foreign lines, which are left out"),
        (coverage.missing_lines, "lines missing from this log, which `tokenweir audit verify` names"),
        (
            coverage.lost_lines,
            "lines that the gateway could not write, or that were removed from its open segment",
        ),
        (coverage.crashes, "crashes, whose open requests have no record"),
        (coverage.repeated_lines, "lines that are in this log twice, and count once"),
        (tally.total().without_usage(), "requests without usage, which add no tokens and no cost"),
    ] {
        if count > 0 {
            warn(format_args!("{what}: {count}"));
        }
    }
    if let Some(time) = coverage.deleted_before {
        warn(format_args!("retention has deleted lines from before {time}, which the sums lack"));
    }
    for model in tally.prices.unpriced() {
        warn(format_args!("the model {model} has no price, so the cost of its rows is not known"));
    }
    for model in tally.prices.unused() {
        warn(format_args!("--price names the model {model}, and no request was billed by that name"));
    }
    if tally.has_other_models {
        warn(format_args!("a key has named over {MAX_MODELS} models; the further ones are {OTHER_MODELS}"));
    }
    if tally.rows.is_empty() {
        warn(format_args!("no request that matches has reached an engine"));
    }
}
