//! Outlier detection: finds the backends that fail far more requests than their peers, and keeps requests from them.
//!
//! As in Envoy, it watches real requests, ejects by a periodic comparison with the pool, and lengthens each pause. Unlike
//! Envoy's, a failure alone ejects nobody: prefix affinity sends all of one client's bad requests to one backend.

mod breaker;
mod failure_kind;
mod recent;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;

use self::breaker::Breaker;
pub use self::failure_kind::FailureKind;
use self::recent::Tally;
use crate::core::response::LONGEST_TICK;
use crate::core::routing::BackendId;

/// The most scopes that are judged on one backend. The least recently used is dropped.
const MAX_SCOPES: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// Once a request has failed on two backends, failures with its prefix do not count for this long.
const EXCUSED_FOR: Duration = Duration::from_secs(1);
/// How long a due trial waits for a request that is unlike those which failed, for each way in which one is alike.
const TRIAL_WAIT: Duration = Duration::from_millis(400);
/// A backend is never taken for silent sooner than this.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

/// Judges every backend by how its requests end.
///
/// Each backend has one [`Breaker`] for each [`Scope`], so that a broken adapter or route costs it only those requests,
/// and one for all of them, so that a backend which fails everything need not be found out scope by scope.
///
/// - **Before an attempt,** [`Self::avoided`] says where not to send it, and [`Self::claim_trial`] where to send it all
///   the same.
/// - **After it,** [`Self::on_success`] or [`Self::on_failure`] takes the result. If a failed request is sent again,
///   [`Self::on_served_elsewhere`] or [`Self::on_failed_elsewhere`] then says whose fault the failure was.
/// - **Several times a second,** [`Self::review`] compares a backend with its peers. Only that sets it aside.
///
/// Calls about a backend that [`Self::reset`] has not named do nothing. Every `now` counts from one fixed instant.
#[derive(Default)]
pub struct OutlierDetector {
    backends: BTreeMap<BackendId, BackendRecord>,
    /// The backends that have failed of late. Screening a request looks at no other.
    troubled: BTreeSet<BackendId>,
}

/// The requests that a backend may fail while it serves others.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    /// The model's name, which is empty unless a backend lists it.
    pub model: Arc<str>,
    pub path: &'static str,
    pub streams: bool,
}

/// What the detector knows of a request.
#[derive(Clone, Debug)]
pub struct RequestClass {
    pub scope: Scope,
    /// A hash of the caller and of the start of the prompt, which one client's flood of bad requests would share.
    pub prefix: u64,
}

/// One attempt of a request.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub backend: BackendId,
    pub began: Duration,
    pub is_trial: bool,
}

/// How an attempt failed.
#[derive(Clone, Copy, Debug)]
pub struct AttemptFailure {
    pub kind: FailureKind,
    /// Whether the client has seen some of the reply, so that no other backend can show whose fault it was.
    pub was_relayed: bool,
    /// Whether another backend could have taken the request. If none could, nothing can show whose fault it was.
    pub had_alternative: bool,
}

struct BackendRecord {
    pool: Arc<str>,
    /// Attempts that began before this say nothing of the engine that runs now.
    since: Duration,
    whole: Breaker,
    scopes: LruCache<Scope, Breaker>,
    /// The scope of the last failure that counted against the whole backend.
    last_failed_scope: Option<Scope>,
    /// A prefix whose failures do not count, and until when.
    excused: Option<(u64, Duration)>,
    last_answer: Duration,
    /// When an attempt last said that it has had no answer.
    last_unanswered: Option<Duration>,
    /// While the backend seems to answer nothing, this is how long a request waits for it.
    patience: Option<Duration>,
    /// The breakers that were avoided at the last [`OutlierDetector::take_recovery`], and those that have come to be since.
    suspicions: usize,
}

impl OutlierDetector {
    /// Starts to judge a backend, and forgets all that it has done so far.
    pub fn reset(&mut self, now: Duration, backend: BackendId, pool: Arc<str>) {
        let record = BackendRecord {
            pool,
            since: now,
            whole: Breaker::default(),
            scopes: LruCache::sparse(MAX_SCOPES),
            last_failed_scope: None,
            excused: None,
            last_answer: now,
            last_unanswered: None,
            patience: None,
            suspicions: self.backends.get(&backend).map_or(0, |old| old.suspicions),
        };
        self.backends.insert(backend, record);
        self.troubled.remove(&backend);
    }

