//! The targets that requests can be sent to. A target has a cache and a batch of its own: it is a
//! backend, or one data-parallel rank of a backend.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use foldhash::HashMap;
use pingora_ketama::{Bucket, Continuum};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::ReplicaId;
use super::gate::{Gate, Opening};
use super::headroom::{Footprint, Headroom, Occupancy, Restraint};
use super::load::TargetLoad;
use super::prefix_index::PrefixIndex;
use super::room::Room;
use super::speed::{Progress, Speed};
use super::tenant::TenantId;

const MAX_RANKS: usize = 256;
/// The points that ketama gives each target. Its iterator never ends, so this bounds a walk round the ring.
const POINTS_PER_TARGET: usize = 160;
/// A backend that has joined or come back takes this long to reach its full share of requests.
const SLOW_START: Duration = Duration::from_secs(10);

/// An engine without usable gauges is asked again after this long.
const NO_GAUGE_INTERVAL: Duration = Duration::from_secs(5);

/// A hash of a backend's name, which is the same on every replica and across reloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BackendId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetId {
    pub backend: BackendId,
    pub rank: u16,
}

/// All of one scheduler's targets, by backend.
pub struct Targets {
    backends: HashMap<BackendId, BackendTargets>,
    /// The consistent-hash ring, which breaks ties alike on every replica. It is built when first needed.
    ring: OnceCell<Continuum>,
    /// When each backend next has something due.
    timers: BTreeSet<(Duration, BackendId)>,
    /// How many targets have ever been created.
    created: u64,
    /// The replica that this scheduler belongs to.
    pub replica: ReplicaId,
}

/// One backend's targets, and the state that they share.
pub struct BackendTargets {
    pub ranks: Vec<Target>,
    up: bool,
    /// Whether the backend counts as up but may have stopped.
    pub degraded: bool,
    /// Whether requests may wait for the backend while it is not up.
    pub paused: bool,
    /// The other replicas that have requests waiting for it.
    pub rivals: Vec<ReplicaId>,
    /// When we last asked for its load. A slow answer moves this later.
    pub load_read_at: Duration,
    /// Whether that question is still unanswered.
    pub is_reading_load: bool,
    /// The backend's entry in `Targets::timers`.
    timer: Option<Duration>,
}

pub struct Target {
    pub id: TargetId,
    /// Distinguishes this target from an earlier one with the same id, whose requests may still be open.
    pub generation: u64,
    pub prefix_index: PrefixIndex,
    pub load: TargetLoad,
    pub room: Room,
    pub headroom: Headroom,
    pub speed: Speed,
    pub gate: Gate,
    /// Replicas also take turns when headroom comes free, or each would fill it. This gate opens when there is headroom
    /// for `first_held`, the request that was last seen to be the first in line for it.
    pub headroom_gate: Gate,
    pub first_held: Option<(Footprint, Restraint)>,
    /// The tokens of the open requests' prompts.
    pub context: u64,
    /// The number of the last placement here, by which targets take turns.
    pub last_placement: u64,
    /// The same, for placements of a shared prefix.
    pub last_shared_placement: u64,
    /// The last pass in which a request waited for this target, and all that did.
    reservation: (u64, Reservation),
    slow_start_since: Option<Duration>,
}

/// The requests that wait for one target, as counted in one pass over the queue.
#[derive(Clone, Copy, Default)]
pub struct Reservation {
    pub tokens: u64,
    pub sequences: u64,
    /// The first tenant that waits for the target's gate. Tenants behind it may send nothing there.
    pub claimed_by: Option<TenantId>,
    /// The least level of restraint of a request that waits for headroom. Only a lower level may pass that request.
    pub kept_from: Option<u8>,
}

impl BackendId {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }

    /// Returns half of the id, which tells backends apart often enough for a hint.
    pub(super) fn short(self) -> u32 {
        self.0 as u32
    }

    pub fn to_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }
}

impl TargetId {
    /// Returns the id as a socket address, because the ring takes no other key.
    fn ring_key(self) -> SocketAddr {
        SocketAddr::from((Ipv6Addr::from(u128::from(self.backend.0)), self.rank))
    }
}

