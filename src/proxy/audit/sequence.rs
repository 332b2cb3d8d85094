//! Finds missing and repeated lines by their `seq` alone. That needs no key and little time, so every
//! reader can tell that it has not got the whole log. It proves nothing: `verify` does.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Deserialize;

use super::chain::Link;

/// Of instances, and of unbroken runs of lines. Beyond it, neither further instances nor their repeats show.
const MAX_KEPT: usize = 100_000;

#[derive(Default)]
pub struct Sequence {
    instances: HashMap<Instance, Lines>,
    runs: usize,
    repeated: u64,
    retention: bool,
}

/// Numbers of lines.
#[derive(Default)]
pub struct Shortfall {
    pub missing: u64,
    /// Missing from the start of a process's lines, in a log where retention deletes.
    pub expired: u64,
    pub repeated: u64,
}

/// A ULID's text.
type Instance = [u8; 26];

#[derive(Default)]
struct Lines {
    /// From first to last `seq`.
    runs: BTreeMap<u64, u64>,
    count: u64,
    /// The highest `seq` that is known to have been written.
    last: u64,
}

#[derive(Deserialize)]
struct Head {
    previous: Vec<Link>,
}

impl Sequence {
    /// Passes over a line that does not start as the gateway's do.
    pub fn note(&mut self, line: &[u8]) {
        let Some((instance, seq, rest)) = stamp(line) else { return };
        self.retention |= rest.starts_with(br#","type":"retention""#);
        if rest.starts_with(br#","type":"segment""#) {
            for link in serde_json::from_slice::<Head>(line).map_or(Vec::new(), |head| head.previous) {
                if let Ok(instance) = link.instance.as_bytes().try_into() {
                    self.reaches(instance, link.seq);
                }
            }
        }
        let room = self.runs < MAX_KEPT;
        let Some(lines) = self.reaches(instance, seq) else { return };
        let before = lines.runs.range_mut(..=seq).next_back().map(|(_, last)| last);
        let is_new = before.as_ref().is_none_or(|last| **last < seq);
        lines.count += u64::from(is_new);
        match before {
            _ if !is_new => self.repeated += 1,
            Some(last) if *last + 1 == seq => *last = seq,
            _ if room => {
                lines.runs.insert(seq, seq);
                self.runs += 1;
            }
            _ => {}
        }
    }

    pub fn shortfall(&self) -> Shortfall {
        let mut all = Shortfall { repeated: self.repeated, ..Shortfall::default() };
        for lines in self.instances.values() {
            let absent = lines.last.saturating_sub(lines.count);
            let early = lines.runs.keys().next().map_or(absent, |first| absent.min(first.saturating_sub(1)));
            let expired = if self.retention { early } else { 0 };
            all.expired = all.expired.saturating_add(expired);
            all.missing = all.missing.saturating_add(absent - expired);
        }
        all
    }

    fn reaches(&mut self, instance: Instance, seq: u64) -> Option<&mut Lines> {
        if self.instances.len() >= MAX_KEPT && !self.instances.contains_key(&instance) {
            return None;
        }
        let lines = self.instances.entry(instance).or_default();
        lines.last = lines.last.max(seq);
        Some(lines)
    }
}

fn stamp(line: &[u8]) -> Option<(Instance, u64, &[u8])> {
    const { assert!(super::FORMAT == 1, "the next line spells the format out") };
    let (instance, rest) = line.strip_prefix(br#"{"v":1,"instance":""#)?.split_first_chunk()?;
    let rest = rest.strip_prefix(br#"","seq":"#)?;
    let (seq, rest) = rest.split_at(rest.iter().position(|byte| !byte.is_ascii_digit())?);
    Some((*instance, str::from_utf8(seq).ok()?.parse().ok()?, rest))
}
