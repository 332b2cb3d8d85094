//! Appends entries to this process's file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, atomic::AtomicU64, atomic::Ordering};
use std::thread;

use serde::Serialize;

use super::key;
use crate::config;
use crate::record::Entry;

/// Beyond this many waiting entries, new ones are dropped and counted.
const QUEUE: usize = 65_536;
const BATCH: usize = 1024;
pub const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct Log {
    queue: SyncSender<Message>,
    key: blake3::Hash,
    lost: Arc<AtomicU64>,
}

enum Message {
    Entry(Entry),
    Flush(SyncSender<()>),
}

#[derive(Serialize)]
struct Line<'a> {
    v: u32,
    instance: &'a str,
    seq: u64,
    #[serde(flatten)]
    entry: &'a Entry,
}

impl Log {
    pub fn open(config: &config::Audit) -> io::Result<Self> {
        let named = |error: io::Error| {
            io::Error::other(format!("cannot write to the audit folder {}: {error}", config.dir.display()))
        };
        fs::create_dir_all(&config.dir).map_err(named)?;
        let key = config.key.map_or_else(|| key::kept_in(&config.dir), Ok).map_err(named)?;
        let instance = ulid::Ulid::generate().to_string();
        let file = File::create_new(config.dir.join(format!("{instance}.jsonl"))).map_err(named)?;
        let (queue, waiting) = mpsc::sync_channel(QUEUE);
        let log = Self { queue, key, lost: Arc::default() };
        let lost = log.lost.clone();
        thread::Builder::new()
            .name("audit".into())
            .spawn(move || append(file, &instance, &waiting, &lost))?;
        Ok(log)
    }

    /// Stands for `bytes` in the log, without revealing them.
    pub fn digest(&self, bytes: &[u8]) -> String {
        key::digest(&self.key, bytes)
    }

    /// Never waits.
    pub fn write(&self, entry: Entry) {
        if self.queue.try_send(Message::Entry(entry)).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Entries that did not reach the file.
    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    /// Returns once all that was written is on disk.
    pub fn flush(&self) {
        let (done, wait) = mpsc::sync_channel(1);
        if self.queue.send(Message::Flush(done)).is_ok() {
            wait.recv().ok();
        }
    }
}

fn append(mut file: File, instance: &str, waiting: &Receiver<Message>, lost: &AtomicU64) {
    let (mut seq, mut text) = (0, Vec::new());
    while let Ok(first) = waiting.recv() {
        let (before, mut flushes) = (seq, Vec::new());
        for message in [first].into_iter().chain(waiting.try_iter().take(BATCH)) {
            match message {
                Message::Entry(entry) => {
                    seq += 1;
                    serde_json::to_writer(&mut text, &Line { v: FORMAT, instance, seq, entry: &entry }).ok();
                    text.push(b'\n');
                }
                Message::Flush(done) => flushes.push(done),
            }
        }
        let written =
            file.write_all(&text).and_then(|()| if flushes.is_empty() { Ok(()) } else { file.sync_data() });
        text.clear();
        if written.is_err() {
            lost.fetch_add(seq - before, Ordering::Relaxed);
            // Ends a line that was cut short.
            text.push(b'\n');
        }
        flushes.iter().for_each(|done| done.send(()).unwrap_or_default());
    }
}
