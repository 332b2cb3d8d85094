//! `tokenweir audit verify` and `checkpoint`.

use std::error::Error;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::cli::{CommandResult, Exit, files, print, printable};
use crate::core::config::{Audit, Outside, Overrides};
use crate::proxy::audit::{
    ChainLink, ChainVerifier, VerifyReport, describe_json_error, duplicate_files, for_each_line, read_keys,
};

type BoxError = Box<dyn Error + Send + Sync>;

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
    /// An audit folder; repeat it for several replicas [default: the configuration's, or audit]
    #[arg(long = "dir", value_name = "DIR", num_args = 1..)]
    dirs: Vec<PathBuf>,
    /// The gateway's configuration, for its audit secret and folder
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The audit secret, as env:NAME or file:PATH; repeat it if it has changed [default: each folder's audit.key]
    #[arg(long = "secret", value_name = "REFERENCE")]
    secrets: Vec<String>,
    /// A folder with an audit.key that is kept elsewhere, or that a secret has replaced; repeatable
    #[arg(long = "key-dir", value_name = "DIR")]
    key_dirs: Vec<PathBuf>,
    /// What `audit checkpoint` printed, or lines copied from the log; the log must reach them. Repeatable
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
    fn verify(&self) -> Result<VerifyReport, BoxError> {
        let config = self.config.as_deref().map(|path| files::load(Some(path), &Overrides::default()));
        let audit = config.transpose()?.transpose().map_err(|error| error.brief())?;
        let audit = audit.map(|config| config.audit);
        let dirs = match (self.dirs.is_empty(), &audit) {
            (true, Some(audit)) => vec![audit.dir.clone()],
            (true, None) => vec!["audit".into()],
            (false, _) => self.dirs.clone(),
        };
        let key = audit.as_ref().and_then(|audit| audit.key);
        let content = audit.and_then(|audit| audit.content);
        // A mistyped folder would pass for one whose files were all erased.
        if let Some(dir) = self.content.as_ref().filter(|dir| !dir.is_dir()) {
            return Err(format!("there is no content folder {}", dir.display()).into());
        }
        let content = self.content.clone().or(content.map(|content| content.dir));
        let read = content.map(|dir| Box::new(move |file: &str| std::fs::read(dir.join(file))) as _);
        let keys = self.keys(key, &dirs)?;
        let mut verifier = ChainVerifier::new(&keys, read);
        for file in &self.checkpoints {
            add_checkpoints(&mut verifier, file)?;
        }
        feed(&mut verifier, &dirs)?;
        // Other tools read these too, so a sound copy must not hide a changed one.
        for copy in duplicate_files(&dirs)? {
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
            return Err("the key of this log is not here: give the gateway's with --config FILE, \
                --secret env:NAME, --secret file:PATH or --key-dir DIR"
                .into());
        }
        Ok(report)
    }

    fn keys(
        &self,
        configured: Option<blake3::Hash>,
        dirs: &[PathBuf],
    ) -> Result<Vec<blake3::Hash>, BoxError> {
        let outside =
            Outside { folder: Path::new(""), file: &files::text, variable: &|name| std::env::var(name).ok() };
        let mut keys = Vec::from_iter(configured);
        for reference in &self.secrets {
            if !reference.starts_with("env:") && !reference.starts_with("file:") {
                return Err("--secret takes env:NAME or file:PATH, not the secret itself".into());
            }
            keys.push(Audit::key_of(reference, &outside).map_err(|error| error.to_string())?);
        }
        for dir in &self.key_dirs {
            let found = read_keys(dir)?;
            if found.is_empty() {
                return Err(format!("there is no audit.key in {}", dir.display()).into());
            }
            keys.extend(found);
        }
        // Whoever can forge a folder can put a key in it, so one that is given stands alone.
        if keys.is_empty() {
            for dir in dirs {
                keys.extend(read_keys(&if dir.is_dir() { dir.clone() } else { dir.with_file_name(".") })?);
            }
        }
        Ok(keys)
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

fn describe(report: &VerifyReport) -> String {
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
        format!("{file_line}: no stop line: the gateway still runs, or it crashed, or the end was cut off")
    }));
    text.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}
