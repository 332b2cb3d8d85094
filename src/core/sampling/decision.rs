//! The decision on each parameter: what was requested, what was sent, what ran, and how we know.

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

/// The decisions on the ten core parameters, and on any other that the client or a rule set.
///
/// Clones share the decisions, and their cached JSON and header, until one of them is changed.
#[derive(Clone, Debug)]
pub struct Params(Arc<SharedDecisions>);

#[derive(Clone, Debug, Default)]
struct SharedDecisions {
    decisions: BTreeMap<Param, ParamDecision>,
    json: OnceLock<Box<RawValue>>,
    header: OnceLock<String>,
}

/// What happened to one parameter.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ParamDecision {
    /// The value that the client sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested: Option<Value>,
    /// The value that the engine was sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<Value>,
    /// The value that runs. It is absent when it is not known, and is never a guess.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effective: Option<Value>,
    /// Who chose the value.
    pub source: Source,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<Action>,
    /// How the effective value is known.
    pub evidence: Evidence,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewrite: Option<Rewrite>,
    /// The `default` that the client's other value displaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<Value>,
    /// What the shadow rules would have made of the parameter, if that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would: Option<Would>,
    /// Whether the effective value comes from defaults that the engine was started with, which a restart can change.
    #[serde(skip)]
    pub from_engine_defaults: bool,
    /// Whether a field or a server's setting overrides it, so that no value which the engine reports is proof.
    #[serde(skip)]
    pub is_overridden: bool,
}

/// What the gateway did to a parameter, or that the engine ignores it.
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

/// What the shadow rules would have done to a parameter.
#[derive(Clone, Debug)]
pub struct Would {
    pub action: Action,
    /// The value that they would have set, or `None` if they would have refused the request.
    pub value: Option<Value>,
}

/// How the engine picks tokens, given the effective values.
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
            Params(Arc::new(SharedDecisions { decisions, ..SharedDecisions::default() }))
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
        self.decisions_mut().entry(param).or_default()
    }

    /// Returns the decisions for changing. It is the only way to them, so the cached texts are never stale.
    fn decisions_mut(&mut self) -> &mut BTreeMap<Param, ParamDecision> {
        let SharedDecisions { decisions, json, header } = Arc::make_mut(&mut self.0);
        json.take();
        header.take();
        decisions
    }

    /// Returns the effective values and their sources, as an RFC 8941 dictionary.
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
        if self.effective(Param::UseBeamSearch) == Some(&Value::Flag(true)) {
            return Sampling::Beam;
        }
        let temperature = self.number(Param::Temperature);
        let top_k = self.number(Param::TopK);
        if temperature == Some(0.0) || top_k == Some(1.0) {
            return Sampling::Greedy;
        }
        if temperature.is_none() || top_k.is_none() {
            return Sampling::Unknown;
        }
        match self.effective(Param::Seed) {
            Some(Value::Off) => Sampling::Random,
            Some(_) => Sampling::Seeded,
            None => Sampling::Unknown,
        }
    }

    /// Returns whether a rule chose the output limit that was sent.
    pub fn limit_is_ours(&self) -> bool {
        self.get(Param::MaxTokens).is_some_and(|limit| limit.sent.is_some() && limit.is_ruled())
    }

    /// Makes every effective value unknown, for a request that did not reach a sampler.
    pub fn nothing_ran(&mut self) {
        for decision in self.decisions_mut().values_mut() {
            decision.forget();
        }
    }

    /// Makes unknown every effective value that rests on the engine's defaults or limits, for a
    /// backend that may have restarted since they were read.
    ///
    /// What was requested and sent stays. So do the effective values that follow from what was sent,
    /// that are built into the engine's version, or that the engine confirmed for this request.
    pub fn forget_engine_defaults(&mut self) {
        let is_confirmed = |decision: &ParamDecision| decision.evidence == Evidence::Confirmed;
        for decision in self.decisions_mut().values_mut() {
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
                    // A greedy default temperature has replaced this evidence with its own.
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

    /// Keeps only what `other` agrees with, for a batch whose prompts have parameters of their own.
    pub(super) fn keep_common(&mut self, other: &Self) {
        let unset = ParamDecision::default();
        for (param, _) in other.iter() {
            self.entry(param);
        }
        for (param, decision) in self.decisions_mut() {
            decision.keep_common(other.get(*param).unwrap_or(&unset));
        }
    }

    pub(super) fn refuse(&mut self, culprit: Option<Param>) {
        self.nothing_sent();
        if let Some(param) = culprit {
            self.entry(param).action = Some(Action::Refused);
        }
    }

    /// Returns the client's values, and nothing of what a plan made of them.
    pub fn only_requested(mut self) -> Self {
        self.nothing_sent();
        for decision in self.decisions_mut().values_mut() {
            decision.action = None;
        }
        self
    }

    /// Keeps only what was requested, for a request that did not reach an engine.
    pub fn nothing_sent(&mut self) {
        for decision in self.decisions_mut().values_mut() {
            let source = if decision.requested.is_some() { Source::Client } else { Source::Engine };
            let ParamDecision { requested, would, action, .. } = std::mem::take(decision);
            let action = action.filter(|&action| action == Action::Refused);
            *decision = ParamDecision { requested, would, source, action, ..ParamDecision::default() };
        }
    }

    /// Lowers the effective output limit to what fits beside the prompt, on a route where the engine does so.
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
        // Returning early keeps the decisions shared with the plan.
        if !self.iter().flat_map(|(_, decision)| decision.values()).any(Value::is_private) {
            return;
        }
        for ParamDecision { requested, sent, effective, default, would, .. } in
            self.decisions_mut().values_mut()
        {
            let would = would.as_mut().and_then(|would| would.value.as_mut());
            for value in [requested, sent, effective, default].into_iter().flatten().chain(would) {
                value.seal(&digest);
            }
        }
    }
}

impl ParamDecision {
    /// Returns whether a rule chose the value.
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

    /// What a rule did to one prompt's value is kept, whatever the others had.
    fn keep_common(&mut self, other: &Self) {
        if self.effective == other.effective {
            self.evidence = self.evidence.min(other.evidence);
        } else {
            self.forget();
        }
        self.requested.take_if(|requested| Some(&*requested) != other.requested.as_ref());
        self.sent.take_if(|sent| Some(&*sent) != other.sent.as_ref());
        if !self.is_ruled() && other.source != Source::Engine {
            self.source = other.source;
            self.action = other.action.or(self.action);
        }
        self.default = self.default.take().or_else(|| other.default.clone());
        self.would = self.would.take().or_else(|| other.would.clone());
        self.from_engine_defaults |= other.from_engine_defaults;
        self.is_overridden |= other.is_overridden;
    }

    pub(super) fn set_effective(&mut self, known: Option<KnownValue>) {
        self.evidence = known.as_ref().map_or(Evidence::Unknown, |known| known.evidence);
        self.effective = known.map(|known| known.value);
    }

    pub(super) fn forget(&mut self) {
        self.set_effective(None);
        self.rewrite = None;
    }

    /// Sets the effective value and the reason for it, unless that is the value already.
    pub(super) fn rewrite_to(&mut self, value: Value, why: Rewrite) {
        if self.effective.as_ref() != Some(&value) {
            self.effective = Some(value);
            self.rewrite = Some(why);
        }
    }
}

impl Serialize for Params {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let SharedDecisions { decisions, json, .. } = &*self.0;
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
