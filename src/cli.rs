//! The command line, with one file for each command. Results go to stdout, and all else to stderr.

mod announce;
mod audit;
mod check;
mod demo;
mod explain;
mod fields;
mod files;
mod init;
mod key;
mod lint;
mod mock_engine;
mod probe;
mod replay;
mod report;
mod serve;
mod simulate;
mod spreadsheet;
mod usage;
mod wrap;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::core::wire::is_control_or_bidi;
use crate::proxy::telemetry::{FlushOnDrop, LogArgs, print_error};

/// A gateway for vLLM and SGLang: what you asked for is what ran, or you are told.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 if all is well, 1 if the command found a problem, 2 if it could not run."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show what the gateway is for, in six scenes on built-in mock engines
    Demo(demo::Args),
    /// Write a first configuration from what the backends report
    Init(init::Args),
    /// Run the gateway
    Serve(serve::Args),
    /// Validate a configuration, and say where an engine would not apply its rules
    Check(check::Args),
    /// Make a secret for a caller's API key, or print the hash of a secret
    Key(key::Args),
    /// Show what would happen to a request, offline
    Explain(explain::Args),
    /// List the request fields that an engine reads, and show which of them can override a rule
    Fields(fields::Args),
    /// Read and verify the audit log
    Audit(audit::Args),
    /// Say whether an experiment or a mirror is valid and what it found, or plan an experiment's size
    Report(report::Args),
    /// Send captured requests again as they ran, and say whether the answers are the same
    Replay(Box<replay::Args>),
    /// Add up the tokens in the audit log, and their cost, by key, model or day
    Usage(usage::Args),
    /// Replay a trace or an audit log through the real scheduler, to size a fleet
    Simulate(simulate::Args),
    /// Run a stand-in for vLLM or SGLang, to try a configuration without a GPU
    MockEngine(mock_engine::Args),
    /// Test, from its replies alone, which sampling parameters a server applies and what temperature it really uses
    Probe(probe::Args),
    /// Find metric names that would return nothing, in dashboards, rules, manifests and Markdown
    Lint(lint::Args),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

/// How a command that ran has ended.
enum Exit {
    Fine,
    Findings,
}

/// A command's result. An error means that the command could not run.
type CommandResult = Result<Exit, BoxError>;
type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Runs the `tokenweir` command with this process's arguments.
pub fn run() -> ExitCode {
    let _flush_log = FlushOnDrop;
    let result: CommandResult = match Cli::parse().command {
        Command::Demo(args) => run_demo(args),
        Command::Init(args) => init::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Check(args) => check::run(args),
        Command::Key(args) => key::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Fields(args) => fields::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Report(args) => report::run(args),
        Command::Replay(args) => replay::run(*args),
        Command::Usage(args) => usage::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::MockEngine(args) => mock_engine::run(args),
        Command::Probe(args) => probe::run(args),
        Command::Lint(args) => lint::run(args),
        Command::Completions { shell } => completions(shell),
    };
    match result {
        Ok(Exit::Fine) => ExitCode::SUCCESS,
        Ok(Exit::Findings) => ExitCode::from(1),
        Err(error) => {
            print_error(error);
            ExitCode::from(2)
        }
    }
}

/// The demo runs a gateway in this process, whose log would come between the scenes.
fn run_demo(args: demo::Args) -> CommandResult {
    LogArgs::default().init_if_requested()?;
    demo::run(args)
}

fn completions(shell: clap_complete::Shell) -> CommandResult {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tokenweir", &mut script);
    print(String::from_utf8(script)?)?;
    Ok(Exit::Fine)
}

fn block_on(command: impl Future<Output = CommandResult>) -> CommandResult {
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(command)
}

/// Checks the path of a file that a command will write at its end.
fn in_existing_folder(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path.parent().is_some_and(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
        return Err("its folder does not exist");
    }
    Ok(path)
}

/// Writes a result. A reader that has seen enough, such as `head`, is no error.
fn print(text: impl std::fmt::Display) -> io::Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Writes one line that is no part of the result to stderr. A closed pipe there is no error.
fn print_note(line: impl std::fmt::Display) {
    writeln!(io::stderr(), "{}", line.to_string().replace(is_control_or_bidi, " ")).ok();
}

/// Escapes the characters by which text from a client or an engine could steer the terminal.
fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control_or_bidi(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Returns the rows under their headings, in columns that are aligned on the left.
fn table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut lines = vec![Vec::from_iter(headings.iter().map(|heading| heading.to_string()))];
    lines.extend(rows.map(|row| row.iter().map(|cell| printable(cell)).collect()));
    let width = |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..headings.len()).map(width));
    let mut text = String::new();
    for cells in &lines {
        let line: String =
            cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        text += line.trim_end();
        text.push('\n');
    }
    text
}

/// Resolves on SIGTERM or Ctrl-C.
fn terminated() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_steers_no_terminal() {
        assert_eq!(super::printable("é\n\u{1b}[2J\u{202e}"), r"é\n\u{1b}[2J\u{202e}");
    }
}
