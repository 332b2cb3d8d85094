//! For each parameter: what was asked, what was sent, what ran, and how we know.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, OnceLock};

use serde::ser::Error;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use strum::{Display, IntoStaticStr};

use crate::core::config::Source;
use crate::core::engine::{EngineSettings, Evidence, KnownValue, Param, Route, Value};

/// The parameters that do nothing under greedy sampling.
pub(super) const FILTERS: [Param; 3] = [Param::TopP, Param::TopK, Param::MinP];

/// The ten core parameters, and any other that the client or a rule set. Copies share them, and the texts made of them,
/// until one is changed.
#[derive(Clone, Debug)]
pub struct Params(Arc<Shared>);

#[derive(Clone, Debug, Default)]
struct Shared {
    decisions: BTreeMap<Param, ParamDecision>,
    json: OnceLock<Box<RawValue>>,
    header: OnceLock<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ParamDecision {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<Value>,
    /// Absent when it is not known. Never a guess.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effective: Option<Value>,
    pub source: Source,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<Action>,
    pub evidence: Evidence,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewrite: Option<Rewrite>,
    /// The `default` that the client's other value displaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<Value>,
    /// What the shadow rules would have made of it, if that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would: Option<Would>,
    /// Whether the effective value comes from defaults that the engine was started with, which a restart can change.
    #[serde(skip)]
    pub from_engine_defaults: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Defaulted,
    Forced,
    Clamped,
    Translated,
    Ignored,
    Refused,
}

/// Why the engine runs another value than it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Rewrite {
    Greedy,
    MinTemperature,
    NotGreedy,
    BeamSearch,
    Cap,
    Context,
    LimitOffset,
    BiasLimit,
    TokenIds,
    /// The engine reported another value than our tables gave.
    Reported,
}

#[derive(Clone, Debug)]
pub struct Would {
    pub action: Action,
    /// `None` for a refusal.
    pub value: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Sampling {
    Greedy,
    Random,
    Seeded,
    Beam,
    Unknown,
}

impl Default for Params {
    fn default() -> Self {
        static UNDECIDED: LazyLock<Params> = LazyLock::new(|| {
            let decisions = Param::core().map(|param| (param, ParamDecision::default())).collect();
            Params(Arc::new(Shared { decisions, ..Shared::default() }))
        });
        UNDECIDED.clone()
    }
}

impl Params {
    pub fn iter(&self) -> impl Iterator<Item = (Param, &ParamDecision)> {
        self.0.decisions.iter().map(|(param, decision)| (*param, decision))
    }

    pub fn get(&self, param: Param) -> Option<&ParamDecision> {
        self.0.decisions.get(&param)
    }

    pub(super) fn entry(&mut self, param: Param) -> &mut ParamDecision {
        self.change().entry(param).or_default()
    }

    /// The only way to a decision that can be changed, so no text outlives what it was made of.
    fn change(&mut self) -> &mut BTreeMap<Param, ParamDecision> {
        let Shared { decisions, json, header } = Arc::make_mut(&mut self.0);
        (*json, *header) = Default::default();
        decisions
    }

    /// The effective values and their sources, as an RFC 8941 dictionary.
    pub fn header(&self) -> &str {
        self.0.header.get_or_init(|| super::header::params(self))
    }

    pub fn effective(&self, param: Param) -> Option<&Value> {
        self.get(param)?.effective.as_ref()
    }

    pub(super) fn number(&self, param: Param) -> Option<f64> {
        self.effective(param)?.number()
    }

    pub fn sampling(&self) -> Sampling {
        let (temperature, top_k) = (self.number(Param::Temperature), self.number(Param::TopK));
        match self.effective(Param::Seed) {
            _ if self.effective(Param::UseBeamSearch) == Some(&Value::Flag(true)) => Sampling::Beam,
            _ if temperature == Some(0.0) || top_k == Some(1.0) => Sampling::Greedy,
            Some(Value::Off) if temperature.and(top_k).is_some() => Sampling::Random,
            Some(_) if temperature.and(top_k).is_some() => Sampling::Seeded,
            _ => Sampling::Unknown,
        }
    }

    /// Whether the output limit that was sent is ours, not the client's.
    pub fn limit_is_ours(&self) -> bool {
        self.get(Param::MaxTokens).is_some_and(|limit| limit.sent.is_some() && limit.is_ruled())
    }

    /// Nothing reached a sampler, so nothing is effective.
    pub fn nothing_ran(&mut self) {
        self.change().values_mut().for_each(ParamDecision::forget);
    }

