//! What can be said of a configuration before any request: where a rule cannot be delivered, and
//! which settings do nothing. It plans an empty request for each model, mode, caller and route.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{RequestBody, RuleContext, SamplingPlan, WarningCode};
use crate::core::config::{ANY_MODEL, Config, Mode, Model};
use crate::core::engine::{Cause, Endpoint, EngineSettings, Evidence, Param, Support, Surface};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RuleRemark {
    pub code: &'static str,
    pub message: String,
}

/// Remarks on one pool's rules, given what is known of a backend in it.
pub fn review(config: &Config, pool: &str, settings: &EngineSettings) -> BTreeSet<RuleRemark> {
    let mut remarks = dead_settings(settings);
    let models = config.models.iter().filter(|(_, model)| model.pools.iter().any(|name| name == pool));
    let models = models.map(|(name, model)| (name.as_str(), Some(model)));
    for (name, model) in models.chain(config.models.is_empty().then_some((ANY_MODEL, None))) {
        let keys = config.keys.values().filter(|key| !key.exact && (name == ANY_MODEL || key.may_use(name)));
        for key in keys.map(Some).chain([None]) {
            for endpoint in
                Endpoint::generating().filter(|endpoint| settings.dialect.route(endpoint).is_some())
            {
                for body in silent_bodies(endpoint, model) {
                    let Ok(request) = RequestBody::read(endpoint, body.as_bytes()) else { continue };
                    let plan = SamplingPlan::new(
                        &request,
                        &RuleContext { model, key, lenient: true, ..RuleContext::default() },
                        settings,
                    );
                    remarks.extend(remarks_on(&plan, name, endpoint));
                }
            }
        }
    }
    remarks
}

/// Requests that say nothing but their mode.
pub fn silent_bodies(endpoint: &Endpoint, model: Option<&Model>) -> Vec<String> {
    let limit = if endpoint.surface == Surface::Messages { r#""max_tokens":1,"# } else { "" };
    let switch = model.and_then(|model| model.switch.as_ref());
    let body = |mode: Mode| {
        let says = match (switch.and_then(|switch| switch.keys.first()), mode) {
            (Some(key), _) => format!(r#""chat_template_kwargs":{{{key:?}:{}}}"#, mode == Mode::Thinking),
            (None, Mode::NonThinking) if switch.is_some() => r#""thinking":{"type":"disabled"}"#.into(),
            (None, _) => r#""thinking":{"type":"adaptive"}"#.into(),
        };
        format!("{{{limit}{says}}}")
    };
    [Mode::Thinking, Mode::NonThinking].map(body).into()
}

fn remarks_on(plan: &SamplingPlan, model: &str, endpoint: &Endpoint) -> Vec<RuleRemark> {
    let remark = |code, what: &str| RuleRemark {
        code,
        message: format!("model `{model}` on {}: {what}", endpoint.path),
    };
    if let Some(refusal) = &plan.refusal {
        let undeliverable = refusal.cause == Cause::Undeliverable;
        return Vec::from_iter(
            undeliverable
                .then(|| remark("route_refused", &format!("requests are refused: {}", refusal.message))),
        );
    }
    let on_warning = |warning: &super::Warning| match warning.code {
        WarningCode::LeftOut => Some(remark("default_left_out", &warning.message)),
        WarningCode::ClampUnchecked => Some(remark("clamp_unchecked", &warning.message)),
        WarningCode::Rewritten if plan.params.get(warning.field.parse().ok()?)?.is_ruled() => {
            Some(remark("rule_rewritten", &warning.message))
        }
        _ => None,
    };
    plan.warnings.iter().filter_map(on_warning).collect()
}

/// Defaults that the server was given and does not use on chat.
fn dead_settings(settings: &EngineSettings) -> BTreeSet<RuleRemark> {
    let Some(chat) = settings.chat() else {
        return BTreeSet::new();
    };
    let dead = |param: Param, given, what: &str| {
        let field = &chat.fields[param];
        let runs = settings.default(param, field, false).filter(|runs| runs.evidence != Evidence::Unknown)?;
        let fix = if field.support == Support::Honoured {
            "give it as a `default` rule"
        } else {
            "it cannot be set here"
        };
        let message = format!(
            "{what} has {param} {given}, but chat on {} runs with {}; {fix}",
            settings.dialect.engine, runs.value
        );
        (!runs.value.is_close_to(&field.meaning(param, given)))
            .then_some(RuleRemark { code: "dead_setting", message })
    };
    let declared = Param::core().filter(|&param| chat.fields[param].default.is_empty());
    let declared =
        declared.filter_map(|param| dead(param, settings.model.value(param)?, "generation_config"));
    let preferred = Param::core()
        .filter_map(|param| dead(param, settings.preferred.value(param)?, "--preferred-sampling-params"));
    declared.chain(preferred).collect()
}
