//! How an engine is told which LoRA adapter to run. To clients, keys, rules and arms an adapter is always a model name.

use serde::Deserialize;

use super::{Endpoint, EngineSettings, Surface};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdapterForm {
    /// An adapter is a model like any other, under a name of its own.
    #[default]
    Name,
    /// The route reads `base:adapter` in `model`.
    InModel,
    /// The route reads the adapter's name in `lora_path`.
    LoraPath,
    /// The route reads a list of adapters' numbers and scales in `lora`.
    Lora,
    /// The route runs the base model, whatever the request says.
    None,
}

impl EngineSettings {
    pub fn adapter_form(&self, endpoint: &Endpoint) -> AdapterForm {
        if let Some(route) = self.dialect.route(endpoint) {
            return route.adapter;
        }
        // Nothing is known of the other paths, and a tokenizer is the same under every adapter.
        let runs_weights = !matches!(
            endpoint.surface,
            Surface::Tokenize
                | Surface::CountTokens
                | Surface::Models
                | Surface::StoredResponse
                | Surface::Feedback
                | Surface::Other
        );
        if !runs_weights || self.usual_adapter_form() == AdapterForm::Name {
            return AdapterForm::Name;
        }
        self.dialect.other_adapter_form(endpoint).unwrap_or(AdapterForm::None)
    }

    /// Returns whether this engine takes what follows the colon in a model's name for an adapter.
    pub fn is_adapter(&self, suffix: &str) -> bool {
        match self.usual_adapter_form() {
            AdapterForm::Name => false,
            // Names such as `llama3:8b` are common here, and mean no adapter.
            AdapterForm::Lora => suffix.parse::<usize>().is_ok() && self.numbered_adapters != Some(0),
            _ => !suffix.is_empty(),
        }
    }

    /// Returns whether a request on this endpoint can get the weights that `suffix` names.
    pub fn can_deliver_adapter(&self, suffix: &str, endpoint: &Endpoint) -> bool {
        !self.is_adapter(suffix)
            || self.adapter_form(endpoint) != AdapterForm::None && !self.lacks_adapter(suffix)
    }

    /// Returns whether the engine numbers its adapters and has none of this number. It would run the base model.
    pub fn lacks_adapter(&self, name: &str) -> bool {
        self.numbered_adapters.is_some_and(|count| !name.parse().is_ok_and(|number: usize| number < count))
    }

    fn usual_adapter_form(&self) -> AdapterForm {
        self.chat().map(|chat| chat.adapter).unwrap_or_default()
    }
}
