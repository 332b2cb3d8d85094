//! The handle through which the rest of the gateway writes.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::{fs, io, thread};

use tokio::sync::oneshot;
use ulid::Ulid;

use super::chain::{ChainKey, EntryJson, HashChain};
use super::content::{Capture, ContentStore};
use super::error::IoContext;
use super::queue::{ItemKind, QueueItem, SYNC_TIMEOUT, WriteQueue};
use super::sink::LogSink;
use super::writer::LogWriter;
use super::{key, otlp, recovery, retention};
use crate::core::config;
use crate::core::record::{LogEntry, RequestRecord};
use crate::proxy::net::HttpClient;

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
    sinks: Vec<LogSink>,
    /// The one among `sinks` that goes to a collector.
    export: Option<LogSink>,
    content: Option<ContentStore>,
}

/// A future that resolves to whether an entry is on disk.
pub type Receipt = Pin<Box<dyn Future<Output = bool> + Send + Sync>>;

impl AuditLog {
    /// Recovers what ended processes left in the folder, makes the first segment and starts the threads.
    /// `client` reaches the collector, if there is one.
    pub fn open(config: &config::Audit, client: &HttpClient) -> io::Result<Self> {
        let context = || format!("cannot write to the audit folder {}", config.dir.display());
        fs::create_dir_all(&config.dir).with_context(context)?;
        let key = match config.key {
            Some(key) => key,
            None => key::load_or_create(&config.dir).with_context(context)?,
        };
        let instance = Ulid::generate();
        let (queue, items) = WriteQueue::new();
        let content = match &config.content {
            Some(content) => Some(ContentStore::start(content, key, queue.clone())?),
            None => None,
        };
        let export = match &config.otlp {
            Some(url) => Some(otlp::start(url, client.clone(), instance.to_string())?),
            None => None,
        };
        let mut sinks = Vec::new();
        if config.stdout {
            sinks.push(LogSink::to_stdout()?);
        }
        sinks.extend(export.clone());

        let recovered = recovery::recover_segments(&config.dir).with_context(context)?;
        let chain = HashChain::new(ChainKey::derive(&key), instance.to_string());
        let (close, closed) = mpsc::channel();
        let writer =
            LogWriter::start(config.clone(), chain, recovered, queue.state.clone(), close, sinks.clone())
                .with_context(context)?;
        thread::Builder::new().name("audit".into()).spawn(move || writer.run(&items))?;
        let log =
            Self { instance, queue: queue.clone(), key, required: config.required, sinks, export, content };
        let config = config.clone();
        thread::Builder::new()
            .name("audit-retention".into())
            .spawn(move || retention::run(&config, &closed, &queue))?;
        Ok(log)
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
            sinks: Vec::new(),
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
        self.required && self.queue.state.write_error.load().is_some()
    }

    /// Returns the number of entries that did not reach the disk.
    pub fn lost(&self) -> u64 {
        self.queue.state.lost.load(Relaxed)
    }

    /// Returns why entries are being lost.
    pub fn write_error(&self) -> Option<Arc<String>> {
        self.queue.state.write_error.load_full()
    }

    /// Returns why the open segment grows past its size or age.
    pub fn rotation_error(&self) -> Option<Arc<String>> {
        self.queue.state.rotation_error.load_full()
    }

    /// Returns why closed segments are not being compressed or deleted.
    pub fn upkeep_error(&self) -> Option<Arc<String>> {
        self.queue.state.upkeep_error.load_full()
    }

    /// Returns the number of lines that the collector will never get, and why the last ones did not arrive.
    pub fn unexported(&self) -> (u64, Option<Arc<String>>) {
        let state = self.export.as_ref().map(|export| &export.state);
        state.map(|state| (state.missed.load(Relaxed), state.error.load_full())).unwrap_or_default()
    }

    /// Returns whether lines still wait for the collector.
    pub fn is_exporting(&self) -> bool {
        self.export.as_ref().is_some_and(LogSink::is_behind)
    }

    /// Returns why content is not being captured.
    pub fn content_error(&self) -> Option<Arc<String>> {
        self.content.as_ref()?.error()
    }

    /// Returns once all that was written is on disk, or the disk has failed.
    pub fn flush(&self) {
        if let Some(content) = &self.content {
            content.flush();
        }
        self.queue.sync(None);
        for sink in &self.sinks {
            sink.flush();
        }
    }
}

fn queue_item(entry: LogEntry) -> QueueItem {
    let body = Some(EntryJson::new(&entry));
    let kind = match entry {
        LogEntry::Experiment { name, .. } => ItemKind::Experiment(name),
        LogEntry::Stop { .. } => ItemKind::Stop,
        _ => ItemKind::Other,
    };
    QueueItem { body, kind, synced: None }
}

#[cfg(test)]
mod tests;
