//! Tells the engine which LoRA adapter to run, in the form that the route reads, or refuses the request.

use super::{RequestBody, SamplingPlan};
use crate::core::engine::{AdapterForm, Cause, EngineSettings, Failure, FieldClass};
use crate::core::wire::json::quote;

/// The adapter in the name of the model that is served, and what becomes of a field with which the client chose one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum AdapterChoice {
    /// The name has no adapter, and the client has no such field.
    #[default]
    None,
    /// The client's `field` chooses these adapters, and is sent as it is.
    InField { field: &'static str, adapters: Vec<String> },
    /// The name decides. `suffix` is what follows its colon, and `displaces` is a field of the client's that said otherwise.
    InName { suffix: Option<String>, displaces: Option<&'static str> },
}

impl SamplingPlan {
    pub(super) fn deliver_adapter(
        &mut self,
        choice: &AdapterChoice,
        request: &RequestBody,
        settings: &EngineSettings,
    ) -> Result<(), Failure> {
        match choice {
            AdapterChoice::None => Ok(()),
            AdapterChoice::InField { field, adapters } => {
                let is_read = settings.dialect.classes(request.endpoint).is(field, FieldClass::Weights);
                if !is_read
                    || !request.endpoint.generates()
                        && settings.adapter_form(request.endpoint) == AdapterForm::None
                {
                    let message = format!("{} {field} here", settings.dialect.engine.family.ignores());
                    return Err(Failure::about(Cause::Undeliverable, field, message));
                }
                adapters.iter().try_for_each(|adapter| check_loaded(adapter, field, settings))
            }
            AdapterChoice::InName { suffix, displaces } => {
                if let Some(field) = displaces {
                    self.remove(field);
                }
                match suffix {
                    Some(suffix) if settings.is_adapter(suffix) || settings.numbers_adapters() => {
                        self.write_adapter(suffix, request, settings)
                    }
                    _ => Ok(()),
                }
            }
        }
    }

    fn write_adapter(
        &mut self,
        adapter: &str,
        request: &RequestBody,
        settings: &EngineSettings,
    ) -> Result<(), Failure> {
        check_loaded(adapter, "model", settings)?;
        // SGLang trims the name, and would run an adapter whose rules we have not applied.
        if adapter.trim_matches(|c: char| c.is_whitespace() || c.is_control()) != adapter {
            let message = "the adapter's name begins or ends with a space; take that out";
            return Err(Failure::about(Cause::InvalidValue, "model", message));
        }
        // Even an empty field of this kind is merged over ours.
        for (path, class) in settings.dialect.classes(request.endpoint).iter() {
            if class == FieldClass::Weights
                && path.split_once('.').is_some_and(|(outer, _)| request.body.at(outer).is_some())
            {
                self.remove(path);
            }
        }
        match settings.adapter_form(request.endpoint) {
            AdapterForm::Name | AdapterForm::InModel => {}
            AdapterForm::LoraPath => self.edit("lora_path", quote(adapter)),
            AdapterForm::Lora => self.edit("lora", format!(r#"[{{"id":{adapter},"scale":1}}]"#)),
            AdapterForm::None => {
                let message = format!(
                    "this model is an adapter, and {} would run its base on {}; use another route",
                    settings.dialect.engine.family.title(),
                    request.endpoint.path
                );
                return Err(Failure::about(Cause::Undeliverable, "model", message));
            }
        }
        Ok(())
    }
}

fn check_loaded(adapter: &str, field: &str, settings: &EngineSettings) -> Result<(), Failure> {
    if !settings.lacks_adapter(adapter) {
        return Ok(());
    }
    let message = match settings.numbered_adapters.map(|adapters| adapters.count) {
        Some(0) => "the engine has no adapters; ask for the base model".into(),
        Some(count) => format!("the engine has no such adapter; use one from 0 to {}", count - 1),
        None => "the engine has no such adapter; use its plain number, such as 1".into(),
    };
    Err(Failure::about(Cause::UnknownModel, field, message).got(adapter))
}