    /// Makes unknown every effective value that rests on the engine's defaults or limits, for a
    /// backend that may have restarted since they were read.
    ///
    /// What was requested and sent stays. So do the effective values that follow from what was sent,
    /// that are built into the engine's version, or that the engine confirmed for this request.
    pub fn forget_engine_defaults(&mut self) {
        let is_confirmed = |decision: &ParamDecision| decision.evidence == Evidence::Confirmed;
        for decision in self.change().values_mut() {
            let is_limited = matches!(decision.rewrite, Some(Rewrite::Cap | Rewrite::Context));
            if (decision.from_engine_defaults || is_limited) && !is_confirmed(decision) {
                decision.forget();
            }
        }
        // The temperature decides whether the filters act, so they are worked out again.
        let temperature = self.number(Param::Temperature);
        let temperature_evidence = self.entry(Param::Temperature).evidence;
        for param in FILTERS {
            let filter = self.entry(param);
            let is_neutral_by_itself =
                filter.effective == Some(param.neutral()) && filter.rewrite != Some(Rewrite::Greedy);
            if is_confirmed(filter) {
                continue;
            }
            if is_neutral_by_itself {
                if filter.rewrite == Some(Rewrite::BeamSearch) {
                    // A greedy default may have lent it its own evidence.
                    filter.evidence = Evidence::Sent;
                }
            } else if temperature.is_none() {
                filter.forget();
            } else if temperature == Some(0.0) {
                filter.rewrite_to(param.neutral(), Rewrite::Greedy);
                filter.evidence = temperature_evidence;
            }
        }
    }

    pub(super) fn refuse(&mut self, culprit: Option<Param>) {
        self.nothing_sent();
        if let Some(param) = culprit {
            self.entry(param).action = Some(Action::Refused);
        }
    }

    pub fn nothing_sent(&mut self) {
        for decision in self.change().values_mut() {
            let source = if decision.requested.is_some() { Source::Client } else { Source::Engine };
            let ParamDecision { requested, would, action, .. } = std::mem::take(decision);
            let action = action.filter(|&action| action == Action::Refused);
            *decision = ParamDecision { requested, would, source, action, ..ParamDecision::default() };
        }
    }

    /// Once the prompt's length is known: an engine that does not refuse a limit lowers it to fit.
    pub fn fit_beside(&mut self, prompt_tokens: u64, route: &Route, settings: &EngineSettings) {
        let Some(room) = settings.context.map(|context| context.saturating_sub(prompt_tokens)) else {
            return;
        };
        let room = Value::Integer(i128::from(room) + i128::from(route.limit_offset));
        if route.lowers_limit && self.effective(Param::MaxTokens).is_some_and(|limit| *limit > room) {
            self.entry(Param::MaxTokens).rewrite_to(room, Rewrite::Context);
        }
    }

    /// Replaces users' text with digests.
    pub fn seal(&mut self, digest: impl Fn(&[u8]) -> String) {
        // Without any, they stay shared.
        if !self.iter().flat_map(|(_, decision)| decision.values()).any(Value::is_private) {
            return;
        }
        for ParamDecision { requested, sent, effective, default, would, .. } in self.change().values_mut() {
            let would = would.as_mut().and_then(|would| would.value.as_mut());
            [requested, sent, effective, default]
                .into_iter()
                .flatten()
                .chain(would)
                .for_each(|value| value.seal(&digest));
        }
    }
}

impl ParamDecision {
    /// Whether a rule chose the value.
    pub fn is_ruled(&self) -> bool {
        !matches!(self.source, Source::Client | Source::Engine)
    }

    fn values(&self) -> impl Iterator<Item = &Value> {
        let Self { requested, sent, effective, default, would, .. } = self;
        [requested, sent, effective, default]
            .into_iter()
            .flatten()
            .chain(would.iter().flat_map(|would| &would.value))
    }

    pub(super) fn know(&mut self, known: Option<KnownValue>) {
        self.evidence = known.as_ref().map_or(Evidence::Unknown, |known| known.evidence);
        self.effective = known.map(|known| known.value);
    }

    pub(super) fn forget(&mut self) {
        self.know(None);
        self.rewrite = None;
    }

    /// Does nothing if that is the value already.
    pub(super) fn rewrite_to(&mut self, value: Value, why: Rewrite) {
        if self.effective.as_ref() != Some(&value) {
            (self.effective, self.rewrite) = (Some(value), Some(why));
        }
    }
}

impl Serialize for Params {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Shared { decisions, json, .. } = &*self.0;
        if json.get().is_none() {
            json.set(serde_json::value::to_raw_value(decisions).map_err(S::Error::custom)?).ok();
        }
        json.get().serialize(serializer)
    }
}

impl Serialize for Would {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.value {
            Some(value) => value.serialize(serializer),
            None => self.action.serialize(serializer),
        }
    }
}