impl Targets {
    pub fn new() -> Self {
        Self {
            backends: HashMap::default(),
            ring: OnceCell::new(),
            timers: BTreeSet::new(),
            created: 0,
            replica: ReplicaId::default(),
        }
    }

    /// Replaces the set of backends. Those that stay keep their load and their prefix indexes.
    pub fn set_backends(&mut self, now: Duration, ids: &[BackendId]) {
        let wanted: BTreeSet<_> = ids.iter().collect();
        if wanted.len() == self.backends.len() && wanted.iter().all(|id| self.backends.contains_key(id)) {
            return;
        }
        self.backends.retain(|id, _| wanted.contains(id));
        self.timers.retain(|(_, id)| wanted.contains(id));
        let joins_others = !self.backends.is_empty();
        for &id in ids {
            if self.backends.contains_key(&id) {
                continue;
            }
            let backend = BackendTargets {
                ranks: Vec::new(),
                up: true,
                degraded: false,
                paused: false,
                rivals: Vec::new(),
                load_read_at: now,
                is_reading_load: false,
                timer: None,
            };
            self.backends.insert(id, backend);
            self.set_ranks(now, id, 1);
            if joins_others {
                self.begin_slow_start(now, id);
            }
        }
        self.ring.take();
    }

    pub fn set_ranks(&mut self, now: Duration, id: BackendId, ranks: usize) {
        let ranks = ranks.clamp(1, MAX_RANKS);
        let Some(backend) = self.backends.get_mut(&id) else { return };
        if backend.ranks.len() == ranks {
            return;
        }
        let slow_start_since = backend.ranks.first().and_then(|first| first.slow_start_since);
        backend.ranks.truncate(ranks);
        for rank in backend.ranks.len()..ranks {
            self.created += 1;
            backend.ranks.push(Target {
                id: TargetId { backend: id, rank: rank as u16 },
                generation: self.created,
                prefix_index: PrefixIndex::new(),
                load: TargetLoad::default(),
                room: Room::new(now),
                headroom: Headroom::default(),
                speed: Speed::new(now),
                gate: Gate::new(),
                headroom_gate: Gate::new(),
                first_held: None,
                context: 0,
                last_placement: 0,
                last_shared_placement: 0,
                reservation: Default::default(),
                slow_start_since,
            });
        }
        self.ring.take();
    }

    pub fn set_up(&mut self, now: Duration, id: BackendId, up: bool) {
        if let Some(backend) = self.backends.get_mut(&id)
            && backend.up != up
        {
            backend.up = up;
            self.begin_slow_start(now, id);
        }
    }

    fn begin_slow_start(&mut self, now: Duration, id: BackendId) {
        for target in self.ranks_mut(id) {
            target.slow_start_since = Some(now);
        }
    }

    /// Returns the targets of those backends in `ids` that are up. Degraded ones count only if all are degraded.
    pub fn available<'t>(&'t self, ids: &'t [BackendId]) -> impl Iterator<Item = &'t Target> {
        self.available_or_paused(ids, false)
    }

