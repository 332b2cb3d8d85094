//! The `[pools]` tables, and the pool that `--backend` makes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

use super::error::BuildError;
use super::prefill::{PrefillSide, pair_pools};
use super::raw::{Named, RawPool, Text};
use super::read::{build_each, parse_list, parse_optional, positive_count};
use super::secret::read_secret;
use super::{BaseUrl, Discovery, Expect, Outside, Overrides, quantity};
use crate::core::engine::{Defaults, Dialect, Engine, EngineFamily, EngineSettings};
use crate::core::measure::weights::Fingerprint;

/// One entry of `[pools]`: a group of backends that are meant to run alike.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// The listed backends. The list is empty if they are discovered.
    pub backends: Vec<BaseUrl>,
    pub discovery: Option<Discovery>,
    /// The engine that the file says they run.
    pub engine: Option<Engine>,
    /// The defaults in the `generation_config` file.
    pub declared: Option<Defaults>,
    /// The header that is sent to the engines in place of the client's.
    pub authorization: Option<HeaderValue>,
    /// The share of requests whose values are confirmed with the engine.
    pub confirm: f64,
    /// The time between two inspections of a backend.
    pub check_every: Duration,
    pub expect: Expect,
    /// The fingerprint in the file that `expect.weights` names.
    pub expected_weights: Option<Arc<Fingerprint>>,
    /// The weights change on purpose, so a difference is no finding.
    pub weights_change: bool,
    /// A backend that differs from `expect` gets no requests.
    pub exclude_drifted: bool,
    /// The most sequences that each rank runs at once, for an engine that does not state it.
    pub max_sequences: Option<u32>,
    /// It is there if these are decode workers.
    pub prefill: Option<PrefillSide>,
    /// Another pool has its prompts prefilled here, and no request comes directly.
    pub is_prefill: bool,
    /// Others send to these backends too, so a bypass cannot be detected.
    pub shared: bool,
    /// The gateway sends prompts of its own, to measure what the backends really run.
    pub measure: bool,
    /// The time after which a sampler is measured again, where the budget allows.
    pub measure_every: Duration,
}

/// The pool whose backends `--backend` sets.
const FLAG_POOL: &str = "default";
const DEFAULT_CHECK_EVERY: Duration = Duration::from_secs(5);
const MIN_CHECK_EVERY: Duration = Duration::from_millis(50);
const DEFAULT_CONFIRM: f64 = 0.01;
const DEFAULT_MEASURE_EVERY: Duration = Duration::from_secs(120);
const MIN_MEASURE_EVERY: Duration = Duration::from_secs(1);
/// It sets `measure` for the pools that do not, such as the one that `--backend` makes without a file.
pub(super) const MEASURE_VARIABLE: &str = "TOKENWEIR_MEASURE";

impl Pool {
    /// The engines that offline checks try for a pool that does not name its own.
    pub const ASSUMED: [EngineFamily; 2] = [EngineFamily::Vllm, EngineFamily::Sglang];

    /// Returns its backends' settings as far as the file tells them. `family` is used if the pool names no engine.
    pub fn assumed(&self, family: EngineFamily) -> EngineSettings {
        let engine = self.engine.clone().unwrap_or(Engine::new(family));
        EngineSettings::new(Arc::new(Dialect::of(engine)), self.declared.as_ref())
    }
}

pub(super) fn build(
    raw: &Named<RawPool>,
    outside: &Outside,
    flags: &Overrides,
) -> Result<BTreeMap<String, Pool>, BuildError> {
    let mut pools = build_each(raw, |name, pool| {
        pool.verify_one_source(name)?;
        pool.build(outside)
    })?;
    if !flags.backends.is_empty() {
        let pool = pools.entry(FLAG_POOL.into()).or_insert(RawPool::default().build(outside)?);
        pool.backends = flags.backends.clone();
        pool.discovery = None;
    }
    pair_pools(raw, &mut pools)?;
    let mut pool_by_url = BTreeMap::new();
    for (name, pool) in &pools {
        let error = |message: String| match raw.get_key_value(name.as_str()) {
            Some((located_name, _)) => BuildError::at(located_name, message),
            None => BuildError::without_position(message),
        };
        if pool.backends.is_empty() && pool.discovery.is_none() {
            return Err(error(format!(
                "pool `{name}` has no backends; write backends = [\"http://gpu-1:8000\"], or give dns or kubernetes"
            )));
        }
        for url in &pool.backends {
            if let Some(other) = pool_by_url.insert(url.as_str(), name) {
                return Err(error(format!("{url} is listed twice, in pool `{other}` and in pool `{name}`")));
            }
        }
    }
    Ok(pools)
}

