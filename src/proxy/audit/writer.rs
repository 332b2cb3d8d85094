//! The thread that owns this process's chain. It writes and syncs in groups, and after a failure
//! goes back to the last synced line, because what a failed write or sync left on disk is unknown.

mod batch;
mod folder;
mod mend;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, mem};

use jiff::Timestamp;

use self::batch::PendingBatch;
use self::folder::Folder;
use super::chain::{ChainLink, EntryJson, HashChain, InternalEntry};
use super::key_file::KeyFile;
use super::keyless::SUMMARY_EVERY;
use super::open_segment::OpenSegment;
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
/// The time between attempts to make a segment, and between checks of the segment's age and file.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const KEY_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BATCH: usize = 1 << 20;
/// A batch fails once its file has been altered this many times. logrotate renames and creates in two steps.
const MAX_ALTERATIONS: usize = 4;

pub struct LogWriter {
    config: config::Audit,
    state: Arc<WriterState>,
    /// Hands closed segments to the upkeep thread.
    closed: Sender<SegmentFile>,
    sinks: Vec<LogSink>,
    /// It is `None` until the folder has been made.
    folder: Option<Folder>,
    /// It is `None` where the key comes from `secret`.
    key_file: Option<KeyFile>,
    next_key_check: Instant,
    /// The chain, as far as it is synced.
    chain: HashChain,
    /// The number of segments so far.
    segments: u64,
    /// It is `None` before the first segment, and after another program has destroyed one.
    open: Option<OpenSegment>,
    batch: PendingBatch,
    /// The last lines of ended processes, which the first segment follows.
    predecessors: Vec<ChainLink>,
    /// The lines that wait for the next segment.
    carried: Vec<EntryJson>,
    /// The latest line of each running experiment, which every segment repeats.
    experiments: BTreeMap<String, EntryJson>,
    /// The lines of the rules in force, which every segment repeats too.
    rules: Vec<EntryJson>,
    /// The number of lost entries that gap lines have reported.
    lost_reported: u64,
    /// Whether nothing can be written until there is a new segment.
    failed: bool,
    next_attempt: Instant,
    stopped: bool,
}

impl LogWriter {
    /// Returns a writer without a segment. Its first will follow the `recovered` ones.
    pub fn new(
        config: config::Audit,
        chain: HashChain,
        key_file: Option<KeyFile>,
        recovered: &[RecoveredSegment],
        state: Arc<WriterState>,
        closed: Sender<SegmentFile>,
        sinks: Vec<LogSink>,
    ) -> Self {
        let unclean = recovered.iter().filter(|segment| segment.unclean).map(
            |RecoveredSegment { end, torn_bytes, .. }| {
                EntryJson::new(&InternalEntry::UncleanStop {
                    time: Time(Timestamp::now()),
                    segment: &end.segment,
                    last_seq: end.seq,
                    torn_bytes: *torn_bytes,
                })
            },
        );
        Self {
            next_key_check: Instant::now(),
            folder: None,
            segments: 0,
            open: None,
            batch: PendingBatch::after(&chain),
            predecessors: recovered.iter().map(|segment| segment.end.clone()).collect(),
            carried: unclean.collect(),
            experiments: BTreeMap::new(),
            rules: Vec::new(),
            lost_reported: 0,
            failed: true,
            next_attempt: Instant::now(),
            stopped: false,
            config,
            state,
            closed,
            sinks,
            key_file,
            chain,
        }
    }

    /// Makes the first segment. If that fails, [`Self::run`] keeps trying, and counts what is lost meanwhile.
    pub fn begin(&mut self) -> io::Result<()> {
        self.new_segment().inspect_err(|error| self.fail(error))
    }

