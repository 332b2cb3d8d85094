//! What a measurement has to assume of each engine's sampler. It finds out the rest by behaviour.

use super::filters::FilterOrder;
use crate::core::engine::{Engine, EngineFamily, Flag};

#[derive(Clone, Copy)]
pub(super) struct SamplerFacts {
    pub filter_order: FilterOrder,
    /// Whether its logprobs come after the temperature, unless a flag says otherwise.
    pub usually_scales: bool,
    /// Whether a flag can give all chat requests one seed.
    pub may_fix_seed: bool,
    /// The fields that switch off its further samplers, whose effect would be blamed on the claimed values.
    pub other_samplers: &'static [(&'static str, f64)],
}

impl SamplerFacts {
    /// These were measured on vLLM 0.35, SGLang 1.0.1 and llama.cpp 9222.
    pub fn of(engine: &Engine) -> Self {
        let (filter_order, usually_scales, may_fix_seed) = match engine.family {
            EngineFamily::Vllm => (FilterOrder::AfterTemperature, false, false),
            EngineFamily::Sglang => (FilterOrder::AfterTemperature, true, false),
            EngineFamily::LlamaCpp if engine.flags.contains(&Flag::TemperatureFirst) => {
                (FilterOrder::Unknown, false, true)
            }
            EngineFamily::LlamaCpp => (FilterOrder::BeforeTemperature, false, true),
            EngineFamily::Openai => (FilterOrder::Unknown, false, false),
        };
        let other_samplers: &[_] = match engine.family {
            EngineFamily::LlamaCpp => &[
                ("dry_multiplier", 0.0),
                ("typical_p", 1.0),
                ("top_n_sigma", -1.0),
                ("xtc_probability", 0.0),
            ],
            _ => &[],
        };
        Self { filter_order, usually_scales, may_fix_seed, other_samplers }
    }
}
