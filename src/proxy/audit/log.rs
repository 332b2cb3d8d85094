//! The handle through which the rest of the gateway writes.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::{fs, io, thread};

use tokio::sync::oneshot;
use ulid::Ulid;

use super::chain::{Body, Chain, ChainKey};
use super::content::{Capture, Store};
use super::echo::Echo;
use super::queue::{Item, Kind, PATIENCE, Queue};
use super::writer::Writer;
use super::{keeper, key, mend, otlp};
use crate::core::config;
use crate::core::record::{LogEntry, RequestRecord};
use crate::proxy::net::HttpClient;

#[derive(Clone)]
pub struct AuditLog {
    /// This run of the gateway.
    pub instance: Ulid,
    queue: Queue,
    key: blake3::Hash,
    required: bool,
    echoes: Vec<Echo>,
    /// The one among them that goes to a collector.
    export: Option<Echo>,
    content: Option<Store>,
}

/// Resolves to whether an entry is on disk.
pub type Receipt = Pin<Box<dyn Future<Output = bool> + Send + Sync>>;

impl AuditLog {
    /// `client` reaches the collector, if there is one.
    pub fn open(config: &config::Audit, client: &HttpClient) -> io::Result<Self> {
        let named = |error: io::Error| {
            io::Error::other(format!("cannot write to the audit folder {}: {error}", config.dir.display()))
        };
        fs::create_dir_all(&config.dir).map_err(named)?;
        let key = config.key.map_or_else(|| key::kept_in(&config.dir), Ok).map_err(named)?;
        let ((queue, items), (close, closed)) = (Queue::new(), mpsc::channel());
        let content =
            config.content.as_ref().map(|content| Store::start(content, key, queue.clone())).transpose()?;
        let instance = Ulid::generate();
        let export = config
            .otlp
            .as_ref()
            .map(|url| otlp::start(url, client.clone(), instance.to_string()))
            .transpose()?;
        let echoes = Vec::from_iter(
            config.stdout.then(Echo::to_stdout).transpose()?.into_iter().chain(export.clone()),
        );
        let left = mend::take_over(&config.dir).map_err(named)?;
        let chain = Chain::new(ChainKey::of(&key), instance.to_string());
        let writer = Writer::start(config.clone(), chain, left, queue.state.clone(), close, echoes.clone())
            .map_err(named)?;
        thread::Builder::new().name("audit".into()).spawn(move || writer.run(&items))?;
        let log =
            Self { instance, queue: queue.clone(), key, required: config.required, echoes, export, content };
        let config = config.clone();
        thread::Builder::new()
            .name("audit-keeper".into())
            .spawn(move || keeper::run(&config, &closed, &queue))?;
        Ok(log)
    }

    /// Stands for `bytes` in the log, without revealing them.
    pub fn digest(&self, bytes: &[u8]) -> String {
        key::digest(&self.key, bytes)
    }

    /// Never waits.
    pub fn write(&self, entry: LogEntry) {
        self.queue.push(item(entry));
    }

    /// Later segments repeat only the experiments that are written after this.
    pub fn end_experiments(&self) {
        self.queue.push(Item { kind: Kind::ExperimentsEnd, ..Item::default() });
    }

    /// As [`Self::write`]. Where the log is `required`, a reply must not end before the receipt.
    pub fn write_for_reply(&self, record: &RequestRecord) -> Option<Receipt> {
        let item = Item { body: Some(Body::of(record)), ..Item::default() };
        if !self.required {
            self.queue.push(item);
            return None;
        }
        let (done, synced) = oneshot::channel();
        self.queue.push(Item { synced: Some(Box::new(move || done.send(()).unwrap_or_default())), ..item });
        Some(Box::pin(async { matches!(tokio::time::timeout(PATIENCE, synced).await, Ok(Ok(()))) }))
    }

    /// `None` unless content is captured.
    pub fn capture(&self, request: &[u8]) -> Option<Capture> {
        self.content.as_ref().map(|store| store.capture(request))
    }

    pub fn is_required(&self) -> bool {
        self.required
    }

    /// Whether it is `required` and failing, so that no request may run.
    pub fn bars_service(&self) -> bool {
        self.required && self.queue.state.trouble.load().is_some()
    }

    /// Entries that did not reach the disk.
    pub fn lost(&self) -> u64 {
        self.queue.state.lost.load(Relaxed)
    }

    /// Why entries are being lost.
    pub fn trouble(&self) -> Option<Arc<String>> {
        self.queue.state.trouble.load_full()
    }

    /// Why its segment grows past its size or age.
    pub fn rotation_trouble(&self) -> Option<Arc<String>> {
        self.queue.state.unrotated.load_full()
    }

    /// Why closed segments are not being compressed or deleted.
    pub fn upkeep_trouble(&self) -> Option<Arc<String>> {
        self.queue.state.unkept.load_full()
    }

    /// The lines that the collector will never get, and why the last ones did not arrive.
    pub fn unexported(&self) -> (u64, Option<Arc<String>>) {
        let state = self.export.as_ref().map(|export| &export.state);
        state.map(|state| (state.missed.load(Relaxed), state.trouble.load_full())).unwrap_or_default()
    }

    /// Whether lines still wait for the collector.
    pub fn is_exporting(&self) -> bool {
        self.export.as_ref().is_some_and(Echo::is_behind)
    }

    /// Why content is not being captured.
    pub fn content_trouble(&self) -> Option<Arc<String>> {
        self.content.as_ref()?.trouble.load_full()
    }

    /// Returns once all that was written is on disk, or the disk has failed.
    pub fn flush(&self) {
        self.content.iter().for_each(Store::flush);
        self.queue.sync(None);
        self.echoes.iter().for_each(Echo::flush);
    }
}

fn item(entry: LogEntry) -> Item {
    let body = Some(Body::of(&entry));
    let kind = match entry {
        LogEntry::Experiment { name, .. } => Kind::Experiment(name),
        LogEntry::Stop { .. } => Kind::Stop,
        _ => Kind::Other,
    };
    Item { body, kind, synced: None }
}

#[cfg(test)]
mod tests;
