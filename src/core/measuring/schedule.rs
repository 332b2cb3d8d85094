//! The profiles of one backend: which is measured next, and which differ. Times count from the gateway's start.

use std::time::Duration;

use super::SamplerProfile;
use crate::core::drift::join;
use crate::core::engine::Engine;
use crate::core::fleet::SamplingChoice;
use crate::core::measure::logprobs::Completion;
use crate::core::measure::sampler::{SamplerMeasurement, SamplerResult, SamplerVerdict, USUAL_TOKENS};
use crate::core::record::MeasurementRecord;

/// The most profiles that only traffic has shown.
const MAX_FROM_TRAFFIC: usize = 8;
/// A profile's count of requests halves in this time.
const USE_HALF_LIFE: Duration = Duration::from_secs(60);
/// Values that change with each request never come this often, and so displace no others.
const MIN_REQUESTS_TO_DISPLACE: u64 = 2;
/// Any values displace those whose count has fallen below this, which takes a single request some minutes.
const RARE: f64 = 0.05;
const UNUSED_FOR: Duration = Duration::from_secs(3600);
/// The pause after an engine has shown that it cannot be measured, and the longest after failures.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const FAILURES_PER_MEASUREMENT: u32 = 5;
/// How much later than its due time a profile takes its turn: if it is a repeat (half as much while it differs), if
/// no arm or request is known to use it, and for each so many tokens that its first measurement has had.
const REPEAT_DELAY: Duration = Duration::from_secs(600);
const UNUSED_DELAY: Duration = Duration::from_secs(120);
const TURN_DELAY: Duration = Duration::from_secs(30);
const TOKENS_PER_TURN: u64 = 256;
/// A difference is gone if it has not shown in this many times the tokens that it took to show.
const TIMES_TO_DISPROVE: u64 = 10;
/// The most profiles that the finding names.
const MAX_NAMED: usize = 3;

#[derive(Default)]
pub struct SamplerSchedule {
    profiles: Vec<ScheduledProfile>,
}

pub struct ScheduledProfile {
    pub profile: SamplerProfile,
    /// The line that was last written for it.
    pub latest: Option<MeasurementRecord>,
    is_configured: bool,
    traffic: Option<ProfileUse>,
    /// When it became new to the engine as that runs now, or else when its last measurement ended.
    since: Duration,
    /// How that measurement ended. It is `None` while the profile is new.
    ending: Option<Ending>,
    /// The requests that have failed in a row, and when the next may be sent.
    failures: u32,
    retry_at: Duration,
    open: Option<OpenMeasurement>,
    /// The result that showed a difference. It stands until another disproves it.
    difference: Option<SamplerResult>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Measured,
    Unmeasurable,
}

struct ProfileUse {
    choice: SamplingChoice,
    requests: f64,
    last_at: Duration,
}

struct OpenMeasurement {
    id: String,
    measurement: SamplerMeasurement,
    tokens: u64,
    has_raised: bool,
}

/// What came of one request.
pub enum Turn {
    Reply(Completion),
    /// The engine found fault with it, for this reason.
    Refused(String),
    /// It failed for this reason, and may work later.
    Failed(String),
    /// The measurement ends without a result, as on an engine that only embeds.
    Skipped,
}

impl SamplerSchedule {
    /// Takes the profiles of a new configuration or new settings. `plan` gives those that traffic would now run with.
    /// A profile that is still there keeps its results.
    pub fn replan(
        &mut self,
        now: Duration,
        configured: Vec<SamplerProfile>,
        plan: impl Fn(&SamplingChoice) -> Option<SamplerProfile>,
    ) {
        let mut old = std::mem::take(&mut self.profiles);
        let uses = Vec::from_iter(old.iter_mut().filter_map(|scheduled| scheduled.traffic.take()));
        let from_traffic = uses.into_iter().filter_map(|used| Some((plan(&used.choice)?, Some(used))));
        let mut new: Vec<ScheduledProfile> = Vec::new();
        for (profile, traffic) in configured.into_iter().map(|profile| (profile, None)).chain(from_traffic) {
            match new.iter_mut().find(|known| known.profile.runs_like(&profile)) {
                Some(known) => {
                    known.profile.add_arms(&profile.arms);
                    known.traffic = traffic;
                }
                None => new.push(ScheduledProfile::new(now, profile, traffic)),
            }
        }
        for fresh in new {
            let Some(index) = old.iter().position(|known| known.profile.runs_like(&fresh.profile)) else {
                self.profiles.push(fresh);
                continue;
            };
            let mut kept = old.swap_remove(index);
            kept.add_arms(now, &fresh.profile);
            let ScheduledProfile { profile, is_configured, traffic, .. } = fresh;
            self.profiles.push(ScheduledProfile { profile, is_configured, traffic, ..kept });
        }
    }