    pub fn remove(&mut self, backend: BackendId) {
        self.backends.remove(&backend);
        self.troubled.remove(&backend);
    }

    /// Returns whether no backend has failed of late, so that there is nothing to avoid or to try.
    pub fn is_calm(&self) -> bool {
        self.troubled.is_empty()
    }

    /// Returns those of `candidates` that the request should go to only if it has no other.
    pub fn avoided(&self, scope: &Scope, candidates: &[BackendId]) -> Vec<BackendId> {
        let mut avoided = self.suspects(scope, candidates);
        // This is Envoy's panic threshold. If most backends are suspect, the cause is the requests or the load.
        if 2 * avoided.len() > candidates.len() {
            avoided.retain(|id| self.backends[id].breakers(scope).any(Breaker::is_known_to_fail));
        }
        avoided
    }

    /// Returns those of `candidates` that are suspect or set aside, however many they are.
    pub fn suspects(&self, scope: &Scope, candidates: &[BackendId]) -> Vec<BackendId> {
        let is_suspect = |id: &BackendId| {
            self.troubled.contains(id) && self.backends[id].breakers(scope).any(Breaker::is_avoided)
        };
        candidates.iter().copied().filter(is_suspect).collect()
    }

    /// Returns those of `candidates` whose last request failed. A failure there would not show whose fault one is.
    pub fn last_failed(&self, now: Duration, scope: &Scope, candidates: &[BackendId]) -> Vec<BackendId> {
        let has_failed = |record: &BackendRecord| {
            record.scopes.peek(scope).unwrap_or(&record.whole).recent.last_failed(now)
        };
        candidates.iter().copied().filter(|id| self.backends.get(id).is_some_and(has_failed)).collect()
    }

    /// Returns whether the request is to try this avoided backend. If so, it counts as the trial that was due.
    pub fn claim_trial(&mut self, now: Duration, backend: BackendId, request: &RequestClass) -> bool {
        let Some(BackendRecord { whole, scopes, .. }) = self.backends.get_mut(&backend) else { return false };
        let scope = scopes.peek_mut(&request.scope).filter(|breaker| breaker.is_avoided());
        match scope {
            // A request of a scope that is known to fail cannot show that the others work.
            Some(_) if whole.is_avoided() => whole.claim_trial(now, request.prefix, TRIAL_WAIT),
            Some(scope) => scope.claim_trial(now, request.prefix, Duration::ZERO),
            None => whole.claim_trial(now, request.prefix, Duration::ZERO),
        }
    }

    /// `answered_in` is the time that the backend took to its first output.
    pub fn on_success(&mut self, now: Duration, scope: &Scope, attempt: Attempt, answered_in: Duration) {
        let Some(record) = self.record_for(attempt) else { return };
        record.last_answer = now;
        record.patience = None;
        record.whole.on_success(now, attempt, answered_in);
        record.scope_mut(scope).on_success(now, attempt, answered_in);
    }

    /// Returns whether the backend had failed before this too, so that the request is worth sending to another.
    pub fn on_failure(
        &mut self,
        now: Duration,
        request: &RequestClass,
        attempt: Attempt,
        failure: AttemptFailure,
    ) -> bool {
        let Some(record) = self.record_for(attempt) else { return false };
        let RequestClass { scope, prefix } = request;
        if failure.kind != FailureKind::NoAnswer {
            record.last_answer = now;
        }
        let is_excused = record.excused.is_some_and(|(excused, until)| excused == *prefix && now < until)
            && !record.breakers(scope).any(Breaker::is_doubted);
        let had_failed = record.whole.recent.last_failed(now)
            || record.breakers(scope).any(|breaker| breaker.has_episode() || breaker.recent.last_failed(now));
        if failure.had_alternative {
            record.whole.recent.push_failure(now, failure.kind);
        }
        record.scope_mut(scope).recent.push_failure(now, failure.kind);
        if is_excused {
            return false;
        }
        // One scope's failures count only once in a row against the whole, and not at all once they are known.
        let is_known = record.scope_mut(scope).is_avoided();
        let is_repeat = record.whole.has_episode() && record.last_failed_scope.as_ref() == Some(scope);
        let counts_against_whole =
            if record.whole.is_avoided() { !is_known || attempt.is_trial } else { !is_known && !is_repeat };
        let avoided_before = record.avoided_breakers();
        if counts_against_whole && failure.had_alternative {
            record.whole.on_failure(now, *prefix, attempt, failure);
            record.last_failed_scope = Some(scope.clone());
        }
        record.scope_mut(scope).on_failure(now, *prefix, attempt, failure);
        record.suspicions += record.avoided_breakers() - avoided_before;
        self.troubled.insert(attempt.backend);
        had_failed
    }

