//! `tokenweir check`.

mod experiments;
mod pairs;
mod report;
mod samplers;
mod weights;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use self::experiments::Running;
use self::report::{CheckCode, CheckReport};
use super::announce::GatewayArgs;
use super::{CommandResult, Exit, block_on, files, print, printable};
use crate::core::config::{Config, Outside, Overrides};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Also compare the running backends with it. This sends each about 60 short prompts, and can take two minutes
    #[arg(long)]
    live: bool,
    /// Skip and list the secrets that cannot be read here, as in a CI pipeline
    #[arg(long)]
    without_secrets: bool,
    /// The configuration that runs now, to say how many of an experiment's units would change arms [default: what the
    /// audit log shows]
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// The audit folders from which to read the running experiments and count their units [default: the
    /// configuration's]
    #[arg(long = "dir", value_name = "DIR", num_args = 1..)]
    dirs: Vec<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub fn run(args: Args) -> CommandResult {
    let absent_secrets = RefCell::new(BTreeSet::new());
    let note_absent = |reference: &str| {
        absent_secrets.borrow_mut().insert(reference.to_owned());
    };
    let load = |path: &Path| {
        let on_absent_secret = args.without_secrets.then_some(&note_absent as &dyn Fn(&str));
        files::load_by(Some(path), &Overrides::default(), Outside { on_absent_secret, ..files::outside() })
    };
    let config = match load(&args.config)? {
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
    if args.live {
        refuse_absent_api_keys(&config, &absent_secrets.borrow())?;
    }
    let old = args.against.as_deref().map(load);
    let old = old.transpose()?.transpose().map_err(|error| error.brief())?;
    if let Some(dir) = args.dirs.iter().find(|dir| !dir.exists()) {
        return Err(format!("there is no audit folder {}", dir.display()).into());
    }
    let dirs = if args.dirs.is_empty() { vec![config.audit.dir.clone()] } else { args.dirs.clone() };
    block_on(async {
        let mut report = if args.live {
            CheckReport::live(&config, &args.gateway.transport(Some((&config, &args.config)))?).await
        } else {
            CheckReport::offline(&config)
        };
        report.note_absent_secrets(&absent_secrets.take());
        report.note_otel_variables(&config);
        report.check_experiments(&config, &Running { config: old.as_ref(), dirs });
        let CheckReport { findings, notes } = report;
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

/// An engine would refuse what stands in for an absent key, and that would be reported as the engine's fault.
fn refuse_absent_api_keys(config: &Config, absent_secrets: &BTreeSet<String>) -> Result<(), String> {
    let lacks_key = |pool: &&String| config.api_key_entry(pool).is_some_and(|it| absent_secrets.contains(it));
    match config.pools.keys().find(lacks_key) {
        Some(pool) => Err(format!(
            "the api_key of pool `{pool}` cannot be read here, and --live needs it; provide it, or leave out --live"
        )),
        None => Ok(()),
    }
}