    /// Notes so many requests that have run with this profile, of which `choice` is an example.
    pub fn add_traffic(
        &mut self,
        now: Duration,
        profile: SamplerProfile,
        choice: SamplingChoice,
        requests: u64,
    ) {
        let mut used = ProfileUse { choice, requests: requests as f64, last_at: now };
        if let Some(known) = self.profiles.iter_mut().find(|known| known.profile.runs_like(&profile)) {
            used.requests += known.recent_requests(now);
            known.traffic = Some(used);
            known.add_arms(now, &profile);
            return;
        }
        let from_traffic = || self.profiles.iter().enumerate().filter(|(_, known)| !known.is_configured);
        if from_traffic().count() >= MAX_FROM_TRAFFIC {
            // A difference must not be forgotten because other values are more common.
            let others = from_traffic().filter(|(_, known)| known.difference.is_none());
            let rarest = others
                .map(|(index, known)| (index, known.recent_requests(now)))
                .min_by(|a, b| a.1.total_cmp(&b.1));
            let is_common = |theirs: f64| requests >= MIN_REQUESTS_TO_DISPLACE && used.requests > theirs;
            match rarest {
                Some((index, theirs)) if is_common(theirs) || theirs < RARE => self.profiles.remove(index),
                _ => return,
            };
        }
        self.profiles.push(ScheduledProfile::new(now, profile, Some(used)));
    }

    /// Forgets the profiles that only traffic had shown, and that it has long stopped using.
    pub fn forget_unused(&mut self, now: Duration) {
        for scheduled in &mut self.profiles {
            scheduled.traffic.take_if(|used| now >= used.last_at + UNUSED_FOR);
        }
        self.profiles.retain(|scheduled| scheduled.is_configured || scheduled.traffic.is_some());
    }

    /// The engine may run otherwise than it did, so every profile is new. Differences stand until they are disproved.
    pub fn start_over(&mut self, now: Duration) {
        for scheduled in &mut self.profiles {
            scheduled.make_new(now);
            scheduled.open = None;
            scheduled.failures = 0;
            scheduled.retry_at = now;
        }
    }

    /// Returns the profile whose turn it is, if any is due. A profile is due again `every` so long after a measurement.
    pub fn next_due(&mut self, now: Duration, every: Duration) -> Option<&mut ScheduledProfile> {
        let due = self
            .profiles
            .iter_mut()
            .filter(|scheduled| scheduled.due_at(every).max(scheduled.retry_at) <= now);
        due.min_by_key(|scheduled| scheduled.due_at(every).saturating_add(scheduled.delay(now)))
    }

    pub fn profiles(&self) -> &[ScheduledProfile] {
        &self.profiles
    }

    /// Returns the message of `sampler_differs`, if any profile differs.
    pub fn finding(&self) -> Option<String> {
        let differences = Vec::from_iter(self.profiles.iter().filter_map(ScheduledProfile::difference));
        let more = match differences.len().saturating_sub(MAX_NAMED) {
            0 => String::new(),
            more => format!("; {more} more sets of values differ"),
        };
        let named = join(differences.into_iter().take(MAX_NAMED))?;
        Some(format!("{named}{more}; check any proxy before the engine, its flags, and generation_config"))
    }
}

impl ScheduledProfile {
    fn new(now: Duration, profile: SamplerProfile, traffic: Option<ProfileUse>) -> Self {
        Self {
            profile,
            latest: None,
            is_configured: traffic.is_none(),
            traffic,
            since: now,
            ending: None,
            failures: 0,
            retry_at: now,
            open: None,
            difference: None,
        }
    }

    /// Returns whether it has been measured since the engine last changed.
    pub fn is_repeat(&self) -> bool {
        self.ending.is_some()
    }

    /// Returns the measurement that is under way, and its id. If there is none, `start` gives the id and the nonce for one.
    pub fn measurement(
        &mut self,
        engine: &Engine,
        start: impl FnOnce() -> (String, u64),
    ) -> (&str, &SamplerMeasurement) {
        let is_routine = self.is_repeat() && self.difference.is_none();
        let open = self.open.get_or_insert_with(|| {
            // A small difference took many tokens to show, and fewer would clear it by missing it.
            let found_after = self.difference.as_ref().and_then(|result| result.found_after).unwrap_or(0);
            let (least, most) = USUAL_TOKENS.into_inner();
            let tokens = (2 * found_after).clamp(least, most)..=most;
            let (id, nonce) = start();
            let measurement = SamplerMeasurement::new(self.profile.claim, engine, tokens, nonce);
            let measurement = if is_routine { measurement.repeated() } else { measurement };
            OpenMeasurement { id, measurement, tokens: 0, has_raised: false }
        });
        (&open.id, &open.measurement)
    }

    /// Returns the result of the measurement that is under way, as far as it has come.
    pub fn result_so_far(&self) -> Option<SamplerResult> {
        Some(self.open.as_ref()?.measurement.result())
    }

