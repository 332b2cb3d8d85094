//! A statement of what one key ran with over a period, from the audit log alone.
//!
//! The log is read twice: first for the key's requests, and then for the lines that describe the configurations,
//! experiments and backends that those requests name.

mod context;
mod tally;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;

use jiff::Timestamp;
use lru::LruCache;
use serde::Serialize;

pub use self::context::Context;
pub use self::tally::{Groups, Tally};
use crate::core::engine::Outcome;
use crate::core::record::view::{ConfirmationView, LineError, LineView, ParamsView, RequestView};
use crate::tools::report::Period;

const MAX_CONFIGURATIONS: usize = 256;
const MAX_PROFILES: usize = 256;
const MAX_BACKENDS: usize = 1024;
/// The most values of one parameter, outcomes or warnings that are told apart.
const MAX_VALUES: usize = 32;
/// A confirmation follows its request within seconds, so it is looked for among this many.
const RECENT_REQUESTS: NonZeroUsize = NonZeroUsize::new(200_000).unwrap();

/// Which requests a statement is about.
#[derive(Serialize)]
pub struct Scope {
    /// `None` stands for all callers.
    pub key: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

#[derive(Serialize)]
pub struct Statement {
    #[serde(flatten)]
    pub scope: Scope,
    pub requests: u64,
    /// It is `None` without requests.
    pub period: Option<Period>,
    /// The kinds of call. Feedback and lists of models run on no engine.
    pub surfaces: Tally<Named, MAX_VALUES>,
    pub outcomes: Tally<Named, MAX_VALUES>,
    pub warnings: Tally<Named, MAX_VALUES>,
    /// The requests whose values the engine confirmed after their records were written.
    pub confirmed_later: u64,
    /// The requests for which the engine later reported other values than their records state.
    pub contradicted: u64,
    pub configurations: Groups<ConfigurationName, ConfigurationUse, MAX_CONFIGURATIONS>,
    pub profiles: Groups<Profile, ProfileUse, MAX_PROFILES>,
    pub backends: Tally<BackendState, MAX_BACKENDS>,
    #[serde(skip)]
    recent_ids: LruCache<String, ()>,
    /// The models that were asked for, by refused requests too.
    #[serde(skip)]
    models: Tally<Named, MAX_BACKENDS>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Named {
    pub name: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ConfigurationName {
    pub config: String,
}

#[derive(Default, Serialize)]
pub struct ConfigurationUse {
    pub requests: u64,
    pub period: Option<Period>,
    /// The rules that bear on these requests, by their paths in the file. It is `None` if the log has no rules of this
    /// configuration.
    pub rules: Option<BTreeMap<String, serde_json::Value>>,
}

/// What sets apart requests that are meant to run with different values.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Profile {
    /// The path, if it is in `pass_paths`, where no rule applies.
    pub ungoverned_path: Option<String>,
    pub model: String,
    pub served_model: String,
    pub mode: String,
    /// The arm of each experiment.
    pub arms: BTreeMap<String, ArmInPhase>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ArmInPhase {
    pub arm: String,
    pub phase: String,
}

#[derive(Default, Serialize)]
pub struct ProfileUse {
    pub requests: u64,
    pub params: Groups<Named, Tally<Decision, MAX_VALUES>, { 4 * MAX_VALUES }>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Decision {
    /// The value as JSON text, or `None` if it is not known.
    pub effective: Option<String>,
    pub source: String,
    pub evidence: String,
}

/// A backend, with the ids of its settings and weights. What is not known is `None`.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct BackendState {
    /// Whether it only computed prompts, for a decode worker.
    pub prefills: bool,
    pub pool: Option<String>,
    pub backend: String,
    pub engine: Option<String>,
    pub settings: Option<String>,
    pub weights: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum StatementError {
    #[error(transparent)]
    Line(#[from] LineError),
    #[error("not an audit line: {0}")]
    Json(#[from] serde_json::Error),
    #[error("the request's time cannot be read")]
    Time(#[from] jiff::Error),
}

impl Statement {
    pub fn new(scope: Scope) -> Self {
        Self {
            scope,
            requests: 0,
            period: None,
            surfaces: Tally::default(),
            outcomes: Tally::default(),
            warnings: Tally::default(),
            confirmed_later: 0,
            contradicted: 0,
            configurations: Groups::default(),
            profiles: Groups::default(),
            backends: Tally::default(),
            recent_ids: LruCache::sparse(RECENT_REQUESTS),
            models: Tally::default(),
        }
    }

    /// Takes in a line of the first reading.
    pub fn add_line(&mut self, line: &str) -> Result<(), StatementError> {
        if let Some(request) = RequestView::parse(line)? {
            return self.add_request(&request);
        }
        if let LineView::Confirmation(ConfirmationView { id, mismatches, .. }) = LineView::parse(line)?
            && self.recent_ids.contains(&*id)
        {
            *if mismatches.is_empty() { &mut self.confirmed_later } else { &mut self.contradicted } += 1;
        }
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Result<(), StatementError> {
        let is_of_the_key = self.scope.key.is_none() || self.scope.key.as_deref() == request.key.as_deref();
        if !is_of_the_key || request.mirror.is_some() {
            return Ok(());
        }
        let time: Timestamp = request.time.parse()?;
        if !self.scope.overlaps(time, time) {
            return Ok(());
        }
        let params: ParamsView = serde_json::from_str(request.params())?;
        self.requests += 1;
        extend_period(&mut self.period, time);
        self.surfaces.count(request.surface.as_str().into());
        self.outcomes.count(Named::from(request.outcome.as_str()));
        for code in BTreeSet::from_iter(request.warnings.iter().map(|warning| warning.code.as_str())) {
            self.warnings.count(code.into());
        }
        if let Some(used) =
            self.configurations.group(ConfigurationName { config: request.config.to_string() })
        {
            used.requests += 1;
            extend_period(&mut used.period, time);
        }
        self.recent_ids.put(request.id.to_string(), ());
        if let Some(model) = request.model.as_deref().or(request.served_model.as_deref()) {
            self.models.count(model.into());
        }
        // A record names the last backend that was tried, even if none could be reached.
        let has_run =
            !matches!(request.outcome.known(), Some(Outcome::Refused | Outcome::Unavailable | Outcome::Shed));
        if let Some(backend) = request.backend.as_deref().filter(|_| has_run) {
            self.add_run(request, backend, &params);
        }
        Ok(())
    }

    /// Adds a request that was given to a backend.
    fn add_run(&mut self, request: &RequestView, backend: &str, params: &ParamsView) {
        let [pool, engine, settings, weights] =
            [&request.pool, &request.engine, &request.settings, &request.weights]
                .map(|text| text.as_deref().map(str::to_owned));
        self.backends.count(BackendState {
            prefills: false,
            pool,
            backend: backend.into(),
            engine,
            settings,
            weights,
        });
        if let Some(leg) = &request.prefill
            && let [Some(backend), pool, settings, weights] =
                [&leg.backend, &leg.pool, &leg.settings, &leg.weights]
                    .map(|text| text.as_deref().map(str::to_owned))
        {
            self.backends.count(BackendState {
                prefills: true,
                pool,
                backend,
                engine: None,
                settings,
                weights,
            });
        }
        let Some(used) = self.profiles.group(Profile::of(request)) else { return };
        used.requests += 1;
        for (name, decision) in params.iter() {
            if let Some(values) = used.params.group(name.into()) {
                values.count(Decision {
                    effective: decision.effective.map(|value| value.get().to_owned()),
                    source: decision.source.as_str().into(),
                    evidence: decision.evidence.as_str().into(),
                });
            }
        }
    }
}

impl Scope {
    fn overlaps(&self, start: Timestamp, end: Timestamp) -> bool {
        self.since.is_none_or(|since| end >= since) && self.until.is_none_or(|until| start < until)
    }
}

fn extend_period(period: &mut Option<Period>, time: Timestamp) {
    period.get_or_insert(Period { first: time, last: time }).include(time);
}

impl Profile {
    fn of(request: &RequestView) -> Self {
        let arms = request.experiments.iter().filter_map(|(name, exposure)| {
            let (arm, phase) = (exposure.arm.as_deref()?.into(), exposure.phase.as_deref()?.into());
            Some((name.to_owned(), ArmInPhase { arm, phase }))
        });
        Self {
            ungoverned_path: request
                .path
                .as_deref()
                .filter(|_| request.governed == Some(false))
                .map(Into::into),
            model: request.model.as_deref().or(request.served_model.as_deref()).unwrap_or_default().into(),
            served_model: request.served_model.as_deref().unwrap_or_default().into(),
            mode: request.mode.as_ref().map(|mode| mode.as_str()).unwrap_or_default().into(),
            arms: arms.collect(),
        }
    }
}

impl From<&str> for Named {
    fn from(name: &str) -> Self {
        Self { name: name.into() }
    }
}
