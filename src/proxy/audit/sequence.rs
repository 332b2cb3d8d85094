//! Finds missing and repeated lines by their `seq` alone. That needs no key and little time, so every
//! reader can tell that it has not got the whole log. It proves nothing: `verify` does.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Deserialize;

use super::chain::ChainLink;

/// The most instances, and the most unbroken runs of lines, that are tracked. Beyond it, neither further instances nor their repeats show.
const MAX_TRACKED: usize = 100_000;

#[derive(Default)]
pub struct SequenceTracker {
    instances: HashMap<InstanceId, InstanceLines>,
    runs: usize,
    repeated: u64,
    has_retention_line: bool,
}

/// The numbers of lines that are absent from a log, or in it twice.
#[derive(Default)]
pub struct SequenceGaps {
    pub missing: u64,
    /// The lines that are missing from the start of a process's lines, in a log where retention deletes.
    pub expired: u64,
    pub repeated: u64,
}

/// A ULID's text.
type InstanceId = [u8; 26];

#[derive(Default)]
struct InstanceLines {
    /// The last `seq` of each unbroken run, by its first.
    runs: BTreeMap<u64, u64>,
    count: u64,
    /// The highest `seq` that is known to have been written.
    last: u64,
}

#[derive(Deserialize)]
struct SegmentHeader {
    previous: Vec<ChainLink>,
}

impl SequenceTracker {
    /// Counts a line. It ignores one that does not start as the gateway's do.
    pub fn observe(&mut self, line: &[u8]) {
        let Some((instance, seq, rest)) = parse_envelope(line) else { return };
        self.has_retention_line |= rest.starts_with(br#","type":"retention""#);
        if rest.starts_with(br#","type":"segment""#) {
            for link in serde_json::from_slice::<SegmentHeader>(line).map_or(Vec::new(), |head| head.previous)
            {
                if let Ok(instance) = link.instance.as_bytes().try_into() {
                    self.mark_written(instance, link.seq);
                }
            }
        }
        let has_room = self.runs < MAX_TRACKED;
        let Some(lines) = self.mark_written(instance, seq) else { return };
        let before = lines.runs.range_mut(..=seq).next_back().map(|(_, last)| last);
        let is_new = before.as_ref().is_none_or(|last| **last < seq);
        lines.count += u64::from(is_new);
        match before {
            _ if !is_new => self.repeated += 1,
            Some(last) if *last + 1 == seq => *last = seq,
            _ if has_room => {
                lines.runs.insert(seq, seq);
                self.runs += 1;
            }
            _ => {}
        }
    }

    /// Counts a line as [`Self::observe`] does, and returns false if it repeats one that was counted before.
    pub fn is_new(&mut self, line: &[u8]) -> bool {
        let repeated = self.repeated;
        self.observe(line);
        self.repeated == repeated
    }

    pub fn gaps(&self) -> SequenceGaps {
        let mut all = SequenceGaps { repeated: self.repeated, ..SequenceGaps::default() };
        for lines in self.instances.values() {
            let absent = lines.last.saturating_sub(lines.count);
            let before_first =
                lines.runs.keys().next().map_or(absent, |first| absent.min(first.saturating_sub(1)));
            let expired = if self.has_retention_line { before_first } else { 0 };
            all.expired = all.expired.saturating_add(expired);
            all.missing = all.missing.saturating_add(absent - expired);
        }
        all
    }

    /// Notes that an instance has written up to `seq`. Returns `None` if there is no room to track it.
    fn mark_written(&mut self, instance: InstanceId, seq: u64) -> Option<&mut InstanceLines> {
        if self.instances.len() >= MAX_TRACKED && !self.instances.contains_key(&instance) {
            return None;
        }
        let lines = self.instances.entry(instance).or_default();
        lines.last = lines.last.max(seq);
        Some(lines)
    }
}

/// Returns the instance, the `seq` and the rest of the line.
fn parse_envelope(line: &[u8]) -> Option<(InstanceId, u64, &[u8])> {
    const { assert!(super::FORMAT == 1, "the next line spells the format out") };
    let (instance, rest) = line.strip_prefix(br#"{"v":1,"instance":""#)?.split_first_chunk()?;
    let rest = rest.strip_prefix(br#"","seq":"#)?;
    let (seq, rest) = rest.split_at(rest.iter().position(|byte| !byte.is_ascii_digit())?);
    Some((*instance, str::from_utf8(seq).ok()?.parse().ok()?, rest))
}
