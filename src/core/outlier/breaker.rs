//! A circuit breaker: the evidence against one backend, for one scope or for all, and what follows from it.

use std::fmt;
use std::time::Duration;

use strum::{EnumCount, VariantArray};

use super::recent::{RecentResults, Tally};
use super::{Attempt, AttemptFailure, FailureKind, TRIAL_WAIT};

// Evidence is a score, from which each success takes 1.
const FAILURE: u32 = 4;
/// A failure counts twice once another backend has served the same request.
const PROOF: u32 = 4;
/// A trial is an ordinary request that affinity did not choose, so its failure says more.
const FAILED_TRIAL: u32 = 6;
/// Failures that may be the requests' own doing raise the score no further than this.
const SUSPECT: u32 = 8;
const CLEARED: u32 = 4;
const EJECTABLE: u32 = 16;
const MAX_SCORE: u32 = 24;

/// A backend is set aside only if its share of failures is this many times its peers'.
const TIMES_THE_PEERS: u64 = 4;
const MIN_PEER_SUCCESSES: u32 = 2;
/// Peers get this long to fail the requests that have been steered to them, and a health check to show an outage.
const MIN_EPISODE: Duration = Duration::from_secs(1);
const TRIALS_TO_RETURN: u8 = 5;

/// The pause after a suspect's first failed trial. Each pause is twice the last.
const SUSPECT_PAUSE: Duration = Duration::from_millis(250);
const EJECTION_PAUSE: Duration = Duration::from_secs(5);
const MAX_PAUSE: Duration = Duration::from_secs(20);
/// The time from a trial that has not ended to the next one.
const TRIAL_INTERVAL: Duration = Duration::from_secs(1);
/// The same, for a backend that is set aside and has passed none.
const FIRST_TRIAL_INTERVAL: Duration = Duration::from_secs(10);
/// Without a failure for this long, a backend is no longer watched or suspect.
const SUSPICION_LASTS: Duration = Duration::from_secs(30);
/// Without a failure for this long, an ejection is forgotten: there may be no request left to try it with.
const EJECTION_LASTS: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Breaker {
    pub recent: RecentResults,
    episode: Option<Box<Episode>>,
    /// When the last ejection ended, and the pause that it had reached.
    last_return: Option<(Duration, Duration)>,
}

/// The time from a failure until the backend is trusted again.
struct Episode {
    stage: Stage,
    began: Duration,
    score: u32,
    failures: [u32; FailureKind::COUNT],
    successes: u32,
    /// Whether it has served a request that was sent in this episode. Earlier ones may end well though it has broken.
    has_served: bool,
    /// Whether another backend has served a request that this one failed.
    has_proof: bool,
    last_failure: Duration,
    /// The prefix of the last request that failed.
    failed_prefix: Option<u64>,
    next_trial: Duration,
    /// When the due trial first passed a request over.
    passed_over_at: Option<Duration>,
    pause: Duration,
}

#[derive(Clone, Copy)]
enum Stage {
    /// It gets requests as usual.
    Watched,
    /// It gets only trials, in quick succession.
    Suspect,
    /// It gets only trials, after long pauses. `passed` counts those that it has served in a row.
    SetAside { ejection: Ejection, passed: u8 },
}

/// The comparison that set a backend aside.
#[derive(Clone, Copy)]
pub struct Ejection {
    pub at: Duration,
    kind: FailureKind,
    own: Tally,
    peers: Tally,
}

impl Breaker {
    pub fn has_episode(&self) -> bool {
        self.episode.is_some()
    }

    /// Returns whether a retry elsewhere or failed trials speak against the backend.
    pub fn has_evidence(&self) -> bool {
        self.episode.as_ref().is_some_and(|episode| episode.has_proof || episode.score >= EJECTABLE)
    }

    /// Returns whether it has ample evidence against it, and has served nothing that was sent since it began to fail.
    pub fn serves_nothing(&self) -> bool {
        self.episode.as_ref().is_some_and(|episode| episode.score >= EJECTABLE && !episode.has_served)
    }

    pub fn is_avoided(&self) -> bool {
        self.episode.as_ref().is_some_and(|episode| !matches!(episode.stage, Stage::Watched))
    }

    pub fn is_doubted(&self) -> bool {
        self.is_avoided() || self.has_evidence()
    }

