//! Captured requests and replies. Each exchange is a file of its own outside the log, which holds only
//! its digest, so any of them can be erased.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use jiff::Timestamp;
use serde_json::json;

use super::chain::{Body, Note};
use super::key;
use super::queue::{Item, PATIENCE, Queue};
use crate::core::config;
use crate::core::record::Time;

/// Beyond this many waiting bytes, exchanges are not captured.
const MAX_WAITING: usize = 64 << 20;
/// Erasure and other replicas change the folder's size behind our back.
const MEASURE_EVERY: Duration = Duration::from_secs(60);
/// Files take whole blocks.
const BLOCK: u64 = 4096;

#[derive(Clone)]
pub struct Store {
    sender: mpsc::Sender<Job>,
    max_body: usize,
    waiting: Arc<AtomicUsize>,
    /// Why the last exchange was not captured.
    pub trouble: Arc<ArcSwapOption<String>>,
}

/// One exchange, as it passes.
pub struct Capture {
    store: Store,
    request: Kept,
    reply: Kept,
}

#[derive(Default)]
struct Kept {
    bytes: Vec<u8>,
    cut: bool,
}

enum Job {
    Keep { id: String, time: Time, request: Kept, reply: Kept },
    Flush(mpsc::Sender<()>),
}

struct Folder {
    config: config::Content,
    size: u64,
    measured: Instant,
}

impl Store {
    pub fn start(config: &config::Content, key: blake3::Hash, queue: Queue) -> io::Result<Self> {
        make(&config.dir).map_err(|error| {
            io::Error::other(format!("cannot make the content folder {}: {error}", config.dir.display()))
        })?;
        let ((sender, jobs), (waiting, trouble)) = (mpsc::channel(), Default::default());
        let store = Self { sender, max_body: config.max_body as usize, waiting, trouble };
        let (waiting, trouble, config) = (store.waiting.clone(), store.trouble.clone(), config.clone());
        thread::Builder::new().name("audit-content".into()).spawn(move || {
            let mut folder = Folder { size: size(&config.dir), measured: Instant::now(), config };
            for job in jobs {
                match job {
                    Job::Keep { id, time, request, reply } => {
                        let kept = folder.keep(&id, time, &request, &reply, &key);
                        waiting.fetch_sub(request.bytes.len() + reply.bytes.len() + BLOCK as usize, Relaxed);
                        let named = |error| Arc::new(format!("{}: {error}", folder.config.dir.display()));
                        trouble.store(kept.as_ref().err().map(named));
                        kept.into_iter()
                            .for_each(|body| queue.push(Item { body: Some(body), ..Item::default() }));
                    }
                    Job::Flush(done) => drop(done),
                }
            }
        })?;
        Ok(store)
    }

    pub fn capture(&self, request: &[u8]) -> Capture {
        let mut capture = Capture { store: self.clone(), request: Kept::default(), reply: Kept::default() };
        capture.request.extend(request, self.max_body);
        capture
    }

    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        self.sender.send(Job::Flush(done)).ok();
        wait.recv_timeout(PATIENCE).ok();
    }
}

impl Capture {
    pub fn reply(&mut self, bytes: &[u8]) {
        self.reply.extend(bytes, self.store.max_body);
    }

    /// Never waits.
    pub fn keep(self, id: &str, time: Time) {
        let Self { store, request, reply } = self;
        if store.waiting.load(Relaxed) >= MAX_WAITING {
            return store.trouble.store(Some(Arc::new("the disk does not keep up".into())));
        }
        store.waiting.fetch_add(request.bytes.len() + reply.bytes.len() + BLOCK as usize, Relaxed);
        store.sender.send(Job::Keep { id: id.to_owned(), time, request, reply }).ok();
    }
}

impl Kept {
    fn extend(&mut self, bytes: &[u8], limit: usize) {
        let room = limit - self.bytes.len();
        self.bytes.extend(&bytes[..bytes.len().min(room)]);
        self.cut |= bytes.len() > room;
    }
}

impl Folder {
    /// Returns the log's line about the file.
    fn keep(
        &mut self,
        id: &str,
        time: Time,
        request: &Kept,
        reply: &Kept,
        key: &blake3::Hash,
    ) -> io::Result<Body> {
        let text = json!({
            "id": id,
            "time": time,
            "request": String::from_utf8_lossy(&request.bytes),
            "request_cut": request.cut,
            "reply": String::from_utf8_lossy(&reply.bytes),
            "reply_cut": reply.cut,
        });
        let text = format!("{text}\n");
        if self.measured.elapsed() >= MEASURE_EVERY {
            (self.size, self.measured) = (size(&self.config.dir), Instant::now());
        }
        let grown = self.size + (text.len() as u64).next_multiple_of(BLOCK);
        if grown > self.config.max_total {
            return Err(io::Error::other("it has reached max_total; erase some of it, or raise that"));
        }
        let day = time.0.strftime("%Y-%m-%d").to_string();
        make(&self.config.dir.join(&day))?;
        let file = format!("{day}/{id}.json");
        let path = self.config.dir.join(&file);
        let mut target = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
        target.write_all(text.as_bytes()).inspect_err(|_| drop(fs::remove_file(&path)))?;
        self.size = grown;
        let digest = key::digest(key, text.as_bytes());
        Ok(Body::of(&Note::Content { time: Time(Timestamp::now()), id, file: &file, digest }))
    }
}

fn make(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

fn size(dir: &Path) -> u64 {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let files = entries(dir).flat_map(|day| entries(&day.path()));
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len().next_multiple_of(BLOCK)).sum()
}