    /// Takes in a request of the measurement. Returns its id and result if it has ended, or has just shown a difference.
    pub fn add(&mut self, now: Duration, turn: Turn) -> Option<(String, SamplerResult)> {
        let open = self.open.as_mut()?;
        self.failures = if matches!(turn, Turn::Failed(_)) { self.failures + 1 } else { 0 };
        let mut trouble = None;
        match turn {
            Turn::Reply(reply) => open.measurement.add_reply(reply),
            Turn::Refused(reason) => {
                open.measurement.add_refusal();
                trouble = Some(reason);
            }
            Turn::Failed(reason) => {
                open.measurement.add_failure();
                self.retry_at = now + Duration::from_secs(1 << self.failures.min(12)).min(LONGEST_PAUSE);
                trouble = Some(reason);
            }
            Turn::Skipped => {
                self.end(now, Ending::Unmeasurable);
                return None;
            }
        }
        let (id, mut result) = (open.id.clone(), open.measurement.result());
        open.tokens = result.tokens;
        let gives_up = self.failures >= FAILURES_PER_MEASUREMENT;
        let has_ended = gives_up || open.measurement.next_request().is_none();
        let differs = result.verdict == SamplerVerdict::Differs;
        let is_news = differs && !std::mem::replace(&mut open.has_raised, true);
        if differs {
            self.difference = Some(result.clone());
        } else if gives_up {
            // It was cut short of the tokens that would have cleared a difference.
            result.verdict = SamplerVerdict::TooLittleEvidence;
            result.message = format!("its requests failed after {} tokens", result.tokens);
        } else if has_ended {
            let ended = self.difference.take_if(|difference| disproves(&result, difference));
            result.clears = ended.is_some() && result.verdict != SamplerVerdict::Consistent;
        }
        if let Some(reason) = trouble
            && !differs
        {
            result.message += &format!(" ({reason})");
        }
        if has_ended {
            let is_unobservable = result.verdict == SamplerVerdict::NotObservable;
            self.end(now, if is_unobservable { Ending::Unmeasurable } else { Ending::Measured });
        }
        (has_ended || is_news).then_some((id, result))
    }

    /// Returns whether a measurement has begun and not ended.
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Returns a clause that says what differs, if anything does.
    pub fn difference(&self) -> Option<String> {
        Some(format!("for {}, {}", self.profile.title(), self.difference.as_ref()?.message))
    }

    fn end(&mut self, now: Duration, ending: Ending) {
        self.open = None;
        self.since = now;
        self.ending = Some(ending);
    }

    fn make_new(&mut self, now: Duration) {
        self.since = now;
        self.ending = None;
    }

    /// A report learns of an arm's sampler only from a line that names the arm, so a new arm needs a new line.
    fn add_arms(&mut self, now: Duration, other: &SamplerProfile) {
        if self.profile.add_arms(&other.arms) && self.ending == Some(Ending::Measured) {
            self.make_new(now);
        }
    }

    fn due_at(&self, every: Duration) -> Duration {
        match self.ending {
            None => self.since,
            Some(Ending::Measured) => self.since.saturating_add(every),
            Some(Ending::Unmeasurable) => self.since.saturating_add(every.max(LONGEST_PAUSE)),
        }
    }

    /// The delays are bounded, so that no stream of new profiles starves the others.
    fn delay(&self, now: Duration) -> Duration {
        let is_used = !self.profile.arms.is_empty() || self.recent_requests(now) > 0.0;
        let unused = if is_used { Duration::ZERO } else { UNUSED_DELAY };
        if self.is_repeat() {
            return unused + if self.difference.is_some() { REPEAT_DELAY / 2 } else { REPEAT_DELAY };
        }
        let turns = self.open.as_ref().map_or(0, |open| open.tokens / TOKENS_PER_TURN);
        unused + TURN_DELAY * turns as u32
    }

    fn recent_requests(&self, now: Duration) -> f64 {
        self.traffic.as_ref().map_or(0.0, |used| {
            used.requests * 0.5_f64.powf(now.saturating_sub(used.last_at).div_duration_f64(USE_HALF_LIFE))
        })
    }
}

/// Narrow filters leave too few choices to confirm a temperature, so such values never measure as consistent. That one
/// of the filters is dropped still shows within a few tokens.
fn disproves(result: &SamplerResult, difference: &SamplerResult) -> bool {
    let would_have_shown =
        |tokens: u64| result.tokens >= (TIMES_TO_DISPROVE * tokens).max(*USUAL_TOKENS.start());
    match result.verdict {
        SamplerVerdict::Consistent => true,
        SamplerVerdict::TooLittleEvidence => difference.found_after.is_some_and(would_have_shown),
        SamplerVerdict::Differs | SamplerVerdict::NotObservable => false,
    }
}
