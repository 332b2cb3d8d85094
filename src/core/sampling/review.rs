//! What can be said of a configuration before any request: where a rule cannot be delivered, and which settings
//! do nothing. It plans an empty request for each route and mode, once for each distinct pair of a model's rules
//! and a key's.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;
use strum::{Display, IntoStaticStr};

use super::{RequestBody, RuleContext, SamplingPlan, Warning, WarningCode};
use crate::core::config::{ANY_MODEL, Config, KeyIndex, Mode, Model, RuleSetId};
use crate::core::engine::{Cause, Endpoint, EngineSettings, Evidence, Param, Route, Support, Surface, Value};

/// Something that an operator should know about a pool's rules or its engines' settings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RuleRemark {
    pub code: RemarkCode,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RemarkCode {
    /// A rule cannot be delivered on a route, so requests there are refused.
    RouteRefused,
    /// A `default` rule cannot be delivered, so requests run without it.
    DefaultLeftOut,
    /// The engine's default is not known, so a clamp cannot be checked against it.
    ClampUnchecked,
    /// The engine runs another value than the one that a rule sets.
    RuleRewritten,
    /// The engine was given a default that it does not use on chat.
    DeadSetting,
}

/// Returns the remarks on one pool's rules, given the settings of a backend in it.
pub fn review(config: &Config, pool: &str, settings: &EngineSettings) -> BTreeSet<RuleRemark> {
    review_with(config, pool, settings, &SamplingPlan::new)
}

/// Makes a plan. Tests pass one that counts its calls.
pub type PlanFn<'a> = &'a dyn Fn(&RequestBody, &RuleContext, &EngineSettings) -> SamplingPlan;

fn review_with(config: &Config, pool: &str, settings: &EngineSettings, plan: PlanFn) -> BTreeSet<RuleRemark> {
    let keys = KeyIndex::new(config.keys.values().filter(|key| !key.exact));
    let mut remarks = dead_settings(settings);
    let mut by_rule_sets = HashMap::new();
    for (name, model) in models_in(config, pool) {
        let mut unnamed = BTreeSet::new();
        for key in keys.keys_for(name).into_iter().map(Some).chain([None]) {
            let rule_sets = (model.map(|model| model.rule_set), RuleSetId::of_caller(key));
            let found = by_rule_sets.entry(rule_sets).or_insert_with(|| {
                let context = RuleContext { model, key, lenient: true, ..RuleContext::default() };
                remarks_under(&context, settings, plan)
            });
            for remark in found.iter() {
                if !unnamed.contains(remark) {
                    unnamed.insert(remark.clone());
                }
            }
        }
        for RuleRemark { code, message } in unnamed {
            remarks.insert(RuleRemark { code, message: format!("model `{name}` {message}") });
        }
    }
    remarks
}

/// Returns the entries of `[models]` that use `pool`, or one without rules if the file has no entries.
fn models_in<'c>(config: &'c Config, pool: &str) -> Vec<(&'c str, Option<&'c Model>)> {
    if config.models.is_empty() {
        return vec![(ANY_MODEL, None)];
    }
    let in_pool = config.models.iter().filter(|(_, model)| model.pools.iter().any(|name| name == pool));
    in_pool.map(|(name, model)| (name.as_str(), Some(model))).collect()
}

/// Returns the remarks for all routes and modes. Their messages still lack the model's name.
fn remarks_under(context: &RuleContext, settings: &EngineSettings, plan: PlanFn) -> BTreeSet<RuleRemark> {
    let mut remarks = BTreeSet::new();
    for endpoint in Endpoint::generating().filter(|endpoint| settings.dialect.route(endpoint).is_some()) {
        for body in minimal_bodies(endpoint, context.model) {
            let Ok(request) = RequestBody::read(endpoint, body.as_bytes()) else { continue };
            remarks.extend(remarks_on(&plan(&request, context, settings), endpoint));
        }
    }
    remarks
}

