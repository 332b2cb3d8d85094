//! `tokenweir audit verify` and `checkpoint`.

use std::error::Error;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::cli::{Exit, Ran, files, print, printable};
use crate::core::config::{Audit, Outside, Overrides};
use crate::proxy::audit::{Link, Verdict, Verifier, each_piece, key_in, row, spare_copies};

type Failed = Box<dyn Error + Send + Sync>;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: Sources,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Sources {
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

pub fn run(args: Args) -> Ran {
    let verdict = args.sources.verify()?;
    print(if args.json { serde_json::to_string(&verdict)? } else { describe(&verdict) })?;
    Ok(if verdict.intact { Exit::Fine } else { Exit::Findings })
}

/// A broken log gets none, which would only vouch for the damage.
pub fn checkpoint(sources: &Sources) -> Ran {
    let verdict = sources.verify()?;
    if !verdict.intact {
        eprintln!("{}", describe(&verdict));
        return Ok(Exit::Findings);
    }
    for end in &verdict.ends {
        print(serde_json::to_string(end)?)?;
    }
    Ok(Exit::Fine)
}

impl Sources {
    fn verify(&self) -> Result<Verdict, Failed> {
        let config = self.config.as_deref().map(|path| files::load(Some(path), &Overrides::default()));
        let audit = config.transpose()?.transpose().map_err(|error| error.brief())?;
        let audit = audit.map(|config| config.audit);
        let dirs = match (self.dirs.is_empty(), &audit) {
            (true, Some(audit)) => vec![audit.dir.clone()],
            (true, None) => vec!["audit".into()],
            (false, _) => self.dirs.clone(),
        };
        let (key, content) = audit.map(|audit| (audit.key, audit.content)).unwrap_or_default();
        // A mistyped folder would pass for one whose files were all erased.
        if let Some(dir) = self.content.as_ref().filter(|dir| !dir.is_dir()) {
            return Err(format!("there is no content folder {}", dir.display()).into());
        }
        let content = self.content.clone().or(content.map(|content| content.dir));
        let read = content.map(|dir| Box::new(move |file: &str| std::fs::read(dir.join(file))) as _);
        let keys = self.keys(key, &dirs)?;
        let mut verifier = Verifier::new(&keys, read);
        self.checkpoints.iter().try_for_each(|file| expect(&mut verifier, file))?;
        feed(&mut verifier, &dirs)?;
        // Other tools read these too, so a sound twin must not hide a changed one.
        for copy in spare_copies(&dirs)? {
            let mut alone = Verifier::new(&keys, None);
            match feed(&mut alone, std::slice::from_ref(&copy)) {
                Ok(()) => verifier.absorb(alone),
                // Its compression has ended meanwhile.
                Err(_) if !copy.exists() => {}
                Err(error) => return Err(error.into()),
            }
        }
        let verdict = verifier.finish();
        if verdict.lines == 0 && verdict.intact {
            return Err(format!("there is no audit log in {}", dirs[0].display()).into());
        }
        if verdict.segments > 0 && verdict.without_key == verdict.segments {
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
        Ok(verdict)
    }

    fn keys(&self, configured: Option<blake3::Hash>, dirs: &[PathBuf]) -> Result<Vec<blake3::Hash>, Failed> {
        let outside =
            Outside { folder: Path::new(""), file: &files::text, variable: &|name| std::env::var(name).ok() };
        let mut keys = Vec::from_iter(configured);
        for reference in &self.secrets {
            if !reference.starts_with("env:") && !reference.starts_with("file:") {
                return Err("--secret takes env:NAME or file:PATH, not the secret itself".into());
            }
            keys.push(Audit::key_of(reference, &outside)?);
        }
        for dir in &self.key_dirs {
            keys.push(key_in(dir)?.ok_or(format!("there is no audit.key in {}", dir.display()))?);
        }
        // Whoever can forge a folder can put a key in it, so one that is given stands alone.
        if keys.is_empty() {
            for dir in dirs {
                keys.extend(key_in(&if dir.is_dir() { dir.clone() } else { dir.with_file_name(".") })?);
            }
        }
        Ok(keys)
    }
}

fn feed(verifier: &mut Verifier, dirs: &[PathBuf]) -> std::io::Result<()> {
    each_piece(dirs, |place, piece| {
        verifier.read(place, piece);
        ControlFlow::Continue(())
    })
}

/// A checkpoint that cannot be read is an error: to pass over it would prove less than was asked.
fn expect(verifier: &mut Verifier, file: &Path) -> Result<(), Failed> {
    let mut read = Err(format!("there is no checkpoint in {}", file.display()));
    each_piece(&[file.to_owned()], |place, piece| {
        let link = match piece.line() {
            Ok([b'#', ..]) => return ControlFlow::Continue(()),
            Ok(line) => serde_json::from_slice::<Link>(line).map_err(|error| {
                format!("not a checkpoint: {}; mend it, or put # before it", row::cause(&error))
            }),
            Err(why) => Err(why.to_owned()),
        };
        read = link.map(|link| verifier.expect(place, link)).map_err(|why| format!("{place}: {why}"));
        if read.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok(read?)
}

fn describe(verdict: &Verdict) -> String {
    let Verdict { segments, lines, requests, problem_count, .. } = verdict;
    let problems = verdict
        .problems
        .iter()
        .map(|problem| format!("{}: {}: {}", problem.spot, problem.kind, problem.message));
    let mut text: Vec<_> = problems.collect();
    text.push(match verdict.intact {
        true => format!("the chain is intact (segments: {segments}, lines: {lines}, requests: {requests})"),
        false if verdict.without_key == *problem_count => format!(
            "the chain is not checked in {problem_count} of {segments} segments: give each secret that it has had, with --secret"
        ),
        false if verdict.content_faults == *problem_count => {
            format!("the chain is whole, but captured content does not match it (files: {problem_count})")
        }
        false => format!("the chain is broken (problems: {problem_count}, lines: {lines})"),
    });
    let counts = [
        (verdict.checkpoints, "checkpoints that the log reaches"),
        (verdict.content_files, "captured exchanges that match their digests"),
        (verdict.lost, "entries that a failing disk lost"),
        (verdict.unclean_stops, "unclean stops"),
        (verdict.deleted_segments as u64, "segments that retention deleted"),
    ];
    text.extend(
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{what}: {count}")),
    );
    text.extend(verdict.unfinished.iter().map(|spot| format!("{spot}: the last line is unfinished")));
    text.extend(verdict.open_ends.iter().map(|spot| {
        format!("{spot}: no stop line: the gateway still runs, or it crashed, or the end was cut off")
    }));
    text.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}
