//! `tokenweir audit`: one file a command.

mod export;
mod filter;
mod keys;
mod list;
mod scan;
mod show;
mod statement;
mod verify;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

pub use self::filter::{RequestFilter, parse_time};
pub use self::keys::{Log, LogSources};
pub use self::scan::RequestScanner;
use super::CommandResult;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show one request: what was asked, what ran, and what was learnt later
    Show(show::Args),
    /// List requests, one a line
    List(list::Args),
    /// State what one key ran with over a period: the rules, the values with their evidence, and whether the log is
    /// intact
    Statement(statement::Args),
    /// Check the hash chain, and name the first line that was changed, removed or reordered
    Verify(verify::Args),
    /// Print a checkpoint to keep elsewhere, so that `verify` can later tell if lines were cut from the log's end
    Checkpoint(verify::VerifySources),
    /// Write requests as CSV
    Export(export::Args),
}

#[derive(clap::Args)]
struct LogDirs {
    /// An audit folder, or one file of it; repeat it for several replicas
    #[arg(long = "dir", value_name = "DIR", default_value = "audit", num_args = 1..)]
    dirs: Vec<PathBuf>,
}

/// Standard output, which takes the progress line off the terminal first.
struct ResultOutput;

pub fn run(args: Args) -> CommandResult {
    match args.command {
        Command::Show(args) => show::run(args),
        Command::List(args) => list::run(args),
        Command::Statement(args) => statement::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Checkpoint(log) => verify::checkpoint(&log),
        Command::Export(args) => export::run(args),
    }
}

fn out() -> BufWriter<ResultOutput> {
    BufWriter::with_capacity(64 << 10, ResultOutput)
}

impl Write for ResultOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        crate::proxy::audit::clear_progress();
        io::stdout().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
