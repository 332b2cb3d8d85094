//! Whether arms would run alike once the engine has had its say.

use super::{Reason, Treatment, Venue};
use crate::api::{Param, Value};
use crate::config::{Experiment, Mode};
use crate::sampling::{Action, Plan, Policy, Request, Sampling};

/// All that can make one arm's output differ from another's.
pub(super) struct Behaviour {
    pool: String,
    served: Option<String>,
    mode: Option<Mode>,
    /// The parameters that act. Where the effective value is not known, what was sent.
    params: Vec<(Param, Option<Value>)>,
}

/// Why a request cannot take part.
pub(super) struct Obstacle {
    pub reason: Reason,
    pub message: String,
}

/// What greedy sampling has no use for.
const RANDOM: [Param; 5] = [Param::Temperature, Param::TopP, Param::TopK, Param::MinP, Param::Seed];

/// Every arm must be deliverable wherever it can go: if only one were steered away from some
/// backends, the arms would differ by more than their values.
pub(super) fn compare<'c>(
    experiment: &'c Experiment,
    others: &Treatment<'c>,
    request: &Request,
    policy: &Policy<'c>,
    venues: &impl Fn(&Treatment) -> Option<Vec<Venue>>,
) -> Result<(), Obstacle> {
    let mut seen: Vec<(&str, Behaviour)> = Vec::new();
    for arm in &experiment.arms {
        let undeliverable = |why: &str| Obstacle {
            reason: Reason::Undeliverable,
            message: format!("arm `{}` cannot run: {why}", arm.name),
        };
        let treatment = others.with(experiment, arm);
        for venue in venues(&treatment)
            .ok_or_else(|| undeliverable("no backend of its pool serves its model on this route"))?
        {
            let behaviour = treatment
                .behaviour(request, policy, &venue)
                .map_err(|refusal| undeliverable(&refusal.message))?;
            let twin = seen
                .iter()
                .find(|(other, seen)| !experiment.aa && *other != arm.name && seen.is_like(&behaviour));
            if let Some((other, _)) = twin {
                let message = format!(
                    "arms `{other}` and `{}` would run alike{}",
                    arm.name,
                    behaviour.summary(experiment)
                );
                return Err(Obstacle { reason: Reason::ArmsAlike, message });
            }
            seen.push((&arm.name, behaviour));
        }
    }
    Ok(())
}

impl Behaviour {
    pub fn of(plan: &Plan, venue: &Venue) -> Self {
        // A min_p of 1 keeps only the likeliest token, too.
        let greedy = plan.params.sampling() == Sampling::Greedy
            || plan.params.effective(Param::MinP) == Some(&Value::Number(1.0));
        let acting = plan.params.iter().filter(|(param, decision)| {
            !(greedy && RANDOM.contains(param)
                || decision.action == Some(Action::Ignored) && !param.is_core())
        });
        let values =
            acting.map(|(param, decision)| (param, decision.effective.clone().or(decision.sent.clone())));
        let does_nothing = |(param, value): &(Param, Option<Value>)| {
            !param.is_core()
                && value.as_ref().is_some_and(|value| *value == param.neutral() || value.count() == Some(0))
        };
        let params = values.filter(|value| !does_nothing(value)).collect();
        Self { pool: venue.pool.clone(), served: venue.served.clone(), mode: plan.mode, params }
    }

    fn is_like(&self, other: &Self) -> bool {
        let same = |(param, value): &(Param, Option<Value>)| {
            let close = |theirs: &Option<Value>| {
                value.as_ref().zip(theirs.as_ref()).map_or(value == theirs, |(a, b)| a.is_close_to(b))
            };
            other.params.iter().any(|(theirs, value)| theirs == param && close(value))
        };
        (&self.pool, &self.served, self.mode, self.params.len())
            == (&other.pool, &other.served, other.mode, other.params.len())
            && self.params.iter().all(same)
    }

    /// What became of the parameters that the arms set.
    fn summary(&self, experiment: &Experiment) -> String {
        let is_set = |param: &Param| experiment.arms.iter().any(|arm| arm.rules.force.contains_key(param));
        let say = |param: &Param| match self.params.iter().find(|(acting, _)| acting == param) {
            Some((_, Some(value))) => format!("{param} is {value}"),
            None if RANDOM.contains(param) => format!("{param} does nothing, as sampling is greedy"),
            _ => format!("{param} does nothing"),
        };
        let said: Vec<_> = Param::ALL.iter().filter(|param| is_set(param)).map(say).collect();
        if said.is_empty() { String::new() } else { format!(": in both, {}", said.join(" and ")) }
    }
}
