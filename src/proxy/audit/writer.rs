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

use super::chain::{Body, Chain, Link, Note};
use super::echo::Echo;
use super::mend::Left;
use super::queue::{Item, Kind, State};
use super::segment::{self, PLAIN, Segment};
use crate::core::config;
use crate::core::record::Time;

/// Entries gather for this long between writes. Waking for each would cost more than all else that is done with it.
const GATHER: Duration = Duration::from_millis(5);
/// With a pause to gather before and after, half of the 100 ms that a crash may lose. The rest is for the sync itself.
const SYNC_AFTER: Duration = Duration::from_millis(40);
/// Between attempts to make a segment, and between looks at the segment's age.
const RETRY: Duration = Duration::from_millis(250);
const MAX_BATCH: usize = 1 << 20;

pub struct Writer {
    config: config::Audit,
    state: Arc<State>,
    closed: Sender<Segment>,
    echoes: Vec<Echo>,
    open: Open,
    batch: Batch,
    /// The latest line of each running experiment, which every segment repeats.
    experiments: BTreeMap<String, Body>,
    /// Lost entries that gap lines have counted.
    counted: u64,
    /// The open segment is of no more use.
    failed: bool,
    next_attempt: Instant,
    stopped: bool,
}

/// The open segment, as far as it is synced.
struct Open {
    segment: Segment,
    chain: Chain,
    index: u64,
    size: u64,
    /// When its first entry was synced.
    first_entry: Option<Instant>,
}

/// What came after the last sync.
struct Batch {
    chain: Chain,
    text: Vec<u8>,
    written: usize,
    entries: u64,
    gap: u64,
    began: Option<Instant>,
    waiters: Vec<Box<dyn FnOnce() + Send>>,
}

impl Writer {
    /// Makes the first segment, which follows those that were `left`.
    pub fn start(
        config: config::Audit,
        chain: Chain,
        left: Vec<Left>,
        state: Arc<State>,
        closed: Sender<Segment>,
        echoes: Vec<Echo>,
    ) -> io::Result<Self> {
        let previous: Vec<_> = left.iter().map(|left| left.end.clone()).collect();
        let unclean = left.iter().filter(|left| left.unclean).map(|Left { end, torn_bytes, .. }| {
            let (time, torn_bytes) = (Time(Timestamp::now()), *torn_bytes);
            Body::of(&Note::UncleanStop { time, segment: &end.segment, last_seq: end.seq, torn_bytes })
        });
        let open = Open::create(&config, chain, 1, &previous, unclean, &echoes)?;
        left.into_iter().for_each(|left| closed.send(left.segment).unwrap_or_default());
        Ok(Self {
            batch: Batch::after(&open),
            experiments: BTreeMap::new(),
            counted: 0,
            failed: false,
            next_attempt: Instant::now(),
            stopped: false,
            config,
            state,
            closed,
            echoes,
            open,
        })
    }

