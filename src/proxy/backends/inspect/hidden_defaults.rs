//! Sends the requests by which logprobs give away the defaults that no route of an engine reports.

use std::time::Duration;

use serde_json::{Map, Value as Json};
use tokio::time::{Instant, timeout_at};

use super::client::{EngineClient, is_transient};
use crate::core::engine::{DefaultsLayer, EngineSettings, Evidence, Param, Route, Support, Value};
use crate::core::measure::defaults::{DefaultRecovery, Recovered};
use crate::core::measure::logprobs::Completion;
use crate::proxy::backends::measure::MeasuringClient;

/// The most requests that one inspection has the engine run. The first only fills the cache.
pub const MAX_RECOVERY_REQUESTS: u64 =
    1 + DefaultRecovery::PARAMS.len() as u64 * DefaultRecovery::MAX_REQUESTS;
/// A backend that returns waits for its inspection, so what is not done by then is left to the next one.
const TIME_BUDGET: Duration = Duration::from_secs(4);
/// So many tries are made at one inspection after another. A busy engine may fail them all, so more follow slowly.
const QUICK_TRIES: u32 = 5;
const SLOW_TRIES_EVERY: Duration = Duration::from_secs(600);

/// What has been learnt since the engine started.
#[derive(Clone, Default)]
pub struct HiddenDefaults {
    /// How many requests this inspection may have had the engine run.
    pub requests: u64,
    /// Whether the next inspection will try to learn more.
    pub is_unfinished: bool,
    searches: Vec<Search>,
}

#[derive(Clone)]
struct Search {
    recovery: DefaultRecovery,
    tries: u32,
    next_try: Instant,
    result: Option<Recovered>,
}

/// What a recovery needs to know of a backend.
pub struct RecoveryTarget<'a> {
    pub client: &'a EngineClient<'a>,
    pub model: Option<&'a str>,
    pub settings: &'a EngineSettings,
    pub ranks: usize,
    pub is_paused: bool,
}

enum RecoveryError {
    Refused,
    /// The engine may answer next time.
    Busy,
}

struct RecoverySession<'a> {
    target: &'a RecoveryTarget<'a>,
    route: &'a Route,
    deadline: Instant,
    requests: u64,
}

impl HiddenDefaults {
    /// Goes on from `earlier`, which is what was learnt of this start of the engine.
    pub async fn recover(target: &RecoveryTarget<'_>, earlier: Option<&Self>) -> Self {
        let route = target.settings.chat().filter(|route| route.logprobs_show_defaults);
        let Some(route) = route.filter(|_| target.client.pool.measure) else { return Self::default() };
        let mut session =
            RecoverySession { target, route, deadline: Instant::now() + TIME_BUDGET, requests: 0 };
        let search_for = |param| {
            let mut earlier = earlier.into_iter().flat_map(|earlier| &earlier.searches);
            earlier
                .find(|search| search.recovery.param == param)
                .cloned()
                .unwrap_or_else(|| Search::new(param))
        };
        let hidden =
            DefaultRecovery::PARAMS.into_iter().filter(|&param| is_hidden(param, route, target.settings));
        let mut searches = Vec::from_iter(hidden.map(search_for));
        // On a slow engine, one that starts over and over must not take all the time.
        searches.sort_by_key(|search| search.recovery.earlier_tries);
        for search in &mut searches {
            if target.is_paused || search.result.is_some() || search.next_try > Instant::now() {
                continue;
            }
            match session.finish(&mut search.recovery).await {
                Ok(result) => search.end_try(result),
                Err(RecoveryError::Refused) => search.end_try(Recovered::NotObservable),
                Err(RecoveryError::Busy) => search.count_try(),
            }
        }
        let is_open = |search: &Search| search.result.is_none() && search.tries < QUICK_TRIES;
        let is_unfinished = !target.is_paused && searches.iter().any(is_open);
        Self { requests: session.requests, is_unfinished, searches }
    }

    pub fn apply_to(&self, settings: &mut EngineSettings) {
        for Search { recovery: DefaultRecovery { param, .. }, result, .. } in &self.searches {
            match result {
                Some(Recovered::Value(value)) => {
                    settings.model.set(*param, Value::Number(*value), Evidence::Probed)
                }
                Some(Recovered::Neutral) => settings.learn_neutral_default(*param),
                _ => {}
            }
        }
    }
}

impl Search {
    fn new(param: Param) -> Self {
        Self { recovery: DefaultRecovery::new(param, 0), tries: 0, next_try: Instant::now(), result: None }
    }

    fn end_try(&mut self, result: Recovered) {
        if result == Recovered::Inexact {
            self.count_try();
            self.recovery = DefaultRecovery::new(self.recovery.param, self.tries);
        } else {
            self.result = Some(result);
        }
    }

    fn count_try(&mut self) {
        self.tries = self.tries.saturating_add(1);
        if self.tries >= QUICK_TRIES {
            self.next_try = Instant::now() + SLOW_TRIES_EVERY;
        }
    }
}

impl RecoverySession<'_> {
    async fn finish(&mut self, recovery: &mut DefaultRecovery) -> Result<Recovered, RecoveryError> {
        if self.requests == 0 {
            self.ensure_it_generates().await?;
            // A cache hit gives other logits than a miss, so the prompt is cached before any reply counts.
            self.send(recovery.next_request()).await?;
        }
        loop {
            let reply = self.send(recovery.next_request()).await?;
            if let Some(result) = recovery.add_reply(reply) {
                return Ok(result);
            }
        }
    }

    async fn ensure_it_generates(&self) -> Result<(), RecoveryError> {
        let client = MeasuringClient::standalone(*self.target.client, self.target.settings);
        match timeout_at(self.deadline, client.may_generate()).await {
            Ok(Ok(true)) => Ok(()),
            Ok(Ok(false)) => Err(RecoveryError::Refused),
            _ => Err(RecoveryError::Busy),
        }
    }

    async fn send(&mut self, mut body: Map<String, Json>) -> Result<Completion, RecoveryError> {
        let RecoveryTarget { client, model, ranks, .. } = self.target;
        if let Some(model) = *model {
            body.insert("model".into(), model.into());
        }
        // Each rank has a cache of its own, so there every request is made to miss.
        if *ranks > 1 && self.route.salts {
            body.insert("cache_salt".into(), format!("tokenweir-{:016x}", fastrand::u64(..)).into());
        }
        let time_left = self.deadline.saturating_duration_since(Instant::now());
        if time_left.is_zero() {
            return Err(RecoveryError::Busy);
        }
        self.requests += 1;
        let body = Json::from(body).to_string().into();
        let reply = client.fetch("/v1/chat/completions", Some(body), time_left).await;
        match reply {
            Ok(reply) if reply.status.is_success() => {
                let completion = Completion::parse(&reply.body).ok();
                completion.filter(|completion| !completion.steps.is_empty()).ok_or(RecoveryError::Refused)
            }
            Ok(reply) if !is_transient(reply.status) => Err(RecoveryError::Refused),
            _ => Err(RecoveryError::Busy),
        }
    }
}

/// Returns whether chat takes this default from the model, and no route has shown it.
fn is_hidden(param: Param, chat: &Route, settings: &EngineSettings) -> bool {
    let field = &chat.fields[param];
    field.support == Support::Honoured
        && field.default == [DefaultsLayer::Model]
        && settings.model.0[param].as_ref().is_none_or(|known| known.evidence < Evidence::Probed)
        && !settings.overrides.iter().any(|setting| setting.effect.params().contains(&param))
}