    /// Another backend has served the request that `attempt` failed, so the fault was not the request's.
    pub fn on_served_elsewhere(&mut self, scope: &Scope, attempt: Attempt) {
        let Some(record) = self.record_for(attempt) else { return };
        if record.whole.is_avoided() {
            record.whole.on_proof();
        }
        record.scope_mut(scope).on_proof();
    }

    /// A backend has worked for a while on a request that another failed at once. Its own result is yet to come.
    pub fn on_accepted(&mut self, now: Duration, scope: &Scope, attempt: Attempt) {
        if let Some(record) = self.record_for(attempt) {
            record.whole.recent.push_success(now, None);
            record.scope_mut(scope).recent.push_success(now, None);
        }
    }

    /// The request that `attempt` failed in this way has failed on another backend too.
    pub fn on_failed_elsewhere(
        &mut self,
        now: Duration,
        request: &RequestClass,
        attempt: Attempt,
        kind: FailureKind,
    ) {
        let Some(record) = self.record_for(attempt) else { return };
        record.excused = Some((request.prefix, now + EXCUSED_FOR));
        record.whole.on_excuse(now, attempt, kind);
        record.scope_mut(&request.scope).on_excuse(now, attempt, kind);
    }

    /// Returns how long a request should wait for the backend, if that has had requests since `busy_since` and has
    /// answered none for much longer than its peers take.
    pub fn overdue(&self, now: Duration, backend: BackendId, busy_since: Duration) -> Option<Duration> {
        let record = self.backends.get(&backend).filter(|record| record.patience.is_none())?;
        let silence = now.saturating_sub(busy_since.max(record.last_answer));
        // A stream that has begun may be quiet because its client reads slowly.
        let is_awaited = record.last_unanswered.is_some_and(|at| now <= at + 2 * LONGEST_TICK);
        if silence < LEAST_PATIENCE || !is_awaited {
            return None;
        }
        let peers = self.backends.iter().filter(|(id, peer)| **id != backend && peer.pool == record.pool);
        let mut times = Vec::from_iter(peers.flat_map(|(_, peer)| peer.whole.recent.answer_times(now)));
        let ninth_decile = times.len().checked_sub(1)? - times.len() / 10;
        let patience = LEAST_PATIENCE.max(2 * *times.select_nth_unstable(ninth_decile).1);
        (silence >= patience).then_some(patience)
    }

    /// The backend is [overdue](Self::overdue), and its engine shows no work. A trial has `patience` to be answered.
    pub fn on_silence(&mut self, now: Duration, backend: BackendId, patience: Duration) {
        if let Some(record) = self.backends.get_mut(&backend) {
            record.patience = Some(patience);
            record.suspicions += usize::from(!record.whole.is_avoided());
            record.whole.on_silence(now);
            self.troubled.insert(backend);
        }
    }

    /// The backend has given output, or its engine says that it is at work.
    pub fn on_sign_of_work(&mut self, now: Duration, backend: BackendId) {
        if let Some(record) = self.backends.get_mut(&backend) {
            record.last_answer = now;
            if record.patience.take().is_some() {
                record.whole.on_end_of_silence();
            }
        }
    }

    /// An attempt still has no answer. Returns whether it should move to another backend. A long generation looks like
    /// silence, so only trials move until one of those has shown that the backend is at fault.
    pub fn on_unanswered(&mut self, now: Duration, attempt: Attempt) -> bool {
        let Some(record) = self.backends.get_mut(&attempt.backend) else { return false };
        record.last_unanswered = Some(now);
        // An attempt asks once a tick, and leaves at the nearest.
        record.patience.is_some_and(|patience| now + LONGEST_TICK / 2 >= attempt.began + patience)
            && (attempt.is_trial || record.whole.is_set_aside())
    }