    /// As [`Self::available`], and with those of paused backends if `with_paused` is set.
    pub fn available_or_paused<'t>(
        &'t self,
        ids: &'t [BackendId],
        with_paused: bool,
    ) -> impl Iterator<Item = &'t Target> {
        let backends = ids.iter().filter_map(|id| self.backends.get(id));
        let up = backends.filter(move |backend| backend.up || with_paused && backend.paused);
        let all_are_degraded = up.clone().all(|backend| backend.degraded);
        up.filter(move |backend| all_are_degraded || !backend.degraded).flat_map(|backend| &backend.ranks)
    }

    /// Returns whether any of these backends is up, and not degraded.
    pub fn has_sound(&self, ids: &[BackendId]) -> bool {
        ids.iter().filter_map(|id| self.backends.get(id)).any(|backend| backend.up && !backend.degraded)
    }

    /// Returns whether a backend is sound, and takes any request in this pass.
    pub fn is_open(&self, id: BackendId, pass: u64) -> bool {
        let is_open = |target: &Target| target.opening_in(pass) == Opening::Open;
        self.backends
            .get(&id)
            .is_some_and(|backend| backend.up && !backend.degraded && backend.ranks.iter().any(is_open))
    }

    pub fn any_is_paused(&self, ids: &[BackendId]) -> bool {
        ids.iter().filter_map(|id| self.backends.get(id)).any(|backend| backend.paused)
    }

    /// Returns the most other replicas that have requests waiting for any one of these backends.
    pub fn most_rivals(&self, ids: &[BackendId]) -> usize {
        ids.iter()
            .filter_map(|id| self.backends.get(id))
            .map(|backend| backend.rivals.len())
            .max()
            .unwrap_or(0)
    }

    pub fn backend(&mut self, id: BackendId) -> Option<&mut BackendTargets> {
        self.backends.get_mut(&id)
    }

    /// Returns a backend's targets. An unknown backend has none.
    pub fn ranks(&self, id: BackendId) -> &[Target] {
        self.backends.get(&id).map_or(&[], |backend| &backend.ranks)
    }

    pub fn ranks_mut(&mut self, id: BackendId) -> &mut [Target] {
        match self.backends.get_mut(&id) {
            Some(backend) => &mut backend.ranks,
            None => &mut [],
        }
    }

    pub fn get(&mut self, id: TargetId) -> Option<&mut Target> {
        self.ranks_mut(id.backend).get_mut(usize::from(id.rank))
    }

    /// Returns the position in `ids` of the target that comes first on the ring, from `key` on.
    pub fn first_on_ring(&self, ids: impl Iterator<Item = TargetId> + Clone, key: u64) -> usize {
        let ring = self.ring.get_or_init(|| {
            let targets = self.backends.values().flat_map(|backend| &backend.ranks);
            let mut keys: Vec<_> = targets.map(|target| target.id.ring_key()).collect();
            keys.sort_unstable();
            Continuum::new(&keys.into_iter().map(|key| Bucket::new(key, 1)).collect::<Vec<_>>())
        });
        let mut nodes = ring.node_iter(&key.to_le_bytes()).take(POINTS_PER_TARGET * self.created as usize);
        nodes.find_map(|node| ids.clone().position(|id| id.ring_key() == *node)).unwrap_or(0)
    }

    /// Sets which backends another replica has requests waiting for.
    pub fn set_rival(&mut self, now: Duration, replica: ReplicaId, waits_for: &[BackendId]) {
        let waits_for = BTreeSet::from_iter(waits_for);
        let mut changed = Vec::new();
        for (id, backend) in &mut self.backends {
            match (backend.rivals.contains(&replica), waits_for.contains(id)) {
                (false, true) => backend.rivals.push(replica),
                (true, false) => backend.rivals.retain(|&rival| rival != replica),
                _ => continue,
            }
            changed.push(*id);
        }
        for id in changed {
            self.update(now, id);
        }
    }

    /// Sets a backend's gates, and its timer to the next thing that is due. It must follow each change to its load.
    pub fn update(&mut self, now: Duration, id: BackendId) {
        let Some(backend) = self.backends.get_mut(&id) else { return };
        for target in &mut backend.ranks {
            target.gate.update(now, target.opening_by_load(), self.replica, &backend.rivals);
            target.headroom_gate.update(now, target.opening_by_headroom(now), self.replica, &backend.rivals);
        }
        let due = |target: &Target| {
            [
                target.load.presumed_prefill_end(),
                target.gate.yields_until(),
                target.headroom_gate.yields_until(),
            ]
        };
        let timer = backend.ranks.iter().flat_map(due).chain([backend.next_load_read()]).flatten().min();
        if backend.timer == timer {
            return;
        }
        if let Some(old) = backend.timer {
            self.timers.remove(&(old, id));
        }
        if let Some(new) = timer {
            self.timers.insert((new, id));
        }
        backend.timer = timer;
    }

    pub fn next_timer(&self) -> Option<(Duration, BackendId)> {
        self.timers.first().copied()
    }
}

