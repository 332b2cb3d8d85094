//! Faults that show only in the output: the info and render routes go on as if nothing were wrong.

use super::params::SamplerParams;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Faults")]
pub struct MockFaults {
    /// Answer from other weights: each seed is another model, and 0 is the usual one
    #[arg(long, value_name = "SEED", default_value_t = 0, conflicts_with = "speed")]
    pub weights: u64,
    /// Move each logit by up to this much, always in the same way, as quantized weights do
    #[arg(long, value_name = "LOGITS", value_parser = parse_size, conflicts_with = "speed")]
    pub weights_error: Option<f64>,
    /// Sample at this many times the temperature that was asked for
    #[arg(long, value_name = "TIMES", value_parser = parse_size, conflicts_with = "speed")]
    pub scale_temperature: Option<f64>,
    /// Accept this parameter, and sample without it (repeatable)
    #[arg(long = "ignore", value_name = "NAME", value_enum, conflicts_with = "speed")]
    pub ignored: Vec<IgnoredParam>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum IgnoredParam {
    Temperature,
    TopP,
    TopK,
    MinP,
    RepetitionPenalty,
    PresencePenalty,
    FrequencyPenalty,
    Seed,
    LogitBias,
}

impl MockFaults {
    /// Returns what the sampler runs for a request that resolved to `reported`.
    pub(super) fn applied_to(&self, reported: &SamplerParams) -> SamplerParams {
        let mut params = reported.clone();
        for ignored in &self.ignored {
            match ignored {
                IgnoredParam::Temperature => params.temperature = 1.0,
                IgnoredParam::TopP => params.top_p = 1.0,
                IgnoredParam::TopK => params.top_k = 0,
                IgnoredParam::MinP => params.min_p = 0.0,
                IgnoredParam::RepetitionPenalty => params.repetition_penalty = 1.0,
                IgnoredParam::PresencePenalty => params.presence_penalty = 0.0,
                IgnoredParam::FrequencyPenalty => params.frequency_penalty = 0.0,
                IgnoredParam::Seed => params.seed = None,
                IgnoredParam::LogitBias => params.logit_bias.clear(),
            }
        }
        params.temperature *= self.scale_temperature.unwrap_or(1.0);
        params
    }
}

fn parse_size(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|size| (0.001..=100.0).contains(size)).ok_or("write a number from 0.001 to 100")
}