    pub fn run(mut self, queue: &Receiver<QueueItem>) {
        loop {
            if Instant::now() >= self.next_key_check {
                self.check_key();
            }
            let wait =
                self.batch.began.map_or(RETRY_INTERVAL, |began| SYNC_AFTER.saturating_sub(began.elapsed()));
            self.state.busy_since.store(None);
            let first = match queue.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) if self.batch.began.is_none() => return,
                received => received.ok(),
            };
            self.state.busy_since.store(Some(Arc::new(Instant::now())));
            if self.failed {
                self.attempt_new_segment();
            }
            let room = match &self.open {
                // A segment that is full and cannot be followed must not cost a sync for each entry.
                Some(open) if self.state.rotation_error.load().is_none() => {
                    self.rotate_size().saturating_sub(open.size).min(MAX_BATCH as u64) as usize
                }
                _ => MAX_BATCH,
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
            (ItemKind::Rules, Some(body)) => self.rules.push(body.clone()),
            (ItemKind::RulesEnd, _) => self.rules.clear(),
            (ItemKind::Start, Some(body)) if self.failed => {
                self.state.unsynced.fetch_sub(1, Relaxed);
                return self.carried.push(body.clone());
            }
            (ItemKind::Stop, _) => self.prepare_to_stop(),
            _ => {}
        }
        if self.failed {
            self.count_lost(item.body.is_some().into());
            return;
        }
        if let Some(body) = item.body {
            self.batch.add_entry(body, now);
        }
        self.batch.waiters.extend(item.synced);
    }

    /// Takes the last chance to save what only this process knows: a gap, the key, and the counted requests.
    fn prepare_to_stop(&mut self) {
        if self.failed {
            self.next_attempt = Instant::now();
            self.attempt_new_segment();
        }
        self.check_key();
        if !self.failed {
            self.summarize_keyless(Duration::ZERO);
        }
        self.stopped = true;
    }

    fn check_key(&mut self) {
        self.next_key_check = Instant::now() + KEY_CHECK_INTERVAL;
        // Until the first segment, a new key may not have been saved yet.
        if self.segments > 0 {
            self.state.key_error.store(self.key_file.as_mut().and_then(KeyFile::check).map(Arc::new));
        }
    }

    fn summarize_keyless(&mut self, age: Duration) {
        if let Some(summary) = self.state.keyless.take(age) {
            self.batch.add_summary(summary);
        }
    }

    /// A segment begins with the rules, and must have room for more than those.
    fn rotate_size(&self) -> u64 {
        self.config.rotate_size.max(2 * self.rules.iter().map(EntryJson::size).sum::<usize>() as u64)
    }

    /// Writes the batch, syncs it if that is due, and rotates the segment if that is due.
    fn commit(&mut self, room: usize) -> io::Result<()> {
        if self.batch.gap == 0
            && let Some((lost, gap)) = self.unreported_gap()
        {
            self.batch.add_gap(lost, &gap);
        }
        self.summarize_keyless(SUMMARY_EVERY);
        let batch = &self.batch;
        let overdue =
            batch.began.is_some_and(|began| began.elapsed() >= SYNC_AFTER || batch.text.len() >= room);
        if overdue || !batch.waiters.is_empty() {
            self.sync_batch()?;
        } else if batch.began.is_none() {
            self.mend_or_replace_segment()?;
        } else if let Some(open) = &mut self.open {
            open.write(&batch.text)?;
        }
        let rotation_is_due = self.open.as_ref().is_some_and(|open| {
            open.first_entry.is_some_and(|first| {
                first.elapsed() >= self.config.rotate_every || open.size >= self.rotate_size()
            })
        });
        // The next start looks for the stop line in the last segment.
        if rotation_is_due && self.batch.began.is_none() && !self.stopped {
            self.attempt_new_segment();
        }
        Ok(())
    }

    /// Nobody hears that the batch is on disk until it is synced in a file that a reader of the folder would find.
    fn sync_batch(&mut self) -> io::Result<()> {
        for _ in 0..MAX_ALTERATIONS {
            if let Some(open) = &mut self.open {
                open.write(&self.batch.text)?;
                open.sync()?;
            }
            if !self.mend_or_replace_segment()? {
                self.accept_batch();
                return Ok(());
            }
        }
        Err(io::Error::other("another program keeps altering the open segment"))
    }

    fn accept_batch(&mut self) {
        self.chain = self.batch.chain.clone();
        self.state.unsynced.fetch_sub(self.batch.entries.len() as u64, Relaxed);
        let PendingBatch { mut text, gap, waiters, began, .. } =
            mem::replace(&mut self.batch, PendingBatch::after(&self.chain));
        if let Some(open) = &mut self.open {
            open.accept(&text);
            open.first_entry = open.first_entry.or(began);
        }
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

    fn count_lost(&self, entries: u64) {
        self.state.lost.fetch_add(entries, Relaxed);
        self.state.unsynced.fetch_sub(entries, Relaxed);
    }

    fn fail(&mut self, error: &io::Error) {
        self.state.write_error.store(Some(Arc::new(format!("{}: {error}", self.config.dir.display()))));
        let batch = mem::replace(&mut self.batch, PendingBatch::after(&self.chain));
        self.count_lost(batch.entries.len() as u64);
        for summary in batch.summaries.into_iter().rev() {
            self.state.keyless.put_back(summary);
        }
        if let Some(open) = &mut self.open {
            open.roll_back().ok();
        }
        self.failed = true;
        self.next_attempt = Instant::now() + RETRY_INTERVAL;
    }

    /// If this fails, an open segment that works stays in use.
    fn attempt_new_segment(&mut self) {
        if Instant::now() < self.next_attempt {
            return;
        }
        let mut rotation_error = None;
        if let Err(error) = self.settle_failed_segment().and_then(|()| self.new_segment()) {
            self.next_attempt = Instant::now() + RETRY_INTERVAL;
            // After a failed write, `write_error` already says that entries are being lost.
            if !self.failed {
                rotation_error = Some(Arc::new(format!("{}: {error}", self.config.dir.display())));
            }
        }
        self.state.rotation_error.store(rotation_error);
    }

    /// Leaves a failed segment in its place, and ending with the line that its successor will name.
    fn settle_failed_segment(&mut self) -> io::Result<()> {
        if self.failed
            && let Some(open) = &mut self.open
        {
            open.roll_back()?;
            self.mend_segment()?;
        }
        Ok(())
    }

    /// Makes the next segment, to which any pending batch moves.
    fn new_segment(&mut self) -> io::Result<()> {
        if self.segments > 0 && self.open.is_none() {
            self.restore_folder()?;
        }
        let previous = if self.segments == 0 {
            // A full disk may have had no room for either of these at the start.
            self.folder = Some(Folder::create(&self.config.dir)?);
            self.key_file.as_ref().map(KeyFile::save).transpose()?;
            &self.predecessors[..]
        } else {
            std::slice::from_ref(&self.chain.end)
        };
        let (lost, gap) = self.unreported_gap().unzip();
        let mut chain = self.chain.clone();
        let name = segment::name(&chain.end.instance, self.segments + 1);
        let now = Timestamp::now();
        let mut text = Vec::new();
        chain.begin_segment(&name, previous, now, &mut text);
        for body in self.carried.iter().chain(&self.rules).chain(self.experiments.values()).chain(&gap) {
            chain.append(body, now, &mut text);
        }
        let new = OpenSegment::create(self.config.dir.join(name + PLAIN), &text, now)?;
        for sink in &self.sinks {
            sink.send(&text);
        }
        self.batch.move_after(&chain);
        self.chain = chain;
        self.segments += 1;
        self.carried.clear();
        self.failed = false;
        self.state.has_begun.store(true, Relaxed);
        self.mark_reported(lost.unwrap_or(0));
        if let Some(old) = self.open.replace(new) {
            self.closed.send(old.segment).ok();
        }
        Ok(())
    }

    /// Returns how many lost entries no line has reported yet, and a line that does.
    fn unreported_gap(&self) -> Option<(u64, EntryJson)> {
        let lost = self.state.lost.load(Relaxed) - self.lost_reported;
        if lost == 0 {
            return None;
        }
        let time = Time(Timestamp::now());
        let since = Time(self.chain.end.time);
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
