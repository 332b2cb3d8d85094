//! The thread that owns this process's chain. It writes and syncs in groups, and after a failure
//! goes back to the last synced line, because what a failed write or sync left on disk is unknown.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::chain::{ChainLink, EntryJson, HashChain, InternalEntry};
use super::queue::{ItemKind, QueueItem, WriterState};
use super::recovery::RecoveredSegment;
use super::segment::{self, PLAIN, SegmentFile};
use super::sink::LogSink;
use crate::core::config;
use crate::core::record::Time;

/// Entries gather for this long between writes. Waking for each would cost more than all else that is done with it.
const WRITE_INTERVAL: Duration = Duration::from_millis(5);
/// A batch is synced at this age. With a write interval before and after, that is half of the 100 ms that a crash may
/// lose. The rest is for the sync itself.
const SYNC_AFTER: Duration = Duration::from_millis(40);
/// The time between attempts to make a segment, and between checks of the segment's age.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const MAX_BATCH: usize = 1 << 20;

pub struct LogWriter {
    config: config::Audit,
    state: Arc<WriterState>,
    /// Hands closed segments to the retention thread.
    closed: Sender<SegmentFile>,
    sinks: Vec<LogSink>,
    open: OpenSegment,
    batch: PendingBatch,
    /// The latest line of each running experiment, which every segment repeats.
    experiments: BTreeMap<String, EntryJson>,
    /// The number of lost entries that gap lines have reported.
    lost_reported: u64,
    /// Whether a write or sync has failed, so that the open segment is of no more use.
    failed: bool,
    next_attempt: Instant,
    stopped: bool,
}

/// The open segment, as far as it is synced.
struct OpenSegment {
    segment: SegmentFile,
    chain: HashChain,
    index: u64,
    size: u64,
    /// When its first entry was synced.
    first_entry: Option<Instant>,
}

/// What came after the last sync.
struct PendingBatch {
    chain: HashChain,
    text: Vec<u8>,
    /// The bytes of `text` that have been written to the file.
    written: usize,
    entries: u64,
    /// The number of lost entries that a gap line in this batch reports.
    gap: u64,
    began: Option<Instant>,
    waiters: Vec<Box<dyn FnOnce() + Send>>,
}

impl LogWriter {
    /// Makes the first segment, which follows the `recovered` ones.
    pub fn start(
        config: config::Audit,
        chain: HashChain,
        recovered: Vec<RecoveredSegment>,
        state: Arc<WriterState>,
        closed: Sender<SegmentFile>,
        sinks: Vec<LogSink>,
    ) -> io::Result<Self> {
        let previous: Vec<_> = recovered.iter().map(|segment| segment.end.clone()).collect();
        let unclean = recovered.iter().filter(|segment| segment.unclean).map(
            |RecoveredSegment { end, torn_bytes, .. }| {
                let time = Time(Timestamp::now());
                EntryJson::new(&InternalEntry::UncleanStop {
                    time,
                    segment: &end.segment,
                    last_seq: end.seq,
                    torn_bytes: *torn_bytes,
                })
            },
        );
        let open = OpenSegment::create(&config, chain, 1, &previous, unclean, &sinks)?;
        for RecoveredSegment { segment, .. } in recovered {
            closed.send(segment).ok();
        }
        Ok(Self {
            batch: PendingBatch::after(&open),
            experiments: BTreeMap::new(),
            lost_reported: 0,
            failed: false,
            next_attempt: Instant::now(),
            stopped: false,
            config,
            state,
            closed,
            sinks,
            open,
        })
    }

