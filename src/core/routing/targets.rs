//! What requests can be sent to. A target has a cache and a batch of its own: it is a backend, or
//! one data-parallel rank of it.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use foldhash::HashMap;
use pingora_ketama::{Bucket, Continuum};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::load::Load;
use super::prefix_index::PrefixIndex;

const MAX_RANKS: usize = 256;
/// On ketama's ring, which goes round without end.
const POINTS_PER_TARGET: usize = 160;
/// A backend that has come back takes this long to work up to its share.
const RAMP: Duration = Duration::from_secs(10);

/// The same on every replica, and across reloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BackendId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetId {
    pub backend: BackendId,
    pub rank: u16,
}

pub struct Targets {
    backends: HashMap<BackendId, Backend>,
    /// Breaks ties alike on every replica. It is made when it is next needed.
    ring: std::cell::OnceCell<Continuum>,
    /// When each backend next has something due.
    timers: BTreeSet<(Duration, BackendId)>,
    made: u64,
}

pub struct Backend {
    pub ranks: Vec<Target>,
    up: bool,
    /// It is up, but may have stopped.
    pub doubted: bool,
    /// When we last asked how many requests wait in it. A slow answer moves that later.
    pub asked: Duration,
    /// It has yet to answer.
    pub asking: bool,
    timer: Option<Duration>,
}

pub struct Target {
    pub id: TargetId,
    /// Tells it from an earlier target of its name, whose requests may still be open.
    pub serial: u64,
    pub prefix_index: PrefixIndex,
    pub load: Load,
    /// The number of its last placement, and of the last with a shared prefix, so that targets take turns.
    pub last_chosen: u64,
    pub last_spread: u64,
    /// Tokens of the requests that wait for it, counted in the pass of this number.
    pub claimed: (u64, u64),
    returned: Option<Duration>,
}

impl BackendId {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }
}

impl TargetId {
    /// The ring keys on socket addresses.
    fn on_ring(self) -> SocketAddr {
        SocketAddr::from((Ipv6Addr::from(u128::from(self.backend.0)), self.rank))
    }
}

impl Targets {
    pub fn new() -> Self {
        Self { backends: HashMap::default(), ring: Default::default(), timers: BTreeSet::new(), made: 0 }
    }

    /// Those that stay keep their load and their mirrors.
    pub fn set_backends(&mut self, now: Duration, ids: &[BackendId]) {
        let staying: BTreeSet<_> = ids.iter().collect();
        if staying.len() == self.backends.len() && staying.iter().all(|id| self.backends.contains_key(id)) {
            return;
        }
        self.backends.retain(|id, _| staying.contains(id));
        self.timers.retain(|(_, id)| staying.contains(id));
        let joins_others = !self.backends.is_empty();
        for &id in ids {
            let new = Backend {
                ranks: Vec::new(),
                up: true,
                doubted: false,
                asked: Duration::ZERO,
                asking: false,
                timer: None,
            };
            if self.backends.entry(id).or_insert(new).ranks.is_empty() {
                self.set_ranks(id, 1);
                self.set_returned(id, joins_others.then_some(now));
            }
        }
        self.ring.take();
    }

    pub fn set_ranks(&mut self, id: BackendId, ranks: usize) {
        let ranks = ranks.clamp(1, MAX_RANKS);
        let Some(backend) = self.backends.get_mut(&id).filter(|backend| backend.ranks.len() != ranks) else {
            return;
        };
        let returned = backend.ranks.first().and_then(|first| first.returned);
        backend.ranks.truncate(ranks);
        for rank in backend.ranks.len()..ranks {
            self.made += 1;
            backend.ranks.push(Target {
                id: TargetId { backend: id, rank: rank as u16 },
                serial: self.made,
                prefix_index: PrefixIndex::new(),
                load: Load::default(),
                last_chosen: 0,
                last_spread: 0,
                claimed: (0, 0),
                returned,
            });
        }
        self.ring.take();
    }

    pub fn set_up(&mut self, now: Duration, id: BackendId, up: bool) {
        if self.backends.get_mut(&id).is_some_and(|backend| std::mem::replace(&mut backend.up, up) != up) {
            self.set_returned(id, Some(now));
        }
    }

    fn set_returned(&mut self, id: BackendId, returned: Option<Duration>) {
        let targets = self.backends.get_mut(&id).into_iter().flat_map(|backend| &mut backend.ranks);
        targets.for_each(|target| target.returned = returned);
    }

    /// The targets of those backends that are up. A doubted one counts only if all of them are.
    pub fn among<'t>(&'t self, ids: &'t [BackendId]) -> impl Iterator<Item = &'t Target> {
        let up = ids.iter().filter_map(|id| self.backends.get(id)).filter(|backend| backend.up);
        let all_are_doubted = up.clone().all(|backend| backend.doubted);
        up.filter(move |backend| all_are_doubted || !backend.doubted).flat_map(|backend| &backend.ranks)
    }

    pub fn backend(&mut self, id: BackendId) -> Option<&mut Backend> {
        self.backends.get_mut(&id)
    }

    pub fn get(&mut self, id: TargetId) -> Option<&mut Target> {
        self.backend(id.backend)?.ranks.get_mut(usize::from(id.rank))
    }

    /// The index of the one that comes first on the ring, from `key` on.
    pub fn first_on_ring(&self, ids: impl Iterator<Item = TargetId> + Clone, key: u64) -> usize {
        let ring = self.ring.get_or_init(|| {
            let all = self.backends.values().flat_map(|backend| &backend.ranks);
            let mut all: Vec<_> = all.map(|target| target.id.on_ring()).collect();
            all.sort_unstable();
            Continuum::new(&all.into_iter().map(|target| Bucket::new(target, 1)).collect::<Vec<_>>())
        });
        let mut nodes = ring.node_iter(&key.to_le_bytes()).take(POINTS_PER_TARGET * self.made as usize);
        nodes.find_map(|node| ids.clone().position(|id| id.on_ring() == *node)).unwrap_or(0)
    }

    /// To be called after each change to the backend's load.
    pub fn set_timer(&mut self, id: BackendId) {
        let Some(backend) = self.backends.get_mut(&id) else { return };
        let timer = backend.ranks.iter().filter_map(|target| target.load.due()).chain(backend.ask_at()).min();
        if backend.timer != timer {
            backend.timer.map(|old| self.timers.remove(&(old, id)));
            self.timers.extend(timer.map(|timer| (timer, id)));
            backend.timer = timer;
        }
    }

    pub fn next_timer(&self) -> Option<(Duration, BackendId)> {
        self.timers.first().copied()
    }
}

impl Backend {
    /// When to ask next how many requests wait in it.
    pub fn ask_at(&self) -> Option<Duration> {
        self.ranks.iter().filter_map(|target| target.load.ask_at(self.asked)).min().filter(|_| !self.asking)
    }
}

impl Target {
    /// From 1 when it has just come back, down to 0.
    pub fn freshness(&self, now: Duration) -> f64 {
        self.returned.map_or(0.0, |then| (then + RAMP).saturating_sub(now).div_duration_f64(RAMP))
    }

    pub fn claimed_in(&self, pass: u64) -> u64 {
        if self.claimed.0 == pass { self.claimed.1 } else { 0 }
    }

    /// Whether a request may go to it now, without overtaking one that waits for it.
    pub fn is_open_in(&self, pass: u64) -> bool {
        self.load.is_open() && self.claimed_in(pass) == 0
    }
}