impl BackendTargets {
    /// Returns when to ask the engine next for its load, if at all.
    pub fn next_load_read(&self) -> Option<Duration> {
        if self.is_reading_load {
            return None;
        }
        self.ranks.iter().filter_map(|target| target.next_load_read(self.load_read_at)).min()
    }
}

impl Target {
    /// Returns the share of its slow start that is left: 1 when the target has just come back, down to 0.
    pub fn slow_start_left(&self, now: Duration) -> f64 {
        match self.slow_start_since {
            Some(since) => (since + SLOW_START).saturating_sub(now).div_duration_f64(SLOW_START),
            None => 0.0,
        }
    }

    /// Notes that a request waits for this target, until `pass` ends.
    pub fn reserve(&mut self, pass: u64, request: Reservation) {
        let earlier = self.reserved_in(pass);
        let all = Reservation {
            tokens: earlier.tokens + request.tokens,
            sequences: earlier.sequences + request.sequences,
            claimed_by: earlier.claimed_by.or(request.claimed_by),
            kept_from: earlier.kept_from.into_iter().chain(request.kept_from).min(),
        };
        self.reservation = (pass, all);
    }

    pub fn reserved_in(&self, pass: u64) -> Reservation {
        let (reserved_in, reservation) = self.reservation;
        if reserved_in == pass { reservation } else { Reservation::default() }
    }

    /// Returns which requests may go here now. Only a short one may overtake one that waits for this target.
    pub fn opening_in(&self, pass: u64) -> Opening {
        let most = if self.reserved_in(pass).claimed_by.is_none() { Opening::Open } else { Opening::Short };
        self.gate.opening().min(most)
    }

    /// As [`Self::opening_in`], for one tenant's requests.
    pub fn opening_for(&self, pass: u64, tenant: TenantId) -> Opening {
        let is_claimed = self.reserved_in(pass).claimed_by.is_some_and(|first| first != tenant);
        if is_claimed { Opening::Closed } else { self.opening_in(pass) }
    }

    /// Returns whether a request would leave as much free as its restraint asks. Where nothing is held for room,
    /// others may be using the engine, and nothing is held for this either.
    pub fn has_headroom(&self, now: Duration, pass: u64, request: Footprint, restraint: Restraint) -> bool {
        let yields = self.headroom_gate.yields_until().is_some()
            && self.first_held.is_some_and(|(_, first)| first.level <= restraint.level);
        restraint.level == 0
            || self.room.is_unknown()
            || !yields
                && self.reserved_in(pass).kept_from.is_none_or(|level| restraint.level < level)
                && self.headroom.admits(now, self.occupancy(), request, restraint)
    }

    pub fn occupancy(&self) -> Occupancy {
        let prefill_seconds = self.load.pending_work.max(0.0) / self.load.rate();
        Occupancy {
            sequences: self.room.open(),
            prompts: self.prefix_index.pinned_tokens().unwrap_or(self.context),
            prefill_time: Duration::from_secs_f64(prefill_seconds),
        }
    }

    pub fn progress(&self, now: Duration) -> Progress {
        Progress {
            at: now,
            sent_work: self.load.sent_work,
            pending_work: self.load.pending_work,
            batch: self.room.open(),
            context: self.context,
        }
    }

    fn opening_by_load(&self) -> Opening {
        match (self.room.has_space(), self.load.is_open()) {
            (false, _) => Opening::Closed,
            (true, false) => Opening::Short,
            (true, true) => Opening::Open,
        }
    }

    fn opening_by_headroom(&self, now: Duration) -> Opening {
        let is_admitted =
            |(request, restraint)| self.headroom.admits(now, self.occupancy(), request, restraint);
        if self.first_held.is_none_or(is_admitted) { Opening::Open } else { Opening::Closed }
    }

    fn next_load_read(&self, last_read_at: Duration) -> Option<Duration> {
        let for_room = self.room.next_reading(last_read_at);
        let wanted_at = for_room.into_iter().chain(self.load.next_load_read(last_read_at)).min()?;
        Some(if self.room.is_unknown() { last_read_at + NO_GAUGE_INTERVAL } else { wanted_at })
    }
}