impl RawPool {
    fn verify_one_source(&self, name: &Text) -> Result<(), BuildError> {
        let sources = [!self.backends.is_empty(), self.dns.is_some(), self.kubernetes.is_some()];
        if sources.into_iter().filter(|is_given| *is_given).count() > 1 {
            let message = format!("pool `{name}` takes only one of backends, dns and kubernetes");
            return Err(BuildError::at(name, message));
        }
        Ok(())
    }

    fn build(&self, outside: &Outside) -> Result<Pool, BuildError> {
        if let Some(share) = &self.confirm
            && !(0.0..=1.0).contains(share.get_ref())
        {
            return Err(BuildError::at(share, "confirm is a share of requests, from 0 to 1"));
        }
        let expect = self.expect.build()?;
        let expected_weights = parse_optional(&self.expect.weights, |path| read_weights(path, outside))?;
        let weights_change = self.weights_change.as_ref().filter(|change| *change.get_ref());
        if let Some(change) = weights_change
            && expected_weights.is_some()
        {
            let message =
                "weights_change lets the weights change, and expect.weights does not; take one of them out";
            return Err(BuildError::at(change, message));
        }
        let exclude_drifted = self.exclude_drifted.as_ref().filter(|exclude| *exclude.get_ref());
        if let Some(exclude) = exclude_drifted
            && expect.is_empty()
            && expected_weights.is_none()
        {
            let message = "exclude_drifted goes by the pool's expect table, and there is none";
            return Err(BuildError::at(exclude, message));
        }
        Ok(Pool {
            expect,
            expected_weights,
            weights_change: weights_change.is_some(),
            exclude_drifted: exclude_drifted.is_some(),
            max_sequences: positive_count(&self.max_sequences)?,
            prefill: None,
            is_prefill: false,
            shared: self.shared,
            measure: self.measure.map_or_else(|| measures_by_default(outside), Ok)?,
            measure_every: parse_optional(&self.measure_every, |text| {
                quantity::time(text, MIN_MEASURE_EVERY)
            })?
            .unwrap_or(DEFAULT_MEASURE_EVERY),
            backends: parse_list(&self.backends, str::parse)?,
            discovery: match &self.kubernetes {
                Some(service) => Some(service.build()?),
                None => parse_optional(&self.dns, Discovery::parse_dns)?,
            },
            engine: parse_optional(&self.engine, str::parse)?,
            declared: parse_optional(&self.generation_config, |path| read_defaults(path, outside))?,
            authorization: parse_optional(&self.api_key, |reference| bearer_header(reference, outside))?,
            confirm: self.confirm.as_ref().map_or(DEFAULT_CONFIRM, |share| *share.get_ref()),
            check_every: parse_optional(&self.check_every, |text| quantity::time(text, MIN_CHECK_EVERY))?
                .unwrap_or(DEFAULT_CHECK_EVERY),
        })
    }
}

fn measures_by_default(outside: &Outside) -> Result<bool, BuildError> {
    match (outside.variable)(MEASURE_VARIABLE).as_deref() {
        None | Some("" | "true") => Ok(true),
        Some("false") => Ok(false),
        Some(other) => Err(BuildError::without_position(format!(
            "the variable {MEASURE_VARIABLE} is {other:?}; set it to true or false"
        ))),
    }
}

fn read_defaults(path: &str, outside: &Outside) -> Result<Defaults, String> {
    let text = (outside.file)(&outside.folder.join(path))?;
    Defaults::declared(&text).map_err(|why| format!("{path}: {why}"))
}

fn read_weights(path: &str, outside: &Outside) -> Result<Arc<Fingerprint>, String> {
    let text = (outside.file)(&outside.folder.join(path));
    let fingerprint =
        text.and_then(|text| Fingerprint::from_reference(&text).map_err(|why| format!("{path}: {why}")));
    let fix = "`tokenweir init --weights-only --backend URL --output FILE` saves one";
    fingerprint.map(Arc::new).map_err(|why| format!("{why}; {fix}"))
}

fn bearer_header(reference: &str, outside: &Outside) -> Result<HeaderValue, String> {
    let secret = read_secret(reference, outside).map_err(|error| error.to_string())?;
    let Ok(mut header) = HeaderValue::try_from(format!("Bearer {secret}")) else {
        return Err("the key has characters that a header cannot hold".into());
    };
    header.set_sensitive(true);
    Ok(header)
}