    pub fn run(mut self, queue: &Receiver<Item>) {
        loop {
            let wait = self.batch.began.map_or(RETRY, |began| SYNC_AFTER.saturating_sub(began.elapsed()));
            let first = match queue.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) if self.batch.began.is_none() => return,
                received => received.ok(),
            };
            if self.failed {
                self.attempt_new_segment();
            }
            // A segment that is full and cannot be followed must not cost a sync for each entry.
            let room = match self.state.unrotated.load().is_some() {
                true => MAX_BATCH,
                false => {
                    self.config.rotate_size.saturating_sub(self.open.size).min(MAX_BATCH as u64) as usize
                }
            };
            let (mut items, now) = (first.into_iter().chain(queue.try_iter()), Timestamp::now());
            let is_behind = items.any(|item| {
                self.take(item, now);
                self.failed || self.batch.text.len() >= room
            });
            if !self.failed {
                self.commit(room).unwrap_or_else(|error| self.fail(&error));
            }
            // Where the log is required, replies wait for it.
            if !is_behind && !self.config.required {
                std::thread::sleep(GATHER);
            }
        }
    }

    fn take(&mut self, item: Item, now: Timestamp) {
        self.state.waiting.fetch_sub(item.size(), Relaxed);
        match (item.kind, &item.body) {
            (Kind::Experiment(name), Some(body)) => drop(self.experiments.insert(name, body.clone())),
            (Kind::ExperimentsEnd, _) => self.experiments.clear(),
            (Kind::Stop, _) => {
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

    fn commit(&mut self, room: usize) -> io::Result<()> {
        if self.batch.gap == 0
            && let Some((lost, gap)) = self.gap()
        {
            self.batch.gap = lost;
            self.batch.append(&gap, Timestamp::now());
        }
        let (open, batch) = (&mut self.open, &mut self.batch);
        open.segment.file.write_all_at(&batch.text[batch.written..], open.size + batch.written as u64)?;
        batch.written = batch.text.len();
        let overdue = batch.began.is_some_and(|began| began.elapsed() >= SYNC_AFTER || batch.written >= room);
        if overdue || !batch.waiters.is_empty() {
            open.segment.sync()?;
            (open.chain, open.size) = (batch.chain.clone(), open.size + batch.written as u64);
            open.first_entry = open.first_entry.or(batch.began);
            let Batch { mut text, gap, waiters, .. } = std::mem::replace(batch, Batch::after(open));
            self.echoes.iter().for_each(|echo| echo.send(&text));
            text.clear();
            self.batch.text = text;
            self.count(gap);
            waiters.into_iter().for_each(|synced| synced());
        }
        let due = self.open.first_entry.is_some_and(|first| {
            first.elapsed() >= self.config.rotate_every || self.open.size >= self.config.rotate_size
        });
        // The next start looks for the stop line in the last segment.
        if due && self.batch.began.is_none() && !self.stopped {
            self.attempt_new_segment();
        }
        Ok(())
    }

    fn fail(&mut self, error: &io::Error) {
        self.state.trouble.store(Some(Arc::new(format!("{}: {error}", self.config.dir.display()))));
        self.state.lost.fetch_add(self.batch.entries, Relaxed);
        self.open.segment.file.set_len(self.open.size).ok();
        (self.batch, self.failed) = (Batch::after(&self.open), true);
        self.next_attempt = Instant::now() + RETRY;
    }

    /// If this fails, an open segment that works stays in use.
    fn attempt_new_segment(&mut self) {
        if Instant::now() < self.next_attempt {
            return;
        }
        let error = self.new_segment().err();
        if error.is_some() {
            self.next_attempt = Instant::now() + RETRY;
        }
        let why =
            error.filter(|_| !self.failed).map(|error| format!("{}: {error}", self.config.dir.display()));
        self.state.unrotated.store(why.map(Arc::new));
    }

    fn new_segment(&mut self) -> io::Result<()> {
        let (old, (lost, gap)) = (&self.open, self.gap().unzip());
        if self.failed {
            old.segment.file.set_len(old.size)?;
        }
        let (previous, lines) = ([old.chain.end.clone()], self.experiments.values().cloned().chain(gap));
        let new =
            Open::create(&self.config, old.chain.clone(), old.index + 1, &previous, lines, &self.echoes)?;
        (self.batch, self.failed) = (Batch::after(&new), false);
        self.closed.send(std::mem::replace(&mut self.open, new).segment).ok();
        self.count(lost.unwrap_or(0));
        Ok(())
    }

    /// How many lost entries no line has counted yet, and the line that does.
    fn gap(&self) -> Option<(u64, Body)> {
        let lost = Some(self.state.lost.load(Relaxed) - self.counted).filter(|lost| *lost > 0)?;
        let (time, since) = (Time(Timestamp::now()), Time(self.open.chain.end.time));
        let trouble = self.state.trouble.load_full();
        let reason = trouble.as_deref().map_or("the disk does not keep up", String::as_str);
        Some((lost, Body::of(&Note::Gap { time, since, lost, reason })))
    }

    fn count(&mut self, lost: u64) {
        self.counted += lost;
        if self.state.trouble.load().is_some() && self.state.lost.load(Relaxed) == self.counted {
            self.state.trouble.store(None);
        }
    }
}

impl Open {
    fn create(
        config: &config::Audit,
        mut chain: Chain,
        index: u64,
        previous: &[Link],
        lines: impl Iterator<Item = Body>,
        echoes: &[Echo],
    ) -> io::Result<Self> {
        let (name, now, mut text) = (segment::name(&chain.end.instance, index), Timestamp::now(), Vec::new());
        chain.begin(&name, previous, now, &mut text);
        lines.for_each(|body| chain.append(&body, now, &mut text));
        let segment = Segment::create(config.dir.join(name + PLAIN), &text)?;
        echoes.iter().for_each(|echo| echo.send(&text));
        Ok(Self { segment, chain, index, size: text.len() as u64, first_entry: None })
    }
}

impl Batch {
    fn after(open: &Open) -> Self {
        let (text, waiters) = Default::default();
        Self { chain: open.chain.clone(), text, written: 0, entries: 0, gap: 0, began: None, waiters }
    }

    fn append(&mut self, body: &Body, now: Timestamp) {
        self.began.get_or_insert_with(Instant::now);
        self.chain.append(body, now, &mut self.text);
    }
}
