//! What waits for the writer, and what the writer says about itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use arc_swap::ArcSwapOption;

use super::chain::Body;

/// Some 30,000 records. Beyond this many waiting bytes, entries are dropped and counted.
const MAX_WAITING: usize = 64 << 20;
/// A disk that takes longer to sync counts as failing.
pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Queue {
    sender: Sender<Item>,
    pub state: Arc<State>,
}

#[derive(Default)]
pub struct State {
    pub waiting: AtomicUsize,
    /// Entries that never reached the disk.
    pub lost: AtomicU64,
    /// Why the open segment, which still works, could not be followed by the next.
    pub unrotated: ArcSwapOption<String>,
    /// Why closed segments are not being compressed or deleted.
    pub unkept: ArcSwapOption<String>,
    /// Why entries are being lost, until a gap line has counted them.
    pub trouble: ArcSwapOption<String>,
}

#[derive(Default)]
pub struct Item {
    /// `None` only asks for a sync.
    pub body: Option<Body>,
    pub kind: Kind,
    /// Called once the item is synced, and dropped if it never will be.
    pub synced: Option<Box<dyn FnOnce() + Send>>,
}

#[derive(Default)]
pub enum Kind {
    #[default]
    Other,
    Experiment(String),
    ExperimentsEnd,
    Stop,
}

impl Queue {
    pub fn new() -> (Self, Receiver<Item>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, state: Arc::default() }, receiver)
    }

    /// Never waits.
    pub fn push(&self, item: Item) {
        let (state, size) = (&self.state, item.size());
        let full = state.waiting.fetch_add(size, Relaxed) + size > MAX_WAITING;
        if full && size > 0 && matches!(item.kind, Kind::Other) {
            state.lose("the disk does not keep up");
        } else if self.sender.send(item).is_err() {
            state.lose("the writer has ended");
        } else {
            return;
        }
        state.waiting.fetch_sub(size, Relaxed);
    }

    /// Whether `body` and the sync after it went well. It blocks.
    pub fn sync(&self, body: Option<Body>) -> bool {
        let (done, wait) = mpsc::channel();
        let synced = Box::new(move || done.send(()).unwrap_or_default());
        self.push(Item { body, kind: Kind::Other, synced: Some(synced) });
        wait.recv_timeout(PATIENCE).is_ok()
    }
}

impl State {
    fn lose(&self, why: &str) {
        if self.trouble.load().is_none() {
            self.trouble.store(Some(Arc::new(why.to_owned())));
        }
        self.lost.fetch_add(1, Relaxed);
    }
}

impl Item {
    pub fn size(&self) -> usize {
        self.body.as_ref().map_or(0, Body::size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_writer_bounds_memory_and_counts_what_is_dropped() {
        let (queue, receiver) = Queue::new();
        let body = Body::of(&serde_json::json!({"text": "x".repeat(1 << 20)}));
        (0..100).for_each(|_| queue.push(Item { body: Some(body.clone()), ..Item::default() }));
        let kept: Vec<_> = receiver.try_iter().map(|item| item.size()).collect();
        assert!(kept.iter().sum::<usize>() <= MAX_WAITING && !kept.is_empty());
        assert_eq!(queue.state.lost.load(Relaxed), 100 - kept.len() as u64);
        assert!(queue.state.trouble.load().is_some());
    }
}