    /// Forgets old failures, and sets the backend aside wherever it fails far more than its peers.
    pub fn review(&mut self, now: Duration, backend: BackendId) {
        if !self.troubled.contains(&backend) {
            return;
        }
        let Some(mut record) = self.backends.remove(&backend) else { return };
        let pool = &record.pool;
        record.whole.review(now, |kind, since| {
            let peers = self.backends.values().filter(|peer| peer.pool == *pool);
            tally(peers.map(|peer| (peer, &peer.whole)), kind, since)
        });
        for (scope, breaker) in &mut record.scopes {
            breaker.review(now, |kind, since| {
                let peers = self.backends.values().filter_map(|peer| Some((peer, peer.scopes.peek(scope)?)));
                tally(peers, kind, since)
            });
        }
        if !record.whole.has_episode() {
            record.patience = None;
            if record.scopes.iter().all(|(_, breaker)| !breaker.has_episode()) {
                self.troubled.remove(&backend);
            }
        }
        self.backends.insert(backend, record);
    }

    /// Returns whether any requests have ceased to avoid the backend since the last call, however briefly they did.
    pub fn take_recovery(&mut self, backend: BackendId) -> bool {
        let Some(record) = self.backends.get_mut(&backend) else { return false };
        let avoided = record.avoided_breakers();
        avoided < std::mem::replace(&mut record.suspicions, avoided)
    }

    /// Returns whether some requests avoid the backend.
    pub fn is_avoided(&self, backend: BackendId) -> bool {
        self.backends.get(&backend).is_some_and(|record| {
            record.whole.is_avoided() || record.scopes.iter().any(|(_, breaker)| breaker.is_avoided())
        })
    }

    /// Returns the message of the finding `backend_failing`, if the backend is set aside for any requests.
    pub fn finding(&self, backend: BackendId) -> Option<String> {
        let record = &self.backends[self.troubled.get(&backend)?];
        let advice =
            "except trial requests, and returns to service once those succeed; read the engine's log";
        if let Some(ejection) = record.whole.ejection() {
            return Some(format!("{ejection}. It gets no requests that another backend can take, {advice}"));
        }
        let failing = record.scopes.iter().filter_map(|(scope, breaker)| Some((scope, breaker.ejection()?)));
        let (scope, ejection) = failing.clone().min_by_key(|(_, ejection)| ejection.at)?;
        let form = if scope.streams { "streams" } else { "unstreamed requests" };
        let model = if scope.model.is_empty() { String::new() } else { format!(" for {}", scope.model) };
        let others = match failing.count() - 1 {
            0 => String::new(),
            count => format!(", and {count} more such kinds of request"),
        };
        Some(format!(
            "{ejection}. This concerns {form}{model} on {}{others}. It gets none that another backend can \
             take, {advice}",
            scope.path
        ))
    }

    fn record_for(&mut self, attempt: Attempt) -> Option<&mut BackendRecord> {
        self.backends.get_mut(&attempt.backend).filter(|record| attempt.began >= record.since)
    }
}

impl BackendRecord {
    fn avoided_breakers(&self) -> usize {
        let scopes = self.scopes.iter().map(|(_, breaker)| breaker);
        scopes.chain([&self.whole]).filter(|breaker| breaker.is_avoided()).count()
    }

    /// Returns the breakers that a request of this scope depends on.
    fn breakers(&self, scope: &Scope) -> impl Iterator<Item = &Breaker> {
        std::iter::once(&self.whole).chain(self.scopes.peek(scope))
    }

    fn scope_mut(&mut self, scope: &Scope) -> &mut Breaker {
        self.scopes.get_or_insert_mut_ref(scope, Breaker::default)
    }
}

/// Counts the peers' results since a time. Peers that are broken too are left out, or each would excuse the other.
fn tally<'d>(
    peers: impl Iterator<Item = (&'d BackendRecord, &'d Breaker)>,
    kind: FailureKind,
    since: Duration,
) -> Tally {
    let mut sum = Tally::default();
    for (peer, breaker) in peers {
        let own = breaker.recent.tally(kind, since);
        let is_broken = breaker.is_set_aside()
            || peer.whole.is_set_aside()
            || breaker.serves_nothing()
            || breaker.has_evidence() && own.failed == own.ended;
        if !is_broken {
            sum.failed += own.failed;
            sum.ended += own.ended;
        }
    }
    sum
}

#[cfg(test)]
mod tests;
