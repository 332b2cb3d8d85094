//! The lines that the log must reach. An early checkpoint counts as much as a late one, which may have
//! been taken from a log that was already rewritten.

use std::collections::BTreeMap;

use super::report::FileLine;
use crate::proxy::audit::ChainLink;

/// The checkpoints whose lines have not been read yet, by instance and `seq`. Those of one line differ in their hash.
#[derive(Default)]
pub struct Checkpoints(BTreeMap<String, BTreeMap<u64, Vec<(ChainLink, FileLine)>>>);

impl Checkpoints {
    pub fn add(&mut self, file_line: FileLine, link: ChainLink) {
        let own = self.0.entry(link.instance.clone()).or_default();
        // A copy of the log may be as long as the log, and each of its lines vouches for the one before.
        let is_copy = |link: &ChainLink| link.segment.is_empty();
        if is_copy(&link)
            && let Some((&seq, before)) = own.range(..link.seq).next_back()
            && matches!(&before[..], [(link, from)] if is_copy(link) && from.file == file_line.file)
        {
            own.remove(&seq);
        }
        let of_line = own.entry(link.seq).or_default();
        if of_line.iter().all(|(known, _)| known.chain != link.chain) {
            of_line.push((link, file_line));
        }
    }

    /// Removes and returns the checkpoints that name this line.
    pub fn take(&mut self, line: &ChainLink) -> Vec<(ChainLink, FileLine)> {
        self.0.get_mut(&line.instance).and_then(|own| own.remove(&line.seq)).unwrap_or_default()
    }

    /// Returns each instance's latest checkpoint whose line has not been read.
    pub fn unmet(&self) -> impl Iterator<Item = &(ChainLink, FileLine)> {
        self.0.values().filter_map(|own| own.values().next_back()?.first())
    }
}