    pub fn is_set_aside(&self) -> bool {
        self.ejection().is_some()
    }

    /// Returns whether the failures are the backend's own, as against the requests' or the load's.
    pub fn is_known_to_fail(&self) -> bool {
        let is_proven = |episode: &Episode| episode.has_proof && episode.kind() != FailureKind::Busy;
        self.is_set_aside() || self.is_avoided() && self.episode.as_deref().is_some_and(is_proven)
    }

    pub fn ejection(&self) -> Option<Ejection> {
        match self.episode.as_ref()?.stage {
            Stage::SetAside { ejection, .. } => Some(ejection),
            Stage::Watched | Stage::Suspect => None,
        }
    }

    /// Returns whether a request with this prefix is the next trial. It is taken only once the trial has passed
    /// requests over for `wait`, and longer if it has the prefix that failed last.
    pub fn claim_trial(&mut self, now: Duration, prefix: u64, mut wait: Duration) -> bool {
        let Some(episode) = &mut self.episode else { return false };
        let interval = match episode.stage {
            Stage::Watched => return false,
            Stage::SetAside { passed: 0, .. } => FIRST_TRIAL_INTERVAL,
            Stage::Suspect | Stage::SetAside { .. } => TRIAL_INTERVAL.max(episode.suspect_pause()),
        };
        if episode.failed_prefix == Some(prefix) {
            wait += TRIAL_WAIT;
        }
        if now < episode.next_trial || now < *episode.passed_over_at.get_or_insert(now) + wait {
            return false;
        }
        episode.passed_over_at = None;
        episode.next_trial = now + interval;
        true
    }

    pub fn on_success(&mut self, now: Duration, attempt: Attempt, answered_in: Duration) {
        self.recent.push_success(now, Some(answered_in));
        let Some(episode) = &mut self.episode else { return };
        episode.successes = episode.successes.saturating_add(1);
        episode.has_served |= attempt.began >= episode.began;
        episode.score = episode.score.saturating_sub(1);
        match &mut episode.stage {
            Stage::SetAside { ejection, .. } if attempt.began < ejection.at => {}
            Stage::SetAside { passed, .. } => {
                *passed += 1;
                episode.next_trial = now;
                if *passed == TRIALS_TO_RETURN {
                    self.last_return = Some((now, episode.pause));
                    self.episode = None;
                }
            }
            _ if episode.score == 0 => self.episode = None,
            Stage::Suspect if episode.score <= CLEARED => episode.stage = Stage::Watched,
            Stage::Suspect if attempt.is_trial => episode.next_trial = now,
            Stage::Suspect | Stage::Watched => {}
        }
        self.on_end_of_silence();
    }

    pub fn on_failure(&mut self, now: Duration, prefix: u64, attempt: Attempt, failure: AttemptFailure) {
        let episode = self.episode.get_or_insert_with(|| Episode::new(now));
        let count = &mut episode.failures[failure.kind as usize];
        *count = count.saturating_add(1);
        episode.last_failure = now;
        episode.failed_prefix = Some(prefix);
        if attempt.is_trial && failure.was_relayed {
            episode.raise(FAILED_TRIAL, MAX_SCORE);
        } else {
            episode.raise(FAILURE, if attempt.is_trial && episode.has_proof { MAX_SCORE } else { SUSPECT });
        }
        if let Stage::SetAside { passed, .. } = &mut episode.stage {
            *passed = 0;
        }
        if attempt.is_trial {
            episode.pause = (2 * episode.pause).clamp(SUSPECT_PAUSE, MAX_PAUSE);
            episode.next_trial = now + episode.pause;
            episode.passed_over_at = None;
        }
    }

    /// Another backend has served a request that this one failed.
    pub fn on_proof(&mut self) {
        let Some(episode) = &mut self.episode else { return };
        episode.has_proof = true;
        // One failure makes no suspect, even if it was surely the backend's.
        if matches!(episode.stage, Stage::Watched) {
            return;
        }
        // A silence has already taken seconds to show, and all that waits on the backend waits for the verdict.
        episode.raise(if episode.kind() == FailureKind::NoAnswer { 2 * PROOF } else { PROOF }, MAX_SCORE);
    }

