//! Captured requests and replies. Each exchange is a file of its own outside the log, which holds only
//! its digest, so any of them can be erased.

mod expiry;

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::chain::{EntryJson, InternalEntry};
use super::error::{IoContext, is_lack_of_room};
use super::key;
use super::log::Shortfall;
use super::queue::{QueueItem, SYNC_TIMEOUT, WriteQueue};
use crate::core::config;
use crate::core::record::Time;

/// Beyond this many waiting bytes, exchanges are not captured.
const MAX_BACKLOG: usize = 64 << 20;
/// Old files are deleted this often. The folder is measured again then, because erasure and other replicas change its size.
const MEASURE_EVERY: Duration = Duration::from_secs(60);
/// A file takes up whole disk blocks of this size.
const BLOCK_SIZE: u64 = 4096;

/// The handle of the thread that writes captured exchanges.
#[derive(Clone)]
pub struct ContentStore {
    sender: mpsc::Sender<ContentJob>,
    max_body: usize,
    state: Arc<StoreState>,
}

#[derive(Default)]
struct StoreState {
    /// The bytes that wait for the thread.
    backlog: AtomicUsize,
    /// The number of exchanges that were not captured.
    missed: AtomicU64,
    /// Why the last exchange was not captured.
    error: ArcSwapOption<String>,
}

/// An exchange that is being captured.
pub struct Capture {
    store: ContentStore,
    request: CapturedBody,
    edits: Map<String, Value>,
    reply: CapturedBody,
}

#[derive(Default)]
struct CapturedBody {
    bytes: Vec<u8>,
    truncated: bool,
}

struct CapturedExchange {
    id: String,
    time: Time,
    request: CapturedBody,
    edits: Map<String, Value>,
    reply: CapturedBody,
}

enum ContentJob {
    Write(CapturedExchange),
    /// The sender is dropped once all earlier jobs are done.
    Flush(mpsc::Sender<()>),
}

struct ContentFolder {
    config: config::Content,
    key: blake3::Hash,
    size: u64,
    measured_at: Instant,
    /// Why old exchanges could not be deleted at the last try.
    expiry_error: Option<Arc<String>>,
}

impl ContentStore {
    pub fn start(config: &config::Content, key: blake3::Hash, queue: WriteQueue) -> io::Result<Self> {
        let made = create_private_dir(&config.dir)
            .with_context(|| format!("cannot make the content folder {}", config.dir.display()));
        let (sender, jobs) = mpsc::channel();
        let store = Self { sender, max_body: config.max_body as usize, state: Arc::default() };
        let state = store.state.clone();
        match made {
            // Each exchange tries to make the folder again.
            Err(error) if is_lack_of_room(&error) => state.error.store(Some(Arc::new(error.to_string()))),
            made => made?,
        }
        let config = config.clone();
        thread::Builder::new().name("audit-content".into()).spawn(move || {
            let folder =
                ContentFolder { size: 0, measured_at: Instant::now(), expiry_error: None, config, key };
            folder.run(jobs, &state, &queue);
        })?;
        Ok(store)
    }

    /// `reserve` is asked for the memory of the bytes to keep. If it refuses, the body is cut there.
    pub fn capture(&self, request: &[u8], reserve: impl FnOnce(usize) -> bool) -> Capture {
        let mut capture = Capture {
            store: self.clone(),
            request: CapturedBody::default(),
            edits: Map::new(),
            reply: CapturedBody::default(),
        };
        capture.request.extend(request, self.max_body, reserve);
        capture
    }

    pub fn shortfall(&self) -> Shortfall {
        Shortfall { count: self.state.missed.load(Relaxed), why: self.state.error.load_full() }
    }

    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        self.sender.send(ContentJob::Flush(done)).ok();
        wait.recv_timeout(SYNC_TIMEOUT).ok();
    }
}

impl StoreState {
    fn count_missed(&self, why: String) {
        self.error.store(Some(Arc::new(why)));
        self.missed.fetch_add(1, Relaxed);
    }
}

impl Capture {
    /// Sets the gateway's changes to the body. Where they cannot be kept, the request counts as cut.
    pub fn set_edits(&mut self, edits: Map<String, Value>, reserve: impl FnOnce(usize) -> bool) {
        let size = edits_size(&edits);
        let fits = size <= self.store.max_body && reserve(size);
        self.request.truncated |= !fits;
        self.edits = if fits { edits } else { Map::new() };
    }

    /// Appends the next bytes of the reply. `reserve` is as for [`ContentStore::capture`].
    pub fn reply(&mut self, bytes: &[u8], reserve: impl FnOnce(usize) -> bool) {
        self.reply.extend(bytes, self.store.max_body, reserve);
    }