    pub fn run(mut self, queue: &Receiver<QueueItem>) {
        loop {
            let wait =
                self.batch.began.map_or(RETRY_INTERVAL, |began| SYNC_AFTER.saturating_sub(began.elapsed()));
            let first = match queue.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) if self.batch.began.is_none() => return,
                received => received.ok(),
            };
            if self.failed {
                self.attempt_new_segment();
            }
            // A segment that is full and cannot be followed must not cost a sync for each entry.
            let room = if self.state.rotation_error.load().is_some() {
                MAX_BATCH
            } else {
                self.config.rotate_size.saturating_sub(self.open.size).min(MAX_BATCH as u64) as usize
            };
            let now = Timestamp::now();
            let mut is_behind = false;
            for item in first.into_iter().chain(queue.try_iter()) {
                self.append(item, now);
                if self.failed || self.batch.text.len() >= room {
                    is_behind = true;
                    break;
                }
            }
            if !self.failed
                && let Err(error) = self.commit(room)
            {
                self.fail(&error);
            }
            // Where the log is required, replies wait for it.
            if !is_behind && !self.config.required {
                std::thread::sleep(WRITE_INTERVAL);
            }
        }
    }

    fn append(&mut self, item: QueueItem, now: Timestamp) {
        self.state.backlog.fetch_sub(item.size(), Relaxed);
        match (item.kind, &item.body) {
            (ItemKind::Experiment(name), Some(body)) => drop(self.experiments.insert(name, body.clone())),
            (ItemKind::ExperimentsEnd, _) => self.experiments.clear(),
            (ItemKind::Stop, _) => {
                // The last chance to count a gap.
                if self.failed {
                    self.next_attempt = Instant::now();
                    self.attempt_new_segment();
                }
                self.stopped = true;
            }
            _ => {}
        }
        if self.failed {
            self.state.lost.fetch_add(item.body.is_some().into(), Relaxed);
            return;
        }
        if let Some(body) = &item.body {
            self.batch.entries += 1;
            self.batch.append(body, now);
        }
        self.batch.waiters.extend(item.synced);
    }

    /// Writes the batch, syncs it if that is due, and rotates the segment if that is due.
    fn commit(&mut self, room: usize) -> io::Result<()> {
        if self.batch.gap == 0
            && let Some((lost, gap)) = self.unreported_gap()
        {
            self.batch.gap = lost;
            self.batch.append(&gap, Timestamp::now());
        }
        let Self { open, batch, .. } = self;
        open.segment.file.write_all_at(&batch.text[batch.written..], open.size + batch.written as u64)?;
        batch.written = batch.text.len();
        let overdue = batch.began.is_some_and(|began| began.elapsed() >= SYNC_AFTER || batch.written >= room);
        if overdue || !batch.waiters.is_empty() {
            open.segment.sync()?;
            open.chain = batch.chain.clone();
            open.size += batch.written as u64;
            open.first_entry = open.first_entry.or(batch.began);
            let PendingBatch { mut text, gap, waiters, .. } =
                std::mem::replace(batch, PendingBatch::after(open));
            for sink in &self.sinks {
                sink.send(&text);
            }
            text.clear();
            self.batch.text = text;
            self.mark_reported(gap);
            for notify in waiters {
                notify();
            }
        }
        let rotation_is_due = self.open.first_entry.is_some_and(|first| {
            first.elapsed() >= self.config.rotate_every || self.open.size >= self.config.rotate_size
        });
        // The next start looks for the stop line in the last segment.
        if rotation_is_due && self.batch.began.is_none() && !self.stopped {
            self.attempt_new_segment();
        }
        Ok(())
    }

    fn fail(&mut self, error: &io::Error) {
        self.state.write_error.store(Some(Arc::new(format!("{}: {error}", self.config.dir.display()))));
        self.state.lost.fetch_add(self.batch.entries, Relaxed);
        self.open.segment.file.set_len(self.open.size).ok();
        self.batch = PendingBatch::after(&self.open);
        self.failed = true;
        self.next_attempt = Instant::now() + RETRY_INTERVAL;
    }

    /// If this fails, an open segment that works stays in use.
    fn attempt_new_segment(&mut self) {
        if Instant::now() < self.next_attempt {
            return;
        }
        let mut rotation_error = None;
        if let Err(error) = self.new_segment() {
            self.next_attempt = Instant::now() + RETRY_INTERVAL;
            // After a failed write, `write_error` already says that entries are being lost.
            if !self.failed {
                rotation_error = Some(Arc::new(format!("{}: {error}", self.config.dir.display())));
            }
        }
        self.state.rotation_error.store(rotation_error);
    }

    fn new_segment(&mut self) -> io::Result<()> {
        let old = &self.open;
        let (lost, gap) = self.unreported_gap().unzip();
        if self.failed {
            old.segment.file.set_len(old.size)?;
        }
        let previous = [old.chain.end.clone()];
        let lines = self.experiments.values().cloned().chain(gap);
        let new = OpenSegment::create(
            &self.config,
            old.chain.clone(),
            old.index + 1,
            &previous,
            lines,
            &self.sinks,
        )?;
        self.batch = PendingBatch::after(&new);
        self.failed = false;
        self.closed.send(std::mem::replace(&mut self.open, new).segment).ok();
        self.mark_reported(lost.unwrap_or(0));
        Ok(())
    }

    /// Returns how many lost entries no line has reported yet, and a line that does.
    fn unreported_gap(&self) -> Option<(u64, EntryJson)> {
        let lost = self.state.lost.load(Relaxed) - self.lost_reported;
        if lost == 0 {
            return None;
        }
        let time = Time(Timestamp::now());
        let since = Time(self.open.chain.end.time);
        let write_error = self.state.write_error.load_full();
        let reason = write_error.as_deref().map_or("the disk does not keep up", String::as_str);
        Some((lost, EntryJson::new(&InternalEntry::Gap { time, since, lost, reason })))
    }

    fn mark_reported(&mut self, lost: u64) {
        self.lost_reported += lost;
        if self.state.write_error.load().is_some() && self.state.lost.load(Relaxed) == self.lost_reported {
            self.state.write_error.store(None);
        }
    }
}

impl OpenSegment {
    fn create(
        config: &config::Audit,
        mut chain: HashChain,
        index: u64,
        previous: &[ChainLink],
        lines: impl Iterator<Item = EntryJson>,
        sinks: &[LogSink],
    ) -> io::Result<Self> {
        let name = segment::name(&chain.end.instance, index);
        let now = Timestamp::now();
        let mut text = Vec::new();
        chain.begin_segment(&name, previous, now, &mut text);
        for body in lines {
            chain.append(&body, now, &mut text);
        }
        let segment = SegmentFile::create(config.dir.join(name + PLAIN), &text)?;
        for sink in sinks {
            sink.send(&text);
        }
        Ok(Self { segment, chain, index, size: text.len() as u64, first_entry: None })
    }
}

impl PendingBatch {
    fn after(open: &OpenSegment) -> Self {
        Self {
            chain: open.chain.clone(),
            text: Vec::new(),
            written: 0,
            entries: 0,
            gap: 0,
            began: None,
            waiters: Vec::new(),
        }
    }

    fn append(&mut self, body: &EntryJson, now: Timestamp) {
        self.began.get_or_insert_with(Instant::now);
        self.chain.append(body, now, &mut self.text);
    }
}
