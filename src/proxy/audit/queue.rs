//! What waits for the writer, and what the writer says about itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;

use super::chain::EntryJson;
use super::keyless::KeylessCounter;

/// Beyond this many waiting bytes, which is some 30,000 records, entries are dropped and counted.
const MAX_BACKLOG: usize = 64 << 20;
/// A disk that takes longer to sync counts as failing.
pub const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// The finding about an incident stands for this long, so that an alert on it fires.
const INCIDENT_SHOWN: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct WriteQueue {
    sender: Sender<QueueItem>,
    pub state: Arc<WriterState>,
}

#[derive(Default)]
pub struct WriterState {
    /// The bytes in the queue.
    pub backlog: AtomicUsize,
    /// The number of entries that are queued or written, and neither synced nor lost yet.
    pub unsynced: AtomicU64,
    /// When the writer began its present work on the disk. It is empty while the writer waits for entries.
    pub busy_since: ArcSwapOption<Instant>,
    /// The number of entries that never reached the disk.
    pub lost: AtomicU64,
    /// Why the open segment, which still works, could not be followed by the next.
    pub rotation_error: ArcSwapOption<String>,
    /// Why closed segments are not being compressed or deleted.
    pub upkeep_error: ArcSwapOption<String>,
    /// Why entries are being lost, until a gap line has counted them.
    pub write_error: ArcSwapOption<String>,
    /// What another program last did to the open segment.
    pub alteration: ArcSwapOption<Incident>,
    /// What is wrong with `audit.key`.
    pub key_error: ArcSwapOption<String>,
    /// Whether this run has made its first segment.
    pub has_begun: AtomicBool,
    pub keyless: KeylessCounter,
}

/// Something that is over as soon as it is noticed, and that the operator should still hear of.
pub struct Incident {
    message: String,
    at: Instant,
}

#[derive(Default)]
pub struct QueueItem {
    /// An item without a body only asks for a sync.
    pub body: Option<EntryJson>,
    pub kind: ItemKind,
    /// A callback that is called once the item is synced, and dropped if it never will be.
    pub synced: Option<Box<dyn FnOnce() + Send>>,
}

/// What an item means to the writer, beyond its line.
#[derive(Default)]
pub enum ItemKind {
    #[default]
    Other,
    /// The line of the experiment with this name, which later segments repeat.
    Experiment(String),
    /// Later segments no longer repeat the experiments so far.
    ExperimentsEnd,
    /// A line of the rules in force, which later segments repeat.
    Rules,
    /// Later segments no longer repeat the rules so far.
    RulesEnd,
    /// The line is kept until there is a segment for it.
    Start,
    Stop,
}

impl WriteQueue {
    pub fn new() -> (Self, Receiver<QueueItem>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, state: Arc::default() }, receiver)
    }

    /// Queues an item, or counts it as lost. It never waits.
    pub fn push(&self, item: QueueItem) {
        let size = item.size();
        let entries = item.body.is_some().into();
        self.state.unsynced.fetch_add(entries, Relaxed);
        let is_full = self.state.backlog.fetch_add(size, Relaxed) + size > MAX_BACKLOG;
        let may_be_dropped = size > 0 && matches!(item.kind, ItemKind::Other);
        if is_full && may_be_dropped {
            self.state.count_lost("the disk does not keep up");
        } else if self.sender.send(item).is_err() {
            self.state.count_lost("the writer has ended");
        } else {
            return;
        }
        self.state.backlog.fetch_sub(size, Relaxed);
        self.state.unsynced.fetch_sub(entries, Relaxed);
    }

    /// Queues `body`, blocks until it and all before it are synced, and returns whether they were.
    pub fn sync(&self, body: Option<EntryJson>) -> bool {
        let (done, wait) = mpsc::channel();
        let synced = Box::new(move || done.send(()).unwrap_or_default());
        self.push(QueueItem { body, kind: ItemKind::Other, synced: Some(synced) });
        wait.recv_timeout(SYNC_TIMEOUT).is_ok()
    }
}

impl WriterState {
    /// Returns why entries do not reach the disk. A writer that hangs in a system call cannot say so itself.
    pub fn failure(&self) -> Option<Arc<String>> {
        self.write_error.load_full().or_else(|| {
            let hangs = self.busy_since.load().as_ref().is_some_and(|since| since.elapsed() > SYNC_TIMEOUT);
            hangs
                .then(|| Arc::new(format!("the disk has not answered for over {} s", SYNC_TIMEOUT.as_secs())))
        })
    }

    fn count_lost(&self, why: &str) {
        if self.write_error.load().is_none() {
            self.write_error.store(Some(Arc::new(why.to_owned())));
        }
        self.lost.fetch_add(1, Relaxed);
    }
}

impl Incident {
    pub fn new(message: String) -> Self {
        Self { message, at: Instant::now() }
    }

    /// Returns the message, unless the incident is long past.
    pub fn recent(&self) -> Option<String> {
        (self.at.elapsed() < INCIDENT_SHOWN).then(|| self.message.clone())
    }
}

impl QueueItem {
    pub fn size(&self) -> usize {
        self.body.as_ref().map_or(0, EntryJson::size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_writer_bounds_memory_and_counts_what_is_dropped() {
        let (queue, receiver) = WriteQueue::new();
        let body = EntryJson::new(&serde_json::json!({"text": "x".repeat(1 << 20)}));
        for _ in 0..100 {
            queue.push(QueueItem { body: Some(body.clone()), ..QueueItem::default() });
        }
        let kept: Vec<_> = receiver.try_iter().map(|item| item.size()).collect();
        assert!(kept.iter().sum::<usize>() <= MAX_BACKLOG && !kept.is_empty());
        assert_eq!(queue.state.lost.load(Relaxed), 100 - kept.len() as u64);
        assert_eq!(queue.state.unsynced.load(Relaxed), kept.len() as u64);
        assert!(queue.state.write_error.load().is_some());
    }
}
