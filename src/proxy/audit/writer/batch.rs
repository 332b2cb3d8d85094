//! The lines that came after the last sync.

use std::mem;
use std::time::Instant;

use jiff::Timestamp;

use crate::proxy::audit::chain::{EntryJson, HashChain};
use crate::proxy::audit::keyless::KeylessSummary;

pub struct PendingBatch {
    /// The chain at the end of `text`.
    pub chain: HashChain,
    pub text: Vec<u8>,
    /// The entries and summaries in `text`. They are kept in case they have to move to another segment.
    pub entries: Vec<EntryJson>,
    pub summaries: Vec<KeylessSummary>,
    /// The number of lost entries that a gap line in this batch reports.
    pub gap: u64,
    pub began: Option<Instant>,
    pub waiters: Vec<Box<dyn FnOnce() + Send>>,
}

impl PendingBatch {
    pub fn after(chain: &HashChain) -> Self {
        Self {
            chain: chain.clone(),
            text: Vec::new(),
            entries: Vec::new(),
            summaries: Vec::new(),
            gap: 0,
            began: None,
            waiters: Vec::new(),
        }
    }

    pub fn add_entry(&mut self, body: EntryJson, now: Timestamp) {
        self.append(&body, now);
        self.entries.push(body);
    }

    pub fn add_summary(&mut self, summary: KeylessSummary) {
        self.append(&summary.line(), Timestamp::now());
        self.summaries.push(summary);
    }

    pub fn add_gap(&mut self, lost: u64, line: &EntryJson) {
        self.append(line, Timestamp::now());
        self.gap = lost;
    }

    /// Chains the lines anew, after the start of another segment. That start has the gap line.
    pub fn move_after(&mut self, chain: &HashChain) {
        let Self { entries, summaries, waiters, .. } = mem::replace(self, Self::after(chain));
        self.waiters = waiters;
        for summary in summaries {
            self.add_summary(summary);
        }
        let now = Timestamp::now();
        for body in entries {
            self.add_entry(body, now);
        }
    }

    fn append(&mut self, body: &EntryJson, now: Timestamp) {
        self.began.get_or_insert_with(Instant::now);
        self.chain.append(body, now, &mut self.text);
    }
}