    /// Queues the exchange for writing. It never waits.
    pub fn keep(self, id: &str, time: Time) {
        let Self { store, request, edits, reply } = self;
        if store.state.backlog.load(Relaxed) >= MAX_BACKLOG {
            store.state.count_missed("the disk does not keep up".into());
            return;
        }
        let exchange = CapturedExchange { id: id.to_owned(), time, request, edits, reply };
        store.state.backlog.fetch_add(exchange.backlog_size(), Relaxed);
        store.sender.send(ContentJob::Write(exchange)).ok();
    }
}

impl CapturedBody {
    fn extend(&mut self, bytes: &[u8], limit: usize, reserve: impl FnOnce(usize) -> bool) {
        let kept = &bytes[..bytes.len().min(limit - self.bytes.len())];
        // What is kept must stay a prefix of the body.
        if self.truncated || !reserve(kept.len()) {
            self.truncated = true;
            return;
        }
        self.bytes.extend(kept);
        self.truncated = kept.len() < bytes.len();
    }
}

impl CapturedExchange {
    /// An empty exchange counts as one block, so that their number is bounded too.
    fn backlog_size(&self) -> usize {
        self.request.bytes.len() + edits_size(&self.edits) + self.reply.bytes.len() + BLOCK_SIZE as usize
    }
}

impl ContentFolder {
    fn run(mut self, jobs: mpsc::Receiver<ContentJob>, state: &StoreState, queue: &WriteQueue) {
        self.keep_up(state);
        loop {
            let job = jobs.recv_timeout(MEASURE_EVERY.saturating_sub(self.measured_at.elapsed()));
            if self.measured_at.elapsed() >= MEASURE_EVERY {
                self.keep_up(state);
            }
            match job {
                Ok(ContentJob::Write(exchange)) => {
                    let written = self.write(&exchange);
                    state.backlog.fetch_sub(exchange.backlog_size(), Relaxed);
                    match written {
                        Ok(body) => {
                            state.error.store(self.expiry_error.clone());
                            queue.push(QueueItem { body: Some(body), ..QueueItem::default() });
                        }
                        Err(error) => state.count_missed(format!("{}: {error}", self.config.dir.display())),
                    }
                }
                Ok(ContentJob::Flush(done)) => drop(done),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn keep_up(&mut self, state: &StoreState) {
        let config::Content { dir, retain, .. } = &self.config;
        let error = retain.and_then(|retain| expiry::delete_older(dir, retain).err());
        let error = error
            .map(|error| Arc::new(format!("old content in {} cannot be deleted: {error}", dir.display())));
        if error.is_some() || self.expiry_error.is_some() {
            state.error.store(error.clone());
        }
        self.expiry_error = error;
        self.size = disk_usage(dir);
        self.measured_at = Instant::now();
    }

    /// Writes the exchange's file, and returns the log's line about it.
    fn write(&mut self, exchange: &CapturedExchange) -> io::Result<EntryJson> {
        let CapturedExchange { id, time, request, edits, reply } = exchange;
        let text = json!({
            "id": id,
            "time": time,
            "request": String::from_utf8_lossy(&request.bytes),
            "request_cut": request.truncated,
            "edits": edits,
            "reply": String::from_utf8_lossy(&reply.bytes),
            "reply_cut": reply.truncated,
        });
        let text = format!("{text}\n");
        let new_size = self.size + (text.len() as u64).next_multiple_of(BLOCK_SIZE);
        if new_size > self.config.max_total {
            return Err(io::Error::other("it has reached max_total; erase some of it, or raise that"));
        }
        let file = content_file(id, time.0);
        let path = self.config.dir.join(&file);
        path.parent().map(create_private_dir).transpose()?;
        let mut target = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
        target.write_all(text.as_bytes()).inspect_err(|_| drop(fs::remove_file(&path)))?;
        self.size = new_size;
        let digest = key::digest(&self.key, text.as_bytes());
        Ok(EntryJson::new(&InternalEntry::Content { time: Time(Timestamp::now()), id, file: &file, digest }))
    }
}

/// Returns the path of a request's file within the content folder.
pub fn content_file(id: &str, arrived: Timestamp) -> String {
    format!("{}/{id}.json", arrived.strftime("%Y-%m-%d"))
}

fn edits_size(edits: &Map<String, Value>) -> usize {
    edits.iter().map(|(path, json)| path.len() + json.as_str().map_or(0, str::len)).sum()
}

fn create_private_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

fn disk_usage(dir: &Path) -> u64 {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let files = entries(dir).flat_map(|day| entries(&day.path()));
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len().next_multiple_of(BLOCK_SIZE)).sum()
}