/// Returns the distinct request bodies that ask for a mode and set nothing else that a route does not require.
pub fn minimal_bodies(endpoint: &Endpoint, model: Option<&Model>) -> Vec<String> {
    let limit = if endpoint.surface == Surface::Messages { r#""max_tokens":1,"# } else { "" };
    let thinking = |kind: &str| format!(r#"{{{limit}"thinking":{{"type":"{kind}"}}}}"#);
    let Some(switch) = model.and_then(|model| model.switch.as_ref()) else {
        return vec![thinking("adaptive")];
    };
    let Some(key) = switch.keys.first() else {
        return vec![thinking("adaptive"), thinking("disabled")];
    };
    let with_key =
        |mode| format!(r#"{{{limit}"chat_template_kwargs":{{{key:?}:{}}}}}"#, mode == Mode::Thinking);
    vec![with_key(Mode::Thinking), with_key(Mode::NonThinking)]
}

fn remarks_on(plan: &SamplingPlan, endpoint: &Endpoint) -> Vec<RuleRemark> {
    let remark = |code, what: &str| RuleRemark { code, message: format!("on {}: {what}", endpoint.path) };
    match &plan.refusal {
        Some(refusal) if refusal.cause == Cause::Undeliverable => {
            vec![remark(RemarkCode::RouteRefused, &format!("requests are refused: {}", refusal.message))]
        }
        Some(_) => Vec::new(),
        None => {
            let on_warning = |warning| Some(remark(remark_code(plan, warning)?, &warning.message));
            plan.warnings.iter().filter_map(on_warning).collect()
        }
    }
}

/// Returns `None` for a warning that is not about the rules.
fn remark_code(plan: &SamplingPlan, warning: &Warning) -> Option<RemarkCode> {
    match warning.code {
        WarningCode::LeftOut => Some(RemarkCode::DefaultLeftOut),
        WarningCode::ClampUnchecked => Some(RemarkCode::ClampUnchecked),
        WarningCode::Rewritten => {
            let decision = plan.params.get(warning.field.parse().ok()?)?;
            decision.is_ruled().then_some(RemarkCode::RuleRewritten)
        }
        _ => None,
    }
}

/// Returns a remark for each default that the server was given and does not use on chat.
fn dead_settings(settings: &EngineSettings) -> BTreeSet<RuleRemark> {
    let mut remarks = BTreeSet::new();
    let Some(chat) = settings.chat() else { return remarks };
    for param in Param::core() {
        if chat.fields[param].default.is_empty()
            && let Some(given) = settings.model.value(param)
        {
            remarks.extend(dead_setting(settings, chat, param, given, "generation_config"));
        }
        if let Some(given) = settings.preferred.value(param) {
            remarks.extend(dead_setting(settings, chat, param, given, "--preferred-sampling-params"));
        }
    }
    remarks
}

/// Returns a remark if chat is known to run with another value than the one that `origin` gives.
fn dead_setting(
    settings: &EngineSettings,
    chat: &Route,
    param: Param,
    given: &Value,
    origin: &str,
) -> Option<RuleRemark> {
    let field = &chat.fields[param];
    let effective = settings.default(param, field, false)?;
    if effective.evidence == Evidence::Unknown || effective.value.is_close_to(&field.meaning(param, given)) {
        return None;
    }
    let fix = if field.support == Support::Honoured {
        "give it as a `default` rule"
    } else {
        "it cannot be set here"
    };
    let message = format!(
        "{origin} has {param} {given}, but chat on {} runs with {}; {fix}",
        settings.dialect.engine, effective.value
    );
    Some(RuleRemark { code: RemarkCode::DeadSetting, message })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::core::config::tests::generated::{many_alike, random_config, random_settings};
    use crate::core::engine::EngineFamily;

    /// Plans for every key and every model, whatever their rule sets.
    fn review_naively(config: &Config, pool: &str, settings: &EngineSettings) -> BTreeSet<RuleRemark> {
        let mut remarks = dead_settings(settings);
        for (name, model) in models_in(config, pool) {
            let keys =
                config.keys.values().filter(|key| !key.exact && (name == ANY_MODEL || key.may_use(name)));
            for key in keys.map(Some).chain([None]) {
                let context = RuleContext { model, key, lenient: true, ..RuleContext::default() };
                for RuleRemark { code, message } in remarks_under(&context, settings, &SamplingPlan::new) {
                    remarks.insert(RuleRemark { code, message: format!("model `{name}` {message}") });
                }
            }
        }
        remarks
    }

    #[test]
    fn the_remarks_are_those_of_planning_for_every_key_and_model() {
        let mut codes = BTreeSet::new();
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let config = random_config(&mut rng);
            let settings = random_settings(&mut rng);
            let remarks = review(&config, "p", &settings);
            assert_eq!(remarks, review_naively(&config, "p", &settings), "seed {seed}");
            codes.extend(remarks.iter().map(|remark| remark.code));
        }
        assert_eq!(codes.len(), 5, "{codes:?}");
    }

    #[test]
    fn more_keys_and_models_with_the_same_rules_take_no_more_plans() {
        let plans_and_remarks = |keys, models| {
            let config = many_alike(keys, models, "");
            let plans = Cell::new(0);
            let settings = config.pools["p"].assumed(EngineFamily::Vllm);
            let remarks = review_with(&config, "p", &settings, &|request, context, settings| {
                plans.set(plans.get() + 1);
                SamplingPlan::new(request, context, settings)
            });
            (plans.get(), remarks.len())
        };
        let (plans, remarks) = plans_and_remarks(1, 1);
        assert!(plans > 0 && remarks > 0);
        assert_eq!(plans_and_remarks(2000, 500), (plans, 500 * remarks));
    }
}
