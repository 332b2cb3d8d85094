//! Decides whether an experiment's arms can all run, and whether two of them would run alike in the engine.

use std::rc::Rc;
use std::sync::Arc;

use super::classes::ClassCache;
use super::{BackendClass, EnrolmentReason, Treatment};
use crate::core::config::{Experiment, Mode, Model};
use crate::core::engine::{EngineSettings, Param, ParamKind, Value};
use crate::core::sampling::{Action, Sampling, SamplingPlan};
use crate::core::wire::json::Json;

/// Everything in a plan that can make one arm's output differ from another's.
#[derive(Clone)]
pub(super) struct SamplingBehaviour {
    mode: Option<Mode>,
    /// The parameters that have an effect, in their order. Each has its effective value, or else the one sent.
    params: Rc<[(Param, Option<Value>)]>,
}

/// How a request behaves under a treatment, or the message with which it is refused.
pub(super) type ArmOutcome = Result<SamplingBehaviour, String>;

/// The reason why a request cannot take part in an experiment.
#[derive(Debug, PartialEq)]
pub(super) struct EnrolmentObstacle {
    pub reason: EnrolmentReason,
    pub message: String,
}

/// How one arm behaves on one class of backend.
struct ArmTrial<'c> {
    arm: &'c str,
    /// The class is `classes[index]`. Sharing the list saves a copy of its names.
    classes: Rc<[BackendClass]>,
    index: usize,
    behaviour: SamplingBehaviour,
}

/// The parameters that have no effect on greedy sampling.
const RANDOM_ONLY: [Param; 5] = [Param::Temperature, Param::TopP, Param::TopK, Param::MinP, Param::Seed];

/// Tries each arm of `experiment`, together with the arms in `others`, on each class of backend that it can reach.
///
/// Every arm must be deliverable wherever it can go: if only one were steered away from some backends, the arms
/// would differ by more than their values. The first arm that is refused, or that runs like an earlier one, is
/// the obstacle.
pub(super) fn compare_arms<'c>(
    experiment: &'c Experiment,
    others: &Treatment<'c>,
    classes: &mut ClassCache<'c, '_>,
    mut outcome: impl FnMut(&Treatment<'c>, &Arc<EngineSettings>) -> ArmOutcome,
) -> Result<(), EnrolmentObstacle> {
    let mut earlier: Vec<ArmTrial> = Vec::new();
    for arm in experiment.arms() {
        let undeliverable = |why: &str| EnrolmentObstacle {
            reason: EnrolmentReason::Undeliverable,
            message: format!("arm `{}` cannot run: {why}", arm.name),
        };
        let treatment = others.with(experiment, arm);
        let Some(reachable) = classes.get(&treatment) else {
            return Err(undeliverable("no backend of its pool serves its model on this route"));
        };
        for (index, class) in reachable.iter().enumerate() {
            let behaviour = outcome(&treatment, &class.settings).map_err(|why| undeliverable(&why))?;
            let trial = ArmTrial { arm: &arm.name, classes: reachable.clone(), index, behaviour };
            if !experiment.aa
                && let Some(duplicate) = earlier.iter().find(|other| other.runs_like(&trial))
            {
                let summary = trial.behaviour.summary(experiment);
                let message = format!("arms `{}` and `{}` would run alike{summary}", duplicate.arm, arm.name);
                return Err(EnrolmentObstacle { reason: EnrolmentReason::ArmsAlike, message });
            }
            earlier.push(trial);
        }
    }
    Ok(())
}

impl ArmTrial<'_> {
    /// Returns whether the two are of different arms, and would run alike on the same pool and model.
    fn runs_like(&self, other: &Self) -> bool {
        let ours = &self.classes[self.index];
        let theirs = &other.classes[other.index];
        self.behaviour.is_like(&other.behaviour)
            && self.arm != other.arm
            && ours.pool == theirs.pool
            && ours.served == theirs.served
    }
}

impl SamplingBehaviour {
    /// Reduces a plan to what has an effect in the engine. Fails if the plan refuses the request.
    pub fn of(plan: &SamplingPlan, model: Option<&Model>) -> ArmOutcome {
        if let Some(refusal) = &plan.refusal {
            return Err(refusal.message.clone());
        }
        let value_of = |param: Param| {
            let decision = plan.params.get(param)?;
            if decision.action == Some(Action::Ignored) {
                return decision.effective.as_ref();
            }
            decision.effective.as_ref().or(decision.sent.as_ref())
        };
        // At any temperature, even one that is not known, either of these keeps only the likeliest token.
        let is_greedy = plan.params.sampling() == Sampling::Greedy
            || [Param::TopK, Param::MinP]
                .into_iter()
                .any(|param| value_of(param) == Some(&Value::Integer(1)));
        let ignores_effort =
            model.and_then(|model| model.switch.as_ref()).is_some_and(|switch| switch.ignores_effort);
        let is_unused = |param: Param| match param {
            Param::ThinkingTokenBudget | Param::ReasoningEffort if plan.mode == Some(Mode::NonThinking) => {
                true
            }
            Param::ReasoningEffort => plan.mode.is_some() && ignores_effort,
            _ => is_greedy && RANDOM_ONLY.contains(&param),
        };
        let mut params = Vec::new();
        for (param, decision) in plan.params.iter() {
            if is_unused(param) {
                continue;
            }
            let value = value_of(param).map(|value| in_canonical_order(param, value));
            let is_neutral = |value: &Value| *value == param.neutral() || value.count() == Some(0);
            let has_no_effect =
                decision.action == Some(Action::Ignored) || value.as_ref().is_some_and(is_neutral);
            if param.is_core() || !has_no_effect {
                params.push((param, value));
            }
        }
        Ok(Self { mode: plan.mode, params: params.into() })
    }

    fn is_like(&self, other: &Self) -> bool {
        if self.mode != other.mode || self.params.len() != other.params.len() {
            return false;
        }
        self.params.iter().zip(other.params.iter()).all(|pair| match pair {
            ((param, Some(ours)), (other_param, Some(theirs))) => {
                param == other_param && ours.is_close_to(theirs)
            }
            ((param, None), (other_param, None)) => param == other_param,
            _ => false,
        })
    }

    /// Says what became of the parameters that the arms set.
    fn summary(&self, experiment: &Experiment) -> String {
        let mut parts = Vec::new();
        for param in Param::ALL {
            if !experiment.arms().any(|arm| arm.rules.force.contains_key(param)) {
                continue;
            }
            parts.push(match self.params.iter().find(|(effective, _)| effective == param) {
                Some((_, Some(value))) => format!("{param} is {value}"),
                None if RANDOM_ONLY.contains(param) => format!("{param} does nothing, as sampling is greedy"),
                _ => format!("{param} does nothing"),
            });
        }
        if parts.is_empty() { String::new() } else { format!(": in both, {}", parts.join(" and ")) }
    }
}

/// Sorts a list or a map of biases, which means the same in any order.
fn in_canonical_order(param: Param, value: &Value) -> Value {
    if value.count().is_none() {
        return value.clone();
    }
    let text = value.json();
    let mut entries: Vec<_> = match (param.kind(), Json::parse(text.as_bytes())) {
        (ParamKind::Strings | ParamKind::Ids, Ok(list)) => list.items().map(Json::compact).collect(),
        (ParamKind::Bias, Ok(map)) => map
            .members()
            .map(|bias| format!("[{},{}]", bias.key.raw(), bias.value.f64().unwrap_or_default()))
            .collect(),
        _ => return value.clone(),
    };
    entries.sort_unstable();
    entries.dedup();
    Value::compound(format!("[{}]", entries.join(",")), true)
}
