//! `tokenweir audit verify` and `checkpoint`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::keys::{LogSources, NO_KEY};
use crate::cli::{BoxError, CommandResult, Exit, print, printable};
use crate::proxy::audit::{
    ChainLink, ChainVerifier, VerifyReport, describe_json_error, duplicate_files, for_each_line,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: VerifySources,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct VerifySources {
    #[command(flatten)]
    log: LogSources,
    /// What `audit checkpoint` printed, or lines copied from the log, which the log must still contain. Repeatable
    #[arg(long = "checkpoint", value_name = "FILE")]
    checkpoints: Vec<PathBuf>,
    /// Captured content, to compare with its digests in the log [default: the configuration's]
    #[arg(long, value_name = "DIR")]
    content: Option<PathBuf>,
}

pub fn run(args: Args) -> CommandResult {
    let report = args.sources.verify()?;
    print(if args.json { serde_json::to_string(&report)? } else { describe(&report) })?;
    Ok(if report.intact { Exit::Fine } else { Exit::Findings })
}

/// Prints each process's last link. A broken log gets no checkpoint, which would only vouch for the damage.
pub fn checkpoint(sources: &VerifySources) -> CommandResult {
    let report = sources.verify()?;
    if !report.intact {
        eprintln!("{}", describe(&report));
        return Ok(Exit::Findings);
    }
    for end in &report.ends {
        print(serde_json::to_string(end)?)?;
    }
    Ok(Exit::Fine)
}

impl VerifySources {
    pub(super) fn dirs(&self) -> Result<Vec<PathBuf>, BoxError> {
        Ok(self.log.open()?.dirs)
    }

    pub(super) fn verify(&self) -> Result<VerifyReport, BoxError> {
        let log = self.log.open()?;
        let dirs = &log.dirs;
        // A mistyped folder would pass for one whose files were all erased.
        if let Some(dir) = self.content.as_ref().filter(|dir| !dir.is_dir()) {
            return Err(format!("there is no content folder {}", dir.display()).into());
        }
        let content = self.content.clone().or(log.content_dir());
        let read = content.map(|dir| Box::new(move |file: &str| std::fs::read(dir.join(file))) as _);
        let keys = log.keys()?;
        let mut verifier = ChainVerifier::new(&keys, read);
        for file in &self.checkpoints {
            add_checkpoints(&mut verifier, file)?;
        }
        feed(&mut verifier, dirs)?;
        // Other tools read these too, so a sound copy must not hide a changed one.
        for copy in duplicate_files(dirs)? {
            let mut alone = ChainVerifier::new(&keys, None);
            match feed(&mut alone, std::slice::from_ref(&copy)) {
                Ok(()) => verifier.merge(alone),
                // Its compression has ended meanwhile.
                Err(_) if !copy.exists() => {}
                Err(error) => return Err(error.into()),
            }
        }
        let report = verifier.finish();
        if report.lines == 0 && report.intact {
            return Err(format!("there is no audit log in {}", dirs[0].display()).into());
        }
        if report.segments > 0 && report.without_key == report.segments {
            if !keys.is_empty() {
                return Err(
                    "this log was written with another key: the secret or audit.key is not the gateway's"
                        .into(),
                );
            }
            return Err(NO_KEY.into());
        }
        Ok(report)
    }
}

fn feed(verifier: &mut ChainVerifier, dirs: &[PathBuf]) -> std::io::Result<()> {
    for_each_line(dirs, |location, raw_line| {
        verifier.read(location, raw_line);
        ControlFlow::Continue(())
    })
}

/// Adds the checkpoints. One that cannot be read is an error, because to pass over it would prove less than was
/// asked.
fn add_checkpoints(verifier: &mut ChainVerifier, file: &Path) -> Result<(), BoxError> {
    let mut read = Err(format!("there is no checkpoint in {}", file.display()));
    for_each_line(&[file.to_owned()], |location, raw_line| {
        let link = match raw_line.bytes() {
            Ok([b'#', ..]) => return ControlFlow::Continue(()),
            Ok(line) => serde_json::from_slice::<ChainLink>(line).map_err(|error| {
                format!("not a checkpoint: {}; mend it, or put # before it", describe_json_error(&error))
            }),
            Err(why) => Err(why.to_owned()),
        };
        read = link
            .map(|link| verifier.add_checkpoint(location, link))
            .map_err(|why| format!("{location}: {why}"));
        if read.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok(read?)
}

pub(super) fn describe(report: &VerifyReport) -> String {
    let VerifyReport { segments, lines, requests, problem_count, .. } = report;
    let problems = report
        .problems
        .iter()
        .map(|problem| format!("{}: {}: {}", problem.file_line, problem.kind, problem.message));
    let mut text: Vec<_> = problems.collect();
    text.push(if report.intact {
        format!("the chain is intact (segments: {segments}, lines: {lines}, requests: {requests})")
    } else if report.without_key == *problem_count {
        format!("the chain is not checked in {problem_count} of {segments} segments: give each secret that it has had, with --secret")
    } else if report.content_faults == *problem_count {
        format!("the chain is whole, but captured content does not match it (files: {problem_count})")
    } else {
        format!("the chain is broken (problems: {problem_count}, lines: {lines})")
    });
    let counts = [
        (report.checkpoints, "checkpoints that the log reaches"),
        (report.content_files, "captured exchanges that match their digests"),
        (report.keyless, "requests without a valid key that are only counted"),
        (report.lost, "lines that the gateway could not write, or that were removed from its open segment"),
        (report.unclean_stops, "unclean stops"),
        (report.deleted_segments as u64, "segments that retention deleted, at least"),
    ];
    text.extend(
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{what}: {count}")),
    );
    text.extend(
        report.unfinished.iter().map(|file_line| format!("{file_line}: the last line is unfinished")),
    );
    text.extend(report.open_ends.iter().map(|file_line| {
        format!(
            "{file_line}: no stop line, which is normal while the gateway runs; if it is not running, \
             it crashed or the log's end was cut off"
        )
    }));
    text.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}
