//! Finds the files, reads them on every core, and writes fixes back.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;

use ignore::WalkBuilder;
use xxhash_rust::xxh3::xxh3_64;

use crate::tools::lint::{Document, Encoding, Finding, Format, Judge, Report, Skipped, apply};

const MAX_FILE: u64 = 32 << 20;
/// The PromQL parser recurses.
const STACK: usize = 64 << 20;

#[derive(Default)]
pub struct Tree {
    files: Vec<File>,
    skipped: Vec<Skipped>,
    others: usize,
}

struct File {
    name: String,
    path: PathBuf,
    /// Of the bytes that were judged. The text is not kept.
    hash: u64,
    document: Document,
}

impl Tree {
    pub fn read(roots: &[PathBuf]) -> Result<Self, String> {
        let mut tree = Self::default();
        let paths = tree.find(roots)?;
        let share = paths.len().div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(1);
        let read = thread::scope(|scope| {
            let start = |paths| {
                let work = move || <[PathBuf]>::iter(paths).map(|path| File::read(path)).collect::<Vec<_>>();
                thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work).ok()
            };
            let workers: Vec<_> = paths.chunks(share).map(start).collect();
            workers.into_iter().map(|worker| worker?.join().ok()).collect::<Option<Vec<_>>>()
        });
        for (path, file) in paths.iter().zip(read.ok_or("a reader has failed")?.into_iter().flatten()) {
            match file {
                Ok(file) => tree.files.push(file),
                Err(why) if roots.contains(path) => return Err(format!("cannot read {}: {why}", name(path))),
                Err(why) => tree.skipped.push(Skipped { file: name(path), why }),
            }
        }
        match tree.files.is_empty() {
            true => Err("found no JSON, YAML or Markdown that could be read".into()),
            false => Ok(tree),
        }
    }

    pub fn report(&self, judge: &Judge) -> Report {
        let documents: Vec<_> = self.files.iter().map(|file| (&*file.name, &file.document)).collect();
        let mut report = judge.report(&documents);
        report.unchecked.files.extend(self.skipped.iter().cloned());
        report.unchecked.other_files = self.others;
        report
    }

    pub fn fix(&self, findings: &[Finding]) -> Result<(), String> {
        let by_file =
            findings.chunk_by(|a, b| a.file == b.file).map(|findings| (&findings[0].file, findings));
        let by_file: HashMap<_, _> = by_file.collect();
        let mut files = self.files.iter().filter_map(|file| Some((file, by_file.get(&file.name)?)));
        files.try_for_each(|(file, findings)| {
            file.fix(findings).map_err(|why| format!("cannot fix {}: {why}", file.name))
        })
    }

    fn find(&mut self, roots: &[PathBuf]) -> Result<Vec<PathBuf>, String> {
        let mut paths = Vec::new();
        for root in roots {
            if !fs::metadata(root).map_err(|why| format!("cannot read {}: {why}", name(root)))?.is_dir() {
                paths.push(root.clone());
                continue;
            }
            let mut walk = WalkBuilder::new(root);
            walk.standard_filters(false).git_ignore(true).sort_by_file_name(Ord::cmp);
            for entry in walk.filter_entry(|entry| entry.file_name() != ".git").build() {
                match entry {
                    Err(why) => self.skipped.push(Skipped { file: name(root), why: why.to_string() }),
                    Ok(entry) if entry.file_type().is_some_and(|kind| kind.is_dir()) => {}
                    Ok(entry) if entry.path().is_file() && Format::of(entry.path()).is_some() => {
                        paths.push(entry.into_path());
                    }
                    Ok(_) => self.others += 1,
                }
            }
        }
        let mut seen = HashSet::new();
        paths.retain(|path| seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.clone())));
        Ok(paths)
    }
}

impl File {
    fn read(path: &Path) -> Result<Self, String> {
        let bytes = bytes(path).map_err(|error| error.to_string())?;
        let document = Document::read(&Encoding::decode(&bytes)?.1, Format::of(path).unwrap_or(Format::Yaml));
        Ok(Self { name: name(path), path: path.to_owned(), hash: xxh3_64(&bytes), document })
    }

    /// A full disk must not leave half a file, so a copy is written and moved into place.
    fn fix(&self, findings: &[Finding]) -> io::Result<()> {
        let path = fs::canonicalize(&self.path)?;
        let (old, permissions) = (bytes(&path)?, fs::metadata(&path)?.permissions());
        if permissions.readonly() {
            return Err(io::Error::other("it is read-only"));
        }
        if xxh3_64(&old) != self.hash {
            return Err(io::Error::other("it has changed since it was read"));
        }
        let (encoding, text) = Encoding::decode(&old).map_err(io::Error::other)?;
        let new = encoding.encode(&apply(&text, findings.iter().filter_map(|finding| finding.fix.as_ref())));
        let copy = path.with_added_extension("tokenweir-fix");
        let mut file = fs::File::create_new(&copy)?;
        let written = file.set_permissions(permissions).and_then(|()| file.write_all(&new));
        written.and_then(|()| fs::rename(&copy, &path)).inspect_err(|_| _ = fs::remove_file(&copy))
    }
}

pub fn bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match fs::File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE {
        true => Err(io::Error::other(format!("it is over {} MiB", MAX_FILE >> 20))),
        false => Ok(bytes),
    }
}

/// GitHub does not place an annotation on `./file`.
fn name(path: &Path) -> String {
    let bare = path.strip_prefix(".").ok().filter(|bare| !bare.as_os_str().is_empty());
    bare.unwrap_or(path).display().to_string()
}
