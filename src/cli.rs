//! The command line: one file a command. Results go to stdout, the rest to stderr.

mod probe;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A gateway for vLLM and SGLang: what you asked for is what ran, or you are told.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 fine, 1 findings, 2 could not run.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Test by behaviour which parameters reach the sampler behind a URL
    Probe(probe::Args),
}

/// How a command that ran has ended.
enum Exit {
    Fine,
    Findings,
}

/// An error means that the command could not run.
type Ran = Result<Exit, Box<dyn std::error::Error + Send + Sync>>;

/// Runs the `tokenweir` command with this process's arguments.
pub fn run() -> ExitCode {
    let ran: Ran = match Cli::parse().command {
        Command::Probe(args) => probe::run(args),
    };
    match ran {
        Ok(Exit::Fine) => ExitCode::SUCCESS,
        Ok(Exit::Findings) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

fn block_on(command: impl Future<Output = Ran>) -> Ran {
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(command)
}

/// Writes a result. A reader that has seen enough, such as `head`, is no error.
fn print(text: impl std::fmt::Display) -> io::Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Resolves on SIGTERM or Ctrl-C.
fn terminated() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut term, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
