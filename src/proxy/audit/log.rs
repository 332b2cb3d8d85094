//! The handle through which the rest of the gateway writes.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::{fs, io, thread};

use jiff::Timestamp;
use tokio::sync::oneshot;
use ulid::Ulid;

use super::chain::{ChainKey, EntryJson, HashChain};
use super::content::{Capture, ContentStore};
use super::error::{IoContext, is_lack_of_room};
use super::key_file::KeyFile;
use super::queue::{ItemKind, QueueItem, SYNC_TIMEOUT, WriteQueue};
use super::retention::{HeldSegments, Retention};
use super::sink::LogSink;
use super::upkeep::Upkeep;
use super::writer::LogWriter;
use super::{key, otlp, recovery, stdout};
use crate::core::config;
use crate::core::record::{LogEntry, RequestRecord, Time};
use crate::proxy::net::HttpClient;
use crate::proxy::otel::Collector;

/// The writing end of the audit log. Clones share one log.
///
/// No method waits for the disk, except `open` and `flush`. An entry goes into a bounded queue, from which one thread
/// numbers, chains, writes and syncs it. An entry that cannot be queued or written is counted as lost, and a later `gap`
/// line says so. Where the log is `required`, [`Self::write_for_reply`] returns a receipt to wait for.
#[derive(Clone)]
pub struct AuditLog {
    /// The id of this run of the gateway.
    pub instance: Ulid,
    queue: WriteQueue,
    key: blake3::Hash,
    required: bool,
    stdout: Option<LogSink>,
    export: Option<LogSink>,
    content: Option<ContentStore>,
}

/// What the log, one of its copies or the captured content lacks.
#[derive(Default)]
pub struct Shortfall {
    /// The number of lines or exchanges since the start.
    pub count: u64,
    /// The cause, while it lasts.
    pub why: Option<Arc<String>>,
}

/// A future that resolves to whether an entry is on disk.
pub type Receipt = Pin<Box<dyn Future<Output = bool> + Send + Sync>>;

impl AuditLog {
    /// Recovers what ended processes left in the folder, makes the first segment and starts the threads.
    /// `export` is a collector that gets a copy, with the client that reaches it.
    ///
    /// On a full disk it applies retention first. If that makes no room, a log that is not `required` opens as failing.
    pub fn open(config: &config::Audit, export: Option<(Collector, HttpClient)>) -> io::Result<Self> {
        let context = || format!("cannot write to the audit folder {}", config.dir.display());
        let recovered = match fs::create_dir_all(&config.dir) {
            Ok(()) => recovery::recover_segments(&config.dir).with_context(context)?,
            Err(error) if is_lack_of_room(&error) => Vec::new(),
            Err(error) => return Err(error).with_context(context),
        };
        let (key, key_file) = match config.key {
            Some(key) => (key, None),
            None => KeyFile::open(&config.dir).map(|file| (file.key, Some(file))).with_context(context)?,
        };
        let instance = Ulid::generate();
        let (queue, items) = WriteQueue::new();
        let content = match &config.content {
            Some(content) => Some(ContentStore::start(content, key, queue.clone())?),
            None => None,
        };
        let export = match export {
            Some((collector, client)) => Some(otlp::start(collector, client, instance.to_string())?),
            None => None,
        };
        let stdout = config.stdout.then(stdout::start).transpose()?;
        let sinks = stdout.iter().chain(&export).cloned().collect();

        let chain = HashChain::new(ChainKey::derive(&key), instance.to_string());
        let (close, closed) = mpsc::channel();
        let state = queue.state.clone();
        let mut writer =
            LogWriter::new(config.clone(), chain, key_file, &recovered, state.clone(), close, sinks);
        let mut upkeep = Upkeep {
            retention: Retention::new(config.clone(), instance.to_string(), queue.clone()),
            held: HeldSegments {
                recovered: recovered.into_iter().map(|recovered| recovered.segment).collect(),
                failed: Vec::new(),
            },
        };
        let mut begun = writer.begin();
        if begun.as_ref().is_err_and(is_lack_of_room) {
            // If this fails, the upkeep thread will try again and say why.
            upkeep.sweep().ok();
            begun = writer.begin();
        }
        if config.required || !begun.as_ref().is_err_and(is_lack_of_room) {
            begun.with_context(context)?;
        }
        thread::Builder::new().name("audit".into()).spawn(move || writer.run(&items))?;
        thread::Builder::new().name("audit-retention".into()).spawn(move || upkeep.run(&closed, &state))?;
        Ok(Self { instance, queue, key, required: config.required, stdout, export, content })
    }

    /// Returns the keyed digest that stands for `bytes` in the log without revealing them.
    pub fn digest(&self, bytes: &[u8]) -> String {
        key::digest(&self.key, bytes)
    }

    /// Queues an entry. It never waits.
    pub fn write(&self, entry: LogEntry) {
        self.queue.push(queue_item(entry));
    }

    /// Ends the running experiments. Later segments repeat only those that are written after this.
    pub fn end_experiments(&self) {
        self.queue.push(QueueItem { kind: ItemKind::ExperimentsEnd, ..QueueItem::default() });
    }

