//! `seed = "random"`: a fresh seed for each request, so that any answer can be had again.

use std::collections::HashSet;

use super::rule_value::RuleValue;
use super::{Action, PlanBuilder, RequestBody, SamplingPlan, WarningCode};
use crate::core::config::is_random_seed;
use crate::core::engine::{Cause, EngineSettings, Failure, Param, Value};

/// It stands for a seed that is yet to be drawn. No drawn seed is this large.
const PLACEHOLDER: u32 = 0x8000_5EED;

/// The seed that a plan has where a rule says `"random"`.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum RandomSeed {
    /// The plan is for the cache, or for a comparison of arms.
    #[default]
    Placeholder,
    Drawn(u32),
    /// One seed would make several of the request's answers equal.
    Unfit,
}

impl RandomSeed {
    /// Takes 31 bits of a random number, which every engine and every reader of JSON holds exactly.
    pub fn from_bits(random: u64) -> Self {
        Self::Drawn((random >> 33) as u32)
    }

    /// Returns the seed with which to plan a request again, whose `plan` has the placeholder.
    pub(super) fn for_request(
        self,
        plan: &SamplingPlan,
        request: &RequestBody,
        settings: &EngineSettings,
    ) -> Self {
        let shares_seed =
            settings.dialect.route(request.endpoint).is_some_and(|route| route.samples_share_seed);
        if shares_seed && plan.samples() != Some(1.0) || repeats_a_prompt(request) {
            Self::Unfit
        } else {
            self
        }
    }
}

impl PlanBuilder<'_> {
    /// Puts a number in place of `"random"`. Any other rule is returned as it is.
    pub(super) fn draw_seed(
        &mut self,
        param: Param,
        rule: Option<RuleValue>,
        has_client_value: bool,
    ) -> Result<Option<RuleValue>, Failure> {
        let Some(rule) = rule.clone().filter(|rule| is_random_seed(param, &rule.value)) else {
            return Ok(rule);
        };
        if self.is_exact() {
            let message =
                format!("this key is exact, and a rule of the {} would draw a seed; send one", rule.source);
            return if has_client_value {
                Ok(None)
            } else {
                Err(Failure::about(Cause::NotExact, param, message))
            };
        }
        self.plan.draws_seed = true;
        let why = "one seed would make several of this request's answers equal";
        let seed = match self.rules.seed {
            RandomSeed::Placeholder => PLACEHOLDER,
            RandomSeed::Drawn(seed) => seed,
            RandomSeed::Unfit if rule.action == Action::Defaulted => {
                self.plan.warnings.push(
                    WarningCode::LeftOut,
                    param,
                    format!("the default for seed is left out: {why}"),
                );
                return Ok(None);
            }
            RandomSeed::Unfit => {
                let message = format!(
                    "seed must be random for this {}, but {why}; ask for each by itself",
                    rule.source
                );
                return Err(Failure::about(Cause::Undeliverable, param, message));
            }
        };
        Ok(Some(RuleValue { value: Value::Integer(seed.into()), ..rule }))
    }
}

fn repeats_a_prompt(request: &RequestBody) -> bool {
    let mut seen = HashSet::new();
    request.prompt_list().is_some_and(|list| list.items().any(|prompt| !seen.insert(prompt.raw())))
}
