//! Finds the request that a score means, where it gives another id than ours: the one in the reply's body, or the client's own.

use std::collections::BTreeMap;
use std::io;

use foldhash::HashSet;

use super::spill::SpillFile;

/// Stands for a key's name, or for having none.
pub type KeyHash = [u8; 8];

/// Each row has the hash of such an id, and its request's key, time and own id.
#[derive(Default)]
pub struct AliasTable(SpillFile);

/// The requests of one partition's aliases: by the alias, by their key or for any, and by their time.
#[derive(Default)]
pub struct AliasIndex(BTreeMap<(u128, Option<KeyHash>, i64), u128>);

impl AliasTable {
    pub fn add(&mut self, alias: u128, key: KeyHash, microsecond: i64, id: u128) -> io::Result<()> {
        self.0.push(alias, &[&key, &microsecond.to_le_bytes(), &id.to_le_bytes()])
    }

    pub fn index(&self, partition: usize, wanted: &HashSet<u128>) -> io::Result<AliasIndex> {
        let mut index = AliasIndex::default();
        self.0.for_each_row(partition, |alias, mut row| {
            if wanted.contains(&alias) {
                let (key, time, id) =
                    (row.take(), i64::from_le_bytes(row.take()), u128::from_le_bytes(row.take()));
                index.0.extend([Some(key), None].map(|key| ((alias, key, time), id)));
            }
        })?;
        Ok(index)
    }
}

impl AliasIndex {
    /// A client may use one id again and again. A score is then for the newest request before it, and first for one of its
    /// own key. A later request will do if there is no earlier one, since replicas' clocks differ.
    pub fn request(&self, alias: u128, key: KeyHash, microsecond: i64) -> Option<u128> {
        let of_key = |key| {
            let mut before = self.0.range((alias, key, i64::MIN)..=(alias, key, microsecond));
            before
                .next_back()
                .or_else(|| self.0.range((alias, key, microsecond)..=(alias, key, i64::MAX)).next())
        };
        of_key(Some(key)).or_else(|| of_key(None)).map(|(_, id)| *id)
    }
}