    /// Writes the rules that are in force from now on, which later segments repeat.
    pub fn write_rules(&self, config: &config::Config) {
        self.queue.push(QueueItem { kind: ItemKind::RulesEnd, ..QueueItem::default() });
        let time = Time(Timestamp::now());
        for values in config.rules_for_log() {
            self.write(LogEntry::Rules { time, config: config.digest.clone(), values });
        }
    }

    /// Queues a request's record. Where the log is `required`, a reply must not end before the receipt resolves.
    pub fn write_for_reply(&self, record: &RequestRecord) -> Option<Receipt> {
        let item = QueueItem { body: Some(EntryJson::new(record)), ..QueueItem::default() };
        if !self.required {
            self.queue.push(item);
            return None;
        }
        let (done, synced) = oneshot::channel();
        self.queue
            .push(QueueItem { synced: Some(Box::new(move || done.send(()).unwrap_or_default())), ..item });
        Some(Box::pin(async { matches!(tokio::time::timeout(SYNC_TIMEOUT, synced).await, Ok(Ok(()))) }))
    }

    /// Counts a request without a valid key in the next `keyless` line, in place of its record.
    pub fn count_keyless(&self, record: &RequestRecord) {
        self.queue.state.keyless.count(record.time, record.status);
    }

    /// Returns a log without files or threads, and a function that takes the entries written so far.
    #[cfg(test)]
    pub fn in_memory() -> (Self, impl Fn() -> Vec<serde_json::Value>) {
        let (queue, items) = WriteQueue::new();
        let key = blake3::hash(b"in memory");
        let log = Self {
            instance: Ulid::nil(),
            queue,
            key,
            required: false,
            stdout: None,
            export: None,
            content: None,
        };
        (log, move || items.try_iter().filter_map(|item| Some(item.body?.to_value())).collect())
    }

    /// Starts to capture an exchange. Returns `None` unless content is captured.
    pub fn capture(&self, request: &[u8], reserve: impl FnOnce(usize) -> bool) -> Option<Capture> {
        self.content.as_ref().map(|store| store.capture(request, reserve))
    }

    pub fn is_required(&self) -> bool {
        self.required
    }

    /// Returns whether the log is `required` and failing, so that no request may run.
    pub fn bars_service(&self) -> bool {
        self.required && self.queue.state.failure().is_some()
    }

    /// Returns the entries that are not on disk.
    pub fn lost(&self) -> Shortfall {
        let state = &self.queue.state;
        Shortfall { why: state.failure(), count: state.lost.load(Relaxed) }
    }

    /// Returns what another program has lately done to the open segment.
    pub fn alteration(&self) -> Option<String> {
        self.queue.state.alteration.load().as_ref()?.recent()
    }

    /// Returns what is wrong with `audit.key`.
    pub fn key_error(&self) -> Option<Arc<String>> {
        self.queue.state.key_error.load_full()
    }

    /// Returns why the open segment grows past its size or age.
    pub fn rotation_error(&self) -> Option<Arc<String>> {
        self.queue.state.rotation_error.load_full()
    }

    /// Returns why closed segments are not being compressed or deleted.
    pub fn upkeep_error(&self) -> Option<Arc<String>> {
        self.queue.state.upkeep_error.load_full()
    }

    /// Returns the lines that the collector will never get.
    pub fn unexported(&self) -> Shortfall {
        self.export.as_ref().map(Shortfall::of_copy).unwrap_or_default()
    }

    /// Returns the lines that standard output will never get.
    pub fn unprinted(&self) -> Shortfall {
        self.stdout.as_ref().map(Shortfall::of_copy).unwrap_or_default()
    }

    /// Returns the exchanges that were not captured.
    pub fn uncaptured(&self) -> Shortfall {
        self.content.as_ref().map(ContentStore::shortfall).unwrap_or_default()
    }

    /// Returns the names of the copies that lack the last lines, because these still wait or were not taken.
    pub fn copies_behind(&self) -> impl Iterator<Item = &'static str> {
        [("the collector", &self.export), ("standard output", &self.stdout)]
            .into_iter()
            .filter(|(_, sink)| sink.as_ref().is_some_and(|sink| sink.is_behind() || sink.error().is_some()))
            .map(|(name, _)| name)
    }

    /// Waits until all that was written is on disk, or the disk has failed or hangs.
    /// Returns the number of entries that then still wait for it, which [`Self::lost`] does not count.
    pub fn flush(&self) -> u64 {
        if let Some(content) = &self.content {
            content.flush();
        }
        let unsynced = if self.queue.sync(None) { 0 } else { self.queue.state.unsynced.load(Relaxed) };
        for sink in self.stdout.iter().chain(&self.export) {
            sink.flush();
        }
        unsynced
    }
}

impl Shortfall {
    fn of_copy(sink: &LogSink) -> Self {
        Self { count: sink.state.missed.load(Relaxed), why: sink.error() }
    }
}

fn queue_item(entry: LogEntry) -> QueueItem {
    let body = Some(EntryJson::new(&entry));
    let kind = match entry {
        LogEntry::Experiment { name, .. } => ItemKind::Experiment(name),
        LogEntry::Rules { .. } => ItemKind::Rules,
        LogEntry::Start { .. } => ItemKind::Start,
        LogEntry::Stop { .. } => ItemKind::Stop,
        _ => ItemKind::Other,
    };
    QueueItem { body, kind, synced: None }
}

#[cfg(test)]
mod tests;
