//! `tokenweir check`.

mod report;
mod samplers;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;

use self::report::{CheckCode, CheckReport};
use super::{CommandResult, Exit, block_on, files, print, printable};
use crate::core::config::Overrides;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Also compare the running backends with it
    #[arg(long)]
    live: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> CommandResult {
    let config = match files::load(Some(&args.config), &Overrides::default())? {
        Ok(config) => Arc::new(config),
        Err(error) if args.json => {
            print(json!({"valid": false, "error": error}))?;
            return Ok(Exit::Findings);
        }
        Err(error) => {
            eprintln!("{error}");
            return Ok(Exit::Findings);
        }
    };
    block_on(async {
        let CheckReport { findings, notes } =
            if args.live { CheckReport::live(&config).await } else { CheckReport::offline(&config) };
        if args.json {
            let is_valid = findings.iter().all(|line| line.code != CheckCode::ExperimentRefused);
            print(json!({"valid": is_valid, "config": config.digest, "findings": findings, "notes": notes}))?;
        } else {
            for (kind, lines) in [("note", &notes), ("finding", &findings)] {
                for line in lines {
                    print(printable(&format!("{kind}: {}: {}", line.about, line.message)))?;
                }
            }
            print(format_args!(
                "{}: pools: {}, models: {}, keys: {}, findings: {}{}",
                args.config.display(),
                config.pools.len(),
                config.models.len(),
                config.keys.len(),
                findings.len(),
                if args.live { "" } else { "; the backends were not asked (--live does)" }
            ))?;
        }
        Ok(if findings.is_empty() { Exit::Fine } else { Exit::Findings })
    })
}
