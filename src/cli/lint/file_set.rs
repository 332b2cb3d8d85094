//! Finds the files, scans them on every core, and writes fixes back.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;

use ignore::WalkBuilder;
use xxhash_rust::xxh3::xxh3_64;

use crate::tools::lint::{
    FileFormat, FileText, LintFinding, LintReport, Linter, ScannedDocument, SkippedFile,
};

const MAX_FILE: u64 = 32 << 20;
/// The workers need a large stack, because the PromQL parser recurses.
const STACK_SIZE: usize = 64 << 20;

/// The files under the paths on the command line.
#[derive(Default)]
pub struct FileSet {
    files: Vec<InputFile>,
    skipped: Vec<SkippedFile>,
    /// How many files are of no kind that `lint` reads.
    other_files: usize,
}

struct InputFile {
    name: String,
    path: PathBuf,
    /// The hash of the bytes that were scanned. The text is not kept.
    hash: u64,
    document: ScannedDocument,
}

#[derive(Debug, thiserror::Error)]
pub enum FileSetError {
    #[error("cannot read {file}: {source}")]
    Read { file: String, source: io::Error },
    #[error("cannot fix {file}: {source}")]
    Fix { file: String, source: io::Error },
    #[error("a reader has failed")]
    Worker,
    #[error("found no JSON, YAML or Markdown that could be read")]
    Empty,
}

impl FileSet {
    /// Scans the files in `roots`. An unreadable file is an error if it is named, and skipped if it is in a
    /// folder.
    pub fn read(roots: &[PathBuf]) -> Result<Self, FileSetError> {
        let mut set = Self::default();
        let paths = set.find(roots)?;
        for (path, result) in paths.iter().zip(read_in_parallel(&paths)?) {
            match result {
                Ok(file) => set.files.push(file),
                Err(source) if roots.contains(path) => {
                    return Err(FileSetError::Read { file: display_name(path), source });
                }
                Err(error) => {
                    set.skipped.push(SkippedFile { file: display_name(path), why: error.to_string() })
                }
            }
        }
        if set.files.is_empty() {
            return Err(FileSetError::Empty);
        }
        Ok(set)
    }

    pub fn report(&self, linter: &Linter) -> LintReport {
        let documents: Vec<_> = self.files.iter().map(|file| (&*file.name, &file.document)).collect();
        let mut report = linter.report(&documents);
        report.unchecked.files.extend(self.skipped.iter().cloned());
        report.unchecked.other_files = self.other_files;
        report
    }

    /// Rewrites each file that has a fix among `findings`, which must be in a report's order.
    pub fn fix(&self, findings: &[LintFinding]) -> Result<(), FileSetError> {
        let by_file: HashMap<_, _> = findings
            .chunk_by(|a, b| a.file == b.file)
            .map(|findings| (&findings[0].file, findings))
            .collect();
        for file in &self.files {
            if let Some(findings) = by_file.get(&file.name) {
                file.fix(findings).map_err(|source| FileSetError::Fix { file: file.name.clone(), source })?;
            }
        }
        Ok(())
    }

    /// Lists the files to scan, each once, and notes the entries that are passed over.
    fn find(&mut self, roots: &[PathBuf]) -> Result<Vec<PathBuf>, FileSetError> {
        let mut paths = Vec::new();
        for root in roots {
            let metadata = fs::metadata(root)
                .map_err(|source| FileSetError::Read { file: display_name(root), source })?;
            if !metadata.is_dir() {
                paths.push(root.clone());
                continue;
            }
            let mut walk = WalkBuilder::new(root);
            walk.standard_filters(false).git_ignore(true).sort_by_file_name(Ord::cmp);
            for entry in walk.filter_entry(|entry| entry.file_name() != ".git").build() {
                match entry {
                    Err(why) => {
                        self.skipped.push(SkippedFile { file: display_name(root), why: why.to_string() })
                    }
                    Ok(entry) if entry.file_type().is_some_and(|kind| kind.is_dir()) => {}
                    Ok(entry) if entry.path().is_file() && FileFormat::from_path(entry.path()).is_some() => {
                        paths.push(entry.into_path());
                    }
                    Ok(_) => self.other_files += 1,
                }
            }
        }
        let mut listed = HashSet::new();
        paths.retain(|path| listed.insert(fs::canonicalize(path).unwrap_or_else(|_| path.clone())));
        Ok(paths)
    }
}

impl InputFile {
    fn read(path: &Path) -> io::Result<Self> {
        let bytes = read_bytes(path)?;
        let decoded = FileText::decode(&bytes).map_err(io::Error::other)?;
        let document =
            ScannedDocument::read(&decoded.text, FileFormat::from_path(path).unwrap_or(FileFormat::Yaml));
        Ok(Self { name: display_name(path), path: path.to_owned(), hash: xxh3_64(&bytes), document })
    }

    fn fix(&self, findings: &[LintFinding]) -> io::Result<()> {
        let path = fs::canonicalize(&self.path)?;
        let old = read_bytes(&path)?;
        let permissions = fs::metadata(&path)?.permissions();
        if permissions.readonly() {
            return Err(io::Error::other("it is read-only"));
        }
        if xxh3_64(&old) != self.hash {
            return Err(io::Error::other("it has changed since it was read"));
        }
        let edits = findings.iter().filter_map(|finding| finding.fix.as_ref());
        let new =
            FileText::decode(&old).and_then(|decoded| decoded.edited(edits)).map_err(io::Error::other)?;
        // A full disk must not leave half a file, so a copy is written and moved into place.
        let copy = path.with_added_extension("tokenweir-fix");
        let mut file = fs::File::create_new(&copy)?;
        let written = file.set_permissions(permissions).and_then(|()| file.write_all(&new));
        written.and_then(|()| fs::rename(&copy, &path)).inspect_err(|_| _ = fs::remove_file(&copy))
    }
}

/// Returns one result for each path, in the order of `paths`.
fn read_in_parallel(paths: &[PathBuf]) -> Result<Vec<io::Result<InputFile>>, FileSetError> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let chunk_len = paths.len().div_ceil(cores).max(1);
    thread::scope(|scope| {
        let mut workers = Vec::new();
        for chunk in paths.chunks(chunk_len) {
            let work = move || chunk.iter().map(|path| InputFile::read(path)).collect::<Vec<_>>();
            let worker = thread::Builder::new().stack_size(STACK_SIZE).spawn_scoped(scope, work);
            workers.push(worker.map_err(|_| FileSetError::Worker)?);
        }
        let mut results = Vec::new();
        for worker in workers {
            results.extend(worker.join().map_err(|_| FileSetError::Worker)?);
        }
        Ok(results)
    })
}

/// Reads a whole file, unless it is larger than [`MAX_FILE`].
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(io::Error::other(format!("it is over {} MiB", MAX_FILE >> 20)));
    }
    Ok(bytes)
}

/// Returns the path without a leading `./`, with which GitHub would not place an annotation.
fn display_name(path: &Path) -> String {
    let bare = path.strip_prefix(".").ok().filter(|bare| !bare.as_os_str().is_empty());
    bare.unwrap_or(path).display().to_string()
}
