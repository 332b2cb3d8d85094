//! Which other replicas are alive. It goes by our own clock alone, so theirs may be wrong.

use std::collections::HashMap;
use std::time::Duration;

use super::RunId;

/// A replica whose heartbeat has not changed for this long is dead.
pub const SILENCE: Duration = Duration::from_secs(5);
const MAX_REPLICAS: usize = 256;

/// Each replica's last heartbeat, and when we first saw that one.
#[derive(Default)]
pub struct Roster(HashMap<RunId, (String, Duration)>);

impl Roster {
    /// Returns how many replicas there are, with this one.
    pub fn replicas(&self) -> u32 {
        self.0.len() as u32 + 1
    }

    pub fn is_alive(&self, run: &str) -> bool {
        self.0.contains_key(run)
    }

    /// Notes the others' heartbeats, and returns the replicas that have now fallen silent.
    pub fn hear(&mut self, beats: impl IntoIterator<Item = (String, String)>, now: Duration) -> Vec<RunId> {
        for (run, beat) in beats {
            let has_room = self.0.len() < MAX_REPLICAS;
            if self.0.get(run.as_str()).map_or(has_room, |(last, _)| *last != beat) {
                self.0.insert(run.into(), (beat, now));
            }
        }
        let silent = self.0.extract_if(|_, (_, since)| now.saturating_sub(*since) >= SILENCE);
        silent.map(|(run, _)| run).collect()
    }

    /// Nobody could be heard while the link was down, so each gets the whole time again.
    pub fn reconnected(&mut self, now: Duration) {
        for (_, since) in self.0.values_mut() {
            *since = now;
        }
    }
}
