//! Whether arms would run alike once the engine has had its say.

use std::borrow::Cow;
use std::sync::Arc;

use super::{BackendClass, EnrolmentReason, Treatment};
use crate::core::config::{Experiment, Mode};
use crate::core::engine::{Param, ParamKind, Value};
use crate::core::sampling::{Action, RequestBody, RuleContext, Sampling, SamplingPlan};
use crate::core::wire::json::Json;

/// All that can make one arm's output differ from another's.
struct Behaviour {
    venue: BackendClass,
    plan: Arc<SamplingPlan>,
    /// The model's switch is all that `reasoning_effort` sets.
    ignores_effort: bool,
}

/// Why a request cannot take part.
pub(super) struct Obstacle {
    pub reason: EnrolmentReason,
    pub message: String,
}

/// What greedy sampling has no use for.
const RANDOM: [Param; 5] = [Param::Temperature, Param::TopP, Param::TopK, Param::MinP, Param::Seed];

/// Every arm must be deliverable wherever it can go: if only one were steered away from some
/// backends, the arms would differ by more than their values.
pub(super) fn compare<'c>(
    experiment: &'c Experiment,
    others: &Treatment<'c>,
    request: &RequestBody,
    policy: &RuleContext<'c>,
    venues: &impl Fn(&Treatment) -> Option<Vec<BackendClass>>,
) -> Result<(), Obstacle> {
    let switch = policy.model.and_then(|model| model.switch.as_ref());
    let ignores_effort = switch.is_some_and(|switch| switch.ignores_effort);
    let mut seen: Vec<(&str, Behaviour)> = Vec::new();
    for arm in &experiment.arms {
        let undeliverable = |why: &str| Obstacle {
            reason: EnrolmentReason::Undeliverable,
            message: format!("arm `{}` cannot run: {why}", arm.name),
        };
        let treatment = others.with(experiment, arm);
        for venue in venues(&treatment)
            .ok_or_else(|| undeliverable("no backend of its pool serves its model on this route"))?
        {
            let plan = treatment.over(policy).plan(request, &venue.settings);
            if let Some(refusal) = &plan.refusal {
                return Err(undeliverable(&refusal.message));
            }
            let behaviour = Behaviour { venue, plan, ignores_effort };
            let twin = seen
                .iter()
                .find(|(other, seen)| !experiment.aa && *other != arm.name && seen.is_like(&behaviour));
            if let Some((other, _)) = twin {
                let message = format!(
                    "arms `{other}` and `{}` would run alike{}",
                    arm.name,
                    behaviour.summary(experiment)
                );
                return Err(Obstacle { reason: EnrolmentReason::ArmsAlike, message });
            }
            seen.push((&arm.name, behaviour));
        }
    }
    Ok(())
}

impl Behaviour {
    /// The parameters that act, in their order. Where the effective value is not known, what was sent.
    fn params(&self) -> impl Iterator<Item = (Param, Option<Cow<'_, Value>>)> {
        let plan = &self.plan;
        let runs = |param: Param| {
            let decision = plan.params.get(param)?;
            let heard = decision.sent.as_ref().filter(|_| decision.action != Some(Action::Ignored));
            decision.effective.as_ref().or(heard)
        };
        // At any temperature, even one that is not known, either keeps only the likeliest token.
        let greedy = plan.params.sampling() == Sampling::Greedy
            || [Param::TopK, Param::MinP].into_iter().any(|param| runs(param) == Some(&Value::Integer(1)));
        let is_idle = move |param: Param| match param {
            Param::ThinkingTokenBudget | Param::ReasoningEffort if plan.mode == Some(Mode::NonThinking) => {
                true
            }
            Param::ReasoningEffort => plan.mode.is_some() && self.ignores_effort,
            _ => greedy && RANDOM.contains(&param),
        };
        let acting = plan.params.iter().filter(move |&(param, decision)| {
            !is_idle(param) && (decision.action != Some(Action::Ignored) || param.is_core())
        });
        let values = acting.map(move |(param, _)| (param, runs(param).map(|value| unordered(param, value))));
        let does_nothing = |(param, value): &(Param, Option<Cow<Value>>)| {
            !param.is_core()
                && value.as_deref().is_some_and(|value| *value == param.neutral() || value.count() == Some(0))
        };
        values.filter(move |value| !does_nothing(value))
    }

    fn is_like(&self, other: &Self) -> bool {
        let mut others = other.params();
        let same = |(param, value): (Param, Option<Cow<Value>>)| match (value, others.next()) {
            (Some(value), Some((theirs, Some(other)))) => param == theirs && value.is_close_to(&other),
            (None, Some((theirs, None))) => param == theirs,
            _ => false,
        };
        (&self.venue.pool, &self.venue.served, self.plan.mode)
            == (&other.venue.pool, &other.venue.served, other.plan.mode)
            && self.params().all(same)
            && others.next().is_none()
    }

    /// What became of the parameters that the arms set.
    fn summary(&self, experiment: &Experiment) -> String {
        let is_set = |param: &Param| experiment.arms.iter().any(|arm| arm.rules.force.contains_key(param));
        let say = |param: &Param| match self.params().find(|(acting, _)| acting == param) {
            Some((_, Some(value))) => format!("{param} is {value}"),
            None if RANDOM.contains(param) => format!("{param} does nothing, as sampling is greedy"),
            _ => format!("{param} does nothing"),
        };
        let said: Vec<_> = Param::ALL.iter().filter(|param| is_set(param)).map(say).collect();
        if said.is_empty() { String::new() } else { format!(": in both, {}", said.join(" and ")) }
    }
}

/// A list or a map of biases means the same in any order.
fn unordered(param: Param, value: &Value) -> Cow<'_, Value> {
    let Some(text) = value.count().map(|_| value.json()) else { return Cow::Borrowed(value) };
    let mut entries: Vec<_> = match (param.kind(), Json::parse(text.as_bytes())) {
        (ParamKind::Strings | ParamKind::Ids, Ok(list)) => list.items().map(Json::compact).collect(),
        (ParamKind::Bias, Ok(map)) => map
            .members()
            .map(|bias| format!("[{},{}]", bias.key.raw(), bias.value.f64().unwrap_or_default()))
            .collect(),
        _ => return Cow::Borrowed(value),
    };
    entries.sort_unstable();
    entries.dedup();
    Cow::Owned(Value::compound(format!("[{}]", entries.join(",")), true))
}