    /// A request that this backend failed has failed on another too.
    pub fn on_excuse(&mut self, now: Duration, attempt: Attempt, kind: FailureKind) {
        let is_set_aside = self.is_set_aside();
        let Some(episode) = &mut self.episode else { return };
        let count = &mut episode.failures[kind as usize];
        *count = count.saturating_sub(1);
        if !is_set_aside && !episode.has_proof && episode.failures[kind as usize] == episode.own().failed {
            self.episode = None;
        } else if attempt.is_trial {
            episode.next_trial = episode.next_trial.min(now + TRIAL_INTERVAL);
        }
    }

    /// The backend has had requests for long, and has answered none.
    pub fn on_silence(&mut self, now: Duration) {
        if !self.is_avoided() {
            let episode = self.episode.insert(Episode::new(now));
            episode.failures[FailureKind::NoAnswer as usize] = 1;
            episode.raise(SUSPECT, SUSPECT);
        }
    }

    /// Ends a suspicion that rests on silence alone.
    pub fn on_end_of_silence(&mut self) {
        let is_unfounded = |episode: &Episode| {
            !episode.has_proof && episode.failed_prefix.is_none() && episode.kind() == FailureKind::NoAnswer
        };
        if self.episode.as_deref().is_some_and(is_unfounded) {
            self.episode = None;
        }
    }

    /// `peers` counts the other backends' results since a time, and their failures of one kind.
    pub fn review(&mut self, now: Duration, peers: impl FnOnce(FailureKind, Duration) -> Tally) {
        let is_set_aside = self.is_set_aside();
        let lasts = if is_set_aside { EJECTION_LASTS } else { SUSPICION_LASTS };
        self.episode.take_if(|episode| now >= episode.last_failure + lasts);
        let Some(episode) = &mut self.episode else { return };
        if is_set_aside || episode.score < EJECTABLE || now < episode.began + MIN_EPISODE {
            return;
        }
        let (kind, own) = (episode.kind(), episode.own());
        let peers = peers(kind, episode.began);
        let stands_out = u64::from(own.failed) * u64::from(peers.ended)
            >= TIMES_THE_PEERS * u64::from(peers.failed) * u64::from(own.ended);
        if !stands_out || peers.ended - peers.failed < MIN_PEER_SUCCESSES {
            return;
        }
        episode.stage = Stage::SetAside { ejection: Ejection { at: now, kind, own, peers }, passed: 0 };
        episode.pause = match self.last_return {
            Some((at, pause)) if now < at + EJECTION_LASTS => (2 * pause).min(MAX_PAUSE),
            _ => EJECTION_PAUSE,
        };
        episode.next_trial = now + episode.pause;
    }
}

impl Episode {
    fn new(now: Duration) -> Box<Self> {
        Box::new(Self {
            stage: Stage::Watched,
            began: now,
            score: 0,
            failures: [0; FailureKind::COUNT],
            successes: 0,
            has_served: false,
            has_proof: false,
            last_failure: now,
            failed_prefix: None,
            next_trial: now,
            passed_over_at: None,
            pause: Duration::ZERO,
        })
    }

    /// Raises the score by `amount`, but not past `limit`.
    fn raise(&mut self, amount: u32, limit: u32) {
        self.score = self.score.max((self.score + amount).min(limit));
        // Two failures make a suspect even with a few successes between them.
        if matches!(self.stage, Stage::Watched) && self.score > FAILURE {
            self.stage = Stage::Suspect;
        }
    }

    fn suspect_pause(&self) -> Duration {
        if matches!(self.stage, Stage::Suspect) { self.pause } else { Duration::ZERO }
    }

    /// Returns the most frequent kind of failure.
    fn kind(&self) -> FailureKind {
        let kinds = FailureKind::VARIANTS.iter().copied();
        kinds.max_by_key(|&kind| self.failures[kind as usize]).unwrap_or(FailureKind::NoAnswer)
    }

    fn own(&self) -> Tally {
        let failed = self.failures.iter().fold(0, |sum: u32, &count| sum.saturating_add(count));
        Tally { failed, ended: failed.saturating_add(self.successes) }
    }
}

impl fmt::Display for Ejection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { kind, own, peers, .. } = self;
        write!(
            formatter,
            "it failed {} of {} requests, most with {}, while its peers failed {} of {} in that way",
            own.failed,
            own.ended,
            kind.description(),
            peers.failed,
            peers.ended
        )
    }
}
