//! The routes that are chosen by their model, and whose fields have no classes: audio and `pass_paths`.
//! A key's limits still hold there, and a rule that is left out is reported.

use crate::core::config::{ANY_MODEL, Config, Scopes};
use crate::core::engine::{Cause, Endpoint, Failure, Param, Surface};
use crate::core::request::{Caller, ParsedRequest};
use crate::core::sampling::{RuleContext, WarningCode};

/// With these fields SGLang and llama.cpp choose an adapter, whatever `model` says.
const ADAPTER_FIELDS: [&str; 3] = ["lora_path", "lora_id", "lora"];
/// The parameters that vLLM 0.35.0 takes with audio. SGLang 1.0.1 takes only the first.
const AUDIO_PARAMS: [Param; 13] = [
    Param::Temperature,
    Param::TopP,
    Param::TopK,
    Param::MinP,
    Param::PresencePenalty,
    Param::FrequencyPenalty,
    Param::RepetitionPenalty,
    Param::Seed,
    Param::N,
    Param::MaxTokens,
    Param::UseBeamSearch,
    Param::LengthPenalty,
    Param::ExtraArgs,
];

/// Returns whether a form on a path in `pass_paths` names a model that `[models]` lacks. Configurations of 0.1.0 had no
/// need to list it, so such a form goes to any backend.
pub fn passes_unlisted(config: &Config, request: &ParsedRequest, name: &str) -> bool {
    request.is_form() && !config.models.is_empty() && config.model(name).is_none()
}

/// Refuses what would get round the caller's key, and adds a warning to `rules` for each rule that is left out.
pub fn check(request: &ParsedRequest, caller: Caller, rules: &mut RuleContext) -> Result<(), Failure> {
    let surface = request.endpoint.surface;
    let (Surface::Audio | Surface::Other, Some(body)) = (surface, request.body()) else {
        return Ok(());
    };
    let mut sent = body.body.members().iter().filter(|member| member.value.raw() != "null");
    if !caller.may_use(ANY_MODEL)
        && let Some(field) = sent.find(|member| ADAPTER_FIELDS.contains(&&*member.name))
    {
        let message = format!(
            "{} chooses weights, and this key is limited to some models; leave it out, and name the adapter in model",
            field.name
        );
        return Err(Failure::about(Cause::ModelForbidden, &field.name, message));
    }
    if surface == Surface::Audio
        && caller.key.is_some_and(|key| key.exact)
        && let Some(param) = body.body.members().iter().find_map(|member| Param::spelt(&member.name))
    {
        let message =
            format!("this key is exact, and it is not known what runs for {param} on audio; leave it out");
        return Err(Failure::about(Cause::NotExact, param, message));
    }
    // An audio path may be in `pass_paths` too, and its clients are told all the same.
    if Endpoint::find(request.head.uri.path()).is_some_and(|endpoint| endpoint.surface == Surface::Audio) {
        warn_of_rules(rules);
    }
    Ok(())
}

fn warn_of_rules(rules: &mut RuleContext) {
    let scopes = Scopes::new(rules.key, rules.model, rules.model.and_then(|model| model.mode));
    for param in AUDIO_PARAMS {
        if scopes.enforce(param) || scopes.default(param).is_some() {
            let message = format!("the rule on {param} is left out: no sampling rule applies to audio");
            rules.warnings.push(WarningCode::LeftOut, param, message);
        }
    }
}
