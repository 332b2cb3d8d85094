//! `tokenweir key`.

use std::io::{self, IsTerminal};
use std::path::Path;

use serde_json::json;

use super::{CommandResult, Exit, files, print, print_note};
use crate::core::config::SecretHash;

/// A shorter secret could be found from its hash by trying.
const SHORT_SECRET: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a random secret for a caller, and its hash for the configuration
    New {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the hash of the secret on standard input
    Hash,
}

pub fn run(args: Args) -> CommandResult {
    match args.command {
        Command::New { json } => print_new(json),
        Command::Hash => print_hash(),
    }
}

fn print_new(as_json: bool) -> CommandResult {
    let mut random = [0; 32];
    getrandom::fill(&mut random).map_err(|error| format!("the system gives no random bytes: {error}"))?;
    let secret = format!("sk-{}", hex::encode(random));
    let hash = SecretHash::of(secret.as_bytes()).to_string();
    if as_json {
        print(json!({"secret": secret, "hash": hash}))?;
    } else {
        print(format_args!("secret: {secret}\nhash:   {hash}"))?;
        print_note(
            "Give the secret to the caller, and put the hash in the key's `secrets`. Neither is stored.",
        );
    }
    Ok(Exit::Fine)
}

fn print_hash() -> CommandResult {
    let mut text = String::new();
    if io::stdin().is_terminal() {
        print_note("Type the secret, and press Enter:");
        io::stdin().read_line(&mut text)?;
    } else {
        text = files::text(Path::new("-"))?;
    }
    // The configuration drops the space around a secret too.
    let secret = text.trim();
    if secret.is_empty() {
        return Err("standard input is empty; pipe a secret in, or make one with `tokenweir key new`".into());
    }
    if secret.contains(char::is_control) {
        return Err("standard input has several lines, or control characters; give one secret".into());
    }
    if secret.starts_with(SecretHash::PREFIX) {
        return Err("standard input is a hash already; give the secret".into());
    }
    if secret.len() < SHORT_SECRET {
        print_note(
            "warning: so short a secret can be found from its hash; `tokenweir key new` makes a long one",
        );
    }
    print(SecretHash::of(secret.as_bytes()))?;
    Ok(Exit::Fine)
}
