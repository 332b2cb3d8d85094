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

/// The adapters of an engine that numbers them from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NumberedAdapters {
    pub count: usize,
    /// The adapter that runs in a request that chooses none, if that is just one at scale 1.
    pub default: Option<usize>,
}

impl NumberedAdapters {
    /// `scales` are those with which the adapters run by default.
    pub fn of(scales: &[f64]) -> Self {
        let active = scales.iter().filter(|&&scale| scale != 0.0).count();
        let default = scales.iter().position(|&scale| scale == 1.0 && active == 1);
        Self { count: scales.len(), default }
    }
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

    /// Returns whether this engine can take what follows the colon in a model's name for an adapter.
    pub fn is_adapter(&self, suffix: &str) -> bool {
        match self.usual_adapter_form() {
            AdapterForm::Name => false,
            // Names such as `llama3:8b` are common here, and mean no adapter.
            AdapterForm::Lora => suffix.parse::<usize>().is_ok(),
            _ => !suffix.is_empty(),
        }
    }

    /// Returns whether the suffix stands for an adapter on this server, one that it lacks included.
    ///
    /// A server without adapters answers for any name, so there `gemma:2` and `base:latest` mean its model.
    pub fn means_adapter(&self, suffix: &str, lists_base: bool) -> bool {
        match self.numbered_adapters.map(|adapters| adapters.count > 0) {
            Some(true) => lists_base || self.is_adapter(suffix),
            Some(false) => lists_base && self.is_adapter(suffix),
            None => self.is_adapter(suffix),
        }
    }

    /// Returns whether a request on this endpoint can get the adapter.
    pub fn can_deliver_adapter(&self, adapter: &str, endpoint: &Endpoint) -> bool {
        self.adapter_form(endpoint) != AdapterForm::None && !self.lacks_adapter(adapter)
    }

    /// Returns whether the engine numbers its adapters and has none of this number. It would run the base model.
    pub fn lacks_adapter(&self, name: &str) -> bool {
        let count = self.numbered_adapters.map_or(usize::MAX, |adapters| adapters.count);
        // `01` would run adapter 1 under another name, and so past its rules.
        self.numbers_adapters()
            && !name.parse().is_ok_and(|number: usize| number < count && number.to_string() == name)
    }

    /// Returns whether the base model's name runs this adapter too.
    pub fn is_default_adapter(&self, name: &str) -> bool {
        self.numbered_adapters
            .and_then(|adapters| adapters.default)
            .is_some_and(|default| default.to_string() == name)
    }

    pub fn numbers_adapters(&self) -> bool {
        self.usual_adapter_form() == AdapterForm::Lora
    }

    fn usual_adapter_form(&self) -> AdapterForm {
        self.chat().map(|chat| chat.adapter).unwrap_or_default()
    }
}
