//! The lines that the log must reach. An early checkpoint counts as much as a late one, which may have
//! been taken from a log that was already rewritten.

use std::collections::BTreeMap;

use super::verdict::Spot;
use crate::proxy::audit::Link;

/// By instance and `seq`, until that line has been seen. Those of one line differ in their hash.
#[derive(Default)]
pub struct Checkpoints(BTreeMap<String, BTreeMap<u64, Vec<(Link, Spot)>>>);

impl Checkpoints {
    pub fn add(&mut self, spot: Spot, link: Link) {
        let own = self.0.entry(link.instance.clone()).or_default();
        // A copy of the log may be as long as the log, and each of its lines vouches for the one before.
        let is_copy = |link: &Link| link.segment.is_empty();
        if is_copy(&link)
            && let Some((&seq, before)) = own.range(..link.seq).next_back()
            && matches!(&before[..], [(link, from)] if is_copy(link) && from.file == spot.file)
        {
            own.remove(&seq);
        }
        let alike = own.entry(link.seq).or_default();
        if alike.iter().all(|(known, _)| known.chain != link.chain) {
            alike.push((link, spot));
        }
    }

    /// Those that name this line.
    pub fn take(&mut self, line: &Link) -> Vec<(Link, Spot)> {
        self.0.get_mut(&line.instance).and_then(|own| own.remove(&line.seq)).unwrap_or_default()
    }

    /// Of each instance, the latest whose line has not been seen.
    pub fn unmet(&self) -> impl Iterator<Item = &(Link, Spot)> {
        self.0.values().filter_map(|own| own.values().next_back()?.first())
    }
}
